"""Reveal's segment orderings, which are frozen when select ends, and models' results under them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dissonance.collect.assignment import get_quota, read_open_slots
from dissonance.collect.responses import read_tidy_table
from dissonance.errors import DissonanceError, format_list
from dissonance.io.explanations import HUMAN, RANDOM
from dissonance.stats.inference import create_rng
from dissonance.stats.rankings import plackett_luce, reveal_order
from dissonance.study.database import Connection, open_transaction, write_fact
from dissonance.study.directory import Study
from dissonance.study.explanations import (
    hash_order,
    read_counts,
    read_imported_models,
    read_models,
    read_runs,
)
from dissonance.study.imported import read_evidence, read_maps
from dissonance.study.model_names import record_weights
from dissonance.study.run_queries import Mode, list_removed_selectors, read_selectors
from dissonance.study.trial_queries import (
    get_reported_mode,
    insert_orderings,
    read_closed_tasks,
    read_ordering_names,
    read_orderings,
)

Values = dict[str, np.ndarray]
"""Segment values by image."""
Orders = dict[str, dict[str, list[int]]]
"""The segments in reveal order, by ordering and then by image."""


def open_reveal(study: Study, mode: Mode) -> None:
    """Freeze every ordering, if select has ended and none is frozen. Raises if one lacks an image."""
    values = _select_reveal_models(study)
    with open_transaction(study, "read") as connection:
        selectors = read_selectors(connection)
    if (human_values := _aggregate_human_values(study, mode)) or get_quota(study, "select"):
        values[HUMAN] = human_values
    if study.settings.reveal.random_control:
        values[RANDOM] = dict.fromkeys(study.items, np.zeros(study.manifest.n_segments))
    for name, by_image in values.items():
        if missing := [image for image in study.items if image not in by_image]:
            remedy = (
                "Collect the rest with select, or import them."
                if name == HUMAN
                else "Explain or import the rest, or name the models to use as reveal.models in study.toml."
            )
            raise DissonanceError(
                f"Reveal cannot open: the ordering {name!r} lacks {format_list(missing, 3)}. {remedy}"
            )
    rows = [
        {
            "mode": mode,
            "name": name,
            "image": image,
            "segments": _compute_order(study, name, image, by_image[image]),
        }
        for name, by_image in values.items()
        for image in study.items
    ]
    with open_transaction(study) as connection:
        unfilled = read_open_slots(connection, study, mode, "select", [""])
        # If `selectors` changed during the fit, `rows` is out of date, and the next arrival fits again.
        is_current = mode != "real" or selectors == read_selectors(connection)
        if is_current and not unfilled and not read_ordering_names(connection, mode):
            insert_orderings(connection, rows)
            if mode == "real":
                record_weights(connection, study, values)
                _record_freeze(connection, study)


def _record_freeze(connection: Connection, study: Study) -> None:
    """Store the participants in the human ordering, and close select."""
    write_fact(connection, "frozen from", read_selectors(connection))
    if get_quota(study, "select"):
        write_fact(connection, "closed", sorted({*read_closed_tasks(connection, "real"), "select"}))


def find_outdated_orderings(study: Study, values: dict[str, Values]) -> list[str]:
    """Return the models whose frozen ordering differs from the one that `values` gives."""
    with open_transaction(study, "read") as connection:
        frozen = read_orderings(connection, get_reported_mode(connection))
    pixel_maps = read_imported_models(study)

    def is_current(name: str, image: str, order: list[int]) -> bool:
        current_values = values[name][image]
        # Older studies ranked a map's segments by sum instead of mean, so either order is current.
        if order == _compute_order(study, name, image, current_values):
            return True
        return name in pixel_maps and order == _compute_order(
            study, name, image, _compute_pixel_means(study, image, current_values)
        )

    comparable = [row for row in frozen if row.image in values.get(row.name, ())]
    return sorted({row.name for row in comparable if not is_current(row.name, row.image, row.segments)})


def get_current_orders(study: Study) -> Orders:
    """Return every ordering and a random one: frozen if it is, and otherwise computed now."""
    with open_transaction(study, "read") as connection:
        mode = get_reported_mode(connection)
        frozen = read_orderings(connection, mode)
    values = {HUMAN: _aggregate_human_values(study, mode)} | _read_ranked_model_values(study, study.items)
    values[RANDOM] = dict.fromkeys(study.items, np.zeros(study.manifest.n_segments))
    orders = {
        name: {
            image: _compute_order(study, name, image, image_values)
            for image, image_values in by_image.items()
        }
        for name, by_image in values.items()
        if by_image
    }
    for row in frozen:
        orders.setdefault(row.name, {})[row.image] = row.segments
    return orders


def compute_preview_orders(study: Study, images: list[str]) -> dict[str, tuple[str, list[int]]]:
    """Return an ordering's name and order for each of `images`, without freezing anything."""
    values = {
        HUMAN: _aggregate_human_values(study, "real", images)
        or _aggregate_human_values(study, "simulated", images)
    }
    values |= _read_ranked_model_values(study, images)
    orders = {}
    for image in images:
        name = next((n for n in values if image in values[n]), RANDOM)
        image_values = np.zeros(study.manifest.n_segments) if name == RANDOM else values[name][image]
        orders[image] = name, _compute_order(study, name, image, image_values)
    return orders


