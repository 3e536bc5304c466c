"""Read class names, ImageNet's or a model's, and look up labels among them."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import TypeAdapter, ValidationError

from dissonance.errors import DissonanceError, format_list
from dissonance.io.columns import raise_row_error
from dissonance.io.files import PathLike
from dissonance.io.tables import (
    TABLE_SUFFIXES,
    Column,
    Columns,
    InputTable,
    MissingHeaderError,
    read_any_table,
    read_grid,
    read_lines,
    reject_invalid_rows,
)
from dissonance.io.text import as_path, format_suggestions, normalize_name, normalize_spacing, read_json

WNID = r"n\d{8}"

_INDEX = Column("index", "integer", aliases=("idx", "id", "class id", "class index", "label id", "number"))
_NAME = Column("name", aliases=("class name", "label name", "class", "classes", "label", "category"))
_DEFAULT_HEADINGS = ("x", "V1", "0", "Var1")
"""What R, pandas and MATLAB write above a column that has no name."""
_PUBLISHED_ROW_PATTERNS = (
    r"^(?P<index>[0-9]{1,9}) (?P<name>.+)$",  # CUB-200: 1 001.Black_footed_Albatross
    r"^(?:/[a-z]/)?(?P<name>.+) (?P<index>[0-9]{1,9})$",  # Places365: /a/airfield 0
    rf"^(?P<wnid>{WNID}) (?P<index>[0-9]{{1,9}}) (?P<name>.+)$",  # ImageNet's kit: n02119789 1 kit_fox
)


@dataclass(frozen=True)
class Classes:
    """A classifier's classes in output order: each one's synonyms, and its WordNet id if it has one."""

    synonyms: tuple[tuple[str, ...], ...]
    wnids: tuple[str | None, ...]
    first_number: int | None = field(default=None, repr=False, compare=False)
    """The number, 0 or 1, that their list gives the first class, if it numbers them."""
    is_default: bool = field(default=False, repr=False, compare=False)
    """Whether the model names no classes, so that these are ImageNet's or the output indices."""

    @classmethod
    def from_names(cls, names: Iterable[str]) -> "Classes":
        """From entries such as "cat", "tench, Tinca tinca", "n01440764" or "n01440764 tench"."""
        synonyms, wnids = [], []
        for entry in names:
            start = re.match(rf"({WNID})(?:[\s_,:-]+|$)", entry)
            wnid = start[1] if start else None
            text = (entry[start.end() :] or _load_lemmas().get(start[1], entry)) if start else entry
            synonyms.append(tuple(part.strip() for part in text.split(",") if part.strip()) or (entry,))
            wnids.append(wnid)
        return cls(tuple(synonyms), tuple(wnids))

    def __len__(self) -> int:
        return len(self.synonyms)

    @cached_property
    def names(self) -> list[str]:
        return [synonyms[0] for synonyms in self.synonyms]

    def find_candidates(self, label: str | int) -> list[int]:
        """List the classes that match a name, synonym, WordNet id or index. An integer is always an index."""
        if not isinstance(label, str | int | np.integer):
            raise DissonanceError(f"label={label!r:.60} is invalid; expected a class name or index.")
        if not isinstance(label, str):
            return [int(label)] if 0 <= label < len(self) else []
        for key in (parse_leading_wnid(label), f"={normalize_spacing(label)}", normalize_name(label)):
            if key in self._lookup:
                return self._lookup[key]
        if not re.fullmatch(r"\s*[0-9]{1,9}\s*", label):
            return []
        # The label "007" matches the class named "7" before the index 7.
        return self._lookup.get(f"={int(label)}") or self.find_candidates(int(label))

    def index(self, label: str | int) -> int:
        """Return the index of the only class that matches `label`, or raise with the candidates."""
        matches = self.find_candidates(label)
        if len(matches) > 1:
            options = (f"{self.wnids[i] or i} ({', '.join(self.synonyms[i])})" for i in matches)
            raise DissonanceError(f"The label {label!r} is ambiguous. Use one of: {format_list(options)}.")
        if not matches:
            hint = format_suggestions(
                str(label), dict.fromkeys(name for names in self.synonyms for name in names)
            )
            raise DissonanceError(f"The label {label!r} is not one of the {len(self):,} classes.{hint}")
        return matches[0]

    @cached_property
    def _lookup(self) -> dict[str, list[int]]:
        """Indices by normalised name, and by "=" plus the exact name, which separates "A" from "A-"."""
        lookup = defaultdict(list)
        for i, (synonyms, wnid) in enumerate(zip(self.synonyms, self.wnids, strict=True)):
            names = [name for name in (*synonyms, ",".join(synonyms), wnid) if name]
            for key in {*map(normalize_name, names), *(f"={normalize_spacing(name)}" for name in names)}:
                lookup[key].append(i)
        return dict(lookup)


