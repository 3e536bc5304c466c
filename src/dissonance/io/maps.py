"""Pixel maps (gaze, clicks, attributions) and object masks (images, polygons, run lengths)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from dissonance.errors import DissonanceError, format_list
from dissonance.io.images import IMAGE_SUFFIXES, MAX_PIXELS, Size, open_image, read_image_size, resize_labels
from dissonance.io.text import normalize_name

MAP_SUFFIXES = (".npy", *IMAGE_SUFFIXES)
LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".webp", ".avif")
_MAX_UNDERSHOOT = 0.02
"""The largest negative value, as a fraction of a map's peak, that is attributed to interpolation."""

Signed = Literal["keep", "absolute"]
"""Whether a negative attribution ranks below zero, or by its absolute value."""
Masks = dict[str, np.ndarray]
"""Each concept's name and its boolean pixels. An object too small for the size asked for has none."""
Colour = tuple[int, int, int]

_NOT_CONCEPTS = {"", "background", "unlabeled", "unlabelled", "void", "ignore"}
_BLACK = (0, 0, 0)


def read_map(path: Path, *, any_colour: bool = False) -> np.ndarray:
    """Read a map as float64 (h, w). An array's channels, first or last, are summed; an image must be grey.

    With `any_colour`, as for masks, an image's value is its brightest channel.
    """
    if path.suffix.lower() != ".npy":
        return _require_finite(_read_image_map(path, any_colour), path)
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, OverflowError, TokenError):
        raise DissonanceError(f"{path} is not a NumPy file of numbers, or is truncated.") from None
    return as_map(array, path, any_colour=any_colour)


def as_map(array: np.ndarray, source: object, *, any_colour: bool = False) -> np.ndarray:
    """Convert `array` as `read_map` does. `source` names it in errors."""
    array = np.squeeze(array)
    if array.size > MAX_PIXELS:
        raise DissonanceError(
            f"{source} is over the limit of {MAX_PIXELS // 10**6} million values for a map."
        )
    has_channels = array.ndim == 3 and 3 in (array.shape[0], array.shape[2])
    if array.dtype.kind not in "biuf" or not (array.ndim == 2 or has_channels) or not array.size:
        raise DissonanceError(
            f"{source} must contain one map of numbers, (height, width), not {array.dtype} {array.shape}."
        )
    if not has_channels:
        return _require_finite(np.array(array, dtype=float), source)
    channels_last = np.moveaxis(array, 0, 2) if array.shape[0] == 3 else array
    if array.dtype == np.uint8 and not any_colour:
        _require_grey(channels_last, source)
    return _require_finite(channels_last.sum(axis=2, dtype=float), source)


def read_mask(path: Path) -> np.ndarray:
    """Read a mask with 1 for the object's pixels and 0 elsewhere."""
    pixels = clamp_negatives(read_map(path, any_colour=True), path)
    # Lossy compression leaves ringing around edges, which the threshold removes.
    background = pixels.max() / 2 if path.suffix.lower() in LOSSY_SUFFIXES else 0
    return (pixels > background).astype(float)


def clamp_negatives(pixels: np.ndarray, source: object) -> np.ndarray:
    """Set the small negative values that resizing leaves to zero, and reject larger ones."""
    if pixels.min() < -_MAX_UNDERSHOOT * pixels.max():
        raise DissonanceError(
            f"{source} has negative values: it runs from {pixels.min():.3g} to {pixels.max():.3g}. People's "
            "maps and masks start at 0, so undo any z-scoring or logarithm. Only a model's maps "
            "(--kind model) may be negative."
        )
    return pixels.clip(min=0)


def resolve_signs(pixels: np.ndarray, signed: Signed | None, source: object) -> np.ndarray:
    """Apply `signed`, which a map with negative values requires."""
    if signed is None and pixels.min() < -_MAX_UNDERSHOOT * pixels.max():
        raise DissonanceError(
            f"{source} has negative values: it runs from {pixels.min():.3g} to {pixels.max():.3g}. Pass "
            'signed="keep" if they are evidence against the class, or signed="absolute" if only their '
            "magnitude counts."
        )
    return np.abs(pixels) if signed == "absolute" else pixels


def has_same_aspect_ratio(size: Size, photo: Size) -> bool:
    """Whether a size is the photo's at some scale, to within 1% and the rounding of each side."""
    row_scale, column_scale = size[0] / photo[0], size[1] / photo[1]
    return abs(row_scale - column_scale) < 0.5 / photo[0] + 0.5 / photo[1] + 0.01 * row_scale


def is_transposed(size: Size, photo: Size) -> bool:
    """Whether one of `size` and `photo` is portrait and the other landscape."""
    return (size[0] - size[1]) * (photo[0] - photo[1]) < 0


def _read_image_map(path: Path, any_colour: bool) -> np.ndarray:
    with open_image(path) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith(("I", "F")):
            return np.asarray(image, dtype=float)
        rgba = np.asarray(image.convert("RGBA"))
    if not any_colour:
        _require_grey(rgba[..., :3], path)
    return rgba[..., :3].max(axis=2) * (rgba[..., 3] / 255)


def _require_finite(pixels: np.ndarray, source: object) -> np.ndarray:
    if not np.isfinite(pixels).all():
        raise DissonanceError(f"{source} contains NaN or infinite values.")
    return pixels


def _require_grey(rgb: np.ndarray, source: object) -> None:
    if np.ptp(rgb, axis=2).max() > 2:
        raise DissonanceError(
            f"{source} is in colour, so its values are unknown. Save the map as a greyscale image, or as a "
            "(height, width) array in a .npy file."
        )


