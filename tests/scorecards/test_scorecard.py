"""The scorecard, on the published files of the three data sets that the real data has whole."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from networks import IMAGENET_NORMALIZATION
from PIL import Image
from published_data import copy_published_files
from scipy.io import savemat

import dissonance as dn
from dissonance.inference import LOCAL, attributions
from dissonance.io.files import replace_outputs
from dissonance.report.document import FigureSpec, Report
from dissonance.scorecards import published as downloads
from dissonance.scorecards.outputs import Outputs, read_outputs
from dissonance.scorecards.protocol import RunOptions
from dissonance.scorecards.reference import KNOWN_MODELS, read_reference_scores
from dissonance.scorecards.registry import DATASETS, read_attention
from dissonance.scorecards.tables import parse_scores, tabulate_scores
from dissonance.scorecards.trends import correlate_with_accuracy

pytestmark = pytest.mark.filterwarnings("ignore:For .*, the usual values were assumed")
TRIALS = ["edges", "silhouettes"]


@pytest.fixture(scope="module")
def published(data, tmp_path_factory):
    return copy_published_files(data, [*TRIALS, "outlines"], tmp_path_factory.mktemp("published"))


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setattr(downloads, "download_files", lambda *_: pytest.fail("A download began."))


def create_untrained_model(name, seed=0, classes=None):
    torch.manual_seed(seed)
    layers = torch.nn.Conv2d(3, 8, 8, 8), torch.nn.ReLU(), torch.nn.Flatten()
    module = torch.nn.Sequential(*layers, torch.nn.Linear(128, len(classes) if classes else 1000))
    return dn.load_model(
        module, name=name, input_size=32, classes=classes, device="cpu", **IMAGENET_NORMALIZATION
    )


@pytest.fixture(scope="module")
def resnet50(published):
    return dn.scorecard("resnet50.a1_in1k", only=TRIALS, data=published)


@pytest.fixture(scope="module")
def saved(published, tmp_path_factory):
    """An untrained model's scorecard, and its directory."""
    result = dn.scorecard(create_untrained_model("first-net", seed=2), only=TRIALS, data=published)
    return result, result.save(tmp_path_factory.mktemp("saved")).parent


@pytest.mark.slow
def test_resnet50_has_its_published_accuracies(resnet50):
    """Gavrikov and Keuper (2024)."""
    scores = resnet50.tables["scorecard"].set_index(["measure", "dataset"])
    assert scores.loc["accuracy", "value"].to_dict() == {"edges": 0.225, "silhouettes": 0.55625}
    assert (scores["low"] < scores["value"]).all() and (scores["value"] < scores["high"]).all()
    assert scores["chance"].tolist() == [1 / 16, 0, 1 / 16, 0]


def test_kappa_is_the_mean_over_people_of_cohens_kappa(saved):
    from sklearn.metrics import cohen_kappa_score

    result = saved[0]
    trials = result.results["edges"].trials
    right = trials.assign(right=trials["response"] == trials["truth"]).pivot(
        index="item", columns="observer", values="right"
    )
    model = right.pop("first-net")
    expected = np.mean([cohen_kappa_score(model, right[person]) for person in right])
    assert result.scores.query("dataset == 'edges' and measure == 'kappa'")["value"].item() == pytest.approx(
        expected
    )


def test_no_model_that_always_gives_one_answer_beats_the_baseline(saved, published):
    """Some of them beat chance, since people find some classes easy."""
    dataset, items = DATASETS["silhouettes"], saved[0].outputs.answers["silhouettes"]["first-net"]
    answers = {answer: dict.fromkeys(items, answer) for answer in dataset.classes}
    trial_data = dataset.load(published, Outputs(models=list(answers), tolerance=0.4))
    analysis = dataset.analyse(trial_data, answers, RunOptions(0.4, False, True, LOCAL))
    kappas = tabulate_scores(analysis.records, {}).query("measure == 'kappa'")
    assert (kappas["against_chance"] == "higher").any() and (kappas["against_baseline"] != "higher").all()
    assert kappas["baseline"].iloc[0] == pytest.approx(kappas["value"].max())


