"""Agreement among people, between each model and people, and differences between models."""

from dataclasses import dataclass, replace
from itertools import combinations
from math import comb

import numpy as np
import pandas as pd
from scipy import special

from dissonance.lenses.judgments.analysis.experiment import Experiment
from dissonance.lenses.judgments.analysis.verdicts import add_ranks
from dissonance.lenses.judgments.measures import MEASURES, PairedAnswers
from dissonance.lenses.judgments.measures.answers import Answers, Pairs, compute_residuals
from dissonance.lenses.judgments.measures.bootstrap import (
    PeopleAgreement,
    TrialBootstrap,
    compute_pooling_weight,
    score_totals,
)
from dissonance.stats.accuracy import (
    compute_difference_variance,
    compute_mcnemar_p,
    compute_wilson_interval,
    estimate_paired_difference,
)
from dissonance.stats.bootstrap import Estimate, average_estimates
from dissonance.stats.clusters import adjust_p_value
from dissonance.stats.inference import compute_ratio

ByCondition = dict[int, Estimate]


@dataclass(frozen=True)
class ModelAgreement:
    """The estimates of one model that are averaged over experiments."""

    kappa: Estimate
    people_kappa: Estimate
    """People's κ with each other on the stimuli that the model saw."""
    stimuli: bytes
    """Equal for two models that share the same stimuli with people."""


@dataclass(frozen=True, eq=False)
class Agreement:
    """One experiment's rows of the result tables with the same names."""

    people: pd.DataFrame
    models: pd.DataFrame
    conditions: pd.DataFrame
    comparisons: pd.DataFrame
    people_kappa: Estimate
    by_model: dict[str, ModelAgreement]
    n_pairs: int
    """An upper bound on the number of pairs of people at `min_shared_count`."""


def compute_accuracy_columns(answers: Answers, inflation: np.ndarray | float = 1) -> pd.DataFrame:
    """Each observer's items and accuracy, with Wilson's interval for `inflation` times the variance.

    The design effect of clustered items is applied as well.
    """
    right, items = (matrix.astype(float).sum(axis=1) for matrix in (answers.right, answers.seen))
    inflation = inflation * answers.compute_design_effects(
        compute_residuals([answers.right, answers.seen], compute_ratio)
    )
    low, high = compute_wilson_interval(right / inflation, items / inflation)
    columns = {"accuracy": compute_ratio(right, items), "accuracy_low": low, "accuracy_high": high}
    return pd.DataFrame({"items": np.rint(items).astype(int), **columns})


def analyse_agreement(experiment: Experiment, bootstrap: TrialBootstrap) -> Agreement:
    answers, people = experiment.answers, experiment.people
    people_agreements = estimate_people_kappas(answers, people, bootstrap)
    people_kappas = get_estimates(people_agreements)
    model_kappas = {
        name: estimate_model_kappas(answers, index, people, bootstrap)
        for name, index in experiment.models.items()
    }
    viewer_counts = answers.seen[people].sum(axis=0)
    seen_by_people, seen_by_several = viewer_counts > 0, viewer_counts > 1.5
    ceilings = {seen_by_people.tobytes(): people_kappas}
    accuracies = compute_accuracy_columns(answers).to_dict("records")
    comparable = answers.select_stimuli(np.flatnonzero(seen_by_people)) if len(people) else answers
    shared_accuracies = compute_accuracy_columns(comparable).drop(columns="items").add_prefix("shared_")
    rows, by_model = [], {}
    for name, index in experiment.models.items():
        shared = seen_by_people & (answers.seen[[index]].sum(axis=0) > 0)
        # The gap leaves out stimuli that one person saw, since they have no part in the ceiling.
        stimuli, paired = shared.tobytes(), shared & seen_by_several
        paired_answers = answers.select_stimuli(np.flatnonzero(paired))
        if paired.tobytes() not in ceilings:
            ceilings[paired.tobytes()] = get_estimates(
                estimate_people_kappas(paired_answers, people, bootstrap)
            )
        kappas, ceiling = model_kappas[name], ceilings[paired.tobytes()]
        paired_kappas = (
            kappas
            if (paired == shared).all()
            else estimate_model_kappas(paired_answers, index, people, bootstrap)
        )
        kappa, gap = (
            average_estimates(list(kappas.values())),
            _average_difference(paired_kappas, ceiling).correct_skew(),
        )
        by_model[name] = ModelAgreement(
            kappa, average_estimates([ceiling[c] for c in kappas if c in ceiling]), stimuli
        )
        rows.append(
            {"model": name, **accuracies[index], "shared_items": np.count_nonzero(shared)}
            | {**kappa.to_row("kappa"), "kappa_p": kappa.p, "people_kappa": by_model[name].people_kappa.value}
            | {**gap.to_row("gap", -2, 2), "gap_p": gap.p}
            | {"kappa_spreads": [kappa.variances], "gap_spreads": [gap.variances]}
            | _estimate_pooled_measures(experiment, bootstrap, _pair_with_people(index, people))
            | shared_accuracies.iloc[index].to_dict()
        )
    return Agreement(
        people=_build_people_table(experiment, bootstrap, people_agreements),
        models=add_ranks(pd.DataFrame(rows), [model.stimuli for model in by_model.values()]),
        conditions=_build_condition_table(experiment, bootstrap, people_kappas, model_kappas),
        comparisons=_compare_models(experiment, bootstrap, model_kappas),
        people_kappa=average_estimates(list(people_kappas.values())),
        by_model=by_model,
        n_pairs=min(sum(result.n_pairs for result in people_agreements.values()), comb(len(people), 2)),
    )


