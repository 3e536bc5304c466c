"""Trials under other column names, predictions made elsewhere, and what is left out."""

import json

import pandas as pd
import pytest
from simulated_trials import pivot_correctness, simulate_crowd

import dissonance as dn
from dissonance.lenses.judgments.read import read_trial_files

pytestmark = pytest.mark.filterwarnings(
    "ignore:Observers left out",
    "ignore:Rows that are no trials",
    "ignore:Trials that name no experiment",
    "ignore:(.*. )?Two (simulated )?people share about",
    "ignore:(.*. )?Always right, or always wrong",
)


TRIALS = simulate_crowd(people=3, items=24)
CORE = ["observer", "item", "response", "truth"]
PSYCHOPY = {"observer": "participant", "item": "image", "response": "key_resp.keys", "truth": "corrAns"}


def compare_trials(actual, expected=TRIALS):
    return sorted(actual[CORE].to_numpy().tolist()) == sorted(expected[CORE].to_numpy().tolist())


def analyse(sources=TRIALS, **options):
    return dn.judgments(sources, resamples=50, **options)


def test_command_reads_custom_columns(run, tmp_path):
    names = {"observer": "subject", "item": "stimulus", "response": "answer", "truth": "correct answer"}
    TRIALS[CORE].rename(columns=names).to_csv(tmp_path / "lab.csv", index=False)
    options = [word for role, header in names.items() for word in ("--column", f"{role}={header}")]
    run("judgments", tmp_path / "lab.csv", *options, "--exclude-observer", "p2", "--out", tmp_path / "out")
    summary = json.loads((tmp_path / "out" / "summary.json").read_text(encoding="utf-8"))
    right = pivot_correctness(TRIALS)
    assert summary["human_human_kappa"] == pytest.approx(dn.error_consistency(right["p0"], right["p1"]))
    assert summary["judgments_settings"]["excluded_observers"] == ["p2"]
    with pytest.raises(dn.DissonanceError, match=r"'subject'.*--column"):
        read_trial_files(tmp_path / "lab.csv")


def test_jspsych_export_is_read_by_file_and_skips_other_rows(tmp_path):
    for person, rows in TRIALS.groupby("observer"):
        presented = (
            rows[CORE[1:]].set_axis(["stimulus", "response", "correct_response"], axis=1).assign(rt=750)
        )
        pages = pd.DataFrame({"stimulus": ["<p>Welcome</p>\n<p>Go on</p>", "+"], "rt": ["null", 12]})
        (tmp_path / person).mkdir()
        pd.concat([pages, presented]).to_csv(tmp_path / person / "data.csv", index=False)
    names = {"observer": "@file", "item": "stimulus", "truth": "correct_response", "milliseconds": "rt"}
    notices = []
    actual = read_trial_files(tmp_path, columns=names, notify=notices.append)
    assert compare_trials(actual, TRIALS.assign(observer=TRIALS["observer"] + "/data"))
    assert set(actual["seconds"]) == {0.75}
    assert notices == ["Rows that are no trials are left out: 6."]


@pytest.mark.parametrize("item", ["practice", "i0"])
def test_psychopy_practice_is_not_scored_as_errors(item):
    practice = TRIALS.groupby("observer").head(1).assign(item=item, response=None)
    late = TRIALS.assign(response=TRIALS["response"].mask(TRIALS.index == 0, "None"), **{"trials.thisN": 1})
    export = pd.concat([practice, late]).rename(columns=PSYCHOPY).assign(kind="photo")
    with pytest.raises(dn.DissonanceError, match=f"'{item}'.*trial=trials"):
        read_trial_files(export, columns=PSYCHOPY | {"kind": ""})
    actual = read_trial_files(export, columns=PSYCHOPY | {"trial": "trials.thisN", "kind": ""})
    assert compare_trials(actual, late.replace("None", ""))


