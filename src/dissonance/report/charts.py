"""The style that all figures share: colours, fonts, and the marks for an estimate, people and chance."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, wraps
from typing import Any, ParamSpec

import matplotlib
import pandas as pd
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.text import Text
from numpy.typing import ArrayLike

from dissonance.report.wording import measure_text_width

INK, MUTED, FAINT = "#1d2330", "#667085", "#e4e7ec"
HUMAN = "#d55e00"
"""People's colour, in every figure."""
PALETTE = ("#0072b2", "#009e73", "#8f5fbf", "#c99700", "#56b4e9", "#cc79a7", "#5c6b2f", "#7a4b2a")
DIVERGING = matplotlib.colormaps["RdBu_r"].with_extremes(bad="#d0d5dd")
"""For values about zero: red above, blue below, grey where there is none."""
WIDTH = 8.0
"""The page's full width, in inches."""

_DEFAULT_FONT = "DejaVu Sans"
_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "text.color": INK,
    "text.parse_math": False,  # A name with dollar signs in it is not a formula.
    "axes.edgecolor": MUTED,
    "axes.labelcolor": INK,
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # An automatic position measures every tick label again in each draw.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=PALETTE),
    "grid.color": FAINT,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.4,
    "figure.labelsize": 10,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "ytick.labelcolor": INK,
    "xtick.labelcolor": INK,
    "figure.constrained_layout.use": True,
}

Arguments = ParamSpec("Arguments")


def use_chart_style(draw: Callable[Arguments, Figure]) -> Callable[Arguments, Figure]:
    """Draw in the shared style, without touching the user's Matplotlib settings. Use `Figure`, not pyplot."""

    @wraps(draw)
    def draw_with_style(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Figure:
        with matplotlib.rc_context(_STYLE):
            figure = draw(*args, **kwargs)
            _add_fallback_fonts(figure)
            return figure

    return draw_with_style


def assign_colours(names: Iterable[str]) -> dict[str, str]:
    """Assign colours in the alphabetical order of `names`, so that they match across figures."""
    return {name: PALETTE[i % len(PALETTE)] for i, name in enumerate(sorted(set(names)))}


def draw_estimates(
    axes: Axes,
    positions: ArrayLike,
    rows: pd.DataFrame,
    name: str,
    colour: str | Sequence[str],
    label: str = "",
) -> None:
    """Draw the columns `name`, `name_low` and `name_high` as dots and intervals at `positions`."""
    axes.hlines(positions, rows[f"{name}_low"], rows[f"{name}_high"], colour, linewidth=1.6)
    axes.scatter(rows[name], positions, 32, colour, zorder=3, label=label)
    axes.grid(axis="y")


def draw_people(axes: Axes, row: Mapping[str, float] | pd.Series, name: str, label: str = "") -> None:
    """Draw `row[name]` as a vertical line, and its interval as a band, unless it is missing."""
    if pd.notna(row.get(name)):
        axes.axvline(row[name], color=HUMAN, label=label)
        axes.axvspan(row[f"{name}_low"], row[f"{name}_high"], color=HUMAN, alpha=0.16, linewidth=0)
        axes.use_sticky_edges = False


def draw_chance(axes: Axes, value: float, *, upright: bool = True) -> None:
    (axes.axvline if upright else axes.axhline)(value, color=MUTED, linestyle=":", label="Chance")


def add_legend(figure: Figure, keys: Sequence[Artist] = ()) -> None:
    """Add a legend above `figure` with each distinct label of its artists, followed by `keys`."""
    marks = [mark for axes in figure.axes for mark in axes.get_legend_handles_labels()[0]]
    marks_by_label = {str(mark.get_label()): mark for mark in [*marks, *keys]}
    draw_legend(figure, list(marks_by_label.values()), list(marks_by_label))


def draw_legend(figure: Figure, marks: Sequence[Artist], labels: Sequence[str]) -> int:
    """Put a legend above a figure, in as many columns as fit. Returns the number of its rows."""
    line_width = figure.get_figwidth() * 15.5  # Characters on a line.
    widths = [measure_text_width(label) + 6 for label in labels]
    columns = max(len(labels) if sum(widths) <= line_width else int(line_width // max(widths)), 1)
    figure.legend(marks, labels, loc="outside upper center", ncols=columns)
    return math.ceil(len(labels) / columns)


def _add_fallback_fonts(figure: Figure) -> None:
    """Use installed fonts for the characters that Matplotlib's default font lacks."""
    texts = figure.findobj(Text)
    missing = {character for text in texts for character in text.get_text() if not character.isascii()}
    missing -= _read_characters(font_manager.findfont(_DEFAULT_FONT))
    if not missing:
        return
    families = [_DEFAULT_FONT]
    for font in sorted(
        font_manager.fontManager.ttflist, key=lambda font: ("Sans" not in font.name, font.name)
    ):
        # Last Resort has a placeholder for every character.
        is_usable = font.style == "normal" and font.weight == 400 and not font.name.startswith("Last Resort")
        if missing and is_usable and (covered := missing & _read_characters(font.fname)):
            families.append(font.name)
            missing -= covered
    for text in texts:
        text.set_fontfamily([*families, "sans-serif"])


@cache
def _read_characters(font_path: str) -> frozenset[str]:
    try:
        return frozenset(map(chr, font_manager.get_font(font_path).get_charmap()))
    except (OSError, RuntimeError):  # Matplotlib's list can name a font that has been removed.
        return frozenset()