def estimate_proportion(answers: Answers, people: np.ndarray, bootstrap: TrialBootstrap) -> dict[str, float]:
    """Estimate the pooled accuracy of `people`, as the column `accuracy` with its interval."""
    if len(people := people[answers.seen[people].sum(axis=1) > 0]) == 1:
        return (
            compute_accuracy_columns(answers.select_observers(people))
            .drop(columns="items")
            .to_dict("records")[0]
        )
    estimate = bootstrap.estimate_accuracy(answers, people)
    row, (value, _, high) = estimate.to_row("accuracy", 0), estimate.to_row("", -np.inf, np.inf).values()
    if answers.clusters is None and not np.isnan(high):
        return row
    low, high = compute_proportion_limits(value, high - value, estimate.n_items)
    return row | {"accuracy_low": low, "accuracy_high": high}


def compute_proportion_limits(value: float, margin: float, item_count: int) -> tuple[float, float]:
    """Wilson's interval at the effective sample size of a symmetric 95% `margin` (Korn and Graubard 1998).

    `margin` is NaN where the bootstrap variance is 0, as at `value == 1`. The size is then `item_count`.
    """
    size = item_count if np.isnan(margin) else value * (1 - value) * (special.ndtri(0.975) / margin) ** 2
    low, high = compute_wilson_interval(np.array(value * size), np.array(size))
    return float(low), float(high)


def _pair_with_people(model: int, people: np.ndarray) -> Pairs:
    return np.full(len(people), model), people


def _drop_undefined(estimates: ByCondition) -> ByCondition:
    return {condition: estimate for condition, estimate in estimates.items() if not np.isnan(estimate.value)}


def _average_difference(first: ByCondition, second: ByCondition) -> Estimate:
    return average_estimates(
        [first[condition] - second[condition] for condition in first if condition in second]
    )


def estimate_model_kappas(
    answers: Answers, model: int, people: np.ndarray, bootstrap: TrialBootstrap
) -> ByCondition:
    conditions = answers.by_condition.items()
    return _drop_undefined(
        {
            c: bootstrap.estimate_model_kappa(condition_answers, model, people)
            for c, condition_answers in conditions
        }
    )


def estimate_people_kappas(
    answers: Answers, people: np.ndarray, bootstrap: TrialBootstrap
) -> dict[int, PeopleAgreement]:
    conditions = answers.by_condition if len(people) else {}
    return {
        c: bootstrap.estimate_people_kappa(condition_answers, people, 1 / len(conditions))
        for c, condition_answers in conditions.items()
    }


def get_estimates(people_agreements: dict[int, PeopleAgreement]) -> ByCondition:
    return _drop_undefined({condition: result.estimate for condition, result in people_agreements.items()})


def _estimate_pooled_measures(
    experiment: Experiment, bootstrap: TrialBootstrap, pairs: Pairs, sampled_from: np.ndarray | None = None
) -> dict[str, float]:
    """Estimate `MEASURES` for `pairs`. With `sampled_from`, the value uses all pairs of those observers."""
    answers, mistakes = experiment.answers, experiment.mistakes
    columns: dict[str, float] = {}
    for measure in MEASURES:
        counts = measure.counts(PairedAnswers(answers, mistakes, pairs))
        estimate = bootstrap.estimate_pooled(counts, measure.score, answers, pairs)
        if sampled_from is not None:
            counts = measure.counts(
                PairedAnswers(answers.select_observers(sampled_from), mistakes.select_observers(sampled_from))
            )
            estimate = replace(estimate, value=score_totals(counts, measure.score))
        columns |= estimate.to_row(measure.name, *measure.bounds)
    return columns


