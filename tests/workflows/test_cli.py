"""`import --signed` and `report --model`, through the command line."""

import numpy as np
import pandas as pd
import pytest
from builders import create_grid_study
from server_helpers import edit_settings

import dissonance as dn
from dissonance.study.explanations import read_model_values

SIGNED_MAP = np.arange(12.0).reshape(3, 4) - 8
MODEL_TOML = """
architecture = "networks:create_convnet"
classes = ["kite", "teapot", "other"]
input_size = 32
mean = [0.485, 0.456, 0.406]
std = [0.229, 0.224, 0.225]
"""


@pytest.fixture
def study(tmp_path):
    """A study of two images, with `SIGNED_MAP` for each in the sibling directory `cam`."""
    study = edit_settings(create_grid_study(tmp_path / "study", per_class=1), "analysis", resamples=50)
    (tmp_path / "cam").mkdir()
    for image in study.items:
        np.save(tmp_path / "cam" / image, SIGNED_MAP)
    return study


@pytest.mark.parametrize(
    ("options", "expected"),
    [([], SIGNED_MAP), (["--signed", "keep"], SIGNED_MAP), (["--signed", "absolute"], np.abs(SIGNED_MAP))],
)
def test_import_signed_keeps_or_drops_the_sign(study, tmp_path, run, options, expected):
    run("import", study.path, tmp_path / "cam", "--kind", "model", *options)
    assert read_model_values(study)["cam"]["kite-0"] == pytest.approx(expected.ravel(), abs=1e-5)


def test_import_signed_requires_a_model(study, tmp_path, run):
    with pytest.raises(dn.DissonanceError, match="--signed keep requires --kind model, not --kind human"):
        run("import", study.path, tmp_path / "cam", "--signed", "keep")


def test_report_model_writes_the_faithfulness_of_imported_maps(study, tmp_path, run, monkeypatch):
    monkeypatch.setattr("dissonance.inference.export.is_available", lambda: False)  # Exports are slow.
    (model_path := tmp_path / "tiny.toml").write_text(MODEL_TOML)
    run("import", study.path, tmp_path / "cam", "--kind", "model")
    run("report", study.path, "--model", model_path)
    actual = pd.read_csv(study.path / "report/faithfulness.csv")
    expected = dn.measure_faithfulness(
        model_path,
        list(map(study.image, study.items)),
        {"cam": [SIGNED_MAP.repeat(8, 0).repeat(8, 1)] * 2},
        names=list(study.items),
        labels=[item.label for item in study.items.values()],
        signed="keep",
    ).tables["faithfulness"]
    assert actual[["explainer", "measure"]].to_numpy().tolist() == [["cam", "insertion"], ["cam", "deletion"]]
    assert actual["value"].tolist() == pytest.approx(expected["value"].tolist(), abs=1e-4)
    assert "Petsiuk" in (study.path / "report/index.html").read_text("utf-8")
