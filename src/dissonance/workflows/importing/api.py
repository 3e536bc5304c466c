"""Add an import to a study, or remove one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pandas as pd
from pydantic import Field

from dissonance.arguments import validate_arguments
from dissonance.errors import DissonanceError, format_list, warn
from dissonance.io.files import PathLike, find_files
from dissonance.io.maps import MAP_SUFFIXES, Signed, read_map
from dissonance.io.tables import TABLE_SUFFIXES
from dissonance.lenses.judgments.read import read_trial_files
from dissonance.lenses.segments.read.formats import LABELME, detect_format
from dissonance.progress import Progress, ignore_progress
from dissonance.report.wording import format_count
from dissonance.study.database import open_transaction
from dissonance.study.directory import open_study
from dissonance.study.explanations import read_imported_models
from dissonance.study.imported import delete_import, insert_import
from dissonance.study.model_names import list_presented_orderings, record_weights, require_name_for_maps
from dissonance.workflows.importing.context import DirectoryLayout, Fit, ImportContext, MapKind, Weight
from dissonance.workflows.importing.maps import read_map_directory
from dissonance.workflows.importing.outlines import read_outlines
from dissonance.workflows.importing.tables import TABLE_KIND_ERROR, read_response_table

_POOLED_MAP_DESCRIPTIONS = {
    "human": "maps of where people looked (for objects use --kind mask, and for a model's --kind model)",
    "model": "maps of a model's values",
    "mask": "object masks",
}


@dataclass(frozen=True)
class ImportedData:
    """What `import_data` added to a study.

    Attributes
    ----------
    kind : str
        "selections", "recognitions", "trials", "maps" (one for each image), or "evidence" (each person's
        maps, masks, outlines, boxes, fixations or selections without ranks).
    name : str
        The import's name, by which it can be replaced or removed.
    rows : pandas.DataFrame
        The rows as they were stored. Maps have a row for each image, with the `mass` in each segment.
        Evidence has one for each image and participant, with its `kind` and its mean `per_pixel` in each
        segment.
    notes : list of str
        The inputs that were skipped or are ambiguous. Each was also issued as a `DissonanceWarning`.

    Examples
    --------
    >>> imported = dn.import_data("study", "people/")
    >>> imported.kind, len(imported.rows)
    ('evidence', 24)
    """

    kind: str
    name: str
    rows: pd.DataFrame
    notes: list[str]

    @property
    def summary(self) -> str:
        """One sentence that describes the import."""
        row_count = len(self.rows)
        content = f"{row_count} rows of {self.kind}"
        if self.kind == "maps":
            content = f"{row_count} {_POOLED_MAP_DESCRIPTIONS[self.rows['kind'].iloc[0]]}"
        elif self.kind == "evidence":
            participants, image_count = sorted(set(self.rows["participant"])), self.rows["image"].nunique()
            kind, images = self.rows["kind"].iloc[0], format_count(image_count, "image")
            if len(participants) == row_count and image_count > 1:  # No participant has two images.
                people = format_count(round(row_count / image_count), "person", "people")
                content = f"{kind} on {images}, by {people} an image"
            else:
                people = format_count(len(participants), "person", "people")
                content = f"the {kind} of {people} ({format_list(participants, 3)}) on {images}"
        return f"Imported {content}, named {self.name!r}."


@validate_arguments
def import_data(
    path: PathLike,
    source: PathLike | pd.DataFrame,
    *,
    name: str | None = None,
    kind: MapKind = "human",
    folders: DirectoryLayout | None = None,
    fit: Fit | None = None,
    signed: Signed | None = None,
    blur: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None,
    weight: Weight | None = None,
    photo_pixels: bool = False,
    ids_by_image: bool = False,
    simulated: bool = False,
    replace: bool = False,
    progress: Progress = ignore_progress,
) -> ImportedData:
    """Add responses, outlines, fixations or pixel maps that were made elsewhere to a study: all, or none.

    Parameters
    ----------
    path : path or Study
        The study.
    source : path or pandas.DataFrame
        A table of selections, recognitions, trials, fixations or boxes, which is recognised by its columns;
        a directory with a .npy file or grey picture for each image, named after it, or with such a directory
        for each person; or outlines from LabelMe, COCO or Label Studio, as a JSON file or a directory of
        them.
    name : str, optional
        What to call the import. By default, the name of the file or directory.
    kind : {"human", "model", "mask"}
        What the maps or outlines show: people's evidence, another explainer's values, or objects.
    folders : {"people", "classes"}, optional
        What the subdirectories are. Needed only where their names and contents leave it open.
    fit : {"stretch", "crop"}, optional
        What maps show whose proportions are not their photo's: the whole photo, resized, or its central
        square. Without it, such maps are refused.
    signed : {"keep", "absolute"}, optional
        Whether a model's negative values rank below zero, which is the default, or by their magnitude.
    blur : float, optional
        The standard deviation of the Gaussian around each fixation, in the photo's pixels. By default, 3%
        of the photo's longer side.
    weight : {"count", "duration"}, optional
        Whether fixations count alike, which is the default, or by their duration.
    photo_pixels : bool
        Confirms that coordinates are in the photos' pixels, where their distribution suggests a screen's
        or a resized copy's. Without it, such coordinates are refused.
    ids_by_image : bool
        Whether people are numbered afresh on each image, so that one id on two images is two people.
    simulated : bool
        Whether these are simulated people, who are reported only until the study has real ones.
    replace : bool
        Whether to drop an existing import of the same name.
    progress : callable, optional
        Called with a stage's name, the work done and the total.

    Returns
    -------
    ImportedData
        What was stored, and notes on what was left out.

    Examples
    --------
    >>> dn.import_data("study", "selections.csv").kind
    'selections'
    >>> dn.import_data("study", "fixations.csv", blur=24, weight="duration")
    >>> dn.import_data("study", "gradcam/", kind="model", name="Grad-CAM", fit="stretch")
    """
    study = open_study(path)
    context = ImportContext(study, kind, folders, fit, blur, weight, photo_pixels, progress, signed)
    _validate_options(context, simulated)
    source = source if isinstance(source, pd.DataFrame) else Path(source)
    name = name or (source.resolve().name if isinstance(source, Path) else "table")
    table_name, rows = _read_source(context, source)
    content = rows["kind"].iloc[0] if table_name == "evidence" else table_name
    if (blur or weight) and content != "fixations":
        raise DissonanceError(
            f"--blur and --weight are only for a table of fixations, but {name!r} contains {content}."
        )
    if ids_by_image:
        if table_name != "evidence":
            raise DissonanceError(
                f"--ids-by-image is only for people's evidence without ranks, but {name!r} contains "
                f"{content}."
            )
        rows["participant"] += " on " + rows["image"]
    if table_name == "maps":
        require_name_for_maps(study, name, kind, dict(zip(rows["image"], rows["mass"], strict=True)))
    elif table_name == "evidence":
        require_name_for_maps(study, name, "human", {})
    rows = rows.assign(simulated=rows.get("simulated", False) | simulated)
    with open_transaction(study) as connection:
        insert_import(connection, table_name, name, rows, replace=replace)
        if table_name == "recognitions":
            record_weights(connection, study, set(rows.loc[~rows["simulated"], "ordering"]))
    for note in context.notes:
        warn(note)
    return ImportedData(table_name, name, rows, context.notes)


@validate_arguments
def remove_import(path: PathLike, name: str) -> dict[str, int]:
    """Remove all that was imported into a study under one name.

    Parameters
    ----------
    path : path or Study
        The study.
    name : str
        The import's name. If there is none of that name, the error lists those that there are.

    Returns
    -------
    dict
        How many rows were removed, for each `ImportedData.kind`.

    Examples
    --------
    >>> imported = dn.import_data("study", "people/")
    >>> dn.remove_import("study", imported.name)
    {'evidence': 24}
    """
    study = open_study(path)
    if name in list_presented_orderings(study) and name in read_imported_models(study):
        raise DissonanceError(
            f"The maps named {name!r} cannot be removed: their ordering is frozen for people, or people's "
            "imported recognitions name it."
        )
    with open_transaction(study) as connection:
        return delete_import(connection, name)


def _validate_options(context: ImportContext, simulated: bool) -> None:
    if context.kind == "mask" and simulated and context.folders != "people":
        raise DissonanceError("--simulated applies to people's data, not to --kind mask.")
    if context.kind == "model" and context.folders == "people":
        raise DissonanceError(
            "--kind model excludes --folders people. Import each model's directory by itself."
        )
    if context.signed and context.kind != "model":
        raise DissonanceError(f"--signed {context.signed} requires --kind model, not --kind {context.kind}.")
    if context.fit == "crop" and not context.study.manifest.cropped:
        raise DissonanceError(
            "--fit crop covers only the central square, and this study shows whole photos. "
            "Make the study with `init --crop`."
        )


def _read_source(context: ImportContext, source: Path | pd.DataFrame) -> tuple[str, pd.DataFrame]:
    """Detect the format of `source`. Return the name of its table in `study.imported`, and its rows."""
    if isinstance(source, pd.DataFrame) or not (source.is_dir() or source.suffix.lower() == ".json"):
        return read_response_table(context, source)
    if not source.is_dir() or _contains_outlines(context, source):
        rows = read_outlines(context, source.resolve())
    elif _contains_maps(context, source):
        rows = read_map_directory(context, source)
    elif context.kind == "human":
        return "trials", read_trial_files([source], notify=context.messages.append)
    else:
        raise DissonanceError(TABLE_KIND_ERROR.format(kind=context.kind))
    return ("evidence" if "participant" in rows else "maps"), rows


def _contains_outlines(context: ImportContext, directory: Path) -> bool:
    """Labelling tools export the photos too, so images beside outlines are maps only if greyscale."""
    if context.kind == "model" or not context.study.manifest.n_segments:
        return False
    outline_file = next(filter(detect_format, find_files(directory, (".json",))), None)
    if outline_file and detect_format(outline_file) is not LABELME:
        image_files = find_files(directory, MAP_SUFFIXES)
        if image_files and all(map(_is_map, image_files[:10])):
            raise DissonanceError(
                f"{directory} holds both outlines ({outline_file.name}) and maps ({image_files[0].name}). "
                "Name the file of outlines, or put the two in separate directories."
            )
    return outline_file is not None


def _is_map(file: Path) -> bool:
    try:
        read_map(file)
    except DissonanceError:
        return False
    return True


def _contains_maps(context: ImportContext, directory: Path) -> bool:
    """False if `directory` contains trial files, with or without their stimuli."""
    suffixes = {path.suffix.lower() for path in find_files(directory, ("",))}
    has_maps, has_tables = bool(suffixes & {*MAP_SUFFIXES}), bool(suffixes & {*TABLE_SUFFIXES})
    if not has_maps and not has_tables:
        raise DissonanceError(
            f"{directory} holds neither maps (.npy, or grey pictures such as PNG and JPEG), outlines (JSON "
            f"from LabelMe, COCO or Label Studio) nor tables ({format_list(TABLE_SUFFIXES)})."
        )
    return has_maps and (bool(context.study.manifest.n_segments) or not has_tables)
