"""Find the photos in a directory, and label them from a table or from their paths."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath
from unicodedata import normalize

import pandas as pd

from dissonance.errors import DissonanceError, format_list, warn
from dissonance.io.class_groups import is_group
from dissonance.io.classes import WNID, Classes, load_imagenet_classes, parse_leading_wnid
from dissonance.io.files import PathLike, find_files, is_output
from dissonance.io.images import IMAGE_SUFFIXES
from dissonance.io.tables import (
    TABLE_SUFFIXES,
    Column,
    MissingHeaderError,
    read_grid,
    read_table,
    reject_invalid_rows,
)
from dissonance.io.text import normalize_unicode

LABELS = (
    Column("image", aliases=("file", "filename", "path", "image id", "image name", "photo", "id")),
    Column("label", blank=True, aliases=("class", "class name", "category", "wnid", "synset", "truth")),
)
_IGNORED_FILES = re.compile(
    r"\.(txt|md|html|json|xml|ya?ml|toml|ini|db(-\w+)?|py|aae|xmp)|readme|licen[cs]e|secret"
)
"""Non-image files that are skipped without a warning."""

_SPLITS = {"train", "training", "trainval", "val", "valid", "validation", "test", "testing"}
_CONTAINERS = {
    "images",
    "imgs",
    "img",
    "pics",
    "pictures",
    "photos",
    "jpg",
    "jpegimages",
    "stimuli",
    "allstimuli",
}
"""Directory names that are not class names."""

DirectoryPath = tuple[str, ...]
"""The directories above one photo, from the top."""


@dataclass(frozen=True)
class ImageFile:
    id: str
    """The file's name without its extension; with its directories, if the name is not unique."""
    path: Path
    source: str
    """Its path within the collection."""
    label: str | None = None


class ImageNames:
    """Finds an image by its id, file name or path, in any letter case and with or without its extension."""

    def __init__(self, sources: dict[str, str], path_only_ids: Collection[str] = ()) -> None:
        """`path_only_ids` match only by their full path, since their file names are ambiguous."""
        self._ids = sources
        self._by_path, self._by_suffix, self._by_number = defaultdict(set), defaultdict(set), defaultdict(set)
        for image, source in sources.items():
            suffixes = _list_path_suffixes(source)
            for path in suffixes[:2]:
                self._by_path[path].add(image)
            for path_suffix in (
                _normalize_key(image),
                *(suffixes[:2] if image in path_only_ids else suffixes),
            ):
                self._by_suffix[path_suffix].add(image)
            if image.isdecimal():  # Spreadsheets drop the zeros of 007.
                self._by_number[image.lstrip("0") or "0"].add(image)

    def find(self, name: str) -> list[str]:
        """List the ids that match `name`: one of the two paths must be a suffix of the other."""
        if name in self._ids:
            return [name]
        suffixes = _list_path_suffixes(name)
        for full_name in suffixes[:2]:  # The name is the end of an image's path.
            if full_name in self._by_suffix:
                return sorted(self._by_suffix[full_name])
        for path_suffix in suffixes[2:]:  # An image's path is the end of the name.
            if path_suffix in self._by_path:
                return sorted(self._by_path[path_suffix])
        return sorted(self._by_number.get(name, ()))

    def resolve(self, table: pd.DataFrame, column: str, collection_name: str) -> pd.Series:
        """Convert `table[column]` to ids. Reject a name that matches no image or several."""
        names = table[column]
        ids_by_name = {name: self.find(name) for name in names.unique()}
        matches = names.map({name: len(ids) for name, ids in ids_by_name.items()})
        reject_invalid_rows(table, matches == 0, f"there is no image {{{column}!r}} in {collection_name}.")
        reject_invalid_rows(
            table, matches > 1, f"{{{column}!r}} could be several images; give its directory too."
        )
        return names.map({name: ids[0] for name, ids in ids_by_name.items()})


def find_photos(directory: Path) -> list[ImageFile]:
    """List the photos below `directory`, without labels. Warn of files of unsupported types."""
    files = find_files(directory, ("",))
    studies = [path.parent for path in files if path.name == "study.toml"]
    reports = [path.parent for path in files if path.name == "index.html" and is_output(path, "report")]
    output_directories = {study / part for study in studies for part in ("stimuli", "segments", "results")}
    output_directories |= {report / "figures" for report in reports}
    if output_directories:  # A study or a report may have been written among the photos.
        files = [path for path in files if output_directories.isdisjoint(path.parents)]
    paths = [path for path in files if path.suffix.lower() in IMAGE_SUFFIXES]
    unread = describe_unread_files(files, IMAGE_SUFFIXES, directory)
    if not paths:
        raise DissonanceError(
            f"There are no images in {directory} ({format_list(IMAGE_SUFFIXES, 12)}). {unread}".strip()
        )
    if unread:
        warn(f"{unread} Convert any photos among them to JPEG or PNG.")
    sources = [_normalize_path(path.relative_to(directory)) for path in paths]
    return [ImageFile(*fields) for fields in zip(_assign_ids(sources), paths, map(str, sources), strict=True)]


