"""Shape bias (Geirhos et al. 2019): the share of cue-conflict answers that follow the shape."""

from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from dissonance.lenses.judgments.analysis.agreement import compute_accuracy_columns, estimate_proportion
from dissonance.lenses.judgments.analysis.experiment import Experiment, parse_cues
from dissonance.lenses.judgments.measures.answers import Answers
from dissonance.lenses.judgments.measures.bootstrap import TrialBootstrap
from dissonance.stats.inference import compute_ratio


class ShapeBias(NamedTuple):
    by_observer: pd.DataFrame
    by_class: pd.DataFrame
    """The same for each class of shape."""
    differences: pd.DataFrame
    """Between each two models."""


class CueAnswers(NamedTuple):
    answers: Answers
    decisions: Answers
    """The answers that follow a cue: "right" is the shape and "wrong" the texture."""
    is_conflict: np.ndarray
    """By stimulus, whether its shape and texture are of different classes."""

    def count_answers(self, stimuli: np.ndarray) -> np.ndarray:
        """Count `decisions` and `answers` on the mask `stimuli`: shape (2, observers)."""
        return np.array([subset.seen @ stimuli.astype(float) for subset in (self.decisions, self.answers)])


def build_cue_answers(experiment: Experiment) -> CueAnswers | None:
    """Returns None if `experiment` has no cue conflicts."""
    shape = experiment.stimuli["truth"].str.casefold()
    texture = parse_cues(experiment.stimuli, experiment.classes)["texture"].fillna(shape)
    if not (is_conflict := (shape != texture).to_numpy()).any():
        return None
    trials = experiment.trials
    responses = np.array([label.casefold() for label in experiment.labels], object)[trials["answer"]]
    by_either_cue = (trials["right"] > 0) | (responses == texture.to_numpy()[trials["stimulus"]])
    decisions = experiment.build_answers(trials[by_either_cue], len(experiment.observers))
    return CueAnswers(experiment.answers, decisions, is_conflict)


def analyse_shape_bias(experiment: Experiment, bootstrap: TrialBootstrap) -> ShapeBias:
    """The tables are empty without cue conflicts."""
    if (cues := build_cue_answers(experiment)) is None:
        return ShapeBias(pd.DataFrame(), pd.DataFrame(), pd.DataFrame())
    truths = experiment.stimuli["truth"].to_numpy()
    by_class = {
        name: _build_table(experiment, bootstrap, cues, cues.is_conflict & (truths == name))
        for name in sorted(set(truths[cues.is_conflict]))
    }
    return ShapeBias(
        _build_table(experiment, bootstrap, cues, cues.is_conflict),
        pd.concat(by_class, names=["shape"]).reset_index("shape"),
        _compare_models(
            experiment, bootstrap, cues.decisions.select_stimuli(np.flatnonzero(cues.is_conflict))
        ),
    )


def _compare_models(experiment: Experiment, bootstrap: TrialBootstrap, decisions: Answers) -> pd.DataFrame:
    """The two models of a pair share their resamples of the items."""
    models = {name: np.array([index]) for name, index in experiment.models.items()}
    biases = {name: bootstrap.estimate_accuracy(decisions, subset) for name, subset in models.items()}
    rows = []
    for first, second in combinations(biases, 2):
        difference = biases[first] - biases[second]
        pair = {"model_a": first, "model_b": second}
        test = {"shape_bias_p": difference.p, "shape_bias_spreads": [difference.variances]}
        rows.append(pair | difference.to_row("shape_bias_difference") | test)
    return pd.DataFrame(rows)


def build_bias_row(name: str, kind: str, bias: Iterable[object], counts: np.ndarray) -> dict[str, object]:
    """`bias` is the value and its limits. `counts` has the observers' columns of `count_answers`."""
    decision_count, answer_count = counts.sum(axis=1)
    return {
        "observer": name,
        "kind": kind,
        **dict(zip(("shape_bias", "low", "high"), bias, strict=True)),
        "neither": 1 - compute_ratio(decision_count, answer_count),
        "answers": round(answer_count),
    }


def _build_table(
    experiment: Experiment, bootstrap: TrialBootstrap, cues: CueAnswers, stimuli: np.ndarray
) -> pd.DataFrame:
    """Score people, pooled as in the paper, and each model on the mask `stimuli`."""
    people, counts, rows = experiment.people, cues.count_answers(stimuli), []
    decisions = cues.decisions.select_stimuli(np.flatnonzero(stimuli))
    if len(people):
        bias = estimate_proportion(decisions, people, bootstrap).values()
        rows.append(build_bias_row("people", "human", bias, counts[:, people]))
    biases = compute_accuracy_columns(decisions).drop(columns="items").to_numpy()
    for name, index in experiment.models.items():
        rows.append(build_bias_row(name, "model", biases[index], counts[:, [index]]))
    return pd.DataFrame(rows)