def _build_people_table(
    experiment: Experiment, bootstrap: TrialBootstrap, people_agreements: dict[int, PeopleAgreement]
) -> pd.DataFrame:
    if not people_agreements:
        return pd.DataFrame()
    answers, people, results = experiment.answers, experiment.people, people_agreements.values()
    overlap = compute_ratio(np.sum([r.shared_items for r in results]), np.sum([r.n_pairs for r in results]))
    weights = [
        compute_pooling_weight(condition_answers.select_observers(people))
        for condition_answers in answers.by_condition.values()
    ]
    sample = max((result.sample for result in results), key=lambda pairs: len(pairs[0]))
    row = (
        {"people": len(people), "items": np.count_nonzero(answers.seen[people].sum(axis=0))}
        | estimate_proportion(answers, people, bootstrap)
        | average_estimates(list(get_estimates(people_agreements).values())).to_row("kappa")
        | _estimate_pooled_measures(experiment, bootstrap, sample, people)
        | {"shared_items": float(overlap), "pooling_weight": float(np.mean(weights))}
    )
    return pd.DataFrame([row])


def _build_condition_table(
    experiment: Experiment,
    bootstrap: TrialBootstrap,
    people_kappas: ByCondition,
    model_kappas: dict[str, ByCondition],
) -> pd.DataFrame:
    rows, undefined = [], average_estimates([])
    for index, condition_answers in experiment.answers.by_condition.items():
        condition = {"condition": experiment.conditions[index]}
        accuracies = compute_accuracy_columns(condition_answers)
        if accuracies["items"][experiment.people].any():
            items = np.count_nonzero(condition_answers.seen[experiment.people].sum(axis=0))
            rows.append(
                condition
                | {"observer": "people", "kind": "human", "items": items}
                | estimate_proportion(condition_answers, experiment.people, bootstrap)
                | people_kappas.get(index, undefined).to_row("kappa")
            )
        for name, accuracy in zip(
            experiment.models, accuracies.head(len(model_kappas)).to_dict("records"), strict=True
        ):
            if accuracy["items"]:
                kappa = model_kappas[name].get(index, undefined).to_row("kappa")
                rows.append(condition | {"observer": name, "kind": "model"} | accuracy | kappa)
    table, manipulations = pd.DataFrame(rows), pd.Series(experiment.manipulations, experiment.conditions)
    return table.assign(manipulation=table["condition"].map(manipulations))


def _compare_models(
    experiment: Experiment, bootstrap: TrialBootstrap, model_kappas: dict[str, ByCondition]
) -> pd.DataFrame:
    """Compare each pair of models on their shared stimuli."""
    models = experiment.answers.select_observers(np.arange(len(model_kappas)))
    right, seen = models.right.toarray(), models.seen.toarray() > 0
    restricted: dict[tuple[int, bytes], ByCondition] = {}

    def get_kappas(name: str, index: int, shared: np.ndarray) -> ByCondition:
        if (shared == seen[index]).all():
            return model_kappas[name]
        if (key := (index, shared.tobytes())) not in restricted:
            part = experiment.answers.select_stimuli(np.flatnonzero(shared))
            restricted[key] = estimate_model_kappas(part, index, experiment.people, bootstrap)
        return restricted[key]

    rows = []
    for (first, a), (second, b) in combinations(experiment.models.items(), 2):
        if (shared := seen[a] & seen[b]).any():
            difference = _average_difference(get_kappas(first, a, shared), get_kappas(second, b, shared))
            differences = (right[a] - right[b])[shared].astype(float)
            residuals = (right[a] - right[b] - differences.mean()) * shared
            (design_effect,) = models.compute_design_effects(residuals[None])
            gap, low, high = estimate_paired_difference(differences, design_effect)
            rows.append(
                {
                    "model_a": first,
                    "model_b": second,
                    "items": len(differences),
                    "differing_items": np.count_nonzero(differences),
                }
                | {**difference.to_row("difference", -2, 2), "p": difference.p}
                | {
                    "accuracy_difference": gap,
                    "accuracy_difference_low": low,
                    "accuracy_difference_high": high,
                }
                | {"accuracy_p": float(adjust_p_value(compute_mcnemar_p(differences), design_effect))}
                | {
                    "spreads": [difference.variances],
                    "accuracy_spreads": [compute_difference_variance(differences, design_effect)],
                }
            )
    return pd.DataFrame(rows)
