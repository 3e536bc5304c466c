"""Robustness checks, multiple-comparison corrections, and the conversion of result tables to records."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dissonance.lenses.segments.measures import MEASURES
from dissonance.stats.bootstrap import Estimate
from dissonance.stats.inference import SIGNIFICANCE_LEVEL, Verdict, adjust_holm
from dissonance.stats.power import PowerEstimate, compute_power_columns
from dissonance.stats.records import Contrast, Interval, Reference, Score

CANNOT_TELL = "cannot tell"
"""The value of a CSV column such as `closer` or `quicker` where the test is not significant."""
MODELS, PERSON, PERMUTED, SHUFFLED = "models", "held-out person", "random floor", "shuffled"
"""Values of the column `against` in `comparisons.csv`."""
BASELINES = {"shuffled": SHUFFLED, "centre": "centre floor", "largest": "largest first"}
"""Maps each baseline's column in `measures.csv` to its value of `against`."""
BASELINE_NAMES = {"shuffled": "shuffled", "centre": "centre first", "largest": "largest first"}
"""Maps each baseline's column to its `Score.baseline_name`."""
MAX_RELATIVE_ERROR = 0.5
"""Above this mean relative error, the bias that noise causes in a model's scores cannot be estimated."""
MAX_ERROR_DIFFERENCE = 0.15
"""Models whose mean relative errors differ by more than this are compared on τ alone."""


def compute_checked_p(difference: Estimate, checks: Sequence[Estimate]) -> float:
    """Return the largest p-value of `difference` and `checks`, or 1 if a check has the opposite sign."""
    if any(check.value * difference.value <= 0 for check in checks):
        return 1.0
    return float(np.max([difference.p, *(check.p for check in checks)]))


def adjust_holm_subset(p_values: Sequence[float], other_p_values: Sequence[float]) -> np.ndarray:
    """Apply Holm's correction to `p_values`, in a family that also contains `other_p_values`."""
    return adjust_holm(np.array([*p_values, *other_p_values], float))[: len(p_values)]


def select_winners(pairs: pd.DataFrame, is_a_better: pd.Series, p_holm: pd.Series | np.ndarray) -> pd.Series:
    """Return the better of the columns `a` and `b`, or `CANNOT_TELL` where `p_holm` is not significant."""
    return pairs["a"].where(is_a_better, pairs["b"]).where(p_holm < SIGNIFICANCE_LEVEL, CANNOT_TELL)


def is_a_closer(tests: pd.DataFrame) -> pd.Series:
    return tests["difference"] * [MEASURES[name].direction for name in tests["measure"]] > 0


def correct_comparisons(tests: pd.DataFrame, accuracy_p: Sequence[float]) -> pd.DataFrame:
    """Add `p_holm`, `closer` and the power columns to `tests`, which must have `variances` and `simulated`.

    Each kind of conclusion is one family over all models and sources. τ has separate families, and its family
    of tests between models includes `accuracy_p`.
    """
    kind = tests["against"].replace({BASELINES["largest"]: BASELINES["centre"]})
    is_primary = tests["measure"] == "tau"
    families = [kind, is_primary, tests["simulated"]]
    p_holm = tests["p_checked"].groupby(families).transform(adjust_holm)
    is_criterion = (kind == MODELS) & is_primary & ~tests["simulated"]
    p_holm[is_criterion] = adjust_holm_subset(tests.loc[is_criterion, "p_checked"].tolist(), accuracy_p)
    is_undecided = ~(p_holm < SIGNIFICANCE_LEVEL)
    power = pd.concat(
        compute_power_columns(
            family, is_undecided[family.index], len(accuracy_p) if is_criterion[family.index].any() else 0
        )
        for _, family in tests["variances"].groupby(families)
    )
    tests = tests.assign(p_holm=p_holm, closer=select_winners(tests, is_a_closer(tests), p_holm))
    tests["needs_passes"] = tests.pop("needs_passes") & is_undecided
    # More images do not decide a test that is limited by the estimator's noise.
    return pd.concat([tests, power.loc[tests.index].mask(tests["too_rough"], axis=0)], axis=1)


def read_contrast(
    row: Mapping[str, Any], measure: str, dataset: str, kind: Reference = Reference.MODEL
) -> Contrast:
    """Convert a table row that tests `a` minus `b` to a `Contrast`."""
    verdict = Verdict.TOO_NOISY if row.get("too_rough") else Verdict.UNDECIDED
    if row["p_holm"] < SIGNIFICANCE_LEVEL:
        verdict = Verdict.HIGHER if row["difference"] > 0 else Verdict.LOWER
    return Contrast(
        measure=measure,
        subject=row["a"],
        dataset=dataset,
        kind=kind,
        reference=row["b"] if kind is Reference.MODEL else "",
        verdict=verdict,
        difference=Interval.from_row(row, "difference"),
        p=row.get("p_checked", row.get("p", np.nan)),
        p_holm=row["p_holm"],
        power=PowerEstimate.from_row(row),
    )


def read_agreement_records(
    summary: pd.DataFrame, comparisons: pd.DataFrame, dataset: str, image_count: int
) -> Iterator[Score | Contrast]:
    """Convert one source's tables, as in `measures.csv` and `comparisons.csv`, to records."""
    tests: dict[tuple[str, str], dict[str, dict]] = {}
    for test in comparisons.to_dict("records"):
        if test["against"] == MODELS:
            yield read_contrast(test, test["measure"], dataset)
        else:
            tests.setdefault((test["a"], test["measure"]), {})[test["against"]] = test
    for row in summary.to_dict("records"):
        measure, model_tests = row["measure"], tests[row["model"], row["measure"]]
        direction = MEASURES[measure].direction
        best = max(BASELINES, key=lambda name: np.nan_to_num(direction * row[name], nan=-np.inf))
        yield Score(
            measure=measure,
            subject=row["model"],
            dataset=dataset,
            estimate=Interval.from_row(row, "score"),
            item_count=image_count,
            chance=row["shuffled"],
            baseline=row[best],
            baseline_name=BASELINE_NAMES[best],
            people=Interval.from_row(row, "human"),
        )
        yield read_contrast(model_tests[SHUFFLED], measure, dataset, Reference.CHANCE)
        baseline_contrasts = {
            column: read_contrast(model_tests[name], measure, dataset, Reference.BASELINE)
            for column, name in BASELINES.items()
        }
        yield _combine_contrasts(baseline_contrasts[best], list(baseline_contrasts.values()), direction)
        if PERSON in model_tests:
            yield read_contrast(model_tests[PERSON], measure, dataset, Reference.PEOPLE)


def _combine_contrasts(best: Contrast, contrasts: Sequence[Contrast], direction: int) -> Contrast:
    """Return the test against the `best` baseline, which is won only if all of `contrasts` are won."""
    win = Verdict.HIGHER if direction > 0 else Verdict.LOWER
    if best.verdict is win and any(contrast.verdict is not win for contrast in contrasts):
        weakest = max(contrasts, key=lambda contrast: np.nan_to_num(contrast.p_holm, nan=np.inf))
        best = replace(best, verdict=Verdict.UNDECIDED, p=weakest.p, p_holm=weakest.p_holm)
    # If the score is worse than the best baseline's, report the power of that test alone.
    if best.verdict is not Verdict.UNDECIDED or best.difference.value * direction < 0:
        return best
    powers = (contrast.power for contrast in contrasts if not np.isnan(contrast.power.items_needed))
    return replace(best, power=max(powers, key=lambda power: power.items_needed, default=best.power))
