"""The `judgments` command."""

from pathlib import Path
from typing import Annotated

import typer

from dissonance.cli.console import (
    Device,
    Examples,
    Scheduler,
    parse_assignments,
    save_and_print,
    show_progress,
)
from dissonance.errors import DissonanceError

app = typer.Typer()

Repeatable = list[str] | None


@app.command()
def judgments(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="Trials as tidy, crowd-kit or model-vs-human tables; directories of them; or a study.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The report's directory.")],
    column: Annotated[
        Repeatable,
        typer.Option(
            metavar="ROLE=HEADER",
            help="What the tables call a column, as in observer=subject or group=age. Repeatable.",
        ),
    ] = None,
    where: Annotated[
        Repeatable,
        typer.Option(
            metavar="HEADER=VALUE", help="Only such rows are trials, as in practice=no. Repeatable."
        ),
    ] = None,
    exclude_condition: Annotated[
        Repeatable, typer.Option(metavar="C", help="Leave out a condition, or EXPERIMENT:C. Repeatable.")
    ] = None,
    exclude_observer: Annotated[
        Repeatable, typer.Option(metavar="O", help="Leave out an observer, or EXPERIMENT:O. Repeatable.")
    ] = None,
    order: Annotated[
        Repeatable,
        typer.Option(
            metavar="A,B,...", help="One manipulation's levels, or the groups, in order. Repeatable."
        ),
    ] = None,
    experts: Annotated[
        bool, typer.Option("--experts", help="List experts and non-experts among the findings.")
    ] = False,
    truth: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A table of task and truth, for trials that have none."),
    ] = None,
    machine: Annotated[
        Repeatable,
        typer.Option(metavar="OBSERVER", help="An observer in the files who is a model. Repeatable."),
    ] = None,
    model: Annotated[
        Repeatable,
        typer.Option(
            metavar="NAME", help="A model to run on the stimuli: a name, directory or file. Repeatable."
        ),
    ] = None,
    predictions: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A model's table of image and prediction. Repeatable."),
    ] = None,
    stimuli: Annotated[Path | None, typer.Option(metavar="DIR", help="The images that people saw.")] = None,
    mapping: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A table of class and model_class, where names differ."),
    ] = None,
    examples: Examples = None,
    allow_other_answers: Annotated[
        bool,
        typer.Option("--allow-other-answers", help="Score answers that are mostly not classes, as wrong."),
    ] = False,
    resamples: Annotated[
        int | None, typer.Option(help="For intervals. Default: 1000, or the study's.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="For every random choice. Default: 0, or the study's.")
    ] = None,
    device: Device = None,
    half_precision: Annotated[bool, typer.Option(help="Allow bfloat16 where it passes a check.")] = True,
    scheduler: Scheduler = None,
) -> None:
    """Does a model get the same things right and wrong as people, or as groups of them?"""
    from dissonance.workflows import judgments as workflow

    with show_progress() as progress:
        result = workflow.judgments(
            paths,
            columns=_parse_columns(column or []),
            where=parse_assignments(
                where or [],
                "--where takes HEADER=VALUE, as in practice=no, not {!r}.",
                allow_empty_value=True,
            ),
            exclude_conditions=exclude_condition or (),
            exclude_observers=exclude_observer or (),
            order=[[level.strip() for level in series.split(",")] for series in order or ()],
            experts=experts,
            truth=truth,
            machines=machine or (),
            models=model or (),
            predictions=predictions or (),
            stimuli=stimuli,
            mapping=mapping,
            examples=examples,
            allow_other_answers=allow_other_answers,
            resamples=resamples,
            seed=seed,
            device=device,
            half_precision=half_precision,
            scheduler=scheduler,
            progress=progress,
        )
    save_and_print(result, out)


def _parse_columns(options: list[str]) -> dict[str, str]:
    columns = {}
    for option in options:
        role, equals, header = (part.strip() for part in option.partition("="))
        if not equals or role in columns:
            raise DissonanceError(
                f"--column takes each ROLE=HEADER once, as in observer=subject, not {option!r}."
            )
        columns[role] = header
    return columns
