"""Groups of observers, such as ages or training seeds: their scores, and tests between them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from math import inf
from typing import NamedTuple

import numpy as np
import pandas as pd

from dissonance.lenses.judgments.analysis.agreement import (
    ByCondition,
    compute_proportion_limits,
    estimate_model_kappas,
    estimate_people_kappas,
    get_estimates,
)
from dissonance.lenses.judgments.analysis.experiment import Experiment, Group
from dissonance.lenses.judgments.analysis.shape_bias import build_bias_row, build_cue_answers
from dissonance.lenses.judgments.measures.answers import Answers
from dissonance.lenses.judgments.measures.bootstrap import TrialBootstrap
from dissonance.stats.bootstrap import average_estimates
from dissonance.stats.groups import GroupEstimate
from dissonance.stats.inference import adjust_holm, assign_verdicts


class GroupTables(NamedTuple):
    """One experiment's rows of `groups`, `group_comparisons`, `group_consistency` and `shape_bias`."""

    scores: pd.DataFrame
    comparisons: pd.DataFrame
    consistency: pd.DataFrame
    shape_bias: pd.DataFrame


class _GroupScore(NamedTuple):
    parts: list[ByCondition]
    """One for each model of a group, or one for all its people."""
    people_count: float | None
    """The effective number of people. None for a group of models."""

    @property
    def conditions(self) -> set[int]:
        return {condition for part in self.parts for condition in part}

    def average_conditions(self, conditions: set[int]) -> GroupEstimate:
        means = [average_estimates([part[c] for c in part if c in conditions]) for part in self.parts]
        if self.people_count is None:
            return GroupEstimate.from_members(means)
        return GroupEstimate.from_bootstrap(means[0], self.people_count)


class _GroupScorer:
    def __init__(self, experiment: Experiment, bootstrap: TrialBootstrap) -> None:
        self._experiment, self._bootstrap = experiment, bootstrap
        self._stratified = bootstrap.stratify([g.members for g in experiment.groups if g.kind == "human"])
        self._cache: dict[tuple[str, str, str, bytes], _GroupScore] = {}
        self.answers = dict.fromkeys(("accuracy", "kappa"), experiment.answers)
        """By measure, the answers that it is computed from."""
        self.cues = build_cue_answers(experiment)
        if self.cues is not None:
            self.answers["shape_bias"] = self.cues.decisions

    def find_stimuli(self, measure: str, group: Group) -> np.ndarray:
        """Mark the stimuli that `group` saw, among those that `measure` uses."""
        is_seen = self._experiment.answers.seen[group.members].sum(axis=0) > 0
        return is_seen & self.cues.is_conflict if self.cues and measure == "shape_bias" else is_seen

    def score_group(self, measure: str, group: Group, stimuli: np.ndarray) -> _GroupScore:
        if (key := (measure, group.kind, group.name, stimuli.tobytes())) not in self._cache:
            answers = self.answers[measure].select_stimuli(np.flatnonzero(stimuli))
            members = group.members[answers.seen[group.members].sum(axis=1) > 0]
            score = self._score_people if group.kind == "human" else self._score_models
            self._cache[key] = score(measure, answers, members) if len(members) else _GroupScore([], None)
        return self._cache[key]

    def score_consistency(self, model: int, group: Group) -> GroupEstimate:
        answers = self._experiment.answers
        kappas = estimate_model_kappas(answers, model, group.members, self._stratified)
        return _GroupScore([kappas], _count_effective(answers, group.members)).average_conditions({*kappas})

    def _score_people(self, measure: str, answers: Answers, people: np.ndarray) -> _GroupScore:
        count = _count_effective(answers, people)
        if measure != "kappa":
            return _GroupScore([{0: self._stratified.estimate_accuracy(answers, people)}], count)
        kappas = get_estimates(estimate_people_kappas(answers, people, self._stratified))
        return _GroupScore([kappas], count if len(people) > 2 else 1)  # Two people are a single pair.

    def _score_models(self, measure: str, answers: Answers, models: np.ndarray) -> _GroupScore:
        people, bootstrap = self._experiment.people, self._bootstrap
        if measure != "kappa":
            return _GroupScore([{0: bootstrap.estimate_accuracy(answers, m)} for m in models[:, None]], None)
        return _GroupScore([estimate_model_kappas(answers, m, people, bootstrap) for m in models], None)


