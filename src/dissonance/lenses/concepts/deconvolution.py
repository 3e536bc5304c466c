"""Project a layer's feature maps to pixel space, by deconvolution (Zeiler and Fergus 2014) or upsampling.

Deconvolution is the gradient, except that each ReLU is applied to the backward signal. ReLUs are found in
the autograd graph, so modules, functions and in-place calls are treated alike.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dissonance.errors import DissonanceError
from dissonance.models.devices import enforce_float32
from dissonance.models.layers import Layer, create_probe_input, run_to_layer
from dissonance.models.model import Model
from dissonance.models.pytorch import get_main_output

Chunks = Iterator[tuple[np.ndarray, np.ndarray]]
"""Map indices and their projections (maps, colours, h, w). All-zero maps are skipped."""

MAX_STACK_BYTES = 4 << 30

_CPU_CHUNK_BYTES, _GPU_CHUNK_BYTES = 20 << 20, 256 << 20
_OTHER_ACTIVATIONS = (
    "Gelu",
    "Silu",
    "Hardswish",
    "Hardtanh",
    "Mish",
    "Elu",
    "Celu",
    "Leaky",
    "Prelu",
    "Tanh",
)
Node = Any
"""An operation in the autograd graph."""
_EPSILON_OF_BATCH_NORM = {
    "NativeBatchNormBackward0": "_saved_eps",
    "CudnnBatchNormBackward0": "_saved_epsilon",
}
_FEW_CHANNELS = 16


def count_activations(model: Model) -> tuple[int, int]:
    """Count the ReLUs and the other activation functions in a forward pass."""
    with torch.inference_mode(False), torch.enable_grad():
        nodes = list_operations(
            get_main_output(model.module(create_probe_input(model).requires_grad_().clone()))
        )
    return sum(map(is_relu, nodes)), sum(node.name().startswith(_OTHER_ACTIVATIONS) for node in nodes)


def require_relu(model: Model) -> None:
    if not count_activations(model)[0]:
        raise DissonanceError(
            f"{model.name} has no ReLU, so deconvolution is not defined for it. "
            'In the concepts lens, pass method="activation".'
        )


def iter_deconvolutions(model: Model, image: np.ndarray, layer: Layer) -> Chunks:
    """Deconvolve each map separately, from one forward pass. Chunks are sized to fit the CPU cache."""
    with torch.inference_mode(False), torch.enable_grad():
        pixels = torch.tensor(model.prepare(image)[None], device=model.device, requires_grad=True)
        inputs = pixels.clone()  # A network may alter its input in place.
        origin = inputs.grad_fn
        maps = _require_finite(model, run_to_layer(model.module, layer, inputs))
    if maps.grad_fn is None:
        raise DissonanceError(
            f"{model.name} computes {layer.name} without gradients, so it cannot be deconvolved. "
            'Remove its no_grad or detach, or pass method="activation" to the concepts lens.'
        )
    backward: BatchedBackward | PlainBackward
    try:
        backward = BatchedBackward(maps, origin)
    except AttributeError:  # Autograd's private attributes vary with the device and PyTorch version.
        backward = PlainBackward(maps, pixels)
    # glibc keeps freed memory for reuse up to twice the largest block that it has seen freed. Without this
    # one, it gives each chunk's memory back to the system, and page faults can double the time.
    torch.empty(31 << 20, dtype=torch.uint8)
    budget = _CPU_CHUNK_BYTES if model.device.type == "cpu" else _GPU_CHUNK_BYTES
    for channels in _split_nonzero_channels(maps, budget // backward.peak_bytes):
        with enforce_float32():
            projections = backward(channels)
        yield channels.cpu().numpy(), projections.contiguous().cpu().numpy()


def iter_activations(model: Model, image: np.ndarray, layer: Layer) -> Chunks:
    """Upsample each map's positive part to the input size, as in Network Dissection (Bau et al. 2017)."""
    with torch.no_grad():
        pixels = torch.tensor(model.prepare(image)[None], device=model.device)
        maps = _require_finite(model, run_to_layer(model.module, layer, pixels)).relu()
    for channels in _split_nonzero_channels(maps, 16):
        upsampled = functional.interpolate(maps[0, channels, None], model.input_size, mode="bilinear")
        yield channels.cpu().numpy(), upsampled.cpu().numpy()


