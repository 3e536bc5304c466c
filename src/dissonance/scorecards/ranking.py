"""Rank the user's models among the known ones, and score a group of checkpoints as one subject."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dissonance.scorecards.answers import list_answer_files, read_answers
from dissonance.scorecards.protocol import Analysis, Dataset
from dissonance.scorecards.published import require_intact
from dissonance.scorecards.reference import MODELS, read_arrays, read_reference_scores
from dissonance.stats.bootstrap import VarianceComponents
from dissonance.stats.groups import compute_group_margin, compute_group_p
from dissonance.stats.inference import Verdict, adjust_holm, assign_verdicts
from dissonance.stats.ranks import PairedSample, Ranking
from dissonance.stats.records import Contrast, Interval, Records, Reference, Score

Rankings = dict[tuple[str, str], Ranking]
"""By data set and measure."""


@dataclass(frozen=True)
class Subjects:
    """The user's models and groups."""

    members: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Each subject's models: itself, or a group's checkpoints."""
    steps: Mapping[int, str] = field(default_factory=dict)
    """The subject at each step of a training run, in ascending order."""
    matches: Mapping[str, str] = field(default_factory=dict)
    """For each subject that has a known model's weights, the name of that model."""

    @property
    def ranked(self) -> list[str]:
        """All subjects but a run's earlier steps."""
        earlier_steps = list(self.steps.values())[:-1]
        return [name for name in self.members if name not in earlier_steps]

    @property
    def known_labels(self) -> dict[str, str]:
        """A distinct label for each known model that no ranked subject replaces."""
        replaced = {self.matches.get(name) for name in self.ranked}
        used = {*self.members, *(name for members in self.members.values() for name in members)}
        labels = {name: name for name in MODELS if name not in replaced}
        for name in labels:
            while labels[name] in used:
                labels[name] += " (known)"
        return labels

    def relabel_known(self, table: pd.DataFrame) -> pd.DataFrame:
        """Apply `known_labels` to the column `model`, and drop the rows of replaced models."""
        return table.assign(model=table["model"].map(self.known_labels)).dropna(subset="model")

    def join_known(self, scores: pd.DataFrame) -> pd.DataFrame:
        """Concatenate the `scores` of the ranked subjects and those of the known models."""
        parts = [scores[scores["model"].isin(self.ranked)], self.relabel_known(read_reference_scores())]
        return pd.concat([part for part in parts if len(part)], ignore_index=True)


def read_known_values(
    dataset: Dataset, data: Any, directory: Path
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the known models' item values, and the published models whose files `directory` lacks."""
    files = list_answer_files(dataset.name)
    present = {name: file for name, file in files.items() if file.get_path(directory).exists()}
    require_intact(list(present.values()), directory)
    values = read_arrays(f"items/{dataset.name}/") | {
        name: dataset.encode_output(data, read_answers(file.get_path(directory)))
        for name, file in present.items()
    }
    return values, [name for name in files if name not in present]


def rank_subjects(
    dataset: Dataset,
    data: Any,
    analysis: Analysis,
    known_values: Mapping[str, np.ndarray],
    subjects: Subjects,
    suffix: str = "",
) -> tuple[Rankings, Records]:
    """Rank the `subjects` of `analysis`, whose names there end in `suffix`, among `known_values`.

    The records are each group's scores and tests.
    """
    members = {name + suffix: [model + suffix for model in group] for name, group in subjects.members.items()}
    members = {name: group for name, group in members.items() if analysis.item_values.keys() >= {*group}}
    ranked = {name + suffix: members[name + suffix] for name in subjects.ranked if name + suffix in members}
    known = {
        label: known_values[name] for name, label in subjects.known_labels.items() if name in known_values
    }
    rankings, records = {}, Records()
    for measure, sample in dataset.build_samples(data, {**known, **analysis.item_values}).items():
        ranking = sample.rank_subjects(ranked | {label: [label] for label in known})
        records += Records.from_iterable(_compare_groups(ranking, list(ranked), dataset.name, measure))
        for name, group in members.items():
            if len(group) > 1:
                member_records = analysis.records.select(measure=measure)
                records += Records.from_iterable(_score_group(name, group, sample, member_records))
        if ranked.keys() & ranking.names:
            rankings[dataset.name, measure] = ranking
    return rankings, records


def add_unpaired_models(rankings: Rankings, scores: pd.DataFrame) -> Rankings:
    """Add the models of `scores` that have no item values. Drop the rankings of one subject."""
    completed, by_key = {}, scores.groupby(["dataset", "measure"])
    for key, ranking in rankings.items():
        rows = by_key.get_group(key)[["model", *Interval._fields]].dropna(subset="value")
        completed[key] = ranking.add_unpaired({name: Interval(*row) for name, *row in rows.to_numpy()})
    return {key: ranking for key, ranking in completed.items() if len(ranking.names) > 1}


def _compare_groups(ranking: Ranking, names: Sequence[str], dataset: str, measure: str) -> Iterator[Contrast]:
    """Test the pairs of `names` that include a group. The lens has tested the others."""
    pairs = combinations([name for name in names if name in ranking.names], 2)
    differences = {pair: ranking.get_difference(*pair) for pair in pairs if ranking.groups & {*pair}}
    p_values = np.array([compute_group_p(difference) for difference in differences.values()])
    for (pair, difference), p, p_holm in zip(
        differences.items(), p_values, adjust_holm(p_values), strict=True
    ):
        yield Contrast(
            measure=measure,
            subject=pair[0],
            dataset=dataset,
            kind=Reference.MODEL,
            reference=pair[1],
            verdict=Verdict(assign_verdicts(np.array(difference.centre), p_holm).item()),
            difference=_compute_interval(difference, -1),
            p=p,
            p_holm=p_holm,
        )


def _compute_interval(variance: VarianceComponents, minimum: float) -> Interval:
    margin = compute_group_margin(variance)
    return Interval(*np.clip(variance.centre + np.array([0, -margin, margin]), minimum, 1).tolist())


def _score_group(
    name: str, members: Sequence[str], sample: PairedSample, records: Records
) -> Iterator[Score | Contrast]:
    """A group has a verdict if all its members have it, and its interval excludes the reference value."""
    scores = [score for score in records.scores if score.subject in members]
    chance, baseline = np.mean([(score.chance, score.baseline) for score in scores], axis=0).tolist()
    minimum = 0 if scores[0].measure in ("accuracy", "shape_bias", "triplet_agreement") else -1
    estimate = _compute_interval(sample.estimate_mean(members), minimum)
    yield (group := replace(scores[0], subject=name, estimate=estimate, chance=chance, baseline=baseline))
    references = {
        Reference.CHANCE: chance,
        Reference.BASELINE: baseline,
        Reference.PEOPLE: group.people.value,
    }
    for kind, reference in references.items():
        if None in (verdicts := {records.get_verdict(score, kind) for score in scores}):
            continue
        verdict = Verdict.HIGHER if estimate.value > reference else Verdict.LOWER
        is_shown = verdicts == {verdict} and (estimate.low > reference or estimate.high < reference)
        yield Contrast(
            measure=group.measure,
            subject=name,
            dataset=group.dataset,
            kind=kind,
            verdict=verdict if is_shown else Verdict.UNDECIDED,
        )
