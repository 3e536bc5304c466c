"""Detectable differences and required sample sizes for undecided tests."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special

from dissonance.stats.bootstrap import VarianceComponents, compute_standard_error
from dissonance.stats.inference import SIGNIFICANCE_LEVEL

POWER = 0.8
"""The probability of rejecting the null hypothesis at which a difference counts as detectable."""
MAX_GROWTH = 100
"""Above this growth factor, the required item count is reported as infinite."""


class PowerEstimate(NamedTuple):
    detectable: float = np.nan
    """The minimum detectable difference at the current sample size."""
    items_needed: float = np.nan
    """The item count at which the observed difference would be detectable."""
    people_needed: float = np.nan
    """The number of people required with `items_needed`. NaN if more items suffice."""

    @classmethod
    def from_row(cls, row: Mapping[str, Any], prefix: str = "") -> Self:
        """Read the columns that are named after the fields, each with `prefix`."""
        return cls(*(row.get(f"{prefix}{name}", np.nan) for name in cls._fields))


def estimate_power(variances: Sequence[VarianceComponents], n_tests: int = 1) -> PowerEstimate:
    """Estimate power among `n_tests` undecided tests. `variances` has the difference, then its checks."""
    return PowerEstimate(*_compute_power_rows([variances], n_tests)[0].tolist())


def compute_power_columns(variances: pd.Series, undecided: pd.Series, other_tests: int = 0) -> pd.DataFrame:
    """Estimate power for each `undecided` test of a Holm family that has `other_tests` further tests."""
    rows, is_undecided = (
        np.full((len(variances), len(PowerEstimate._fields)), np.nan),
        undecided.to_numpy(bool),
    )
    if is_undecided.any():
        rows[is_undecided] = _compute_power_rows(
            variances[is_undecided].tolist(), int(is_undecided.sum()) + other_tests
        )
    return pd.DataFrame(rows, index=variances.index, columns=PowerEstimate._fields)


def infer_interval_variance(centre: float, low: float, high: float, n_items: int) -> VarianceComponents:
    """Recover the variance of a mean from its 95% t interval."""
    error = (high - low) / 2 / special.stdtrit(n_items - 1, 1 - SIGNIFICANCE_LEVEL / 2)
    return VarianceComponents(centre, error**2, 0, n_items, 0)


def estimate_correlation_power(r: float, n_items: int, n_tests: int = 1) -> PowerEstimate:
    """Estimate the power of a test of Pearson's r, by Fisher's z transformation."""
    critical_value = special.ndtri(1 - SIGNIFICANCE_LEVEL / n_tests / 2) + special.ndtri(POWER)
    with np.errstate(divide="ignore"):
        required_count = (critical_value / np.arctanh(r)) ** 2 + 3
    return PowerEstimate(
        float(np.tanh(critical_value / np.sqrt(n_items - 3))), _clip_sample_size(required_count, n_items)
    )


def estimate_chi_square_power(
    statistic: float, degrees_of_freedom: float, precision: float, n_items: int
) -> PowerEstimate:
    """Estimate the power of a χ² test of equal values. `detectable` is their standard deviation.

    `precision` is the sum of one over each value's variance.
    """
    noncentrality = special.chndtrinc(
        special.chdtri(degrees_of_freedom, SIGNIFICANCE_LEVEL), degrees_of_freedom, 1 - POWER
    )
    required_count = (
        n_items * noncentrality / (statistic - degrees_of_freedom)
        if statistic > degrees_of_freedom
        else np.inf
    )
    return PowerEstimate(
        float(np.sqrt(noncentrality / precision)), _clip_sample_size(required_count, n_items)
    )


def _clip_sample_size(required_count: float, n_items: int) -> float:
    return (
        float(max(np.ceil(required_count), n_items + 1)) if required_count <= MAX_GROWTH * n_items else np.inf
    )


def _compute_power_rows(tests: Sequence[Sequence[VarianceComponents]], n_tests: int) -> np.ndarray:
    """The variance over items is taken to fall as 1 / items, and the one over people as 1 / people."""
    max_length = max(map(len, tests))
    padded = [[*variances, *[variances[0]] * (max_length - len(variances))] for variances in tests]
    centre, items, people, n_items, n_people = np.array(padded, float).T  # Each is (variances, tests).
    level, side, ones = SIGNIFICANCE_LEVEL / n_tests, np.where(centre[0] < 0, -1, 1), np.ones(len(tests))

    def compute_shortfall(item_factor: np.ndarray, people_factor: np.ndarray) -> np.ndarray:
        """Return the detectable minus the observed difference, with sample sizes scaled by these factors."""
        error, degrees_of_freedom = compute_standard_error(
            items / item_factor, people / people_factor, n_items * item_factor, n_people * people_factor
        )
        critical_value = special.stdtrit(degrees_of_freedom, 1 - level / 2) + special.stdtrit(
            degrees_of_freedom, POWER
        )
        return np.max(critical_value * error - side * centre, axis=0)

    item_growth = _bisect_growth(lambda growth: compute_shortfall(growth, ones), len(tests))
    joint_growth = _bisect_growth(lambda growth: compute_shortfall(growth, growth), len(tests))
    # `people_needed` is set only if more people at least halve `items_needed`.
    with_people = item_growth > 2 * joint_growth
    rows = np.column_stack(
        [
            np.abs(centre[0]) + compute_shortfall(ones, ones),
            np.ceil(np.where(with_people, joint_growth, item_growth) * np.maximum(n_items[0], 1)),
            np.ceil(np.where(with_people, joint_growth, np.nan) * n_people[0]),
        ]
    )
    return np.where(np.isnan(rows[:, :1]), np.nan, rows)


def _bisect_growth(compute_shortfall: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    """Find by bisection, to within 1%, the growth factor at which each shortfall reaches 0."""
    low, high = np.ones(count), np.full(count, float(MAX_GROWTH))
    is_reachable = compute_shortfall(high) <= 0
    for _ in range(9):
        middle = np.sqrt(low * high)
        is_sufficient = compute_shortfall(middle) <= 0
        low, high = np.where(is_sufficient, low, middle), np.where(is_sufficient, middle, high)
    return np.where(is_reachable, high, np.inf)
