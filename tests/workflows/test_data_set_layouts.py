"""Directories and lists in the form that well-known data sets publish them. The pictures are made up."""

import pytest
from networks import IMAGENET_NORMALIZATION, create_convnet, save_photos

import dissonance as dn
from dissonance.io.classes import load_imagenet_classes, read_classes
from dissonance.study.label_classes import find_class_indices

CUB = ["001.Black_footed_Albatross", "002.Laysan_Albatross", "003.Sooty_Albatross"]
CUB_CLASSES = "".join(f"{number} {name}\n" for number, name in enumerate(CUB, 1))
PLACES_CLASSES = "/a/airfield 0\n/c/church/indoor 1\n/c/church/outdoor 2\n"
DEVKIT_CLASSES = "n02119789 1 kit_fox\nn02100735 2 English_setter\nn02110185 3 Siberian_husky\n"
VAL = ["ILSVRC2012_val_00000001.JPEG", "ILSVRC2012_val_00000002.JPEG"]
CAFFE_LABELS = f"{VAL[0]} 65\n{VAL[1]} 970\n"
TINY = ["images/val_0.JPEG", "images/val_1.JPEG"]
TINY_LABELS = "val_0.JPEG\tn03444034\t0\t32\t44\t62\nval_1.JPEG\tn04067472\t52\t55\t57\t59\n"
FLOWERS = ["valid/1/image_06739.jpg", "valid/2/image_05094.jpg", "valid/102/image_08002.jpg"]
PETS = ["images/Abyssinian_100.jpg", "images/beagle_12.jpg"]
NESTED = ["cat/day/1.jpg", "dog/night/2.jpg"]

VALID_LAYOUTS = {
    "ImageNet train": (["train/n01440764/n01440764_18.JPEG"], {}, ["tench"]),
    "ImageNet val": (VAL, {"labels": CAFFE_LABELS, "classes": "imagenet"}, ["sea snake", "alp"]),
    "ImageNet val by the kit's numbers": (
        VAL,
        {"labels": f"{VAL[0]} 1\n{VAL[1]} 2\n", "classes": DEVKIT_CLASSES},
        ["kit_fox", "English_setter"],
    ),
    "Imagenette": (
        [f"train/n01440764/{VAL[0]}", "val/n02979186/n02979186_9036.JPEG"],
        {},
        ["tench", "cassette player"],
    ),
    "Tiny ImageNet train": (["n01443537/images/n01443537_0.JPEG"], {}, ["goldfish"]),
    "Tiny ImageNet val": (TINY, {"labels": TINY_LABELS}, ["go-kart", "reel"]),
    "Stanford Dogs": (["Images/n02085620-Chihuahua/n02085620_10074.jpg"], {}, ["Chihuahua"]),
    "Caltech-101": (
        [f"101_ObjectCategories/{name}/image_0001.jpg" for name in ("accordion", "airplanes", "car_side")],
        {},
        ["accordion", "airplanes", "car side"],
    ),
    "Caltech-256": (["001.ak47/001_0001.jpg", "009.bear/009_0001.jpg"], {}, ["ak47", "bear"]),
    "CUB-200": (
        [f"images/{CUB[1]}/a.jpg", f"images/{CUB[2]}/b.jpg"],
        {},
        ["Laysan Albatross", "Sooty Albatross"],
    ),
    "CUB-200 by number": (["1/a.jpg", "2/b.jpg"], {"classes": CUB_CLASSES}, CUB[:2]),
    "Flowers": (FLOWERS, {"classes": "own"}, ["1", "2", "102"]),
    "Food-101": (
        ["images/apple_pie/1005649.jpg", "images/pizza/1001116.jpg", "images/sushi/100332.jpg"],
        {},
        ["apple pie", "pizza", "sushi"],
    ),
    "Places365 train": (
        [f"data_256/{name}/00000001.jpg" for name in ("a/airfield", "c/church/indoor", "c/church/outdoor")],
        {},
        ["airfield", "church/indoor", "church/outdoor"],
    ),
    "Places365 val": (
        ["val_256/Places365_val_00000001.jpg"],
        {"labels": "Places365_val_00000001.jpg 2\n", "classes": PLACES_CLASSES},
        ["church/outdoor"],
    ),
    "Roboflow": (["train/rust/a.rf.01.jpg", "valid/scab/b.rf.02.jpg"], {}, ["rust", "scab"]),
    "splits within splits": (
        ["seg_train/seg_train/sea/1.jpg", "seg_test/seg_test/forest/2.jpg"],
        {"classes": "own"},
        ["sea", "forest"],
    ),
    "splits within classes": (["rust/train/1.jpg", "scab/test/2.jpg"], {}, ["rust", "scab"]),
    "a class called train": (["train/1.jpg", "tractors/2.jpg"], {}, ["train", "tractors"]),
    "the upper level": (NESTED, {"label_level": 1, "classes": "own"}, ["cat", "dog"]),
    "the lower level": (NESTED, {"label_level": 2}, ["day", "night"]),
}

