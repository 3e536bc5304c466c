"""The commands that create, populate, explain and report a study."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from dissonance.cli.console import (
    Device,
    Examples,
    Scheduler,
    Seed,
    StudyPath,
    print_lines,
    save_and_print,
    show_progress,
)
from dissonance.errors import DissonanceError

app = typer.Typer()

MappingFile = Annotated[
    Path | None, Option(metavar="FILE", help="A table of class and model_class, where names differ.")
]


@app.command()
def demo(
    directory: Annotated[Path, Argument(metavar="[DIR]", help="Where to put the study.")] = Path("demo"),
    play: Annotated[
        bool, Option("--play", help="Do the tasks yourself, and see yourself beside the models.")
    ] = False,
) -> None:
    """Run a whole study on sample photos, with simulated people."""
    from dissonance.scorecards.api import scorecard
    from dissonance.workflows import demo

    with show_progress() as progress:
        page = demo.run_demo(directory, progress)
    if play:
        page = demo.play_demo(
            directory,
            lambda link: print_lines("Open this link to play, and come back here for your result.", link),
        )
    print_lines("Known models against real people:", scorecard().save(directory / "scorecard"))
    print_lines("Your own result:" if play else "This study, with simulated people:", page)


@app.command()
def init(
    study: StudyPath,
    images: Annotated[
        Path, Argument(metavar="IMAGES", help="Class directories, <wnid>_<name> files, or any photos.")
    ],
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="A table with the columns image and label.")
    ] = None,
    label_level: Annotated[
        int | None,
        Option(min=1, metavar="N", help="The level of directories that names the classes; 1 is the top."),
    ] = None,
    label_with: Annotated[
        str | None, Option(metavar="MODEL", help="Label the rest with its predictions.")
    ] = None,
    classes: Annotated[
        str | None, Option(help="imagenet, own, or a file of names. Default: by the labels.")
    ] = None,
    task: Annotated[
        Literal["segments", "classify"], Option(help="Select and reveal segments, or multiple choice.")
    ] = "segments",
    segments: Annotated[int, Option(min=2, max=255, help="Segments an image.")] = 50,
    crop: Annotated[bool, Option("--crop", help="Keep only the central square of each photo.")] = False,
    n_classes: Annotated[int | None, Option(min=1, help="Sample this many classes.")] = None,
    per_class: Annotated[int | None, Option(min=1, help="Sample this many images a class.")] = None,
    correct_by: Annotated[
        list[str] | None, Option(metavar="MODEL", help="Keep only images it gets right. Repeatable.")
    ] = None,
    mapping: Annotated[
        Path | None, Option(metavar="FILE", help="For --correct-by: a table of class and model_class.")
    ] = None,
    practice: Annotated[int, Option(min=0, help="Images to set aside for practice and gold checks.")] = 0,
    title: Annotated[str | None, Option(help="Default: the directory's name.")] = None,
    seed: Seed = 0,
) -> None:
    """Freeze a study's stimuli, labels and segments."""
    from dissonance.workflows.initialise import init_study

    with show_progress() as progress:
        result = init_study(
            study,
            images,
            labels=labels,
            label_level=label_level,
            label_with=label_with,
            classes=classes,
            task=task,
            n_segments=segments,
            crop=crop,
            n_classes=n_classes,
            per_class=per_class,
            correct_by=correct_by or (),
            mapping=mapping,
            practice=practice,
            title=title,
            seed=seed,
            progress=progress,
        )
    print_lines(result.summary)


