"""peft adapters give peft's own logits, in each layout that they are saved in."""

import copy
import json
import shutil

import numpy as np
import peft
import pytest
import timm
import torch
import transformers as tf
from networks import create_convnet
from safetensors.torch import load_file, save_file
from tiny_transformers import CLASSES, SIDE, SQUARE, create_random_image

import dissonance as dn

IMAGE = create_random_image(0)
PIXELS = torch.tensor(IMAGE / 127.5 - 1, dtype=torch.float32).permute(2, 0, 1)[None]
PREPROCESSING = {"input_size": SIDE, "mean": 0.5, "std": 0.5}
ATTENTION = ["q_proj", "v_proj"]


def create_peft_model(base, config_class=peft.LoraConfig, **options):
    """Simulate fine-tuning by adding noise to the trainable parameters."""
    torch.manual_seed(1)
    model = peft.get_peft_model(base, config_class(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model.eval()


def create_vit_adapter(directory, **options):
    base = tf.AutoModelForImageClassification.from_pretrained(directory)
    defaults = {"r": 2, "lora_alpha": 7, "target_modules": ATTENTION, "modules_to_save": ["classifier"]}
    return create_peft_model(base, **defaults | options)


def assert_same_logits(model, reference):
    with torch.no_grad():
        output = reference(PIXELS)
    np.testing.assert_allclose(model.logits([IMAGE]), getattr(output, "logits", output), atol=1e-4)


@pytest.fixture
def base_directory(tiny, tmp_path):
    return shutil.copytree(tiny("vit")[0], tmp_path / "base")


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"use_rslora": True, "bias": "all"}, {"init_lora_weights": "pissa"}]
)
@pytest.mark.parametrize("destination", ["adapter", "base"])
def test_adapter_directory_matches_peft(base_directory, tmp_path, destination, options):
    reference = create_vit_adapter(base_directory, **options)
    base_fingerprint = dn.load_model(base_directory).fingerprint
    reference.save_pretrained(tmp_path / destination)
    model = dn.load_model(tmp_path / destination)
    assert_same_logits(model, reference)
    assert model.classes.names == CLASSES
    assert model.fingerprint != base_fingerprint


def test_adapter_with_the_layer_names_of_transformers_4(base_directory, tmp_path):
    reference = create_vit_adapter(base_directory)
    reference.save_pretrained(directory := tmp_path / "adapter")
    weights = {
        key.replace("vit.layers", "vit.encoder.layer")
        .replace("q_proj", "attention.query")
        .replace("v_proj", "attention.value"): value.clone()
        for key, value in load_file(directory / "adapter_model.safetensors").items()
    }
    save_file(weights, directory / "adapter_model.safetensors")
    config = json.loads((directory / "adapter_config.json").read_text())
    (directory / "adapter_config.json").write_text(
        json.dumps(config | {"target_modules": ["query", "value"]})
    )
    assert_same_logits(dn.load_model(directory), reference)


@pytest.mark.parametrize("kind", ["vit", "dino"])
def test_adapter_with_a_new_classifier(tiny, tmp_path, kind):
    base = tf.ViTForImageClassification.from_pretrained(
        tiny(kind)[0], num_labels=5, ignore_mismatched_sizes=True
    )
    reference = create_peft_model(base, target_modules=ATTENTION, modules_to_save=["classifier"])
    reference.save_pretrained(tmp_path)
    model = dn.load_model(tmp_path / "adapter_model.safetensors")
    assert_same_logits(model, reference)
    assert model.assumed == ("classes",)
    base.config.id2label = dict(enumerate("abcde"))
    base.config.save_pretrained(tmp_path)
    tf.ViTImageProcessor(size=SQUARE, image_mean=[0.25] * 3).save_pretrained(tmp_path)
    model = dn.load_model(tmp_path)
    assert (model.classes.names, model.mean) == (list("abcde"), (0.25,) * 3)


