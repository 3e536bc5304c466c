"""The report of the data set `occlusion`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dissonance.lenses.judgments.analysis.conditions import RESAMPLES, SEED
from dissonance.report.charts import HUMAN, WIDTH, add_legend, assign_colours, draw_chance, use_chart_style
from dissonance.report.document import FigureSpec, Report, Table
from dissonance.report.findings import write_findings, write_methods, write_summary
from dissonance.report.latex import ScoreTable
from dissonance.report.scores import build_score_figure, format_contrasts, format_scores
from dissonance.report.wording import capitalize_first, shorten_names
from dissonance.scorecards.occlusion import CONTROL, OcclusionDataset
from dissonance.scorecards.report.sources import OCCLUSION_METHOD
from dissonance.scorecards.report.terms import ACCURACY, KAPPA
from dissonance.scorecards.tables import tabulate_changes, tabulate_scores
from dissonance.stats.records import Records

_WORDINGS = [replace(wording, item_noun=OcclusionDataset.item_noun) for wording in (ACCURACY, KAPPA)]


def build_report(records: Records, accuracies: pd.DataFrame, credit: str, notices: Sequence[str]) -> Report:
    lead = FigureSpec(
        "accuracy_by_manipulation",
        "Accuracy by manipulation and level",
        "Each panel starts with the unaltered images. Vertical lines are 95% intervals, Wilson's for models.",
        partial(_plot_accuracies, accuracies, records.scores[0].chance),
    )
    scores = tabulate_scores(records, {}).drop(columns=["dataset", "object_outline"])
    contrasts = tabulate_changes(records.contrasts).drop(columns=["dataset", "earlier_model"])
    contrasts.insert(1, "against", [test.reference or test.kind.value for test in records.contrasts])
    return Report(
        "Scorecard: occlusion",
        notices=list(notices),
        question="Do models recognise partly hidden objects as people do?",
        answer=[sentence for wording in _WORDINGS if (sentence := write_summary(records, wording))],
        findings=[sentence for wording in _WORDINGS for sentence in write_findings(records, wording)],
        lead=lead,
        pictures=[lead, build_score_figure("scores", "Over all conditions", records, _WORDINGS)],
        tables=[
            Table("scores", "Scores", "", scores, format_scores(records, _WORDINGS), folded=False),
            Table(
                "contrasts",
                "Paired tests",
                "Only p is corrected.",
                contrasts,
                format_contrasts(records.contrasts, _WORDINGS),
            ),
            Table(
                "accuracy", "Accuracy in each condition", "", accuracies, accuracies.drop(columns="condition")
            ),
        ],
        score_tables=[ScoreTable("occlusion", "Occlusion", records, _WORDINGS)],
        credit=credit,
        topics=["judgments"],
        methods=[OCCLUSION_METHOD, *write_methods(RESAMPLES, SEED, "objects and people")[:2]],
    )


@use_chart_style
def _plot_accuracies(accuracies: pd.DataFrame, chance: float) -> Figure:
    is_control, observers = accuracies["condition"] == CONTROL, accuracies["observer"].unique()
    colours = assign_colours(name for name in observers if name != "people") | {"people": HUMAN}
    labels = shorten_names(observers, 32) | {"people": "People"}
    figure = Figure((WIDTH, 6.6))
    for index, (manipulation, rows) in enumerate(accuracies[~is_control].groupby("manipulation", sort=False)):
        axes, rows = figure.add_subplot(3, 3, index + 1), pd.concat([accuracies[is_control], rows])
        for offset, name in zip(np.linspace(-0.15, 0.15, len(observers) + 2)[1:], observers, strict=False):
            line = rows[rows["observer"] == name]
            positions, colour = np.arange(len(line)) + offset, colours[name]
            axes.vlines(positions, line["accuracy_low"], line["accuracy_high"], colour, linewidth=1.1)
            axes.plot(positions, line["accuracy"], "o-", color=colour, markersize=4, label=labels[name])
        draw_chance(axes, chance, upright=False)
        levels = rows["level"].unique()
        axes.set_xticks(range(len(levels)), levels, fontsize=9)
        axes.set(xlim=(-0.4, len(levels) - 0.6), ylim=(0, 1.04), ylabel="" if index % 3 else "Accuracy")
        axes.set_title(capitalize_first(str(manipulation)), fontsize=9.5, weight="bold")
    add_legend(figure)
    return figure
