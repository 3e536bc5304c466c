"""The state and checks that all importers share: options, image lookup, geometry and skipped inputs."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from dissonance.errors import DissonanceError, format_list
from dissonance.io.images import Size, crop_centre
from dissonance.io.maps import Signed, has_same_aspect_ratio, is_transposed
from dissonance.io.photos import ImageNames
from dissonance.io.text import normalize_name
from dissonance.progress import Progress
from dissonance.study.directory import Study
from dissonance.study.imported import EvidenceKind

MapKind = Literal["human", "model", "mask"]
DirectoryLayout = Literal["people", "classes"]
Fit = Literal["stretch", "crop"]
Weight = Literal["count", "duration"]

UNKNOWN_IMAGE = "named after no image of the study"
_MAX_OUTSIDE_FRACTION = 0.2
_EDGE_NAMES = ("right", "bottom", "left", "top")
_EDGE_BAND = 0.05
"""The width of the band along an edge, as a fraction of the image's side."""
_MAX_MARGIN_DIFFERENCE = 0.15
"""Between the empty margins at opposite edges, as a fraction of the image's side."""


class EvidenceRow(NamedTuple):
    """One participant's mean evidence per pixel in each segment of one image."""

    image: str
    participant: str
    per_pixel: np.ndarray
    simulated: bool = False


@dataclass
class ImportContext:
    """The destination `study`, the options of `import_data`, and the notes collected so far."""

    study: Study
    kind: MapKind
    folders: DirectoryLayout | None
    fit: Fit | None
    blur: float | None
    weight: Weight | None
    photo_pixels: bool
    progress: Progress
    signed: Signed | None = None
    messages: list[str] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The names of the skipped inputs, by reason."""

    @property
    def notes(self) -> list[str]:
        lists = {reason: format_list(sorted(set(names))) for reason, names in self.skipped.items()}
        return [f"Left out, {reason}: {names}." for reason, names in lists.items()] + self.messages

    @cached_property
    def image_names(self) -> ImageNames:
        sources = {image: stimulus.source for image, stimulus in self.study.items.items()}
        # An id differs from its file's stem if that stem was duplicated before sampling.
        return ImageNames(
            sources, {image for image, source in sources.items() if image != PurePosixPath(source).stem}
        )

    def find_image(self, candidate_names: Iterable[str], source: object) -> str | None:
        """Return the id of the image that the first matching name refers to."""
        for name in candidate_names:
            if len(images := self.image_names.find(name)) > 1:
                raise DissonanceError(
                    f"{source}: {name!r} could be {format_list(images)}. Give its directory too."
                )
            if images:
                return images[0]
        return None

    def require_matches(self, matches: Collection[object], source: object, noun: str) -> None:
        if not matches:
            raise DissonanceError(
                f"No {noun} in {source} is named after an image of the study, such as "
                f"{next(iter(self.study.items))}. Nothing was imported."
            )

    def has_participant_directories(self, directory: Path, files: list[tuple[Path, str]]) -> bool:
        """Subdirectories are participants if two share an image. `files` has (path, image id) pairs."""
        if self.folders:
            return self.folders == "people"
        pairs = {(name, image) for file, image in files if (name := get_subdirectory(file, directory))}
        names = sorted({name for name, _ in pairs})
        if self.kind != "human" or len(names) < 2 or all(self._is_class_name(*pair) for pair in pairs):
            return False
        if len(pairs) > len({image for _, image in pairs}):
            return True
        raise DissonanceError(
            f"The subdirectories of {directory} ({format_list(names)}) share no image, so --folders is "
            "required. If each is one person, add --folders people. If they only group the images, add "
            "--folders classes."
        )

    def _is_class_name(self, name: str, image: str) -> bool:
        stimulus = self.study.items[image]
        label = self.study.labels[stimulus.label]
        aliases = [*PurePosixPath(stimulus.source).parent.parts, label.name, label.given, label.wnid or ""]
        return normalize_name(name) in map(normalize_name, aliases)

    def get_photo_size(self, image: str) -> Size:
        return self.study.items[image].original_size

    def crop_to_stimulus(self, pixels: np.ndarray, image: str) -> np.ndarray:
        """Crop a map of the whole photo as `init` cropped the photo."""
        return crop_centre(pixels, self.get_photo_size(image)) if self.study.manifest.cropped else pixels

    def validate_aspect_ratio(self, shape: tuple[int, ...], image: str, source: object) -> None:
        """Reject a `shape` whose aspect ratio differs from the photo's, unless `fit` accounts for it."""
        size, photo_size = (shape[0], shape[1]), self.get_photo_size(image)
        sizes = f"it is {size[1]}×{size[0]}, and its photo {photo_size[1]}×{photo_size[0]}"
        if self.fit == "crop" and not has_same_aspect_ratio(size, (1, 1)):
            raise DissonanceError(f"{source} is not square, as --fit crop needs: {sizes}.")
        if self.fit == "crop" or has_same_aspect_ratio(size, photo_size):
            return
        if is_transposed(size, photo_size):
            raise DissonanceError(f"{source} has its width and height transposed: {sizes}.")
        if self.fit != "stretch":
            hint = "" if self.study.manifest.cropped else ", in a study made with `init --crop`"
            raise DissonanceError(
                f"{source} differs from its photo in aspect ratio: {sizes}. If it shows the whole photo, "
                f"resized, add --fit stretch. If it shows the central square, add --fit crop{hint}."
            )

    def check_coordinates(
        self, points: np.ndarray, images: Collection[str], source: object, sizes: list[Size] | None = None
    ) -> np.ndarray:
        """Return which (x, y) `points` lie on their images. Reject those in another coordinate frame.

        `sizes` are those that `source` states for each point's image. The default is the photos' sizes.
        """
        normalized = points / np.array(sizes or [self.get_photo_size(image) for image in images])[:, ::-1]
        units = "Coordinates must be in pixels of the photo that `init` was given, from its top left corner"
        if (np.abs(points) <= 1).mean() > 0.9:
            raise DissonanceError(f"The coordinates in {source} look like fractions. {units}.")
        symptom = _detect_overflow(normalized)
        if not sizes:
            symptom = symptom or _detect_partial_extent(normalized, len(set(images)))
        if symptom and not self.photo_pixels:
            raise DissonanceError(
                f"In {source}, {symptom}. {units}, and not of the screen or a resized copy, nor "
                "percentages. Convert them; or, if they are the photo's pixels, add --photo-pixels."
            )
        return np.asarray(((normalized >= 0) & (normalized <= 1)).all(axis=1))

    def build_evidence(self, rows: list[EvidenceRow], kind: EvidenceKind, source: object) -> pd.DataFrame:
        """Build the table to store, skipping the `rows` that are constant over segments."""
        records = []
        for row in sorted(rows, key=lambda row: (row.image, row.participant)):
            if np.ptp(row.per_pixel):
                records.append(row._asdict() | {"kind": kind, "per_pixel": row.per_pixel.tolist()})
            else:
                self.skipped["marking all of the image alike"].append(f"{row.participant} on {row.image}")
        if not records:
            raise DissonanceError(
                f"All the {kind} in {source} are blank: each marks all of its image, or none of it. "
                "Nothing was imported."
            )
        return pd.DataFrame(records)


