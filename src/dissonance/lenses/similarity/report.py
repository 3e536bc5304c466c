"""Assemble the report on similarity."""

from collections.abc import Callable
from functools import cache, partial

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.offsetbox import AnnotationBbox, OffsetImage

from dissonance.io.images import encode_image, limit_image_size
from dissonance.lenses.similarity.analysis import MAX_IMAGES_SHOWN, Analysis, View, compute_views
from dissonance.report.charts import FAINT, MUTED, use_chart_style
from dissonance.report.document import FigureSpec, Panel, Report, Table, encode_data_uri, render_template
from dissonance.report.findings import Wording, write_findings, write_methods, write_opening
from dissonance.report.latex import ScoreTable
from dissonance.report.references import format_citation
from dissonance.report.scores import build_score_figure, format_contrasts, format_scores
from dissonance.report.wording import format_count, shorten_names

_CLAIM = ("matches people's similarity judgments", "match people's similarity judgments")
WORDINGS = {
    measure: Wording(measure=measure, name=name, claim=_CLAIM, superlative="is closest to people")
    for measure, name in (("spearman", "rank correlation"), ("triplet_agreement", "triplet agreement"))
}
_METHODS = {
    "spearman": "Rank correlation is Spearman's ρ over pairs with each person, averaged. People's score is "
    "each person against the mean ranks of the others.",
    "triplet_agreement": "Triplet agreement is the share of votes that a model matches. People's score is "
    "each vote against the majority of the others. Their matrix is how often a pair was not chosen.",
}
_VIEW_CAPTION = (
    f"Each row and column of a matrix is an image (at most {MAX_IMAGES_SHOWN}), in the order of people's "
    "clusters. Dark pairs are alike, and grey ones were not judged. On a map (multidimensional scaling), "
    "similar images lie close together; it is only a guide, since scores use the full distances."
)
_GALLERY_CAPTION = "People pair the middle image with the left one, and the model pairs it with the right."
_THUMBNAIL_SIDE, _MAP_CELL_COUNT = 112, 13


def build_report(
    analysis: Analysis, ids: list[str], read_image: Callable[[int], np.ndarray] | None
) -> Report:
    records, measure, upper = analysis.records, analysis.judgments.measure, analysis.upper_ceiling
    wordings, person_count = [WORDINGS[measure]], analysis.judgments.people.max() + 1
    note = f"The upper noise ceiling, which includes their own judgments, is {upper:.2f}."
    note = "A noise ceiling needs several people's judgments of the same images." if np.isnan(upper) else note
    lead = build_score_figure("similarity", "Agreement with people", records, wordings, note)
    scores = pd.DataFrame(
        {"model": s.subject, "measure": measure, **s.estimate._asdict(), "baseline": s.baseline}
        | {"people": s.people.value, "people_low": s.people.low, "people_high": s.people.high}
        | {"people_upper": upper, "chance": s.chance}
        for s in records.scores
    )
    tests = pd.DataFrame(
        {"model": c.subject, "measure": measure, "against": c.kind.value, "other_model": c.reference}
        | {**c.difference._asdict(), "p": c.p, "p_holm": c.p_holm, "verdict": c.verdict.value}
        for c in records.contrasts
    )
    image_indices, people, models = compute_views(analysis)
    views, titles = [people, *models.values()], ["People", *shorten_names(models, 36).values()]
    read_thumbnail = cache(lambda i: limit_image_size(read_image(i), _THUMBNAIL_SIDE)) if read_image else None
    plot = partial(_plot_view, image_indices, read_thumbnail)
    figures = [
        FigureSpec(
            f"similarity_{i}", title, _VIEW_CAPTION, partial(plot, title, view), raster=True, on_page=False
        )
        for i, (title, view) in enumerate(zip(titles, views, strict=True))
    ]
    triplets = pd.DataFrame(
        [(name, *(ids[i] for i in row)) for name, view in models.items() for row in view.disagreements],
        columns=["model", "reference", "people_choice", "model_choice"],
    )
    order = pd.DataFrame({"image": [ids[index] for index in image_indices]})

    def encode_thumbnail(index: int) -> str | None:
        return read_thumbnail and encode_data_uri(encode_image(read_thumbnail(index), "JPEG"), "image/jpeg")

    render = partial(render_template, "lenses/similarity/templates/panels.html", figures=[], models={})
    render_gallery = partial(render, models=models, ids=ids, encode=encode_thumbnail)
    test_note, test_rows = "Each is on the same judgments.", format_contrasts(records.contrasts, wordings)
    return Report(
        title="Similarity",
        subtitle=format_count(len(ids), "image")
        + (f" · {person_count:,} people" if person_count > 1 else ""),
        question="Do models and people find the same images alike?",
        answer=write_opening(records, wordings[0]),
        findings=write_findings(records, wordings[0]),
        lead=lead,
        topics=["similarity"],
        pictures=[
            lead,
            Panel("similarity_views", "Matrices and maps", _VIEW_CAPTION, partial(render, figures=figures)),
            Panel("similarity_disagreements", "Where they differ most", _GALLERY_CAPTION, render_gallery),
            *figures,
        ],
        tables=[
            Table("similarity", "Scores", "With 95% intervals.", scores, format_scores(records, wordings)),
            Table("similarity_contrasts", "Paired tests", test_note, tests, test_rows),
            Table("similarity_disagreements", "", "where they differ most.", triplets, on_page=False),
            Table("similarity_order", "", "the rows of the matrices.", order, on_page=False),
        ],
        score_tables=[ScoreTable("similarity", lead.title, records, wordings, note)],
        methods=[
            f"A model's dissimilarity is the cosine distance between its embeddings. {_METHODS[measure]}",
            "Intervals are 95% and uncorrected, from the first-order variance over samples of images "
            f"{'and' if person_count > 1 else 'but not of'} people ({format_citation('aronow2015')}).",
            *write_methods(0, 0, "")[1:],  # Without the sentence on the bootstrap.
        ],
        summary={"similarity": scores.to_dict("records")},
    )


@use_chart_style
def _plot_view(
    image_indices: np.ndarray, read: Callable[[int], np.ndarray] | None, title: str, view: View
) -> Figure:
    """Draw the matrix above the map, which has a thumbnail for the first image in each cell of a grid."""
    figure = Figure((3.6, 7.2))
    top, bottom = figure.subplots(2, subplot_kw={"xticks": [], "yticks": [], "aspect": "equal"})
    colours = matplotlib.colormaps["viridis"].with_extremes(bad=FAINT)
    image = top.imshow(view.matrix, colours, vmin=0, vmax=100, interpolation="nearest")
    figure.colorbar(image, label="Percentile of dissimilarity", location="bottom", shrink=0.7, pad=0.02)
    top.set_title(title, weight="bold")
    points = view.points - (view.points.max(axis=0) + view.points.min(axis=0)) / 2
    points /= np.abs(points).max() or 1
    bottom.scatter(*points.T, 8, MUTED)
    bottom.set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1))
    bottom.spines[:].set(visible=True, color=FAINT)
    if read:
        for row in np.unique((points * _MAP_CELL_COUNT / 2).round(), axis=0, return_index=True)[1]:
            thumbnail = OffsetImage(pixels := read(image_indices[row]), zoom=19 / max(pixels.shape))
            bottom.add_artist(AnnotationBbox(thumbnail, points[row], frameon=False))
    return figure
