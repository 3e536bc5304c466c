"""Validate a caller's in-memory images and maps, and align each map with the analysed part of its image.

`argument` is always the expression that names a value in error messages, such as "people[3]".
"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from dissonance.errors import DissonanceError, format_list
from dissonance.io.images import Size, as_image, crop_centre, read_image
from dissonance.io.maps import Signed, as_map, has_same_aspect_ratio, is_transposed, resolve_signs

if TYPE_CHECKING:
    from dissonance.models.model import Model

Fit = Literal["stretch", "crop"]


@dataclass(frozen=True)
class Explainer:
    """One attribution method's entries: a map, an `Explanation` or None for each image."""

    entries: list[Any]
    argument: str
    signed: Signed | None


@dataclass(frozen=True)
class MapReader:
    fit: Fit | None
    model: "Model | None" = None
    """With `fit="crop"`, it must have a `crop_pct`. Without a model, the crop is the central square."""

    def crop(self, array: np.ndarray, image_size: Size) -> np.ndarray:
        """Return the analysed part of a whole image, or of its map at any resolution."""
        if self.fit != "crop":
            return array
        if self.model is None:
            return crop_centre(array, image_size)
        scaled_size = self.model.compute_scaled_size(image_size)
        return crop_centre(array, scaled_size, self.model.input_size)

    def read_explainer_map(self, explainer: Explainer, index: int, image_size: Size) -> np.ndarray:
        entry, argument = explainer.entries[index], f"{explainer.argument}[{index}]"
        if hasattr(entry, "to_pixel_map"):
            return self.crop(MapReader(None).align(entry.to_pixel_map(), image_size, argument), image_size)
        if self.fit is None and self.model and self.model.crop_pct:
            raise DissonanceError(
                f'{self.model.name} has crop_pct={self.model.crop_pct:g}. Pass fit="crop" if {argument} '
                'shows that crop, or fit="stretch" if it shows the whole image.'
            )
        array = to_array(entry, argument)
        if hasattr(entry, "detach") and array.squeeze().ndim == 3 and 3 not in array.squeeze().shape[::2]:
            array = array.squeeze().sum(axis=0)  # A layer's channels come first in a PyTorch tensor.
        pixels = resolve_signs(as_map(array, argument), explainer.signed, argument)
        return pixels if self._has_crop_aspect_ratio(pixels) else self.align(pixels, image_size, argument)

    def align(self, pixels: np.ndarray, image_size: Size, argument: str) -> np.ndarray:
        """Crop a map that has its image's aspect ratio. `fit` must account for any other."""
        size = get_size(pixels)
        if has_same_aspect_ratio(size, image_size):
            return self.crop(pixels, image_size)
        sizes = f"its shape is {size}, and its image's {image_size}"
        if self._has_crop_aspect_ratio(pixels):
            return pixels
        if is_transposed(size, image_size):
            raise DissonanceError(f"{argument} is transposed or rotated by 90°: {sizes}.")
        if self.fit == "crop":
            raise DissonanceError(
                f"{argument} has the aspect ratio of neither its image nor the crop: {sizes}."
            )
        if self.fit is None:
            raise DissonanceError(
                f"{argument} differs from its image in aspect ratio: {sizes}. If it shows the whole image, "
                'resized, pass fit="stretch". If it shows the central crop, pass fit="crop".'
            )
        return pixels

    def _has_crop_aspect_ratio(self, pixels: np.ndarray) -> bool:
        crop_size = self.model.input_size if self.model else (1000, 1000)
        return self.fit == "crop" and has_same_aspect_ratio(get_size(pixels), crop_size)


def list_images(images: Any) -> list[Any]:
    if isinstance(images, str | Mapping) or not hasattr(images, "__len__") or not len(images):
        raise DissonanceError("images must be a list of arrays, Pillow images or paths, with at least one.")
    return list(images)


