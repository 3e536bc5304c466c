"""Compute the lens's result tables from tidy trials."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from dissonance.errors import format_list
from dissonance.lenses.judgments.analysis.agreement import (
    Agreement,
    analyse_agreement,
    compute_accuracy_columns,
)
from dissonance.lenses.judgments.analysis.experiment import Experiment, encode_experiment
from dissonance.lenses.judgments.analysis.experts import analyse_experts, build_skill_columns
from dissonance.lenses.judgments.analysis.groups import add_group_verdicts, analyse_groups
from dissonance.lenses.judgments.analysis.ordering import Order
from dissonance.lenses.judgments.analysis.shape_bias import analyse_shape_bias
from dissonance.lenses.judgments.analysis.trials import validate_sizes
from dissonance.lenses.judgments.analysis.verdicts import (
    TESTS,
    add_ranks,
    add_verdicts,
    build_records,
    compute_constant_answer_kappa,
)
from dissonance.lenses.judgments.measures import MEASURES
from dissonance.lenses.judgments.measures.bootstrap import TrialBootstrap
from dissonance.lenses.judgments.measures.pairs import build_pair_table
from dissonance.progress import Progress, ignore_progress
from dissonance.stats.bootstrap import Estimate, average_estimates
from dissonance.stats.inference import create_rng
from dissonance.stats.records import Records

MAX_LISTED_PAIRS, LISTED_PEOPLE = 4_000_000, 2_500
"""Above `MAX_LISTED_PAIRS`, shared equally by the experiments, `pairs` has a sample of `LISTED_PEOPLE`."""


@dataclass(frozen=True, repr=False, eq=False)
class JudgmentTables:
    """The result tables, documented in `Judgments`."""

    experiments: pd.DataFrame
    people: pd.DataFrame
    models: pd.DataFrame
    conditions: pd.DataFrame
    comparisons: pd.DataFrame
    groups: pd.DataFrame
    group_comparisons: pd.DataFrame
    group_consistency: pd.DataFrame
    accuracy: pd.DataFrame
    similarity: pd.DataFrame
    leanings: pd.DataFrame
    shape_bias: pd.DataFrame
    shape_bias_by_class: pd.DataFrame
    observers: pd.DataFrame
    pairs: pd.DataFrame
    items: pd.DataFrame
    disagreements: pd.DataFrame
    overall: pd.DataFrame
    kappa_baselines: dict[str, float]

    @cached_property
    def records(self) -> Records:
        """Each model's `accuracy`, `kappa` and `shape_bias`, with their tests, for each experiment."""
        return build_records(vars(self), self.kappa_baselines)


def compute_tables(
    trials: pd.DataFrame,
    resamples: int,
    seed: int,
    progress: Progress = ignore_progress,
    all_trials: pd.DataFrame | None = None,
    order: Order = (),
) -> JudgmentTables:
    """If `trials` is a subset of `all_trials`, the classes are taken from `all_trials`."""
    validate_sizes(trials, resamples)
    experiments = [
        encode_experiment(
            str(name),
            rows,
            None if all_trials is None else all_trials[all_trials["experiment"] == name],
            order,
        )
        for name, rows in trials.groupby("experiment")
    ]
    parts, agreements = [], []
    for index, experiment in enumerate(experiments):
        progress("Analysing", index, len(experiments))
        is_person = (experiment.observers["kind"] == "human").to_numpy()
        bootstrap = TrialBootstrap(
            experiment.answers.item.max() + 1, is_person, resamples, seed, experiment.name
        )
        agreements.append(analyse_agreement(experiment, bootstrap))
        progress("Analysing", index + 0.3, len(experiments))
        parts.append(_build_experiment_tables(experiment, agreements[-1], bootstrap, 1 / len(experiments)))
        for table in parts[-1].values():
            table.insert(0, "experiment", experiment.name)
    tables = {"overall": _average_experiments(agreements)}
    for name in parts[0]:
        filled = [part[name] for part in parts if len(part[name])] or [parts[0][name]]
        tables[name] = pd.concat(filled, ignore_index=True)
        add_verdicts(tables[name], TESTS.get(name, ()))
    add_group_verdicts(tables["group_comparisons"])
    progress("Analysing", len(experiments), len(experiments))
    baselines = {experiment.name: compute_constant_answer_kappa(experiment) for experiment in experiments}
    return JudgmentTables(**tables, kappa_baselines=baselines)


