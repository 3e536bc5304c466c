"""Each command that runs a network gives on a CUDA device what it gives on the CPU."""

import numpy as np
import pandas as pd
import pytest
import timm
import tiny_transformers
import torch
from networks import IMAGENET_NORMALIZATION, create_photo
from synthetic_scenes import write_synthetic_dataset

import dissonance as dn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DEVICES = ("cpu", "cuda")
ARCHITECTURES = {"resnet18": {}, "efficientnet_b0": {}, "vit_tiny_patch16_224": {"img_size": 64}}


def on_each_device(architecture):
    torch.manual_seed(0)
    network = timm.create_model(architecture, num_classes=3, **ARCHITECTURES[architecture])
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # Otherwise deep untrained networks ignore their input.
            layer.momentum = 1
            layer.weight.data.fill_(1)
    network.train()(torch.randn(16, 3, 64, 64))
    options = {"name": "net", "input_size": 64, "classes": tiny_transformers.CLASSES}
    return [dn.load_model(network, device=device, **options, **IMAGENET_NORMALIZATION) for device in DEVICES]


def assert_close(on_cpu, on_gpu, share=1e-3):
    assert np.linalg.norm(on_cpu - on_gpu) <= share * np.linalg.norm(on_cpu)


@pytest.fixture
def trials(tmp_path):
    return tiny_transformers.save_class_images(tmp_path / "pictures", 0, per_class=12)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_are_exact_though_the_user_allows_tf32(architecture, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    cpu, gpu = on_each_device(architecture)
    images = [create_photo(seed) for seed in range(20)]
    assert gpu.device.type == "cuda" and gpu.fingerprint == cpu.fingerprint
    assert_close(cpu.logits(images), gpu.logits(images), 1e-4)


@pytest.mark.parametrize("half_precision", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_shapley_values_are_within_their_errors_of_the_cpus(architecture, half_precision):
    image = create_photo(size=(64, 64))
    segments = dn.segment(image, 24)
    cpu, gpu = on_each_device(architecture)
    exact = dn.explain(cpu, image, segments, 0, budget=2048, half_precision=False, seed=1)
    result = dn.explain(gpu, image, segments, 0, budget=512, half_precision=half_precision)
    assert np.linalg.norm(result.values - exact.values) < 2 * np.linalg.norm([result.errors, exact.errors])
    assert result.values.sum() == pytest.approx(exact.values.sum(), abs=1e-3)


def test_the_batch_shrinks_when_memory_runs_out(request):
    model = dn.load_model(
        timm.create_model("resnet18"), input_size=224, device="cuda", **IMAGENET_NORMALIZATION
    )
    image = create_photo(size=(224, 224))
    arguments = model, image, dn.segment(image, 30), 0
    expected = dn.explain(*arguments, budget=600, half_precision=False).values
    torch.cuda.empty_cache()
    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    room = torch.cuda.memory_reserved() + 400e6
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.get_device_properties().total_memory)
    assert_close(expected, dn.explain(*arguments, budget=600, half_precision=False).values, 0.02)


@pytest.mark.parametrize("kind", ["vit", "resnet", "dinov2", "siglip", "clip", "smolvlm"])
def test_judgments_of_transformers_models(kind, trials, tmp_path):
    tiny_transformers.save(kind, tmp_path / kind)
    tiny_transformers.save_class_images(tmp_path / "examples", 1)
    options = {"models": tmp_path / kind, "stimuli": tmp_path / "pictures", "resamples": 100}
    options["examples"] = tmp_path / "examples" if kind == "dinov2" else None
    cpu, gpu = (dn.judgments(trials, device=device, **options).model_trials for device in DEVICES)
    assert gpu["response"].tolist() == cpu["response"].tolist()


def test_a_study_is_explained_and_reported(trials, tmp_path):
    tables = []
    for model in on_each_device("resnet18"):
        study = tmp_path / model.device.type
        dn.init_study(study, tmp_path / "pictures", n_segments=6, correct_by=[model])
        dn.explain_study(study, model, budget=64)
        dn.simulate(study)
        tables.append(dn.analyse_study(study).tables["measures"])
    pd.testing.assert_series_equal(tables[0]["score"], tables[1]["score"], atol=0.02)


@pytest.mark.parametrize("architecture", ["resnet18", "efficientnet_b0"])
def test_concepts_of_a_network_with_batch_norm(architecture, tmp_path):
    write_synthetic_dataset(tmp_path / "scenes", scenes=("forest", "bathroom"), per_scene=3)
    layer = {"resnet18": "layer1", "efficientnet_b0": "blocks.1"}[architecture]
    cpu, gpu = (
        dn.concepts(tmp_path / "scenes", model, layer=layer, cache=tmp_path / model.device.type).tables
        for model in on_each_device(architecture)
    )
    pd.testing.assert_frame_equal(cpu["concepts"], gpu["concepts"], atol=0.02)


def test_the_grid(trials, tmp_path):
    cpu, gpu = (
        dn.knowledge_grid(tmp_path / "pictures", model).tables for model in on_each_device("resnet18")
    )
    pd.testing.assert_frame_equal(cpu["grid_accuracy"], gpu["grid_accuracy"], atol=0.02)


def test_the_causality_network_trains_on_the_gpu_and_runs_anywhere(tmp_path):
    dn.causality_train(tmp_path / "network", generated=600, epochs=1, device="cuda")
    cause, noise = np.random.default_rng(0).normal(size=(2, 300))
    cells = [" ".join(map(str, values)) for values in (cause, cause**3 + noise)]
    pair = pd.DataFrame([["pair", *cells]], columns=["SampleID", "A", "B"])
    cpu, gpu = (
        dn.causality_predict(tmp_path / "network", pair, device=device_name).table for device_name in DEVICES
    )
    pd.testing.assert_frame_equal(cpu, gpu, atol=1e-3)