def test_the_files_have_every_score_and_each_row_links_to_its_report(saved):
    result, directory = saved
    table = pd.read_csv(directory / "scorecard.csv")
    assert list(table)[:8] == ["model", "dataset", "measure", "value", "low", "high", "baseline", "people"]
    fields = json.loads((directory / "summary.json").read_text())["scores"]
    for row in table.itertuples():
        assert fields[row.model][row.dataset][row.measure]["value"] == pytest.approx(row.value, abs=1e-5)
        assert f'href="{row.dataset}/index.html"' in (directory / "index.html").read_text()
        assert (directory / row.dataset / "index.html").is_file()
    assert "Geirhos et al. (2019). The stimuli are CC BY 4.0." in result.tables["datasets"]["credit"].tolist()


@pytest.mark.slow
def test_the_shipped_scores_are_what_the_command_gives(resnet50):
    shipped = read_reference_scores().query("model == 'ResNet-50' and dataset in @TRIALS")
    np.testing.assert_allclose(shipped["value"], resnet50.scores["value"], atol=1e-5)


def test_the_shipped_scores_agree_with_published_ones():
    scores = read_reference_scores().set_index(["model", "dataset", "measure"])
    assert set(scores.index.unique("dataset")) == set(DATASETS)
    conflict = scores.loc["ResNet-50"].loc["cue-conflict"]
    assert conflict.loc["accuracy", "value"] == pytest.approx(0.1734, abs=1.1 / 1280)
    assert conflict.loc["shape_bias", ["value", "people"]].tolist() == pytest.approx(
        [0.2099, 0.9587], abs=2e-3
    )


