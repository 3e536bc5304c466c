import json
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from builders import create_grid_study
from networks import IMAGENET_NORMALIZATION, save_photos
from PIL import Image
from scipy import stats
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from statsmodels.stats.multitest import multipletests

import dissonance as dn
from dissonance.io.photos import find_photos
from dissonance.lenses.grid.analysis import classify, compute_grid, split_images
from dissonance.lenses.grid.api import load_grid
from dissonance.lenses.grid.measures import K_CHOICES, choose_k, choose_majority
from dissonance.stats.accuracy import compute_paired_t_p

pytestmark = pytest.mark.filterwarnings("ignore:Left out 1 image that repeated another")
CLASSES = {"red": (200, 40, 40), "green": (40, 200, 40), "b&<'lue": (40, 40, 200)}


class Features(torch.nn.Module):
    """Sees an image's mean colour or, if blind, only its first pixel."""

    def __init__(self, blind):
        super().__init__()
        self.blind, self.head = blind, torch.nn.Linear(3, 2)

    def forward(self, batch):
        return self.head(batch[:, :, 0, 0] if self.blind else batch.mean((2, 3)))


def load_models():
    return [
        dn.load_model(Features(blind), name=name, input_size=8, device="cpu", **IMAGENET_NORMALIZATION)
        for name, blind in (("colour", False), ("</script>blind", True))
    ]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A directory and its table of labels. The first pixel of each image is noise."""
    directory, rng, rows = tmp_path_factory.mktemp("photos"), np.random.default_rng(0), []
    for number, name in enumerate(list(CLASSES) * 24):
        pixels = (CLASSES[name] + rng.integers(-30, 30, (8, 8, 3))).astype(np.uint8)
        pixels[0, 0] = rng.integers(0, 256, 3)
        Image.fromarray(pixels).save(directory / f"{number}.png")
        rows.append((number, name))
    shutil.copy(directory / "0.png", directory / "twin.png")
    pd.DataFrame([*rows, ("twin", "red")], columns=["image", "label"]).to_csv(
        directory / "labels.csv", index=False
    )
    return directory, directory / "labels.csv"


@pytest.fixture(scope="module")
def grid(photos):
    return dn.knowledge_grid(photos[0], load_models(), labels=photos[1])


def test_k_and_answers_match_scikit_learn():
    rng = np.random.default_rng(0)
    classes = np.arange(110) % 2
    points = rng.normal(size=(110, 4)) + 0.7 * classes[:, None]
    images = pd.DataFrame({"id": map(str, range(110)), "label": classes.astype(str)})
    images["role"] = ["item"] * 40 + ["example"] * 4 + ["known"] * 66
    scores = [
        cross_val_score(KNeighborsClassifier(k), points[40:], classes[40:], cv=LeaveOneOut()).mean()
        for k in K_CHOICES
    ]
    k = K_CHOICES[np.argmax(scores)]
    assert choose_k(points[40:], classes[40:], rng) == k > 1
    result = compute_grid(images, {"m": points}, str, seed=0)
    for machine, neighbour_count, examples in (("m-all", k, slice(40, None)), ("m-4", 1, slice(40, 44))):
        expected = (
            KNeighborsClassifier(neighbour_count)
            .fit(points[examples], classes[examples])
            .predict(points[:40])
        )
        answers = result.trials.loc[result.trials["observer"] == machine, "response"]
        assert answers.astype(int).tolist() == expected.tolist()
    first = result.neighbours.query("machine == 'm-all' and item == '0'")
    distances = np.linalg.norm(points[40:] - points[0], axis=1)
    assert first["neighbour"].astype(int).tolist() == (40 + distances.argsort()[:5]).tolist()
    np.testing.assert_allclose(first["distance"], np.sort(distances)[:5])


def test_unrepresentative_examples_give_no_verdict_on_the_representation():
    """Two representations of equal quality; in the second, the few examples happen to be misleading."""
    rng, classes = np.random.default_rng(0), np.arange(400) % 2
    images = pd.DataFrame({"id": map(str, range(400)), "label": classes.astype(str)})
    images["role"] = ["item"] * 100 + ["example"] * 2 + ["known"] * 298
    good = rng.normal(size=(400, 1)) + 2 * classes[:, None]
    good[100:102, 0] = 0, 2
    misleading = good.copy()
    misleading[100:102, 0] = 1.1, 0.9
    row = classify(images, {"a": good, "b": misleading}, seed=0).contrasts.iloc[-1]
    assert (row["machine_a"], row["machine_b"], row["verdict"]) == ("a-2", "b-2", "undecided")
    assert row["p"] < 0.001 and abs(row["redrawn_difference"]) < 0.02


def test_the_grids_tests_match_scipy(grid):
    differences = np.random.default_rng(0).normal(0.2, 1, 30)
    assert compute_paired_t_p(differences) == pytest.approx(stats.ttest_1samp(differences, 0).pvalue)
    right = (grid.accuracy["accuracy"] * grid.accuracy["items"]).round().astype(int)
    exact = [stats.binomtest(n, grid.accuracy["items"][0], 1 / 3, "greater").pvalue for n in right]
    assert list(grid.accuracy["chance_p_holm"]) == pytest.approx(multipletests(exact, method="holm")[1])


def test_a_tied_vote_goes_to_the_nearest():
    assert choose_majority(np.array([[2, 0, 1, 0, 1], [1, 0, 2, 3, 4], [0, 1, 1, 1, 0]])).tolist() == [
        0,
        1,
        1,
    ]


def test_the_split_is_balanced_or_rejected():
    labels = pd.Series(["a"] * 50 + ["b"] * 11)
    counts = pd.crosstab(labels, split_images(labels, 3, None, seed=0))
    assert counts[["item", "example", "known"]].to_numpy().tolist() == [[4, 3, 43], [4, 3, 4]]
    with pytest.raises(dn.DissonanceError, match=r"at least 12 images .* 'b' has 11"):
        split_images(labels, 3, 8, seed=0)


def test_informative_features_beat_noise(grid):
    scores = grid.accuracy.set_index("machine")
    assert scores.loc[["colour-all", "colour-9"], "accuracy"].tolist() == [1, 1]
    blind = scores.loc[["</script>blind-all", "</script>blind-9"]]
    assert ((blind["accuracy_low"] < 1 / 3) & (blind["accuracy_high"] > 1 / 3)).all()
    findings = " ".join(grid.report.findings)
    assert findings.startswith(
        "Accuracy is 1.00 (0.89 to 1.00) for colour-all, 1.00 (0.89 to 1.00) for colour-9,"
    )
    assert "Representation matters in 2 of 2" in findings
    assert "No comparison shows that knowledge matters. In the widest gap, there are too few data" in findings
    assert grid.notices[0] == "Left out 1 image that repeated another: twin."
    assert grid.notices[1:] == []


def test_no_machine_leads_in_a_tie(photos):
    findings = dn.knowledge_grid(photos[0], load_models()[0], labels=photos[1]).report.findings
    assert (
        "knowledge matters. In the widest gap, there are too few data to tell whether colour-all is above or "
        "below colour-9 in accuracy: the difference is 0.00 (−0.06 to 0.06)"
    ) in " ".join(findings)


def test_a_split_names_the_items_and_keeps_their_copies_out(photos):
    split = pd.DataFrame({"image": ["twin.png", 1, 3, 4], "role": ["Item", "item", "example", "example"]})
    result = dn.knowledge_grid(photos[0], load_models()[0], labels=photos[1], split=split)
    assert set(result.trials["item"]) == {"twin", "1"}
    assert "0" not in set(result.images["id"])
    with pytest.raises(dn.DissonanceError, match="no example of green"):
        dn.knowledge_grid(photos[0], load_models()[0], labels=photos[1], split=split.head(3))


def test_split_excludes_items_and_examples_options(photos):
    for option in ("items", "examples"):
        with pytest.raises(dn.DissonanceError, match="leave out --items and --examples"):
            dn.knowledge_grid(photos[0], "unread.toml", split="unread.csv", **{option: 3})


@pytest.mark.parametrize("noun", ["images", "items", "models"])
def test_a_grid_past_a_limit_is_rejected_before_any_model_loads(photos, monkeypatch, noun):
    monkeypatch.setattr(f"dissonance.lenses.grid.api.MAX_{noun.upper()}", 1)
    with pytest.raises(dn.DissonanceError, match=f"at most 1 {noun}"):
        dn.knowledge_grid(photos[0], ["a.toml", "b.toml"], labels=pd.read_csv(photos[1]))


def test_a_model_without_a_head_is_represented_by_its_embedding(tmp_path):
    photos = save_photos(
        tmp_path,
        [f"{colour}/{site}/{n}.png" for colour in ("red", "blue") for site in "xy" for n in range(3)],
    )
    network = timm.create_model("vit_tiny_patch16_224", num_classes=0, img_size=16, depth=1).eval()
    model = dn.load_model(network, input_size=16, device="cpu", **IMAGENET_NORMALIZATION)
    grid = dn.knowledge_grid(photos, model, label_level=1)
    assert set(grid.images["label"]) == {"red", "blue"}
    row, files = grid.neighbours.iloc[0], {photo.id: photo.path for photo in find_photos(photos)}
    pixels = [model.prepare(dn.read_image(files[row[side]])) for side in ("item", "neighbour")]
    item, neighbour = network(torch.tensor(np.stack(pixels))).detach()
    assert row["distance"] == pytest.approx(float((item - neighbour).norm()), rel=1e-3)


def test_grid_command_writes_a_report(photos, tmp_path, run):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def make(): return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))"
    )
    (tmp_path / "mine.toml").write_text(
        'architecture = "net.py:make"\ninput_size = 8\nmean = 0.5\nstd = 0.25'
    )
    options = ["--labels", photos[1], "--model", tmp_path / "mine.toml", "--items", 5, "--examples", 1]
    assert "1.00 (0.80 to 1.00) for mine-all and 1.00 (0.80 to 1.00) for mine-3" in run(
        "grid", photos[0], *options, "--out", tmp_path
    )
    assert json.loads((tmp_path / "summary.json").read_text("utf-8"))["grid"]["accuracy"][0]["items"] == 15
    assert (tmp_path / "figures" / "grid_map.png").is_file()


def test_the_page_shows_each_items_neighbours(grid, tmp_path, browser):
    page, errors = browser.new_page(viewport={"width": 375, "height": 700}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(grid.save(tmp_path).as_uri())
    page.get_by_label("Next item").click()
    for _ in range(2):
        item = page.locator("#neighbours select").input_value()
        visible = page.locator("#neighbours .tiles img").evaluate_all("all => all.map(image => image.alt)")
        assert visible == grid.neighbours.loc[grid.neighbours["item"] == item, "neighbour"].tolist()
        other = grid.map.query("representation == 'colour' and role == 'item' and id != @item").iloc[0]
        canvas = page.locator("#neighbours canvas").first
        side = canvas.evaluate("canvas => canvas.clientWidth")
        canvas.click(position={"x": side * (other.x + 0.03) / 1.06, "y": side * (1.03 - other.y) / 1.06})
        chosen = page.locator("#neighbours select").input_value()
        assert grid.images.set_index("id")["label"][chosen] == other.label
    assert "</script>blind-all" in page.locator("#neighbours").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert not errors


def test_other_studies_have_no_grid(tmp_path):
    assert load_grid(create_grid_study(tmp_path / "study").path, None) is None


def test_the_opening_states_only_significant_factors(grid):
    first, second, _ = grid.report.answer
    assert first.startswith("The features matter") and "1.00 for colour" in first
    assert second.endswith("cannot tell whether the number of examples matters.")


def test_near_duplicates_do_not_leak_labels(tmp_path):
    """Labels are unrelated to the images, so only a re-encoded copy of an item could beat chance."""
    rng = np.random.default_rng(0)
    for index in range(40):
        image = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)).resize((48, 48), Image.BICUBIC)
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        for side in (48, 64, 96):
            image.resize((side, side)).save(tmp_path / "ab"[index % 2] / f"{index}-{side}.jpg", quality=90)
    grid = dn.knowledge_grid(tmp_path, load_models()[:1])
    assert grid.notices[0].startswith("Left out 80 images that nearly repeated another")
    assert grid.images["id"].str.partition("-")[0].is_unique and len(grid.images) == 40
    assert not grid.accuracy["above_chance"].any()
    with pytest.raises(dn.DissonanceError, match=r"needs at least 34 images.*nearly repeated"):
        dn.knowledge_grid(tmp_path, load_models()[:1], items=30)
