"""The scorecard's command."""

from pathlib import Path
from typing import Annotated

import typer

from dissonance.cli.console import (
    Device,
    Scheduler,
    parse_assignments,
    print_lines,
    save_and_print,
    show_progress,
)
from dissonance.errors import DissonanceError

app = typer.Typer()

FALL_EXIT_CODE = 3
"""The exit status for a significant fall. Errors have 1 or 2."""
# The registry is too slow to import for --help.
_DATASET_NAMES = sorted(file.stem for file in Path(__file__).with_name("checksums").glob("*.csv"))

_ASSIGNMENT_ERROR = "{!r} needs text on both sides of an '='."


@app.command()
def scorecard(
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A model's name or TOML file. Repeatable. With none, known models are shown."
        ),
    ] = None,
    group: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=MODEL", help="One of a recipe's checkpoints, such as a seed. Repeatable."),
    ] = None,
    step: Annotated[
        list[str] | None,
        typer.Option(metavar="STEP=MODEL", help="A training run's checkpoint at a step. Repeatable."),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="DATASET", help=f"One of {', '.join(_DATASET_NAMES)}. Repeatable."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The scorecard's directory.")] = Path("scorecard"),
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A copy of the data, to use in place of a download.")
    ] = None,
    examples: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Images to fit a backbone's head to, in a subdirectory per class."),
    ] = None,
    download_only: Annotated[
        bool, typer.Option("--download-only", help="Download the data, into --data if given, and stop.")
    ] = False,
    against: Annotated[
        Path | None,
        typer.Option(metavar="EARLIER", help="An earlier scorecard's directory, to compare with."),
    ] = None,
    fail_on_fall: Annotated[
        bool,
        typer.Option("--fail-on-fall", help=f"Exit with {FALL_EXIT_CODE} if a score fell significantly."),
    ] = False,
    mapping: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A table of class and model_class, for classes other than ImageNet's."
        ),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(help="The relative error of Shapley values. Default: 0.4.")
    ] = None,
    allow_other_answers: Annotated[
        bool,
        typer.Option("--allow-other-answers", help="Score replies that are mostly not classes, as wrong."),
    ] = False,
    half_precision: Annotated[bool, typer.Option(help="Allow bfloat16 where it passes a check.")] = True,
    device: Device = None,
    scheduler: Scheduler = None,
) -> None:
    """Score a model against real people on public data, and rank it among known models."""
    from dissonance.scorecards import api, registry

    if download_only:
        if model or group or step or against or examples:
            raise DissonanceError(
                "--download-only scores nothing. Leave out --model, --group, --step, --examples and "
                "--against."
            )
        with show_progress() as progress:
            directory = registry.download_datasets(registry.select_datasets(only or []), data, progress)
        print_lines(f"The data are in {directory}.")
        return
    if fail_on_fall and against is None:
        raise DissonanceError("--fail-on-fall needs an earlier scorecard (--against).")
    if against is not None and out.resolve() == (against.parent if against.is_file() else against).resolve():
        raise DissonanceError(f"The earlier scorecard in {out} would be replaced. Choose another --out.")
    steps: dict[int, list[str]] = {}
    for key, sources in parse_assignments(step or [], f"--step {_ASSIGNMENT_ERROR}").items():
        if not key.isdecimal():
            raise DissonanceError(f"--step has the step {key!r}; expected a whole number, as in 1000=MODEL.")
        steps.setdefault(int(key), []).extend(sources)
    with show_progress() as progress:
        result = api.scorecard(
            model or [],
            groups=parse_assignments(group or [], f"--group {_ASSIGNMENT_ERROR}"),
            steps=steps,
            only=only or [],
            data=data,
            examples=examples,
            against=against,
            mapping=mapping,
            tolerance=api.TOLERANCE if tolerance is None else tolerance,
            allow_other_answers=allow_other_answers,
            half_precision=half_precision,
            device=device,
            scheduler=scheduler,
            progress=progress,
        )
    save_and_print(result, out)
    if fail_on_fall and len(result.falls):
        raise typer.Exit(FALL_EXIT_CODE)
