"""The comparison's verdicts. People are simulated, except in the `real_maps` fixture."""

import numpy as np
import pandas as pd
import pytest
from builders import create_grid_study, make_grid_segments

import dissonance as dn
from dissonance.io.segmentation import pool_map
from dissonance.lenses.segments.analysis.agreement import compute_model_agreement
from dissonance.lenses.segments.analysis.implicit import compare_with_people
from dissonance.lenses.segments.analysis.inputs import Attribution, People, SegmentedImage, SegmentSettings
from dissonance.lenses.segments.analysis.lens import choose_model, compare_accuracies
from dissonance.lenses.segments.measures import Geometry
from dissonance.lenses.segments.report.implicit import (
    build_agreement_figure,
    write_implicit_opening,
    write_source_findings,
)
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Reference

KINDS = ["patch-ratings", "discrimination", "localisation", "free-gaze", "object-gaze", "saliency-gaze"]
SETTINGS = SegmentSettings(resamples=200)
GRID = {str(i): SegmentedImage(Geometry.from_segments(make_grid_segments(4, 5))) for i in range(30)}


@pytest.fixture(scope="module")
def real_maps(data, tmp_path_factory):
    """The photos with real people's maps, and two sets of white noise."""
    directory, rng = tmp_path_factory.mktemp("real"), np.random.default_rng(0)
    photos = sorted((data / "human-maps/images").iterdir())
    labels = pd.DataFrame({"image": [photo.name for photo in photos], "label": "scene"})
    labels.to_csv(directory / "labels.csv", index=False)
    dn.init_study(directory / "study", photos[0].parent, labels=directory / "labels.csv", classes="own")
    study = dn.open_study(directory / "study")
    segments = {image: study.segments(image) for image in study.items}
    images = {
        image: SegmentedImage(Geometry.from_segments(segment_map)) for image, segment_map in segments.items()
    }

    def pool_maps(pixels):
        return {image: pool_map(pixels(image), segment_map) for image, segment_map in segments.items()}

    sources = [
        People.from_maps(
            kind, pool_maps(lambda i, k=kind: np.load(data / f"human-maps/{k}/{i}.npy").clip(0)), images
        )
        for kind in KINDS
    ]
    noise = {
        name: {
            image: Attribution(mass, True)
            for image, mass in pool_maps(lambda _: rng.random((100, 100))).items()
        }
        for name in ("noise", "more noise")
    }
    return images, sources, noise


def test_white_noise_beats_no_baseline_on_any_measure_against_real_maps(real_maps):
    images, sources, noise = real_maps
    results = compare_with_people(images, {"noise": noise["noise"]}, sources, SETTINGS)
    for result in results:
        tests = result.comparisons
        assert tests["measure"].nunique() == 7
        assert not (tests["closer"] == "noise").any(), result.people.name
        assert all(
            f"({result.people.name})" in text for text in write_source_findings(result, all_measures=True)
        )
    assert write_implicit_opening(results)[0].startswith(
        "There are too few data to tell whether noise looks where people do more than by chance"
    )
    taus = results[0].taus.iloc[0]
    assert taus[["score", "largest", "centre"]].tolist() == pytest.approx([-0.03, 0.08, 0.21], abs=0.08)


def test_the_opening_and_the_lead_chart_state_the_same_verdicts():
    rng = np.random.default_rng(0)
    truth = dict(zip(GRID, rng.normal(size=(30, 20)), strict=True))
    people = People.from_maps("maps", {image: np.exp(values) for image, values in truth.items()}, GRID)
    models = {
        "noise": {image: Attribution(rng.normal(size=20)) for image in GRID},
        "aligned": {image: Attribution(values) for image, values in truth.items()},
    }
    (result,) = compare_with_people(GRID, models, [people], SETTINGS, measures=["tau"])
    assert write_implicit_opening([result])[:2] == [
        "aligned looks where people do more than chance or a simple baseline would explain.",
        "aligned is closest to people.",
    ]
    labels = [label.get_text() for label in build_agreement_figure(result).figure.axes[0].get_yticklabels()]
    assert labels == ["aligned\n(beats every baseline)", "noise\n(not shown to beat chance)"]


def test_two_sets_of_white_noise_do_not_agree(real_maps):
    images, _, noise = real_maps
    assert abs(compute_model_agreement(images, noise, SETTINGS).pairs["tau"].item()) < 0.12


