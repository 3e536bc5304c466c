"""Queries on imported data. Each import is named by its `source`."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import pandas as pd
import sqlalchemy as sa

from dissonance.errors import DissonanceError, format_list
from dissonance.io.text import normalize_spacing
from dissonance.study import schema
from dissonance.study.database import open_transaction
from dissonance.study.directory import Study

TABLES = {
    "selections": schema.imported_selections,
    "recognitions": schema.imported_recognitions,
    "trials": schema.imported_trials,
    "maps": schema.pooled_maps,
    "evidence": schema.imported_evidence,
}

_SHARED_NAMESPACES = {"evidence": ("maps", "selections"), "maps": ("evidence",), "selections": ("evidence",)}
"""The other tables in which an import's name must be free, and from which replacing it deletes."""

EvidenceKind = Literal["maps", "masks", "outlines", "boxes", "fixations", "selections"]


def store_import(study: Study, kind: str, source: str, rows: pd.DataFrame, *, replace: bool = False) -> None:
    """Add rows to one of `TABLES`, all or none. Rows of the same source are dropped only with `replace`."""
    with open_transaction(study) as connection:
        insert_import(connection, kind, source, rows, replace=replace)


def insert_import(
    connection: sa.Connection, kind: str, source: str, rows: pd.DataFrame, *, replace: bool = False
) -> None:
    """`store_import`, within a transaction."""
    table = TABLES[kind]
    rows = rows.assign(source=source, simulated=rows.get("simulated", False))
    is_real = not rows["simulated"].any()  # A real import replaces simulated rows.
    if is_real and "participant" in rows:
        connection.execute(table.delete().where(table.c.simulated))
    for other in (kind, *_SHARED_NAMESPACES.get(kind, ())):
        other_table = TABLES[other]
        same_source = other_table.c.source == source
        if replace or is_real:
            connection.execute(
                other_table.delete().where(same_source, sa.true() if replace else other_table.c.simulated)
            )
        if connection.scalar(sa.select(sa.exists().where(same_source))):
            raise DissonanceError(
                f"The study already has {other} named {source!r}. "
                "Add these under another --name, or use --replace."
            )
    _reject_collected_participants(connection, rows.get("participant", rows.get("observer", ())))
    if "participant" in rows:
        _reject_ambiguous_ids(connection, rows["participant"].unique())
    if kind in ("selections", "recognitions"):  # These are pooled over sources.
        _reject_duplicates(connection, table, rows)
    connection.execute(table.insert(), rows.astype(object).where(rows.notna(), None).to_dict("records"))


def delete_import(connection: sa.Connection, source: str) -> dict[str, int]:
    """Delete a source's rows from all of `TABLES`, and count them."""
    counts = {
        kind: connection.execute(table.delete().where(table.c.source == source)).rowcount
        for kind, table in TABLES.items()
    }
    if not any(counts.values()):
        names = sorted(connection.scalars(sa.union(*(sa.select(t.c.source) for t in TABLES.values()))))
        raise DissonanceError(
            f"The study has no import named {source!r}. It has: "
            f"{format_list(map(repr, names), 30) or 'none'}."
        )
    return {kind: count for kind, count in counts.items() if count}


def read_imported(connection: sa.Connection, kind: str) -> pd.DataFrame:
    table = TABLES[kind]
    return pd.read_sql(table.select().order_by(*table.primary_key), connection)


def read_maps(study: Study) -> pd.DataFrame:
    """Pooled maps: source, image, kind ("human", "model" or "mask"), mass and simulated.

    The mass is an array by segment. A mask's is the share of each segment that it covers.
    """
    with open_transaction(study, "read") as connection:
        maps = read_imported(connection, "maps")
    return maps.assign(mass=maps["mass"].map(np.array))


def read_evidence(study: Study) -> pd.DataFrame:
    """People's evidence without ranks: a row for each source, image and participant, sorted by those.

    source : the import's name. Each source has one kind, and is analysed apart from the others.
    image : the id of a stimulus, which need not be one of the study's items.
    participant : the same id on two images is the same person. Not everyone has every image.
    kind : an `EvidenceKind`.
    per_pixel : a float array with the person's mean per pixel in each segment, never negative and never
        all 0. For masks, outlines and boxes it is the share covered, from 0 to 1; for selections, 1 or 0;
        for maps and fixations, a density whose mean over the stimulus's pixels is 1. Each person thus
        weighs the same in a plain mean over people, and multiplying by the segments' areas gives a mass.
    simulated : whether the person is. Simulated people are returned beside real ones.
    """
    with open_transaction(study, "read") as connection:
        rows = read_imported(connection, "evidence")
    rows = rows.sort_values(["source", "image", "participant"], ignore_index=True)  # Collations differ.
    return rows.assign(per_pixel=rows["per_pixel"].map(np.array), simulated=rows["simulated"].astype(bool))


def read_segment_evidence(connection: sa.Connection, *, simulated: bool) -> pd.DataFrame:
    """The real or the simulated people's evidence without ranks, with a row for each segment."""
    rows = read_imported(connection, "evidence")
    rows = rows[rows["simulated"] == simulated].explode("per_pixel")
    rows.insert(rows.columns.get_loc("per_pixel"), "segment", rows.groupby(level=0).cumcount())
    return rows.astype({"per_pixel": float}).reset_index(drop=True)


def _reject_collected_participants(connection: sa.Connection, people: Iterable[str]) -> None:
    if collected := set(connection.scalars(sa.select(schema.runs.c.participant))).intersection(people):
        raise DissonanceError(
            f"Participant {min(collected)!r} has a run in this study, and would count twice. Do not import a "
            "study's export into the same study."
        )


def _reject_ambiguous_ids(connection: sa.Connection, people: Iterable[str]) -> None:
    """Ids that differ only in case or spacing, from each other or from the study's, may be one person."""
    tables = (schema.imported_selections, schema.imported_recognitions, schema.imported_evidence)
    real = (sa.select(table.c.participant).where(~table.c.simulated) for table in tables)
    stored = set(connection.scalars(sa.union(*real)))
    spellings = {normalize_spacing(person): person for person in stored}
    for person in people:
        other = spellings.setdefault(normalize_spacing(person), person)
        if other != person and person not in stored:
            raise DissonanceError(
                f"The participants {other!r} and {person!r} differ only in case or spacing. If they are one "
                "person, use one spelling; otherwise use distinct ids."
            )


def _reject_duplicates(connection: sa.Connection, table: sa.Table, rows: pd.DataFrame) -> None:
    keys = [key for key in ("participant", "image", "ordering") if key in rows]
    stored = pd.read_sql(sa.select(*table.c[(*keys, "source")]).distinct(), connection)
    repeats = stored.merge(rows[keys].drop_duplicates())
    if not repeats.empty:
        first = repeats.iloc[0]
        raise DissonanceError(
            f"Participant {first['participant']!r} on image {first['image']!r} is already in the study, "
            f"from {first['source']!r}. Give different people different ids, or --replace that import."
        )
