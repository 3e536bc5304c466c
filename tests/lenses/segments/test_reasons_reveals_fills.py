"""Reasons, model reveals and fills, on synthetic images with known errors and a colour-summing model."""

import shutil
from itertools import chain

import numpy as np
import pandas as pd
import pytest
from builders import make_grid_segments
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import ColourNetwork
from null_inputs_segments import SimulatedScenes
from scipy import stats

import dissonance as dn
from dissonance.collect.orderings import get_current_orders
from dissonance.lenses.segments.analysis.fills import compare_fills
from dissonance.lenses.segments.analysis.inputs import Attribution, SegmentSettings
from dissonance.lenses.segments.analysis.model_reveals import analyse_model_reveals
from dissonance.lenses.segments.analysis.reasons import Decision, analyse_reasons
from dissonance.lenses.segments.measures import compute_weighted_tau
from dissonance.lenses.segments.report.fills import build_fills_report
from dissonance.lenses.segments.report.model_reveals import build_model_reveals_report
from dissonance.lenses.segments.report.reasons import build_reasons_report
from dissonance.report.document import render_report
from dissonance.study.directory import Label, Manifest, Stimulus, create_study
from dissonance.study.settings import GREY, Settings

pytestmark = pytest.mark.filterwarnings("ignore:Left out of the comparisons of where models look")

SEGMENTS, CLASSES = make_grid_segments(5, 5, 4), ["red", "green", "blue"]
KINDS = {"plain": 12, "watermarked": 3, "miscoloured": 4, "distracted": 3}


def list_image_ids(kind):
    return [f"{kind}-{number}" for number in range(KINDS[kind])]


def create_image(kind, number, rng):
    """The label, the pixels and the object's segments. The watermark is in the top row, and no object is."""
    label, other = (1, 2) if int(number) % 2 else (2, 1)
    corner = 5 * rng.integers(1, 4) + rng.integers(4)
    object_segments = corner + np.array([0, 1, 5, 6])
    colours = rng.normal(GREY, 1, (25, 3))
    if kind in ("plain", "miscoloured"):
        colours[object_segments] = np.eye(3)[label if kind == "plain" else other] * rng.uniform(
            230, 255, (4, 1)
        )
    else:
        colours[:2] = np.eye(3)[label if kind == "watermarked" else other] * 255
    return CLASSES[label], colours.astype(np.uint8)[SEGMENTS], object_segments


def create_synthetic_study(directory, kinds, **overrides):
    """The study, and simulated people's clicks on its objects."""
    rng, stimuli, clicks = np.random.default_rng(0), [], []
    for image in chain.from_iterable(map(list_image_ids, kinds)):
        label, pixels, object_segments = create_image(*image.split("-"), rng)
        stimuli.append((Stimulus(id=image, label=label, original_size=SEGMENTS.shape), pixels, SEGMENTS))
        for person in "abc":
            clicks += [
                (person, image, rank, segment)
                for rank, segment in enumerate(rng.permutation(object_segments), 1)
            ]
    manifest = Manifest(n_segments=25, labels=(Label(name="blue"), Label(name="green")))
    study = create_study(directory, Settings(analysis={"resamples": 200}, **overrides), manifest, stimuli)
    return study, pd.DataFrame(clicks, columns=["participant", "image", "rank", "segment"])


@pytest.fixture(scope="module")
def model():
    return dn.load_model(ColourNetwork(), name="colours", classes=CLASSES, input_size=20, mean=0, std=1)


@pytest.fixture(scope="module")
def study(tmp_path_factory, model):
    study, clicks = create_synthetic_study(tmp_path_factory.mktemp("further") / "study", KINDS)
    dn.import_data(study, clicks, simulated=True)
    dn.explain_study(study, model, budget=64, fills=["0,0,90"])
    return study


@pytest.fixture(scope="module")
def analysis(study):
    return dn.analyse_study(study)


def find_chapter(analysis, words):
    return next(part for part in analysis.report.chapters if words in part.question)


def test_synthetic_shortcuts_and_right_reasons_are_found(analysis):
    cases = analysis.report.summary["reasons"]["colours"]
    assert sorted(cases["right_looked_elsewhere"]) == list_image_ids("watermarked")
    assert sorted(cases["wrong_looked_there"]) == list_image_ids("miscoloured")
    assert find_chapter(analysis, "right reasons").answer[0].endswith("do for 4 of its 7 wrong answers.")
    page = render_report(analysis.report)
    shortcuts = page[page.index('id="figure-right_looked_elsewhere"') :].split("</section>")[0]
    assert all(image in shortcuts for image in list_image_ids("watermarked")) and "plain-" not in shortcuts


