"""timm's networks, and their pretrained weights: from the disk if they are there, or else from the hub."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
import timm
import torch
from huggingface_hub.errors import HfHubHTTPError

from dissonance.errors import DissonanceError
from dissonance.io.text import format_suggestions, read_json
from dissonance.models.checkpoints import Checkpoint
from dissonance.models.devices import summarise_error
from dissonance.models.hub import CONFIG, apply_hub_settings, create_unreachable_error
from dissonance.models.loaders import LoadedNetwork, LoadRequest
from dissonance.models.loaders.modules import load_module
from dissonance.models.spec import ModelSpec

_WEIGHTS_FILE = "model.safetensors"


def can_load(request: LoadRequest) -> bool:
    return True


def load(request: LoadRequest) -> LoadedNetwork:
    checkpoint = request.read_checkpoint()
    name = request.architecture or (checkpoint and checkpoint.spec.architecture)
    if not name:
        raise DissonanceError(
            f"{request.spec.weights or request.spec.name} does not record its `architecture`. Pass a TOML "
            "file instead, with its `architecture`, `weights`, `classes`, `input_size`, `mean` and `std`."
        )
    directory = request.directory / name.removeprefix("local-dir:")
    if not checkpoint and not timm.is_model(name) and os.path.isfile(directory / CONFIG):  # noqa: PTH113
        name = f"local-dir:{directory}"
    name = name.removeprefix("timm/")  # The prefix that the hub shows.
    if {"/", "\\"} & set(name) and ":" not in name:
        raise DissonanceError(
            f"{name!r} is not a timm name, a hub name, a directory with a config.json, a TOML file, a "
            "checkpoint or an ONNX file."
        )
    if checkpoint:
        return load_module(_create_for_checkpoint(name, checkpoint, request.spec), request, checkpoint)
    with apply_hub_settings():
        module = _load_pretrained(name, request.spec.arguments or {})
    return replace(load_module(module, request), recorded_keys=("classes", "input_size", "mean", "std"))


def _load_pretrained(name: str, arguments: dict[str, Any]) -> torch.nn.Module:
    """Load a timm name or `hf-hub:owner/name`. The hub is not contacted if the weights are cached."""
    source, _, repository = name.rpartition(":")
    if source not in ("hf-hub", "hf_hub"):
        repository = "" if source else _get_pretrained_config(name).hf_hub_id or ""
    options: dict[str, Any] = {}
    target = name
    try:
        if repository:
            repository, _, revision = repository.partition("@")
            stored = huggingface_hub.try_to_load_from_cache(
                repository, _WEIGHTS_FILE, revision=revision or None
            )
            if not isinstance(stored, str):
                _require_hub(name, repository)
            elif source and Path(stored).with_name("config.json").exists():
                target = f"local-dir:{Path(stored).parent}"
            elif not source or _is_timm_repository(repository):  # The plain name downloads no configuration.
                target = repository.removeprefix("timm/") if source else name
                options["pretrained_cfg_overlay"] = {"file": stored, "custom_load": False}
        if target.startswith("local-dir:"):
            config_path = Path(target.removeprefix("local-dir:"), CONFIG)
        elif target.startswith(("hf-hub:", "hf_hub:")):
            config_path = Path(huggingface_hub.hf_hub_download(repository, CONFIG, revision=revision or None))
        else:
            config_path = None
        config: dict[str, Any] = (
            read_json(config_path)
            if config_path
            else {"num_classes": _get_pretrained_config(target).num_classes}
        )
        if arguments.get("num_classes") not in (None, 0, config.get("num_classes")):
            raise DissonanceError(
                f"num_classes = {arguments['num_classes']} in `arguments` would give {name} a classifier "
                "with random weights. Name your own `weights` file, or give num_classes = 0 and `examples`."
            )
        # timm saves `global_pool` at the top level, but reads only the one in `model_args`.
        if "global_pool" in config and "global_pool" not in (config.get("model_args") or {}):
            with torch.device("meta"):
                default_pool = getattr(timm.create_model(target, **arguments), "global_pool", None)
            # A redundant argument would change the fingerprint that stored results are keyed by.
            if config["global_pool"] != getattr(default_pool, "pool_type", default_pool):
                arguments = {"global_pool": config["global_pool"]} | arguments
        return timm.create_model(target, pretrained=True, **options, **arguments)
    except DissonanceError:
        raise
    except Exception as error:  # timm, the hub client and its HTTP library raise different exceptions.
        advice = f"If {stored} is damaged, delete it." if options else "Check the name, and try again."
        if arguments:
            advice = "Check its `arguments`."
        raise DissonanceError(f"Cannot load {name}: {summarise_error(error)}. {advice}") from None


def _is_timm_repository(repository: str) -> bool:
    owner, _, name = repository.partition("/")
    return owner == "timm" and timm.is_model_pretrained(name)


def _create_for_checkpoint(name: str, checkpoint: Checkpoint, spec: ModelSpec) -> torch.nn.Module:
    """A timm architecture as it was trained, in the shape of the checkpoint's weights."""
    configuration = _get_pretrained_config(name)
    # timm keeps these on the module, so their order is part of its fingerprint.
    arguments: dict[str, Any] = {"num_classes": None}
    if configuration.fixed_input_size:  # A transformer is built for one size.
        arguments["img_size"] = spec.input_size or checkpoint.spec.input_size
    if name.partition(".")[0] == (checkpoint.spec.architecture or "").partition(".")[0]:
        arguments |= checkpoint.spec.arguments or {}
    arguments |= spec.arguments or {}
    with torch.device("meta"):
        default = _create_model(name, arguments)
    weights, default_weights = checkpoint.extract_weights(default), default.state_dict()
    head, stem = _get_weight_key(configuration.classifier), _get_weight_key(configuration.first_conv)
    if head in default_weights:
        arguments["num_classes"] = len(weights.get(head, ()))
    if (
        stem in default_weights
        and stem in weights
        and 3 * weights[stem].numel() == default_weights[stem].numel()
    ):
        arguments["in_chans"] = 1
    return _create_model(name, arguments)


