from itertools import permutations, product
from unittest.mock import patch

import numpy as np
import pytest
from builders import make_grid_segments
from hypothesis import given
from hypothesis import strategies as st
from networks import create_photo
from scipy import ndimage, stats
from sklearn.metrics import ndcg_score
from statsmodels.stats.multitest import multipletests

import dissonance as dn
from dissonance.io.segmentation import pool_map
from dissonance.lenses.segments.measures import (
    MEASURES,
    Geometry,
    Scorer,
    Target,
    assign_shuffled_images,
    order_by_centrality,
    reorder_values,
)
from dissonance.stats.inference import adjust_holm

seeds = st.integers(0, 10**6)


def score_rows(values, target, geometry):
    return Scorer(geometry).score_rows(values, target)


def make_uneven_segments(rng, shape=(48, 96)):
    """Twelve rectangles of unequal areas."""
    rows, columns = (
        np.searchsorted(np.sort(rng.choice(range(2, side, 2), cuts, replace=False)), range(side), "right")
        for side, cuts in zip(shape, (2, 3), strict=True)
    )
    return 4 * rows[:, None] + columns


def score_by_measure(values, target, geometry):
    return dict(zip(MEASURES, score_rows(np.array([values], float), target, geometry)[0], strict=True))


@given(seeds)
def test_measures_equal_independent_calculations(seed):
    rng = np.random.default_rng(seed)
    values, human = rng.normal(0.5, 1, 20), rng.dirichlet(np.ones(20))
    actual = score_by_measure(values, Target(human, 7), Geometry.from_segments(make_grid_segments(4, 5)))
    top, chosen, positive = np.argsort(-values), set(np.argsort(-human)[:7]), set(np.flatnonzero(values > 0))
    centres = np.array(list(product(range(4), range(5))))
    assert actual == pytest.approx(
        {
            "tau": stats.weightedtau(values, human, additive=False).statistic,
            "precision_5": len(chosen & set(top[:5])) / 5,
            "precision_10": len(chosen & set(top[:10])) / 10,
            "jaccard": len(chosen & positive) / len(chosen | positive),
            "ndcg": ndcg_score([human], [values]),
            "emd": stats.wasserstein_distance_nd(centres, centres, values.clip(0), human),
            "on_set": values[list(chosen & positive)].sum() / values[list(positive)].sum(),
        }
    )


def test_ties_take_the_mean_over_every_way_of_breaking_them():
    geometry = Geometry.from_segments(make_grid_segments(2, 3))
    values, human = np.array([2, 1, -1, -1, 2, 3.0]), np.array([4, 1, 1, 2, 1, 1]) / 10
    tie_breaks = []
    for model_side, people_side in product(
        product([-1e-9, 1e-9], repeat=2), permutations([1e-9, 2e-9, 3e-9, 4e-9])
    ):
        perturbed, target = values.copy(), human.copy()
        perturbed[[0, 2]] += model_side
        target[[1, 2, 4, 5]] += people_side
        tie_breaks.append(score_rows(perturbed[None], Target(target, 4), geometry)[0])
    np.testing.assert_allclose(
        score_rows(values[None], Target(human, 4), geometry)[0], np.mean(tie_breaks, axis=0), atol=1e-6
    )


def test_random_baseline_is_the_mean_over_every_permutation():
    geometry, values = Geometry.from_segments(make_grid_segments(2, 3)), np.array([3, 2, 1, -1, -2, -3.0])
    target = Target(np.array([4, 1, 1, 2, 1, 1]) / 10, 3)
    exact_mean = score_rows(np.array(list(permutations(values))), target, geometry).mean(axis=0)
    baseline = Scorer(geometry).score_permutations(values, target, np.random.default_rng(0))
    np.testing.assert_allclose(np.delete(baseline, 5), np.delete(exact_mean, 5), atol=1e-9)
    assert baseline[5] == pytest.approx(exact_mean[5], rel=0.2)


def test_centre_first():
    values = order_by_centrality(
        np.arange(9.0), Geometry.from_segments(make_grid_segments(3, 3)), np.random.default_rng(0)
    ).reshape(3, 3)
    assert values[1, 1] == 8
    assert sorted(values[::2, ::2].ravel()) == [0, 1, 2, 3]


