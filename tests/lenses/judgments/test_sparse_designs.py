"""κ where people saw different items."""

import numpy as np
import pandas as pd
import pytest
from simulated_trials import pivot_correctness, simulate_crowd

import dissonance as dn
from dissonance.lenses.judgments.analysis.experiment import encode_experiment
from dissonance.lenses.judgments.measures.bootstrap import TrialBootstrap
from dissonance.lenses.judgments.read import normalize_trials

pytestmark = pytest.mark.filterwarnings(
    "ignore:Two (simulated )?people share about",
    "ignore:Of the .* items that people saw",
    "ignore:Always right, or always wrong",
)


def make_trials(error_rates, seen, rng):
    """Observers × items. Observer 0 is a model."""
    observer, item = np.nonzero(seen)
    is_error = rng.random(len(item)) < np.broadcast_to(error_rates, seen.shape)[observer, item]
    columns = {"observer": observer, "item": item, "response": (item + is_error) % 3, "truth": item % 3}
    return pd.DataFrame(columns).assign(kind=np.where(observer == 0, "model", "human"))


def compute_pooled_kappa(right, model=None):
    """By brute force, from a table of items × observers."""
    people, observed, expected = right.drop(columns="m"), 0, 0
    for name in people:
        partner = right[model] if model else people.drop(columns=name).mean(axis=1)
        first, second = pd.concat([people[name], partner], axis=1).dropna().to_numpy().T
        disagreement = np.outer(first, 1 - second) + np.outer(1 - first, second)
        if len(first) >= 5:
            observed += np.trace(disagreement)
            expected += (disagreement.sum() - np.trace(disagreement)) / (len(first) - 1)
    return 1 - observed / expected


@pytest.mark.parametrize("design", [{"items": 60, "seen": 0.3}, {"people": 3, "items": 8, "sets": 5}])
def test_pooled_kappa_matches_brute_force(design):
    trials = simulate_crowd(models=["m"], **design)
    result, right = dn.judgments(trials, resamples=50), pivot_correctness(trials)
    assert result.human_human_kappa == pytest.approx(compute_pooled_kappa(right))
    assert result.models["kappa"][0] == pytest.approx(compute_pooled_kappa(right, "m"))
    assert "we pooled" in " ".join(result.report.methods)


@pytest.mark.parametrize("design", ["random", "batches", "easy items for all", "easy items seen once"])
def test_sparse_kappa_covers_the_population_value_and_an_equal_model_has_no_gap(design):
    rng, item = np.random.default_rng(0), np.arange(3000)
    error_rates = np.where(item % 10 == 0, 0.35, 1 / 60)
    seen = rng.random((301, 3000)) < 0.025
    if design == "batches":
        seen = item // 20 == np.arange(301)[:, None] % 150
    if design == "easy items for all":
        seen[:, 1:10] = True
    expected = error_rates.var() / (error_rates.mean() * (1 - error_rates.mean()))
    if design == "easy items seen once":
        error_rates = np.concatenate([error_rates, np.full(3000, 0.1)])
        seen = np.hstack([seen, item % 301 == np.arange(301)[:, None]])
    seen[0] = True
    result = dn.judgments(make_trials(error_rates, seen, rng), resamples=100)
    people = result.people.iloc[0]
    assert people["kappa_low"] < expected < people["kappa_high"] < people["kappa_low"] + 0.2
    assert result.models["gap_verdict"][0] == "undecided"


def test_differences_in_skill_and_items_alone_give_zero_kappa():
    is_expert = np.arange(41)[:, None] % 2 == 1
    seen = is_expert == (np.arange(200) < 100)
    seen[0] = True
    trials = make_trials(np.where(is_expert, 0.05, 0.6), seen, np.random.default_rng(0))
    assert dn.judgments(trials, resamples=50).human_human_kappa == pytest.approx(0, abs=0.02)


def test_kappa_is_continuous_in_the_number_of_missing_trials():
    """A switch of estimator would open the whole difference between the two in one step."""
    trials = simulate_crowd(people=40, items=12, ease=4, spread=2.5, seed=3)
    experiment = encode_experiment("", normalize_trials(trials))
    bootstrap = TrialBootstrap(12, np.ones(40, bool), 2, 0, "")
    removable = experiment.trials.query("right == 1").sample(160, random_state=0).index
    values, means_of_pairs = [], []
    for removed_count in range(0, 161, 4):
        answers = experiment.build_answers(experiment.trials.drop(removable[:removed_count]), 40)
        among = bootstrap.estimate_people_kappa(answers, experiment.people, 1)
        values.append(among.estimate.value)
        means_of_pairs.append(bootstrap.estimate_mean_kappa(answers, among.sample).value)
    assert values[:2] == pytest.approx(means_of_pairs[:2])
    differences = np.subtract(values, means_of_pairs)
    assert np.abs(np.diff(differences)).max() < differences[-1] / 2


def test_people_who_share_single_items_have_a_kappa():
    rng = np.random.default_rng(0)
    seen = rng.random((200, 2000)) < 0.005
    seen[0] = True
    result = dn.judgments(make_trials(np.resize([0.1, 0.9], 2000), seen, rng), resamples=50)
    assert result.human_human_kappa == pytest.approx(0.64, abs=0.1)  # Three standard errors.
    assert result.report.answer and result.figures
