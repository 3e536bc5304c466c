"""`dn.compare`, and people's evidence without ranks. All images and people are simulated."""

import numpy as np
import pandas as pd
import pytest
from builders import make_grid_segments
from PIL import Image

import dissonance as dn
from dissonance.io.segmentation import pool
from dissonance.lenses.segments.analysis import scoring
from dissonance.lenses.segments.analysis.inputs import People
from dissonance.lenses.segments.measures import compute_weighted_tau
from dissonance.shapley.estimate import ShapleyEstimate
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Reference

N, SHAPE = 12, (32, 40)
GRID = make_grid_segments(4, 5)
NAMES = [f"kite-{number:02}" for number in range(N)]
FAST_OPTIONS = {"segments": [GRID] * N, "measures": ["tau"], "resamples": 200}


def make_gaussian(centre):
    return np.exp(-((np.indices(SHAPE).T - centre) ** 2).sum(axis=2).T / 120)


def simulate_data(seed=0, spread=9):
    """Return images, a map of each one's object, and four people's maps of it."""
    rng = np.random.default_rng(seed)
    centres = rng.normal([16, 20], spread, (N, 2)).clip(4, 28)
    people = np.array([[make_gaussian(rng.normal(centre, 2)) for _ in range(4)] for centre in centres])
    return (
        rng.integers(0, 256, (N, *SHAPE, 3), dtype=np.uint8),
        np.array(list(map(make_gaussian, centres))),
        people,
    )


IMAGES, OBJECTS, PEOPLE = simulate_data()
NOISE = np.random.default_rng(1).random((N, 4, 5))


@pytest.mark.parametrize("people", [PEOPLE, PEOPLE > 0.4], ids=["maps", "masks"])
def test_compare_equals_the_report_of_a_study(people, tmp_path):
    for index, name in enumerate(NAMES):
        maps = {"aligned": OBJECTS[index], "noise": NOISE[index], "objects": OBJECTS[index] > 0.5}
        maps |= {f"crowd/{person}": entry for person, entry in zip("zbya", people[index], strict=True)}
        for directory, pixels in maps.items():
            (tmp_path / directory).mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / directory / name, pixels)
        (tmp_path / "photos/kite").mkdir(parents=True, exist_ok=True)
        Image.fromarray(IMAGES[index]).save(tmp_path / f"photos/kite/{name}.png")
    settings = {"analysis": {"resamples": 100}}
    study = dn.init_study(tmp_path / "s", tmp_path / "photos", label_level=1, n_segments=8, settings=settings)
    for directory, kind in {
        "aligned": "model",
        "noise": "model",
        "objects": "mask",
        "crowd": "human",
    }.items():
        dn.import_data(study, tmp_path / directory, kind=kind)
    report = dn.analyse_study(study)
    result = dn.compare(
        IMAGES,
        {"aligned": OBJECTS, "noise": NOISE},
        {"crowd": people},
        masks=OBJECTS > 0.5,
        names=NAMES,
        labels=["kite"] * N,
        n_segments=8,
        resamples=100,
    )
    assert result.findings == report.findings
    assert repr(result.records) == repr(report.records)
    assert {"measures", "sources", "between_sources"} < result.tables.keys()
    for name, table in result.tables.items():
        pd.testing.assert_frame_equal(table, report.tables[name])


def test_records_match_the_tables_for_measures_of_either_direction():
    models = {"accurate": OBJECTS, "noise": NOISE}
    result = dn.compare(IMAGES, models, {"crowd": PEOPLE}, **FAST_OPTIONS | {"measures": ["emd"]})
    summary = result.tables["measures"].set_index(["model", "measure"])
    assert len(result.records.scores) == len(summary) == 4
    for measure, select_best, win in (("tau", max, Verdict.HIGHER), ("emd", min, Verdict.LOWER)):
        records = result.records.select(measure=measure, dataset="crowd")
        leader, row = records.find_leader(win), summary.loc["accurate", measure]
        assert (leader.subject, leader.item_count) == ("accurate", N)
        assert list(leader.estimate) == row[["score", "score_low", "score_high"]].tolist()
        assert (leader.chance, leader.people.value) == (row["shuffled"], row["human"])
        assert leader.baseline == select_best(row[["shuffled", "centre", "largest"]])
        assert records.get_verdict(leader, Reference.CHANCE) is win
        assert records.get_verdict(leader, Reference.BASELINE) is win
        (contrast,) = records.select(subject="noise").list_contrasts(Reference.CHANCE)
        assert contrast.verdict is Verdict.UNDECIDED and contrast.power.detectable > 0


