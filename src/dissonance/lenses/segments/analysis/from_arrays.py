"""Pool a caller's in-memory maps on segments, as a study's imports are. `argument` is as in `map_arrays`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from dissonance.errors import DissonanceError, format_list
from dissonance.io.images import STIMULUS_SIDE, Size, limit_image_size, resize_labels
from dissonance.io.maps import as_map, clamp_negatives, has_same_aspect_ratio
from dissonance.io.segmentation import MAX_SEGMENTS, pool_map, segment
from dissonance.lenses.segments.analysis.inputs import (
    Attribution,
    EvidenceKind,
    People,
    SegmentedImage,
    Unranked,
)
from dissonance.lenses.segments.analysis.map_arrays import (
    Explainer,
    MapReader,
    get_size,
    list_entries,
    read_pixels,
    to_array,
)
from dissonance.lenses.segments.measures import Geometry
from dissonance.lenses.segments.read.evidence import compute_coverage, compute_relative_density, is_mask
from dissonance.progress import Progress
from dissonance.shapley.estimate import ShapleyEstimate


@dataclass(frozen=True, eq=False)
class InputImage:
    label: str
    size: Size
    """The original size. `pixels` may be cropped and downscaled."""
    pixels: np.ndarray
    segments: np.ndarray


@dataclass(eq=False)
class ArrayDataset:
    """A caller's images, in input order. Each `entries` parameter has one entry for each image."""

    inputs: dict[str, InputImage]
    reader: MapReader
    constant_maps: list[str] = field(default_factory=list)
    """The arguments that were skipped because all their values are equal."""

    def image(self, image: str) -> np.ndarray:
        return self.inputs[image].pixels

    def segments(self, image: str) -> np.ndarray:
        """Return the segment map at the size of the downscaled image."""
        return resize_labels(self.inputs[image].segments, get_size(self.image(image)))

    @cached_property
    def images(self) -> dict[str, SegmentedImage]:
        return {
            name: SegmentedImage(Geometry.from_segments(image.segments), image.label)
            for name, image in self.inputs.items()
        }

    def read_attributions(self, explainer: Explainer) -> dict[str, Attribution]:
        """With `fit="crop"`, an explanation's segments no longer apply, so it is read as a pixel map."""
        attributions = {}
        for index, (name, image) in enumerate(self.inputs.items()):
            entry = explainer.entries[index]
            label = getattr(entry, "label", "") if isinstance(entry, ShapleyEstimate) else ""
            if isinstance(entry, ShapleyEstimate) and self.reader.fit != "crop":
                attributions[name] = Attribution(
                    entry.values, False, entry.errors, entry.relative_error, label
                )
            elif entry is not None:
                pixels = self.reader.read_explainer_map(explainer, index, image.size)
                if self._check_variation(pixels, f"{explainer.argument}[{index}]"):
                    attributions[name] = Attribution(
                        pool_map(pixels, image.segments), pixel_map=True, label=label
                    )
        return _require_nonempty(attributions, explainer.argument)

    def read_masks(self, source_name: str, entries: Any, argument: str) -> People:
        coverage = {}
        for name, entry, source in self._iterate_entries(entries, argument):
            mask, segments = self._read_people_map(name, entry, source) > 0, self.inputs[name].segments
            if self._check_variation(mask, source) and (shares := compute_coverage(mask, segments)).any():
                coverage[name] = shares
        return People.from_masks(source_name, _require_nonempty(coverage, argument))

    def read_people(
        self, source_name: str, entries: Any, argument: str, kind: EvidenceKind | None, simulated: bool
    ) -> People:
        is_pooled = {
            _is_pooled(entry, source) for _, entry, source in self._iterate_entries(entries, argument)
        }
        if len(is_pooled) > 1:
            raise DissonanceError(
                f"Some entries of {argument} are pooled maps, and some have a map for each person. Give a "
                "single person's map the shape (1, height, width)."
            )
        if is_pooled == {False}:
            return People.from_unranked(source_name, *self._read_unranked(entries, argument, kind), simulated)
        masses = {}
        for name, entry, source in self._iterate_entries(entries, argument):
            if self._check_variation(pixels := self._read_people_map(name, entry, source), source):
                masses[name] = pool_map(pixels, self.inputs[name].segments)
        return People.from_maps(source_name, _require_nonempty(masses, argument), self.images, simulated)

    def _read_unranked(
        self, entries: Any, argument: str, kind: EvidenceKind | None
    ) -> tuple[EvidenceKind, Unranked]:
        def iterate_maps() -> Iterator[tuple[str, str, np.ndarray, str]]:
            for name, entry, source in self._iterate_entries(entries, argument):
                for person, person_map in _split_by_person(entry, source).items():
                    person_source = f"{source}[{person}]"
                    yield name, person, self._read_people_map(name, person_map, person_source), person_source

        are_masks = kind not in ("maps", "fixations") and all(
            is_mask(pixels) for _, _, pixels, _ in iterate_maps()
        )
        if kind in ("masks", "outlines", "boxes") and not are_masks:
            raise DissonanceError(
                f"kind={kind!r} requires 0 outside and one value inside, but {argument} has other values."
            )
        unranked: Unranked = {}
        for name, person, pixels, source in iterate_maps():
            segments = self.inputs[name].segments
            values = (
                compute_coverage(pixels > 0, segments)
                if are_masks
                else compute_relative_density(pixels, segments)
            )
            if self._check_variation(values, source):
                unranked.setdefault(name, {})[person] = values
        return kind or ("masks" if are_masks else "maps"), _require_nonempty(unranked, argument)

    def _iterate_entries(self, entries: Any, argument: str) -> Iterator[tuple[str, Any, str]]:
        """Yield the image name, the entry and its expression, for each entry that is not None."""
        pairs = zip(self.inputs, list_entries(entries, len(self.inputs), argument), strict=True)
        for index, (name, entry) in enumerate(pairs):
            if entry is not None:
                yield name, entry, f"{argument}[{index}]"

    def _read_people_map(self, name: str, entry: Any, argument: str) -> np.ndarray:
        array = to_array(entry, argument)
        if array.ndim != 2:
            raise DissonanceError(f"{argument} must have the shape (height, width), not {array.shape}.")
        pixels = self.reader.align(as_map(array, argument), self.inputs[name].size, argument)
        return clamp_negatives(pixels, argument)

    def _check_variation(self, values: np.ndarray, argument: str) -> bool:
        """Return whether `values` vary. If not, add `argument` to `constant_maps`."""
        if values.min() == values.max():
            self.constant_maps.append(argument)
            return False
        return True


