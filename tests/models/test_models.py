import argparse
import copy
import socket
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from builders import make_grid_segments
from networks import IMAGENET_NORMALIZATION, compute_reference_logits, create_convnet, create_photo
from safetensors.torch import save_file
from torch import nn
from torchvision.models import shufflenet_v2_x0_5

import dissonance as dn

IMAGE = create_photo()


def test_callers_module_is_untouched():
    module = create_convnet().train()
    before = copy.deepcopy(module.state_dict())
    dn.explain(
        dn.load_model(module, input_size=32, **IMAGENET_NORMALIZATION), IMAGE, make_grid_segments(2, 2, 16)
    )
    assert module.training
    assert all(parameter.requires_grad for parameter in module.parameters())
    assert all(torch.equal(before[key], value) for key, value in module.state_dict().items())
    assert not any(layer._forward_hooks for layer in module.modules())


@pytest.mark.parametrize("file", ["plain.pt", "trained.pth.tar", "weights.safetensors"])
def test_checkpoint_with_its_own_classes(tmp_path, file):
    network = timm.create_model("resnet10t", num_classes=2)
    weights = network.state_dict()
    torch.save(weights, tmp_path / "plain.pt")
    wrapped = {f"module.{key}": value for key, value in weights.items()}
    torch.save({"state_dict": wrapped, "args": argparse.Namespace(lr=1)}, tmp_path / "trained.pth.tar")
    save_file(weights, tmp_path / "weights.safetensors")
    (tmp_path / "leaf.toml").write_text(
        f'architecture = "resnet10t"\nweights = "{file}"\nclasses = ["healthy", '
        '"rust"]\ninput_size = 32\nmean = 0.5\nstd = 0.5'
    )
    model = dn.load_model(tmp_path / "leaf.toml")
    assert (model.name, model.classes.index("Rust")) == ("leaf", 1)
    np.testing.assert_allclose(
        model.logits([IMAGE]), compute_reference_logits(network, IMAGE, 0.5, 0.5), atol=1e-4
    )


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_checkpoint_never_runs_code(tmp_path):
    torch.save({"state_dict": {}, "extra": Payload(tmp_path / "ran")}, tmp_path / "bad.pt")
    with pytest.raises(dn.DissonanceError, match="could run code"):
        dn.load_model(tmp_path / "bad.pt", architecture="resnet18")
    torch.save(
        {"state_dict": create_convnet().state_dict(), "arch": "networks:create_convnet"},
        tmp_path / "named.pt",
    )
    with pytest.raises(dn.DissonanceError, match="not a timm model"):
        dn.load_model(tmp_path / "named.pt")
    assert not (tmp_path / "ran").exists()


def test_function_with_weights(tmp_path):
    trained = create_convnet(seed=5)
    torch.save(trained.state_dict(), tmp_path / "w.pt")
    model = dn.load_model(
        "networks:create_convnet", weights=tmp_path / "w.pt", input_size=32, **IMAGENET_NORMALIZATION
    )
    np.testing.assert_allclose(model.logits([IMAGE]), compute_reference_logits(trained, IMAGE), atol=1e-5)
    assert (
        model.fingerprint
        != dn.load_model("networks:create_convnet", input_size=32, **IMAGENET_NORMALIZATION).fingerprint
    )
    assert model.fingerprint == dn.load_model(trained, input_size=32, **IMAGENET_NORMALIZATION).fingerprint


def test_a_loaded_model_is_copied_to_another_device(monkeypatch):
    monkeypatch.setattr("dissonance.models.devices._find_kernel_fault", lambda _: None)  # Meta has no data.
    model = dn.load_model(create_convnet(), input_size=32, device="cpu", **IMAGENET_NORMALIZATION)
    assert dn.load_model(model, device="cpu") is model
    assert next(dn.load_model(model, device="meta").module.parameters()).is_meta
    assert not next(model.module.parameters()).is_meta


@pytest.mark.filterwarnings("ignore:For .* the usual values were assumed")
def test_background_class_is_dropped():
    network = create_convnet(1001)
    network[-1].bias.data[574] = 100
    model = dn.load_model(network, input_size=32, **IMAGENET_NORMALIZATION)
    assert model.classes.names[model.logits([IMAGE]).argmax()] == "go-kart"


