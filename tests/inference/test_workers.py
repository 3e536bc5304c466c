"""Real Dask workers, in processes that can see neither the user's code nor their files."""

import os
import subprocess
import sys

import distributed
import numpy as np
import pandas as pd
import pytest
from builders import create_grid_study
from networks import IMAGENET_NORMALIZATION, create_convnet, create_photo
from synthetic_scenes import SIDE, write_synthetic_dataset
from torch import nn

import dissonance as dn
from dissonance.inference import Executor, LazyImage, compute_embeddings, embed_images, predict_classes
from dissonance.lenses.concepts.analysis import image as per_image
from dissonance.study.explanations import read_model_values


class Private(nn.Module):
    """A class that the workers cannot import."""

    def __init__(self):
        super().__init__()
        self.inner = create_convnet()

    def forward(self, batch):
        return self.inner(batch)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A scheduler's address, and its two workers."""
    with (
        distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as local,
        distributed.Client(local) as client,
    ):
        command_line = [sys.executable, "-m", "distributed.cli.dask_worker", local.scheduler_address]
        command_line += ["--no-nanny", "--no-dashboard", "--nthreads", "1", "--host", "127.0.0.1"]
        directories = [tmp_path_factory.mktemp("worker") for _ in range(2)]
        workers = [
            subprocess.Popen(
                command_line, cwd=directory, env=os.environ | {"DISSONANCE_CACHE": str(directory)}
            )
            for directory in directories
        ]
        try:
            client.wait_for_workers(2, timeout=120)
            yield local.scheduler_address, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def test_concepts_are_equal_and_only_what_the_cache_lacks_is_sent(cluster, tmp_path, monkeypatch):
    root, cache = write_synthetic_dataset(tmp_path / "data", ["bar", "pier"], per_scene=3), tmp_path / "there"
    model, sent_jobs, original_map = (
        dn.load_model(Private(), input_size=SIDE, device="cpu", **IMAGENET_NORMALIZATION),
        [],
        Executor.map,
    )
    expected = dn.concepts(root, model, random_weights=True, cache=tmp_path / "here")
    strict = dn.concepts(root, model, delta=0.2, cache=tmp_path / "here")

    def record_jobs(self, function, model, jobs):
        return original_map(self, function, model, (sent_jobs.append(job[1]) or job for job in jobs))

    def check(reference, address=cluster[0], **options):
        sent_jobs.clear()
        result = dn.concepts(root, model, cache=cache, scheduler=address, **options)
        for table in ("scores", "by_scene"):
            pd.testing.assert_frame_equal(getattr(result, table), getattr(reference, table), check_exact=True)
        np.testing.assert_equal(result.examples, reference.examples)

    monkeypatch.setattr(Executor, "map", record_jobs)
    monkeypatch.setitem(per_image.METHODS, "deconvolution", None)  # So it can only be done on a worker.
    check(expected, random_weights=True)
    assert len(sent_jobs) == 12
    check(expected, "nonsense://127.0.0.1:1", random_weights=True)
    next(cache.glob("*-*.npz")).write_bytes(b"damaged")
    check(expected, random_weights=True)
    assert len(sent_jobs) == 1
    check(strict, delta=0.2)
    assert len(sent_jobs) == 6 and all(seen for *_, seen in sent_jobs)


@pytest.mark.filterwarnings("ignore:.* s a pass on")
@pytest.mark.parametrize("kind", ["clip", "smolvlm"])
def test_a_model_that_takes_the_labels_gives_the_same_values(kind, cluster, tiny, tmp_path):
    local_study, remote_study = (
        create_grid_study(tmp_path / name, ["cat", "dog"], 1, 1, 3) for name in ("here", "there")
    )
    dn.explain_study(local_study, tiny(kind)[0], budget=16)
    dn.explain_study(remote_study, tiny(kind)[0], budget=16, scheduler=cluster[0])
    for image, values in read_model_values(local_study)[kind].items():
        np.testing.assert_allclose(read_model_values(remote_study)[kind][image], values, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Private is right on")
def test_results_are_whole_and_equal_when_a_worker_is_killed(cluster, tmp_path):
    address, workers = cluster
    model = dn.load_model(
        Private(), classes=["kite", "teapot", "other"], input_size=32, **IMAGENET_NORMALIZATION
    )
    local_study, remote_study = (
        create_grid_study(tmp_path / name, per_class=10) for name in ("here", "there")
    )

    def kill(stage, done, total):
        if done == 5:
            workers[0].kill()

    dn.explain_study(local_study, model, budget=200)
    assert len(dn.explain_study(remote_study, model, budget=200, scheduler=address, progress=kill)) == 20
    assert workers[0].wait(10) != 0
    assert workers[1].poll() is None
    np.testing.assert_equal(read_model_values(remote_study), read_model_values(local_study))


def test_a_bad_address_is_one_error(tmp_path):
    model = dn.load_model(
        create_convnet(), classes=["kite", "teapot", "other"], input_size=32, **IMAGENET_NORMALIZATION
    )
    with pytest.raises(dn.DissonanceError, match="Cannot reach a Dask scheduler"):
        dn.explain_study(create_grid_study(tmp_path / "s"), model, scheduler="nonsense://127.0.0.1:1")


def test_predictions_and_embeddings_come_back_in_order(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("DISSONANCE_CACHE", str(tmp_path))
    monkeypatch.setattr("dissonance.inference.executor._IMAGES_PER_REMOTE_JOB", 3)
    model = dn.load_model(Private(), input_size=32, device="cpu", **IMAGENET_NORMALIZATION)
    pixels, executor = [create_photo(seed, (40, 56)) for seed in range(8)], Executor(cluster[0], "cpu")
    images = [LazyImage.from_array(image) for image in pixels]
    embeddings = compute_embeddings(model, images, executor=executor)
    np.testing.assert_allclose(embeddings, embed_images(model, pixels), atol=1e-6)
    choices = predict_classes(model, images, executor=executor).choices
    assert choices.tolist() == model.logits(pixels).argmax(axis=1).tolist()
