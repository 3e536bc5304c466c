"""A study's stored results are reused for the network that produced them, and for no other."""

import shutil

import pytest
import torch
from builders import create_grid_study
from networks import create_convnet
from server_helpers import edit_settings

import dissonance as dn
from dissonance.collect.orderings import open_reveal
from dissonance.study.database import open_transaction, write_fact

pytestmark = pytest.mark.filterwarnings("ignore:net had other weights")


def negate_output(module, inputs, output):
    return -output


def load_network(hook=None, name="net"):
    network = create_convnet()
    if hook:
        network[-1].register_forward_hook(hook)
    return dn.load_model(network, name=name, classes=["kite", "teapot", "x"], input_size=32, mean=0, std=1)


def is_cached(study, model):
    return dn.explain_study(study, model, budget=32)["cached"].all()


def delete_identities(study):
    """Leave the study as it was stored before identities were recorded."""
    with open_transaction(study) as connection:
        write_fact(connection, "model_identities", {})


@pytest.fixture
def study(tmp_path, monkeypatch):
    monkeypatch.setattr("dissonance.inference.export.is_available", lambda: False)  # Exports are slow.
    study = edit_settings(create_grid_study(tmp_path / "study", per_class=1), "select", people=0)
    assert not is_cached(study, load_network())
    return study


def test_the_weights_hash_is_the_one_in_stored_studies():
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(12, 2, bias=False))
    network[1].weight.data = torch.arange(24.0).view(2, 12)
    model = dn.load_model(network, classes=["a", "b"], input_size=2, mean=0, std=1)
    assert model.compute_identity().weights_hash == "fba6b67dc84865e263d8dc615536d4ba"


@pytest.mark.parametrize("has_identities", [True, False])
def test_a_hooked_network_is_explained_again_and_the_first_keeps_its_results(study, has_identities):
    if not has_identities:
        delete_identities(study)
    assert not is_cached(study, load_network(negate_output))
    assert is_cached(study, load_network()) and is_cached(study, load_network(negate_output))


@pytest.mark.parametrize("has_identities", [True, False])
def test_a_shown_name_accepts_only_the_same_computation(study, has_identities):
    open_reveal(study, "real")
    if not has_identities:
        delete_identities(study)
    with pytest.raises(dn.DissonanceError, match="belong to the model that had that name"):
        is_cached(study, load_network(negate_output))
    assert is_cached(study, load_network())
    assert is_cached(study, load_network(lambda module, inputs, output: None))


def test_a_shown_name_is_protected_after_its_results_are_deleted(study):
    open_reveal(study, "real")
    shutil.rmtree(study.path / "results")
    with pytest.raises(dn.DissonanceError, match="belong to the model that had that name"):
        is_cached(study, load_network(negate_output))
    assert not is_cached(study, load_network())


def test_two_names_with_one_weights_hash_both_keep_their_results(study):
    assert not is_cached(study, load_network(negate_output, "ablated"))
    delete_identities(study)
    assert is_cached(study, [load_network(), load_network(negate_output, "ablated")])
