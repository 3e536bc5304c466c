import numpy as np
import pytest
import timm
import torch
from captum.attr import NeuronDeconvolution
from hypothesis import given
from hypothesis import strategies as st
from networks import IMAGENET_NORMALIZATION
from torch import nn
from torch.nn import functional

import dissonance as dn
from dissonance.inference import embed_images
from dissonance.lenses.concepts import deconvolution
from dissonance.lenses.concepts.deconvolution import randomize_weights
from dissonance.models.layers import find_layer

pytestmark = pytest.mark.filterwarnings(
    "ignore:Setting backward hooks", "ignore:Input Tensor 0", "ignore:For .*, the usual values were assumed"
)
IMAGE = np.random.default_rng(0).integers(0, 256, (50, 70, 3), dtype=np.uint8)


def load_network(network, size=(32, 40)):
    """With batch norms that are not the identity, some with negative scales."""
    torch.manual_seed(1)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_var.uniform_(0.5, 2)
            for values in (module.running_mean, module.weight, module.bias):
                values.data.normal_(0.3, 0.5)
    return dn.load_model(network, input_size=size, device="cpu", **IMAGENET_NORMALIZATION)


def assert_equals_captum(model, layer, maps):
    actual = dn.deconvolve(model, IMAGE, layer)
    peer = NeuronDeconvolution(model.module, model.module.get_submodule(layer))
    pixels = torch.tensor(model.prepare(IMAGE)[None])
    assert actual.shape[1:] == (3, *model.input_size) and actual[list(maps)].any()
    for k in maps:
        expected = peer.attribute(pixels, lambda a, k=k: a[:, k].square().sum((1, 2)) / 2)[0].detach().numpy()
        np.testing.assert_allclose(actual[k], expected, atol=2e-5 * np.abs(expected).max(), rtol=0)


@pytest.mark.parametrize("layer", ["0", "2", "5", "6", "8"])
def test_a_plain_network_equals_captum(layer):
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(6, 6, 3, padding="same"), nn.BatchNorm2d(6), nn.ReLU(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 6, 3, padding=1, padding_mode="reflect"), nn.ReLU(), nn.Flatten()),
    )
    assert_equals_captum(load_network(network, (40, 40)), layer, range(6))


def test_the_trained_resnet_equals_captum(resnet18):
    assert_equals_captum(resnet18, "layer2", [0, 77, 127])


@pytest.mark.parametrize(
    ("name", "layer"),
    [("resnet18", "layer3"), ("seresnext26t_32x4d", "layer1"), ("densenet121", "features.transition1")],
)
def test_residual_gated_and_dense_networks_equal_captum(name, layer):
    torch.manual_seed(0)
    assert_equals_captum(load_network(timm.create_model(name), (64, 64)), layer, [0, 9, 100])


@given(
    kernel=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    stride=st.sampled_from([1, 2, 3, 4, (1, 2)]),
    padding=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    dilation=st.sampled_from([1, 1, 2]),
    groups=st.sampled_from([1, 1, 3]),
    side=st.integers(16, 19),
    last=st.booleans(),
)
def test_any_convolution_equals_captum(kernel, stride, padding, dilation, groups, side, last):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 3, kernel, stride, padding, dilation, groups), nn.ReLU()]
    layers += [] if last else [nn.Conv2d(3, 3, 1)]
    network = nn.Sequential(*layers, nn.Upsample(8), nn.Flatten())
    assert_equals_captum(load_network(network, (side, side)), str(len(layers)), range(3))


class Residual(nn.Module):
    def __init__(self, make_relu):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = (nn.Conv2d(n, 5, 3, padding=1) for n in (3, 5, 5))
        self.norm, self.out = nn.BatchNorm2d(5), nn.Identity()
        self.first, self.second, self.third = make_relu(), make_relu(), make_relu()

    def forward(self, x):
        x = functional.max_pool2d(self.first(self.a(x)), 2)
        branch = self.b(x)
        y = self.c(self.second(self.norm(branch))) + branch  # The convolution has a use besides its norm.
        y += x
        left, right = y.split([2, 3], dim=1)
        return self.out(self.third(torch.cat([right, left * x.mean()], 1))).mean((2, 3))


REUSED = nn.ReLU(inplace=True)


@pytest.mark.parametrize(
    "make_relu",
    [
        lambda: nn.ReLU(inplace=True),
        lambda: REUSED,
        lambda: functional.relu,
        lambda: torch.relu_,
        lambda: lambda x: x.clamp(min=0),
    ],
)
def test_how_a_relu_is_written_does_not_matter(make_relu):
    plain = load_network(Residual(nn.ReLU))
    assert_equals_captum(plain, "out", range(5))
    np.testing.assert_array_equal(
        dn.deconvolve(load_network(Residual(make_relu)), IMAGE, "out"), dn.deconvolve(plain, IMAGE, "out")
    )


