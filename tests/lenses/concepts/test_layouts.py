"""Labelling tools' exports and data sets' own lists of classes, in the form in which they are published."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import ExifTags, Image
from synthetic_scenes import SIDE, draw_boxes, load_colour_model, save_image, write_synthetic_dataset

import dissonance as dn
from dissonance.lenses.concepts.read import open_dataset
from dissonance.lenses.concepts.read.class_masks import VOC_CLASSES

IMAGE, LABELS = draw_boxes(np.random.default_rng(0))
NAMES = ["leaf", "stem", "pot"]
PALETTE = np.array([(0, 0, 0), (61, 245, 61), (128, 128, 128), (250, 50, 83)], np.uint8)
COLOURED = PALETTE[LABELS]
LABELMAP = "# label:color_rgb:parts:actions\n"
LABELMAP += "pot:250,50,83::\nbackground:0,0,0::\nleaf:61,245,61::\nstem:128,128,128::\n"
LABEL_COLOURS = "61 245 61\tleaf\r\n128 128 128\t\tstem\r\n250 50 83 pot\r\n0 0 0\t\tVoid\r\n"
CLASS_DICT = "name,r,g,b\nleaf,61, 245, 61\nstem,128,128,128\npot,250,50,83\nVoid,0,0,0"
CLASS_NAMES = "_background_\nleaf\nstem\npot"
ROBOFLOW = "Pixel Value, Class\n0, background\n1, leaf\n2, stem\n3, pot"


def to_palette_image(numbers, palette):
    mask = Image.fromarray(numbers)
    mask.putpalette(palette.ravel().tolist())
    return mask


def write_files(root, files):
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray):
            save_image(path, content)
        elif isinstance(content, Image.Image):
            content.save(path)
        else:
            path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return root


def make_voc_files(mask, files):
    return {"JPEGImages/a.jpg": IMAGE, "SegmentationClass/a.png": mask, **files}


def make_coco_annotations(*outlines, name="images/a.jpg"):
    return {
        "images": [{"id": 0, "file_name": name, "height": SIDE, "width": SIDE}],
        "categories": [{"id": 0, "name": "leaf"}],
        "annotations": [{"image_id": 0, "category_id": 0, "segmentation": one} for one in outlines],
    }


READ = {
    "CVAT": make_voc_files(COLOURED, {"labelmap.txt": LABELMAP}),
    "CVAT, optimised to a palette": make_voc_files(
        to_palette_image(LABELS, PALETTE), {"labelmap.txt": LABELMAP}
    ),
    "CVAT, grey": make_voc_files(np.array([1, 2, 3, 0], np.uint8)[LABELS], {"labelmap.txt": LABELMAP}),
    "LabelMe": make_voc_files(
        to_palette_image(LABELS, PALETTE[::-1]),
        {"class_names.txt": CLASS_NAMES, "labels.txt": f"__ignore__\n{CLASS_NAMES}"},
    ),
    "older LabelMe": {
        "JPEGImages/a.jpg": IMAGE,
        "SegmentationClass/a.npy": "",
        "SegmentationClassPNG/a.png": LABELS,
        "class_names.txt": CLASS_NAMES,
    },
    "Roboflow": {
        f"{split}/{name}": content
        for split in ("train", "valid")
        for name, content in {
            "a.rf.1.jpg": IMAGE,
            "a.rf.1_mask.png": LABELS,
            "_classes.csv": ROBOFLOW,
        }.items()
    },
    "Supervisely": {
        "meta.json": {"classes": [], "tags": []},
        "obj_class_to_machine_color.json": {name: [i] * 3 for i, name in enumerate(NAMES, 1)},
        "ds0/img/a.jpg": IMAGE,
        "ds0/masks_machine/a.png": np.dstack([LABELS] * 3),
        "ds0/masks_human/a.png": IMAGE,
    },
    "CamVid": {
        "701_StillsRaw_full/a.png": IMAGE,
        "LabeledApproved_full/a_L.png": COLOURED,
        "label_colors.txt": LABEL_COLOURS,
    },
    "CamVid in splits": {"val/a.png": IMAGE, "val_labels/a_L.png": COLOURED, "class_dict.csv": CLASS_DICT},
    "CVAT as CamVid": {
        "default/a.jpg": IMAGE,
        "defaultannot/a.png": COLOURED,
        "label_colors.txt": LABEL_COLOURS,
    },
    "CVAT as Cityscapes": {
        "imgsFine/leftImg8bit/default/a_leftImg8bit.png": IMAGE,
        "gtFine/default/a_gtFine_color.png": COLOURED,
        "gtFine/default/a_gtFine_labelIds.png": LABELS + 7,
        "label_colors.txt": LABEL_COLOURS,
    },
    "own colours": {"images/a.jpg": IMAGE, "masks/a.png": COLOURED, "names.csv": CLASS_DICT},
}
REFUSED = {
    "LabelMe's own format": {f"{n}.json": {"shapes": [], "imagePath": f"{n}.jpg"} for n in "ab"},
    "Supervisely's own format": {"meta.json": {"classes": [], "tags": []}, "ds0/img/a.jpg": IMAGE},
    "Label Studio's own format": {"project-1.json": [{"id": 1, "annotations": [], "data": {}}]},
    "Label Studio's brush masks": {"task-1-annotation-1-by-1-tag-leaf-0.png": LABELS},
    "YOLO's text labels": {"images/a.jpg": IMAGE, "labels/a.txt": "0 0.1 0.1", "classes.txt": "leaf"},
    "only boxes": {"images/a.jpg": IMAGE, "result.json": make_coco_annotations([])},
    "Name one in place": {
        f"{split}/_annotations.coco.json": make_coco_annotations() for split in ("train", "valid")
    },
    "no JPEGImages": {"SegmentationClass/a.png": COLOURED, "labelmap.txt": LABELMAP},
    "several data sets": {f"VOC{year}/SegmentationClass/a.png": LABELS for year in (2007, 2012)},
    "does not say what its masks' classes are": {"train/a.png": IMAGE, "trainannot/a.png": LABELS},
    r"lacks: \(250, 50, 83\)": make_voc_files(COLOURED, {"labelmap.txt": LABELMAP.replace("83", "84")}),
    "'pot' and 'leaf' the same colour": make_voc_files(
        COLOURED, {"labelmap.txt": LABELMAP.replace("250,50,83", "61,245,61")}
    ),
}


@pytest.mark.parametrize("layout", READ)
def test_each_layout_gives_the_same_masks(tmp_path, layout):
    dataset = open_dataset(write_files(tmp_path, READ[layout]))
    assert len({sample.id for sample in dataset.samples}) == (2 if layout == "Roboflow" else 1)
    assert not dataset.notices
    for sample in dataset.samples:
        masks = sample.read_masks((SIDE, SIDE))
        assert set(masks) == set(NAMES) and sample.scene == ""
        assert all((masks[name] == (number == LABELS)).all() for number, name in enumerate(NAMES, 1))


@pytest.mark.parametrize("directory", ["JPEGImages", "upload/3"])
def test_coco_image_directory_is_not_a_scene(tmp_path, directory):
    annotations = make_coco_annotations([[0, 0, 9, 0, 9, 9]], [[0, 0, 0, 9, 9, 9]], name=f"{directory}/a.jpg")
    annotations["annotations"][1]["ignore"] = 1
    files = {f"{directory}/a.jpg": IMAGE, "annotations.json": annotations}
    (sample,) = open_dataset(write_files(tmp_path, files)).samples
    assert sample.scene == ""
    assert not np.tril(sample.read_masks((SIDE, SIDE))["leaf"], -1).any()


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_read_is_rejected_with_its_cause(tmp_path, cause):
    with pytest.raises(dn.DissonanceError, match=cause):
        open_dataset(write_files(tmp_path, REFUSED[cause])).samples[0].read_masks((SIDE, SIDE))


def test_voc_2007_is_detected_from_its_annotations(tmp_path):
    def write_annotations(*classes):
        objects = "".join(f"<object>\n<name>{name}</name></object>" for name in classes)
        return write_files(
            tmp_path, make_voc_files(LABELS, {"Annotations/a.xml": f"PASCAL VOC2007 {objects}"})
        )

    assert "bird" in open_dataset(write_annotations(*VOC_CLASSES[1:])).samples[0].read_masks((SIDE, SIDE))
    with pytest.raises(dn.DissonanceError, match="does not say"):
        open_dataset(write_annotations("person", "helmet"))


def test_cityscapes_has_its_own_classes(tmp_path):
    files = {
        "leftImg8bit_trainvaltest/leftImg8bit/val/ulm/ulm_0_leftImg8bit.png": IMAGE,
        "gtFine/val/ulm/ulm_0_gtFine_labelIds.png": np.array([1, 7, 23, 33], np.uint8)[LABELS],
        "gtFine/val/ulm/ulm_0_gtFine_color.png": COLOURED,
    }
    masks = open_dataset(write_files(tmp_path, files)).samples[0].read_masks((SIDE, SIDE))
    assert list(masks) == ["road", "sky", "bicycle"] and (masks["sky"] == (LABELS == 2)).all()


@pytest.mark.parametrize("orientation", [3, 6, 8])
@pytest.mark.parametrize(("photo", "mask"), [("tif", "tif"), ("jpg", "tif"), ("tif", "png")])
def test_exif_orientation_is_applied_once_to_a_mask_and_its_photo(tmp_path, orientation, photo, mask):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for name, pixels in {f"images/a.{photo}": IMAGE, f"masks/a.{mask}": LABELS}.items():
        (tmp_path / name).parent.mkdir()
        Image.fromarray(np.rot90(pixels[:40], {3: 2, 6: 1, 8: 3}[orientation])).save(
            tmp_path / name, exif=exif
        )
    (sample,) = open_dataset(tmp_path, pd.DataFrame({"index": [1, 2, 3], "name": NAMES})).samples
    assert dn.read_image(sample.path).shape[:2] == (40, SIDE)
    assert (sample.read_masks((40, SIDE))["leaf"] == (LABELS[:40] == 1)).all()


@pytest.mark.filterwarnings("ignore:Left out, as too small", "ignore:Left out, as masks")
def test_every_skipped_input_has_a_notice(tmp_path):
    root = write_synthetic_dataset(tmp_path / "own", per_scene=2)
    speck = LABELS.repeat(4, 0).repeat(4, 1) % 3
    speck[0, 0] = 3
    write_files(
        root, {"images/0.png": IMAGE.repeat(4, 0).repeat(4, 1), "masks/0.png": speck, "masks/x.png": LABELS}
    )
    result = dn.concepts(root, load_colour_model())
    notices = " ".join(result.report.notices)
    assert len(result.scores) == 5 and "no image: masks/x.png" in notices and "blue box in 0" in notices

    files = READ["CVAT"] | {"JPEGImages/b.jpg": IMAGE}
    assert "no mask: b" in open_dataset(write_files(tmp_path / "voc", files)).notices[0]
    files = {"images/a.jpg": IMAGE, "result.json": make_coco_annotations([], [[0, 0, 9, 0, 9, 9]])}
    assert "no outline: 1 of" in open_dataset(write_files(tmp_path / "coco", files)).notices[0]