class KerasStyleNetwork(nn.Module):
    """Channels last, and a softmax at the end."""

    def __init__(self):
        super().__init__()
        self.inner = create_convnet()

    def forward(self, batch):
        return self.inner(batch.permute(0, 3, 1, 2)).softmax(dim=1)


@pytest.mark.filterwarnings("ignore:For .* the usual values were assumed")
def test_onnx_file_with_a_fixed_batch_explains_as_its_module_does(tmp_path):
    torch.onnx.export(
        KerasStyleNetwork().eval(), (torch.zeros(1, 32, 32, 3),), tmp_path / "net.onnx", verbose=False
    )
    file, module = (
        dn.load_model(tmp_path / "net.onnx", **IMAGENET_NORMALIZATION),
        dn.load_model(create_convnet(), input_size=32, **IMAGENET_NORMALIZATION),
    )
    assert (file.name, file.input_size, len(file.fingerprint)) == ("net", (32, 32), 32)
    values = [dn.explain(model, IMAGE, make_grid_segments(2, 2, 16), 1).values for model in (file, module)]
    np.testing.assert_allclose(*values, atol=1e-5)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("resnet18.a1_in1kk", {}, "resnet18.a1_in1k"),
        ("rsnet18", {}, "not a timm model.*Closest"),
        ("timm/rsnet18", {}, "'rsnet18' is not a timm model.*Closest"),
        ("missing.toml", {}, "Cannot read missing.toml"),
        ("missing.onnx", {}, "no ONNX file"),
        ("runs/a/b", {}, "not a timm name"),
        ("net.onnx", {"weights": "w.pt"}, "its own weights"),
        ("networks:nothing", {}, "KeyError"),
        (
            "networks:create_convnet",
            {"classes": ["a", "b"], "input_size": 32, "mean": 0, "std": 1},
            "3 outputs but 2 class names",
        ),
        ("networks:create_convnet", {"std": 0}, "std"),
        ("networks:create_convnet", {"device": "tpu"}, "not available"),
    ],
)
def test_errors_name_the_cause(source, options, message):
    with pytest.raises(dn.DissonanceError, match=message):
        dn.load_model(source, **options)


