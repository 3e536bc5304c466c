"""The base of results that write their own report and draw themselves in a notebook."""

import html
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from dissonance.errors import warn
from dissonance.io.files import PathLike, replace_outputs
from dissonance.io.text import as_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from dissonance.report.document import Report
    from dissonance.stats.records import Records


class Reportable(ABC):
    """Matplotlib is imported only once a result is asked for its report."""

    @property
    @abstractmethod
    def records(self) -> "Records":
        """The scores and contrasts behind the report's conclusions."""

    @abstractmethod
    def _build_report(self) -> "Report":
        """Make the report."""

    @cached_property
    def report(self) -> "Report":
        """The notices, findings, pictures, tables and summary."""
        report = self._build_report()
        for notice in report.notices:
            warn(notice)
        return report

    @property
    def findings(self) -> list[str]:
        """The report's conclusions, in sentences."""
        return self.report.findings

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Every table of the report, under the name of its CSV file."""
        return {table.name: table.data for table in self.report.tables}

    @property
    def figures(self) -> dict[str, "Figure"]:
        """The report's Matplotlib figures, under the names of their files."""
        return {part.name: part.figure for part in self.report.figures}

    def to_latex(self) -> str:
        """Return the scores as LaTeX tables, with their intervals, baselines and people's scores."""
        from dissonance.report.latex import format_latex

        return format_latex(self.report.score_tables, self.report.notices)

    def save(self, folder: PathLike) -> Path:
        """Write the report into a directory. Returns the path of its page."""
        producer = type(self).__name__
        return replace_outputs(as_path(folder), "report", self._render_files(), producer=producer)[-1]

    def _render_files(self) -> Iterator[tuple[str, str | bytes]]:
        """Yield each file's name and content, with the page last."""
        from dissonance.report.document import render_files

        return render_files(self.report)

    def _repr_html_(self) -> str:
        from dissonance.report.document import render_report

        page = html.escape(str(render_report(self.report)))
        style = "width:100%;height:44rem;border:0"
        return f'<iframe sandbox="allow-scripts" srcdoc="{page}" style="{style}"></iframe>'
