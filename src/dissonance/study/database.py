"""Connect to a study's database, and keep its schema current."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import sqlalchemy as sa

from dissonance.errors import DissonanceError
from dissonance.io.files import annotate_os_errors, write_atomically
from dissonance.study import schema
from dissonance.study.directory import Study

if TYPE_CHECKING:
    import pandas as pd

SQLITE_FILE = "study.db"
PRE_MOVE_FILE = "study-before-move.db"
"""The SQLite database as it was when the study moved to PostgreSQL."""
CLAIM_FILE = "database.id"
"""Binds a directory to its PostgreSQL database: the id stored in the database, then the directory's id."""
OPENED_FILE = ".study.db-expected"
"""Written when the database is first opened, so that a missing database is detected."""
_USAGE_MARKERS = (OPENED_FILE, "bonuses", "export", "report", "results")
_PRIVATE_FILES = (SQLITE_FILE, f"{SQLITE_FILE}-journal", PRE_MOVE_FILE, "study.toml", "secret", "bonuses")

_EMPTY_SQLITE_BYTES = 4096
"""One page: a SQLite file with no tables."""

SERVER_TIMEOUT_SECONDS, COMMAND_TIMEOUT_SECONDS = 10, 60
"""For each response from PostgreSQL."""

Connection = sa.Connection
Engine = sa.Engine
Row = sa.Row
"""The types that other packages pass between this package's functions."""

Access = Literal["read", "runs", "all"]
"""What a transaction may change: nothing, only runs whose rows it has locked, or anything."""


def open_database(study: Study, access: Access = "all", timeout: float | None = None) -> sa.Engine:
    """Return an engine on the study's migrated database. `timeout=None` configures it for the server."""
    if study.settings.database:
        engine = _open_postgresql(study, access, timeout)
    elif (study.path / CLAIM_FILE).exists():
        raise DissonanceError(
            "`database` in study.toml is empty, but the responses are in PostgreSQL. Restore its URL."
        )
    else:
        _require_database_file(study)
        engine = open_sqlite(study.path / SQLITE_FILE)
    if not (study.path / OPENED_FILE).exists():
        with suppress(OSError):  # The directory may be read-only.
            make_private(study.path)
            (study.path / OPENED_FILE).touch()
    return engine


def make_private(directory: Path) -> None:
    """Restrict the files that hold responses, ids or passwords to their owner."""
    for path in (directory / name for name in _PRIVATE_FILES):
        if path.exists():
            path.chmod(path.stat().st_mode & 0o700)


def _require_database_file(study: Study) -> None:
    path = study.path / SQLITE_FILE
    has_been_opened = any((study.path / name).exists() for name in _USAGE_MARKERS)
    if path.exists():
        is_lost = has_been_opened and path.stat().st_size <= _EMPTY_SQLITE_BYTES
    else:
        is_lost = has_been_opened or Path(f"{path}-journal").exists()
    if is_lost:
        raise DissonanceError(
            f"{path} is {'empty' if path.exists() else 'missing'}, but this study has had a database. "
            "Restore the file or a backup, or create a new study with `dissonance init`."
        )


def open_sqlite(path: Path) -> sa.Engine:
    with suppress(FileExistsError), annotate_os_errors(path):
        path.touch(0o600, exist_ok=False)
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        connect_args={"timeout": 30, "isolation_level": None},
        hide_parameters=True,
    )
    sa.event.listen(engine, "connect", _configure_sqlite)
    try:
        _migrate(engine)
    except BaseException:
        engine.dispose()  # Windows cannot remove a file that is open.
        raise
    return engine


@contextmanager
def start_transaction(engine: sa.Engine, access: Access = "all") -> Iterator[sa.Connection]:
    """Open a transaction that commits on exit and rolls back on an exception."""
    with engine.begin() as connection:
        connection.exec_driver_sql(_BEGIN_STATEMENTS[engine.dialect.name][access])
        yield connection


