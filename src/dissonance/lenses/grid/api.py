"""The representation × knowledge grid, for a directory of labelled images or from a causality study."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from dissonance.arguments import Count, Seed, validate_arguments
from dissonance.errors import DissonanceError, format_list
from dissonance.io.files import PathLike, write_atomically
from dissonance.io.images import encode_image, limit_image_size, read_image
from dissonance.io.photos import find_labelled_images
from dissonance.io.text import read_json
from dissonance.lenses.grid.analysis import EXAMPLE, ITEM, Grid, add_verdicts, compute_grid, split_images
from dissonance.lenses.grid.read import list_images
from dissonance.lenses.grid.report import build_report
from dissonance.progress import Progress, ignore_progress
from dissonance.report.document import Report, encode_data_uri
from dissonance.report.results import Reportable

if TYPE_CHECKING:
    from dissonance.models.loading import ModelSource

STUDY_FILE = "machines.json"
THUMBNAIL_SIDE = 96
MAX_IMAGES, MAX_ITEMS, MAX_MODELS = 200_000, 25_000, 20


_FORMAT = 1


@dataclass(frozen=True, eq=False, repr=False)
class KnowledgeGrid(Grid, Reportable):
    """The result of `knowledge_grid`. It draws itself in a notebook, and `save` writes its report.

    A machine is one representation with one set of examples: all of them, or a few.

    Attributes
    ----------
    accuracy : pandas.DataFrame
        Each machine's accuracy with its 95% interval, chance, and whether it is `above_chance`.
    contrasts : pandas.DataFrame
        Differences in accuracy along each row and column of the grid, each with its test and `verdict`.
    trials : pandas.DataFrame
        Each machine's answer to each item, as trials for `judgments`.
    neighbours : pandas.DataFrame
        Each item's nearest among all examples, by rank from 1, and its nearest among the few.
    images : pandas.DataFrame
        Each image's id, label and role; and a `thumbnail` of those that the page shows.
    map : pandas.DataFrame
        t-SNE coordinates in each representation.
    records : Records
        The scores and tests that the report states.
    notices : list of str
        What was left out or assumed.
    settings : dict
        The seed and the models, as in summary.json.

    Examples
    --------
    >>> grid = dn.knowledge_grid("photos", "resnet18.a1_in1k")
    >>> grid.contrasts[["machine_a", "machine_b", "difference", "verdict"]]
    """

    notices: list[str]
    settings: dict[str, Any]
    stimulus: Callable[[str], np.ndarray] | None = None
    """In a causality study, an item's scatter plot."""

    def __repr__(self) -> str:
        columns = ["machine", "k", "accuracy", "accuracy_low", "accuracy_high", "chance"]
        return self.accuracy[columns].round(3).to_string(index=False)

    def _build_report(self) -> Report:
        return build_report(self, self.notices, self.settings, self.stimulus)