def test_the_ceiling_is_each_person_against_the_mean_of_the_others():
    scale = np.array([1, 10, 100, 1000])[:, None, None]  # The scale must not change a person's weight.
    row = dn.compare(IMAGES, {"aligned": OBJECTS}, PEOPLE * scale, **FAST_OPTIONS).tables["measures"].iloc[0]
    expected = []
    for model, maps in zip(OBJECTS, PEOPLE, strict=True):
        model, values = pool(model, GRID), np.array([pool(entry / entry.sum(), GRID) for entry in maps])
        for person, entry in enumerate(values):
            others = np.delete(values, person, axis=0).mean(axis=0)
            pairs = [(entry, others), (model, others), (model, values.mean(axis=0))]
            expected.append([compute_weighted_tau(*pair) for pair in pairs])
    actual = row[["human", "against_others", "score"]].tolist()
    assert actual == pytest.approx(np.mean(expected, axis=0), abs=0.003)
    assert row["human_low"] < row["human"] < row["human_high"]


def test_the_order_of_images_people_and_models_changes_nothing():
    order = np.random.default_rng(0).permutation(N)
    first = dn.compare(IMAGES, {"a": OBJECTS, "b": NOISE}, PEOPLE, names=NAMES, **FAST_OPTIONS)
    models, people = {"b": NOISE[order], "a": OBJECTS[order]}, PEOPLE[order][:, [2, 0, 3, 1]]
    second = dn.compare(IMAGES[order], models, people, names=np.array(NAMES)[order], **FAST_OPTIONS)
    for name in ("measures", "scores", "comparisons", "people_agreement"):
        pd.testing.assert_frame_equal(first.tables[name], second.tables[name], check_exact=True)


def test_several_processes_give_the_same_tables_as_one(monkeypatch):
    arguments = IMAGES, {"aligned": OBJECTS, "noise": NOISE}, PEOPLE
    sequential = dn.compare(*arguments, segments=[GRID] * N, resamples=100).tables
    monkeypatch.setattr(scoring, "_IMAGES_PER_PROCESS", 1)
    monkeypatch.setattr(scoring.joblib, "cpu_count", lambda: 2)
    monkeypatch.setattr(scoring, "score_model", None)  # Only other processes can score now.
    for name, table in dn.compare(*arguments, segments=[GRID] * N, resamples=100).tables.items():
        pd.testing.assert_frame_equal(table, sequential[name], check_exact=True)


def test_explanations_supply_segments_and_errors():
    explanations = [
        dn.Explanation(
            pool(entry, GRID),
            np.full(20, 50.0),
            evaluations=16,
            capped=True,
            model="net",
            label="kite",
            prediction=0,
            engine="",
            image=image,
            segments=GRID,
        )
        for image, entry in zip(IMAGES, OBJECTS, strict=True)
    ]
    result = dn.compare(IMAGES, {"Shapley": explanations, "map": OBJECTS}, PEOPLE, measures=["tau"])
    with pytest.warns(dn.DissonanceWarning, match="Shapley .* too rough"):
        assert result.tables["measures"]["score"].nunique() == 1
    with pytest.raises(dn.DissonanceError, match="one set of segments"):
        dn.compare(IMAGES, {"Shapley": explanations}, PEOPLE, segments=[GRID[::-1]] * N)


def test_more_passes_are_advised_where_shapley_error_could_explain_the_difference():
    """The model is one more person, but its values are estimated with noise."""
    rng, masses = np.random.default_rng(0), [pool(entry, GRID) for entry in PEOPLE[:, 0]]
    errors = [np.full(20, 0.3 * mass.std()) for mass in masses]
    values = [rng.normal(mass, error) for mass, error in zip(masses, errors, strict=True)]
    for stated in (0, 1):
        net = [
            ShapleyEstimate(entry, stated * error, 16, False)
            for entry, error in zip(values, errors, strict=True)
        ]
        findings = " ".join(dn.compare(IMAGES, {"net": net}, PEOPLE[:, 1:], **FAST_OPTIONS).findings)
        assert ("use more passes" in findings) == stated


def test_large_images_keep_their_own_segments_and_are_drawn():
    images, segments = IMAGES[:2].repeat(15, 1).repeat(15, 2), np.kron(GRID, np.ones((15, 15), np.uint8))
    result = dn.compare(
        images, {"aligned": OBJECTS[:2]}, PEOPLE[:2], **FAST_OPTIONS | {"segments": [segments] * 2}
    )
    assert result.tables["measures"]["score"].item() > 0.8
    assert {"heat_maps", "top_five"} < result.figures.keys()


def test_the_answer_says_when_the_centre_beats_the_models():
    images, objects, people = simulate_data(spread=2)
    models = {
        name: objects + np.kron(noise, np.ones((8, 8))) for name, noise in (("a", NOISE), ("b", 1 - NOISE))
    }
    report = dn.compare(images, models, people, kind="fixations", **FAST_OPTIONS).report
    assert report.question == "Do the models look where viewers do?"
    assert len(report.answer) <= 3
    assert report.answer[0].endswith(("the centre beats both models.", "the centre does better."))
    assert "click" not in " ".join([report.subtitle, *report.findings, *report.methods])


