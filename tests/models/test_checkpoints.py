"""A checkpoint loads as the network that was trained, or raises an error that names the ambiguity."""

import argparse

import numpy as np
import pytest
import timm
import torch
import torchvision
from networks import IMAGENET_NORMALIZATION, compute_reference_logits, create_convnet, create_photo
from torch import nn

import dissonance as dn
from dissonance.inference import embed_images

IMAGE = create_photo()
STUDENT, TEACHER = create_convnet(seed=1), create_convnet(seed=2)

pytestmark = pytest.mark.filterwarnings("ignore:For .* the usual values were assumed")


@pytest.fixture
def load_checkpoint(tmp_path):
    def save_and_load(saved, architecture="networks:create_convnet", **options):
        torch.save(saved, tmp_path / "w.pt")
        return dn.load_model(
            tmp_path / "w.pt",
            architecture=architecture,
            **IMAGENET_NORMALIZATION | {"input_size": 32} | options,
        )

    return save_and_load


def add_prefix(**networks):
    return nn.ModuleDict(networks).state_dict()


def assert_same_logits(model, network, image=IMAGE):
    expected = compute_reference_logits(network, image, model.mean, model.std)
    np.testing.assert_allclose(model.logits([image]), expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("saved", "student", "teacher"),
    [
        (
            {"state_dict": add_prefix(student=STUDENT, teacher=TEACHER)},
            "state_dict.student",
            "state_dict.teacher",
        ),
        (add_prefix(model=STUDENT, model_ema=TEACHER), "model", "model_ema"),
        (
            {"model": STUDENT.state_dict(), "model_ema": add_prefix(module=TEACHER)},
            "model",
            "model_ema.module",
        ),
        ({"net": STUDENT.state_dict(), "best": {"net": TEACHER.state_dict()}}, "net", "best.net"),
        (STUDENT.state_dict() | add_prefix(ema=TEACHER), "", "ema"),
    ],
)
def test_several_networks_require_part(load_checkpoint, saved, student, teacher):
    with pytest.raises(dn.DissonanceError, match=f'several networks: "{student}", "{teacher}".*part = '):
        load_checkpoint(saved)
    assert_same_logits(load_checkpoint(saved, part=student), STUDENT)
    assert_same_logits(load_checkpoint(saved, part=teacher), TEACHER)
    with pytest.raises(dn.DissonanceError, match=f'no part "pupil".*"{teacher}"'):
        load_checkpoint(saved, part="pupil")


def test_optimiser_state_and_equal_copies_do_not_require_part(load_checkpoint):
    network = create_convnet()
    optimiser = torch.optim.Adam(network.parameters())
    network(torch.ones(2, 3, 32, 32)).sum().backward()
    optimiser.step()
    saved = {"weights": network.state_dict(), "best": network.state_dict(), "loss": torch.tensor(0.1)}
    assert_same_logits(load_checkpoint(saved | {"optimizer": optimiser.state_dict()}), network)
    assert_same_logits(load_checkpoint(torch.optim.swa_utils.AveragedModel(network).state_dict()), network)


@pytest.mark.parametrize("has_separate_state_dicts", [False, True])
def test_a_classifier_beside_a_backbone_is_not_dropped(load_checkpoint, has_separate_state_dicts):
    parts = {"backbone": timm.create_model("test_resnet", num_classes=0), "classifier": nn.Linear(96, 3)}
    saved = (
        {name: part.state_dict() for name, part in parts.items()}
        if has_separate_state_dicts
        else add_prefix(**parts)
    )
    with pytest.raises(dn.DissonanceError, match=r'classifier\.weight.*train\.py:build.*part = "backbone"'):
        load_checkpoint(saved, "test_resnet")
    model = load_checkpoint(saved, "test_resnet", part="backbone")
    assert not model.has_classes
    expected = compute_reference_logits(parts["backbone"], IMAGE, model.mean, model.std)
    np.testing.assert_allclose(embed_images(model, [IMAGE]), expected, atol=1e-5)


def test_a_wrappers_own_normalisation_is_not_dropped(load_checkpoint):
    with pytest.raises(dn.DissonanceError, match="contains mean"):
        load_checkpoint(add_prefix(model=STUDENT) | {"mean": torch.ones(3)})


@pytest.mark.parametrize(
    ("name", "options", "model_arguments"),
    [
        ("test_resnet", {"gp": "max"}, {"global_pool": "max"}),
        ("test_resnet", {"gp": "catavgmax"}, {"global_pool": "catavgmax"}),
        ("test_efficientnet", {"bn_eps": 0.1}, {"bn_eps": 0.1}),
        ("test_resnet", {"model_kwargs": {"act_layer": "gelu"}}, {"act_layer": "gelu"}),
        ("test_vit", {"model_kwargs": {"img_size": 32, "num_heads": 8}}, {"img_size": 32, "num_heads": 8}),
        ("test_resnet", {"model_kwargs": {"checkpoint_path": "missing.pt", "pretrained": True}}, {}),
    ],
)
def test_timms_training_options_are_kept(load_checkpoint, name, options, model_arguments):
    network = timm.create_model(name, num_classes=3, **model_arguments)
    saved = {"arch": name, "args": argparse.Namespace(**options), "state_dict": network.state_dict()}
    assert_same_logits(load_checkpoint(saved, None), network)
    if model_arguments:
        assert_same_logits(load_checkpoint(network.state_dict(), name, arguments=model_arguments), network)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("deit_tiny_distilled_patch16_224", {"depth": 1}), ("levit_128s", {"depth": (1, 1, 1)})],
)
def test_a_transformer_with_two_heads(load_checkpoint, name, arguments):
    network, image = (
        timm.create_model(name, num_classes=3, img_size=64, **arguments),
        create_photo(size=(64, 64)),
    )
    model = load_checkpoint(network.state_dict(), name, arguments=arguments, input_size=64)
    assert_same_logits(model, network, image)
    batch = torch.tensor(model.prepare(image)[None])
    embedding = model.module.forward_head(model.module.forward_features(batch), pre_logits=True)
    np.testing.assert_allclose(embed_images(model, [image]), embedding, atol=1e-3)


def test_googlenet_requires_transform_input_and_no_auxiliary_layers(load_checkpoint):
    network = torchvision.models.googlenet(
        num_classes=3, aux_logits=False, transform_input=True, init_weights=False
    )
    saved, name = network.state_dict(), "torchvision.models:googlenet"
    with pytest.raises(dn.DissonanceError, match="transform_input = true"):
        load_checkpoint(saved, name, arguments={"init_weights": False})
    model = load_checkpoint(saved, name, arguments={"transform_input": True, "init_weights": False})
    assert model.module.transform_input
    assert_same_logits(model, network)


def test_a_torchvision_name_alone_is_not_run_with_random_weights():
    with pytest.raises(dn.DissonanceError, match="random weights"):
        dn.load_model("torchvision.models:shufflenet_v2_x0_5")


def test_a_checkpoint_with_one_channel(load_checkpoint):
    network = timm.create_model("test_resnet", in_chans=1, num_classes=2).eval()
    grey = torch.tensor(IMAGE @ (0.299, 0.587, 0.114) / 255, dtype=torch.float32)[None, None]
    model = load_checkpoint(network.state_dict(), "test_resnet", mean=0.5, std=0.25)
    np.testing.assert_allclose(model.logits([IMAGE]), network((grey - 0.5) / 0.25).detach(), atol=1e-5)
    with pytest.raises(dn.DissonanceError, match="one number each"):
        load_checkpoint(network.state_dict(), "test_resnet", mean=[0.1, 0.2, 0.3])