@given(seeds)
def test_pixel_maps_are_ranked_by_their_means_and_emd_moves_their_mass(seed):
    rng = np.random.default_rng(seed)
    segments, (model_side, people_side) = make_uneven_segments(rng), rng.random((2, 48, 96)) ** 4
    geometry, numbers = Geometry.from_segments(segments), range(12)
    values, human = (
        geometry.compute_density(pool_map(pixels, segments)) for pixels in (model_side, people_side)
    )
    actual = Scorer(geometry, True, ["tau", "emd"]).score_rows(
        values[None], Target(human, 4, per_pixel=True)
    )[0]
    means, sums = (
        [f(p, segments, numbers) for p in (model_side, people_side)] for f in (ndimage.mean, ndimage.sum)
    )
    centres = np.array(ndimage.center_of_mass(np.ones_like(model_side), segments, numbers)) / np.sqrt(
        48 * 96 / 12
    )
    assert actual[0] == pytest.approx(stats.weightedtau(*means, additive=False).statistic)
    assert actual[1] == pytest.approx(stats.wasserstein_distance_nd(centres, centres, *sums), abs=1e-6)


@given(seeds)
def test_segments_on_a_flat_map_are_tied(seed):
    segments = make_uneven_segments(np.random.default_rng(seed))
    assert (
        len(set(Geometry.from_segments(segments).compute_density(pool_map(np.full((7, 11), 0.3), segments))))
        == 1
    )


@given(seeds)
def test_another_images_map_is_pooled_as_its_pixels_would_be(seed):
    rng = np.random.default_rng(seed)
    target_segments, source_segments, density = (
        make_uneven_segments(rng),
        make_uneven_segments(rng),
        rng.normal(size=12),
    )
    raster = Geometry.from_segments(source_segments).rasterize(
        pool_map(density[source_segments], source_segments)
    )
    transferred = Geometry.from_segments(target_segments).pool_rasters(raster)
    np.testing.assert_allclose(transferred, pool_map(density[source_segments], target_segments), atol=1e-2)


def test_largest_first():
    rng = np.random.default_rng(0)
    geometry = Geometry.from_segments(np.array([[0, 1, 1, 1, 2, 2]]))
    assert reorder_values(np.array([5.0, -1, 2]), geometry.areas, rng).tolist() == [-1, 5, 2]


@pytest.mark.parametrize("n", [1, 2, 5, 30])
def test_each_image_is_in_equally_many_shuffled_baselines(n):
    others = assign_shuffled_images([str(i) for i in range(n)], seed=0)
    assert not any(image in assigned for image, assigned in others.items())
    assert {sum(image in assigned for assigned in others.values()) for image in others} == {min(n - 1, 8)}


@given(
    seeds,
    st.integers(1, 60),
    st.integers(1, 90),
    st.integers(1, 60),
    st.sampled_from(["photo", "flat", "noise"]),
)
def test_segments_are_exactly_as_many_as_asked_and_connected(seed, height, width, n, kind):
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    image = {"photo": create_photo(seed, (height, width)), "flat": 0 * noise, "noise": noise}[kind]
    n = min(n, height * width)
    segments = dn.segment(image, n)
    assert np.unique(segments).tolist() == list(range(n))
    assert all(ndimage.label(segments == k)[1] == 1 for k in range(n))


@given(seeds, st.integers(1, 40), st.integers(1, 40))
def test_pooling_shares_pixels_out_by_area(seed, height, width):
    pixels = np.random.default_rng(seed).random((height, width))
    exact = pixels.repeat(2, 0).repeat(3, 1).reshape(2, height, 3, width).sum(axis=(1, 3)) / 6
    np.testing.assert_allclose(pool_map(pixels, make_grid_segments(2, 3)), exact.ravel())


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holm_equals_statsmodels(p):
    with patch("gc.collect"):  # statsmodels collects garbage on every call.
        expected = multipletests(p, method="holm")[1]
    np.testing.assert_allclose(adjust_holm(np.array([np.nan, *p])), [np.nan, *expected])
