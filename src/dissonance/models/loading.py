"""`load_model`: find the loader for a source, merge any peft adapter, and probe the network."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from dissonance.errors import DissonanceError, format_list, warn
from dissonance.io.files import PathLike
from dissonance.io.text import read_json
from dissonance.models.checkpoints import read_adapter_weights
from dissonance.models.devices import preserve_random_state
from dissonance.models.hub import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    has_adapter,
    has_base_weights,
    is_hub_name,
)
from dissonance.models.loaders import (
    LoadedNetwork,
    Loader,
    LoadRequest,
    hosted,
    modules,
    onnx_files,
    timm_models,
    transformers_models,
)
from dissonance.models.model import Model
from dissonance.models.probing import Channels, create_model, create_respondent_model, read_requested_classes
from dissonance.models.pytorch import TorchNetwork
from dissonance.models.questions import Respondent
from dissonance.models.spec import LOADER_SPECIFIC_KEYS, ModelSpec, resolve_spec
from dissonance.models.weights import PEFT_PREFIX, merge_adapter, resize_heads

ModelSource = Model | torch.nn.Module | PathLike

LOADERS: list[Loader] = [modules, hosted, onnx_files, transformers_models, timm_models]
"""The first that accepts a request loads it. timm's accepts every request, so it must be last."""


@preserve_random_state()
def load_model(
    source: ModelSource,
    *,
    name: str | None = None,
    architecture: str | None = None,
    arguments: Mapping[str, object] | None = None,
    weights: PathLike | None = None,
    part: str | None = None,
    adapter: PathLike | None = None,
    classes: Sequence[str] | PathLike | None = None,
    input_size: int | tuple[int, int] | None = None,
    crop_pct: float | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
    output: str | int | None = None,
    outputs: Literal["logits", "probabilities"] | None = None,
    multi_label: bool | None = None,
    accuracy: float | None = None,
    examples: PathLike | None = None,
    prompts: Sequence[str] | None = None,
    question: str | None = None,
    key_variable: str | None = None,
    concurrency: int | None = None,
    trust_remote_code: bool | None = None,
    device: str | None = None,
) -> Model:
    """Load a vision model, ready for any lens.

    The options are the keys of a model's TOML file, and override it.

    Parameters
    ----------
    source : str, path, torch.nn.Module or Model
        A timm name, a transformers model's name on the hub, a model's or a peft adapter's directory,
        ``"MODEL@ADDRESS"`` for a hosted model, a TOML file, a checkpoint, an ONNX file, ``"module:function"``
        or a module. A module is copied, never altered.
        A `Model` is returned as it is, or copied to `device`.
    name : str, optional
        Its name in reports and results. By default, the name that it was asked for by, or the file's.
    architecture : str, optional
        For a checkpoint: a timm name, or ``"module:function"``.
    arguments : dict, optional
        Keyword arguments for that function, for ``timm.create_model``, or for each request to a hosted model.
    weights : path, optional
        A safetensors file, or a PyTorch checkpoint with a state dict.
    part : str, optional
        Where the network is in a file that holds more, such as ``"state_dict.student"``.
    adapter : path, optional
        The directory of a peft adapter, such as LoRA, to merge into the network.
    classes : list of str or path, optional
        Class names in output order, or a file of them. By default, ImageNet's for 1,000 outputs. A zero-shot
        or vision-language model chooses among these, or by default among each task's.
    input_size : int or (int, int), optional
        Height and width in pixels. Required unless the model's files state it.
    crop_pct : float, optional
        As in timm: the model sees a centre crop with this share of the image's shorter side, from 0.1 to 1.
        By default it sees the whole image.
    mean, std : float or three floats, optional
        The normalisation, for RGB from 0 to 1. Required unless the model's files state it.
    output : str or int, optional
        The name or position of the class scores, if the network returns several outputs.
    outputs : {"logits", "probabilities"}, optional
        What the class scores are. By default, probabilities if they come from a softmax or a sigmoid.
    multi_label : bool, optional
        Whether each logit is for a sigmoid of its own. A network that ends in sigmoids is recognised.
    accuracy : float, optional
        Top-1 accuracy on your own test set, from 0 to 1, to plot against agreement.
    examples : path, optional
        For a backbone: a directory with a directory of images for each class, to fit a logistic head to.
    prompts : list of str, optional
        For a zero-shot model: templates such as ``"a photo of a {}."``, whose embeddings are averaged.
    question : str, optional
        What a vision-language model is asked. The options are listed after it.
    key_variable : str, optional
        The environment variable that holds a hosted model's key. By default, ``DISSONANCE_API_KEY``.
    concurrency : int, optional
        How many requests a hosted model gets at once, from 1 to 64. By default, 4.
    trust_remote_code : bool, optional
        Whether to run Python code that comes with a transformers model. By default, such a model is refused.
    device : str, optional
        A PyTorch device. By default CUDA, then Apple's GPU, then the CPU.

    Returns
    -------
    Model

    Raises
    ------
    DissonanceError
        If it cannot be loaded, or could be loaded in several ways. The message names the option to give.

    Warns
    -----
    DissonanceWarning
        If your own weights have 1,000 outputs and no `classes`, so that ImageNet's are used.

    Examples
    --------
    >>> model = dn.load_model("resnet18.a1_in1k")
    >>> from torch import nn
    >>> network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 2))
    >>> dn.load_model(network, classes=["cat", "dog"], input_size=8, mean=0.5, std=0.5, device="cpu")
    <Model Sequential: 2 classes, input (8, 8), on cpu>
    """
    options = {key: value for key, value in locals().items() if key in ModelSpec.model_fields}
    if isinstance(source, Model):
        if keys := [f"`{key}`" for key, value in options.items() if value is not None]:
            raise DissonanceError(
                f"{source.name} is already loaded. Pass {format_list(keys)} when loading it."
            )
        if not source.network.has_cheap_passes(source.input_size):  # Only exports and local games go stale.
            source.network.detect_changes(source.input_size)
        network = source.network.to_device(device) if device else source.network
        return source if network is source.network else replace(source, network=network)
    if not isinstance(source, str | os.PathLike | torch.nn.Module):
        raise DissonanceError(
            f"`source` must be a name, a file or an nn.Module, not a {type(source).__name__}."
        )
    module = source if isinstance(source, torch.nn.Module) else None
    spec, directory = resolve_spec(
        None if isinstance(source, torch.nn.Module) else os.fspath(source), options
    )
    request = resolve_adapter(LoadRequest(spec, directory, device, module))
    if not spec.weights:
        request.reject_key("part", "a model without a `weights` file")
    loader = next(loader for loader in LOADERS if loader.can_load(request))
    loaded = apply_adapter(loader.load(request), request)
    for key in LOADER_SPECIFIC_KEYS:
        if key not in loaded.keys:
            request.reject_key(key, "this kind of model")
    requested_classes = read_requested_classes(request)
    if isinstance(loaded.network, Respondent):
        model = create_respondent_model(loaded.network, loaded, request)
    else:
        model = create_model(loaded, request, None if loaded.prompts or spec.examples else requested_classes)
    if spec.examples:
        for key in ("classes", "prompts"):
            request.reject_key(key, "a head that is fitted to `examples`, whose directories name its classes")
        model = model.with_examples(directory / spec.examples)
    elif requested_classes and model.takes_classes:
        model = model.with_classes(requested_classes)
    for notice in model.doubts:
        warn(notice)
    return model


