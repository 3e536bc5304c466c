"""Rank ranges, and the first-order terms behind their tests."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rank_coverage import measure_coverage, measure_group_coverage
from scipy.stats import ttest_rel
from sklearn.metrics import cohen_kappa_score

from dissonance.stats.inference import adjust_holm
from dissonance.stats.influence import linearize_kappa, linearize_mean
from dissonance.stats.ranks import PairedSample
from dissonance.stats.records import Interval


def rank_rows(scores):
    items = np.arange(scores.shape[1])
    statistics = {str(index): linearize_mean(row) for index, row in enumerate(scores)}
    sample = PairedSample(items[:, None], 0 * items, np.ones(len(items)), statistics, is_binary=False)
    return sample.rank_subjects({name: [name] for name in statistics})


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(2, 6))
def test_a_range_counts_scipys_paired_tests_after_correction(seed, count):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(count, 30)) + rng.normal(size=(count, 1)) + 3 * rng.normal(size=30)
    ranking = rank_rows(scores / 100)
    for rank, name in enumerate(ranking.names, 1):
        tests = ttest_rel(np.delete(scores, int(name), axis=0), scores[[int(name)]], axis=1)
        signs = np.sign(tests.statistic)[adjust_holm(tests.pvalue) < 0.05]
        assert ranking.ranks[rank - 1].tolist() == [rank, 1 + sum(signs > 0), count - sum(signs < 0)]


def test_equal_models_tie_and_an_unpaired_one_needs_the_sum_of_the_errors():
    row = np.random.default_rng(0).normal(size=50)
    ranking = rank_rows(np.array([row, row, row - 1]))
    assert ranking.ranks.tolist() == [[1, 1, 2], [1, 1, 2], [3, 3, 3]]
    intervals = {name: Interval(v, v - 0.3, v + 0.3) for name, v in zip("012", ranking.values, strict=True)}
    for margin, expected in [(0.3, [1, 1, 3]), (0.1, [1, 1, 1]), (np.nan, [1, 1, 4])]:
        value = row.mean() + 0.55
        widened = ranking.add_unpaired(intervals | {"new": Interval(value, value - margin, value + margin)})
        assert (widened.names[0], widened.ranks[0].tolist()) == ("new", expected)


@pytest.mark.parametrize("pool", [False, True])
def test_kappas_terms_are_its_derivatives_by_each_observations_weight(pool):
    rng = np.random.default_rng(0)
    first = rng.random(40) < 0.6
    first, second = first.astype(float), (first ^ (rng.random(40) < 0.3)).astype(float)
    value, terms = linearize_kappa(first, second, np.zeros(40, int), pool=pool)
    assert value == pytest.approx(cohen_kappa_score(first, second))
    shifted = [cohen_kappa_score(first, second, sample_weight=1 + 1e-6 * step) for step in np.eye(40)[:8]]
    np.testing.assert_allclose((np.array(shifted) - value) / 1e-6, terms[:8], atol=1e-6)


@pytest.mark.parametrize("is_clustered", [False, True])
def test_ranges_cover_the_ranks_of_simulated_ties(is_clustered):

    results = measure_coverage(20, 12, is_clustered=is_clustered, is_tied=True)
    assert all(coverage >= 0.92 for coverage, _ in results.values())


def test_ranges_are_informative_where_simulated_models_differ():
    coverage, width = measure_coverage(5, 12, is_clustered=True, is_tied=False)["kappa"]
    assert coverage >= 0.95 and width < 8


def test_equal_recipes_are_not_told_apart_by_their_seeds():
    assert measure_group_coverage(50, (3, 3)) >= 0.92
