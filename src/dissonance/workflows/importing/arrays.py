"""Read people's outlines, boxes or fixations into arrays, with the importers' checks and without a study."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
from pydantic import Field

from dissonance.arguments import validate_arguments
from dissonance.errors import DissonanceError, warn
from dissonance.io.files import PathLike
from dissonance.io.images import STIMULUS_SIDE, limit_image_size, read_image_size
from dissonance.io.tables import read_any_table
from dissonance.io.text import as_path
from dissonance.lenses.segments.analysis.map_arrays import list_images
from dissonance.lenses.segments.read.evidence import FIXATIONS
from dissonance.lenses.segments.read.shapes import BOXES, BOXES_BY_SIZE
from dissonance.progress import ignore_progress
from dissonance.study.directory import Label, Manifest, Stimulus, Study
from dissonance.study.settings import Settings
from dissonance.workflows.importing.context import UNKNOWN_IMAGE, DirectoryLayout, ImportContext, Weight
from dissonance.workflows.importing.outlines import check_geometry, read_outline_files
from dissonance.workflows.importing.tables import iterate_fixation_maps, read_boxes

_LAYOUTS = {"boxes": BOXES, "boxes by size": BOXES_BY_SIZE, "fixations": FIXATIONS}


@validate_arguments
def read_people(
    source: PathLike | pd.DataFrame,
    photos: "Sequence[PathLike]",
    *,
    folders: DirectoryLayout | None = None,
    blur: Annotated[float, Field(gt=0)] | None = None,
    weight: Weight | None = None,
    photo_pixels: bool = False,
) -> list[dict[str, np.ndarray] | None]:
    """Read people's outlines, boxes or fixations as the arrays that `compare` takes.

    Parameters
    ----------
    source : path or pandas.DataFrame
        A table of fixations or boxes, or a JSON file or directory of outlines, as for `import_data`.
    photos : list of path
        The photos that `source` names. Its entries for other photos are skipped.
    folders : {"people", "classes"}, optional
        What the subdirectories are, as for `import_data`.
    blur : float, optional
        The standard deviation around each fixation, in the photo's pixels. By default, 3% of its longer side.
    weight : {"count", "duration"}, optional
        Whether fixations count alike, which is the default, or by their duration.
    photo_pixels : bool
        Confirms that coordinates are in the photos' pixels, where their distribution suggests otherwise.

    Returns
    -------
    list
        For each photo, a dict from each person's name to their mask or map of the whole photo, or None.

    Examples
    --------
    >>> from pathlib import Path
    >>> people = dn.read_people("fixations.csv", sorted(Path("photos").rglob("*.png")))
    >>> len(people[0])
    3
    """
    if not all(isinstance(photo, str | os.PathLike) for photo in list_images(photos)):
        raise DissonanceError("photos must be paths, since `source` identifies each photo by its file name.")
    paths = [as_path(photo).absolute() for photo in photos]
    stem_counts = Counter(path.stem for path in set(paths))
    stimuli = [
        Stimulus(
            id=path.stem if stem_counts[path.stem] == 1 else path.as_posix(),
            label="",
            source=path.relative_to(path.anchor).as_posix(),
            original_size=read_image_size(path),
        )
        for path in paths
    ]
    study = Study(Path(), Settings(), Manifest(labels=(Label(name=""),), stimuli=tuple(stimuli)))
    context = ImportContext(study, "human", folders, None, blur, weight, photo_pixels, ignore_progress)
    maps: dict[str, dict[str, np.ndarray]] = {}
    for image, participant, pixels in _iterate_maps(context, source):
        maps.setdefault(image, {})[participant] = pixels
    context.skipped.pop(UNKNOWN_IMAGE, None)  # `photos` may be any subset.
    for note in context.notes:
        warn(note)
    return [maps.get(stimulus.id) for stimulus in stimuli]


def _iterate_maps(
    context: ImportContext, source: PathLike | pd.DataFrame
) -> Iterator[tuple[str, str, np.ndarray]]:
    source = source if isinstance(source, pd.DataFrame) else as_path(source)
    if isinstance(source, Path) and (source.is_dir() or source.suffix.lower() == ".json"):
        drawings, source_name = read_outline_files(context, source.resolve()), str(source)
    else:
        layout, rows = read_any_table(source, _LAYOUTS)
        if layout == "fixations":
            for image, participant, pixels, _ in iterate_fixation_maps(context, rows):
                yield image, participant, limit_image_size(pixels.astype(np.float32), STIMULUS_SIDE)
            return
        drawings, source_name = read_boxes(context, rows), rows.source
    if context.blur or context.weight:
        raise DissonanceError(
            f"`blur` and `weight` are only for a table of fixations, but {source_name} contains outlines or "
            "boxes."
        )
    check_geometry(context, drawings, source_name)
    for (image, participant), drawing in sorted(drawings.items()):
        yield image, participant, drawing.rasterize(context.get_photo_size(image))
