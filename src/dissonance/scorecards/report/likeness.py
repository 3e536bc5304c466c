"""The chapter on each score beside its baseline and people."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from dissonance.report.charts import PALETTE, add_legend, use_chart_style
from dissonance.report.document import FigureSpec, Link, Report, Table
from dissonance.report.findings import (
    CAUSES,
    POSITIONS,
    Wording,
    write_findings,
    write_summary,
)
from dissonance.report.scores import format_scores, plot_scores
from dissonance.report.wording import (
    format_number,
    format_range,
    join_names,
)
from dissonance.scorecards.protocol import FITTED_HEAD
from dissonance.scorecards.ranking import Subjects
from dissonance.scorecards.reference import (
    MODELS,
    read_reference_scores,
)
from dissonance.scorecards.registry import DATASETS
from dissonance.scorecards.report.terms import (
    KAPPA,
    LIKENESS,
    SHAPE_BIAS,
    SPEARMAN,
    TAU,
    TRIPLETS,
    WORDINGS,
)
from dissonance.scorecards.scoring import ScoringRun
from dissonance.scorecards.tables import parse_scores
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Contrast, Records, Reference, Score

_PANEL_TITLES = {
    SHAPE_BIAS.name: "Shape",
    TAU.name: "Where it looks",
    SPEARMAN.name: "Similarity",
    TRIPLETS.name: "Similarity",
    KAPPA.name: "Same errors",
}
_PROTOCOL_TITLES = {
    "classes": "with the model's own classes",
    "embeddings": "from the model's embedding",
    "fitted_head": "with a head fitted to your examples",
}
_PREFERENCES = {
    Verdict.HIGHER: "by shape more than by texture",
    Verdict.LOWER: "by texture more than by shape",
}
_PEOPLE_VERDICTS: dict[Any, str] = POSITIONS | dict.fromkeys(CAUSES, "cannot tell")


def build_likeness_report(scores: pd.DataFrame, records: Records, run: ScoringRun) -> Report:
    """The charts have the user's ranked subjects and the `KNOWN_MODELS`, since all models would not fit."""
    subjects = run.subjects
    known = _read_charted_records(subjects, records.datasets)
    shown = select_subjects(records, subjects.ranked)
    charts = _build_charts(scores, shown, known, get_directories(run))
    findings = [
        sentence
        for subset in _split_by_protocol(shown).values()
        for wording in LIKENESS
        for name in subset.datasets
        for sentence in write_findings(
            subset.select(dataset=name), replace(wording, item_noun=DATASETS[name].item_noun)
        )
    ]
    subject = "is this model" if len(subjects.ranked) == 1 else "are these models"
    return Report(
        "",
        question=f"How like people {subject}?",
        answer=_write_answer(shown),
        findings=findings,
        lead=charts[0],
        pictures=[*charts],
        tables=[_build_score_table(scores, records, run)],
    )


def build_known_charts(scores: pd.DataFrame, datasets: Sequence[str]) -> list[FigureSpec]:
    """Chart the `KNOWN_MODELS` alone, for a scorecard without a model."""
    return _build_charts(scores, _read_charted_records(Subjects(), datasets), Records(), {})


def _read_charted_records(subjects: Subjects, datasets: Sequence[str]) -> Records:
    labels = {name: label for name, label in subjects.known_labels.items() if not MODELS[name].repository}
    reference = read_reference_scores()
    reference = reference[reference["model"].isin(labels) & reference["dataset"].isin(datasets)]
    return parse_scores(reference).rename(labels.__getitem__)


def select_subjects(records: Records, names: Sequence[str]) -> Records:
    """Keep the records that concern only `names`, with or without a fitted head."""
    kept = {"", *names, *(name + FITTED_HEAD for name in names)}
    return Records(
        tuple(score for score in records.scores if score.subject in kept),
        tuple(test for test in records.contrasts if {test.subject, test.reference} <= kept),
    )


def get_directories(run: ScoringRun | None) -> dict[tuple[str, bool], str]:
    """Map a data set, and whether the model has a fitted head, to the directory of its report."""
    return {
        (score.dataset, score.subject.endswith(FITTED_HEAD)): name
        for name, analysis in (run.analyses.items() if run else ())
        for score in analysis.records.scores
    }


def list_links(
    directories: Mapping[tuple[str, bool], str], datasets: Sequence[str], has_head: bool = False
) -> list[Link]:
    return [
        Link(name, f"{directories[name, has_head]}/index.html")
        for name in datasets
        if (name, has_head) in directories
    ]


def _split_by_protocol(records: Records) -> dict[str, Records]:
    """Group the records that may be ranked together, by the keys of `_PROTOCOL_TITLES`."""
    groups: dict[str, list[Score | Contrast]] = {name: [] for name in _PROTOCOL_TITLES}
    for record in records.scores + records.contrasts:
        protocol = "fitted_head" if record.subject.endswith(FITTED_HEAD) else "classes"
        groups[protocol if DATASETS[record.dataset].uses_classes else "embeddings"].append(record)
    return {name: Records.from_iterable(group) for name, group in groups.items() if group}


