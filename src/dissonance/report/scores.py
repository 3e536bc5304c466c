"""The shared interval chart, and the shared tables of scores and contrasts."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from dissonance.report.charts import FAINT, HUMAN, INK, MUTED, PALETTE, WIDTH, add_legend, use_chart_style
from dissonance.report.document import FigureSpec
from dissonance.report.findings import POSITIONS, Wording, describe_verdicts
from dissonance.report.power import format_required_sample_size
from dissonance.report.wording import (
    capitalize_first,
    drop_empty_columns,
    format_interval,
    format_number,
    format_p_cell,
    shorten_names,
)
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Contrast, Records, Reference, Score

_MAX_COLUMNS = 3
_MAX_VERDICT_LABELS = 8
_UNFEATURED = "#98a2b3"


def build_score_figure(
    name: str, title: str, records: Records, wordings: Sequence[Wording], note: str = ""
) -> FigureSpec:
    """Wrap `plot_scores` with a caption that explains its marks, followed by `note`."""
    caption = "Dots are estimates, and lines their 95% intervals."
    if any(
        not math.isnan(score.people.value) for score in records.select(measure=wordings[0].measure).scores
    ):
        meaning = "how well {} agree with one another" if wordings[0].is_agreement else "the score of {}"
        caption += f" The orange band is {meaning.format(wordings[0].people)}."
    return FigureSpec(name, title, f"{caption} {note}".strip(), partial(plot_scores, records, wordings))


@use_chart_style
def plot_scores(records: Records, wordings: Sequence[Wording]) -> Figure:
    """Draw a panel for each measure and data set, with a row for each subject in the order of `records`.

    One measure with more data sets than subjects is transposed: a panel for each subject.
    A row's label has its verdict on the first measure, if there is one panel or one data set.
    """
    subsets = [records.select(measure=wording.measure) for wording in wordings]
    is_transposed = len(subsets) == 1 and len(subsets[0].datasets) > max(len(subsets[0].subjects), 2)
    row_key, panel_key = ("dataset", "subject") if is_transposed else ("subject", "dataset")
    panels = [
        (wording, title, subset.select(**{panel_key: title}))
        for wording, subset in zip(wordings, subsets, strict=True)
        for title in (subset.subjects if is_transposed else subset.datasets)
    ]
    names = list(dict.fromkeys(getattr(score, row_key) for subset in subsets for score in subset.scores))
    labels, titles = shorten_names(names, 32), shorten_names(title for _, title, _ in panels)
    if (len(panels) == 1 or len(records.datasets) == 1) and len(names) <= _MAX_VERDICT_LABELS:
        for score in subsets[0].scores:
            name = getattr(score, row_key)
            if verdict := describe_verdicts(subsets[0], score):
                labels[name] += f"\n({verdict})"
    column_count = 2 if len(panels) == 4 else min(len(panels), _MAX_COLUMNS)
    row_count = math.ceil(len(panels) / column_count)
    with_values = len(names) * row_count <= _MAX_VERDICT_LABELS
    row_height = 0.42 if with_values or any("\n" in label for label in labels.values()) else 0.19
    figure = Figure((WIDTH, 0.35 + row_count * (0.85 + row_height * max(len(names), 1.5))))
    grid = figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel()
    first_axes: dict[str, Axes] = {}
    for axes, (wording, title, panel) in zip(grid, panels, strict=False):
        if first_axes.setdefault(wording.measure, axes) is not axes:
            axes.sharex(first_axes[wording.measure])
        rows = np.array([names.index(getattr(score, row_key)) for score in panel.scores])
        _draw_references(axes, rows, panel.scores, wording, name_baseline=len(panels) == 1)
        _draw_scores(axes, rows, panel, wording, with_values=with_values)
        for row in {*range(len(names))} - {*rows}:
            axes.text(0.03, row, "not scored", transform=axes.get_yaxis_transform(), va="center", color=MUTED)
        axes.set_yticks(range(len(names)), [labels[name] for name in names], fontsize=9)
        # One line replaces `grid`, which has an artist for each tick.
        x, y = np.tile([0, 1, np.nan], len(names)), np.arange(len(names)).repeat(3)
        axes.add_artist(Line2D(x, y, lw=0.8, color=FAINT, zorder=0.5, transform=axes.get_yaxis_transform()))
        axes.set_ylim(len(names) - 0.5, -0.5)
        if len(titles) > 1:
            axes.set_title(titles[title], fontsize=9.5, weight="bold")
    for axes in grid[len(panels) :]:
        axes.remove()
    add_legend(figure)
    return figure


def _draw_scores(
    axes: Axes, rows: np.ndarray, records: Records, wording: Wording, *, with_values: bool
) -> None:
    groups: dict[tuple[str, bool], list[tuple[float, ...]]] = {}
    for row, score in zip(rows, records.scores, strict=True):
        value = score.estimate.value
        colour = PALETTE[0] if not wording.featured or score.subject in wording.featured else _UNFEATURED
        is_open = records.get_verdict(score, Reference.CHANCE) in (Verdict.UNDECIDED, Verdict.TOO_NOISY)
        groups.setdefault((colour, is_open), []).append((row, *score.estimate))
        if with_values:
            text = format_number(value, wording.digits)
            mark = axes.annotate(
                text, (value, row), (0, 6), textcoords="offset points", ha="center", size=8.5
            )
            mark.set_bbox({"facecolor": "white", "linewidth": 0, "pad": 0.5, "alpha": 0.8})
    # Marks of one style share an artist, since the time to draw grows with the number of artists.
    for (colour, is_open), group in groups.items():
        y, values, lows, highs = np.array(group).T
        ends = np.column_stack([lows, highs, np.full(len(y), np.nan)]).ravel()  # NaN breaks the line.
        axes.plot(ends, y.repeat(3), color=colour, linewidth=1.6, solid_capstyle="butt")
        label = "Not shown to differ from chance" if is_open else ""
        axes.plot(values, y, "o", color=colour, markerfacecolor="white" if is_open else colour, label=label)
    axes.use_sticky_edges = False
    axes.margins(x=0.08)
    axes.tick_params(left=False)
    axes.locator_params(axis="x", nbins=5)
    axes.set_xlabel(capitalize_first(wording.name), fontsize=9)


def _draw_references(
    axes: Axes, rows: np.ndarray, scores: Sequence[Score], wording: Wording, *, name_baseline: bool
) -> None:
    """Draw people, chance and the baseline in each row, since each can depend on the row's subject."""
    people, low, high, chance, baseline = np.array([(*s.people, s.chance, s.baseline) for s in scores]).T
    names = {score.baseline_name for score in scores if score.baseline != score.chance} - {""}
    baseline_label = f"Best baseline: {names.pop()}" if name_baseline and len(names) == 1 else "Best baseline"
    if (has_band := ~np.isnan(high - low)).any():
        axes.barh(
            rows[has_band], (high - low)[has_band], 1, low[has_band], color=HUMAN, alpha=0.16, linewidth=0
        )
    for values, colour, style, label in (
        (people, HUMAN, "-", capitalize_first(wording.people)),
        (chance, MUTED, ":", "Chance"),
        (np.where(baseline == chance, np.nan, baseline), INK, "--", baseline_label),
    ):
        if not np.isnan(values).all():
            axes.vlines(values, rows - 0.5, rows + 0.5, colour, linestyle=style, label=label, linewidth=1.3)


