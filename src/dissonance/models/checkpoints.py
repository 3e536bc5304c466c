"""Read weights without running any code that the file holds."""

import argparse
import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file

from dissonance.errors import DissonanceError, format_list
from dissonance.io.text import read_json, validate
from dissonance.models.hub import ADAPTER_WEIGHTS, CONFIG
from dissonance.models.spec import ModelSpec, find_class_names
from dissonance.models.weights import Weights, find_adapter_keys, unwrap_layers

_LOSS = re.compile(r"(?i)loss|criteri")
_AVERAGE_OR_ADAPTER = re.compile(r"(?i)(^|[._])(ema|swa|shadow|lora)[._]")
_FORBIDDEN_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir", "device", "dtype")
"""Arguments of `timm.create_model` that a checkpoint may not set, since some name other files to load."""
_RESAVE_ADVICE = "Save it with torch.save(model.state_dict(), ...) or as safetensors."


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state_dicts: dict[str, Weights]
    """By location in the file, such as "state_dict.". Each tensor's key starts with its location."""
    part: str | None
    """The location or key prefix of the network, if known."""
    spec: ModelSpec
    """The specification that timm's training script or config.json records."""

    def extract_weights(self, network: torch.nn.Module) -> Weights:
        """The weights that fit `network`, without wrapper prefixes. Several distinct sets are an error."""
        if find_adapter_keys(network.state_dict()):
            return self._select_weights(network)
        state_dicts = {
            prefix: unwrap_layers(weights) if find_adapter_keys(weights) else weights
            for prefix, weights in self.state_dicts.items()
        }
        return replace(self, state_dicts=state_dicts)._select_weights(network)

    def _select_weights(self, network: torch.nn.Module) -> Weights:
        all_prefixes = [
            prefix
            for location, weights in self.state_dicts.items()
            for prefix in _find_prefixes(location, weights, network)
        ]
        requested = f"{self.part.rstrip('.')}." if self.part else ""
        prefixes = [prefix for prefix in all_prefixes if prefix.startswith(requested)]
        if self.part is not None and requested in all_prefixes:
            prefixes = [requested]
        if requested and not any(
            key.startswith(requested) for weights in self.state_dicts.values() for key in weights
        ):
            raise DissonanceError(
                f'{self.path} has no part "{self.part}". '
                f"It has {_format_prefixes(all_prefixes or self.state_dicts)}."
            )
        if not prefixes:  # No prefix fits. Loading the largest state dict will report the mismatched keys.
            location = max(self.state_dicts, key=lambda location: len(self.state_dicts[location]))
            return self._get_weights_under(location, [])
        first, *others = (self._get_weights_under(prefix, all_prefixes) for prefix in prefixes)
        if not all(_are_equal(first, other) for other in others):
            raise DissonanceError(
                f"{self.path} contains several networks: {_format_prefixes(prefixes)}. Select one with "
                f'part = "{prefixes[0].rstrip(".")}" or another of these.'
            )
        if self.part is None or requested != prefixes[0]:
            self._require_no_other_weights(prefixes, requested)
        return first

    def _get_weights_under(self, prefix: str, networks: list[str]) -> Weights:
        """The tensors under `prefix`, except those under a longer prefix in `networks`."""
        inner = tuple(other for other in networks if other != prefix and other.startswith(prefix))
        state_dict = self.state_dicts[max(filter(prefix.startswith, self.state_dicts), key=len)]
        keys = (key for key in state_dict if key.startswith(prefix) and not key.startswith(inner))
        return {key.removeprefix(prefix): state_dict[key] for key in keys}

    def _require_no_other_weights(self, prefixes: list[str], requested: str) -> None:
        """Raise if unloaded weights, such as a `classifier` beside a `backbone`, may belong to the model."""
        unloaded_keys = []
        network_location = max(filter(prefixes[0].startswith, self.state_dicts), key=len)
        for location, weights in self.state_dicts.items():
            for key, value in weights.items():
                # Other dictionaries may contain optimiser state, so only layers are checked there.
                is_layer = value.ndim > 1 and (key.endswith(".weight") or _AVERAGE_OR_ADAPTER.search(key))
                is_weight = value.is_floating_point() if location == network_location else is_layer
                is_loaded = any(
                    key.startswith(prefix) and len(prefix) >= len(location) for prefix in prefixes
                )
                if is_weight and key.startswith(requested) and not is_loaded:
                    unloaded_keys.append(key)
        if unloaded_keys := [key for key in unloaded_keys if not _LOSS.search(key)]:
            part = prefixes[0].rstrip(".")
            raise DissonanceError(
                f'Besides the network "{part}", {self.path} contains {format_list(unloaded_keys, 4)}. '
                "If they belong to the model, name the function that builds all of it: "
                f'architecture = "train.py:build". If not, set part = "{part}".'
            )


