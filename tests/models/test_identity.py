"""Different models never share cached results, and one model keeps its own."""

# ruff: noqa: NPY002
import dataclasses
import enum
import functools
import linecache
import os
import random
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import create_grid_study
from networks import compute_reference_logits, create_convnet, create_photo, save_photos
from published_data import copy_published_files
from server_helpers import edit_settings
from synthetic_scenes import SIDE, write_synthetic_dataset
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torchvision import transforms

import dissonance as dn
from dissonance.collect.orderings import open_reveal
from dissonance.inference.export import export_graph
from dissonance.inference.workers import _ModelPlugin, _serialize_model
from dissonance.io.cache import Cache
from dissonance.models.pytorch import MainOutput, hash_architecture
from dissonance.study.database import open_transaction, write_fact

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

OPTIONS = {"name": "net", "classes": ["a", "b", "c"], "input_size": 32, "mean": 0, "std": 1, "device": "cpu"}
SEGMENTS = np.arange(4).reshape(2, 2).repeat(16, axis=0).repeat(16, axis=1)


def load_module(module):
    return dn.load_model(module, **OPTIONS)


class Network(nn.Module):
    def __init__(self, transform=torch.clone, **attributes):
        super().__init__()
        self.body, self.transform = create_convnet(), transform
        vars(self).update(attributes)

    def forward(self, batch):
        return self.body(self.transform(batch))


@dataclasses.dataclass
class Scale:
    factor: float

    def __call__(self, batch):
        return batch * self.factor


class Mode(enum.Enum):
    SINGLE, DOUBLE = 1, 2

    def __call__(self, batch):
        return batch * self.value


class Slotted:
    __slots__ = ("factor",)

    def __init__(self, factor):
        self.factor = factor

    def apply(self, batch):
        return batch * self.factor


class ScaleLayer(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = float(factor)

    def forward(self, batch):
        return batch * self.factor


def modify_convnet(modify):
    def build(factor):
        modify(network := create_convnet(), factor)
        return network

    return build


def run_cell(source, **variables):
    """The `network` that a notebook cell defines. Its code has no source file."""
    namespace = {
        "__name__": "notebook",
        "nn": nn,
        "create_convnet": create_convnet,
        "Network": Network,
        **variables,
    }
    exec(source, namespace)
    return namespace["network"]


def quantize_convnet(factor):
    network = create_convnet()
    network[-1].weight.data[0] *= factor
    return torch.ao.quantization.quantize_dynamic(network, {nn.Linear})


def create_settings_module(factor):
    settings = types.ModuleType("settings")
    settings.FACTOR = factor
    return settings


NOTEBOOK_CLASS = """
class Net(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch * {})
network = Net(create_convnet())
"""

BUILDERS = {
    "forward hook": modify_convnet(lambda n, k: n.register_forward_hook(lambda m, i, o: o * k)),
    "pre-hook": modify_convnet(lambda n, k: n.register_forward_pre_hook(lambda m, i: i[0] * k)),
    "inner hook": modify_convnet(lambda n, k: n[3].register_forward_hook(lambda m, i, o: o * k)),
    "hook's default": modify_convnet(lambda n, k: n.register_forward_hook(lambda m, i, o, k=k: o * k)),
    "patched forward": modify_convnet(lambda n, k: setattr(n[2], "forward", lambda batch: batch * k)),
    "parametrization": modify_convnet(
        lambda n, k: parametrize.register_parametrization(n[0], "weight", ScaleLayer(k))
    ),
    "pruning": modify_convnet(lambda n, k: prune.l1_unstructured(n[0], "weight", k / 4)),
    "weight_norm": modify_convnet(lambda n, k: nn.utils.weight_norm(n[0]).weight_g.data.mul_(k)),
    "non-persistent buffer": modify_convnet(
        lambda n, k: n[1].register_buffer("running_var", torch.full([8], k / 2), persistent=False)
    ),
    "closure": lambda k: Network(lambda batch: batch * k),
    "tensor in a closure": lambda k: Network(functools.partial(torch.mul, other=torch.tensor(k))),
    "layer in a closure": lambda k: Network((lambda layer: lambda batch: layer(batch))(ScaleLayer(k))),
    "lambda": lambda k: Network([lambda batch: batch + 1, lambda batch: batch - 1][k - 1]),
    "builtin": lambda k: Network([torch.sin, torch.cos][k - 1]),
    "partial": lambda k: Network(functools.partial(torch.mul, other=k)),
    "Compose": lambda k: Network(transforms.Compose([transforms.Normalize([0.5] * 3, [k] * 3)])),
    "dataclass": lambda k: Network(Scale(k)),
    "enum": lambda k: Network(Mode(k)),
    "bound method": lambda k: Network(Slotted(k).apply),
    "set": lambda k: Network(ablated={"red", "green", str(k)}),
    "NumPy array": lambda k: Network(settings=types.SimpleNamespace(mask=np.arange(3) * k)),
    "quantized": quantize_convnet,
    "notebook class": lambda k: run_cell(NOTEBOOK_CLASS.format(k)),
    "global": lambda k: run_cell(NOTEBOOK_CLASS.format("FACTOR"), FACTOR=k),
    "imported global": lambda k: run_cell(NOTEBOOK_CLASS.format("s.FACTOR"), s=create_settings_module(k)),
    "TorchScript attribute": lambda k: torch.jit.script(nn.Sequential(ScaleLayer(k), create_convnet())),
    "TorchScript trace": lambda k: torch.jit.trace(Network(Scale(k)).eval(), torch.ones(2, 3, 32, 32)),
    "TorchScript frozen": lambda k: torch.jit.freeze(torch.jit.script(create_convnet(seed=k).eval())),
    "stochastic": lambda k: Network(
        lambda x: x + k * torch.rand_like(x) + np.random.rand() + random.random()
    ),
    "only on white images": lambda k: Network(lambda batch: batch * k if batch.min() == 1 else batch),
    "below the tolerance": lambda k: Network(Scale(1 + k * 1e-6)),
}


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("kind", BUILDERS)
def test_different_models_differ_in_their_hashes_and_equal_ones_do_not(kind):
    first, duplicate, second = (load_module(BUILDERS[kind](factor)) for factor in (1, 1, 2))
    torch.manual_seed(123)
    assert first.fingerprint == duplicate.fingerprint != second.fingerprint
    identities = [model.compute_identity() for model in (first, second)]
    assert len({(identity.weights_hash, identity.definition_hash) for identity in identities}) == 2


def test_state_outside_the_module_is_detected_by_probe_outputs(monkeypatch):
    fingerprints = []
    for factor in "121":
        monkeypatch.setenv("FACTOR", factor)
        fingerprints.append(load_module(Network(lambda batch: batch * int(os.getenv("FACTOR")))).fingerprint)
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]


