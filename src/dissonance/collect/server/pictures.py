"""Render images for browsers. A piece contains the pixels of one segment only."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dissonance.errors import DissonanceError
from dissonance.io.images import encode_image
from dissonance.study.directory import Study

T = TypeVar("T")

_CACHED_IMAGES = 400


class Piece(NamedTuple):
    png: bytes
    frame: str
    """The piece's left and top, then the whole image's width and height."""


class ImageRenderer:
    def __init__(self, study: Study) -> None:
        self._study, self._thread = study, ThreadPoolExecutor(1, "renderer")
        self._read_arrays = lru_cache(_CACHED_IMAGES)(self._read_arrays)  # type: ignore[method-assign]
        self.render_piece = lru_cache(_CACHED_IMAGES * 25)(self.render_piece)  # type: ignore[method-assign]
        self.trace_outlines = lru_cache(_CACHED_IMAGES)(self.trace_outlines)  # type: ignore[method-assign]

    async def submit(self, render: Callable[..., T], *arguments: object) -> T:
        """Run `render` on the renderer's thread.

        With more threads, a burst of requests would decode an image several times, and starve the database's
        thread of the GIL.
        """
        return await asyncio.get_running_loop().run_in_executor(self._thread, render, *arguments)

    async def preload_images(self) -> None:
        """Decode as many images as the cache holds, so that a group that starts together does not wait."""
        for image in list(self._study.stimuli)[:_CACHED_IMAGES]:
            with suppress(DissonanceError, OSError):  # A request for the image reports the error.
                await self.submit(self._read_arrays, image)

    def read_png(self, image: str) -> bytes:
        return self._study.files(image)[0]

    def render_piece(self, image: str, segment: int) -> Piece:
        pixels, segments = self._read_arrays(image)
        box, inside = _crop(segments == segment)
        rgba = np.zeros((*inside.shape, 4), np.uint8)
        rgba[inside, :3], rgba[inside, 3] = pixels[box][inside], 255
        frame = (box[1].start, box[0].start, *segments.shape[::-1])
        return Piece(encode_image(rgba, compress_level=1), ",".join(map(str, frame)))

    def trace_outlines(self, image: str) -> list[dict[str, Any]]:
        """For each segment, an SVG path along its pixels' edges, and the point deepest inside it."""
        from scipy.ndimage import distance_transform_edt

        segments, shapes = self._study.segments(image), []
        for segment in range(self._study.manifest.n_segments):
            box, inside = _crop(segments == segment)
            padded, top, left = np.pad(inside, 1), box[0].start - 1, box[1].start - 1
            y, x = np.unravel_index(distance_transform_edt(padded).argmax(), padded.shape)
            shapes.append(
                {"path": _trace(padded, left, top), "x": left + int(x) + 0.5, "y": top + int(y) + 0.5}
            )
        return shapes

    def _read_arrays(self, image: str) -> tuple[np.ndarray, np.ndarray]:
        return self._study.image(image), self._study.segments(image).astype(np.uint8)


def _crop(mask: np.ndarray) -> tuple[tuple[slice, slice], np.ndarray]:
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    box = slice(int(rows[0]), int(rows[-1]) + 1), slice(int(columns[0]), int(columns[-1]) + 1)
    return box, mask[box]


def _trace(mask: np.ndarray, left: int, top: int) -> str:
    """Walk each closed border of a padded mask, keeping the inside on the right; holes then run backwards."""
    steps = defaultdict(list)
    for dx, dy, corner_x, corner_y in ((1, 0, 0, 0), (0, 1, 1, 0), (-1, 0, 1, 1), (0, -1, 0, 1)):
        outside_on_left = ~np.roll(mask, (dx, -dy), (0, 1))
        for y, x in np.argwhere(mask & outside_on_left).tolist():
            steps[x + corner_x, y + corner_y].append((dx, dy))
    path = ""
    for x, y in list(steps):
        start, moves = f"M{left + x} {top + y}", []
        while steps[x, y]:
            moves.append(steps[x, y].pop())
            x, y = x + moves[-1][0], y + moves[-1][1]
        if moves:
            lines = (f"{'h' if dx else 'v'}{(dx + dy) * len(list(run))}" for (dx, dy), run in groupby(moves))
            path += f"{start}{''.join(lines)}z"
    return path
