"""Means and κ, with each observation's first-order term in their sampling errors."""

import numpy as np

from dissonance.stats.inference import compute_ratio

Statistic = tuple[float, np.ndarray]
"""A value, and each observation's first-order term in its sampling error."""


def linearize_mean(scores: np.ndarray, weights: np.ndarray | None = None) -> Statistic:
    """The weighted mean of `scores`. NaN if `weights` are all 0."""
    shares = (
        np.full(len(scores), 1 / len(scores)) if weights is None else compute_ratio(weights, weights.sum())
    )
    value = scores @ shares
    return float(value), (scores - value) * shares


def linearize_kappa(first: np.ndarray, second: np.ndarray, groups: np.ndarray, *, pool: bool) -> Statistic:
    """Cohen's κ between two arrays of correctness, with chance agreement taken within each of `groups`.

    With `pool`, numerators and denominators are summed over the groups. Otherwise it is the mean of the
    groups' κ, where that is defined.
    """
    counts = np.bincount(groups)[groups]

    def average_groups(values: np.ndarray) -> np.ndarray:
        return np.bincount(groups, values)[groups] / counts

    a, b = average_groups(first), average_groups(second)
    expected = a + b - 2 * a * b
    numerators = 2 * (first - a) * (second - b)
    denominators = expected + (first - a) * (1 - 2 * b) + (second - b) * (1 - 2 * a)
    if pool:
        kappa = compute_ratio(numerators.sum(), denominators.sum())
        return float(kappa), compute_ratio(numerators - kappa * denominators, denominators.sum())
    kappas = compute_ratio(average_groups(numerators), expected)
    scores = kappas + compute_ratio(numerators - kappas * denominators, expected)
    return linearize_mean(np.nan_to_num(scores), (expected > 0) / counts)
