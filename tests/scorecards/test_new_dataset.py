"""The toy data set of CONTRIBUTING.md, with simulated people."""

import subprocess

import pandas as pd
import pytest
from networks import ColourNetwork, save_photos
from typer.testing import CliRunner

import dissonance as dn
from dissonance.cli.app import app
from dissonance.scorecards import published
from dissonance.scorecards.protocol import Publication
from dissonance.scorecards.registry import DATASETS
from dissonance.scorecards.trials import TrialDataset

pytestmark = pytest.mark.filterwarnings("ignore:Two people share about 12 items")
COLOURS = ("red", "green", "blue")
ITEMS = [f"{colour}{index}" for colour in COLOURS for index in range(4)]


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    """Publish the files in a Git repository, list their checksums and register the data set."""
    repository = tmp_path / "data/lab/colours"
    save_photos(repository / "stimuli", [f"{item}.png" for item in ITEMS])
    (repository / "stimuli/red0.png").write_bytes((repository / "stimuli/blue0.png").read_bytes())
    rows = [
        (f"p{person}", item, "blue" if index in (0, person) else item[:-1], item[:-1])
        for person in (1, 2, 3)
        for index, item in enumerate(ITEMS)
    ]
    trials = pd.DataFrame(rows, columns=["observer", "item", "response", "truth"])
    trials.to_csv(repository / "trials.csv", index=False)
    script = (
        "git init -q && git add . && "
        "git ls-tree -r --format='%(objectname),%(objectsize),%(path)' $(git write-tree)"
    )
    (tmp_path / "colours.csv").write_bytes(subprocess.check_output(script, shell=True, cwd=repository))
    dataset = TrialDataset(
        name="colours",
        publication=Publication("lab/colours", "COMMIT", "geirhos2019", "The stimuli are CC BY 4.0."),
        description="Three simulated people named the colour of 12 images.",
        limits="With 12 images, only large differences show.",
        classes=("red", "green", "blue"),
        stimulus_directory="stimuli",
    )
    monkeypatch.setattr(published, "CHECKSUM_DIRECTORY", tmp_path)
    monkeypatch.setitem(DATASETS, dataset.name, dataset)
    return tmp_path / "data"


@pytest.fixture
def model():
    return dn.load_model(ColourNetwork(), name="net", classes=list(COLOURS), input_size=16, mean=0, std=1)


def test_a_declared_dataset_gets_scores_changes_and_a_report(data_directory, model, tmp_path):
    result = dn.scorecard(model, only="colours", data=data_directory)
    # The model is wrong on 1 of 12 items, and each person on that one and another.
    expected_agreement = (11 * 10 + 1 * 2) / 144
    kappa = (11 / 12 - expected_agreement) / (1 - expected_agreement)
    assert result.scores["value"].tolist() == pytest.approx([11 / 12, kappa])
    page = result.save(tmp_path / "scorecard")
    assert 'href="colours/index.html"' in page.read_text("utf-8")
    repeated = dn.scorecard(model, only="colours", data=data_directory, against=page.parent)
    assert repeated.changes["difference"].tolist() == [0, 0]


def test_the_scheduler_and_precision_reach_the_inference_layer(data_directory, model, monkeypatch):
    calls = []

    def map_locally(executor, function, model, jobs):
        for key, arguments in jobs:
            calls.append((executor.scheduler, arguments[0].keywords["half_precision"]))
            yield key, function(model, *arguments)

    monkeypatch.setattr("dissonance.inference.executor.Executor.map", map_locally)
    options = {"scheduler": "mock", "half_precision": False}
    result = dn.scorecard(model, only="colours", data=data_directory, **options)
    assert (calls, result.scores["value"][0]) == ([("mock", False)], 11 / 12)


HOOKED_MODELS = """
from networks import ColourNetwork as create_plain

def create_hooked():
    network = create_plain()
    network.register_forward_hook(lambda module, inputs, output: -output)
    return network
"""


def test_fail_on_fall_detects_a_model_that_differs_only_by_a_hook(data_directory, tmp_path):
    """The names and weights are equal, so a cache that ignored hooks would report no change."""
    (tmp_path / "factory.py").write_text(HOOKED_MODELS)

    def run_scorecard(factory, *options):
        file = tmp_path / "model.toml"
        settings = f"name = 'net'\ninput_size = 16\nclasses = {list(COLOURS)}\nmean = 0\nstd = 1\n"
        file.write_text(f"architecture = 'factory.py:{factory}'\n{settings}")
        arguments = ["scorecard", "--only", "Colours", "--data", data_directory, "--model", file, *options]
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    run_scorecard("create_plain", "--out", tmp_path / "before")
    options = ["--against", tmp_path / "before", "--fail-on-fall", "--out", tmp_path / "after"]
    assert run_scorecard("create_plain", *options).exit_code == 0
    result = run_scorecard("create_hooked", *options)
    assert result.exit_code == 3
    assert "On colours, net is below the earlier net in accuracy" in result.stdout
    assert "fell: accuracy on colours" in result.stdout
