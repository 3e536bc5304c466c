"""Each rule of the input holds for every format and option by which trials or predictions arrive."""

import json

import pandas as pd
import pytest
from builders import create_grid_study
from colour_stimuli import load_colour_model, save_colour_image
from simulated_trials import CLASSES, simulate_crowd
from typer.testing import CliRunner

import dissonance as dn
from dissonance.lenses.judgments.read import normalize_trials, read_trial_files
from dissonance.lenses.judgments.read.images import find_images
from dissonance.study.imported import store_import
from dissonance.workflows.judgments_cli import app

pytestmark = pytest.mark.filterwarnings(
    "ignore:Two (simulated )?people share about",
    "ignore:Answers that are no item's truth",
    "ignore:Always right, or always wrong",
)


COLUMNS = {"observer": "subj", "item": "imagename", "response": "object_response", "truth": "category"}
CROWD_KIT = {"observer": "worker", "item": "task", "response": "label"}


def add_prefixes(trials, conditions="0"):
    observer_fields = trials["kind"].map({"human": "hum", "model": "dnn"})
    return trials.assign(item="1111_cc_" + observer_fields + "_" + conditions + "_" + trials["item"])


def make_predictions(trials, **columns):
    stimuli = trials.drop_duplicates("item").reset_index()
    return stimuli[["item"]].assign(**{name: create(stimuli["truth"]) for name, create in columns.items()})


def match_items(directory, items, files):
    for file in files:
        save_colour_image(directory / file)
    trials = normalize_trials(
        pd.DataFrame({"observer": "p", "item": list(items), "truth": list(items.values())})
    )
    return {
        key[2]: file.relative_to(directory).as_posix() for key, file in find_images(directory, trials).items()
    }


@pytest.mark.parametrize(("headers", "columns"), [({}, None), (CROWD_KIT, None), (COLUMNS, COLUMNS)])
def test_prefixes_are_removed_and_supply_the_condition_in_every_format(headers, columns):
    trials = simulate_crowd(models=["net"], conditions=2)
    table = add_prefixes(trials, trials["condition"]).drop(columns=["kind", "condition"])
    table = table.rename(columns=headers)
    pd.testing.assert_frame_equal(
        read_trial_files(table, columns=columns, machines=["net"]), read_trial_files(trials)
    )
    with pytest.raises(dn.DissonanceError, match=r"prefix `dnn`.*--machine net"):
        read_trial_files(table, columns=columns)


def test_a_truth_table_may_have_the_prefixed_names():
    trials = add_prefixes(simulate_crowd())
    truths = dict(zip(trials["item"], trials["truth"], strict=True))
    table = trials.drop(columns="truth").rename(columns=CROWD_KIT)
    pd.testing.assert_frame_equal(read_trial_files(table, truth=truths), read_trial_files(simulate_crowd()))


def test_removing_prefixes_merges_no_stimuli():
    names = ["0001_face_s01_happy_left_1_a.png", "0002_face_s02_happy_left_1_a.png", "001_cat_a.png"]
    trials = pd.DataFrame({"observer": "p", "item": names, "response": "x", "truth": "x"})
    assert list(read_trial_files(trials)["item"]) == names
    trials = trials.assign(item=[f"1111_n_hum_{level}_a.png" for level in range(3)], condition="adult")
    with pytest.raises(dn.DissonanceError, match="several conditions"):
        read_trial_files(trials)
    assert list(read_trial_files(trials, columns={"condition": ""})["condition"]) == ["0", "1", "2"]


@pytest.mark.parametrize(("file", "expected"), [("4_6.csv", 0.876), ("adults.csv", 0.967)])
def test_childrens_published_shape_bias(data, file, expected):
    path = data / "children" / "humans" / file
    result = dn.judgments(path, columns=COLUMNS, where={"difficulty": 1}, resamples=50)
    assert result.shape_bias["shape_bias"][0] == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize("column", ["item", "condition", "experiment"])
def test_a_model_that_shares_no_item_with_people_is_rejected(column):
    trials = simulate_crowd(models=["net"]).assign(experiment="e")
    trials.loc[trials["kind"] == "model", column] += "x"
    with pytest.raises(dn.DissonanceError, match=r"'net' shares no item with people: it has .*x'") as error:
        dn.judgments(trials)
    suggested_name = str(error.value).split()[-1].rstrip(".")
    assert dn.judgments(trials, exclude_observers=suggested_name, resamples=50).models.empty


