"""Coverage of the judgments lens's 95% intervals, and its false-positive rate, on simulated cue conflicts.

Each run draws 160 shapes, 48 textures, 1,280 images made of them, 10 people, and 4 models that are equal in
the population. The effect sizes approximate those in the trials of Geirhos et al. (2019): accuracy is 0.77
for people and 0.21 for models, and it correlates 0.22 and 0.14 between images of one shape, and 0.04 between
images of one texture.

python benchmarks/judgments_clusters.py [--runs 400]
"""

import argparse

import numpy as np
import pandas as pd
from scipy.special import ndtri

from dissonance.lenses.judgments.analysis import compute_tables
from dissonance.lenses.judgments.read.cleaning import fill_columns
from dissonance.stats.inference import SIGNIFICANCE_LEVEL

CLASSES = np.array(list("abcdefghijklmnop"))
SHAPE_COUNT, TEXTURE_COUNT, IMAGE_COUNT, PERSON_COUNT, MODEL_COUNT = 160, 48, 1280, 10, 4
ABILITY_SD = 0.26

# Shares of a probit's variance. Rows: shape, texture, image. Columns: common to all observers, common to the
# observers of this kind, and the observer's own. The first pair decides whether the answer is the shape; the
# second, whether any other answer is the texture. Each table is followed by the probit's mean.
SHAPE_ANSWER = {
    "human": ([[0.26, 0.06, 0.06], [0.01, 0.06, 0.01], [0.08, 0.11, 0.35]], 0.77),
    "model": ([[0.19, 0.02, 0.06], [0.01, 0.04, 0.02], [0.14, 0.40, 0.12]], -0.81),
}
TEXTURE_ANSWER = {
    "human": ([[0, 0.02, 0.02], [0, 0.10, 0.10], [0, 0.10, 0.66]], -1.0),
    "model": ([[0, 0.02, 0.02], [0, 0.42, 0.18], [0, 0.20, 0.16]], 0.15),
}


def draw_events(parameters, units, abilities, rng):
    """Observers × images, models first. `units` has each image's shape, texture and own index."""
    common = [rng.normal(size=unit.max() + 1) for unit in units]
    events = []
    for kind, offsets in (("model", np.zeros(MODEL_COUNT)), ("human", abilities)):
        variances, mean = parameters[kind]
        latent = mean + offsets[:, None]
        for unit, shared, scales in zip(units, common, np.sqrt(variances), strict=True):
            group, individual = rng.normal(size=len(shared)), rng.normal(size=(len(offsets), len(shared)))
            latent = latent + (scales[0] * shared + scales[1] * group + scales[2] * individual)[:, unit]
        events.append(latent > 0)
    return np.vstack(events)


def draw_answers(units, abilities, rng):
    """Whether each answer is the shape, and whether it is the texture."""
    by_shape = draw_events(SHAPE_ANSWER, units, abilities, rng)
    return by_shape, ~by_shape & draw_events(TEXTURE_ANSWER, units, 0 * abilities, rng)


def simulate_trials(rng):
    shapes, textures = np.indices((SHAPE_COUNT, TEXTURE_COUNT)).reshape(2, -1)
    chosen = rng.choice(np.flatnonzero((shapes - textures) % len(CLASSES)), IMAGE_COUNT, replace=False)
    shapes, textures = shapes[chosen], textures[chosen]
    abilities = rng.normal(0, ABILITY_SD, PERSON_COUNT)
    by_shape, by_texture = draw_answers([shapes, textures, np.arange(IMAGE_COUNT)], abilities, rng)
    truth, texture = CLASSES[shapes % len(CLASSES)], CLASSES[textures % len(CLASSES)]
    observer, image = np.indices(by_shape.shape).reshape(2, -1)
    columns = {
        "observer": observer,
        "kind": np.where(observer < MODEL_COUNT, "model", "human"),
        "item": (truth + shapes.astype(str) + "-" + texture + textures.astype(str))[image],
        "truth": truth[image],
        "response": np.select([by_shape, by_texture], [truth, texture], "other").ravel(),
    }
    return fill_columns(pd.DataFrame(columns))


def compute_true_values(image_count=200_000, person_count=30):
    """By brute force, on images that share nothing and on evenly spaced quantiles of ability."""
    abilities = ndtri((np.arange(person_count) + 0.5) / person_count)
    abilities *= ABILITY_SD / abilities.std()
    by_shape, by_texture = draw_answers([np.arange(image_count)] * 3, abilities, np.random.default_rng(2**32))
    models, people = slice(MODEL_COUNT), slice(MODEL_COUNT, None)
    accuracy = by_shape.mean(axis=1)
    kappa = 2 * np.cov(by_shape) / (np.add.outer(accuracy, accuracy) - 2 * np.outer(accuracy, accuracy))
    np.fill_diagonal(kappa, np.nan)
    values = {"pair": np.nanmean(kappa[models, models])}
    for name, rows in (("people", people), ("model", models)):
        both_wrong = ~by_shape[rows, None, :50_000] & ~by_shape[None, people, :50_000]
        same = both_wrong & (by_texture[rows, None, :50_000] == by_texture[None, people, :50_000])
        distinct = ~np.isnan(kappa[rows, people])
        values[name] = {
            "accuracy": accuracy[rows].mean(),
            "kappa": np.nanmean(kappa[rows, people]),
            "same_wrong": same.sum(axis=2)[distinct].sum() / both_wrong.sum(axis=2)[distinct].sum(),
            "shape_bias": by_shape[rows].sum() / (by_shape | by_texture)[rows].sum(),
        }
    values["model"]["gap"] = values["model"]["kappa"] - values["people"]["kappa"]
    return values


def measure_run(seed, true_values):
    """The share of each kind of interval that covers the truth, and of each kind of test that rejects."""
    result = compute_tables(simulate_trials(np.random.default_rng(seed)), 200, seed)
    biases = result.shape_bias.rename(columns={"low": "shape_bias_low", "high": "shape_bias_high"})

    def compute_coverage(table, name, truth):
        return ((table[f"{name}_low"] <= truth) & (truth <= table[f"{name}_high"])).mean()

    rates = {}
    for side, kind, table in (("people", "human", result.people), ("model", "model", result.models)):
        for name, truth in true_values[side].items():
            rows = biases[biases["kind"] == kind] if name == "shape_bias" else table
            rates[f"covers: {side} {name}"] = compute_coverage(rows, name, truth)
    model_pairs = result.pairs[result.pairs["observer_b"].astype(int) < MODEL_COUNT]
    model_pairs = model_pairs[model_pairs["observer_a"].astype(int) < MODEL_COUNT]
    rates["covers: one pair's kappa"] = compute_coverage(model_pairs, "kappa", true_values["pair"])
    for name, column in (("accuracy", "accuracy_p"), ("kappa", "p"), ("shape_bias", "shape_bias_p")):
        rates[f"false positive: models differ in {name}"] = (
            result.comparisons[column] < SIGNIFICANCE_LEVEL
        ).mean()
    return rates


def measure_rates(run_count, true_values):
    return pd.DataFrame([measure_run(seed, true_values) for seed in range(run_count)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    rates = measure_rates(parser.parse_args().runs, compute_true_values())
    print(rates.agg(["mean", "sem"]).T.to_string(float_format="{:.3f}".format))