def get_subdirectory(file: Path, directory: Path) -> str | None:
    """Return the name of the child of `directory` that contains `file`, if there is one."""
    parts = file.relative_to(directory).parts
    return parts[0] if len(parts) > 1 else None


def _detect_overflow(normalized: np.ndarray) -> str:
    """Describe the signs of an offset or enlargement, or return "". `normalized` is (x, y) / image size.

    Stray points fall beyond any edge, and are rarer than points just inside one. An offset moves points
    beyond one edge and empties the band along the opposite edge.
    """
    is_outside = ((normalized < 0) | (normalized > 1)).any(axis=1)
    if is_outside.mean() > _MAX_OUTSIDE_FRACTION:
        return f"{is_outside.mean():.0%} of the points ({is_outside.sum():,}) are off their photos"
    positions = np.hstack([normalized, 1 - normalized])  # A column for each of `_EDGE_NAMES`.
    beyond_counts, opposite_counts = (positions > 1.01).sum(axis=0), (positions < _EDGE_BAND).sum(axis=0)
    is_one_sided = beyond_counts > np.maximum(2 * opposite_counts, max(4, len(positions) / 200))
    edges = " and ".join(np.compress(is_one_sided, _EDGE_NAMES))
    return edges and f"points lie beyond the photos' {edges} edge, and few are near the opposite edge"


def _detect_partial_extent(normalized: np.ndarray, image_count: int) -> str:
    """Describe the signs of a reduction or offset that leaves the points on their photos, or return ""."""
    point_count = len(np.unique(normalized, axis=0))
    low, high = np.quantile(normalized, [0.005, 0.995], axis=0)
    is_confined = point_count >= 12 and high.max() < (0.7 if point_count >= 100 else 0.3)
    # On a few images, an object away from the centre explains unequal margins.
    is_asymmetric = point_count >= 500 and image_count >= 10
    is_asymmetric = is_asymmetric and np.abs(low - (1 - high)).max() > _MAX_MARGIN_DIFFERENCE
    if not (is_confined or is_asymmetric):
        return ""
    return (
        f"the points span only {low[0]:.0%} to {high[0]:.0%} of the photos' width and {low[1]:.0%} to "
        f"{high[1]:.0%} of their height"
    )