def test_a_wrong_answers_values_and_agreement_equal_those_worked_out_by_hand(study, analysis):
    """The model's game is a sum over segments, so each is worth what it adds alone."""
    tables, taus = analysis.tables, []
    for image, rows in tables["answer_values"].groupby("image"):
        gains = (study.image(image)[::4, ::4].reshape(25, 3) - np.array(GREY)) / 255 / 25
        exact = gains[:, CLASSES.index(rows["prediction"].iloc[0])] - gains.mean(axis=1)
        np.testing.assert_allclose(rows["value"], exact, atol=0.01 * exact.max())
        people = analysis.segments.implicit[0].people.targets[image].distribution
        taus.append(compute_weighted_tau(rows["value"].to_numpy(), people))
    groups = tables["reasons"].set_index("group")
    assert groups["images"].to_dict() == {
        "all": 22,
        "right": 15,
        "wrong, its answer": 7,
        "wrong, the label": 7,
    }
    assert groups.loc["wrong, its answer", "tau"] == pytest.approx(np.mean(taus))
    main = tables["measures"].set_index("measure").loc["tau", ["score", "score_low", "score_high"]]
    assert groups.loc["right", ["tau", "tau_low", "tau_high"]].tolist() == pytest.approx(
        main.tolist(), abs=0.05
    )


def test_unexplained_wrong_answers_are_not_called_explained(tmp_path, model):
    study, clicks = create_synthetic_study(tmp_path / "s", ["miscoloured"], explain={"wrong_answers": False})
    dn.import_data(study, clicks, simulated=True)
    dn.explain_study(study, model, budget=64)
    report = find_chapter(dn.analyse_study(study), "right reasons")
    assert report.answer[0].startswith("Only the true labels have been explained")
    assert "its answer" not in report.lead.text


def test_a_model_that_is_wrong_only_when_it_looks_away_has_no_cases(tmp_path, model):
    study, clicks = create_synthetic_study(tmp_path / "s", ["plain", "distracted"])
    dn.explain_study(study, model, budget=64)
    before = dn.analyse_study(study)
    assert before.tables["observer_orderings"]["ordering"].tolist() == ["colours", "random"]
    assert "reasons" not in before.tables and "fills" not in before.tables
    dn.import_data(study, clicks, simulated=True)
    after = dn.analyse_study(study)
    assert (after.tables["reasons_by_image"]["case"] == "").all()
    assert "right_looked_elsewhere" not in [picture.name for picture in after.report.pictures]
    assert (
        "run dissonance explain again for colours" in find_chapter(after, "recognise an image").lead.caption
    )
    assert dn.explain_study(study, model, budget=64)["cached"].all()
    assert "human" in set(dn.analyse_study(study).tables["observer_orderings"]["ordering"])


def test_the_segments_that_a_model_needs_equal_brute_force(study, analysis):
    orders, trials = get_current_orders(study), analysis.tables["model_recognitions"]
    assert len(trials) == 3 * 22
    for trial in trials.itertuples():
        order, label = orders[trial.ordering][trial.image], study.items[trial.image].label
        masks = (np.isin(SEGMENTS, order[:n])[..., None] for n in range(1, 26))
        answers = [CLASSES[np.where(on, study.image(trial.image), GREY).sum((0, 1)).argmax()] for on in masks]
        assert trial.segments == answers.index(label) + 1 if label in answers else pd.isna(trial.segments)


@pytest.mark.filterwarnings("ignore:New orderings, which are no model")
def test_a_better_ordering_is_found_and_a_models_own_is_not_tested(tmp_path, model):
    study, clicks = create_synthetic_study(tmp_path / "s", ["plain"])
    dn.import_data(study, clicks, simulated=True)
    guesses = [
        (f"{ordering}-{person}", image, ordering, 9 + person)
        for ordering in ("human", "colours")
        for person in range(3)
        for image in study.items
    ]
    columns = ["participant", "image", "ordering", "segments"]
    dn.import_data(study, pd.DataFrame(guesses, columns=columns), simulated=True)
    dn.explain_study(study, model, budget=64)
    analysis = dn.analyse_study(study)
    assert analysis.report.summary["model_reveals"]["colours"]["quickest"] == "human"
    cells = analysis.tables["observer_orderings"].set_index(["observer", "ordering"])
    assert cells.index[cells["own"]].tolist() == [("colours", "colours")]
    # The grey fill is reddish. It takes one green segment to outweigh that, and two blue ones.
    assert cells.loc[[("colours", "human"), ("simulated people", "human")], "segments"].tolist() == [1.5, 10]
    assert analysis.tables["orderings"]["segments"].tolist() == [10, 10]
    assert analysis.tables["model_explicit"].query("own")["p"].isna().all()
    assert len(analysis.figures["model_curves"].axes) == 2


def test_orderings_are_compared_as_a_paired_t_test_does_on_the_images_that_all_have():
    counts = np.random.default_rng(0).integers(1, 20, (2, 60)) + np.array([[0], [2]])
    rows = [
        ("m", name, image, n)
        for name, values in zip("ab", counts, strict=True)
        for image, n in enumerate(values)
    ]
    rows += [("m", "a", 60, 1), ("m", "elsewhere", 61, 1)]
    trials = pd.DataFrame(rows, columns=["observer", "ordering", "image", "segments"]).assign(area=0.5)
    result = analyse_model_reveals(trials, 25, SegmentSettings(resamples=20_000))
    (pair,) = result.pairs.itertuples()
    assert pair.p == pytest.approx(stats.ttest_rel(*counts).pvalue, rel=0.1)
    assert pair.dissonance == pytest.approx(np.abs(counts[0] - counts[1]).mean() / 25)
    assert result.curves.query("ordering == 'a' and segments == 7")["share"].item() == (counts[0] <= 7).mean()


