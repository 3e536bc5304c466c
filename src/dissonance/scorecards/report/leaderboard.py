"""The chapter on ranks, and the tables for a paper."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dissonance.report.charts import HUMAN, INK, MUTED, PALETTE, WIDTH, add_legend, use_chart_style
from dissonance.report.document import FigureSpec, Panel, Report, Table, build_file_table, render_template
from dissonance.report.findings import MAX_NAMED
from dissonance.report.latex import ScoreTable
from dissonance.report.references import format_inline_citation
from dissonance.report.wording import (
    capitalize_first,
    format_count,
    format_interval,
    format_number,
    join_names,
    shorten_names,
)
from dissonance.scorecards.protocol import FITTED_HEAD
from dissonance.scorecards.ranking import Rankings, Subjects
from dissonance.scorecards.reference import read_reference_scores
from dissonance.scorecards.registry import DATASETS
from dissonance.scorecards.report.likeness import list_links
from dissonance.scorecards.report.terms import ACCURACY, KAPPA, WORDINGS, name_score
from dissonance.scorecards.tables import USER_FAMILY, parse_scores
from dissonance.stats.inference import HIGHER, LOWER, UNDECIDED
from dissonance.stats.ranks import Ranking
from dissonance.stats.records import Records

DEFAULT_FOCUS = "ResNet-50"
"""The model that the page is about if the user gives none."""
_LEADER_COUNT, _MAX_UNABRIDGED = 5, 14
_MEASURE_ORDER = list(dict.fromkeys([KAPPA.measure, *WORDINGS]))
_NO_BREAK = str.maketrans({" ": "\N{NO-BREAK SPACE}", "–": "–\N{WORD JOINER}"})
_MARKERS = {"zero-shot": "s", "prompted": "^"}


@dataclass(frozen=True, eq=False)
class _Board:
    """One ranking, as seen from the subjects that the page is about."""

    dataset: str
    measure: str
    ranking: Ranking
    featured: list[str]
    """The first is the focus, against which the other models are marked."""

    @property
    def verdicts(self) -> dict[str, str]:
        names = self.ranking.names
        return dict(zip(names, self.ranking.verdicts[names.index(self.featured[0])], strict=True))

    def list_models(self, verdict: str) -> list[str]:
        """List the models with `verdict` against the focus, nearest first."""
        names = [name for name, other in self.verdicts.items() if other == verdict]
        return names[::-1] if verdict == HIGHER else names

    def format_rank(self, name: str) -> str:
        _, low, high = self.ranking.ranks[self.ranking.names.index(name)]
        return f"{low}" if low == high else f"{low}–{high}"

    def select_names(self) -> list[str]:
        """List the leaders, the last, and each featured model with its neighbours, in order of rank."""
        names = self.ranking.names
        if len(names) <= _MAX_UNABRIDGED:
            return names
        nearest = [name for verdict in (HIGHER, LOWER) for name in self.list_models(verdict)[:1]]
        indices = {*range(_LEADER_COUNT), len(names) - 1, *map(names.index, nearest)}
        indices |= {names.index(name) + offset for name in self.featured for offset in (-1, 0, 1)}
        return [n for i, n in enumerate(names) if i in indices or {i - 1, i + 1} <= indices]


def _list_boards(rankings: Rankings, subjects: Subjects) -> list[_Board]:
    """The first board is the headline: κ on the first data set that has a rank."""
    boards = []
    for dataset, measure in sorted(
        rankings, key=lambda k: ([*DATASETS].index(k[0]), _MEASURE_ORDER.index(k[1]))
    ):
        names = rankings[dataset, measure].names
        featured = [name for name in subjects.ranked or [DEFAULT_FOCUS] if name in names] or names[:1]
        boards.append(_Board(dataset, measure, rankings[dataset, measure], featured))
    return boards


def build_leaderboard_report(
    ranks: pd.DataFrame,
    rankings: Rankings,
    subjects: Subjects,
    directories: Mapping[tuple[str, bool], str],
) -> Report | None:
    """Return None if nothing has a rank. `directories` is from `get_directories`."""
    if not (boards := _list_boards(rankings, subjects)):
        return None
    rows = {key: group.set_index("model") for key, group in ranks.groupby(["dataset", "measure"])}
    board = boards[0]
    headline = rows[board.dataset, board.measure]
    caption = (
        f"Further right is more like people. {DATASETS[board.dataset].description} Lines are 95% intervals. "
        "Tests are paired, so a model can be shown to be higher although its interval overlaps. "
        "Each range is corrected over that model's own tests, so two models' ranges can disagree slightly."
    )
    for protocol, shape in (("zero-shot", "Squares"), ("prompted", "Triangles")):
        if protocol in set(headline.loc[board.select_names(), "protocol"]):
            caption += f" {shape} are {protocol} models."
    if board.ranking.groups:
        caption += (
            " A group's tests allow for its seeds' spread, so with fewer than five seeds its range can span "
            "all ranks, whatever its score."
        )
    chart = FigureSpec(
        "leaderboard",
        f"Rank by {name_score(board.measure, board.dataset)}",
        caption,
        partial(_plot_leaderboard, board, headline),
        links=list_links(directories, [board.dataset]),
    )
    panel = Panel(
        "all_models",
        "All models",
        "Choose a score and a model to compare with. A column's header sorts by it.",
        lambda: render_template(
            "scorecards/templates/leaderboard.html",
            boards=[_serialize_board(b, rows[b.dataset, b.measure]) for b in boards],
        ),
    )
    matches = [
        f"{name} has the weights of the known model {known}, which is listed once, under your name for it."
        for name, known in subjects.matches.items()
        if name in subjects.ranked
    ]
    findings = [
        f"On {b.dataset}, in {WORDINGS[b.measure].name}, {_describe_ranks(b, b.featured)}."
        for b in boards
        if b.measure != ACCURACY.measure
    ]
    return Report(
        "",
        question=f"Where {'does' if len(board.featured) == 1 else 'do'} "
        f"{join_names(board.featured) if len(board.featured) <= 2 else 'your models'} rank?",
        answer=_write_answer(board, headline, subjects),
        findings=matches + findings,
        lead=chart,
        pictures=[chart, panel],
        tables=[
            _build_rank_table(boards, ranks, directories),
            build_file_table("leaderboard", "every model's score and rank", ranks),
        ],
    )


def _format_ordinal(number: int) -> str:
    suffixes = {} if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}
    return f"{number}{suffixes.get(number % 10, 'th')}"


def _describe_ranks(board: _Board, names: Sequence[str], labels: Mapping[str, str] | None = None) -> str:
    clauses: list[str] = []
    for name in names:
        _, low, high = map(_format_ordinal, board.ranking.ranks[board.ranking.names.index(name)])
        rank = low if low == high else f"{low} to {high}"
        clauses.append(f"{(labels or {}).get(name, name)} {'' if clauses else 'ranks '}{rank}")
    clauses[0] += f" of {len(board.ranking.names)}"
    return join_names(clauses)


def _label_subject(name: str, subjects: Subjects) -> str:
    """Append the step, seed count and known model of `name`, where it has them."""
    notes = [
        f"step {step:,}" for step, subject in subjects.steps.items() if name == subject != f"step {step}"
    ]
    if (count := len(subjects.members.get(name, ()))) > 1:
        notes.append(f"mean of {count}")
    if (known := subjects.matches.get(name, name)) != name:
        notes.append(f"the known {known}")
    return f"{name} ({', '.join(notes)})" if notes else name


def _write_answer(board: _Board, rows: pd.DataFrame, subjects: Subjects) -> list[str]:
    focus, (above, below) = board.featured[0], map(board.list_models, (HIGHER, LOWER))
    labels = {name: _label_subject(name, subjects) for name in board.featured}
    subject = "it" if len(board.featured) == 1 else focus
    ranks = _describe_ranks(board, board.featured[:MAX_NAMED], labels)
    opening = f"{ranks} in {name_score(board.measure, board.dataset)}."
    beaten_by = f"No model is shown to beat {subject}."
    if above:
        verb = "is" if len(above) == 1 else "are"
        count = format_count(len(above), "model")
        beaten_by = f"{count} {verb} shown to beat {subject}: {_list_by_family(above, rows)}."
    beats = (
        _list_by_family(below, rows)
        if len(below) <= MAX_NAMED
        else f"{len(below)}, the nearest being {below[0]}"
    )
    return [opening, beaten_by, f"It is shown to beat {beats or 'none'}."]


def _list_by_family(names: Iterable[str], rows: pd.DataFrame) -> str:
    """Name the models in order of rank or, if they are many, count them by family."""
    selected, sizes = rows[rows.index.isin(list(names))], rows["family"].value_counts()
    if len(selected) <= MAX_NAMED:
        return join_names(selected.index)
    counts, single_names = [], []
    for family, members in selected.groupby("family", sort=False):
        if len(members) == 1 or family == USER_FAMILY:
            single_names += list(members.index)
        else:
            size = sizes[family]
            share = (
                f"{len(members)} of {size}" if len(members) < size else "both" if size == 2 else f"all {size}"
            )
            counts.append(f"{share} {family}s")
    return join_names(counts + single_names)


@use_chart_style
def _plot_leaderboard(board: _Board, rows: pd.DataFrame) -> Figure:
    """Draw the selected models, and a row for each run of omitted ones."""
    verdicts, names, labels = board.verdicts, board.select_names(), shorten_names(rows.index, 32)
    focus = labels[board.featured[0]]
    styles = {
        HIGHER: (PALETTE[1], f"Shown to beat {focus}"),
        UNDECIDED: (MUTED, "Cannot tell"),
        LOWER: (PALETTE[2], "Shown to be below it"),
    }
    lines: list[str | list[str]] = []
    for name in board.ranking.names:
        if name in names:
            lines.append(name)
        elif isinstance(omitted := lines[-1], list):
            omitted.append(name)
        else:
            lines.append([name])
    figure = Figure((WIDTH, 1.15 + 0.235 * len(lines)))
    axes = figure.add_subplot()
    write_column = partial(axes.text, 1.02, transform=axes.get_yaxis_transform(), va="center", size=9)
    write_column(-1, "Rank", weight="bold")
    for position, line in enumerate(lines):
        if isinstance(line, list):
            colours = [styles[verdicts[name]][0] for name in line]
            axes.scatter(rows.loc[line, "value"], np.full(len(line), position), 9, colours, linewidths=0)
            continue
        row, is_featured = rows.loc[line], line in board.featured
        colour, label = (PALETTE[0], "") if is_featured else styles[verdicts[line]]
        axes.plot(row[["low", "high"]], [position] * 2, color=colour, linewidth=1.6, label=label)
        axes.plot(row["value"], position, _MARKERS.get(str(row["protocol"]), "o"), color=colour)
        write_column(position, board.format_rank(line), weight="bold" if is_featured else "normal")
        if is_featured:
            axes.axhspan(position - 0.5, position + 0.5, color=colour, alpha=0.12, linewidth=0)
    axes.set_yticks(
        range(len(lines)), [f"{len(n)} more" if isinstance(n, list) else labels[n] for n in lines], size=9
    )
    for line, text in zip(lines, axes.get_yticklabels(), strict=True):
        text.set(
            color=MUTED if isinstance(line, list) else INK,
            weight="bold" if line in board.featured else "normal",
        )
    if pd.notna(people := rows["people"].iloc[0]):
        axes.axvline(people, color=HUMAN, label="People with each other")
    axes.axvline(rows["baseline"].median(), color=INK, linestyle="--", linewidth=1.1, label="Best baseline")
    axes.set_ylim(len(lines) - 0.5, -0.5)
    axes.set_xlabel(capitalize_first(name_score(board.measure, board.dataset)), fontsize=9)
    axes.locator_params(axis="x", nbins=5)
    axes.grid(axis="y")
    add_legend(figure)
    return figure


def _build_rank_table(
    boards: Sequence[_Board], ranks: pd.DataFrame, directories: Mapping[tuple[str, bool], str]
) -> Table:
    scores, tests, rows = ranks.set_index(["dataset", "measure", "model"]), [], []
    for board in boards:
        for name in board.featured:
            view, score = replace(board, featured=[name]), scores.loc[board.dataset, board.measure, name]
            tests += [
                (name, board.dataset, board.measure, *test)
                for test in view.verdicts.items()
                if test[0] != name
            ]
            rows.append(
                {
                    "data set": next(iter(list_links(directories, [board.dataset])), board.dataset),
                    "measure": WORDINGS[board.measure].name,
                    "model": name,
                    "rank": f"{board.format_rank(name)} of {len(board.ranking.names)}".translate(_NO_BREAK),
                    "score": format_interval(*score[["value", "low", "high"]]).translate(_NO_BREAK),
                    "people": format_number(score["people"]),
                    "nearest shown above": next(iter(view.list_models(HIGHER)), "–"),
                    "nearest shown below": next(iter(view.list_models(LOWER)), "–"),
                }
            )
    shown = pd.DataFrame(rows)
    names = shown["model"].unique()
    return Table(
        "rank_tests",
        f"The rank{f' of {names[0]}' if len(names) == 1 else 's'} on every score",
        "Each score has its own rank, and there is no overall one.",
        pd.DataFrame(tests, columns=["model", "dataset", "measure", "other_model", "other_is"]),
        shown.drop(columns="model") if len(names) == 1 else shown,
        folded=False,
    )


def _serialize_board(board: _Board, rows: pd.DataFrame) -> dict[str, Any]:
    """Each cell is its text and its sort key. Character j of a row's `verdicts` is model j against it."""
    symbols = {HIGHER: "+", LOWER: "-", UNDECIDED: "?"}
    return {
        "label": capitalize_first(name_score(board.measure, board.dataset)),
        "featured": board.featured,
        "references": " ".join(
            f"{label}: {format_number(value, 3)}."
            for label, value in {
                "People": rows["people"].dropna().median(),
                "Best baseline": rows["baseline"].median(),
            }.items()
            if pd.notna(value)
        ),
        "rows": [
            {
                "rank": [board.format_rank(name), row["rank"]],
                **{
                    key: [text, text]
                    for key, text in {
                        "model": name,
                        "family": row["family"],
                        "protocol": row["protocol"],
                    }.items()
                },
                "score": [format_interval(row["value"], row["low"], row["high"], 3), -row["value"]],
                "accuracy": [
                    format_number(100 * row["imagenet_accuracy"], 1),
                    None if pd.isna(row["imagenet_accuracy"]) else -row["imagenet_accuracy"],
                ],
                "verdicts": "".join(map(symbols.__getitem__, verdicts)),
            }
            for (name, row), verdicts in zip(
                rows.to_dict("index").items(), board.ranking.verdicts, strict=True
            )
        ],
    }


