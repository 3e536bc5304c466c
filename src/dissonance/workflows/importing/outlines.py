"""Import polygons and boxes, as the share of each segment that they cover."""

import posixpath
import re
from collections import defaultdict
from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd

from dissonance.errors import DissonanceError, format_list
from dissonance.io.files import find_files
from dissonance.lenses.segments.read.evidence import compute_coverage
from dissonance.lenses.segments.read.formats import CONTOURS, OBJECTS_FILE, detect_format, read_drawings
from dissonance.lenses.segments.read.shapes import Drawing, Polygon
from dissonance.workflows.importing.context import UNKNOWN_IMAGE, EvidenceRow, ImportContext, get_subdirectory

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")
"""Label Studio prepends this to the name of each uploaded file."""

Drawings = dict[tuple[str, str], Drawing]
"""By image and participant."""


def read_outlines(context: ImportContext, source: Path) -> pd.DataFrame:
    context.study.require_segments()
    return rasterize_drawings(context, read_outline_files(context, source), source)


def read_outline_files(context: ImportContext, source: Path) -> Drawings:
    """Read a JSON file, or a directory of them."""
    files = find_files(source, (".json",)) if source.is_dir() else [source]
    drawings = [drawing for file in files for drawing in _read_file(context, file, source)]
    matches = match_drawings(context, drawings, source)
    directory = source if source.is_dir() else source.parent
    return _assign_participants(context, matches, directory)


def match_drawings(
    context: ImportContext, drawings: list[Drawing], source: object
) -> list[tuple[Drawing, str]]:
    """Pair each drawing with its image id, skipping those whose image is not in the study."""
    exports = defaultdict(list)
    for drawing in drawings:
        exports[drawing.file.parent if drawing.has_own_file else drawing.file].append(drawing)
    matches = []
    for export in exports.values():
        for drawing, image in zip(export, _find_images(context, export), strict=True):
            if image:
                matches.append((drawing, image))
            else:
                context.skipped[UNKNOWN_IMAGE].append(PureWindowsPath(drawing.image).name)
    context.require_matches(matches, source, "outline or box")
    return matches


def index_drawings(entries: list[tuple[Drawing, str, str]]) -> Drawings:
    """Index (drawing, image, participant) `entries`, rejecting a duplicate key."""
    drawings: Drawings = {}
    for drawing, image, participant in entries:
        previous = drawings.setdefault((image, participant), drawing)
        if previous is not drawing:
            files = " and ".join(sorted({str(previous.file), str(drawing.file)}))
            raise DissonanceError(
                f"{participant!r} annotated {image!r} twice, in {files}. Delete one; or, if they are by "
                "different people, export each person's work into a directory of its own."
            )
    return drawings


def rasterize_drawings(context: ImportContext, drawings: Drawings, source: object) -> pd.DataFrame:
    """Return evidence rows; or, for `kind="mask"`, the union of the shapes on each image."""
    if context.kind == "model" or context.fit == "crop":
        raise DissonanceError("Outlines and boxes cannot have --kind model or --fit crop.")
    check_geometry(context, drawings, source)
    masks: dict[str, np.ndarray] = {}
    rows = []
    for index, ((image, participant), drawing) in enumerate(sorted(drawings.items()), 1):
        context.progress("Filling outlines", index, len(drawings))
        mask = context.crop_to_stimulus(drawing.rasterize(context.get_photo_size(image)), image)
        if context.kind == "mask":
            masks[image] = masks.get(image, False) | mask
        else:
            rows.append(
                EvidenceRow(image, participant, compute_coverage(mask, context.study.segments(image)))
            )
    if skipped_count := sum(drawing.skipped_count for drawing in drawings.values()):
        context.messages.append(f"Left out, as they enclose no area: {skipped_count:,} points and lines.")
    label_sets = [drawing.labels for drawing in drawings.values() if len(drawing.labels) > 1]
    if joined := {label for labels in label_sets for label in labels}:
        context.messages.append(
            f"Shapes with different labels were joined, and count alike: {format_list(sorted(joined))}."
        )
    if context.kind == "mask":
        for image, mask in masks.items():
            rows.append(EvidenceRow(image, "the mask", compute_coverage(mask, context.study.segments(image))))
        table = context.build_evidence(rows, "masks", source)
        return pd.DataFrame({"image": table["image"], "kind": "mask", "mass": table["per_pixel"]})
    shapes = (shape for drawing in drawings.values() for shape in drawing.shapes)
    are_boxes = all(isinstance(shape, Polygon) and shape.is_box for shape in shapes)
    return context.build_evidence(rows, "boxes" if are_boxes else "outlines", source)