def stack_chunks(chunks: Chunks, shape: tuple[int, ...]) -> np.ndarray:
    """Gather `chunks` into one float32 array of `shape` (maps, colours, h, w)."""
    if (size := 4 * math.prod(shape)) > MAX_STACK_BYTES:
        raise DissonanceError(
            f"{shape[0]:,} maps of {shape[3]}×{shape[2]} pixels take {size / 2**30:.1f} GiB, over the "
            f"limit of {MAX_STACK_BYTES >> 30}. Choose a layer with fewer maps, or a smaller input_size."
        )
    stack = np.zeros(shape, np.float32)
    for maps, projections in chunks:
        stack[maps] = projections
    return stack


def randomize_weights(model: Model, seed: int) -> Model:
    """Copy `model` with He-normal weights, zero biases and reset normalisation statistics."""
    network, generator = copy.deepcopy(model.module).cpu(), torch.Generator().manual_seed(seed % 2**63)
    for name, values in network.named_parameters():
        if values.ndim > 1:
            torch.nn.init.kaiming_normal_(values, generator=generator)
        else:
            values.fill_(0 if name.endswith("bias") else 1)
    for module in network.modules():
        if hasattr(module, "reset_running_stats"):
            module.reset_running_stats()  # type: ignore[operator]
    return model.with_module(network.to(model.device), f"{model.name} with random weights")


def _split_nonzero_channels(maps: torch.Tensor, chunk_size: int) -> tuple[torch.Tensor, ...]:
    nonzero = maps[0].flatten(1).any(1).nonzero()[:, 0]
    return nonzero.split(max(chunk_size, 1)) if len(nonzero) else ()


def _require_finite(model: Model, maps: torch.Tensor) -> torch.Tensor:
    if not maps.isfinite().all():
        raise DissonanceError(f"{model.name} has NaN or infinite activations; expected finite values.")
    return maps


def list_operations(output: Tensor) -> list[Node]:
    """List the autograd nodes of `output` in reverse topological order."""
    inputs: dict[Node, list[Node]] = {}
    pending = [output.grad_fn] if output.grad_fn else []
    while pending:
        node = pending.pop()
        if node not in inputs:
            inputs[node] = [source for source, _ in node.next_functions if source is not None]
            pending += inputs[node]
    return list(TopologicalSorter(inputs).static_order())[::-1]


def is_relu(node: Node) -> bool:
    if node.name() in ("ClampBackward1", "ClampMinBackward0"):
        return node._saved_min == 0 and getattr(node, "_saved_max", None) is None
    return node.name() == "ReluBackward0"


class PlainBackward:
    """Deconvolves `maps` (1, maps, h, w) to `pixels` on PyTorch's public interface, one map at a time."""

    def __init__(self, maps: Tensor, pixels: Tensor) -> None:
        self._maps, self._pixels = maps, pixels
        self.peak_bytes = pixels.nbytes
        for node in filter(is_relu, list_operations(maps)):
            node.register_hook(_rectify_gradient)

    def __call__(self, channels: Tensor) -> Tensor:
        """Deconvolve each map in `channels` separately."""
        projections: list[Tensor] = []
        for channel in channels:
            gradient = torch.zeros_like(self._maps)
            gradient[0, channel] = self._maps.detach()[0, channel]
            projections += torch.autograd.grad(self._maps, self._pixels, gradient, retain_graph=True)
        return torch.cat(projections)


def _rectify_gradient(outgoing: tuple[Tensor | None], incoming: tuple[Tensor | None]) -> tuple[Tensor | None]:
    (signal,) = incoming
    return (None if signal is None else signal.relu(),)


class _Signal(NamedTuple):
    values: Tensor
    is_exclusive: bool = True
    """Nothing else refers to the values, so they may be overwritten."""
    channels: Tensor | None = None
    """Set while each signal is still zero outside one channel."""


_Rule = Callable[[_Signal], Sequence[_Signal | None]]