def build_paper_tables(records: Records, rankings: Rankings, subjects: Subjects) -> list[ScoreTable]:
    """Build a table for each data set, and one for the rest of the user's `records`, which have no rank."""
    scores = records.scores + parse_scores(subjects.relabel_known(read_reference_scores())).scores
    wordings = [replace(WORDINGS[measure], featured=records.subjects) for measure in _MEASURE_ORDER]
    wordings = [replace(w, digits=3) if w.is_agreement else w for w in wordings]
    tables: dict[str, ScoreTable] = {}
    for board in _list_boards(rankings, subjects):
        if board.dataset in tables:
            continue
        names, count = board.select_names(), len(board.ranking.names)
        rows = tuple(s for name in names for s in scores if (s.subject, s.dataset) == (name, board.dataset))
        note = (
            f"Rank is a 95% range among {count} models in {WORDINGS[board.measure].name}, from paired tests."
        )
        if len(names) < count:
            note += f" Shown are the leaders, the last, and the neighbours of {join_names(board.featured)}."
        for name in board.featured:
            if name in board.ranking.groups:
                note += f" The row {name} is the mean of {len(subjects.members[name])} models."
        dataset = DATASETS[board.dataset]
        note += f" {dataset.description} Data: {format_inline_citation(dataset.publication.reference)}."
        column = {"Rank": {name: board.format_rank(name) for name in names}}
        title = f"Models against people on {board.dataset}"
        tables[board.dataset] = ScoreTable(
            f"scorecard-{board.dataset}", title, Records(rows), wordings, note, column
        )
    rest = tuple(s for s in records.scores if s.dataset not in tables or s.subject.endswith(FITTED_HEAD))
    unranked = ScoreTable("scorecard-unranked", "Scores without a rank", Records(rest), wordings)
    return [*tables.values(), *([unranked] if rest else [])]
