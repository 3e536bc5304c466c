"""The lens's records, and scoring of answers that are already computed."""

import numpy as np
import pandas as pd
import pytest
from simulated_trials import pivot_correctness, simulate_crowd
from sklearn.metrics import cohen_kappa_score

import dissonance as dn
from dissonance.lenses.judgments.api import score_answers
from dissonance.lenses.judgments.read import read_trial_files


def test_the_kappa_baseline_is_the_best_constant_answer_by_scikit_learn():
    trials = simulate_crowd(items=60, conditions=2, models=["m"])
    (score,) = dn.judgments(trials, resamples=50).records.select(measure="kappa").scores
    kappas = []
    for _, rows in trials.query("kind == 'human'").groupby("condition"):
        correct, truth = pivot_correctness(rows), rows.groupby("item")["truth"].first()
        kappas.append(
            [
                np.mean([cohen_kappa_score(truth == answer, correct[name] == 1) for name in correct])
                for answer in ("cat", "dog", "fox")
            ]
        )
    assert score.baseline == pytest.approx(np.mean(kappas, axis=0).max())


def test_a_model_on_a_subset_of_items_has_that_subsets_ceiling_and_no_baseline():
    trials = simulate_crowd(items=60, models=["m"])
    result = dn.judgments(trials[:-20], resamples=50)
    (score,) = result.records.select(measure="kappa").scores
    assert score.item_count == 40 and np.isnan(score.baseline)
    assert score.people.value == result.models["people_kappa"][0] != result.human_human_kappa


def test_computed_answers_score_as_the_same_trials_do():
    trials = simulate_crowd(models=["a", "b"])
    answers = {
        name: dict(zip(rows["item"], rows["response"], strict=True))
        for name, rows in trials.query("kind == 'model'").groupby("observer")
    }
    result = score_answers(read_trial_files(trials.query("kind == 'human'")), answers, {}, resamples=50)
    expected = dn.judgments(trials, resamples=50)
    assert result.added == ["a", "b"]
    for name in ("models", "comparisons"):
        pd.testing.assert_frame_equal(getattr(result, name), getattr(expected, name))
