"""Read the tables of each image's scene and of a classifier's predictions."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from dissonance.errors import DissonanceError, format_list
from dissonance.io.files import PathLike
from dissonance.io.photos import LABELS, ImageNames
from dissonance.io.tables import (
    Column,
    InputTable,
    MissingHeaderError,
    read_any_table,
    read_grid,
    read_table,
    reject_invalid_rows,
)
from dissonance.io.text import normalize_name
from dissonance.lenses.concepts.read import Dataset, Sample
from dissonance.lenses.concepts.read.ade20k import NO_SCENE
from dissonance.lenses.concepts.read.samples import find_table

_IMAGE = LABELS[0]
SCENES = (_IMAGE, Column("scene", blank=True, aliases=("label", "class", "category")))
PREDICTIONS = {
    "predictions": (
        _IMAGE,
        Column("prediction", aliases=("predicted", "predicted scene", "pred", "response")),
    ),
    "outcomes": (_IMAGE, Column("correct", "flag")),
    "accuracies": (Column("scene"), Column("accuracy", "number")),
}


def normalize_scene(name: str) -> str:
    """Map spellings such as "market/indoor", "Market Indoor" and "/m/market/indoor 222" to one key."""
    return normalize_name(
        re.sub(r"^/\w/(\S+)(\s+\d+)?$", r"\1", name.strip()).replace("/", " ").replace("\\", " ")
    )


def assign_scenes(dataset: Dataset, table: PathLike | pd.DataFrame | None = None) -> list[Sample]:
    """Replace the samples' scenes by those in `table`, or by default in the data set's scene table."""
    source = find_table(dataset.root, "scenes", "sceneCategories") if table is None else table
    if source is None:
        return dataset.samples
    rows = _index_by_image(_read_scenes(source), dataset.samples, "scene")
    spellings = rows.groupby(rows.map(normalize_scene)).transform("min")
    return [replace(sample, scene=spellings.get(sample.id, "")) for sample in dataset.samples]


def read_predictions(source: PathLike | pd.DataFrame, samples: Sequence[Sample]) -> pd.DataFrame:
    """Read each scene's `accuracy`, and its `tested` image count if `source` has a row for each image."""
    kind, table = read_any_table(source, dict(PREDICTIONS))
    scenes = pd.Series({sample.id: sample.scene for sample in samples if sample.scene}, dtype=str)
    if scenes.empty:
        raise DissonanceError(
            f"`predictions` ({table.source}) needs scenes, but no image has one. "
            "Pass a table as `scenes` (--scenes)."
        )
    keys = {normalize_scene(scene): scene for scene in scenes.unique()}
    if kind == "accuracies":
        reject_invalid_rows(
            table, ~table["accuracy"].between(0, 1), "the accuracy {accuracy} is not from 0 to 1."
        )
        named = table.assign(key=table["scene"].map(normalize_scene)).drop_duplicates(["key", "accuracy"])
        reject_invalid_rows(named, named.duplicated("key"), "{scene!r} already has another accuracy.")
        _require_known_scene(table, named["key"], keys)
        accuracy = named[named["key"].isin(keys)].set_index("key")["accuracy"].rename(keys)
        return accuracy.to_frame().assign(tested=float("nan"))
    if kind == "outcomes":
        correct = _index_by_image(table, samples, "correct")
    else:
        predicted = _index_by_image(table, samples, "prediction").map(normalize_scene)
        _require_known_scene(table, predicted, keys)
        correct = predicted == scenes.reindex(predicted.index, fill_value="").map(normalize_scene)
    return correct.astype(float).groupby(scenes).agg(accuracy="mean", tested="size")


def _read_scenes(source: PathLike | pd.DataFrame) -> InputTable:
    """SceneParse150's own table has no header."""
    try:
        return read_table(source, SCENES)
    except MissingHeaderError:
        if isinstance(source, pd.DataFrame) or not normalize_name(Path(source).name).startswith(
            "scenecategories"
        ):
            raise
    table = read_grid(source).reindex(columns=range(2), fill_value="").set_axis(["image", "scene"], axis=1)
    return table.replace({"scene": {NO_SCENE: ""}})


def _require_known_scene(table: InputTable, named: Iterable[str], keys: dict[str, str]) -> None:
    if keys.keys().isdisjoint(named):
        raise DissonanceError(f"{table.source} names none of the scenes: {format_list(keys.values())}.")


def _index_by_image(table: InputTable, samples: Sequence[Sample], column: str) -> pd.Series:
    """Index `column` by image id, ignoring rows of images that are not in `samples`."""
    names = ImageNames({sample.id: sample.source for sample in samples})
    matched = table[table["image"].map(names.find).astype(bool)]
    if matched.empty:
        examples = format_list((sample.id for sample in samples), 3)
        raise DissonanceError(f"{table.source} names none of the data set's images: {examples}.")
    matched = matched.assign(id=names.resolve(matched, "image", "the data set")).drop_duplicates(
        ["id", column]
    )
    reject_invalid_rows(
        matched, matched.duplicated("id"), f"{{image!r}} already has another value of {column}."
    )
    return matched.set_index("id")[column]
