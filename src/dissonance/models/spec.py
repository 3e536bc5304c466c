"""A model's specification, from a TOML file or `load_model`'s options, and its recorded class names."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveFloat

from dissonance.errors import DissonanceError, format_list
from dissonance.io.classes import Classes, load_imagenet_classes
from dissonance.io.text import StrictModel, normalize_name, read_toml, validate

CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
HOSTED = r"(?s)(.+?)@(\w+://.*)"
"""A model's name, and the address of the service that runs it."""
LOADER_SPECIFIC_KEYS = ("adapter", "prompts", "question", "key_variable", "concurrency", "trust_remote_code")
"""The keys that only some loaders accept."""

_GENERIC_NAME = r"(?i)([-_.]?(best|last|latest|final|model|weights|checkpoints?|ckpt|pytorch|pth|adapter))+"
_CLASS_NAME_KEYS = ("id2label", "names", "classes", "class_names", "idx_to_class", "class_to_idx", "label2id")
_Side = Annotated[int, Field(ge=1, le=4096)]


def _require_placeholder(template: str) -> str:
    if "{}" not in template:
        raise ValueError('a prompt needs {} where the class goes, as in "a photo of a {}."')
    return template


_Template = Annotated[str, AfterValidator(_require_placeholder)]


class ModelSpec(StrictModel):
    """Paths are relative to the TOML file. An omitted field gets the loader's default."""

    name: Annotated[str, Field(pattern=r"\S")] | None = None
    architecture: str | None = None
    """A timm or hub name, a transformers directory, an ONNX file, `module:function` or `MODEL@ADDRESS`."""
    arguments: dict[str, Any] | None = None
    """For the function, for `timm.create_model`, or for each request to a hosted model."""
    weights: Path | None = None
    part: str | None = None
    """The network's key prefix, in a weights file that contains several."""
    adapter: Path | None = None
    """The directory of a peft adapter, to merge into the network."""
    classes: list[str] | Path | None = None
    input_size: _Side | tuple[_Side, _Side] | None = None
    crop_pct: Annotated[float, Field(ge=0.1, le=1)] | None = None
    """As in timm: the share of the shorter side that a centre crop keeps."""
    mean: tuple[float, float, float] | float | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | PositiveFloat | None = None
    output: str | int | None = None
    """The name or index of the class scores, among several outputs."""
    outputs: Literal["logits", "probabilities"] | None = None
    multi_label: bool | None = None
    accuracy: Annotated[float, Field(ge=0, le=1)] | None = None
    """Top-1 accuracy on the user's own test set."""
    examples: Path | None = None
    """Class directories that a backbone's head is fitted to."""
    prompts: Annotated[list[_Template], Field(min_length=1)] | None = None
    question: Annotated[str, Field(pattern=r"\S")] | None = None
    key_variable: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] | None = None
    """The environment variable that holds a hosted model's key."""
    concurrency: Annotated[int, Field(ge=1, le=64)] | None = None
    trust_remote_code: bool | None = None


def resolve_spec(source: str | None, options: dict[str, Any]) -> tuple[ModelSpec, Path]:
    """The specification for `source` and `options`, and the base directory of its relative paths."""
    path, directory = Path(source or ""), Path()
    suffix = path.suffix.lower()
    defaults: dict[str, Any] = {}
    if hosted := re.fullmatch(HOSTED, source or ""):
        defaults, source = {"name": hosted[1], "architecture": source}, hosted[1]
    elif suffix == ".toml":
        defaults = {"name": _derive_name(path)} | read_toml(path, ModelSpec).model_dump(exclude_none=True)
        directory = path.parent
    elif suffix in CHECKPOINT_SUFFIXES:
        defaults = {"name": _derive_name(path), "weights": path}
    elif source is not None:
        if not source.strip():
            raise DissonanceError(f"source={source!r} is blank; expected a model's name or file.")
        defaults = {"name": _derive_name(path) if suffix == ".onnx" else source, "architecture": source}
        # pathlib raises for a name that is too long.
        if any(os.path.isfile(path / name) for name in ("config.json", "adapter_config.json")):  # noqa: PTH113
            defaults["name"] = _derive_name(path.absolute(), path.resolve().name)
    overrides = {key: value for key, value in options.items() if value is not None}
    return validate(ModelSpec, defaults | overrides, source or "load_model"), directory


def _derive_name(path: Path, stem: str | None = None) -> str:
    """The file's stem. A generic stem gets its run's directory: `run-3/weights/best.pt` gives run-3-best."""
    stem = stem or path.stem.removesuffix(".pth")
    if re.fullmatch(_GENERIC_NAME, stem):
        for directory in path.parents:
            if directory.name.strip(".") and not re.fullmatch(_GENERIC_NAME, directory.name):
                return f"{directory.name}-{stem}"
    return stem


def find_class_names(record: Mapping[str, Any]) -> list[str] | None:
    """The names in output order, from a list or from a mapping between indices and names."""
    for key in _CLASS_NAME_KEYS:
        names = record.get(key)
        if isinstance(names, Mapping):
            is_inverse = all(isinstance(index, int) for index in names.values())
            by_index = {str(b if is_inverse else a): a if is_inverse else b for a, b in names.items()}
            names = [by_index.get(str(index)) for index in range(len(names))]
        if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
            is_placeholder = all(re.fullmatch(r"LABEL_\d+", name) for name in names)
            return None if is_placeholder else list(names)
    return None


def create_classes(names: Sequence[str]) -> Classes:
    """ImageNet's are recognised, so that they have their WordNet ids and belong to their groups."""
    classes = Classes.from_names(names)
    if len(names) in (1000, 1001):
        pairs = zip(classes.names[-1000:], load_imagenet_classes().synonyms, strict=True)
        if sum(normalize_name(name) in map(normalize_name, synonyms) for name, synonyms in pairs) >= 990:
            return load_imagenet_classes()
    return classes


def require_same_order(model_name: str, requested: Classes, recorded: Classes) -> None:
    """`classes` may rename a model's recorded classes, but may not move a name to another output."""
    conflicts = [
        f"output {index} is {recorded.names[index]!r}, not {name!r}"
        for index, (name, wnid) in enumerate(zip(requested.names, requested.wnids, strict=True))
        if (not name.isdecimal() or name in recorded.names)
        and index not in (recorded.find_candidates(wnid or name) or [index])
    ]
    # Published lists of ImageNet's classes shorten a few names to another class's synonym.
    if len(conflicts) > (10 if recorded == load_imagenet_classes() else 0):
        raise DissonanceError(
            f"`classes` contradicts the class names in {model_name}'s own files: "
            f"{format_list(conflicts, 3)}. Leave `classes` out, or list them in the same order."
        )
