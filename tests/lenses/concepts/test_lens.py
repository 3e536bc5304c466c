import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
from networks import IMAGENET_NORMALIZATION
from scipy import stats
from synthetic_scenes import COLOURS, DETECTORS, SIDE, load_colour_model, save_image, write_synthetic_dataset
from torch import nn

import dissonance as dn
from dissonance.lenses.concepts.analysis import image as per_image
from dissonance.lenses.concepts.analysis.accuracy import probe_accuracy
from dissonance.lenses.concepts.analysis.plan import plan_items, select_samples
from dissonance.lenses.concepts.measures import (
    compute_jaccard,
    compute_union,
    find_active_pixels,
    pack_pixels,
    search_cover,
)
from dissonance.lenses.concepts.read import open_dataset
from dissonance.progress import ignore_progress

SCENES = ["bar", "beach", "market/indoor", "park", "pier"]


@pytest.fixture(scope="module")
def box_dataset(tmp_path_factory):
    return write_synthetic_dataset(tmp_path_factory.mktemp("box_dataset"), per_scene=12)


@pytest.fixture(scope="module")
def scene_dataset(tmp_path_factory):
    return write_synthetic_dataset(tmp_path_factory.mktemp("scenes"), SCENES, 6)


def list_lead_verdicts(result):
    return [
        label.get_text().partition("\n")[2] for label in result.report.lead.figure.axes[0].get_yticklabels()
    ]


def count_concepts_above_chance(result):
    """Count the concepts above chance and the tested ones, in the search and held out."""
    measures = ("concept_overlap", "concept_held_out_overlap")
    groups = (result.records.select(measure=measure).contrasts for measure in measures)
    return [(sum(test.verdict == "higher" for test in tests), len(tests)) for tests in groups]


@pytest.mark.parametrize("options", [{}, {"combine": "sum"}, {"method": "activation"}])
def test_a_synthetic_colour_detector_is_found(box_dataset, options):
    result = dn.concepts(box_dataset, load_colour_model(), **options)
    table = result.by_concept.set_index("concept")
    for concept, number in DETECTORS.items():
        rows = result.scores[result.scores["concept"] == concept]
        assert set(rows["map_ids"].str.split().str[0]) == {str(number)}
        assert rows["score"].min() > 0.8 and rows["held_out"].min() > 0.8
        assert table.loc[concept, ["verdict", "held_out_verdict"]].tolist() == ["above chance"] * 2
    assert "above chance" not in table.loc["blue box", ["verdict", "held_out_verdict"]].tolist()
    assert "have no scenes" in " ".join(result.findings)


@pytest.mark.parametrize("undecided_column", ["verdict", "held_out_verdict"])
def test_the_opening_names_the_concepts_that_the_chart_marks(box_dataset, undecided_column):
    result = dn.concepts(box_dataset, load_colour_model())
    result = replace(result, by_concept=result.by_concept.assign(**{undecided_column: "cannot tell"}))
    figure = result.figures["concept_scores"]
    labels = [label.get_text().rpartition(" (")[0] for label in figure.axes[0].get_yticklabels()]
    diamonds = [c for axes in figure.axes for c in axes.collections if c.get_label() == "Beats chance"]
    marked = {labels[int(row)] for collection in diamonds for _, row in collection.get_offsets()}
    opening = result.report.answer[1]
    assert marked == set(DETECTORS) == {name for name in labels if name in opening}
    assert "2 can be shown to beat chance" in opening
    assert ("only with maps chosen on other images" in opening) == (undecided_column == "verdict")


def test_shuffled_masks_show_no_excess(tmp_path):
    result = dn.concepts(write_synthetic_dataset(tmp_path, per_scene=60, shuffled=True), load_colour_model())
    assert (result.controls["excess_low"] < 0).all() and (result.controls["excess_high"] > 0).all()
    assert result.controls["score"][0] > 0.2 and "too few data to tell" in result.findings[0]
    assert list_lead_verdicts(result) == ["(not shown to beat chance)"] * 2
    assert count_concepts_above_chance(result) == [(0, 3), (0, 3)]
    assert all("could have shown a difference" in finding for finding in result.findings[:4])


