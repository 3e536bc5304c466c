"""No route guesses the order of a model's classes, or takes a file name for a class directory."""

import pandas as pd
import pytest
import torch
from PIL import Image

import dissonance as dn
from dissonance.io.classes import create_default_classes, require_class_order
from dissonance.io.photos import infer_path_labels
from dissonance.lenses.concepts.analysis.accuracy import match_scenes

OUTPUT_ORDER = sorted(map(str, range(12)))


def load_grey_classifier(**options):
    """Always correct if class n is the grey level 20 n. Its outputs are in ImageFolder's order."""
    levels = torch.tensor([20 * int(name) / 255 for name in OUTPUT_ORDER])
    head = torch.nn.Linear(3, len(levels))
    head.weight.data, head.bias.data = (2000 * levels / 3)[:, None].repeat(1, 3), -1000 * levels**2
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), head)
    return dn.load_model(network, name="net", input_size=16, mean=0, std=1, **options)


@pytest.fixture
def trials(tmp_path):
    rows = []
    for number in range(12):
        (directory := tmp_path / "images" / str(number)).mkdir(parents=True)
        Image.new("RGB", (64, 64), (20 * number,) * 3).save(directory / f"i{number}.png")
        rows += [
            (f"p{person}", f"i{number}.png", number - (number % 4 == person + 1), number)
            for person in range(3)
        ]
    return pd.DataFrame(rows, columns=["observer", "item", "response", "truth"])


def test_judgments_needs_classes_or_a_mapping(trials, tmp_path):
    def compute_accuracy(model, **options):
        result = dn.judgments(trials, models=model, stimuli=tmp_path / "images", resamples=50, **options)
        return result.models["accuracy"].iloc[0]

    with pytest.raises(dn.DissonanceError, match=r'classes = \["0", "1", "10", "11", "2"'):
        compute_accuracy(load_grey_classifier())
    assert compute_accuracy(load_grey_classifier(classes=OUTPUT_ORDER)) == 1
    mapping = {name: index for index, name in enumerate(OUTPUT_ORDER)}
    assert compute_accuracy(load_grey_classifier(), mapping=mapping) == 1


@pytest.mark.parametrize("option", ["correct_by", "label_with"])
def test_init_needs_classes(trials, tmp_path, option):
    Image.new("RGB", (64, 64), (41,) * 3).save(tmp_path / "images" / "unlabelled.png")
    labels = tmp_path / "labels.csv"
    trials[["item", "truth"]].drop_duplicates().to_csv(labels, header=["image", "label"], index=False)
    with pytest.raises(dn.DissonanceError, match=r'classes = \["0", "1", "10"'):
        dn.init_study(
            tmp_path / "study", tmp_path / "images", labels=labels, **{option: load_grey_classifier()}
        )


def test_concepts_takes_no_accuracy_from_output_indices():
    scenes = pd.Series(OUTPUT_ORDER)
    assert match_scenes(load_grey_classifier().classes, scenes) == {}
    named = load_grey_classifier(classes=OUTPUT_ORDER).classes
    assert match_scenes(named, scenes)["10"] == [2]


@pytest.mark.parametrize(("labels", "class_count"), [("12", 3), ("ab", 2), (range(1000), 1000)])
def test_unknown_order_is_rejected(labels, class_count):
    with pytest.raises(dn.DissonanceError, match="no names for them"):
        require_class_order([str(label) for label in labels], create_default_classes(class_count))


@pytest.mark.parametrize(
    ("sources", "level", "expected"),
    [
        (
            ["dog/n02085620_1.JPEG", "dog/n02099601_1.JPEG", "cat/n02123045_1.JPEG"],
            None,
            ["dog", "dog", "cat"],
        ),
        (["dog/n02085620_1.JPEG", "dog/rex.jpg", "cat/tom.jpg"], None, ["dog", "dog", "cat"]),
        (["crane/n02012849_1.JPEG", "tench/n01440764_1.JPEG"], None, ["n02012849", "n01440764"]),
        (["sample/n02012849_1.JPEG", "sample/n01440764_1.JPEG"], None, ["n02012849", "n01440764"]),
        (["train/n02012849_1.JPEG", "val/n01440764_1.JPEG"], None, ["n02012849", "n01440764"]),
        (["part1/n02012849_1.JPEG", "part2/n01440764_1.JPEG"], 1, ["part1", "part2"]),
        (["part1/n02012849_1.JPEG", "part2/n01440764_1.JPEG"], 2, ["n02012849", "n01440764"]),
    ],
)
def test_class_directories_override_file_names(sources, level, expected):
    assert infer_path_labels(sources, level) == expected


def test_directories_that_may_not_be_classes_are_rejected():
    with pytest.raises(dn.DissonanceError, match="--label-level 1 for the directories, or --label-level 2"):
        infer_path_labels(["part1/n02012849_1.JPEG", "part2/n01440764_1.JPEG"])


def test_init_grid_and_examples_use_class_directories(tmp_path):
    wnids = {"dog": ["n02085620", "n02099601", "n02110185"], "cat": ["n02123045", "n02123159", "n02124075"]}
    for tint, (name, members) in enumerate(wnids.items()):
        (directory := tmp_path / "images" / name).mkdir(parents=True)
        for index, wnid in enumerate(members):
            Image.new("RGB", (64, 64), (200 * tint, 60 * index, 0)).save(directory / f"{wnid}_1.JPEG")
    network = torch.nn.Sequential()
    for name, layer in {"pool": torch.nn.AdaptiveAvgPool2d(1), "fc": torch.nn.Identity()}.items():
        network.add_module(name, layer)
    backbone = dn.load_model(network, input_size=8, mean=0, std=1)
    assert backbone.for_task(["cat", "dog"], tmp_path / "images").classes.names == ["cat", "dog"]
    grid = dn.knowledge_grid(tmp_path / "images", backbone, examples=1)
    assert set(grid.images["label"]) == {"cat", "dog"}
    dn.init_study(tmp_path / "study", tmp_path / "images", task="classify")
    assert set(dn.open_study(tmp_path / "study").labels) == {"cat", "dog"}
