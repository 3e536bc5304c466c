import json
import tracemalloc
from math import factorial

import numpy as np
import pytest
import torch
from builders import make_grid_segments
from hypothesis import given
from hypothesis import strategies as st
from networks import IMAGENET_NORMALIZATION, create_convnet, create_photo
from PIL import Image
from skimage.data import coffee
from torch import nn

import dissonance as dn
from dissonance.concurrency import map_overlapped
from dissonance.inference.engines import Masking, TorchEngine
from dissonance.models.graph import has_bfloat16
from dissonance.shapley import estimate
from dissonance.shapley.estimate import estimate_shapley_values
from dissonance.shapley.kernel import Kernel

IMAGE, SEGMENTS = create_photo(size=(24, 32)), make_grid_segments(3, 4)


def list_coalitions(n):
    return (np.arange(2**n)[:, None] >> np.arange(n) & 1).astype(bool)


def compute_brute_force_values(values):
    """Shapley's formula, on the values of `list_coalitions`."""
    n = len(values).bit_length() - 1
    return np.array(
        [
            sum(
                factorial(s.bit_count()) * factorial(n - s.bit_count() - 1) * (values[s | 1 << i] - values[s])
                for s in range(2**n)
                if not s >> i & 1
            )
            / factorial(n)
            for i in range(n)
        ]
    )


