"""Ranks among published models, groups of checkpoints, and the page that shows them."""

import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from networks import IMAGENET_NORMALIZATION
from published_data import copy_published_files
from scipy.stats import pearsonr, t

import dissonance as dn
from dissonance.inference import LOCAL
from dissonance.scorecards import published as downloads
from dissonance.scorecards import reference
from dissonance.scorecards.answers import list_answer_files, read_answers
from dissonance.scorecards.outputs import Outputs
from dissonance.scorecards.protocol import RunOptions
from dissonance.scorecards.ranking import read_known_values
from dissonance.scorecards.reference import KNOWN_MODELS, MODELS, read_arrays, read_reference_scores
from dissonance.scorecards.registry import DATASETS, download_datasets
from dissonance.scorecards.trends import add_model_columns, correlate_with_accuracy
from dissonance.stats.records import Reference
from dissonance.stats.t_tests import compute_t_interval

pytestmark = pytest.mark.filterwarnings("ignore:For .*, the usual values were assumed")
MARKUP = "</script><b>a_&%"


@pytest.fixture(scope="module")
def published(data, tmp_path_factory):
    return copy_published_files(data, ["edges"], tmp_path_factory.mktemp("published"))


def create_model(name, seed=0):
    torch.manual_seed(seed)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 16))
    classes = list(DATASETS["edges"].classes)
    return dn.load_model(
        module, name=name, input_size=8, classes=classes, device="cpu", **IMAGENET_NORMALIZATION
    )


@pytest.fixture(scope="module")
def result(published):
    groups = {"recipe": [create_model("net", seed) for seed in (1, 2, 3)]}
    return dn.scorecard(create_model(MARKUP), groups=groups, only="edges", data=published)


@pytest.mark.parametrize(
    ("model", "kappa", "shape_bias"),
    [
        ("GPT-4V", 0.1479, 0.4791),
        ("Gemini Pro Vision", 0.2615, 0.6407),
        ("InternVL-Chat 1.1", 0.2916, 0.6828),
        ("ResNet-50 (SIN)", 0.1950, 0.8137),
        ("ResNet-50 (torchvision)", 0.0680, 0.2139),
        ("BagNet-9", 0.0197, 0.0400),
    ],
)
def test_published_models_have_independently_computed_scores(model, kappa, shape_bias):
    rows = read_reference_scores().query("model == @model and dataset == 'cue-conflict'").set_index("measure")
    values = rows.loc[["kappa", "shape_bias"], ["value", "people"]]
    np.testing.assert_allclose(values, [[kappa, 0.3311], [shape_bias, 0.9587]], atol=6e-5)


def test_shipped_rankings_have_the_lenses_values_and_no_published_answers():
    scores = read_reference_scores().set_index(["dataset", "measure", "model"])["value"]
    for key, ranking in reference.read_rankings().items():
        np.testing.assert_allclose(ranking.values, [scores[*key, name] for name in ranking.names], atol=1e-5)
    assert {name.split("/", 1)[1] for name in read_arrays("items/")} <= {model.name for model in KNOWN_MODELS}
    assert set(scores.index.unique("model")) <= set(MODELS)


def test_the_closed_form_agrees_with_the_lenses_bootstrap(published):
    dataset, names = DATASETS["edges"], ["ResNet-50 (SIN)", "AlexNet"]
    trial_data, files = dataset.load(published, Outputs(models=[], tolerance=0.4)), list_answer_files("edges")
    answers = {name: read_answers(files[name].get_path(published)) for name in names}
    analysis = dataset.analyse(trial_data, answers, RunOptions(0.4, False, True, LOCAL))
    sample = dataset.build_samples(trial_data, analysis.item_values)["kappa"]
    (test,) = analysis.records.select(measure="kappa").list_contrasts(Reference.MODEL)
    difference = sample.rank_subjects({n: [n] for n in names}).get_difference(test.subject, test.reference)
    assert difference.centre == pytest.approx(test.difference.value)
    assert compute_t_interval(difference) == pytest.approx(test.difference, abs=0.01)


def test_an_untrained_model_is_ranked_below_the_leaders(result):
    ranks = result.ranks.query("measure == 'accuracy'").set_index("model")
    assert {"AlexNet", "ResNet-50", "recipe", MARKUP} <= set(ranks.index) and "recipe #1" not in ranks.index
    assert ranks["value"].is_monotonic_decreasing and (ranks["ranked"] == len(ranks)).all()
    assert ranks.loc[MARKUP, "rank_low"] > 15 and ranks.loc[MARKUP, "rank_high"] == len(ranks)
    tests = result.tables["rank_tests"].query("measure == 'accuracy' and model == @MARKUP")
    assert (tests["other_is"] == "higher").sum() + 1 == ranks.loc[MARKUP, "rank_low"]