@pytest.mark.parametrize("header", ["pred_label", "predicted_class", "Predicted label"])
def test_a_predicted_label_is_preferred_to_the_reply(header):
    trials = simulate_crowd()
    predictions = make_predictions(
        trials, response=lambda truth: "Not a " + truth, **{header: lambda truth: truth}
    )
    assert dn.judgments(trials, predictions=predictions, resamples=50).models["accuracy"][0] == 1


@pytest.mark.parametrize("other_answer", ["It is an animal.", "0", ""])
@pytest.mark.parametrize("route", ["predictions", "model", "human"])
def test_answers_that_are_mostly_not_classes_are_scored_only_on_request(route, other_answer):
    trials = simulate_crowd(models=["net"] * (route == "model"), ease=50)
    is_other = trials["item"].str[1:].astype(int) >= 12
    options = {"resamples": 50}
    if route == "predictions":
        options["predictions"] = make_predictions(
            trials, prediction=lambda truth: truth.where(truth.index < 12, other_answer)
        )
    else:
        trials.loc[is_other & (trials["kind"] == route), "response"] = other_answer
    with pytest.raises(
        dn.DissonanceError, match=r"answers of .* are not among .*'cat'.*--allow-other-answers"
    ):
        dn.judgments(trials, **options)
    result = dn.judgments(trials, allow_other_answers=True, **options)
    assert (result.people if route == "human" else result.models)["accuracy"][0] == pytest.approx(12 / 30)


def test_predictions_are_matched_as_a_hosted_models_replies_are():
    trials = simulate_crowd()
    predictions = make_predictions(trials, prediction=lambda truth: "**" + truth.str.title() + "**.")
    assert dn.judgments(trials, predictions=predictions, resamples=50).models["accuracy"][0] == 1


def test_a_reply_of_several_paragraphs_is_one_cell(tmp_path):
    reply = "It is blurry.\n\nThe image shows some fur, a pair of ears, a long tail, and a lawn behind them."
    predictions = make_predictions(
        simulate_crowd(), pred_label=lambda truth: truth, response=lambda truth: reply
    )
    predictions.to_csv(tmp_path / "net.csv", index=False)
    assert (
        dn.judgments(simulate_crowd(), predictions=tmp_path / "net.csv", resamples=50).models["accuracy"][0]
        == 1
    )


def test_one_person_without_answers_is_scored():
    trials = simulate_crowd(ease=50)
    trials.loc[trials["observer"] == "p0", "response"] = "unsure"
    assert dn.judgments(trials, resamples=50).people["accuracy"][0] == pytest.approx(5 / 6)


def test_a_study_with_unscorable_trials_opens_and_the_option_scores_them(tmp_path):
    study = create_grid_study(tmp_path / "study", classes=tuple(CLASSES), per_class=1)
    store_import(study, "trials", "lab", simulate_crowd(people=2).assign(response="7"))
    with pytest.warns(dn.DissonanceWarning, match="left out of the report.*--allow-other-answers"):
        assert "judgment_people" not in dn.analyse_study(study.path).tables
    arguments = [str(study.path), "--out", str(tmp_path / "out"), "--resamples", "50"]
    assert CliRunner().invoke(app, [*arguments, "--allow-other-answers"]).exit_code == 0
    assert pd.read_csv(tmp_path / "out" / "judgment_people.csv")["accuracy"][0] == 0


def test_a_studys_images_are_matched_as_a_directorys_are(tmp_path):
    study = create_grid_study(tmp_path / "study", classes=tuple(CLASSES), per_class=2)
    stimuli = study.items.values()
    items = [f"task_img/{stimulus.source or stimulus.id}" for stimulus in stimuli]
    truths = [stimulus.label for stimulus in stimuli]
    store_import(
        study,
        "trials",
        "lab",
        pd.DataFrame({"observer": "p", "item": items, "truth": truths, "response": truths, "kind": "human"}),
    )
    images = dn.judgments(study.path, resamples=50).images
    for item, stimulus in zip(items, stimuli, strict=True):
        assert (images["", "", item].read() == study.image(stimulus.id)).all()


