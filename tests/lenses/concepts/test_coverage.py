import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from dissonance.lenses.concepts.measures import (
    find_active_pixels,
    pack_pixels,
    search_cover,
    search_summed_covers,
    unpack_pixels,
)

SIZE = (13, 22)


def search_naively(mask, n_maps, pixels_of, delta):
    """The paper's Algorithm 1, on sets of positions."""
    target, chosen, score = set(np.flatnonzero(mask)), [], 0.0
    while len(chosen) < n_maps:
        trials = {k: set(np.flatnonzero(pixels_of([*chosen, k]))) for k in range(n_maps) if k not in chosen}
        scores = {k: len(target & covered) / max(len(target | covered), 1) for k, covered in trials.items()}
        best = max(scores, key=scores.get)
        if scores[best] - score <= delta:
            break
        chosen, score = [*chosen, best], scores[best]
    return score, tuple(chosen)


def find_active_naively(projection, threshold):
    smooth = ndimage.uniform_filter(np.abs(projection).sum(axis=0), 9)
    return smooth > threshold * smooth.max()


def make_blobs(rng, count, level):
    return ndimage.gaussian_filter(rng.normal(size=(count, *SIZE)), (0, 2, 2)) > level


@given(st.integers(0, 10**6), st.integers(1, 90), st.sampled_from([0, 0.01, 0.1]), st.floats(-0.3, 0.6))
def test_the_search_equals_brute_force(seed, n_maps, delta, level):
    rng = np.random.default_rng(seed)
    mask, active = make_blobs(rng, 1, level)[0], make_blobs(rng, n_maps, 0.2)
    cover = search_cover(pack_pixels(mask), pack_pixels(active), delta)
    assert cover[:2] == search_naively(mask, n_maps, lambda maps: active[maps].any(axis=0), delta)
    assert (unpack_pixels(cover.pixels, SIZE) == active[list(cover.maps)].any(axis=0)).all()


@pytest.mark.parametrize("seed", range(4))
def test_the_search_on_sums_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    masks = make_blobs(rng, 5, 0)
    projections = rng.normal(size=(20, 3, *SIZE)) * make_blobs(rng, 20, 0.2)[:, None]
    covers = search_summed_covers(pack_pixels(masks), projections, 0.5, 0.01)
    assert max(len(cover.maps) for cover in covers) > 1
    for mask, cover in zip(masks, covers, strict=True):
        assert cover[:2] == search_naively(
            mask, 20, lambda m: find_active_naively(projections[m].sum(0), 0.5), 0.01
        )


@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.9])
def test_active_pixels_equal_scipys_smoothing(threshold):
    projection = np.random.default_rng(0).normal(size=(3, *SIZE)) ** 5
    assert (
        unpack_pixels(find_active_pixels(projection, threshold), SIZE)
        == find_active_naively(projection, threshold)
    ).all()
    assert not find_active_pixels(0 * projection, threshold).any()
