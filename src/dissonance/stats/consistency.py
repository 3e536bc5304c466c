"""Agreement between two observers' correctness, from their 2×2 table.

A table is an array whose first axis counts: both right, only the first right, only the second, both wrong.
"""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from dissonance.errors import DissonanceError
from dissonance.stats.bootstrap import compute_central_interval, draw_cells, expand_interval
from dissonance.stats.inference import compute_ratio, create_rng

_DRAWS_PER_BATCH = 1 << 16


def error_consistency(correct_a: ArrayLike, correct_b: ArrayLike) -> float:
    """Measure how far two observers get the same items right and wrong, beyond chance.

    This is Cohen's κ between their right and wrong answers. It is 0 for observers who err independently,
    whatever their accuracies, and 1 for observers who err on just the same items.

    Parameters
    ----------
    correct_a, correct_b : array-like of bool
        For each item, whether the observer was right (True or 1) or wrong (False or 0). Items that either
        lacks (NaN or None) are left out. Two Series are matched by their labels, anything else by position.

    Returns
    -------
    float
        κ, from −1 to 1. It is NaN where both observers are always right, or both always wrong.

    References
    ----------
    Geirhos, Meding and Wichmann (2020). Beyond accuracy: quantifying trial-by-trial behaviour of CNNs and
    humans by measuring error consistency. NeurIPS.

    Examples
    --------
    >>> dn.error_consistency([1, 1, 0, 0], [1, 1, 0, 1])
    0.5
    """
    if isinstance(correct_a, pd.Series) and isinstance(correct_b, pd.Series):
        correct_a, correct_b = _align_series(correct_a, correct_b)
    a, b = _parse_correctness(correct_a, "correct_a"), _parse_correctness(correct_b, "correct_b")
    if len(a) != len(b):
        raise DissonanceError(
            f"correct_a and correct_b must have the same length, not {len(a)} and {len(b)}."
        )
    return float(compute_kappa(np.nansum([a * b, a * (1 - b), (1 - a) * b, (1 - a) * (1 - b)], axis=1)))


def compute_kappa(table: np.ndarray) -> np.ndarray:
    both, first, second, neither = table
    denominator = (both + first) * (first + neither) + (both + second) * (second + neither)
    return compute_ratio(2 * (both * neither - first * second), denominator)


def correct_kappa_bias(mean_kappa: np.ndarray, n_items: float) -> np.ndarray:
    """Correct `mean_kappa` for its small-sample bias on `n_items` items.

    κ's numerator is a covariance about the pair's own accuracies, so it is biased by a factor of 1 − 1/n.
    """
    return n_items * mean_kappa / (n_items - 1 + mean_kappa)


def compute_kappa_bounds(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum κ for the marginal totals of `table`."""
    both, first, second, neither = table

    def compute_shifted_kappa(shift: np.ndarray) -> np.ndarray:
        return compute_kappa(np.stack([both + shift, first - shift, second - shift, neither + shift]))

    return compute_shifted_kappa(-np.minimum(both, neither)), compute_shifted_kappa(np.minimum(first, second))


def compute_kappa_interval(tables: np.ndarray, resamples: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Smoothed 95% intervals for tables of shape (4, n).

    Each distinct table is resampled once, from draws that its cells share, so many pairs cost little.
    """
    counts = np.rint(tables).astype(np.int64)
    key = np.zeros(counts.shape[1], np.int64)
    for cell in counts:
        key = pd.factorize(key * (cell.max(initial=0) + 1) + cell)[0]
    distinct = np.zeros((4, key.max(initial=-1) + 1), np.int64)
    distinct[:, key] = counts
    weights, rows = [], []
    for index, cell in enumerate(distinct):
        values, row = np.unique(cell, return_inverse=True)
        weights.append(
            np.array([draw_cells(n, 4, resamples, create_rng(seed, "cell", index, n)) for n in values])
        )
        rows.append(row)
    limits = np.empty((2, distinct.shape[1]))
    step = max(_DRAWS_PER_BATCH // resamples, 1)
    for start in range(0, distinct.shape[1], step):
        part = slice(start, start + step)
        resampled = compute_kappa(
            np.stack([weight[row[part]] for weight, row in zip(weights, rows, strict=True)])
        )
        limits[:, part] = compute_central_interval(resampled)
    return expand_interval(compute_kappa(tables), limits[:, key])


def compute_moments(table: np.ndarray) -> np.ndarray:
    """The sum of products and the two sums of squares about the means. These add up over conditions."""
    both, first, second, neither = table
    sums = [
        both * neither - first * second,
        (both + first) * (second + neither),
        (both + second) * (first + neither),
    ]
    return np.nan_to_num(compute_ratio(np.stack(sums), table.sum(axis=0)))


def compute_pearson_r(sums: np.ndarray) -> np.ndarray:
    """Pearson's r from `compute_moments`; NaN if either observer is always right or always wrong."""
    return compute_ratio(sums[0], np.sqrt(sums[1] * sums[2])).clip(-1, 1)


def compute_pearson_p(r: np.ndarray, degrees_of_freedom: np.ndarray) -> np.ndarray:
    """The two-sided p-value of the usual t-test of r."""
    return special.betainc(np.where(degrees_of_freedom > 0, degrees_of_freedom, np.nan) / 2, 0.5, 1 - r**2)


def _align_series(a: pd.Series, b: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Restrict `a` and `b` to the intersection of their indices."""
    if a.index.equals(b.index):
        return a, b
    shared = a.index.intersection(b.index)
    if len(shared) and a.index.is_unique and b.index.is_unique:
        return a.loc[shared], b.loc[shared]
    cause = "repeat a label" if len(shared) else "have no label in common"
    raise DissonanceError(
        f"The two Series {cause}, so their items cannot be matched. Index both by item, as in "
        '.set_index("item"), or pass .to_numpy() if they are in the same order.'
    )


def _parse_correctness(correct: ArrayLike, argument_name: str) -> np.ndarray:
    try:
        values = np.asarray(correct, dtype=object)
        values = np.where(pd.isna(values), np.nan, values).astype(float)
    except (TypeError, ValueError):
        values = np.array(-1.0)
    if values.ndim != 1 or not np.isin(values[~np.isnan(values)], (0, 1)).all():
        raise DissonanceError(
            f"{argument_name}={correct!r:.60} is invalid; expected a list of right (True or 1) and wrong "
            "(False or 0)."
        )
    return values
