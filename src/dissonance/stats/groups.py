"""Scores of groups of observers, such as ages or training seeds, with members and items as sampling units.

The variance of a difference has a term for each group's members, and one for the excess variance over items.
Each term is weighted by its own squared t quantile (Banerjee 1960). Welch's test, with Satterthwaite's
degrees of freedom, would exceed the significance level for groups of two or three.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import exp, log

import numpy as np
from scipy import special
from scipy.optimize import brentq

from dissonance.stats.bootstrap import (
    Estimate,
    VarianceComponents,
    average_estimates,
    compute_standard_error,
    expand_interval,
)

Samples = tuple[tuple[float, float], ...]
"""For each group of several members, the variance from sampling them, and their count."""

_MIN_P = 1e-12


@dataclass(frozen=True, eq=False)
class GroupEstimate:
    """A group's score. Subtract two that share their resamples of the items to compare them."""

    shared: Estimate
    """The score with the members fixed, whose resamples are paired between groups."""
    interaction_variance: float = 0
    """The member × item variance. `shared` contains it, and it is the minimum of the members' variance."""
    samples: Samples = ()

    @classmethod
    def from_members(cls, members: Sequence[Estimate]) -> "GroupEstimate":
        """Average the scores of `members` on the same items, skipping undefined ones."""
        members = [member for member in members if not np.isnan(member.value)]
        mean, count = average_estimates(members), len(members)
        if count < 2:
            return cls(mean)
        deviations = np.array([member.shifts[0] for member in members]) - mean.shifts[0]
        interaction = np.nansum(_compute_variances(deviations)) / (count * (count - 1))
        variance = np.var([member.value for member in members], ddof=1) / count
        shared = replace(mean, n_items=max(member.n_items for member in members))
        return cls(shared, interaction, ((max(variance, interaction), count),))

    @classmethod
    def from_bootstrap(cls, estimate: Estimate, member_count: float) -> "GroupEstimate":
        """Split an `estimate` whose bootstrap resamples the people within their group."""
        by_items, by_members, by_both = estimate.shifts
        shared = replace(estimate, shifts=np.array([by_items, np.zeros_like(by_items), by_items]))
        if member_count <= 1:
            return cls(shared)
        variances = _compute_variances(np.array([by_members, by_both - by_items - by_members]))
        members, interaction = variances * member_count / (member_count - 1)
        return cls(shared, interaction, ((max(members, interaction), member_count),))

    def __sub__(self, other: "GroupEstimate") -> "GroupEstimate":
        interaction = self.interaction_variance + other.interaction_variance
        return GroupEstimate(self.shared - other.shared, interaction, self.samples + other.samples)

    def to_row(self, name: str, minimum: float = -1, maximum: float = 1) -> dict[str, float]:
        """The value and its 95% interval, with the keys of `Estimate.to_row`."""
        value, variance = self.shared.value, self._excess_variance
        margin = compute_group_margin(variance, samples=self.samples)
        limits = expand_interval(np.array(value), variance.centre + np.array([-margin, margin]))
        low, high = np.clip(limits, minimum, maximum).tolist()
        return {name: value, f"{name}_low": low, f"{name}_high": high}

    @property
    def p(self) -> float:
        """The two-sided p-value against zero."""
        variance = self._excess_variance
        return 1.0 if self.shared.value * variance.centre < 0 else compute_group_p(variance, self.samples)

    @property
    def _excess_variance(self) -> VarianceComponents:
        """The variance of `shared` that `samples` does not contain."""
        variances = self.shared.variances
        excess = max(variances.items + variances.people - self.interaction_variance, 0)
        count = int(np.nan_to_num(compute_standard_error(*variances[1:])[1]).round()) + 1
        return VarianceComponents(variances.centre, excess, 0, count, 0)


def compute_group_margin(variance: VarianceComponents, level: float = 0.05, samples: Samples = ()) -> float:
    """The half-width of the interval at the two-sided `level`, with `samples` as further terms.

    NaN if all variances are 0.
    """
    variances, counts = np.array(
        [(variance.items, variance.n_items), (variance.people, variance.n_people), *samples]
    ).T
    quantiles = special.stdtrit(np.fmax(counts - 1, 1), level / 2)
    return float(np.sqrt(quantiles**2 @ variances)) if variances.sum() > 1e-12 else np.nan


def compute_group_p(variance: VarianceComponents, samples: Samples = ()) -> float:
    """The level at which the interval of `compute_group_margin` reaches 0."""

    def compute_excess(log_level: float) -> float:
        return compute_group_margin(variance, exp(log_level), samples) - abs(variance.centre)

    if np.isnan(excess := compute_excess(log(_MIN_P))):
        return np.nan
    if compute_excess(0) >= 0:
        return 1.0
    return _MIN_P if excess <= 0 else exp(brentq(compute_excess, log(_MIN_P), 0))


def _compute_variances(shifts: np.ndarray) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return np.nanvar(shifts, axis=1)
