"""Shape bias, and the items on which each model and people disagree."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from simulated_trials import simulate_crowd

import dissonance as dn

pytestmark = pytest.mark.filterwarnings(
    "ignore:Two (simulated )?people share about",
    "ignore:Trials without an answer count",
    "ignore:Always right, or always wrong",
    "ignore:Answers that are no item's truth",
)


def test_published_shape_biases_are_reproduced(data):
    table = dn.judgments(data / "cue-conflict", resamples=50).tables["shape_bias"].set_index("observer")
    published = {"people": 0.9587, "alexnet": 0.4294, "googlenet": 0.3119, "resnet50": 0.2207, "vgg": 0.1722}
    assert table["shape_bias"].to_dict() == pytest.approx(published, abs=5e-5)
    assert ((table["low"] < table["shape_bias"]) & (table["shape_bias"] < table["high"])).all()


def test_shape_bias_intervals_allow_for_shared_shapes_and_textures(data):
    result = dn.judgments(data / "cue-conflict", resamples=50)
    trials = result.trials[result.trials["observer"] == "resnet50"]
    cues = trials["item"].str.extract(r"(([a-z]+)\d+)-(([a-z]+)\d+)")
    decided = (cues[1] != cues[3]) & ((trials["response"] == cues[1]) | (trials["response"] == cues[3]))
    by_shape = (trials["response"] == cues[1])[decided].astype(float)
    clusters = np.column_stack([pd.factorize(cues[column][decided])[0] for column in (0, 2)])
    fit = sm.OLS(by_shape.to_numpy(), np.ones(len(by_shape))).fit(
        cov_type="cluster", cov_kwds={"groups": clusters}
    )
    low, high = result.shape_bias.set_index("observer").loc["resnet50", ["low", "high"]]
    assert high - low == pytest.approx(2 * 1.96 * fit.bse[0], rel=0.03)


def test_random_texture_preferences_give_few_false_positives():
    rng = np.random.default_rng(0)
    shapes, textures = np.indices((20, 30)).reshape(2, -1)
    answers = {f"m{n}": np.where(rng.random(600) < rng.random(30)[textures], "cat", "dog") for n in range(12)}
    items = [f"cat{shape}-dog{texture}.png" for shape, texture in zip(shapes, textures, strict=True)]
    trials = pd.DataFrame({"item": items, "truth": "cat", "p": "cat", **answers})
    trials = pd.concat([trials, trials.tail(1).assign(item="dog1-dog2.png", truth="dog")])
    trials = trials.melt(["item", "truth"], var_name="observer", value_name="response")
    result = dn.judgments(trials, machines=list(answers), resamples=200)
    assert (result.comparisons["shape_bias_p"] < 0.05).mean() < 0.15
    models = result.shape_bias.query("kind == 'model'")
    assert ((models["low"] < 0.5) & (models["high"] > 0.5)).sum() >= 10


def make_cue_conflicts(answers):
    """Trials on images of a cat's shape and a dog's texture, from each observer's answers."""
    items = [f"cat{n}-dog{n}.png" for n in range(len(answers["p"]))]
    trials = pd.DataFrame({"item": items, "truth": "cat", **answers})
    trials = pd.concat([trials, trials.tail(1).assign(item="dog1-dog2.png", truth="dog")])
    return trials.melt(["item", "truth"], var_name="observer", value_name="response")


def test_two_models_shape_biases_are_compared_item_by_item():
    rng = np.random.default_rng(0)
    first = rng.choice(["cat", "dog", ""], 400, p=[0.3, 0.5, 0.2])
    second = np.where(rng.random(400) < 0.07, "cat", first)
    trials = make_cue_conflicts({"p": ["cat"] * 400, "a": first, "b": second, "twin": first})
    table = dn.judgments(trials, machines=["a", "b", "twin"]).comparisons.set_index(["model_a", "model_b"])

    def compute_difference(*both, axis=-1):
        a, b = ((answers == 1).sum(axis) / (answers > 0).sum(axis) for answers in both)
        return a - b

    coded = [(answers == "cat") + 2 * (answers == "dog") for answers in (first, second)]
    paired, unpaired = (
        stats.bootstrap(
            coded, compute_difference, paired=together, method="percentile", rng=rng
        ).confidence_interval
        for together in (True, False)
    )
    actual = table.loc[("a", "b")]
    assert actual["shape_bias_difference"] == pytest.approx(compute_difference(*coded))
    interval = actual[["shape_bias_difference_low", "shape_bias_difference_high"]]
    assert list(interval) == pytest.approx(paired, abs=0.005)
    assert (actual["shape_bias_verdict"], unpaired.low < 0 < unpaired.high) == ("lower", True)
    assert list(table.loc[("a", "twin"), ["shape_bias_difference", "shape_bias_verdict"]]) == [0, "undecided"]