def list_explainers(
    maps: Any, image_count: int, argument: str, signed: Signed | Mapping[str, Signed] | None
) -> dict[str, Explainer]:
    """Validate a mapping from names to maps, and sort it by name."""
    if not isinstance(maps, Mapping) or not maps:
        raise DissonanceError(f'{argument} must name each list of maps, as in {{"Grad-CAM": maps}}.')
    named = name_entries(maps, argument, "")
    signs = signed if isinstance(signed, Mapping) else dict.fromkeys(maps, signed)
    if unknown := signs.keys() - maps.keys():
        raise DissonanceError(f"signed has the key {min(unknown)!r}, which is not in {argument}.")
    return {
        name: Explainer(_unbatch_maps(entries, image_count, source), source, signs.get(name))
        for name, (entries, source) in sorted(named.items())
    }


def _unbatch_maps(entries: Any, image_count: int, argument: str) -> list[Any]:
    """Also accept a list of batches, or Captum's tuple of one batch."""
    if isinstance(entries, list | tuple) and len(entries) != image_count:
        shapes: list[tuple[int, ...]] = [getattr(entry, "shape", ()) for entry in entries]
        # Three-dimensional entries that all start with 3 are single maps with colour channels.
        if all(len(shape) >= 3 for shape in shapes) and any(len(s) > 3 or s[0] != 3 for s in shapes):
            unbatched = [entry for batch in entries for entry in batch]
            entries = unbatched if len(unbatched) == image_count else entries
    return list_entries(entries, image_count, argument)


def name_entries(value: Any, argument: str, default: str) -> dict[str, tuple[Any, str]]:
    """Map each name to its entries and to their expression for error messages."""
    if not isinstance(value, Mapping):
        return {} if value is None else {default: (value, argument)}
    if not all(isinstance(name, str) and name.strip() for name in value):
        raise DissonanceError(f"The keys of {argument} must be names, not {format_list(map(repr, value))}.")
    return {name: (entries, f"{argument}[{name!r}]") for name, entries in value.items()}


def list_entries(entries: Any, image_count: int, argument: str) -> list[Any]:
    """Convert a sequence or array to a list, and check that it has `image_count` entries."""
    if isinstance(entries, str | Mapping) or not hasattr(entries, "__len__"):
        raise DissonanceError(f"{argument} must be a list with an entry for each image.")
    if len(entries) != image_count:
        raise DissonanceError(
            f"{argument} has {len(entries)} entries, but there are {image_count} images. "
            "Use None for a missing entry."
        )
    return list(entries)


def read_pixels(entry: Any, argument: str) -> np.ndarray:
    if isinstance(entry, str | os.PathLike):
        return read_image(entry)
    try:
        return as_image(to_array(entry.convert("RGB") if isinstance(entry, Image.Image) else entry, argument))
    except DissonanceError as error:
        raise DissonanceError(f"{argument}: {error}") from None


def to_array(entry: Any, argument: str) -> np.ndarray:
    if hasattr(entry, "detach"):  # A PyTorch tensor, which may be on a GPU or in bfloat16.
        entry = entry.detach().cpu()
        entry = entry.double() if entry.is_floating_point() else entry
    try:
        return np.asarray(entry)
    except ValueError:
        raise DissonanceError(f"{argument} is not an array: its rows differ in length.") from None


def get_size(array: np.ndarray) -> Size:
    return array.shape[0], array.shape[1]


def resolve_image_names(names: Sequence[str] | None, count: int) -> list[str]:
    if names is None:
        return [str(number).zfill(len(str(count - 1))) for number in range(count)]
    strings = [str(name) for name in list_entries(names, count, "names")]
    if repeated := [name for name, count in Counter(strings).items() if count > 1]:
        raise DissonanceError(f"Each image needs a unique name, but names repeats {format_list(repeated)}.")
    return strings


def list_labels(labels: Any, image_count: int) -> list[Any]:
    """Convert the elements of an array or tensor to Python's. Without `labels`, each is None."""
    if labels is None:
        return [None] * image_count
    entries = list_entries(labels, image_count, "labels")
    return [entry.item() if getattr(entry, "ndim", None) == 0 else entry for entry in entries]