def _write_answer(records: Records) -> list[str]:
    """Summarise the first protocol in at most three sentences, and fill up from the others."""
    sentences = []
    tested = tuple(score for score in records.scores if records.get_verdict(score, Reference.CHANCE))
    for subset in _split_by_protocol(replace(records, scores=tested)).values():
        sentences.append(_describe_shape_bias(subset))
        for wording in (KAPPA, TAU, SPEARMAN, TRIPLETS):
            is_complete = subset.select(measure=wording.measure).subjects == subset.subjects
            noun = "model" if is_complete else "scored model"
            sentences.append(write_summary(subset, replace(wording, subject_noun=noun)))
    return list(dict.fromkeys(filter(None, sentences)))[:3]


def _describe_shape_bias(records: Records) -> str:
    """Shape bias has a meaning on both sides of chance, which the shared writer cannot express."""
    if not (scores := records.select(measure=SHAPE_BIAS.measure).scores):
        return ""
    verdicts = [records.get_verdict(score, Reference.CHANCE) for score in scores]
    clauses = [
        f"{count} {'goes' if count == 1 else 'go'} {phrase}" if len(scores) > 1 else f"goes {phrase}"
        for verdict, phrase in _PREFERENCES.items()
        if (count := verdicts.count(verdict))
    ]
    subject, default = scores[0].subject, "shows no clear preference"
    if len(scores) > 1:
        subject, default = f"Of the {len(scores)} models,", "none shows a clear preference"
    return (
        f"{subject} {join_names(clauses) or default}: shape bias is "
        f"{format_range([score.estimate.value for score in scores], 2)}, and people's is "
        f"{format_number(scores[0].people.value)}."
    )


def _build_charts(
    scores: pd.DataFrame, records: Records, reference: Records, directories: Mapping[tuple[str, bool], str]
) -> list[FigureSpec]:
    """Chart each protocol's likeness measures, with any `reference` models in grey."""
    models, known = records.subjects, _split_by_protocol(reference)
    outlines = scores.dropna(subset="object_outline").set_index("dataset")["object_outline"].to_dict()
    charts: list[FigureSpec] = []
    for protocol, subset in _split_by_protocol(records).items():
        title, note = _PROTOCOL_TITLES[protocol], " Known models are grey." if protocol in known else ""
        if protocol == "fitted_head":
            note = " These scores depend on the examples, so they are not ranked among classifiers."
        measures = {score.measure for score in subset.scores}
        likeness = [replace(wording, featured=models) for wording in LIKENESS if wording.measure in measures]
        links = list_links(directories, subset.datasets, protocol == "fitted_head")
        subset += known.get(protocol, Records())
        caption = f"Further right is more like people. Dots are estimates and lines are 95% intervals.{note}"
        plot = partial(_plot_likeness, subset, likeness, outlines)
        name = protocol if charts else "scorecard"
        charts.append(FigureSpec(name, f"Each score, {title}", caption, plot, links=links))
    return charts


@use_chart_style
def _plot_likeness(records: Records, wordings: Sequence[Wording], outlines: dict[Any, float]) -> Figure:
    """Add plain titles to the shared chart, and the objects' masks' scores, which `outlines` has."""
    figure = plot_scores(records, wordings)
    for axes in figure.axes:
        dataset, label = axes.get_title() or records.datasets[0], axes.get_xlabel()
        axes.set_title(
            f"{_PANEL_TITLES[label[0].lower() + label[1:]]}: {dataset}", fontsize=9.5, weight="bold"
        )
        if outline := outlines.get(dataset):
            axes.axvline(
                outline, color=PALETTE[1], linestyle="-.", linewidth=1.2, label="The object's outline"
            )
    figure.legends.clear()
    add_legend(figure)
    return figure


def _build_score_table(scores: pd.DataFrame, records: Records, run: ScoringRun) -> Table:
    rows = format_scores(records, list(WORDINGS.values()))
    rows["against people"] = [
        _PEOPLE_VERDICTS.get(records.get_verdict(score, Reference.PEOPLE), "")
        for measure in WORDINGS
        for score in records.select(measure=measure).scores
    ]
    caption = "The intervals are uncorrected. The methods say how each verdict is reached."
    directories = get_directories(run)
    rows["data set"] = pd.Series(
        Link(dataset, f"{directories[dataset, model.endswith(FITTED_HEAD)]}/index.html")
        for model, dataset in zip(rows["model"], rows["data set"], strict=True)
    )
    caption += " Each data set's name leads to its full report."
    if len(records.subjects) == 1 and not records.subjects[0].endswith(FITTED_HEAD):
        rows = rows.drop(columns="model")
    return Table("scorecard", "All scores", caption, scores, rows)
