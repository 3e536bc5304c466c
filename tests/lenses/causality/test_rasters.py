from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

from dissonance.lenses.causality.analysis import compute_fingerprint, reflect_batch
from dissonance.lenses.causality.measures import (
    LABELS,
    Pair,
    compute_positions,
    rasterize_pair,
    synthetic_pairs,
)
from dissonance.lenses.causality.measures.synthetic_pairs import generate_pairs
from dissonance.lenses.causality.report import render_scatter_plot

values = st.floats() | st.integers(0, 3).map(float)


def make_curve(n=300):
    rng = np.random.default_rng(0)
    a = rng.random(n)
    return Pair("curve", a, a**2 + rng.normal(0, 0.05, n))


def test_a_raster_is_the_log_of_summed_bilinear_kernels():
    x, y = compute_positions(make_curve())
    kernels = [np.maximum(1 - np.abs(27 * v[:, None] - np.arange(28)), 0) for v in (y, x)]
    levels = np.log1p(kernels[0].T @ kernels[1])
    np.testing.assert_allclose(rasterize_pair(make_curve()), 255 * levels / levels.max(), atol=0.501)


@given(st.lists(st.tuples(values, values), min_size=8, max_size=60), st.tuples(st.booleans(), st.booleans()))
def test_swapping_transposes_whatever_the_values(points, categorical):
    pair = Pair("any", *np.array(points).T, categorical=categorical)
    assume(not pair.find_defect())
    assert rasterize_pair(pair).max() == 255
    np.testing.assert_array_equal(rasterize_pair(pair.swap_variables()), rasterize_pair(pair).T)
    assert compute_fingerprint(pair.swap_variables()) == compute_fingerprint(pair)


def test_raster_is_invariant_to_units_missing_values_and_an_outlier():
    pair = make_curve()
    corrupted = Pair("messy", np.r_[pair.a * 1e-9 + 5e-9, np.nan, 5.5e-9], np.r_[pair.b * 1e6, 1, -9e12])
    np.testing.assert_allclose(rasterize_pair(corrupted), rasterize_pair(pair), atol=1)


def test_the_codes_of_categories_do_not_matter():
    rng = np.random.default_rng(0)
    codes = rng.integers(5, size=200)
    b = codes + rng.normal(size=200)
    one, other = (Pair("p", a, b, categorical=(True, False)) for a in (codes * 1.0, rng.random(5)[codes]))
    np.testing.assert_array_equal(rasterize_pair(one), rasterize_pair(other))


@pytest.mark.parametrize(("a", "reason"), [([1.0] * 6, "constant"), ([1, 2, 3, 4, np.nan, np.inf], "fewer")])
def test_defective_pairs_are_detected(a, reason):
    assert reason in Pair("p", np.array(a), np.arange(6.0)).find_defect()


def test_reflections_are_the_rasters_of_negated_and_swapped_pairs():
    pair = make_curve()
    forms = [Pair("p", s * pair.a, t * pair.b, 1) for s in (1, -1) for t in (1, -1)]
    forms += [form.swap_variables() for form in forms]
    images, classes = reflect_batch(
        np.stack([rasterize_pair(pair)] * 80), np.zeros(80, int), np.random.default_rng(0)
    )
    differences = np.abs(
        images[:, None].astype(int) - np.stack([rasterize_pair(form) for form in forms])
    ).max(axis=(2, 3))
    assert differences.min(axis=1).max() <= 1
    assert set(differences.argmin(axis=1)) == set(range(8))
    assert [LABELS[kind] for kind in classes] == [forms[i].label for i in differences.argmin(axis=1)]


def test_generated_pairs_are_balanced_varied_and_repeatable():
    pairs = list(generate_pairs(900, np.random.default_rng(0)))
    assert Counter(pair.label for pair in pairs) == {1: 300, -1: 300, 0: 300}
    assert not any(pair.find_defect() for pair in pairs)
    assert any(any(pair.categorical) for pair in pairs)
    assert min(len(pair.a) for pair in pairs) < 60 < 4000 < max(len(pair.a) for pair in pairs)
    is_correlated = np.array([stats.pearsonr(pair.a, pair.b).pvalue < 0.001 for pair in pairs])
    assert is_correlated[0::3].mean() > 0.8
    assert 0.3 < is_correlated[2::3].mean() < 0.55
    np.testing.assert_array_equal(next(generate_pairs(1, np.random.default_rng(0))).a, pairs[0].a)


def test_people_see_a_rightwards_and_b_upwards():
    a = np.linspace(0, 1, 200)
    plot = render_scatter_plot(Pair("p", a, a**4)).astype(int)
    rows, columns = np.nonzero(plot[..., 2] - plot[..., 0] > 80)
    assert plot.shape == (448, 448, 3)
    assert np.corrcoef((columns - columns.min()) ** 4.0, -rows)[0, 1] > 0.99


def test_generator_weights_sum_to_100():
    for table in (synthetic_pairs._ROOTS, synthetic_pairs._CURVES, synthetic_pairs._NOISES):
        assert sum(share for share, _ in table) == 100
