"""Import a table of selections, recognitions, trials, boxes or fixations, detected by its columns."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from dissonance.errors import DissonanceError, format_list
from dissonance.io.explanations import HUMAN, RANDOM
from dissonance.io.tables import InputTable, read_any_table, reject_invalid_rows
from dissonance.io.tidy import RECOGNITIONS, SELECTIONS, UNRANKED_SELECTIONS
from dissonance.lenses.judgments.read import FORMATS, read_trial_files
from dissonance.lenses.segments.read.evidence import FIXATIONS, compute_relative_density, rasterize_fixations
from dissonance.lenses.segments.read.responses import check_recognitions, check_selections
from dissonance.lenses.segments.read.shapes import BOXES, BOXES_BY_SIZE, read_box_drawings
from dissonance.study.explanations import read_model_values
from dissonance.study.model_names import list_presented_orderings
from dissonance.workflows.importing.context import UNKNOWN_IMAGE, EvidenceRow, ImportContext
from dissonance.workflows.importing.outlines import (
    Drawings,
    index_drawings,
    match_drawings,
    rasterize_drawings,
)

_TRIALS = {name: kind.columns for name, kind in FORMATS.items()}
_BOXES = {"boxes": BOXES, "boxes by size": BOXES_BY_SIZE}
_LAYOUTS = {
    "selections": SELECTIONS,
    "recognitions": RECOGNITIONS,
    **_TRIALS,
    "unranked": UNRANKED_SELECTIONS,
    **_BOXES,
    "fixations": FIXATIONS,
}
TABLE_KIND_ERROR = (
    "--kind {kind} does not apply to a table of responses. Only maps can have --kind model, and only masks, "
    "outlines and boxes --kind mask."
)


def read_response_table(context: ImportContext, source: Path | pd.DataFrame) -> tuple[str, pd.DataFrame]:
    """Return the name of the destination table in `study.imported`, and its rows."""
    layout, rows = read_any_table(source, _LAYOUTS)
    if rows.empty:
        raise DissonanceError(f"{rows.source} has a header but no rows.")
    if context.kind != "human" and layout not in _BOXES:
        raise DissonanceError(TABLE_KIND_ERROR.format(kind=context.kind))
    if layout in _TRIALS:
        return "trials", read_trial_files([source], notify=context.messages.append)
    context.study.require_segments()
    if layout in _BOXES:
        return ("maps" if context.kind == "mask" else "evidence"), _convert_boxes(context, rows)
    if layout == "fixations":
        return "evidence", _convert_fixations(context, rows)
    rows["image"] = context.image_names.resolve(rows, "image", "the study")
    if layout == "recognitions":
        return layout, _convert_recognitions(context, rows)
    check_selections(rows, context.study.manifest.n_segments)
    return (
        ("evidence", _convert_unranked_selections(context, rows)) if layout == "unranked" else (layout, rows)
    )


def _convert_recognitions(context: ImportContext, rows: InputTable) -> pd.DataFrame:
    models = list(read_model_values(context.study))
    orderings = [HUMAN, RANDOM, *models, *sorted(list_presented_orderings(context.study))]
    valid_rows = check_recognitions(rows, context.study.manifest.n_segments, orderings)
    if len(valid_rows) < len(rows):
        context.messages.append(f"Left out {len(rows) - len(valid_rows)} abandoned trials.")
    if new_orderings := sorted(set(valid_rows["ordering"]) - set(orderings)):
        context.messages.append(
            f"New orderings, which are no model of this study: {format_list(map(repr, new_orderings))}. "
            f"Its models are: {format_list(map(repr, models)) or 'none yet'}. If that is a typo, import "
            "again with --replace."
        )
    return valid_rows


def _convert_unranked_selections(context: ImportContext, rows: InputTable) -> pd.DataFrame:
    if "order" in rows:
        raise DissonanceError(
            f"{rows.source} has no column `rank`, but one that may be it. If that is the order in which "
            "segments were selected, name it `rank`. If not, delete it."
        )
    if "value" in rows:
        raise DissonanceError(
            f"{rows.source} seems to give each segment a value, which selections do not have. Keep only the "
            "rows of selected segments, and delete that column; or import a map for each person."
        )
    context.messages.append(f"{rows.source} has no column `rank`, so a person's segments all count alike.")
    segments = np.arange(context.study.manifest.n_segments)
    evidence = []
    for (image, participant), group in rows.groupby(["image", "participant"]):
        selected = np.isin(segments, group["segment"]).astype(float)
        evidence.append(EvidenceRow(str(image), str(participant), selected, _is_simulated(group)))
    return context.build_evidence(evidence, "selections", rows.source)


def read_boxes(context: ImportContext, rows: InputTable) -> Drawings:
    if context.kind == "human" and "participant" not in rows:
        raise DissonanceError(
            f"{rows.source} needs a column `participant` that says who drew each box. If the boxes mark the "
            "objects, add --kind mask."
        )
    matches = match_drawings(context, read_box_drawings(rows), rows.source)
    return index_drawings([(drawing, image, drawing.annotator or "") for drawing, image in matches])


def _convert_boxes(context: ImportContext, rows: InputTable) -> pd.DataFrame:
    table = rasterize_drawings(context, read_boxes(context, rows), rows.source)
    if context.kind == "human" and "simulated" in rows:
        table["simulated"] = table["participant"].isin(rows.loc[rows["simulated"], "participant"])
    return table


def _convert_fixations(context: ImportContext, table: InputTable) -> pd.DataFrame:
    """Compute each participant's fixation density in each segment."""
    evidence, get_segments = [], lru_cache(1)(context.study.segments)
    for image, participant, pixels, is_simulated in iterate_fixation_maps(context, table):
        values = compute_relative_density(pixels, get_segments(image))
        evidence.append(EvidenceRow(image, participant, values, is_simulated))
    return context.build_evidence(evidence, "fixations", table.source)


