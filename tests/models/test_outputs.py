"""A network's inputs and outputs are interpreted correctly, as a module and as an ONNX file."""

import pickle
import warnings

import numpy as np
import pytest
import timm
import torch
from builders import make_grid_segments
from networks import IMAGENET_NORMALIZATION, compute_reference_logits, create_convnet, create_photo
from torch import nn

import dissonance as dn
from dissonance.inference import embed_images
from dissonance.models.loaders import LoadedNetwork
from dissonance.models.loading import LOADERS
from dissonance.models.network import Network

IMAGE, SEGMENTS = create_photo(), make_grid_segments(2, 2, 16)

pytestmark = pytest.mark.filterwarnings("ignore:For .* the usual values were assumed")


class PostprocessedNetwork(nn.Module):
    """A network with a function after it."""

    def __init__(self, function, classes=3):
        super().__init__()
        self.inner, self.function = create_convnet(classes), function

    def forward(self, batch):
        return self.function(self.inner(batch))


@pytest.fixture(params=["module", "onnx"])
def source(request, tmp_path):
    def convert(module, channels=3):
        if request.param == "module":
            return module
        torch.onnx.export(
            module.eval(), (torch.zeros(2, channels, 32, 32),), tmp_path / "n.onnx", verbose=False
        )
        return tmp_path / "n.onnx"

    return convert


def test_several_outputs_are_resolved_by_classes_or_output(source):
    network = source(PostprocessedNetwork(lambda z: (z.repeat(1, 2).cos(), z)))
    with pytest.raises(dn.DissonanceError, match=r"size 6.*size 3.*output = "):
        dn.load_model(network, input_size=32, **IMAGENET_NORMALIZATION)
    expected = dn.explain(
        dn.load_model(create_convnet(), input_size=32, **IMAGENET_NORMALIZATION), IMAGE, SEGMENTS, 1
    ).values
    model = dn.load_model(network, input_size=32, classes=["a", "b", "c"], **IMAGENET_NORMALIZATION)
    np.testing.assert_allclose(dn.explain(model, IMAGE, SEGMENTS, 1).values, expected, atol=1e-6)
    assert (
        dn.load_model(network, input_size=32, output=1, **IMAGENET_NORMALIZATION).fingerprint
        == model.fingerprint
    )


def test_outputs_of_one_size_differ_in_fingerprint_and_survive_pickling(source):
    network = source(PostprocessedNetwork(append_negation))
    first, second = (
        dn.load_model(network, input_size=32, output=i, **IMAGENET_NORMALIZATION) for i in (0, 1)
    )
    assert first.fingerprint != second.fingerprint
    np.testing.assert_allclose(pickle.loads(pickle.dumps(second)).logits([IMAGE]), -first.logits([IMAGE]))


def append_negation(z):
    return z, -z


@pytest.mark.parametrize("postprocess", [lambda z: {"other": -z, "logits": z}, lambda z: (None, z, z.sum())])
def test_logits_are_found_in_a_dict_or_tuple(postprocess):
    model = dn.load_model(PostprocessedNetwork(postprocess), input_size=32, **IMAGENET_NORMALIZATION)
    np.testing.assert_allclose(
        model.logits([IMAGE]), compute_reference_logits(create_convnet(), IMAGE), atol=1e-6
    )


def test_one_sigmoid_can_give_the_first_class(source):
    model = dn.load_model(
        source(PostprocessedNetwork(lambda z: (z - 2).sigmoid().squeeze(1), 1)),
        input_size=32,
        **IMAGENET_NORMALIZATION,
    )
    logit = compute_reference_logits(create_convnet(1), IMAGE)[0, 0] - 2
    np.testing.assert_allclose(model.logits([IMAGE]), [[-logit, logit]], atol=1e-5)
    assert model.logits([IMAGE]).argmax() == 0


def test_an_ambiguous_output_scale_requires_outputs():
    network = PostprocessedNetwork(lambda z: 1 / (1 + (-z).exp()), 1)
    with pytest.raises(dn.DissonanceError, match='outputs = "probabilities"'):
        dn.load_model(network, input_size=32, **IMAGENET_NORMALIZATION)
    model = dn.load_model(network, input_size=32, outputs="probabilities", **IMAGENET_NORMALIZATION)
    assert model.logits([IMAGE])[0, 1] == pytest.approx(
        compute_reference_logits(create_convnet(1), IMAGE)[0, 0], abs=1e-5
    )
    with pytest.raises(dn.DissonanceError, match="outside 0 to 1"):
        dn.load_model(
            PostprocessedNetwork(lambda z: z - 5),
            input_size=32,
            outputs="probabilities",
            **IMAGENET_NORMALIZATION,
        )


class StripeNetwork(nn.Module):
    """Each class looks at one third of the image."""

    def __init__(self, sigmoid):
        super().__init__()
        self.last = nn.Sigmoid() if sigmoid else nn.Identity()

    def forward(self, batch):
        return self.last(8 * batch.unflatten(3, (3, 4)).mean((1, 2, 4)) - 4)


