"""Resolve photos' labels, map them to a model's classes, and map its outputs to answers."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dissonance.errors import DissonanceError, format_list, warn
from dissonance.io.class_groups import (
    ClassMapping,
    is_group,
    list_other_senses,
    resolve_class_groups,
    select_likeliest_group,
)
from dissonance.io.classes import Classes, load_imagenet_classes, require_class_order
from dissonance.io.files import PathLike
from dissonance.io.text import normalize_spacing
from dissonance.study.directory import Label

if TYPE_CHECKING:
    from dissonance.models.model import Model

_NUMBERING = re.compile(r"^\d+\.(?=[^\W\d])")


def infer_default_classes(labels: Collection[str], model: Classes | None) -> Classes | None:
    """Return the default classes for `labels`: those in `model`, ImageNet's, or None for custom classes."""
    if labels and all(label.isdecimal() for label in labels):
        are_small = all(len(label.lstrip("0")) < 3 for label in labels)
        if model is None and are_small:
            return None
        if model is None or model == load_imagenet_classes():
            raise DissonanceError(
                f"The labels are numbers ({format_list(sorted(labels, key=lambda text: text.zfill(9)), 3)}), "
                "so --classes is required. Use --classes own, or --classes FILE with their names. Use "
                "--classes imagenet only if they are ImageNet's indices, from 0 for tench to 999 for toilet "
                "tissue."
            )
    if any(is_group(label, model or load_imagenet_classes()) for label in labels):
        return None
    if model is not None:
        return model
    match_count = sum(
        bool(load_imagenet_classes().find_candidates(label)) for label in labels if not label.isdecimal()
    )
    is_imagenet = 2 * match_count > len(labels) or (match_count, len(labels)) == (1, 2)
    return load_imagenet_classes() if is_imagenet else None


def resolve_labels(label_texts: Iterable[str], classes: Classes | None) -> dict[str, Label]:
    """Return the `Label` for each text: one of `classes`, or a custom class if `classes` is None."""
    texts = list(dict.fromkeys(label_texts))
    if classes is None:
        return _create_custom_labels(texts)
    numbers = {text: int(text) for text in texts if _is_index(text, classes)}
    index_base = _infer_index_base(numbers.values(), classes) if numbers else 0
    indices, errors = {}, []
    for text in texts:
        try:
            indices[text] = classes.index(numbers[text] - index_base if text in numbers else text)
        except DissonanceError as error:
            errors.append(str(error))
    if errors:
        raise DissonanceError(
            "\n".join([*errors[:8], "If these are classes of your own, use --classes own."])
        )
    spelling = {index: text for text, index in reversed(indices.items())}
    name_counts = Counter(classes.names[index] for index in spelling)

    def make_label(index: int) -> Label:
        name, wnid = classes.names[index], classes.wnids[index]
        unique = name if name_counts[name] == 1 else f"{name} ({wnid or index})"
        return Label(name=unique, synonyms=classes.synonyms[index], wnid=wnid, given=spelling[index])

    return {text: make_label(index) for text, index in indices.items()}


def find_class_index(label: Label, classes: Classes, model: str) -> int:
    """Return the index of `label` in `classes`."""
    names = [name for name in (label.wnid, label.given, label.name, *label.synonyms) if name]
    if not label.name.isdecimal():  # An index into the study's classes is not an index into the model's.
        names = [name for name in names if not name.isdecimal() or (name in classes.names and not label.wnid)]
    try:
        if classes == load_imagenet_classes() and label.name.isdecimal():
            raise DissonanceError(f"The label {label.name!r} is a class of the study's own.")
        return classes.index(next((name for name in names if classes.find_candidates(name)), label.name))
    except DissonanceError as error:
        remedy = (
            "Its classes are ImageNet's: label the photos with those, and run init with --classes imagenet."
            if classes == load_imagenet_classes()
            else "A model's TOML file names its `classes`."
        )
        other = "Or say which of its classes a label stands for, with --mapping."
        raise DissonanceError(f"{model}: {error} {remedy} {other}") from None


def find_class_indices(labels: Collection[Label], model: "Model") -> dict[str, int]:
    """Return `find_class_index` for each label, by name. Raises if the class order is ambiguous."""
    classes, names = model.classes, {label.name for label in labels}
    try:
        require_class_order([label.given or label.name for label in labels], classes)
    except DissonanceError as error:
        raise DissonanceError(f"{model.name}: {error}") from None
    indices = [int(name) for name in names if _is_index(name, classes)]
    if indices and 0 not in indices and classes != load_imagenet_classes():
        raise DissonanceError(
            f"The labels may be numbers from 1 or from 0, so they cannot be matched with {model.name}'s "
            "named classes. Run init with --classes FILE, a table of index and name, or put these numbers "
            "in the model's `classes`."
        )
    return {label.name: find_class_index(label, classes, model.name) for label in labels}


def _is_index(text: str, classes: Classes) -> bool:
    """Whether a label is a number, and not also the name of a class."""
    if not text.isdecimal() or len(text) > 9:
        return False
    return all({text, str(int(text))}.isdisjoint(names) for names in classes.synonyms)


def _infer_index_base(numbers: Collection[int], classes: Classes) -> int:
    """Return 0 or 1: the number that the labels give to the first class."""
    if classes.first_number is not None:
        return classes.first_number
    if 0 in numbers or classes == load_imagenet_classes():
        return 0
    if len(classes) in numbers:
        return 1
    raise DissonanceError(
        "The labels may be numbers from 1 or from 0. Give --classes a table with the columns index and name."
    )


