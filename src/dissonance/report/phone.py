"""A chart laid out again for a phone: narrow, with its panels stacked and its labels wrapped."""

import math
import re
import textwrap
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.gridspec import GridSpec
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator, MaxNLocator

from dissonance.report.charts import draw_legend, use_chart_style
from dissonance.report.wording import measure_text_width

PHONE_WIDTH = 3.6
"""Inches. A screen of 390 pixels then shows 8-point type at 11 pixels."""
MIN_FONT_SIZE = 8

_MAX_X_TICK_LABELS = 16
_MAX_MATRIX_NAMES, _MATRIX_WIDTH = 12, 11
_MAX_STACKED = 6
_LINE_HEIGHT, _LABEL_GAP = 0.16, 0.14
"""In inches: the height of a line of text, and the minimum space between the labels of two rows."""
_NAME_WIDTH, _TITLE_WIDTH = 18, 28
"""Characters on a line of a row's name, and of a panel's title."""


def has_phone_layout(figure: Figure) -> bool:
    """Return whether `apply_phone_layout` supports `figure`. Other figures scroll sideways."""
    panels = _list_panels(figure)
    one_grid = len({axes.get_gridspec() for axes in panels}) == 1 and not figure.subfigs
    return one_grid and all(map(_can_fit_phone, panels))


def _can_fit_phone(axes: Axes) -> bool:
    names = _list_tick_labels(axes.xaxis)
    if axes.images:  # A heat map stays square, so long names would shrink it both ways.
        return len(names) <= _MAX_MATRIX_NAMES and all(
            measure_text_width(name) <= _MATRIX_WIDTH for name in names
        )
    return len(names) <= _MAX_X_TICK_LABELS


@use_chart_style
def apply_phone_layout(figure: Figure) -> Figure:
    """Rearrange a figure that `has_phone_layout`, in place."""
    panels = _list_panels(figure)
    positions = list(dict.fromkeys(axes.get_subplotspec() for axes in panels))  # Twin axes share a position.
    named_rows = any(_list_tick_labels(axes.yaxis) for axes in panels)
    column_count = 2 if len(positions) > _MAX_STACKED and not named_rows else 1
    row_count = math.ceil(len(positions) / column_count)
    previous_grid = panels[0].get_gridspec()
    assert previous_grid is not None
    height = figure.get_figheight() / previous_grid.nrows
    grid = GridSpec(row_count, column_count, figure)
    for axes in figure.axes:
        if axes.get_subplotspec() and axes not in panels:
            axes.set_visible(False)  # A colour bar may still refer to it, so it cannot be removed.
            axes.set_subplotspec(grid[0])
    for axes in panels:
        axes.set_subplotspec(grid[positions.index(axes.get_subplotspec())])
        if column_count == 1:
            _restore_shared_labels(axes)
        else:
            axes.tick_params(labelleft=panels.index(axes) % 2 == 0, labelbottom=True)
        if isinstance(locator := axes.xaxis.get_major_locator(), MaxNLocator):
            locator.set_params(nbins=4)
            axes.tick_params(axis="x", labelsize=9)
        height = max(height, _wrap_labels(axes, _TITLE_WIDTH // column_count))
    for text in figure.texts:
        if not text.get_rotation():
            text.set_text(_wrap_text(text.get_text(), 44))
    if any(axes.images for axes in panels):  # A heat map is square, so more height would stay blank.
        height = min(height, PHONE_WIDTH * 0.85)
    figure.set_size_inches(PHONE_WIDTH, height * row_count)
    figure.set_layout_engine("constrained", h_pad=0.08)
    _wrap_legends(figure)
    for text in figure.findobj(Text):
        text.set_fontsize(max(float(text.get_fontsize()), MIN_FONT_SIZE))
    return figure


def _list_panels(figure: Figure) -> list[Axes]:
    return [axes for axes in figure.axes if axes.get_subplotspec() and axes.get_visible() and axes.axison]


def _list_tick_labels(axis: Axis) -> list[str]:
    """List the labels of an axis with fixed ticks, such as one of models or classes."""
    locator = axis.get_major_locator()
    if not isinstance(locator, FixedLocator):
        return []
    return axis.get_major_formatter().format_ticks(list(locator()))


def _restore_shared_labels(axes: Axes) -> None:
    """Give a panel the labels that it shared with those beside it."""
    if axes.yaxis.get_label_position() == "left":
        axes.tick_params(labelleft=True, labelbottom=True)
        shared = (other.get_ylabel() for other in axes.get_shared_y_axes().get_siblings(axes))
        axes.set_ylabel(axes.get_ylabel() or next(filter(None, shared), ""))


def _wrap_labels(axes: Axes, width: int) -> float:
    """Wrap the panel's labels. Return the height in inches that the panel's rows need."""
    for text in (axes.title, axes.xaxis.label, axes.yaxis.label):
        text.set_text(_wrap_text(text.get_text(), width))
    if sum(measure_text_width(name) + 1 for name in _list_tick_labels(axes.xaxis)) > 36:
        axes.tick_params(axis="x", labelrotation=90)
    names = [_wrap_text(name, _NAME_WIDTH) for name in _list_tick_labels(axes.yaxis)]
    lines = [name.count("\n") + 1 for name in names]
    if max(lines, default=0) < 2:
        return 0
    axes.set_yticks(axes.get_yticks(), names, linespacing=1.15, fontsize=9)
    row_spacing = max(map(sum, pairwise([1, *lines]))) / 2 * _LINE_HEIGHT + _LABEL_GAP
    positions, (bottom, top) = sorted(axes.get_yticks()), axes.get_ylim()
    rows = abs(top - bottom) / min((b - a for a, b in pairwise(positions)), default=1)
    return 1.0 + rows * row_spacing


def _wrap_legends(figure: Figure) -> None:
    for legend in list(figure.legends):
        labels = [_wrap_text(text.get_text(), 44) for text in legend.get_texts()]
        legend.remove()
        rows = draw_legend(figure, [handle for handle in legend.legend_handles if handle], labels)
        figure.set_figheight(figure.get_figheight() + (rows - 1) * (_LINE_HEIGHT + 0.03))


def _wrap_text(text: str, width: int) -> str:
    """Wrap `text` at spaces, and in a long name also after dots, slashes and underscores."""
    lines = []
    for paragraph in text.split("\n"):
        characters = max(width * len(paragraph) // max(measure_text_width(paragraph), 1), 1)
        lines.append("")
        for word in re.split(r"(?<=[ _/-])|(?<=\.)(?=\D)", paragraph):
            if lines[-1] and len(lines[-1] + word.rstrip()) > characters:
                lines.append("")
            lines[-1] += word
            if len(lines[-1].rstrip()) > characters:
                lines[-1:] = textwrap.wrap(lines[-1], characters, drop_whitespace=False)
    return "\n".join(line.strip() for line in lines)
