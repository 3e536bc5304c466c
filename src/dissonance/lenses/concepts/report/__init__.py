"""Assemble the concepts report: its figures, gallery, tables and summary."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import pandas as pd
from markupsafe import Markup
from PIL import ImageColor
from scipy.ndimage import binary_dilation

from dissonance.io.images import encode_image
from dissonance.lenses.concepts.analysis import MAX_CONCEPTS_SHOWN, ConceptTables
from dissonance.lenses.concepts.analysis.plan import CHANCE_IMAGES
from dissonance.lenses.concepts.analysis.relations import (
    MIN_IMAGES,
    PERMUTATIONS,
    parse_verdict,
    select_leading_concepts,
)
from dissonance.lenses.concepts.measures import MIN_SCENES, SMOOTHING
from dissonance.lenses.concepts.report import figures
from dissonance.lenses.concepts.report.text import (
    ACCURACY_SOURCES,
    CONCEPT_MEASURES,
    MAX_NAMED,
    WORDINGS,
    XIE,
    iter_methods,
    list_findings,
    list_notices,
    write_answer,
)
from dissonance.report.charts import HUMAN, PALETTE
from dissonance.report.document import (
    MAX_ROWS_SHOWN,
    FigureSpec,
    Panel,
    Report,
    Table,
    encode_data_uri,
    render_template,
)
from dissonance.report.findings import Wording
from dissonance.report.label_groups import build_label_groups_report
from dissonance.report.latex import ScoreTable
from dissonance.report.scores import build_score_figure, format_contrasts
from dissonance.report.wording import format_count, format_estimate
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Records, Score

_CONCEPTS_IN_TABLE = 30
_HEADERS = {
    "concept": "Concept",
    "scene": "Scene",
    "images": "Images",
    "accuracy": "Accuracy",
    "score": "Overlap score",
    "chance": "Chance",
    "excess": "Excess over chance",
    "verdict": "Verdict",
    "held_out_excess": "Excess, held out",
    "held_out_verdict": "Verdict, held out",
    "uniqueness": "Uniqueness",
    "role": "Group",
    "score_slope": "Slope of the score",
    "excess_slope": "Slope of the excess",
}
_CONTROLS = {
    "overlap": "Maps chosen in each image",
    "held_out_overlap": "Maps chosen on other images",
    "untrained_overlap": "Maps of an untrained network",
    "excess": "Maps of the trained network",
}
"""The row's name for each measure of the layer."""
_WORDING = replace(WORDINGS["overlap"], subject_noun="feature maps")


def build_report(result: ConceptTables) -> Report:
    settings, controls = result.settings, result.controls.set_index("control")
    sizes = {
        "image": result.scores["image"].nunique(),
        "scene": len(result.by_scene),
        "concept": len(result.by_concept),
    }
    constants = {"smoothing": SMOOTHING, "chance_images": CHANCE_IMAGES, "permutations": PERMUTATIONS}
    records = _select_control_records(result.records)
    note = f"Chance is the same search on the maps of other images. A test needs {MIN_IMAGES} images."
    title = f"Overlap of {settings.model}'s feature maps with objects"
    lead = build_score_figure("controls", title, records, [_WORDING], note)
    report = Report(
        title=f"Concepts in {settings.model}",
        subtitle=" · ".join(
            [settings.layer, settings.dataset, *(format_count(n, name) for name, n in sizes.items() if n)]
        ),
        notices=list_notices(result),
        findings=list_findings(result),
        pictures=[lead, *_iter_score_figures(result), *_iter_scene_figures(result)],
        tables=list(_iter_tables(result)),
        summary={f"{name}s": n for name, n in sizes.items()}
        | controls.loc["search", ["score", "chance", "excess", "excess_low", "excess_high"]].to_dict()
        | {
            "controls": controls.to_dict("index"),
            "accuracy_source": result.accuracy_source,
            "correlations": result.correlations.set_index("measure").to_dict("index"),
            "best_cells": result.best_cells.to_dict("records"),
            "settings": asdict(settings) | constants,
        },
        question=f"Does {settings.model} represent the objects that people name, and does that help it?",
        answer=write_answer(result),
        lead=lead,
        score_tables=[
            ScoreTable("overlap", title, result.records, [*WORDINGS.values()]),
            _build_excess_table(result),
        ],
        topics=["concepts"],
        methods=list(iter_methods(result)),
    )
    report.extend(build_label_groups_report({settings.model: result.label_groups}))
    return report


def _select_control_records(records: Records) -> Records:
    """Make each control a subject of one measure, so that the controls share an axis."""
    return Records.from_iterable(
        replace(record, measure=_WORDING.measure, subject=_CONTROLS[record.measure])
        for record in tuple(score for score in records.scores if score.item_count) + records.contrasts
        if record.measure in _CONTROLS
    )


