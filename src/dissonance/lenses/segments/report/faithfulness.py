"""The chapter on faithfulness, which sets it against agreement with people if there is any."""

from dataclasses import replace
from functools import partial

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dissonance.lenses.segments.analysis.faithfulness import (
    BASELINE,
    DELETION,
    INSERTION,
    RANDOM_ORDER_COUNT,
    FaithfulnessResult,
)
from dissonance.lenses.segments.analysis.lens import Segments
from dissonance.lenses.segments.report.naming import format_people
from dissonance.report.charts import (
    MUTED,
    WIDTH,
    add_legend,
    assign_colours,
    draw_chance,
    draw_people,
    use_chart_style,
)
from dissonance.report.document import FigureSpec, Report, Table, build_file_table
from dissonance.report.findings import (
    Wording,
    describe_leader,
    write_findings,
    write_methods,
    write_summary,
)
from dissonance.report.latex import ScoreTable
from dissonance.report.references import format_citation
from dissonance.report.scores import build_score_figure, format_contrasts
from dissonance.report.wording import capitalize_first, format_count, shorten_names
from dissonance.stats.records import Records

_AXIS_LABELS = {
    INSERTION: "insertion (higher is more faithful)",
    DELETION: "deletion (lower is more faithful)",
}
_RANDOM = "random orders"
_WORDINGS = [
    Wording(
        measure=measure,
        name=f"{measure} score",
        claim=("finds what the model uses", "find what the model uses"),
        digits=3,
        subject_noun="explainer",
        superlative="is the most faithful",
    )
    for measure in _AXIS_LABELS
]


def build_faithfulness_report(result: FaithfulnessResult, lens: Segments | None = None) -> Report:
    protocol, records = result.protocol, result.records
    fill = f"the fill “{protocol.fill}”" if isinstance(protocol.fill, str) else f"RGB {tuple(protocol.fill)}"
    parts = f"{protocol.grid_side}×{protocol.grid_side} cells, hidden by {fill}"
    note = f"A score is the area under the label's probability. Chance is {_RANDOM} of the same {parts}."
    axis_wordings = [replace(wording, name=_AXIS_LABELS[wording.measure]) for wording in _WORDINGS]
    pictures = [
        build_score_figure("faithfulness", "Faithfulness", records, axis_wordings, note),
        FigureSpec(
            "faithfulness_curves",
            "Insertion and deletion curves",
            "The mean over images, as cells are shown or hidden from the highest value down.",
            partial(plot_curves, result),
        ),
    ]
    main = next((source for source in lens.implicit if source.n_images), None) if lens else None
    if main:
        caption = f"Each dot is an explainer, and lines are 95% intervals. {note}"
        draw = partial(plot_against_agreement, result, main.taus, format_people(main.people))
        pictures[0].folded = True
        pictures.insert(
            0, FigureSpec("faithfulness_and_agreement", "Faithfulness and agreement", caption, draw)
        )
    curves, comparisons = result.curves, result.comparisons
    return Report(
        "Faithfulness",
        f"{protocol.model} · {format_count(result.image_count, 'image')} · {parts}",
        list(protocol.model_notices),
        [finding for wording in _WORDINGS for finding in write_findings(records, wording)],
        [*pictures],
        score_tables=[ScoreTable("faithfulness", "Faithfulness", records, axis_wordings, note)],
        tables=[
            Table("faithfulness", "Faithfulness scores", note, result.summary, digits=3),
            Table(
                "faithfulness_comparisons",
                "Tests of faithfulness",
                "Paired over images.",
                comparisons.assign(b=comparisons["b"].replace(BASELINE, _RANDOM)),
                format_contrasts(records.contrasts, _WORDINGS),
            ),
            build_file_table("faithfulness_scores", "each image's insertion and deletion", result.scores),
            build_file_table(
                "faithfulness_curves",
                "the label's probability at each step",
                curves.assign(explainer=curves["explainer"].replace(BASELINE, _RANDOM)),
            ),
        ],
        summary={
            "faithfulness": {
                "model": protocol.model,
                "fill": protocol.fill,
                "grid": protocol.grid_side,
                "scores": result.summary.to_dict("records"),
            }
        },
        question=f"Are the maps faithful to {protocol.model}?",
        answer=_write_answer(records),
        lead=pictures[0],
        topics=["segments"],
        methods=[
            f"Faithfulness is insertion and deletion ({format_citation('petsiuk2018')}) of {parts}, in "
            f"{protocol.step_count} steps: the area under the label's probability by the share of pixels.",
            f"Its baseline is the mean of {RANDOM_ORDER_COUNT} {_RANDOM} for each image.",
            "A difference from it counts only if it also holds against the explainer's map of another image.",
            *([] if main else write_methods(protocol.settings.resamples, protocol.settings.seed, "images")),
        ],
    )


