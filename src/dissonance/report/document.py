"""The parts of a report, and their rendering into a page and files."""

import base64
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.text import Text

from dissonance import __version__
from dissonance.io.files import replace_outputs
from dissonance.io.tables import format_csv
from dissonance.report.encoding import encode_figure
from dissonance.report.latex import ScoreTable, format_latex
from dissonance.report.phone import apply_phone_layout, has_phone_layout
from dissonance.report.references import UndefinedTerms, format_bibliography
from dissonance.report.wording import format_cell, format_cells, measure_text_width

MAX_ROWS_SHOWN = 60
_LATEX_FILE = "scores.tex"
_MEDIA_TYPES = {"png": "image/png", "svg": "image/svg+xml"}
_MAX_WORD_WIDTH = 14
"""In characters. A wider word in a table cell may be broken across lines."""
_LIBRARIES = (
    "numpy",
    "scipy",
    "pandas",
    "scikit-image",
    "scikit-learn",
    "torch",
    "timm",
    *(["openvino"] if find_spec("openvino") else []),  # Some platforms have none.
)

templates = jinja2.Environment(
    loader=jinja2.PackageLoader("dissonance", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
templates.filters["cell"] = format_cell
templates.tests["unbroken"] = lambda text: _measure_longest_word(text) > _MAX_WORD_WIDTH


@dataclass(frozen=True)
class Link:
    """A link to another page, by its path from this one. It can be a cell of a table's `shown` rows."""

    text: str
    path: str

    @property
    def url(self) -> str:
        return quote(self.path, safe="/#")

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class PageFigure:
    uri: str
    phone_uri: str
    """The same chart laid out for a narrow screen, or "" if it has to be scrolled there."""
    width: float
    """In inches."""
    text: str


@dataclass(eq=False)
class FigureSpec:
    """A figure, saved as `figures/<name>.pdf` and as SVG, or as PNG if it holds photos or many marks."""

    name: str
    title: str
    caption: str
    draw: Callable[[], Figure]
    raster: bool = False
    on_page: bool = True
    """False for a figure that is only saved, because a panel shows the same thing."""
    folded: bool = False
    """Whether its section of the page is collapsed initially."""
    links: Sequence[Link] = ()
    """The reports behind the chart, which are listed below it."""
    _page: PageFigure | None = field(default=None, init=False, repr=False)

    @cached_property
    def figure(self) -> Figure:
        """Drawn on first use. The caller's changes to it are saved."""
        return self.draw()

    @property
    def page(self) -> PageFigure:
        if self._page is None:
            self._encode_variants()
        assert self._page is not None
        return self._page

    @property
    def text(self) -> str:
        """All visible text, in which glossary terms are looked up."""
        return f"{self.title} | {self.caption} | {self.page.text}"

    def encode(self) -> bytes:
        """Encode `figure` as PNG if `raster`, or else as SVG."""
        return encode_figure(self.figure, self._format)[self._format]

    def render_files(self) -> dict[str, bytes]:
        """Return the content of each file, by its path from the page."""
        contents = self._encode_variants("pdf")
        return {f"figures/{self.name}.{suffix}": content for suffix, content in contents.items()}

    @property
    def _format(self) -> str:
        return "png" if self.raster else "svg"

    def _encode_variants(self, *other_formats: str) -> dict[str, bytes]:
        """Encode the figure and set `page`. It is drawn once, unless a caller holds `figure`."""
        is_shared = "figure" in vars(self)
        figure = self.figure if is_shared else self.draw()
        contents = encode_figure(figure, self._format, *other_formats)
        uri = encode_data_uri(contents[self._format], _MEDIA_TYPES[self._format])
        width, phone_uri = figure.get_figwidth(), ""
        text = " | ".join(text.get_text() for text in figure.findobj(Text))
        if self.on_page and not self.raster and has_phone_layout(figure):
            narrow = apply_phone_layout(self.draw() if is_shared else figure)
            phone_uri = encode_data_uri(encode_figure(narrow, "svg")["svg"], _MEDIA_TYPES["svg"])
        self._page = PageFigure(uri, phone_uri, width, text)
        return contents


@dataclass
class Panel:
    """A part of the page with its own HTML, from `render_template`, such as a gallery."""

    name: str
    title: str
    caption: str
    html: Callable[[], Markup]
    on_page: bool = True
    folded: bool = False

    @property
    def text(self) -> str:
        return f"{self.title} | {self.caption}"


@dataclass(frozen=True)
class PageTable:
    headers: list[str]
    rows: list[list[tuple[str, str]]]
    """Each cell's text, and the URL that it links to or ""."""

    @property
    def min_width(self) -> int:
        """In characters, with every cell wrapped."""
        columns = zip(self.headers, *([text for text, _ in row] for row in self.rows), strict=True)
        return sum(min(max(map(_measure_longest_word, column)), _MAX_WORD_WIDTH) + 2 for column in columns)


@dataclass(eq=False)
class Table:
    """A table, saved without its index as `<name>.csv`. The page shows `shown`, or else its first rows."""

    name: str
    title: str
    caption: str
    data: pd.DataFrame
    shown: pd.DataFrame | None = None
    on_page: bool = True
    folded: bool = True
    """False for a table that is expanded, after the pictures."""
    headers: dict[str, str] = field(default_factory=dict)
    """The page's header for each column name."""
    digits: int = 2
    """The decimals of the fractions that are not yet text."""

    @property
    def page(self) -> PageTable:
        data = self.data.head(MAX_ROWS_SHOWN) if self.shown is None else self.shown
        rows = [
            [
                (text, value.url if isinstance(value, Link) else "")
                for text, value in zip(texts, values, strict=True)
            ]
            for texts, values in zip(
                format_cells(data, self.digits), data.itertuples(index=False), strict=True
            )
        ]
        names = map(str, data.columns)
        return PageTable(
            [self.headers.get(name, name if " " in name else name.replace("_", " ")) for name in names], rows
        )

    @property
    def text(self) -> str:
        page = self.page
        return " | ".join(
            [self.title, self.caption, *page.headers, *(t for row in page.rows for t, _ in row)]
        )


def build_file_table(name: str, description: str, data: pd.DataFrame) -> Table:
    """Build a table that is saved, and only listed on the page."""
    return Table(name, "", description, data, on_page=False)


@dataclass
class Report:
    """A page: a question and its answer, then figures, collapsed sections and the methods.

    All text is plain text, and is escaped.
    """

    title: str
    subtitle: str = ""
    notices: list[str] = field(default_factory=list)
    """Warnings that are displayed beside the answer, such as that the people are simulated."""
    findings: list[str] = field(default_factory=list)
    """Every conclusion, with its numbers. They are collapsed if `answer` is not empty."""
    pictures: list[FigureSpec | Panel] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    """Headline figures, settings and seeds, for `summary.json`."""
    credit: str = ""
    question: str = ""
    answer: list[str] = field(default_factory=list)
    """At most three plain sentences."""
    lead: FigureSpec | Table | None = None
    """The chart or table of verdicts under the answer. A table has a file if it is in `tables`."""
    topics: list[str] = field(default_factory=list)
    """The sections of the glossary whose terms the page defines, each where it first appears."""
    methods: list[str] = field(default_factory=list)
    """The sentences of the methods paragraph. Each work that they cite gets a BibTeX entry."""
    chapters: list["Report"] = field(default_factory=list)
    """The reports that `join_reports` combined into this one."""
    score_tables: list[ScoreTable] = field(default_factory=list)
    """The scores for a paper, which are saved as `latex_file`."""
    latex_file: str = _LATEX_FILE
    parent: Link | None = None
    """The page that this report is a part of, which its header links to."""

    @property
    def figures(self) -> list[FigureSpec]:
        """Each figure among `pictures` and the chapters' leads, once."""
        parts = [*self.pictures, *(chapter.lead for chapter in self.chapters or [self])]
        return list(dict.fromkeys(part for part in parts if isinstance(part, FigureSpec)))

    def extend(self, other: "Report") -> None:
        """Add another part of the same report. The first question, answer and lead are kept."""
        self.notices += [notice for notice in other.notices if notice not in self.notices]
        self.findings += other.findings
        self.pictures += other.pictures
        self.tables += other.tables
        self.score_tables += other.score_tables
        self.latex_file = other.latex_file if self.latex_file == _LATEX_FILE else self.latex_file
        self.summary |= other.summary
        self.credit = self.credit or other.credit
        self.question = self.question or other.question
        self.answer = self.answer or other.answer
        self.lead = self.lead or other.lead
        self.topics += [topic for topic in other.topics if topic not in self.topics]
        self.methods += [sentence for sentence in other.methods if sentence not in self.methods]
        if self.chapters:
            self.chapters.append(other)

    def list_page_parts(self, *, folded: bool) -> list[FigureSpec | Panel | Table]:
        """List the page's pictures and tables, except the lead, that are `folded` or not."""
        parts: list[FigureSpec | Panel | Table] = [*self.pictures, *self.tables]
        return [part for part in parts if part.on_page and part.folded == folded and part is not self.lead]


def join_reports(title: str, chapters: Sequence[Report]) -> Report:
    """Combine `chapters` into one report, in which each keeps its question and answer."""
    report = Report(title, chapters[0].subtitle if chapters else "")
    for chapter in chapters:
        report.extend(chapter)
    report.chapters = list(chapters)
    return report


def render_template(template: str, **values: Any) -> Markup:
    return Markup(templates.get_template(template).render(**values))


def encode_data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def render_report(report: Report) -> str:
    """Render a self-contained page."""
    methods = " ".join([*report.methods, f"The analysis was made with Dissonance {__version__}."])
    return render_template(
        "report/templates/page.html",
        report=report,
        terms=UndefinedTerms(report.topics),
        methods=methods,
        bibtex=format_bibliography(f"{methods} {report.credit}"),
    )


def write_report(report: Report, output_directory: Path) -> Path:
    """Write the page, tables, figures and summary over a previous report's. Return the page's path."""
    return replace_outputs(output_directory, "report", render_files(report))[-1]


def render_files(report: Report) -> Iterator[tuple[str, str | bytes]]:
    """Yield the relative path and content of each file, with the page last."""
    summary = report.summary | {"question": report.question, "answer": report.answer}
    summary |= {"findings": report.findings, "notices": report.notices, "methods": report.methods}
    summary["versions"] = {"dissonance": __version__} | {library: version(library) for library in _LIBRARIES}
    for figure in report.figures:
        yield from figure.render_files().items()
    yield from ((f"{table.name}.csv", format_csv(table.data)) for table in report.tables)
    if report.score_tables:
        yield report.latex_file, format_latex(report.score_tables, report.notices)
    yield "summary.json", json.dumps(_to_json_value(summary), indent=1, ensure_ascii=False) + "\n"
    yield "index.html", render_report(report)


def _measure_longest_word(text: str) -> int:
    return max(map(measure_text_width, text.split()), default=0)


def _to_json_value(value: Any) -> Any:
    """Convert `value` to strict JSON types: NaN becomes None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if value is pd.NA or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return str(value) if isinstance(value, Path) else value