AMBIGUOUS_LAYOUTS = {
    "two levels": (NESTED, {}, "--label-level 1 for cat, dog; --label-level 2 for day, night"),
    "CAT2000": (["Action/001.jpg", "Action/Output/001_SaliencyMap.jpg", "Art/001.jpg"], {}, "Action/Output/"),
    "ImageNet val": ([f"val/{name}" for name in VAL], {}, "No label.*--labels"),
    "ImageNet val by number": (VAL, {"labels": CAFFE_LABELS}, "--classes imagenet only if"),
    "Tiny ImageNet val": (TINY, {}, "No label.*--labels"),
    "Tiny ImageNet whole": (["train/n01443537/images/n01443537_0.JPEG", f"val/{TINY[0]}"], {}, "parts of a"),
    "Flowers": (FLOWERS, {}, "--classes own"),
    "Flowers as published": (["jpg/image_00001.jpg"], {}, "No label"),
    "numbers in an unnumbered list": (
        ["1/a.jpg", "2/b.jpg"],
        {"classes": "oak\nash\nelm\n"},
        "from 1 or from 0",
    ),
    "Pets": ([*PETS, "annotations/trimaps/beagle_12.png"], {}, "--labels"),
    "Pets' list": (PETS, {"labels": "Abyssinian_100 1 1 1\nbeagle_12 5 2 3\n"}, "which is the label"),
    "Stanford Cars": (["cars_train/00001.jpg", "cars_test/00001.jpg"], {}, "No label"),
    "Roboflow multi-label": (["a.jpg"], {"labels": "filename, rust, scab\na.jpg, 0, 1\n"}, "image, label"),
    "MIT1003": (["ALLSTIMULI/i1.jpeg"], {}, "No label.*--label-with"),
    "SALICON": (["images/val/COCO_val2014_000000000133.jpg"], {}, "No label.*--label-with"),
    "photos beside masks": (["images/a.jpg", "masks/a.png"], {}, "only the photos"),
}


def create_study(tmp_path, names, options):
    """Options whose text has lines are written to files."""
    options = dict(options)
    for key, text in options.items():
        if "\n" in str(text):
            options[key] = tmp_path / f"{key}.txt"
            options[key].write_text(text)
    photos = save_photos(tmp_path / "in", names, (8, 8))
    return dn.init_study(tmp_path / "study", photos, n_segments=2, **options).study


@pytest.mark.parametrize("layout", VALID_LAYOUTS)
def test_a_layout_is_read(tmp_path, layout):
    names, options, expected = VALID_LAYOUTS[layout]
    labels = {item.source: item.label for item in create_study(tmp_path, names, options).items.values()}
    assert [labels[name] for name in names] == expected


@pytest.mark.parametrize("layout", AMBIGUOUS_LAYOUTS)
def test_an_ambiguous_layout_is_rejected_with_the_option_to_pass(tmp_path, layout):
    names, options, message = AMBIGUOUS_LAYOUTS[layout]
    with pytest.raises(dn.DissonanceError, match=message):
        create_study(tmp_path, names, options)


def test_the_published_list_of_places(data):
    classes = read_classes(data / "categories_places365.txt")
    assert (len(classes), classes.names[0], classes.names[364]) == (365, "airfield", "zen_garden")
    assert classes.index("church/outdoor") == 91


def test_classes_numbered_in_json(tmp_path):
    (file := tmp_path / "classes.json").write_text(
        '{"2": "pocket orchid", "1": "pink primrose", "3": "bells"}'
    )
    assert (
        create_study(tmp_path, FLOWERS[:2], {"classes": file}).items["image_06739"].label == "pink primrose"
    )
    file.write_text('{"0": ["n01440764", "tench"], "1": ["n01443537", "goldfish"]}')
    assert (read_classes(file).names, read_classes(file).index("n01443537")) == (["tench", "goldfish"], 1)
    file.write_text('{"oak": 0}')
    with pytest.raises(dn.DissonanceError, match="each class index to a name"):
        read_classes(file)


@pytest.mark.filterwarnings("ignore:For Sequential, the usual values")
def test_own_numbers_are_not_imagenet_indices_when_a_model_is_explained(tmp_path):
    study = create_study(tmp_path, FLOWERS, {"classes": "own"})
    with pytest.raises(dn.DissonanceError, match="the study's own"):
        find_class_indices(
            study.labels.values(),
            dn.load_model(
                create_convnet(len(load_imagenet_classes())), input_size=16, **IMAGENET_NORMALIZATION
            ),
        )


@pytest.mark.parametrize("options", [{"classes": CUB_CLASSES}, {}])
def test_labels_find_a_model_s_classes_by_name_in_any_order(tmp_path, options):
    study = create_study(
        tmp_path, [f"{name}/a.jpg" for name in (["1", "2"] if options else CUB[:2])], options
    )
    model = dn.load_model(create_convnet(3), classes=CUB[::-1], input_size=16, **IMAGENET_NORMALIZATION)
    assert list(find_class_indices(study.labels.values(), model).values()) == [2, 1]


def test_photos_of_a_type_that_is_not_read_are_named(tmp_path):
    photos = save_photos(tmp_path / "in", ["fern/1.jpg"])
    for name in ("fern/2.HEIC", "fern/3.CR2", "fern/4", "notes.txt", "Thumbs.db"):
        (photos / name).touch()
    with pytest.warns(dn.DissonanceWarning, match=r"\(3\): fern/2.HEIC, fern/3.CR2, fern/4\."):
        dn.init_study(tmp_path / "study", photos, n_segments=2)
