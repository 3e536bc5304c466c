"""Ranks as ranges, from paired tests between many subjects on the same observations.

A subject's range runs from one more than the number of subjects shown to be higher, to the number not shown
to be lower. Holm's correction over its own tests makes that a 95% confidence set for its rank.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy import special

from dissonance.stats.bootstrap import VarianceComponents, compute_standard_error
from dissonance.stats.crossed import CrossedCovariance
from dissonance.stats.groups import compute_group_p
from dissonance.stats.inference import HIGHER, LOWER, adjust_holm, assign_verdicts
from dissonance.stats.influence import Statistic
from dissonance.stats.records import Interval

_TIE_TOLERANCE = 1e-5
"""Stored scores are rounded to this."""
_UNPAIRED_SAMPLE_SIZE = 25
"""An interval does not give its degrees of freedom, so a small sample is assumed."""


@dataclass(frozen=True, eq=False)
class Ranking:
    """Subjects in descending order of value, with the variance of each difference."""

    names: list[str] = field(default_factory=list)
    values: np.ndarray = field(default_factory=lambda: np.empty(0))
    variances: np.ndarray = field(default_factory=lambda: np.empty((4, 0, 0)))
    """The fields of `VarianceComponents` after `centre`: shape (4, subjects, subjects)."""
    groups: frozenset[str] = frozenset()
    """The subjects that are means of several models. Their variances are as `stats.groups` takes them."""

    def add_unpaired(self, intervals: Mapping[str, Interval]) -> "Ranking":
        """Add the subjects of `intervals` that are not yet ranked. It must have those that are, too.

        A difference's standard error is at most the sum of the two, whatever their correlation, so the new
        tests are conservative. A group, or a subject without limits, has none, which widens the ranges.
        """
        names = [*self.names, *(name for name in intervals if name not in self.names)]
        values, lows, highs = np.array([intervals[name] for name in names], float).T
        errors = np.maximum(highs - values, values - lows) / special.ndtri(0.975)
        errors[[name in self.groups for name in names]] = np.nan
        variances, count = np.zeros((4, len(names), len(names))), len(self.names)
        variances[0], variances[2] = (errors + errors[:, None]) ** 2, _UNPAIRED_SAMPLE_SIZE
        values[:count], variances[:, :count, :count] = self.values, self.variances
        np.fill_diagonal(variances[0], 0)
        order = np.argsort(-values, kind="stable")
        variances = variances[:, order][:, :, order]
        return replace(self, names=[names[i] for i in order], values=values[order], variances=variances)

    def get_difference(self, first: str, second: str) -> VarianceComponents:
        row, column = self.names.index(first), self.names.index(second)
        return VarianceComponents(self.values[row] - self.values[column], *self.variances[:, row, column])

    @cached_property
    def verdicts(self) -> np.ndarray:
        """Whether each column's subject is higher or lower than the row's, corrected within the row."""
        differences = self.values - self.values[:, None]
        errors, degrees_of_freedom = compute_standard_error(*self.variances)
        p_values = 2 * special.stdtr(degrees_of_freedom, -np.abs(differences) / errors)
        for name in self.groups:
            index = self.names.index(name)
            p_values[index] = p_values[:, index] = [
                compute_group_p(self.get_difference(name, other)) for other in self.names
            ]
        return assign_verdicts(differences, np.array([adjust_holm(row) for row in p_values]))

    @cached_property
    def ranks(self) -> np.ndarray:
        """Each subject's rank by value, then its range: shape (subjects, 3). Ties share the best rank."""
        higher_counts = (self.values - self.values[:, None] > _TIE_TOLERANCE).sum(axis=1)
        above, below = ((self.verdicts == verdict).sum(axis=1) for verdict in (HIGHER, LOWER))
        return np.column_stack([higher_counts + 1, above + 1, len(self.names) - below])


@dataclass(frozen=True, eq=False)
class PairedSample:
    """One measure of several models on the same observations, which are as in `CrossedCovariance`.

    Its methods take subjects as lists of models. A subject of several models, such as a recipe's seeds,
    has their mean, and they are a sample: their variance is added, with the smaller group's degrees of
    freedom.
    """

    images: np.ndarray
    people: np.ndarray
    weights: np.ndarray
    statistics: Mapping[str, Statistic]
    """By model."""
    is_binary: bool = True

    def estimate_mean(self, members: Sequence[str]) -> VarianceComponents:
        value, terms = self._average(members)
        covariance = self._compute_covariance(terms[:, None])
        return self._add_member_variance(covariance.compute_variance(value, np.ones(1)), members)

    def rank_subjects(self, subjects: Mapping[str, Sequence[str]]) -> Ranking:
        """Rank the `subjects` whose value is defined."""
        means = {name: self._average(members) for name, members in subjects.items()}
        names = sorted((name for name in means if not np.isnan(means[name][0])), key=lambda n: -means[n][0])
        values, variances = np.array([means[name][0] for name in names]), np.zeros((4, *[len(names)] * 2))
        if len(names) > 1:
            terms, identity = np.column_stack([means[name][1] for name in names]), np.eye(len(names))
            covariance = self._compute_covariance(terms)
            for a, b in combinations(range(len(names)), 2):
                variance = covariance.compute_variance(0, identity[a] - identity[b])
                variance = self._add_member_variance(variance, subjects[names[a]], subjects[names[b]])
                variances[:, a, b] = variances[:, b, a] = variance[1:]
        return Ranking(names, values, variances, frozenset(n for n in names if len(subjects[n]) > 1))

    def _compute_covariance(self, terms: np.ndarray) -> CrossedCovariance:
        return CrossedCovariance(self.images, self.people, self.weights, terms, is_binary=self.is_binary)

    def _average(self, members: Sequence[str]) -> Statistic:
        values, terms = zip(*(self.statistics[name] for name in members), strict=True)
        return float(np.mean(values)), np.mean(terms, axis=0)

    def _add_member_variance(
        self, variance: VarianceComponents, *subjects: Sequence[str]
    ) -> VarianceComponents:
        if not (groups := [[self.statistics[n][0] for n in group] for group in subjects if len(group) > 1]):
            return variance
        return VarianceComponents(
            variance.centre,
            variance.items + variance.people,
            float(sum(np.var(values, ddof=1) / len(values) for values in groups)),
            round(np.nan_to_num(compute_standard_error(*variance[1:])[1])) + 1,
            min(map(len, groups)),
        )