class BatchedBackward:
    """`PlainBackward` for a batch of maps, several times faster. `pixels` is the input's autograd node.

    It reads private attributes of the autograd graph, and raises AttributeError if one is missing. Expensive
    operations have batched rules; others use their derivative on one signal at a time. Signals are
    concatenated along the first axis.
    """

    def __init__(self, maps: Tensor, pixels: Node) -> None:
        self._maps, self._start, self._end = maps.detach(), (maps.grad_fn, maps.output_nr), (pixels, 0)
        nodes = [node for node in list_operations(maps) if node is not pixels and node.next_functions]
        use_counts = Counter(source for node in nodes for source, _ in node.next_functions)
        scales: dict[Node, Tensor] = {}
        with torch.no_grad():
            self._rules = {node: _create_rule(node, use_counts, scales) for node in nodes}
        shapes = [metadata.shape for node in (*nodes, pixels) for metadata in node._input_metadata]
        self.peak_bytes = 4 * max(torch.Size(shape).numel() for shape in shapes)
        """The maximum size of one signal."""

    @torch.no_grad()
    def __call__(self, channels: Tensor) -> Tensor:
        """Deconvolve each map in `channels` separately."""
        count, (_, depth, height, width) = len(channels), self._maps.shape
        seeds = self._maps.new_zeros(count, height, width, depth).permute(0, 3, 1, 2)
        seeds[torch.arange(count), channels] = self._maps[0, channels]
        signals = {self._start: _Signal(seeds, channels=channels)}
        for node, rule in self._rules.items():
            incoming = [signals.pop((node, slot), None) for slot in range(len(node._input_metadata))]
            if not any(incoming):
                continue
            results = rule(incoming[0]) if rule and incoming[0] else _apply_unbatched(node, incoming, count)
            for edge, result in zip(node.next_functions, results, strict=False):
                if edge[0] is not None and result:
                    signals[edge] = _add_signals(signals[edge], result) if edge in signals else result
        return signals[self._end].values


def _add_signals(a: _Signal, b: _Signal) -> _Signal:
    a, b = (a, b) if a.is_exclusive else (b, a)
    total = a.values.add_(b.values) if a.is_exclusive else a.values + b.values
    return _Signal(total, channels=None if b.channels is None else a.channels)


def _get_shape(edge: tuple[Node, int]) -> tuple[int, ...]:
    return tuple(edge[0]._input_metadata[edge[1]].shape)


def _create_rule(node: Node, use_counts: Counter[Node], scales: dict[Node, Tensor]) -> _Rule | None:
    """Create the batched rule of `node`, if any. A batch norm stores its scale in `scales` for fusion."""
    if is_relu(node):
        return lambda s: [
            _Signal(s.values.relu_() if s.is_exclusive else s.values.relu(), channels=s.channels)
        ]
    name, shape = node.name(), _get_shape((node, 0))
    inputs = [_get_shape(edge) for edge in node.next_functions if edge[0] is not None]
    if name == "AddBackward0" and node._saved_alpha == 1 and set(inputs) == {shape}:
        return lambda s: [s._replace(is_exclusive=False), s._replace(is_exclusive=False)]
    source = node.next_functions[0][0]
    if source is None or len(inputs) != 1 or len(shape) != 4 or shape[0] != 1:
        return None
    if name in _EPSILON_OF_BATCH_NORM and not node._saved_training:
        scale = (node._saved_running_var + getattr(node, _EPSILON_OF_BATCH_NORM[name])).rsqrt()
        scale = scale if node._saved_weight is None else scale * node._saved_weight
        if use_counts[source] == 1 and _is_convolution(source):
            scales[source] = scale
            return lambda s: [s]
        return lambda s: [_Signal(s.values * scale[:, None, None], channels=s.channels)]
    if _is_convolution(node):
        return _create_convolution_rule(node, scales.get(node), inputs[0])
    if name == "MaxPool2DWithIndicesBackward0":
        return _create_unpooling_rule(node._saved_result1, inputs[0])
    return None


def _is_convolution(node: Node) -> bool:
    """Whether `node` is a non-transposed convolution whose weights do not depend on the input."""
    if node.name() != "ConvolutionBackward0" or node._saved_transposed:
        return False
    return all(source is None for source, _ in node.next_functions[1:])