def test_adapter_on_a_zero_shot_model_changes_both_towers(tiny, tmp_path):
    directory, _, *processors = tiny("clip")
    reference = create_peft_model(tf.CLIPModel.from_pretrained(directory), target_modules=ATTENTION)
    reference.save_pretrained(tmp_path / "adapter")
    for part in (reference.merge_and_unload(), *processors):
        part.save_pretrained(tmp_path / "merged")
    sources = (tmp_path / "adapter", tmp_path / "merged", directory)
    adapted, merged, base = (dn.load_model(source, classes=CLASSES).logits([IMAGE]) for source in sources)
    np.testing.assert_allclose(adapted, merged, atol=1e-4)
    assert not np.allclose(adapted, base, atol=0.01)


def test_unmerged_tensors_in_a_transformers_directory(base_directory):
    reference = create_vit_adapter(base_directory)
    weights = {key: value.clone() for key, value in reference.base_model.model.state_dict().items()}
    save_file(weights, base_directory / "model.safetensors")
    with pytest.raises(dn.DissonanceError, match=r"lora_A.*lora_alpha.*adapter_config\.json"):
        dn.load_model(base_directory)
    reference.peft_config["default"].save_pretrained(base_directory)
    assert_same_logits(dn.load_model(base_directory), reference)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_unmerged_tensors_in_a_checkpoint(tmp_path, options):
    base = timm.create_model("test_vit", num_classes=4, img_size=SIDE)
    targets = ["qkv", "attn.proj", "fc1", "fc2"]
    reference = create_peft_model(
        base, lora_alpha=3, target_modules=targets, modules_to_save=["head"], **options
    )
    torch.save({"state_dict": reference.state_dict()}, path := tmp_path / "best.pt")
    with pytest.raises(dn.DissonanceError, match=r"lora_A.*lora_alpha.*adapter_config\.json"):
        dn.load_model(path, architecture="test_vit", **PREPROCESSING)
    reference.peft_config["default"].save_pretrained(tmp_path)
    assert_same_logits(dn.load_model(path, architecture="test_vit", **PREPROCESSING), reference)


@pytest.mark.parametrize("config_class", [peft.LoraConfig, peft.LoHaConfig])
def test_adapter_on_a_module(tmp_path, config_class):
    reference = create_peft_model(
        create_convnet(5), config_class, target_modules=["0", "3"], modules_to_save=["9"]
    )
    reference.save_pretrained(tmp_path)
    assert_same_logits(dn.load_model(create_convnet(5), adapter=tmp_path, **PREPROCESSING), reference)
    with pytest.raises(dn.DissonanceError, match=r"base_model_name_or_path = None.*`architecture`"):
        dn.load_model(tmp_path)


def test_peft_model_object(base_directory):
    reference = create_vit_adapter(base_directory)
    state = copy.deepcopy(reference.state_dict())
    model = dn.load_model(reference, **PREPROCESSING)
    assert_same_logits(model, reference)
    torch.testing.assert_close(reference.state_dict(), state)


@pytest.mark.parametrize("change", ["missing", "unexpected", "no weights", "no config", "function as base"])
def test_incomplete_adapter_is_rejected(base_directory, tmp_path, change):
    directory = tmp_path / "adapter" if change == "function as base" else base_directory
    create_vit_adapter(base_directory).save_pretrained(directory)
    path, config_path = directory / "adapter_model.safetensors", directory / "adapter_config.json"
    weights = {key: value.clone() for key, value in load_file(path).items()}
    if change == "missing":
        save_file({key: value for key, value in weights.items() if "0.attention.q_proj" not in key}, path)
    elif change == "unexpected":
        save_file(weights | {"base_model.model.vit.extra.lora_A.weight": torch.ones(2, 2)}, path)
    elif change == "function as base":
        config = json.loads(config_path.read_text()) | {"base_model_name_or_path": "networks:create_convnet"}
        config_path.write_text(json.dumps(config))
    else:
        (path if change == "no weights" else config_path).unlink()
    with pytest.raises(dn.DissonanceError, match="adapter"):
        dn.load_model(directory)