def format_scores(records: Records, wordings: Sequence[Wording]) -> pd.DataFrame:
    """Format a row of text for each score, as a page shows it. Empty columns are dropped."""
    rows = [
        {
            wording.subject_noun: score.subject,
            "data set": score.dataset,
            "measure": wording.name,
            "score": format_interval(*score.estimate, wording.digits),
            "chance": format_number(score.chance, wording.digits),
            "best baseline": format_number(score.baseline, wording.digits),
            wording.people: format_interval(*score.people, wording.digits),
            "verdict": describe_verdicts(records, score),
        }
        for wording in wordings
        for score in records.select(measure=wording.measure).scores
    ]
    return drop_empty_columns(pd.DataFrame(rows))


def format_contrasts(contrasts: Iterable[Contrast], wordings: Sequence[Wording]) -> pd.DataFrame:
    """Format a row of text for each test of the measures in `wordings`. Empty columns are dropped."""
    by_measure = {wording.measure: wording for wording in wordings}
    rows = [
        {
            "data set": contrast.dataset,
            "measure": wording.name if len(wordings) > 1 else "",
            wording.subject_noun: contrast.subject,
            "against": contrast.reference or contrast.kind.value,
            "difference": format_interval(*contrast.difference, wording.digits),
            "corrected p": format_p_cell(contrast.p_holm),
            "verdict": {**POSITIONS, Verdict.UNDECIDED: "cannot tell"}.get(contrast.verdict, "too rough"),
            "would be settled by": format_required_sample_size(
                contrast.power._asdict(), f"{wording.item_noun}s"
            ),
        }
        for contrast in contrasts
        if (wording := by_measure.get(contrast.measure))
    ]
    return drop_empty_columns(pd.DataFrame(rows))
