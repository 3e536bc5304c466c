from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from simulated_trials import pivot_correctness, simulate_crowd

import dissonance as dn
from dissonance.lenses.judgments import analysis
from dissonance.lenses.judgments.analysis.experiment import encode_experiment
from dissonance.lenses.judgments.measures.bootstrap import TrialBootstrap
from dissonance.lenses.judgments.read import normalize_trials

pytestmark = pytest.mark.filterwarnings(
    "ignore:Of the .* items that people saw",
    "ignore:Only pairs.csv is cut",
)


GUESSING = {"spread": 0, "ease": -np.log(2)}


def get_group_accuracy(result):
    return result.accuracy.set_index(["grouping", "method"])["accuracy"]


def test_guessers_yield_no_experts_but_the_papers_procedure_finds_some():
    result = dn.judgments(simulate_crowd(people=30, items=12, sets=60, **GUESSING), resamples=50)
    accuracy = get_group_accuracy(result)
    assert accuracy["held-out", "experts"] == pytest.approx(1 / 3, abs=0.05)
    assert accuracy["paper", "experts"] > 0.6
    assert result.people["skill_p"][0] > 0.05


def test_simulated_experts_are_identified():
    result = dn.judgments(
        simulate_crowd(people=30, items=24, sets=3, skill=[3, 0, 0], **GUESSING), resamples=50
    )
    accuracy = get_group_accuracy(result)
    assert accuracy["held-out", "experts"] > 0.95
    assert accuracy["held-out", "non-experts"] < 0.5
    experts = result.observers.query("group == 'experts'")["observer"]
    assert set(experts) == {f"p{n}" for n in range(0, 90, 3)}
    assert result.people["skill_p"][0] < 1e-6


def test_held_out_votes_are_independent_of_the_items_truth():
    trials = simulate_crowd(people=12, items=12, **GUESSING)
    changed = trials.assign(truth=trials["truth"].mask(trials["item"] == "i0", "dog"))
    votes = [dn.judgments(t, resamples=50).items.set_index("item").loc["i0"] for t in (trials, changed)]
    assert votes[0]["people_accuracy"] != votes[1]["people_accuracy"]
    assert votes[0]["experts_answer"] == votes[1]["experts_answer"]


def test_models_lean_towards_the_group_that_they_copy():
    experts, novices = (
        simulate_crowd(1, 6, 200, spread=4, ease=3),
        simulate_crowd(2, 12, 200, spread=4, ease=0),
    )
    people = pd.concat([experts, novices.assign(observer="n" + novices["observer"])])
    copies = [
        source[source["observer"] == "p0"].assign(observer=name, kind="model")
        for name, source in (("adept", experts), ("naive", novices))
    ]
    result = dn.judgments([people, *copies], experts=True, resamples=200)
    assert list(np.sign(result.leanings["difference"])) == [1, -1]
    assert (result.leanings["p_holm"] < 0.001).all()
    findings = " ".join(result.report.findings)
    assert "adept errs more like the experts than the non-experts" in findings


def test_a_model_that_shares_peoples_difficulties_differs_from_one_that_does_not():
    alien = simulate_crowd(1, items=200, models=["alien"]).query("kind == 'model'")
    result = dn.judgments([simulate_crowd(items=200, models=["kin"], spread=3), alien], resamples=200)
    findings = " ".join(result.report.findings)
    assert "kin is above alien in error consistency" in findings
    assert "alien is below people in error consistency" in findings
    assert "too few data to tell whether kin is above or below people in error consistency" in findings


def test_models_are_compared_on_the_items_that_both_saw():
    trials = simulate_crowd(items=60, models=["whole"])
    half = trials[trials["observer"] == "whole"].head(30).assign(observer="half")
    result = dn.judgments([trials, half], resamples=50)
    assert list(result.comparisons.loc[0, ["items", "difference", "p"]]) == [30, 0, 1]
    report = replace(result, added=["half"]).report
    assert any("half has 30" in notice for notice in report.notices)
    assert "for half on 30 items" in " ".join(report.findings)


def test_the_interval_of_a_models_kappa_covers_the_truth():
    def estimate(seed, people, items):
        skill = np.random.default_rng([1, seed]).normal(0, 0.8, people)
        experiment = encode_experiment(
            "", simulate_crowd(seed, people, items, ["m"], skill=skill).assign(set="")
        )
        bootstrap = TrialBootstrap(items, np.arange(people + 1) > 0, 100, seed, "")
        return bootstrap.estimate_mean_kappa(
            experiment.answers, (np.zeros(people, int), experiment.people)
        ).to_row("k")

    rows = pd.DataFrame([estimate(seed, 6, 100) for seed in range(80)])
    assert ((rows["k_low"] < rows["k"].mean()) & (rows["k"].mean() < rows["k_high"])).mean() >= 0.88
    assert (rows["k_high"] - rows["k"]).mean() == pytest.approx(2 * rows["k"].std(), rel=0.25)


