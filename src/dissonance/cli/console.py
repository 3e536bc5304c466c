"""Options, output and progress bars that the commands share."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dissonance.errors import DissonanceError, DissonanceWarning
from dissonance.progress import Progress

if TYPE_CHECKING:
    from dissonance.report.results import Reportable

StudyPath = Annotated[
    Path, typer.Argument(metavar="STUDY", help="The study's directory.", show_default=False)
]
Seed = Annotated[int, typer.Option(min=0, help="For every random choice.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1 or mps. Default: the fastest here.")]
Examples = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Class directories of other images, to fit a backbone's head to."),
]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")]


def print_lines(*lines: object) -> None:
    """Print plain lines. Control characters in users' text are not passed to the terminal."""
    for line in lines:
        typer.echo(sanitize_text(str(line)))


def save_and_print(result: "Reportable", output_directory: Path) -> None:
    """Write a report, and print its notices, its findings, its answer and, last, the path of its page."""
    page, report = result.save(output_directory), result.report
    print_lines(*report.findings)
    for chapter in report.chapters or [report]:
        if chapter.answer:
            print_lines("", chapter.question, *chapter.answer)
    print_lines("", page)


@contextmanager
def print_warnings() -> Iterator[None]:
    """Print each distinct `DissonanceWarning` once, as a note."""
    printed: set[str] = set()
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *location: Any, **options: Any) -> None:
        if not issubclass(category, DissonanceWarning):
            show_others(message, category, *location, **options)
        elif str(message) not in printed:
            printed.add(str(message))
            print_lines(f"Note: {message}")

    with warnings.catch_warnings(action="always", category=DissonanceWarning):
        warnings.showwarning = show
        yield


def sanitize_text(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


def create_progress_logger() -> Progress:
    """Print a line to standard error at each stage's start and end, and about every 10% or 30 seconds."""
    last_logged: dict[str, tuple[int, float]] = {}

    def log_progress(stage: str, done: float, total: float) -> None:
        percent, now = int(100 * done / total) if total else 100, monotonic()
        if stage in last_logged:
            last_percent, last_time = last_logged[stage]
            interval = 30 if percent // 10 == last_percent // 10 else 0 if percent == 100 else 2
            if now - last_time < interval:
                return
        last_logged[stage] = percent, now
        typer.echo(f"{sanitize_text(stage)}: {percent}%", err=True)

    return log_progress


@contextmanager
def show_progress() -> Iterator[Progress]:
    """A bar with the time left for each stage, on standard error. Plain lines if that is not a terminal."""
    from rich import console, progress

    stderr = console.Console(stderr=True)
    if not stderr.is_interactive:
        yield create_progress_logger()
        return
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    tasks: dict[str, progress.TaskID] = {}
    bars = progress.Progress(*columns, console=stderr, refresh_per_second=2, speed_estimate_period=600)

    def update(stage: str, done: float, total: float) -> None:
        if stage not in tasks:
            bars.start()
            tasks[stage] = bars.add_task(sanitize_text(stage))
        bars.update(tasks[stage], completed=done, total=total)

    try:
        yield update
    finally:
        if tasks:
            bars.stop()


def parse_assignments(
    arguments: list[str], error_template: str, *, allow_empty_value: bool = False
) -> dict[str, list[str]]:
    """Collect the values of KEY=VALUE `arguments` by key. `error_template` formats an invalid argument."""
    values: dict[str, list[str]] = {}
    for argument in arguments:
        key, equals, value = (part.strip() for part in argument.partition("="))
        if not (key and equals and (value or allow_empty_value)):
            raise DissonanceError(error_template.format(argument))
        values.setdefault(key, []).append(value)
    return values
