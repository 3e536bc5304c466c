"""Map each class of a task to a group of a model's classes, using WordNet 3.0 (Miller 1995)."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dissonance.errors import DissonanceError, format_list, warn
from dissonance.io.classes import Classes, load_imagenet_classes, parse_leading_wnid, require_class_order
from dissonance.io.files import PathLike
from dissonance.io.tables import Column, read_table
from dissonance.io.text import normalize_name, normalize_spacing

MAPPING = (
    Column("class", aliases=("task class", "category", "truth", "label")),
    Column("model_class", aliases=("wnid", "index")),
)

ClassMapping = dict[str, list[str | int]]
"""For each task class, names or indices of the model's classes."""
LabelGroups = dict[str, dict[Any, str]]
"""A resolved mapping: for each label, the names of the model's classes by index, or by prediction."""

_MIN_COVERAGE = 0.1
_LARGE_GROUP_SIZE = 10
"""A WordNet group needs confirmation if it is one class, or is below both this and `_MIN_COVERAGE`."""

_BIRDS = {*range(8, 25), *range(80, 101), *range(127, 146)} - {9, 17, 21, 84, 85, 86, 97, 134}
_DOGS = set(range(152, 269)) - {192, 204, 227, 242, 251, 258, 260, 264}
IMAGENET_GROUPS = {
    "airplane": [404],
    "bear": [294, 295, 296, 297],
    "bicycle": [444, 671],
    "bird": sorted(_BIRDS),
    "boat": [472, 554, 625, 814, 914],
    "bottle": [440, 720, 737, 898, 899, 901, 907],
    "car": [436, 511, 817],
    "cat": [281, 282, 283, 284, 285, 286],
    "chair": [423, 559, 765, 857],
    "clock": [409, 530, 892],
    "dog": sorted(_DOGS),
    "elephant": [385, 386],
    "keyboard": [508, 878],
    "knife": [499],
    "oven": [766],
    "truck": [555, 569, 656, 675, 717, 734, 864, 867],
}
"""The 16 categories of Geirhos et al. (2018), as indices among ImageNet's 1,000 classes."""

WORDNET_TABLE = Path(__file__).parent / "data" / "imagenet_ancestors.tsv"


@dataclass(frozen=True)
class Sense:
    """One meaning of a word, and the classes of a model that it covers."""

    wnid: str
    words: list[str]
    is_commonest: bool
    """Whether it is the word's commonest meaning."""
    members: list[int]
    coverage: float
    """The fraction of the synsets in its WordNet subtree that are at or below a member."""


@dataclass(frozen=True)
class _Synset:
    words: list[str]
    commonest_for: set[str]
    parents: list[str]
    subtree_size: int


def read_mapping(source: PathLike | pd.DataFrame | Mapping) -> ClassMapping:
    """Read a table or dict that maps task classes to a model's classes."""
    if isinstance(source, Mapping):
        source = pd.DataFrame(list(source.items()), columns=["class", "model_class"]).explode("model_class")
    return read_table(source, MAPPING).groupby("class")["model_class"].agg(list).to_dict()


def resolve_class_groups(
    task: Sequence[str], classes: Classes, mapping: ClassMapping, optional: Collection[str] = ()
) -> dict[str, list[int]]:
    """Find the outputs for each task class: by the mapping, Geirhos's groups, its name, or WordNet.

    `optional` classes, such as an answer "other", are left out where none of the first three matches.
    """
    required = [name for name in task if name.isdecimal() or name not in optional]
    require_class_order(
        [name for name in required if not lookup_mapped_classes(name, task, classes, mapping)], classes
    )
    groups, by_name = {}, []
    for name in task:
        if group := lookup_mapped_classes(name, task, classes, mapping) or _find_geirhos_group(name, classes):
            groups[name] = group
        elif group := _find_class_by_name(name, task, classes):
            groups[name] = group
            by_name.append(name)
        else:
            groups[name] = [] if name in optional else _find_wordnet_group(name, classes)
    if any(is_group(name, classes) for name in groups if groups[name]):  # The task uses basic-level names.
        for name in by_name:
            if senses := list_other_senses(name, classes):
                raise DissonanceError(_describe_senses(name, senses, classes))
    unmatched = [repr(name) for name, group in groups.items() if not group and name not in optional]
    if unmatched:
        raise DissonanceError(
            f"No single class of the model matches {format_list(unmatched)}. Give a table with the columns "
            f"class and model_class (--mapping). The model's classes are {format_list(classes.names, 5)}."
        )
    assigned: dict[int, str] = {}
    for name, group in groups.items():
        for index in group:
            if assigned.setdefault(index, name) != name:
                raise DissonanceError(
                    f"The model's class {classes.names[index]!r} would map to both {assigned[index]!r} and "
                    f"{name!r}. Separate them in a table of class and model_class (--mapping)."
                )
    return {name: group for name, group in groups.items() if group}