def parse_leading_wnid(text: str) -> str | None:
    """The WordNet id that a name starts with, as does n01440764_tench."""
    match = re.match(rf"{WNID}(?![^\W_])", text.strip().lower())
    return match[0] if match else None


def read_classes(path: PathLike) -> Classes:
    """Read class names in output order: one a row, or by their numbers in a table or a JSON object."""
    table = _read_json_classes(path) if as_path(path).suffix.lower() == ".json" else _read_class_table(path)
    if table.empty:
        raise DissonanceError(f"{path} names no classes.")
    if "index" not in table:
        _reject_unsorted_row_numbers(path)
        return Classes.from_names(table["name"])
    reject_invalid_rows(table, table.duplicated("index"), "the index {index} is duplicated.")
    first = 1 if table["index"].min() > 0 else 0
    is_out_of_range = ~table["index"].between(first, first + len(table) - 1)
    reject_invalid_rows(
        table, is_out_of_range, "the index is {index}, but indices run from 0 or 1 without a gap."
    )
    return replace(Classes.from_names(table.sort_values("index")["name"]), first_number=first)


def _read_class_table(path: PathLike) -> InputTable:
    layouts: dict[str, Columns] = {"indexed": (_INDEX, _NAME)}
    if as_path(path).suffix.lower() in TABLE_SUFFIXES:  # In a plain list, "label" is a class name.
        layouts["named"] = (_NAME,)
    try:
        return read_any_table(path, layouts)[1]
    except MissingHeaderError:
        return _read_class_list(path)


def _read_json_classes(path: PathLike) -> InputTable:
    """As in Oxford Flowers' {"21": "fire lily"}, and ImageNet's {"0": ["n01440764", "tench"]}."""
    try:
        numbered = TypeAdapter(dict[int, str | list[str]]).validate_python(read_json(path))
    except ValidationError:
        raise DissonanceError(
            f'{path} must map each class index to a name, as in the JSON {{"0": "oak"}}.'
        ) from None
    names = [name if isinstance(name, str) else ", ".join(name) for name in numbered.values()]
    table = pd.DataFrame({"index": list(numbered), "name": names}, range(1, len(names) + 1))
    return InputTable.from_frame(table, str(path))


def _reject_unsorted_row_numbers(path: PathLike) -> None:
    """Reject unsorted row numbers with no heading, as pandas saves them: the order is ambiguous."""
    first = read_grid(path).iloc[:, 0]
    numbers = first.iloc[1:]
    if first.iloc[0] == "" and numbers.str.isdecimal().all() and not numbers.map(int).is_monotonic_increasing:
        raise DissonanceError(f"{path} has row numbers out of order. Name that column `index`, or delete it.")


