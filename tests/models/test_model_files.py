"""Whatever a model's files record that changes its results is used, or refused by name."""

import argparse
import json
import pickle
import shutil

import numpy as np
import onnx
import pytest
import timm
import torch
import torchvision
import transformers as tf
from networks import compute_reference_logits, create_convnet, create_photo
from onnx import helper, numpy_helper
from safetensors.torch import load_file, save_file
from scipy.special import softmax
from tiny_transformers import CLASSES, SIDE, SQUARE, VISION, create_random_image

import dissonance as dn
from dissonance.io.classes import load_imagenet_classes

IMAGE = create_photo()
PREPROCESSING = {"input_size": 32, "mean": 0.5, "std": 0.5}
ULTRALYTICS = {
    "author": "Ultralytics",
    "version": "8.3.203",
    "task": "classify",
    "imgsz": [32, 32],
    "names": {0: "oak", 1: "ash", 2: "elm"},
}
"""As its exporter writes them, each value with `str`."""


def write_onnx(path, metadata, class_count=3, **options):
    """A softmax of a linear function of the mean colour, at any input size. Returns the weights."""
    weights = np.random.default_rng(0).normal(0, 3, (3, class_count)).astype(np.float32)
    nodes = [
        helper.make_node("GlobalAveragePool", ["images"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["colour"]),
        helper.make_node("MatMul", ["colour", "weights"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["output0"]),
    ]
    inputs = helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["batch", 3, "height", "width"])
    outputs = helper.make_tensor_value_info("output0", onnx.TensorProto.FLOAT, ["batch", class_count])
    graph = helper.make_graph(
        nodes, "net", [inputs], [outputs], [numpy_helper.from_array(weights, "weights")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path, **options)
    return weights


@pytest.mark.parametrize(
    "options", [{}, {"save_as_external_data": True, "size_threshold": 0, "location": "w"}]
)
def test_ultralytics_export_needs_no_options(tmp_path, options):
    weights = write_onnx(tmp_path / "best.onnx", ULTRALYTICS, **options)
    model = dn.load_model(tmp_path / "best.onnx")
    assert (model.classes.names, model.input_size, model.notices) == (["oak", "ash", "elm"], (32, 32), ())
    expected = softmax(IMAGE.mean((0, 1)) / 255 @ weights)
    for copy in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(copy.probabilities(copy.logits([IMAGE]))[0], expected, atol=1e-5)


def test_missing_external_data_is_named(tmp_path):
    path = tmp_path / "best.onnx"
    write_onnx(path, ULTRALYTICS, save_as_external_data=True, size_threshold=0, location="tensors.data")
    (tmp_path / "tensors.data").unlink()
    with pytest.raises(dn.DissonanceError, match=r"tensors\.data"):
        dn.load_model(path)


def test_ultralytics_imagenet_names_are_recognised(tmp_path):
    names = {index: name.replace(" ", "_") for index, name in enumerate(load_imagenet_classes().names)}
    write_onnx(tmp_path / "n.onnx", ULTRALYTICS | {"names": names}, 1000)
    model = dn.load_model(tmp_path / "n.onnx")
    assert (model.classes, model.notices) == (load_imagenet_classes(), ())


@pytest.mark.parametrize(
    ("metadata", "options", "message"),
    [
        ({}, {"classes": ["ash", "elm", "oak"]}, "output 0 is 'oak', not 'ash'"),
        ({}, {"classes": ["Elm", "birch", "lime"]}, "output 0 is 'oak', not 'Elm'"),
        ({"names": {0: "1", 1: "10", 2: "2"}}, {"classes": ["1", "2", "10"]}, "output 1 is '10', not '2'"),
        ({"task": "detect"}, {}, 'task = "detect"'),
        ({"version": "8.0.20"}, {}, "`mean`, `std`"),
        ({"author": "someone"}, {}, "`mean`, `std`"),
        ({"Image.BitmapPixelFormat": "Bgr8"}, {}, "Bgr8"),
    ],
)
def test_onnx_metadata_conflicts_are_rejected(tmp_path, metadata, options, message):
    write_onnx(tmp_path / "n.onnx", ULTRALYTICS | metadata)
    with pytest.raises(dn.DissonanceError, match=message):
        dn.load_model(tmp_path / "n.onnx", **options)


def test_recorded_classes_can_be_renamed_but_not_reordered(tiny):
    directory = tiny("vit")[0]
    assert dn.load_model(directory, classes=["Katze", "dog", "LKW"]).classes.names[0] == "Katze"
    with pytest.raises(dn.DissonanceError, match="`classes` contradicts"):
        dn.load_model(directory, classes=CLASSES[::-1])


def test_config_beside_an_onnx_export_is_read(tmp_path):
    write_onnx(tmp_path / "model.onnx", {})
    tf.ViTConfig(id2label=dict(enumerate(CLASSES))).save_pretrained(tmp_path)
    assert dn.load_model(tmp_path / "model.onnx", **PREPROCESSING).classes.names == CLASSES


@pytest.mark.parametrize(
    ("kind", "tensor", "config", "message"),
    [
        ("vit", "vit.encoder.layer.0.bottleneck.weight", {}, "does not use.*bottleneck"),
        ("vit", "temperature", {}, "does not use: temperature"),
        ("dinov2", "head.weight", {}, "does not use: head.weight"),
        ("dinov2", "encoder.prompts", {"architectures": ["Dinov2ForPreTraining"]}, "encoder.prompts"),
        ("vit", "classifier.lora_A.weight", {}, "classifier.lora_A"),
        ("vit", "vit.pooler.dense.weight", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("vit", "vit.pooler.dense.weight", {"problem_type": "regression"}, 'problem_type = "regression"'),
        ("vit", "vit.pooler.dense.weight", {}, None),
        ("dinov2", "decoder.weight", {"architectures": ["Dinov2ForPreTraining"]}, None),
    ],
)
def test_unused_contents_of_a_transformers_directory(tiny, tmp_path, kind, tensor, config, message):
    directory = shutil.copytree(tiny(kind)[0], tmp_path / "model")
    weights = {key: value.clone() for key, value in load_file(directory / "model.safetensors").items()}
    save_file(weights | {tensor: torch.ones(2, 2)}, directory / "model.safetensors")
    (directory / "config.json").write_text(
        json.dumps(json.loads((directory / "config.json").read_text()) | config)
    )
    if message:
        with pytest.raises(dn.DissonanceError, match=message):
            dn.load_model(directory)
    else:
        outputs = (next(dn.load_model(source).outputs([IMAGE])) for source in (directory, tiny(kind)[0]))
        np.testing.assert_allclose(*outputs, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [{"do_normalize": False}, {"do_rescale": False}, {"rescale_factor": 1 / 127.5}, {"do_resize": False}],
)
def test_processor_settings_match_transformers(tiny, tmp_path, settings):
    directory, reference, _ = tiny("vit")
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    (processor := tf.ViTImageProcessor(size=SQUARE, **settings)).save_pretrained(tmp_path)
    options = {}
    if "do_resize" in settings:
        with pytest.raises(dn.DissonanceError, match=f"usual values are input_size = {SIDE}"):
            dn.load_model(tmp_path)
        options = {"input_size": SIDE}
    expected = reference(**processor(images=create_random_image(0), return_tensors="pt")).logits
    np.testing.assert_allclose(
        dn.load_model(tmp_path, **options).logits([create_random_image(0)]), expected, atol=1e-4
    )


def test_config_of_a_transformers_module_is_read():
    config = tf.ViTConfig(
        **VISION, id2label=dict(enumerate(CLASSES)), problem_type="multi_label_classification"
    )
    model = dn.load_model(tf.ViTForImageClassification(config), **PREPROCESSING)
    assert (model.classes.names, model.multi_label) == (CLASSES, True)


@pytest.mark.parametrize("source", ["{}", "local-dir:{}", "{}/model.safetensors"])
def test_timm_config_is_read(tmp_path, source):
    network = timm.create_model("test_resnet", num_classes=3, global_pool="max")
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    defaults = {"input_size": [3, 32, 32], "mean": [0.1, 0.2, 0.3], "std": [0.4] * 3, "classifier": "fc"}
    config = {"architecture": "test_resnet", "num_classes": 3, "global_pool": "max", "label_names": CLASSES}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": defaults}))
    model = dn.load_model(source.format(tmp_path))
    assert model.classes.names == CLASSES
    expected = compute_reference_logits(network, IMAGE, (0.1, 0.2, 0.3), 0.4)
    np.testing.assert_allclose(model.logits([IMAGE]), expected, atol=1e-5)


def test_pretrained_timm_model_never_gets_a_random_classifier():
    with pytest.raises(dn.DissonanceError, match=r"num_classes = 5.*random weights"):
        dn.load_model("resnet18.a1_in1k", arguments={"num_classes": 5})


def test_timm_training_script_defaults_are_known(tmp_path):
    network = timm.create_model("test_resnet", num_classes=2)
    arguments = argparse.Namespace(img_size=None, input_size=None, mean=None, std=None)
    torch.save(
        {"arch": "test_resnet", "args": arguments, "state_dict": network.state_dict()}, tmp_path / "w.pt"
    )
    model, expected = (
        dn.load_model(tmp_path / "w.pt"),
        timm.data.resolve_data_config(vars(arguments), model=network),
    )
    assert (model.input_size, model.mean, model.std) == (
        expected["input_size"][1:],
        expected["mean"],
        expected["std"],
    )


def test_torchvision_weights_state_their_preprocessing(monkeypatch):
    state_dict = torchvision.models.shufflenet_v2_x0_5().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: state_dict)
    model = dn.load_model("torchvision.models:shufflenet_v2_x0_5", arguments={"weights": "DEFAULT"})
    assert (model.input_size, model.mean, model.notices) == ((224, 224), (0.485, 0.456, 0.406), ())


@pytest.mark.parametrize("saved", [{"class_to_idx": {"b": 1, "c": 0, "a": 2}}, {"classes": ["c", "b", "a"]}])
def test_class_names_in_a_checkpoint_are_read(tmp_path, saved):
    torch.save(saved | {"state_dict": create_convnet().state_dict()}, tmp_path / "w.pt")
    options = {"architecture": "networks:create_convnet", **PREPROCESSING}
    assert dn.load_model(tmp_path / "w.pt", **options).classes.names == ["c", "b", "a"]
    with pytest.raises(dn.DissonanceError, match="`classes` contradicts"):
        dn.load_model(tmp_path / "w.pt", classes=["a", "b", "c"], **options)


def test_moving_average_in_a_list_is_not_dropped(tmp_path):
    average = {"decay": 0.99, "shadow_params": [value.data for value in create_convnet(seed=1).parameters()]}
    torch.save({"model": create_convnet().state_dict(), "ema": average}, tmp_path / "w.pt")
    options = {"architecture": "networks:create_convnet", **PREPROCESSING}
    with pytest.raises(dn.DissonanceError, match=r'ema\.shadow_params.*part = "model"'):
        dn.load_model(tmp_path / "w.pt", **options)
    logits = dn.load_model(tmp_path / "w.pt", part="model", **options).logits([IMAGE])
    np.testing.assert_allclose(logits, compute_reference_logits(create_convnet(), IMAGE, 0.5, 0.5), atol=1e-5)