def test_a_header_may_be_the_name_of_another_role():
    swapped = TRIALS.rename(columns={"truth": "condition", "condition": "set", "response": "truth"})
    actual = read_trial_files(swapped, columns={"truth": "condition", "response": "truth"})
    assert compare_trials(actual)
    assert set(actual["condition"]) == {""}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sources": {"a": 1}}, "a path or a DataFrame"),
        ({"sources": [3]}, "a path or a DataFrame"),
        ({"sources": ""}, "a path or a DataFrame"),
        ({"sources": None}, "no trials"),
        ({"truth": 3}, "truth="),
        ({"truth": ["cat"]}, "truth="),
        ({"columns": ["subject"]}, "columns="),
        ({"columns": {"subject": "observer"}}, "unknown role 'subject'"),
        ({"columns": {"observer": "subjcet"}}, "No table has all the columns 'subjcet'"),
        ({"sources": TRIALS.drop(columns=["observer", "response"]), "columns": PSYCHOPY}, "needs a header"),
        ({"columns": {"observer": ""}}, "observer=''; expected a header"),
        ({"columns": {"truth": "response"}}, "same column"),
        (
            {"sources": TRIALS.drop(columns="observer"), "columns": {"observer": "@file"}},
            "observer=@file needs files",
        ),
        ({"stimuli": 3}, "stimuli=3"),
        ({"predictions": 3}, "not int"),
        ({"predictions": pd.DataFrame({"image": ["x"], "prediction": ["cat"]})}, "'x', is an item"),
        ({"predictions": pd.DataFrame({"image": "i0", "prediction": ["cat", "dog"]})}, "another prediction"),
        ({"mapping": {"cat": 0}}, "`mapping` needs"),
        ({"machines": 3}, "no observer '3'"),
        ({"device": "cpu"}, "device=.cpu. needs"),
        ({"seed": "x"}, "seed"),
        ({"progress": True}, "progress=True"),
        ({"exclude_observers": "p9"}, "The observers are 'p0'"),
    ],
)
def test_bad_arguments_are_rejected_with_the_cause(options, message):
    with pytest.raises(dn.DissonanceError, match=message):
        analyse(**options)


def test_truths_may_be_a_dict():
    truths = dict(zip(TRIALS["item"], TRIALS["truth"], strict=True))
    assert compare_trials(read_trial_files(TRIALS.drop(columns="truth"), truth=truths))


def test_predictions_join_by_path_and_score_as_the_same_trials_do(tmp_path):
    both = pd.concat(
        simulate_crowd(n, 3, 24, ["mine"]).assign(experiment=name) for n, name in enumerate(["a", "b"])
    )
    people, subset = both.query("kind == 'human'"), both.query("kind == 'model'")
    table = pd.DataFrame({"file": "C:\\x\\" + subset["experiment"] + "\\" + subset["item"] + ".PNG"})
    table.assign(prediction=subset["response"].str.title()).to_csv(tmp_path / "mine.csv", index=False)
    result = analyse(people, predictions=tmp_path / "mine.csv")
    pd.testing.assert_frame_equal(result.models, analyse(both).models)
    assert result.added == ["mine"]
    assert "mine" in result.figures["judgment_overview"].axes[0].get_legend_handles_labels()[1]
    assert "Over a and b, mine has an error consistency of" in result.report.findings[1]

    bare = subset.query("experiment == 'b'")[["item", "response", "experiment"]]
    assert list(analyse(people, predictions=bare).models["experiment"]) == ["b"]
    with pytest.raises(dn.DissonanceError, match="could belong to 'a' or to 'b'"):
        analyse(people, predictions=bare.drop(columns="experiment"))
    with pytest.raises(dn.DissonanceError, match="in the experiment 'b', is an item"):
        analyse(people.query("experiment == 'a'"), predictions=bare)


def test_predicted_indices_need_a_mapping():
    table = pd.DataFrame({"image": [f"i{n}" for n in range(24)], "prediction": [0, 1, 0] * 8})
    with pytest.raises(dn.DissonanceError, match="--mapping"):
        analyse(predictions=table)
    assert analyse(predictions=table, mapping={"cat": 0, "dog": [1]}).models["accuracy"][0] == 2 / 3


@pytest.mark.parametrize("named", ["human", "model"])
def test_the_side_without_an_experiment_joins_the_other(named):
    trials = simulate_crowd(models=["m"])
    actual = read_trial_files(trials.assign(experiment=trials["kind"].map({named: "edge"})))
    assert set(actual["experiment"]) == {"edge"}


