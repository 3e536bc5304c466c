import errno
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from builders import create_grid_study, make_grid_segments
from networks import IMAGENET_NORMALIZATION, create_convnet, create_photo
from server_helpers import edit_settings

import dissonance as dn
from dissonance.collect.orderings import open_reveal
from dissonance.concurrency import map_overlapped
from dissonance.study import schema
from dissonance.study.database import open_transaction
from dissonance.study.explanations import read_model_values

CLASSES = ["kite", "teapot", "other"]


@pytest.fixture(autouse=True)
def disabled_export(request, monkeypatch):
    """Skip the export to OpenVINO, except in the tests that are marked as slow."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("dissonance.inference.export.is_available", lambda: False)


def load_tiny_model(seed=0, **options):
    return dn.load_model(
        create_convnet(seed=seed),
        **{"name": "tiny", "classes": CLASSES, "input_size": 32} | IMAGENET_NORMALIZATION | options,
    )


@pytest.mark.filterwarnings("ignore:tiny had other weights")
def test_cache_follows_all_that_results_depend_on(tmp_path):
    study, model = create_grid_study(tmp_path / "s", per_class=1), load_tiny_model()

    def is_cached(model, **options):
        return dn.explain_study(study, model, **options)["cached"].all()

    assert [
        is_cached(model),
        is_cached(model),
        is_cached(model, budget=32),
        is_cached(load_tiny_model(seed=1)),
        is_cached(model),
    ] == [
        False,
        True,
        False,
        False,
        True,
    ]
    assert not is_cached(load_tiny_model(classes=CLASSES[::-1]))
    settings = study.path / "study.toml"
    settings.write_text(settings.read_text("utf-8").replace("[124, 116, 104]", '"white"'), "utf-8")
    assert not read_model_values(dn.open_study(study))
    assert not is_cached(model)


def test_a_label_that_the_model_lacks_is_named_before_any_work(tmp_path):
    study = create_grid_study(tmp_path / "s")
    with pytest.raises(dn.DissonanceError, match=r"other: The label 'teapot'.*'tea pots'"):
        dn.explain_study(
            study, [load_tiny_model(), load_tiny_model(name="other", classes=["kite", "tea pots", "x"])]
        )
    assert not read_model_values(study)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:tiny is right on")
@pytest.mark.filterwarnings("ignore:For tiny, the usual")
def test_a_kill_loses_at_most_the_current_image(tmp_path):
    study, fresh = (create_grid_study(tmp_path / name, per_class=6) for name in "ab")
    (tmp_path / "tiny.toml").write_text(
        f'architecture = "networks:create_convnet"\nclasses = {CLASSES}\ninput_size = 32'
        "\nmean = [0.485, 0.456, 0.406]\nstd = [0.229, 0.224, 0.225]"
    )
    command_line = [
        sys.executable,
        "-m",
        "dissonance",
        "explain",
        study.path,
        "--model",
        tmp_path / "tiny.toml",
        "--budget",
        "600",
    ]
    with subprocess.Popen(
        command_line, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    ) as process:
        while process.poll() is None and len(list(study.path.glob("results/*/*.json"))) < 4:
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.02)
        process.kill()
    assert 3 <= dn.explain_study(study, tmp_path / "tiny.toml", budget=600)["cached"].sum() < 12
    dn.explain_study(fresh, tmp_path / "tiny.toml", budget=600)
    np.testing.assert_equal(read_model_values(study), read_model_values(fresh))


@pytest.fixture(scope="module")
def models():
    """Two sets of weights under one name."""
    return load_tiny_model(), load_tiny_model(seed=1)


@pytest.fixture
def explained(tmp_path, models):
    study = create_grid_study(tmp_path / "s", per_class=2)
    dn.explain_study(study, models[0], budget=32)
    return study, read_model_values(study)


def test_a_run_that_fails_leaves_the_finished_one_of_that_name(explained, models, tmp_path, monkeypatch):
    study, previous_values = explained
    (tmp_path / "tiny.pt").write_bytes(b"PK\x03\x04")
    for source in ("rsnet18", tmp_path / "tiny.pt", []):
        with pytest.raises(dn.DissonanceError):
            dn.explain_study(study, source)

    def raise_interrupt(stage, done, total):
        if done > 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dn.explain_study(study, models[1], budget=32, progress=raise_interrupt)

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", raise_disk_full)
        dn.explain_study(study, models[1], budget=32)
    np.testing.assert_equal(read_model_values(study), previous_values)
    assert not list(study.path.rglob("*.tmp"))
    with pytest.warns(dn.DissonanceWarning, match="other weights"):
        rows = dn.explain_study(study, models[1], budget=32)
    assert rows["cached"].sum() == 2


def import_recognitions(study, **options):
    rows = pd.DataFrame({"participant": ["p"], "image": "kite-0", "ordering": "Tiny", "segments": 3})
    dn.import_data(study, rows, **options)


def freeze_orderings(study):
    open_reveal(edit_settings(study, "select", people=0), "real")


def import_without_a_record_of_weights(study):
    import_recognitions(study)
    with open_transaction(study) as connection:
        connection.execute(schema.facts.delete())


@pytest.mark.parametrize(
    "present", [import_recognitions, freeze_orderings, import_without_a_record_of_weights]
)
def test_a_presented_name_rejects_other_weights(explained, models, present):
    study, previous_values = explained
    present(study)
    for other in (models[1], load_tiny_model(classes=CLASSES[::-1])):
        with pytest.raises(dn.DissonanceError, match='name = "tiny-2"'):
            dn.explain_study(study, other, budget=32)
    np.testing.assert_equal(read_model_values(study), previous_values)
    assert not dn.explain_study(study, models[0], budget=16)["cached"].any()


@pytest.mark.parametrize("present", [import_recognitions, freeze_orderings])
def test_deleting_results_does_not_free_a_name_that_people_saw(explained, models, present, tmp_path):
    study, previous_values = explained
    present(study)
    shutil.rmtree(study.path / "results")
    (tmp_path / "maps").mkdir()
    np.save(tmp_path / "maps/kite-0.npy", np.eye(3, 4))
    with pytest.raises(dn.DissonanceError, match="another --name"):
        dn.import_data(study, tmp_path / "maps", kind="model", name="tiny")
    with pytest.raises(dn.DissonanceError, match="a name of its own"):
        dn.explain_study(study, models[1], budget=32)
    dn.explain_study(study, models[0], budget=32)
    np.testing.assert_equal(read_model_values(study), previous_values)


def test_recognitions_that_arrive_during_a_run_stay_with_the_old_weights(explained, models):
    study, previous_values = explained

    def import_at_end(stage, done, total):
        if done == total:
            import_recognitions(study, replace=True)

    with pytest.raises(dn.DissonanceError, match="a name of its own"):
        dn.explain_study(study, models[1], budget=32, progress=import_at_end)
    np.testing.assert_equal(read_model_values(study), previous_values)


def test_a_dry_run_keeps_no_name(explained, models):
    import_recognitions(explained[0], simulated=True)
    with pytest.warns(dn.DissonanceWarning, match="other weights"):
        dn.explain_study(explained[0], models[1], budget=32)


def test_a_budget_over_the_limit_is_refused(tmp_path, run):
    with pytest.raises(dn.DissonanceError, match=r"budget.*16384"):
        run("explain", create_grid_study(tmp_path / "s").path, "--model", "resnet18", "--budget", 20000)


def test_an_explanation_saves_and_loads(models, tmp_path):
    result = dn.explain(models[0], create_photo(), make_grid_segments(2, 2, 16), "teapot")
    loaded = type(result).load(result.save(tmp_path / "teapot"))
    np.testing.assert_equal(vars(loaded), vars(result))
    assert [type(part) for part in (loaded.label, loaded.evaluations, loaded.rough)] == [str, int, bool]
    np.savez(tmp_path / "pickled.npz", **vars(result) | {"model": np.array({}, object)})
    (tmp_path / "cut").write_bytes((tmp_path / "teapot").read_bytes()[:300])
    for name in ("pickled.npz", "cut"):
        with pytest.raises(dn.DissonanceError, match="not a saved explanation"):
            type(result).load(tmp_path / name)


@pytest.mark.filterwarnings("ignore:tiny had other weights")
def test_runs_and_reports_at_once_never_mix_two_runs(explained, models):
    study, first = explained

    def read_reported_values():
        attributions = dn.analyse_study(study).segments.models.attributions["tiny"]
        return {"tiny": {image: attribution.values for image, attribution in attributions.items()}}

    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(dn.explain_study, study, m, budget=64) for m in (*models, models[1])]
        seen = [read_reported_values()]
        while not all(run.done() for run in runs):
            seen.append(read_reported_values())
    assert all(len(run.result()) == 4 for run in runs)
    complete_runs = [first]
    for model in models:
        assert dn.explain_study(study, model, budget=64)["cached"].all()
        complete_runs.append(read_model_values(study))
    for values in seen:
        assert any(
            np.array_equal(*(list(v["tiny"].values()) for v in (values, run))) for run in complete_runs
        )


@pytest.mark.slow
def test_the_export_survives_an_interruption_a_full_cache_and_damage(tmp_path, monkeypatch):
    def get_engine_name():
        return dn.explain(load_tiny_model(), create_photo(), make_grid_segments(2, 2, 16)).engine

    export, exports = torch.onnx.export, []

    def export_once(*arguments, **options):
        exports.append(exports[0] if exports else export(*arguments, **options))
        return exports[0]

    def raise_interrupt(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setenv("DISSONANCE_CACHE", str(cache := tmp_path / "cache"))
    monkeypatch.setattr(torch.onnx, "export", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        get_engine_name()
    monkeypatch.setattr(torch.onnx, "export", export_once)
    cache.write_text("A file, in which nothing can be stored.")
    assert get_engine_name() == "OpenVINO"
    cache.unlink()
    assert (get_engine_name(), get_engine_name(), len(exports)) == ("OpenVINO", "OpenVINO", 2)
    (stored,) = cache.glob("*/*")
    stored.write_bytes(stored.read_bytes()[:999])
    assert (get_engine_name(), len(exports)) == ("OpenVINO", 3)


def test_closing_overlapped_jobs_does_not_wait_for_them():
    release, ended = threading.Event(), []
    jobs = [(0, (lambda: None,)), (1, (lambda: ended.append(release.wait(30)),))]
    results = map_overlapped(lambda job: job(), jobs)
    next(results)
    results.close()
    assert not ended
    release.set()
