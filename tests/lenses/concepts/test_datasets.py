import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco
from skimage.measure import points_in_poly
from synthetic_scenes import SIDE, draw_boxes, load_colour_model, save_image, write_synthetic_dataset

import dissonance as dn
from dissonance import DissonanceError
from dissonance.io.maps import decode_runs, fill_polygon
from dissonance.lenses.concepts.analysis.plan import plan_items
from dissonance.lenses.concepts.read import LAYOUTS, Dataset, Sample, open_dataset
from dissonance.lenses.concepts.read.scene_tables import assign_scenes, read_predictions
from dissonance.progress import ignore_progress

SIZE = (SIDE, SIDE)
IMAGE, LABELS = draw_boxes(np.random.default_rng(0))


def read_full_size_masks(sample):
    with Image.open(sample.path) as image:
        return sample.read_masks((image.height, image.width))


def test_ade_2016_gives_each_class_number_one_name(data):
    """Names come from the blue channel, so the class numbers in red and green are independent of them."""
    dataset = open_dataset(data / "ade20k-2016")
    scenes = {sample.scene for sample in dataset.samples}
    assert len(dataset.samples) == 54 and len(scenes) == 9 and {"market/indoor", "mountain"} < scenes
    pairs = set()
    for sample in dataset.samples:
        pixels = np.asarray(Image.open(sample.path.with_name(f"{sample.id}_seg.png"))).astype(int)
        classes = pixels[..., 0] // 10 * 256 + pixels[..., 1]
        for name, mask in read_full_size_masks(sample).items():
            number = classes[mask][0]
            assert (mask == (classes == number)).all()
            pairs.add((number, name))
    assert len(pairs) == len(dict(pairs)) == len({name for _, name in pairs})
    assert dict(pairs)[1610] == "mountain, mount"


def test_ade_2021_masks_lie_within_the_jsons_polygons(data):
    (sample,) = open_dataset(data / "ade20k-2021").samples
    objects = json.loads(sample.path.with_suffix(".json").read_bytes().decode("latin-1"))["annotation"][
        "object"
    ]
    masks = read_full_size_masks(sample)
    assert sample.scene == "street" and len(masks) == 14
    for name, mask in masks.items():
        points = np.argwhere(mask)[:: mask.sum() // 100 + 1]
        polygons = [np.c_[one["polygon"]["y"], one["polygon"]["x"]] for one in objects if one["name"] == name]
        assert np.any([points_in_poly(points, polygon) for polygon in polygons], axis=0).mean() > 0.8


def test_sceneparse150_counts_from_one(data):
    sample = open_dataset(data / "sceneparse150").samples[0]
    labels = np.asarray(Image.open(data / "sceneparse150/annotations/ADE_val_00000001.png"))
    sky = read_full_size_masks(sample)["sky"]
    assert (sky == (labels == 3)).all() and sky[:20].mean() > 0.5 and sample.scene == ""


def test_coco_panoptic_areas_equal_the_jsons(data):
    annotations = json.loads((data / "coco-panoptic/annotations/panoptic_val2017.json").read_text("utf-8"))
    names = {category["id"]: category["name"] for category in annotations["categories"]}
    notes = {note["image_id"]: pd.DataFrame(note["segments_info"]) for note in annotations["annotations"]}
    samples = open_dataset(data / "coco-panoptic").samples
    assert len(samples) == 8
    for sample in samples:
        areas = notes[int(sample.id)].groupby("category_id")["area"].sum().rename(names)
        assert {name: mask.sum() for name, mask in read_full_size_masks(sample).items()} == areas.to_dict()


@given(st.integers(0, 10**6), st.floats(0, 1))
def test_run_lengths_equal_pycocotools(seed, density):
    mask = (np.random.default_rng(seed).random((37, 9)) < density).repeat(20, axis=0)
    counts = coco.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    assert (decode_runs(counts, mask.shape) == mask).all()


@given(st.integers(0, 10**6))
def test_polygons_equal_scikit_images(seed):
    corners = np.random.default_rng(seed).uniform(-5, 35, (7, 2))
    centres = np.argwhere(np.ones((20, 30))) + 0.5
    assert (fill_polygon(corners, (20, 30)).ravel() == points_in_poly(centres, corners)).all()


@pytest.fixture
def instances(tmp_path):
    save_image(tmp_path / "val2017/007.jpg", IMAGE[:40])
    packed = coco.encode(np.asfortranarray(LABELS[:40] == 1, np.uint8))
    outlines = [
        (1, [[2, 3, 30, 6, 12, 33]]),
        (1, [[40, 0, 48, 0, 48, 8, 40, 8]]),
        (2, {"size": [40, 48], "counts": packed["counts"].decode()}),
        (3, {"size": [40, 48], "counts": [40, 80, 1800]}),
    ]
    annotations = {
        "images": [{"id": 7, "file_name": "007.jpg", "height": 40, "width": 48}],
        "categories": [{"id": i, "name": name} for i, name in enumerate(["kite", "box", "crowd"], 1)],
        "annotations": [{"image_id": 7, "category_id": c, "segmentation": s} for c, s in outlines],
    }
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations/captions_val2017.json").write_text("{}")
    (tmp_path / "annotations/instances_val2017.json").write_text(json.dumps(annotations))
    return tmp_path


@pytest.mark.filterwarnings("ignore:__array__")
def test_coco_instances_equal_pycocotools(instances):
    (sample,) = open_dataset(instances).samples
    masks = read_full_size_masks(pickle.loads(pickle.dumps(sample)))
    polygons = [[2, 3, 30, 6, 12, 33], [40, 0, 48, 0, 48, 8, 40, 8]]
    assert (masks["kite"] != coco.decode(coco.merge(coco.frPyObjects(polygons, 40, 48)))).sum() < 12
    assert (masks["box"] == (LABELS[:40] == 1)).all()
    assert masks["crowd"].sum() == 80 and masks["crowd"][:, 1:3].all()
    assert sample.read_masks((80, 48))["kite"][:16, 40:].all()
    table = pd.DataFrame({"image_id": [7], "scene": ["park"]})
    assert assign_scenes(open_dataset(instances), table)[0].scene == "park"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1800", "1799", "'crowd' in 007.jpg is damaged"),
        ('"width": 48', '"width": 47', "is 47×40, but .*007.jpg is 48×40"),
        ("007.jpg", "008.jpg", "Missing images: .*008.jpg"),
        ("007.jpg", "../007.jpg", "outside the data set"),
        ("segmentation", "bbox", "not a COCO file with masks"),
        ("]]", "]", "not valid JSON"),
    ],
)
def test_a_bad_coco_file_raises_a_descriptive_error(instances, old, new, message):
    path = instances / "annotations/instances_val2017.json"
    path.write_text(path.read_text("utf-8").replace(old, new))
    with pytest.raises(DissonanceError, match=message):
        read_full_size_masks(open_dataset(instances).samples[0])


