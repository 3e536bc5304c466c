"""The reveal task with models as observers."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from dissonance.io.explanations import HUMAN, RANDOM
from dissonance.lenses.segments.analysis.lens import Segments
from dissonance.lenses.segments.analysis.model_reveals import ModelReveals
from dissonance.lenses.segments.report.naming import format_ordering, format_ordering_heading
from dissonance.lenses.segments.report.reveal import (
    SEGMENTS_WORDING,
    describe_ordering_tests,
    format_observers,
    format_pair,
    plot_curves,
)
from dissonance.report.document import FigureSpec, Report, Table, build_file_table
from dissonance.report.findings import MAX_NAMED
from dissonance.report.latex import ScoreTable
from dissonance.report.power import join_sentences
from dissonance.report.wording import (
    drop_empty_columns,
    format_count,
    format_estimate,
    format_number,
    join_names,
)

_UNTESTED = "A model's own order is made to suit it, so that score is marked and is not tested."


def build_model_reveals_report(reveals: ModelReveals, lens: Segments) -> Report:
    observers, people = list(reveals.cells["observer"].unique()), lens.explicit
    simulated = bool(reveals.trials["simulated"].any() or (people and people.simulated))
    cells, curves = (table.assign(kind="model") for table in (reveals.cells, reveals.curves))
    caption = (
        f"Each observer saw an image's {reveals.n_segments} segments appear one by one. The table has the "
        "mean number that it took to be right, with its 95% interval. Fewer is better; a failure counts as "
        "all."
    )
    if people:
        columns = {"observer": format_observers(people), "own": False, "kind": "human"}
        cells = pd.concat([people.orderings.assign(**columns), cells], ignore_index=True)[cells.columns]
        curves = pd.concat([people.curves.assign(**columns), curves], ignore_index=True)
        caption += " People's task is not quite a model's, so compare along a row, and not down a column."
    orderings = sorted(set(cells["ordering"]), key=lambda name: (name != HUMAN, name == RANDOM, name))
    headings = {name: format_ordering_heading(name, simulated) for name in orderings}
    display = pd.DataFrame(
        {"Observer": observer, "Images": rows["images"].iloc[0]}
        | dict.fromkeys(headings.values(), "–")
        | {
            headings[row["ordering"]]: format_estimate(row, "segments", 1)
            + (", its own" if row["own"] else "")
            for row in rows.to_dict("records")
        }
        for (_, observer), rows in cells.groupby(["kind", "observer"])
    )
    findings = [_describe_observer(reveals, observer, simulated) for observer in observers]
    if pending := reveals.pending_orderings:
        names = join_names(
            format_ordering(name, simulated) for name in sorted(set().union(*pending.values()))
        )
        findings.append(
            f"To add {names} to the models' reveal task, run dissonance explain again for "
            f"{join_names(pending)}."
        )
        caption += f" {findings[-1]}"
    lead = Table("observer_orderings", "Segments needed, by observer and ordering", caption, cells, display)
    caption = (
        "The share of images that each observer has recognised, with 95% bands. A model has recognised an "
        "image once its answer has been right."
    )
    choices = sorted({run.choices for name, run in lens.models.runs.items() if name in observers})
    subject = f"does {observers[0]}" if len(observers) == 1 else "do the models"
    report = Report(
        "",
        question=f"From whose segments {subject} recognise an image soonest?",
        answer=[*_summarize_model_reveals(reveals, observers, simulated), _UNTESTED],
        lead=lead,
        findings=findings,
        pictures=[
            FigureSpec(
                "model_curves",
                "Recognition by each observer",
                caption,
                partial(plot_curves, curves, headings),
            )
        ],
        tables=[lead],
        score_tables=[
            ScoreTable(
                "model_reveals",
                "Segments that each model needed to recognise an image",
                reveals.records.rename(headings.__getitem__),
                [SEGMENTS_WORDING],
                "A model's own order is left out.",
            )
        ],
        topics=["segments"],
        methods=[
            "Each model was shown 1, 2, … segments of an image in each ordering until its answer was right, "
            "and a failure counts as all segments. Models were never pooled with people or with each other.",
            f"They chose among {' or '.join(f'{count:,}' for count in choices)} answers.",
        ],
    )
    if rows := reveals.pairs.to_dict("records"):
        display = drop_empty_columns(
            pd.DataFrame({"observer": row["observer"]} | format_pair(row, headings) for row in rows)
        )
        caption = "Paired over images. The p-values are corrected, and the intervals are not."
        title = "Ordering against ordering, for each model"
        report.tables.append(Table("model_explicit", title, caption, reveals.pairs, display))
    report.tables += [
        build_file_table(
            "model_recognitions", "the segments that each model needed, by image", reveals.trials
        ),
        build_file_table("model_curves", "each model's recognition curves", reveals.curves),
    ]
    report.summary["model_reveals"] = {
        observer: {
            "quickest": reveals.find_quickest(str(observer)),
            "segments": rows.set_index("ordering")["segments"].to_dict(),
        }
        for observer, rows in reveals.cells.groupby("observer")
    }
    return report


def _summarize_model_reveals(reveals: ModelReveals, observers: list[str], simulated: bool) -> Iterator[str]:
    def format_models(models: list[str]) -> str:
        return join_names(models) if len(models) <= MAX_NAMED else f"{len(models)} of {len(observers)} models"

    if (tested := reveals.pairs[~reveals.pairs["own"]]).empty:
        yield _describe_observer(reveals, observers[0], simulated)
        return
    winners: dict[str, list[str]] = {}
    for observer in observers:
        if quickest := reveals.find_quickest(observer):
            winners.setdefault(quickest, []).append(observer)
    wins = [
        f"{format_ordering(ordering, simulated)} is the quickest for {format_models(models)}"
        for ordering, models in winners.items()
    ]
    claim = ", and ".join(wins[:MAX_NAMED]) or "there are too few data to tell which is the quickest"
    yield f"Leaving aside a model's own order, {claim}."
    helped = tested.loc[(tested["quicker"] == HUMAN) & (tested["b"] == RANDOM), "observer"].tolist()
    if helped and helped != winners.get(HUMAN):
        yield (
            f"{format_ordering_heading(HUMAN, simulated)} is quicker than a random one for "
            f"{format_models(helped)}."
        )


def _describe_observer(reveals: ModelReveals, observer: str, simulated: bool) -> str:
    cells = reveals.cells[reveals.cells["observer"] == observer].sort_values("segments")
    means = join_names(
        f"{format_number(row.segments, 1)} in "
        + ("its own order" if row.own else format_ordering(row.ordering, simulated))
        for row in cells.itertuples()
    )
    tests = describe_ordering_tests(reveals.records.select(dataset=observer), simulated, reveals.n_segments)
    images = format_count(cells["images"].iloc[0], "image")
    return join_sentences(f"On average over {images}, the segments that {observer} needs are {means}.", tests)
