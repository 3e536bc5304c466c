"""The engine gives PyTorch's outputs and answers, and keeps to itself."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from builders import make_grid_segments
from hypothesis import given
from hypothesis import strategies as st
from networks import IMAGENET_NORMALIZATION, compute_reference_logits, create_convnet, create_photo
from PIL import Image

import dissonance as dn
from dissonance.inference import embed_images, engines
from dissonance.inference.precision import MixedPrecisionClassifier
from dissonance.models import graph
from dissonance.progress import Stream

IMAGES = [create_photo(seed) for seed in range(131)]

AUDIT_SCRIPT = """
import multiprocessing, os, sys

def watch(event, arguments):
    network = event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "urllib.Request")
    reporting = event == "exec" and any(
        name in getattr(arguments[0], "co_filename", "")
        for name in ("openvino_telemetry", os.path.join("tools", "ovc"), os.path.join("onnxruntime", ""))
    )
    if network or reporting:
        print(event, arguments, flush=True)
        os._exit(1)

sys.addaudithook(watch)

def explain():
    import dissonance as dn
    from builders import make_grid_segments
    from networks import create_convnet, create_photo

    model = dn.load_model(create_convnet(), input_size=32, mean=0.5, std=0.5, device="cpu")
    assert dn.explain(model, create_photo(), make_grid_segments(2, 2, 16)).engine == "OpenVINO"
    assert "openvino_telemetry" not in sys.modules, "The user must still be able to import it."

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=explain)
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


def test_a_fresh_process_loads_no_telemetry_opens_no_connection_and_leaves_no_consent_file(tmp_path):
    (script := tmp_path / "watched.py").write_text(AUDIT_SCRIPT)
    (home := tmp_path / "home").mkdir()
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    environment = os.environ | {"HOME": str(home), "LOCALAPPDATA": str(home), "PYTHONPATH": paths}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not [path for path in home.rglob("*") if path.is_file()]


@pytest.fixture
def exports(monkeypatch):
    """The modules exported from now on. Any image at all pays for an export, and any network for bfloat16."""
    export, modules = torch.onnx.export, []
    monkeypatch.setattr(torch.onnx, "export", lambda *a, **o: modules.append(a[0]) or export(*a, **o))
    monkeypatch.setattr(engines, "_EXPORT_COST", 0)
    monkeypatch.setattr(graph, "_MIN_BFLOAT16_WEIGHTS", 0)
    return modules


def load(network):
    return dn.load_model(network, input_size=32, device="cpu", **IMAGENET_NORMALIZATION)


def test_checkpoints_share_an_export_and_keep_their_own_outputs(exports, tmp_path, monkeypatch):
    monkeypatch.setenv("DISSONANCE_CACHE", str(tmp_path))
    monkeypatch.setattr(engines.TorchEngine, "run", None)  # Only the graph can produce outputs.
    for seed in (1, 2):
        network = create_convnet(seed=seed)
        network[1].running_var *= seed
        expected = np.vstack([compute_reference_logits(network, image) for image in IMAGES[:5]])
        model = load(network)
        model.logits(IMAGES[:1])
        np.testing.assert_allclose(model.logits(iter(IMAGES[:5])), expected, atol=1e-5)
    assert len(exports) == 1


def test_features_are_the_heads_input(exports, monkeypatch):
    expected = np.vstack([compute_reference_logits(create_convnet()[:-1], image) for image in IMAGES[:3]])
    model = load(create_convnet())
    embed_images(model, IMAGES[:1])
    monkeypatch.setattr(engines.TorchEngine, "run", None)
    np.testing.assert_allclose(embed_images(model, IMAGES[:3]), expected, atol=1e-5)


def test_a_stream_of_enough_images_runs_in_the_graph_from_its_first(exports, monkeypatch):
    model, done = load(create_convnet()), []
    monkeypatch.setattr(engines, "_EXPORT_COST", 200 * sum(map(torch.numel, model.module.parameters())))
    monkeypatch.setattr(engines.TorchEngine, "run", None)
    stream = Stream(range(200), lambda seed: IMAGES[0], lambda count, total: done.append((count, total)))
    assert len(model.classify(stream)) == 200
    assert done == [(count, 200) for count in range(1, 201)]


def test_a_command_that_loads_a_model_ends_without_a_word_from_pytorch(command, tmp_path):
    Image.fromarray(IMAGES[0]).save(tmp_path / "photo.png")
    done = command("init", tmp_path / "study", tmp_path, "--label-with", tmp_path / "missing.pt")
    assert done.stderr.splitlines()[-1].startswith("Error:")


