"""Faithfulness, models that crop, and the inputs and outputs of attribution tools. People are simulated."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from builders import create_grid_study, make_grid_segments
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from synthetic_scenes import write_synthetic_dataset

import dissonance as dn
from dissonance.io.images import make_fill_image
from dissonance.io.segmentation import pool_map
from dissonance.lenses.segments.analysis.faithfulness import list_visible_counts
from dissonance.lenses.segments.read.evidence import compute_coverage, compute_relative_density
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Reference

COUNT, SIDE = 8, 32
RNG = np.random.default_rng(0)
IMAGES = RNG.integers(0, 256, (COUNT, SIDE, SIDE, 3), np.uint8)
NOISE = RNG.random((COUNT, 8, 8))
GRID = make_grid_segments(4, 4)
COMPARE_OPTIONS = {"measures": ["tau"], "resamples": 100, "n_segments": 12}


pytestmark = pytest.mark.usefixtures("eager_engine")


def create_network():
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(3, 4, 4, 4), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(256, 3)]
    layers[-1].weight.data *= 8
    return torch.nn.Sequential(*layers).eval()


def load_test_model(**options):
    defaults = {"classes": ["kite", "teapot", "daisy"], "input_size": SIDE, "mean": 0.5, "std": 0.25}
    return dn.load_model(create_network(), device="cpu", **defaults | options)


def to_batch(images):
    return (torch.tensor(np.array(images)).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25


def get_values(result):
    return result.tables["faithfulness"]["value"].tolist()


@pytest.mark.parametrize("fill", ["blur", (10, 200, 30)])
def test_curves_and_areas_equal_a_plain_loop(fill):
    network, result = (
        create_network(),
        dn.measure_faithfulness(load_test_model(), IMAGES[:2], {"a": NOISE[:2]}, fill=fill),
    )
    curves = result.tables["faithfulness_curves"].set_index(["explainer", "measure", "image"]).sort_index()
    scores = result.tables["faithfulness_scores"].set_index(["measure", "image"])["value"]
    for index, image in enumerate(IMAGES[:2]):
        label, hidden = network(to_batch([image])).argmax(), make_fill_image(image, fill)
        ranks = (-NOISE[index]).ravel().argsort().argsort().reshape(8, 8).repeat(4, 0).repeat(4, 1)[..., None]
        for measure, (start, end) in {"insertion": (hidden, image), "deletion": (image, hidden)}.items():
            frames = [np.where(ranks < count, end, start) for count in range(0, 65, 4)]
            expected = network(to_batch(frames)).softmax(1)[:, label].detach().numpy()
            curve = curves.loc["a", measure, str(index)]
            np.testing.assert_allclose(curve["probability"], expected, atol=1e-5)
            np.testing.assert_allclose(curve["share"], np.linspace(0, 1, 17))
            assert scores[measure, str(index)] == pytest.approx(np.trapezoid(expected, dx=1 / 16), abs=1e-5)


@given(st.integers(1, 225), st.integers(1, 500))
def test_visible_counts_are_symmetric_and_span_the_grid(cell_count, half_step_count):
    counts = list_visible_counts(cell_count, 2 * half_step_count)
    assert counts[0] == 0 and (counts == cell_count - counts[::-1]).all() and (np.diff(counts) > 0).all()
    assert np.diff(counts).max() <= -(-cell_count // (2 * half_step_count))


def test_captum_outputs_are_accepted_and_beat_random_orders():
    from captum.attr import IntegratedGradients, LayerGradCam

    network, batch, model = create_network(), to_batch(IMAGES), load_test_model()
    labels = network(batch).argmax(1)
    gradients = IntegratedGradients(network).attribute(batch, target=labels, n_steps=8)
    attribute = partial(LayerGradCam(network, network[1]).attribute, batch, labels)
    maps = {
        "gradients": gradients,
        "tuple": (gradients,),
        "batches": list(gradients.split(3)),
        "summed": gradients.sum(1).detach().numpy(),
        "negated": -gradients,
        "cam": attribute(),
        "cam channels": attribute(attr_dim_summation=False),
        "blank": np.zeros((COUNT, 4, 4)),
    }
    measure = partial(dn.measure_faithfulness, model, IMAGES, labels=labels, fill=(128, 128, 128))
    result = measure(maps, signed="keep")
    table = result.tables["faithfulness"]
    assert list(table) == ["explainer", "measure", "value", "low", "high", "baseline"]
    values = table.pivot(index="measure", columns="explainer", values="value")
    for name, other in (
        ("tuple", "gradients"),
        ("batches", "gradients"),
        ("summed", "gradients"),
        ("cam channels", "cam"),
    ):
        np.testing.assert_allclose(values[name], values[other], atol=1e-6)
    verdicts = {
        (test.subject, test.measure): test.verdict for test in result.records.list_contrasts(Reference.CHANCE)
    }
    assert verdicts["gradients", "insertion"] is verdicts["negated", "deletion"] is Verdict.HIGHER
    assert verdicts["gradients", "deletion"] is verdicts["negated", "insertion"] is Verdict.LOWER
    assert verdicts["blank", "insertion"] is verdicts["blank", "deletion"] is Verdict.UNDECIDED
    assert get_values(measure({"a": gradients}, signed={"a": "absolute"})) == get_values(
        measure({"a": gradients.sum(1).abs()})
    )
    assert measure({"IG": gradients, "noise": NOISE}, signed="keep").report.answer == [
        f"By {name}, IG finds what the model uses more than by chance; IG is the most faithful."
        for name in ("insertion", "deletion")
    ]


def test_one_map_for_every_image_gets_no_verdict_even_if_it_differs_from_random_orders():
    network, centre = (
        torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * SIDE**2, 2)),
        np.zeros((SIDE, SIDE)),
    )
    centre[8:24, 8:24] = 1
    network[1].weight.data = torch.tensor(np.outer([0.002, 0], np.tile(centre.ravel(), 3))).float()
    model = dn.load_model(network, classes=["a", "b"], input_size=SIDE, mean=0, std=1, device="cpu")
    maps = {"centre": [centre + np.linspace(0, 0.1, SIDE**2).reshape(SIDE, SIDE)] * COUNT}
    result = dn.measure_faithfulness(model, IMAGES, maps, labels=["a"] * COUNT, fill="black")
    insertion, deletion = result.records.contrasts
    assert insertion.difference.low > 0 > deletion.difference.high
    assert insertion.verdict is deletion.verdict is Verdict.UNDECIDED
    scores = result.tables["faithfulness_scores"]
    np.testing.assert_allclose(scores["shuffled"], scores["value"])


def test_compare_requires_signed_and_adds_faithfulness(tmp_path):
    maps, model = {"a": NOISE - 0.5}, load_test_model()
    compare = partial(dn.compare, IMAGES, people=NOISE, **COMPARE_OPTIONS)
    with pytest.raises(dn.DissonanceError, match=r"models\['a'\]\[0\] has negative values.*signed="):
        compare(maps)
    assert compare(maps, signed="absolute").tables["measures"]["score"].item() < 0.5
    result = compare(maps, signed="keep", model=model, labels=torch.ones(COUNT, dtype=int))
    assert result.tables["measures"]["score"].item() == pytest.approx(1, abs=0.01)
    standalone = dn.measure_faithfulness(
        model, IMAGES, maps, signed="keep", labels=["teapot"] * COUNT, resamples=100
    )
    pd.testing.assert_frame_equal(result.tables["faithfulness"], standalone.tables["faithfulness"])
    figure = next(part for part in result.report.pictures if part.name == "faithfulness_and_agreement").figure
    dots = [line.get_xydata()[0] for axes in figure.axes for line in axes.lines if line.get_label() == "a"]
    np.testing.assert_allclose(dots, [[1, value] for value in get_values(standalone)], atol=0.01)
    assert "Petsiuk" in standalone.save(tmp_path / "report").read_text("utf-8")


def test_a_studys_report_tests_its_imported_maps(tmp_path):
    study, maps = create_grid_study(tmp_path / "study", per_class=2), {}
    (tmp_path / "cam").mkdir()
    for index, image in enumerate(study.items):
        segments = study.segments(image)
        maps[image] = np.random.default_rng(index).normal(size=segments.max() + 1)[segments]
        np.save(tmp_path / "cam" / image, maps[image])
    model = load_test_model(classes=[*study.labels, "x", "y"][:3])
    with pytest.raises(dn.DissonanceError, match="no maps to test"):
        dn.analyse_study(study, model=model)
    dn.import_data(study, tmp_path / "cam", kind="model", signed="absolute")
    expected = dn.measure_faithfulness(
        model,
        list(map(study.image, maps)),
        {"cam": list(maps.values())},
        names=list(maps),
        labels=[item.label for item in study.items.values()],
        signed="absolute",
    )
    actual = dn.analyse_study(study, model=model).tables["faithfulness"]
    pd.testing.assert_frame_equal(actual, expected.tables["faithfulness"])


@pytest.mark.parametrize("shape", [(50, 81), (77, 45), (32, 32)])
@pytest.mark.parametrize("crop_pct", [0.875, 1])
def test_crop_pct_equals_timms_transform(shape, crop_pct):
    from timm.data import create_transform

    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    transform = create_transform(
        SIDE, crop_pct=crop_pct, interpolation="bicubic", mean=[0.5] * 3, std=[0.25] * 3
    )
    np.testing.assert_allclose(
        load_test_model(crop_pct=crop_pct).prepare(image), transform(Image.fromarray(image)), atol=1e-6
    )


def test_segments_outside_the_crop_are_worth_zero(tmp_path):
    model, image = load_test_model(crop_pct=0.5), np.hstack(IMAGES[:2])
    values = dn.explain(model, image, make_grid_segments(4, 8), budget=32).values.reshape(4, 8)
    assert np.argwhere(values).tolist() == [[1, 3], [1, 4], [2, 3], [2, 4]]
    assert (
        len({model.fingerprint, load_test_model(crop_pct=0.6).fingerprint, load_test_model().fingerprint})
        == 3
    )
    write_synthetic_dataset(tmp_path / "scenes", per_scene=3)
    with pytest.raises(dn.DissonanceError, match="without crop_pct"):
        dn.concepts(tmp_path / "scenes", model)


@pytest.mark.parametrize("crop_pct", [None, 0.5])
def test_fit_crop_equals_cropping_by_hand(crop_pct):
    margins = ((0, 0), (16, 16), (48, 48)) if crop_pct else ((0, 0), (0, 0), (16, 16))
    people = np.random.default_rng(1).random((COUNT, SIDE, SIDE))
    photos, whole_maps = np.pad(IMAGES, (*margins, (0, 0))), np.pad(people, margins, constant_values=9)
    model = load_test_model(crop_pct=crop_pct)
    actual = dn.compare(photos, {"a": NOISE}, whole_maps, model=model, fit="crop", **COMPARE_OPTIONS).tables
    expected = dn.compare(IMAGES, {"a": NOISE}, people, model=load_test_model(), **COMPARE_OPTIONS).tables
    for name in ("measures", "faithfulness"):
        pd.testing.assert_frame_equal(actual[name], expected[name])
    if crop_pct:
        padded = np.pad(NOISE.repeat(4, 1).repeat(4, 2), margins)
        result = dn.measure_faithfulness(model, photos, {"a": padded}, fit="stretch")
        assert get_values(result) == pytest.approx(expected["faithfulness"]["value"].tolist())
    else:
        without_model = dn.compare(photos, {"a": NOISE}, whole_maps, fit="crop", **COMPARE_OPTIONS)
        pd.testing.assert_frame_equal(without_model.tables["measures"], expected["measures"])


@pytest.mark.parametrize("value", ["logit", "probability"])
def test_shap_plots_an_explanation_from_its_base_value(value, tmp_path):
    import matplotlib.pyplot as plt
    import shap

    plt.switch_backend("agg")
    model = load_test_model()
    result = dn.explain(model, IMAGES[0], GRID, "teapot", value=value, fill="black", budget=32)
    logits = model.logits([np.zeros_like(IMAGES[0])])
    expected = logits[0, 1] - logits.mean() if value == "logit" else model.probabilities(logits)[0, 1]
    loaded = dn.Explanation.load(result.save(tmp_path / "a.npz"))
    assert loaded.to_shap().base_values == pytest.approx(expected, abs=1e-4)
    np.testing.assert_allclose(pool_map(loaded.to_pixel_map(), GRID), result.values)
    assert loaded.to_shap(pixels=True).values.sum() == pytest.approx(result.values.sum())
    if value == "logit":
        shap.plots.bar(loaded.to_shap(), show=False)
        shap.plots.waterfall(loaded.to_shap(), show=False)
        shap.plots.image(loaded.to_shap(pixels=True), show=False)
        plt.close("all")
        with pytest.warns(dn.DissonanceWarning, match="base_value"):
            replace(loaded, base_value=np.nan).to_shap()


def test_an_explanation_supplies_its_label():
    model = load_test_model()
    label = int(model.logits(IMAGES[:1]).argmin())
    explanation = dn.explain(model, IMAGES[0], GRID, label, budget=32)
    measure = partial(dn.measure_faithfulness, model, IMAGES[:1])
    expected = measure({"a": [explanation.to_pixel_map()]}, labels=[label], signed="keep")
    assert get_values(measure({"a": [explanation]})) == get_values(expected)
    with pytest.raises(dn.DissonanceError, match="different classes"):
        measure({"a": [explanation]}, labels=[(label + 1) % 3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"maps": {"a": [None] * COUNT}}, "No image has a map"),
        ({"maps": {"a": NOISE[1:]}}, "7 entries"),
        ({"maps": {"a": NOISE[:, :4]}, "fit": "crop"}, "neither its image nor the crop"),
        ({"signed": {"b": "keep"}}, "key 'b'"),
        ({"labels": [0.5] * COUNT}, r"labels\[0\]"),
        ({"labels": ["zebra"] * COUNT}, "zebra"),
        ({"steps": 3}, "steps=3"),
        ({"fill": "pink"}, "fill must be"),
        ({"crop_pct": 0.9}, 'Pass fit="crop" if'),
    ],
)
def test_bad_input_is_rejected_with_its_cause(arguments, message):
    options = {"maps": {"a": NOISE}} | arguments
    model = load_test_model(crop_pct=options.pop("crop_pct", None))
    with pytest.raises(dn.DissonanceError, match=message):
        dn.measure_faithfulness(model, IMAGES, **options)


@pytest.mark.filterwarnings("ignore::dissonance.DissonanceWarning")
@pytest.mark.parametrize(
    ("directory", "source", "pool"),
    [
        ("outlines/org_img", "json_res", compute_coverage),
        ("fixations/images", "fixations.csv", compute_relative_density),
    ],
)
def test_read_people_equals_an_import_of_real_files(directory, source, pool, data, tmp_path):
    photos, source = sorted((data / directory).glob("*.jpg"))[:2], (data / directory).parent / source
    (tmp_path / "photos/kite").mkdir(parents=True)
    for photo in photos:
        (tmp_path / "photos/kite" / photo.name).write_bytes(photo.read_bytes())
    study = dn.init_study(tmp_path / "study", tmp_path / "photos", label_level=1, n_segments=8).study
    rows = dn.import_data(study, source).rows
    people = dict(zip((photo.stem for photo in photos), dn.read_people(source, photos), strict=True))
    assert len(rows) == sum(map(len, people.values())) >= 18
    for image, person, expected in rows[["image", "participant", "per_pixel"]].itertuples(index=False):
        np.testing.assert_allclose(pool(people[image][person], study.segments(image)), expected, atol=0.01)
