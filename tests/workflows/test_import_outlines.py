"""Polygons and boxes. Photos are 32×24, and their 12 segments are squares of 8 pixels."""

import base64
import io
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from builders import create_grid_study, create_grid_study_from_photos
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask
from skimage.measure import points_in_poly

import dissonance as dn
from dissonance.lenses.segments.read.formats import read_drawings
from dissonance.study.imported import read_evidence

SQUARE = [[16, 8], [24, 8], [24, 16], [16, 16]]
"""Segment 6."""
PIXELS = np.pad(np.ones((8, 8), np.uint8), [(8, 8), (16, 8)])
BRUSH = list(
    bytes.fromhex(
        "00000c00391bff043f00c3fff97c030fffe5f00c3fff97c030fffe5f00c3fff97c030fffe5f00c3fff97c030ffff041f0000"
    )
)
"""`PIXELS`, as encoded by `mask2rle` of label-studio-converter."""
THIRD = 100 / 3


@pytest.fixture
def study(tmp_path):
    return create_grid_study(tmp_path / "study")


def save_json(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data))
    return path


def make_labelme(*shapes, image="kite-0.png", size=(24, 32)):
    shapes = [{"label": "kite", "shape_type": "polygon", "points": SQUARE} | s for s in shapes or [{}]]
    return {"shapes": shapes, "imagePath": image, "imageHeight": size[0], "imageWidth": size[1]}


def make_coco(*notes):
    return {
        "images": [{"id": 7, "file_name": "JPEGImages/kite-0.jpg", "height": 24, "width": 32}],
        "categories": [{"id": 1, "name": "kite"}],
        "annotations": [{"image_id": 7, "category_id": 1, "bbox": [0, 0, 9, 9]} | note for note in notes],
    }


def make_annotation(value, user=1, **more):
    region = {"original_width": 32, "original_height": 24, "type": "labels", "value": value}
    return {"completed_by": user, "result": [region, {"type": "choices", "value": {"choices": ["a"]}}]} | more


def make_studio_tasks(*annotations, image="/data/upload/3/0a1b2c3d-kite-0.png"):
    return [{"data": {"image": image}, "annotations": list(annotations)}]


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def make_result(region_id, result_type, value):
    return {"id": region_id, "type": result_type, "original_width": 32, "original_height": 24, "value": value}


def make_export(*results):
    return make_studio_tasks({"completed_by": 1, "result": list(results)})


def make_vector(order=(0, 1, 2, 3), closed=True, **fields):
    """`SQUARE` as a Vector region, whose vertices are stored in `order`."""
    vertices = [
        {"id": f"p{index}", "prevPointId": f"p{index - 1}" if index else None, "x": x / 0.32, "y": y / 0.24}
        for index, (x, y) in enumerate(SQUARE)
    ]
    value = {"vertices": [vertices[index] | fields for index in order], "closed": closed}
    return make_export(make_result("a", "vectorlabels", value))


def make_bitmask(pixels):
    return make_export(
        make_result("a", "bitmask", {"imageDataURL": f"data:image/png;base64,{encode_png(pixels)}"})
    )