_BEGIN_STATEMENTS = {
    "sqlite": {"read": "BEGIN", "runs": "BEGIN IMMEDIATE", "all": "BEGIN IMMEDIATE"},
    "postgresql": {
        "read": "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY",
        "runs": "SELECT pg_advisory_xact_lock_shared(1)",
        "all": "SELECT pg_advisory_xact_lock(1)",
    },
}


def open_transaction(study: Study, access: Access = "all") -> AbstractContextManager[sa.Connection]:
    """Open the database for a single transaction."""
    return _open_single_transaction(
        lambda: open_database(study, access, COMMAND_TIMEOUT_SECONDS), access, "The study's database"
    )


def open_sqlite_transaction(path: Path) -> AbstractContextManager[sa.Connection]:
    """Open the SQLite file at `path`, creating it if necessary, for a single transaction."""
    return _open_single_transaction(lambda: open_sqlite(path), "all", f"Writing {path}")


def dump_database(study: Study) -> bytes:
    """Return the database as the bytes of a SQLite file, without writing to disk."""
    memory = sa.create_engine("sqlite://", connect_args={"isolation_level": None})
    try:
        _migrate(memory)
        with open_transaction(study, "read") as source, start_transaction(memory) as target:
            copy_rows(source, target)
        with memory.connect() as connection:
            return connection.connection.serialize()
    finally:
        memory.dispose()


@contextmanager
def _open_single_transaction(
    connect: Callable[[], sa.Engine], access: Access, description: str
) -> Iterator[sa.Connection]:
    try:
        engine = connect()
        try:
            with start_transaction(engine, access) as connection:
                yield connection
        finally:
            engine.dispose()
    except sa.exc.DBAPIError as error:
        raise DissonanceError(f"{description} failed, and nothing was changed: {error.orig}") from error


def read_fact(connection: sa.Connection, name: str) -> Any:
    return connection.scalar(sa.select(schema.facts.c.value).where(schema.facts.c.name == name))


def write_fact(connection: sa.Connection, name: str, value: Any) -> None:
    connection.execute(schema.facts.delete().where(schema.facts.c.name == name))
    connection.execute(schema.facts.insert(), {"name": name, "value": value})


def merge_fact(connection: sa.Connection, name: str, entries: dict[str, Any]) -> None:
    """Add `entries` to the dict that is stored as the fact `name`."""
    write_fact(connection, name, (read_fact(connection, name) or {}) | entries)


def read_frame(connection: sa.Connection, query: sa.Select) -> "pd.DataFrame":
    import pandas as pd  # `status` must not import it.

    return pd.read_sql(query, connection)


def is_connection_error(error: Exception) -> bool:
    return isinstance(error, sa.exc.OperationalError | sa.exc.InterfaceError)


def copy_rows(source: sa.Connection, target: sa.Connection) -> None:
    """Copy every table into an empty database of either kind."""
    for table in schema.metadata.sorted_tables:
        columns = [column for column in table.c if column is not table.autoincrement_column]
        rows = source.execute(sa.select(*columns).order_by(*table.primary_key)).mappings()
        for chunk in rows.partitions(10_000):
            target.execute(table.insert(), [dict(row) for row in chunk])


