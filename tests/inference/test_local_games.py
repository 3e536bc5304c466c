"""Local games follow the model's own value, in each family of networks."""

import numpy as np
import pytest
import timm
import torch
from builders import make_grid_segments
from hypothesis import given
from hypothesis import strategies as st
from networks import IMAGENET_NORMALIZATION, create_convnet, create_photo
from tiny_transformers import CLASSES
from torch import nn

import dissonance as dn
from dissonance.inference import engines
from dissonance.inference.masking import MaskedGame
from dissonance.io.segmentation import compute_cell_coverage

SEGMENTS, IMAGE = make_grid_segments(2, 4).repeat(2, 0), create_photo()
COALITIONS = (np.arange(256)[:, None] >> np.arange(8) & 1).astype(bool)
POOLINGS = {
    "class token": {},
    "registers": {"reg_tokens": 2},
    "average": {"global_pool": "avg"},
    "attention": {"global_pool": "map", "class_token": False},
}


def create_vit(**options):
    """Without its MLPs, which local games leave to the remainder, and with weights that tell images apart."""
    torch.manual_seed(0)
    sizes = {"img_size": 32, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 3}
    network = timm.models.VisionTransformer(**sizes | options)
    for weight in network.parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, weight[0].numel() ** -0.5)
    return dn.load_model(zero_mlps(network), input_size=32, **IMAGENET_NORMALIZATION)


def zero_mlps(network):
    for name, layer in network.named_modules():
        if name.endswith(("mlp.fc2", "output.dense")) and "attention" not in name:
            layer.weight.data.zero_()
    return network


def create_game(model):
    return MaskedGame(model, IMAGE, SEGMENTS, 1, "black", "logit")


def compute_correlation(game):
    values = game(COALITIONS)
    return np.corrcoef(values[:, 0], values[:, 1:].sum(axis=1))[0, 1]


@pytest.fixture
def in_pytorch(monkeypatch):
    monkeypatch.setattr(engines, "export_graph", lambda *arguments: None)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_local_games_sum_to_the_value_where_only_patches_reach_a_linear_head(in_pytorch, pooling):
    model = create_vit(depth=1, final_norm=False, no_embed_class=True, **POOLINGS[pooling])
    for name, weight in model.module.named_parameters():
        if name in ("cls_token", "reg_token"):
            weight.zero_()
    values = create_game(model)(COALITIONS)
    assert np.ptp(values[:, 0] - values[:, 1:].sum(axis=1)) < 1e-4 * np.ptp(values[:, 0])


@pytest.mark.parametrize("pooling", POOLINGS)
def test_they_follow_it_through_several_layers_and_a_normalisation(in_pytorch, pooling):
    assert compute_correlation(create_game(create_vit(**POOLINGS[pooling]))) > 0.8


@pytest.mark.parametrize("kind", ["vit", "clip", "siglip", "resnet"])
def test_transformers_classifiers_and_zero_shot_heads(in_pytorch, tiny, kind):
    model = dn.load_model(tiny(kind)[0]).for_task(CLASSES)
    zero_mlps(model.module)
    assert compute_correlation(create_game(model)) > 0.9


def test_a_normalisation_after_the_pooling_does_not_hide_the_map(in_pytorch):
    *body, head = create_convnet()
    assert (
        compute_correlation(
            create_game(
                dn.load_model(
                    nn.Sequential(*body, nn.LayerNorm(16), head), input_size=32, **IMAGENET_NORMALIZATION
                )
            )
        )
        > 0.9
    )


@pytest.mark.parametrize("kind", ["vit", "siglip"])
def test_the_graph_has_pytorchs_local_games(tiny, kind, monkeypatch):
    exported = create_game(dn.load_model(tiny(kind)[0], device="cpu").for_task(CLASSES))
    monkeypatch.setattr(engines, "export_graph", lambda *arguments: None)
    plain = create_game(dn.load_model(tiny(kind)[0], device="cpu").for_task(CLASSES))
    assert (exported.engine.name, plain.engine.name) == ("OpenVINO", "PyTorch")
    np.testing.assert_allclose(exported(COALITIONS[:9]), plain(COALITIONS[:9]), atol=1e-3)