def resolve_label_group(label: str | int, classes: Classes, mapping: ClassMapping) -> tuple[str, list[int]]:
    """Return the name and output indices of `label`. An unmapped class name resolves to that class."""
    if isinstance(label, str):
        if group := lookup_mapped_classes(label, [label], classes, mapping):
            return label, group
        if is_group(label, classes):
            return label, _find_geirhos_group(label, classes) or _find_wordnet_group(label, classes)
    index = classes.index(label)
    if isinstance(label, str) and (senses := list_other_senses(label, classes)):
        warn(f"{_describe_senses(label, senses, classes)} The model's own class was taken.")
    return classes.names[index], [index]


def get_member_names(groups: Mapping[str, Sequence[int]], classes: Classes) -> LabelGroups:
    return {label: {index: classes.names[index] for index in indices} for label, indices in groups.items()}


def select_likeliest_group(probabilities: np.ndarray, groups: dict[str, list[int]]) -> str:
    """The group of classes with the highest mean probability. A sum would favour the large groups."""
    return max(groups, key=lambda name: probabilities[groups[name]].mean())


def is_group(name: str, classes: Classes) -> bool:
    """Whether `name` matches no single class, and one of its senses covers a group of `classes`."""
    return not classes.find_candidates(name) and bool(
        _find_geirhos_group(name, classes) or find_senses(name, classes)
    )


def lookup_mapped_classes(
    name: str, task: Collection[str], classes: Classes, mapping: ClassMapping
) -> list[int]:
    """Return the outputs that `mapping` gives `name`. A WordNet id covers all classes under it."""
    keys = [key for key in mapping if key == name or (key not in task and key.casefold() == name.casefold())]
    return sorted(
        {index for key in keys for member in mapping[key] for index in _find_outputs(member, classes)}
    )


def is_class_covered(member: str, name: str) -> bool:
    """Whether a mapping's `member` covers a class that is known only by `name`, as in a table of predictions.

    As for a model that is run, spacing is ignored, and ImageNet's synonyms and WordNet ids are resolved.
    """
    if not (any(map(str.isalpha, member)) and any(map(str.isalpha, name))):
        return False
    return normalize_spacing(member) == normalize_spacing(name) or (
        len(indices := load_imagenet_classes().find_candidates(name)) == 1
        and indices[0] in _find_imagenet_outputs(member)
    )


@cache
def _find_imagenet_outputs(member: str) -> list[int]:
    try:
        return _find_outputs(member, load_imagenet_classes())
    except DissonanceError:  # The model need not have ImageNet's classes.
        return []


def list_other_senses(name: str, classes: Classes) -> list[Sense]:
    """List the senses of `name` if its commonest sense is a group of other classes, as with "plane"."""
    senses, named_indices = find_senses(name, classes), set(classes.find_candidates(name))
    return (
        senses
        if any(sense.is_commonest and named_indices.isdisjoint(sense.members) for sense in senses)
        else []
    )


def _find_outputs(member: str | int, classes: Classes) -> list[int]:
    is_ancestor = (
        isinstance(member, str) and parse_leading_wnid(member) and not classes.find_candidates(member)
    )
    return (_find_wordnet_group(str(member), classes) if is_ancestor else []) or [classes.index(member)]


def _find_geirhos_group(name: str, classes: Classes) -> list[int]:
    wnids = {load_imagenet_classes().wnids[index] for index in IMAGENET_GROUPS.get(normalize_name(name), ())}
    return [index for index, wnid in enumerate(classes.wnids) if wnid in wnids]


