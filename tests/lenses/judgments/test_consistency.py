from itertools import combinations, permutations

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from simulated_trials import pivot_correctness, simulate_crowd
from sklearn.metrics import cohen_kappa_score
from statsmodels.stats.contingency_tables import cochrans_q, mcnemar

import dissonance as dn
from dissonance.lenses.judgments.measures import answers
from dissonance.stats import consistency

answer_pairs = st.lists(st.tuples(st.booleans(), st.booleans()), min_size=2, max_size=6)


@given(answer_pairs)
def test_kappa_and_its_bounds_match_brute_force(pairs):
    a, b = np.array(pairs).T
    assume(len({*a, *b}) == 2)
    assert dn.error_consistency(a, b) == pytest.approx(cohen_kappa_score(a, b))
    possible = [dn.error_consistency(a, order) for order in set(permutations(b))]
    table = np.array([sum(a & b), sum(a & ~b), sum(~a & b), sum(~a & ~b)])
    assert consistency.compute_kappa_bounds(table) == pytest.approx((min(possible), max(possible)))


def test_undefined_is_nan_and_negative_stays_negative():
    assert np.isnan(dn.error_consistency([1, 1], [1, 1]))
    assert np.isnan(dn.error_consistency([], []))
    assert dn.error_consistency([1, 0], [0, 1]) == -1
    assert dn.error_consistency([1, 1, 1], [1, 0, 1]) == 0


def test_missing_items_are_skipped_and_series_are_aligned():
    assert dn.error_consistency([1, 0, None, 1], [1, 0, 1, np.nan]) == 1
    a = pd.Series([True, False, False], list("xyz"))
    assert dn.error_consistency(a, a[::-1]) == 1


@pytest.mark.parametrize("b", [[1, 0, 1], [2, 0], ["cat", "dog"], [[1, 0]], [0.5, 1]])
def test_non_binary_values_are_rejected(b):
    with pytest.raises(dn.DissonanceError):
        dn.error_consistency([1, 0], b)


@pytest.mark.parametrize(
    ("cells", "n"),
    [([0.5, 0.15, 0.15, 0.2], 160), ([0.89, 0.05, 0.04, 0.02], 100), ([0.4, 0.2, 0.2, 0.2], 12)],
)
def test_a_pairs_interval_covers_the_truth(cells, n):
    tables = np.random.default_rng(0).multinomial(n, cells, 3000).T
    low, high = consistency.compute_kappa_interval(
        tables[:, ~np.isnan(consistency.compute_kappa(tables))], 1000, 0
    )
    truth = consistency.compute_kappa(np.array(cells))
    assert 0.92 < np.mean((low <= truth) & (truth <= high)) < 0.99


@pytest.mark.parametrize("design", [{"items": 40, "seen": 0.7}, {"people": 2, "items": 12, "sets": 40}])
def test_every_pair_matches_scikit_learn_and_scipy(design, monkeypatch):
    monkeypatch.setattr(answers, "_PAIRS_PER_BLOCK", 16 if "seen" in design else 2000)
    trials = simulate_crowd(models=["m"] * ("seen" in design), **design)
    right, said = pivot_correctness(trials), trials.pivot(index="item", columns="observer", values="response")
    pairs = dn.judgments(trials, resamples=50).pairs
    shared = right.notna().astype(int).T @ right.notna().astype(int)
    assert len(pairs) == np.triu(shared >= 5, 1).sum()
    for row in pairs.dropna(subset="r").itertuples():
        a, b = right[[row.observer_a, row.observer_b]].dropna().T.to_numpy()
        assert (row.items, row.kappa) == pytest.approx((len(a), cohen_kappa_score(a, b)))
        assert (row.r, row.p) == pytest.approx(tuple(stats.pearsonr(a, b)), abs=1e-7)
        assert row.kappa_low <= row.kappa <= row.kappa_high
        wrong = said[(right[row.observer_a] == 0) & (right[row.observer_b] == 0)]
        same = (wrong[row.observer_a] == wrong[row.observer_b]).mean()
        assert row.same_wrong == pytest.approx(same, nan_ok=True)


def test_kappa_is_averaged_over_pairs_then_conditions():
    trials = simulate_crowd(people=4, items=90, conditions=3, seen=0.96, models=["m"])
    trials = trials[(trials["observer"] != "p0") | (trials["condition"] != "c0")]

    def compute_mean_kappa(keep):
        return np.mean(
            [
                np.mean(
                    [
                        cohen_kappa_score(*right[[*p]].dropna().T.to_numpy())
                        for p in combinations(right, 2)
                        if keep(p)
                    ]
                )
                for right in (pivot_correctness(rows) for _, rows in trials.groupby("condition"))
            ]
        )

    result = dn.judgments(trials, resamples=50)
    assert result.human_human_kappa == pytest.approx(compute_mean_kappa(lambda pair: "m" not in pair))
    assert result.models["kappa"][0] == pytest.approx(compute_mean_kappa(lambda pair: "m" in pair))


def test_tests_of_accuracy_match_statsmodels():
    trials = simulate_crowd(models=["a", "b"], skill=[0, 0.5])
    right, result = pivot_correctness(trials), dn.judgments(trials, resamples=50)
    assert result.comparisons["accuracy_p"][0] == pytest.approx(
        mcnemar(pd.crosstab(right["a"], right["b"])).pvalue
    )
    assert result.people["skill_p"][0] == pytest.approx(cochrans_q(right.drop(columns=["a", "b"])).pvalue)
    wilson = stats.binomtest(int(right["a"].sum()), 30).proportion_ci(method="wilson")
    assert list(result.models.loc[0, ["accuracy_low", "accuracy_high"]]) == pytest.approx(list(wilson))


def test_sampling_pairs_keeps_the_estimate_and_nearly_the_interval(monkeypatch):
    trials = simulate_crowd(people=70, items=60)
    every = dn.judgments(trials, resamples=300).people.iloc[0]
    monkeypatch.setattr("dissonance.lenses.judgments.measures.bootstrap.MAX_PAIRS", 500)
    some = dn.judgments(trials, resamples=300).people.iloc[0]
    assert some["kappa"] == every["kappa"]
    assert some["kappa_high"] != every["kappa_high"]
    assert some["kappa_high"] - some["kappa"] == pytest.approx(every["kappa_high"] - every["kappa"], rel=0.1)


def test_series_whose_labels_do_not_match_are_never_paired_by_position():
    a = pd.Series([True, False, False], list("xyz"))
    for labels, cause in (("uvw", "no label in common"), ("xxy", "repeat a label")):
        with pytest.raises(dn.DissonanceError, match=cause):
            dn.error_consistency(a, a.set_axis(list(labels)))
    assert dn.error_consistency(a.set_axis(list("xxy")), a.set_axis(list("xxy"))) == 1
    assert dn.error_consistency(a, a.set_axis(list("uvw")).to_numpy()) == 1