@dataclass(frozen=True)
class ClassNames:
    """The class names of a data set's masks, by pixel value, by colour or both."""

    numbers: Mapping[int, str] = field(default_factory=dict)
    colours: Mapping[Colour, str] = field(default_factory=dict)


def decode_class_masks(mask: Path, names: ClassNames, image: Path, size: Size) -> Masks:
    """Decode an image of class colours or class numbers. Unless named, black, 0 and 255 are unlabelled."""
    opened = _read_upright_mask(mask, image)
    bands = np.atleast_3d(np.asarray(opened))
    has_class_numbers = bands.shape[2] < 3 or (bands[..., :3] == bands[..., :1]).all()
    if names.colours:
        rgb = opened.convert("RGB")
        colours = {_BLACK: "", **names.colours}
        present = [colour for _, colour in rgb.getcolors(rgb.width * rgb.height) or []]
        unknown = [colour for colour in present if colour not in colours]
        if not unknown:
            by_number = {int(pack_colours(np.array(colour))): name for colour, name in colours.items()}
            return extract_named_masks(pack_colours(np.asarray(rgb)), by_number, mask, size)
        # A palette that contains listed colours encodes classes by colour, so its indices are arbitrary.
        is_colour_palette = opened.mode == "P" and any(
            colour in colours and colour != _BLACK for colour in present
        )
        if is_colour_palette or not (has_class_numbers and names.numbers):
            raise DissonanceError(
                f"{mask} contains colours that its list of classes lacks: {format_list(unknown, 4)}. "
                "Add them to the list; or, if the mask was smoothed or compressed, export it again."
            )
    if not has_class_numbers:
        raise DissonanceError(
            f"{mask} contains colours, not class numbers. Give --names a table of r, g, b and name."
        )
    return extract_named_masks(bands[..., 0], {0: "", 255: "", **names.numbers}, mask, size)


def extract_named_masks(labels: np.ndarray, names: Mapping[int, str], source: Path, size: Size) -> Masks:
    """Return each concept's mask from `labels`, resized to `size`. Several labels may share a name."""
    present = np.unique(labels).tolist()
    if unknown := [label for label in present if label not in names]:
        raise DissonanceError(f"{source} contains values that have no name: {format_list(unknown)}.")
    resized = resize_labels(labels, size)
    masks: Masks = {}
    for label in present:
        if is_concept(name := names[label]):
            masks[name] = masks.get(name, False) | (resized == label)
    return masks


def read_mask_colours(mask: Path, image: Path) -> np.ndarray:
    """Read a mask file as uint8 RGB."""
    return np.asarray(_read_upright_mask(mask, image).convert("RGB"))


def pack_colours(colours: np.ndarray) -> np.ndarray:
    """One number for each colour on the last axis: R + 256 G + 65536 B, as in COCO's panoptic masks."""
    return colours @ np.array([1, 256, 65536], np.int32)


def decode_runs(counts: str | Sequence[int], size: Size) -> np.ndarray:
    """Decode a COCO RLE, plain or compressed: runs of background and object, down each column."""
    runs: list[int] = [] if isinstance(counts, str) else list(counts)
    value = shift = 0
    for character in counts if isinstance(counts, str) else "":
        bits = ord(character) - 48
        value, shift = value | (bits & 31) << shift, shift + 5
        if shift > 65:
            raise ValueError("a run is too long")
        if not bits & 32:  # The last five bits of a signed difference from the run before last.
            value -= (bits >> 4 & 1) << shift
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    if sum(runs) != size[0] * size[1] or min(runs) < 0:
        raise ValueError("its runs do not add up to the image")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(size[::-1]).T


def fill_polygon(corners: np.ndarray, size: Size) -> np.ndarray:
    """The pixels whose centres lie inside a polygon of (row, column) corners, by the even-odd rule."""
    if not np.isfinite(corners).all():
        raise ValueError("a corner is not a number")
    (y0, x0), (y1, x1) = corners.T, np.roll(corners, -1, axis=0).T
    centres = np.arange(size[0])[:, None] + 0.5
    row, edge = np.nonzero((y0 <= centres) != (y1 <= centres))
    crossing = x0[edge] + (row + 0.5 - y0[edge]) * (x1 - x0)[edge] / (y1 - y0)[edge]
    flips = np.zeros((size[0], size[1] + 1), bool)
    np.logical_xor.at(flips, (row, np.ceil(crossing - 0.5).clip(0, size[1]).astype(int)), True)
    return np.logical_xor.accumulate(flips, axis=1)[:, :-1]


def is_concept(name: str) -> bool:
    return normalize_name(name) not in _NOT_CONCEPTS


def check_size(source: str, size: Size, image: Path) -> None:
    """Reject an annotation whose `size` differs from that of the upright `image`."""
    height, width = read_image_size(image)
    if size != (height, width):
        rotation_note = " after any EXIF rotation" if size == (width, height) else ""
        raise DissonanceError(
            f"{source} is {size[1]}×{size[0]}, but {image} is {width}×{height}{rotation_note}."
        )


def _read_upright_mask(mask: Path, image: Path) -> Image.Image:
    """Read `mask` in its own mode, apply its EXIF orientation, and check its size against `image`."""
    with open_image(mask) as opened:
        upright = ImageOps.exif_transpose(opened)
    check_size(f"The mask {mask}", (upright.height, upright.width), image)
    return upright
