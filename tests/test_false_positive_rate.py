"""Run benchmarks/false_positive_rate.py with fewer seeds, and check that this detects an inflated rate."""

import sys

import pytest
from false_positive_rate import (
    CASES,
    compute_max_count,
    count_claims,
    iterate_claim_counts,
    list_excess_rates,
)
from scipy.stats import binom

pytestmark = pytest.mark.slow  # Many seeds.

INFLATED_RATE = 0.25
SEED_COUNTS = {"segments": 12, "further": 12, "concepts": 8, "judgments": 6, "grid": 20, "similarity": 12}
SENSITIVE_CASES = {
    "further": ("equal orderings, for models", 100),
    "concepts": ("accuracy unrelated to scores", 100),
    "grid": ("grid: features that are noise", 120),
    "similarity": ("equal models, sparse ratings", 80),
}
"""A case and its seed count, for each lens whose other tests are so conservative that they dilute the pooled
rate: at a significance level of 25%, it is only about 10%."""

ALL_CASES_RUNS = {lens: (CASES[lens], SEED_COUNTS[lens]) for lens in CASES}
SENSITIVE_RUNS = {lens: ({name: CASES[lens][name]}, count) for lens, (name, count) in SENSITIVE_CASES.items()}


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    """Both tests are valid with any number of resamples. The benchmark uses the defaults."""
    monkeypatch.setattr("dissonance.lenses.concepts.analysis.relations.PERMUTATIONS", 499)
    monkeypatch.setattr("dissonance.lenses.grid.measures.REDRAWS", 25)


@pytest.mark.parametrize("lens", CASES)
def test_pooled_rate_is_nominal(lens):
    cases, seed_count = ALL_CASES_RUNS[lens]
    counts = count_claims(cases, range(seed_count))
    assert list_excess_rates(counts, seed_count) == []
    trial_count = seed_count * len(counts)
    assert binom.sf(compute_max_count(trial_count), trial_count, INFLATED_RATE) > 0.95, "Add seeds."


@pytest.mark.parametrize("lens", SENSITIVE_RUNS)
def test_sensitive_case_has_nominal_rate(lens):
    cases, seed_count = SENSITIVE_RUNS[lens]
    assert list_excess_rates(count_claims(cases, range(seed_count)), seed_count) == []


@pytest.mark.parametrize("lens", CASES)
def test_inflated_significance_level_is_detected(lens, monkeypatch):
    for name, module in list(sys.modules.items()):
        if name.startswith("dissonance.") and "SIGNIFICANCE_LEVEL" in vars(module):
            monkeypatch.setattr(module, "SIGNIFICANCE_LEVEL", INFLATED_RATE)
    cases, seed_count = (ALL_CASES_RUNS | SENSITIVE_RUNS)[lens]
    # Counts never decrease, so the remaining seeds can be skipped once a count exceeds its limit.
    for counts in iterate_claim_counts(cases, range(seed_count)):
        excess_rates = list_excess_rates(counts, seed_count)
        if any(lens in SENSITIVE_RUNS or line.startswith("all findings") for line in excess_rates):
            return
    pytest.fail(f"No rate is excessive with {seed_count} seeds:\n{counts}")
