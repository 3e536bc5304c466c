"""Tables of scores as LaTeX, which pdflatex compiles with the packages booktabs and graphicx alone."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import ceil, isnan
from typing import TypeVar

from anyascii import anyascii

from dissonance import __version__
from dissonance.report.findings import Wording
from dissonance.report.power import join_sentences
from dissonance.report.wording import capitalize_first, format_number, format_range, join_names
from dissonance.stats.records import Interval, Records, Score

Item = TypeVar("Item")

_MAX_COLUMNS, _MAX_ROWS = 4, 36
_MAX_PENDING_FLOATS = 18
"""LaTeX fails with "Too many unprocessed floats" unless a longer file allocates more."""
_CHANCE, _BASELINE, _MISSING = "Chance", "Best baseline", "--"
_GREEK_LETTERS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
_MATH_SYMBOLS = {
    **{
        letter: "\\" + (str.lower if letter.islower() else str.title)(name.replace("LAMDA", "LAMBDA"))
        for letter in _GREEK_LETTERS
        for name in unicodedata.name(letter).split()[-1:]
    },
    **{"−": "-", "×": r"\times", "±": r"\pm", "≤": r"\leq", "≥": r"\geq", "≈": r"\approx", "·": r"\cdot"},
    **{"→": r"\rightarrow", "∞": r"\infty", "°": r"^\circ", "²": "^2", "³": "^3", "µ": r"\mu"},
    # The default text font has other glyphs at these positions, or takes them from a bitmap font.
    **{"<": "<", ">": ">", "|": "|", "$": r"\$", "{": r"\{", "}": r"\}", "\\": r"\backslash"},
}
_REPLACEMENTS = {
    **{character: rf"\ensuremath{{{command}}}" for character, command in _MATH_SYMBOLS.items()},
    **{character: f"\\{character}" for character in "&%#_"},
    **{character: rf"\texttt{{\char{ord(character)}}}" for character in '"`~^'},
    **{"[": "{[}", "*": "{*}"},  # At the start of a row, the preceding \\ would take these as arguments.
    **{"–": "{--}", "—": "{---}", "‘": "{`}", "’": "{'}", "“": "{``}", "”": "{''}", "…": r"{\dots}"},
    **{"ß": r"{\ss}", "ø": r"{\o}", "Ø": r"{\O}", "ł": r"{\l}", "Ł": r"{\L}", "ı": r"{\i}"},
    **{"æ": r"{\ae}", "Æ": r"{\AE}", "œ": r"{\oe}", "Œ": r"{\OE}"},
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
        strict=True,
    )
)
"""The accent command for each combining character."""


@dataclass(frozen=True)
class ScoreTable:
    """A row for each subject of `records`, and a column for each measure of `wordings` on each data set."""

    name: str
    """The table's label is `tab:<name>`."""
    title: str
    records: Records
    wordings: Sequence[Wording]
    note: str = ""
    """The end of the caption."""
    columns: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Columns of text before the scores: by header, each subject's cell."""


@dataclass(frozen=True)
class _Column:
    wording: Wording
    dataset: str
    scores: Mapping[str, Score]
    """By subject."""

    @cached_property
    def has_negative_value(self) -> bool:
        return any(round(score.estimate.value, self.wording.digits) < 0 for score in self.scores.values())


def escape_latex(text: str) -> str:
    """Convert plain `text` to ASCII LaTeX. Scripts that the default fonts lack are transliterated."""
    characters = unicodedata.normalize("NFC", " ".join(text.split()))
    pieces = re.split(r"(?<=-)(?=-)|(?<=')(?=')|(?<=,)(?=,)", characters)  # These pairs would form ligatures.
    return "{}".join("".join(map(_escape_character, piece)) for piece in pieces)


def _escape_character(character: str) -> str:
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    if character.isascii():
        return character if character.isprintable() else ""
    base, *marks = list(unicodedata.normalize("NFD", character))
    if not base.isascii() or not base.isalpha() or not _ACCENTS.keys() >= set(marks):
        return "".join(map(_escape_character, anyascii(character)))
    for mark in marks:
        base = f"\\{_ACCENTS[mark]}{{{base}}}"
    return base


def format_latex(tables: Iterable[ScoreTable], notices: Sequence[str] = ()) -> str:
    """Format `tables` as floats for `\\input`, below comments that repeat `notices`."""
    comments = [f"Made with Dissonance {__version__}. Needs \\usepackage{{booktabs,graphicx}}.", *notices]
    header = "\n".join(f"% {_format_comment(comment)}" for comment in comments)
    floats = [text for table in tables for text in _format_floats(table)]
    if len(floats) > _MAX_PENDING_FLOATS:
        header += f"\n\\extrafloats{{{len(floats)}}}"
    return "\n\n".join([header, *floats]) + "\n"