def analyse_groups(experiment: Experiment, bootstrap: TrialBootstrap) -> GroupTables:
    if not experiment.groups:
        return GroupTables(*(pd.DataFrame() for _ in GroupTables._fields))
    scorer, rows, biases = _GroupScorer(experiment, bootstrap), [], []
    for group in experiment.groups:
        row = {"group": group.name, "kind": group.kind, "observers": len(group.members)}
        row["items"] = np.count_nonzero(scorer.find_stimuli("accuracy", group))
        for measure in scorer.answers:
            score = scorer.score_group(measure, group, scorer.find_stimuli(measure, group))
            estimate = score.average_conditions(score.conditions)
            row |= (
                estimate.to_row(measure) if measure == "kappa" else _build_proportion_row(measure, estimate)
            )
        rows.append(row)
        if scorer.cues is not None:
            bias = [row[f"shape_bias{suffix}"] for suffix in ("", "_low", "_high")]
            counts = scorer.cues.count_answers(scorer.cues.is_conflict)
            biases.append(build_bias_row(group.name, "group", bias, counts[:, group.members]))
    consistency = [
        {"model": name, "group": group.name} | scorer.score_consistency(index, group).to_row("kappa")
        for name, index in experiment.models.items()
        for group in experiment.groups
        if group.kind == "human"
    ]
    comparisons = list(_compare_groups(scorer, experiment.groups))
    return GroupTables(*map(pd.DataFrame, (rows, comparisons, consistency, biases)))


def add_group_verdicts(comparisons: pd.DataFrame) -> None:
    """Apply Holm's correction to each measure's rows of `comparisons`."""
    if len(comparisons):
        comparisons["p_holm"] = comparisons.groupby("measure")["p"].transform(adjust_holm)
        comparisons["verdict"] = assign_verdicts(*comparisons[["difference", "p_holm"]].to_numpy().T)


def _compare_groups(scorer: _GroupScorer, groups: list[Group]) -> Iterator[dict[str, object]]:
    """Compare each pair of groups of one kind, on the stimuli that both saw."""
    for measure in scorer.answers:
        for first, second in (pair for pair in combinations(groups, 2) if pair[0].kind == pair[1].kind):
            shared = scorer.find_stimuli(measure, first) & scorer.find_stimuli(measure, second)
            scores = [scorer.score_group(measure, group, shared) for group in (first, second)]
            a, b = (score.average_conditions(scores[0].conditions & scores[1].conditions) for score in scores)
            difference = _bound_smaller_variance(a - b) if measure == "kappa" else a - b
            row = difference.to_row("difference", -2, 2) | {"p": difference.p}
            if len(difference.samples) < 2:  # The variance over members is undefined for a single one.
                row |= dict.fromkeys(("difference_low", "difference_high", "p"), np.nan)
            names = {"measure": measure, "kind": first.kind, "group_a": first.name, "group_b": second.name}
            yield {**names, "items": np.count_nonzero(shared), **row}


def _bound_smaller_variance(difference: GroupEstimate) -> GroupEstimate:
    """Raise the smaller group's variance per member to that of the larger group.

    A few accurate members may share no error. Their κ is then near 0 in every resample, with no variance.
    """
    if len(difference.samples) < 2:
        return difference
    (variance, count), larger = sorted(difference.samples, key=lambda sample: sample[1])
    return replace(difference, samples=((max(variance, larger[0] * larger[1] / count), count), larger))


def _count_effective(answers: Answers, people: np.ndarray) -> float:
    """Kish's effective number of `people`, who are weighted by their trial counts."""
    counts = answers.seen[people].sum(axis=1).astype(float)
    return float(counts.sum() ** 2 / (counts @ counts))


def _build_proportion_row(name: str, estimate: GroupEstimate) -> dict[str, float]:
    value, _, high = row = [*estimate.to_row(name, -inf, inf).values()]
    row[1:] = compute_proportion_limits(value, high - value, estimate.shared.n_items)
    return dict(zip((name, f"{name}_low", f"{name}_high"), row, strict=True))
