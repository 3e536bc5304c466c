"""A directory that transformers saved, and the components that can be loaded from it.

transformers is only given a local directory, so it makes no requests. It is slow to import, and is imported
on first use.
"""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from dissonance.errors import DissonanceError, format_list
from dissonance.io.files import compute_digest, compute_file_digest
from dissonance.io.images import Size
from dissonance.io.text import read_json
from dissonance.models.checkpoints import read_adapter_weights, read_tensors
from dissonance.models.devices import summarise_error
from dissonance.models.hub import (
    ADAPTER_CONFIG,
    CONFIG,
    METADATA_SUFFIXES,
    has_processor,
    has_tokenizer,
    list_weight_files,
)
from dissonance.models.weights import PEFT_PREFIX, Weights, find_adapter_keys, merge_adapter, unwrap_layers

_HEAD_KEY = re.compile(r"base_model\.model\.(\w*classifier(\.\d+)?\.(weight|bias))")
_UNUSED_KEY = re.compile(
    r"(^|\.)pooler\.|(mask_token|num_batches_tracked|position_ids|position_index|attn_mask)$"
)
"""Matches saved tensors that never affect an output, or that the network computes itself."""


@dataclass(frozen=True)
class Preprocessing:
    """An image processor's output size, normalisation and channel order, for a square image."""

    size: Size | None
    """None if it leaves the size unchanged."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    is_bgr: bool


@dataclass(frozen=True)
class Pretrained:
    name: str
    directory: Path
    trust_remote_code: bool
    adapter: Path | None = None
    """The directory of a peft adapter. A configuration or processor there replaces the base model's."""

    @property
    def config_path(self) -> Path:
        return self._find_directory(lambda directory: (directory / CONFIG).is_file()) / CONFIG

    @cached_property
    def adapter_head(self) -> Weights:
        """The classification layers that the adapter replaces."""
        weights = read_adapter_weights(self.adapter)[1] if self.adapter else {}
        return {match[1]: value for key, value in weights.items() if (match := _HEAD_KEY.fullmatch(key))}

    @cached_property
    def config(self) -> Any:
        """The configuration. Raises for a model that transformers cannot run on images."""
        from transformers import CONFIG_MAPPING

        stored = read_json(self.config_path)
        if not isinstance(stored, dict) or "model_type" not in stored:
            raise DissonanceError(
                f"{self.name} is not a transformers model: its {CONFIG} has no model_type. For one of "
                "timm's, write hf-hub:OWNER/NAME or local-dir:DIRECTORY."
            )
        if stored["model_type"] not in CONFIG_MAPPING and "auto_map" in stored and not self.trust_remote_code:
            raise DissonanceError(
                f"{self.name} requires remote Python code, which has not been run. If you trust its "
                "authors, set trust_remote_code = true in a TOML file or in load_model."
            )
        if stored.get("quantization_config"):
            raise DissonanceError(
                f"{self.name} has a quantization_config in its {CONFIG}. Quantized transformers models are "
                "not supported: save it after dequantize(), or export it to ONNX."
            )
        if not has_processor(self._find_directory(has_processor)):
            raise DissonanceError(
                f"{self.name} has no preprocessor_config.json, so its preprocessing is unknown. If "
                "it is a vision model of your own, save its image processor in the same directory."
            )
        config = self.read("AutoConfig")
        for value in self.adapter_head.values():
            if value.ndim == 2 and len(value) != config.num_labels:
                config.num_labels = len(value)  # This resets id2label, which named the base model's classes.
        return config

    @cached_property
    def fingerprint(self) -> str:
        """A hash of its configuration, vocabulary, code and weights."""
        files = {path.name for path in self.directory.iterdir() if path.is_file()}
        metadata_files = [name for name in sorted(files) if name.endswith((*METADATA_SUFFIXES, ".py"))]
        paths = [self.directory / name for name in metadata_files + list_weight_files(self.directory, files)]
        if self.adapter:
            paths += sorted(path for path in self.adapter.iterdir() if path.name.endswith(METADATA_SUFFIXES))
            paths.append(read_adapter_weights(self.adapter)[0])
        return compute_digest([compute_file_digest(path) for path in paths])

    def read(self, auto_class: str) -> Any:
        """Load the configuration, a processor or the tokenizer with the transformers class `auto_class`."""
        import transformers

        if auto_class == "AutoConfig":
            directory = self.config_path.parent
        elif auto_class == "AutoImageProcessor":
            directory = self._find_directory(has_processor)
        elif not has_tokenizer(directory := self._find_directory(has_tokenizer)):
            raise DissonanceError(f"{self.name} has no tokenizer. Save its processor in the same directory.")
        with self._translate_errors():
            loader = getattr(transformers, auto_class)
            return loader.from_pretrained(directory, trust_remote_code=self.trust_remote_code)

    def load_module(self, auto_class: str, optional: str | None = None) -> Any:
        """Its network, with any adapter merged. Missing and unexpected weights are refused.

        The `optional` layer is removed if its weights are missing.
        """
        module, loading, embedded = self._load_base_model(auto_class)
        missing = sorted(loading["missing_keys"])
        if optional and any(key.startswith(f"{optional}.") for key in missing):
            setattr(module, optional, None)
            missing = [key for key in missing if not key.startswith(f"{optional}.")]
        unexpected = sorted(key for key in loading["unexpected_keys"] if not _UNUSED_KEY.search(key))
        if adapter_keys := find_adapter_keys(unexpected):
            embedded = dict.fromkeys(adapter_keys, torch.empty(0))  # `merge_adapter` reports the cause.
        if embedded:
            merge_adapter(module, embedded, self._list_weight_paths()[0], embedded=True)
        if missing := [key for key in missing if not key.endswith(("mask_token", "num_batches_tracked"))]:
            raise DissonanceError(
                f"{self.name} lacks weights that its network needs: {format_list(missing, 4)}."
            )
        if type(module).__name__ not in (self.config.architectures or ()):
            # It was saved with another task's head, such as a pretraining decoder, which is not run.
            layers = {name for name, _ in module.base_model.named_children()}
            prefix = f"{module.base_model_prefix}."
            unexpected = [key for key in unexpected if key.removeprefix(prefix).partition(".")[0] in layers]
        if unexpected:
            raise DissonanceError(
                f"{self.name} contains weights that {type(module).__name__} does not use: "
                f"{format_list(unexpected, 4)}. If they belong to the model, name the function that "
                'builds it: architecture = "train.py:build". Otherwise load it in transformers and save it '
                "again."
            )
        if self.adapter:
            path, weights = read_adapter_weights(self.adapter)
            merge_adapter(module, weights, path)
        return module

    def _load_base_model(self, auto_class: str) -> tuple[Any, dict[str, Any], Weights]:
        """The network, transformers' loading info, and any adapter tensors among the base weights."""
        import transformers

        loader, trust = getattr(transformers, auto_class), {"trust_remote_code": self.trust_remote_code}
        options = {"config": copy.deepcopy(self.config), "dtype": torch.float32, "output_loading_info": True}
        if not self.adapter and not (self.directory / ADAPTER_CONFIG).is_file():
            with self._translate_errors():
                module, loading_info = loader.from_pretrained(self.directory, **trust, **options)
            return module, loading_info, {}
        # Given a directory with an adapter, transformers would not report the base model's missing weights.
        weights = {k: v for path in self._list_weight_paths() for k, v in read_tensors(path).items()}
        weights = {key.removeprefix(PEFT_PREFIX): value for key, value in unwrap_layers(weights).items()}
        embedded = {key: weights.pop(key) for key in find_adapter_keys(weights)}
        if not (embedded or self.adapter):
            raise DissonanceError(f"{self.name} has an {ADAPTER_CONFIG}, but no adapter_model.safetensors.")
        with self._translate_errors():
            with torch.device("meta"):
                model_class = type(loader.from_config(copy.deepcopy(self.config), **trust))
            module, loading = model_class.from_pretrained(
                None, state_dict=weights | self.adapter_head, **options
            )
        # An adapter file holds the same tensors as a state dict that was saved with it.
        return module, loading, {} if self.adapter == self.directory else embedded

    def _list_weight_paths(self) -> list[Path]:
        names = list_weight_files(self.directory, {path.name for path in self.directory.iterdir()})
        return [self.directory / name for name in names]

    def _find_directory(self, has_file: Callable[[Path], bool]) -> Path:
        return self.adapter if self.adapter and has_file(self.adapter) else self.directory

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with suppress_transformers_output():
                yield
        except MemoryError:
            raise
        except ImportError as error:  # transformers names the missing package, such as num2words for SmolVLM.
            raise DissonanceError(f"Cannot load {self.name}: {' '.join(str(error).split())}") from None
        except Exception as error:  # Components and file formats raise different exceptions.
            reason = summarise_error(error)
            raise DissonanceError(
                f"Cannot load {self.name}: {reason}. If its files in {self.directory} are damaged, "
                "replace them."
            ) from None

    def measure_preprocessing(self) -> Preprocessing:
        """Infer the preprocessing from solid colours, since processor configurations vary in format."""
        processor = self.read("AutoImageProcessor")
        colours = [Image.new("RGB", (224, 224), colour) for colour in ("black", "white", "red")]
        with suppress_transformers_output():
            pixels = processor(images=colours, return_tensors="pt")["pixel_values"].double().numpy()
            smaller = processor(images=colours[0].resize((192, 192)), return_tensors="pt")["pixel_values"]
        if pixels.ndim != 4 or pixels.shape[1] != 3:
            raise DissonanceError(
                f"{self.name} has an image processor that splits an image into tiles or patches, which is "
                "not supported. Use a variant of it that has a fixed resolution."
            )
        height, width = pixels.shape[2:]
        black, white, red = pixels[:, :, height // 2, width // 2]
        is_bgr = bool(np.argmax((red - black) / (white - black)) == 2)
        if is_bgr:
            black, white = black[::-1], white[::-1]
        mean, std = -black / (white - black), 1 / (white - black)
        size = (height, width) if smaller.shape[2:] == (height, width) else None
        return Preprocessing(size, _round_values(mean), _round_values(std), is_bgr)


@contextmanager
def suppress_transformers_output() -> Iterator[None]:
    """Suppress transformers' progress bars and warnings, on which users cannot act."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _round_values(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value + 0.0:.6g}") for value in values)
