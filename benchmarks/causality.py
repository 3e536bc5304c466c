"""Train the default network on generated pairs, and score it on real ones.

The real pairs are read from $DISSONANCE_TEST_DATA/tuebingen; without it, only training is measured.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import dissonance as dn
from dissonance.lenses.causality.analysis import load_network, score_predictions
from dissonance.lenses.causality.read.pairs import read_pairs
from dissonance.report.wording import format_estimate

LIMIT_SECONDS = 600


def predict_by_regression_error(pair):
    """An untrained baseline: the cause is the variable whose cubic predicts the other better."""
    a, b = ((v - v.min()) / np.ptp(v) for v in pair.drop_missing())

    def compute_error(x, y):
        powers = np.vander(x, 4)
        return np.mean((powers @ np.linalg.lstsq(powers, y)[0] - y) ** 2)

    return int(np.sign(compute_error(b, a) - compute_error(a, b)))


def print_score(title, answers, pairs, measure):
    labelled = answers.assign(truth=[pair.label for pair in pairs], weight=[pair.weight for pair in pairs])
    row = score_predictions(labelled).set_index("measure").loc[measure]
    print(f"{title}: {format_estimate(row, 'value', 3)}, chance {row['chance']:.3f}")
    return row["value"]


def score_real_pairs(network, directory):
    pairs, _ = read_pairs(directory)
    answers, swapped = network.predict(pairs), network.predict([pair.swap_variables() for pair in pairs])
    is_equivariant = answers["p_forward"].equals(swapped["p_backward"]) and answers["label"].equals(
        -swapped["label"]
    )
    print(f"Swapping A and B swaps all {len(pairs)} of Tübingen's answers exactly: {is_equivariant}")
    network_score = print_score("Tübingen, weighted direction", answers, pairs, "direction")
    directions = pd.DataFrame({"direction": map(predict_by_regression_error, pairs)})
    baseline_score = print_score("The same by cubic regression error", directions, pairs, "direction")
    print(f"Ratio to that peer: {network_score / baseline_score:.2f}")
    neither_share = np.average(answers["label"] == 0, weights=[pair.weight for pair in pairs])
    print(f"Weighted share answered 'neither', which is wrong for all of them: {neither_share:.2f}")

    # Each pair is in turn forward, backward or shuffled, so that no pair counts twice in the interval.
    rng, mixed = np.random.default_rng(0), []
    for number, pair in enumerate(pairs):
        forward = pair if pair.label == 1 else pair.swap_variables()
        shuffled = replace(pair, b=rng.permutation(pair.b), label=0)
        mixed.append((forward, forward.swap_variables(), shuffled)[number % 3])
    title = "Three classes from Tübingen (shuffled pairs as 'neither'), balanced accuracy"
    print_score(title, network.predict(mixed), mixed, "balanced accuracy")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tiny training run, as a smoke test")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        size = {"generated": 1500, "epochs": 1} if options.quick else {}
        started, cpu = time.perf_counter(), time.process_time()
        held_out = dn.causality_train(directory, seed=options.seed, device="cpu", **size)
        seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
        network = load_network(Path(directory), torch.device("cpu"))
    print(held_out)
    print(
        f"Generating and training: {seconds:.0f} s on {torch.get_num_threads()} threads "
        f"({cpu:.0f} s of CPU), {seconds / LIMIT_SECONDS:.2f} of the ten minutes allowed"
    )
    if data := os.environ.get("DISSONANCE_TEST_DATA"):
        score_real_pairs(network, Path(data, "tuebingen"))
    else:
        print("Set DISSONANCE_TEST_DATA to a directory that holds tuebingen/ to score real pairs.")


if __name__ == "__main__":
    main()
