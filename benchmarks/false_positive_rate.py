"""Measure how often each lens claims a finding under the null hypothesis. No rate should exceed 5%.

python benchmarks/false_positive_rate.py [--seeds 200] [--lens segments]
"""

import argparse
import warnings
from collections import Counter

import pandas as pd
from null_inputs_concepts import CASES as CONCEPTS_CASES
from null_inputs_further import CASES as FURTHER_CASES
from null_inputs_judgments import CASES as JUDGMENTS_CASES
from null_inputs_segments import CASES as SEGMENTS_CASES
from null_inputs_similarity import CASES as SIMILARITY_CASES
from scipy.stats import binom

from dissonance import DissonanceWarning

NOMINAL_RATE = 0.05
"""Not imported from the package, so that a change to its significance level fails the check."""
CASES = {
    "segments": SEGMENTS_CASES,
    "further": FURTHER_CASES,
    "concepts": CONCEPTS_CASES,
    "judgments": {name: case for name, case in JUDGMENTS_CASES.items() if not name.startswith("grid")},
    "grid": {name: case for name, case in JUDGMENTS_CASES.items() if name.startswith("grid")},
    "similarity": SIMILARITY_CASES,
}
"""For each lens and null input, a function from a seed to whether each finding was claimed."""


def iterate_claim_counts(cases, seeds):
    """After each of `seeds`, yield the cumulative count of claims. The index is (case, finding)."""
    counts = Counter()
    for seed in seeds:
        with warnings.catch_warnings(action="ignore", category=DissonanceWarning):
            for name, simulate in cases.items():
                counts.update({(name, finding): int(claim) for finding, claim in simulate(seed).items()})
        yield pd.Series(counts)


def count_claims(cases, seeds):
    *_, counts = iterate_claim_counts(cases, seeds)
    return counts


def compute_max_count(trial_count):
    """The largest count of claims that is consistent with `NOMINAL_RATE`, at p = 0.001."""
    return binom.isf(0.001, trial_count, NOMINAL_RATE)


def list_excess_rates(counts, seed_count):
    """List the findings whose rate is above `NOMINAL_RATE` at p < 0.001, and likewise their pooled rate.

    The pooled test has power with few seeds. It treats the findings as independent, which is approximate.
    """
    tests = {name: (count, seed_count) for name, count in counts.items()}
    tests["all findings"] = counts.sum(), seed_count * len(counts)
    return [
        f"{name}: {count} of {trial_count}"
        for name, (count, trial_count) in tests.items()
        if count > compute_max_count(trial_count)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--lens", choices=CASES, action="append")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print("| Lens | Input | Finding | Claimed |\n|---|---|---|---|")
    excess_rates = []
    for lens in options.lens or CASES:
        counts = count_claims(CASES[lens], seeds)
        for (case, finding), count in counts.items():
            print(f"| {lens} | {case} | {finding} | {count / len(seeds):.1%} |", flush=True)
        excess_rates += list_excess_rates(counts, len(seeds))
    raise SystemExit(f"Rates above {NOMINAL_RATE:.0%}: {excess_rates}" if excess_rates else 0)


if __name__ == "__main__":
    main()
