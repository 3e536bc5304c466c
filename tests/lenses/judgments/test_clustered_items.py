"""Intervals and tests on cue conflicts, whose images share shapes and textures."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from judgments_clusters import compute_true_values, measure_rates, simulate_trials
from scipy.stats import chi2
from simulated_trials import pivot_correctness

import dissonance as dn


@pytest.fixture(scope="module")
def results():
    """One simulated experiment, and the same with item names that state no shape or texture."""
    trials = simulate_trials(np.random.default_rng(0))[["observer", "kind", "item", "response", "truth"]]
    return [dn.judgments(t, resamples=400) for t in (trials, trials.assign(item="x " + trials["item"]))]


def compute_widths(table, name):
    return (table[f"{name}_high"] - table[f"{name}_low"]).to_numpy()


def compute_error_ratio(residuals):
    """By statsmodels, the two-way clustered standard error of a mean over the independent one."""
    groups = residuals.index.to_series().str.split("-", expand=True).apply(lambda c: pd.factorize(c)[0])
    model = sm.OLS(residuals.to_numpy(), np.ones(len(residuals)))
    return model.fit(cov_type="cluster", cov_kwds={"groups": groups.to_numpy()}).bse[0] / model.fit().bse[0]


def compute_jackknife_residuals(right, first, others):
    """Each item's effect on the mean κ of `first` with each of `others`."""
    a, b = right[[first]].to_numpy(), right[others].to_numpy()
    mean_a, mean_b, both = ((x.sum(axis=0) - x) / (len(x) - 1) for x in (a, b, a * b))
    kappas = 2 * (both - mean_a * mean_b) / (mean_a + mean_b - 2 * mean_a * mean_b)
    return pd.Series(kappas.mean(axis=1), right.index)


def test_intervals_widen_as_statsmodels_cluster_robust_errors_do(results):
    right = pivot_correctness(results[0].trials)
    people = [str(index) for index in range(4, 14)]
    kappas = [compute_jackknife_residuals(right, model, people) for model in "01"]
    pair = results[0].pairs.iloc[0]
    for table, name, residuals in (
        ("models", "accuracy", right["0"]),
        ("comparisons", "accuracy_difference", right["0"] - right["1"]),
        ("comparisons", "difference", kappas[0] - kappas[1]),
        ("pairs", "kappa", compute_jackknife_residuals(right, pair["observer_a"], [pair["observer_b"]])),
    ):
        clustered, independent = (compute_widths(getattr(result, table), name)[0] for result in results)
        assert clustered / independent == pytest.approx(compute_error_ratio(residuals), rel=0.06), name


def test_clusters_change_no_value_and_widen_every_kind_of_interval(results):
    for table, names in {
        "people": ["accuracy", "kappa", "same_wrong"],
        "models": ["accuracy", "kappa", "gap", "same_wrong"],
        "conditions": ["accuracy", "kappa"],
        "overall": ["kappa"],
        "observers": ["accuracy"],
        "accuracy": ["accuracy"],
        "similarity": ["r"],
    }.items():
        clustered, independent = (getattr(result, table) for result in results)
        for name in names:
            assert list(clustered[name]) == pytest.approx(list(independent[name]))
            ratios = compute_widths(clustered, name) / compute_widths(independent, name)
            assert ratios.min() > 0.999 and ratios.max() > 1.01, (table, name)
    clustered, independent = (result.comparisons for result in results)
    assert (clustered["accuracy_p"] >= independent["accuracy_p"]).all()
    assert clustered["accuracy_detectable"].mean() > 1.2 * independent["accuracy_detectable"].mean()


@pytest.fixture(scope="module")
def shape_trials():
    """Each of 8 people and the model `m` finds different shapes easy. All have one expected accuracy."""
    rng, classes = np.random.default_rng(0), np.array(["cat", "dog"])
    shape, texture = np.divmod(np.arange(40 * 20), 20)
    truth, other = classes[shape % 2], classes[1 - shape % 2]
    items = ["{}{}-{}{}.png".format(*parts) for parts in zip(truth, shape, other, texture, strict=True)]
    is_correct = rng.random((9, len(items))) < rng.uniform(0.05, 0.95, (9, 40))[:, shape]
    responses = dict(zip("abcdefghm", np.where(is_correct, truth, other), strict=True))
    trials = pd.DataFrame({"item": items, "truth": truth, **responses})
    return trials.melt(["item", "truth"], var_name="observer", value_name="response")


def test_the_leaning_interval_widens_as_the_cluster_robust_error_does(shape_trials):
    clustered, independent = (
        dn.judgments(trials, machines="m", resamples=100)
        for trials in (shape_trials, shape_trials.assign(item="x " + shape_trials["item"]))
    )
    items = clustered.items.set_index("item")
    votes = {group: items[f"{group}_answer"] == items["truth"] for group in ("experts", "non_experts")}
    correct = pivot_correctness(shape_trials)[["m"]].assign(**votes).astype(float)
    values = correct.to_numpy()
    jackknife = [np.corrcoef(np.delete(values, index, 0).T)[0, 1:] @ [1, -1] for index in range(len(values))]
    expected = compute_error_ratio(pd.Series(jackknife, correct.index))
    ratio = compute_widths(clustered.leanings, "difference") / compute_widths(
        independent.leanings, "difference"
    )
    assert expected > 1.2 and ratio[0] == pytest.approx(expected, rel=0.1)


def test_cochrans_q_is_divided_by_the_cluster_robust_design_effect(shape_trials):
    trials = shape_trials.query("observer != 'm'")
    correct = pivot_correctness(trials)
    residuals = correct.sub(correct.mean(axis=1), axis=0)
    design_effect = np.mean([compute_error_ratio(residuals[name]) ** 2 for name in correct])
    p_value = dn.judgments(trials, resamples=50).people["skill_p"][0]
    statistic = sm.stats.cochrans_q(correct.to_numpy()).statistic
    assert design_effect > 3
    assert statistic / chi2.isf(p_value, 7) == pytest.approx(design_effect, rel=0.15)


def test_intervals_cover_the_truth_in_a_short_simulation():
    rates = measure_rates(6, compute_true_values(50_000)).mean()
    assert rates.filter(like="covers").mean() > 0.88 and rates.filter(like="false positive").mean() < 0.1


def test_plain_photos_beside_cue_conflicts_change_no_shape_bias(results):
    trials = results[0].trials
    photos = trials[trials["item"].isin(trials["item"].unique()[:50])]
    mixed = dn.judgments([trials, photos.assign(item="photo " + photos["item"] + "x")], resamples=50)
    columns = ["shape_bias", "low", "high"]
    pd.testing.assert_frame_equal(mixed.shape_bias[columns][1:], results[0].shape_bias[columns][1:])