@validate_arguments
def knowledge_grid(
    images: PathLike,
    models: "ModelSource | Sequence[ModelSource]",
    *,
    labels: PathLike | pd.DataFrame | None = None,
    label_level: Count | None = None,
    split: PathLike | pd.DataFrame | None = None,
    examples: Count | None = None,
    items: Count | None = None,
    seed: Seed = 0,
    device: str | None = None,
    progress: Progress = ignore_progress,
) -> KnowledgeGrid:
    """Tell what a model's features contribute to its accuracy from what its examples do.

    Each model's frozen features classify the same held-out images by their nearest neighbours: once among
    all the other images, and once among a few. The models' own classes play no part.

    Parameters
    ----------
    images : path
        A directory of images, labelled by class directories, by `<wnid>_<name>` file names or by `labels`.
    models : model, or list of them
        Anything that `load_model` takes, with or without a classification head.
    labels : path or pandas.DataFrame, optional
        A table of `image` and `label`.
    label_level : int, optional
        The level of directories that names the classes, where there are several. The top is 1.
    split : path or pandas.DataFrame, optional
        A table of `image` and `role` (`item` or `example`), in place of `examples` and `items`.
    examples : int, default 3
        The few examples of each class.
    items : int, optional
        The images to classify, of each class. By default 20, or half of what the smallest class has left.
    seed : int, default 0
        For the split, the other draws of examples and the maps.
    device : str, optional
        Where the models run, such as "cpu" or "cuda". By default, the fastest available.
    progress : callable, optional
        Called with a stage's name, the work done and the total.

    Returns
    -------
    KnowledgeGrid
        The tables, findings and figures.

    References
    ----------
    Kazama, Suhara, Bogomolov and Pentland (2019). Understanding human judgments of causality.
    arXiv:1912.08998.

    Examples
    --------
    >>> models = ["resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k"]
    >>> grid = dn.knowledge_grid("photos", models)
    >>> grid.save("grid")
    """
    if split is not None and (examples or items):
        raise DissonanceError("--split names the items and examples, so leave out --items and --examples.")
    if isinstance(models, list | tuple) and not 1 <= len(models) <= MAX_MODELS:
        raise DissonanceError(
            f"The grid takes at least 1 and at most {MAX_MODELS} models, not {len(models)}."
        )
    if labels is not None and label_level:
        raise DissonanceError(
            f"`labels` and label_level={label_level} are both set. Pass one of them, not both."
        )
    photos = find_labelled_images(Path(images), labels, label_level)
    _require_at_most(MAX_IMAGES, sum(photo.label is not None for photo in photos), "images")
    table, photos, notices = list_images(Path(images), photos, split)
    if split is None:
        try:
            table["role"] = split_images(table["label"], examples or 3, items, seed)
        except DissonanceError as error:
            raise DissonanceError(" ".join([str(error), *notices])) from None
    _require_classes(table)
    _require_at_most(MAX_ITEMS, (table["role"] == ITEM).sum(), "items")

    from dissonance.inference import LazyImage, compute_embeddings
    from dissonance.models.loading import load_models

    def create_thumbnail(row: int) -> str:
        pixels = limit_image_size(read_image(photos[row].path), THUMBNAIL_SIDE)
        return encode_data_uri(encode_image(pixels, "JPEG", quality=80), "image/jpeg")

    points, inputs = {}, [LazyImage.from_file(photo.path) for photo in photos]
    for model in load_models(models, device):
        report_progress = partial(progress, f"Features of {model.name}")
        points[model.name] = compute_embeddings(model, inputs, progress=report_progress)
        notices += model.doubts
    grid = compute_grid(table, points, create_thumbnail, seed, progress)
    return KnowledgeGrid(**vars(grid), notices=notices, settings={"seed": seed, "models": list(points)})


def store_grid(directory: Path, grid: KnowledgeGrid) -> None:
    tables = {field.name: getattr(grid, field.name).to_dict("list") for field in fields(Grid)}
    stored = {"format": _FORMAT, "notices": grid.notices, "settings": grid.settings, "tables": tables}
    write_atomically(directory / STUDY_FILE, json.dumps(stored))


def load_grid(directory: Path, stimulus: Callable[[str], np.ndarray]) -> KnowledgeGrid | None:
    """Load the grid that is stored in `directory`, if any. `stimulus` maps an item id to its image."""
    path = directory / STUDY_FILE
    if not path.exists():
        return None
    stored = read_json(path)
    try:
        if stored["format"] > _FORMAT:
            raise DissonanceError(f"{path} was made by a newer Dissonance. Upgrade to use it.")
        tables = {name: pd.DataFrame(columns) for name, columns in stored["tables"].items()}
        tables["accuracy"], tables["contrasts"] = add_verdicts(tables["accuracy"], tables["contrasts"])
        return KnowledgeGrid(
            **tables, notices=stored["notices"], settings=stored["settings"], stimulus=stimulus
        )
    except DissonanceError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise DissonanceError(f"{path} is damaged. Restore it from a backup.") from None


def _require_at_most(limit: int, count: int, noun: str) -> None:
    if count > limit:
        raise DissonanceError(f"The grid takes at most {limit:,} {noun}, not {count:,}.")


def _require_classes(table: pd.DataFrame) -> None:
    item_labels, example_labels = (set(table.loc[table["role"] == role, "label"]) for role in (ITEM, EXAMPLE))
    if len(item_labels) < 2:
        raise DissonanceError(f"The split has items of {len(item_labels)} classes; expected two or more.")
    if item_labels - example_labels:
        raise DissonanceError(
            f"The split has items but no example of {format_list(sorted(item_labels - example_labels))}."
        )