def test_several_sources_are_reported_with_their_agreement(tmp_path):
    sources = {"crowd": PEOPLE, "the same, pooled": PEOPLE.sum(axis=1), "unrelated": NOISE}
    result = dn.compare(IMAGES, {"aligned": OBJECTS}, sources, credit="Holm (1979)", **FAST_OPTIONS)
    taus = result.tables["sources"].set_index("source")
    assert taus["human"].notna().tolist() == [True, False, False]
    assert taus["score"]["unrelated"] < 0.2 < 0.8 < taus["score"]["crowd"]
    pairs = result.tables["between_sources"].set_index(["source_a", "source_b"])["tau"]
    assert pairs["crowd", "unrelated"] < 0.2 < 0.95 < pairs["crowd", "the same, pooled"]
    labels = [label.get_text() for label in result.figures["sources"].axes[0].get_yticklabels()]
    assert [label.splitlines()[0] for label in labels] == list(sources)
    assert result.report.answer[0] == (
        "aligned looks where people do more than chance or a simple baseline would explain "
        "against crowd and the same, pooled."
    )
    assert "could have shown a difference of" in " ".join(result.findings)
    assert "Holm (1979)" in result.save(tmp_path / "report").read_text("utf-8")


def test_missing_and_blank_maps_are_left_out_and_named():
    maps = [None, np.zeros((4, 5)), *NOISE[2:]]
    people = [{"ann": entry[0], f"guest {index}": entry[1]} for index, entry in enumerate(PEOPLE)]
    result = dn.compare(IMAGES, {"a": maps}, people, **FAST_OPTIONS)
    with pytest.warns(dn.DissonanceWarning, match=r"10 of 12 images|no place: models\['a'\]\[1\]") as caught:
        assert len(result.tables["scores"]) == N - 2
    assert len(caught) == 2
    assert "maps by 13 people" in result.report.subtitle


def test_selections_without_ranks_are_of_segments_and_as_large_as_a_persons():
    chosen = {"a": np.array([1.0, 1, 0, 0, 0]), "b": np.array([1.0, 1, 1, 1, 0])}
    target = People.from_unranked("picks", "selections", {"image": chosen}).targets["image"]
    assert (target.size, target.per_pixel) == (3, False)
    np.testing.assert_allclose(target.distribution, np.array([2, 2, 1, 1, 0]) / 6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": IMAGES / 255}, r"images\[0\]: An image must be uint8"),
        ({"images": []}, "at least one"),
        ({"models": list(NOISE)}, "must name each"),
        ({"models": {"a": NOISE[1:]}}, "11 entries, but there are 12 images"),
        ({"models": {"a": NOISE * np.nan}}, "NaN"),
        ({"models": {"a": NOISE * 0}}, "missing or blank"),
        ({"models": {"a": NOISE[:, :, :4].repeat(4, 1).repeat(4, 2)}}, 'fit="stretch"'),
        ({"models": {"a": OBJECTS.transpose(0, 2, 1)}, "fit": "stretch"}, "transposed or rotated"),
        ({"models": {"a": ["map.npy"] * N}}, "one map of numbers"),
        ({"people": None}, "`people` and `masks` are both None"),
        ({"people": [3] * N}, r"people\[0\] must be an array"),
        ({"people": PEOPLE - 0.5}, "negative"),
        ({"people": IMAGES}, "colour image"),
        ({"people": [PEOPLE[0, 0], *PEOPLE[1:]]}, "are pooled maps, and some"),
        ({"kind": "boxes"}, "one value inside"),
        ({"names": ["a"] * N}, "repeats a"),
        ({"measures": ["auc"]}, "unknown name 'auc'"),
        ({"segments": [GRID + 1] * N}, "from 0"),
    ],
)
def test_bad_input_is_rejected_with_its_cause(arguments, message):
    with pytest.raises(dn.DissonanceError, match=message):
        dn.compare(**{"images": IMAGES, "models": {"a": NOISE}, "people": PEOPLE} | FAST_OPTIONS | arguments)


def test_tied_models_have_no_leader_and_distinct_labels():
    names = [f"experiment_resnet50_seed{seed}_final_checkpoint_best" for seed in (1, 2)]
    report = dn.compare(IMAGES, dict.fromkeys(names, OBJECTS), PEOPLE, **FAST_OPTIONS).report
    assert report.summary["implicit"]["closest"] is None
    assert report.findings[0].startswith("There are too few data to tell which model is closest")
    assert "the difference is 0.00, corrected p = 1.000" in " ".join(report.findings)
    assert "eed1" in report.lead.text and "eed2" in report.lead.text