def test_chance_is_the_same_search_on_the_other_images_of_the_scene(scene_dataset):
    model, samples = load_colour_model(), open_dataset(scene_dataset).samples
    scores = dn.concepts(scene_dataset, model).scores.set_index(["image", "concept"])
    first, *others = [sample for sample in samples if sample.scene == "park"]
    projections = [dn.deconvolve(model, dn.read_image(other.path)) for other in others]
    actives = [
        np.stack([find_active_pixels(projection, 0.5) for projection in stack]) for stack in projections
    ]
    for concept, mask in first.read_masks((SIDE, SIDE)).items():
        expected = np.mean([search_cover(pack_pixels(mask), active, 0.01).score for active in actives])
        assert scores.loc[(first.id, concept), "chance"] == pytest.approx(expected)


def test_chance_images_are_from_the_same_scene_and_a_larger_sample_includes_a_smaller(scene_dataset):
    samples = open_dataset(scene_dataset).samples
    chosen = select_samples(samples, 3, seed=0)
    assert set(Counter(sample.scene for sample in chosen).values()) == {3}
    assert (
        {s.id for s in select_samples(samples, 2, 0)}
        < {s.id for s in chosen}
        != {s.id for s in select_samples(samples, 3, 1)}
    )
    items = plan_items(chosen, (SIDE, SIDE), 0, ignore_progress)
    for index, item in enumerate(items):
        others = [other for other in items if index in other.chance_for]
        assert [other.sample.scene for other in others] == [item.sample.scene] * 2 and item not in others
    lone = plan_items(select_samples(samples, 1, 0), (SIDE, SIDE), 0, ignore_progress)
    assert [len(item.chance_for) for item in lone] == [4] * 5


def test_the_held_out_search_excludes_the_scored_image(tmp_path):
    """Where the same name means red in two images and green in a third, the third gets the wrong detector."""
    root = write_synthetic_dataset(tmp_path, per_scene=3)
    labels = dn.read_image(root / "masks/1.png")[..., 0]
    save_image(root / "masks/1.png", np.array([0, 2, 1, 3], np.uint8)[labels])
    rows = dn.concepts(root, load_colour_model()).scores.query("concept != 'blue box'")
    assert rows["score"].min() > 0.8 and rows.query("image == '1'")["held_out"].max() < 0.05


def test_the_held_out_search_excludes_the_chance_image(tmp_path):
    """With three images, each pair's maps are those that the search finds in the third alone."""
    root, model = write_synthetic_dataset(tmp_path, per_scene=3, shuffled=True), load_colour_model()
    samples = open_dataset(root).samples
    scores = dn.concepts(root, model).scores.set_index(["image", "concept"])
    stacks = [dn.deconvolve(model, dn.read_image(sample.path)) for sample in samples]
    active = [np.stack([find_active_pixels(projection, 0.5) for projection in stack]) for stack in stacks]
    for concept in COLOURS:
        masks = [pack_pixels(sample.read_masks((SIDE, SIDE))[concept]) for sample in samples]
        chosen = {other: search_cover(masks[3 - other], active[3 - other], 0.01).maps for other in (1, 2)}
        first = [compute_jaccard(masks[0], compute_union(active[0], maps)) for maps in chosen.values()]
        chance = [
            compute_jaccard(masks[0], compute_union(active[other], maps)) for other, maps in chosen.items()
        ]
        actual = scores.loc[("0", concept), ["held_out", "held_out_chance"]]
        assert actual.tolist() == pytest.approx([np.mean(first), np.mean(chance)])


def test_random_weights_are_scored_apart(box_dataset):
    result = dn.concepts(box_dataset, load_colour_model(), random_weights=True)
    excess = result.controls.set_index("control")["excess"]
    assert not np.allclose(result.scores["score"], result.scores["random_score"])
    assert excess["trained less random"] == pytest.approx(excess["search"] - excess["random weights"])
    assert "with random weights" in " ".join(result.findings)
    (table,) = [table for table in result.report.tables if table.name == "controls"]
    assert table.shown["against"].tolist() == ["chance"] * 3 + ["an untrained network"]


