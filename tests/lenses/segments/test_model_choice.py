import shutil

import numpy as np
import pandas as pd
import pytest
from builders import create_grid_study
from checkpoints import CLASSES, SIDE, RegionColourNetwork, save_validation_set
from networks import IMAGENET_NORMALIZATION, create_convnet
from statsmodels.stats.contingency_tables import mcnemar
from synthetic_scenes import save_image

import dissonance as dn
from dissonance.stats.accuracy import detect_swapped_labels, estimate_paired_difference
from dissonance.study.explanations import read_models, save_result


def load_classifier(name, corner=False, **options):
    model_options = {"classes": CLASSES, "input_size": SIDE, "mean": 0.5, "std": 0.5} | options
    return dn.load_model(RegionColourNetwork(corner), name=name, **model_options)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    save_validation_set(directory := tmp_path_factory.mktemp("choosing"))
    study = dn.init_study(directory / "study", directory / "val", n_segments=16)
    dn.explain_study(study, [load_classifier("sound"), load_classifier("shortcut", corner=True)], budget=64)
    return directory


@pytest.fixture
def study(directory, tmp_path):
    return dn.open_study(shutil.copytree(directory / "study", tmp_path / "study"))


def corrupt_predictions(study, model, count):
    """Make a model's first predictions wrong."""
    stored = read_models(study)
    for image, result in list(stored.results[model].items())[:count]:
        save_result(
            study, stored.runs[model], image, result.model_copy(update={"correct": False, "prediction": "?"})
        )


def test_masks_expose_a_shortcut_that_accuracy_cannot(study, directory, run):
    before = dn.analyse_study(study)
    assert before.findings[0].startswith("The data cannot tell which model to choose. No masks")
    assert not before.report.notices
    assert "12 object masks" in run("import", study.path, directory / "masks", "--kind", "mask")
    after = dn.analyse_study(study)
    assert after.findings[0].startswith("On these images, choose sound: sound is closer to the masks")
    assert "people" not in " ".join(after.findings)
    share = after.tables["measures"].query("measure == 'on_set'").set_index("model")
    assert share["score"]["shortcut"] < 0.05 < share["random"]["sound"] < 0.3 < share["score"]["sound"]
    assert "The masks" in after._repr_html_()


@pytest.mark.filterwarnings("ignore:Left out of the comparisons of where models look")
def test_accuracy_is_paired_and_a_trade_off_is_not_decided(study, directory):
    corrupt_predictions(study, "sound", 7)
    analysis = dn.analyse_study(study)
    assert "choose shortcut: shortcut is more accurate than sound" in analysis.findings[0]
    assert "shortcut is right on 12 of 12 images and sound on 5" in analysis.findings[1]
    assert analysis.tables["accuracy_pairs"]["p"][0] == pytest.approx(mcnemar([[5, 7], [0, 0]]).pvalue)
    dn.import_data(study, directory / "masks", kind="mask")
    assert dn.analyse_study(study).findings[0].startswith("No model is ahead of every other")


def test_simulated_people_decide_nothing(study, directory):
    dn.import_data(study, directory / "masks", simulated=True)
    assert dn.analyse_study(study).report.summary["choice"]["best"] is None


@pytest.mark.filterwarnings("ignore:Left out of the comparisons of where models look")
@pytest.mark.filterwarnings("ignore:sound mostly calls")
@pytest.mark.filterwarnings("ignore:sound's values are rougher")
def test_classes_in_the_wrong_order_are_noticed(study):
    with pytest.warns(dn.DissonanceWarning, match="calls rust “scab”, scab “rust”"):
        dn.explain_study(study, load_classifier("sound", classes=["healthy", "scab", "rust"]), budget=16)
    assert dn.analyse_study(study).findings[0].startswith("First check the description of sound.")


def test_class_order_may_differ_from_directory_order(study):
    network = RegionColourNetwork(False)
    network.register_forward_hook(lambda module, inputs, outputs: outputs.flip(1))
    model = dn.load_model(
        network, name="flipped", classes=CLASSES[::-1], input_size=SIDE, **IMAGENET_NORMALIZATION
    )
    rows = dn.explain_study(study, model, budget=16)
    assert rows["correct"].all()


@pytest.mark.parametrize("names", [["b", "a", "C"], [str(i) for i in range(11)]])
def test_an_order_of_classes_is_never_guessed(tmp_path, names):
    with pytest.raises(dn.DissonanceError, match=r'classes = \[("C", "a", "b"|"0", "1", "10", "2")'):
        dn.explain_study(
            create_grid_study(tmp_path / "s", names, 1),
            dn.load_model(create_convnet(len(names)), input_size=16, **IMAGENET_NORMALIZATION),
        )


def test_a_weak_model_is_seldom_flagged_as_swapped_labels():
    rng, labels = np.random.default_rng(0), np.array(list("abc")).repeat(10)
    guesses = [rng.choice(list("abc"), 30, p=rng.dirichlet([2] * 3)) for _ in range(300)]
    assert np.mean([bool(detect_swapped_labels(labels, guess)) for guess in guesses]) < 0.02


@pytest.mark.parametrize(("wins", "losses"), [(0.02, 0.02), (0.2, 0.05), (0.3, 0.3)])
def test_accuracy_difference_interval_has_nominal_coverage(wins, losses):
    paired_differences = np.random.default_rng(0).choice(
        [1, -1, 0], (1000, 40), p=[wins, losses, 1 - wins - losses]
    )
    intervals = pd.DataFrame(map(estimate_paired_difference, paired_differences))
    assert np.mean((intervals[1] <= wins - losses) & (wins - losses <= intervals[2])) > 0.92


@pytest.mark.filterwarnings("ignore:shortcut's values are rougher")
@pytest.mark.filterwarnings("ignore:The values of shortcut .* are too rough")
def test_noisier_estimates_are_reported_and_give_no_verdict(study, directory):
    stored = read_models(study)
    for image, result in stored.results["shortcut"].items():
        save_result(study, stored.runs["shortcut"], image, result.model_copy(update={"relative_error": 0.9}))
    dn.import_data(study, directory / "masks", kind="mask")
    analysis = dn.analyse_study(study)
    assert "shortcut's values are rougher than sound's" in analysis.report.notices[0]
    assert analysis.report.summary["choice"]["best"] is None
    assert "values of shortcut are too rough" in analysis.findings[0]


@pytest.mark.filterwarnings("ignore:Classes left out")
def test_a_class_too_small_to_sample_is_named(directory, tmp_path):
    photos = shutil.copytree(directory / "val", tmp_path / "val")
    (photos / "rust/0.png").unlink()
    notes = dn.init_study(tmp_path / "s", photos, per_class=4, n_segments=4).notes
    assert "Classes left out, with fewer than 4 usable images: rust." in notes


def test_masks_may_be_coloured_but_not_inverted(study, directory, tmp_path):
    for file in (directory / "masks").rglob("*.png"):
        inside = dn.read_image(file) > 0
        for name, pixels in {"coloured": inside * [128, 0, 0], "inverted": ~inside * 255}.items():
            save_image(tmp_path / name / file.relative_to(directory / "masks"), pixels.astype("uint8"))
    plain, coloured = (
        dn.import_data(study, path, kind="mask").rows for path in (directory / "masks", tmp_path / "coloured")
    )
    assert coloured["mass"].tolist() == plain["mass"].tolist()
    with pytest.raises(dn.DissonanceError, match="as a background does"):
        dn.import_data(study, tmp_path / "inverted", kind="mask")
