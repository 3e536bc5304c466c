"""Experts and non-experts (Kazama et al. 2019): majority votes, their accuracy and correlation with models.

`trials` is a sorted frame of integer codes, with `weight` (1 / the number of presentations) and `right`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from dissonance.lenses.judgments.analysis.agreement import compute_accuracy_columns
from dissonance.lenses.judgments.analysis.experiment import Experiment
from dissonance.lenses.judgments.measures.answers import (
    NO_ANSWER,
    Answers,
    compute_correlation_residuals,
    compute_residuals,
    resample_correlations,
)
from dissonance.stats.bootstrap import Estimate, compute_central_interval, expand_interval
from dissonance.stats.clusters import adjust_p_value
from dissonance.stats.consistency import compute_pearson_p
from dissonance.stats.inference import SIGNIFICANCE_LEVEL, compute_ratio, create_rng
from dissonance.stats.power import PowerEstimate, estimate_chi_square_power

EXPERT, NON_EXPERT, DROPPED = range(3)
MIN_PEOPLE = 3


class SkillTest(NamedTuple):
    statistic: float = np.nan
    degrees_of_freedom: float = np.nan
    precision: float = np.nan
    """The sum over people of one over the variance of their accuracy."""

    @property
    def p(self) -> float:
        return float(special.chdtrc(self.degrees_of_freedom, self.statistic))


def assign_paper_groups(trials: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
    """Assign each trial's observer a group by accuracy on the whole set, including that trial."""
    member = trials.groupby(["set", "observer"]).ngroup().to_numpy()
    pool = np.zeros(member.max() + 1, int)
    pool[member] = trials["set"]
    accuracy = np.bincount(member, trials["right"]) / np.bincount(member, trials["weight"])
    return _split_terciles(pool, accuracy, rng)[member]


def assign_held_out_groups(trials: pd.DataFrame, rng: np.random.Generator) -> np.ndarray:
    """Assign each trial's observer a group among the stimulus's viewers, by accuracy on other items."""
    correct = trials[["right", "weight"]]
    others = correct.groupby([trials["set"], trials["observer"]]).transform("sum")
    others -= correct.groupby([trials["set"], trials["observer"], trials["item"]]).transform("sum")
    voter = trials.groupby(["stimulus", "observer"]).ngroup().to_numpy()
    pool, accuracy = np.zeros(voter.max() + 1, int), np.zeros(voter.max() + 1)
    pool[voter] = trials["stimulus"]
    accuracy[voter] = (others["right"] / others["weight"]).where(others["weight"] > 0.5)
    # An observer with no other item has no rank and no vote.
    ranked, groups = ~np.isnan(accuracy), np.full(len(pool), DROPPED)
    groups[ranked] = _split_terciles(pool[ranked], accuracy[ranked], rng)
    return groups[voter]