def test_voc_reads_palette_numbers_and_needs_only_the_listed_masks(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    for name in ("2007_1", "2007_2"):
        save_image(root / f"JPEGImages/{name}.jpg", IMAGE)
    mask = Image.fromarray(np.array([0, 15, 20, 255], np.uint8)[LABELS])
    mask.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    (root / "SegmentationClass").mkdir()
    mask.save(root / "SegmentationClass/2007_1.png")
    (sample,) = open_dataset(tmp_path).samples
    masks = sample.read_masks(SIZE)
    assert set(masks) == {"person", "tvmonitor"} and (masks["person"] == (LABELS == 1)).all()
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / "ImageSets/Segmentation/val.txt").write_text("2007_1\n2007_2\n")
    with pytest.raises(DissonanceError, match=r"Missing masks: .*2007_2\.png"):
        open_dataset(root)


def test_ade_scenes_skip_splits_and_letters_and_a_hidden_object_shifts_no_name(tmp_path):
    directory = tmp_path / "ADE20K_2016_07_26/images/training/m/market/indoor"
    save_image(directory / "a.jpg", IMAGE)
    shades = np.array([0, 64, 191, 255], np.uint8)[LABELS]
    save_image(directory / "a_seg.png", np.dstack([LABELS * 10, LABELS, shades]))
    rows = [f'00{i} # 0 # 0 # {name} # x # ""' for i, name in enumerate(["sky", "hidden", "sea", "boat"], 1)]
    (directory / "a_atr.txt").write_text("\n".join([*rows, '001 # 1 # 0 # mast # mast # ""']))
    (sample,) = open_dataset(tmp_path).samples
    masks = sample.read_masks(SIZE)
    assert sample.scene == "market/indoor" and set(masks) == {"sky", "sea", "boat"}
    assert (masks["sea"] == (LABELS == 2)).all()
    save_image(directory / "b.jpg", IMAGE)
    with pytest.raises(DissonanceError, match=r"Missing masks: .*b_seg\.png"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: (root / "masks/1.png").unlink(), r"Missing masks: .*1\.png"),
        (
            lambda root: save_image(root / "masks/1.png", LABELS[:40]),
            r"1\.png is 48×40, but .*1\.png is 48×48",
        ),
        (
            lambda root: save_image(root / "masks/1.png", LABELS * 3),
            r"1\.png contains values that have no name: 6, 9",
        ),
        (lambda root: save_image(root / "masks/1.png", IMAGE), r"1\.png contains colours"),
        (lambda root: (root / "masks/1.png").write_text("x"), r"Cannot read .*1\.png"),
        (lambda root: (root / "names.csv").unlink(), r"names\.csv"),
        (lambda root: (root / "names.csv").write_text("index,name\n1,a\n1,b"), "already has another name"),
        (lambda root: shutil.rmtree(root / "masks"), "Cannot recognise"),
    ],
)
def test_a_bad_directory_raises_a_descriptive_error(tmp_path, damage, message):
    damage(write_synthetic_dataset(tmp_path, per_scene=2))
    with pytest.raises(DissonanceError, match=message):
        [sample.read_masks(SIZE) for sample in open_dataset(tmp_path).samples]