def _read_file(context: ImportContext, file: Path, source: Path) -> list[Drawing]:
    if file.name.lower() == OBJECTS_FILE and detect_format(file) is CONTOURS and context.kind != "mask":
        advice = f"{file} outlines the objects, and is no person. Import it by itself, with --kind mask."
        if file == source:
            raise DissonanceError(advice)
        context.messages.append(f"Left out: {advice}")
        return []
    drawings = read_drawings(file)
    if drawings is None and file == source:
        raise DissonanceError(
            f"{file} is not from LabelMe or Label Studio, nor a COCO file, nor a list of images' contours."
        )
    if drawings is None:
        context.skipped["holding no outlines"].append(file.name)
    return drawings or []


def _find_images(context: ImportContext, export: list[Drawing]) -> list[str | None]:
    """Find each drawing's image id. Directories in the names are ignored only if no full name matches."""

    def find_image(name: str, file: Path) -> str | None:
        beside_file = posixpath.normpath(posixpath.join(file.parent.as_posix(), name))  # As in LabelMe.
        parent, base = posixpath.split(name)
        as_uploaded = posixpath.join(parent, _UPLOAD_PREFIX.sub("", base))
        return context.find_image([beside_file, name, as_uploaded], file)

    images = [find_image(drawing.image.replace("\\", "/"), drawing.file) for drawing in export]
    if any(images):
        return images
    return [find_image(PureWindowsPath(drawing.image).name, drawing.file) for drawing in export]


def _assign_participants(
    context: ImportContext, matches: list[tuple[Drawing, str]], directory: Path
) -> Drawings:
    """The participant is the subdirectory; else the annotator; else the file, or LabelMe's directory."""
    if context.kind == "mask" and context.folders == "people":
        raise DissonanceError(
            "--kind mask treats outlines as objects, so it cannot be combined with --folders people."
        )
    files = [(drawing.file, image) for drawing, image in matches]
    is_by_directory = context.has_participant_directories(directory, files)
    annotators: dict[str | None, set[str | None]] = {}
    for drawing, _ in matches:
        annotators.setdefault(get_subdirectory(drawing.file, directory), set()).add(drawing.annotator)
    entries = []
    for drawing, image in matches:
        name = get_subdirectory(drawing.file, directory)
        if is_by_directory and name:
            participant = name if len(annotators[name]) == 1 else f"{name}, {drawing.annotator}"
        elif not drawing.has_own_file:
            participant = drawing.annotator or drawing.file.stem
        elif is_by_directory:
            context.skipped["in no person's directory"].append(drawing.file.name)
            continue
        else:
            participant = directory.name
        entries.append((drawing, image, participant))
    return index_drawings(entries)


def check_geometry(context: ImportContext, drawings: Drawings, source: object) -> None:
    """A drawing that states its `size` may be of a resized copy. Others must be in the photo's pixels."""
    for (image, _), drawing in drawings.items():
        if drawing.size:
            context.validate_aspect_ratio(
                drawing.size, image, f"The annotation of {image!r} in {drawing.file}"
            )
    for has_size in (False, True):
        corners, images, sizes = [], [], []
        for (image, _), drawing in drawings.items():
            for shape in drawing.shapes if bool(drawing.size) == has_size else ():
                if isinstance(shape, Polygon) and not shape.is_ellipse:
                    corners.append(shape.corners)
                    images += [image] * len(shape.corners)
                    sizes += [drawing.size] * len(shape.corners) if drawing.size else []
        if corners:
            context.check_coordinates(np.concatenate(corners), images, source, sizes)
