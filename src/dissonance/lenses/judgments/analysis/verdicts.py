"""Corrected tests and ranks as table columns, and as `Records` whose data set is the experiment."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import isclose, isnan, nan
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from dissonance.lenses.judgments.analysis.experiment import Experiment
from dissonance.stats.consistency import compute_kappa
from dissonance.stats.inference import UNDECIDED, Verdict, adjust_holm, assign_verdicts
from dissonance.stats.power import PowerEstimate, compute_power_columns
from dissonance.stats.records import Contrast, Interval, Records, Reference, Score


class TestColumns(NamedTuple):
    """The columns of one kind of test. The corrected p-value goes in `p` with `_holm` added."""

    difference: str
    p: str
    verdict: str

    @property
    def prefix(self) -> str:
        """The prefix of the test's `spreads` column and of its `PowerEstimate` columns."""
        return self.verdict.removesuffix("verdict")


TESTS = {
    "models": (TestColumns("kappa", "kappa_p", "kappa_verdict"), TestColumns("gap", "gap_p", "gap_verdict")),
    "comparisons": (
        TestColumns("difference", "p", "verdict"),
        TestColumns("accuracy_difference", "accuracy_p", "accuracy_verdict"),
        TestColumns("shape_bias_difference", "shape_bias_p", "shape_bias_verdict"),
    ),
    "leanings": (TestColumns("difference", "p", "verdict"),),
}
"""By table. Each kind is corrected over all its rows, in every experiment of the report."""


def add_verdicts(table: pd.DataFrame, tests: Sequence[TestColumns]) -> None:
    for test in tests:
        if table.empty or test.p not in table:
            continue
        corrected, index = adjust_holm(table[test.p].to_numpy()), list(table).index(test.p)
        table.insert(index + 1, f"{test.p}_holm", corrected)
        table.insert(index + 2, test.verdict, assign_verdicts(table[test.difference].to_numpy(), corrected))
        undecided = (table[test.verdict] == UNDECIDED) & table[test.p].notna()
        power_columns = compute_power_columns(table.pop(f"{test.prefix}spreads"), undecided).add_prefix(
            test.prefix
        )
        table[list(power_columns)] = power_columns


def add_ranks(table: pd.DataFrame, items: Sequence[Hashable]) -> pd.DataFrame:
    """Rank each row's κ among the rows with the same `items`: scores on different items are not comparable.

    `ranked` is the number of such rows, and `tied` says whether another has the same κ.
    """
    if table.empty:
        return table
    by_items = table["kappa"].round(9).groupby(pd.factorize(pd.Series(items))[0])
    first, last = (by_items.rank(method=method, ascending=False) for method in ("min", "max"))
    return table.assign(rank=first.astype("Int64"), ranked=by_items.transform("count"), tied=last > first)


CHANCE_SHAPE_BIAS = 0.5
COMPARISON_TESTS = dict(zip(("kappa", "accuracy", "shape_bias"), TESTS["comparisons"], strict=True))

Row = Mapping[Any, Any]


def compute_constant_answer_kappa(experiment: Experiment) -> float:
    """The highest κ with people of a model that answers one class throughout; positive if a class is easy."""
    people = experiment.answers.select_observers(experiment.people)
    truth = pd.factorize(experiment.stimuli["truth"])[0]
    one_hot = csr_array((np.ones(len(truth)), (np.arange(len(truth)), truth)))
    kappas = []
    for condition, answers in people.by_condition.items():
        right, wrong = answers.right.sum(axis=1), answers.wrong.sum(axis=1)
        # Complex entries align the sparsity patterns of the two person × class count matrices.
        counts = ((answers.right + 1j * answers.wrong) @ one_hot[people.condition == condition]).tocoo()
        (person, label), both, only_model = counts.coords, counts.data.real, counts.data.imag
        tables = np.array([both, only_model, right[person] - both, wrong[person] - only_model])
        if person_count := np.count_nonzero(right + wrong):
            sums = np.bincount(label, np.nan_to_num(compute_kappa(tables)), one_hot.shape[1])
            kappas.append(sums / person_count)
    return float(np.mean(kappas, axis=0).max()) if kappas else nan


