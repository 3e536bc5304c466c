import numpy as np
import pandas as pd
import pytest
from builders import create_grid_study
from colour_stimuli import load_colour_model, save_colour_image
from simulated_trials import CLASSES, simulate_crowd

import dissonance as dn
from dissonance.io.class_groups import IMAGENET_GROUPS, resolve_class_groups, select_likeliest_group
from dissonance.io.classes import Classes, load_imagenet_classes
from dissonance.lenses.judgments.read import normalize_trials
from dissonance.lenses.judgments.read.images import find_images
from dissonance.study.imported import store_import

pytestmark = pytest.mark.filterwarnings(
    "ignore:Two (simulated )?people share about",
    "ignore:(Observers|Conditions) left out",
    "ignore:Always right, or always wrong",
)


@pytest.fixture
def stimuli(tmp_path):
    for n in range(12):
        save_colour_image(tmp_path / "images" / CLASSES[n % 3] / f"i{n}.png", 0 if n == 1 else n % 3)
    return tmp_path / "images"


def test_added_model_is_an_observer_and_its_trials_can_be_reused(stimuli, tmp_path):
    trials = simulate_crowd(items=12)
    result = dn.judgments(
        trials, models=load_colour_model(list(CLASSES), "p0"), stimuli=stimuli, resamples=50
    )
    assert list(result.models.loc[0, ["model", "accuracy"]]) == ["p0 (new)", 11 / 12]
    assert "data:image/jpeg" in result.save(tmp_path / "out").read_text(encoding="utf-8")
    again = dn.judgments([trials, tmp_path / "out" / "judgment_model_trials.csv"], resamples=50)
    pd.testing.assert_frame_equal(again.models, result.models)


def test_other_class_names_need_a_mapping(stimuli):
    options = {"models": [load_colour_model(["red", "green", "blue"])], "stimuli": stimuli, "resamples": 50}
    with pytest.raises(dn.DissonanceError, match=r"colours: No single class .* 'cat', 'dog', 'fox'"):
        dn.judgments(simulate_crowd(items=12), **options)
    mapping = pd.DataFrame({"class": ["Cat", "dog", "fox"], "model_class": ["red", "1", "blue"]})
    assert dn.judgments(simulate_crowd(items=12), mapping=mapping, **options).models["accuracy"][0] == 11 / 12


def test_images_that_match_no_item_are_rejected_before_a_model_is_loaded(stimuli):
    with pytest.raises(dn.DissonanceError, match=r"No image in .* such as 'xi0'"):
        dn.judgments(
            simulate_crowd().assign(item=lambda t: "x" + t["item"]), models="no such model", stimuli=stimuli
        )
    with pytest.raises(dn.DissonanceError, match="--stimuli"):
        dn.judgments(simulate_crowd(), models="no such model")


def test_everyone_is_compared_on_the_items_that_have_images(stimuli):
    trials = simulate_crowd(items=30, models=["published"])
    result = dn.judgments(trials, models=load_colour_model(list(CLASSES)), stimuli=stimuli, resamples=50)
    expected = dn.judgments(trials[trials["item"].str[1:].astype(int) < 12], resamples=50)
    pd.testing.assert_frame_equal(result.people, expected.people)
    assert list(result.models["items"]) == [12, 12]
    assert any("images for 12 of the 30 items, so all people and models" in text for text in result.notices)
    assert dn.judgments(trials, stimuli=stimuli, resamples=50).people["items"][0] == 30


def test_a_subset_of_images_keeps_all_task_classes(stimuli):
    trials = simulate_crowd(items=12, ease=50)
    result = dn.judgments(
        trials, models=load_colour_model(list(CLASSES)), stimuli=stimuli / "dog", resamples=50
    )
    assert list(result.model_trials["response"]) == ["cat", "dog", "dog", "dog"]
    assert list(result.experiments.loc[0, ["items", "classes", "other_answers"]]) == [4, 3, 0]


@pytest.mark.parametrize(
    "names", [("edge", "silhouette"), ("edge-experiment", "silhouette-filled-experiment")]
)
def test_published_directory_names_match_their_experiments(names, tmp_path):
    directories = dict(zip(names, ("edges", "filled-silhouettes"), strict=True))
    for directory in directories.values():
        save_colour_image(tmp_path / directory / "cat" / "cat1.png")
    trials = normalize_trials(
        pd.DataFrame({"experiment": names, "observer": "p", "item": "cat1.png", "truth": "cat"})
    )
    for some in (trials, trials.head(1), trials.tail(1)):
        notices = []
        matches = {
            key[0]: file.parts[-3] for key, file in find_images(tmp_path, some, notices.append).items()
        }
        assert matches == {name: directories[name] for name in some["experiment"]} and not notices
    with pytest.raises(dn.DissonanceError, match="directories of other experiments"):
        find_images(tmp_path / "edges", trials.tail(1))