def _write_answer(records: Records) -> list[str]:
    """The shared writer takes a higher score to be better, so deletion's verdicts are negated."""
    contrasts = (replace(c, verdict=-c.verdict) if c.measure == DELETION else c for c in records.contrasts)
    records, sentences = Records(records.scores, tuple(contrasts)), []
    for wording in _WORDINGS:
        summary = write_summary(records, wording).removesuffix(".")
        if not summary.startswith(tuple(records.subjects)):
            summary = summary[:1].lower() + summary[1:]
        clauses = "; ".join(filter(None, [summary, describe_leader(records, wording)]))
        sentences.append(f"By {wording.measure}, {clauses}.")
    return sentences


@use_chart_style
def plot_curves(result: FaithfulnessResult) -> Figure:
    figure, explainers = Figure((WIDTH, 3.2)), result.records.subjects
    colours, labels = assign_colours(explainers), shorten_names(explainers)
    means = result.curves.groupby(["measure", "explainer", "step"])[["share", "probability"]].mean()
    for axes, measure in zip(figure.subplots(1, 2, sharey=True), _AXIS_LABELS, strict=True):
        for name in explainers:
            axes.plot(*means.loc[measure, name].to_numpy().T, color=colours[name], label=labels[name])
        axes.plot(*means.loc[measure, BASELINE].to_numpy().T, ":", color=MUTED, label="Chance")
        axes.set_title(capitalize_first(_AXIS_LABELS[measure]))
        axes.set_xlabel(f"Pixels {'shown' if measure == INSERTION else 'hidden'}")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.axes[0].set_ylabel("The label's probability")
    add_legend(figure)
    return figure


@use_chart_style
def plot_against_agreement(result: FaithfulnessResult, taus: pd.DataFrame, people: str) -> Figure:
    """Deletion's axis is inverted, so that the top right is best in both panels."""
    figure, explainers, taus = Figure((WIDTH, 3.6)), result.records.subjects, taus.set_index("model")
    colours, labels = assign_colours(explainers), shorten_names(explainers)
    for axes, measure in zip(figure.subplots(1, 2, sharex=True), _AXIS_LABELS, strict=True):
        rows = result.summary[result.summary["measure"] == measure]
        for row in rows.to_dict("records"):
            tau, colour = taus.loc[row["explainer"]], colours[row["explainer"]]
            axes.plot([tau["score_low"], tau["score_high"]], [row["value"]] * 2, color=colour, linewidth=1.2)
            axes.plot([tau["score"]] * 2, [row["low"], row["high"]], color=colour, linewidth=1.2)
            axes.plot(tau["score"], row["value"], "o", color=colour, label=labels[row["explainer"]])
        draw_people(axes, taus.iloc[0], "human", f"{capitalize_first(people)} with one another")
        draw_chance(axes, rows["baseline"].iloc[0], upright=False)
        axes.set_xlabel(f"Agreement with {people} (weighted τ)")
        axes.set_ylabel(capitalize_first(_AXIS_LABELS[measure]))
        axes.yaxis.set_inverted(measure == DELETION)
    add_legend(figure)
    return figure