def test_trials_without_an_experiment_are_not_joined_if_ambiguous():
    two = [TRIALS.assign(experiment=name) for name in "ab"]
    assert set(read_trial_files([*two, TRIALS])["experiment"]) == {"a", "b", ""}
    model = TRIALS.query("observer == 'p0'").assign(observer="m", kind="model")
    with pytest.raises(dn.DissonanceError, match=r"'m' name no experiment.*a, b"):
        read_trial_files([*two, model])
    with pytest.raises(dn.DissonanceError, match="None of the items of 'm'"):
        read_trial_files([*two, model.drop(columns="truth").assign(experiment="c")])


def test_exclusions_apply_by_experiment_and_cannot_empty_one_implicitly():
    trials = [simulate_crowd(people=3, conditions=2).assign(experiment="a"), TRIALS.assign(experiment="b")]
    sizes = analyse(trials, exclude_conditions={"a": "c0"}, exclude_observers={"b": ["p1"]}).experiments
    assert sizes[["people", "items"]].to_numpy().tolist() == [[3, 15], [2, 24]]
    with pytest.raises(dn.DissonanceError, match=r"nothing is left of b.*EXPERIMENT:c0"):
        analyse(trials, exclude_conditions="c0")


def add_event_rows(header, answer, events):
    """Each trial as a row of the kind `answer`, after a row for each of `events`: (kind, response)."""
    rows = [TRIALS.assign(**{header: kind}, response=response) for kind, response in events]
    return pd.concat([*rows, TRIALS.assign(**{header: answer})]).sort_index(kind="stable")


@pytest.mark.parametrize(
    ("header", "answer", "events"),
    [
        ("Zone Type", "response_button_text", [("content_audio", "AUDIO STARTED")]),
        ("sender", "choice", [("fixation", ""), ("trial sequence", "")]),
        ("task", "response", [("fixation", "null")]),
    ],
    ids=["Gorilla", "lab.js", "jsPsych"],
)
def test_rows_for_events_never_count_as_wrong_answers(header, answer, events):
    export, names = add_event_rows(header, answer, events), {"observer": "observer"}
    for columns in (names, names | {"trial": "item"}):
        with pytest.raises(dn.DissonanceError, match=f'--where "{header}={answer}"'):
            read_trial_files(export, columns=columns)
    assert compare_trials(read_trial_files(export, where={header: [answer]}))


def test_consecutive_repeats_are_not_detected_as_events():
    twice = pd.concat([TRIALS, TRIALS.assign(response=TRIALS["response"].mask(TRIALS.index < 9, ""))])
    assert len(read_trial_files(twice.sort_index(), columns={"item": "item"})) == len(twice)
    numbered = add_event_rows("block", "2", [("1", "")])
    assert len(read_trial_files(numbered, columns={"trial": "block"})) == len(numbered)


@pytest.mark.parametrize(("header", "real", "other"), [("practice", "no", "yes"), ("Attempt", 1, 2)])
def test_practice_and_second_attempts_require_where(header, real, other):
    export = pd.concat([TRIALS.assign(**{header: other}, response="cat"), TRIALS.assign(**{header: real})])
    with pytest.raises(dn.DissonanceError, match=f"--where {header}={real}"):
        analyse(export, columns={"item": "item"})
    assert compare_trials(analyse(export, where={header: real}).trials)
    assert len(read_trial_files(export, where={header.upper(): [str(real), str(other)]})) == len(export)
    with pytest.raises(dn.DissonanceError, match=f"No row has 'x' .* holds '{other}', '{real}'"):
        analyse(export, where={header: "x"})


def test_a_condition_is_excluded_however_it_is_spelt():
    levels = {"false-colour": ["true", "false"], "uniform-noise": ["0.00", "0.10"], "other": ["1.1", "1.10"]}
    trials = [TRIALS.assign(experiment=name, condition=level) for name in levels for level in levels[name]]
    excluded = ["false-colour:True", "uniform-noise:0.0", "other:1.10"]
    assert set(analyse(trials, exclude_conditions=excluded).trials["condition"]) == {"false", "0.10", "1.1"}
