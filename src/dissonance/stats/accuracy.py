"""Accuracy: its interval, paired differences, and detection of swapped labels."""

import numpy as np
from scipy import special
from scipy.optimize import linear_sum_assignment

from dissonance.stats.bootstrap import VarianceComponents
from dissonance.stats.inference import compute_ratio


def compute_wilson_interval(successes: np.ndarray, total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Wilson's (1927) 95% interval for a proportion."""
    z2 = special.ndtri(0.975) ** 2
    half_width = np.sqrt(z2 * (compute_ratio(successes * (total - successes), total) + z2 / 4))
    low, high = ((successes + z2 / 2 + side * half_width) / (total + z2) for side in (-1, 1))
    return low.clip(0, 1), high.clip(0, 1)


def compute_mcnemar_p(differences: np.ndarray) -> float:
    """McNemar's exact test of equal accuracy, from the per-item `differences` in correctness."""
    wins, losses = (differences > 0).sum(), (differences < 0).sum()
    return min(1.0, float(2 * special.bdtr(min(wins, losses), wins + losses, 0.5)))


def compute_paired_t_p(differences: np.ndarray) -> float:
    """The two-sided p-value of the paired t-test, for fractional `differences`."""
    t = compute_ratio(differences.mean() * np.sqrt(len(differences) - 1), differences.std())
    return float(2 * special.stdtr(len(differences) - 1, -abs(t))) if differences.any() else 1.0


def compute_binomial_p(successes: np.ndarray, total: np.ndarray, chance: np.ndarray) -> np.ndarray:
    """The binomial probability of at least `successes` successes in `total` trials at the rate `chance`."""
    return special.bdtrc(successes - 1, total, chance)


def compute_chance_variance(accuracy: float, total: int, chance: float) -> VarianceComponents:
    """The variance of `accuracy` − `chance`, using the larger of their binomial variances."""
    variance = max(accuracy * (1 - accuracy), chance * (1 - chance)) / total
    return VarianceComponents(max(accuracy - chance, 0), variance, 0, total, 0)


def estimate_paired_difference(
    differences: np.ndarray, design_effect: float = 1
) -> tuple[float, float, float]:
    """The difference in accuracy and its 95% interval (Agresti and Min 2005).

    `differences` is the first model's correctness minus the second's, for each image. Unlike a bootstrap
    interval, this one has a nonzero width when all differences are 0.
    """
    centre = np.sign(differences).sum() / (len(differences) + 2)
    half_width = special.ndtri(0.975) * np.sqrt(compute_difference_variance(differences, design_effect).items)
    low, high = np.clip([centre - half_width, centre + half_width], -1, 1).tolist()
    return float(differences.mean()), low, high


def compute_difference_variance(differences: np.ndarray, design_effect: float = 1) -> VarianceComponents:
    """The variance for `estimate_paired_difference`, multiplied by `design_effect`."""
    wins, losses, total = (differences > 0).sum() + 0.5, (differences < 0).sum() + 0.5, len(differences) + 2
    variance = (wins + losses - (wins - losses) ** 2 / total) / total**2
    return VarianceComponents(
        float(differences.mean()), float(variance * design_effect), 0, len(differences), 0
    )


def detect_swapped_labels(labels: np.ndarray, predictions: np.ndarray) -> dict[str, str]:
    """Map each label to the class predicted for it, if that permutation of names raises the accuracy.

    It must fit most images of each permuted class, with McNemar's p < 0.01.
    """
    names = np.unique(labels)
    is_class = np.isin(predictions, names)
    confusion = np.zeros((len(names), len(names)))
    np.add.at(confusion, (names.searchsorted(labels[is_class]), names.searchsorted(predictions[is_class])), 1)
    true_indices, predicted_indices = linear_sum_assignment(
        confusion + np.eye(len(names)) / (2 * len(names)), maximize=True
    )
    is_permuted = true_indices != predicted_indices
    label_indices = names.searchsorted(labels)
    is_majority = 2 * confusion[true_indices, predicted_indices] > np.bincount(label_indices)
    differences = (predictions == names[predicted_indices][label_indices]).astype(int) - (
        predictions == labels
    )
    if not (is_permuted.any() and is_majority[is_permuted].all() and compute_mcnemar_p(differences) < 0.01):
        return {}
    return dict(zip(names[is_permuted].tolist(), names[predicted_indices[is_permuted]].tolist(), strict=True))
