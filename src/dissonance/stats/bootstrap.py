"""A bootstrap over items and people, and a Bayesian bootstrap for small tables of counts.

Resampling items and people at once counts the trial-level variance three times (Owen 2007). A value is
therefore resampled over items, over people and over both, and the interaction term is subtracted.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from scipy.sparse import csr_array

from dissonance.stats.clusters import Clusters
from dissonance.stats.inference import compute_ratio, create_rng

WEIGHTS_PER_BATCH = 1 << 22


class Bootstrap:
    """One set of resamples for all of an analysis's values, so that their differences are paired.

    `items` and `observers` have a row for each unit: 1 for the original sample, then its count in each
    resample. Only people are resampled; a model's count is always 1.
    """

    def __init__(self, n_items: int, is_person: np.ndarray, resamples: int, seed: int, name: str) -> None:
        self.seed, self.is_person, self.resamples = seed, is_person, resamples
        self.items = _draw_counts(n_items, resamples, create_rng(seed, name, "items"))
        self.observers = np.ones((len(is_person), resamples + 1), np.uint8)
        if is_person.any():
            self.observers[is_person] = _draw_counts(
                is_person.sum(), resamples, create_rng(seed, name, "people")
            )


class VarianceComponents(NamedTuple):
    """An estimate's centre, its variances over items and over people, and their sample sizes."""

    centre: float
    items: float
    people: float
    n_items: int
    n_people: int


def compute_standard_error(
    items: ArrayLike, people: ArrayLike, n_items: ArrayLike, n_people: ArrayLike
) -> tuple[np.ndarray, np.ndarray]:
    """Return the standard error and Satterthwaite's degrees of freedom. NaN if both variances are 0."""
    variance = np.add(items, people)
    variance = np.where(variance > 1e-12, variance, np.nan)
    item_df, people_df = (np.maximum(np.subtract(n, 1), 1) for n in (n_items, n_people))
    denominator = np.square(items) / item_df + np.square(people) / people_df
    return np.sqrt(variance), compute_ratio(variance**2, denominator)