def test_a_scenes_table_overrides_directories(tmp_path):
    write_synthetic_dataset(tmp_path, ["training/bar", "validation/pub"], 2)
    assert [sample.scene for sample in assign_scenes(open_dataset(tmp_path))] == ["bar", "bar", "pub", "pub"]
    lines = ["training-bar0 Wine_Bar", "training-bar1 wine_bar", "validation-pub0 inn", "elsewhere x"]
    (tmp_path / "sceneCategories.txt").write_text("\n".join(lines))
    assert [sample.scene for sample in assign_scenes(open_dataset(tmp_path))] == [
        "Wine_Bar",
        "Wine_Bar",
        "inn",
        "",
    ]


def test_predictions_in_each_layout(tmp_path):
    samples = open_dataset(write_synthetic_dataset(tmp_path, ["bar/indoor", "pub"], 2)).samples
    images = ["bar-indoor0.png", "C:\\data\\bar-indoor1.png", "pub0", "pub1"]
    for table in (
        {"image": images, "prediction": ["/b/bar/indoor 39", "Bar Indoor", "pub", "inn"]},
        {"file": images, "correct": [True, True, True, False]},
        {"scene": ["Bar_Indoor", "pub", "inn"], "accuracy": [1, 0.5, 0]},
    ):
        assert read_predictions(pd.DataFrame(table), samples)["accuracy"].to_dict() == {
            "bar/indoor": 1,
            "pub": 0.5,
        }
    for table, message in (
        ({"image": images, "prediction": [1, 2, 3, 4]}, "names none of the scenes"),
        ({"image": ["x"], "prediction": ["pub"]}, "none of the data set's images"),
        ({"image": ["pub0", "pub0"], "prediction": ["pub", "inn"]}, "already has another"),
        ({"scene": ["pub"], "accuracy": [50]}, "not from 0 to 1"),
    ):
        with pytest.raises(DissonanceError, match=message):
            read_predictions(pd.DataFrame(table), samples)


@pytest.mark.parametrize(
    ("directories", "scenes"),
    [
        (["bus", "car", "train"], {"bus", "car", "train"}),
        (["train/bus", "train/train", "val/bus", "val/train"], {"bus", "train"}),
        (["bus/train", "bus/test", "car/train"], {"bus", "car"}),
        (["train", "val"], {""}),
    ],
)
def test_a_scene_named_train_is_distinguished_from_the_training_split(tmp_path, directories, scenes):
    assert {
        sample.scene for sample in open_dataset(write_synthetic_dataset(tmp_path, directories, 1)).samples
    } == scenes


def test_voc_with_decomposed_unicode_names_and_a_report_directory(tmp_path):
    save_image(tmp_path / "JPEGImages/cafe\u0301.JPG", IMAGE)
    save_image(tmp_path / "SegmentationClass/cafe\u0301.png", LABELS)
    (tmp_path / "concepts.csv").write_text("image,scene,concept,score")
    with pytest.raises(DissonanceError, match="does not say what its masks' classes are"):
        open_dataset(tmp_path)  # VOC's directories, but not its images.
    (tmp_path / "class_names.txt").write_text("_background_\nkite\nbicycle\ncup")
    (sample,) = open_dataset(tmp_path).samples
    assert (sample.read_masks(SIZE)["bicycle"] == (LABELS == 2)).all()


def test_ade_with_upper_case_extensions(tmp_path):
    save_image(tmp_path / "bar/x.JPG", IMAGE)
    save_image(tmp_path / "bar/x_seg.PNG", np.dstack([LABELS == 1] * 3).astype(np.uint8) * 255)
    (tmp_path / "bar/x_atr.txt").write_text("001 # 0 # 0 # cup # cup #")
    (sample,) = open_dataset(tmp_path).samples
    assert (sample.read_masks(SIZE)["cup"] == (LABELS == 1)).all()


