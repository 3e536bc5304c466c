"""Queries on trials, and on the orderings, gold and maps that they are built from."""

from collections import Counter, defaultdict
from typing import Any

import sqlalchemy as sa

from dissonance.errors import DissonanceError
from dissonance.study import schema
from dissonance.study.database import read_fact
from dissonance.study.directory import Study
from dissonance.study.run_queries import IS_VALID, Mode, Run, build_slot_condition
from dissonance.study.schema import gold, orderings, pooled_maps, runs, trials

Slot = tuple[str, str]
"""An image and an ordering. Outside reveal the ordering is empty."""

_TRIALS_OF_RUNS = runs.join(trials, trials.c.participant == runs.c.participant)
_MATCHES_KEY = sa.and_(
    trials.c.participant == sa.bindparam("participant_id", type_=sa.Text),
    trials.c.position == sa.bindparam("index"),
)
_READ = sa.select(*trials.c["task", "image", "role", "segments"]).where(_MATCHES_KEY)
_UPDATE = trials.update().where(_MATCHES_KEY)


def read_trial(connection: sa.Connection, participant: str, position: int) -> dict[str, Any]:
    return connection.execute(_READ, {"participant_id": participant, "index": position}).one()._asdict()


def save_trial_result(connection: sa.Connection, run: Run, result: dict[str, Any]) -> None:
    connection.execute(_UPDATE, {"participant_id": run.participant, "index": run.position, "result": result})


def list_trials(connection: sa.Connection, participant: str, role: str) -> list[sa.Row]:
    return list(connection.execute(trials.select().filter_by(participant=participant, role=role)))


def store_trials(connection: sa.Connection, participant: str, new_trials: list[dict[str, Any]]) -> None:
    if not new_trials:
        raise DissonanceError(f"The run of {participant!r} has no trials; expected at least 1.")
    rows = [row | {"participant": participant, "position": i} for i, row in enumerate(new_trials)]
    connection.execute(trials.insert(), rows)


def read_valid_trials(connection: sa.Connection, mode: Mode, task: str) -> list[sa.Row]:
    """Return the item trials of valid runs, in the order in which the runs finished."""
    query = (
        sa.select(trials.c.participant, trials.c.image, trials.c.ordering, trials.c.result)
        .select_from(_TRIALS_OF_RUNS)
        .where(runs.c.mode == mode, IS_VALID, trials.c.task == task, trials.c.role == "item")
        .order_by(runs.c.finished, runs.c.participant, trials.c.position)
    )
    return list(connection.execute(query))


def count_slot_holders(
    connection: sa.Connection, mode: Mode, task: str, now: float | None = None
) -> Counter[Slot]:
    """Count each slot's runs, as `build_slot_condition(now)` selects them, and imported selections."""
    query = (
        sa.select(trials.c.image, trials.c.ordering, sa.func.count())
        .select_from(_TRIALS_OF_RUNS)
        .where(runs.c.mode == mode, runs.c.task == task, build_slot_condition(now), trials.c.role == "item")
        .group_by(trials.c.image, trials.c.ordering)
    )
    counts = Counter({(image, ordering): n for image, ordering, n in connection.execute(query).all()})
    if task == "select":
        rows = schema.imported_selections.c
        imported = (
            sa.select(rows.image, sa.func.count(rows.participant.distinct()))
            .where(rows.simulated == (mode == "simulated"))
            .group_by(rows.image)
        )
        counts.update({(image, ""): n for image, n in connection.execute(imported)})
    return counts


def read_closed_tasks(connection: sa.Connection, mode: Mode) -> list[str]:
    """Return the tasks that are closed to enrolment. Simulated runs ignore closing."""
    return (read_fact(connection, "closed") or []) if mode == "real" else []


def read_ordering_names(connection: sa.Connection, mode: Mode) -> list[str]:
    """Return the frozen orderings' names; none until reveal opens."""
    return sorted(connection.scalars(sa.select(orderings.c.name).where(orderings.c.mode == mode).distinct()))


def read_orderings(connection: sa.Connection, mode: Mode, images: list[str] | None = None) -> list[sa.Row]:
    """Return the frozen `name`, `image` and `segments` of `images`; by default, of every image."""
    query = sa.select(*orderings.c["name", "image", "segments"]).filter_by(mode=mode)
    return list(connection.execute(query if images is None else query.where(orderings.c.image.in_(images))))


def insert_orderings(connection: sa.Connection, rows: list[dict[str, Any]]) -> None:
    connection.execute(orderings.insert(), rows)


def read_gold(connection: sa.Connection) -> dict[str, list[int]]:
    return {row.image: row.segments for row in connection.execute(gold.select().order_by(gold.c.image))}


def remove_gold(connection: sa.Connection, image: str) -> None:
    """Delete the gold of `image`. Started runs keep their own copy."""
    if not connection.execute(gold.delete().where(gold.c.image == image)).rowcount:
        raise DissonanceError(f"No gold is marked on {image!r}.")


def save_gold(connection: sa.Connection, participant: str) -> None:
    """Store the clicks of a finished marking run as the gold of its images."""
    for trial in list_trials(connection, participant, "marking"):
        connection.execute(gold.delete().where(gold.c.image == trial.image))
        segments = [segment for segment, _ in trial.result["picks"]]
        connection.execute(gold.insert(), {"image": trial.image, "segments": segments})


def list_mapped_images(connection: sa.Connection) -> dict[str, set[str]]:
    """Return the images that have an imported map, by model name."""
    images = defaultdict(set)
    for row in connection.execute(sa.select(*pooled_maps.c["source", "image"]).filter_by(kind="model")):
        images[row.source].add(row.image)
    return dict(images)


def list_unselected_images(connection: sa.Connection, study: Study, mode: Mode) -> set[str]:
    """Return the items that have no selection, imported human map or imported evidence."""
    evidence = schema.imported_evidence.c
    mapped = sa.select(pooled_maps.c.image).where(pooled_maps.c.kind == "human")
    with_evidence = sa.select(evidence.image)
    if mode == "real":
        mapped, with_evidence = (
            mapped.where(~pooled_maps.c.simulated),
            with_evidence.where(~evidence.simulated),
        )
    selected = {image for image, _ in count_slot_holders(connection, mode, "select")}
    return study.items.keys() - selected - set(connection.scalars(mapped.union(with_evidence)))


def get_reported_mode(connection: sa.Connection) -> Mode:
    """Return whose data reports and exports use: "real" once a real person has consented or been imported."""
    imported, maps = schema.imported_trials.c, pooled_maps.c
    real = (
        (runs.c.mode == "real") & runs.c.started.is_not(None),
        schema.ledger.c.participant.is_not(None),  # Ledger rows outlast erased runs.
        ~schema.imported_selections.c.simulated,
        ~schema.imported_recognitions.c.simulated,
        ~schema.imported_evidence.c.simulated,
        ~imported.simulated & (imported.kind == "human"),
        ~maps.simulated & (maps.kind == "human"),
    )
    has_real_data = any(connection.scalar(sa.select(sa.exists().where(rows))) for rows in real)
    return "real" if has_real_data else "simulated"
