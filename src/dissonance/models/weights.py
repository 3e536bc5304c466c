"""Load a state dict into a network. A peft adapter is merged in, so that every engine runs plain layers."""

import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from dissonance.errors import DissonanceError, format_list
from dissonance.models.hub import ADAPTER_CONFIG

_TUNER_KEY = re.compile(r"(^|\.)(lora|hada|lokr|ia3|b?oft)_")
"""Matches the tensors of LoRA, DoRA, LoHa, LoKr, IA³ and OFT."""
_WRAPPER = re.compile(r"(?<=\.)(base_layer|modules_to_save\.[^.]+)\.")
PEFT_PREFIX = "base_model.model."


Weights = dict[str, torch.Tensor]

_AUXILIARY = ("AuxLogits", "aux1", "aux2")
"""The heads of Inception and GoogLeNet that serve only in training."""


def find_adapter_keys(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if _TUNER_KEY.search(key)]


def unwrap_layers(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A PeftModel's state dict with the base network's layer names, and the trained `modules_to_save`."""
    return {_WRAPPER.sub("", key): value for key, value in weights.items() if ".original_module." not in key}


def merge_adapter(
    network: torch.nn.Module, weights: Mapping[str, torch.Tensor], path: Path, *, embedded: bool = False
) -> None:
    """Merge an adapter into `network` in place. Every tensor must be used, and none may be missing.

    `weights` were read from `path`, which is `embedded` if it holds the base network's weights too.
    """
    if not (path.parent / ADAPTER_CONFIG).is_file():
        raise DissonanceError(
            f"{path} contains unmerged adapter tensors ({format_list(weights, 2)}), but their scale "
            f"(lora_alpha) is in {ADAPTER_CONFIG}, which {path.parent} lacks. Write it there with the "
            "LoraConfig's save_pretrained(), or save the model after merge_and_unload()."
        )
    import peft  # Slow to import.

    # With bias="all", peft saves each bias of `modules_to_save` a second time.
    weights = {
        key.removeprefix(PEFT_PREFIX): value
        for key, value in weights.items()
        if not key.endswith(".modules_to_save.bias")
    }
    try:
        with warnings.catch_warnings(action="ignore"):
            config: Any = peft.PeftConfig.from_pretrained(str(path.parent))
            if embedded:
                # The base weights already hold the saved modules, and what PiSSA or OLoRA subtracted.
                config = replace(config, modules_to_save=None)
                vars(config).update(init_lora_weights=True)
                names = {
                    match[1] for key in weights if (match := re.search(r"\.lora_A\.(\w+)\.weight$", key))
                }
                name = re.escape(min(names, default="default"))
                weights = {
                    re.sub(rf"\.{name}(?=(\.\w+)?$)", "", key): value for key, value in weights.items()
                }
            if isinstance(config, peft.LoraConfig) and not config.alpha_pattern:
                config, weights = _rename_layers(config, network, weights)
            wrapped = peft.PeftModel(network, config)
            prefixed = {PEFT_PREFIX + key: value for key, value in weights.items()}
            result: Any = peft.set_peft_model_state_dict(wrapped, prefixed)
            missing = [key for key in result.missing_keys if "default" in key.split(".")]
            if not (mismatched := [*result.unexpected_keys, *missing]):
                wrapped.merge_and_unload(safe_merge=True)
    except MemoryError:
        raise
    except Exception as error:  # peft methods raise different exceptions.
        reason = " ".join(str(error).split())[:300]
        raise DissonanceError(f"Cannot merge the adapter in {path} into its base model: {reason}") from None
    if mismatched:
        raise DissonanceError(
            f"The adapter in {path} does not match its {ADAPTER_CONFIG} or its base model, at "
            f"{format_list(mismatched, 4)}."
        )


def _rename_layers(
    config: Any, network: torch.nn.Module, weights: dict[str, torch.Tensor]
) -> tuple[Any, dict[str, torch.Tensor]]:
    """Convert an adapter that was trained before transformers 5 renamed the network's layers."""
    from transformers import PreTrainedModel
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    if (
        not isinstance(network, PreTrainedModel)
        or _list_targets(weights) <= dict(network.named_modules()).keys()
    ):
        return config, weights
    rules = [rule for rule in get_model_conversion_mapping(network) if isinstance(rule, WeightRenaming)]
    weights = {rename_source_key(key, rules, [])[0]: value for key, value in weights.items()}
    return replace(
        config, target_modules=_list_targets(weights), layers_to_transform=None, layers_pattern=None
    ), weights


def _list_targets(keys: Iterable[str]) -> set[str]:
    return {key.partition(".lora_")[0] for key in keys if ".lora_" in key}


def load_weights(network: torch.nn.Module, weights: Weights, path: Path) -> None:
    """Load every weight or none. The network's heads take the file's number of classes."""
    for name in _AUXILIARY:
        if getattr(network, name, None) and not any(key.startswith(f"{name}.") for key in weights):
            setattr(network, name, None)
    adapter = {}
    if not find_adapter_keys(network.state_dict()):
        adapter = {key: weights[key] for key in find_adapter_keys(weights)}
        weights = {key: value for key, value in weights.items() if key not in adapter}
    resize_heads(network, weights)
    expected = network.state_dict()
    mismatched_keys = [
        key
        for key in expected | weights
        if getattr(weights.get(key), "shape", None) != getattr(expected.get(key), "shape", None)
        and not key.endswith("num_batches_tracked")
    ]
    if mismatched_keys:
        raise DissonanceError(
            f"The weights in {path} do not fit the architecture, at {format_list(mismatched_keys, 4)}. "
            'If you changed its layers, name the function that builds it: architecture = "train.py:build".'
        )
    network.load_state_dict(weights, strict=False)
    if adapter:
        merge_adapter(network, adapter, path, embedded=True)


def resize_heads(network: torch.nn.Module, weights: Weights) -> None:
    """Fine-tuning replaces the last linear layer, and any other head with as many outputs."""
    layers = [(name, layer) for name, layer in network.named_modules() if isinstance(layer, torch.nn.Linear)]
    heads = [(name, layer) for name, layer in layers if layer.out_features == layers[-1][1].out_features]
    for name, head in heads:
        saved = weights.get(f"{name}.weight", head.weight)
        if saved.shape != head.weight.shape and saved.shape[1:] == (head.in_features,):
            network.set_submodule(name, torch.nn.Linear(head.in_features, len(saved), head.bias is not None))
