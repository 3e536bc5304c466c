"""Reload a running server's quotas and scoring when `study.toml` changes."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Receive, Scope, Send

from dissonance.collect.preparation import check_settings
from dissonance.collect.protocol import check_protocol
from dissonance.collect.server.writer import DatabaseUnavailableError, Writer
from dissonance.collect.tasks import list_tasks
from dissonance.collect.vocabulary import SCORING_KEYS
from dissonance.errors import DissonanceError
from dissonance.io.text import read_toml
from dissonance.study.database import open_transaction, read_fact
from dissonance.study.directory import Study
from dissonance.study.settings import Settings

_NOT_SERVED = {"explain", "analysis"}
"""The sections of `study.toml` that the server does not read."""


class LiveStudy:
    """The served study: its settings at start-up, with the current quotas and scoring."""

    def __init__(self, study: Study, writer: Writer, on_change: Callable[[Study], Awaitable[None]]) -> None:
        self.study = study
        self._edited, self._error = study.settings, ""
        self._file = study.path / "study.toml"
        self._writer, self._on_change = writer, on_change
        self._last_stamp = self._get_file_stamp()
        self._lock = asyncio.Lock()

    @property
    def notes(self) -> list[str]:
        """The edits to `study.toml` that are not applied. It may query the database."""
        if self._error:
            return [f"The server keeps its earlier settings. {self._error}"]
        edited, served, notes = self._edited, self.study.settings, []
        if edited.reveal.model_dump(include=SCORING_KEYS) != served.reveal.model_dump(include=SCORING_KEYS):
            notes.append("The scoring of guesses in study.toml has changed. `dissonance rescore` applies it.")
        ignored = {"reveal": SCORING_KEYS} | dict.fromkeys(_NOT_SERVED, True)
        if edited.model_dump(exclude=ignored) != served.model_dump(exclude=ignored):
            restarted = replace(self.study, settings=edited)
            try:
                with open_transaction(self.study, "read") as connection:
                    check_protocol(connection, restarted, scoring=False)
                check_settings(restarted)
                notes.append("study.toml has changes that take effect only when you restart the server.")
            except DissonanceError as error:
                notes.append(
                    f"The server keeps its earlier settings, and would not start with these. {error}"
                )
        return notes

    def wrap_app(self, app: ASGIApp) -> ASGIApp:
        """Check the file before each request, so that every process applies a change immediately."""

        async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
            if (
                scope["type"] == "http"
                and "/api/" in scope["path"]
                and self._get_file_stamp() != self._last_stamp
            ):
                with suppress(DatabaseUnavailableError):  # The next request tries again.
                    await self._reload()
            await app(scope, receive, send)

        return handle_request

    def _get_file_stamp(self) -> tuple[int, ...] | None:
        try:
            stat = self._file.stat()
        except OSError:  # Some editors remove a file for a moment while they save it.
            return None
        return stat.st_mtime_ns, stat.st_size, stat.st_ino

    async def _reload(self) -> None:
        async with self._lock:
            stamp = self._get_file_stamp()
            if stamp == self._last_stamp:
                return
            try:
                edited = await run_in_threadpool(read_toml, self._file, Settings)
                locked = await self._writer.submit(lambda connection: read_fact(connection, "protocol"))
                scoring = locked["scoring"] if locked else edited.reveal.model_dump(mode="json")
                study = replace(self.study, settings=self._merge_settings(edited, scoring))
                await self._on_change(study)
                self.study, self._edited, self._error = study, edited, ""
            except (DissonanceError, OSError) as error:
                self._error = str(error)
            self._last_stamp = stamp

    def _merge_settings(self, edited: Settings, scoring: dict[str, object]) -> Settings:
        values = self.study.settings.model_dump(exclude_unset=True)
        values.setdefault("reveal", {}).update({key: scoring[key] for key in SCORING_KEYS if key in scoring})
        for task in list_tasks(self.study):
            if self.study.settings.get_task(task).people:  # A skipped task has not been checked for serving.
                values.setdefault(task, {})["people"] = edited.get_task(task).people
        return Settings.model_validate(values)
