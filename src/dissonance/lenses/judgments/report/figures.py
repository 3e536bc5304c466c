"""The lens's own figures: experiments, conditions, shape bias, and κ between observers."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from dissonance.lenses.judgments.report.view import ExperimentView
from dissonance.report.charts import (
    DIVERGING,
    HUMAN,
    INK,
    MUTED,
    PALETTE,
    WIDTH,
    add_legend,
    assign_colours,
    draw_chance,
    draw_estimates,
    use_chart_style,
)
from dissonance.report.wording import format_number, measure_text_width, shorten_names

MAX_MODELS, MAX_PEOPLE = 40, 24
"""The maximum numbers of labelled models and people in a figure."""
MAX_COLOURED = len(PALETTE) - 2

_MAX_LABEL_WIDTH = 44
_MEASURES = {"kappa": "Error consistency with {people} (κ)", "accuracy": "Accuracy"}


@use_chart_style
def plot_overview(views: list[ExperimentView]) -> Figure:
    """κ in each experiment: people's with each other, the user's models' with them, and the other models'."""
    people = pd.DataFrame([view.people for view in views])
    models = pd.concat([view.get_table("models").assign(position=index) for index, view in enumerate(views)])
    names = list(models["model"].unique()) if len(models) else []
    named = [name for name in views[0].featured or (names if len(names) <= 3 else []) if name in names][:3]
    figure = Figure((WIDTH, 1.3 + (0.3 + 0.08 * len(named)) * len(views)))
    axes = figure.subplots()
    draw_estimates(axes, range(len(views)), people, "kappa", HUMAN, views[0].people_name.capitalize())
    labels = shorten_names(named, 32)
    for index, (name, colour) in enumerate(assign_colours(named).items(), 1):
        rows = models[models["model"] == name]
        draw_estimates(axes, rows["position"] + 0.14 * index, rows, "kappa", colour, labels[name])
    if len(names) > len(named):
        others = models[~models["model"].isin(named)]
        label = "Other models" if named else "Models"
        axes.plot(others["kappa"], others["position"] - 0.17, "|", color=MUTED, label=label)
    draw_chance(axes, 0)
    axes.set_yticks(range(len(views)), _shorten_labels([view.name or "unnamed" for view in views]))
    axes.set(xlabel=_MEASURES["kappa"].format(people=views[0].people_name), ylim=(len(views) - 0.3, -0.6))
    add_legend(figure)
    return figure


@use_chart_style
def plot_conditions(view: ExperimentView) -> Figure:
    """Plot accuracy and κ by condition: in columns if the labels are short, or else in rows.

    Models beyond `MAX_COLOURED` are grey.
    """
    table, named = view.get_table("conditions"), view.select_models(MAX_COLOURED)
    palette, labels, measures = assign_colours(named), shorten_names(named, 32), _select_measures(view)
    manipulations = table.groupby("condition", sort=False)["manipulation"].first()
    ticks = [textwrap.fill(name or "none", _MAX_LABEL_WIDTH) for name in manipulations.index]
    in_columns = len(ticks) <= 16 and max(map(measure_text_width, ticks)) <= 6
    positions = np.arange(len(ticks)) + 0.3 * manipulations.to_numpy()
    breaks = np.flatnonzero(np.diff(manipulations)) + 1
    row_height = 0.16 + 0.14 * max(len(tick.splitlines()) for tick in ticks)
    figure = Figure((WIDTH, 3.7 if in_columns else 1.4 + row_height * (np.ptp(positions) + 1)))
    panels = figure.subplots(1, len(measures), squeeze=False, sharey=not in_columns)[0]
    for axes, (name, title) in zip(panels, measures.items(), strict=True):
        for (kind, observer), part in table.groupby(["kind", "observer"]):
            rows, offset = part.set_index("condition").reindex(manipulations.index), 0.0
            style: dict[str, Any] = {
                "color": MUTED,
                "alpha": 0.25,
                "linewidth": 0.7,
                "zorder": 1,
                "markersize": 2,
            }
            if kind == "human":
                style = {"color": HUMAN, "markersize": 4, "label": view.people_name.capitalize()}
            elif observer in named:
                style = {"color": palette[observer], "markersize": 3, "label": labels[observer]}
                offset = 0.01 * min(len(ticks), 8) * (named.index(observer) + 1)
            if "label" in style:
                limits = rows[f"{name}_low"], rows[f"{name}_high"]
                draw_bars = axes.vlines if in_columns else axes.hlines
                draw_bars(positions + offset, *limits, color=style["color"], linewidth=1, alpha=0.6)
            points = np.insert([positions + offset, rows[name]], breaks, np.nan, axis=1)  # NaN ends a line.
            axes.plot(*(points if in_columns else points[::-1]), "o-", **style)
        draw_chance(axes, view.sizes["chance_accuracy"] if name == "accuracy" else 0, upright=not in_columns)
        if in_columns:
            axes.set_xticks(positions, ticks, rotation=90 if sum(map(len, ticks)) > 36 else 0)
            axes.set(title=title, xlabel="Condition")
        else:
            axes.set_yticks(positions, ticks, fontsize=8.5)
            axes.set(xlabel=textwrap.fill(title, 28), ylim=(positions[-1] + 0.7, positions[0] - 0.5))
            axes.grid(axis="y")
        if name == "accuracy":
            (axes.set_ylim if in_columns else axes.set_xlim)(0, 1.02)
    add_legend(figure)
    return figure


@use_chart_style
def plot_shape_bias(view: ExperimentView) -> Figure:
    """Figure 4 of Geirhos et al. (2019): a row for each class of shape, with shape answers to the left."""
    table, named = view.get_table("shape_bias_by_class"), view.select_models(MAX_COLOURED)
    first, labels = view.shape_bias[0], shorten_names(named, 32)
    order = table[(table["observer"] == first["observer"]) & (table["kind"] == first["kind"])]
    shapes = order.sort_values("shape_bias", ascending=False)["shape"].tolist()
    figure = Figure((WIDTH, 1.9 + 0.26 * len(shapes)))
    axes, markers = figure.subplots(), iter("os^vP*")
    for row in view.shape_bias:
        if row["kind"] == "human":
            colour, marker = HUMAN, "D"
        elif row["observer"] in named:
            colour, marker = assign_colours(named)[row["observer"]], next(markers)
        else:
            continue
        rows = table[(table["observer"] == row["observer"]) & (table["kind"] == row["kind"])]
        label = view.people_name.capitalize() if row["kind"] == "human" else labels[row["observer"]]
        values = rows.set_index("shape")["shape_bias"].reindex(shapes)
        axes.scatter(
            values, range(len(shapes)), 36, colour, marker=marker, zorder=3, clip_on=False, label=label
        )
        axes.axvline(row["shape_bias"], color=colour, linewidth=1.2)
        axes.axvspan(row["low"], row["high"], color=colour, alpha=0.12, linewidth=0)
    axes.set_yticks(range(len(shapes)), _shorten_labels(list(shapes)))
    axes.set(xlim=(1.02, -0.02), ylim=(len(shapes) - 0.4, -0.6))
    axes.set(xlabel="Shape bias: 1 is always the shape, 0 always the texture", ylabel="Class of the shape")
    axes.tick_params(top=True, labeltop=True)
    axes.grid(axis="y")
    add_legend(figure)
    return figure


@use_chart_style
def plot_kappa_matrix(view: ExperimentView) -> Figure:
    """κ between observers: people by accuracy, then models by their likeness to people."""
    observers = view.get_table("observers")
    people = observers[observers["kind"] == "human"].sort_values("accuracy", ascending=False)["observer"]
    pairs = view.get_table("pairs", ["observer_a", "observer_b", "kappa"])
    if len(people) > MAX_PEOPLE:
        # Where people saw different items, a sample of all of them would have few pairs to show.
        people_pairs = pairs[pairs["observer_a"].isin(people)]
        if len(people_pairs):
            most_paired = people_pairs["observer_a"].value_counts().idxmax()
            people = people[
                people.isin(
                    [most_paired, *people_pairs["observer_b"][people_pairs["observer_a"] == most_paired]]
                )
            ]
    people = people.iloc[np.linspace(0, len(people) - 1, min(len(people), MAX_PEOPLE)).round().astype(int)]
    names = [*people, *view.select_models(MAX_MODELS)]
    pairs = pairs[pairs["observer_a"].isin(names) & pairs["observer_b"].isin(names)]
    a, b = (pd.Index(names).get_indexer(pairs[f"observer_{side}"].astype(str)) for side in "ab")
    kappas = np.full((len(names), len(names)), np.nan)
    kappas[a, b] = kappas[b, a] = pairs["kappa"]

    labels, size = _shorten_labels(list(names)), 9 if len(names) <= 20 else 8
    margin = 1.1 + 0.07 * max(map(measure_text_width, labels), default=0)
    side = margin + max(min(WIDTH - margin, 1.6 + 0.2 * len(names)), 0.13 * len(names))
    figure = Figure((side, side - 0.7))
    axes = figure.subplots()
    image = axes.imshow(kappas, cmap=DIVERGING, vmin=-1, vmax=1, interpolation="none")
    axes.set_xticks(range(len(names)), labels, rotation=90, fontsize=size)
    axes.set_yticks(range(len(names)), labels, fontsize=size)
    for ticks in (axes.get_xticklabels(), axes.get_yticklabels()):
        for label in ticks[: len(people)]:
            label.set_color(HUMAN)
    if 0 < len(people) < len(names):
        axes.axhline(len(people) - 0.5, color=INK, linewidth=0.8)
        axes.axvline(len(people) - 0.5, color=INK, linewidth=0.8)
    for row, column in np.argwhere(~np.isnan(kappas)) if len(names) <= 7 else ():
        colour = "white" if abs(kappas[row, column]) > 0.6 else INK
        text = format_number(kappas[row, column])
        axes.text(column, row, text, ha="center", va="center", fontsize=8, color=colour)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    axes.set_title(view.people_name.capitalize() if len(people) else "", loc="left", color=HUMAN)
    figure.colorbar(image, label="Error consistency (κ)", shrink=0.6).outline.set_visible(False)
    return figure


def _select_measures(view: ExperimentView) -> dict[str, str]:
    """Return the axis title of each measure that has a defined value."""
    has_kappa = bool(view.scored) or pd.notna(view.people.get("kappa"))
    return {
        name: title.format(people=view.people_name)
        for name, title in _MEASURES.items()
        if has_kappa or name != "kappa"
    }


def _shorten_labels(names: list[str], limit: int = 24) -> list[str]:
    """A label for each of `names`, which may repeat."""
    labels = shorten_names(names, limit)
    return [labels[name] for name in names]
