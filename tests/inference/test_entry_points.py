"""The entry points agree with plain PyTorch, and share one cache and one precision policy."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import make_grid_segments
from networks import IMAGENET_NORMALIZATION, compute_reference_logits, create_convnet, create_photo
from PIL import Image
from torch import nn

import dissonance as dn
from dissonance import inference
from dissonance.inference import AttributionJob, AttributionOptions, LazyImage, RevealJob, engines

PIXELS = [create_photo(seed) for seed in range(70)]
IMAGES = [LazyImage.from_array(pixels) for pixels in PIXELS]
SEGMENTS = make_grid_segments(2, 2, 16)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DISSONANCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(engines, "export_graph", lambda *arguments: None)
    return tmp_path / "cache" / "dissonance-results"


def create_network(sign=1):
    """Its logits are centred, so that every class is predicted for some of `PIXELS`."""
    network = create_convnet().eval()
    network[-1].weight.data *= sign
    logits = np.vstack([compute_reference_logits(network, pixels) for pixels in PIXELS[:10]])
    network[-1].bias.data -= torch.tensor(logits.mean(axis=0))
    return network


def load(network):
    return dn.load_model(network, input_size=32, device="cpu", **IMAGENET_NORMALIZATION)


def create_recorded_images(read_indices):
    return [
        LazyImage(lambda index=index: read_indices.append(index) or PIXELS[index], checksum=f"image {index}")
        for index in range(len(PIXELS))
    ]


@pytest.mark.parametrize("groups", [None, [[2], [1], [0]]])
def test_cached_predictions_follow_the_weights_and_the_groups(groups):
    for sign in (1, -1, 1):
        network = create_network(sign)
        top_classes = np.array([compute_reference_logits(network, pixels).argmax() for pixels in PIXELS[:20]])
        assert len(set(top_classes)) > 1
        inference.predict_classes(load(network), IMAGES[:20])
        choices = inference.predict_classes(load(network), IMAGES[:20], groups).choices
        assert choices.tolist() == (2 - top_classes if groups else top_classes).tolist()


def test_an_interrupted_run_resumes_and_a_repeat_reads_no_pixels(cache_directory):
    network, read_indices = create_convnet(), []
    images = create_recorded_images(read_indices)
    expected = np.vstack([compute_reference_logits(network[:-1], pixels) for pixels in PIXELS])

    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        inference.compute_embeddings(load(network), images, progress=interrupt)
    np.testing.assert_allclose(inference.compute_embeddings(load(network), images), expected, atol=1e-6)
    subset = inference.compute_embeddings(load(network), images[::-3])
    np.testing.assert_allclose(subset, expected[::-3], atol=1e-6)
    assert read_indices == list(range(70))
    min(cache_directory.iterdir(), key=lambda path: path.stat().st_size).write_bytes(b"corrupt")
    np.testing.assert_allclose(inference.compute_embeddings(load(network), images), expected, atol=1e-6)
    assert read_indices[70:] == list(range(64, 70))


def test_a_file_is_keyed_by_its_content(tmp_path):
    model, path = load(create_convnet()), tmp_path / "image.png"
    for pixels in PIXELS[:2]:
        Image.fromarray(pixels).save(path)
        image, expected = LazyImage.from_file(path), compute_reference_logits(create_convnet()[:-1], pixels)
        np.testing.assert_allclose(inference.compute_embeddings(model, [image]), expected, atol=1e-6)
        rows = inference.compute_embeddings(model, [replace(image, read=None)] * 2)
        np.testing.assert_allclose(rows, expected.repeat(2, axis=0), atol=1e-6)
    path.unlink()
    with pytest.raises(dn.DissonanceError, match=r"image\.png"):
        inference.compute_embeddings(model, [image])


def test_no_images_give_no_results():
    model = load(create_convnet())
    assert inference.predict_classes(model, []).choices.shape == (0,)
    assert inference.compute_embeddings(model, []).shape == (0, 0)


def test_attributions_are_cached_by_target_fill_and_options():
    model, read_indices = load(create_network()), []
    job = AttributionJob(create_recorded_images(read_indices)[0], LazyImage.from_array(SEGMENTS))
    cases = [
        (None, "black", "logit"),
        ([1], "black", "logit"),
        ([1], "white", "logit"),
        ([1], "white", "probability"),
    ]
    for target, fill, value in cases * 2:
        jobs = {"key": replace(job, target=target, fill=fill)}
        result = dict(inference.compute_attributions(model, jobs, AttributionOptions(value=value)))["key"]
        expected = dn.explain(model, PIXELS[0], SEGMENTS, target and target[0], fill=fill, value=value)
        np.testing.assert_equal(vars(result), {name: getattr(expected, name) for name in vars(result)})
    assert len(read_indices) == len(cases)


def test_reveal_curves_have_the_logits_of_each_step_until_the_stop_condition():
    network, order = create_network(), [2, 0, 3, 1]
    steps = [PIXELS[0] * np.isin(SEGMENTS, order[:count])[..., None] for count in range(1, 5)]
    expected = np.vstack([compute_reference_logits(network, pixels) for pixels in steps])
    job = RevealJob(IMAGES[0], LazyImage.from_array(SEGMENTS), {"order": order}, fill="black")
    jobs = {
        None: job,
        3: replace(job, stop=lambda model, logits: np.abs(logits - expected[2]).max(axis=1) < 1e-6),
    }
    curves = dict(inference.compute_reveal_curves(load(network), jobs))
    for stop_count in jobs:
        assert curves[stop_count]["order"].stop_count == stop_count
        np.testing.assert_allclose(curves[stop_count]["order"].logits, expected[:stop_count], atol=1e-6)
    jobs = {0: replace(job, orders={"order": order, "same": order}, counts=[0, 2, 4])}
    expected = np.vstack([compute_reference_logits(network, 0 * PIXELS[0]), expected[1::2]])
    for curve in dict(inference.compute_reveal_curves(load(network), jobs))[0].values():
        np.testing.assert_allclose(curve.logits, expected, atol=1e-6)


ROUTES = {
    "classify": lambda model, **options: model.classify(PIXELS, **options),
    "predict_classes": lambda model, **options: inference.predict_classes(model, IMAGES, **options),
    "explain": lambda model, **options: dn.explain(
        model, PIXELS[0], make_grid_segments(8, 4, 4).repeat(2, 1), 0, budget=64, **options
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_half_precision_false_reaches_every_route(route, monkeypatch):
    """The GPU's autocast engine runs on the CPU here."""
    precisions, forward = set(), engines.TorchEngine._forward
    monkeypatch.setattr(engines, "_EXPORT_COST", 0)
    monkeypatch.setattr(engines, "_supports_autocast", lambda device: True)
    monkeypatch.setattr(
        engines.TorchEngine,
        "_forward",
        lambda self, *inputs: precisions.add(self.half) or forward(self, *inputs),
    )
    model = load(create_convnet())
    model.logits(PIXELS[:2]), inference.compute_embeddings(model, IMAGES[:2])
    ROUTES[route](model, half_precision=False)
    assert precisions == {False}
    ROUTES[route](model, half_precision=True)
    assert precisions == {False, True}


def test_views_of_one_type_have_separate_engines():
    class Scaled(nn.Module):
        def __init__(self, module, factor):
            super().__init__()
            self.module, self.factor = module, factor

        def forward(self, batch):
            return (self.module(batch) * self.factor,)

    model = load(create_convnet())
    for factor in (2, 3):
        (outputs,) = model.outputs(PIXELS[:1], view=Scaled(model.module, factor))
        np.testing.assert_allclose(
            outputs, factor * compute_reference_logits(create_convnet(), PIXELS[0]), atol=1e-6
        )


def test_engines_do_not_keep_a_network_alive():
    model = load(create_convnet())
    inference.compute_embeddings(model, IMAGES[:1]), dn.explain(model, PIXELS[0], SEGMENTS)
    reference = weakref.ref(model.network)
    del model
    gc.collect()
    assert reference() is None
