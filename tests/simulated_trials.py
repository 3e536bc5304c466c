"""Simulated trials of a three-way task."""

import numpy as np
import pandas as pd
from scipy.special import expit

CLASSES = np.array(["cat", "dog", "fox"])


def simulate_crowd(
    seed=0, people=6, items=30, models=(), sets=1, conditions=1, seen=1.0, skill=0.0, spread=1.5, ease=0.5
):
    """People each see a share `seen` of one set's items; models see all. Items differ by `spread`."""
    rng = np.random.default_rng(seed)
    person, item = np.nonzero(rng.random((sets * people, items)) < seen)
    item = item + person // people * items
    ability = np.resize(skill, people)[person % people]
    observer = [*(f"p{n}" for n in person), *np.repeat(models, sets * items)]
    item = np.concatenate([item, np.tile(np.arange(sets * items), len(models))]).astype(int)
    log_odds = rng.normal(ease, spread, sets * items)[item] + np.pad(ability, (0, len(item) - len(ability)))
    class_offset = np.where(rng.random(len(item)) < expit(log_odds), 0, rng.integers(1, 3, len(item)))
    return pd.DataFrame(
        {
            "observer": observer,
            "item": [f"i{n}" for n in item],
            "response": CLASSES[(item + class_offset) % 3],
            "truth": CLASSES[item % 3],
            "kind": np.where(np.arange(len(item)) < len(person), "human", "model"),
            "condition": [f"c{n}" for n in item // 3 % conditions],
        }
    )


def pivot_correctness(trials):
    """Items × observers: 1 for right, 0 for wrong, NaN for not seen."""
    right = (trials["response"] == trials["truth"]).astype(float)
    return trials.assign(right=right).pivot(index="item", columns="observer", values="right")
