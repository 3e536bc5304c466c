"""The grid's figures and interactive panels, including Figures 2 and 3 of Kazama et al."""

import base64
import io
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from dissonance.io.images import encode_image
from dissonance.lenses.grid.analysis import ITEM, Grid
from dissonance.report.charts import INK, MUTED, PALETTE, WIDTH, add_legend, use_chart_style
from dissonance.report.document import encode_data_uri, render_template
from dissonance.report.findings import Wording
from dissonance.report.scores import plot_scores
from dissonance.report.wording import shorten_names

MAX_LEGEND = 20
_CLASS_COLOURS = (PALETTE[0], PALETTE[3], *PALETTE[1:3], *PALETTE[4:])


def assign_class_colours(grid: Grid) -> dict[str, str]:
    labels = sorted(grid.images["label"].unique())
    if len(labels) <= len(_CLASS_COLOURS):
        return dict(zip(labels, _CLASS_COLOURS, strict=False))
    colour_map = matplotlib.colormaps["tab20"]
    return {
        label: matplotlib.colors.to_hex(colour_map((2 * i + i // 10 % 2) % 20))
        for i, label in enumerate(labels)
    }


@use_chart_style
def plot_accuracy(grid: Grid, wording: Wording) -> Figure:
    """Draw the shared score chart, with a band for the other draws of the few examples."""
    figure = plot_scores(grid.records, [wording])
    (axes,), low, high = figure.axes, grid.accuracy["redrawn_low"], grid.accuracy["redrawn_high"]
    axes.barh(
        range(len(low)), high - low, 0.4, low, color=MUTED, alpha=0.18, label="Other draws of the examples"
    )
    axes.set_xlim(-0.02, 1.02)
    figure.legends.clear()
    add_legend(figure)
    return figure


@use_chart_style
def plot_inputs(grid: Grid, items: Sequence[str], stimulus: Callable[[str], np.ndarray]) -> Figure:
    """Plot the paper's Figure 2: people's and machines' inputs for `items`, and the correct machines."""
    figure, images = Figure((WIDTH, 2.7)), grid.images.set_index("id")
    for part, item in zip(figure.subfigures(1, len(items), squeeze=False)[0], items, strict=True):
        raster = imread(io.BytesIO(base64.b64decode(images["thumbnail"][item].partition(",")[2])))
        for axes, pixels in zip(part.subplots(1, 2), (stimulus(item), raster), strict=True):
            axes.imshow(pixels, "gray", vmin=0, vmax=1)
            axes.set_axis_off()
        part.suptitle(
            f"{item}: {images['label'][item]}\nRight: {list_correct_machines(grid, item)}", fontsize=10
        )
    return figure


@use_chart_style
def plot_maps(grid: Grid, item: str) -> Figure:
    """Plot the paper's Figure 3: each t-SNE map, and its region around `item`."""
    colour, maps = assign_class_colours(grid), grid.map.groupby("representation", sort=False)
    figure = Figure((max(WIDTH / 2 * len(maps), 5), WIDTH + 0.6))
    neighbours = grid.neighbours[(grid.neighbours["item"] == item) & (grid.neighbours["knowledge"] == "all")]
    for (name, points), (overview, zoom) in zip(
        maps, figure.subplots(2, len(maps), squeeze=False).T, strict=True
    ):
        coordinates = points.set_index("id")[["x", "y"]]
        centre = coordinates.loc[item]
        others = coordinates.loc[neighbours.loc[neighbours["representation"] == name, "neighbour"]]
        radius = max(1.2 * (others - centre).abs().max(axis=None), 0.06)
        for axes, size in ((overview, 9), (zoom, 45)):
            _draw_map(axes, points, colour, size)
            axes.scatter(*centre, s=size * 4 + 60, facecolor="none", edgecolor=INK, linewidths=1.5)
        for other in others.to_numpy():
            zoom.plot(*zip(centre, other, strict=True), color=INK, linewidth=0.7, zorder=0)
        overview.add_patch(Rectangle(tuple(centre - radius), 2 * radius, 2 * radius, fill=False, color=MUTED))
        overview.set(title=name, xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
        x, y = centre
        zoom.set(title=f"{name}, around {item}", xlim=(x - radius, x + radius), ylim=(y - radius, y + radius))
    if len(colour) <= MAX_LEGEND:
        labels = shorten_names(colour)
        keys = [
            Line2D([], [], marker="o", linestyle="", color=class_colour, label=labels[name])
            for name, class_colour in colour.items()
        ]
        add_legend(figure, keys)
    return figure


def _draw_map(axes: Axes, points: pd.DataFrame, colour: dict[str, str], size: float) -> None:
    axes.scatter(points["x"], points["y"], s=size, c=points["label"].map(colour), alpha=0.75, linewidths=0)
    axes.set(xticks=[], yticks=[], aspect="equal")
    axes.spines[:].set_visible(True)


def render_explorer(grid: Grid, items: list[str]) -> Markup:
    """Render the neighbours panel. Images are referenced by row index, which is the same in all maps."""
    colour, maps = assign_class_colours(grid), grid.map.groupby("representation", sort=False)
    images = grid.images.set_index("id").loc[grid.map["id"].unique()].reset_index()
    indices = {name: i for i, name in enumerate(images["id"])}
    classes = {name: i for i, name in enumerate(colour)}
    neighbours = grid.neighbours[grid.neighbours["item"].isin(items)].groupby(["machine", "item"])
    neighbour_ids = neighbours["neighbour"].agg(list)
    responses = grid.trials.set_index(["observer", "item"])["response"]

    def describe_machine(cell: Any) -> dict[str, object]:
        answers = [classes[responses[cell.machine, item]] for item in items]
        rows = [[indices[other] for other in neighbour_ids[cell.machine, item]] for item in items]
        return {"name": cell.machine, "k": cell.k, "answers": answers, "neighbours": rows}

    cells = grid.accuracy.groupby("representation", sort=False)
    data = {
        "classes": list(colour.items()),
        "images": [[image.id, classes[image.label], image.thumbnail] for image in images.itertuples()],
        "items": [indices[item] for item in items],
        "maps": [
            {
                "name": name,
                "coordinates": points[["x", "y"]].to_numpy().tolist(),
                "machines": [describe_machine(cell) for cell in cells.get_group(name).itertuples()],
            }
            for name, points in maps
        ],
    }
    total = int((grid.images["role"] == ITEM).sum())
    return render_template(
        "lenses/grid/templates/neighbours.html", data=data, legend=len(colour) <= MAX_LEGEND, total=total
    )


def list_correct_machines(grid: Grid, item: str) -> str:
    trials = grid.trials[grid.trials["item"] == item]
    return ", ".join(trials["observer"][trials["response"] == trials["truth"]]) or "no machine"


def render_inputs(grid: Grid, items: Sequence[str], stimulus: Callable[[str], np.ndarray]) -> Markup:
    images = grid.images.set_index("id")
    cards = [
        {
            "item": item,
            "label": images["label"][item],
            "right": list_correct_machines(grid, item),
            "plot": encode_data_uri(encode_image(stimulus(item)), "image/png"),
            "raster": images["thumbnail"][item],
        }
        for item in items
    ]
    return render_template("lenses/grid/templates/inputs.html", cards=cards)