def _read_class_list(path: PathLike) -> InputTable:
    """Read rows without a header, each of which may start with its index."""
    lines = read_lines(path).str.rstrip(",; ")
    lines = lines[(lines != "") & ~lines.str.startswith("# ")]
    if lines.head(1).str.match(r"[\[{]").any():
        raise DissonanceError(f"{path} looks like JSON. Use the extension .json, or list one class per row.")
    # After a mere space, a number may be part of a name, as in "1 star", unless the count starts at 0.
    space = " " if lines.head(1).str.startswith("0 ").any() else ""
    numbered = lines.str.extract(rf'^(?P<index>[0-9]{{1,9}})\s*[,;:\t{space}]\s*"?(?P<name>.+?)"?$')
    is_numbered = numbered["name"].notna()
    if (published := _parse_published_list(lines)) is not None:
        table = published
    elif is_numbered.sum() > len(lines) / 2 and is_numbered.is_monotonic_increasing:  # Any others are titles.
        table = numbered[is_numbered].astype({"index": int})
    elif _INDEX.find_indices(lines.head(1).tolist()) and lines.iloc[1:].str.isdecimal().all():
        raise DissonanceError(f"{path} needs a column `name`.")
    elif lines.head(1).isin(_DEFAULT_HEADINGS).any() and lines.iloc[1:].str.match(r"[^\W\d]{2}").all():
        raise_row_error(
            str(path),
            lines.index[0],
            "this could be a header or a class. Delete it, or add the header `name`.",
        )
    elif len(lines) > 2 and np.flatnonzero(np.diff(lines.index) > 1).tolist() == [0]:
        raise_row_error(
            str(path),
            lines.index[0],
            "this could be a title or a class. Delete it, or the empty row below it.",
        )
    else:
        table = lines.to_frame("name")
    return InputTable.from_frame(table.replace({"name": "\t"}, ",", regex=True), str(path))


def _parse_published_list(lines: pd.Series) -> pd.DataFrame | None:
    """Parse `lines` by one of `_PUBLISHED_ROW_PATTERNS`, with consecutive numbers and distinct names."""
    for pattern in _PUBLISHED_ROW_PATTERNS:
        table = lines.str.extract(pattern)
        if len(table) > 2 and table["name"].notna().all():
            if "wnid" in table:
                table["name"] = table["wnid"] + " " + table["name"]
            numbers = sorted(table["index"].astype(int))
            is_consecutive = numbers in (list(range(len(table))), list(range(1, len(table) + 1)))
            if is_consecutive and table["name"].nunique() > 0.9 * len(table):
                return table.astype({"index": int})
    return None


@cache
def load_imagenet_classes() -> Classes:
    """The 1,000 ImageNet classes."""
    return replace(Classes.from_names(_read_timm_lines("imagenet_synsets.txt")), first_number=0)


def load_imagenet_lemmas() -> set[str]:
    """Return every lemma of ImageNet-21k."""
    return {name.strip() for names in _load_lemmas().values() for name in names.split(",")}


@cache
def _load_lemmas() -> dict[str, str]:
    return {line[:9]: line[10:] for line in _read_timm_lines("imagenet_synset_to_lemma.txt")}


def _read_timm_lines(name: str) -> Sequence[str]:
    # Importing timm would import torch, which takes seconds.
    path = Path(str(distribution("timm").locate_file(f"timm/data/_info/{name}")))
    return path.read_text(encoding="utf-8").splitlines()


def create_default_classes(class_count: int) -> Classes:
    """The classes of a model that names none: ImageNet's for 1,000 outputs, otherwise the output indices."""
    classes = (
        load_imagenet_classes()
        if class_count in (1000, 1001)
        else Classes.from_names(map(str, range(class_count)))
    )
    return replace(classes, is_default=True)


def require_class_order(labels: Collection[str], classes: Classes) -> None:
    """Raise if `classes` are defaults and matching `labels` to them depends on an unknown order."""
    if not classes.is_default or not labels:
        return
    if classes == load_imagenet_classes() and not (
        len(labels) == len(classes) and all(map(str.isdecimal, labels))
    ):
        return
    # Only digits counted from 0 have the same index whether they are sorted as text or as numbers.
    if len(classes) <= 10 and "0" in labels and set(labels) <= set(classes.names):
        return
    example = json.dumps(sorted(labels), ensure_ascii=False) if len(labels) == len(classes) <= 30 else '["…"]'
    raise DissonanceError(
        f"The model has {len(classes)} classes and no names for them. List them in its TOML file, in the "
        f"order of its outputs. ImageFolder sorts them as text: classes = {example}"
    )
