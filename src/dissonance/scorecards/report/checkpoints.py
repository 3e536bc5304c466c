"""The chapters that compare the user's models with each other, and follow a training run."""

import math
from collections.abc import Mapping
from functools import partial

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dissonance.report.charts import HUMAN, INK, PALETTE, WIDTH, add_legend, use_chart_style
from dissonance.report.document import FigureSpec, Report, Table, build_file_table
from dissonance.report.findings import POSITIONS
from dissonance.report.scores import format_contrasts
from dissonance.report.wording import capitalize_first, format_count, format_number, join_names
from dissonance.scorecards.protocol import FITTED_HEAD
from dissonance.scorecards.report.terms import ACCURACY, WORDINGS, name_score
from dissonance.scorecards.tables import tabulate_changes
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Records, Reference

_MAX_PAIRS_NAMED, _MAX_SCORES_NAMED = 2, 4


def build_comparison_report(records: Records) -> Report | None:
    """Return None unless `records` has a test between two subjects."""
    if not (tests := records.list_contrasts(Reference.MODEL)):
        return None
    tests = [test.orient(test.reference) if test.difference.value < 0 else test for test in tests]
    wins: dict[tuple[str, str], list[str]] = {}
    for test in tests:
        if test.verdict is Verdict.HIGHER:
            wins.setdefault((test.subject, test.reference), []).append(name_score(test.measure, test.dataset))
    answer = [
        f"{winner} is above {loser} in "
        f"{join_names(names) if len(names) <= _MAX_SCORES_NAMED else format_count(len(names), 'score')}."
        for (winner, loser), names in sorted(wins.items(), key=lambda pair: -len(pair[1]))[:_MAX_PAIRS_NAMED]
    ]
    decided_count = sum(test.verdict in POSITIONS for test in tests)
    verb = "show" if decided_count > 1 else "shows"
    answer.append(
        f"{decided_count or 'None'} of {format_count(len(tests), 'comparison')} {verb} a difference."
    )
    data = tabulate_changes(tests).rename(columns={"earlier_model": "other_model"})
    rows = format_contrasts(tests, list(WORDINGS.values())).drop(
        columns="would be settled by", errors="ignore"
    )
    caption = (
        "Differences are paired on the same images. Only p is corrected, within each score. The ranks are "
        "corrected over all known models too, so they can leave these pairs undecided."
    )
    table = Table("comparisons", "Your models against each other", caption, data, rows)
    return Report("", question="How do your models compare?", answer=answer, lead=table, tables=[table])


def build_step_report(scores: pd.DataFrame, steps: Mapping[int, str]) -> Report | None:
    """`steps` has the subject at each step."""
    if not steps:
        return None
    by_subject = {name + suffix: step for step, name in steps.items() for suffix in ("", FITTED_HEAD)}
    rows = scores[scores["model"].isin(by_subject)].copy()
    rows.insert(0, "step", rows["model"].map(by_subject))
    changes = [
        f"{name_score(str(measure), str(dataset))} goes from {format_number(line['value'].iloc[0])} to "
        f"{format_number(line['value'].iloc[-1])}"
        for (dataset, measure), line in rows.groupby(["dataset", "measure"], sort=False)
        if measure != ACCURACY.measure
    ]
    caption = "Lines are 95% intervals. To test a change between two steps, score one --against the other."
    chart = FigureSpec("steps", "Each score over training", caption, partial(_plot_steps, rows))
    return Report(
        "",
        question="How do the scores change over training?",
        answer=[f"From step {min(steps):,} to {max(steps):,}, {join_names(changes[:3])}."],
        lead=chart,
        pictures=[chart],
        tables=[build_file_table("steps", "each score at each step", rows)],
    )


@use_chart_style
def _plot_steps(rows: pd.DataFrame) -> Figure:
    panels = rows.groupby(["dataset", "measure"], sort=False)
    column_count = 2 if panels.ngroups in (2, 4) else min(panels.ngroups, 3)
    row_count = math.ceil(panels.ngroups / column_count)
    figure = Figure((WIDTH, 2.2 * row_count + 0.4))
    for index, ((dataset, measure), line) in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        axes.vlines(line["step"], line["low"], line["high"], PALETTE[0], linewidth=1.1)
        axes.plot(line["step"], line["value"], "o-", color=PALETTE[0], markersize=4)
        axes.plot(line["step"], line["baseline"], "--", color=INK, linewidth=1.1, label="Best baseline")
        if pd.notna(people := line["people"].iloc[0]):
            axes.axhline(people, color=HUMAN, label="People")
        suffix = FITTED_HEAD if line["model"].iloc[-1].endswith(FITTED_HEAD) else ""
        axes.set_title(f"{dataset}{suffix}", fontsize=9.5, weight="bold")
        axes.set(xlabel="Step", ylabel=capitalize_first(WORDINGS[str(measure)].name))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    add_legend(figure)
    return figure