def test_few_images_are_not_worth_an_export(exports, monkeypatch, tmp_path):
    monkeypatch.setenv("DISSONANCE_CACHE", str(tmp_path))
    model = load(create_convnet())
    monkeypatch.setattr(engines, "_EXPORT_COST", 10 * sum(map(torch.numel, model.module.parameters())))
    model.logits(IMAGES[:9])
    assert not exports
    model.logits(IMAGES[:1])
    assert len(exports) == 1


@pytest.mark.parametrize("groups", [None, [[0, 1], [2], [3, 4, 5]], [[1]]])
def test_answers_are_the_exact_models(exports, groups):
    network = create_convnet(6).eval()
    logits = np.vstack([compute_reference_logits(network, image) for image in IMAGES])
    network[-1].bias.data -= torch.tensor(logits.mean(axis=0))  # So that the classes come close.
    chances = torch.tensor(logits - logits.mean(axis=0)).double().softmax(1).numpy()
    expected = np.argmax([chances[:, group].mean(1) for group in groups or np.arange(6)[:, None]], axis=0)
    assert load(network).classify(iter(IMAGES), groups).tolist() == expected.tolist()
    assert load(network).classify([], groups).tolist() == []


@given(st.integers(0, 1000), st.sampled_from([0.01, 0.1, 3]))
def test_only_near_ties_run_again_and_a_poor_copy_is_dropped(seed, noise):
    rng, counts = np.random.default_rng(seed), {0: 0, noise: 0}
    exact, errors = rng.normal(0, 3, (640, 5)), rng.uniform(-1, 1, (640, 5))

    def create_engine(scale):
        def compute_rows(images):
            counts[scale] += len(images := list(images))
            return [exact[images] + scale * errors[images]]

        return engines.GraphEngine(compute_rows)

    classifier, pair = (
        MixedPrecisionClassifier(lambda scores: scores),
        (create_engine(0), create_engine(noise)),
    )
    answers = [classifier.classify(*pair, iter(range(start, start + 64))) for start in range(0, 640, 64)]
    assert np.concatenate(answers).tolist() == exact.argmax(axis=1).tolist()
    assert counts[0] < 200 if noise < 1 else counts[noise] <= 128


def write_mean_colour(path, kind):
    make = onnx.helper
    nodes = [
        make.make_node("Cast", ["x"], ["floats"], to=onnx.TensorProto.FLOAT),
        make.make_node("GlobalAveragePool", ["floats"], ["y"]),
    ]
    inputs = [make.make_tensor_value_info("x", kind, ["n", 3, "h", "w"])]
    outputs = [make.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["n", 3, 1, 1])]
    described = make.make_graph(nodes, "mean", inputs, outputs)
    onnx.save(make.make_model(described, opset_imports=[make.make_opsetid("", 18)]), path)
    return path


@pytest.mark.parametrize("kind", [onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE])
def test_an_onnx_file_may_take_other_floats_and_any_size(tmp_path, kind):
    model = dn.load_model(write_mean_colour(tmp_path / "n.onnx", kind), input_size=32, mean=0.5, std=0.1)
    expected = (np.mean(IMAGES[:3], axis=(1, 2)) / 255 - 0.5) / 0.1
    np.testing.assert_allclose(model.logits(IMAGES[:3]), expected, atol=2e-3)


def test_an_onnx_file_of_integers_is_refused(tmp_path):
    with pytest.raises(dn.DissonanceError, match="floating point"):
        dn.load_model(
            write_mean_colour(tmp_path / "n.onnx", onnx.TensorProto.UINT8),
            input_size=32,
            **IMAGENET_NORMALIZATION,
        )


def test_without_openvino_models_run_in_pytorch(exports, monkeypatch, tmp_path):
    monkeypatch.setattr(graph, "find_spec", lambda name: None)
    model = load(create_convnet())
    np.testing.assert_allclose(
        model.logits(IMAGES[:1]), compute_reference_logits(create_convnet(), IMAGES[0]), atol=1e-6
    )
    assert dn.explain(model, IMAGES[0], make_grid_segments(2, 2, 16)).engine == "PyTorch"
    with pytest.raises(dn.DissonanceError, match="needs the package openvino"):
        dn.load_model(write_mean_colour(tmp_path / "n.onnx", onnx.TensorProto.FLOAT))


def test_without_bfloat16_nothing_is_halved(exports, monkeypatch):
    monkeypatch.setattr(graph, "has_bfloat16", lambda: False)
    assert not dn.explain(
        load(create_convnet()), IMAGES[0], make_grid_segments(8, 4, 4).repeat(2, 1), budget=64
    ).rough