def test_a_patched_library_class_is_another_model(monkeypatch):
    before = load_module(create_convnet()).compute_identity()
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, batch: batch.clamp(0, 1000))
    after = load_module(create_convnet()).compute_identity()
    assert after.has_same_outputs(before) and not after.matches(before)


def test_rounding_differences_keep_the_key_and_a_corrupt_record_does_not(tmp_path):
    identity, cache = load_module(create_convnet()).compute_identity(), Cache(tmp_path)
    rounded, other = (
        identity.model_copy(update={"outputs": (np.array(identity.outputs) * factor).tolist()})
        for factor in (1 + 1e-4, 1.01)
    )
    key = identity.resolve_key(cache)
    assert rounded.resolve_key(cache) == key != other.resolve_key(cache)
    (tmp_path / f"{key}.json").write_text("{")
    assert other.resolve_key(cache) != key


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_fingerprints_are_equal_in_another_process_with_other_threads_and_cache(tmp_path):
    script = "from test_identity import *; print(*(load_module(b(2)).fingerprint for b in BUILDERS.values()))"
    directories = [str(Path(__file__).parent), *sys.path]
    environment = {"DISSONANCE_CACHE": str(tmp_path), "OMP_NUM_THREADS": "3", "PYTHONHASHSEED": "7"}
    environment |= {"PYTHONPATH": os.pathsep.join(directories), "OMP_WAIT_POLICY": "PASSIVE"}
    stdout = subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment, text=True)
    expected = {kind: load_module(build(2)).fingerprint for kind, build in BUILDERS.items()}
    assert dict(zip(BUILDERS, stdout.split(), strict=True)) == expected


def test_recorded_activations_and_unpicklable_state_keep_the_fingerprint():
    activations, latest, lock, network = [], {}, threading.Lock(), create_convnet()

    def record_activation(module, inputs, output):
        with lock:
            activations.append(output)
            latest["output"] = output

    network[3].register_forward_hook(record_activation)
    model = load_module(network)
    before = model.fingerprint
    model.logits([create_photo()])
    assert model.fingerprint == load_module(network).fingerprint == before
    assert model.network.revision == 0