def test_a_network_without_relu_uses_activations_and_reports_the_method(box_dataset):
    result = dn.concepts(box_dataset, load_colour_model(nn.GELU))
    assert result.settings.method == "activation" and "upsampling" in result.findings[-1]
    with pytest.raises(dn.DissonanceError, match="no ReLU"):
        dn.concepts(box_dataset, load_colour_model(nn.GELU), method="deconvolution")


def test_a_run_resumes_and_redoes_only_what_changed(tmp_path, monkeypatch):
    root, cache, calls = write_synthetic_dataset(tmp_path / "data", per_scene=6), tmp_path / "cache", []
    real = per_image.METHODS["deconvolution"]
    monkeypatch.setitem(
        per_image.METHODS, "deconvolution", lambda *arguments: calls.append(1) or real(*arguments)
    )

    def count_passes(model=None, **options):
        calls.clear()
        return dn.concepts(root, model or load_colour_model(), cache=cache, **options).scores, len(calls)

    def interrupt(stage, done, total):
        if stage.startswith("Scoring") and done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        count_passes(progress=interrupt)
    resumed, count = count_passes()
    assert count == 4
    for path in cache.iterdir():
        path.write_bytes(path.read_bytes()[:100])
    fresh, count = count_passes()
    assert count == 6 and fresh.equals(resumed)
    strict, count = count_passes(delta=0.5)
    assert count == 0 and not strict.equals(fresh)
    save_image(root / "images/0.png", dn.read_image(root / "images/0.png")[::-1])
    assert count_passes()[1] == 1
    assert (
        count_passes(threshold=0.4)[1]
        == count_passes(layer="0")[1]
        == count_passes(load_colour_model(outputs=4))[1]
        == 6
    )


@pytest.mark.filterwarnings("ignore:These scenes have no accuracy")
def test_accuracy_comes_from_each_source(scene_dataset):
    class_names = [f"/{scene[0]}/{scene} {i}" for i, scene in enumerate(SCENES[:4])]
    model = load_colour_model(outputs=4, classes=class_names)
    first = dn.concepts(scene_dataset, model)
    samples = [sample for sample in open_dataset(scene_dataset).samples if sample.scene != "pier"]
    predictions = model.logits(dn.read_image(sample.path) for sample in samples).argmax(axis=1)
    expected = (predictions.reshape(4, 6) == np.arange(4)[:, None]).mean(axis=1)
    assert first.accuracy_source == "model" and "pier" in first.report.notices[0]
    assert list(first.report.summary["label_groups"][model.name]) == SCENES[:4]
    np.testing.assert_array_equal(first.by_scene["accuracy"], [*expected, np.nan])

    from_table = dn.concepts(scene_dataset, model, predictions=pd.DataFrame({"scene": SCENES, "accuracy": 1}))
    assert from_table.accuracy_source == "predictions" and "Every scene's accuracy is 100%" in " ".join(
        from_table.findings
    )
    assert "linear probe" in " ".join(dn.concepts(scene_dataset, load_colour_model()).findings)


def test_classes_in_the_wrong_order_give_no_accuracy(tmp_path):
    """Each scene is tinted in its colour, and the network's outputs are the channel means."""
    root = write_synthetic_dataset(tmp_path, ["red", "green"], per_scene=6)
    for path in root.glob("images/*/*.png"):
        save_image(
            path, dn.read_image(path) * np.uint8([path.parent.name == name for name in ("red", "green", "")])
        )
    network = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def analyse(classes):
        model = dn.load_model(network, input_size=SIDE, mean=0, std=1, device="cpu", classes=classes)
        return dn.concepts(root, model, layer="0", method="activation")

    assert analyse(["red", "green", "blue"]).by_scene["accuracy"].tolist() == [1, 1]
    with pytest.raises(dn.DissonanceError, match=r"'green' as 'red'.*`classes`.*wrong order"):
        analyse(["green", "red", "blue"])


