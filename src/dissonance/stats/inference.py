"""Verdicts, random generators, percentiles and Holm's correction."""

import hashlib
import warnings
from enum import StrEnum

import numpy as np

SIGNIFICANCE_LEVEL = 0.05
"""A finding is claimed where its corrected p-value is below this."""


class Verdict(StrEnum):
    """The outcome of a two-sided test of a difference."""

    HIGHER = "higher"
    LOWER = "lower"
    UNDECIDED = "undecided"
    """The test is not significant, which does not imply that the two values are equal."""
    TOO_NOISY = "too rough"
    """The estimator's own error could account for the difference, so more data would not decide it."""

    def __neg__(self) -> "Verdict":
        return {Verdict.HIGHER: Verdict.LOWER, Verdict.LOWER: Verdict.HIGHER}.get(self, self)


HIGHER, LOWER, UNDECIDED = Verdict.HIGHER.value, Verdict.LOWER.value, Verdict.UNDECIDED.value
"""The same as plain strings, for the columns of tables."""


def assign_verdicts(differences: np.ndarray, p_values: np.ndarray) -> np.ndarray:
    """`HIGHER` or `LOWER` for each difference whose p-value is significant; otherwise `UNDECIDED`."""
    return np.where(p_values < SIGNIFICANCE_LEVEL, np.where(differences > 0, HIGHER, LOWER), UNDECIDED)


def create_rng(seed: int, *names: object) -> np.random.Generator:
    """Create a generator from `seed` and `names`, so that each item's draws are independent of the others."""
    text = repr([str(name) for name in (seed, *names)])
    return np.random.default_rng(int.from_bytes(hashlib.sha256(text.encode()).digest()))


def compute_ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide without a warning; 0 / 0 is NaN."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.divide(numerator, denominator)


def compute_percentile_interval(resamples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 95% percentile interval over the first axis, skipping NaN."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, high = np.nanquantile(resamples, [0.025, 0.975], axis=0)
    return low, high


def adjust_holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's (1979) adjusted p-values. NaN stays NaN, and is not counted as a test."""
    adjusted = np.array(p_values, dtype=float)
    order = np.argsort(adjusted)[: np.count_nonzero(~np.isnan(adjusted))]
    # statsmodels has this too, but collects garbage on each call, which takes a fifth of a second.
    adjusted[order] = np.maximum.accumulate(adjusted[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted
