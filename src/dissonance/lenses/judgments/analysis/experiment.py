"""One experiment's trials as integer codes and sparse matrices, independent of row order."""

from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from dissonance.lenses.judgments.analysis.ordering import Order, arrange_levels
from dissonance.lenses.judgments.measures.answers import NO_ANSWER, Answers, Mistakes
from dissonance.stats.clusters import Clusters


class Group(NamedTuple):
    name: str
    kind: str
    members: np.ndarray
    """Row indices of `Experiment.observers`."""


@dataclass(frozen=True, eq=False)
class Experiment:
    name: str
    observers: pd.DataFrame
    """observer and kind, models first."""
    stimuli: pd.DataFrame
    """condition, item and truth."""
    conditions: list[str]
    manipulations: list[int]
    """For each of `conditions`, the number of the series that it is a level of."""
    groups: list[Group]
    labels: np.ndarray
    """The text of each answer; the last, at `NO_ANSWER`, is empty."""
    classes: list[str]
    """The response options."""
    truths: list[str]
    """The classes that are some item's truth."""
    trials: pd.DataFrame
    """observer, stimulus, item, set and answer as numbers, with weight and right."""
    answers: Answers
    mistakes: Mistakes

    @property
    def people(self) -> np.ndarray:
        return np.flatnonzero(self.observers["kind"] == "human")

    @property
    def models(self) -> dict[str, int]:
        return {
            name: index
            for index, name in enumerate(self.observers["observer"][self.observers["kind"] == "model"])
        }

    @property
    def human_trials(self) -> pd.DataFrame:
        return self.trials[self.trials["observer"] >= len(self.models)]

    def build_answers(self, trials: pd.DataFrame, n_observers: int) -> Answers:
        """Build `Answers` on the same stimuli from other `trials`, such as group votes."""
        return _build_answers(
            trials, n_observers, self.answers.condition, self.answers.item, self.answers.clusters
        )


def infer_task_classes(trials: pd.DataFrame) -> list[str]:
    """List every truth, and every other response that is at least 1% of people's responses."""
    shares = trials["response"][(trials["kind"] == "human") & (trials["response"] != "")].value_counts(
        normalize=True
    )
    return sorted({*trials["truth"].unique(), *shares.index[shares >= 0.01]})


def encode_experiment(
    name: str, trials: pd.DataFrame, all_trials: pd.DataFrame | None = None, order: Order = ()
) -> Experiment:
    """If `trials` is a subset of `all_trials`, the classes are taken from `all_trials`."""
    all_trials = trials if all_trials is None else all_trials
    by_observer = trials.assign(person=trials["kind"] == "human").groupby(["person", "observer"])
    observers = by_observer["kind"].first().reset_index()[["observer", "kind"]]
    series = arrange_levels(list(trials["condition"].unique()), order)
    conditions = list(chain(*series))
    by_stimulus = trials.groupby(["condition", "item"])
    stimuli = by_stimulus["truth"].first().reset_index()
    labels = pd.Index(sorted({*trials["truth"].unique(), *trials["response"].unique()} - {""}))
    condition, item = (
        pd.Index(conditions).get_indexer(stimuli["condition"]),
        pd.factorize(stimuli["item"], sort=True)[0],
    )
    coded = pd.DataFrame(
        {
            "observer": by_observer.ngroup(),
            "stimulus": by_stimulus.ngroup(),
            "answer": labels.get_indexer(trials["response"]),
            "set": pd.factorize(trials["set"], sort=True)[0],
        }
    ).sort_values(["observer", "stimulus", "answer", "set"], ignore_index=True)
    coded["item"] = item[coded["stimulus"]]
    coded["weight"] = 1 / coded.groupby(["observer", "stimulus"])["item"].transform("size")
    coded["right"] = coded["weight"] * (
        coded["answer"] == labels.get_indexer(stimuli["truth"])[coded["stimulus"]]
    )
    classes = infer_task_classes(all_trials)
    clusters = find_clusters(parse_cues(stimuli.iloc[np.unique(item, return_index=True)[1]], classes))
    return Experiment(
        name=name,
        observers=observers,
        stimuli=stimuli,
        conditions=conditions,
        manipulations=[number for number, levels in enumerate(series, 1) for _ in levels],
        groups=_list_groups(observers, by_observer["group"].first(), order) if "group" in trials else [],
        labels=np.array([*labels, ""], object),
        classes=classes,
        truths=sorted(all_trials["truth"].unique()),
        trials=coded,
        answers=_build_answers(coded, len(observers), condition, item, clusters),
        mistakes=_build_mistakes(coded, len(observers), len(stimuli)),
    )