@pytest.mark.parametrize(("sigmoid", "options"), [(True, {}), (False, {"multi_label": True})])
def test_multi_label_classes_are_independent(sigmoid, options, eager_engine):
    model = dn.load_model(StripeNetwork(sigmoid), input_size=12, mean=0, std=1, **options)
    white, thirds = np.full((12, 12, 3), 255, np.uint8), np.arange(12)[None].repeat(12, 0) // 4
    for value, exact in (("probability", np.tanh(2)), ("logit", 8)):
        result = dn.explain(model, white, thirds, 0, value=value, fill="black")
        np.testing.assert_allclose(result.values, [exact, 0, 0], atol=1e-4)


def test_a_single_channel_network_gets_greyscale_input(source):
    network = create_convnet()
    network[0] = nn.Conv2d(1, 8, 5, 2, 2)
    model = dn.load_model(source(network, 1), input_size=32, mean=0, std=1)

    def compute_logits(image):
        grey = torch.tensor(image @ (0.299, 0.587, 0.114) / 255, dtype=torch.float32)
        return network.eval()(grey[None, None]).detach().numpy()[0]

    np.testing.assert_allclose(model.logits([IMAGE])[0], compute_logits(IMAGE), atol=1e-5)
    result, change = (
        dn.explain(model, IMAGE, SEGMENTS, 0, fill="black"),
        compute_logits(IMAGE) - compute_logits(0 * IMAGE),
    )
    assert result.values.sum() == pytest.approx(change[0] - change.mean(), abs=1e-6)
    assert result.engine == "OpenVINO"


@pytest.mark.parametrize(("name", "options"), [("test_vit", {"img_size": 64}), ("test_convnext", {})])
def test_a_headless_model_gives_its_embedding_and_no_classes(name, options):
    image = create_photo(size=(64, 64))
    network = timm.create_model(name, num_classes=0, **options)
    model = dn.load_model(network, input_size=64, mean=0.5, std=0.5)
    expected = compute_reference_logits(network, image, 0.5, 0.5)
    np.testing.assert_allclose(embed_images(model, [image]), expected, atol=1e-5)
    wrapped = dn.load_model(nn.Sequential(network), input_size=64, mean=0.5, std=0.5)
    np.testing.assert_allclose(embed_images(wrapped, [image]), expected, atol=1e-5)
    with pytest.raises(dn.DissonanceError, match="has no classes: it returns an embedding"):
        dn.explain(model, IMAGE, SEGMENTS)
    with pytest.raises(dn.DissonanceError, match="no classification layer"):
        dn.load_model(network, input_size=64, classes=["a", "b"], **IMAGENET_NORMALIZATION)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"`input_size`, `mean`, `std`.*input_size = \[224, 224\], mean = \[0.485"),
        ({"input_size": 32, "mean": 0.5}, r"its `std`\..*usual values are std = \[0.229, 0.224, 0.225\]\."),
        ({"mean": 0, "std": 1}, r"its `input_size`\."),
    ],
)
def test_unknown_preprocessing_is_an_error(options, message):
    with pytest.raises(dn.DissonanceError, match=message):
        dn.load_model(create_convnet(), **options)


def test_imagenet_classes_for_1000_outputs_are_a_warning():
    with pytest.warns(dn.DissonanceWarning, match=r"assumed: ImageNet's classes") as caught:
        model = dn.load_model(create_convnet(1000), input_size=32, **IMAGENET_NORMALIZATION)
    assert model.doubts == tuple(str(warning.message) for warning in caught)
    with warnings.catch_warnings(action="error"):
        assert not dn.load_model(create_convnet(), input_size=32, mean=0, std=1).doubts


class BrightnessNetwork(Network):
    runtime, device = "NumPy", torch.device("cpu")

    def __call__(self, batch):
        return batch.mean(axis=(2, 3))

    def compute_fingerprint(self):
        return "brightness"

    def to_device(self, device):
        return self


class BrightnessLoader:
    def can_load(self, request):
        return request.architecture == "someone/brightness"

    def load(self, request):
        return LoadedNetwork(
            BrightnessNetwork(), input_size=32, mean=0, std=1, recorded_keys=("input_size", "mean", "std")
        )


def test_a_new_kind_of_model_needs_only_a_loader(monkeypatch):
    monkeypatch.setattr("dissonance.models.loading.LOADERS", [BrightnessLoader(), *LOADERS])
    result = dn.explain("someone/brightness", IMAGE, SEGMENTS, 0, fill="black")
    colours = np.array([IMAGE[segment == SEGMENTS].mean(axis=0) / 255 / 4 for segment in range(4)])
    np.testing.assert_allclose(result.values, colours[:, 0] - colours.mean(axis=1), atol=1e-6)
    assert result.engine == "NumPy"