def build_records(tables: Mapping[str, pd.DataFrame], kappa_baselines: Mapping[str, float]) -> Records:
    """Convert the result `tables`. `kappa_baselines` has each experiment's constant-answer κ."""
    sizes, people = (
        {row["experiment"]: row for row in tables[name].to_dict("records")}
        for name in ("experiments", "people")
    )
    biases = {
        (row["experiment"], row["kind"], row["observer"]): Interval(
            row["shape_bias"], row["low"], row["high"]
        )
        for row in tables["shape_bias"].to_dict("records")
    }
    records: list[Score | Contrast] = []
    for row in tables["models"].to_dict("records"):
        experiment = row["experiment"]
        people_row = people.get(experiment, {})
        create_score = partial(
            Score, subject=row["model"], dataset=experiment, item_count=row["shared_items"] or row["items"]
        )
        accuracy = create_score(
            measure="accuracy",
            estimate=Interval.from_row(row, "shared_accuracy"),
            people=Interval.from_row(people_row, "accuracy"),
        )
        records.append(_set_chance(accuracy, sizes[experiment]["chance_accuracy"]))
        if people_row:
            kappa = create_score(measure="kappa", estimate=Interval.from_row(row, "kappa"), chance=0.0)
            records += _build_kappa_records(kappa, row, people_row, kappa_baselines[experiment])
        if bias := biases.get((experiment, "model", row["model"])):
            people_bias = biases.get((experiment, "human", "people"), Interval())
            records += _build_shape_bias_records(
                create_score(measure="shape_bias", estimate=bias, people=people_bias, item_count=0)
            )
    for row in tables["comparisons"].to_dict("records"):
        pair = {"subject": row["model_a"], "reference": row["model_b"], "kind": Reference.MODEL}
        records += [
            read_contrast(row, test, measure=measure, **pair)
            for measure, test in COMPARISON_TESTS.items()
            if pd.notna(row.get(test.verdict))
        ]
    return Records.from_iterable(records)


def read_contrast(row: Row, test: TestColumns, **fields: Any) -> Contrast:
    """Read the columns of `test` from `row`. `fields` are the other fields of the `Contrast`."""
    return Contrast(
        dataset=row["experiment"],
        verdict=Verdict(row[test.verdict]),
        difference=Interval.from_row(row, test.difference),
        p=row[test.p],
        p_holm=row[f"{test.p}_holm"],
        power=PowerEstimate.from_row(row, test.prefix),
        **fields,
    )


def _set_chance(score: Score, chance: float) -> Score:
    return replace(score, chance=chance, baseline=chance, baseline_name="guessing")


def _build_kappa_records(score: Score, row: Row, people: Row, baseline: float) -> Iterator[Score | Contrast]:
    chance_test, gap_test = TESTS["models"]
    chance = read_contrast(row, chance_test, measure="kappa", subject=score.subject, kind=Reference.CHANCE)
    yield chance
    if not isnan(row["gap"]):
        yield read_contrast(row, gap_test, measure="kappa", subject=score.subject, kind=Reference.PEOPLE)
    # The ceiling is for the model's own items. Only the one for all items has an interval.
    has_same_ceiling = isclose(row["people_kappa"], people["kappa"])
    ceiling = Interval.from_row(people, "kappa") if has_same_ceiling else Interval(row["people_kappa"])
    score = replace(score, people=ceiling)
    # `baseline` is a mean of pairs on all items, so it is not comparable with a pooled κ or a subset.
    if row["shared_items"] == people["items"] and not people["pooling_weight"]:
        score = replace(score, baseline=baseline, baseline_name="a constant answer")
        contrast = _compare_intervals(score, Reference.BASELINE, Interval(baseline, baseline, baseline))
        is_unsupported = contrast.verdict is Verdict.HIGHER and chance.verdict is not Verdict.HIGHER
        yield replace(contrast, verdict=Verdict.UNDECIDED) if is_unsupported else contrast
    yield score


def _build_shape_bias_records(score: Score) -> Iterator[Score | Contrast]:
    yield _set_chance(score, CHANCE_SHAPE_BIAS)
    for kind in (Reference.CHANCE, Reference.BASELINE):
        yield _compare_intervals(score, kind, Interval(*[CHANCE_SHAPE_BIAS] * 3))
    if not isnan(score.people.value):
        yield _compare_intervals(score, Reference.PEOPLE, score.people)


def _compare_intervals(score: Score, kind: Reference, reference: Interval) -> Contrast:
    """Decide a comparison that has no paired test by whether the two intervals are disjoint."""
    verdict = Verdict.HIGHER if score.estimate.low > reference.high else Verdict.UNDECIDED
    verdict = Verdict.LOWER if score.estimate.high < reference.low else verdict
    return Contrast(
        measure=score.measure, subject=score.subject, dataset=score.dataset, kind=kind, verdict=verdict
    )
