"""Cause-effect pairs as people see them, and their rasters as thumbnails."""

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure

from dissonance.io.images import encode_image
from dissonance.lenses.causality.measures import Pair, compute_positions
from dissonance.report.charts import PALETTE, use_chart_style
from dissonance.report.document import encode_data_uri

PLOT_SIDE = 448
MAX_POINTS = 20_000


def render_scatter_plot(pair: Pair) -> np.ndarray:
    """Render uint8 (448, 448, 3) with the points and range of the raster, and no axis units."""
    canvas = FigureCanvasAgg(_plot_points(*compute_positions(pair)))
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]


def encode_thumbnail(raster: np.ndarray) -> str:
    """Encode `raster` as a data URI, dark on white and oriented like its scatter plot."""
    return encode_data_uri(encode_image(255 - raster[::-1], optimize=True), "image/png")


@use_chart_style
def _plot_points(x: np.ndarray, y: np.ndarray) -> Figure:
    figure = Figure((PLOT_SIDE / 100, PLOT_SIDE / 100), dpi=100, facecolor="white")
    figure.set_layout_engine("none")
    axes = figure.add_axes((0.1, 0.1, 0.87, 0.87), facecolor="white")
    indices = np.linspace(0, len(x) - 1, min(len(x), MAX_POINTS)).astype(int)
    points, repeats = np.unique(np.column_stack([x, y])[indices], axis=0, return_counts=True)
    size = np.interp(np.log10(len(indices)), [2, 3, 4], [24, 12, 5])
    opacity = min(0.8, 5 / len(indices) ** 0.35)
    # Discrete variables give coincident points, so a marker's area encodes their count.
    areas, colours = size * np.sqrt(repeats), np.tile(to_rgba(PALETTE[0]), (len(points), 1))
    colours[:, 3] = 1 - (1 - opacity) ** repeats
    axes.scatter(points[:, 0], points[:, 1], areas, colours, marker="o", linewidths=0, clip_on=False)
    axes.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04), xticks=[], yticks=[])
    axes.set_xlabel("A", fontsize=18, fontweight="bold")
    axes.set_ylabel("B", fontsize=18, fontweight="bold", rotation=0, labelpad=16, va="center")
    return figure
