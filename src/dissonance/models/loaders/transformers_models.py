"""`owner/name` on the hub, or a directory: a classifier, zero-shot, backbone or vision-language model."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import normalize

from dissonance.errors import DissonanceError, format_list
from dissonance.io.cache import open_user_cache
from dissonance.io.files import compute_digest
from dissonance.io.text import read_bytes, read_json
from dissonance.models.devices import enforce_float32
from dissonance.models.heads import LinearHead
from dissonance.models.hub import CONFIG, download_model, has_adapter, is_hub_name
from dissonance.models.loaders import LoadedNetwork, LoadRequest, apply_config
from dissonance.models.network import Network
from dissonance.models.pretrained import Pretrained, suppress_transformers_output
from dissonance.models.pytorch import TorchNetwork, Wrapper, hash_weights
from dissonance.models.questions import Question
from dissonance.models.vision_language import VisionLanguageNetwork

TEMPLATES = ("a photo of a {}.", "a drawing of a {}.", "an image of a {}.")

_TEXT_BATCH_SIZE = 64
_ZERO_SHOT = ("clip", "siglip", "siglip2", "metaclip_2", "chinese_clip", "altclip")
_PRETRAINING = ("Model", "ForPreTraining", "ForMaskedImageModeling")
"""The suffixes of architectures that have a backbone and no task head."""


class FromTransformers(Wrapper):
    """A transformers model that takes `pixel_values`."""

    def __init__(self, model: Any, is_bgr: bool, config_digest: str) -> None:
        """`config_digest` is a hash of its configuration, and of any code that came with it."""
        super().__init__()
        self.model, self.is_bgr, self.config_digest = model, is_bgr, config_digest

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return self.run(batch.flip(1) if self.is_bgr else batch)

    def run(self, pixels: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def compute_fingerprint(self) -> str:
        return compute_digest(type(self).__name__, self.is_bgr, self.config_digest, hash_weights(self.model))


class Classifier(FromTransformers):
    def run(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=pixels, return_dict=True).logits


class Backbone(FromTransformers):
    """The pooled embedding; without one, the class token; without that, the mean of the tokens."""

    def run(self, pixels: torch.Tensor) -> torch.Tensor:
        outputs = self.model(pixel_values=pixels, return_dict=True)
        if outputs.get("pooler_output") is not None:
            return outputs["pooler_output"].flatten(1)
        last = outputs["last_hidden_state"]
        if last.ndim == 4:
            return last.mean((2, 3))
        has_class_token = any(name.endswith("cls_token") for name, _ in self.model.named_parameters())
        return last[:, 0] if has_class_token else last.mean(1)


class ImageTower(FromTransformers):
    """The image's embedding in the space that it shares with text, of length 1."""

    def run(self, pixels: torch.Tensor) -> torch.Tensor:
        embedding = self.model.get_image_features(pixel_values=pixels, return_dict=True).pooler_output
        return nn.functional.normalize(embedding, dim=-1)


@dataclass(frozen=True)
class Templates:
    """Makes a head from class names. The text tower is loaded only for prompts that are not in the cache."""

    pretrained: Pretrained
    templates: tuple[str, ...]

    def apply(self, network: Network, classes: Sequence[str], question: str | None) -> tuple[Network, str]:
        prompts = [[template.replace("{}", name) for template in self.templates] for name in classes]
        training_digest = compute_digest("zero-shot", self.pretrained.fingerprint, prompts)
        head = _get_cached_head(training_digest, lambda: self._compute_head(prompts))
        quoted = ", ".join(f"“{template}”" for template in self.templates)
        return head.attach_to(network, training_digest), (
            f"chose among {len(classes):,} classes ({format_list(classes, 20)}) zero-shot, with the "
            f"{'prompts' if len(self.templates) > 1 else 'prompt'} {quoted}"
        )

    @torch.no_grad()
    def _compute_head(self, prompts: list[list[str]]) -> LinearHead:
        """Each class's direction is the mean of its prompts' embeddings (Radford et al. 2021)."""
        model = self.pretrained.load_module("AutoModel")
        embeddings = self._embed(model, [prompt for class_prompts in prompts for prompt in class_prompts])
        directions = normalize(embeddings.unflatten(0, (len(prompts), -1)).mean(1), dim=-1)
        bias = float(getattr(model, "logit_bias", 0))
        return LinearHead((directions * model.logit_scale.exp()).numpy(), np.full(len(prompts), bias))

    def _embed(self, model: Any, texts: list[str]) -> torch.Tensor:
        tokenizer = self.pretrained.read("AutoTokenizer")
        options = {"padding": "longest", "max_length": model.config.text_config.max_position_embeddings}
        if "siglip" in model.config.model_type:  # It was trained on lower case, and reads its last position.
            options["padding"], texts = "max_length", [text.lower() for text in texts]
        rows = []
        with suppress_transformers_output(), enforce_float32():
            for start in range(0, len(texts), _TEXT_BATCH_SIZE):
                tokens = tokenizer(
                    texts[start : start + _TEXT_BATCH_SIZE], truncation=True, return_tensors="pt", **options
                )
                rows.append(model.get_text_features(**tokens, return_dict=True).pooler_output)
        return normalize(torch.cat(rows), dim=-1)