@pytest.mark.parametrize("make_relu", [nn.ReLU, lambda: torch.relu_, lambda: lambda x: x.clamp(min=0)])
def test_a_graph_that_is_not_recognised_falls_back_to_autograd_with_the_same_result(make_relu, monkeypatch):
    model = load_network(Residual(make_relu))
    expected = dn.deconvolve(model, IMAGE, "out")
    monkeypatch.setitem(deconvolution._EPSILON_OF_BATCH_NORM, "NativeBatchNormBackward0", "_saved_elsewhere")
    monkeypatch.setattr(deconvolution.BatchedBackward, "__call__", None)
    with torch.inference_mode():
        actual = dn.deconvolve(model, IMAGE, "out")
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())
    assert_equals_captum(load_network(Residual(nn.ReLU)), "out", range(5))


def test_cudnns_batch_norm_takes_the_batched_path(monkeypatch):
    """With a CPU kernel in cuDNN's place, autograd records the node that it does on a GPU."""
    model = load_network(Residual(nn.ReLU))
    expected = dn.deconvolve(model, IMAGE, "out")

    def run_kernel(*arguments):
        return (*torch.native_batch_norm(*arguments), torch.empty(0, dtype=torch.uint8))

    def run_batch_norm(x, mean, variance, weight, bias, *options):
        return torch.cudnn_batch_norm(x, weight, bias, mean, variance, *options)[0]

    library = torch.library.Library("aten", "IMPL")
    library.impl("cudnn_batch_norm", run_kernel, "CPU")
    monkeypatch.setattr(functional, "batch_norm", run_batch_norm)
    monkeypatch.setattr(deconvolution, "PlainBackward", None)
    assert model.module.norm(torch.ones(1, 5, 2, 2).requires_grad_()).grad_fn.name().startswith("Cudnn")
    np.testing.assert_allclose(dn.deconvolve(model, IMAGE, "out"), expected, atol=1e-6)


def test_the_backward_pass_is_in_full_precision(monkeypatch):
    model, seen, convolve = load_network(Residual(nn.ReLU)), set(), functional.conv2d

    def record_precision(signals, *rest, **options):
        if len(signals) > 1:  # The forward pass has one image.
            seen.add(torch.backends.cudnn.conv.fp32_precision)
        return convolve(signals, *rest, **options)

    monkeypatch.setattr(functional, "conv2d", record_precision)
    dn.deconvolve(model, IMAGE, "out")
    assert seen == {"ieee"} != {torch.backends.cudnn.conv.fp32_precision}


def test_deconvolve_does_not_modify_the_model_and_works_without_gradients():
    model = load_network(Residual(nn.ReLU))
    before, expected = model.logits([IMAGE]), dn.deconvolve(model, IMAGE)
    with torch.inference_mode():
        np.testing.assert_array_equal(dn.deconvolve(model, IMAGE), expected)
    assert not np.allclose(randomize_weights(model, 0).logits([IMAGE]), before)
    assert (
        randomize_weights(model, 0).fingerprint
        == randomize_weights(model, 0).fingerprint
        != randomize_weights(model, 1).fingerprint
    )
    np.testing.assert_array_equal(model.logits([IMAGE]), before)
    assert not any(module._forward_hooks for module in model.module.modules())


def test_an_unknown_layer_raises_an_error_that_lists_valid_layers(resnet18):
    assert (
        find_layer(resnet18).name
        == find_layer(dn.load_model(resnet18.module, input_size=64, **IMAGENET_NORMALIZATION)).name
        == "layer3"
    )
    for wrong in ("layer5", "fc"):
        with pytest.raises(dn.DissonanceError, match="layer1, layer2, layer3, layer4"):
            dn.deconvolve(resnet18, IMAGE, wrong)


def test_a_transformer_has_a_grid_of_tokens_and_no_deconvolution():
    network = timm.create_model("vit_tiny_patch16_224", img_size=(48, 64), depth=3, embed_dim=12)
    model = load_network(network, (48, 64))
    layer = find_layer(model)
    assert (layer.name, layer.shape) == (
        "blocks.1",
        (12, 3, 4),
    )  # Only the class token leaves the last block.
    tokens = torch.arange(13.0).reshape(1, 13, 1)
    assert layer.get_maps(tokens)[0, 0, 1].tolist() == [5, 6, 7, 8]
    with pytest.raises(dn.DissonanceError, match="no ReLU"):
        dn.deconvolve(model, IMAGE)


def test_features_are_timms_pre_logits(resnet18):
    network, pixels = resnet18.module, torch.tensor(resnet18.prepare(IMAGE)[None])
    expected = network.forward_head(network.forward_features(pixels), pre_logits=True)
    np.testing.assert_allclose(embed_images(resnet18, iter([IMAGE] * 3)), expected.expand(3, -1), atol=1e-4)
