from itertools import permutations

import choix
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dissonance as dn
from dissonance.stats.rankings import compute_chance_rbo, compute_inclusion_probabilities

ranking = st.lists(st.integers(0, 7), min_size=1, unique=True)


def test_nascar_2002(data):
    races = np.loadtxt(data / "rankings/nascar2002.csv", delimiter=",", dtype=int) - 1
    kept = [race[race < 83].tolist() for race in races]
    worths = dn.plackett_luce(kept, 83, unranked="absent", prior=0)
    published = {58: 4.15, 68: 3.62, 51: 2.08, 15: 0.03, 17: -0.31, 40: -0.15}
    assert {driver: round(worths[driver - 1] - worths[0], 2) for driver in published} == published
    np.testing.assert_allclose(worths, choix.ilsr_rankings(83, kept), atol=1e-6)
    with pytest.raises(dn.DissonanceError, match="items 83, 84, 85, 86 only ever"):
        dn.plackett_luce(races, 87, unranked="absent", prior=0)


@given(st.lists(ranking, min_size=1, max_size=5))
def test_clicks_agree_with_choix(rankings):
    choices = [
        (item, [i for i in range(9) if i not in r[: k + 1]]) for r in rankings for k, item in enumerate(r)
    ]
    worths = dn.plackett_luce(rankings, 9)
    np.testing.assert_allclose(worths, choix.opt_top1(9, choices, alpha=0.1, tol=1e-9), atol=1e-3)
    unclicked = np.setdiff1d(range(9), np.concatenate(rankings))
    assert len(set(worths[unclicked])) == 1
    assert worths[unclicked[0]] < np.delete(worths, unclicked).min()


@pytest.mark.parametrize("rankings", [[[0, 0]], [[5]], [[-1]], [[0.5]], [0, 1]])
def test_bad_rankings_are_rejected(rankings):
    with pytest.raises(dn.DissonanceError, match="Ranking 1"):
        dn.plackett_luce(rankings, 5)


@given(ranking, ranking, st.floats(0.1, 0.99))
def test_rbo_is_equation_32(a, b, p):
    (s, long) = sorted(map(len, (a, b)))
    x = {d: len(set(a[:d]) & set(b[:d])) for d in range(1, long + 1)}
    seen = sum(x[d] / d * p**d for d in x) + sum(x[s] * (d - s) / (s * d) * p**d for d in x if d > s)
    assert dn.rbo(a, b, p) == pytest.approx(
        (1 - p) / p * seen + ((x[long] - x[s]) / long + x[s] / s) * p**long
    )


def test_chance_rbo_is_the_mean_over_all_lists():
    assert compute_chance_rbo(2, 4, compute_inclusion_probabilities(np.ones(6))) == pytest.approx(
        np.mean([dn.rbo([0, 1], b) for b in permutations(range(6), 4)])
    )


def test_chance_rbo_is_that_of_clicks_on_random_pixels():
    rng = np.random.default_rng(0)
    areas = rng.lognormal(0, 0.6, 50)
    lists = np.argsort(-np.log(areas) - rng.gumbel(size=(4000, 2, 50)))
    simulated = np.mean([dn.rbo(a[:8].tolist(), b[:14].tolist()) for a, b in lists])
    assert compute_chance_rbo(8, 14, compute_inclusion_probabilities(areas)) == pytest.approx(
        simulated, abs=0.005
    )
    assert simulated > compute_chance_rbo(8, 14, compute_inclusion_probabilities(np.ones(50))) + 0.02


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (dn.rbo, (3, [1])),
        (dn.rbo, ([1], [1], "high")),
        (dn.plackett_luce, (None, 3)),
        (dn.plackett_luce, ([[1, [2]]], 3)),
        (dn.plackett_luce, ([[1]], 2.5)),
        (dn.segment, (np.full((9, 9, 3), 0.5),)),
        (dn.segment, (np.zeros((9, 9, 3), np.uint8), 2.5)),
    ],
)
def test_arguments_of_the_wrong_kind_are_rejected(function, arguments):
    with pytest.raises(dn.DissonanceError):
        function(*arguments)
