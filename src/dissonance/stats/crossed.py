"""Sampling variance over images and people, where each observation involves several images.

A bootstrap over images counts the noise of a pair three times, and that of a triplet seven times. This is
the closed form of its first-order term with each covariance counted once (Aronow, Samii and Assenova 2015).
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.sparse import csc_array

from dissonance.stats.bootstrap import VarianceComponents


def encode_rows(columns: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Number the distinct rows of non-negative integer `columns` from 0, in order of appearance."""
    return pd.factorize(np.ravel_multi_index(tuple(columns), [int(c.max()) + 1 for c in columns]))[0]


class CrossedCovariance:
    """The covariance of several statistics, from each observation's first-order term in their errors.

    `images` has shape (observations, 2 or 3), and `terms` (observations, statistics). Two observations
    covary if they share an image or a person. With one person, people are not treated as a sample.
    With `is_binary`, a set of images can score all or nothing, and variances have a minimum for that.
    """

    def __init__(
        self,
        images: np.ndarray,
        people: np.ndarray,
        weights: np.ndarray,
        terms: np.ndarray,
        *,
        is_binary: bool = True,
    ) -> None:
        images, shares = np.sort(images, axis=1), weights / weights.sum()
        terms, item_sets = np.column_stack([terms, shares]), encode_rows(images.T)
        by_items = _sum_overlap_products(images, np.zeros_like(people), terms)
        by_people = np.zeros_like(by_items)
        if people.any():
            by_people = _sum_group_products(people[:, None], terms) - _sum_overlap_products(
                images, people, terms
            )
        self._products = np.array([by_items, by_people, _sum_group_products(item_sets[:, None], terms)])
        # Terms are centred, so only the share of independent pairs of observations informs the variance.
        independent_share = 1 - by_items[-1, -1] - by_people[-1, -1]
        self._scale = 1 / independent_share if independent_share > 1e-6 else np.nan
        # The rule of three, for a score without any variation, such as a perfect one.
        self._minimum = max((1.5 / (item_sets.max() + 1)) ** 2 * is_binary, 1e-11)
        image_shares = np.bincount(images.ravel(), np.repeat(shares, images.shape[1])) / images.shape[1]
        self._sizes = [round(1 / np.sum(s**2)) for s in (image_shares, np.bincount(people, shares))]

    def compute_variance(self, value: float, coefficients: np.ndarray) -> VarianceComponents:
        """The variance of a linear combination of the statistics, centred on `value`."""
        items, people, floor = self._products[:, :-1, :-1] @ coefficients @ coefficients
        items, people = max(items, floor, self._minimum) * self._scale, max(people, 0) * self._scale
        return VarianceComponents(value, items, people, *self._sizes)


def _sum_group_products(groups: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Sum `terms` in each group, and return the sums' Gram matrix. Row i of `groups` has i's groups."""
    offsets = np.arange(0, groups.size + 1, groups.shape[1])
    sums = csc_array((np.ones(groups.size), groups.ravel(), offsets)) @ terms
    return sums.T @ sums


def _sum_overlap_products(images: np.ndarray, people: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Sum the products of `terms` over observations that share a person and an image, each once."""
    total = np.zeros((terms.shape[1],) * 2)
    for size in range(1, images.shape[1] + 1):
        subsets = images[:, list(combinations(range(images.shape[1]), size))]
        groups = encode_rows([np.repeat(people, subsets.shape[1]), *subsets.reshape(-1, size).T])
        total -= (-1) ** size * _sum_group_products(groups.reshape(len(images), -1), terms)
    return total