def _format_comment(text: str) -> str:
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def _format_floats(table: ScoreTable) -> Iterator[str]:
    """Split `table` into floats of at most `_MAX_COLUMNS` score columns and `_MAX_ROWS` subjects."""
    scores = [score for score in table.records.scores if not isnan(score.estimate.value)]
    columns = []
    for wording in table.wordings:
        by_dataset: dict[str, dict[str, Score]] = {}
        for score in scores:
            if score.measure == wording.measure:
                by_dataset.setdefault(score.dataset, {})[score.subject] = score
        columns += [_Column(wording, dataset, by_subject) for dataset, by_subject in by_dataset.items()]
    parts = [
        (group, subjects)
        for group in _split_evenly(columns, _MAX_COLUMNS)
        for subjects in _split_evenly(
            [name for name in table.records.subjects if any(name in column.scores for column in group)],
            _MAX_ROWS,
        )
    ]
    for number, (group, subjects) in enumerate(parts, 1):
        title = f"{table.title} ({number} of {len(parts)})" if len(parts) > 1 else table.title
        label = re.sub(r"[^\w-]", "-", anyascii(table.name)) + (f"-{number}" if number > 1 else "")
        yield _format_float(table, group, subjects, title, label)


def _split_evenly(items: Sequence[Item], max_size: int) -> list[Sequence[Item]]:
    count = ceil(len(items) / max_size)
    return [items[ceil(len(items) * i / count) : ceil(len(items) * (i + 1) / count)] for i in range(count)]


def _format_float(
    table: ScoreTable, columns: Sequence[_Column], subjects: Sequence[str], title: str, label: str
) -> str:
    wording, padding = columns[0].wording, [""] * len(table.columns)
    headers = [
        [
            capitalize_first(wording.subject_noun),
            *table.columns,
            *(_capitalize_latin(column.wording.name) for column in columns),
        ],
        ["", *padding, *(column.dataset for column in columns)],
    ]
    rows = []
    for subject in subjects:
        name = escape_latex(subject)
        cells = [rf"\textbf{{{name}}}" if subject in wording.featured else name]
        cells += [escape_latex(column.get(subject, "")) for column in table.columns.values()]
        cells += [
            _format_estimate(column.scores[subject].estimate, column)
            if subject in column.scores
            else _MISSING
            for column in columns
        ]
        rows.append(_format_row(cells, subject))
    references: dict[str, list[str]] = {}
    for index, column in enumerate(columns):
        for name, cell in _format_references(column, subjects):
            references.setdefault(name, [_MISSING] * len(columns))[index] = cell
    order = sorted(references, key=lambda name: (name != _CHANCE, name != _BASELINE))
    reference_rows = [_format_row([escape_latex(name), *padding, *references[name]]) for name in order]
    sections = [[_format_row(map(escape_latex, row)) for row in headers if any(row)], rows, reference_rows]
    has_range = any(" to " in cell for cells in references.values() for cell in cells)
    caption = join_sentences(
        f"{title}. Brackets hold 95% intervals.",
        _describe_people(columns),
        "A range is over the rows, whose reference values differ." if has_range else "",
        table.note,
    )
    return "\n".join(
        [
            r"\begin{table}[tbp]",
            r"\centering\small",
            rf"\caption{{{escape_latex(caption)}}}",
            rf"\label{{tab:{label}}}",
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{@{{}}{'l' * len(headers[0])}@{{}}}}",
            r"\toprule",
            "\n\\midrule\n".join("\n".join(section) for section in sections if section),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    )


def _capitalize_latin(text: str) -> str:
    """Capitalize `text`, unless it starts with a symbol such as κ."""
    return capitalize_first(text) if text[:1].isascii() else text


def _describe_people(columns: Sequence[_Column]) -> str:
    """Say in which columns people's value is their agreement with one another."""
    wordings = [
        column.wording
        for column in columns
        if column.wording.is_agreement and any(not isnan(s.people.value) for s in column.scores.values())
    ]
    if not wordings:
        return ""
    names, people = join_names(dict.fromkeys(wording.name for wording in wordings)), wordings[0].people
    return f"In {names}, {people} are scored against one another."


def _format_row(cells: Iterable[str], subject: str = "") -> str:
    """Join `cells`. A comment keeps the spelling of a `subject` that is not ASCII."""
    return " & ".join(cells) + r" \\" + ("" if subject.isascii() else f" % {_format_comment(subject)}")


def _format_estimate(estimate: Interval, column: _Column) -> str:
    digits = column.wording.digits
    value, low, high = (escape_latex(format_number(number, digits)) for number in estimate)
    if round(estimate.value, digits) >= 0 and column.has_negative_value:
        value = rf"\phantom{{$-$}}{value}"  # This aligns the decimal points.
    return value if isnan(estimate.low) else rf"{value} {{\scriptsize [{low}, {high}]}}"


def _format_references(column: _Column, subjects: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield the row name and cell of chance, the baseline and people, where they are defined."""
    scores, digits = (
        [column.scores[name] for name in subjects if name in column.scores],
        column.wording.digits,
    )
    for name, estimates in (
        (_CHANCE, [Interval(score.chance) for score in scores]),
        (_BASELINE, [Interval(score.baseline) for score in scores]),
        (capitalize_first(column.wording.people), [score.people for score in scores]),
    ):
        if estimates := [estimate for estimate in estimates if not isnan(estimate.value)]:
            values = format_range([estimate.value for estimate in estimates], digits)
            _, lows, highs = zip(*estimates, strict=True)
            interval = Interval(estimates[0].value, min(lows), max(highs))
            yield name, escape_latex(values) if " to " in values else _format_estimate(interval, column)
