"""GPU behaviour, tested on a CPU by recording PyTorch's settings and calls."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from builders import make_grid_segments
from networks import IMAGENET_NORMALIZATION, create_convnet, create_photo
from torch import nn

import dissonance as dn
from dissonance.inference import embed_images
from dissonance.inference.engines import get_engines
from dissonance.inference.local_games import WithLocalGames
from dissonance.models import devices
from dissonance.models.devices import enforce_float32
from dissonance.models.layers import create_probe_input, find_layer, run_to_layer
from dissonance.models.pytorch import TorchNetwork

IMAGE, SEGMENTS = create_photo(), make_grid_segments(2, 2, 16)
RECORDED_PRECISIONS = []


def get_precisions():
    backends = torch.backends
    return tuple(
        s.fp32_precision for s in (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
    )


class PrecisionRecorder(nn.Module):
    """Records the precision of each pass. It branches on its input, so it stays in PyTorch."""

    def __init__(self):
        super().__init__()
        self.inner = create_convnet()

    def forward(self, batch):
        RECORDED_PRECISIONS.append(get_precisions())
        return self.inner(batch) if batch.isfinite().all() else None


@pytest.fixture
def model(eager_engine):
    return dn.load_model(PrecisionRecorder(), input_size=32, **IMAGENET_NORMALIZATION)


@pytest.mark.parametrize("precision", ["none", "ieee", "tf32"])
def test_every_pass_is_exact_and_the_users_setting_is_kept(model, precision):
    layer = find_layer(model)
    dn.explain(model, IMAGE, SEGMENTS, 0)
    with torch.backends.flags(fp32_precision=precision):
        before = get_precisions()
        RECORDED_PRECISIONS.clear()
        assert dn.explain(model, IMAGE, SEGMENTS).engine == "PyTorch"
        embed_images(model, [IMAGE])
        run_to_layer(model.module, layer, create_probe_input(model))
        assert set(RECORDED_PRECISIONS) == {("ieee",) * 3}
        assert get_precisions() == before


def test_export_preserves_precision_settings():
    with torch.backends.flags(fp32_precision="ieee"):
        before = get_precisions()
        dn.explain(
            dn.load_model(create_convnet(seed=32), input_size=32, **IMAGENET_NORMALIZATION), IMAGE, SEGMENTS
        )
        assert (get_precisions(), torch.backends.mkldnn.enabled) == (before, True)


def test_overlapping_contexts_restore_settings_on_the_last_exit(request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "none"))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    before, first, second = get_precisions(), enforce_float32(), enforce_float32()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert get_precisions() == ("ieee",) * 3
    second.__exit__(None, None, None)
    assert get_precisions() == before


def test_nothing_is_copied_to_the_device_outside_the_lock(model, monkeypatch):
    lock_states, as_tensor = [], torch.as_tensor

    def record_lock_state(*arguments, **options):
        lock_states.append(get_engines(model, WithLocalGames, None).lock._is_owned())
        return as_tensor(*arguments, **options)

    monkeypatch.setattr(torch, "as_tensor", record_lock_state)
    dn.explain(model, IMAGE, SEGMENTS, 0)
    assert lock_states
    assert np.all(lock_states)


NO_KERNELS = "CUDA error: no kernel image is available for execution on the device\nCompile with more flags."


def raise_no_kernels(outputs):
    raise RuntimeError(NO_KERNELS)


FAULTS = {
    "no kernel image is available for execution on the device\\.": raise_no_kernels,
    "differ by [0-9]": lambda outputs: outputs * 1.01,
    "differ by nan": lambda outputs: outputs * np.nan,
}


@pytest.fixture
def simulate_gpu(monkeypatch):
    """Installs a simulated CUDA device: the CPU, with a function applied to its outputs."""

    def install(on_kernels=lambda outputs: outputs, on_network=lambda outputs: outputs):
        empty, move, forward = torch.empty, nn.Module.to, TorchNetwork._forward
        expected = devices._run_kernels(torch.device("cpu"))

        def allocate(*shape, **options):
            is_cuda = options.get("device") == "cuda"
            return SimpleNamespace(device=torch.device("cuda:0")) if is_cuda else empty(*shape, **options)

        def run_network(network, batch):
            outputs = forward(SimpleNamespace(module=network.module, lock=network.lock, device="cpu"), batch)
            return on_network(outputs) if network.device.type == "cuda" else outputs

        def run_kernels(device):
            return {
                key: on_kernels(value) if device.type == "cuda" else value for key, value in expected.items()
            }

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch, "empty", allocate)
        monkeypatch.setattr(nn.Module, "to", lambda module, device: move(module, "cpu"))
        monkeypatch.setattr(TorchNetwork, "_forward", run_network)
        monkeypatch.setattr(devices, "_run_kernels", run_kernels)

    devices._find_kernel_fault.cache_clear()
    yield install
    devices._find_kernel_fault.cache_clear()


def load_network(network, **options):
    return dn.load_model(network, input_size=32, mean=0.5, std=0.5, **options)


@pytest.mark.parametrize("stage", ["on_kernels", "on_network"])
@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_simulated_gpu_is_replaced_by_default_and_an_error_if_named(simulate_gpu, stage, message):
    expected = load_network(create_convnet(), device="cpu").logits([IMAGE])
    simulate_gpu(**{stage: FAULTS[message]})
    with pytest.warns(dn.DissonanceWarning, match=f"'cuda:0' failed.*{message}.*The CPU is used"):
        model = load_network(create_convnet())
    assert model.device.type == "cpu"
    np.testing.assert_array_equal(model.logits([IMAGE]), expected)
    with pytest.raises(dn.DissonanceError, match=f"'cuda:0' failed.*{message}") as error:
        load_network(create_convnet(), device="cuda")
    assert "input_size" not in str(error.value)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_a_simulated_gpu_that_differs_by_rounding_is_used(simulate_gpu, channel_count):
    simulate_gpu(*[lambda outputs: outputs * (1 + 1e-5)] * 2)
    network = nn.Sequential(nn.Conv2d(channel_count, 4, 32), nn.Flatten())
    model = load_network(network, outputs="logits")
    assert (model.device.type, model.network.grey) == ("cuda", channel_count == 1)


def test_a_wrong_input_size_is_not_reported_as_a_device_fault(simulate_gpu):
    simulate_gpu()
    with pytest.raises(dn.DissonanceError, match="Check input_size"):
        load_network(nn.Sequential(nn.Flatten(), nn.Linear(5, 2)))