def _compute_order(study: Study, name: str, image: str, values: np.ndarray) -> list[int]:
    return reveal_order(values, create_rng(study.settings.seed, "reveal", name, image)).tolist()


def _compute_pixel_means(study: Study, image: str, mass: np.ndarray) -> np.ndarray:
    """A map's mean in each segment, scaled and rounded so that the segments of a flat region are tied."""
    means = mass / np.bincount(study.segments(image).ravel())
    return (means / (np.abs(means).max() or 1)).round(10)


def _read_ranked_model_values(study: Study, images: Collection[str]) -> dict[str, Values]:
    """Return the values that each model's ordering ranks: Shapley values, or a map's mean per pixel."""
    models = read_models(study)
    return {
        name: {
            image: _compute_pixel_means(study, image, values) if name in models.pixel_maps else values
            for image, values in by_image.items()
            if image in images
        }
        for name, by_image in models.values.items()
    }


def _select_reveal_models(study: Study) -> dict[str, Values]:
    values = _read_ranked_model_values(study, study.items)
    names = study.settings.reveal.models or tuple(values)
    if not names:
        raise DissonanceError(
            f"Reveal cannot open: {study.path} has no model's ordering. Run `dissonance explain`."
        )
    if reserved_names := {HUMAN, RANDOM} & set(names):
        raise DissonanceError(
            f"Reveal cannot open: a model may not be named {format_list(sorted(reserved_names))}."
        )
    return {name: values.get(name, {}) for name in names}


def _aggregate_human_values(study: Study, mode: Mode, images: list[str] | None = None) -> Values:
    """Fit each image's selections. An image with none takes the mean of its maps and evidence."""
    requested = set(images or study.items)
    maps, evidence = read_maps(study), read_evidence(study)
    maps, evidence = (
        rows[rows["image"].isin(requested) & (~rows["simulated"].astype(bool) | (mode == "simulated"))]
        for rows in (maps[maps["kind"] == "human"], evidence)
    )
    masses = defaultdict(list)
    for image, mass in zip(maps["image"], maps["mass"], strict=True):
        masses[image].append(mass)
    for (_, image), rows in evidence.groupby(["source", "image"]):
        areas = np.bincount(study.segments(str(image)).ravel())
        masses[image].append(np.mean(rows["per_pixel"].tolist(), axis=0) * areas)
    values = {
        image: _compute_pixel_means(
            study, image, np.mean([mass / (mass.sum() or 1) for mass in sources], axis=0)
        )
        for image, sources in masses.items()
    }
    with open_transaction(study, "read") as connection:
        selections = read_tidy_table(connection, study, "selections", mode).sort_values("rank", kind="stable")
    rankings: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row in selections.itertuples():
        rankings[row.image][row.participant].append(int(row.segment))
    for image in rankings.keys() & requested:
        values[image] = plackett_luce(
            rankings[image].values(), study.manifest.n_segments, prior=study.settings.analysis.prior
        )
    return values


_COLUMNS = ["observer", "ordering", "image", "segments", "simulated"]


@dataclass(frozen=True)
class ModelRecognitions:
    trials: pd.DataFrame
    """`segments` is empty where the model was never right. `simulated` marks simulated people's ordering."""
    orders: Orders
    waiting: dict[str, list[str]]
    """By model, the orderings that it has not finished. They have no trials."""


def read_model_recognitions(study: Study) -> ModelRecognitions:
    """Return the models' trials; none if no model has started the task."""
    counts = {
        model: {image: read_counts(study, run, image) for image in study.items}
        for model, run in read_runs(study).items()
    }
    if not any(any(by_image.values()) for by_image in counts.values()):
        return ModelRecognitions(pd.DataFrame(columns=_COLUMNS), {}, {})
    with open_transaction(study, "read") as connection:
        simulated = get_reported_mode(connection) == "simulated"
    orders, rows = get_current_orders(study), []
    waiting: dict[str, list[str]] = {}
    for ordering, by_image in sorted(orders.items()):
        keys = {image: hash_order(by_image[image]) for image in study.items if image in by_image}
        for model, counts_by_image in counts.items():
            if all(key in counts_by_image[image] for image, key in keys.items()):
                rows += [
                    (model, ordering, image, counts_by_image[image][key], simulated and ordering == HUMAN)
                    for image, key in keys.items()
                ]
            else:
                waiting.setdefault(model, []).append(ordering)
    trials = pd.DataFrame(rows, columns=_COLUMNS).astype({"segments": "Int64"})
    return ModelRecognitions(trials.sort_values(_COLUMNS[:3], ignore_index=True), orders, waiting)


def count_removed_selectors(study: Study) -> int:
    with open_transaction(study, "read") as connection:
        return len(list_removed_selectors(connection))