@dataclass(frozen=True, eq=False)
class Estimate:
    """A value and its `shifts` with items, people and both resampled: shape (3, resamples)."""

    value: float
    shifts: np.ndarray
    n_items: int
    n_people: int
    bias: float = 0
    """The known bias of `value`, which the interval and the test subtract."""
    skew: float = 0
    """The skewness that the interval and the test allow for, by Hall's (1992) transformation of t."""
    residuals: Mapping[Clusters, np.ndarray] = field(default_factory=dict)
    """For each set of clustered items, each item's first-order term in the sampling error of `value`."""

    def correct_skew(self) -> "Estimate":
        """Set `skew` from the item resamples, for a value whose standard error depends on it."""
        by_items = self.shifts[0][~np.isnan(self.shifts[0])]
        if np.isnan(self._error[0]):
            return self
        return replace(self, skew=float(np.mean((by_items - by_items.mean()) ** 3) / self._error[0] ** 3))

    def __sub__(self, other: "Estimate") -> "Estimate":
        sizes = min(self.n_items, other.n_items), min(self.n_people, other.n_people)
        value, shifts, bias = self.value - other.value, self.shifts - other.shifts, self.bias - other.bias
        return Estimate(value, shifts, *sizes, bias, residuals=_sum_residuals([self, other], [1, -1]))

    def interpolate(self, other: "Estimate", weight: float) -> "Estimate":
        """The weighted mean of two estimates from the same data; `weight` is that of `other`."""
        return replace(
            other,
            value=(1 - weight) * self.value + weight * other.value,
            shifts=(1 - weight) * self.shifts + weight * other.shifts,
            bias=(1 - weight) * self.bias + weight * other.bias,
            residuals=_sum_residuals([self, other], [1 - weight, weight]),
        )

    def to_row(self, name: str, minimum: float = -1, maximum: float = 1) -> dict[str, float]:
        """The value and its 95% interval, as the columns `name`, `name_low` and `name_high`."""
        error, degrees_of_freedom = self._error
        t = _restore_skew(special.stdtrit(degrees_of_freedom, 0.975) * np.array([1, -1]), self.skew)
        limits = expand_interval(np.array(self.value), self.value - self.bias - t * error)
        low, high = np.clip(limits, minimum, maximum).tolist()
        return {name: self.value, f"{name}_low": low, f"{name}_high": high}

    @property
    def p(self) -> float:
        """The two-sided p-value against zero."""
        error, degrees_of_freedom = self._error
        centre = self.value - self.bias
        t = _remove_skew(centre / error, self.skew)
        return 1.0 if self.value * centre <= 0 else float(2 * special.stdtr(degrees_of_freedom, -abs(t)))

    @cached_property
    def variances(self) -> VarianceComponents:
        by_items, by_people, by_both = self.shifts
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            items, people, noise = np.nanvar([by_items, by_people, by_both - by_items - by_people], axis=1)
        items *= 1 + 1 / max(self.n_items - 1, 1)
        items += sum(clusters.compute_excess_variance(terms) for clusters, terms in self.residuals.items())
        people = max(people - noise, 0) * (1 + 1 / max(self.n_people - 1, 1))
        return VarianceComponents(self.value - self.bias, items, people, self.n_items, self.n_people)

    @cached_property
    def _error(self) -> tuple[np.float64, np.float64]:
        """The standard error and its degrees of freedom. NaN if all `shifts` are 0."""
        error, degrees_of_freedom = compute_standard_error(*self.variances[1:])
        return np.float64(error), np.float64(degrees_of_freedom)


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """The mean over conditions or experiments, skipping those where the value is undefined."""
    defined = [estimate for estimate in estimates if not np.isnan(estimate.value)]
    if not defined:
        return Estimate(np.nan, np.full((3, 1), np.nan), 0, 0)
    shifts = np.array([estimate.shifts for estimate in defined])
    return Estimate(
        float(np.mean([estimate.value for estimate in defined])),
        compute_ratio(np.nansum(shifts, axis=0), (~np.isnan(shifts)).sum(axis=0)),
        sum(estimate.n_items for estimate in defined),
        max(estimate.n_people for estimate in defined),
        float(np.mean([estimate.bias for estimate in defined])),
        residuals=_sum_residuals(defined, [1 / len(defined)] * len(defined)),
    )


def _sum_residuals(estimates: Sequence[Estimate], weights: Sequence[float]) -> dict[Clusters, np.ndarray]:
    totals: dict[Clusters, np.ndarray] = {}
    for estimate, weight in zip(estimates, weights, strict=True):
        for clusters, terms in estimate.residuals.items():
            totals[clusters] = totals.get(clusters, 0) + weight * terms
    return totals


def _remove_skew(t: float, skew: float) -> float:
    return t + skew * t**2 / 3 + skew**2 * t**3 / 27 + skew / 6


def _restore_skew(t: np.ndarray, skew: float) -> np.ndarray:
    """The inverse of `_remove_skew`."""
    return 3 / skew * (np.cbrt(1 + skew * (t - skew / 6)) - 1) if abs(skew) > 1e-6 else t