def test_a_definition_that_cannot_be_traversed_matches_no_cached_result():
    nested = functools.reduce(lambda inner, _: [inner], range(2000), 1)
    model = load_module(Network(lambda batch: batch * len(nested)))
    assert model.fingerprint != model.fingerprint


MUTATIONS = {
    "weights": lambda module, scale: module.body[-1].weight.data.neg_(),
    "hook": lambda module, scale: module.body.register_forward_hook(lambda m, i, output: -output),
    "closure": lambda module, scale: setattr(scale, "factor", 3),
}


@pytest.mark.parametrize("kind", MUTATIONS)
def test_a_model_mutated_after_loading_gets_new_results(kind, monkeypatch):
    monkeypatch.setattr("dissonance.inference.engines._EXPORT_COST", 0 if kind == "weights" else np.inf)
    scale = Scale(1)
    model = load_module(Network(lambda batch: scale(batch)))
    before = model.fingerprint
    model.logits([create_photo()]), dn.explain(model, create_photo(), SEGMENTS, "a")
    MUTATIONS[kind](model.module, scale)
    expected = dn.explain(load_module(model.module), create_photo(), SEGMENTS, "a").values
    np.testing.assert_allclose(dn.explain(model, create_photo(), SEGMENTS, "a").values, expected, atol=1e-6)
    np.testing.assert_allclose(
        model.logits([create_photo()]),
        compute_reference_logits(model.module, create_photo(), 0, 1),
        atol=1e-5,
    )
    assert model.fingerprint != before


def test_networks_that_agree_on_noise_share_no_export():
    def build(factor):
        return MainOutput(Network(lambda batch: torch.where(batch == 0, factor, batch)).eval())

    assert hash_architecture(build(1.0)) == hash_architecture(build(1.0))
    black = np.zeros((1, 3, 32, 32), np.float32)
    for network in (build(1.0), build(9.0)):
        expected = network(torch.tensor(black))[0].detach()
        np.testing.assert_allclose(export_graph(network, (32, 32)).run(black)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    "modify",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.utils.weight_norm,
        parametrizations.weight_norm,
    ],
)
def test_pruned_and_normalised_layers_load(modify):
    network = create_convnet()
    modify(network[0])
    pixels = torch.tensor(create_photo() / 255, dtype=torch.float32).permute(2, 0, 1)[None]
    logits = load_module(network).logits([create_photo()])
    assert network.training and network[0].weight.requires_grad
    np.testing.assert_allclose(logits, network.eval()(pixels).detach(), atol=1e-6)


@pytest.mark.parametrize(
    "source",
    [
        "original = network.forward; network.forward = lambda batch: -original(batch)",
        "network.forward = lambda batch, original=network.forward: -original(batch)",
        "network.forward = (lambda original: lambda batch: -original(batch))(network.forward)",
    ],
)
def test_a_patched_forward_runs_the_copy_in_evaluation_mode(source):
    network = run_cell(source, network=create_convnet())
    logits = load_module(network).logits([create_photo()])
    np.testing.assert_allclose(
        logits, -compute_reference_logits(create_convnet(), create_photo(), 0, 1), atol=1e-6
    )
    assert network[1].num_batches_tracked == 0


@pytest.mark.slow  # It runs ResNet-18.
def test_loading_and_explaining_leave_the_global_random_state_unchanged():
    def draw_numbers(action):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        action()
        return torch.rand(1).item(), np.random.rand(), random.random()

    def use_models():
        assert dn.load_model("resnet18.a1_in1k").fingerprint
        assert load_module(stochastic).fingerprint
        dn.explain(dn.load_model("networks:create_convnet", **OPTIONS), create_photo(), SEGMENTS, "a")

    stochastic = BUILDERS["stochastic"](1)
    assert draw_numbers(use_models) == draw_numbers(lambda: None)


def test_a_worker_whose_model_computes_something_else_is_rejected(monkeypatch):
    monkeypatch.setenv("FACTOR", "1")
    model = load_module(Network(lambda batch: batch * int(os.getenv("FACTOR"))))
    serialized_model = _serialize_model(model)
    np.testing.assert_equal(
        _ModelPlugin(serialized_model, "cpu").get_model().logits([create_photo()]),
        model.logits([create_photo()]),
    )
    monkeypatch.setenv("FACTOR", "2")
    with pytest.raises(dn.DissonanceError, match="different outputs on a Dask worker"):
        _ModelPlugin(serialized_model, "cpu").get_model()


