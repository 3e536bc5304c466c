"""Score and test models on objects that are each shown in every condition."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd

from dissonance.lenses.judgments.measures.conditions import CrossedDesign
from dissonance.stats.accuracy import compute_wilson_interval
from dissonance.stats.bootstrap import Estimate
from dissonance.stats.inference import Verdict, adjust_holm, assign_verdicts
from dissonance.stats.records import Contrast, Interval, Records, Reference, Score

RESAMPLES, SEED = 1000, 0


def score_conditions(
    trials: pd.DataFrame,
    items: pd.DataFrame,
    answers: Mapping[str, Mapping[str, str]],
    baselines: Mapping[str, Mapping[str, str]],
) -> tuple[Records, pd.DataFrame]:
    """Return the records of accuracy and κ, and a table of each observer's accuracy in each condition.

    `trials` has people's `observer`, `item` and `correct`. `items` is indexed by item, and has a `truth` for
    every pair of `condition` and `object`. `answers` and `baselines` have a class for each item, by name.
    """
    items = items.sort_values(["condition", "object"])
    conditions, classes = items["condition"].unique(), items["truth"].unique()
    cells = trials.groupby(["item", "observer"])["correct"].mean().unstack().reindex(items.index)
    design = CrossedDesign(
        cells.to_numpy(float).reshape(len(conditions), -1, cells.shape[1]), RESAMPLES, SEED
    )

    def score_responses(responses: Mapping[str, str]) -> np.ndarray:
        return (items.index.map(dict(responses)) == items["truth"].to_numpy()).reshape(len(conditions), -1)

    models = {name: score_responses(responses) for name, responses in answers.items()}
    candidates = [(name, score_responses(responses)) for name, responses in baselines.items()]
    candidates += [
        ("a constant answer", score_responses(dict.fromkeys(items.index, name))) for name in classes
    ]
    records = Records()
    for measure, estimate, chance, minimum in (
        ("accuracy", lambda model: design.estimate_accuracies(model)[-1], 1 / len(classes), 0),
        ("kappa", design.estimate_kappa, 0, -1),
    ):
        estimates, people = {name: estimate(model) for name, model in models.items()}, estimate(None)
        baseline_name, baseline = max(
            ((name, estimate(candidate)) for name, candidate in candidates), key=lambda pair: pair[1].value
        )
        records += Records.from_iterable(
            Score(
                measure=measure,
                subject=name,
                estimate=_get_interval(value, minimum),
                item_count=items["object"].nunique(),
                chance=chance,
                baseline=baseline.value,
                baseline_name=baseline_name,
                people=_get_interval(people, minimum),
            )
            for name, value in estimates.items()
        )
        families = {
            Reference.CHANCE: {
                (name, ""): replace(e, value=e.value - chance) for name, e in estimates.items()
            },
            Reference.BASELINE: {(name, ""): e - baseline for name, e in estimates.items()},
            Reference.PEOPLE: {(name, ""): e - people for name, e in estimates.items()},
            Reference.MODEL: {(a, b): estimates[a] - estimates[b] for a, b in combinations(estimates, 2)},
        }
        for kind, differences in families.items():
            records += _test_differences(measure, kind, differences)
    rows = [("people", *_get_interval(accuracy, 0)) for accuracy in design.estimate_accuracies()[:-1]]
    for name, model in models.items():  # Unlike the bootstrap's, Wilson's interval is defined at accuracy 1.
        limits = compute_wilson_interval(model.sum(axis=1), np.array(model.shape[1]))
        rows += [(name, *values) for values in zip(model.mean(axis=1), *limits, strict=True)]
    accuracies = pd.DataFrame(rows, columns=["observer", "accuracy", "accuracy_low", "accuracy_high"])
    return records, accuracies.assign(condition=np.tile(conditions, len(models) + 1))


def _get_interval(estimate: Estimate, minimum: float = -1) -> Interval:
    return Interval(*estimate.to_row("value", minimum).values())


def _test_differences(
    measure: str, kind: Reference, differences: Mapping[tuple[str, str], Estimate]
) -> Records:
    """Test `differences`, keyed by subject and reference, with Holm's correction over all of them."""
    p_values = adjust_holm(np.array([difference.p for difference in differences.values()]))
    verdicts = assign_verdicts(np.array([difference.value for difference in differences.values()]), p_values)
    return Records.from_iterable(
        Contrast(
            measure=measure,
            subject=subject,
            kind=kind,
            reference=reference,
            verdict=Verdict(verdict),
            difference=_get_interval(difference),
            p=difference.p,
            p_holm=p_holm,
        )
        for ((subject, reference), difference), p_holm, verdict in zip(
            differences.items(), p_values, verdicts, strict=True
        )
    )