CORNER = {"x": 0, "y": 0, "width": 25, "height": 50}
RECTANGLE = {"x": 50, "y": THIRD, "width": 25, "height": THIRD}
RUNS = coco_mask.encode(np.asfortranarray(PIXELS))
SPELLINGS = {
    "LabelMe polygon": make_labelme(),
    "LabelMe on Windows": make_labelme(image="..\\images\\kite-0.png"),
    "LabelMe rectangle": make_labelme({"shape_type": "rectangle", "points": [[24, 16], [16, 8]]}),
    "LabelMe mask": make_labelme(
        {"shape_type": "mask", "points": SQUARE[::2], "mask": encode_png(PIXELS[8:16, 16:24])}
    ),
    "LabelMe resized": make_labelme({"points": (np.array(SQUARE) * 10).tolist()}, size=(240, 320)),
    "LabelMe overlapping": make_labelme({}, {}, {"label": "__ignore__", "points": [[0, 0], [9, 0], [0, 9]]}),
    "COCO polygon": make_coco({"segmentation": [np.ravel(SQUARE).tolist()]}),
    "COCO runs": make_coco({"segmentation": RUNS | {"counts": RUNS["counts"].decode()}}),
    "COCO box": make_coco({"segmentation": [], "bbox": [16, 8, 8, 8]}),
    "Studio polygon": make_studio_tasks(
        make_annotation({"points": (np.array(SQUARE) / [0.32, 0.24]).tolist()})
    ),
    "Studio rectangle": make_studio_tasks(
        make_annotation(RECTANGLE), image="/data/local-files/?d=set%201/kite-0.png"
    ),
    "Studio turned": make_studio_tasks(make_annotation(RECTANGLE | {"x": 75, "rotation": 90})),
    "Studio brush": make_studio_tasks(make_annotation({"format": "rle", "rle": BRUSH})),
    "Studio bitmask": make_bitmask(PIXELS[..., None] * np.array([0, 0, 0, 255], np.uint8)),
    "Studio vector": make_vector(),
    "Studio vector with an inserted vertex": make_vector(order=(0, 2, 1, 3)),
    "Studio separate labels": make_export(
        make_result("a", "rectangle", RECTANGLE),
        make_result("a", "labels", RECTANGLE | {"labels": ["kite"]}),
        make_result("b", "rectangle", CORNER),
        make_result("b", "labels", CORNER | {"labels": ["background"]}),
        {"type": "relation", "from_id": "a", "to_id": "b"},
    ),
    "Studio per-region choice": make_export(
        make_result("a", "rectangle", RECTANGLE),
        make_result("b", "rectangle", CORNER),
        make_result("b", "choices", {"choices": ["ignore"]}),
    ),
    "Studio repeated id": make_export(
        make_result("a", "rectanglelabels", CORNER | {"rectanglelabels": ["background"]}),
        make_result("a", "rectanglelabels", RECTANGLE | {"rectanglelabels": ["kite"]}),
    ),
    "LabelMe hole": make_labelme(
        {"shape_type": "rectangle", "points": [[8, 8], [24, 16]]},
        {"shape_type": "rectangle", "points": [[8, 8], [16, 16]], "label": "_background_"},
    ),
    "COCO flat polygon": make_coco({"segmentation": np.ravel(SQUARE).tolist()}),
    "COCO polygon of pairs": make_coco({"segmentation": SQUARE}),
    "COCO ignore flag": make_coco({"bbox": [16, 8, 8, 8], "ignore": 0}, {"ignore": 1}),
    "COCO crowd": make_coco(
        {"segmentation": {"counts": [392, *[8, 16] * 7, 8, 200], "size": [24, 32]}, "iscrowd": 1}
    ),
    "contours with labels": [
        {"image": "kite-0", "points": SQUARE, "label": "kite"},
        {"image": "kite-0", "points": [[0, 0], [9, 0], [0, 9]], "label": "background"},
    ],
    "contours": [{"image": "kite-0.jpg", "points": SQUARE}, {"image": "kite-0.jpg", "points": [[1, 1]]}],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.filterwarnings("ignore:Left out, as they enclose no area")
def test_every_format_covers_the_same_segment(study, tmp_path, spelling):
    rows = dn.import_data(study, save_json(tmp_path / "a.json", SPELLINGS[spelling])).rows
    assert rows[["image", "per_pixel"]].to_numpy().tolist() == [["kite-0", np.eye(12)[6].tolist()]]


@pytest.mark.parametrize(
    ("data", "radii"),
    [
        (make_labelme({"shape_type": "circle", "points": [[16, 12], [22, 20]]}), (10, 10)),
        (
            make_studio_tasks(
                make_annotation({"x": 50, "y": 50, "radiusX": 25, "radiusY": 50, "rotation": 90})
            ),
            (12, 8),
        ),
    ],
)
def test_round_shapes_follow_their_equation(tmp_path, data, radii):
    (drawing,) = read_drawings(save_json(tmp_path / "a.json", data))
    y, x = np.mgrid[:24, :32] + 0.5
    assert (drawing.rasterize((24, 32)) == (np.hypot((x - 16) / radii[0], (y - 12) / radii[1]) < 1)).all()


@given(st.integers(0, 2**32), st.integers(3, 12))
def test_any_polygon_is_filled_as_scikit_image_fills_it(seed, corners):
    points = np.random.default_rng(seed).uniform(-8, 40, (corners, 2))
    with tempfile.TemporaryDirectory() as directory:
        (drawing,) = read_drawings(
            save_json(Path(directory, "a.json"), make_labelme({"points": points.tolist()}))
        )
    centres = np.mgrid[:24, :32][::-1].reshape(2, -1).T + 0.5
    assert (drawing.rasterize((24, 32)).ravel() == points_in_poly(centres, points)).all()


@pytest.mark.parametrize(
    ("files", "people"),
    [
        ({"a/1.json": make_labelme(), "b/1.json": make_labelme(image="..\\photos\\kite-0.png")}, ["a", "b"]),
        ({"1.json": make_labelme(), "2.json": make_labelme(image="kite-1.png")}, ["drawn", "drawn"]),
        ({"a.json": make_coco({}), "b.json": make_coco({}), "settings.json": {}}, ["a", "b"]),
        ({"a/export.json": make_coco({}), "b/export.json": make_coco({})}, ["a", "b"]),
        ({"all.json": make_coco({"annotator": "a"}, {"annotator": "b"})}, ["a", "b"]),
        (
            {
                "all.json": make_studio_tasks(
                    make_annotation(RECTANGLE, 4),
                    make_annotation(RECTANGLE, {"id": 5, "email": "five@example.org"}),
                    make_annotation(RECTANGLE, 6, was_cancelled=True),
                )
            },
            ["annotator 4", "annotator 5"],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Left out, holding no outlines")
def test_participants_are_assigned_to_drawings(study, tmp_path, files, people):
    for name, data in files.items():
        save_json(tmp_path / "drawn" / name, data)
    assert dn.import_data(study, tmp_path / "drawn").rows["participant"].tolist() == people


@pytest.mark.filterwarnings("ignore:Shapes with different labels")
def test_objects_join_all_shapes_and_are_not_people(study, tmp_path):
    file = save_json(
        tmp_path / "a.json", make_labelme({}, {"label": "sky", "points": [[0, 0], [8, 0], [8, 4], [0, 4]]})
    )
    imported = dn.import_data(study, file, kind="mask")
    assert imported.rows["mass"].tolist() == [(np.eye(12)[6] + np.eye(12)[0] / 2).tolist()]
    assert imported.notes == ["Shapes with different labels were joined, and count alike: kite, sky."]
    assert read_evidence(study).empty


@pytest.mark.parametrize("sides", [{"xmax": 24, "ymax": 12}, {"width": 8, "height": 4}])
def test_a_table_of_boxes(study, sides):
    boxes = pd.DataFrame({"participant": ["a", "b"], "image": "kite-0", "left": 16, "top": 8} | sides)
    imported = dn.import_data(study, boxes)
    assert imported.rows["per_pixel"].tolist() == [(np.eye(12)[6] / 2).tolist()] * 2
    assert imported.summary == "Imported the boxes of 2 people (a, b) on 1 image, named 'table'."


def test_box_table_uses_its_labels_and_image_size(study):
    columns = ["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]
    rows = [["kite-0", 16, 12, "kite", 8, 4, 12, 8], ["kite-0", 16, 12, "background", 0, 0, 4, 4]]
    boxes = pd.DataFrame(rows, columns=columns)
    assert dn.import_data(study, boxes, kind="mask").rows["mass"].tolist() == [np.eye(12)[6].tolist()]
    with pytest.raises(dn.DissonanceError, match="rotated"):
        dn.import_data(study, boxes.assign(angle=[30, 0]), kind="mask", replace=True)


@pytest.mark.parametrize(("scale", "offset"), [(1, (40, 30)), (1.1, (0, 0)), (0.75, (0, 0))])
def test_real_outlines_in_another_frame_are_refused(tmp_path, data, scale, offset):
    study = create_grid_study_from_photos(
        tmp_path / "study", sorted((data / "outlines/org_img").iterdir())[::4]
    )
    contours = json.loads((data / "outlines/json_res/P1.json").read_text("utf-8"))
    for contour in contours:
        contour["points"] = (np.reshape(contour["points"], (-1, 2)) * scale + offset).tolist()
    with pytest.raises(dn.DissonanceError, match="not of the screen or a resized copy"):
        dn.import_data(study, save_json(tmp_path / "a.json", contours))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a": 1}, "is not from LabelMe"),
        (make_labelme(image="other.png"), "No outline or box .* is named after an image"),
        (make_labelme({"points": [[0, 0], [1, "x"], [2, 2]]}), "cannot be read as a LabelMe file"),
        (make_labelme({"points": [[0, 0], [1, None], [2, 2]]}), "not a number"),
        (make_labelme({"points": [[0, 0], [1e308, 1], [2, 2]]}), "not a number"),
        (make_labelme({"points": [[0, 0]] * 100_001}), "limit of 100,000 corners"),
        (make_labelme({"shape_type": "star"}), "'star' is not known"),
        (make_labelme({"shape_type": "point"}), "are blank"),
        (make_labelme({"shape_type": "mask", "mask": "AAAA"}), "damaged mask"),
        (make_labelme(size=(32, 32)), "--fit stretch"),
        (make_labelme(size=(32, 24)), "width and height transposed"),
        (make_labelme(size=(10**6, 10**6)), "an image cannot be"),
        (make_coco({"image_id": 8}), "it lacks '8'"),
        (make_coco({"segmentation": {"counts": [3, 4], "size": [24, 32]}}), "damaged mask"),
        (make_coco({"attributes": {"rotation": 30}}), "rotated box"),
        (make_studio_tasks(make_annotation({"rle": BRUSH[:20]})), "damaged mask"),
        (
            make_studio_tasks(make_annotation(RECTANGLE), make_annotation(RECTANGLE)),
            "annotated 'kite-0' twice",
        ),
        (
            make_studio_tasks({"result": [{"type": "rectangle", "value": RECTANGLE}]}),
            "lacks 'original_height'",
        ),
        (make_vector(isBezier=True), "Bezier curves"),
        (make_vector(prevPointId="p0"), "do not form one path"),
        (make_vector(closed=False), "are blank"),
        (make_export(), "are blank"),
        (make_bitmask(PIXELS * 255), "alpha channel"),
        (make_export(make_result("a", "videorectangle", {"sequence": []})), "'videorectangle'"),
        (
            make_export(*(make_result(n, "rectangle", RECTANGLE) | {"item_index": n} for n in (0, 1))),
            "several images",
        ),
        (make_coco({"segmentation": {"counts": [768], "size": [32, 24]}}), "a mask has the size"),
        (make_coco({"bbox": [0.1, 0.1, 0.5, 0.5]}), "look like fractions"),
        (make_labelme({"points": (np.array(SQUARE) * 2).tolist()}), "off their photos"),
        ([{"annotation_id": 1, "annotator": 1}], "JSON-MIN"),
        ([{"image": "kite-0", "points": [[0, 0], [0.5, 0], [0, 0.5]]}], "look like fractions"),
        ([{"image": "kite-0", "points": [[0, 0], [500, 0], [0, 500]]}], "off their photos"),
    ],
)
def test_bad_outlines_import_nothing(study, tmp_path, data, message):
    with pytest.raises(dn.DissonanceError, match=message):
        dn.import_data(study, save_json(tmp_path / "a.json", data))
    assert read_evidence(study).empty


@pytest.mark.filterwarnings("ignore:Left out.*(no area|is no person|no image of the study)")
def test_real_outlines_match_pycocotools_in_any_order(tmp_path, data):
    photos = sorted((data / "outlines/org_img").iterdir())[::8]
    study = create_grid_study_from_photos(tmp_path / "study", photos)
    imported = dn.import_data(study, data / "outlines/json_res")
    assert sorted(set(imported.rows["participant"])) == [f"P{n}" for n in range(1, 10)]
    assert any("ref.json outlines the objects" in note for note in imported.notes)
    errors = []
    for person, rows in imported.rows.groupby("participant"):
        contours = json.loads((data / f"outlines/json_res/{person}.json").read_text("utf-8"))
        for row in rows.itertuples():
            image_contours = [c["points"] for c in contours if Path(c["image"]).stem == row.image]
            polygons = [np.ravel(points).tolist() for points in image_contours if len(points) > 2]
            runs = coco_mask.frPyObjects(polygons, *study.items[row.image].original_size)
            pixels = Image.fromarray(coco_mask.decode(coco_mask.merge(runs)).astype(np.float32))
            errors.append(np.abs(np.ravel(pixels.resize((4, 3), Image.Resampling.BOX)) - row.per_pixel).max())
        random.Random(0).shuffle(contours)
        save_json(tmp_path / f"shuffled/{person}.json", contours)
    assert len(errors) > 100
    assert max(errors) < 0.02
    pd.testing.assert_frame_equal(
        dn.import_data(study, tmp_path / "shuffled").rows, imported.rows, check_exact=True
    )