def load_models(sources: ModelSource | Sequence[ModelSource], device: str | None = None) -> list[Model]:
    """Load one source or several. The models' names must be distinct."""
    if isinstance(sources, str) or not isinstance(sources, Sequence):
        sources = [sources]
    models = [load_model(source, device=device) for source in sources]
    names = [model.name for model in models]
    if len(set(names)) < len(names):
        raise DissonanceError(
            f"Two models are named {max(names, key=names.count)!r}. Give each a `name` in its TOML file."
        )
    return models


def resolve_adapter(request: LoadRequest) -> LoadRequest:
    """The request with any adapter in `spec.adapter`, and its base model in `spec.architecture`."""
    spec, source = request.spec, request.architecture.removeprefix("local-dir:")
    adapter, weights, architecture = spec.adapter, spec.weights, spec.architecture
    if not adapter and weights and weights.name in ADAPTER_WEIGHTS:
        adapter, weights = weights.parent, None
    elif not adapter and source and has_adapter(request.directory / source):
        adapter = Path(source)
        architecture = architecture if has_base_weights(request.directory / source) else None
    if adapter is None:
        return request
    if not (architecture or weights or request.module is not None):
        architecture = _read_base_model(request.directory / adapter)
    update = {"adapter": adapter, "weights": weights, "architecture": architecture}
    return replace(request, spec=spec.model_copy(update=update))


def apply_adapter(loaded: LoadedNetwork, request: LoadRequest) -> LoadedNetwork:
    """Merge `spec.adapter` into a PyTorch network whose loader has not done so."""
    module = loaded.network.module
    if not request.spec.adapter or "adapter" in loaded.keys or module is None:
        return loaded
    path, weights = read_adapter_weights(request.directory / request.spec.adapter)
    resize_heads(module, {key.removeprefix(PEFT_PREFIX): value for key, value in weights.items()})
    merge_adapter(module, weights, path)
    # Fine-tuning may have used other preprocessing, so `recorded_keys` is cleared.
    return replace(loaded, network=TorchNetwork(module, request.device), recorded_keys=(), keys=("adapter",))


def _read_base_model(directory: Path) -> str:
    config = read_json(directory / ADAPTER_CONFIG)
    base_model = config.get("base_model_name_or_path") if isinstance(config, dict) else None
    if isinstance(base_model, str) and base_model:
        if (Path(base_model) / CONFIG).is_file() and ":" not in Path(base_model).name:
            return str(Path(base_model).resolve())
        # Only a hub name is accepted, since `module:function` in a downloaded file would run code.
        name = f"{base_model}@{config['revision']}" if config.get("revision") else base_model
        if is_hub_name(name):
            return name
    raise DissonanceError(
        f"The adapter in {directory} has base_model_name_or_path = {base_model!r}, which is neither a "
        "directory nor a hub name. Name the base model as `architecture`, and this directory as `adapter`."
    )