def test_duplicate_file_names_are_resolved_by_path(tmp_path):
    files = {
        ("edge", "low", "a.png"): "edges/0001_e_dnn_low_cat_00_a.png",
        ("edge", "high", "a.png"): "edges/0002_e_dnn_high_cat_00_a.png",
        ("blur", "5", "a.png"): "blur/5/cat/a.png",
    }
    for file in [*files.values(), "blur/5/dog/a.png"]:
        save_colour_image(tmp_path / file)
    trials = pd.DataFrame(list(files), columns=["experiment", "condition", "item"])
    trials = normalize_trials(trials.assign(observer="p", kind="human", truth="cat"))
    assert find_images(tmp_path, trials) == {key: tmp_path / file for key, file in files.items()}
    assert list(find_images(tmp_path / "blur", trials)) == [("blur", "5", "a.png")]
    with pytest.raises(dn.DissonanceError, match="could belong to"):
        find_images(
            (tmp_path / "edges").rename(tmp_path / "misc"), trials.iloc[[0, 0]].assign(experiment=["x", "y"])
        )


def test_the_sixteen_groups_need_no_mapping():
    groups = resolve_class_groups(list(IMAGENET_GROUPS), load_imagenet_classes(), {})
    assert (len(groups), len(groups["dog"]), len(groups["bird"]), sum(map(len, groups.values()))) == (
        16,
        109,
        49,
        207,
    )
    assert [load_imagenet_classes().names[index] for index in groups["knife"] + groups["airplane"]] == [
        "cleaver",
        "airliner",
    ]
    shuffled = Classes.from_names(["n03041632", "n01440764", "n02690373"])
    assert resolve_class_groups(["airplane", "knife", "tench"], shuffled, {}) == {
        "airplane": [2],
        "knife": [0],
        "tench": [1],
    }


@pytest.mark.parametrize("task", [["0", "1"], ["cat", "tabby"], ["crane", "dog"]])
def test_ambiguous_classes_require_a_mapping(task):
    with pytest.raises(dn.DissonanceError, match="--mapping"):
        resolve_class_groups(task, load_imagenet_classes(), {})


def test_a_group_scores_its_mean_probability_not_its_sum():
    assert select_likeliest_group(np.array([0.2, 0.2, 0.2, 0.4]), {"many": [0, 1, 2], "one": [3]}) == "one"


def test_a_study_supplies_trials_and_stimuli(tmp_path):
    study = create_grid_study(tmp_path / "study", classes=tuple(CLASSES), per_class=4, seed=7)
    trials = simulate_crowd(items=12)
    trials["item"] = [
        f"{truth}-{int(item[1:]) // 3}" for item, truth in zip(trials["item"], trials["truth"], strict=True)
    ]
    store_import(study, "trials", "lab", trials)
    result = dn.judgments(study.path, models=load_colour_model(list(CLASSES)))
    answers = result.trials[result.trials["kind"] == "model"].set_index("item")["response"]
    assert answers.to_dict() == {
        name: CLASSES[study.image(name).mean(axis=(0, 1)).argmax()] for name in study.items
    }
    assert result.settings.seed == 7


def test_reused_model_trials_are_kept_in_the_output_directory(stimuli, tmp_path, monkeypatch):
    monkeypatch.setattr("dissonance.lenses.judgments.report._build_pictures", lambda *_: ())
    trials, file = simulate_crowd(items=12, conditions=2), tmp_path / "out" / "judgment_model_trials.csv"
    dn.judgments(trials, models=load_colour_model(list(CLASSES)), stimuli=stimuli, resamples=50).save(
        file.parent
    )
    before = file.read_bytes()
    dn.judgments([trials, file], exclude_conditions="c0", resamples=50).save(file.parent)
    assert file.read_bytes() == before


def test_no_row_of_a_mapping_is_dropped_silently(stimuli):
    classes = Classes.from_names(["red", "green", "blue"])
    assert resolve_class_groups(["cat"], classes, {"Cat": ["red"], "cat": ["blue"]}) == {"cat": [0, 2]}
    assert resolve_class_groups(["A", "a"], classes, {"A": ["red"], "a": ["blue"]}) == {"A": [0], "a": [2]}
    mapping = pd.DataFrame({"class": ["cats"], "model_class": ["fox"]})
    model = load_colour_model(list(CLASSES))
    result = dn.judgments(
        simulate_crowd(items=12), models=model, stimuli=stimuli, mapping=mapping, resamples=50
    )
    assert any("not used: 'cats'" in notice for notice in result.notices)