def _configure_sqlite(connection: Any, _: object) -> None:
    # A rollback journal, not WAL: before SQLite 3.51.3, WAL can lose commits when two processes write.
    for pragma in ("journal_mode = TRUNCATE", "synchronous = FULL", "fullfsync = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _open_postgresql(study: Study, access: Access, timeout: float | None) -> sa.Engine:
    address = study.settings.database
    if not address.startswith(("postgresql://", "postgres://", "postgresql+psycopg://")):
        raise DissonanceError("`database` in study.toml must be empty, or begin with postgresql://.")
    try:
        from dissonance.study.postgresql import create_postgresql_engine

        engine = create_postgresql_engine(sa.make_url(address), timeout or SERVER_TIMEOUT_SECONDS)
    except ImportError:
        raise DissonanceError('PostgreSQL needs its driver: pip install "psycopg[binary]".') from None
    except (sa.exc.ArgumentError, ValueError):
        raise DissonanceError("`database` in study.toml is not a valid URL.") from None
    if timeout is None:
        sa.event.listen(engine, "connect", _limit_idle_transactions)
    try:
        _migrate(engine)
        _bind_database(engine, study)
        if access != "read":
            _require_original(study)
    except Exception:
        engine.dispose()
        raise
    return engine


def _limit_idle_transactions(connection: Any, _: object) -> None:
    """Have PostgreSQL free the locks of a connection that was cut off in mid-transaction."""
    connection.execute(f"SET idle_in_transaction_session_timeout = '{2 * SERVER_TIMEOUT_SECONDS}s'")
    connection.commit()


def _bind_database(engine: sa.Engine, study: Study) -> None:
    """Bind the directory to an unused database and copy the SQLite rows in; raise on a mismatch."""
    claim, local = study.path / CLAIM_FILE, study.path / SQLITE_FILE
    with start_transaction(engine, "read") as connection:
        owner = read_fact(connection, "study")
    if owner is None and (local.exists() or not claim.exists()):
        with start_transaction(engine) as connection:
            if (owner := read_fact(connection, "study")) is None:
                _require_database_file(study)
                with open_sqlite_transaction(local) as source:
                    copy_rows(source, connection)
                    _copy_finished_runs(source, study.path / PRE_MOVE_FILE)
                    write_fact(connection, "study", owner := secrets.token_hex(16))
                    write_atomically(claim, f"{owner}\n{_get_directory_id(study)}\n")
                    connection.commit()
                    schema.runs.drop(source)  # A server that still uses SQLite then fails on every write.
                local.unlink()
    if not claim.exists() or claim.read_text(encoding="utf-8").split()[:1] != [owner]:
        raise DissonanceError(
            f"`database` in study.toml is not this study's: its id differs from that in {claim}. Each study "
            "needs its own database; to move one, use `dissonance backup` and `dissonance restore`."
        )


def _require_original(study: Study) -> None:
    """Raise if the directory is a copy, which shares the original's database."""
    claim = study.path / CLAIM_FILE
    owner, *directory = claim.read_text(encoding="utf-8").split()
    if not directory:
        write_atomically(claim, f"{owner}\n{_get_directory_id(study)}\n")
    elif directory != [_get_directory_id(study)]:
        raise DissonanceError(
            f"{study.path} is a copy of a study's directory, and shares the original's PostgreSQL database. "
            "For an independent copy, use `dissonance backup` and `dissonance restore`. If the study has "
            f"moved here permanently, delete the second line of {claim}."
        )


def _get_directory_id(study: Study) -> str:
    """Return the inode, which a rename preserves and a copy does not."""
    return str(study.path.stat().st_ino)


def _copy_finished_runs(source: sa.Connection, path: Path) -> None:
    """Copy the database to `path`, without unfinished runs. Raises if `path` exists."""
    if path.exists():
        raise DissonanceError(
            f"{path} exists from a previous move to PostgreSQL. Move it out of the study, and retry."
        )
    unfinished = sa.select(schema.runs.c.participant).where(schema.runs.c.finished.is_(None))
    with open_sqlite_transaction(path) as target:
        copy_rows(source, target)
        for table in (schema.trials, schema.actions, schema.identities, schema.runs):
            target.execute(table.delete().where(table.c.participant.in_(unfinished)))


def _migrate(engine: sa.Engine) -> None:
    with start_transaction(engine, "read") as connection:
        stamped = sa.inspect(connection).has_table("alembic_version")
        if (
            stamped
            and connection.scalar(sa.text("SELECT version_num FROM alembic_version")) == schema.REVISION
        ):
            return
    from alembic import command, config, util

    with start_transaction(engine) as connection:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option(
            "script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%")
        )
        try:
            command.upgrade(settings, "head")
        except util.CommandError:
            raise DissonanceError(
                "The study's database was made by a newer Dissonance. Upgrade to open it."
            ) from None