def _find_prefixes(location: str, tensors: Weights, network: torch.nn.Module) -> list[str]:
    """Each prefix under which most of the network's keys are found."""
    expected = {key for key in network.state_dict() if not key.endswith("num_batches_tracked")}
    match_counts: Counter[str] = Counter()
    for key in tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        match_counts.update(
            key[:start] for start in starts if start >= len(location) and key[start:] in expected
        )
    return [prefix for prefix, count in match_counts.items() if count > len(expected) / 2]


def _are_equal(one: Weights, other: Weights) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def _format_prefixes(prefixes: Iterable[str]) -> str:
    return format_list(f'"{prefix.rstrip(".")}"' for prefix in prefixes)


def read_checkpoint(path: Path, part: str | None = None) -> Checkpoint:
    if not path.is_file():
        raise DissonanceError(f"There is no weights file {path}.")
    try:
        saved = load_file(path) if path.suffix.lower() == ".safetensors" else _load_pickle(path)
    except pickle.UnpicklingError:
        raise DissonanceError(
            f"{path} is damaged, or contains objects that could run code if loaded. {_RESAVE_ADVICE}"
        ) from None
    except (PermissionError, MemoryError):
        raise
    except Exception:  # Each reader raises different exceptions for a corrupt file.
        raise DissonanceError(
            f"{path} is truncated, damaged or not a checkpoint. Copy it again, or wait until training has "
            "finished writing it. A TorchScript file needs saving as a state dict or as ONNX."
        ) from None
    state_dicts = dict(_find_state_dicts(saved))
    if not state_dicts:
        raise DissonanceError(
            f"{path} contains no state dict; a whole pickled model could run code. {_RESAVE_ADVICE}"
        )
    if part is None and isinstance(saved.get("args"), argparse.Namespace) and "arch" in saved:
        # timm's training script scores and reloads the moving average, if it keeps one.
        part = "state_dict_ema" if "state_dict_ema." in state_dicts else None
    description = _read_timm_config(path) | _read_training_arguments(saved)
    if class_names := find_class_names(saved):
        description["classes"] = class_names
    return Checkpoint(path, state_dicts, part, validate(ModelSpec, description, path))


def read_tensors(path: Path) -> Weights:
    """The tensors of a file that holds one flat state dict."""
    return read_checkpoint(path).state_dicts.get("", {})


def read_adapter_weights(directory: Path) -> tuple[Path, Weights]:
    """The weights file that peft wrote to `directory`, and its tensors."""
    paths = [directory / name for name in ADAPTER_WEIGHTS]
    path = next(filter(Path.is_file, paths), paths[0])
    return path, read_tensors(path)


def _find_state_dicts(saved: object, location: str = "", depth: int = 4) -> Iterator[tuple[str, Weights]]:
    if isinstance(saved, list) and location:  # torch_ema and diffusers keep their averages in a list.
        saved = {index: value for index, value in enumerate(saved) if torch.is_tensor(value)}
    if isinstance(saved, Mapping) and depth:
        if tensors := {f"{location}{key}": value for key, value in saved.items() if torch.is_tensor(value)}:
            yield location, tensors
        for key, value in saved.items():
            yield from _find_state_dicts(value, f"{location}{key}.", depth - 1)