def _create_custom_labels(texts: list[str]) -> dict[str, Label]:
    """Create one label for texts that differ only in case or spacing, in the first spelling."""
    spelling = {normalize_spacing(text): text for text in reversed(texts)}
    # Caltech-256 and CUB-200 number their directories, as in 009.bear. People are shown, and guess, the name.
    unnumbered = {text: _NUMBERING.sub("", text) for text in spelling.values()}
    all_numbered = all(map(_NUMBERING.match, texts))
    drop_numbers = all_numbered and len(set(map(normalize_spacing, unnumbered.values()))) == len(unnumbered)

    def make_label(spelling_text: str) -> Label:
        text = (unnumbered[spelling_text] if drop_numbers else spelling_text).replace("_", " ")
        classes = Classes.from_names([text])
        name = classes.names[0] if classes.wnids[0] else text
        return Label(name=name, synonyms=classes.synonyms[0], wnid=classes.wnids[0], given=spelling_text)

    return {text: make_label(spelling[normalize_spacing(text)]) for text in texts}


@dataclass(frozen=True)
class LabelClasses:
    names: list[str]
    """Of all the model's classes."""
    members: dict[str, list[int]]
    """The classes of each label."""
    grouped: bool
    """Whether any label is mapped or is a group, and not simply a class of the model."""

    @property
    def among_labels(self) -> bool:
        """Whether the model chooses among the labels, as in the judgments lens, or among all its classes."""
        return self.grouped and len(self.members) > 1

    def get_answer(self, top: int, probabilities: np.ndarray) -> tuple[str, list[int]]:
        """Return the name and class indices of the model's answer, given its `top` class."""
        if self.among_labels:
            label = select_likeliest_group(probabilities, self.members)
            return label, self.members[label]
        return self.names[top], [top]

    def is_right(self, label: str, top: int, probabilities: np.ndarray) -> bool:
        return self.get_answer(top, probabilities)[1][0] in self.members[label]

    def check_logits(self, label: str, model: "Model", logits: np.ndarray) -> list[bool]:
        """Whether the model is right, for each row of its logits."""
        rows = zip(logits.argmax(axis=1), model.probabilities(logits), strict=True)
        return [self.is_right(label, top, probabilities) for top, probabilities in rows]

    def check_images(self, label: str, model: "Model", images: list[np.ndarray]) -> list[bool]:
        """Whether the model is right, for each image."""
        if self.among_labels:
            groups = list(self.members.values())
            return [groups[index][0] in self.members[label] for index in model.classify(images, groups)]
        return [top in self.members[label] for top in model.classify(images)]

    def map_answers_to_labels(self) -> dict[str, str]:
        """Return the label for each answer that corresponds to one."""
        if self.among_labels:
            return {label: label for label in self.members}
        return {self.names[index]: label for label, members in self.members.items() for index in members}


def prepare_for_labels(
    labels: Collection[Label], model: "Model", mapping: ClassMapping, examples: PathLike | None = None
) -> tuple["Model", LabelClasses]:
    """Return `model` adapted to `labels`, and its classes for each label.

    The mapping is for models that have classes already. Others take the labels, or the examples' directories.
    """
    names = [label.name for label in labels]
    task_model = model.for_task(names, examples)
    if task_model is model:
        return model, resolve_label_classes(labels, model, mapping)
    if task_model.examples is None:
        return task_model, LabelClasses(
            names, {name: [index] for index, name in enumerate(names)}, grouped=False
        )
    try:
        return task_model, resolve_label_classes(labels, task_model, {})
    except DissonanceError:
        raise task_model.examples.create_missing_classes_error(names) from None


def resolve_label_classes(labels: Collection[Label], model: "Model", mapping: ClassMapping) -> LabelClasses:
    """Resolve each label by `mapping`, else as the model's class of that name, else as a group."""
    classes, members = model.classes, _normalize_mapping(mapping, labels)
    simple = [label for label in labels if label.name not in members and not _is_group(label, classes)]
    indices = find_class_indices(simple, model)
    if len(simple) == len(labels):
        return LabelClasses(classes.names, {name: [index] for name, index in indices.items()}, grouped=False)
    for label in (label for label in labels if label.name not in members):
        # A word that also names a group of other classes is left for `resolve_class_groups` to refuse.
        if label.name in indices and (label.wnid or not list_other_senses(label.name, classes)):
            members[label.name] = [indices[label.name]]
        elif label.wnid:
            members[label.name] = [label.wnid]
    try:
        groups = resolve_class_groups([label.name for label in labels], classes, members)
    except DissonanceError as error:
        raise DissonanceError(f"{model.name}: {error}") from None
    return LabelClasses(classes.names, groups, grouped=True)


def warn_of_unused(mapping: ClassMapping, labels: Collection[Label]) -> None:
    label_names = {normalize_spacing(text) for label in labels for text in (label.name, label.given)}
    if unused := [repr(name) for name in mapping if normalize_spacing(name) not in label_names]:
        warn(
            "These classes of the mapping are not the study's labels, and are not used: "
            f"{format_list(unused)}."
        )


def _is_group(label: Label, classes: Classes) -> bool:
    if label.wnid:
        return is_group(label.wnid, classes)
    names = filter(None, (label.given, *label.synonyms))
    return is_group(label.name, classes) and not any(map(classes.find_candidates, names))


def _normalize_mapping(mapping: ClassMapping, labels: Collection[Label]) -> ClassMapping:
    """Key `mapping` by label name. Its keys may be label names or the original directory names."""
    names = {normalize_spacing(label.given): label.name for label in labels}
    names |= {normalize_spacing(label.name): label.name for label in labels}
    renamed: ClassMapping = {}
    for key, members in mapping.items():
        renamed.setdefault(names.get(normalize_spacing(key), key), []).extend(members)
    return renamed
