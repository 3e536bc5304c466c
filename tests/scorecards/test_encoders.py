"""Backbones, fitted heads, and the data sets that need only an embedding."""

from dataclasses import replace

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from networks import IMAGENET_NORMALIZATION
from PIL import Image
from published_data import copy_published_files
from sklearn.linear_model import LogisticRegression

import dissonance as dn
from dissonance.models.heads import fit_head, predict_held_out
from dissonance.scorecards import published as downloads
from dissonance.scorecards.occlusion import CONDITIONS
from dissonance.scorecards.reference import read_reference_scores
from dissonance.scorecards.registry import DATASETS
from dissonance.stats.records import Reference

pytestmark = pytest.mark.filterwarnings("ignore::dissonance.errors.DissonanceWarning")


class Encoder(torch.nn.Module):
    def __init__(self, seed, class_count):
        super().__init__()
        torch.manual_seed(seed)
        self.features = torch.nn.Sequential(torch.nn.Conv2d(3, 6, 8, 8), torch.nn.ReLU(), torch.nn.Flatten())
        self.head = torch.nn.Linear(96, class_count) if class_count else torch.nn.Identity()

    def forward(self, batch):
        return self.head(self.features(batch))


def create_model(name, seed=0, class_count=0):
    model = dn.load_model(
        Encoder(seed, class_count), name=name, input_size=32, device="cpu", **IMAGENET_NORMALIZATION
    )
    return model if class_count else replace(model, known_classes=None)


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setattr(downloads, "download_files", lambda *_: pytest.fail("A download began."))


@pytest.fixture(scope="module")
def published(data, tmp_path_factory):
    return copy_published_files(data, ["edges", "objects", "materials"], tmp_path_factory.mktemp("published"))


@pytest.fixture(scope="module")
def backbone_scorecard(published):
    return dn.scorecard(create_model("backbone"), data=published)


def test_a_backbone_is_scored_where_it_can_be_and_told_the_rest(backbone_scorecard):
    scores = backbone_scorecard.scores
    assert scores["measure"].tolist() == ["spearman", "triplet_agreement"]
    assert scores["people"].tolist() == pytest.approx([0.48, 0.75], abs=0.01)
    assert scores["baseline"].tolist() == pytest.approx([0.02, 0.65], abs=0.02)
    for row, ranking in zip(scores.itertuples(), backbone_scorecard.run.rankings.values(), strict=True):
        assert ranking.values[ranking.names.index("backbone")] == pytest.approx(row.value)
    skipped, absent = backbone_scorecard.notices[:2]
    assert "cue-conflict" in skipped and "attention" in skipped and "--examples" in skipped
    assert "lacks occlusion" in absent
    assert "Mur et al. (2013)" in backbone_scorecard.results["objects"].report.credit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "edges"}, "cannot be scored on edges.*--examples"),
        ({"only": ["objects", "occlusion"]}, "files are missing"),
    ],
)
def test_a_dataset_in_only_is_never_skipped(published, options, message):
    with pytest.raises(dn.DissonanceError, match=message):
        dn.scorecard(create_model("backbone"), data=published, **options)


def test_a_classifier_scores_as_its_backbone_against_stored_embeddings(
    backbone_scorecard, published, tmp_path
):
    (tmp_path / "outputs.json").write_text(backbone_scorecard.outputs.model_dump_json())
    result = dn.scorecard(create_model("classifier", class_count=1000), data=published, against=tmp_path)
    assert result.changes["dataset"].tolist() == ["objects", "materials"]
    assert result.changes["difference"].tolist() == pytest.approx([0, 0], abs=1e-3) and result.falls.empty
    assert result.scores["dataset"].unique().tolist() == ["edges", "objects", "materials"]


def test_an_onnx_classifier_keeps_the_datasets_that_need_no_embedding(published, tmp_path):
    helper, float_type = onnx.helper, onnx.TensorProto.FLOAT
    weights = np.random.default_rng(0).normal(size=(3 * 16 * 16, 1000)).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("Flatten", ["x"], ["flat"]), helper.make_node("MatMul", ["flat", "w"], ["y"])],
        "linear",
        [helper.make_tensor_value_info("x", float_type, ["n", 3, 16, 16])],
        [helper.make_tensor_value_info("y", float_type, ["n", 1000])],
        [onnx.numpy_helper.from_array(weights, "w")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), tmp_path / "net.onnx")
    result = dn.scorecard(dn.load_model(tmp_path / "net.onnx", **IMAGENET_NORMALIZATION), data=published)
    assert list(result.results) == ["edges"]
    assert "objects" in result.notices[0] and "needs an embedding" in result.notices[0]


