"""A cause-effect pair, and its points and raster: the inputs of people and of machines."""

from dataclasses import dataclass, replace

import numpy as np

SIDE = 28
MIN_POINTS = 5
LABELS = (1, -1, 0)
"""A causes B, B causes A, neither: the order of the network's outputs."""
LABEL_NAMES = {1: "A causes B", -1: "B causes A", 0: "None of them"}


@dataclass(frozen=True, eq=False)
class Pair:
    """Joint observations of two variables. A missing value is NaN; a category is any number as its code."""

    id: str
    a: np.ndarray
    b: np.ndarray
    label: int | None = None
    weight: float = 1.0
    categorical: tuple[bool, bool] = (False, False)

    def swap_variables(self) -> "Pair":
        label = None if self.label is None else -self.label
        return replace(self, a=self.b, b=self.a, label=label, categorical=self.categorical[::-1])

    def drop_missing(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the observations in which both values are finite."""
        is_finite = np.isfinite(self.a) & np.isfinite(self.b)
        return self.a[is_finite], self.b[is_finite]

    def find_defect(self) -> str:
        """Return the reason that this pair cannot be classified, or ""."""
        a, b = self.drop_missing()
        if len(a) < MIN_POINTS:
            return f"fewer than {MIN_POINTS} complete observations"
        return "a variable is constant" if a.min() == a.max() or b.min() == b.max() else ""


def compute_positions(pair: Pair) -> tuple[np.ndarray, np.ndarray]:
    """Scale a valid pair's points to the unit square, dropping extreme outliers."""
    a, b = pair.drop_missing()
    first, second = pair.categorical
    x = _scale_axis(_rank_categories(a, None if second else b) if first else a)
    y = _scale_axis(_rank_categories(b, None if first else a) if second else b)
    is_inside = (x >= 0) & (x <= 1) & (y >= 0) & (y <= 1)
    return x[is_inside], y[is_inside]


def rasterize_pair(pair: Pair) -> np.ndarray:
    """Compute the log point count at each pixel: uint8 (28, 28), with A in columns and B in rows.

    Bilinear weights preserve subpixel positions and avoid banding of rounded values. Swapping A and B
    transposes the raster exactly.
    """
    x, y = (values * (SIDE - 1) for values in compute_positions(pair))
    column, row = (np.minimum(values.astype(np.intp), SIDE - 2) for values in (x, y))
    right, down = x - column, y - row
    left, up, corner = 1 - right, 1 - down, row * SIDE + column

    def sum_weights(offset: int, weights: np.ndarray) -> np.ndarray:
        return np.bincount(corner + offset, weights, SIDE * SIDE)

    diagonal = sum_weights(0, left * up) + sum_weights(SIDE + 1, right * down)
    levels = np.log1p(diagonal + (sum_weights(1, right * up) + sum_weights(SIDE, left * down)))
    return np.rint(levels * (255 / levels.max())).astype(np.uint8).reshape(SIDE, SIDE)


def canonicalize_rasters(rasters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Map each raster and its transpose to one form. Signs are 1 if kept, −1 if transposed, 0 if equal."""
    transposed = rasters.transpose(0, 2, 1)
    difference = (rasters.astype(np.int16) - transposed).reshape(len(rasters), SIDE * SIDE)
    signs = np.sign(difference[np.arange(len(rasters)), (difference != 0).argmax(axis=1)])
    return np.where(signs[:, None, None] < 0, transposed, rasters), signs


def _rank_categories(codes: np.ndarray, other: np.ndarray | None) -> np.ndarray:
    """Rank the category `codes` by the mean of `other`, or by frequency if it is None."""
    _, index, counts = np.unique(codes, return_inverse=True, return_counts=True)
    key = counts if other is None else np.bincount(index, other) / counts
    return key.argsort(kind="stable").argsort()[index].astype(float)


def _scale_axis(values: np.ndarray) -> np.ndarray:
    """Scale to 0 to 1, ignoring values beyond the central 98% by over a quarter of its range."""
    values = values / 4  # So that the range of the largest floats is itself finite.
    ordered = np.sort(values)
    tail = max(len(values) // 100, 1) if len(values) >= 20 else 0
    low, high = ordered[tail], ordered[-1 - tail]
    if margin := (high - low) / 4:
        ordered = ordered[(ordered >= low - margin) & (ordered <= high + margin)]
    return (values - ordered[0]) / (ordered[-1] - ordered[0])
