"""docs/papers.md names only functions, files and columns that exist."""

import pkgutil
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from builders import create_grid_study
from networks import IMAGENET_NORMALIZATION, ColourNetwork
from synthetic_scenes import load_colour_model, save_image, write_synthetic_dataset

import dissonance as dn
from dissonance.lenses.causality.measures.synthetic_pairs import generate_pairs

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "papers.md").read_text(encoding="utf-8")
SECTIONS = dict(part.split("\n", 1) for part in PAGE.split("\n## ")[1:])
CODE = re.findall(r"`([^`]+)`", "".join(SECTIONS.values()))
FILE = r"[\w/]+\.(?:csv|svg|png)"


def analyse_segments(directory):
    rng = np.random.default_rng(0)
    analysis = {"include_misclassified": True, "resamples": 50, "difficult_above": 3}
    study = create_grid_study(directory, ("red", "green"), per_class=2, rows=2, analysis=analysis)
    for name, classes in {"a": ["red", "green", "blue"], "b": ["green", "red", "blue"]}.items():
        model = dn.load_model(
            ColourNetwork(), name=name, classes=classes, input_size=16, accuracy=0.5, **IMAGENET_NORMALIZATION
        )
        dn.explain_study(study, model, budget=16)
    selections, recognitions = [], []
    for image in study.items:
        for person in "pqr":
            selections += [(person, image, *click) for click in enumerate(rng.permutation(8)[:3], 1)]
            recognitions += [(person + by, image, by, *rng.integers(1, 6, 2)) for by in ("human", "a", "b")]
    for rows, columns in ((selections, "rank segment"), (recognitions, "ordering segments rating")):
        table = pd.DataFrame(rows, columns=["participant", "image", *columns.split()])
        dn.import_data(study, table, simulated=True)
    return dn.analyse_study(study)


def analyse_concepts(directory):
    scenes = list("abcde")
    write_synthetic_dataset(directory, scenes, per_scene=2)
    for scene in scenes:  # So that concepts differ in popularity, and scenes have slopes.
        pixels = dn.read_image(mask := directory / f"masks/{scene}/{scene}0.png")[..., 0]
        save_image(mask, np.where(pixels == 3, 0, pixels).astype(np.uint8))
    accuracy = pd.DataFrame({"scene": scenes, "accuracy": [0.1, 0.5, 0.3, 0.9, 0.7]})
    return dn.concepts(directory, load_colour_model(), predictions=accuracy)


def analyse_judgments(directory):
    rng = np.random.default_rng(0)
    generated = list(generate_pairs(75, rng))
    rows = [(pair.id, *(" ".join(map(str, side[:60])) for side in (pair.a, pair.b))) for pair in generated]
    labels = pd.DataFrame([(pair.id, pair.label) for pair in generated], columns=["id", "label"])
    digits = directory.with_suffix(".csv")
    np.savetxt(digits, np.c_[np.arange(10), rng.integers(0, 256, (10, 783)), np.zeros(10)], "%d", ",")
    pairs = pd.DataFrame(rows, columns=["id", "A", "B"])
    created = dn.causality_study(directory, pairs, labels=labels, mnist=digits, epochs=1)
    items = created.grid.trials.drop_duplicates("item")[["item", "truth"]]
    people = [items.assign(observer=name, response=rng.permutation(items["truth"])) for name in "pqr"]
    dn.import_data(created.study, pd.concat(people), simulated=True)
    return dn.analyse_study(created.study)


@pytest.mark.filterwarnings("ignore:The values of .* are too rough")
@pytest.mark.parametrize(
    ("section", "analyse"),
    [("Segments", analyse_segments), ("Concepts", analyse_concepts), ("Judgments", analyse_judgments)],
)
def test_every_file_and_column_is_written(section, analyse, tmp_path, eager_engine):
    report, text = analyse(tmp_path / "input").save(tmp_path / "report").parent, SECTIONS[section]
    files = set(re.findall(rf"`({FILE})`", text))
    assert len(files) > 10 and not [name for name in files if not (report / name).is_file()]
    for columns, name in re.findall(rf"((?:`\w+`,? )+)in `({FILE})`", text):
        assert set(re.findall(r"\w+", columns)) <= set(pd.read_csv(report / name)), name


def test_every_function_exists():
    names = {name for name in CODE if re.fullmatch(r"\w+(\.\w+)+", name) and not re.fullmatch(FILE, name)}
    assert len(names) > 40
    for name in names:
        assert pkgutil.resolve_name(f"dissonance.{name.removeprefix('dn.')}"), name