def describe_unread_files(files: Iterable[Path], readable_suffixes: Collection[str], directory: Path) -> str:
    """Describe the `files` whose suffix is not in `readable_suffixes`, apart from notes and tables."""
    supported_suffixes = {*readable_suffixes, *TABLE_SUFFIXES}
    others = [
        path.relative_to(directory).as_posix()
        for path in files
        if path.suffix.lower() not in supported_suffixes
        and not _IGNORED_FILES.fullmatch((path.suffix or path.name).lower())
    ]
    return (
        f"Left out, being of a type that is not read ({len(others)}): {format_list(others)}."
        if others
        else ""
    )


def find_labelled_images(
    directory: Path, labels: PathLike | pd.DataFrame | None = None, level: int | None = None
) -> list[ImageFile]:
    """List the photos below `directory`, labelled by `assign_labels`."""
    return assign_labels(find_photos(directory), labels, level)


def assign_labels(
    photos: list[ImageFile], labels: PathLike | pd.DataFrame | None = None, level: int | None = None
) -> list[ImageFile]:
    """Label `photos` from the table `labels`, or else by `infer_path_labels` at `level`.

    Those that the table does not list, or lists without a label, have the label None.
    """
    if labels is None:
        path_labels = infer_path_labels([photo.source for photo in photos], level)
        return [replace(photo, label=label) for photo, label in zip(photos, path_labels, strict=True)]
    names = ImageNames({photo.id: photo.source for photo in photos})
    table = _read_labels(labels, names)
    table["id"] = names.resolve(table, "image", "the directory")
    labelled = table[table["label"] != ""].drop_duplicates(["id", "label"])
    reject_invalid_rows(labelled, labelled.duplicated("id"), "{image!r} already has another label.")
    by_id = dict(zip(labelled["id"], labelled["label"], strict=True))
    return [replace(photo, label=by_id.get(photo.id)) for photo in photos]


def _read_labels(source: PathLike | pd.DataFrame, names: ImageNames) -> pd.DataFrame:
    """Read a table of labels. One without a header has a file name and then a label in each row."""
    try:
        return read_table(source, LABELS)
    except MissingHeaderError:
        grid = read_grid(source)
        if grid.shape[1] < 2 or grid.iloc[0, 0].isdecimal() or not names.find(grid.iloc[0, 0]):
            raise
    if grid.shape[1] > 2 and not grid[1].str.fullmatch(WNID).all():
        raise DissonanceError(
            f"{source} has {grid.shape[1]} columns and no header, so it is unclear which is the label. "
            "Add a first row that names each column, with `image` and `label` among them."
        )
    return grid[[0, 1]].set_axis(["image", "label"], axis=1)


def _normalize_path(path: Path) -> PurePosixPath:
    """Normalise `path` to NFC, replacing bytes that are invalid in the system's encoding."""
    text = path.as_posix().encode(errors="surrogateescape").decode(errors="replace")
    return PurePosixPath(normalize("NFC", text))


def _assign_ids(sources: list[PurePosixPath]) -> list[str]:
    """Give each file the shortest form of id that is unique, ignoring case."""
    ids = [source.stem for source in sources]
    for longer in (
        ["-".join(source.with_suffix("").parts) for source in sources],
        [f"{source.stem}-{number}" for number, source in enumerate(sources, 1)],
    ):
        counts = Counter(name.casefold() for name in ids)
        ids = [
            name if counts[name.casefold()] == 1 else other for name, other in zip(ids, longer, strict=True)
        ]
    if len({name.casefold() for name in ids}) < len(ids):
        counts = Counter(name.casefold() for name in ids)
        duplicates = format_list(name for name, count in counts.items() if count > 1)
        raise DissonanceError(f"Several image files get the same id: {duplicates}. Rename them.")
    return ids


def _normalize_key(name: str) -> str:
    return normalize_unicode(name).replace("\\", "/").casefold()


def _list_path_suffixes(name: str) -> list[str]:
    """List the suffixes of the path `name`, longest first, with and without an image's extension."""
    parts = _normalize_key(name).split("/")
    suffixes = ["/".join(parts[start:]) for start in range(len(parts))]
    suffix = next((suffix for suffix in IMAGE_SUFFIXES if parts[-1].endswith(suffix)), "")
    return [text for path_suffix in suffixes for text in (path_suffix, path_suffix.removesuffix(suffix))]