def _build_experiment_tables(
    experiment: Experiment, agreement: Agreement, bootstrap: TrialBootstrap, share: float
) -> dict[str, pd.DataFrame]:
    """`share` is this experiment's fraction of `MAX_LISTED_PAIRS`."""
    resamples, seed = bootstrap.resamples, bootstrap.seed
    experts, groups = analyse_experts(experiment, resamples, seed), analyse_groups(experiment, bootstrap)
    observers = experiment.observers.join(compute_accuracy_columns(experiment.answers))
    listed = _sample_listed_observers(experiment, agreement.n_pairs, share, seed)
    model_rows = (
        observers[observers["kind"] == "model"].rename(columns={"observer": "method"}).assign(grouping="")
    )
    viewers = experiment.answers.seen[experiment.people].sum(axis=0)
    items = build_item_table(experiment, experts.votes)
    bias, comparisons = analyse_shape_bias(experiment, bootstrap), agreement.comparisons
    if len(bias.differences) and len(comparisons):
        comparisons = comparisons.merge(bias.differences, how="left", on=["model_a", "model_b"])
    return {
        "experiments": _count_sizes(experiment, len(listed) - len(experiment.models)),
        "people": agreement.people.assign(**build_skill_columns(experts.skill, int((viewers > 1.5).sum()))),
        "models": agreement.models,
        "conditions": agreement.conditions,
        "comparisons": comparisons,
        "groups": groups.scores,
        "group_comparisons": groups.comparisons,
        "group_consistency": groups.consistency,
        "accuracy": pd.DataFrame([*experts.accuracy, *model_rows.to_dict("records")]),
        "similarity": pd.DataFrame(experts.similarity),
        "leanings": pd.DataFrame(experts.leanings),
        "observers": observers.assign(group=[experts.membership.get(index, "") for index in observers.index]),
        "pairs": _build_named_pairs(experiment, listed, resamples, seed),
        "items": items,
        "disagreements": find_disagreements(experiment, items, seed),
        "shape_bias": pd.concat([bias.by_observer, groups.shape_bias], ignore_index=True),
        "shape_bias_by_class": bias.by_class,
    }


def _sample_listed_observers(experiment: Experiment, n_pairs: int, share: float, seed: int) -> np.ndarray:
    indices = np.arange(len(experiment.observers))
    if n_pairs <= MAX_LISTED_PAIRS * share:
        return indices
    sample = create_rng(seed, "listed").choice(
        experiment.people, int(LISTED_PEOPLE * share**0.5), replace=False
    )
    return np.concatenate([indices[: len(experiment.models)], np.sort(sample)])


def _build_named_pairs(experiment: Experiment, listed: np.ndarray, resamples: int, seed: int) -> pd.DataFrame:
    pairs = build_pair_table(
        experiment.answers.select_observers(listed),
        experiment.mistakes.select_observers(listed),
        resamples,
        seed,
    )
    for index, side in enumerate(("a", "b")):
        names = pd.Categorical.from_codes(listed[pairs.pop(side)], experiment.observers["observer"])
        pairs.insert(index, f"observer_{side}", names)
    return pairs


def _count_sizes(experiment: Experiment, people_in_pairs: int) -> pd.DataFrame:
    answers = pd.Series(experiment.labels[experiment.trials["answer"]], dtype=object)
    others = answers[~answers.isin(["", *experiment.truths])]
    n_classes = max(len(experiment.classes), 2)
    sizes = {
        "people": len(experiment.people),
        "people_in_pairs": people_in_pairs,
        "models": len(experiment.models),
        "items": len(experiment.stimuli),
        "conditions": len(experiment.conditions),
        "trials": len(experiment.trials),
        "repeats": len(experiment.trials) - experiment.answers.seen.nnz,
        "unanswered": int((answers == "").sum()),
        "other_answers": len(others),
        "commonest_other_answers": format_list(others.value_counts().index, 5),
        "classes": n_classes,
        "chance_accuracy": 1 / n_classes,
    }
    return pd.DataFrame(
        [sizes | {f"chance_{measure.name}": measure.chance(n_classes) for measure in MEASURES}]
    )


