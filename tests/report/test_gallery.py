"""The gallery's order, and the class that it names for each map."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from builders import create_grid_study
from networks import ColourNetwork

import dissonance as dn


def get_gallery(result):
    (gallery,) = [part for part in result.report.pictures if part.name == "gallery"]
    return gallery


def read_cards(result):
    html = get_gallery(result).html()
    return json.loads(re.search(r'id="gallery-data">(.*?)</script>', html, re.DOTALL)[1])["cards"]


@pytest.mark.filterwarnings(
    "ignore:The values of ColourNetwork", "ignore:Left out of the comparisons of where"
)
def test_a_misclassified_image_is_sorted_by_its_score(tmp_path):
    study, rng = (
        create_grid_study(tmp_path / "s", ("red", "green"), per_class=4, rows=2),
        np.random.default_rng(0),
    )
    model = dn.load_model(ColourNetwork(), classes=["red", "green", "blue"], input_size=16, mean=0, std=1)
    dn.explain_study(study, model, budget=16)
    clicks = [("p", image, *click) for image in study.items for click in enumerate(rng.permutation(8)[:3], 1)]
    dn.import_data(study, pd.DataFrame(clicks, columns=["participant", "image", "rank", "segment"]))
    analysis = dn.analyse_study(study)
    scores = analysis.tables["scores"].sort_values("tau", kind="stable")
    assert not scores["included"].is_monotonic_decreasing and scores["included"].any()

    cards = read_cards(analysis)
    assert "lowest mean weighted τ" in get_gallery(analysis).caption
    assert [card["id"] for card in cards] == scores["image"].tolist()
    assert all(card["tiles"][-1]["note"].startswith(f"for “{card['label']}”") for card in cards)


@pytest.mark.filterwarnings("ignore:The values of .* are too rough")
def test_each_map_names_the_class_that_it_explains_if_that_is_known():
    rng, segments = np.random.default_rng(0), np.arange(16).reshape(4, 4).repeat(4, 0).repeat(4, 1)
    image = rng.integers(0, 256, (16, 16, 3), np.uint8)
    model = dn.load_model(ColourNetwork(), classes=["red", "green", "blue"], input_size=16, mean=0, std=1)
    maps = {label: [dn.explain(model, image, segments, label, budget=32)] for label in ("red", "blue")}
    result = dn.compare(
        [image], maps | {"array": [rng.random((16, 16))]}, [rng.random((16, 16))], resamples=50
    )
    (card,) = read_cards(result)
    notes = {tile["name"]: tile["note"].rpartition("τ")[0] for tile in card["tiles"][1:]}
    assert notes == {"red": "for “red”, ", "blue": "for “blue”, ", "array": ""}
