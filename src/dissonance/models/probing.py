"""Build a `Model` by running its network on a probe batch. What that leaves ambiguous is an error."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dissonance.errors import DissonanceError, format_list
from dissonance.io.classes import Classes, create_default_classes, load_imagenet_classes, read_classes
from dissonance.io.images import Size
from dissonance.models.devices import find_fault, is_gpu, reject_device
from dissonance.models.loaders import LoadedNetwork, LoadRequest
from dissonance.models.model import Model
from dissonance.models.network import Network
from dissonance.models.questions import Respondent
from dissonance.models.spec import ModelSpec, require_same_order

Channels = float | Sequence[float]

_BATCH_SIZE = 2


@dataclass(frozen=True)
class OutputScale:
    """How to interpret a network's outputs."""

    probabilities: bool = False
    multi_label: bool = False


def create_probe_batch(size: Size) -> np.ndarray:
    return np.random.default_rng(0).random((_BATCH_SIZE, 3, *size), np.float32)


def run_probe_batch(name: str, network: Network, batch: np.ndarray) -> dict[str, np.ndarray]:
    """The outputs on `batch`. If RGB input fails, the network is converted to greyscale input."""
    try:
        return _select_batched_outputs(network.compute_outputs(batch))
    except Exception as error:  # The user's network may raise anything.
        with suppress(Exception):
            network.convert_to_grey()
            return _select_batched_outputs(network.compute_outputs(batch))
        raise DissonanceError(
            f"{name} fails on a batch of {batch.shape[3]}×{batch.shape[2]} images, RGB or grey. Check "
            f"input_size, and that images are its only input. {error}"
        ) from error


def verify_device(name: str, network: Network, batch: np.ndarray, is_requested: bool) -> Network:
    """Return `network` if its outputs on `batch` are the CPU's, or else a copy on the CPU."""
    if not is_gpu(network.device):
        return network
    reference = network.to_device("cpu")
    try:
        expected = run_probe_batch(name, reference, batch)
    except DissonanceError:  # Its code may create tensors on the GPU, so there is nothing to compare with.
        return network
    if reference.grey and not network.grey:
        network.convert_to_grey()
    if fault := find_fault(lambda: network.compute_outputs(batch), expected):
        reject_device(str(network.device), f"with {name}, {fault}", is_requested)
        return reference
    return network