def _find_wordnet_group(name: str, classes: Classes) -> list[int]:
    senses = find_senses(name, classes)
    if len({tuple(sense.members) for sense in senses}) > 1 or (
        senses and not any(s.is_commonest for s in senses)
    ):
        raise DissonanceError(_describe_senses(name, senses, classes))
    if senses and not parse_leading_wnid(name):
        _reject_unrepresentative_group(name, next(sense for sense in senses if sense.is_commonest), classes)
    return senses[0].members if senses else []


def _reject_unrepresentative_group(name: str, sense: Sense, classes: Classes) -> None:
    """A few narrow hyponyms do not represent a word: ImageNet's only kind of horse is the sorrel."""
    size = len(sense.members)
    if size == 1 or (size < _LARGE_GROUP_SIZE and sense.coverage < _MIN_COVERAGE):
        members = format_list((classes.names[index] for index in sense.members), _LARGE_GROUP_SIZE)
        raise DissonanceError(
            f"The model has no class {name!r}, only {members} ({sense.coverage:.1%} of the word's kinds in "
            "WordNet), so it may miss a typical example. To confirm this group, give --mapping a table with "
            f"the header `class,model_class` and the row `{name},{sense.wnid}`, or list other classes there."
        )


def _describe_senses(name: str, senses: list[Sense], classes: Classes) -> str:
    options = "; or ".join(
        f"{sense.wnid} ({', '.join(sense.words)}), which covers "
        + format_list((classes.names[index] for index in sense.members), 3)
        for sense in senses
    )
    return (
        f"{name!r} has several senses. Among the model's classes it could be {options}. Give the id or the "
        "classes that you mean in a table with the columns class and model_class (--mapping)."
    )


def _find_class_by_name(name: str, task: Sequence[str], classes: Classes) -> list[int]:
    if classes.names.count(name) == 1:
        return [classes.names.index(name)]
    # Numeric names are output indices only if the task and the model have equally many classes.
    senses = [] if name.lstrip("-").isdigit() and len(task) != len(classes) else classes.find_candidates(name)
    return senses if len(senses) == 1 else []


def find_senses(word: str, classes: Classes) -> list[Sense]:
    """Find the senses of a word or WordNet id that cover any of `classes`."""
    senses, requested_wnid = [], parse_leading_wnid(word)
    for wnid in (
        [requested_wnid] if requested_wnid else _index_synsets_by_word().get(normalize_name(word), [])
    ):
        members = [
            index
            for index, class_wnid in enumerate(classes.wnids)
            if class_wnid and wnid in _get_ancestors(class_wnid)
        ]
        if members and (synset := _load_synsets().get(wnid)):
            is_commonest = bool(requested_wnid) or normalize_name(word) in synset.commonest_for
            covered_count = _count_covered_synsets({str(classes.wnids[index]) for index in members})
            senses.append(
                Sense(wnid, synset.words, is_commonest, members, covered_count / synset.subtree_size)
            )
    return senses


def _count_covered_synsets(wnids: set[str]) -> int:
    return sum(_load_synsets()[wnid].subtree_size for wnid in wnids if _get_ancestors(wnid) & wnids == {wnid})


@cache
def _get_ancestors(wnid: str) -> frozenset[str]:
    """Return `wnid` and all its ancestors."""
    parents = _load_synsets()[wnid].parents if wnid in _load_synsets() else []
    return frozenset([wnid]).union(*map(_get_ancestors, parents))


@cache
def _index_synsets_by_word() -> dict[str, list[str]]:
    wnids_by_word: dict[str, list[str]] = {}
    for wnid, synset in _load_synsets().items():
        for word in set(map(normalize_name, synset.words)):
            wnids_by_word.setdefault(word, []).append(wnid)
    return wnids_by_word


@cache
def _load_synsets() -> dict[str, _Synset]:
    rows = (
        line.split("\t") for line in WORDNET_TABLE.read_text(encoding="utf-8").splitlines() if line[0] != "#"
    )
    return {
        wnid: _Synset(
            [word.replace("_", " ") for word in words.split()],
            set(map(normalize_name, commonest_for.split())),
            parents.split(),
            int(size),
        )
        for wnid, words, commonest_for, parents, size in rows
    }