def _create_convolution_rule(node: Node, scale: Tensor | None, shape: tuple[int, ...]) -> _Rule:
    weight = node._saved_weight if scale is None else node._saved_weight * scale[:, None, None, None]
    stride, padding, dilation = (
        (tuple(pair) * 2)[:2] for pair in (node._saved_stride, node._saved_padding, node._saved_dilation)
    )
    groups, step, size, outputs = node._saved_groups, stride[0], shape[2:], _get_shape((node, 0))[2:]
    taps = [math.ceil(side / step) for side in weight.shape[2:]]
    trims = [
        min(
            padding[i] // step,
            taps[i] - 1,
            (step * (outputs[i] + taps[i] - 1) - padding[i] - size[i]) // step,
        )
        for i in (0, 1)
    ]
    is_suitable = step == 1 or shape[1] < _FEW_CHANNELS
    if not (is_suitable and groups == 1 and dilation == (1, 1) and stride[1] == step and min(trims) >= 0):
        weight = weight.contiguous(memory_format=torch.channels_last)
        extra_padding = [
            (size[i] + 2 * padding[i] - dilation[i] * (weight.shape[2 + i] - 1) - 1) % stride[i]
            for i in (0, 1)
        ]
        options = (None, stride, padding, extra_padding, groups, dilation)
        return lambda s: [_Signal(functional.conv_transpose2d(_to_channels_last(s.values), weight, *options))]

    # A transposed convolution is an ordinary one with an output for each phase of the stride. That fills
    # the vector lanes which a first layer's three colours would leave idle.
    if step > 1:
        extra_padding = [0, taps[1] * step - weight.shape[3], 0, taps[0] * step - weight.shape[2]]
        weight = functional.pixel_unshuffle(functional.pad(weight, extra_padding), step)
    kernel = _to_channels_last(weight.flip(2, 3).transpose(0, 1))
    margins = [taps[i] - 1 - trims[i] for i in (0, 1)]
    top, left = (padding[i] - trims[i] * step for i in (0, 1))

    def propagate(signal: _Signal) -> list[_Signal]:
        if signal.channels is None:
            result = functional.conv2d(_to_channels_last(signal.values), kernel, padding=margins)
        else:
            active_channel = signal.values[torch.arange(len(signal.channels)), signal.channels, None]
            patches = functional.unfold(active_channel, (taps[0], taps[1]), padding=(margins[0], margins[1]))
            result = patches.mT @ kernel[:, signal.channels].flatten(2).permute(1, 2, 0)
            result = result.unflatten(1, (outputs[0] + 2 * margins[0] - taps[0] + 1, -1)).permute(0, 3, 1, 2)
        result = functional.pixel_shuffle(result.contiguous(), step) if step > 1 else result
        return [_Signal(result[:, :, top : top + size[0], left : left + size[1]])]

    return propagate


def _create_unpooling_rule(switches: Tensor, shape: tuple[int, ...]) -> _Rule:
    _, depth, height, width = shape
    targets = (switches.permute(0, 2, 3, 1) * depth + torch.arange(depth, device=switches.device)).flatten(1)
    # This is the largest signal, and reallocating it would cost as much as the arithmetic.
    buffer = torch.empty(0, device=switches.device)

    def propagate(signal: _Signal) -> list[_Signal]:
        values = signal.values.permute(0, 2, 3, 1).flatten(1)
        result = buffer.resize_(len(values), height * width * depth).zero_()
        result.scatter_add_(1, targets.expand_as(values), values)
        return [_Signal(result.view(-1, height, width, depth).permute(0, 3, 1, 2), channels=signal.channels)]

    return propagate


def _to_channels_last(values: Tensor) -> Tensor:
    return values.contiguous(memory_format=torch.channels_last)


def _apply_unbatched(node: Node, incoming: list[_Signal | None], count: int) -> list[_Signal | None]:
    shapes = [_get_shape((node, slot)) for slot in range(len(incoming))]
    template = next(signal.values for signal in incoming if signal)
    columns = [
        signal.values.reshape(count, *shape) if signal else template.new_zeros(count, *shape)
        for signal, shape in zip(incoming, shapes, strict=True)
    ]
    derivative: Any = getattr(node, "apply", node)  # A user's own autograd function has `apply`.
    rows = [derivative(*arguments) for arguments in zip(*columns, strict=True)]
    results = zip(*(row if isinstance(row, tuple) else (row,) for row in rows), strict=True)
    return [
        None
        if edge[0] is None or parts[0] is None
        else _Signal(torch.cat([torch.atleast_1d(part.sum_to_size(_get_shape(edge))) for part in parts]))
        for edge, parts in zip(node.next_functions, results, strict=False)
    ]