def _build_excess_table(result: ConceptTables) -> ScoreTable:
    """Tabulate each tested concept's excess, which has an interval, unlike its score."""
    records = Records.from_iterable(
        Score(measure=test.measure, subject=test.subject, estimate=test.difference, chance=0)
        for test in result.records.contrasts
        if test.measure in CONCEPT_MEASURES
    )
    wordings = [
        Wording(measure=measure, name=name, digits=3, subject_noun="concept")
        for measure, name in CONCEPT_MEASURES.items()
    ]
    return ScoreTable("concepts", f"The concepts with at least {MIN_IMAGES} images", records, wordings)


def _iter_score_figures(result: ConceptTables) -> Iterator[FigureSpec | Panel]:
    yield FigureSpec(
        "concept_scores",
        "Which concepts beat chance",
        "Green diamonds mark every concept that is shown to beat chance, with maps chosen in each image or "
        "held out. The most frequent other concepts "
        f"fill the chart. Brackets hold a concept's number of images; a test needs {MIN_IMAGES}. The tests "
        "are corrected for the number of concepts and the 95% intervals are not, so a grey interval can "
        "miss 0.",
        partial(
            figures.plot_concept_scores,
            select_leading_concepts(result.by_concept, figures.MAX_CONCEPTS_DRAWN),
        ),
    )
    truncation = len(result.by_concept) > MAX_CONCEPTS_SHOWN
    limit = " Only the concepts that beat chance and the most frequent others are here." if truncation else ""
    yield Panel(
        "examples",
        "Best and worst images",
        "The data set's mask is outlined in orange; beside it, in blue, the chosen maps' active "
        f"pixels.{limit}",
        partial(render_gallery, result),
    )
    yield FigureSpec(
        "scores",
        "Scores and chance",
        f"Every mask's score, as in Figure 4 of {XIE}. Chance is what the same search finds for that mask "
        f"in the maps of up to {CHANCE_IMAGES} other images of its scene.",
        partial(figures.plot_distribution, result.scores),
        folded=True,
    )


def _iter_scene_figures(result: ConceptTables) -> Iterator[FigureSpec]:
    scenes = result.by_scene
    if len(scenes) < 2:
        return
    has_accuracy = scenes["accuracy"].count() > 1
    if has_accuracy:
        yield FigureSpec(
            "score_accuracy",
            "Score against accuracy",
            f"Figure 5 of {XIE}. A point is a scene; its grey bar is the interval of its accuracy, which "
            f"comes from {ACCURACY_SOURCES[str(result.accuracy_source)]}.",
            partial(figures.plot_against_accuracy, scenes, result.correlations, "", "Mean"),
            folded=parse_verdict(result.correlations.set_index("measure")["verdict"]["excess"])
            is Verdict.UNDECIDED,
        )
    truncation = len(scenes) > figures.MAX_SCENES_DRAWN
    limit = f" The {figures.MAX_SCENES_DRAWN} largest scenes are shown." if truncation else ""
    yield FigureSpec(
        "frequency_score",
        "Frequency against score",
        f"Figure 6 of {XIE}. A point is a concept. A steep line means that a scene's frequent concepts are "
        f"covered best.{limit}",
        partial(figures.plot_frequency, result.scene_concepts, scenes),
        folded=True,
    )
    if has_accuracy and scenes["score_slope"].notna().any():
        yield FigureSpec(
            "slope_accuracy",
            "Slope against accuracy",
            f"Each scene's slope of score on frequency. {XIE} found steeper scenes to be classified better.",
            partial(figures.plot_against_accuracy, scenes, result.correlations, "_slope", "Slope of"),
            folded=True,
        )
    yield FigureSpec(
        "uniqueness",
        "Uniqueness",
        f"Figure 8 of {XIE}. Concepts on the right belong to one scene; those on the left appear in most.",
        partial(figures.plot_uniqueness, result.by_concept, len(scenes)),
        folded=True,
    )
    if len(result.grid):
        yield FigureSpec(
            "grids",
            "Unique and misleading concepts",
            f"Figure 9 of {XIE}. Each cell is one choice of the thresholds α and β. Its colour is the "
            "correlation, over scenes, between accuracy and how well those concepts are covered. The paper "
            "predicts red for unique concepts, blue for misleading ones and red for the two combined. Grey "
            f"cells have under {MIN_SCENES} scenes. The dot is the cell with the best evidence for that "
            "prediction, and p allows for having searched the whole grid. Conclusions come from the "
            "combined excess, whose p is also corrected for the other tests against accuracy.",
            partial(figures.plot_heat_maps, result.grid, result.best_cells),
            folded=True,
        )


