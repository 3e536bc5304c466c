"""The shapes that one person drew on one image, their rasterisation, and tables of boxes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from dissonance.errors import DissonanceError
from dissonance.io.images import MAX_PIXELS, Size, resize_labels
from dissonance.io.maps import fill_polygon, is_concept
from dissonance.io.tables import Column, InputTable, reject_invalid_rows
from dissonance.lenses.segments.read.evidence import compute_canvas_size

MAX_CORNERS = 100_000
MAX_COORDINATE = 1e9

_COMMON_COLUMNS = (
    Column("participant", required=False, aliases=("annotator", "worker", "subject", "observer")),
    Column("image", aliases=("filename",)),
    Column("left", "number", aliases=("xmin", "x1")),
    Column("top", "number", aliases=("ymin", "y1")),
    Column("simulated", "flag", required=False),
    Column("label", required=False, aliases=("class", "category")),
    Column("rotation", "number", required=False, aliases=("angle",)),
    Column("image_width", "number", required=False, aliases=("img_width", "original_width")),
    Column("image_height", "number", required=False, aliases=("img_height", "original_height")),
)
BOXES = (
    *_COMMON_COLUMNS,
    Column("right", "number", aliases=("xmax", "x2")),
    Column("bottom", "number", aliases=("ymax", "y2")),
    Column("width", "number", required=False),
    Column("height", "number", required=False),
)
BOXES_BY_SIZE = (*_COMMON_COLUMNS, Column("width", "number"), Column("height", "number"))


@dataclass(frozen=True)
class Polygon:
    corners: np.ndarray
    """Rows of (x, y), in pixels from the top left."""
    is_box: bool = False
    is_ellipse: bool = False
    """If True, `corners` are computed, and may lie far outside the image."""


@dataclass(frozen=True)
class EncodedMask:
    decode: Callable[[], np.ndarray]
    """Returns a boolean mask of the whole image. Decoding is lazy, to bound memory on a large data set."""


Shape = Polygon | EncodedMask


@dataclass
class Drawing:
    file: Path
    image: str
    """The image's name in `file`."""
    size: Size | None = None
    """The size of the annotated image. If None, coordinates are in the photo's pixels."""
    annotator: str | None = None
    has_own_file: bool = False
    """Whether the format has a file for each image, so that `file` does not identify the annotator."""
    shapes: list[Shape] = field(default_factory=list)
    hole_indices: set[int] = field(default_factory=set)
    """The indices in `shapes` of those that erase what the previous shapes cover."""
    labels: set[str] = field(default_factory=set)
    skipped_count: int = 0
    """The number of points and lines, which have no area."""

    def add_shape(self, shape: Shape | None, labels: Iterable[object] = ()) -> None:
        """Add `shape`, unless it is None (a point or line) or labelled as background or `ignore`."""
        names = {str(label) for label in labels if label}
        if not all(map(is_concept, names)):
            return
        if shape is None:
            self.skipped_count += 1
        else:
            self.shapes.append(shape)
            self.labels |= names

    def rasterize(self, photo_size: Size) -> np.ndarray:
        """Return the mask of the shapes on the whole photo, at the resolution of `compute_canvas_size`."""
        canvas = compute_canvas_size(photo_size)
        scale = np.divide(canvas, self.size or photo_size)
        covered = np.zeros(canvas, bool)
        for index, shape in enumerate(self.shapes):
            if isinstance(shape, Polygon):
                pixels = fill_polygon(shape.corners[:, ::-1] * scale, canvas)
            else:
                try:
                    pixels = resize_labels(shape.decode(), canvas)
                except (OSError, TypeError, ValueError, OverflowError) as error:
                    message = f"{self.file} has a damaged mask of {self.image}: {error}."
                    raise DissonanceError(message) from None
            covered[pixels] = index not in self.hole_indices
        return covered


def validate_image_size(height: float, width: float) -> Size:
    size = int(height), int(width)
    if min(size) < 1 or size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"an image cannot be {width}×{height}")
    return size