@given(st.integers(1, 5), st.integers(1, 5), st.integers(0, 1000))
def test_each_segments_share_of_each_cell(rows, columns, seed):
    segments = np.random.default_rng(seed).integers(0, 4, (3 * rows, 2 * columns))
    cells = segments.reshape(rows, 3, columns, 2).swapaxes(1, 2).reshape(-1, 6)
    expected = np.column_stack([(cells == number).mean(axis=1) for number in (1, 3)])
    np.testing.assert_allclose(
        compute_cell_coverage(segments, np.array([1, 3]), (rows, columns)), expected, atol=1e-12
    )


@pytest.mark.parametrize("label", ["0", "some"])
@pytest.mark.parametrize("value", ["logit", "probability"])
def test_a_transformers_values_agree_with_enumeration(in_pytorch, value, label):
    model, options = create_vit(), {"value": value, "mapping": {"some": ["0", "2"]}}
    result, exact = (dn.explain(model, IMAGE, SEGMENTS, label, budget=n, **options) for n in (128, 256))
    assert np.linalg.norm(result.values - exact.values) < 0.1 * np.linalg.norm(exact.values)
    assert result.values.sum() == pytest.approx(exact.values.sum(), abs=1e-5)


class ThroughNumpy(nn.Module):
    def forward(self, batch):
        return torch.tensor(batch.numpy())


def test_a_network_that_allows_no_gradient_is_explained_without_them(in_pytorch):
    *body, head = create_convnet()
    networks = nn.Sequential(*body, ThroughNumpy(), head), create_convnet()
    opaque, plain = (dn.load_model(network, input_size=32, **IMAGENET_NORMALIZATION) for network in networks)
    assert create_game(opaque).windows is None
    result, expected = (dn.explain(model, IMAGE, SEGMENTS, 1, budget=256) for model in (opaque, plain))
    np.testing.assert_allclose(result.values, expected.values, atol=1e-6)


class Unusual(nn.Module):
    """Features, then a class token's attention over them, with one habit that users' networks have."""

    def __init__(self, habit):
        super().__init__()
        torch.manual_seed(0)
        self.habit, self.relu, self.token = habit, nn.ReLU(), nn.Parameter(torch.randn(1, 1, 8))
        self.patches, self.hidden, self.head = nn.Conv2d(3, 8, 8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True, bias=habit != "no bias")

    def forward(self, batch):
        if self.habit == "one at a time" and len(batch) > 1:
            return torch.cat([self.forward(image[None]) for image in batch])
        tokens = self.relu(self.patches(batch)).flatten(2).transpose(1, 2)
        pooled = tokens.mean(1)
        if self.habit != "shared layer" and not (self.habit == "early exit" and batch.std() < 1.28):
            pooled = self.attention(self.token.expand(len(batch), -1, -1), tokens, tokens)[0][:, 0]
        return self.head(self.relu(self.hidden(pooled)))


@pytest.mark.parametrize("habit", ["shared layer", "early exit", "one at a time", "no bias"])
def test_networks_with_unusual_passes_keep_their_values(in_pytorch, habit):
    model = dn.load_model(Unusual(habit), input_size=32, **IMAGENET_NORMALIZATION)
    game = create_game(model)
    images = np.where(COALITIONS[:4, SEGMENTS, None], IMAGE, 0).astype(np.uint8)
    logits = model.logits(images, batch_size=4)
    np.testing.assert_allclose(game(COALITIONS[:4])[:, 0], logits[:, 1] - logits.mean(axis=1), atol=1e-5)
    assert game.windows is not None
    assert np.isfinite(dn.explain(model, IMAGE, SEGMENTS, 1, budget=64).errors).all()


def test_a_callers_autocast_changes_nothing():
    with torch.autocast("cpu", torch.bfloat16):
        inside = dn.explain(create_vit(), IMAGE, SEGMENTS, 1, budget=64)
    np.testing.assert_array_equal(
        inside.values, dn.explain(create_vit(), IMAGE, SEGMENTS, 1, budget=64).values
    )
