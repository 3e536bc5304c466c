"""Measure how faithful maps are to a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from dissonance.arguments import Seed, validate_arguments
from dissonance.errors import DissonanceError, format_list
from dissonance.inference import LazyImage, RevealJob, compute_reveal_curves
from dissonance.io.class_groups import ClassMapping, read_mapping, resolve_label_group
from dissonance.io.files import PathLike
from dissonance.io.images import Fill, Size, resize_labels
from dissonance.io.maps import Signed
from dissonance.lenses.segments.analysis.faithfulness import (
    BASELINE,
    CURVE_COLUMNS,
    DELETION,
    GRID_SIDE,
    INSERTION,
    SHUFFLED,
    STEP_COUNT,
    FaithfulnessProtocol,
    FaithfulnessResult,
    analyse_curves,
    create_cells,
    create_orders,
    list_visible_counts,
    pair_images,
    pool_on_cells,
)
from dissonance.lenses.segments.analysis.inputs import SegmentSettings
from dissonance.lenses.segments.analysis.map_arrays import (
    Explainer,
    Fit,
    MapReader,
    get_size,
    list_explainers,
    list_images,
    list_labels,
    read_pixels,
    resolve_image_names,
)
from dissonance.models.loading import ModelSource, load_model
from dissonance.models.model import Model
from dissonance.progress import Progress, ignore_progress
from dissonance.report.results import Reportable
from dissonance.stats.records import Records

if TYPE_CHECKING:
    from dissonance.report.document import Report

DEFAULT_FILL = "blur"


@dataclass(frozen=True, repr=False)
class Faithfulness(Reportable):
    """Deletion and insertion beside random orders. It draws itself in a notebook, and can `save` a report.

    Attributes
    ----------
    findings : list of str
        The conclusions, in sentences.
    tables : dict of str to pandas.DataFrame
        `faithfulness` has each `explainer` and `measure`, with `value`, `low`, `high` and `baseline`.
        `faithfulness_scores` has each image's areas, `faithfulness_curves` its curves, and
        `faithfulness_comparisons` the paired tests.
    figures : dict of str to matplotlib.figure.Figure
        `faithfulness` and `faithfulness_curves`.
    records : Records
        Every score and test, in the form that all lenses share.

    Examples
    --------
    >>> import numpy as np
    >>> image, noise = dn.read_image("cat.jpg"), np.random.default_rng(0).random((1, 7, 7))
    >>> result = dn.measure_faithfulness("resnet18.a1_in1k", [image], {"noise": noise}, fit="stretch")
    >>> result.figures["faithfulness_curves"].savefig("curves.pdf")
    """

    _result: FaithfulnessResult

    @property
    def records(self) -> Records:
        return self._result.records

    def _build_report(self) -> "Report":
        from dissonance.lenses.segments.report.faithfulness import build_faithfulness_report

        return build_faithfulness_report(self._result)


@dataclass(frozen=True)
class FaithfulnessInput:
    read_image: Callable[[], np.ndarray]
    values: Mapping[str, np.ndarray]
    """Each explainer's value for each cell."""
    members: Sequence[int] | None
    """The class indices of the label, or None for the top class of the unmasked image."""


