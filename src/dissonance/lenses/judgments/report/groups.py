"""The findings, figures and page tables of groups of observers."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from dissonance.lenses.judgments.analysis.verdicts import CHANCE_SHAPE_BIAS, Row
from dissonance.lenses.judgments.report.view import ExperimentView
from dissonance.report.document import FigureSpec
from dissonance.report.findings import MAX_NAMED, POSITIONS, Wording, describe_contrast, finish_sentence
from dissonance.report.latex import ScoreTable
from dissonance.report.scores import build_score_figure
from dissonance.report.wording import (
    format_count,
    format_estimate,
    format_number,
    format_p_cell,
    join_names,
)
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Contrast, Interval, Records, Reference, Score

_MAX_PLOTTED_MODELS = 8


def summarize_groups(view: ExperimentView) -> Iterator[str]:
    """State the range and the tests of the first measure, in one sentence."""
    for wording in _list_wordings(view)[:1]:
        rows = sorted(_list_scored(view, wording), key=lambda row: row[wording.measure])
        if len(rows) > 1:
            low, high = (
                f"{format_number(row[wording.measure])} for {_get_label(view, row['group'], row['kind'])}"
                for row in (rows[0], rows[-1])
            )
            clauses = [f"By group, {wording.name} runs from {low} to {high}", _count_tests(view, wording)]
            yield finish_sentence("; ".join(filter(None, clauses)))


def describe_groups(view: ExperimentView) -> Iterator[str]:
    for wording in _list_wordings(view):
        scores = join_names(
            f"{format_estimate(row, wording.measure)} for {_get_label(view, row['group'], row['kind'])}"
            for row in _list_scored(view, wording)
        )
        clauses = [f"By group, {wording.name} is {scores}", _count_tests(view, wording)]
        yield finish_sentence("; ".join(filter(None, clauses)))
        tests = _list_tests(view, wording)
        decided = sorted((test for test in tests if test.verdict in POSITIONS), key=lambda test: test.p)
        for test in tests if len(tests) == 1 else decided[:MAX_NAMED]:
            yield f"Of the groups, {describe_contrast(test, test.reference, wording)}."


def build_group_figures(view: ExperimentView) -> Iterator[FigureSpec]:
    if not (wordings := _list_wordings(view)):
        return
    scores = _build_records(view)
    yield build_score_figure("judgment_groups", "Groups", scores, wordings, define_group_kappa(view))
    ceilings = {row["group"]: row for row in view.list_rows("groups", kind="human")}
    models = view.select_models(_MAX_PLOTTED_MODELS)
    scores = Records.from_iterable(
        Score(
            measure="kappa",
            subject=model,
            dataset=row["group"],
            estimate=Interval.from_row(row, "kappa"),
            chance=0,
            people=Interval.from_row(ceilings[row["group"]], "kappa"),
        )
        for model in models
        for row in view.list_rows("group_consistency", model=model)
        if pd.notna(row["kappa"])
    )
    if scores.scores:
        wording = replace(view.wordings["kappa"], people="the group's members")
        note = f"It shows {len(models)} of the models." if len(models) < len(view.models) else ""
        yield build_score_figure(
            "judgment_group_consistency", "Models against each group", scores, [wording], note
        )


def build_group_score_tables(view: ExperimentView) -> Iterator[ScoreTable]:
    if wordings := _list_wordings(view):
        name, title = "-".join(filter(None, ["groups", view.name])), f"Groups: {view.name}".rstrip(": ")
        yield ScoreTable(name, title, _build_records(view), wordings, define_group_kappa(view))


def define_group_kappa(view: ExperimentView) -> str:
    meanings = {
        "human": f"of {view.people_name} is with each other",
        "model": f"of models is with {view.people_name}",
    }
    kinds = dict.fromkeys(row["kind"] for row in view.result.groups.to_dict("records"))
    return f"The error consistency of a group {', and '.join(meanings[kind] for kind in kinds)}."


def format_groups(view: ExperimentView) -> list[dict]:
    wordings = _list_wordings(view)
    return [
        {"group": _get_label(view, row["group"], row["kind"]), "observers": f"{row['observers']:,}"}
        | {wording.name: format_estimate(row, wording.measure) for wording in wordings}
        for row in view.list_rows("groups")
    ]


def format_group_comparisons(view: ExperimentView) -> list[dict]:
    return [
        {
            "measure": wording.name,
            "first group": _get_label(view, row["group_a"], row["kind"]),
            "second group": _get_label(view, row["group_b"], row["kind"]),
            "difference": format_estimate(row, "difference"),
            "corrected p": format_p_cell(row["p_holm"]),
            "verdict": POSITIONS.get(row["verdict"], "cannot tell" if pd.notna(row["p"]) else "not tested"),
        }
        for wording in _list_wordings(view)
        for row in view.list_rows("group_comparisons", measure=wording.measure)
    ]


def _build_records(view: ExperimentView) -> Records:
    chance = {"shape_bias": CHANCE_SHAPE_BIAS, "accuracy": view.sizes["chance_accuracy"], "kappa": 0}
    return Records.from_iterable(
        Score(
            measure=wording.measure,
            subject=f"{_get_label(view, row['group'], row['kind'])} (n = {row['observers']:,})",
            estimate=Interval.from_row(row, wording.measure),
            chance=chance[wording.measure],
        )
        for wording in _list_wordings(view)
        for row in _list_scored(view, wording)
    )


def _get_label(view: ExperimentView, name: str, kind: str) -> str:
    """Distinguish a group of models from a group of people with the same `name`."""
    is_ambiguous = kind == "model" and view.list_rows("groups", group=name, kind="human")
    return f"{name} (models)" if is_ambiguous else name


def _list_wordings(view: ExperimentView) -> list[Wording]:
    """List the measures that are defined for some group, the most specific first."""
    wordings = (
        replace(view.wordings[name], featured=(), subject_noun="group")
        for name in ("shape_bias", "accuracy", "kappa")
    )
    return [wording for wording in wordings if _list_scored(view, wording)]


def _list_scored(view: ExperimentView, wording: Wording) -> list[Row]:
    return [row for row in view.list_rows("groups") if pd.notna(row.get(wording.measure))]


def _list_tests(view: ExperimentView, wording: Wording) -> list[Contrast]:
    return [
        Contrast(
            measure=wording.measure,
            subject=_get_label(view, row["group_a"], row["kind"]),
            kind=Reference.MODEL,
            reference=_get_label(view, row["group_b"], row["kind"]),
            verdict=Verdict(row["verdict"]),
            difference=Interval.from_row(row, "difference"),
            p=row["p"],
            p_holm=row["p_holm"],
        )
        for row in view.list_rows("group_comparisons", measure=wording.measure)
        if pd.notna(row["p"])
    ]


def _count_tests(view: ExperimentView, wording: Wording) -> str:
    tests = _list_tests(view, wording)
    if decided_count := sum(test.verdict in POSITIONS for test in tests):
        if len(tests) == 1:
            return "the difference is significant"
        return f"the data separate {decided_count} of {format_count(len(tests), 'pair')} of groups"
    return "there are too few data to tell whether the groups differ in it" if tests else ""