def _average_experiments(agreements: list[Agreement]) -> pd.DataFrame:
    def build_row(
        name: str, kind: str, kappas: list[Estimate], ceilings: list[Estimate]
    ) -> dict[str, object]:
        identifiers = {"observer": name, "kind": kind, "experiments": len(kappas)}
        return (
            identifiers
            | average_estimates(kappas).to_row("kappa")
            | {"people_kappa": average_estimates(ceilings).value}
        )

    defined = [
        agreement.people_kappa for agreement in agreements if not np.isnan(agreement.people_kappa.value)
    ]
    rows = [build_row("people", "human", defined, defined)]
    stimuli: list[Hashable] = ["people"]
    for name in dict.fromkeys(name for agreement in agreements for name in agreement.by_model):
        by_experiment = {
            index: agreement.by_model[name]
            for index, agreement in enumerate(agreements)
            if name in agreement.by_model
        }
        by_experiment = {
            index: model for index, model in by_experiment.items() if not np.isnan(model.kappa.value)
        }
        models = by_experiment.values()
        rows.append(build_row(name, "model", [m.kappa for m in models], [m.people_kappa for m in models]))
        stimuli.append(tuple((index, model.stimuli) for index, model in by_experiment.items()))
    return add_ranks(pd.DataFrame(rows), stimuli)


MODEL_WRONG, MODEL_RIGHT = "model wrong", "model right"
TIE_SEPARATOR = " | "


def build_item_table(experiment: Experiment, votes: dict[str, pd.Series]) -> pd.DataFrame:
    """Tabulate count, accuracy and modal answer by stimulus. `gap` is people's accuracy minus the models'."""
    table, trials = experiment.stimuli.copy(), experiment.trials
    is_model = trials["observer"] < len(experiment.models)
    for side, rows in (("people", trials[~is_model]), ("models", trials[is_model])):
        sums = rows.groupby("stimulus")[["weight", "right"]].sum().reindex(table.index)
        table[side] = np.rint(sums["weight"].fillna(0)).astype(int)
        table[f"{side}_accuracy"] = sums["right"] / sums["weight"]
        table[f"{side}_answer"] = _find_commonest_answers(experiment, rows)
    table["gap"] = table["people_accuracy"] - table["models_accuracy"]
    for group in ("experts", "non-experts"):
        table[f"{group.replace('-', '_')}_answer"] = pd.Series(votes.get(group), dtype=str)
    return table


def find_disagreements(experiment: Experiment, items: pd.DataFrame, seed: int) -> pd.DataFrame:
    """For each model, the items that it gets wrong and most people right, and the reverse.

    Each model and `direction` is sorted by descending absolute `gap` (people's accuracy minus the model's).
    Ties are shuffled, so that the first rows are not biased towards a class.
    """
    columns = ["condition", "item", "truth", "people", "people_accuracy", "people_answer"]
    shuffled = items[columns].sample(frac=1, random_state=create_rng(seed, "ties"))
    trials, parts = experiment.trials[experiment.trials["observer"] < len(experiment.models)], []
    for name, index in experiment.models.items():
        model_trials = trials[trials["observer"] == index]
        table = shuffled.assign(
            model_accuracy=model_trials.groupby("stimulus")["right"].sum(),
            model_answer=_find_commonest_answers(experiment, model_trials),
        )
        table["gap"] = (table["people_accuracy"] - table["model_accuracy"]).round(9)
        people, model = table["people_accuracy"], table["model_accuracy"]
        directions = {
            MODEL_WRONG: (people > 0.5) & (model < 0.5),
            MODEL_RIGHT: (people < 0.5) & (model > 0.5),
        }
        for direction, mask in directions.items():
            part = table[mask].sort_values("gap", key=abs, ascending=False, kind="stable")
            parts.append(part.assign(model=name, direction=direction)[["model", "direction", *table]])
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def _find_commonest_answers(experiment: Experiment, trials: pd.DataFrame) -> pd.Series:
    """By stimulus, every answer that ties for most, joined by `TIE_SEPARATOR`. No answer is empty text."""
    counts = trials.groupby(["stimulus", "answer"])["weight"].sum().round(6)
    modes = counts[counts == counts.groupby("stimulus").transform("max")].reset_index()
    texts = pd.Series(experiment.labels[modes["answer"]] + TIE_SEPARATOR, modes["stimulus"], dtype=object)
    return texts.groupby("stimulus").sum().astype(str).str.removesuffix(TIE_SEPARATOR)