def test_records_equal_the_tables(box_dataset):
    result = dn.concepts(box_dataset, load_colour_model())
    records, search = result.records.select(measure="overlap"), result.controls.iloc[0]
    assert records.scores[0].estimate == tuple(search[["score", "score_low", "score_high"]])
    assert records.contrasts[0].difference == tuple(search[["excess", "excess_low", "excess_high"]])
    for measure in ("concept_overlap", "concept_held_out_overlap"):
        tests = result.records.select(measure=measure).contrasts
        assert {test.subject for test in tests if test.verdict == "higher"} == set(DETECTORS)


def test_a_headless_model_is_probed(scene_dataset):
    network = timm.create_model("test_resnet", num_classes=0)
    model = dn.load_model(network, input_size=SIDE, device="cpu", **IMAGENET_NORMALIZATION)
    assert not model.has_classes
    assert dn.concepts(scene_dataset, model, per_scene=2, method="activation").accuracy_source == "probe"


def test_the_probe_is_cross_validated():
    scenes = pd.Series([*np.repeat(list("abcd"), 20), "lone", ""])
    noise = np.random.default_rng(0).normal(size=(len(scenes), 100))
    assert probe_accuracy(noise, scenes, 0)["accuracy"].mean() < 0.45
    actual = probe_accuracy(noise + 9 * pd.get_dummies(scenes).to_numpy().repeat(20, 1)[:, :100], scenes, 0)
    assert actual["accuracy"].to_dict() == dict.fromkeys("abcd", 1)


@pytest.mark.filterwarnings("ignore:Left out, with no labelled object")
def test_one_image_has_a_report_but_no_chance(tmp_path):
    root = write_synthetic_dataset(tmp_path / "data", ["bar"], per_scene=2)
    save_image(root / "masks/bar/bar1.png", np.zeros((SIDE, SIDE), np.uint8))
    result = dn.concepts(root, load_colour_model())
    assert result.scores["chance"].isna().all() and result.unlabelled == ["bar1"]
    assert "cannot tell" in result.save(tmp_path / "out").read_text(encoding="utf-8")


def test_the_command_writes_a_report_that_works_in_a_browser(run, browser, tmp_path):
    root, out = write_synthetic_dataset(tmp_path / "data", SCENES, 4), tmp_path / "out"
    markup_name = "=1+1</select><script>document.title='x'</script>$_$"
    (root / "names.csv").write_text(f"index,name\n1,red\n2,green\n3,{markup_name}\n4,kite\n5,cup")
    for index, name in enumerate(["bar/bar0", "pier/pier0"], 4):
        labels = dn.read_image(root / f"masks/{name}.png")[..., 0]
        save_image(root / f"masks/{name}.png", np.where(labels == 1, index, labels).astype(np.uint8))
    (tmp_path / "tiny.toml").write_text(
        'architecture = "synthetic_scenes:create_colour_network"\ninput_size = 48'
        "\nmean = [0.485, 0.456, 0.406]\nstd = [0.229, 0.224, 0.225]"
    )
    pd.DataFrame({"scene": SCENES, "accuracy": [0.1, 0.5, 0.3, 0.9, 0.7]}).to_csv(tmp_path / "p.csv")
    options = ["--model", tmp_path / "tiny.toml", "--predictions", tmp_path / "p.csv", "--out", out]
    assert "above chance in overlap score" in run("concepts", root, *options)

    scores = pd.read_csv(out / "concepts.csv")
    assert list(scores)[:6] == ["image", "scene", "concept", "score", "chance", "maps"] and len(scores) == 60
    assert f"'{markup_name}" in set(scores["concept"])
    summary = json.loads((out / "summary.json").read_text(encoding="utf-8"))
    assert summary["excess"] == pytest.approx((scores["score"] - scores["chance"]).mean())
    assert len(list(out.glob("figures/*.svg"))) == len(list(out.glob("figures/*.pdf"))) == 8
    assert f"Layer 1 & {summary['score']:.3f} " in (out / "scores.tex").read_text("utf-8")
    cell = pd.read_csv(out / "grid.csv").iloc[0]
    t = cell["r"] * np.sqrt((cell["scenes"] - 2) / (1 - cell["r"] ** 2))
    assert cell["p"] == pytest.approx(2 * stats.t.sf(abs(t), cell["scenes"] - 2))

    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto((out / "index.html").as_uri())
    assert page.title() == "Concepts in tiny" and page.evaluate("document.body.scrollWidth") <= 390
    assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
    assert page.locator(".card:visible").count() == 4
    page.select_option("#concept-choice", label="kite (1)")
    assert page.locator(".card:visible h3").inner_text().startswith("kite")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("threshold", 1),
        ("delta", float("nan")),
        ("per_scene", 0),
        ("per_scene", 1.5),
        ("method", "cam"),
        ("combine", "x"),
        ("layer", 1),
        ("names", {1: "box"}),
        ("seed", None),
        ("cache", __file__),
    ],
)
def test_bad_options_are_rejected(box_dataset, name, value):
    with pytest.raises(dn.DissonanceError, match=f"{name}=|{name} must be"):
        dn.concepts(box_dataset, load_colour_model(), **{name: value})


