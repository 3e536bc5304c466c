"""PostgreSQL connections with a timeout on each response."""

import time
from collections.abc import Generator
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa

Result = TypeVar("Result")


def create_postgresql_engine(url: sa.URL, timeout: float) -> sa.Engine:
    """An engine whose connections wait at most `timeout` seconds for each response.

    TCP's own timeouts miss a server or proxy that still acknowledges packets but has stopped responding.
    """

    class Connection(psycopg.Connection):
        def wait(self, gen: Generator[Any, Any, Result], *args: Any, **kwargs: Any) -> Result:
            try:
                return super().wait(_run_with_timeout(timeout, gen), *args, **kwargs)
            except TimeoutError:
                self.close()
                raise psycopg.OperationalError(f"no response in {timeout:g} seconds") from None

    engine = sa.create_engine(
        url.set(drivername="postgresql+psycopg"),
        connect_args={"connect_timeout": 5},
        pool_pre_ping=True,
        hide_parameters=True,
    )

    @sa.event.listens_for(engine, "do_connect")
    def connect(dialect: object, record: object, args: list[Any], options: dict[str, Any]) -> Connection:
        return Connection.connect(*args, **options)

    return engine


def _run_with_timeout(seconds: float, operation: Generator[Any, Any, Result]) -> Generator[Any, Any, Result]:
    """psycopg's operations are generators, which it resumes several times a second while it waits."""
    deadline = time.monotonic() + seconds
    ready = None
    while time.monotonic() < deadline:
        try:
            awaited = operation.send(ready)
        except StopIteration as finished:
            return finished.value
        ready = yield awaited
    raise TimeoutError
