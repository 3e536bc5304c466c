"""One loader for each kind of model: a module with the two functions of `Loader`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from dissonance.errors import DissonanceError
from dissonance.io.classes import Classes
from dissonance.io.images import Size
from dissonance.models.checkpoints import Checkpoint, read_checkpoint
from dissonance.models.network import Network, Prompts
from dissonance.models.spec import ModelSpec, create_classes, find_class_names


@dataclass(frozen=True)
class LoadRequest:
    """The arguments of `load_model`. A name or file given as the source is `spec.architecture`."""

    spec: ModelSpec
    directory: Path
    """The base of the relative paths in `spec`."""
    device: str | None
    module: torch.nn.Module | None

    @property
    def architecture(self) -> str:
        return self.spec.architecture or ""

    def resolve_input_size(self, default: int | Size) -> Size:
        height, width = np.broadcast_to(self.spec.input_size or default, 2).tolist()
        return height, width

    def read_checkpoint(self) -> Checkpoint | None:
        return (
            read_checkpoint(self.directory / self.spec.weights, self.spec.part) if self.spec.weights else None
        )

    def reject_key(self, key: str, kind: str) -> None:
        """Raise if `spec` sets `key`, which does not apply to this `kind` of model."""
        if getattr(self.spec, key) is not None:
            raise DissonanceError(f"`{key}` does not apply to {kind}. Leave it out.")


@dataclass(frozen=True)
class LoadedNetwork:
    """A network, with a default for each field that `spec` may omit."""

    network: Network
    name: str = "model"
    input_size: int | tuple[int, int] = 224
    mean: float | tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: float | tuple[float, ...] = IMAGENET_DEFAULT_STD
    classes: Classes | None = None
    """The classes that the model's files name."""
    recorded_keys: tuple[str, ...] = ()
    """The defaults that the model's files record. Any other size or normalisation must be in `spec`."""
    headless: bool = False
    """Whether the network returns an embedding, and has no classes."""
    outputs: Literal["logits"] | None = None
    """The scale of its class scores, if that is known without probing."""
    multi_label: bool | None = None
    prompts: Prompts | None = None
    """For a network that takes its classes as text."""
    keys: tuple[str, ...] = ()
    """The subset of `LOADER_SPECIFIC_KEYS` that its loader accepts."""


def apply_config(loaded: LoadedNetwork, config: Mapping[str, Any], request: LoadRequest) -> LoadedNetwork:
    """Take the classes and the `problem_type` from a model's configuration or metadata."""
    if config.get("problem_type") == "regression" and not request.spec.outputs:
        raise DissonanceError(
            'The model\'s configuration has problem_type = "regression", so it gives no class scores. '
            'To use its outputs as class scores, set outputs = "logits".'
        )
    if names := find_class_names(config):
        loaded = replace(loaded, classes=create_classes(names))
    is_multi_label = config.get("problem_type") == "multi_label_classification"
    return replace(loaded, multi_label=True) if is_multi_label else loaded


class Loader(Protocol):
    def can_load(self, request: LoadRequest) -> bool: ...

    def load(self, request: LoadRequest) -> LoadedNetwork: ...
