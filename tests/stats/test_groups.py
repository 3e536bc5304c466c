import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from dissonance.stats.bootstrap import Bootstrap, Estimate
from dissonance.stats.groups import GroupEstimate


def estimate_group(scores, weights):
    """`scores` is members × items, and `weights` items × resamples."""
    shifts = scores @ weights / len(weights) - scores.mean(axis=1, keepdims=True)
    return GroupEstimate.from_members(
        [
            Estimate(row.mean(), np.outer([1, 0, 1], shift), len(weights), 0)
            for row, shift in zip(scores, shifts, strict=True)
        ]
    )


def draw_weights(item_count, resamples):
    return Bootstrap(item_count, np.zeros(0, bool), resamples, 0, "").items[:, 1:].astype(float)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(2, 9), st.integers(2, 9))
def test_constant_items_give_banerjees_test_and_students_interval(first_size, second_size):
    rng = np.random.default_rng([first_size, second_size])
    values = [rng.normal(size=size) for size in (first_size, second_size)]
    first, second = (estimate_group(np.outer(v, np.ones(10)), draw_weights(10, 20)) for v in values)
    p_value = (first - second).p
    margin = np.hypot(*(stats.t.isf(p_value / 2, len(v) - 1) * stats.sem(v) for v in values))
    assert margin == pytest.approx(abs(values[0].mean() - values[1].mean()))
    assert p_value >= stats.ttest_ind(*values, equal_var=False).pvalue
    expected = stats.ttest_1samp(values[0], 0).confidence_interval()
    assert list(first.to_row("v", -np.inf, np.inf).values())[1:] == pytest.approx(expected)


def test_interval_matches_the_two_way_anova_mean_squares():
    rng = np.random.default_rng(0)
    scores = np.linspace(-0.5, 0.5, 5)[:, None] + rng.normal(size=60) + 2 * rng.normal(size=(5, 60))
    members, items = scores.mean(axis=1), scores.mean(axis=0)
    residual = ((scores - members[:, None] - items + scores.mean()) ** 2).sum() / (4 * 59)
    variances = members.var(ddof=1) / 5, items.var(ddof=1) / 60 - residual / 300
    value, _, high = estimate_group(scores, draw_weights(60, 4000)).to_row("v", -9, 9).values()
    assert (high - value) ** 2 == pytest.approx(stats.t.isf(0.025, [4, 59]) ** 2 @ variances, rel=0.02)


@pytest.mark.parametrize(("sizes", "deviations"), [((2, 10), (1, 0.1)), ((3, 3), (0, 0))])
def test_small_groups_hold_the_significance_level(sizes, deviations):
    rng, weights, count = np.random.default_rng(0), draw_weights(40, 100), 0
    for _ in range(400):
        first, second = (
            estimate_group(
                rng.normal(0, deviation, (n, 1)) + rng.normal(size=40) + rng.normal(size=(n, 40)), weights
            )
            for n, deviation in zip(sizes, deviations, strict=True)
        )
        count += (first - second).p < 0.05
    assert count <= stats.binom.isf(0.01, 400, 0.05)