@pytest.mark.parametrize(
    "headers",
    [
        {"observer": "worker", "item": "task", "response": "label"},
        {"observer": "subj", "item": "imagename", "response": "object_response", "truth": "category"},
    ],
    ids=["crowd-kit", "model-vs-human"],
)
def test_practice_is_rejected_in_every_built_in_format(headers):
    trials = (
        simulate_crowd().drop(columns="kind").assign(observer=lambda table: "subject-" + table["observer"])
    )
    trials = trials.rename(columns=headers)
    table = pd.concat([trials.head(4).assign(phase="practice"), trials.assign(phase="test")])
    with pytest.raises(dn.DissonanceError, match="--where phase=test"):
        read_trial_files(table)
    selected = read_trial_files(table, where={"phase": ["test"]}, notify=[].append)
    pd.testing.assert_frame_equal(selected, read_trial_files(trials))


@pytest.mark.parametrize("columns", [None, {"observer": "observer"}])
@pytest.mark.parametrize(
    ("header", "practice", "main"), [("practice", "yes", "no"), ("phase", "Practice", "test")]
)
def test_practice_is_rejected_until_where_selects_the_trials(columns, header, practice, main):
    trials = simulate_crowd()
    table = pd.concat([trials.head(4).assign(**{header: practice}), trials.assign(**{header: main})])
    with pytest.raises(dn.DissonanceError, match=f"--where {header}={main}"):
        read_trial_files(table, columns=columns)
    selected = read_trial_files(table, columns=columns, where={header: [main]}, notify=[].append)
    pd.testing.assert_frame_equal(selected, read_trial_files(trials))


@pytest.mark.parametrize(
    ("items", "files", "expected"),
    [
        ({"task_img/a.png": "cat"}, ["control/a.png", "control/b.png"], ["control/a.png"]),
        ({r"C:\task_img\low\a.png": "cat"}, ["x/low/a.png", "x/high/a.png"], ["x/low/a.png"]),
        ({"task_img/1.png": "cat"}, ["cat/1.png", "dog/1.png"], ["cat/1.png"]),
        ({"low/1.png": "cat", "high/1.png": "cat"}, ["low/1.png"], ["low/1.png"]),
        ({"val/1.png": "cat", "val/2.png": "cat"}, ["val/1.png", "train/2.png"], ["val/1.png"]),
        ({"img/1.png": "cat", "img/2.png": "dog"}, ["cat/1.png", "cat/2.png"], ["cat/1.png"]),
    ],
)
def test_an_items_unknown_directories_are_ignored(tmp_path, items, files, expected):
    assert match_items(tmp_path, items, files) == dict(zip(items, expected, strict=False))


def test_a_class_directory_given_as_stimuli_matches_only_its_own_items(tmp_path):
    assert match_items(tmp_path / "dog", {"cat/1.png": "cat", "dog/1.png": "dog"}, ["1.png"]) == {
        "dog/1.png": "1.png"
    }


@pytest.mark.parametrize(
    ("items", "files"),
    [
        (["task_img/a.png"], ["control/a.png", "clutter/a.png"]),
        (["low/a.png", "high/a.png"], ["control/a.png"]),
        (["low/a.png", "high/a.png"], ["a.png"]),
    ],
)
def test_an_ambiguous_image_is_rejected(tmp_path, items, files):
    with pytest.raises(dn.DissonanceError, match="could be"):
        match_items(tmp_path, dict.fromkeys(items, "cat"), files)


def test_the_report_and_summary_show_the_resolved_mapping(tmp_path):
    trials = simulate_crowd(items=6)
    for index in range(6):
        save_colour_image(tmp_path / "images" / f"i{index}.png", index % 3)
    colours = dict(zip(CLASSES.tolist(), ["red", "green", "blue"], strict=True))
    page = dn.judgments(
        trials,
        models=load_colour_model(list(colours.values()), "p0"),
        predictions=make_predictions(trials, prediction=lambda truth: truth.map(colours)),
        stimuli=tmp_path / "images",
        mapping=colours,
        resamples=50,
    ).save(tmp_path / "out")
    expected = {label: [colour] for label, colour in colours.items()}
    summary = json.loads((page.parent / "summary.json").read_text("utf-8"))
    assert summary["label_groups"] == {"p0 (new)": expected, "predictions": expected}
    assert "What each label stands for" in page.read_text("utf-8")


def test_a_mapping_resolves_wordnet_ids_and_spacing_in_predictions():
    trials = simulate_crowd()
    names = {"cat": "n02123045", "dog": "golden_retriever", "fox": "Fennec_Fox"}
    mapping = {"cat": "tabby", "dog": "n02084071", "fox": "fennec fox"}
    predictions = make_predictions(trials, prediction=lambda truth: truth.map(names))
    assert (
        dn.judgments(trials, predictions=predictions, mapping=mapping, resamples=50).models["accuracy"][0]
        == 1
    )