@validate_arguments
def measure_faithfulness(
    model: "ModelSource",
    images: "Sequence[Any]",
    maps: "Mapping[str, Sequence[Any]]",
    *,
    labels: "Sequence[str | int] | None" = None,
    mapping: "PathLike | pd.DataFrame | Mapping | None" = None,
    names: "Sequence[str] | None" = None,
    fit: Literal["stretch", "crop"] | None = None,
    signed: Signed | Mapping[str, Signed] | None = None,
    fill: "Fill" = DEFAULT_FILL,
    grid: Annotated[int, Field(ge=2, le=15)] = GRID_SIDE,
    steps: Annotated[int, Field(ge=2, le=1000, multiple_of=2)] = STEP_COUNT,
    resamples: Annotated[int, Field(ge=50, le=100_000)] = 1000,
    seed: Seed = 0,
    progress: Progress = ignore_progress,
) -> Faithfulness:
    """Insert and delete an image's cells in each map's order, and integrate the label's probability.

    A faithful map has a higher insertion score and a lower deletion score than random orders, and than the
    same explainer's maps of other images. Explainers are compared on the images that all of them have.

    Parameters
    ----------
    model : model
        A `Model`, or anything that `load_model` takes.
    images : list
        uint8 RGB arrays of shape (H, W, 3), Pillow images or paths.
    maps : dict of str to list
        For each explainer's name, its maps or `Explanation`s, as for `compare`.
    labels : list of str or int, optional
        The class that each image's maps explain, as for `explain`. By default, that of its `Explanation`,
        or else the model's prediction.
    mapping : path, pandas.DataFrame or dict, optional
        The model's classes that a label stands for, as for `explain`.
    names : list of str, optional
        The images' names, each different. By default they are numbered from 0.
    fit : {"stretch", "crop"}, optional
        Whether maps of other proportions than their image's show all of it, or the model's centre crop.
    signed : {"keep", "absolute"}, or a dict of them by name, optional
        Whether a map's negative values rank below zero, or by their magnitude. Required if it has any.
    fill : (R, G, B), "white", "black", "mean" or "blur"
        What a hidden cell shows. The default differs from that of `explain`, so as not to favour its values.
    grid : int
        The number of cells along each side of the model's input, from 2 to 15.
    steps : int
        The number of steps in a curve, which must be even. A step has at least one cell.
    resamples : int
        Bootstrap resamples of images.
    seed : int
        For the random orders, ties and resamples.
    progress : callable, optional
        Called with a stage's name, the work done and the total.

    Returns
    -------
    Faithfulness
        Its findings, tables and figures. `.save(directory)` writes the report.

    References
    ----------
    Petsiuk, Das and Saenko (2018). RISE: randomized input sampling for explanation of black-box models.
    British Machine Vision Conference.

    Examples
    --------
    >>> image = dn.read_image("cat.jpg")
    >>> shapley = dn.explain("resnet18.a1_in1k", image, dn.segment(image))
    >>> result = dn.measure_faithfulness("resnet18.a1_in1k", [image], {"Shapley": [shapley]})
    >>> result.tables["faithfulness"]["measure"].tolist()
    ['insertion', 'deletion']
    """
    images = list_images(images)
    count = len(images)
    explainers, reader = list_explainers(maps, count, "maps", signed), create_map_reader(model, fit)
    assert reader.model is not None
    groups = {} if mapping is None else read_mapping(mapping)
    image_names, image_labels = resolve_image_names(names, count), list_labels(labels, count)
    inputs = read_inputs(reader, images, image_names, explainers, image_labels, groups, grid)
    settings = SegmentSettings(seed=seed, resamples=resamples)
    return Faithfulness(run_faithfulness(reader.model, inputs, settings, fill, grid, steps, progress))


def create_map_reader(source: ModelSource, fit: Fit | None) -> MapReader:
    """With `fit="crop"`, a model without `crop_pct` is given the largest centre crop."""
    model = load_model(source)
    _ = model.classes  # Raises for a model that has none.
    return MapReader(fit, replace(model, crop_pct=model.crop_pct or 1.0) if fit == "crop" else model)


def get_label_name(reader: MapReader, label: Any) -> Any:
    """Convert a class index of `reader.model` to its name."""
    assert reader.model is not None
    classes = reader.model.classes
    return classes.names[classes.index(int(label))] if isinstance(label, Integral) else label


def read_inputs(
    reader: MapReader,
    images: Sequence[Any],
    names: Sequence[str],
    explainers: Mapping[str, Explainer],
    labels: Sequence[Any],
    mapping: ClassMapping,
    grid_side: int = GRID_SIDE,
) -> dict[str, FaithfulnessInput]:
    """Validate and pool the maps of each image that all explainers have."""
    model, inputs = reader.model, {}
    assert model is not None
    for index, name in enumerate(names):
        if any(explainer.entries[index] is None for explainer in explainers.values()):
            continue
        read_image = partial(read_pixels, images[index], f"images[{index}]")
        size, values = get_size(read_image()), {}
        for explainer_name, explainer in explainers.items():
            pixels = reader.read_explainer_map(explainer, index, size)
            pixels = pixels if reader.fit == "crop" else crop_map(model, pixels, size)
            values[explainer_name] = pool_on_cells(pixels, model.input_size, grid_side)
        members = _resolve_members(model, explainers, index, labels[index], mapping)
        inputs[name] = FaithfulnessInput(read_image, values, members)
    return inputs


def crop_map(model: Model, pixels: np.ndarray, image_size: Size) -> np.ndarray:
    """Return the part of a whole image's map that `model` sees."""
    if model.crop_pct is None:
        return pixels
    return model.crop_scaled(resize_labels(pixels, model.compute_scaled_size(image_size)))


