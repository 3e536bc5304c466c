"""The scorecard's page: a chapter for each question, from its records and rankings."""

from dataclasses import replace

import pandas as pd

from dissonance.report.document import Report, build_file_table, join_reports
from dissonance.report.label_groups import build_label_groups_report
from dissonance.report.wording import format_count, join_names
from dissonance.scorecards.ranking import Rankings, Subjects
from dissonance.scorecards.reference import TOLERANCE
from dissonance.scorecards.registry import DATASETS
from dissonance.scorecards.report.changes import build_change_report
from dissonance.scorecards.report.checkpoints import build_comparison_report, build_step_report
from dissonance.scorecards.report.leaderboard import build_leaderboard_report, build_paper_tables
from dissonance.scorecards.report.likeness import (
    build_known_charts,
    build_likeness_report,
    get_directories,
    select_subjects,
)
from dissonance.scorecards.report.sources import build_source_tables, write_scorecard_methods
from dissonance.scorecards.report.trends import build_trend_report
from dissonance.scorecards.scoring import ScoringRun
from dissonance.scorecards.tables import nest_rows
from dissonance.stats.records import Records


def build_report(
    scores: pd.DataFrame, records: Records, ranks: pd.DataFrame, rankings: Rankings, run: ScoringRun | None
) -> Report:
    """Without `run`, `scores` and `records` are those of the known models."""
    subjects, tolerance = (run.subjects, run.outputs.tolerance) if run else (Subjects(), TOLERANCE)
    names, datasets = subjects.ranked, [d for name, d in DATASETS.items() if name in records.datasets]
    featured = select_subjects(records, names)
    appendix = Report(
        "",
        notices=list(run.notices) if run else [],
        tables=build_source_tables(datasets),
        score_tables=build_paper_tables(featured, rankings, subjects),
        latex_file="scorecard.tex",
        summary={"scores": nest_rows(scores), "ranks": nest_rows(ranks), "tolerance": tolerance},
        topics=["scorecard", "judgments", "segments", "similarity"],
        methods=write_scorecard_methods(scores, datasets, tolerance),
    )
    if run:
        appendix.extend(build_label_groups_report(run.label_groups))
        appendix.summary["no_answers"] = {
            model: {
                name: [*answers[model].values()].count("")
                for name, answers in run.outputs.answers.items()
                if model in answers
            }
            for model in run.outputs.models
        }
    else:
        appendix.pictures += build_known_charts(scores, records.datasets)
        appendix.tables.append(build_file_table("scorecard", "every score, with its verdicts", scores))
    chapters = [
        build_change_report(run.changes) if run and run.changes else None,
        build_leaderboard_report(ranks, rankings, subjects, get_directories(run)),
        build_comparison_report(featured),
        build_step_report(scores, subjects.steps),
        build_likeness_report(scores, records, run) if run else None,
        build_trend_report(),
    ]
    count = len(names or records.subjects)
    title = (
        join_names(names) if 0 < len(names) <= 2 else format_count(count, "model" if run else "known model")
    )
    subtitle = f"Against real people, on {format_count(len(datasets), 'public data set')}"
    parts = [replace(chapter, subtitle=subtitle) for chapter in chapters if chapter]
    parts[-1].extend(appendix)
    return join_reports(f"Scorecard: {title}", parts)