def infer_path_labels(
    sources: Sequence[str], level: int | None = None, *, trust_directories: bool = False
) -> list[str | None]:
    """Each photo's label: its class directory, or else the WordNet id that its file name starts with.

    With a `level`, counted from 1 at the top, that component of each path is the label. Unless
    `trust_directories` is set, directories override WordNet ids only if they are named for classes.
    """
    paths = [PurePosixPath(source) for source in sources]
    directories = [path.parent.parts for path in paths]
    wnids = [parse_leading_wnid(path.stem) for path in paths]
    if level:
        components = [(*parts, wnid) for parts, wnid in zip(directories, wnids, strict=True)]
        return [parts[level - 1] if len(parts) >= level else None for parts in components]
    pairs = set(zip(wnids, directories, strict=True))
    if all(wnid and any(_is_name_of(wnid, name) for name in parts) for wnid, parts in pairs):
        return wnids
    if all(wnids) and all(_is_structural_name(name) for _, parts in pairs for name in parts):
        return wnids
    labels = _find_class_directories(list(dict.fromkeys(directories)))
    if len(set(labels.values()) - {None}) < 2:  # One directory only wraps the collection.
        return [wnid or labels[parts] for wnid, parts in zip(wnids, directories, strict=True)]
    for source, wnid, parts in () if trust_directories else zip(sources, wnids, directories, strict=True):
        if wnid and (name := labels[parts]) and not _is_class_name(name):
            raise DissonanceError(
                f"The class of {source} could be its directory, {name!r}, or the WordNet id in its file "
                f"name. Give --label-level {parts.index(name.partition('/')[0]) + 1} for the directories, or "
                f"--label-level {len(parts) + 1} for the file names."
            )
    return [labels[parts] or wnid for wnid, parts in zip(wnids, directories, strict=True)]


def _is_name_of(wnid: str, name: str) -> bool:
    return not name.isdecimal() and bool(Classes.from_names([wnid]).find_candidates(name))


@cache
def _is_class_name(name: str) -> bool:
    """Whether a directory is named for an ImageNet class or a group of them."""
    return not name.isdecimal() and bool(
        load_imagenet_classes().find_candidates(name) or is_group(name, load_imagenet_classes())
    )


def _find_class_directories(directories: list[DirectoryPath]) -> dict[DirectoryPath, str | None]:
    """Return the class that each path names. Raise if several levels could be the classes."""
    depth = max(map(len, directories))
    levels = {
        level: sorted({parts[level] for parts in directories if len(parts) > level}) for level in range(depth)
    }
    levels = {level: names for level, names in levels.items() if not all(map(_is_structural_name, names))}
    if not levels:
        return dict.fromkeys(directories)
    nested = [parts for parts in directories if len(parts) > min(levels)]
    varying_levels = [level for level in levels if len({parts[level : level + 1] for parts in nested}) > 1]
    if varying_levels and _is_letter_index(
        nested, varying_levels[0]
    ):  # As in Places365 and SUN: c/church/indoor.
        return {parts: "/".join(parts[varying_levels[0] + 1 :]) or None for parts in directories}
    if len(varying_levels) > 1:
        deepest = max(nested, key=len)
        options = "; ".join(
            f"--label-level {level + 1} for {format_list(levels[level], 3)}" for level in varying_levels
        )
        raise DissonanceError(
            f"Several levels of directories could be the classes, as in {'/'.join(deepest)}/. "
            f"Give a table with --labels, or tell init which: {options}."
        )
    level = varying_levels[0] if varying_levels else max(levels)
    names = {name.lower() for name in levels[level]}
    if names & _CONTAINERS or len(names & _SPLITS) > 1:
        raise DissonanceError(
            f"The directories {format_list(levels[level])} look like parts of a data set, not classes. "
            "Name the directory that holds only the photos, give a table with --labels, or tell init "
            f"--label-level {level + 1}."
        )
    return {parts: parts[level] if len(parts) > level else None for parts in directories}


def _is_structural_name(name: str) -> bool:
    """Whether a directory's name is that of a split or a container, as are train2017, val_256 and images."""
    words = set(re.findall("[a-z]+", name.lower()))
    return bool(words & _SPLITS) or (bool(words) and words <= _CONTAINERS)


def _is_letter_index(directories: list[DirectoryPath], level: int) -> bool:
    """Whether the directories at `level` only group those below by their first letter."""
    below = [parts[level + 1] if len(parts) > level + 1 else "" for parts in directories]
    return all(
        len(name) > 1 and parts[level] == name[0] for parts, name in zip(directories, below, strict=True)
    )