def test_a_group_has_its_seeds_mean_and_at_least_their_interval(result):
    scores = result.scores.query("measure == 'kappa'").set_index("model")
    seeds = scores.loc[["recipe #1", "recipe #2", "recipe #3"], "value"]
    assert scores.loc["recipe", "value"] == pytest.approx(seeds.mean())
    assert scores.loc["recipe", "high"] - seeds.mean() > t.ppf(0.975, 2) * seeds.sem()
    comparisons = result.tables["comparisons"]
    assert {*comparisons["model"], *comparisons["other_model"]} == {"recipe", MARKUP}
    assert comparisons["verdict"].tolist() == ["undecided"] * 2


def test_the_papers_table_has_ranks_neighbours_and_people(result):
    latex = result.to_latex()
    assert r"\textbf{recipe}" in latex and r"a\_\&\%" in latex and "recipe \\#1" not in latex
    assert "The row recipe is the mean of 3 models." in latex
    known = result.ranks.query("measure == 'kappa' and family != 'Yours'")["model"].tolist()
    for text in ("Rank", *known[:5], "People", "Best baseline"):
        assert f"{text} &" in latex
    assert f"{known[12]} &" not in latex
    assert dn.scorecard(only="cue-conflict").to_latex().count("InternVL-Chat 1.1 & 1{--}") == 1


def test_figures_keep_their_released_names_with_and_without_a_model(result):
    for scorecard in (result, dn.scorecard(only="edges")):
        assert {"scorecard", "accuracy"} <= {figure.name for figure in scorecard.report.figures}


def test_the_page_sorts_filters_and_links_offline(result, browser, tmp_path):
    page, errors = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(result.save(tmp_path).as_uri())

    def read_column(number):
        return page.locator(f"#leaderboard td:nth-child({number})").all_inner_texts()

    assert read_column(2) == result.ranks.query("measure == 'kappa'")["model"].tolist()
    assert page.locator("main b").count() == 0 and MARKUP in page.locator(".answer").first.inner_text()
    page.dblclick("#leaderboard [data-key=accuracy]")
    assert (read_column(2)[0], read_column(7)[-1]) == ("BagNet-9", "–")
    page.select_option("[name=family]", "BagNet")
    page.click("#leaderboard [data-key=model]")
    assert read_column(2) == ["BagNet-9", "BagNet-17", "BagNet-33"]
    page.click("#leaderboard [data-key=model]")
    page.select_option("[name=score]", "Accuracy on edges")
    page.select_option("[name=focus]", "ResNet-50 (SIN)")
    assert (read_column(2), read_column(4)) == (["BagNet-33", "BagNet-17", "BagNet-9"], ["below"] * 3)
    page.locator(".lead").first.get_by_role("link", name="edges").click()
    assert page.locator("h1").inner_text() == "Scorecard: edges"
    page.locator("header a").click()
    assert page.url == (tmp_path / "index.html").as_uri() and not errors
    assert json.loads((tmp_path / "summary.json").read_text())["ranks"]["recipe"]["edges"]["kappa"]["rank"]
    assert (tmp_path / "scorecard.tex").read_text() == result.to_latex()


def test_steps_are_plotted_in_numeric_order_and_the_last_is_ranked(published):
    steps = {1000: create_model("last", 1), 200: create_model("net", 2), 500: create_model("net", 3)}
    result = dn.scorecard(steps=steps, only="edges", data=published)
    line = result.figures["steps"].axes[1].lines[0]
    values = result.scores.query("measure == 'kappa'").set_index("model")["value"]
    assert line.get_xydata().tolist() == [
        [200, values["step 200"]],
        [500, values["step 500"]],
        [1000, values["last"]],
    ]
    assert set(result.ranks.query("family == 'Yours'")["model"]) == {"last"}
    assert result.report.answer[0].startswith("last (step 1,000) ranks")
    previous = dn.scorecard(create_model("previous", 4), only="edges", data=published)
    changes = dn.scorecard(steps=steps, only="edges", data=published, against=previous).changes
    assert set(changes["model"]) == {"last"}


def test_checkpoints_share_one_notice_of_their_assumptions(published):
    torch.manual_seed(0)
    modules = [torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 1000)) for _ in range(2)]
    models = [
        dn.load_model(m, name="net", input_size=8, device="cpu", **IMAGENET_NORMALIZATION) for m in modules
    ]
    notices = dn.scorecard(groups={"a": models}, only="edges", data=published).notices
    (notice,) = (notice for notice in notices if "assumed" in notice)
    assert notice.startswith("For a #1, a #2, the usual values were assumed: ImageNet's classes.")