def test_equal_shape_biases_give_few_false_positives():
    rng = np.random.default_rng(0)
    verdicts = []
    for _ in range(4):
        models = {f"m{n}": rng.choice(["cat", "dog", ""], 150) for n in range(6)}
        trials = make_cue_conflicts({"p": ["cat"] * 150, **models})
        verdicts.append(dn.judgments(trials, machines=list(models), resamples=200).comparisons)
    table = pd.concat(verdicts)
    assert (table["shape_bias_p"] < 0.05).mean() < 0.15
    assert (table["shape_bias_verdict"] != "undecided").sum() <= 1


def test_shape_bias_counts_only_conflicts_and_only_answers_by_either_cue():
    items = [
        "cat1-dog1.png",
        "cat2-dog2.png",
        "cat3-fox1.png",
        "dog1-cat1.png",
        "fox1-fox2.png",
        "fox2-cat2.png",
    ]
    answers = {
        "m": ["cat", "dog", "dog", "dog", "fox", "fox"],
        "neither": ["fox", "fox", "", "fox", "fox", "dog"],
        "p": ["cat", "cat", "cat", "dog", "cat", ""],
    }
    trials = pd.DataFrame({"item": items, "truth": [item[:3] for item in items], **answers})
    trials = trials.melt(["item", "truth"], var_name="observer", value_name="response")
    result = dn.judgments(trials, machines=["m", "neither"], resamples=50)
    table = result.shape_bias.set_index("observer")
    expected = np.array([[1, 0.2], [0.75, 0.2], [np.nan, 1]])
    assert table.loc[["people", "m", "neither"], ["shape_bias", "neither"]].to_numpy() == pytest.approx(
        expected, nan_ok=True
    )
    assert list(table.loc["m", ["low", "high"]]) == pytest.approx(
        stats.binomtest(3, 4).proportion_ci(method="wilson")
    )
    by_class = result.shape_bias_by_class.query("observer == 'm'").set_index("shape")["shape_bias"]
    assert by_class.to_dict() == {"cat": 0.5, "dog": 1, "fox": 1}
    assert "judgment_shape_bias" in result.figures and "0.75 (0.30 to 0.95) for m" in " ".join(
        result.findings
    )


@pytest.mark.parametrize("name", ["i{n}", "{truth}{n}-frame1.png", "dog{n}-cat1.png"])
def test_other_trials_have_no_shape_bias(name):
    trials = simulate_crowd(people=2, items=6)
    trials["item"] = [name.format(n=row.item[1:], truth=row.truth) for row in trials.itertuples()]
    assert "shape_bias" not in dn.judgments(trials, resamples=50).tables


def test_disagreements_are_per_model_and_ties_are_shuffled_and_stated():
    people = simulate_crowd(people=3, items=60, ease=50)
    model_rows = people[people["observer"] == "p0"].assign(kind="model")
    wrong_on = {"foxless": model_rows["truth"] == "fox", "poor": model_rows["truth"] != "fox"}
    models = [
        model_rows.assign(observer=name, response=model_rows["truth"].mask(rows, ""))
        for name, rows in wrong_on.items()
    ]
    result = dn.judgments([people, *models], allow_other_answers=True, resamples=50)
    table = result.tables["judgment_disagreements"]
    for name, rows in wrong_on.items():
        assert sorted(table["item"][table["model"] == name]) == sorted(model_rows["item"][rows])
    assert not table["item"][table["model"] == "poor"].is_monotonic_increasing
    page = {part.name: part for part in result.report.pictures}["judgment_disagreements"].html()
    assert "By class: cat (20), dog (20)." in page and "6 drawn at random from 40 that tie" in page


@pytest.mark.parametrize(
    ("responses", "commonest", "caption"),
    [
        (["truck"] * 4 + ["ship"] * 4 + ["cat"], "ship | truck", "a tie between ship and truck"),
        (["truck"] * 4 + ["cat"] * 4 + ["ship"], "cat | truck", "a tie between cat and truck"),
        (["truck"] * 5 + ["cat"] * 4, "truck", "most often truck"),
        (["truck"] * 2 + [""] * 7, "", "most often no answer"),
    ],
)
def test_the_commonest_answer_is_the_true_mode_and_ties_are_stated(responses, commonest, caption):
    trials = pd.DataFrame({"observer": ["m", *range(9)], "response": ["cat", *responses]})
    result = dn.judgments(
        trials.assign(item="a", truth="cat"), machines="m", allow_other_answers=True, resamples=50
    )
    assert result.items["people_answer"][0] == commonest
    assert caption in {part.name: part for part in result.report.pictures}["judgment_disagreements"].html()