def _format_columns(rows: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Select `columns`, and format those that have an interval."""
    visible = rows[list(columns)].dropna(axis="columns", how="all")
    for name in list(visible):
        if f"{name}_low" in rows:
            visible[name] = [format_estimate(row, name, 3) for row in rows.to_dict("records")]
    return visible


def _select_concepts(by_concept: pd.DataFrame) -> pd.DataFrame:
    named = by_concept[by_concept["role"] != ""].groupby("role").head(MAX_NAMED)
    return by_concept.loc[select_leading_concepts(by_concept, _CONCEPTS_IN_TABLE).index.union(named.index)]


def _select_scenes(by_scene: pd.DataFrame) -> pd.DataFrame:
    has_accuracy = by_scene.dropna(subset="accuracy")
    selections = [
        by_scene.nlargest(MAX_ROWS_SHOWN, "images"),
        has_accuracy.nlargest(1, "accuracy"),
        has_accuracy.nsmallest(1, "accuracy"),
    ]
    return by_scene.loc[sorted({row for rows in selections for row in rows.index})]


def _describe_truncation(visible: pd.DataFrame, table: pd.DataFrame, selection: str) -> str:
    """Start a caption if `visible` has fewer rows than `table`."""
    return f"{len(visible):,} of {len(table):,} are shown: {selection}. " if len(visible) < len(table) else ""


def _iter_tables(result: ConceptTables) -> Iterator[Table]:
    build_table = partial(Table, headers=_HEADERS, digits=3)
    tests = format_contrasts(_select_control_records(result.records).contrasts, [_WORDING])
    caption = "Means over masks. Against an untrained network, the difference is between the two excesses."
    yield Table(
        "controls", "Tests of the score and its controls", caption, result.controls, tests, not tests.empty
    )
    concepts = _select_concepts(result.by_concept)
    columns = [
        "concept",
        "images",
        "score",
        "chance",
        "excess",
        "verdict",
        "held_out_excess",
        "held_out_verdict",
    ]
    if len(result.by_scene):
        columns.append("uniqueness")
    if (concepts["role"] != "").any():
        columns.append("role")
    truncation = _describe_truncation(
        concepts, result.by_concept, "those that the findings count or name, and the most frequent others"
    )
    yield build_table(
        "by_concept",
        "Concepts",
        f"{truncation}Verdicts need {MIN_IMAGES} images and are Holm-corrected; the intervals are not.",
        result.by_concept,
        _format_columns(concepts, *columns),
    )
    yield Table("concepts", "Scores", "every concept's score in every image.", result.scores, on_page=False)
    if result.by_scene.empty:
        return
    scenes = _select_scenes(result.by_scene)
    truncation = _describe_truncation(scenes, result.by_scene, "the largest, and the most and least accurate")
    columns = ["scene", "images", "accuracy", "score", "chance", "excess", "score_slope", "excess_slope"]
    yield build_table(
        "by_scene",
        "Scenes",
        f"{truncation}Slopes are of a concept's mean on the share of images that show it.",
        result.by_scene,
        _format_columns(scenes, *columns),
    )
    for name, caption in {
        "scene_concepts": "each concept's popularity and means in each scene.",
        "correlations": "each measure of a scene against its accuracy.",
        "grid": "the correlation with accuracy at each α and β, with its uncorrected p.",
        "best_cells": "each grid's best cell and its permutation test.",
    }.items():
        yield Table(name, name, caption, getattr(result, name), on_page=False)


def render_gallery(result: ConceptTables) -> Markup:
    examples = defaultdict(list)
    for example in sorted(result.examples, key=lambda example: example.label):
        row = result.scores.loc[example.row].to_dict()
        mask = _highlight_region(example.photo, example.mask, HUMAN)
        covered = _highlight_region(example.photo, example.covered, PALETTE[4])
        examples[row["concept"]].append(row | {"label": example.label, "mask": mask, "covered": covered})
    rows = result.by_concept[result.by_concept["concept"].isin(examples)].to_dict("records")
    return render_template(
        "lenses/concepts/templates/concept_gallery.html",
        cards=[row | {"examples": examples[row["concept"]]} for row in rows],
    )


def _highlight_region(photo: np.ndarray, region: np.ndarray, colour: str) -> str:
    """Outline `region` in `photo`, dim the rest, and return a data URI."""
    pixels = np.where(region[..., None], photo, photo.mean(axis=2, keepdims=True) * 0.45).astype(np.uint8)
    pixels[binary_dilation(region, iterations=2) & ~region] = ImageColor.getrgb(colour)
    return encode_data_uri(encode_image(pixels, "WEBP", quality=65, method=2), "image/webp")
