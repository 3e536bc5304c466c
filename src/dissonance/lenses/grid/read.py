"""List the grid's labelled images, and read the table of their roles."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from dissonance.errors import DissonanceError, format_list
from dissonance.io.files import PathLike, compute_digest
from dissonance.io.images import read_image, resize_image
from dissonance.io.photos import LABELS, ImageFile, ImageNames
from dissonance.io.tables import Column, read_table, reject_invalid_rows
from dissonance.io.text import read_bytes
from dissonance.lenses.grid.measures import find_near_duplicates
from dissonance.report.wording import format_count

ROLES = ITEM, EXAMPLE, KNOWN = "item", "example", "known"
"""An image is a test item, an example for every machine, or an example only for the `-all` machines."""
_COMPARED_SIZE = (24, 24)


def read_split(source: PathLike | pd.DataFrame, photos: Sequence[ImageFile]) -> pd.Series:
    """Read the role of each photo that `source` names, indexed by id."""
    table = read_table(source, (LABELS[0], Column("role")))
    names = ImageNames({photo.id: photo.source for photo in photos})
    table["id"] = names.resolve(table, "image", "the directory")
    table["role"] = table["role"].str.lower()
    reject_invalid_rows(table, ~table["role"].isin(ROLES), "{role!r} is not item, example or known.")
    table = table.drop_duplicates(["id", "role"])
    reject_invalid_rows(table, table.duplicated("id"), "{image!r} already has another role.")
    return table.set_index("id")["role"]


def list_images(
    directory: Path, photos: list[ImageFile], split: PathLike | pd.DataFrame | None
) -> tuple[pd.DataFrame, list[ImageFile], list[str]]:
    """Drop unlabelled `photos` and duplicates, which would leak an item's label through an example."""
    table = pd.DataFrame([(photo.id, photo.label) for photo in photos], columns=["id", "label"])
    table["role"] = (
        KNOWN if split is None else read_split(split, photos).reindex(table["id"], fill_value=KNOWN).array
    )
    is_unlabelled = table["label"].isna()
    if len(unlabelled_ids := table.loc[is_unlabelled & (table["role"] != KNOWN), "id"]):
        raise DissonanceError(f"The split names images that have no label: {format_list(unlabelled_ids)}.")
    digests = pd.Series(
        {row: compute_digest(read_bytes(photos[row].path)) for row in table.index[~is_unlabelled]}
    )
    by_role = table.loc[~is_unlabelled, "role"].map([ITEM, EXAMPLE, KNOWN].index).sort_values(kind="stable")
    is_copy = digests[by_role.index].duplicated().reindex(table.index, fill_value=False)
    is_near_duplicate = pd.Series(False, table.index)
    if split is None:  # An explicit `split` disables near-duplicate removal.
        for _, rows in table[~is_unlabelled & ~is_copy].groupby("label"):
            thumbnails = [resize_image(read_image(photos[row].path), _COMPARED_SIZE) for row in rows.index]
            is_near_duplicate[rows.index] = find_near_duplicates(np.stack(thumbnails))
    reasons = {
        "without a label": table["id"][is_unlabelled],
        "that repeated another": table["id"][is_copy],
        "that nearly repeated another (--split keeps such images)": table["id"][is_near_duplicate],
    }
    notices = [
        f"Left out {format_count(len(ids), 'image')} {reason}: {format_list(ids)}."
        for reason, ids in reasons.items()
        if len(ids)
    ]
    table = table[~is_unlabelled & ~is_copy & ~is_near_duplicate]
    if table["label"].nunique() < 2:
        raise DissonanceError(
            f"{directory} needs images of two or more classes: use class directories, or --labels."
        )
    return table.reset_index(drop=True), [photos[row] for row in table.index], notices
