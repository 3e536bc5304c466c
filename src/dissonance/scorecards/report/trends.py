"""The chapter on whether more accurate models are more like people."""

import math
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dissonance.report.charts import HUMAN, MUTED, PALETTE, WIDTH, add_legend, use_chart_style
from dissonance.report.document import FigureSpec, Report, Table
from dissonance.report.wording import (
    capitalize_first,
    format_count,
    format_estimates,
    format_number,
    format_p_cell,
    join_names,
)
from dissonance.scorecards.reference import read_reference_scores
from dissonance.scorecards.report.terms import ACCURACY, WORDINGS, name_score
from dissonance.scorecards.trends import ACROSS, WITHIN, add_model_columns, correlate_with_accuracy
from dissonance.stats.inference import Verdict

_QUESTION = "Are more accurate models more like people?"
_MIN_PLOTTED_MODELS, _MIN_FAMILY_SIZE = 20, 3


def build_trend_report() -> Report:
    """Use all known models' scores, so that `only` changes neither the trends nor their correction."""
    scores = read_reference_scores()
    trends = correlate_with_accuracy(scores[scores["measure"] != ACCURACY.measure])
    answer = [_describe_scope(trends, scope) for scope in (ACROSS, WITHIN)]
    answer.append("Design and training differ too, so accuracy need not be the cause.")
    caption = (
        f"Up to {trends['models'].max()} known models have a published ImageNet accuracy. A line is fitted "
        f"to each family of {_MIN_FAMILY_SIZE} or more."
    )
    plot = partial(_plot_trends, add_model_columns(scores), trends[trends["models"] >= _MIN_PLOTTED_MODELS])
    chart = FigureSpec("accuracy", _QUESTION, caption, plot)
    shown = pd.DataFrame(
        {
            "score": [name_score(*key) for key in zip(trends["measure"], trends["dataset"], strict=True)],
            **trends[["scope", "models", "families"]].to_dict("list"),
            "r over all models": trends["r_overall"].map(format_number),
            "Pearson's r": format_estimates(trends, "r"),
            "corrected p": trends["p_holm"].map(format_p_cell),
        }
    )
    note = "Across families, each is one point. Within them, each model is measured from its family's means."
    table = Table("against_accuracy", "Each score's correlation with ImageNet accuracy", note, trends, shown)
    return Report("", question=_QUESTION, answer=answer, lead=chart, pictures=[chart], tables=[table])


def _describe_scope(trends: pd.DataFrame, scope: str) -> str:
    rows = trends[trends["scope"] == scope].to_dict("records")
    clauses = [
        f"a {row['verdict']} {name_score(row['measure'], row['dataset'])} (r = {format_number(row['r'])})"
        for row in rows
        if row["verdict"] != Verdict.UNDECIDED
    ]
    if not clauses:
        return f"{capitalize_first(scope)}, the data cannot tell for any of the {len(rows)} scores."
    rest = (
        f"; the data cannot tell for {format_count(count, 'other score')}"
        if (count := len(rows) - len(clauses))
        else ""
    )
    return f"{capitalize_first(scope)}, the more accurate have {join_names(clauses)}{rest}."


@use_chart_style
def _plot_trends(scores: pd.DataFrame, trends: pd.DataFrame) -> Figure:
    sizes = scores.drop_duplicates("model")["family"].value_counts()
    families = sorted(sizes.index[sizes >= _MIN_FAMILY_SIZE])
    panels = trends.groupby(["dataset", "measure"], sort=False)
    row_count = math.ceil(panels.ngroups / 2)
    figure = Figure((WIDTH, 2.5 * row_count + 0.5))
    for index, ((dataset, measure), tests) in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, 2, index)
        rows = scores[(scores["measure"] == measure) & (scores["dataset"] == dataset)]
        for number, family in enumerate([*families, "Others"]):
            is_listed = family in families
            members = rows[rows["family"] == family if is_listed else ~rows["family"].isin(families)]
            x, y = 100 * members["imagenet_accuracy"].to_numpy(), members["value"].to_numpy()
            colour = PALETTE[number % len(PALETTE)] if is_listed else MUTED
            marker = "o^"[number // len(PALETTE) % 2] if is_listed else "x"
            axes.plot(x, y, marker, color=colour, markersize=4, label=family)
            if is_listed and len(x) >= _MIN_FAMILY_SIZE:
                ends = np.array([x.min(), x.max()])
                axes.plot(ends, np.polyval(np.polyfit(x, y, 1), ends), color=colour, linewidth=1)
        axes.axhline(rows["people"].iloc[0], color=HUMAN, label="People")
        values = [
            f"{format_number(r)} {s.split()[0]}" for s, r in zip(tests["scope"], tests["r"], strict=True)
        ]
        axes.set_title(f"{dataset}: r = {', '.join(values)}", fontsize=9.5)
        axes.set_xlabel("ImageNet accuracy (%)", fontsize=9)
        axes.set_ylabel(capitalize_first(WORDINGS[str(measure)].name), fontsize=9)
        axes.locator_params(nbins=5)
    add_legend(figure)
    return figure