def _select_batched_outputs(outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    batched = {name: value for name, value in outputs.items() if value.shape[:1] == (_BATCH_SIZE,)}
    if not batched:
        raise ValueError("It returns no array with a row for each image.")
    return batched


def choose_output(
    name: str, outputs: dict[str, np.ndarray], requested: str | None, n_classes: int | None
) -> str:
    """The name of the class scores among `outputs`: `requested`, "logits", or the only candidate."""
    if requested is None:
        if "logits" in outputs:
            return "logits"
        scores = {key: value for key, value in outputs.items() if value.dtype.kind == "f"}
        rows = {key: value for key, value in scores.items() if value.squeeze().ndim <= 2} or scores
        candidates = [key for key, value in rows.items() if max(value[0].size, 2) == n_classes] or list(rows)
        if len(candidates) == 1:
            return candidates[0]
    elif requested in outputs:
        return requested
    elif requested.isdecimal() and int(requested) < len(outputs) and not any(map(str.isdecimal, outputs)):
        return list(outputs)[int(requested)]
    description = format_list(f'"{key}" (size {value[0].size:,})' for key, value in outputs.items())
    raise DissonanceError(f'{name} returns {description}. Select its class scores with output = "…".')


def detect_output_scale(
    name: str, network: Network, batch: np.ndarray, scores: np.ndarray, spec: ModelSpec
) -> OutputScale:
    """Whether `scores`, the outputs on `batch`, are logits, a softmax, or a sigmoid for each class."""
    has_several_outputs, is_bounded = scores.shape[1] > 1, _is_in_unit_interval(scores)
    if spec.outputs == "probabilities" and not is_bounded:
        raise DissonanceError(
            f'{name} gives outputs outside 0 to 1, which contradicts outputs = "probabilities".'
        )
    if spec.outputs == "logits" or not is_bounded:
        return OutputScale(multi_label=has_several_outputs and bool(spec.multi_label))
    if has_several_outputs and not spec.multi_label and np.allclose(scores.sum(axis=1), 1, atol=2e-3):
        # Sigmoids can sum to 1 by chance, as two do that are both near a half.
        return OutputScale(probabilities=True, multi_label=network.has_final_sigmoid(batch))
    if spec.outputs == "probabilities" or network.has_final_sigmoid(batch):
        return OutputScale(probabilities=True, multi_label=has_several_outputs)
    if not has_several_outputs or spec.multi_label:
        extremes = np.concatenate([network(batch * factor) for factor in (-1000, -3, 3, 1000)])
        if _is_in_unit_interval(extremes) and np.ptp(extremes) > 0:
            raise DissonanceError(
                f"{name}'s output is between 0 and 1 on every probe input. Set "
                'outputs = "probabilities" or outputs = "logits".'
            )
    return OutputScale(multi_label=has_several_outputs and bool(spec.multi_label))


def _is_in_unit_interval(values: np.ndarray) -> bool:
    return bool(((values >= 0) & (values <= 1 + 1e-6)).all())


def create_respondent_model(network: Respondent, loaded: LoadedNetwork, request: LoadRequest) -> Model:
    """Build a vision-language model without probing it, which would be slow or billed."""
    for key in ("crop_pct", "mean", "std", "output", "outputs", "multi_label"):
        request.reject_key(key, "a vision-language model")
    return Model(
        name=request.spec.name or request.architecture,
        network=network,
        known_classes=None,
        input_size=network.size,
        mean=(0.0, 0.0, 0.0),
        std=(1.0, 1.0, 1.0),
        n_outputs=0,
        gives_probabilities=False,
        multi_label=False,
        accuracy=request.spec.accuracy,
        prompts=loaded.prompts,
    )


def create_model(loaded: LoadedNetwork, request: LoadRequest, requested_classes: Classes | None) -> Model:
    """Complete `request.spec` from the loader's defaults and the outputs on a probe batch."""
    defaults = {"outputs": loaded.outputs, "multi_label": loaded.multi_label}
    unspecified = {key: value for key, value in defaults.items() if getattr(request.spec, key) is None}
    spec, network = request.spec.model_copy(update=unspecified), loaded.network
    name = spec.name or loaded.name
    _require_preprocessing(name, loaded, request)
    height, width = request.resolve_input_size(loaded.input_size)
    batch = create_probe_batch((height, width))
    network = verify_device(name, network, batch, request.device is not None)
    outputs = run_probe_batch(name, network, batch)
    requested = None if spec.output is None else str(spec.output)
    output = choose_output(name, outputs, requested, len(requested_classes) if requested_classes else None)
    network.select_output(output, batch)
    scores = outputs[output].reshape(len(batch), -1)
    headless = loaded.headless and not requested_classes
    if loaded.headless and requested_classes and len(requested_classes) != max(scores.shape[1], 2):
        raise DissonanceError(
            f"{name} has no classification layer, so `classes` cannot name its outputs. To fit one, give "
            "`examples` instead."
        )
    if headless:
        scale = OutputScale(multi_label=bool(loaded.prompts and spec.multi_label))
    else:
        scale = detect_output_scale(name, network, batch, scores, spec)
    classes = None if headless else _resolve_classes(name, requested_classes, loaded, scores.shape[1])
    return Model(
        name=name,
        network=network,
        known_classes=classes,
        input_size=(height, width),
        crop_pct=spec.crop_pct,
        mean=_broadcast_to_channels(name, spec.mean, loaded.mean, network.grey),
        std=_broadcast_to_channels(name, spec.std, loaded.std, network.grey),
        n_outputs=scores.shape[1],
        gives_probabilities=scale.probabilities,
        multi_label=scale.multi_label,
        accuracy=spec.accuracy,
        assumed=("classes",) if classes and classes.is_default else (),
        prompts=loaded.prompts,
    )


def _require_preprocessing(name: str, loaded: LoadedNetwork, request: LoadRequest) -> None:
    """Raise unless `input_size`, `mean` and `std` each come from the user or from the model's files."""
    missing = {
        key: np.asarray(getattr(loaded, key)).tolist()
        for key in ("input_size", "mean", "std")
        if getattr(request.spec, key) is None and key not in loaded.recorded_keys
    }
    if missing:
        default_values = ", ".join(f"{key} = {value}" for key, value in missing.items())
        unnormalized = " For inputs that were only scaled to 0 to 1, use mean = 0, std = 1."
        raise DissonanceError(
            f"{name} does not record its {format_list(f'`{key}`' for key in missing)}. Copy the values "
            "from its training code into a TOML file, or pass them to load_model. The usual values are "
            f"{default_values}.{unnormalized if missing.keys() - {'input_size'} else ''}"
        )


def _broadcast_to_channels(
    name: str, value: Channels | None, default: Channels, grey: bool
) -> tuple[float, ...]:
    values = np.broadcast_to(default if value is None else value, 3).astype(float)
    if grey and np.ptp(values):
        if value is not None:
            raise DissonanceError(
                f"{name} takes one channel, so `mean` and `std` must be one number each, not {value}."
            )
        values[:] = values.mean().round(3)
    return tuple(values.tolist())


def read_requested_classes(request: LoadRequest) -> Classes | None:
    value = request.spec.classes
    if isinstance(value, Path):
        return read_classes(request.directory / value)
    return Classes.from_names(value) if value else None


def _resolve_classes(
    name: str, requested_classes: Classes | None, loaded: LoadedNetwork, n_outputs: int
) -> Classes:
    count = max(n_outputs, 2)
    recorded = loaded.classes or (load_imagenet_classes() if "classes" in loaded.recorded_keys else None)
    if recorded and len(recorded) != count and (len(recorded), count) != (1000, 1001):
        recorded = None  # They belong to a classification layer that has been replaced.
    if not requested_classes:
        return recorded or create_default_classes(count)
    if len(requested_classes) != count and (len(requested_classes), count) != (1000, 1001):
        raise DissonanceError(f"{name} has {n_outputs} outputs but {len(requested_classes)} class names.")
    if recorded and len(recorded) == len(requested_classes):
        require_same_order(name, requested_classes, recorded)
    return requested_classes
