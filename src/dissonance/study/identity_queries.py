"""Queries on recruiters' ids and SONA credit, and the search for one person's rows."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from dissonance.errors import DissonanceError, format_list
from dissonance.study import schema
from dissonance.study.database import read_frame
from dissonance.study.run_queries import delete_runs
from dissonance.study.schema import identities, runs

if TYPE_CHECKING:
    import pandas as pd

GRANTED, WAITING = "granted", "waiting"
"""`identities.credit` is one of these, or else the reason why the last request failed."""

_WITH_RUNS = sa.select(
    identities, *runs.c["status", "task", "finished", "excluded", "exclusion", "excluded_manually"]
).join(runs, runs.c.participant == identities.c.participant)
_IMPORTED_ID_COLUMNS = {
    "selections": schema.imported_selections.c.participant,
    "recognitions": schema.imported_recognitions.c.participant,
    "trials": schema.imported_trials.c.observer,
    "evidence": schema.imported_evidence.c.participant,
}


@dataclass(frozen=True)
class StoredPerson:
    """A participant of the server, or a person in one import."""

    origin: str
    """Distinguishes people with the same id: the pseudonym, or `KIND/NAME` of the import."""
    description: str
    has_selections: bool
    participant: str | None = None
    """The pseudonym, for a participant of the server."""
    delete_statement: sa.Delete | None = None
    """Deletes the rows of an imported person."""


def list_identities(connection: sa.Connection, **filters: str) -> list[sa.Row]:
    """List the identities whose columns equal `filters`, each with its run's status and exclusion."""
    conditions = (identities.c[name] == value for name, value in filters.items())
    return list(connection.execute(_WITH_RUNS.where(*conditions)))


def find_identity(connection: sa.Connection, **filters: str) -> sa.Row | None:
    return next(iter(list_identities(connection, **filters)), None)


def insert_identity(connection: sa.Connection, participant: str, identity: dict[str, str]) -> None:
    connection.execute(identities.insert(), identity | {"participant": participant})


def update_identity(connection: sa.Connection, participant: str, **values: Any) -> None:
    connection.execute(identities.update().filter_by(participant=participant), values)


def read_identity_table(connection: sa.Connection) -> "pd.DataFrame":
    return read_frame(connection, identities.select()).drop(columns=["credit_due", "credit_refusals"])


def schedule_credit(connection: sa.Connection, participant: str, now: float) -> None:
    """Schedule a credit request for `participant`, if they came from SONA."""
    person = identities.update().filter_by(participant=participant, recruiter="sona")
    connection.execute(person, {"credit": WAITING, "credit_due": now})


def retry_credit(connection: sa.Connection) -> int:
    """Reschedule every credit request that is not granted, and return their number."""
    update = identities.update().where(identities.c.credit != GRANTED)
    return connection.execute(update, {"credit_due": time.time(), "credit_refusals": 0}).rowcount


def claim_due_credit(connection: sa.Connection, lease_seconds: float) -> sa.Row | None:
    """Return one identity whose credit is due, and hide it from other processes for `lease_seconds`."""
    query = _WITH_RUNS.where(identities.c.credit_due <= time.time()).order_by(identities.c.credit_due)
    if identity := connection.execute(query.limit(1)).first():
        update_identity(connection, identity.participant, credit_due=time.time() + lease_seconds)
    return identity


def find_person(connection: sa.Connection, person_id: str, origin: str | None = None) -> StoredPerson:
    """Return the one person with the pseudonym, recruiter id or imported id `person_id`."""
    people = [*_find_collected(connection, person_id), *_find_imported(connection, person_id)]
    if not people:
        raise DissonanceError(f"There is no participant or recruiter id {person_id!r} in the study.")
    origins = format_list((repr(person.origin) for person in people), limit=50)
    chosen = [person for person in people if origin in (None, person.origin)]
    if not chosen:
        raise DissonanceError(f"There is no {person_id!r} from {origin!r}, only from {origins}.")
    if len(chosen) > 1:
        raise DissonanceError(
            f"{person_id!r} may name {len(people)} different people. Choose one with --from: {origins}. "
            "If several are the same person, erase each."
        )
    return chosen[0]


def delete_person(connection: sa.Connection, person: StoredPerson) -> None:
    if person.participant:
        delete_runs(connection, [person.participant])
    if person.delete_statement is not None:
        connection.execute(person.delete_statement)


def _find_collected(connection: sa.Connection, person_id: str) -> list[StoredPerson]:
    matches = connection.execute(
        sa.select(*runs.c["participant", "mode", "task"])
        .outerjoin(identities, identities.c.participant == runs.c.participant)
        .where((runs.c.participant == person_id) | (identities.c.recruiter_id == person_id))
        .order_by(runs.c.arrived)
    )
    return [
        StoredPerson(
            origin=run.participant,
            description=person_id if person_id == run.participant else f"{person_id} ({run.participant})",
            participant=run.participant,
            has_selections=(run.mode, run.task) == ("real", "select"),
        )
        for run in matches
    ]


def _find_imported(connection: sa.Connection, person_id: str) -> list[StoredPerson]:
    """Find `person_id` in each import, and in each experiment of imported trials."""
    people = []
    for kind, id_column in _IMPORTED_ID_COLUMNS.items():
        table, has_id, scope = id_column.table, id_column == person_id, [id_column.table.c.source]
        if kind == "trials":
            has_id &= table.c.kind == "human"
            scope.append(table.c.experiment)
        for scope_values in connection.execute(sa.select(*scope).where(has_id).distinct().order_by(*scope)):
            origin = "/".join([kind, *filter(None, scope_values)])
            condition = sa.and_(
                has_id, *(column == value for column, value in zip(scope, scope_values, strict=True))
            )
            has_selections, delete = kind in ("selections", "evidence"), table.delete().where(condition)
            people.append(StoredPerson(origin, f"{person_id} in {origin}", has_selections, None, delete))
    return people