def test_coco_ids_may_be_text_and_a_run_length_code_needs_both_dimensions(tmp_path):
    def read_masks(outline):
        annotations = {
            "images": [{"id": 7, "file_name": "x.png", "height": SIDE, "width": SIDE}],
            "categories": [{"id": 1, "name": "cup"}],
            "annotations": [{"image_id": "7", "category_id": 1, "segmentation": outline}],
        }
        (tmp_path / "instances.json").write_text(json.dumps(annotations))
        return open_dataset(tmp_path).samples[0].read_masks(SIZE)

    save_image(tmp_path / "images/x.png", IMAGE)
    assert read_masks([[0, 0, 4, 0, 4, 5, 0, 5]])["cup"].sum() == 20
    with pytest.raises(DissonanceError, match="damaged"):
        read_masks({"size": [SIDE], "counts": [1]})


def test_masks_of_0_and_255_say_why_they_are_empty(tmp_path):
    save_image(
        write_synthetic_dataset(tmp_path, per_scene=1) / "masks/0.png", (LABELS == 1).astype(np.uint8) * 255
    )
    with pytest.raises(DissonanceError, match="0 and 255"):
        plan_items(open_dataset(tmp_path).samples, SIZE, 0, ignore_progress)


def write_ade_image(path):
    save_image(path.with_suffix(".jpg"), IMAGE)
    save_image(path.with_name(f"{path.name}_seg.png"), np.dstack([LABELS == 1] * 3).astype(np.uint8) * 255)
    path.with_name(f"{path.name}_atr.txt").write_text("001 # 0 # 0 # cup # cup #")


def test_misc_is_a_scene_except_in_ade20k(tmp_path):
    for name in ("2016/training/b/bar/x", "2016/training/misc/y", "2021/urban/bar/x", "2021/other/misc/y"):
        write_ade_image(tmp_path / name)
        if name.startswith("2021"):
            (tmp_path / f"{name}.json").write_text("{}")
    custom = write_synthetic_dataset(tmp_path / "own", ["bar", "misc"], 1)

    def list_scenes(directory):
        return sorted(sample.scene for sample in assign_scenes(open_dataset(directory)))

    assert list_scenes(custom) == ["bar", "misc"]
    (custom / "sceneCategories.txt").write_text("bar0 bar\nmisc0 misc \n")
    assert (
        list_scenes(tmp_path / "2016") == list_scenes(tmp_path / "2021") == list_scenes(custom) == ["", "bar"]
    )


def test_names_are_used_or_rejected(tmp_path, instances):
    names = pd.DataFrame({"index": [1, 2, 3], "name": ["x", "y", "NA"]})
    custom = write_synthetic_dataset(tmp_path / "own", per_scene=1)
    (custom / "masks/notes.json").write_text("{}")
    assert set(open_dataset(custom, names).samples[0].read_masks(SIZE)) == {"x", "y", "NA"}
    with pytest.raises(DissonanceError, match=r"--names is for index masks.* COCO"):
        open_dataset(instances, names)
    write_ade_image(tmp_path / "ade/bar/x")
    with pytest.raises(DissonanceError, match=r"--names is for index masks.* ADE20K"):
        open_dataset(tmp_path / "ade", names)


def test_a_mask_of_fractions_is_rejected(tmp_path):
    (write_synthetic_dataset(tmp_path, per_scene=1) / "masks/0.png").unlink()
    save_image(tmp_path / "masks/0.tif", np.full(SIZE, 1.5, np.float32))
    with pytest.raises(DissonanceError, match=r"no name: 1\.5"):
        open_dataset(tmp_path).samples[0].read_masks(SIZE)


def test_a_registered_layout_function_is_used(tmp_path, monkeypatch):
    def read(root, names):
        def read_masks(image, size):
            return dict(np.load(image.with_suffix(".npz")))

        return Dataset(
            root, "arrays", [Sample(p.stem, p, p.name, "", read_masks) for p in root.glob("*.png")]
        )

    monkeypatch.setitem(LAYOUTS, "an .npz file beside each image", read)
    np.savez(save_image(tmp_path / "x.png", IMAGE).with_suffix(".npz"), red=LABELS == 1)
    scores = dn.concepts(tmp_path, load_colour_model()).scores
    assert scores["concept"].tolist() == ["red"] and scores["score"][0] > 0.8