def test_shapley_values_are_divided_by_area_against_maps_but_not_clicks():
    images = {"a": SegmentedImage(Geometry.from_segments(np.array([[0, 0, 0, 0, 1, 1, 2]])))}
    values = np.array([4.0, 3, 2])
    models = {"shapley": {"a": Attribution(values)}, "map": {"a": Attribution(values, pixel_map=True)}}
    sources = [
        People.from_clicks("clicks", {"a": {"p": [0, 1]}}, images, 0.1),
        People.from_maps("maps", {"a": values}, images),
        People.from_masks("masks", {"a": np.array([0.1, 0.5, 1])}),
    ]
    taus = [
        result.scores["tau"].tolist() for result in compare_with_people(images, models, sources, SETTINGS)
    ]
    np.testing.assert_allclose(taus, [[1, -1], [1, 1], [1, 1]])


def simulate_clicks(truth, rng):
    rankings = {
        image: {str(p): np.argsort(-worth + rng.normal(0, 0.5, 20))[:8].tolist() for p in range(4)}
        for image, worth in zip(GRID, truth, strict=True)
    }
    return People.from_clicks("clicks", rankings, GRID, 0.1)


def test_only_precise_values_are_declared_below_a_person():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(30, 20))
    noisy = dict(zip(GRID, truth + rng.normal(0, 2, truth.shape), strict=True))
    models = {
        "exact": {image: Attribution(values) for image, values in noisy.items()},
        "rough": {
            image: Attribution(values, False, np.full(20, 2.0), 0.9) for image, values in noisy.items()
        },
    }
    result = compare_with_people(GRID, models, [simulate_clicks(truth, rng)], SETTINGS, measures=["tau"])[0]
    verdicts = {(test.subject, test.kind): test.verdict for test in result.records.contrasts}
    assert verdicts["exact", Reference.PEOPLE] is Verdict.LOWER
    assert verdicts["rough", Reference.PEOPLE] is Verdict.TOO_NOISY
    assert verdicts["rough", Reference.CHANCE] is Verdict.HIGHER


def test_estimation_error_gives_no_verdict_between_equal_models():
    rng = np.random.default_rng(0)
    truth = dict(zip(GRID, rng.normal(size=(30, 20)), strict=True))
    people = People.from_maps("maps", {i: np.exp(v + rng.normal(0, 0.5, 20)) for i, v in truth.items()}, GRID)
    models = {
        "exact": {i: Attribution(v) for i, v in truth.items()},
        "estimated": {
            i: Attribution(rng.normal(v, 0.4), False, np.full(20, 0.4), 0.37) for i, v in truth.items()
        },
    }
    tests = compare_with_people(GRID, models, [people], SETTINGS, measures=["tau", "ndcg"])[0].comparisons
    pairs = tests[tests["against"] == "models"]
    assert (pairs["p"] < 0.01).all() and (pairs["closer"] == "cannot tell").all()


def test_a_choice_is_corrected_over_all_criteria():
    rng = np.random.default_rng(0)
    models = {name: {image: Attribution(rng.normal(size=20)) for image in GRID} for name in "ab"}
    sources = [People.from_maps(str(n), {image: rng.random(20) for image in GRID}, GRID) for n in range(3)]
    pairs = compare_accuracies({"a": dict.fromkeys("uvwxyz", True), "b": dict.fromkeys("uvwxyz", False)})
    assert choose_model(["a", "b"], pairs, []).best == "a"
    results = compare_with_people(
        GRID, models, sources, SETTINGS, measures=["tau"], accuracy_p=pairs["p"].tolist()
    )
    choice = choose_model(["a", "b"], pairs, results)
    assert choice.pairs["p_holm"].item() == pytest.approx(4 * 2 / 2**6)
    assert choice.best is None


@pytest.mark.parametrize("n_images", [1, 2])
def test_few_images_are_too_little_data(tmp_path, n_images):
    study, rng = create_grid_study(tmp_path / "s", ["kite"], per_class=n_images), np.random.default_rng(0)
    for name, kind in {"a": "model", "b": "model", "gaze": "human"}.items():
        (tmp_path / name).mkdir()
        for image in study.items:
            np.save(tmp_path / name / f"{image}.npy", rng.random((3, 4)))
        dn.import_data(study, tmp_path / name, kind=kind)
    analysis = dn.analyse_study(study)
    tests = [text for text in analysis.findings if "to tell" in text]
    assert len(tests) >= 3 and all("too few data" in text and "(gaze)" in text for text in tests[:3])
    assert not [text for text in analysis.findings if " is above " in text and "too few data" not in text]
    assert "–" not in " ".join(analysis.findings)
    assert analysis.figures["agreement"].axes