def iterate_fixation_maps(
    context: ImportContext, table: InputTable
) -> Iterator[tuple[str, str, np.ndarray, bool]]:
    """Yield each image id and participant, their map of the stimulus, and whether they are simulated."""
    if "width" in table and "duration" not in table:
        raise DissonanceError(
            f"{table.source} has a width beside x and y. If its rows are boxes, name the columns left, top, "
            "width and height. If they are fixations, delete the width."
        )
    rows = _filter_fixations(context, table)
    if context.weight == "duration":
        if "duration" not in rows:
            raise DissonanceError(f"{table.source} has no column `duration` to weight by.")
        reject_invalid_rows(rows, ~(rows["duration"] >= 0), "duration is empty or negative.")
    rows_by_image = rows.groupby("image")
    for index, (key, image_rows) in enumerate(rows_by_image, 1):
        context.progress("Blurring fixations", index, rows_by_image.ngroups)
        image = str(key)
        size = context.get_photo_size(image)
        for participant, group in image_rows.groupby("participant"):
            points = group[["x", "y"]].to_numpy(float)
            is_central = np.abs(points - np.array(size[::-1]) / 2).max(axis=1) <= min(size) / 2
            if context.study.manifest.cropped and not is_central.any():
                context.skipped["with no fixation in the central square"].append(f"{participant} on {image}")
                continue
            weights = group["duration"].to_numpy(float) if context.weight == "duration" else None
            pixels = context.crop_to_stimulus(rasterize_fixations(points, size, context.blur, weights), image)
            yield image, str(participant), pixels, _is_simulated(group)


def _filter_fixations(context: ImportContext, table: InputTable) -> pd.DataFrame:
    """Keep the fixations that lie on a photo of the study, and replace its name with its id."""
    images = {name: context.find_image([name], table.source) for name in table["image"].unique()}
    context.require_matches([*filter(None, images.values())], table.source, "image")
    if unknown := [name for name, image in images.items() if not image]:
        context.skipped[UNKNOWN_IMAGE] += unknown
    matched = table.assign(image=table["image"].map(images)).dropna(subset="image")
    located = matched.dropna(subset=["x", "y"])
    if located.empty:
        raise DissonanceError(f"No fixation in {table.source} has both x and y.")
    points = located[["x", "y"]].to_numpy(float)
    rows = located[context.check_coordinates(points, located["image"], table.source)]
    if rows.empty:
        raise DissonanceError(f"Every fixation in {table.source} is off its photo.")
    for reason, before, after in (
        ("without a position", matched, located),
        ("off their photos", located, rows),
    ):
        if count := len(before) - len(after):
            context.messages.append(f"Left out, {reason}: {count:,} of {len(matched):,} fixations.")
    return rows


def _is_simulated(rows: pd.DataFrame) -> bool:
    return "simulated" in rows and bool(rows["simulated"].any())
