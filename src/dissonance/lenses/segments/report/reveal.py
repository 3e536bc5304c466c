"""The reveal task with people as observers."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from dissonance.io.explanations import HUMAN, RANDOM
from dissonance.lenses.segments.analysis.explicit import SEGMENTS_NEEDED, ExplicitResult
from dissonance.lenses.segments.analysis.paper_tables import RecognitionTables
from dissonance.lenses.segments.analysis.verdicts import CANNOT_TELL
from dissonance.lenses.segments.report.naming import format_ordering, format_ordering_heading
from dissonance.report import charts
from dissonance.report.charts import MUTED, WIDTH, add_legend, assign_colours, use_chart_style
from dissonance.report.document import FigureSpec, Report, Table, build_file_table
from dissonance.report.findings import MAX_NAMED, POSITIONS, Wording, describe_contrast, finish_sentence
from dissonance.report.latex import ScoreTable
from dissonance.report.power import format_required_sample_size, join_sentences
from dissonance.report.references import format_inline_citation
from dissonance.report.wording import (
    drop_empty_columns,
    format_count,
    format_estimate,
    format_estimates,
    format_interval,
    format_number,
    format_p_cell,
    join_names,
    shorten_names,
)
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Records, Reference

_PAPER = format_inline_citation("zhang2019")
_CIRCULAR = "Difficulty comes from these same counts, so any split into easy and difficult is circular."
SEGMENTS_WORDING = Wording(measure=SEGMENTS_NEEDED, name="segments needed", digits=1, subject_noun="ordering")


def describe_ordering_tests(records: Records, simulated: bool, n_segments: int) -> str:
    """State one observer's decided tests, and the quickest ordering's undecided one that needs most data."""
    models = set(records.subjects) - {HUMAN, RANDOM}
    records = records.rename(subject=partial(format_ordering, simulated=simulated))
    if not (pairs := records.list_contrasts(Reference.MODEL)):
        return ""
    quickest = min(records.scores, key=lambda score: score.estimate.value)
    quickest_pairs = records.list_contrasts(Reference.MODEL, quickest)
    pairs = [pair.orient(pair.reference) if pair.verdict is Verdict.HIGHER else pair for pair in pairs]
    decided = [
        pair
        for pair in (pairs if len(pairs) <= 2 * MAX_NAMED else quickest_pairs)
        if pair.verdict in POSITIONS
    ]
    undecided = [pair for pair in quickest_pairs if pair.verdict not in POSITIONS]
    undecided.sort(key=lambda pair: np.nan_to_num(pair.power.items_needed))
    wording = replace(SEGMENTS_WORDING, max_difference=n_segments)
    return " ".join(
        finish_sentence(describe_contrast(pair, pair.reference, wording), models)
        for pair in decided + undecided[-1:]
    )


def summarize_recognition(explicit: ExplicitResult) -> str:
    """Name the quickest ordering for people. Return "" if there is only one ordering."""
    people = format_observers(explicit)
    if explicit.quickest:
        order = "their own order" if explicit.quickest == HUMAN else format_ordering(explicit.quickest, False)
        return f"Shown one segment at a time, {people} recognise images soonest in {order}."
    if explicit.dissonance.empty:
        return ""
    return f"There are too few data to tell under which ordering {people} recognise images first."


def format_observers(explicit: ExplicitResult) -> str:
    return "simulated people" if explicit.simulated else "people"


def build_explicit_report(explicit: ExplicitResult, paper: RecognitionTables, threshold: float) -> Report:
    headings = {
        name: format_ordering_heading(name, explicit.simulated) for name in explicit.orderings["ordering"]
    }
    caption = (
        f"The share of {format_observers(explicit)} who have recognised the image, with 95% bands. Those "
        "who gave up count only as far as they went."
    )
    draw = partial(plot_curves, explicit.curves.assign(kind="human", observer="", own=False), headings)
    lead = FigureSpec("recognition_curves", "Recognition as segments appear", caption, draw)
    report = Report("", findings=list(_write_explicit_findings(explicit)), lead=lead, pictures=[lead])
    records = explicit.records.rename(headings.__getitem__, lambda _: format_observers(explicit))
    report.score_tables.append(
        ScoreTable("reveal", "Segments needed to recognise an image", records, [SEGMENTS_WORDING])
    )
    difficult_count = int(explicit.difficulty["difficult"].sum())
    if len(explicit.difficulty):
        report.findings.append(
            f"{difficult_count:,} of {format_count(len(explicit.difficulty), 'image')} needed more than "
            f"{threshold:g} segments under each ordering tried, which counts as difficult. {_CIRCULAR}"
        )
    if len(paper.recognised):
        draw, caption = (
            partial(_plot_recognised, paper.recognised, headings),
            f"Figure 3 of {_PAPER}. {_CIRCULAR}",
        )
        report.pictures.append(FigureSpec("recognised", "Images recognised", caption, draw, folded=True))
    report.tables = [
        *(table for table in _build_explicit_tables(explicit, paper, headings) if len(table.data)),
        build_file_table("difficulty", "each image's difficulty", explicit.difficulty),
        build_file_table("recognition_by_image", "segments needed, by image and ordering", explicit.cells),
        build_file_table("recognition_curves", "the recognition curves", explicit.curves),
        build_file_table("recognised", "the counts behind the chart of images recognised", paper.recognised),
    ]
    report.summary["explicit"] = {
        "simulated": explicit.simulated,
        "people": explicit.n_people,
        "quickest": explicit.fewest_segments,
        "quickest_is_significant": explicit.quickest is not None,
        "difficult_images": difficult_count,
        "orderings": explicit.orderings.set_index("ordering").to_dict("index"),
        "dissonance": explicit.dissonance.to_dict("records"),
    }
    return report


def _write_explicit_findings(explicit: ExplicitResult) -> Iterator[str]:
    people, scores = format_observers(explicit), explicit.records.scores
    if scores[0].item_count:
        means = join_names(
            f"{format_interval(*score.estimate, 1)} in {format_ordering(score.subject, explicit.simulated)}"
            for score in scores
        )
        yield join_sentences(
            summarize_recognition(explicit),
            f"Over {format_count(scores[0].item_count, 'image')}, the segments that {people} needed "
            f"were {means}.",
            describe_ordering_tests(explicit.records, explicit.simulated, explicit.n_segments),
        )
    else:
        yield "No image was shown under every ordering, so they cannot be ranked. The tables compare pairs."
    parts = []
    for row in explicit.dissonance.to_dict("records"):
        if HUMAN in (row["a"], row["b"]) and row["images"]:
            relation = "above" if row["above_baseline"] else "with too few data to tell if that is above"
            size = format_required_sample_size(row, prefix="excess_")
            parts.append(
                f"{row['a'] if row['b'] == HUMAN else row['b']} {format_estimate(row, 'dissonance')}, "
                f"{relation} its baseline of {format_number(row['floor'])}"
                f"{size and f', which would take {size}'}"
            )
    if parts:
        yield (
            f"Explicit dissonance from {people}'s ordering: {'; '.join(parts)}. The baseline assigns the "
            "same people to the two orderings at random."
        )


def _build_explicit_tables(
    explicit: ExplicitResult, paper: RecognitionTables, headings: Mapping[str, str]
) -> Iterator[Table]:
    is_split = explicit.cells["split"].nunique() > 1
    circular = f" {_CIRCULAR}" * is_split
    headers = {
        "split": "difficulty",
        "df": "degrees of freedom",
        "uncovered_mean": "mean uncovered",
        "uncovered_median": "median uncovered",
    }

    def build_table(name: str, title: str, caption: str, data: pd.DataFrame, digits: int = 2) -> Table:
        display = data.drop(columns=["covered"] if is_split else ["covered", "split"], errors="ignore")
        display = drop_empty_columns(display.replace({"ordering": headings}))
        return Table(name, title, caption, data, display, headers=headers, digits=digits)

    orderings = explicit.orderings
    display = orderings[["ordering", "images"]].replace({"ordering": headings})
    display["images recognised"] = orderings["recognised"]
    display["segments needed"] = format_estimates(orderings, "segments", 1)
    caption = "The median person, averaged over the images that all orderings have. A failure counts as all."
    yield Table("orderings", "Segments needed", caption, orderings, display)

    display = pd.DataFrame(
        format_pair(row | {"p_holm": row["p_difference"]}, headings)
        | {"baseline": format_number(row["floor"]), "excess": format_estimate(row, "excess")}
        for row in explicit.dissonance.to_dict("records")
    )
    caption = (
        "The baseline assigns the same people to the two orderings at random. The p-value is the signed "
        "difference's, and the intervals are uncorrected."
    )
    yield Table("explicit", "Explicit dissonance", caption, explicit.dissonance, drop_empty_columns(display))

    caption = f"Table 2 of {_PAPER}: recognised images only.{circular}"
    yield build_table("segments_uncovered", "Segments selected and uncovered", caption, paper.uncovered, 1)
    caption = f"Table 3 of {_PAPER}: the share of classes with five sixths of their images recognised."
    yield build_table("class_coverage", "Class coverage", caption, paper.coverage)

    pairs = paper.domination
    counts = zip(pairs["easy"], pairs["difficult"], strict=True)
    cells = pairs.assign(cell=[f"{easy} / {hard}" if is_split else str(easy + hard) for easy, hard in counts])
    matrix = cells.pivot(index="ordering", columns="dominates", values="cell").fillna("–")
    caption = (
        f"Table 4 of {_PAPER}: the {'easy / difficult ' * is_split}images on which the row needs fewer "
        "segments than the column."
    )
    yield Table(
        "domination",
        "Domination",
        caption,
        pairs,
        matrix.rename(index=headings, columns=headings).reset_index(),
    )

    caption = "From 1 (very easy) to 5. Entropy is in bits, within an image and ordering."
    yield build_table("ratings", "Rated difficulty", caption, paper.ratings)
    caption = f"On recognised images, each a unit, and uncorrected: no finding rests on them.{circular}"
    yield build_table("recognition_tests", "The paper's tests", caption, paper.tests)


def format_pair(row: dict, headings: Mapping[str, str]) -> dict[str, str]:
    return {
        "first": headings[row["a"]],
        "second": headings[row["b"]],
        "first less second, in segments": format_estimate(row, "difference", 1),
        "corrected p": format_p_cell(row["p_holm"]),
        "quicker": "not tested: its own" if row.get("own") else headings.get(row["quicker"], CANNOT_TELL),
        "would be settled by": format_required_sample_size(row),
        "dissonance": format_estimate(row, "dissonance"),
    }


def _assign_ordering_colours(headings: Mapping[str, str]) -> dict[str, str]:
    return assign_colours(headings.keys() - {HUMAN, RANDOM}) | {HUMAN: charts.HUMAN, RANDOM: MUTED}


@use_chart_style
def plot_curves(curves: pd.DataFrame, headings: Mapping[str, str]) -> Figure:
    """Draw a panel for each observer, with a curve and its band for each ordering."""
    observers, has_models = curves.groupby(["kind", "observer"]), (curves["kind"] == "model").any()
    column_count = 2 if observers.ngroups == 4 else min(observers.ngroups, 3)
    row_count = math.ceil(observers.ngroups / column_count)
    figure = Figure((WIDTH, 0.7 + 2.6 * row_count))
    panels = figure.subplots(row_count, column_count, sharex=True, sharey=True, squeeze=False).ravel()
    colours, labels = _assign_ordering_colours(headings), shorten_names(curves["observer"], 32)
    for axes, ((_, observer), rows) in zip(panels, observers, strict=False):
        for name, curve in rows.groupby("ordering"):
            steps, colour = curve["segments"], colours[name]
            axes.step(steps, curve["share"], "--" if curve["own"].any() else "-", where="mid", color=colour)
            axes.fill_between(
                steps, curve["share_low"], curve["share_high"], step="mid", color=colour, alpha=0.13, lw=0
            )
        axes.set(title=labels[observer], xlabel="Segments visible", ylim=(0, 1.01))
        axes.set_ylabel("Recognised" if axes.get_subplotspec().is_first_col() else "")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        if has_models:  # Models are often right within a few segments.
            ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100, 200) if tick <= curves["segments"].max() + 1]
            axes.set_xscale("log")
            axes.set_xticks(ticks, map(str, ticks))
            axes.minorticks_off()
    for axes in panels[observers.ngroups :]:
        axes.set_axis_off()
    keys = [Line2D([], [], color=colours[name], label=heading) for name, heading in headings.items()]
    add_legend(
        figure, [*keys, Line2D([], [], color=MUTED, ls="--", label="Its own order")] if has_models else keys
    )
    return figure


@use_chart_style
def _plot_recognised(bins: pd.DataFrame, headings: Mapping[str, str]) -> Figure:
    """Draw the paper's Figure 3."""
    figure, orderings = Figure((WIDTH, 3)), sorted(headings)
    colours, steps = _assign_ordering_colours(headings), np.arange(5, bins["up_to"].max() + 1, 5)
    splits = ["all", "easy", "difficult"] if {"easy", "difficult"} <= set(bins["split"]) else ["all"]
    panels, width = figure.subplots(1, len(splits), sharey=True, squeeze=False)[0], 4 / len(orderings)
    for axes, split in zip(panels, splits, strict=True):
        counts = bins[bins["split"] == split].pivot(index="up_to", columns="ordering", values="images")
        counts = counts.reindex(index=steps, columns=orderings).fillna(0)
        for index, name in enumerate(orderings):
            left = steps - 2 + index * width
            axes.bar(left, counts[name], width, align="edge", color=colours[name], label=headings[name])
        labels = [f"{step - 4}–{step}" for step in steps]
        axes.set_xticks(steps, labels, fontsize=8, rotation=45 if len(steps) > 5 else 0)
        axes.set(title=f"{split.capitalize()} images", xlabel="Segments needed (median)")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    panels[0].set_ylabel("Images recognised")
    add_legend(figure)
    return figure