def _get_cached_head(training_digest: str, create: Callable[[], LinearHead]) -> LinearHead:
    cache, name = open_user_cache("heads"), f"{training_digest}.npz"
    if stored := cache.read(name, lambda content: LinearHead(**np.load(io.BytesIO(content)))):
        return stored
    head, buffer = create(), io.BytesIO()
    np.savez(buffer, weight=head.weight, bias=head.bias)
    cache.write(name, buffer.getvalue())
    return head


def can_load(request: LoadRequest) -> bool:
    name, config = request.architecture, request.directory / request.architecture / CONFIG
    if name and config.is_file():
        return b'"model_type"' in read_bytes(config) or b'"pretrained_cfg"' not in read_bytes(config)
    return is_hub_name(name) and not name.startswith("timm/")


def load(request: LoadRequest) -> LoadedNetwork:
    for key in ("arguments", "weights"):
        request.reject_key(key, "a transformers model")
    name, trust_remote_code = request.architecture, bool(request.spec.trust_remote_code)
    directory = (request.directory / name).resolve()
    if not (directory / CONFIG).is_file():
        directory = download_model(
            name,
            trust_remote_code,
            lambda candidate: _select_loader(Pretrained(name, candidate, trust_remote_code)),
        )
    adapter = (request.directory / request.spec.adapter).resolve() if request.spec.adapter else None
    pretrained = Pretrained(
        name, directory, trust_remote_code, adapter or (directory if has_adapter(directory) else None)
    )
    loaded = _select_loader(pretrained)(pretrained, request)
    return replace(loaded, keys=(*loaded.keys, "adapter", "trust_remote_code"))


def _select_loader(pretrained: Pretrained) -> Callable[[Pretrained, LoadRequest], LoadedNetwork]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    config = pretrained.config
    architecture = next(iter(config.architectures or ()), "Model")
    remote_classes = getattr(config, "auto_map", {}) if pretrained.trust_remote_code else {}
    is_classifier = (
        "ForImageClassification" in architecture or "AutoModelForImageClassification" in remote_classes
    )
    if is_classifier or pretrained.adapter_head:
        return _load_classifier
    if config.model_type in _ZERO_SHOT:
        return _load_zero_shot
    if (
        config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        or "AutoModelForImageTextToText" in remote_classes
    ):
        return _load_vision_language
    if architecture.endswith(_PRETRAINING) and not hasattr(config, "text_config"):
        return _load_backbone
    raise DissonanceError(
        f"{pretrained.name} is a {architecture}. Only image classifiers, backbones, zero-shot models such "
        "as CLIP and SigLIP, and vision-language models can be compared with people."
    )


def _load_classifier(pretrained: Pretrained, request: LoadRequest) -> LoadedNetwork:
    module = pretrained.load_module("AutoModelForImageClassification")
    return apply_config(
        _wrap_module(Classifier, module, pretrained, request), module.config.to_dict(), request
    )


def _load_backbone(pretrained: Pretrained, request: LoadRequest) -> LoadedNetwork:
    module = pretrained.load_module("AutoModel", optional="pooler")
    if hasattr(module.config, "mask_ratio"):  # A masked autoencoder would drop most patches at random.
        module.config.mask_ratio = 0.0
    return replace(_wrap_module(Backbone, module, pretrained, request), headless=True)


def _load_zero_shot(pretrained: Pretrained, request: LoadRequest) -> LoadedNetwork:
    module = pretrained.load_module("AutoModel")
    del module.text_model
    return replace(
        _wrap_module(ImageTower, module, pretrained, request),
        headless=True,
        prompts=Templates(pretrained, tuple(request.spec.prompts or TEMPLATES)),
        keys=("prompts",),
    )


def _load_vision_language(pretrained: Pretrained, request: LoadRequest) -> LoadedNetwork:
    side = getattr(getattr(pretrained.config, "vision_config", None), "image_size", None)
    network = VisionLanguageNetwork(pretrained, request.resolve_input_size(side or 448), request.device)
    return LoadedNetwork(network, prompts=Question(request.spec.question), keys=("question",))


def _wrap_module(
    wrapper: type[FromTransformers], module: Any, pretrained: Pretrained, request: LoadRequest
) -> LoadedNetwork:
    preprocessing = pretrained.measure_preprocessing()
    config = read_json(pretrained.config_path)
    settings = {key: config[key] for key in sorted(config.keys() - {"_name_or_path", "transformers_version"})}
    code = sorted(pretrained.directory.glob("*.py")) if pretrained.trust_remote_code else []
    config_digest = compute_digest(settings, *map(read_bytes, code))
    return LoadedNetwork(
        TorchNetwork(wrapper(module, preprocessing.is_bgr, config_digest), request.device),
        input_size=preprocessing.size or config.get("image_size") or LoadedNetwork.input_size,
        mean=preprocessing.mean,
        std=preprocessing.std,
        recorded_keys=("input_size", "mean", "std") if preprocessing.size else ("mean", "std"),
        outputs="logits",
    )
