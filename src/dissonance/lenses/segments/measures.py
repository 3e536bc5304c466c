"""The measures of implicit dissonance (Zhang et al. 2019), their baselines, and segment geometry.

Each measure is its expected value over all ways of breaking ties. Each baseline permutes the model's own
values, so it has the same number of positive values and the same concentration as the model.
"""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from math import comb
from typing import Self

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from dissonance.io.segmentation import compute_centroids
from dissonance.stats.inference import compute_ratio, create_rng
from dissonance.stats.rankings import reveal_order

MAX_SHUFFLED_IMAGES = 8
"""The maximum number of other images in one image's shuffled baseline."""
_GRID_SIDE = 48
"""The number of cells per side of the grid that transfers a map between images."""
_PERMUTATION_COUNT = 12


@dataclass(frozen=True, eq=False)
class Geometry:
    """The sizes and positions of an image's segments."""

    areas: np.ndarray
    """In units of the mean segment area."""
    centres: np.ndarray
    """Relative to the image centre, in units of the mean segment width."""
    cell_segments: np.ndarray
    """The segment at the centre of each grid cell."""
    cell_shares: csr_array
    """The share of each segment in each grid cell: shape (segments, cells)."""

    @classmethod
    def from_segments(cls, segments: np.ndarray) -> Self:
        height, width = segments.shape
        areas = np.bincount(segments.ravel())
        keys = np.multiply(segments, _GRID_SIDE**2, dtype=int)
        keys += _GRID_SIDE * _map_indices(height, _GRID_SIDE)[:, None]
        keys += _map_indices(width, _GRID_SIDE)
        counts = np.bincount(keys.ravel(), minlength=len(areas) * _GRID_SIDE**2)
        filled, shape = np.flatnonzero(counts), (len(areas), _GRID_SIDE**2)
        rows, cells = np.divmod(filled.astype(np.int32), _GRID_SIDE**2)
        cell_centres = np.ix_(_map_indices(_GRID_SIDE, height), _map_indices(_GRID_SIDE, width))
        return cls(
            areas=areas / areas.mean(),
            centres=(compute_centroids(segments) - np.divide(segments.shape, 2)) / np.sqrt(areas.mean()),
            cell_segments=segments[cell_centres].astype(np.int16).ravel(),
            cell_shares=csr_array(((counts[filled] / areas[rows]).astype(np.float32), (rows, cells)), shape),
        )

    def compute_distances(self) -> np.ndarray:
        return cdist(self.centres, self.centres)

    def compute_density(self, mass: np.ndarray) -> np.ndarray:
        """Divide `mass` by area, with rounding so that segments on a flat part of a map stay tied."""
        density = mass / self.areas
        peak = np.abs(density).max() or 1
        return np.round(density / peak, 9) * peak

    def rasterize(self, mass: np.ndarray) -> np.ndarray:
        """Convert each segment's `mass` to a density in each grid cell."""
        return (mass / self.areas).take(self.cell_segments)

    def pool_rasters(self, rasters: np.ndarray) -> np.ndarray:
        """Stretch one or more rows from `rasterize` over this image, and sum each by segment."""
        return (self.cell_shares @ rasters.T).T * self.areas


def _map_indices(source_count: int, target_count: int) -> np.ndarray:
    """For each of `source_count` equal intervals, find which of `target_count` contains its midpoint."""
    return ((np.arange(source_count) + 0.5) * target_count / source_count).astype(int)


