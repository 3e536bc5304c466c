"""Read, resize, crop and encode images."""

import io
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFilter, ImageOps

from dissonance.errors import DissonanceError
from dissonance.io.files import PathLike
from dissonance.io.text import as_path

IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
MAX_PIXELS = 120_000_000
STIMULUS_SIDE = 448
"""A larger photo is shrunk to this longer side before it is segmented or shown."""

_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
_open_lock = threading.Lock()
"""Threads that overlap in `catch_warnings` can disable all warnings permanently."""

Size = tuple[int, int]
"""Height and width."""
Fill = Sequence[float] | str


@contextmanager
def open_image(path: PathLike) -> Iterator[Image.Image]:
    """Open an image file in its own mode. Raise `DissonanceError` if it is corrupt or too large."""
    path = as_path(path)
    too_large = f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels."
    try:
        with _open_lock, warnings.catch_warnings(action="ignore"):
            opened = Image.open(path, formats=_FORMATS)
        opened.filename = ""  # Disables memory mapping, with which Pillow 11 misreads a rotated TIFF.
        with opened as image:
            if image.width * image.height > MAX_PIXELS:
                raise DissonanceError(too_large)
            yield image
    except DissonanceError:
        raise
    except Image.DecompressionBombError:
        raise DissonanceError(too_large) from None
    except (OSError, SyntaxError, ValueError) as error:
        reason = getattr(error, "strerror", None) or f"it is damaged or not an image ({error})"
        raise DissonanceError(f"Cannot read {path}: {reason}.") from None


def read_image(path: PathLike) -> np.ndarray:
    """Read an image as a viewer shows it: upright, in sRGB, and on white where it is transparent.

    Parameters
    ----------
    path : path
        A JPEG, PNG, WebP, AVIF, TIFF, BMP, GIF or PPM file.

    Returns
    -------
    numpy.ndarray
        uint8 RGB of shape (H, W, 3).

    Examples
    --------
    >>> dn.read_image("cat.jpg").shape
    (300, 451, 3)
    """
    with open_image(path) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith(("I", "F")):
            image = _to_8_bits(image)
        profile = opened.info.get("icc_profile")
        if image.has_transparency_data:
            rgba = _to_srgb(image.convert("RGBA"), profile, "RGBA")
            return np.array(
                Image.alpha_composite(Image.new("RGBA", image.size, "white"), rgba).convert("RGB")
            )
        return np.array(_to_srgb(image, profile, "RGB"))


def read_image_size(path: PathLike) -> Size:
    """The size that `read_image` gives, from the file's header."""
    with open_image(path) as image:
        is_rotated = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        if is_rotated and image.format != "TIFF":  # Pillow turns a TIFF as it opens it.
            return image.width, image.height
        return image.height, image.width


def as_image(image: np.ndarray) -> np.ndarray:
    """Check that an array from a caller is what `read_image` returns."""
    image = np.asarray(image)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise DissonanceError(
            f"An image must be uint8 of shape (H, W, 3), not {image.dtype} {image.shape}. See read_image."
        )
    return image


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize a uint8 image, or a float32 map, without cropping."""
    method = Image.Resampling.BICUBIC if image.dtype == np.uint8 else Image.Resampling.BILINEAR
    return np.array(Image.fromarray(image).resize(size[::-1], method))


def resize_labels(labels: np.ndarray, size: Size) -> np.ndarray:
    """Resize a segment map or mask: each new pixel takes the label under its centre."""
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(size, labels.shape, strict=True)
    )
    return labels[np.ix_(rows, columns)]


def crop_centre(image: np.ndarray, original: Size, crop_size: Size | None = None) -> np.ndarray:
    """Crop an image of size `original`, or its map at any resolution, by default to the central square."""
    crop_size = crop_size or (min(original), min(original))
    kept = [max(1, round(image.shape[axis] * crop_size[axis] / original[axis])) for axis in (0, 1)]
    top, left = ((image.shape[axis] - kept[axis]) // 2 for axis in (0, 1))
    return image[top : top + kept[0], left : left + kept[1]]


def limit_image_size(image: np.ndarray, max_side: int) -> np.ndarray:
    """Shrink `image`, keeping its aspect ratio, to at most `max_side` on its longer side."""
    height, width = image.shape[:2]
    scale = max_side / max(height, width)
    if scale >= 1:
        return image
    return resize_image(image, (max(1, round(height * scale)), max(1, round(width * scale))))


def make_fill_image(image: np.ndarray, fill: Fill) -> np.ndarray:
    """Return the pixels that replace those of `image` in hidden segments."""
    if isinstance(fill, str):
        if fill == "blur":
            blur = ImageFilter.GaussianBlur(max(image.shape) / 20)
            return np.array(Image.fromarray(image).filter(blur))
        named = {"white": [255] * 3, "black": [0] * 3, "mean": image.mean(axis=(0, 1)).round().tolist()}
        fill = named.get(fill, [])
    if np.shape(fill) != (3,) or not all(0 <= level <= 255 for level in fill):
        raise DissonanceError('fill must be (R, G, B) from 0 to 255, "white", "black", "mean" or "blur".')
    return np.full(image.shape, fill, np.uint8)


def encode_image(image: np.ndarray, kind: str = "PNG", **options: Any) -> bytes:
    """Encode `image` in the file format `kind`, without metadata."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, kind, **options)
    return buffer.getvalue()


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Rescale 16-bit or float grey. The white level is the lowest usual full scale that covers the data."""
    levels = np.nan_to_num(np.asarray(image, dtype=np.float32))
    scales = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((scale for scale in scales if levels.max() <= scale), levels.max())
    levels = np.where(levels == image.info.get("transparency", np.nan), white, levels.clip(0))
    return Image.fromarray(np.rint(levels * (255 / white)).astype(np.uint8))


def _to_srgb(image: Image.Image, profile: bytes | None, mode: str) -> Image.Image:
    if profile and image.mode in ("RGB", "RGBA", "CMYK"):
        try:
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode=mode
            )
        except ImageCms.PyCMSError:  # Viewers, too, ignore a profile that does not fit the image.
            converted = None
        image = converted or image
    return image.convert(mode)
