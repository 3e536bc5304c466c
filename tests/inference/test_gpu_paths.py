"""The code that only a GPU selects, run on the CPU as a simulated GPU, and threads that share a model."""

import threading

import numpy as np
import pytest
import torch
from builders import make_grid_segments
from networks import IMAGENET_NORMALIZATION, compute_reference_logits, create_convnet, create_photo
from threadpoolctl import threadpool_info, threadpool_limits

import dissonance as dn
from dissonance import inference
from dissonance.concurrency import map_overlapped
from dissonance.inference import AttributionJob, AttributionOptions, LazyImage, engines, local_games
from dissonance.models import devices, pytorch
from dissonance.progress import Stream
from dissonance.shapley import estimate

SEGMENTS = make_grid_segments(4, 4, 8)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(engines, "export_graph", lambda *arguments: None)
    return dn.load_model(create_convnet(), input_size=32, device="cpu", **IMAGENET_NORMALIZATION)


@pytest.fixture
def simulated_gpu(monkeypatch):
    monkeypatch.setitem(pytorch.MAX_CHEAP_SIZES, "cpu", pytorch.MAX_CHEAP_SIZES["cuda"])
    for module in (engines, devices):
        monkeypatch.setattr(module, "is_gpu", lambda device: True)


def create_unanimity_game(n, seed):
    """A sum of unanimity games, and its exact Shapley values: each one's members share its weight equally."""
    rng = np.random.default_rng(seed)
    members = rng.random((150, n)).argsort(axis=1) < rng.integers(1, 6, (150, 1))
    weights, sizes = rng.normal(0.3, 1, 150), members.sum(axis=1)
    return lambda rows: (rows @ members.T.astype(float) == sizes) @ weights, (weights / sizes) @ members


@pytest.mark.parametrize("options", [{}, {"budget": 400}, {"budget": 1300}, {"budget": 4096}])
def test_intervals_cover_the_exact_values_with_cheap_passes(options):
    covered = []
    for seed in range(10):
        game, exact = create_unanimity_game(40, seed)
        rng = np.random.default_rng(seed)
        result = estimate.estimate_shapley_values(game, 40, rng, cheap_passes=True, **options)
        assert result.values.sum() == pytest.approx(exact.sum())
        assert result.evaluations == options["budget"] if options else result.relative_error <= 0.2
        covered.append(np.abs(result.values - exact) <= 1.96 * result.errors)
    assert 0.92 < np.mean(covered) < 0.995


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"budget": 1300}, [217, 217, 216]), ({"tolerance": 0.05, "max_passes": 128}, [64])],
)
def test_cheap_blocks_are_equal_and_fitted_once(monkeypatch, options, expected):
    sizes, fit = [], estimate.fit_surrogate
    monkeypatch.setattr(estimate, "fit_surrogate", lambda *a, **o: sizes.append(len(a[0])) or fit(*a, **o))
    game, _ = create_unanimity_game(40, 0)
    estimate.estimate_shapley_values(game, 40, np.random.default_rng(0), cheap_passes=True, **options)
    assert sizes == expected


def test_fits_run_concurrently_and_restore_the_blas_threads(monkeypatch):
    barrier, fit = threading.Barrier(2, timeout=30), estimate.fit_surrogate
    monkeypatch.setattr(estimate, "fit_surrogate", lambda *a, **o: (barrier.wait(), fit(*a, **o))[1])

    def estimate_values(seed):
        game, _ = create_unanimity_game(20, seed)
        return estimate.estimate_shapley_values(game, 20, np.random.default_rng(0), budget=64)

    with threadpool_limits(2, "blas"):
        expected = threadpool_info()
        assert len(list(map_overlapped(estimate_values, [(0, (0,)), (1, (1,))]))) == 2
        assert threadpool_info() == expected


def test_overlapped_attributions_equal_single_ones_and_agree_with_the_cpus(model, request, monkeypatch):
    images = [create_photo(seed) for seed in range(8)]
    on_cpu = dn.explain(model, images[0], SEGMENTS, 0, budget=512, seed=1)
    request.getfixturevalue("simulated_gpu")
    monkeypatch.setattr(local_games.WithLocalGames, "forward", None)
    jobs = {
        index: AttributionJob(LazyImage.from_array(image), LazyImage.from_array(SEGMENTS), [0])
        for index, image in enumerate(images)
    }
    results = dict(inference.compute_attributions(model, jobs, AttributionOptions(), use_cache=False))
    for index, image in enumerate(images):
        np.testing.assert_array_equal(results[index].values, dn.explain(model, image, SEGMENTS, 0).values)
    assert results[0].evaluations == 512
    difference = np.linalg.norm(results[0].values - on_cpu.values)
    assert difference < 2 * np.linalg.norm([results[0].errors, on_cpu.errors])


def test_cheap_passes_follow_a_mutation_of_the_weights(model, simulated_gpu):
    expected = -dn.explain(model, create_photo(), SEGMENTS, 0, budget=64).values
    model.module[-1].weight.neg_()
    np.testing.assert_allclose(
        dn.explain(model, create_photo(), SEGMENTS, 0, budget=64).values, expected, atol=1e-6
    )


def test_a_stream_is_decoded_on_other_threads_in_order(model, simulated_gpu):
    threads, counts = set(), []

    def read_photo(seed):
        threads.add(threading.get_ident())
        if seed < 0:
            raise dn.DissonanceError("Cannot read the photo.")
        return create_photo(seed % 7)

    expected = np.vstack(
        [compute_reference_logits(create_convnet(), create_photo(seed)) for seed in range(7)]
    )
    logits = model.logits(Stream(range(140), read_photo, lambda done, total: counts.append(done)))
    np.testing.assert_allclose(logits, np.tile(expected, (20, 1)), atol=1e-5)
    assert counts == list(range(1, 141))
    assert threading.get_ident() not in threads
    with pytest.raises(dn.DissonanceError, match="Cannot read"):
        model.logits(Stream([0, -1, 1], read_photo))


def test_every_batch_is_queued_before_any_output_is_copied(monkeypatch):
    events, copy = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: events.append("copy") or copy(tensor))
    engine = engines.TorchEngine(lambda batch: events.append("pass") or (batch,), torch.device("cpu"))
    rows = np.arange(12, dtype=np.float32)[:, None]
    np.testing.assert_array_equal(engine.run(rows)[0], rows)
    assert events == ["pass"] * 3 + ["copy"]


def test_another_threads_pass_does_not_enter_the_search_for_local_games(model, monkeypatch):
    """Its layer calls would be counted as the probe's, and the wrong call chosen as the feature map."""
    image, create_probe = create_photo(), local_games.create_probe_input
    expected = dn.explain(model, image, SEGMENTS, 0, budget=64).values
    inference.release_engines(model)
    other = threading.Thread(target=model.network, args=[model.prepare(image)[None]])

    def start_other_pass(model):
        if other.ident is None:
            other.start()
            other.join(0.3)  # It must still be blocked after this timeout.
        return create_probe(model)

    monkeypatch.setattr(local_games, "create_probe_input", start_other_pass)
    np.testing.assert_array_equal(dn.explain(model, image, SEGMENTS, 0, budget=64).values, expected)
    other.join()