@app.command("import")
def import_(
    study: StudyPath,
    path: Annotated[
        Path | None, Argument(metavar="[PATH]", help="A table, a directory of maps, or outlines in JSON.")
    ] = None,
    name: Annotated[
        str | None, Option(help="What to call it. Default: the file's or directory's name.")
    ] = None,
    kind: Annotated[
        Literal["human", "model", "mask"],
        Option(help="Whether it shows people's evidence, a model's values, or objects."),
    ] = "human",
    folders: Annotated[
        Literal["people", "classes"] | None, Option(help="What the subdirectories are, if that is unclear.")
    ] = None,
    fit: Annotated[
        Literal["stretch", "crop"] | None,
        Option(help="Maps of other proportions show the whole photo, or its central square."),
    ] = None,
    signed: Annotated[
        Literal["keep", "absolute"] | None,
        Option(help="A model's negative values rank below zero, or by their magnitude."),
    ] = None,
    blur: Annotated[
        float | None,
        Option(metavar="PIXELS", help="σ around each fixation. Default: 3% of the photo's longer side."),
    ] = None,
    weight: Annotated[
        Literal["count", "duration"] | None, Option(help="What a fixation counts for. Default: count.")
    ] = None,
    photo_pixels: Annotated[
        bool, Option("--photo-pixels", help="Confirm that doubtful coordinates are in the photos' pixels.")
    ] = False,
    ids_by_image: Annotated[
        bool, Option("--ids-by-image", help="One id on two images is not the same person.")
    ] = False,
    simulated: Annotated[bool, Option("--simulated", help="These are not real people.")] = False,
    replace: Annotated[bool, Option("--replace", help="Drop an earlier import of the same name.")] = False,
    remove: Annotated[str | None, Option(metavar="NAME", help="Remove this import, and add nothing.")] = None,
) -> None:
    """Add responses, outlines, fixations or pixel maps that were made elsewhere."""
    from dissonance.workflows.importing.api import import_data, remove_import

    if remove is not None and path is None:
        counts = ", ".join(
            f"{count} rows of {table}" for table, count in remove_import(study, remove).items()
        )
        print_lines(f"Removed {remove!r}: {counts}.")
        return
    if remove is not None or path is None:
        raise DissonanceError(
            f"Pass either PATH or --remove NAME; got {'neither' if path is None else 'both'}."
        )
    with show_progress() as progress:
        result = import_data(
            study,
            path,
            name=name,
            kind=kind,
            folders=folders,
            fit=fit,
            signed=signed,
            blur=blur,
            weight=weight,
            photo_pixels=photo_pixels,
            ids_by_image=ids_by_image,
            simulated=simulated,
            replace=replace,
            progress=progress,
        )
    print_lines(result.summary)


@app.command()
def report(
    study: StudyPath,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Also test the imported maps' faithfulness to this model.")
    ] = None,
    mapping: MappingFile = None,
) -> None:
    """Write all that the study's data allows to STUDY/report."""
    from dissonance.workflows.study_report import analyse_study

    with show_progress() as progress:
        result = analyse_study(study, model=model, mapping=mapping, progress=progress)
    save_and_print(result, study / "report")


@app.command()
def explain(
    study: StudyPath,
    model: Annotated[
        list[str], Option(metavar="NAME", help="A timm or hub name, a directory or a file. Repeatable.")
    ],
    mapping: MappingFile = None,
    examples: Examples = None,
    fill: Annotated[
        list[str] | None,
        Option(help="Explain under this fill too: grey, white, black, mean, blur or R,G,B. Repeatable."),
    ] = None,
    tolerance: Annotated[
        float | None, Option(help="Relative error to stop at. Default: study.toml's 0.2.")
    ] = None,
    budget: Annotated[
        int | None, Option(help="Spend this many passes an image instead: 16 to 16,384.")
    ] = None,
    device: Device = None,
    scheduler: Scheduler = None,
) -> None:
    """Estimate each model's segment values. Resumable."""
    from dissonance.workflows.explain import explain_study

    with show_progress() as progress:
        results = explain_study(
            study,
            model,
            mapping=mapping,
            examples=examples,
            fills=fill or (),
            budget=budget,
            tolerance=tolerance,
            device=device,
            scheduler=scheduler,
            progress=progress,
        )
    for name, rows in results.groupby("model", sort=False):
        print_lines(
            f"{name}: {len(rows)} images ({rows['cached'].sum()} already done), "
            f"{rows['evaluations'].mean():.0f} passes and error {rows['relative_error'].mean():.2f} on "
            f"average; {(~rows['correct']).sum()} misclassified, "
            f"{rows['capped'].sum()} stopped at max_passes."
        )
