"""Run an ONNX graph on the CPU with OpenVINO, in float32 or bfloat16."""

import copy
import importlib
import math
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

RUNTIME = "OpenVINO"
BATCH_SIZE = 2
"""One small batch per core is faster than a shared batch, and its rounding is independent of the cores."""

_TELEMETRY_MODULES = ("openvino.tools.ovc", "openvino_telemetry")
"""OpenVINO's converter reports its use to Intel when it is imported. The runtime works without it."""
_MIN_BFLOAT16_WEIGHTS = 1_000_000

_import_lock = threading.Lock()


def is_available() -> bool:
    return find_spec("openvino") is not None


def has_bfloat16() -> bool:
    return "BF16" in _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class Graph:
    """A graph whose first input is a batch of images. Several threads may run it at once."""

    def __init__(self, source: Path | bytes, weights: Mapping[str, np.ndarray] | None = None) -> None:
        """`weights` become constants, in place of the inputs of those names."""
        self._model = _get_core().read_model(source)
        if weights:
            self._model = _bind_constants(self._model, weights)
        batch = self._model.input(0).partial_shape[0]
        self._batch = batch.get_length() if batch.is_static else BATCH_SIZE
        self._half = False
        self._compiled: dict[tuple[Any, ...], Any] = {}
        self._compile_lock = threading.Lock()

    def to_bfloat16(self) -> "Graph | None":
        """The same graph in bfloat16, if this processor has that and the network is large enough to gain."""
        constants = (node for node in self._model.get_ops() if node.get_type_name() == "Constant")
        if not has_bfloat16() or sum(math.prod(node.shape) for node in constants) < _MIN_BFLOAT16_WEIGHTS:
            return None
        half = copy.copy(self)
        half._half, half._compiled = True, {}
        return half

    def run(self, images: Iterable[np.ndarray], *inputs: np.ndarray) -> list[np.ndarray]:
        """Each output, with one row for each image. `inputs` are shared by all batches.

        Requests are asynchronous, so `images` is consumed while earlier batches run. At most two batches per
        thread are in flight.
        """
        pending_requests: deque[tuple[Any, int]] = deque()
        batch_outputs = []
        for batch, count in self._iterate_padded_batches(iter(images)):
            if len(pending_requests) < 2 * torch.get_num_threads():
                request = self._compile(batch.shape).create_infer_request()
            else:
                request = pending_requests[0][0]
                batch_outputs.append(_wait_for_outputs(*pending_requests.popleft()))
            request.start_async([batch, *inputs])
            pending_requests.append((request, count))
        batch_outputs += [_wait_for_outputs(*last) for last in pending_requests]
        return [np.concatenate(parts) for parts in zip(*batch_outputs, strict=True)]

    def _iterate_padded_batches(self, images: Iterator[np.ndarray]) -> Iterator[tuple[np.ndarray, int]]:
        while batch := list(islice(images, self._batch)):
            yield np.stack(batch + batch[:1] * (self._batch - len(batch))), len(batch)

    def _compile(self, shape: tuple[int, ...]) -> Any:
        thread_count = torch.get_num_threads()
        with self._compile_lock:
            if (shape, thread_count) not in self._compiled:
                model = self._model.clone()
                if not model.input(0).partial_shape.compatible(_import_openvino().PartialShape(shape)):
                    raise ValueError(f"The graph takes {model.input(0).partial_shape}, not {list(shape)}.")
                model.reshape({0: list(shape)})
                self._compiled[shape, thread_count] = _get_core().compile_model(
                    model, "CPU", _create_config(self._half, thread_count)
                )
            return self._compiled[shape, thread_count]


def _create_config(half: bool, thread_count: int) -> dict[str, Any]:
    return {
        "INFERENCE_PRECISION_HINT": "bf16" if half else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "NUM_STREAMS": str(thread_count),
        "INFERENCE_NUM_THREADS": thread_count,
        "ENABLE_HYPER_THREADING": True,
        "ENABLE_CPU_PINNING": False,  # Processes that share a machine would be pinned to the same cores.
    }


def _wait_for_outputs(request: Any, count: int) -> list[np.ndarray]:
    request.wait()
    return [np.atleast_1d(tensor.data)[:count].copy() for tensor in request.output_tensors]


def _bind_constants(model: Any, weights: Mapping[str, np.ndarray]) -> Any:
    openvino, inputs = _import_openvino(), []
    for parameter in model.get_parameters():
        if name := next((name for name in parameter.output(0).names if name in weights), None):
            constant = openvino.op.Constant(weights[name], shared_memory=True)
            parameter.output(0).replace(constant.output(0))
        else:
            inputs.append(parameter)
    return openvino.Model(model.get_results(), inputs)


@cache
def _get_core() -> Any:
    return _import_openvino().Core()


@cache
def _import_openvino() -> Any:
    """Import OpenVINO without its telemetry modules, and without changing the user's files or settings."""
    with _import_lock:
        blocked_modules = [name for name in _TELEMETRY_MODULES if name not in sys.modules]
        sys.modules.update(dict.fromkeys(blocked_modules))  # type: ignore[arg-type]  # None makes an import fail.
        try:
            return importlib.import_module("openvino")
        finally:
            for name in blocked_modules:
                del sys.modules[name]