def test_the_interval_of_peoples_kappa_allows_for_its_bias_on_few_items():
    """Items are easy (9 in 10 right) or hard (1 in 10), so on very many κ is 0.64."""
    rng = np.random.default_rng(0)
    item = np.arange(6 * 1500).repeat(2)
    right = rng.random(len(item)) < rng.choice([0.1, 0.9], item.max() + 1)[item]
    columns = {"observer": item // 6 * 2 + np.arange(len(item)) % 2, "item": item, "response": right}
    trials = pd.DataFrame(columns).assign(truth=True, kind="human").astype(str)
    experiment = encode_experiment("", normalize_trials(trials))
    bootstrap = TrialBootstrap(item.max() + 1, np.ones(len(experiment.people), bool), 50, 0, "")
    among = bootstrap.estimate_people_kappa(experiment.answers, experiment.people, 1)
    assert among.estimate.value == pytest.approx(0.64, abs=0.02)  # Pooled, since the design is sparse.
    estimate = bootstrap.estimate_mean_kappa(experiment.answers, among.sample)
    row = estimate.to_row("k")
    assert row["k_low"] <= row["k"] < 0.61
    assert estimate.value - estimate.bias == pytest.approx(0.64, abs=0.02)
    assert row["k_high"] > 0.64


def test_results_are_invariant_to_row_order_and_duplication():
    trials = simulate_crowd(models=["a", "b"], conditions=2, seen=0.8)
    once = dn.judgments(trials, resamples=50)
    twice = dn.judgments(pd.concat([trials, trials]).sample(frac=1, random_state=0), resamples=50)
    for name in ("people", "models", "comparisons", "accuracy", "similarity", "pairs", "items"):
        pd.testing.assert_frame_equal(getattr(once, name), getattr(twice, name))
    assert twice.experiments["repeats"][0] == len(trials)


def test_two_answers_to_one_item_weigh_half_each():
    trials = simulate_crowd(people=2, items=10)
    first = trials[trials["response"] == trials["truth"]].head(1)
    observers = dn.judgments([trials, first.assign(response="")], resamples=50).observers
    assert observers["accuracy"][0] == pytest.approx(pivot_correctness(trials)["p0"].mean() - 0.05)


def test_items_of_different_experiments_never_merge():
    first, second = (
        simulate_crowd(1).assign(experiment="a"),
        simulate_crowd(2).assign(experiment="b", truth="cat"),
    )
    options = {"allow_other_answers": True, "resamples": 50}
    alone = [dn.judgments(trials, **options).people for trials in (first, second)]
    together = dn.judgments([first, second], **options)
    pd.testing.assert_frame_equal(together.people, pd.concat(alone, ignore_index=True))
    assert together.human_human_kappa == pytest.approx(together.people["kappa"].mean())


def test_too_many_pairs_are_listed_for_a_sample_of_people(monkeypatch):
    trials = simulate_crowd(people=10, models=["m"])
    whole = dn.judgments(trials, resamples=50)
    monkeypatch.setattr(analysis, "MAX_LISTED_PAIRS", 20)
    monkeypatch.setattr(analysis, "LISTED_PEOPLE", 4)
    cut = dn.judgments(trials, resamples=50)
    assert len(cut.pairs) == len(cut.pairs.merge(whole.pairs)) == 10
    assert cut.human_human_kappa == whole.human_human_kappa
    perfect = trials.assign(response=trials["truth"])
    apart = simulate_crowd(people=6, sets=2).assign(condition=lambda t: t["item"].str[1:].astype(int) // 30)
    for others in (perfect, apart):
        assert dn.judgments(others, resamples=50).experiments["people_in_pairs"][0] == 4


@pytest.mark.parametrize(
    ("column", "n", "resamples", "message"),
    [
        ("observer", 20_001, 50, "20,001 observers"),
        ("condition", 201, 50, "201 conditions"),
        ("observer", 200, 100_000, "GiB.*Lower --resamples"),
    ],
)
def test_input_above_the_size_limits_is_rejected(column, n, resamples, message):
    trials = pd.DataFrame({"observer": "p", "item": "i", "response": "a", "truth": "a", column: range(n)})
    with pytest.raises(dn.DissonanceError, match=message):
        dn.judgments(trials, resamples=resamples)


def test_too_many_experiments_are_rejected():
    with pytest.raises(dn.DissonanceError, match="201 experiments"):
        analysis.compute_tables(pd.DataFrame({"experiment": range(201)}), 50, 0)
