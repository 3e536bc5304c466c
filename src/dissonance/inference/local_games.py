"""Decompose a network's output into one nearly local game for each position of a grid over the image.

A position's game is its contribution to the last feature map, or what a transformer's class token or pooling
query reads from it (Gandelsman et al. 2024), or both.
"""

import inspect
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dissonance.io.images import Size
from dissonance.models.devices import enforce_float32
from dissonance.models.layers import Layer, create_probe_input, find_grid, hook_layers
from dissonance.models.model import Model
from dissonance.models.pytorch import get_main_output

_HEAD_LAYERS = 3
_ATTENTION_LAYERS = 6
"""How many of the last attention layers are used. Earlier ones have a negligible direct effect."""
_MAP_INDEX = -1
"""The feature map's source index. Attention layers are indexed from 0."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AttentionRead:
    """One layer's attention, for its first query. Tensors are (batch, heads, tokens, width)."""

    query: torch.Tensor
    """The first token's query, already scaled."""
    keys: torch.Tensor
    values: torch.Tensor
    bias: torch.Tensor | None
    n_queries: int
    to_heads: Callable[[torch.Tensor], torch.Tensor]
    """From the gradient of the layer's output on one image to the first query's direction (heads, width)."""

    def find_patch_grid(self, input_size: Size) -> Size | None:
        """The grid of patches that it attends to, if its first query is a class token or pooling query."""
        _, _, tokens, width = self.keys.shape
        if not (layout := find_grid(torch.Size([1, tokens, width]), input_size)):
            return None
        (_, rows, columns), _ = layout
        has_class_token = self.n_queries == tokens > rows * columns
        return (rows, columns) if has_class_token or self.n_queries == 1 else None

    def compute_token_contributions(self, direction: torch.Tensor) -> torch.Tensor:
        """Each token's contribution along `direction` (heads, width), as (batch, tokens)."""
        scores = self.query @ self.keys.transpose(2, 3)
        attention = (scores if self.bias is None else scores + self.bias).softmax(-1)
        return (attention.transpose(2, 3) * (self.values @ direction[..., None])).sum((1, 3))


class AttentionRecorder(TorchFunctionMode):
    """Intercepts the attention calls of this thread, in any library's layers.

    `callback` receives each call that attends to patches: its index, its inputs and its output.
    """

    def __init__(
        self, input_size: Size, callback: Callable[[int, AttentionRead, torch.Tensor], None]
    ) -> None:
        super().__init__()
        self._input_size, self._callback = input_size, callback
        self.count = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function is functional.scaled_dot_product_attention:
            return self._record(_read_attention_call(*args, **kwargs), result)
        if function is functional.multi_head_attention_forward:
            return self._record(
                _read_multihead_call(_bind_arguments(function, args, kwargs)), result[0]
            ), result[1]
        return result

    def _record(self, reading: AttentionRead | None, output: torch.Tensor) -> torch.Tensor:
        if reading is None or reading.find_patch_grid(self._input_size) is None:
            return output
        self.count += 1
        return self._report(reading, output)

    def _report(self, reading: AttentionRead, output: torch.Tensor) -> torch.Tensor:
        self._callback(self.count - 1, reading, output)
        return output


class DirectPathRecorder(AttentionRecorder):
    """A recorder whose gradients follow only the residual stream, from each attention layer to the output.

    Normalisations are treated as a fixed scale, since their true gradient is zero along the features.
    """

    _awaits_projection = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(function, types, args, kwargs)
        if function is functional.scaled_dot_product_attention:
            self._awaits_projection = True
        elif function is functional.linear:
            # The first linear layer after attention leads into the stream. Any other on all tokens is a
            # branch off it, such as an MLP.
            is_projection, self._awaits_projection = self._awaits_projection, False
            if self.count and result.ndim == 3 and result.shape[1] > 1 and not is_projection:
                return result.detach()
        elif function in _FIXED_SCALE_FUNCTIONS:
            scaled = _FIXED_SCALE_FUNCTIONS[function](**_bind_arguments(function, args, kwargs or {}))
            # The result's value, with the other's gradient.
            return result.detach() + scaled - scaled.detach()
        return result

    def _report(self, reading: AttentionRead, output: torch.Tensor) -> torch.Tensor:
        source = super()._report(reading, output.detach().requires_grad_())
        return source.clone()  # Later operations may be in-place.


