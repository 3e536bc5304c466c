"""Accuracy and κ on objects that are shown in every condition, with simulated people."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score

from dissonance.lenses.judgments.measures.conditions import CrossedDesign


def compute_pooled_kappa(conditions):
    """Brute force, from each condition's list of two observers' correctness on one image."""
    excess, maximum = 0, 0
    for pairs in map(np.array, conditions):
        first, second = pairs.mean(axis=0)
        expected = first * second + (1 - first) * (1 - second)
        excess += len(pairs) * (np.mean(pairs[:, 0] == pairs[:, 1]) - expected)
        maximum += len(pairs) * (1 - expected)
    return excess / maximum


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 10_000))
def test_kappa_equals_brute_force_with_missing_trials(seed):
    rng = np.random.default_rng(seed)
    people = np.where(rng.random((3, 12, 5)) < 0.3, np.nan, rng.random((3, 12, 5)) < 0.7)
    model, design = rng.random((3, 12)) < 0.6, CrossedDesign(people, 2, 0)
    seen = [[row[~np.isnan(row)] for row in condition] for condition in people]
    among = [[pair for row in condition for pair in permutations(row, 2)] for condition in seen]
    between = [[(model[c, o], value) for o in range(12) for value in seen[c][o]] for c in range(3)]
    assert design.estimate_kappa().value == pytest.approx(compute_pooled_kappa(among))
    assert design.estimate_kappa(model).value == pytest.approx(compute_pooled_kappa(between))
    assert design.estimate_accuracies()[-1].value == pytest.approx(np.nanmean(people, axis=(1, 2)).mean())


def test_one_person_in_one_condition_gives_cohens_kappa():
    person, model = np.random.default_rng(0).random((2, 40)) < 0.7
    design = CrossedDesign(person[None, :, None].astype(float), 2, 0)
    assert design.estimate_kappa(model[None]).value == pytest.approx(cohen_kappa_score(person, model))


def test_shared_condition_difficulty_is_no_finding_and_intervals_allow_for_objects():
    """Each object is hard or easy in all conditions, independently for the model and for people."""
    rng, run_count, accuracies = np.random.default_rng(0), 200, np.linspace(0.3, 0.9, 6)[:, None]
    false_positive_count = covered_count = 0
    for seed in range(run_count):
        people = rng.random((6, 80, 10)) < (accuracies + rng.uniform(-0.1, 0.1, 80))[..., None]
        model, design = rng.random(80) < accuracies, CrossedDesign(people.astype(float), 100, seed)
        false_positive_count += design.estimate_kappa(model).p < 0.05
        _, low, high = design.estimate_accuracies(model)[-1].to_row("accuracy").values()
        covered_count += low <= 0.6 <= high
    # Each bound is 2.5 binomial standard errors from the nominal rate.
    assert false_positive_count <= 17 and covered_count >= 183