def compute_majority_vote(trials: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    """Return the modal answer to each stimulus, with random tie-breaking. `NO_ANSWER` ranks last."""
    votes = trials.groupby(["stimulus", "answer"], as_index=False)["weight"].sum()
    count = votes["weight"].round(6).where(votes["answer"] != NO_ANSWER, 0)
    ranked = votes.iloc[np.lexsort((rng.random(len(votes)), -count, votes["stimulus"]))]
    return ranked.drop_duplicates("stimulus").set_index("stimulus")["answer"]


def compute_cochran_q(trials: pd.DataFrame) -> SkillTest:
    """Test equal accuracy with Cochran's Q, generalised to people who saw different items."""
    correct = trials.groupby(["stimulus", "observer"], as_index=False).agg(
        right=("right", "sum"), set=("set", "first")
    )
    by_stimulus = correct.groupby("stimulus")["right"]
    correct["excess"] = correct["right"] - by_stimulus.transform("mean")
    correct["variance"] = by_stimulus.transform("var").fillna(0)
    correct["shared"] = by_stimulus.transform("size") > 1
    people = correct.groupby(["set", "observer"])[["excess", "variance", "shared"]].sum()
    people = people.query("variance > 1e-9")
    if people.empty:
        return SkillTest()
    # Subtracting a stimulus's mean takes 1/n of its variance, and that much of a degree of freedom.
    retained_variance = (correct["variance"] * (1 - 1 / by_stimulus.transform("size"))).groupby(
        [correct["set"], correct["observer"]]
    )
    degrees_of_freedom = (retained_variance.sum()[people.index] / people["variance"]).sum()
    statistic, precision = ((people[name] ** 2 / people["variance"]).sum() for name in ("excess", "shared"))
    return SkillTest(statistic, degrees_of_freedom, precision)


def _split_terciles(pool: np.ndarray, accuracy: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Split each `pool` by `accuracy`. Both voting groups have one size, since size affects accuracy."""
    order = np.lexsort((rng.random(len(pool)), -accuracy.round(9), pool))
    rank = np.empty(len(pool), int)
    rank[order] = np.arange(len(pool)) - np.searchsorted(pool[order], pool[order])
    size = np.bincount(pool)[pool]
    return np.where(size >= MIN_PEOPLE, np.minimum(rank // np.maximum((size + 1) // 3, 1), DROPPED), DROPPED)


GROUPS = ("experts", "non-experts", "dropped")
GROUPINGS = ("held-out", "paper")


@dataclass(frozen=True)
class ExpertResults:
    """Rows of the result's tables."""

    accuracy: list[dict] = field(default_factory=list)
    similarity: list[dict] = field(default_factory=list)
    leanings: list[dict] = field(default_factory=list)
    membership: dict[int, str] = field(default_factory=dict)
    """Each person's group by the paper's procedure: in the most of their sets, if they did several."""
    votes: dict[str, pd.Series] = field(default_factory=dict)
    """The held-out groups' answers, by stimulus."""
    skill: SkillTest = field(default_factory=SkillTest)
    """For the hypothesis that all people are equally accurate."""


def analyse_experts(experiment: Experiment, resamples: int, seed: int) -> ExpertResults:
    if len(experiment.people) < MIN_PEOPLE:
        return ExpertResults()
    trials = _infer_sets(experiment.human_trials)
    rng = create_rng(seed, "groups")
    assigned = {"held-out": assign_held_out_groups(trials, rng), "paper": assign_paper_groups(trials, rng)}
    votes = {
        (grouping, GROUPS[group]): compute_majority_vote(trials[assigned[grouping] == group], rng)
        for grouping in GROUPINGS
        for group in (EXPERT, NON_EXPERT)
    }
    if votes["held-out", "experts"].empty:
        return ExpertResults()
    vote_trials = pd.concat(dict(enumerate(votes.values())), names=["observer"]).reset_index()
    right = (
        experiment.labels[vote_trials["answer"]]
        == experiment.stimuli["truth"].to_numpy()[vote_trials["stimulus"]]
    )
    voters = experiment.build_answers(vote_trials.assign(weight=1.0, right=right.astype(float)), len(votes))
    # Held-out votes are not independent: each item helps to choose the voters on the others. Among people
    # who guess, that nearly doubles the variance of a group's accuracy.
    scores = compute_accuracy_columns(
        voters, np.array([2 if grouping == "held-out" else 1 for grouping, _ in votes])
    )
    accuracy = [
        {"method": group, "kind": "human", "grouping": grouping} | row
        for (grouping, group), row in zip(votes, scores.to_dict("records"), strict=True)
    ]

    similarity, leanings = _correlate_with_groups(experiment, voters, resamples, seed)
    counts = trials.assign(group=assigned["paper"]).groupby(["observer", "group"]).size()
    membership = {person: GROUPS[group] for person, group in counts.sort_values(kind="stable").index}
    answers = {
        group: pd.Series(experiment.labels[v], v.index)
        for (grouping, group), v in votes.items()
        if grouping == "held-out"
    }
    return ExpertResults(accuracy, similarity, leanings, membership, answers, _test_skill(experiment, trials))


def _test_skill(experiment: Experiment, trials: pd.DataFrame) -> SkillTest:
    """Cochran's Q, divided by people's mean design effect if the items are clustered (Rao and Scott 1981)."""
    test, people = compute_cochran_q(trials), experiment.answers.select_observers(experiment.people)
    if people.clusters is None:
        return test
    item_accuracy = np.nan_to_num(compute_ratio(people.right.sum(axis=0), people.seen.sum(axis=0)))
    residuals = compute_residuals([people.right - people.seen * item_accuracy, people.seen], compute_ratio)
    design_effect = people.compute_design_effects(residuals).mean()
    return test._replace(statistic=test.statistic / design_effect, precision=test.precision / design_effect)


def build_skill_columns(test: SkillTest, n_items: int) -> dict[str, object]:
    """Return the `skill_` columns of `test`, with a power estimate for `n_items` if it is undecided."""
    columns = {"p": test.p, "items": n_items, "differs": test.p < SIGNIFICANCE_LEVEL}
    undecided = test.p >= SIGNIFICANCE_LEVEL
    power = estimate_chi_square_power(*test, n_items) if undecided else PowerEstimate()
    return {f"skill_{name}": value for name, value in (columns | power._asdict()).items()}


def _correlate_with_groups(
    experiment: Experiment, voters: Answers, resamples: int, seed: int
) -> tuple[list[dict], list[dict]]:
    """Return the rows of `similarity` (each model's r with each group) and `leanings` (the differences)."""
    combined = voters.append_observers(experiment.answers.select_observers(np.arange(len(experiment.models))))
    similarity, leanings = [], []
    for grouping, (experts, non_experts) in zip(
        GROUPINGS, np.arange(len(voters)).reshape(-1, 2), strict=True
    ):
        observer_sets = [
            (name, "model", [len(voters) + index, experts, non_experts])
            for name, index in experiment.models.items()
        ]
        for name, kind, rows in [*observer_sets, (GROUPS[1], "human", [non_experts, experts])]:
            subset = combined.select_observers(np.array(rows))
            resampled, degrees_of_freedom = resample_correlations(
                subset, resamples, create_rng(seed, "r", name)
            )
            residuals = compute_correlation_residuals(subset)
            r, design_effects = resampled[:, 0], subset.compute_design_effects(residuals)
            margins = np.array(expand_interval(r, compute_central_interval(resampled[:, 1:]))) - r
            low, high = np.clip(r + margins * np.sqrt(design_effects), -1, 1)
            p_values = adjust_p_value(compute_pearson_p(r, np.array(degrees_of_freedom)), design_effects)
            columns = {"method": name, "kind": kind, "group": GROUPS[: len(r)], "grouping": grouping, "r": r}
            limits = {"r_low": low, "r_high": high, "p": p_values}
            table = pd.DataFrame(columns | limits)
            similarity += table.assign(significant=table["p"] < SIGNIFICANCE_LEVEL).to_dict("records")
            if kind == "model" and grouping == "held-out":
                differences = resampled[0] - resampled[1]
                # On n items the draws vary as 1 / (n + 3), and r itself as about 1 / (n − 3).
                shifts = (differences[1:] - differences[0]) * np.sqrt(
                    (degrees_of_freedom + 5) / max(degrees_of_freedom - 1, 1)
                )
                shifts *= np.sqrt(subset.compute_design_effects(residuals[:1] - residuals[1:]))
                leaning = Estimate(differences[0], np.outer([1, 0, 1], shifts), degrees_of_freedom + 2, 0)
                leanings.append(
                    {
                        "model": name,
                        "r_experts": r[0],
                        "r_non_experts": r[1],
                        **leaning.to_row("difference", -2, 2),
                        "p": leaning.p,
                        "spreads": [leaning.variances],
                    }
                )
    return similarity, leanings


def _infer_sets(trials: pd.DataFrame) -> pd.DataFrame:
    """If `trials` has one set, use the connected components of the observer-item graph as sets."""
    if trials["set"].nunique() > 1:
        return trials
    items = trials["item"] + trials["observer"].max() + 1
    links = csr_array((np.ones(len(trials)), (trials["observer"], items)), (items.max() + 1,) * 2)
    return trials.assign(set=connected_components(links, directed=False)[1][trials["observer"]])
