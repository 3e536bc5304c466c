"""Estimates of accuracy and κ, resampled over items and people.

A mean of pairwise κ has a negative bias that grows as a pair shares fewer errors. In sparse designs two
people share far fewer items than a person and a model, so κ is computed from pooled counts there.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from dissonance.lenses.judgments.measures.answers import (
    MIN_SHARED,
    Answers,
    Pairs,
    compute_kappa,
    compute_residuals,
)
from dissonance.stats import consistency
from dissonance.stats.bootstrap import WEIGHTS_PER_BATCH, Bootstrap, Estimate, average_estimates
from dissonance.stats.inference import compute_ratio, create_rng

SPARSE_DENSITY, COMPLETE_DENSITY = 0.7, 0.9
"""Shares of the people × stimuli matrix that are filled: κ is pooled up to the first, and a mean of pairs
from the second. Between them it is interpolated, so that no single trial switches the estimator."""


def compute_pooling_weight(people: Answers) -> float:
    """The weight of the pooled κ: 0 for a complete design, 1 for a sparse one."""
    seen = people.seen
    cell_count = np.count_nonzero(seen.sum(axis=0)) * np.count_nonzero(seen.sum(axis=1))
    density = seen.nnz / cell_count if cell_count else 1
    return float(np.interp(density, [SPARSE_DENSITY, COMPLETE_DENSITY], [1, 0]))


def count_disagreements(people: Answers, model: Answers | None) -> list[csr_array]:
    """Each trial's term in κ's numerator and denominator, as matrices of people × stimuli.

    A trial's partner is `model`, or else the mean of the other people who saw the stimulus, so each trial
    counts once in either case. The denominator is the disagreement expected by chance, from the person's and
    the partner's accuracy on that person's other trials. The numerator is that minus the observed one.
    """
    trials = (people.right.astype(float) + 1j * people.wrong).tocoo()  # Aligns the two sparsity patterns.
    (person, stimulus), is_right = trials.coords, trials.data.real
    partners = people if model is None else model
    right_count, seen_count = (m.astype(float).sum(axis=0)[stimulus] for m in (partners.right, partners.seen))
    if model is None:
        right_count, seen_count = right_count - is_right, seen_count - 1
    has_partner = seen_count > 0.5
    trial_count = np.bincount(person, has_partner)[person]
    used = has_partner & (trial_count >= people.min_shared_count)
    person, stimulus, trial_count = person[used], stimulus[used], trial_count[used]
    first, second = is_right[used], right_count[used] / seen_count[used]
    deviations = [correct - np.bincount(person, correct)[person] / trial_count for correct in (first, second)]
    excess = 2 * deviations[0] * deviations[1] * trial_count / (trial_count - 1)
    observed = first + second - 2 * first * second
    return [
        csr_array((terms, (person, stimulus)), people.seen.shape) for terms in (excess, excess + observed)
    ]


MAX_PAIRS, MIN_PAIRS, MAX_PAIR_TRIALS = 8000, 500, 2_000_000
"""People's agreement uses every pair. Its interval resamples a sample of pairs, within these limits."""

ScoreFunction = Callable[..., np.ndarray]


class PeopleAgreement(NamedTuple):
    """People's agreement with each other in one condition."""

    estimate: Estimate
    sample: Pairs
    """The pairs that were resampled."""
    n_pairs: int
    """The number of pairs at `min_shared_count`, including those whose κ is undefined."""
    shared_items: float
    """Summed over those pairs."""


