"""A network's layers by name, and their feature maps."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from dissonance.errors import DissonanceError, format_list
from dissonance.io.text import format_suggestions
from dissonance.models.devices import enforce_float32
from dissonance.models.model import Model
from dissonance.models.pytorch import get_main_output

MIN_DEFAULT_SIDE = 10
"""The default layer is the last with this many positions a side, or fewer for a small input."""


@dataclass(frozen=True)
class Layer:
    """A module whose output is a stack of feature maps. If it is called repeatedly, the last call is used."""

    name: str
    call: int
    """The index of that call."""
    shape: tuple[int, int, int]
    """Maps, height and width."""
    layout: str
    """The axis order of the module's output: "maps", "channels last" or "tokens"."""

    def get_maps(self, output: torch.Tensor) -> torch.Tensor:
        """A view of the module's output as (batch, maps, height, width), without any class tokens."""
        _, height, width = self.shape
        if self.layout == "tokens":
            output = output[:, -height * width :].unflatten(1, (height, width))
        return output if self.layout == "maps" else output.permute(0, 3, 1, 2)


class _LayerReached(Exception):
    """Ends a forward pass at the layer."""


def list_layers(model: Model) -> dict[str, Layer]:
    """The layers that hold feature maps, in the order in which they finish."""
    layers: dict[str, Layer] = {}
    calls: dict[str, int] = {}

    def record_layer(name: str, inputs: Any, output: Any) -> None:
        calls[name] = calls.get(name, -1) + 1
        grid = find_grid(output.shape, model.input_size) if isinstance(output, torch.Tensor) else None
        if grid:
            layers.pop(name, None)
            layers[name] = Layer(name, calls[name], *grid)

    with hook_layers(model.module, record_layer), torch.no_grad():
        model.module(create_probe_input(model))
    return layers


def find_layer(model: Model, name: str | None = None) -> Layer:
    """The named layer; by default, the last one whose maps have `MIN_DEFAULT_SIDE`."""
    layers = list_layers(model)
    if not layers:
        raise DissonanceError(f"{model.name} has no layer whose output is a stack of feature maps.")
    if name is None:
        return _choose_default_layer(model, list(layers.values()))
    if name not in layers:
        depth = next((d for d in range(1, 4) if sum(n.count(".") < d for n in layers) >= 6), 99)
        raise DissonanceError(
            f"{model.name} has no layer of feature maps named {name!r}.{format_suggestions(name, layers)} "
            f"Its main layers are {format_list((n for n in layers if n.count('.') < depth), 80)}."
        )
    return layers[name]


@enforce_float32()
def run_to_layer(network: nn.Module, layer: Layer, batch: torch.Tensor) -> torch.Tensor:
    """A layer's maps, (batch, maps, height, width), without running the rest of the network."""
    outputs: list[torch.Tensor] = []

    def record_and_stop(module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        outputs.append(output)
        if len(outputs) > layer.call:
            raise _LayerReached

    with network.get_submodule(layer.name).register_forward_hook(record_and_stop), suppress(_LayerReached):
        network(batch)
    return layer.get_maps(outputs[-1])


@contextmanager
def hook_layers(network: nn.Module, callback: Callable[[str, Any, Any], None]) -> Iterator[None]:
    """Call `callback` with each layer's name, inputs and output."""
    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(lambda _, i, o, n=name: callback(n, i, o)))
        yield


def create_probe_input(model: Model) -> torch.Tensor:
    """A batch of one fixed noise image."""
    noise = np.random.default_rng(0).integers(0, 256, (*model.input_size, 3), np.uint8)
    return torch.tensor(model.prepare(noise)[None], device=model.device)


def find_grid(shape: torch.Size, input_size: tuple[int, int]) -> tuple[tuple[int, int, int], str] | None:
    """The (maps, height, width) and layout of an output whose axes have the input's aspect ratio."""
    aspect = input_size[0] / input_size[1]

    def has_input_aspect(height: int, width: int) -> bool:
        return height * width > 1 and abs(height - width * aspect) < 1 + aspect and width <= input_size[1]

    if len(shape) == 4 and shape[0] == 1:
        _, first, second, third = shape
        if has_input_aspect(second, third):
            return (first, second, third), "maps"
        if has_input_aspect(first, second):
            return (third, first, second), "channels last"
    if len(shape) == 3 and shape[0] == 1:
        width = int(math.sqrt(shape[1] / aspect) + 1e-6)
        height = round(width * aspect)
        extra_token_count = shape[1] - height * width  # Class and register tokens.
        if has_input_aspect(height, width) and 0 <= extra_token_count <= 8:
            return (shape[2], height, width), "tokens"
    return None


def _choose_default_layer(model: Model, layers: list[Layer]) -> Layer:
    scaled = max(3, math.ceil(MIN_DEFAULT_SIDE * min(model.input_size) / 224))
    side = min(MIN_DEFAULT_SIDE, scaled, max(min(layer.shape[1:]) for layer in layers))
    high_resolution = [layer for layer in reversed(layers) if min(layer.shape[1:]) >= side]
    # Skip layers inside a stage that ends below `side`, unless that stage contains most of them.
    stages = (f"{layer.name}." for layer in layers if min(layer.shape[1:]) < side)
    downsampling_stages = tuple(
        stage
        for stage in stages
        if sum(f.name.startswith(stage) for f in high_resolution) <= len(high_resolution) / 2
    )
    candidates = [
        layer for layer in high_resolution if not layer.name.startswith(downsampling_stages)
    ] or high_resolution
    if candidates[0].layout != "tokens":
        return candidates[0]
    return next(
        (layer for layer in candidates if _is_block(model, layer) and _affects_output(model, layer)),
        candidates[0],
    )


def _is_block(model: Model, layer: Layer) -> bool:
    parent = model.module.get_submodule(layer.name.rpartition(".")[0])
    return isinstance(parent, nn.Sequential | nn.ModuleList)


@enforce_float32()
def _affects_output(model: Model, layer: Layer) -> bool:
    """Whether the decision depends on a layer's maps. After a transformer's last block it often does not."""

    def zero_maps(module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        layer.get_maps(output).zero_()

    with torch.no_grad():
        baseline = get_main_output(model.module(create_probe_input(model)))
        with model.module.get_submodule(layer.name).register_forward_hook(zero_maps):
            return not torch.allclose(baseline, get_main_output(model.module(create_probe_input(model))))
