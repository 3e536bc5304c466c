"""How often the judgments lens's 95% intervals cover the truth, and the false-positive rate of its tests.

People and models are simulated. Items differ in difficulty and people in ability; two models are equally like
people. The truth is the mean over many simulated people and items.
"""

import argparse

import numpy as np
import pandas as pd
from scipy.special import expit

from dissonance.lenses.judgments.analysis import compute_tables
from dissonance.lenses.judgments.read import normalize_trials
from dissonance.stats.inference import SIGNIFICANCE_LEVEL

DESIGNS = {
    # sets, people per set, items per set and per person, conditions, mean log-odds, SDs of ability and items
    "4 people, 160 items": (1, 4, 160, 160, 1, 1.0, 0.5, 2.0),
    "10 accurate people, 4 conditions": (1, 10, 320, 320, 4, 2.5, 0.5, 2.0),
    "5 sets of 60 people, 12 items": (5, 60, 12, 12, 1, 0.0, 0.7, 1.2),
    "40 people see 50 of 100 items": (1, 40, 100, 50, 1, 0.5, 0.7, 2.0),
    "100 accurate people see 60 of 1,000": (1, 100, 1000, 60, 1, 4.4, 0.5, 2.0),
    "guessers: 5 sets of 60, 12 items": (5, 60, 12, 12, 1, -np.log(2), 0.0, 0.0),
}


def simulate_trials(design, rng):
    sets, people, items, items_per_person, conditions, mean_log_odds, ability, difficulty = design
    easiness = rng.normal(mean_log_odds, difficulty, sets * items)
    skill = rng.normal(0, ability, sets * people)
    item_indices = np.argsort(rng.random((sets * people, items)))[:, :items_per_person]
    item_indices += (np.arange(sets * people) // people * items)[:, None]
    item = np.concatenate([item_indices.ravel(), np.tile(np.arange(sets * items), 2)])
    observer = np.concatenate(
        [np.arange(sets * people).repeat(items_per_person), np.repeat([-1, -2], sets * items)]
    )
    right = rng.random(len(item)) < expit(easiness[item] + np.where(observer < 0, 0, skill[observer]))
    response = (item + np.where(right, 0, rng.integers(1, 3, len(item)))) % 3
    columns = {"observer": observer, "item": item, "response": response, "truth": item % 3}
    columns |= {"kind": np.where(observer < 0, "model", "human"), "condition": item % conditions}
    return normalize_trials(pd.DataFrame(columns))


def compute_true_values(design):
    sets, _, items, items_per_person, _, mean_log_odds, ability, difficulty = design
    nodes, weights = np.polynomial.hermite_e.hermegauss(41)
    weights /= weights.sum()
    right = expit(mean_log_odds + ability * nodes[:, None] + difficulty * nodes)
    accuracy, both = right @ weights, (right * weights) @ right.T
    a, b = np.meshgrid(accuracy, accuracy)
    excess, chance, model = 2 * (both - a * b), a + b - 2 * a * b, len(nodes) // 2
    kappa = excess / chance
    people_kappa, model_kappa = weights @ kappa @ weights, kappa[model] @ weights
    if items_per_person < sets * items:  # In a sparse design, κ is a ratio of means.
        people_kappa = (weights @ excess @ weights) / (weights @ chance @ weights)
        model_kappa = (excess[model] @ weights) / (chance[model] @ weights)
    return weights @ accuracy, people_kappa, model_kappa, kappa[model, model]


def collect_outcomes(design, seed):
    accuracy, people_kappa, model_kappa, between_models = compute_true_values(design)
    result = compute_tables(simulate_trials(design, np.random.default_rng(seed)), 200, seed)

    def check_coverage(table, name, truth):
        return table[f"{name}_low"].iloc[0] <= truth <= table[f"{name}_high"].iloc[0]

    checks = {
        "covers: people's accuracy": check_coverage(result.people, "accuracy", accuracy),
        "covers: people's kappa": check_coverage(result.people, "kappa", people_kappa),
        "covers: model's kappa": check_coverage(result.models, "kappa", model_kappa),
        "covers: gap": check_coverage(result.models, "gap", model_kappa - people_kappa),
        "covers: one pair's kappa": check_coverage(result.pairs, "kappa", between_models),
        "covers: same wrong answer": check_coverage(result.people, "same_wrong", 0.5),
        "false positive: models differ": result.comparisons["p"].iloc[0] < SIGNIFICANCE_LEVEL,
        "false positive: accuracies differ": result.comparisons["accuracy_p"].iloc[0] < SIGNIFICANCE_LEVEL,
    }
    if design[-1] == 0:
        checks["covers: experts' accuracy"] = check_coverage(result.accuracy, "accuracy", 1 / 3)
        checks["false positive: people differ in skill"] = (
            result.people["skill_p"].iloc[0] < SIGNIFICANCE_LEVEL
        )
        checks["false positive: r with experts"] = result.similarity["p"].iloc[0] < SIGNIFICANCE_LEVEL
        checks["false positive: a model leans"] = result.leanings["p"].iloc[0] < SIGNIFICANCE_LEVEL
    return checks


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--runs", type=int, default=100)
    options = parser.parse_args()
    runs = 2 if options.quick else options.runs
    for name, design in DESIGNS.items():
        shares = pd.DataFrame([collect_outcomes(design, seed) for seed in range(runs)]).mean()
        print(f"\n{name} ({runs} runs)\n{shares.to_string(float_format='{:.2f}'.format)}", flush=True)
