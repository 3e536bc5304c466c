"""An `nn.Module`, or a `module:function` or `file.py:function` that builds one.

Only the user's specification may name a function, never a checkpoint.
"""

import importlib
import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset

from dissonance.errors import DissonanceError
from dissonance.io.classes import Classes
from dissonance.models.checkpoints import Checkpoint
from dissonance.models.loaders import LoadedNetwork, LoadRequest, apply_config
from dissonance.models.pytorch import TorchNetwork, copy_module, is_headless
from dissonance.models.weights import load_weights

_FUNCTION = r"(?!hf_hub:)([\w.]+|.+\.py):\w+"


def can_load(request: LoadRequest) -> bool:
    return request.module is not None or bool(re.fullmatch(_FUNCTION, request.architecture))


def load(request: LoadRequest) -> LoadedNetwork:
    if request.module is None:
        return _load_function(request)
    if request.architecture:
        raise DissonanceError(
            f"architecture={request.architecture!r} does not apply to an nn.Module. Leave it out."
        )
    request.reject_key("arguments", "a module")
    return load_module(create_private_copy(request.module), request, request.read_checkpoint())


def load_module(
    module: torch.nn.Module, request: LoadRequest, checkpoint: Checkpoint | None = None
) -> LoadedNetwork:
    """Take ownership of `module`, and load `checkpoint` into it. A timm configuration supplies defaults."""
    if checkpoint:
        load_weights(module, checkpoint.extract_weights(module), checkpoint.path)
    config = getattr(module, "pretrained_cfg", {})
    loaded = LoadedNetwork(
        TorchNetwork(module, request.device),
        name=config.get("architecture") or type(module).__name__,
        input_size=config.get("input_size", (3, 224, 224))[1:],
        mean=config.get("mean", LoadedNetwork.mean),
        std=config.get("std", LoadedNetwork.std),
        classes=_read_classes(config),
        headless=is_headless(module) or (not checkpoint and _is_image_tower(module, config)),
    )
    if hasattr(settings := getattr(module, "config", None), "id2label"):  # A transformers model.
        keys = ("id2label", "problem_type")
        loaded = apply_config(loaded, {key: getattr(settings, key, None) for key in keys}, request)
    if checkpoint:
        trained_with = checkpoint.spec.model_dump(include={"input_size", "mean", "std"}, exclude_none=True)
        loaded = replace(loaded, **trained_with, recorded_keys=tuple(trained_with))
        return apply_config(loaded, {"classes": checkpoint.spec.classes}, request)
    return loaded


def _is_image_tower(module: torch.nn.Module, config: dict[str, Any]) -> bool:
    """Whether it is a CLIP image encoder, whose projection timm stores as the classifier."""
    name = f"{config.get('architecture')}.{config.get('tag')}"
    if not re.search("clip|pe_core", name) or name not in timm.list_pretrained():
        return False
    width = timm.get_pretrained_cfg_value(name, "num_classes")
    return width == getattr(module, "num_classes", None) and not infer_imagenet_subset({"num_classes": width})


def _read_classes(config: dict[str, Any]) -> Classes | None:
    if config.get("label_names"):
        return Classes.from_names(config["label_names"])
    if (config.get("num_classes") or 0) > 1001 and (subset := infer_imagenet_subset(config)):
        return Classes.from_names(ImageNetInfo(subset).label_names())
    return None


def create_private_copy(module: Any) -> torch.nn.Module:
    while isinstance(module, torch.nn.DataParallel) or hasattr(module, "_orig_mod"):
        module = next(module.children())
    try:
        return copy_module(module)
    except (RuntimeError, TypeError) as error:
        raise DissonanceError(f"Cannot make a private copy of the module: {error}") from None


def _load_function(request: LoadRequest) -> LoadedNetwork:
    arguments = request.spec.arguments or {}
    module = create_private_copy(_call_factory(request.architecture, request.directory, arguments))
    if request.architecture.startswith("torchvision."):
        _require_torchvision_arguments(module, request, arguments)
    loaded = load_module(module, request, request.read_checkpoint())
    if (
        request.architecture.startswith("torchvision.")
        and arguments.get("weights")
        and not request.spec.weights
    ):
        return _apply_torchvision_weights(
            loaded, request.architecture.partition(":")[2], arguments["weights"]
        )
    return loaded


def _apply_torchvision_weights(loaded: LoadedNetwork, function: str, weights: Any) -> LoadedNetwork:
    """Take the preprocessing and classes that torchvision publishes with its pretrained weights."""
    from torchvision.models import get_model_weights

    transform = get_model_weights(function).verify(weights).transforms()
    return replace(
        loaded,
        input_size=transform.crop_size[0],
        mean=tuple(transform.mean),
        std=tuple(transform.std),
        recorded_keys=("classes", "input_size", "mean", "std"),
    )


def _require_torchvision_arguments(
    module: torch.nn.Module, request: LoadRequest, arguments: dict[str, Any]
) -> None:
    """By default, torchvision's functions build networks that differ from its pretrained ones."""
    if arguments.get("weights"):
        return
    if not request.spec.weights:
        raise DissonanceError(
            f"{request.architecture} builds a network with random weights. Name your own `weights` file, "
            'or ask for torchvision\'s with arguments = {weights = "DEFAULT"}.'
        )
    if hasattr(module, "transform_input") and "transform_input" not in arguments:
        raise DissonanceError(
            f"{request.spec.weights} does not record whether {request.architecture} rescales its input. If "
            "training began from torchvision's pretrained weights, set arguments = {transform_input = true}; "
            "if from scratch, false."
        )


def _call_factory(target: str, directory: Path, arguments: dict[str, Any]) -> torch.nn.Module:
    location, function = target.rsplit(":", 1)
    sys.path.insert(0, str(directory.resolve()))
    try:
        names = (
            runpy.run_path(str(directory / location))
            if location.endswith(".py")
            else vars(importlib.import_module(location))
        )
        module = names[function](**arguments)
    except Exception as error:  # The user's code may raise anything.
        raise DissonanceError(f"{target} failed with {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(directory.resolve()))
    if not isinstance(module, torch.nn.Module):
        raise DissonanceError(f"{target} returned a {type(module).__name__}, not an nn.Module.")
    return module