def _draw_counts(n_units: int, resamples: int, rng: np.random.Generator) -> np.ndarray:
    step, probabilities = max(WEIGHTS_PER_BATCH // n_units, 1), np.full(n_units, 1 / n_units)
    sizes = np.diff([*range(0, resamples, step), resamples])
    batches = [rng.multinomial(n_units, probabilities, size).T.astype(np.uint8) for size in sizes]
    return np.hstack([np.ones((n_units, 1), np.uint8), *batches])


PRIOR_ITEMS = 2


def draw_cells(counts: np.ndarray, n_cells: int, resamples: int, rng: np.random.Generator) -> np.ndarray:
    """Draw Bayesian bootstrap weights (Rubin 1981) of shape (*counts.shape, resamples).

    `PRIOR_ITEMS` are spread over `n_cells` (Jeffreys' prior in a 2×2 table), because the ordinary bootstrap
    never fills an empty cell and so gives too narrow an interval.
    """
    shapes = np.asarray(counts, np.float32)[..., None] + np.float32(PRIOR_ITEMS / max(n_cells, 1))
    return rng.standard_gamma(shapes, (*np.shape(counts), resamples), np.float32)


def compute_central_interval(draws: np.ndarray) -> np.ndarray:
    """The central 95% limits of each row of `draws`. `np.nanquantile` is too slow for millions of rows."""
    tail = max(round(0.025 * (draws.shape[1] + 1)) - 1, 0)
    return np.sort(draws, axis=1)[:, [tail, -1 - tail]].T


def expand_interval(observed: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Widen `limits` to include `observed`, which at a boundary can lie outside all draws."""
    return np.minimum(limits[0], observed), np.maximum(limits[1], observed)


def compute_influences(jackknife_scores: np.ndarray) -> np.ndarray:
    """Convert leave-one-person-out scores (first axis) to shifts whose squares sum to the variance."""
    return np.sqrt(1 - 1 / len(jackknife_scores)) * (jackknife_scores.mean(axis=0) - jackknife_scores)


def compute_held_out_influences(scores: np.ndarray) -> np.ndarray:
    """As `compute_influences`, for the mean of each person's score against the others.

    A person counts twice in it: once held out, and once among the others.
    """
    return -2 * compute_influences(scores) / (len(scores) - 1)


class ImageBootstrap(Bootstrap):
    """A cell is one person on one image. `image` and `person` have an entry for each cell."""

    def __init__(
        self,
        n_images: int,
        image: Sequence[int] | np.ndarray,
        person: Sequence[str],
        resamples: int,
        seed: int,
    ) -> None:
        names, self._person = np.unique(np.array(person, dtype=str), return_inverse=True)
        self._image = np.asarray(image, dtype=int)
        super().__init__(n_images, np.ones(len(names), bool), resamples, seed, "images")
        # Converted to floats once, since a study calls `estimate_mean` hundreds of times.
        self._images, self._people = (counts[:, 1:].astype(float) for counts in (self.items, self.observers))

    def compute_cell_weights(self, resamples: slice) -> np.ndarray:
        return (self._images[self._image, resamples] * self._people[self._person, resamples]).T

    def estimate_mean(self, values: np.ndarray, influence: np.ndarray | None = None) -> Estimate:
        """The mean of a score for each image, skipping NaN.

        `influence` has a value for each cell, or NaN for a cell that the score does not use. It defaults
        to 0, so that all people count towards `n_people` and add no variance.
        """
        is_defined = ~np.isnan(values)
        if not is_defined.any():
            return Estimate(np.nan, np.zeros((3, self.resamples)), 0, 0)
        value, n_images = values[is_defined].mean(), int(is_defined.sum())
        by_images = (
            compute_ratio(np.where(is_defined, values, 0) @ self._images, is_defined @ self._images) - value
        )
        influence = np.zeros(len(self._image)) if influence is None else influence
        cells = is_defined[self._image] & ~np.isnan(influence)
        image, person = self._image[cells], self._person[cells]
        shifts = np.array([by_images, np.zeros_like(by_images), by_images])
        if n_images == 1:  # The variance is undefined for `n_images == 1`.
            shifts[:] = 0
        elif influence[cells].any():
            matrix = csr_array(
                (influence[cells] / n_images, (image, person)), (len(values), len(self._people))
            )
            deviations = matrix @ (self._people - 1)
            shifts[1] = deviations.sum(axis=0)
            shifts[2] += np.einsum("ir,ir->r", self._images, deviations)
        return Estimate(float(value), shifts, n_images, len(set(person)))
