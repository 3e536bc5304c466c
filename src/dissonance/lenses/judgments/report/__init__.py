"""Assemble the judgments report from its text, figures and tables."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from dissonance.io.files import make_slug
from dissonance.lenses.judgments.analysis import JudgmentTables
from dissonance.lenses.judgments.analysis.trials import Images
from dissonance.lenses.judgments.report import figures, findings, groups
from dissonance.lenses.judgments.report.tables import build_people_table, build_tables, render_disagreements
from dissonance.lenses.judgments.report.view import ExperimentView, select_scores
from dissonance.report.document import FigureSpec, Panel, Report, Table
from dissonance.report.latex import ScoreTable
from dissonance.report.scores import build_score_figure
from dissonance.report.wording import format_count

MAX_PLOTTED_EXPERIMENTS = 24
MAX_UNFOLDED_EXPERIMENTS = 3
MAX_LEAD_MODELS = 6


def build_report(
    result: JudgmentTables,
    trials: pd.DataFrame,
    added: list[str],
    model_trials: pd.DataFrame,
    images: Images,
    notices: list[str],
    settings: dict[str, Any],
) -> Report:
    is_simulated = bool((trials["simulated"] & (trials["kind"] == "human")).any())
    people_name = "simulated people" if is_simulated else "people"
    views = [ExperimentView(result, name, people_name, added) for name in result.experiments["experiment"]]
    notices = notices + [
        f"{view.label}: {notice}" if len(views) > 1 else notice
        for view in views
        for notice in findings.list_notices(view)
    ]
    if is_simulated:
        notices.insert(
            0, "The people in these trials are simulated. The results say nothing about real people."
        )
    if len(views) > MAX_PLOTTED_EXPERIMENTS:
        notices.append(f"Only the first {MAX_PLOTTED_EXPERIMENTS} experiments have pictures.")
    answer, sentences = (
        findings.write_answer(views),
        findings.list_findings(views, experts=settings["experts"]),
    )
    tables = build_tables(views, " ".join(answer + sentences))
    if len(model_trials):
        data = model_trials.drop(columns=["seconds", "simulated"])
        caption = "the answers of the models that were run, as trials to use again."
        tables.append(Table("judgment_model_trials", "Models' trials", caption, data, on_page=False))
    pictures = list(_build_pictures(views[:MAX_PLOTTED_EXPERIMENTS], images))
    return Report(
        title="Judgments" if len(views) > 1 or not views[0].name else f"Judgments: {views[0].name}",
        subtitle=_format_subtitle(result, people_name),
        notices=notices,
        findings=sentences,
        pictures=pictures,
        tables=tables,
        summary=_build_summary(views, settings | {"simulated": is_simulated}),
        question=findings.write_question(views),
        answer=answer,
        lead=_choose_lead(views, pictures),
        topics=["judgments", "causality"],
        score_tables=[table for view in views for table in _build_score_tables(view)],
        methods=list(findings.list_methods(views[0], settings)),
    )


def _build_score_tables(view: ExperimentView) -> Iterator[ScoreTable]:
    if view.models:
        name, title = "-".join(filter(None, ["judgments", view.name])), f"Judgments: {view.name}".rstrip(": ")
        yield ScoreTable(name, title, view.records, list(view.wordings.values()))
    yield from groups.build_group_score_tables(view)


def _choose_lead(
    views: list[ExperimentView], pictures: list[FigureSpec | Panel]
) -> FigureSpec | Table | None:
    view = views[0]
    if len(views) == 1 and not view.models and not view.list_rows("groups"):
        return build_people_table(view)
    if len(views) == 1 and len(view.models) > MAX_LEAD_MODELS:
        return _build_model_figure(view, "judgment_lead", "The leading models", MAX_LEAD_MODELS)
    if 1 < len(views) <= MAX_PLOTTED_EXPERIMENTS and all(view.scored for view in views):
        names = view.featured or list(view.result.overall["observer"][1:])
        records = select_scores(view.all_records, names, ["kappa"])
        if 0 < len(records.subjects) <= MAX_LEAD_MODELS:
            title = f"Models against {view.people_name}"
            return build_score_figure("judgment_lead", title, records, [view.wordings["kappa"]])
    return next((picture for picture in pictures if isinstance(picture, FigureSpec)), None)


def _build_model_figure(view: ExperimentView, name: str, title: str, limit: int) -> FigureSpec:
    records = select_scores(view.records, view.select_models(limit), view.wordings)
    wordings = [
        wording for measure, wording in view.wordings.items() if records.select(measure=measure).scores
    ]
    notes = ["In the other panels it is their own score."] if view.people and len(wordings) > 1 else []
    if view.has_model_only_items:
        item_count = format_count(view.people["items"], "item")
        notes.append(f"Everyone is scored on the {item_count} that {view.people_name} saw.")
    if len(view.models) > limit:
        selection = "yours and the highest-scoring" if view.featured else "the highest-scoring"
        notes.append(f"These are {limit} of the {len(view.models)} models: {selection}.")
    return build_score_figure(name, title, records, wordings, " ".join(notes))


def _format_subtitle(result: JudgmentTables, people_name: str) -> str:
    sizes = result.experiments
    parts = [format_count(len(sizes), "experiment")] if len(sizes) > 1 else []
    parts += [
        format_count(sizes["people"].sum(), people_name.replace("people", "person"), people_name),
        format_count(result.overall["kind"].eq("model").sum(), "model"),
        *(format_count(sizes[f"{noun}s"].sum(), noun) for noun in ("item", "trial")),
    ]
    return " · ".join(parts)


def _build_summary(views: list[ExperimentView], settings: Mapping[str, Any]) -> dict[str, Any]:
    people = views[0].result.overall.iloc[0]
    experiments = {
        view.name: {
            "sizes": view.sizes,
            "human_human_kappa": view.people.get("kappa"),
            "people": view.people,
            "models": {row["model"]: row for row in view.models},
            "groups": view.list_rows("accuracy", kind="human"),
            "shape_bias": view.shape_bias,
            "observer_groups": view.list_rows("groups"),
        }
        for view in views
    }
    ceiling = {f"human_human_{name}": people[name] for name in ("kappa", "kappa_low", "kappa_high")}
    return ceiling | {"judgments": experiments, "judgments_settings": settings}


def _build_pictures(views: list[ExperimentView], images: Images) -> Iterator[FigureSpec | Panel]:
    if len(views) == 1:
        for picture in _build_experiment_pictures(views[0], images):
            repeats_lead = picture.name == "judgment_models" and len(views[0].models) > MAX_LEAD_MODELS
            yield replace(picture, folded=True) if repeats_lead else picture
        return
    if with_people := [view for view in views if view.people]:
        caption = (
            f"Each row is an experiment. Orange dots show how well {views[0].people_name} agree with each "
            "other, and any other mark is a model. Lines are 95% intervals."
        )
        draw = partial(figures.plot_overview, with_people)
        yield FigureSpec("judgment_overview", "All experiments", caption, draw)
    slugs = [make_slug(view.name) for view in views]
    is_distinct = len({slug.casefold() for slug in slugs}) == len(slugs)
    for number, (view, slug) in enumerate(zip(views, slugs, strict=True), 1):
        for picture in _build_experiment_pictures(view, images):
            yield replace(
                picture,
                name=f"{picture.name}_{slug}" if is_distinct else f"{picture.name}_{number}_{slug}",
                title=f"{view.name}: {picture.title}" if view.name else picture.title,
                folded=picture.folded or len(views) > MAX_UNFOLDED_EXPERIMENTS,
            )


def _build_experiment_pictures(view: ExperimentView, images: Images) -> Iterator[FigureSpec | Panel]:
    people, sizes = view.people_name, view.sizes
    if view.models:
        title = f"Models against {people}" if view.people else "Models"
        yield _build_model_figure(view, "judgment_models", title, figures.MAX_MODELS)
    yield from groups.build_group_figures(view)
    if view.shape_bias:
        caption = (
            "For each class of shape, the share of shape answers among shape and texture answers. Upright "
            "lines are the values over all classes, in bands that are their 95% intervals."
        )
        if sizes["models"] > figures.MAX_COLOURED:
            caption += f" It shows {figures.MAX_COLOURED} of the models."
        yield FigureSpec(
            "judgment_shape_bias", "Shape or texture?", caption, partial(figures.plot_shape_bias, view)
        )
    if sizes["conditions"] > 1:
        caption = (
            f"Bars are 95% intervals, and a line joins the levels of one manipulation. For {people}, κ is "
            "their agreement with each other."
        )
        yield FigureSpec(
            "judgment_conditions", "By condition", caption, partial(figures.plot_conditions, view)
        )
    if sizes["people"] + sizes["models"] > 1:
        caption = "Error consistency between observers. "
        if sizes["people"]:
            caption += f"The {people} (orange) run from most to least accurate. "
        if sizes["people"] > figures.MAX_PEOPLE:
            caption += f"Up to {figures.MAX_PEOPLE} of the {sizes['people']:,} are shown, who share items. "
        yield FigureSpec(
            "judgment_matrix",
            "Who errs like whom",
            f"{caption}White is chance. Grey pairs share too few items, or no errors at all.",
            partial(figures.plot_kappa_matrix, view),
            on_page=bool(view.get_table("pairs", ["kappa"])["kappa"].notna().any()),
            folded=bool(view.models),
        )
    if len(view.get_table("disagreements")):
        yield Panel(
            "judgment_disagreements",
            f"Where {people} and each model disagree",
            f"For each model, the items on which it and most {people} disagree. Select a model to see them.",
            partial(render_disagreements, view, images),
        )