def make_polygon(points: ArrayLike, *, is_box: bool = False) -> Polygon | None:
    """`points` has pairs of x and y, nested or flat. Returns None for fewer than 3."""
    corners = np.array(points, float)
    if corners.ndim > 1 and corners.shape[1:] != (2,):
        raise ValueError("a point is not an x and a y")
    if not (np.abs(corners) < MAX_COORDINATE).all():
        raise ValueError("a coordinate is not a number of pixels")
    if corners.size > 2 * MAX_CORNERS:
        raise ValueError(f"a polygon is over the limit of {MAX_CORNERS:,} corners")
    return Polygon(corners.reshape(-1, 2), is_box) if corners.size >= 6 else None


def make_box(left: float, top: float, width: float, height: float, degrees: float = 0) -> Polygon | None:
    """Make a rectangle, rotated clockwise by `degrees` about its top left corner."""
    corners = np.array([[0, 0], [width, 0], [width, height], [0, height]], float)
    return make_polygon(_rotate_points(corners, degrees) + np.array([left, top], float), is_box=True)


def make_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Polygon | None:
    """Make an ellipse, rotated clockwise by `degrees` about its centre."""
    angles = np.radians(np.arange(0, 360, 2))
    boundary = np.column_stack([radius_x * np.cos(angles), radius_y * np.sin(angles)])
    shape = make_polygon(_rotate_points(boundary, degrees) + np.array([x, y], float))
    return replace(shape, is_ellipse=True) if shape else None


def _rotate_points(points: np.ndarray, degrees: float) -> np.ndarray:
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return points @ np.array([[cos, sin], [-sin, cos]])


def read_box_drawings(rows: InputTable) -> list[Drawing]:
    """Return a drawing for each image and participant, or for each image if there is no `participant`."""
    if "right" in rows:
        width, height = rows["right"] - rows["left"], rows["bottom"] - rows["top"]
        # In TensorFlow's and Roboflow's CSV, `width` and `height` are the image's.
        has_other_size = "width" in rows and "height" in rows and "image_width" not in rows
        if has_other_size and ((rows["width"] - width > 2) | (rows["height"] - height > 2)).any():
            rows = rows.assign(image_width=rows["width"], image_height=rows["height"])
        rows = rows.assign(width=width, height=height)
    if "rotation" in rows:
        is_rotated = rows["rotation"].fillna(0) != 0
        reject_invalid_rows(
            rows, is_rotated, "the box is rotated about an unknown point. Import it as a polygon."
        )
    if has_size := "image_width" in rows and "image_height" in rows:
        sides = rows[["image_width", "image_height"]]
        is_valid = (sides >= 1).all(axis=1) & (sides.prod(axis=1) <= MAX_PIXELS)
        reject_invalid_rows(rows, ~is_valid, "an image cannot be {image_width:g}×{image_height:g}.")
    is_empty = (rows["width"] <= 0) | (rows["height"] <= 0)
    reject_invalid_rows(
        rows, is_empty, "the box is {width:g} wide and {height:g} high, and both must be above 0."
    )
    is_too_large = rows[["left", "top", "width", "height"]].abs().max(axis=1) >= MAX_COORDINATE / 2
    reject_invalid_rows(rows, is_too_large, "a coordinate is too large to be a number of pixels.")
    if "participant" in rows:
        reject_invalid_rows(rows, rows["participant"] == "", "participant is empty.")
    drawings: dict[tuple[str, str | None], Drawing] = {}
    for row in rows.to_dict("records"):
        image, person = row["image"], row.get("participant")
        size = validate_image_size(row["image_height"], row["image_width"]) if has_size else None
        drawing = drawings.setdefault((image, person), Drawing(Path(rows.source), image, size, person))
        drawing.add_shape(make_box(row["left"], row["top"], row["width"], row["height"]), [row.get("label")])
    return list(drawings.values())