def test_a_known_models_weights_are_listed_once_and_its_name_is_not_enough(published, monkeypatch):
    model = create_model("mine")
    monkeypatch.setitem(read_arrays("fingerprint/"), "ViT-S", np.array(reference.compute_fingerprint(model)))
    result = dn.scorecard([model, create_model("AlexNet", 1)], only="edges", data=published)
    names = set(result.ranks["model"])
    assert {"mine", "AlexNet", "AlexNet (known)"} <= names and "ViT-S" not in names
    assert result.report.answer[0].startswith("mine (the known ViT-S) ranks")
    row = result.ranks.query("model == 'mine'").iloc[0]
    expected = ["Yours", "classifier", MODELS["ViT-S"].imagenet_accuracy]
    assert row[["family", "protocol", "imagenet_accuracy"]].tolist() == expected


@pytest.mark.slow
def test_a_known_model_is_recognised_by_its_weights():
    model = replace(dn.load_model("mobilenetv3_small_100.lamb_in1k", device="cpu"), name="mine")
    assert reference.find_known_model(model, None) == "MobileNetV3-S"


def test_a_copy_without_published_answers_has_a_notice_and_a_damaged_one_is_refused(published, tmp_path):
    shutil.copytree(published / "rgeirhos", tmp_path / "rgeirhos")
    result = dn.scorecard(create_model("net"), only="edges", data=tmp_path)
    assert "lacks the answers of 32 published models" in result.notices[0]
    paired = dn.scorecard(create_model("net"), only="edges", data=published).ranks
    assert set(result.ranks["model"]) == set(paired["model"])
    assert (
        1
        < result.ranks.query("model == 'net'")["rank_low"].min()
        < paired.query("model == 'net'")["rank_low"].min()
    )
    (path := list_answer_files("edges")["AlexNet"].get_path(tmp_path)).parent.mkdir(parents=True)
    path.write_text("edited")
    with pytest.raises(dn.DissonanceError, match=r"differ from the published ones: .*alexnet"):
        read_known_values(DATASETS["edges"], None, tmp_path)


@pytest.mark.filterwarnings("ignore:Downloading")
def test_the_download_includes_each_published_answer_with_its_commit(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(downloads, "download_files", lambda *arguments: calls.append(arguments))
    download_datasets([DATASETS["cue-conflict"]], tmp_path, None)
    ((files, commits, *_),) = calls
    assert len({*files} - {*DATASETS["cue-conflict"].files}) == 62
    assert {file.repository for file in files} == set(commits)


def test_a_refusal_in_published_answers_is_no_answer(tmp_path):
    path = tmp_path / "answers.csv"
    path.write_text('image,response,pred_label\ncat1-dog2,"No,\nsorry",None\ncat2-dog1,H,cat\n')
    assert read_answers(path) == {"cat1-dog2.png": "", "cat2-dog1.png": "cat"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--group", "a.toml"], "both sides of an '='"),
        (["--group", "a=b.toml"], "'a' has 1 model"),
        (["--step", "last=b.toml"], "'last'; expected a whole number"),
    ],
)
def test_bad_groups_and_steps_get_one_error(run, arguments, message):
    with pytest.raises(dn.DissonanceError, match=message):
        run("scorecard", *arguments)


def test_the_command_collects_groups_and_steps(run, monkeypatch):
    monkeypatch.setattr("dissonance.scorecards.api.scorecard", scorecard := Mock(side_effect=LookupError))
    with pytest.raises(LookupError):
        run("scorecard", "--group=a=x", "--group=a=epoch=3.toml", "--step=20=y", "--step=020=z")
    options = scorecard.call_args.kwargs
    assert (options["groups"], options["steps"]) == ({"a": ["x", "epoch=3.toml"]}, {20: ["y", "z"]})


def test_trends_separate_families_from_their_members():
    """The score rises with a family's accuracy, and falls with a model's within its family."""
    rows = add_model_columns(
        read_reference_scores().query("dataset == 'cue-conflict' and measure == 'kappa'")
    )
    means = rows.groupby("family")["imagenet_accuracy"].transform("mean")
    rows["value"] = (
        2 * means - rows["imagenet_accuracy"] + np.random.default_rng(0).normal(0, 0.02, len(rows))
    )
    within, across = correlate_with_accuracy(rows).itertuples()
    assert (within.verdict, across.verdict) == ("lower", "higher")
    expected = pearsonr(*rows.groupby("family")[["imagenet_accuracy", "value"]].mean().to_numpy().T)
    assert (across.r, across.r_low, across.r_high) == pytest.approx(
        (expected[0], *expected.confidence_interval())
    )
    design = pd.get_dummies(rows["family"], dtype=float).assign(x=rows["imagenet_accuracy"]).to_numpy()
    coefficients, (residual,), rank, _ = np.linalg.lstsq(design, rows["value"])
    error = np.sqrt(residual / (len(rows) - rank) * np.linalg.inv(design.T @ design)[-1, -1])
    assert np.log(within.p) == pytest.approx(np.log(2 * t.cdf(coefficients[-1] / error, len(rows) - rank)))
