"""The report's verdicts and their corrections."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from simulated_trials import pivot_correctness, simulate_crowd
from statsmodels.stats.multitest import multipletests

import dissonance as dn
from dissonance.lenses.judgments.measures import MEASURES, Measure
from dissonance.stats.bootstrap import Estimate
from dissonance.stats.inference import compute_ratio

pytestmark = pytest.mark.filterwarnings(
    "ignore:Two (simulated )?people share about",
    "ignore:Always right, or always wrong",
)


def join_findings(trials, **options):
    return " ".join(dn.judgments(trials, resamples=100, **options).findings)


def test_an_undecided_gap_is_too_few_data_and_shows_its_interval():
    result = dn.judgments(simulate_crowd(people=3, items=12, models=["m"]), resamples=100)
    row = result.models.iloc[0]
    assert row["gap_verdict"] == "undecided" and row["gap_low"] < 0 < row["gap_high"]
    (sentence,) = [text for text in result.findings if "above or below people" in text]
    assert sentence.startswith("There are too few data to tell whether m is above or below people")
    assert "3 people · 1 model · 12 items" in result.report.subtitle
    assert f"to {row['gap_high']:.2f})" in sentence


def test_skill_test_is_undecided_with_few_shared_items():
    subset = simulate_crowd(people=5, items=100, skill=[-2, -1, 0, 1, 2]).assign(
        item=lambda t: t["item"] + t["observer"]
    )
    text = join_findings([subset, simulate_crowd(people=5, items=6)], experts=True)
    assert "too few data to tell whether the people differ in skill" in text
    assert "only the items that several of them saw: 6 of 506" in text


def test_a_tie_has_no_winner_and_models_on_other_items_are_not_ranked_together():
    trials = simulate_crowd(items=60, models=["a"])
    subset = trials[trials["kind"] == "model"]
    text = join_findings([trials, subset.assign(observer="twin")])
    assert "the joint highest estimate of 2 models" in text
    assert "a and twin are right on just the same items" in text
    halves = [subset.head(30).assign(observer="first"), subset.tail(30).assign(observer="second")]
    assert list(dn.judgments([trials, *halves], resamples=50).models["ranked"]) == [1, 1, 1]


def test_a_gap_is_to_peoples_agreement_on_the_models_own_items():
    trials = simulate_crowd(items=60, models=["m"])
    early = trials["item"].str[1:].astype(int) < 30
    partial, alone = (
        dn.judgments(trials[kept], resamples=50) for kept in (early | (trials["kind"] == "human"), early)
    )
    assert partial.human_human_kappa != pytest.approx(alone.human_human_kappa)
    assert partial.models["people_kappa"][0] == pytest.approx(alone.human_human_kappa)
    assert partial.models["gap"][0] == pytest.approx(alone.models["gap"][0])


def test_tests_are_corrected_over_all_experiments():
    trials = [simulate_crowd(seed, models=["a", "b"]).assign(experiment=seed) for seed in range(2)]
    models = dn.judgments(trials, resamples=50).models
    for name in ("kappa_p", "gap_p"):
        assert list(models[f"{name}_holm"]) == pytest.approx(multipletests(models[name], method="holm")[1])


def test_a_listed_measure_has_a_value_an_interval_and_a_page_column(monkeypatch):
    same = Measure(
        name="same_mark",
        heading="both right or both wrong",
        definition="The share of items on which both are right, or both wrong.",
        counts=lambda paired: [
            paired.count_both_right() + paired.count_both_wrong(),
            paired.count_both_seen(),
        ],
        score=compute_ratio,
        chance=lambda classes: (1 + (classes - 1) ** 2) / classes**2,
    )
    for module in ("analysis.agreement", "analysis", "report.tables"):
        monkeypatch.setattr(f"dissonance.lenses.judgments.{module}.MEASURES", (*MEASURES, same))
    trials = simulate_crowd(models=["m"], seen=0.8)
    result, right = dn.judgments(trials, resamples=100), pivot_correctness(trials)
    for table, with_model in ((result.people, False), (result.models, True)):
        pairs = [
            right[list(p)].dropna().to_numpy() for p in combinations(right, 2) if ("m" in p) == with_model
        ]
        row, pooled = table.iloc[0], np.concatenate(pairs)
        assert row["same_mark"] == pytest.approx(np.mean(pooled[:, 0] == pooled[:, 1]))
        assert row["same_mark_low"] < row["same_mark"] < row["same_mark_high"]
    page = {table.name: table for table in result.report.tables}["judgment_models"]
    assert pd.Series(page.shown[same.heading]).str.contains("0.56").any() and same.definition in page.caption


def test_skew_correction_balances_the_tails_and_matches_the_p_value():
    rng, below, above = np.random.default_rng(0), 0, 0
    for _ in range(1000):
        sample = 1 - rng.exponential(size=30)  # Its mean is 0. Plain t finds it above 0 seven times in 100.
        shifts = rng.choice(sample, (200, 30)).mean(axis=1) - sample.mean()
        mean = Estimate(sample.mean(), np.outer([1, 0, 1], shifts), 30, 0).correct_skew()
        row = mean.to_row("mean", -np.inf, np.inf)
        assert (mean.p < 0.05) == (row["mean_low"] > 0 or row["mean_high"] < 0)
        below, above = below + (row["mean_high"] < 0), above + (row["mean_low"] > 0)
    assert 10 < below < 50 and 10 < above < 50
