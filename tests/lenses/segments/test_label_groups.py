import numpy as np
import pytest
from builders import create_grid_study, make_grid_segments
from networks import (
    IMAGENET_NORMALIZATION,
    ColourNetwork,
    compute_reference_logits,
    create_convnet,
    create_photo,
    save_photos,
)
from scipy.special import logsumexp, softmax

import dissonance as dn
from dissonance.inference.masking import MaskedGame
from dissonance.shapley.exact import compute_exact_values
from dissonance.study.explanations import read_runs

pytestmark = pytest.mark.filterwarnings("ignore:For tiny, the usual values were assumed")

GREY = (124, 116, 104)
SHARKS, ELEPHANTS, ZEBRA = [2, 3, 4], [385, 386], [340]


@pytest.fixture(scope="module")
def network():
    network = create_convnet(1000)
    network[-1].weight.data *= 30
    return network


@pytest.fixture(scope="module")
def model(network):
    return dn.load_model(network, name="tiny", input_size=32, **IMAGENET_NORMALIZATION)


@pytest.mark.parametrize("value", ["logit", "probability"])
def test_a_group_equals_brute_force_in_plain_pytorch(network, model, value):
    image, segments = create_photo(), make_grid_segments(2, 2, 16)

    def compute_game(coalitions):
        masked = (np.where(row[segments, None], image, GREY) for row in coalitions)
        logits = np.vstack([compute_reference_logits(network, pixels) for pixels in masked]).astype(float)
        if value == "probability":
            return softmax(logits, axis=1)[:, SHARKS].sum(axis=1, keepdims=True)
        return (logsumexp(logits[:, SHARKS], axis=1) - logits.mean(axis=1))[:, None]

    result, truth = (
        dn.explain(model, image, segments, "shark", value=value, budget=16),
        compute_exact_values(compute_game, 4),
    )
    np.testing.assert_allclose(result.values, truth, atol=1e-3 * np.abs(truth).max())
    assert (result.label, result.members.tolist(), result.engine) == ("shark", SHARKS, "OpenVINO")


def test_local_games_carry_most_of_a_groups_value(model):
    compute_game = MaskedGame(model, create_photo(), make_grid_segments(4, 4, 8), SHARKS, GREY, "logit")
    values = compute_game(np.random.default_rng(0).random((40, 16)) < 0.5)
    assert np.var(values[:, 0] - values[:, 1:].sum(axis=1)) < 0.1 * np.var(values[:, 0])


@pytest.mark.filterwarnings("ignore:tiny had other classes")
@pytest.mark.filterwarnings("ignore:Left out of the comparisons")
def test_a_model_is_right_if_its_group_has_the_highest_mean_probability(network, model, tmp_path):
    study = create_grid_study(tmp_path / "s", ("shark", "elephant", "zebra"), 2, rows=2, columns=2)
    rows = dn.explain_study(study, model, budget=16).set_index("image")
    groups = {"shark": SHARKS, "elephant": ELEPHANTS, "zebra": ZEBRA}
    for image, item in study.items.items():
        probabilities = model.probabilities(model.logits([study.image(image)]))[0]
        answer = max(groups, key=lambda label: probabilities[groups[label]].mean())
        assert rows.loc[image, ["prediction", "correct"]].tolist() == [answer, answer == item.label]
    assert not dn.explain_study(study, model, budget=16, mapping={"shark": "hammerhead"})["cached"].any()
    assert read_runs(study)["tiny"].groups["shark"] == {4: "hammerhead"}
    assert dn.explain_study(study, model, budget=16)["cached"].all()
    listed = dn.analyse_study(study).tables["label_groups"]
    assert listed.groupby("label")["index"].agg(list).to_dict() == groups


@pytest.mark.parametrize(
    ("labels", "message"),
    [(("dog", "plane"), "carpenter's plane"), (("dog", "beagle"), "both"), (("dog", "tree"), "--mapping")],
)
def test_doubtful_labels_are_rejected_before_any_work(model, tmp_path, labels, message):
    study = create_grid_study(tmp_path / "s", labels, 1)
    with pytest.raises(dn.DissonanceError, match=message):
        dn.explain_study(study, model)
    assert not read_runs(study)


def test_init_takes_words_for_groups_and_screens_by_a_mapping(model, tmp_path):
    photos = save_photos(tmp_path / "words", ["dog/a.png", "zebra/b.png", "ant/c.png"])
    assert list(dn.init_study(tmp_path / "a", photos, n_segments=4).study.labels) == ["ant", "dog", "zebra"]
    names = ["warm/red.png", "warm/blue2.png", "cool/green.png", "cool/blue.png"]
    colours = dn.load_model(ColourNetwork(), classes=["red", "green", "blue"], input_size=16, mean=0, std=1)
    options = {"n_segments": 4, "mapping": {"Warm": "red", "cool": ["green", "blue"]}}
    photos = save_photos(tmp_path / "colours", names)
    study = dn.init_study(tmp_path / "b", photos, correct_by=colours, **options).study
    assert sorted(study.items) == ["blue", "green", "red"]
    with pytest.raises(dn.DissonanceError, match="give it to explain"):
        dn.init_study(tmp_path / "c", photos, **options)


def test_an_explanation_saved_without_its_classes_loads(model, tmp_path):
    parts = vars(dn.explain(model, create_photo(), make_grid_segments(2, 2, 16), "zebra"))
    np.savez(tmp_path / "old", **{key: parts[key] for key in parts.keys() - {"members", "probabilities"}})
    np.testing.assert_equal(dn.Explanation.load(tmp_path / "old.npz").values, parts["values"])