def compute_masked_outputs(network, segments, fill=(124, 116, 104)):
    images = np.where(list_coalitions(segments.max() + 1)[:, segments, None], IMAGE, fill)
    batch = torch.tensor((images / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).permute(0, 3, 1, 2)
    return network.eval()(batch.float()).detach().double()


def compute_relative_error(values, exact):
    return np.linalg.norm(values - exact) / np.linalg.norm(exact)


def create_saturating_game(n, seed=0):
    rng = np.random.default_rng(seed)
    hidden, out = rng.normal(0, 2 / np.sqrt(n), (n, 6)), rng.normal(size=6)
    return lambda coalitions: np.tanh(coalitions @ hidden - 0.3) @ out


@pytest.fixture(scope="module")
def tiny():
    return dn.load_model(create_convnet(), input_size=(24, 32), **IMAGENET_NORMALIZATION)


def test_estimator_agrees_with_enumeration_on_twelve_segments(tiny):
    logits = compute_masked_outputs(create_convnet(), SEGMENTS)
    exact = compute_brute_force_values((logits[:, 1] - logits.mean(dim=1)).numpy())
    result = dn.explain(tiny, IMAGE, SEGMENTS, 1, budget=512)
    assert (result.evaluations, result.engine) == (512, "OpenVINO")
    assert compute_relative_error(result.values, exact) < 0.02
    assert result.values.sum() == pytest.approx(exact.sum(), abs=1e-6)
    whole = dn.explain(tiny, IMAGE, SEGMENTS, 1, budget=5000)
    assert (whole.evaluations, whole.relative_error) == (4096, 0)
    np.testing.assert_allclose(whole.values, exact, atol=1e-6)


@pytest.mark.parametrize(
    ("outputs", "value", "read"),
    [
        (3, "probability", lambda z: z.softmax(dim=1)[:, 0]),
        (1, "logit", lambda z: -z[:, 0]),
        (1, "probability", lambda z: 1 - z[:, 0].sigmoid()),
    ],
)
def test_other_games(outputs, value, read):
    network, segments = create_convnet(outputs), SEGMENTS % 5
    result = dn.explain(
        dn.load_model(network, input_size=(24, 32), **IMAGENET_NORMALIZATION),
        IMAGE,
        segments,
        0,
        value=value,
        fill="white",
    )
    exact = compute_brute_force_values(read(compute_masked_outputs(network, segments, 255)).numpy())
    np.testing.assert_allclose(result.values, exact, atol=1e-6)


class Branching(nn.Module):
    """Its control flow depends on its input, so it cannot be exported."""

    def __init__(self):
        super().__init__()
        self.inner = create_convnet()

    def forward(self, batch):
        return self.inner(batch) if batch.isfinite().all() else None


def test_a_model_that_will_not_export_gives_the_same_values_in_pytorch(tiny):
    result = dn.explain(
        dn.load_model(Branching(), input_size=(24, 32), **IMAGENET_NORMALIZATION),
        IMAGE,
        SEGMENTS,
        1,
        budget=128,
    )
    assert result.engine == "PyTorch"
    assert (
        compute_relative_error(result.values, dn.explain(tiny, IMAGE, SEGMENTS, 1, budget=128).values) < 1e-3
    )


def test_seeded_and_repeatable(tiny):
    a, b, c = (dn.explain(tiny, IMAGE, SEGMENTS, budget=64, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(a.values, b.values)
    assert not np.array_equal(a.values, c.values)
    assert a._repr_png_().startswith(b"\x89PNG")


def test_a_segment_that_looks_hidden_is_worth_exactly_nothing(tiny):
    image = np.where(SEGMENTS[..., None] < 4, np.uint8(255), IMAGE)
    assert not dn.explain(tiny, image, SEGMENTS, budget=64, fill="white").values[:4].any()
    assert not dn.explain(tiny, 0 * IMAGE, SEGMENTS, fill="black").values.any()


@given(st.integers(2, 7), st.integers(0, 1000))
def test_shapley_values_of_the_kernel(n, seed):
    relevance = np.random.default_rng(seed).random(n)
    kernel = Kernel(list_coalitions(n) * 2.0 - 1)
    expected = [compute_brute_force_values(row) for row in kernel.compute_covariance(relevance)[:8]]
    np.testing.assert_allclose(kernel.compute_shapley_values(relevance)[:8], expected, atol=1e-9)


@given(st.integers(1, 9), st.integers(16, 200), st.integers(0, 1000))
def test_values_sum_to_the_whole_within_budget(n, budget, seed):
    game = create_saturating_game(n, seed)
    result = estimate_shapley_values(game, n, np.random.default_rng(seed), budget=budget)
    assert result.values.sum() == pytest.approx(game(np.ones(n)) - game(np.zeros(n)))
    assert result.evaluations <= budget
    assert np.isfinite(result.errors).all()


def create_local_games(n, seed):
    """One game for each player, which it plays with its next two neighbours; and their windows."""
    windows = sum(np.roll(np.eye(n), shift, axis=1) for shift in range(3))
    weights = windows * np.random.default_rng(seed).normal(1, 1, (n, n))
    return lambda coalitions: np.maximum(coalitions @ weights.T - 1.5, 0) ** 2, windows


@pytest.mark.parametrize(
    ("local_kind", "most"),
    [(lambda parts: parts, 0.5), (lambda parts: np.sin(1e3 * parts), 1.05), (np.zeros_like, 1)],
    ids=["true", "noise", "none"],
)
def test_local_games_help_if_they_are_the_games_parts_and_do_no_harm_if_not(local_kind, most):
    errors = []
    for seed in range(4):
        parts, windows = create_local_games(14, seed)
        exact = compute_brute_force_values(parts(list_coalitions(14)).sum(axis=1))

        def game(coalitions, parts=parts):
            return np.column_stack([parts(coalitions).sum(axis=1), local_kind(parts(coalitions))])

        result = [
            estimate_shapley_values(game, 14, np.random.default_rng(seed), budget=96, windows=w)
            for w in (windows, None)
        ]
        errors.append([compute_relative_error(one.values, exact) for one in result])
    with_them, without = np.mean(errors, axis=0)
    assert with_them <= most * without


def test_tolerance_is_met_or_flagged():
    game, rng = create_saturating_game(14), np.random.default_rng(0)
    exact = compute_brute_force_values(game(list_coalitions(14)))
    result = estimate_shapley_values(game, 14, rng, tolerance=0.02)
    assert result.relative_error <= 0.02
    assert compute_relative_error(result.values, exact) < 0.035
    assert 128 < result.evaluations < 4096
    assert not result.capped
    assert estimate_shapley_values(game, 14, rng, tolerance=1e-4, max_passes=200).capped


@pytest.mark.parametrize(("n", "budget"), [(50, 64), (100, 64), (255, 256)])
def test_errors_hold_with_fewer_pairs_than_players(n, budget):
    rng = np.random.default_rng(0)
    exact = rng.gamma(2, size=n)
    result = estimate_shapley_values(lambda z: z @ exact, n, rng, budget=budget)
    assert np.mean(np.abs(result.values - exact) < 1.96 * result.errors) > 0.85


def test_a_tolerance_out_of_reach_ends_in_enumeration_if_passes_allow(monkeypatch):
    monkeypatch.setattr(estimate, "BLOCK_PAIRS", 128)
    result = estimate_shapley_values(
        create_saturating_game(10), 10, np.random.default_rng(0), tolerance=1e-200
    )
    np.testing.assert_allclose(
        result.values, compute_brute_force_values(create_saturating_game(10)(list_coalitions(10)))
    )
    assert not result.capped


def test_memory_does_not_grow_with_the_budget(monkeypatch):
    monkeypatch.setattr(estimate, "BLOCK_PAIRS", 256)
    game, peaks, errors = create_saturating_game(14), [], []
    exact = compute_brute_force_values(game(list_coalitions(14)))
    for budget in (512, 512, 8192):
        tracemalloc.start()
        errors.append(
            compute_relative_error(
                estimate_shapley_values(game, 14, np.random.default_rng(0), budget=budget).values, exact
            )
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
    assert errors[2] < errors[1]


@pytest.mark.parametrize(("flaw", "used"), [(0.03, True), (0.5, False)])
def test_an_approximate_game_is_used_only_if_close_and_its_bias_is_in_the_errors(flaw, used):
    rng = np.random.default_rng(0)
    exact = rng.normal(1, 1, 40)
    skewed = exact + rng.normal(0, flaw * 1.4, 40)
    result = estimate_shapley_values(
        lambda z: z @ exact, 40, rng, budget=256, approximate=lambda: lambda z: z @ skewed
    )
    assert (result.rough, result.evaluations) == (used, 256)
    assert result.values.sum() == pytest.approx(exact.sum())
    assert compute_relative_error(result.values, exact) < (2 * result.relative_error if used else 0.005)


@pytest.mark.skipif(not has_bfloat16(), reason="needs a CPU with bfloat16")
@pytest.mark.slow
def test_half_precision_gives_the_exact_models_values_within_its_errors(resnet18):
    segments = dn.segment(coffee())
    half, full = (
        dn.explain(resnet18, coffee(), segments, budget=budget, half_precision=budget == 140)
        for budget in (140, 128)
    )
    assert (half.rough, full.rough) == (True, False)
    assert compute_relative_error(half.values, full.values) < half.relative_error / 2
    assert half.values.sum() == pytest.approx(full.values.sum(), abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"budget": 1}, {"budget": "many"}, {"tolerance": 0}, {"value": "loss"}, {"seed": -1}, {"label": 1.5}],
)
def test_a_bad_option_is_named(tiny, options):
    with pytest.raises(dn.DissonanceError, match=next(iter(options))):
        dn.explain(tiny, IMAGE, SEGMENTS, **options)


@pytest.mark.parametrize(
    "failure", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("Invalid buffer size: 12.25 GB")]
)
def test_the_batch_shrinks_when_memory_runs_out(failure):
    def run_with_memory_limit(batch):
        if len(batch) > 20:
            raise failure
        return (batch.sum(dim=(1, 2, 3))[:, None],)

    engine = TorchEngine(run_with_memory_limit, torch.device("cpu"))
    engine.batch_size, coalitions = 256, list_coalitions(6)
    masking = Masking(
        np.ones((3, 2, 3), np.float32), np.zeros((3, 2, 3), np.float32), np.arange(6).reshape(2, 3)
    )
    assert engine.run_masked(masking, coalitions)[0][:, 0].tolist() == (3 * coalitions.sum(axis=1)).tolist()
    assert engine.batch_size == 16


def test_overlapped_images_give_the_same_values():
    model = dn.load_model(Branching(), input_size=(24, 32), **IMAGENET_NORMALIZATION)
    jobs = [(seed, (model, create_photo(seed, (24, 32)), SEGMENTS)) for seed in range(5)]
    together = {key: result.values for key, result in map_overlapped(dn.explain, jobs)}
    np.testing.assert_equal(together, {key: dn.explain(*arguments).values for key, arguments in jobs})


@pytest.mark.slow
def test_reference_values_of_real_networks(data, resnet18):
    models, at_512, covered = {resnet18.name: resnet18}, [], []
    for file in sorted((data / "shapley").glob("*.json")):
        reference = json.loads(file.read_text("utf-8"))
        name, exact = reference["model"], np.array(reference["values"])
        model = models.get(name) or dn.load_model(name)
        game = (
            dn.read_image(file.with_suffix(".png")),
            np.array(Image.open(file.with_suffix(".segments.png"))),
        )
        for options in [{}] if "vit" in name else [{}, {"budget": 512}]:
            result = dn.explain(model, *game, reference["label"], **options)
            squared = ((result.values - exact) ** 2).sum() - reference["variance"]
            relative = np.sqrt(max(squared, 0)) / np.linalg.norm(exact)
            print(
                file.stem, name, result.evaluations, f"{relative:.3f}, estimated {result.relative_error:.3f}"
            )
            assert relative < 0.25
            assert result.values.sum() == pytest.approx(
                reference["value_all"] - reference["value_none"], abs=2e-3
            )
            at_512 += [relative] if options else []
            reach = 1.96 * np.sqrt(result.errors**2 + reference["variance"] / len(exact))
            covered += list(np.abs(result.values - exact) <= reach)
    print(f"at 512 passes {np.mean(at_512):.3f}; covered {np.mean(covered):.3f}")
    assert np.mean(at_512) <= 0.15
    assert 0.91 <= np.mean(covered) <= 0.99
