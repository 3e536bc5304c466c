"""The judgments lens on 500,000 simulated trials by 2,500 people, and κ for all pairs against scikit-learn.

Each design runs through the command in a process of its own: reading, analysis, bootstrap and report.
"""

import argparse
import tempfile
import time
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from measurement import DISSONANCE, measure_process
from scipy.special import expit
from sklearn.metrics import cohen_kappa_score

from dissonance.lenses.judgments.analysis.experiment import encode_experiment
from dissonance.lenses.judgments.measures.pairs import build_pair_table
from dissonance.lenses.judgments.read import normalize_trials
from dissonance.stats.consistency import compute_kappa

TRIALS_EACH, MODELS, CLASSES = 200, 4, 16


def simulate(people, items):
    """Each person sees 200 of the items, and each model all of them."""
    rng = np.random.default_rng(0)
    item_indices = np.argsort(rng.random((people, items)))[:, :TRIALS_EACH]
    item = np.concatenate([item_indices.ravel(), np.tile(np.arange(items), MODELS)])
    observer = np.arange(people + MODELS).repeat([TRIALS_EACH] * people + [items] * MODELS)
    right = rng.random(len(item)) < expit(
        rng.normal(1, 1.5, items)[item] + rng.normal(0, 0.6, people + MODELS)[observer]
    )
    response = (item + np.where(right, 0, rng.integers(1, CLASSES, len(item)))) % CLASSES
    names = pd.DataFrame({"observer": observer, "item": item, "response": response, "truth": item % CLASSES})
    return names.assign(kind=np.where(observer < people, "human", "model"), simulated=observer < people)


def measure_analysis(trials):
    with tempfile.TemporaryDirectory() as directory:
        trials.to_csv(Path(directory, "trials.csv"), index=False)
        seconds, peak = measure_process(
            *DISSONANCE, "judgments", "trials.csv", "--out", "report", cwd=directory
        )
        with Path(directory, "report", "pairs.csv").open("rb") as pairs:
            rows = sum(1 for _ in pairs) - 1
    return f"{seconds:.1f} s, {peak:.2f} GB at the peak, {rows:,} pairs written"


def compare_with_scikit_learn(trials):
    trials = normalize_trials(trials)
    start = time.perf_counter()
    experiment = encode_experiment("", trials)
    answers = experiment.answers
    kappas = np.concatenate([compute_kappa(answers.tables(rows)[2]) for rows in answers.blocks()])
    kappa_seconds = time.perf_counter() - start
    build_pair_table(answers, experiment.mistakes, 1000, 0)
    table_seconds = time.perf_counter() - start - kappa_seconds
    right = answers.right.toarray().astype(int)
    start = time.perf_counter()
    expected_kappas = [cohen_kappa_score(a, b) for a, b in combinations(right, 2)]
    loop_seconds = time.perf_counter() - start
    print(
        f"kappa for all {len(kappas):,} pairs; largest difference {abs(kappas - expected_kappas).max():.0e}"
    )
    print(f"  loop over cohen_kappa_score: {loop_seconds:.2f} s")
    for name, seconds in (
        ("from the tidy table", kappa_seconds),
        ("with intervals and all else", table_seconds),
    ):
        print(f"  Dissonance, {name}: {seconds:.3f} s, {loop_seconds / seconds:,.0f} times faster")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    compare_with_scikit_learn(simulate(30 if quick else 200, TRIALS_EACH))
    people = 50 if quick else 2500
    for items in (TRIALS_EACH, 2000):
        result_text = measure_analysis(simulate(people, items))
        print(f"{people:,} people each see {TRIALS_EACH} of {items:,} items: {result_text}", flush=True)