def test_a_fill_that_changes_nothing_leaves_the_main_conclusions(analysis):
    scores, main = analysis.tables["fills"].set_index("fill"), analysis.segments.implicit[0].taus.iloc[0]
    assert scores.index.tolist() == ["grey", "0,0,90"]
    assert scores.loc["grey", ["tau", "tau_low"]].tolist() == pytest.approx(
        [main["score"], main["score_low"]]
    )
    assert find_chapter(analysis, "fill").answer[0].startswith("No: each conclusion")


def test_a_fill_that_reverses_a_conclusion_is_found():
    scenes = SimulatedScenes(0)
    aligned_values = scenes.sample_attributions()
    negated_values = {image: Attribution(-values.values) for image, values in aligned_values.items()}
    by_fill = {
        "grey": {"a": aligned_values, "b": negated_values},
        "blur": {"a": negated_values, "b": aligned_values},
    }
    report = build_fills_report(
        compare_fills(scenes.images, by_fill, [scenes.sample_gaze()], scenes.settings), "grey"
    )
    assert report.answer[0].startswith("Yes: the fill reverses")
    assert "Against gaze, a is above b under grey and below b under blur." in " ".join(report.findings)


@pytest.mark.filterwarnings("ignore:colours has values for 0 of 22")
def test_editing_the_fill_keeps_results_and_adds_a_notice(study, model, tmp_path):
    copy = shutil.copytree(study.path, tmp_path / "s")
    toml = copy / "study.toml"
    toml.write_text(toml.read_text("utf-8").replace("[124, 116, 104]", '"black"'), "utf-8")
    edited = dn.analyse_study(copy)
    assert "No model has been explained" not in render_report(edited.report)
    assert "fill is black, but its models were explained under grey and 0,0,90" in " ".join(edited.findings)
    dn.explain_study(copy, model, budget=64)
    assert dn.analyse_study(copy).tables["fills"]["fill"].tolist() == ["black", "grey", "0,0,90"]
    with pytest.raises(dn.DissonanceError, match="not a fill"):
        dn.explain_study(copy, model, fills=["300,0,0"])


def test_a_backup_and_an_export_carry_the_results(study, analysis, tmp_path, run):
    run("backup", study.path, tmp_path / "backup.zip")
    run("restore", tmp_path / "backup.zip", tmp_path / "restored")
    restored = dn.analyse_study(tmp_path / "restored").tables
    for name in ("answer_values", "model_recognitions", "fill_values"):
        pd.testing.assert_frame_equal(restored[name], analysis.tables[name])
    dn.export_study(tmp_path / "restored")
    exported = pd.read_csv(tmp_path / "restored/export/model_recognitions.csv", dtype={"segments": "Int64"})
    pd.testing.assert_frame_equal(exported, restored["model_recognitions"].drop(columns="area"))


@pytest.mark.parametrize(
    ("n_images", "right", "answered"), [(1, 1, True), (1, 0, True), (4, 0, True), (4, 2, False), (8, 4, True)]
)
def test_few_right_or_wrong_images_give_a_report_without_gaps(n_images, right, answered):
    scenes = SimulatedScenes(0, n_images)
    label, answer = scenes.sample_attributions(), scenes.sample_attributions()
    values = {
        image: Decision(
            "x", index < right, label[image], answer[image] if answered and index >= right else None
        )
        for index, image in enumerate(scenes.images)
    }
    result = analyse_reasons(scenes.images, {"a": values}, scenes.sample_gaze(), True, scenes.settings)
    report = build_reasons_report(None, scenes.images, result)
    assert 1 <= len(report.answer) <= 3 and "–" not in " ".join(report.answer + report.findings)
    assert result.groups.loc[result.groups["images"] < 3, ["tau_low", "p"]].isna().all(axis=None)
    assert ("Only the true labels have been explained" in report.answer[0]) == (not answered)


@given(st.lists(st.tuples(*map(st.sampled_from, (["a", "b"], ["a", "b", "human"], range(3), [1, 2, None])))))
@settings(max_examples=15)
def test_any_reveal_trials_give_a_report(analysis, rows):
    columns = ["observer", "ordering", "image", "segments"]
    trials = pd.DataFrame([("a", "random", 0, 3), *rows], columns=columns).drop_duplicates(columns[:3])
    trials = trials.assign(area=0.5, simulated=False)
    result = analyse_model_reveals(trials, 25, SegmentSettings(resamples=50))
    report = build_model_reveals_report(result, analysis.segments)
    assert len(report.lead.shown) == trials["observer"].nunique()
    assert not any(result.find_quickest(observer) == observer for observer in "ab")