def _bind_arguments(function: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return inspect.signature(function).bind(*args, **kwargs).arguments


def _read_attention_call(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *others: Any,
    scale: float | None = None,
    **options: Any,
) -> AttentionRead | None:
    """From the arguments of `scaled_dot_product_attention`."""
    if query.ndim != 4 or query.shape[1] != key.shape[1]:
        return None
    first = query[:, :, :1] * (scale or query.shape[-1] ** -0.5)
    bias = None if attn_mask is None else attn_mask[..., :1, :]
    if bias is not None and bias.dtype == torch.bool:
        bias = (bias.to(query.dtype) - 1) * 1e4  # PyTorch 2.9 cannot export the equivalent `where`.
    return AttentionRead(first, key, value, bias, query.shape[2], lambda gradient: gradient[0, :, 0])


def _read_multihead_call(arguments: dict[str, Any]) -> AttentionRead | None:
    """`nn.MultiheadAttention` does not expose its heads, so their inputs are projected again."""
    weights, biases, heads = arguments["in_proj_weight"], arguments["in_proj_bias"], arguments["num_heads"]
    if weights is None or biases is None or arguments["query"].ndim != 3:
        return None
    tokens = arguments["query"][:1], arguments["key"], arguments["value"]
    query, key, value = (
        functional.linear(*parts).unflatten(2, (heads, -1)).permute(1, 2, 0, 3)
        for parts in zip(tokens, weights.chunk(3), biases.chunk(3), strict=True)
    )

    def to_heads(gradient: torch.Tensor) -> torch.Tensor:
        return (gradient[0, 0] @ arguments["out_proj_weight"]).view(heads, -1)

    return AttentionRead(query * query.shape[-1] ** -0.5, key, value, None, len(arguments["query"]), to_heads)


def _apply_layer_norm(
    input: torch.Tensor,
    normalized_shape: list[int],
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    variance, mean = torch.var_mean(input, list(range(-len(normalized_shape), 0)), correction=0, keepdim=True)
    return (input - mean) / (variance.detach() + eps).sqrt() * (1 if weight is None else weight)


def _normalize_length(input: torch.Tensor, p: float = 2, dim: int = 1, **others: Any) -> torch.Tensor:
    return input / input.detach().norm(p, dim, keepdim=True).clamp(min=1e-12)


_FIXED_SCALE_FUNCTIONS: dict[Any, Callable[..., torch.Tensor]] = {
    functional.layer_norm: _apply_layer_norm,
    functional.normalize: _normalize_length,
}


@dataclass(frozen=True)
class _Gradient:
    """The gradient of the value with respect to one source of local games."""

    weights: torch.Tensor
    grid: Size | None


class WithLocalGames(torch.nn.Module):
    """A network that returns its outputs and, if it has a `grid`, its local games for some `weights`.

    A source that a pass skips or reshapes, as after an early exit, adds nothing to that pass's games.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network, self.input_size, self.training = model.module, model.input_size, False
        self.layer: Layer | None = None
        self.grid: Size | None = None
        self.sources: dict[int, tuple[int, ...]] = {}
        """The shape of each source's weights, by index, in the order of `forward`'s arguments."""
        if isinstance(model.module, torch.jit.ScriptModule):  # TorchScript does not support hooks.
            return
        try:
            self._find_sources(model)
        except Exception:  # The user's code may not be differentiable.
            _log.info("%s has no local games", model.name, exc_info=True)

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        return list(self.sources.values())

    def create_zero_weights(self) -> tuple[np.ndarray, ...]:
        return tuple(np.zeros(shape, np.float32) for shape in self.input_shapes)

    def forward(self, batch: torch.Tensor, *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        size = batch.shape[0]
        if self.grid is None:
            return (get_main_output(self.network(batch), size),)
        weights_by_source, patches = (
            dict(zip(self.sources, weights, strict=True)),
            self.grid[0] * self.grid[1],
        )
        games = [batch.new_zeros(size, patches)]

        def add_reading(index: int, reading: AttentionRead, output: torch.Tensor) -> None:
            images, heads, _, width = reading.values.shape
            has_expected_shape = (
                self.sources.get(index) == (heads, width)
                and reading.find_patch_grid(self.input_size) == self.grid
            )
            if has_expected_shape and images == size:
                games.append(
                    reading.compute_token_contributions(weights_by_source[index])[:, -patches:]
                )  # Other tokens come first.

        def add_map(layer: Layer, output: torch.Tensor) -> torch.Tensor:
            if _MAP_INDEX in weights_by_source and output.shape[0] == size:
                games.append((layer.get_maps(output) * weights_by_source[_MAP_INDEX]).sum(1).flatten(1))
            return output

        has_attention_sources = any(index != _MAP_INDEX for index in self.sources)
        with (
            self._hook_feature_map(add_map),
            AttentionRecorder(self.input_size, add_reading) if has_attention_sources else nullcontext(),
        ):
            outputs = get_main_output(self.network(batch), size)
        return outputs, torch.stack([game.float() for game in games]).sum(0)

    def compute_weights(self, image: torch.Tensor, contrast: torch.Tensor) -> tuple[np.ndarray, ...]:
        """The gradient of `outputs @ contrast` with respect to each source, for one image.

        For average pooling and a linear head, features times these weights is the class activation map (Zhou
        et al. 2016). Other heads leave a remainder, which is fitted as a separate game.
        """
        source_gradients, weights = self._compute_gradients(image[None], contrast), self.create_zero_weights()
        for index, source_weights in zip(self.sources, weights, strict=True):
            if index in source_gradients and source_gradients[index].weights.shape == source_weights.shape:
                source_weights[:] = source_gradients[index].weights.cpu().numpy()
        return weights

    def _find_sources(self, model: Model) -> None:
        """Select the feature map and the last attention layers that have a direct path to the output."""
        self.layer = _find_last_map(model)
        contrast = np.random.default_rng(0).standard_normal(model.n_outputs, np.float32)
        source_gradients = self._compute_gradients(
            create_probe_input(model), torch.tensor(contrast, device=model.device)
        )
        if direct := {
            index: gradient for index, gradient in source_gradients.items() if gradient.weights.any()
        }:
            self.grid = direct[_MAP_INDEX if _MAP_INDEX in direct else max(direct)].grid
            matching_indices = [index for index, gradient in direct.items() if gradient.grid == self.grid]
            self.sources = {n: tuple(direct[n].weights.shape) for n in matching_indices[-_ATTENTION_LAYERS:]}

    def _compute_gradients(self, image: torch.Tensor, contrast: torch.Tensor) -> dict[int, _Gradient]:
        """The gradient of each candidate source on one image, by index, in the order of execution."""
        outputs: dict[int, torch.Tensor] = {}
        readings: dict[int, AttentionRead] = {}

        def record_reading(index: int, reading: AttentionRead, output: torch.Tensor) -> None:
            readings[index], outputs[index] = reading, output

        def record_map(layer: Layer, output: torch.Tensor) -> torch.Tensor:
            # An added zero has the features' gradient, and keeps earlier layers in the autograd graph.
            outputs[_MAP_INDEX] = torch.zeros_like(output, requires_grad=True)
            return output + outputs[_MAP_INDEX]

        with torch.inference_mode(False), torch.enable_grad(), enforce_float32():
            with self._hook_feature_map(record_map), DirectPathRecorder(self.input_size, record_reading):
                value = get_main_output(self.network(image.clone()))[0] @ contrast.clone()
            if not (outputs and value.requires_grad):
                return {}
            gradients = torch.autograd.grad(value, list(outputs.values()), materialize_grads=True)
            source_gradients = {}
            for index, gradient in zip(outputs, gradients, strict=True):
                if reading := readings.get(index):
                    source_gradients[index] = _Gradient(
                        reading.to_heads(gradient), reading.find_patch_grid(self.input_size)
                    )
                elif self.layer:
                    source_gradients[index] = _Gradient(
                        self.layer.get_maps(gradient)[0], self.layer.shape[1:]
                    )
            return source_gradients

    @contextmanager
    def _hook_feature_map(self, replace: Callable[[Layer, torch.Tensor], torch.Tensor]) -> Iterator[None]:
        """Apply `replace` to the feature map, in this thread only: others may share the network."""
        if not (layer := self.layer):
            yield
            return
        thread, calls = threading.get_ident(), count()

        def apply_hook(module: torch.nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
            if threading.get_ident() != thread or next(calls) != layer.call:
                return output
            layout = find_grid(torch.Size([1, *output.shape[1:]]), self.input_size)
            return replace(layer, output) if layout == (layer.shape, layer.layout) else output

        with self.network.get_submodule(layer.name).register_forward_hook(apply_hook):
            yield


def _find_last_map(model: Model) -> Layer | None:
    """The last layer whose output is a map of the image, if no more than a small head follows it."""
    calls: list[tuple[str, torch.Size, bool]] = []

    def record(name: str, inputs: Any, output: Any) -> None:
        has_parameters = next(model.module.get_submodule(name).parameters(recurse=False), None) is not None
        calls.append(
            (name, output.shape if isinstance(output, torch.Tensor) else torch.Size(), has_parameters)
        )

    with hook_layers(model.module, record), torch.no_grad(), enforce_float32():
        model.module(create_probe_input(model))
    head = 0
    while calls and head <= _HEAD_LAYERS:
        name, shape, has_parameters = calls.pop()
        if layout := find_grid(shape, model.input_size):
            return Layer(name, sum(previous == name for previous, _, _ in calls), *layout)
        head += has_parameters
    return None