@pytest.mark.parametrize("noun", ["images", "scenes", "concepts"])
def test_a_data_set_past_a_limit_is_rejected_before_the_slow_work(scene_dataset, monkeypatch, noun):
    monkeypatch.setattr(f"dissonance.lenses.concepts.analysis.plan.MAX_{noun.upper()}", 2)
    monkeypatch.setitem(per_image.METHODS, "deconvolution", None)
    with pytest.raises(dn.DissonanceError, match=f"limit of 2 {noun}"):
        dn.concepts(scene_dataset, load_colour_model())


def test_maps_over_the_memory_limit_are_rejected(box_dataset):
    network = nn.Sequential(nn.Conv2d(3, 6000, 1, 32), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model = dn.load_model(network, input_size=256, device="cpu", **IMAGENET_NORMALIZATION)
    with pytest.raises(dn.DissonanceError, match=r"6,000 maps .* 4\.4 GiB"):
        dn.deconvolve(model, np.zeros((8, 8, 3), np.uint8))
    with pytest.raises(dn.DissonanceError, match="GiB"):
        dn.concepts(box_dataset, model, combine="sum")


def test_a_cache_cleared_during_the_run_raises_a_descriptive_error(box_dataset, tmp_path):
    def clear(stage, done, total):
        if stage.startswith("Scoring") and done == total:
            shutil.rmtree(tmp_path)

    with pytest.raises(dn.DissonanceError, match="was cleared"):
        dn.concepts(box_dataset, load_colour_model(), per_scene=2, cache=tmp_path, progress=clear)


def test_the_chart_marks_just_the_concepts_that_beat_chance_in_the_search_and_held_out(box_dataset):
    result = dn.concepts(box_dataset, load_colour_model())
    panels = result.figures["concept_scores"].axes
    names = [label.get_text().split(" (")[0] for label in panels[0].get_yticklabels()]
    assert [axes.get_xlabel() for axes in panels[1:]] == ["Excess over chance", "Held-out excess"]
    for axes in panels[1:]:
        (marks,) = [marks for marks in axes.collections if marks.get_label() == "Beats chance"]
        assert {names[round(row)] for _, row in marks.get_offsets()} == set(DETECTORS)
    assert list_lead_verdicts(result) == ["(beats chance)"] * 2
    assert count_concepts_above_chance(result) == [(2, 3), (2, 3)]


def test_a_truncated_table_and_chart_keep_the_concepts_that_beat_chance(box_dataset, monkeypatch):
    monkeypatch.setattr("dissonance.lenses.concepts.report._CONCEPTS_IN_TABLE", 1)
    monkeypatch.setattr("dissonance.lenses.concepts.report.figures.MAX_CONCEPTS_DRAWN", 1)
    result = dn.concepts(box_dataset, load_colour_model())
    (table,) = [table for table in result.report.tables if table.name == "by_concept"]
    assert set(table.shown["concept"]) == set(DETECTORS) and table.caption.startswith("2 of 3 are shown")
    assert len(result.figures["concept_scores"].axes[0].get_yticklabels()) == 2