class TrialBootstrap(Bootstrap):
    def stratify(self, groups: Sequence[np.ndarray]) -> "TrialBootstrap":
        """Copy this bootstrap, with the same item resamples and with people drawn within `groups`."""
        stratified = copy(self)
        stratified.observers = self.observers.copy()
        for index, members in enumerate(groups):
            within = Bootstrap(1, self.is_person[members], self.resamples, self.seed, f"group {index}")
            stratified.observers[members] = within.observers
        return stratified

    def estimate_accuracy(self, answers: Answers, observers: np.ndarray) -> Estimate:
        """Estimate the pooled accuracy of `observers`."""
        return self.estimate_pooled(
            [answers.right[observers], answers.seen[observers]], compute_ratio, answers, (observers,)
        )

    def estimate_mean_kappa(self, answers: Answers, pairs: Pairs) -> Estimate:
        """Estimate the mean κ of the `pairs` that share `min_shared_count` stimuli of one condition."""
        cells = answers.compute_cells(*pairs)
        tables = np.array([cell.sum(axis=1) for cell in cells], float)
        kappas = consistency.compute_kappa(tables)
        used = np.flatnonzero((tables.sum(axis=0) >= answers.min_shared_count) & ~np.isnan(kappas))
        if not len(used):
            return average_estimates([])
        cells = [cell[used] for cell in cells]
        resampled = consistency.compute_kappa(
            np.stack([self._resample_row_sums(cell, answers.item) for cell in cells])
        )
        defined = ~np.isnan(resampled)
        estimate = self._estimate_from_sums(
            [np.where(defined, resampled, 0), defined],
            compute_ratio,
            sum(cells),
            [side[used] for side in pairs],
        )
        value, n_items = kappas[used].mean(), max(tables.sum(axis=0)[used].mean(), MIN_SHARED)
        centre = consistency.correct_kappa_bias(value, n_items)
        shifts = consistency.correct_kappa_bias(value + estimate.shifts, n_items) - centre
        estimate = replace(estimate, value=float(value), shifts=shifts, bias=float(value - centre))
        if answers.clusters is None:
            return estimate
        return _attach_residuals(estimate, answers, compute_residuals(cells, compute_kappa) / len(used))

    def estimate_model_kappa(self, answers: Answers, model: int, people: np.ndarray) -> Estimate:
        """Estimate the κ of `model` with `people` in one condition, with the ceiling's estimator."""
        answers = answers.select_stimuli(np.flatnonzero(answers.seen[[model]].sum(axis=0)))
        mean_of_pairs = self.estimate_mean_kappa(answers, (np.full(len(people), model), people))
        return self._pool_if_sparse(mean_of_pairs, answers, people, model)

    def estimate_people_kappa(
        self, answers: Answers, people: np.ndarray, work_fraction: float
    ) -> PeopleAgreement:
        """Estimate κ among `people` in one condition. `work_fraction` scales the limits on sampled pairs."""
        people_answers, rng = answers.select_observers(people), create_rng(self.seed, "pairs")
        kappa_sum, n_defined, n_pairs, shared_items = 0.0, 0, 0, 0.0
        sample = np.empty((3, 0))  # Each pair's random key, first person and second person.
        for rows in people_answers.split_blocks():
            first, second, tables = people_answers.count_tables(rows)
            kappas = consistency.compute_kappa(tables)
            defined = ~np.isnan(kappas)
            kappa_sum += kappas[defined].sum()
            n_defined += defined.sum()
            n_pairs += len(kappas)
            shared_items += tables.sum()
            sample = np.hstack([sample, [rng.random(defined.sum()), first[defined], second[defined]]])
            sample = sample[:, np.argsort(sample[0])[: max(int(MAX_PAIRS * work_fraction), MIN_PAIRS)]]
        first, second = sample[1:].astype(int)
        pair_limit = np.searchsorted(
            np.diff(people_answers.seen.indptr)[first].cumsum(), MAX_PAIR_TRIALS * work_fraction
        )
        kept = slice(max(int(pair_limit), MIN_PAIRS))
        pairs = people[first[kept]], people[second[kept]]
        estimate = replace(
            self.estimate_mean_kappa(answers, pairs), value=kappa_sum / n_defined if n_defined else np.nan
        )
        return PeopleAgreement(self._pool_if_sparse(estimate, answers, people), pairs, n_pairs, shared_items)

    def _pool_if_sparse(
        self, mean_of_pairs: Estimate, answers: Answers, people: np.ndarray, model: int | None = None
    ) -> Estimate:
        """Replace `mean_of_pairs` with the pooled κ, as far as the design is sparse."""
        if not (weight := compute_pooling_weight(answers.select_observers(people))):
            return mean_of_pairs
        terms = count_disagreements(
            answers.select_observers(people),
            None if model is None else answers.select_observers(np.array([model])),
        )
        if terms[1].sum() < 1e-6:
            return average_estimates([])
        rows = np.flatnonzero(np.diff(terms[1].indptr))
        pooled = self.estimate_pooled([term[rows] for term in terms], compute_ratio, answers, (people[rows],))
        if model is None:  # A person counts twice: in their own trials, and as the others' partner.
            pooled = replace(pooled, shifts=np.array([[1, 0, 0], [0, 2, 0], [-1, 0, 2]]) @ pooled.shifts)
        pooled = replace(pooled, n_items=len(np.unique(terms[1].indices)))
        if weight == 1 or np.isnan(mean_of_pairs.value):
            return pooled
        return mean_of_pairs.interpolate(pooled, weight)

    def estimate_pooled(
        self, counts: Sequence[csr_array], score: ScoreFunction, answers: Answers, sides: Sequence[np.ndarray]
    ) -> Estimate:
        """Estimate `score` of the totals of `counts`, whose rows belong to the observers in `sides`."""
        sums = [self._resample_row_sums(count, answers.item) for count in counts]
        estimate = replace(
            self._estimate_from_sums(sums, score, sum(counts), sides), value=score_totals(counts, score)
        )
        if answers.clusters is None:
            return estimate
        return _attach_residuals(estimate, answers, compute_residuals(counts, score, axis=None))

    def _resample_row_sums(self, matrix: csr_array, item: np.ndarray) -> np.ndarray:
        """Each row's sum as observed (column 0) and in each resample of the items."""
        step = max(WEIGHTS_PER_BATCH // max(len(item), 1), 1)
        starts = range(0, self.items.shape[1], step)
        return np.hstack(
            [matrix @ self.items[item, start : start + step].astype(np.float32) for start in starts]
        )

    def _estimate_from_sums(
        self, counts: Sequence[np.ndarray], score: ScoreFunction, used: csr_array, sides: Sequence[np.ndarray]
    ) -> Estimate:
        """Apply `score` to the totals of `counts`. Each row has the product of its observers' weights."""
        weights = np.prod([self.observers[side] for side in sides], axis=0, dtype=np.float32)

        def sum_rows(rows: np.ndarray) -> np.ndarray:
            """Sum `rows` with items, people and both resampled."""
            return np.array(
                [view.sum(axis=0, dtype=float) for view in (rows, weights * rows[:, :1], weights * rows)]
            )

        scores = score(*map(sum_rows, counts))
        n_people = self.is_person[np.unique(np.concatenate(sides))].sum()
        return Estimate(
            scores[0, 0], scores[:, 1:] - scores[0, 0], int(np.count_nonzero(used.sum(axis=0))), n_people
        )


def _attach_residuals(estimate: Estimate, answers: Answers, residuals: csr_array) -> Estimate:
    """Sum `residuals` (rows × stimuli) by item, so that the estimate's variance is cluster-robust."""
    assert answers.clusters is not None
    by_item = np.bincount(answers.item, residuals.sum(axis=0), len(answers.clusters.first))
    return replace(estimate, residuals={answers.clusters: by_item})


def score_totals(counts: Sequence[csr_array], score: ScoreFunction) -> float:
    return float(score(*(count.data.sum(dtype=float) for count in counts)))
