"""Items that are not independent, because each is made of two parts that other items share."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special
from scipy.sparse import coo_array, csr_array

from dissonance.stats.inference import compute_ratio


@dataclass(frozen=True, eq=False)
class Clusters:
    """The indices of each item's two clusters, such as its shape and its texture."""

    first: np.ndarray
    second: np.ndarray

    def select_items(self, item_indices: np.ndarray) -> "Clusters":
        return Clusters(self.first[item_indices], self.second[item_indices])

    def compute_design_effects(self, residuals: np.ndarray | csr_array) -> np.ndarray:
        """For each row of `residuals`, its sum's variance over that for independent items; at least 1.

        This is the two-way cluster-robust variance of Cameron, Gelbach and Miller (2011).
        """
        matrix = coo_array(residuals)
        nonzero = matrix.data != 0
        values, rows, items = matrix.data[nonzero], matrix.row[nonzero], matrix.col[nonzero]
        intersection = self.first * (self.second.max() + 1) + self.second
        first, second, both, independent = (
            _compute_variances(values, rows, labels[items], matrix.shape[0])
            for labels in (self.first, self.second, intersection, np.arange(len(self.first)))
        )
        return np.maximum((first + second - both) / np.where(independent > 1e-18, independent, np.inf), 1)

    def compute_excess_variance(self, residuals: np.ndarray) -> float:
        """Return the variance of the sum of `residuals`, minus that for independent items."""
        return float((self.compute_design_effects(residuals[None])[0] - 1) * (residuals @ residuals))


def adjust_p_value(p_value: np.ndarray | float, design_effect: np.ndarray | float) -> np.ndarray:
    """The two-sided p-value of the same statistic, with its variance multiplied by `design_effect`."""
    return 2 * special.ndtr(special.ndtri(p_value / 2) / np.sqrt(design_effect))


def _compute_variances(
    values: np.ndarray, rows: np.ndarray, labels: np.ndarray, row_count: int
) -> np.ndarray:
    """Each row's one-way variance, scaled so that a normal 95% interval is Student's t.

    The degrees of freedom are the cluster count minus 1, or Satterthwaite's if a few clusters dominate.
    """
    label_count = labels.max(initial=0) + 1
    cell, keys = pd.factorize(rows.astype(np.int64) * label_count + labels)
    squares = np.bincount(cell, values) ** 2
    count, total, fourth = (np.bincount(keys // label_count, squares**power, row_count) for power in range(3))
    count = np.maximum(count, 2)
    satterthwaite = compute_ratio(2 * total**2, np.maximum(fourth - total**2 / count, 0))
    t_ratio = special.stdtrit(np.fmin(count - 1, satterthwaite), 0.975) / special.ndtri(0.975)
    return total * count / (count - 1) * t_ratio**2