class ChannelSelector(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.order, self.conv = order, create_convnet()[0]

    def forward(self, batch):
        return self.conv(batch)[:, self.order].mean(dim=(2, 3), keepdim=True).squeeze()


def test_a_module_that_squeezes_and_has_a_list_attribute():
    one, other = (
        dn.load_model(ChannelSelector(order), input_size=32, **IMAGENET_NORMALIZATION)
        for order in ([0, 1], [1, 0])
    )
    assert one.fingerprint != other.fingerprint
    values = [dn.explain(model, IMAGE, make_grid_segments(2, 2, 16), 0).values for model in (one, other)]
    np.testing.assert_allclose(values[0], -values[1], atol=1e-6)
    assert one.logits([IMAGE]).shape == (1, 2)


@pytest.mark.filterwarnings("ignore:For .* the usual values were assumed")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_torchscript_module():
    models = [
        dn.load_model(network, input_size=32, **IMAGENET_NORMALIZATION)
        for network in (torch.jit.script(create_convnet()), create_convnet())
    ]
    np.testing.assert_allclose(
        *(dn.explain(m, IMAGE, make_grid_segments(2, 2, 16), 0).values for m in models), atol=1e-6
    )


class OpenFilePayload(Payload):
    def __reduce__(self):
        return open, (str(self.marker), "w")


class AttributeDict(dict):
    """As Lightning keeps hyper-parameters."""


def test_a_lightning_checkpoint_loads_without_unpickling_other_objects(tmp_path):
    trained = create_convnet(classes=5, seed=5)
    weights = {f"model.{key}": value for key, value in trained.state_dict().items()}
    settings = AttributeDict(data=Path("data"), best=np.float64(0.9), counts=defaultdict(list, a=[1]))
    saved = {"state_dict": weights | {"loss.weight": torch.ones(5)}, "hyper_parameters": settings}
    torch.save(saved | {"callback": OpenFilePayload(tmp_path / "ran")}, tmp_path / "epoch=3.ckpt")
    model = dn.load_model(
        tmp_path / "epoch=3.ckpt",
        architecture="networks:create_convnet",
        input_size=32,
        **IMAGENET_NORMALIZATION,
    )
    np.testing.assert_allclose(model.logits([IMAGE]), compute_reference_logits(trained, IMAGE), atol=1e-5)
    assert model.assumed == ("classes",)
    assert not (tmp_path / "ran").exists()


def test_timm_training_arguments_are_read(tmp_path):
    last, average = (timm.create_model("test_vit", num_classes=2, img_size=32) for _ in range(2))
    arguments = argparse.Namespace(img_size=32, input_size=None, mean=[0.1, 0.2, 0.3], std=[0.4])
    saved = {"arch": "test_vit", "args": arguments, "state_dict_ema": average.state_dict()}
    (directory := tmp_path / "run 3" / "checkpoints").mkdir(parents=True)
    torch.save(saved | {"state_dict": last.state_dict()}, directory / "model_best.pth.tar")
    model = dn.load_model(directory / "model_best.pth.tar")
    assert (model.name, model.assumed) == ("run 3-model_best", ("classes",))
    np.testing.assert_allclose(
        model.logits([IMAGE]), compute_reference_logits(average, IMAGE, (0.1, 0.2, 0.3), 0.4), atol=1e-5
    )


def test_a_torchvision_model_with_a_replaced_head(tmp_path):
    trained = shufflenet_v2_x0_5()
    trained.fc = nn.Linear(1024, 4)
    torch.save(trained.state_dict(), tmp_path / "w.pt")
    model = dn.load_model(
        "torchvision.models:shufflenet_v2_x0_5",
        weights=tmp_path / "w.pt",
        input_size=32,
        **IMAGENET_NORMALIZATION,
    )
    np.testing.assert_allclose(model.logits([IMAGE]), compute_reference_logits(trained, IMAGE), atol=1e-5)


@pytest.mark.parametrize("size_fraction", [0, 0.001, 0.5, 0.999])
@pytest.mark.parametrize("file", ["w.pt", "w.safetensors"])
def test_a_truncated_file_is_reported(tmp_path, file, size_fraction):
    (torch.save if file == "w.pt" else save_file)(create_convnet().state_dict(), path := tmp_path / file)
    path.write_bytes(path.read_bytes()[: int(size_fraction * path.stat().st_size)])
    with pytest.raises(dn.DissonanceError, match=f"{file} is (truncated|damaged)"):
        dn.load_model("networks:create_convnet", weights=path)


@pytest.fixture(params=["offline", "drops", "stalls"])
def unresponsive_hub(request, monkeypatch, tmp_path):
    """An empty model cache, and a local hub that never answers. Yields the connections made to it."""
    server, connections = socket.create_server(("127.0.0.1", 0)), []
    server.settimeout(0.05)
    stop_event = threading.Event()

    def serve():
        while not stop_event.is_set():
            with suppress(TimeoutError):
                connections.append(server.accept()[0])
                if request.param == "drops":
                    connections[-1].close()

    address = f"http://127.0.0.1:{server.getsockname()[1]}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_ETAG_TIMEOUT": 0.3,
        "HF_HUB_OFFLINE": request.param == "offline",
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (thread := threading.Thread(target=serve)).start()
    yield connections
    stop_event.set()
    thread.join()
    for opened in (server, *connections):
        opened.close()


def test_without_a_connection_only_an_uncached_model_fails(unresponsive_hub, tmp_path):
    network, stored = timm.create_model("test_resnet"), tmp_path / "models--timm--test_resnet.r160_in1k"
    with pytest.raises(dn.DissonanceError, match=r"not on this machine.*cannot be reached"):
        dn.load_model("test_resnet.r160_in1k")
    assert len(unresponsive_hub) == (not huggingface_hub.constants.HF_HUB_OFFLINE)
    (snapshot := stored / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (stored / "refs").mkdir()
    (stored / "refs/main").write_text("0" * 40)
    save_file(network.state_dict(), snapshot / "model.safetensors")
    for step, name in enumerate(["test_resnet.r160_in1k", *["hf-hub:timm/test_resnet.r160_in1k"] * 2]):
        if step == 2:  # The plain name downloads no configuration.
            timm.models._hub.save_config_for_hf(network, snapshot / "config.json")
        model = dn.load_model(name, input_size=32)
        np.testing.assert_allclose(
            model.logits([IMAGE]), compute_reference_logits(network, IMAGE, model.mean, model.std), atol=1e-5
        )
    assert len(unresponsive_hub) <= 1
