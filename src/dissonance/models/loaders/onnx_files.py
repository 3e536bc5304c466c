"""An ONNX file: its network, and the input and classes that its metadata records."""

import ast
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dissonance.errors import DissonanceError, format_list
from dissonance.io.files import compute_digest
from dissonance.io.text import read_json, validate
from dissonance.models.graph import RUNTIME, Graph, is_available
from dissonance.models.hub import CONFIG
from dissonance.models.loaders import LoadedNetwork, LoadRequest, apply_config
from dissonance.models.network import LUMA, Network
from dissonance.models.spec import ModelSpec

_FLOATS = (1, 10, 11)
"""ONNX's codes for float32, float16 and float64."""
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast", "Gather", "Slice")


class OnnxNetwork(Network):
    """An ONNX file, or its bytes, as a function of float32 (batch, 3, h, w)."""

    runtime = RUNTIME
    device = torch.device("cpu")

    def __init__(self, source: Path | bytes, output: int = 0) -> None:
        name = "The ONNX model" if isinstance(source, bytes) else source
        if isinstance(source, Path) and not source.is_file():
            raise DissonanceError(f"There is no ONNX file {source}.")
        if not is_available():
            raise DissonanceError(
                f"{name} needs the package openvino. Install it with `pip install openvino`."
            )
        self._source, self._output = source, output
        try:
            model = self._load()
            graph, self.metadata = model.graph, {entry.key: entry.value for entry in model.metadata_props}
            shape = _read_image_shape(graph, str(name))
            self._graph = Graph(source)
        except DissonanceError:
            raise
        except Exception as error:  # The parser's and the runtime's exceptions have no common base.
            reason = " ".join(line for line in str(error).splitlines() if ".cpp:" not in line).strip()
            raise DissonanceError(f"{name} is truncated, damaged or too new to load: {reason}") from None
        self._names = [value_info.name for value_info in graph.output]
        self._channels_last = shape[2] in (1, 3) and shape[0] not in (1, 3)
        self.grey = shape[2 if self._channels_last else 0] == 1
        height, width = shape[:2] if self._channels_last else shape[1:]
        self.input_size = (height, width) if height and width else None

    def __call__(self, batch: Iterable[np.ndarray]) -> np.ndarray:
        output = self._graph.run(map(self._as_input, batch))[self._output]
        return output.reshape(len(output), -1)

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxNetwork, (self._load().SerializeToString(), self._output)

    def to_device(self, device: str | None) -> Network:
        if device not in (None, "cpu"):
            raise DissonanceError(f"An ONNX file runs only on the CPU, not on {device!r}.")
        return self

    def compute_outputs(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self._names, self._graph.run(map(self._as_input, batch)), strict=True))

    def select_output(self, output: str, batch: np.ndarray) -> None:
        self._output = self._names.index(output)

    def has_final_sigmoid(self, batch: np.ndarray) -> bool:
        sources = {name: node for node in self._load().graph.node for name in node.output}
        node = sources.get(self._names[self._output])
        while node and node.op_type in _RESHAPES:
            node = sources.get(node.input[0])
        return node is not None and node.op_type == "Sigmoid"

    def to_bfloat16(self) -> "OnnxNetwork | None":
        """The same network in bfloat16, where that is quicker."""
        if not (graph := self._graph.to_bfloat16()):
            return None
        half = object.__new__(OnnxNetwork)  # Copying would go through `__reduce__`, and load the file again.
        vars(half).update(vars(self), _graph=graph)
        return half

    def _as_input(self, image: np.ndarray) -> np.ndarray:
        if self.grey:
            image = np.einsum("chw,c->hw", image, LUMA)[None]
        return np.ascontiguousarray(image.transpose(1, 2, 0) if self._channels_last else image, np.float32)

    def _load(self) -> Any:
        """The graph and its weights, those in separate files included."""
        import onnx

        source = self._source
        return onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)

    def compute_fingerprint(self) -> str:
        graph = self._load().graph
        weights = [compute_digest(tensor.SerializeToString()) for tensor in graph.initializer]
        del graph.initializer[:]
        digest = compute_digest(graph.SerializeToString(), weights)
        return compute_digest(digest, self._output) if self._output else digest


def _read_image_shape(graph: Any, name: str) -> list[int | None]:
    """The three axes of one image in a graph's only input. An axis that may have any length is None."""
    if not graph.output:
        raise ValueError("It has no outputs.")
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {
        value_info.name: value_info.type.tensor_type
        for value_info in graph.input
        if value_info.name not in weights
    }
    shapes = {
        key: [axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim]
        for key, tensor in inputs.items()
    }
    if [len(shape) for shape in shapes.values()] != [4]:
        description = format_list(f"{key} {shape}" for key, shape in shapes.items())
        raise DissonanceError(f"{name} must take one input, a batch of images, but takes {description}.")
    ((key, tensor),) = inputs.items()
    if tensor.elem_type not in _FLOATS:
        raise DissonanceError(
            f"{name} has the input {key!r} of ONNX type {tensor.elem_type}; expected floating point."
        )
    return shapes[key][1:]


def can_load(request: LoadRequest) -> bool:
    return request.architecture.lower().endswith(".onnx")


def load(request: LoadRequest) -> LoadedNetwork:
    request.reject_key("arguments", "an ONNX file")
    if request.spec.weights:
        raise DissonanceError(f"{request.architecture} contains its own weights. Leave `weights` out.")
    path = request.directory / request.architecture
    network = OnnxNetwork(path)
    metadata = {key: _parse_value(value) for key, value in network.metadata.items()}
    is_ultralytics = metadata.get("author") == "Ultralytics"
    if is_ultralytics and metadata.get("task", "classify") != "classify":
        raise DissonanceError(f'{path} has task = "{metadata["task"]}" in its metadata; expected "classify".')
    if str(metadata.get("Image.BitmapPixelFormat")).lower().startswith("bgr"):
        raise DissonanceError(
            f"{path} has Image.BitmapPixelFormat = {metadata['Image.BitmapPixelFormat']} in its metadata. "
            "Only RGB input is supported: export it with the channel swap in its graph."
        )
    loaded = LoadedNetwork(network.to_device(request.device))
    if (
        size := network.input_size
        or validate(ModelSpec, {"input_size": metadata.get("imgsz")}, path).input_size
    ):
        loaded = replace(loaded, input_size=size, recorded_keys=("input_size",))
    if is_ultralytics:
        # Its `classify_transforms` only scales to 0 to 1. Some 8.0 releases used ImageNet's normalisation.
        is_known = not str(metadata.get("version")).startswith("8.0.")
        loaded = replace(
            loaded, mean=0, std=1, recorded_keys=loaded.recorded_keys + (("mean", "std") if is_known else ())
        )
    # optimum writes a transformers model's configuration beside model.onnx.
    config_path = path.with_name(CONFIG)
    config = read_json(config_path) if path.name.startswith("model") and config_path.is_file() else None
    if isinstance(config, dict) and "model_type" in config:
        loaded = apply_config(loaded, config, request)
    return apply_config(loaded, metadata, request)


def _parse_value(text: str) -> Any:
    """Exporters store `str(value)` or JSON."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