def test_a_fitted_head_is_marked_and_never_ranked_among_classifiers(published, tmp_path):
    rng = np.random.default_rng(0)
    for name in DATASETS["edges"].classes:
        (tmp_path / name).mkdir()
        for index in range(2):
            Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).save(
                tmp_path / name / f"{index}.png"
            )
    models = [create_model("backbone"), create_model("classifier", 1, 1000)]
    result = dn.scorecard(models, only=["edges", "objects"], data=published, examples=tmp_path)
    subjects = {name: part.records.subjects for name, part in result.results.items()}
    assert subjects == {
        "edges": ["classifier"],
        "edges-fitted-head": ["backbone (fitted head)"],
        "objects": ["backbone", "classifier"],
    }
    assert set(result.scores.query("dataset == 'edges'")["model"]) == {"classifier", "backbone (fitted head)"}
    assert not result.records.select(dataset="edges").list_contrasts(Reference.MODEL)
    figures = {picture.name: picture for picture in result.report.pictures}
    assert "fitted head" not in figures["scorecard"].text
    assert (
        "backbone (fitted head)" in figures["fitted_head"].text
        and "ResNet" not in figures["fitted_head"].text
    )
    with pytest.raises(dn.DissonanceError, match="there is none in classifier"):
        dn.scorecard(models[1], only="edges", data=published, examples=tmp_path)


@pytest.mark.parametrize("shape", [(30, 200), (90, 5)])
def test_a_head_equals_scikit_learns_with_more_or_fewer_features_than_examples(shape):
    points, labels = np.random.default_rng(0).normal(size=shape), np.arange(shape[0]) % 3
    centred = points - points.mean(axis=0)
    head, peer = fit_head(points, labels), LogisticRegression().fit(centred / centred.std(), labels)
    np.testing.assert_allclose(head.weight * centred.std(), peer.coef_, atol=5e-3)


def test_a_head_never_sees_the_object_that_it_classifies():
    """An embedding that encodes only the object's identity scores 1 if it leaks, and else about 0.25."""
    objects = np.tile(np.arange(40), 2)
    labels, folds, is_example = objects % 4, objects % 5, np.arange(80) < 40
    assert (predict_held_out(np.eye(40)[objects], labels, folds, is_example) == labels).mean() < 0.5
    assert (predict_held_out(np.eye(4)[labels], labels, folds, is_example) == labels).all()


def test_occlusion_joins_simulated_trials_to_the_published_file_names(tmp_path, monkeypatch):
    """Each class has one pattern, but `lowpass` shows only trees. People err there, and on each object 1."""
    dataset, rng, rows = DATASETS["occlusion"], np.random.default_rng(0), []
    classes = ["banana", "bird", "building", "bus", "cat", "firehydrant", "person", "tree"]
    patterns = dict(zip(classes, rng.integers(0, 256, (8, 8, 8), np.uint8), strict=True))
    for path in dataset.list_paths(tmp_path)[1:]:
        path.parent.mkdir(parents=True, exist_ok=True)
        name = next(name for name in classes if path.stem.rstrip("0123456789").endswith(name))
        Image.fromarray(patterns["tree" if path.parent.name == "lowpass" else name]).save(path)
    for task in CONDITIONS["condition"]:
        rows += [
            (person, task, f"{name}{number}", number != 1 and task != "scrambling_lowpass")
            for person in range(3)
            for name in classes
            for number in range(1, 11)
        ]
    (trials_path := dataset.list_paths(tmp_path)[0]).parent.mkdir()
    pd.DataFrame(rows, columns=["subj", "task", "image", "acc"]).to_csv(trials_path)
    monkeypatch.setattr("dissonance.scorecards.scoring.require_intact", lambda *_: None)
    monkeypatch.setattr("dissonance.lenses.judgments.analysis.conditions.RESAMPLES", 50)
    model = create_model("backbone")
    result = dn.scorecard(model, only="occlusion", data=tmp_path)
    assert result.scores["value"].tolist() == pytest.approx([(16 + 1 / 8) / 17, 0])
    assert result.scores["people"].tolist() == pytest.approx([0.9 * 16 / 17, 1])
    report = result.results["occlusion"].report
    panel = report.lead.figure.axes[-1]
    assert panel.get_title() == "Phase scrambling" and len(report.lead.figure.axes) == 8
    np.testing.assert_allclose([line.get_ydata() for line in panel.lines[:2]], [[0.9, 0.9, 0], [1, 1, 1 / 8]])
    repeated = dn.scorecard(model, only="occlusion", data=tmp_path, against=result)
    assert repeated.changes["difference"].tolist() == [0, 0]


def test_the_shipped_scores_have_one_ceiling_for_each_dataset_and_measure():
    """Rows that were made by different versions of an analysis would differ here."""
    groups = read_reference_scores().groupby(["dataset", "measure"])
    assert groups[["people", "people_low", "people_high"]].nunique().max(axis=None) == 1
