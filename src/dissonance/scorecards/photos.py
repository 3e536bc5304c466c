"""Data sets of the regions that people mark in photos, which the segments lens analyses."""

import io
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from dissonance import __version__, inference
from dissonance.errors import DissonanceError
from dissonance.io.cache import Cache, open_user_cache
from dissonance.io.class_groups import ClassMapping
from dissonance.io.files import compute_digest
from dissonance.io.images import STIMULUS_SIDE, encode_image, limit_image_size, read_image
from dissonance.io.segmentation import segment
from dissonance.lenses.segments.api.compare import compare
from dissonance.scorecards.outputs import Explanations, Outputs, StoredAttribution
from dissonance.scorecards.protocol import Analysis, Dataset, PreparedModel, RunOptions
from dissonance.stats.influence import linearize_mean
from dissonance.stats.ranks import PairedSample

if TYPE_CHECKING:
    from dissonance.inference.cache import CountProgress
    from dissonance.models.model import Model


@dataclass(frozen=True, eq=False)
class AnnotatedPhoto:
    path: Path
    people: np.ndarray | dict[str, np.ndarray]
    """A pooled map, or a mask for each participant."""
    label: str = ""
    object_mask: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class PhotoData:
    """Each dict is keyed by the photo's name."""

    photos: dict[str, AnnotatedPhoto]
    pixels: dict[str, np.ndarray]
    segments: dict[str, np.ndarray]


def _segment_to_png(cache: Cache, image: np.ndarray) -> bytes:
    def validate_png(content: bytes) -> bytes:
        Image.open(io.BytesIO(content)).verify()
        return content

    name = compute_digest(__version__, image.shape, image.tobytes()) + ".png"
    if not (content := cache.read(name, validate_png)):
        cache.write(name, content := encode_image(segment(image).astype("uint8")))
    return content


@dataclass(frozen=True, kw_only=True)
class PhotoDataset(Dataset[PhotoData, Explanations]):
    """A model's Shapley values are for each photo's label or, without `classes`, for its top class."""

    output_field = "explanations"

    read: Callable[[list[Path]], list[AnnotatedPhoto]]
    source: str
    """The name of people's evidence in reports."""

    def prepare_model(self, model: "Model", mapping: ClassMapping) -> PreparedModel:
        from dissonance.models.loaders.hosted import HostedNetwork  # Deferred, since they import torch.
        from dissonance.models.questions import Respondent

        if isinstance(model.network, HostedNetwork):
            raise DissonanceError("A hosted model returns text, and Shapley values need scores.")
        if not self.classes and isinstance(model.network, Respondent):
            raise DissonanceError("The photos have no labels, so there is no question to ask it.")
        return super().prepare_model(model, mapping)

    def load(self, directory: Path, outputs: Outputs) -> PhotoData:
        photos = {photo.path.stem: photo for photo in self.read(self.list_paths(directory))}
        pixels = {name: limit_image_size(read_image(p.path), STIMULUS_SIDE) for name, p in photos.items()}
        if self.name not in outputs.segments:
            with ThreadPoolExecutor() as pool:
                files = pool.map(partial(_segment_to_png, open_user_cache("segments")), pixels.values())
                outputs.segments[self.name] = dict(zip(photos, files, strict=True))
        segments = {
            name: np.array(Image.open(io.BytesIO(outputs.segments[self.name][name]))) for name in photos
        }
        return PhotoData(photos, pixels, segments)

    def infer(
        self, data: PhotoData, prepared: PreparedModel, options: RunOptions, progress: "CountProgress"
    ) -> tuple[Explanations, list[str]]:
        jobs = {
            name: inference.AttributionJob(
                inference.LazyImage.from_array(data.pixels[name]),
                inference.LazyImage.from_array(data.segments[name]),
                prepared.groups[photo.label] if photo.label else None,
            )
            for name, photo in data.photos.items()
        }
        settings = inference.AttributionOptions(
            tolerance=options.tolerance, half_precision=options.half_precision
        )
        explanations = {
            name: StoredAttribution(
                label=data.photos[name].label or prepared.model.classes.names[attribution.members[0]],
                values=attribution.values.tolist(),
                errors=attribution.errors.tolist(),
                passes=attribution.evaluations,
            )
            for name, attribution in inference.compute_attributions(
                prepared.model, jobs, settings, executor=options.executor, progress=progress
            )
        }
        return {name: explanations[name] for name in jobs}, []

    def analyse(
        self,
        data: PhotoData,
        outputs: Mapping[str, Explanations],
        options: RunOptions,
        notices: Sequence[str] = (),
    ) -> Analysis:
        photos = list(data.photos.values())
        masks = [photo.object_mask for photo in photos]
        result = compare(
            list(data.pixels.values()),
            {model: [stored[name].estimate for name in data.photos] for model, stored in outputs.items()},
            {self.source: [photo.people for photo in photos]},
            masks={"objects": masks} if any(mask is not None for mask in masks) else None,
            kind="outlines" if isinstance(photos[0].people, dict) else None,
            names=list(data.photos),
            labels=[photo.label for photo in photos] if self.classes else None,
            segments=list(data.segments.values()),
            measures=["tau"],
            title=f"Scorecard: {self.name}",
            credit=self.credit,
        )
        records = result.records.select(measure="tau", dataset=self.source)
        outline_scores = result.segments.between_sources
        taus = result.segments.implicit[0].scores.pivot(index="image", columns="model", values="tau")
        return Analysis(
            result,
            self.relabel_records(records, {model: model for model in outputs}),
            outline_scores["tau"].iloc[0] if len(outline_scores) else np.nan,
            {model: taus[model].reindex(list(data.photos)).to_numpy() for model in outputs},
        )

    def build_samples(
        self, data: PhotoData, item_values: Mapping[str, np.ndarray]
    ) -> dict[str, PairedSample]:
        """The item values are each photo's τ with the pooled people, so only photos count as a sample."""
        taus = {name: linearize_mean(np.nan_to_num(v), ~np.isnan(v)) for name, v in item_values.items()}
        photos = np.arange(len(data.photos))
        return {
            "tau": PairedSample(
                photos[:, None], np.zeros_like(photos), np.ones(len(photos)), taus, is_binary=False
            )
        }
