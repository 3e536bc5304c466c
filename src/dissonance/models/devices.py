"""PyTorch's process-wide state: the device, the float32 precision and the random number generators."""

# ruff: noqa: NPY002

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from dissonance.concurrency import SharedContext
from dissonance.errors import DissonanceError, warn

_RELATIVE_TOLERANCE = 1e-3
"""Above the float32 rounding differences between devices."""


def pick_device(name: str | None = None) -> torch.device:
    """Validate the device `name`. By default, return the fastest device that computes what the CPU does."""
    best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.empty(0, device=name or best).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        if name is not None and name != best:
            raise DissonanceError(f"The device {name!r} is not available here; {best!r} is.") from None
        return reject_device(best, summarise_error(error), name is not None)
    if is_gpu(device) and (fault := _find_kernel_fault(device)):
        return reject_device(str(device), fault, name is not None)
    return device


def is_gpu(device: torch.device) -> bool:
    return device.type != "cpu"


def reject_device(name: str, fault: str, is_requested: bool) -> torch.device:
    """Raise if the user requested the device `name`. Otherwise warn, and return the CPU."""
    message = f"The device {name!r} failed a check against the CPU: {fault}."
    if is_requested:
        raise DissonanceError(f"{message} Use the device 'cpu', or a PyTorch build that supports {name!r}.")
    warn(f"{message} The CPU is used instead.")
    return torch.device("cpu")


def find_fault(compute: Callable[[], dict[str, np.ndarray]], expected: dict[str, np.ndarray]) -> str | None:
    """Describe how `compute` raises, or how its floating-point outputs differ from the CPU's `expected`."""
    try:
        outputs = compute()
    except Exception as error:  # Drivers and unsupported operators raise several types.
        return summarise_error(error)
    for key, values in expected.items():
        if values.dtype.kind == "f":
            scale = np.abs(values[np.isfinite(values)]).max(initial=0)
            if not np.allclose(outputs[key], values, 0, _RELATIVE_TOLERANCE * scale, equal_nan=True):
                return f"outputs of up to {scale:.3g} differ by {np.abs(outputs[key] - values).max():.3g}"
    return None


def summarise_error(error: Exception) -> str:
    """Return the first line of `error`, since libraries append debugging advice."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


@cache
def _find_kernel_fault(device: torch.device) -> str | None:
    """Allocation succeeds even on a GPU for which PyTorch has no kernels, so run some."""
    return find_fault(partial(_run_kernels, device), _run_kernels(torch.device("cpu")))


def _run_kernels(device: torch.device) -> dict[str, np.ndarray]:
    batch = torch.tensor(np.random.default_rng(0).standard_normal((8, 3, 16, 16), np.float32), device=device)
    with enforce_float32():
        maps = torch.nn.functional.conv2d(batch, batch[..., :3, :3]).relu().flatten(1)
        return {"products": (maps @ maps.T).cpu().numpy()}


@contextmanager
def enforce_float32() -> Iterator[None]:
    """Keep PyTorch from rounding float32 to TF32 or bfloat16, then restore the user's settings."""
    with _ieee_precision, disable_autocast():
        yield


@contextmanager
def disable_autocast() -> Iterator[None]:
    """Disable any `torch.autocast` that the caller has entered."""
    with ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@SharedContext
def _ieee_precision(restore_stack: ExitStack) -> None:
    """Set parent settings first, so that those that inherit their value continue to do so."""
    backends: Any = torch.backends
    cuda = [backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    cpu = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    for setting in [backends, *cuda, *cpu]:
        if setting.fp32_precision != "ieee":
            restore_stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
            setting.fp32_precision = "ieee"


@contextmanager
def preserve_random_state(seed: int | None = None) -> Iterator[None]:
    """Restore the global generators of PyTorch, NumPy and Python on exit. With `seed`, seed them on entry."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
                for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
                    generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