def _list_groups(observers: pd.DataFrame, names: pd.Series, order: Order) -> list[Group]:
    """List the groups of people, then of models, except a single model and a group of all the people."""
    groups = []
    for kind in ("human", "model"):
        is_kind = (observers["kind"] == kind).to_numpy()
        for name in chain(*arrange_levels({*names[is_kind]} - {""}, order)):
            members = np.flatnonzero(is_kind & (names.to_numpy() == name))
            if len(members) < is_kind.sum() if kind == "human" else len(members) > 1:
                groups.append(Group(name, kind, members))
    return groups


def _build_matrix(
    values: pd.Series, rows: pd.Series, columns: pd.Series, shape: tuple[int, int]
) -> csr_array:
    matrix = csr_array(
        (values.to_numpy(np.float32), (rows.to_numpy(np.int32), columns.to_numpy(np.int32))), shape
    )
    matrix.eliminate_zeros()
    return matrix


def _build_answers(
    trials: pd.DataFrame, n_observers: int, condition: np.ndarray, item: np.ndarray, clusters: Clusters | None
) -> Answers:
    right, wrong = (
        _build_matrix(weights, trials["observer"], trials["stimulus"], (n_observers, len(item)))
        for weights in (trials["right"], trials["weight"] - trials["right"])
    )
    return Answers(right, wrong, condition, item, clusters)


def _build_mistakes(trials: pd.DataFrame, n_observers: int, n_stimuli: int) -> Mistakes:
    wrong = trials[(trials["right"] == 0) & (trials["answer"] != NO_ANSWER)]
    by_mistake = wrong.groupby(["stimulus", "answer"])
    stimulus = by_mistake["stimulus"].first().reset_index(drop=True)
    return Mistakes(
        _build_matrix(wrong["weight"], wrong["observer"], by_mistake.ngroup(), (n_observers, len(stimulus))),
        _build_matrix(stimulus * 0 + 1, stimulus.index.to_series(), stimulus, (len(stimulus), n_stimuli)),
    )


_CUE_CONFLICT = (
    r"(?:^|[/\\])(?P<shape_image>(?P<shape>[^\W\d_]+)\d+)-"
    r"(?P<texture_image>(?P<texture>[^\W\d_]+)\d+)(?:\.\w+)?$"
)
"""As in cat7-elephant2.png: a cat's shape, an elephant's texture."""


def parse_cues(stimuli: pd.DataFrame, classes: list[str]) -> pd.DataFrame:
    """Each stimulus's shape, texture and their source images; NaN if it is not named as a cue conflict."""
    cues = stimuli["item"].str.casefold().str.extract(_CUE_CONFLICT)
    has_true_shape = cues["shape"] == stimuli["truth"].str.casefold()
    has_class_texture = cues["texture"].isin([name.casefold() for name in classes])
    # Names that match the pattern by coincidence mostly start with something other than the truth.
    is_cue_set = 2 * has_true_shape.sum() > cues["shape"].count() and has_class_texture.any()
    return cues.where(has_true_shape & is_cue_set)


def find_clusters(cues: pd.DataFrame) -> Clusters | None:
    """Group rows by source image. A row without cues is a cluster of its own; None if no row has cues."""
    if cues["shape"].isna().all():
        return None
    codes = (pd.factorize(cues[column])[0] for column in ("shape_image", "texture_image"))
    return Clusters(*(np.where(code < 0, code.max() + np.cumsum(code < 0), code) for code in codes))