def _get_weight_key(layers: str | tuple[str, ...] | None) -> str:
    """The first of the layers that a timm configuration names, as a key of a state dict."""
    return f"{layers[0] if isinstance(layers, tuple) else layers}.weight"


def _create_model(name: str, arguments: dict[str, Any]) -> torch.nn.Module:
    try:
        return timm.create_model(name, **arguments)
    except Exception as error:  # Architectures raise different exceptions for invalid arguments.
        raise DissonanceError(f"timm cannot build {name} with {arguments}: {error}") from None


def _get_pretrained_config(name: str) -> timm.models.PretrainedCfg:
    try:
        if ":" not in name and timm.is_model(name):
            return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:  # The architecture has no such tag.
        pass
    hint = format_suggestions(name, timm.list_pretrained())
    raise DissonanceError(
        f"{name!r} is not a timm model, nor a TOML file, a checkpoint or an ONNX file.{hint} "
        "For one of the hub's, write OWNER/NAME; for torchvision's, torchvision.models:NAME."
    )


def _require_hub(name: str, repository: str) -> None:
    """Fail fast if the hub is unreachable, since a download would retry for minutes."""
    try:
        url = huggingface_hub.hf_hub_url(repository, _WEIGHTS_FILE)
        huggingface_hub.get_hf_file_metadata(url, timeout=huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # Its HTTP library differs between versions.
        if isinstance(error, HfHubHTTPError) and error.response.status_code < 500:
            return  # The hub is reachable, and may have the weights in another file.
        if not huggingface_hub.try_to_load_from_cache(repository, "pytorch_model.bin"):
            raise create_unreachable_error(name, error) from None