def test_with_no_model_the_known_ones_are_drawn_without_pytorch(command, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    process = command("scorecard", cwd=tmp_path)
    assert process.returncode == 0 and " torch\n" not in process.stderr
    assert (
        pd.read_csv(tmp_path / "scorecard" / "scorecard.csv")["model"].tolist()
        == read_reference_scores()["model"].tolist()
    )
    assert "Where does ResNet-50 rank?" in (tmp_path / "scorecard" / "index.html").read_text()


def test_scores_that_ignore_accuracy_seldom_show_a_trend():
    rng, scores = np.random.default_rng(0), read_reference_scores().query("measure != 'accuracy'")
    trends = [correlate_with_accuracy(scores.assign(value=rng.normal(size=len(scores)))) for _ in range(100)]
    assert sum((trend["verdict"] != "undecided").any() for trend in trends) <= 9


@pytest.mark.slow
def test_a_fall_is_detected(resnet50, published):
    result = dn.scorecard(create_untrained_model("broken"), only=TRIALS, data=published, against=resnet50)
    falls = result.falls.set_index(["dataset", "measure"])["difference"]
    now = result.scores.set_index(["dataset", "measure"])["value"]
    assert falls["silhouettes", "accuracy"] == pytest.approx(now["silhouettes", "accuracy"] - 0.55625)
    assert falls["silhouettes", "kappa"] < -0.2
    assert (result.scores["against_baseline"] != "higher").all()


def test_importing_the_package_does_not_shadow_the_function():
    code = "import dissonance.scorecards.cli, dissonance as dn; assert callable(dn.scorecard)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_table_of_scores_round_trips_through_records():
    scores = read_reference_scores()
    outlines = scores.dropna(subset="object_outline").set_index("dataset")["object_outline"].to_dict()
    pd.testing.assert_frame_equal(tabulate_scores(parse_scores(scores), outlines), scores)


def test_a_model_named_like_a_reference_model_has_its_own_row(published):
    figure = dn.scorecard(create_untrained_model("ResNet-50"), only="edges", data=published).figures[
        "scorecard"
    ]
    labels = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    scored = set(read_reference_scores().query("dataset == 'edges'")["model"])
    known_count = sum(model.name in scored for model in KNOWN_MODELS)
    assert (len(labels), labels[0]) == (known_count + 1, "ResNet-50")


def test_a_model_has_not_changed_from_itself_and_is_not_run_again(saved, published, monkeypatch):
    monkeypatch.setattr(
        "dissonance.inference.executor.Executor.map_rows", lambda *_: pytest.fail("A model ran.")
    )
    again = dn.scorecard(
        create_untrained_model("first-net", seed=2), only="edges", data=published, against=saved[1]
    )
    assert again.falls.empty and again.changes["difference"].tolist() == [0, 0]
    assert again.report.answer == ["No score is shown to have fallen."]


def test_reports_of_other_scores_do_not_outlive_their_scorecard(saved, published, tmp_path):
    shutil.copytree(saved[1], tmp_path, dirs_exist_ok=True)
    dn.scorecard(create_untrained_model("<b>other"), only="edges", data=published).save(tmp_path)
    assert not (tmp_path / "silhouettes" / "index.html").exists()
    assert "first-net" not in (tmp_path / "edges" / "index.html").read_text()
    assert "<b>other" not in (tmp_path / "index.html").read_text()


def test_the_known_models_never_replace_a_models_scorecard(saved):
    with pytest.raises(dn.DissonanceError, match="holds a model's scorecard"):
        dn.scorecard().save(saved[1])
    assert (saved[1] / "edges" / "index.html").exists()


def test_normalised_names_keep_their_scores_and_omissions_are_reported(published):
    models = [
        create_untrained_model(name, seed) for seed, name in enumerate(["1.0", "subject-01", "epoch 2 "])
    ]
    previous = dn.scorecard(models[1], only="edges", data=published)
    result = dn.scorecard(models, only=TRIALS, data=published, against=previous, mapping={"kat": ["tabby"]})
    rows = result.scores.query("model == 'subject-01' and dataset == 'edges'")
    assert rows["value"].tolist() == previous.scores["value"].tolist()
    assert "lacks silhouettes" in result.notices[0] and "'kat'" in result.notices[1]


def test_outlines_resume_and_an_untrained_model_beats_no_baseline(published, monkeypatch):
    model, explained = create_untrained_model("untrained", seed=1), []

    def interrupt_once(*arguments, estimate=attributions.estimate_shapley_values, **options):
        explained.append(arguments)
        if len(explained) == 5:
            raise KeyboardInterrupt
        return estimate(*arguments, **options | {"budget": 32})

    monkeypatch.setattr(attributions, "estimate_shapley_values", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        dn.scorecard(model, only="outlines", data=published)
    result = dn.scorecard(model, only="outlines", data=published)
    assert len(explained) == 66 + 1
    row = result.scores.iloc[0]
    assert row[["people", "object_outline", "baseline"]].tolist() == pytest.approx(
        [0.64, 0.66, 0.46], abs=0.02
    )
    assert "higher" not in (row["against_chance"], row["against_baseline"])
    ranking = result.run.rankings["outlines", "tau"]
    assert ranking.values[ranking.names.index("untrained")] == pytest.approx(row["value"])
    again = dn.scorecard(model, only="outlines", data=published, against=result)
    assert again.changes[["measure", "difference", "verdict"]].to_numpy().tolist() == [
        ["tau", 0, "undecided"]
    ]


def test_each_photo_of_attention_has_its_own_ratings(tmp_path):
    for number in (1, 11):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(tmp_path / f"image_r_{number}.jpg")
        savemat(tmp_path / f"img{number}_patchRate.mat", {"map": np.array([[1e-10, number * 1e-10]])})
    photos = read_attention(sorted(tmp_path.iterdir()))
    assert {photo.path.stem: round(1 / photo.people.min()) for photo in photos} == {
        "image_r_1": 1,
        "image_r_11": 11,
    }


def test_a_model_without_the_classes_is_told_before_any_download():
    flags = "--only attention --only objects --only materials --only occlusion"
    message = rf"pets cannot be scored on cue-conflict.*'airplane'.*--mapping.*add {flags}\.$"
    with pytest.raises(dn.DissonanceError, match=message):
        dn.scorecard(create_untrained_model("pets", classes=["cat", "dog"]))


def test_a_damaged_copy_is_named_and_never_scored(published, tmp_path):
    shutil.copytree(published / "rgeirhos", tmp_path / "rgeirhos")
    next(tmp_path.rglob("edges/cat/cat1.png")).write_bytes(b"")
    with pytest.raises(dn.DissonanceError, match=r"differ from the published ones: .*cat1\.png"):
        dn.scorecard(create_untrained_model("any"), only="edges", data=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "sketches"], "no data set 'sketches'"),
        (["--fail-on-fall"], "needs an earlier scorecard"),
        (["--against", "scorecard", "--model", "m"], "would be replaced"),
        (["--against", "elsewhere"], "Name a model"),
        (["--against", "elsewhere", "--model", "m"], "has no outputs.json"),
        (["--download-only", "--model", "m"], "scores nothing"),
        (["--tolerance", "0.9"], "tolerance=0.9"),
    ],
)
def test_bad_options_get_one_error(run, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(dn.DissonanceError, match=message):
        run("scorecard", *arguments)
    assert not any(tmp_path.iterdir())


def test_two_models_need_two_names():
    with pytest.raises(dn.DissonanceError, match="'same' is taken"):
        dn.scorecard([create_untrained_model("same"), create_untrained_model("same", seed=1)])


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.fixture
def small_scorecard(saved):
    """Its reports have no figures, which take most of the time to save."""
    result = replace(saved[0], results={"edges": replace(saved[0].results["edges"])})
    for part in (result, result.results["edges"]):
        vars(part)["report"] = Report("Small")
    return result


def test_other_commands_reports_are_kept(small_scorecard, tmp_path):
    judgments = small_scorecard.results["edges"]
    for name in ("first/attention", "second/edges", "third"):
        judgments.save(tmp_path / name)
    before = read_files(tmp_path)
    small_scorecard.save(tmp_path / "first")
    for result, name in [
        (small_scorecard, "second"),
        (small_scorecard, "third"),
        (judgments, "first"),
        (judgments, "first/edges"),
    ]:
        with pytest.raises(dn.DissonanceError, match=r"would be (lost|overwritten)"):
            result.save(tmp_path / name)
    assert before.items() <= read_files(tmp_path).items()


@pytest.mark.parametrize("cause", ["edited file", "Ctrl-C"])
def test_a_failed_replacement_leaves_the_whole_scorecard(saved, small_scorecard, tmp_path, cause):
    shutil.copytree(saved[1], tmp_path, dirs_exist_ok=True)
    if cause == "edited file":
        (tmp_path / "edges/summary.json").write_text("edited")
    else:
        chart = FigureSpec("chart", "", "", Mock(side_effect=KeyboardInterrupt))
        small_scorecard.results["edges"].report.pictures.append(chart)
    before = read_files(tmp_path)
    with pytest.raises(dn.DissonanceError if cause == "edited file" else KeyboardInterrupt):
        small_scorecard.save(tmp_path)
    assert read_files(tmp_path) == before


def test_a_scorecard_with_a_record_for_each_report_is_replaced(saved, small_scorecard, tmp_path):
    for name in (".", *TRIALS, "attention"):
        replace_outputs(tmp_path / name, "report", [("index.html", "old")])
    replace_outputs(tmp_path, "scorecard", [("outputs.json", saved[0].outputs.model_dump_json())])
    small_scorecard.save(tmp_path)
    remaining = [path for path, content in read_files(tmp_path).items() if content == b"old"]
    assert remaining == [tmp_path / "attention/index.html"]


def test_the_trend_with_accuracy_does_not_depend_on_only():
    complete = dn.scorecard()
    for name in DATASETS:
        result = dn.scorecard(only=name)
        assert result.report.chapters[-1].answer == complete.report.chapters[-1].answer
        assert result.tables["against_accuracy"].equals(complete.tables["against_accuracy"])


def test_the_page_and_summary_show_the_resolved_mapping(saved):
    groups = json.loads((saved[1] / "summary.json").read_text())["label_groups"]["first-net"]
    assert (len(groups), groups["airplane"], len(groups["dog"])) == (16, ["airliner"], 109)
    assert "airliner" in (saved[1] / "index.html").read_text()


def test_outputs_in_the_format_of_release_0_2_are_read(tmp_path):
    stored = {
        "format": 1,
        "version": "0.2.0",
        "models": ["net"],
        "tolerance": 0.4,
        "answers": {"edges": {"net": {"cat1": "dog"}}},
        "explanations": {
            "outlines": {"net": {"ant1": {"label": "ant", "values": [1.5], "errors": [0.5], "passes": 64}}}
        },
        "segments": {"outlines": {"ant1": "iVBORw=="}},
    }
    (tmp_path / "outputs.json").write_text(json.dumps(stored))
    outputs = read_outputs(tmp_path)
    assert json.loads(outputs.model_dump_json()) == stored | {"embeddings": {}, "fitted_heads": []}
    assert outputs.segments["outlines"]["ant1"] == b"\x89PNG"