def _resolve_members(
    model: Model, explainers: Mapping[str, Explainer], index: int, label: Any, mapping: ClassMapping
) -> Sequence[int] | None:
    """Return the classes on which `label` and the explanations of image `index` agree, if there are any."""
    candidates = {}
    if label is not None:
        if not isinstance(label, str | int):
            raise DissonanceError(f"labels[{index}] must be a class name or index, not {label!r:.40}.")
        candidates[f"labels[{index}]"] = resolve_label_group(label, model.classes, mapping)[1]
    for explainer in explainers.values():
        entry, argument = explainer.entries[index], f"{explainer.argument}[{index}]"
        if len(getattr(entry, "members", ())):
            if len(entry.probabilities) != len(model.classes):
                raise DissonanceError(
                    f"{argument} explains {entry.model}, whose classes are not {model.name}'s."
                )
            candidates[argument] = entry.members.tolist()
    if len({frozenset(members) for members in candidates.values()}) > 1:
        raise DissonanceError(f"{format_list(candidates)} are of different classes. Explain one label.")
    return next(iter(candidates.values()), None)


def run_faithfulness(
    model: Model,
    inputs: Mapping[str, FaithfulnessInput],
    settings: SegmentSettings,
    fill: Fill = DEFAULT_FILL,
    grid_side: int = GRID_SIDE,
    step_count: int = STEP_COUNT,
    progress: Progress = ignore_progress,
) -> FaithfulnessResult:
    if not inputs:
        raise DissonanceError(
            "No image has a map from every explainer. Pass maps of the same images for each."
        )
    cells = create_cells(model.input_size, grid_side)
    cell_shares = np.bincount(cells.ravel()) / cells.size
    counts, jobs = list_visible_counts(len(cell_shares), step_count), {}
    orders = {image: create_orders(entry.values, settings.seed, image) for image, entry in inputs.items()}
    pairs = pair_images(list(inputs), settings.seed)
    curve_orders = {image: _list_reveal_orders(orders[image], orders[pairs[image]]) for image in inputs}
    for image, entry in inputs.items():
        reveal_orders = {str(index): order.tolist() for index, (*_, order) in enumerate(curve_orders[image])}
        pixels = LazyImage(partial(_read_input_pixels, model, entry))
        jobs[image] = RevealJob(
            pixels, LazyImage.from_array(cells), reveal_orders, fill=fill, counts=counts.tolist()
        )
    model.announce(sum(len(job.orders) for job in jobs.values()) * len(counts))
    rows = []
    uncropped = replace(model, crop_pct=None)  # The jobs' images are already cropped.
    for image, curves in compute_reveal_curves(uncropped, jobs, progress=partial(progress, "Faithfulness")):
        members = inputs[image].members or [int(next(iter(curves.values())).logits[-1].argmax())]
        for index, (name, measure, order) in enumerate(curve_orders[image]):
            shares = np.append(0, cell_shares[order].cumsum())[counts]
            points = np.column_stack(
                [shares, model.compute_label_probability(curves[str(index)].logits, members)]
            )
            if measure in (DELETION, SHUFFLED[DELETION]):
                points = np.column_stack([1 - shares, points[:, 1]])[::-1].clip(0)
            rows += [(name, measure, image, step, *point, index) for step, point in enumerate(points)]
    protocol = FaithfulnessProtocol(model.name, model.notices, fill, grid_side, len(counts) - 1, settings)
    return analyse_curves(pd.DataFrame(rows, columns=[*CURVE_COLUMNS, "order"]), protocol)


def _read_input_pixels(model: Model, entry: FaithfulnessInput) -> np.ndarray:
    return model.prepare_pixels(entry.read_image())


def _list_reveal_orders(
    orders: Sequence[tuple[str, np.ndarray]], shuffled_orders: Sequence[tuple[str, np.ndarray]]
) -> list[tuple[str, str, np.ndarray]]:
    """List each curve's explainer, measure and order of insertion. Equal orders share their passes.

    Deletion has the images of insertion in the reverse order. A reversed random order is also random, so the
    baseline's deletion takes the same order.
    """
    curves = []
    for (name, order), (_, shuffled) in zip(orders, shuffled_orders, strict=True):
        curves += [(name, INSERTION, order), (name, DELETION, order if name == BASELINE else order[::-1])]
        if name != BASELINE:
            curves += [(name, SHUFFLED[INSERTION], shuffled), (name, SHUFFLED[DELETION], shuffled[::-1])]
    return curves
