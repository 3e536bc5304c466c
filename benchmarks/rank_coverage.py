"""Measure how often a rank's range covers the true rank, on simulated people and models.

python benchmarks/rank_coverage.py [--repetitions N]

An observer is right if a normal variable is below its threshold. That variable correlates with the item's
difficulty, so every true score has a closed form. A range must cover all the ranks of a tie.
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import ndtr

from dissonance.scorecards.registry import DATASETS
from dissonance.scorecards.trials import TrialData

PERSON_COUNT, PEOPLE_LOADING, PEOPLE_THRESHOLD, PEOPLE_SPREAD = 10, 0.75, 0.8, 0.3
SEED_SPREAD = 0.3
"""The standard deviation of a recipe's threshold over its seeds."""


def compute_true_scores(thresholds: np.ndarray, loadings: np.ndarray) -> dict[str, np.ndarray]:
    """Integrate over the items' difficulty and people's thresholds, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    weights /= weights.sum()
    models = ndtr((thresholds[:, None] - loadings[:, None] * nodes) / np.sqrt(1 - loadings[:, None] ** 2))
    people_thresholds = PEOPLE_THRESHOLD + PEOPLE_SPREAD * nodes[:, None]
    people = ndtr((people_thresholds - PEOPLE_LOADING * nodes) / np.sqrt(1 - PEOPLE_LOADING**2))
    a, b, both = (models @ weights)[:, None], people @ weights, (models * weights) @ people.T
    return {"accuracy": a[:, 0], "kappa": (2 * (both - a * b) / (a + b - 2 * a * b)) @ weights}


def simulate_trials(
    rng: np.random.Generator, thresholds: np.ndarray, loadings: np.ndarray, *, is_clustered: bool
) -> tuple[TrialData, np.ndarray]:
    """Simulate 160 independent items, or 1,280 that share 160 shapes and 48 textures.

    Returns people's trials, and whether each model is right on each item.
    """
    shapes = np.repeat(np.arange(160), 8 if is_clustered else 1)
    textures = np.concatenate([rng.permutation(48)[:8] for _ in range(160)])

    def draw_effects(count: int) -> np.ndarray:
        noise = rng.normal(size=(count, len(shapes)))
        if not is_clustered:
            return noise
        by_shape, by_texture = rng.normal(size=(count, 160)), rng.normal(size=(count, 48))
        return (by_shape[:, shapes] + by_texture[:, textures]) / 2 + noise / np.sqrt(2)

    thresholds = np.append(thresholds, rng.normal(PEOPLE_THRESHOLD, PEOPLE_SPREAD, PERSON_COUNT))
    loadings = np.append(loadings, [PEOPLE_LOADING] * PERSON_COUNT)[:, None]
    latent = loadings * draw_effects(1) + np.sqrt(1 - loadings**2) * draw_effects(len(loadings))
    is_right = latent < thresholds[:, None]
    items = [f"cat{s}-dog{t}" if is_clustered else f"cat{s}" for s, t in zip(shapes, textures, strict=False)]
    trials = pd.DataFrame(
        {
            "observer": np.repeat(np.arange(PERSON_COUNT), len(items)),
            "item": items * PERSON_COUNT,
            "response": np.where(is_right[-PERSON_COUNT:].ravel(), "cat", "dog"),
        }
    ).assign(truth="cat", kind="human", condition="")
    data = TrialData(trials, {})
    if is_clustered:  # `parse_cues` needs a texture that is some item's truth, which is simpler to bypass.
        cues = {"shape_image": shapes, "texture_image": textures, "shape": "cat", "texture": "dog"}
        vars(data)["items"] = pd.DataFrame(cues, items)
    return data, is_right[:-PERSON_COUNT, pd.Index(items).get_indexer(data.items.index)].astype(np.uint8)


def measure_coverage(
    repetitions: int, model_count: int, *, is_clustered: bool, is_tied: bool
) -> dict[str, tuple[float, float]]:
    """For each measure, return the share of ranges that cover the true rank, and their mean width."""
    rng, results = np.random.default_rng(0), {"accuracy": [], "kappa": []}
    for _ in range(repetitions):
        thresholds, loadings = np.full(model_count, -0.3), np.full(model_count, 0.5)
        if not is_tied:
            thresholds, loadings = rng.uniform(-1.3, 0.8, model_count), rng.uniform(0.1, 0.8, model_count)
        data, marks = simulate_trials(rng, thresholds, loadings, is_clustered=is_clustered)
        samples = DATASETS["edges"].build_samples(data, {str(i): row for i, row in enumerate(marks)})
        for measure, truth in compute_true_scores(thresholds, loadings).items():
            ranking = samples[measure].rank_subjects({name: [name] for name in samples[measure].statistics})
            truth, (_, low, high) = truth[list(map(int, ranking.names))].round(9), ranking.ranks.T
            best, worst = (truth > truth[:, None]).sum(axis=1) + 1, (truth >= truth[:, None]).sum(axis=1)
            results[measure].append((np.mean((low <= best) & (worst <= high)), np.mean(high - low + 1)))
    return {measure: tuple(np.mean(rows, axis=0)) for measure, rows in results.items()}


def measure_group_coverage(repetitions: int, seed_counts: tuple[int, int]) -> float:
    """Return how often a recipe's range in accuracy is 1 to 2, against an equal recipe."""
    rng, covered_count, total = np.random.default_rng(0), 0, sum(seed_counts)
    names = [str(index) for index in range(total)]
    for _ in range(repetitions):
        data, marks = simulate_trials(
            rng, rng.normal(0, SEED_SPREAD, total), np.full(total, 0.5), is_clustered=False
        )
        sample = DATASETS["edges"].build_samples(data, dict(zip(names, marks, strict=True)))["accuracy"]
        ranking = sample.rank_subjects({"a": names[: seed_counts[0]], "b": names[seed_counts[0] :]})
        covered_count += ranking.ranks[0, 1:].tolist() == [1, 2]
    return covered_count / repetitions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repetitions", type=int, default=100)
    repetitions = parser.parse_args().repetitions
    for (is_clustered, count), is_tied in product([(False, 41), (True, 71)], [True, False]):
        design = f"{count} {'tied' if is_tied else 'varied'} models, {'1,280' if is_clustered else 160} items"
        results = measure_coverage(repetitions, count, is_clustered=is_clustered, is_tied=is_tied)
        for measure, (coverage, width) in results.items():
            print(f"{design}, {measure}: coverage {coverage:.3f}, width {width:.1f}", flush=True)
    for seed_counts in [(2, 10), (3, 3), (5, 5)]:
        coverage = measure_group_coverage(4 * repetitions, seed_counts)
        print(f"recipes of {seed_counts} seeds: coverage {coverage:.3f}")


if __name__ == "__main__":
    main()