def reorder_values(values: np.ndarray, priority: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Permute `values` into the rank order of `priority`, or of each of its rows. Ties break at random."""
    result = np.empty_like(values, shape=priority.shape)
    np.put_along_axis(result, reveal_order(priority, rng), np.sort(values)[::-1], axis=-1)
    return result


def order_by_centrality(values: np.ndarray, geometry: Geometry, rng: np.random.Generator) -> np.ndarray:
    return reorder_values(values, -np.linalg.norm(geometry.centres, axis=1), rng)


def permute_within_sizes(values: np.ndarray, geometry: Geometry, rng: np.random.Generator) -> np.ndarray:
    """Permute `values` among segments whose areas are within a factor of 1.25."""
    size_bins = np.round(np.log(geometry.areas) / np.log(1.25))
    result = np.empty_like(values)
    result[np.argsort(size_bins, kind="stable")] = values[np.lexsort((rng.random(len(values)), size_bins))]
    return result


def assign_shuffled_images(images: Sequence[str], seed: int) -> dict[str, list[str]]:
    """Choose the other images of each image's shuffled baseline. Each is used equally often."""
    cycle = create_rng(seed, "shuffled").permutation(sorted(images)).tolist()
    offsets = range(1, min(MAX_SHUFFLED_IMAGES + 1, len(cycle)))
    return {
        image: [cycle[(index + offset) % len(cycle)] for offset in offsets]
        for index, image in enumerate(cycle)
    }


@dataclass(frozen=True)
class Target:
    """People's distribution over the segments. The target set is its top `size` segments."""

    distribution: np.ndarray
    size: int
    per_pixel: bool = False
    """Whether `distribution` is a pixel map's mean by segment. Models are then ranked per pixel too."""

    @cached_property
    def in_set(self) -> np.ndarray:
        """Each segment's probability of being in the target set."""
        return assign_by_rank(self.distribution, np.arange(len(self.distribution)) < self.size)

    def compute_mass(self, geometry: Geometry) -> np.ndarray:
        """Compute each segment's share of people's evidence."""
        mass = self.distribution * geometry.areas if self.per_pixel else self.distribution
        return mass / mass.sum()


ScoreFunction = Callable[[np.ndarray, Target, Geometry], np.ndarray]
"""Maps segment values of shape (rows, segments) to one score per row."""


@dataclass(frozen=True)
class Measure:
    title: str
    score: ScoreFunction
    _: KW_ONLY
    limits: tuple[float, float] = (0.0, 1.0)
    """The minimum and maximum score, to which intervals are clipped."""
    direction: int = 1
    """+1 if a higher score is closer to people, and −1 if a lower one is."""
    uses_mass: bool = False
    """Whether `score` takes each segment's total, even where segments are ranked per pixel."""
    permutation_mean: ScoreFunction | None = None
    """The exact mean over all permutations of a row. If None, it is estimated by sampling."""


def _score_tau(values: np.ndarray, target: Target, geometry: Geometry) -> np.ndarray:
    return compute_weighted_tau(values, target.distribution)


def _score_precision(k: int, values: np.ndarray, target: Target, geometry: Geometry) -> np.ndarray:
    n_segments = values.shape[1]
    return assign_by_rank(values, np.arange(n_segments) < k) @ target.in_set / min(k, n_segments)


def _score_jaccard(values: np.ndarray, target: Target, geometry: Geometry) -> np.ndarray:
    """The number of tied segments that are in the target set is hypergeometric."""
    is_positive, in_set = values > 0, target.in_set
    is_certain, is_tied = in_set == 1, (in_set > 0) & (in_set < 1)
    set_size, tied_count = round(in_set.sum()), int(is_tied.sum())
    draw_count = set_size - int(is_certain.sum())

    def compute_expectation(hits: int, tied_hits: int, positive_count: int) -> float:
        return sum(
            comb(tied_hits, k)
            * comb(tied_count - tied_hits, draw_count - k)
            / comb(tied_count, draw_count)
            * (hits + k)
            / (set_size + positive_count - hits - k)
            for k in range(min(tied_hits, draw_count) + 1)
        )

    subsets = is_positive[:, is_certain], is_positive[:, is_tied], is_positive
    counts = np.column_stack([subset.sum(axis=1) for subset in subsets])
    return np.array([compute_expectation(*row) for row in counts.tolist()])


def _score_ndcg(values: np.ndarray, target: Target, geometry: Geometry) -> np.ndarray:
    gain, discount = target.distribution, 1 / np.log2(np.arange(values.shape[1]) + 2)
    return assign_by_rank(values, discount) @ gain / (np.sort(gain)[::-1] @ discount)


def _score_emd(values: np.ndarray, target: Target, geometry: Geometry) -> np.ndarray:
    return compute_emd(values.clip(0), target.compute_mass(geometry), geometry.compute_distances())


def _score_on_set(values: np.ndarray, target: Target, geometry: Geometry) -> np.ndarray:
    return compute_ratio(values.clip(0) @ target.in_set, values.clip(0).sum(axis=1))


def _make_rank_measure(title: str, score: ScoreFunction, limits: tuple[float, float] = (0.0, 1.0)) -> Measure:
    """For a measure of the model's ranking, the mean over permutations equals the score of tied values."""

    def score_tied(values: np.ndarray, target: Target, geometry: Geometry) -> np.ndarray:
        return score(np.zeros_like(values), target, geometry)

    return Measure(title, score, limits=limits, permutation_mean=score_tied)


def _make_set_measure(title: str, score: ScoreFunction, uses_mass: bool = False) -> Measure:
    """For a measure of the target set, the mean over permutations equals the score against a tied target."""

    def score_tied(values: np.ndarray, target: Target, geometry: Geometry) -> np.ndarray:
        return score(values, Target(np.zeros_like(target.distribution), target.size), geometry)

    return Measure(title, score, uses_mass=uses_mass, permutation_mean=score_tied)


MEASURES = {
    "tau": _make_rank_measure("weighted τ", _score_tau, (-1.0, 1.0)),
    "precision_5": _make_rank_measure("precision@5", partial(_score_precision, 5)),
    "precision_10": _make_rank_measure("precision@10", partial(_score_precision, 10)),
    "jaccard": _make_set_measure("Jaccard", _score_jaccard),
    "ndcg": _make_rank_measure("NDCG", _score_ndcg),
    "emd": Measure("EMD", _score_emd, limits=(0.0, np.inf), direction=-1, uses_mass=True),
    "on_set": _make_set_measure("share on the set", _score_on_set, uses_mass=True),
}
"""The registry behind every table, chart, baseline and test of the lens. "tau" is the primary measure."""


@dataclass(frozen=True)
class Scorer:
    """Scores segment values on one image."""

    geometry: Geometry
    per_pixel: bool = False
    """Whether the values are per pixel, so that a segment's mass is its value times its area."""
    measures: Sequence[str] = tuple(MEASURES)

    def score_rows(self, values: np.ndarray, target: Target) -> np.ndarray:
        """Compute each measure for each row of `values`: shape (rows, measures)."""
        return np.column_stack(
            [self._apply_measure(MEASURES[name], values, target) for name in self.measures]
        )

    def score_permutations(self, values: np.ndarray, target: Target, rng: np.random.Generator) -> np.ndarray:
        """Compute each measure's mean over random permutations of `values`."""
        sample = np.array([rng.permutation(values) for _ in range(_PERMUTATION_COUNT)])
        means = []
        for measure in (MEASURES[name] for name in self.measures):
            if measure.permutation_mean and not (measure.uses_mass and self.per_pixel):
                means.append(measure.permutation_mean(values[None], target, self.geometry)[0])
            else:
                means.append(self._apply_measure(measure, sample, target).mean())
        return np.array(means)

    def _apply_measure(self, measure: Measure, values: np.ndarray, target: Target) -> np.ndarray:
        if measure.uses_mass and self.per_pixel:
            values = values * self.geometry.areas
        return measure.score(values, target, self.geometry)


def assign_by_rank(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Assign `weights[r]` to the r-th highest of `values`. Tied values get the mean of their weights."""
    rows = np.reshape(values, (-1, len(weights)))
    order = np.argsort(-rows, axis=1) + len(weights) * np.arange(len(rows))[:, None]
    descending = rows.take(order)
    starts_group = np.ones(rows.shape, bool)
    starts_group[:, 1:] = descending[:, 1:] != descending[:, :-1]
    result = np.empty(rows.size)
    if starts_group.all():
        result[order] = weights
    else:
        tie_groups = starts_group.cumsum() - 1
        means = np.bincount(tie_groups, np.tile(weights, len(rows))) / np.bincount(tie_groups)
        result[order.ravel()] = means[tie_groups]
    return result.reshape(values.shape)


def compute_weighted_tau(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compute Kendall's τ with weight 1/(r s) for ranks r and s, averaged over both rankings (Vigna 2015)."""
    hyperbolic = 1 / np.arange(1, a.shape[-1] + 1)
    # Each pair counts once, ordered by `a`.
    concordant = (a[..., :, None] > a[..., None, :]) * np.sign(b[..., :, None] - b[..., None, :])
    weights = (assign_by_rank(values, hyperbolic) for values in (a, b))
    total = sum(np.vecdot(w, np.matvec(concordant, w)) for w in weights)
    return np.where(
        np.isnan(a).any(axis=-1), np.nan, total / (hyperbolic.sum() ** 2 - hyperbolic @ hyperbolic)
    )


def compute_emd(rows: np.ndarray, mass: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Compute the exact earth mover's distance from each row to `mass`, both normalised. NaN for no mass."""
    import ot  # POT imports torch, unless `disable_pot_backends` was called.

    # Under a metric, shared mass does not move.
    surpluses = compute_ratio(rows, rows.sum(axis=1, keepdims=True)) - compute_ratio(mass, mass.sum())
    result = np.where(np.isnan(surpluses).any(axis=1), np.nan, 0.0)
    for index, surplus in enumerate(surpluses):
        sources, sinks = (surplus > 0).nonzero()[0], (surplus < 0).nonzero()[0]
        if len(sources) and len(sinks):
            cost = distances.take(sources, axis=0).take(sinks, axis=1)
            plan = ot.emd(surplus[sources], -surplus[sinks], cost, center_dual=False, check_marginals=False)
            result[index] = np.vdot(plan, cost)
    return result