def segment_images(
    images: Sequence[Any],
    names: Sequence[str],
    labels: Sequence[str],
    segments: Sequence[Mapping[str, Any]],
    n_segments: int,
    reader: MapReader,
    progress: Progress,
) -> dict[str, InputImage]:
    """`segments` has each image's supplied segment maps by argument. An image without any is segmented."""

    def load_image(index: int) -> InputImage:
        pixels = read_pixels(images[index], f"images[{index}]")
        size = get_size(pixels)
        cropped = reader.crop(pixels, size)
        downscaled = limit_image_size(cropped, STIMULUS_SIDE)
        supplied = [_read_segments(entry, get_size(cropped), key) for key, entry in segments[index].items()]
        if any(not np.array_equal(other, supplied[0]) for other in supplied[1:]):
            raise DissonanceError(
                f"{format_list(segments[index])} differ. Explain an image on one set of segments."
            )
        segment_map = supplied[0] if supplied else segment(downscaled, n_segments).astype(np.uint8)
        return InputImage(labels[index], size, downscaled, segment_map)

    inputs = {}
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        for name, image in zip(names, pool.map(load_image, range(len(images))), strict=True):
            inputs[name] = image
            progress("Segmenting", len(inputs), len(images))
    return inputs


def _read_segments(entry: Any, image_size: Size, argument: str) -> np.ndarray:
    segments = to_array(entry, argument)
    is_integer_map = segments.ndim == 2 and segments.dtype.kind in "iu"
    if not is_integer_map or not has_same_aspect_ratio(get_size(segments), image_size):
        raise DissonanceError(
            f"{argument} must be integers in the shape of its image, {image_size}, not {segments.dtype} "
            f"{segments.shape}."
        )
    indices = np.unique(segments)
    if not (2 <= len(indices) <= MAX_SEGMENTS and indices[0] == 0 and indices[-1] == len(indices) - 1):
        raise DissonanceError(f"{argument} must number 2 to {MAX_SEGMENTS} segments from 0, with no gaps.")
    return segments.astype(np.uint8)


def _is_pooled(entry: Any, argument: str) -> bool:
    """Return whether `entry` is a single map rather than one map for each person."""
    if isinstance(entry, Mapping):
        return False
    if isinstance(entry, list | tuple):
        return len(entry) > 0 and to_array(entry[0], argument).ndim == 1
    shape = to_array(entry, argument).shape
    if len(shape) not in (2, 3):
        raise DissonanceError(
            f"{argument} must be an array of shape (height, width) or (people, height, width), not {shape}."
        )
    return len(shape) == 2


def _split_by_person(entry: Any, argument: str) -> dict[str, Any]:
    """Key each person's map of one image by their name, or else by their index."""
    if len(getattr(entry, "shape", ())) == 3 and entry.shape[2] <= 4 < entry.shape[0]:
        raise DissonanceError(
            f"{argument} has the shape {tuple(entry.shape)}, like a colour image. It must be "
            "(height, width) if pooled, or (people, height, width)."
        )
    maps = entry.items() if isinstance(entry, Mapping) else enumerate(entry)
    return {str(person): pixels for person, pixels in maps if pixels is not None}


def _require_nonempty(by_image: dict[str, Any], argument: str) -> dict[str, Any]:
    if not by_image:
        raise DissonanceError(
            f"Every map in {argument} is missing or blank; expected at least one that varies."
        )
    return by_image
