"""Compare explanations with people, from arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from dissonance.arguments import Seed, validate_arguments
from dissonance.errors import DissonanceError, format_list
from dissonance.io.maps import Signed
from dissonance.io.segmentation import MAX_SEGMENTS
from dissonance.lenses.segments.analysis.faithfulness import FaithfulnessResult
from dissonance.lenses.segments.analysis.from_arrays import ArrayDataset, segment_images
from dissonance.lenses.segments.analysis.inputs import ModelResults, SegmentSettings
from dissonance.lenses.segments.analysis.lens import Segments, analyse_segments
from dissonance.lenses.segments.analysis.map_arrays import (
    Explainer,
    MapReader,
    list_entries,
    list_explainers,
    list_images,
    list_labels,
    name_entries,
    resolve_image_names,
)
from dissonance.lenses.segments.measures import MEASURES
from dissonance.progress import Progress, ignore_progress
from dissonance.report.results import Reportable
from dissonance.stats.records import Records

if TYPE_CHECKING:
    from dissonance.models.loading import ModelSource
    from dissonance.report.document import Report


@dataclass(frozen=True, repr=False)
class Comparison(Reportable):
    """Where models look, beside people and baselines. It draws itself in a notebook, and can `save` a report.

    Attributes
    ----------
    findings : list of str
        The conclusions, in sentences.
    tables : dict of str to pandas.DataFrame
        Every table, under the name of its CSV file: `measures` has each model's scores, its baselines and
        the noise ceiling; `scores` each image's; and `comparisons` the paired differences and their verdicts.
    figures : dict of str to matplotlib.figure.Figure
        Every figure, under the name of its file. The main one is `agreement`; with a `model`,
        `faithfulness_and_agreement` is too.
    records : Records
        Every score and test, in the form that all lenses share. A data set is a source of people's evidence.
    segments : Segments
        The results behind those, as a study's analysis has them.

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> images, maps = rng.integers(0, 256, (6, 32, 32, 3), dtype=np.uint8), rng.random((2, 6, 8, 8))
    >>> result = dn.compare(images, {"noise": maps[0]}, maps[1], n_segments=12)
    >>> result.figures["agreement"].savefig("agreement.pdf")
    >>> result.save("report")
    """

    segments: Segments
    _dataset: ArrayDataset
    _uses_slic: bool
    _title: str
    _credit: str
    _faithfulness: FaithfulnessResult | None = None

    @property
    def records(self) -> Records:
        return self.segments.records + (self._faithfulness.records if self._faithfulness else Records())

    def _build_report(self) -> "Report":
        from dissonance.lenses.segments.report.faithfulness import build_faithfulness_report
        from dissonance.lenses.segments.report.page import build_report
        from dissonance.report.document import join_reports

        settings, constant_maps = self.segments.settings, self._dataset.constant_maps
        report = build_report(self._dataset, self.segments, slic=self._uses_slic)
        if constant_maps:
            report.notices.append(f"Left out, since they mark no place: {format_list(constant_maps)}.")
        if self._faithfulness:
            report = join_reports("", [report, build_faithfulness_report(self._faithfulness, self.segments)])
        report.title, report.credit = self._title, self._credit
        names = ("prior", "rbo_p", "difficult_above", "resamples")
        public_settings = {
            "analysis": {"include_misclassified": False} | {name: getattr(settings, name) for name in names}
        }
        report.summary |= {"title": self._title, "seed": settings.seed, "settings": public_settings}
        return report


@validate_arguments
def compare(
    images: "Sequence[Any]",
    models: "Mapping[str, Sequence[Any]]",
    people: "Sequence[Any] | Mapping[str, Sequence[Any]] | None" = None,
    *,
    model: "ModelSource | None" = None,
    masks: "Sequence[Any] | Mapping[str, Sequence[Any]] | None" = None,
    names: "Sequence[str] | None" = None,
    labels: "Sequence[str | int] | None" = None,
    segments: "Sequence[Any] | None" = None,
    n_segments: Annotated[int, Field(ge=2, le=MAX_SEGMENTS)] = 50,
    fit: Literal["stretch", "crop"] | None = None,
    signed: Signed | Mapping[str, Signed] | None = None,
    kind: Literal["maps", "masks", "outlines", "boxes", "fixations"] | None = None,
    simulated: bool = False,
    measures: Sequence[str] = tuple(MEASURES),
    resamples: Annotated[int, Field(ge=50, le=100_000)] = 1000,
    seed: Seed = 0,
    title: str = "Models and people",
    credit: str = "",
    progress: Progress = ignore_progress,
) -> Comparison:
    """Compare where models look with where people do, as `dissonance report` does, without a study.

    Each list has an entry for each image, or None where there is none. A map may have any resolution, and
    may be an array or a PyTorch tensor. Models are compared on the images that all of them have, whether or
    not they classify those correctly.

    Parameters
    ----------
    images : list
        uint8 RGB arrays of shape (H, W, 3), Pillow images or paths.
    models : dict of str to list
        For each name, `Explanation`s or any explainer's maps of shape (h, w). Channels are summed, and a
        batch or a list of batches is split.
    people : list, or dict of str to list
        People's maps, or several named sources of them. An entry has the shape (h, w) if it is pooled, or
        (people, h, w), which also gives a noise ceiling. The same row is the same person on every image; an
        entry can also be a dict from each person's name to their map.
    model : model, optional
        The model that the maps explain. The result then includes `measure_faithfulness`, with its defaults.
    masks : list, or dict of str to list
        Object masks of shape (h, w), above 0 on the object: a further reference, or the only one.
    names : list of str, optional
        The images' names, each different. By default they are numbered from 0.
    labels : list of str or int, optional
        The images' classes, for the tables and the gallery. With `model`, the classes that the maps explain.
    segments : list, optional
        Each image's segments, as `segment` gives. By default, those of its explanations, or else new ones.
    n_segments : int
        How many new segments an image gets.
    fit : {"stretch", "crop"}, optional
        What maps show whose proportions are not their image's: the whole image, resized, or its central
        square (the crop of a `model` that has `crop_pct`). Then only that crop is analysed.
    signed : {"keep", "absolute"}, or a dict of them by name, optional
        Whether a map's negative values rank below zero, or by their magnitude. Required if it has any.
    kind : {"maps", "masks", "outlines", "boxes", "fixations"}, optional
        What each person's maps are. By default, masks if all have one value besides 0, and otherwise maps.
    simulated : bool
        Whether the people are simulated, which the report then says.
    measures : list of str
        Which to compute, of "tau", "precision_5", "precision_10", "jaccard", "ndcg", "emd" and "on_set".
        The verdicts rest on "tau", so it is always computed.
    resamples : int
        Bootstrap resamples of images and people.
    seed : int
        For every random choice.
    title : str
        The report's heading.
    credit : str
        Where the data come from, for the report.
    progress : callable, optional
        Called with a stage's name, the work done and the total.

    Returns
    -------
    Comparison
        Its findings, tables and figures. `.save(folder)` writes the report.

    References
    ----------
    Zhang, Singh, Gadiraju and Anand (2019). Dissonance between human and machine understanding.
    Proceedings of the ACM on Human-Computer Interaction 3 (CSCW).

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> images, maps = rng.integers(0, 256, (6, 32, 32, 3), dtype=np.uint8), rng.random((6, 8, 8))
    >>> result = dn.compare(images, {"same": maps}, maps, n_segments=12, measures=["tau"])
    >>> result.tables["measures"]["score"].round(2).tolist()
    [1.0]
    """
    if unknown := [name for name in measures if name not in MEASURES]:
        raise DissonanceError(
            f"`measures` contains the unknown name {unknown[0]!r}. Choose from {format_list(MEASURES)}."
        )
    images = list_images(images)
    count = len(images)
    explainers = list_explainers(models, count, "models", signed)
    image_names = resolve_image_names(names, count)
    sources = name_entries(people, "people", kind or "maps")
    objects = name_entries(masks, "masks", "objects")
    if not sources and not objects:
        raise DissonanceError("`people` and `masks` are both None or empty. Pass at least one of them.")
    if duplicates := sources.keys() & objects.keys():
        raise DissonanceError(f"people and masks both have the name {min(duplicates)!r}. Rename one.")
    reader = MapReader(fit)
    if model is not None:
        # PyTorch is slow to import, and only a model needs it.
        from dissonance.lenses.segments.api import faithfulness as api

        reader = api.create_map_reader(model, fit)
    supplied = _collect_segments(segments, {} if fit == "crop" else explainers, count)
    image_labels = list_labels(labels, count)
    classes = [api.get_label_name(reader, label) if reader.model else label for label in image_labels]
    texts = ["" if label is None else str(label) for label in classes]
    dataset = ArrayDataset(
        segment_images(images, image_names, texts, supplied, n_segments, reader, progress), reader
    )
    attributions = {name: dataset.read_attributions(explainer) for name, explainer in explainers.items()}
    references = [dataset.read_people(name, *entry, kind, simulated) for name, entry in sources.items()]
    references += [dataset.read_masks(name, *entry) for name, entry in objects.items()]
    lens = analyse_segments(
        dataset.images,
        ModelResults(attributions),
        references,
        SegmentSettings(seed=seed, resamples=resamples),
        measures=[name for name in MEASURES if name == "tau" or name in measures],
        progress=progress,
    )
    faithfulness = None
    if reader.model:
        inputs = api.read_inputs(reader, images, image_names, explainers, image_labels, {})
        faithfulness = api.run_faithfulness(reader.model, inputs, lens.settings, progress=progress)
    return Comparison(lens, dataset, not any(supplied), title, credit, faithfulness)


def _collect_segments(
    segments: Sequence[Any] | None, explainers: Mapping[str, Explainer], count: int
) -> list[dict[str, Any]]:
    """Collect each image's entry in `segments` and those of its explanations."""
    supplied: list[dict[str, Any]] = [{} for _ in range(count)]
    for index, entry in enumerate([] if segments is None else list_entries(segments, count, "segments")):
        if entry is not None:
            supplied[index][f"segments[{index}]"] = entry
    for explainer in explainers.values():
        for index, entry in enumerate(explainer.entries):
            if hasattr(entry, "segments"):
                supplied[index][f"{explainer.argument}[{index}].segments"] = entry.segments
    return supplied