def test_a_hooked_backbone_gets_its_own_head(tmp_path):
    examples = save_photos(tmp_path, [f"{label}/{index}.png" for label in ("red", "blue") for index in "12"])
    logits = []
    for factor in (1, -1):
        backbone = create_convnet()
        backbone.add_module("fc", nn.Identity())
        backbone.register_forward_hook(lambda module, inputs, output, factor=factor: output * factor)
        model = dn.load_model(backbone, examples=examples, input_size=32, mean=0, std=1)
        logits.append(model.logits([create_photo(99)]))
    np.testing.assert_allclose(*logits, atol=1e-3)  # A refitted head cancels the sign.


def make_cache_unwritable(directory, monkeypatch):
    """A file in the path, since permissions do not restrict root."""
    (directory / "file").touch()
    monkeypatch.setenv("DISSONANCE_CACHE", str(directory / "file" / "cache"))


def test_concepts_follow_an_inner_hook_and_need_no_writable_cache(tmp_path, monkeypatch):
    dataset = write_synthetic_dataset(tmp_path / "data", per_scene=3)

    def score_concepts(shift):
        network = create_convnet()
        network[4].register_forward_hook(lambda module, inputs, output: output.roll(shift, -1))
        network[5].register_forward_pre_hook(lambda module, inputs: inputs[0].roll(-shift, -1))
        model = dn.load_model(network, **OPTIONS | {"input_size": SIDE})
        return dn.concepts(dataset, model, layer="4", method="activation").scores

    unshifted, shifted = score_concepts(0), score_concepts(3)
    make_cache_unwritable(tmp_path, monkeypatch)
    assert score_concepts(3).equals(shifted) and not shifted.equals(unshifted)


@pytest.mark.filterwarnings("ignore:For net, the usual values were assumed")
def test_the_scorecard_follows_hooks_and_takes_torchscript_and_an_unwritable_cache(
    data, tmp_path, monkeypatch
):
    published = copy_published_files(data, ["edges"], tmp_path / "data")

    def collect_answers(module):
        model = dn.load_model(module, **OPTIONS | {"classes": None})
        return dn.scorecard(model, only="edges", data=published).outputs.answers["edges"]["net"]

    hooked, scripted = create_convnet(1000), torch.jit.script(create_convnet(1000))
    hooked.register_forward_hook(lambda module, inputs, output: -output)
    random_state = torch.get_rng_state()
    expected = collect_answers(create_convnet(1000))
    assert collect_answers(hooked) != expected
    make_cache_unwritable(tmp_path, monkeypatch)
    assert collect_answers(scripted) == expected
    assert torch.equal(torch.get_rng_state(), random_state)


SCRIPT = """
from networks import create_convnet
from torch import nn

class Net(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch) * {factor}

def build():
    return Net(create_convnet(seed={seed}))
{suffix}
"""


@pytest.mark.filterwarnings("ignore:net gets", "ignore:The study")
@pytest.mark.parametrize("has_identities", [True, False])
def test_a_presented_name_survives_an_unrelated_source_edit(
    tmp_path, monkeypatch, has_identities, eager_engine
):
    study = edit_settings(create_grid_study(tmp_path / "study", per_class=1), "select", people=0)

    def load_script(factor=1, seed=0, suffix=""):
        (tmp_path / "training.py").write_text(SCRIPT.format(factor=factor, seed=seed, suffix=suffix))
        module = types.ModuleType("training")
        module.__file__ = str(tmp_path / "training.py")
        monkeypatch.setitem(sys.modules, "training", module)
        linecache.clearcache()
        exec(compile(Path(module.__file__).read_text(), module.__file__, "exec"), vars(module))
        return dn.load_model(module.build(), **OPTIONS | {"classes": ["kite", "teapot", "x"]})

    original = load_script()
    weights_hash = original.compute_identity().weights_hash
    dn.explain_study(study, original, budget=32)
    open_reveal(study, "real")
    if not has_identities:  # As a released version stored it.
        with open_transaction(study) as connection:
            write_fact(connection, "model_identities", {})
    for change in ({"factor": 2}, {"seed": 1}):
        with pytest.raises(dn.DissonanceError, match="belong to the model that had that name"):
            dn.explain_study(study, load_script(**change), budget=32)
    edited = load_script(suffix="MEAN, STD = 0, 1")
    assert edited.compute_identity().weights_hash != weights_hash
    assert dn.explain_study(study, edited, budget=32)["cached"].all()