class _IgnoredObject:
    """A placeholder for an untrusted object, such as a path among the hyperparameters."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _PlainDict:
    """A placeholder for a dict subclass, since PyTorch's weights-only unpickler fills only plain dicts."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _load_pickle(path: Path) -> Any:
    """Load with PyTorch's weights-only unpickler, replacing each untrusted global with a placeholder."""
    allowed: list[Any] = [argparse.Namespace]
    if zipfile.is_zipfile(path):
        with torch.serialization.safe_globals(allowed):
            untrusted_globals = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        allowed += [
            (_PlainDict if name.lower().endswith("dict") else _IgnoredObject, name)
            for name in untrusted_globals
        ]
    with torch.serialization.safe_globals(allowed):
        return torch.load(path, map_location="cpu", weights_only=True)


def _read_training_arguments(saved: Mapping[str, Any]) -> dict[str, Any]:
    """`ModelSpec` fields from the command-line arguments that timm's training script saves."""
    if not isinstance(saved.get("arch"), str):
        return {}
    options = vars(saved["args"]) if isinstance(saved.get("args"), argparse.Namespace) else {}
    extra = options["model_kwargs"] if isinstance(options.get("model_kwargs"), dict) else {}
    arguments = {
        "global_pool": options.get("gp"),
        "bn_eps": options.get("bn_eps") or (1e-3 if options.get("bn_tf") else None),
    } | {key: value for key, value in extra.items() if not str(key).startswith(_FORBIDDEN_ARGUMENTS)}
    size = options.get("input_size") or options.get("img_size") or extra.get("img_size")
    mean, std = options.get("mean"), options.get("std")
    if {"mean", "std", "img_size"} <= options.keys() and timm.is_model(saved["arch"]):
        # For an option that was not set, the script uses the architecture's default.
        with suppress(RuntimeError):  # The architecture has no such tag.
            defaults = timm.get_pretrained_cfg(saved["arch"]) or timm.models.PretrainedCfg()
            size, mean, std = size or defaults.input_size, mean or defaults.mean, std or defaults.std
    return {
        "architecture": saved["arch"],
        "arguments": {key: value for key, value in arguments.items() if value is not None},
        "input_size": _unwrap_scalar(size[-2:] if isinstance(size, list | tuple) else size),
        "mean": _unwrap_scalar(mean),
        "std": _unwrap_scalar(std),
    }


def _read_timm_config(path: Path) -> dict[str, Any]:
    """`ModelSpec` fields from the config.json that timm saves beside the weights."""
    config_path = path.with_name(CONFIG)
    if path.name not in ("model.safetensors", "pytorch_model.bin") or not config_path.is_file():
        return {}
    config = read_json(config_path)
    if not isinstance(config, dict) or not {"architecture", "pretrained_cfg"} <= config.keys():
        return {}
    defaults = config["pretrained_cfg"]
    arguments = {"global_pool": config["global_pool"]} if "global_pool" in config else {}
    arguments |= config.get("model_args") or {}
    return {
        "architecture": config["architecture"],
        "arguments": {
            key: value for key, value in arguments.items() if not key.startswith(_FORBIDDEN_ARGUMENTS)
        },
        "classes": config.get("label_names") or defaults.get("label_names"),
        "input_size": _unwrap_scalar(defaults.get("input_size", ())[-2:]),
        "mean": _unwrap_scalar(defaults.get("mean")),
        "std": _unwrap_scalar(defaults.get("std")),
    }


def _unwrap_scalar(value: Any) -> Any:
    """Convert a one-element list to its element, and an empty or unsupported value to None."""
    if isinstance(value, list | tuple):
        return value[0] if len(value) == 1 else value or None
    return value if isinstance(value, int | float) else None
