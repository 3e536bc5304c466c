"""A sample of each kind of table, its reader, and the expected values."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from dissonance.io.class_groups import read_mapping
from dissonance.io.classes import read_classes
from dissonance.io.photos import ImageNames, find_labelled_images
from dissonance.io.tables import read_table
from dissonance.io.tidy import RECOGNITIONS, SELECTIONS, UNRANKED_SELECTIONS
from dissonance.lenses.causality.read.mnist import read_mnist
from dissonance.lenses.causality.read.pairs import read_pairs
from dissonance.lenses.concepts.read import open_dataset
from dissonance.lenses.concepts.read.scene_tables import assign_scenes, read_predictions
from dissonance.lenses.grid.read import read_split
from dissonance.lenses.judgments.read import read_model_answers, read_trial_files
from dissonance.lenses.segments.read.evidence import FIXATIONS
from dissonance.lenses.segments.read.responses import check_recognitions, check_selections
from dissonance.lenses.segments.read.shapes import BOXES, BOXES_BY_SIZE, read_box_drawings
from dissonance.lenses.similarity.read import read_judgments

IMAGES = {"007": "park", "NA": "park", "café": "shop"}
PAIRS = "SampleID,A,B\n007,1.5 2 3,4 5 6\nNA,0 1 0,7 8 9\ncafé,1 2,2 1"
TRIALS = "observer,item,response,truth\nP1,007,NA,NA\nP1,NA,thé,NA\nP1,café,thé,thé"


@dataclass(frozen=True)
class TableKind:
    stem: str
    text: str
    """Its rows, with a comma between cells and none within."""
    read: Callable[[Path, Path], object]
    """Takes the file, and a directory that `write_referenced_files` has filled."""
    expected: object
    has_header: bool = True
    separator: str = ","
    """The separator of its published format."""

    @property
    def rows(self):
        return [line.split(",") for line in self.text.split("\n")]


def write_referenced_files(directory):
    """Write the images, masks and other files that the tables refer to."""
    for number, (image, scene) in enumerate(IMAGES.items(), 1):
        for part in ("images", "masks"):
            (directory / "scenes" / part / scene).mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4), number).save(directory / "scenes" / part / scene / f"{image}.png")
    (directory / "scenes" / "names.csv").write_text("index,name\n1,a\n2,b\n3,c\n")
    (directory / "trials.csv").write_text(TRIALS, "utf-8")
    (directory / "untrue.csv").write_text("worker,task,label\nP1,007,NA\nP1,NA,NA\nP1,café,thé", "utf-8")
    (directory / "pairs").mkdir()
    (directory / "pairs" / "pairs.csv").write_text(PAIRS, "utf-8")
    (directory / "tuebingen").mkdir()
    for number in (1, 2):
        (directory / "tuebingen" / f"pair000{number}.txt").write_text("1 2\n3 4\n")
    (directory / "ade").mkdir()
    Image.new("RGB", (2, 1)).save(directory / "ade" / "a.jpg")
    Image.fromarray(np.array([[[0, 0, 128], [0, 0, 255]]], np.uint8)).save(directory / "ade" / "a_seg.png")
    return directory


def _get_values(table, *columns):
    table = table[list(columns or table)].astype(object)
    return table.where(table.notna(), None).to_numpy().tolist()


def _make_response_reader(layout, check):
    def read(path, _):
        rows = read_table(path, layout)
        rows["image"] = ImageNames({i: f"{i}.png" for i in IMAGES}).resolve(rows, "image", "the study")
        return _get_values(check(rows, 50))

    return read


def _make_box_reader(layout):
    def read(path, _):
        drawings = read_box_drawings(read_table(path, layout))
        return [
            [drawing.annotator, drawing.image, *drawing.shapes[0].corners[[0, 2]].ravel()]
            for drawing in drawings
        ]

    return read


def _make_similarity_reader(column):
    def read(path, _):
        judgments, _ = read_judgments(path, {i: f"{i}.png" for i in IMAGES})
        return np.column_stack([judgments.images, judgments.people, getattr(judgments, column)]).tolist()

    return read


def _make_trial_reader(*extra_columns, **options):
    columns = ("observer", "item", "response", "truth", *extra_columns)
    return lambda path, _: _get_values(read_trial_files(path, **options), *columns)


def _make_directory_reader(part, read, name=None):
    """Return a reader that copies the file into the subdirectory `part`, and reads that directory."""

    def read_copy(path, directory):
        copy = Path(shutil.copy(path, directory / part / (name or path.name)))
        try:
            return read(directory / part)
        finally:
            copy.unlink()

    return read_copy


def _read_pairs(path, _=None):
    return [
        [p.id, *(v.tolist() for v in p.drop_missing()), p.label, p.categorical, p.weight]
        for p in read_pairs(path)[0]
    ]


def _make_pair_field_reader(*fields):
    return lambda directory: [[getattr(pair, field) for field in fields] for pair in read_pairs(directory)[0]]


def _read_object_areas(root, names=None):
    return [
        {n: int(m.sum()) for n, m in s.read_masks((1, 2)).items()} for s in open_dataset(root, names).samples
    ]


def _read_scenes(path, directory):
    return {sample.id: sample.scene for sample in assign_scenes(open_dataset(directory / "scenes"), path)}


def _read_predictions(path, directory):
    return read_predictions(path, open_dataset(directory / "scenes").samples)["accuracy"].to_dict()


def _read_answers(path, directory):
    (answers,) = read_model_answers(path, read_trial_files(directory / "trials.csv")).values()
    return {key[-1]: answer for key, answer in answers.items()}


def _read_digits(path, _):
    images, labels = read_mnist(path)
    return images.reshape(len(images), -1).tolist(), labels.tolist()


_PIXELS = [[(i * digit) % 256 if 30 < i < 750 else 0 for i in range(784)] for digit in (3, 1, 7)]
_DIGITS = "\n".join(",".join(map(str, [d, *row])) for d, row in zip((3, 1, 7), _PIXELS, strict=True))
_NAMED = {"007": "NA", "NA": "007", "café": "thé"}
_NAMED_ROWS = "\n007,NA\nNA,007\ncafé,thé"
_ANSWERED = [["007", "007", "NA", "NA"], ["NA", "NA", "thé", "NA"], ["Zoë", "café", "thé", "thé"]]
_CORNERS = [["007", "007", 1.5, 2, 4, 1200.5], ["NA", "NA", 0, 0, 3, 4], ["Zoë", "café", -1, 2, 8, 9]]
_XY = [[1.5, 2.25, -3, 1200.5], [10, 20.5, 30, 40]]

KINDS = {
    "labels": TableKind(
        "labels",
        "image,label\n007.png,NA\nNA,007\ncafé.png,thé",
        lambda path, directory: {
            p.id: p.label for p in find_labelled_images(directory / "scenes" / "images", path)
        },
        _NAMED,
    ),
    "selections": TableKind(
        "selections",
        "participant,image,rank,segment,seconds,simulated\n"
        "007,007,1,4,1.5,false\n007,007,2,9,2.25,false\nNA,NA,1,3,1200.5,true\nZoë,café,1,0,3,false",
        _make_response_reader(SELECTIONS, check_selections),
        [
            ["007", "007", 1, 4, 1.5, False],
            ["007", "007", 2, 9, 2.25, False],
            ["NA", "NA", 1, 3, 1200.5, True],
            ["Zoë", "café", 1, 0, 3, False],
        ],
    ),
    "two-choice triplets": TableKind(
        "triplets",
        "participant,reference,chosen,other,count\n007,007,NA,café,2\nNA,NA,café,007,1\nZoë,café,007,NA,30",
        _make_similarity_reader("weights"),
        [[0, 1, 2, 0, 2], [1, 2, 0, 1, 1], [2, 0, 1, 2, 30]],
    ),
    "odd-one-out triplets": TableKind(
        "triplets",
        "image_a,image_b,image_c,odd\n007,NA,café,NA\nNA,café,007,007\ncafé,007,NA,café",
        _make_similarity_reader("weights"),
        [[0, 2, 1, 0, 1], [1, 2, 0, 0, 1], [0, 1, 2, 0, 1]],
    ),
    "ratings of pairs": TableKind(
        "ratings",
        "image_a,image_b,dissimilarity\n007,NA,1.5\ncafé,007,2.25\nNA,café,1200.5",
        _make_similarity_reader("values"),
        [[0, 1, 0, 1.5], [0, 2, 0, 2.25], [1, 2, 0, 1200.5]],
    ),
    "unranked selections": TableKind(
        "selections",
        "participant,image,segment\n007,007,4\nNA,NA,3\nZoë,café,0",
        _make_response_reader(UNRANKED_SELECTIONS, check_selections),
        [["007", "007", 4], ["NA", "NA", 3], ["Zoë", "café", 0]],
    ),
    "fixations": TableKind(
        "fixations",
        "participant,image,x,y,duration\n007,007,1.5,1200.5,246\nNA,NA,-3,2.25,80\nZoë,café,0,7,1200",
        lambda path, _: _get_values(read_table(path, FIXATIONS)),
        [["007", "007", 1.5, 1200.5, 246], ["NA", "NA", -3, 2.25, 80], ["Zoë", "café", 0, 7, 1200]],
    ),
    "boxes": TableKind(
        "boxes",
        "participant,image,left,top,right,bottom\n007,007,1.5,2,4,1200.5\nNA,NA,0,0,3,4\nZoë,café,-1,2,8,9",
        _make_box_reader(BOXES),
        _CORNERS,
    ),
    "boxes by size": TableKind(
        "boxes",
        "participant,image,left,top,width,height\n007,007,1.5,2,2.5,1198.5\nNA,NA,0,0,3,4\nZoë,café,-1,2,9,7",
        _make_box_reader(BOXES_BY_SIZE),
        _CORNERS,
    ),
    "recognitions": TableKind(
        "recognitions",
        "participant,image,ordering,segments\n007,007,human,4\nNA,NA,human,\nZoë,café,random,12",
        _make_response_reader(RECOGNITIONS, check_recognitions),
        [["007", "007", "human", 4], ["NA", "NA", "human", None], ["Zoë", "café", "random", 12]],
    ),
    "tidy trials": TableKind(
        "trials",
        "observer,item,response,truth,condition,seconds\n"
        "007,007,NA,NA,low,1.5\nNA,NA,thé,NA,low,0.25\nZoë,café,thé,thé,high,1200.5",
        _make_trial_reader("condition", "seconds"),
        [[*_ANSWERED[0], "low", 1.5], [*_ANSWERED[1], "low", 0.25], [*_ANSWERED[2], "high", 1200.5]],
    ),
    "model-vs-human": TableKind(
        "edge_subject-01_session_1",
        "subj,Session,trial,rt,object_response,category,condition,imagename\n"
        "subject-01,1,1,0.75,cat,cat,0,0001_edg_s01_0_cat_00_cat1.png\n"
        "subject-01,1,2,1.25,na,oven,0,0002_edg_s01_0_oven_00_007.png\n"
        "subject-01,1,3,0.5,cat,dog,0,0003_edg_s01_0_dog_00_café.png",
        _make_trial_reader("seconds"),
        [
            ["subject-01", "cat1.png", "cat", "cat", 0.75],
            ["subject-01", "007.png", "", "oven", 1.25],
            ["subject-01", "café.png", "cat", "dog", 0.5],
        ],
    ),
    "crowd-kit": TableKind(
        "crowd",
        "worker,task,label,gt\n007,007,NA,NA\nNA,NA,thé,NA\nZoë,café,thé,thé",
        _make_trial_reader(),
        _ANSWERED,
    ),
    "named columns": TableKind(
        "export",
        "subject,stimulus,key,answer\n007,007,NA,NA\nNA,NA,thé,NA\nZoë,café,thé,thé",
        _make_trial_reader(
            columns={"observer": "subject", "item": "stimulus", "response": "key", "truth": "answer"}
        ),
        _ANSWERED,
    ),
    "truths": TableKind(
        "truths",
        "task,truth" + _NAMED_ROWS,
        lambda path, directory: dict(
            _get_values(read_trial_files(directory / "untrue.csv", truth=path), "item", "truth")
        ),
        _NAMED,
    ),
    "model's answers": TableKind("answers", "image,prediction" + _NAMED_ROWS, _read_answers, _NAMED),
    "class map": TableKind(
        "mapping",
        "class,model_class\nNA,007\nthé,tea\nthé,12",
        lambda path, _: read_mapping(path),
        {"NA": ["007"], "thé": ["tea", "12"]},
    ),
    "class list": TableKind(
        "classes",
        "007\nNA\nthé vert",
        lambda path, _: read_classes(path).names,
        ["007", "NA", "thé vert"],
        False,
    ),
    "class table": TableKind(
        "classes",
        "index,name\n1,NA\n0,007\n2,thé vert",
        lambda path, _: read_classes(path).names,
        ["007", "NA", "thé vert"],
    ),
    "mask names": TableKind(
        "names",
        "index,name\n1,007\n2,NA\n3,thé vert",
        lambda path, directory: _read_object_areas(directory / "scenes", path),
        [{"007": 2}, {"NA": 2}, {"thé vert": 2}],
    ),
    "scenes": TableKind("scenes", "image,scene" + _NAMED_ROWS, _read_scenes, _NAMED),
    "sceneCategories": TableKind("sceneCategories", _NAMED_ROWS[1:], _read_scenes, _NAMED, False, " "),
    "scene predictions": TableKind(
        "predictions",
        "image,prediction\n007,park\nNA,shop\ncafé,shop",
        _read_predictions,
        {"park": 0.5, "shop": 1},
    ),
    "scene accuracies": TableKind(
        "accuracies", "scene,accuracy\npark,0.25\nshop,0.5", _read_predictions, {"park": 0.25, "shop": 0.5}
    ),
    "split": TableKind(
        "split",
        "image,role\n007,item\nNA,example\ncafé,item",
        lambda path, directory: read_split(
            path, find_labelled_images(directory / "scenes" / "images")
        ).to_dict(),
        {"007": "item", "NA": "example", "café": "item"},
    ),
    "pair": TableKind(
        "dose",
        "A,B\n1.5,10\n2.25,20.5\n-3,30\n1200.5,40",
        _read_pairs,
        [["dose", *_XY, None, (False, False), 1]],
    ),
    "bare pair": TableKind(
        "dose",
        "1.5,10\n2.25,20.5\n-3,30\n1200.5,40",
        _read_pairs,
        [["dose", *_XY, None, (False, False), 1]],
        False,
    ),
    "ChaLearn pairs": TableKind(
        "pairs",
        PAIRS,
        lambda path, _: [pair[:3] for pair in _read_pairs(path)],
        [["007", [1.5, 2, 3], [4, 5, 6]], ["NA", [0, 1, 0], [7, 8, 9]], ["café", [1, 2], [2, 1]]],
    ),
    "target": TableKind(
        "target",
        "SampleID,Target\n007,1\nNA,-1\ncafé,0",
        _make_directory_reader("pairs", _make_pair_field_reader("id", "label")),
        [["007", 1], ["NA", -1], ["café", 0]],
    ),
    "publicinfo": TableKind(
        "publicinfo",
        "SampleID,A type,B type\n007,Numerical,Categorical\n"
        "NA,Binary,Numerical\ncafé,Categorical,Categorical",
        _make_directory_reader("pairs", _make_pair_field_reader("categorical")),
        [[(False, True)], [(False, False)], [(True, True)]],
    ),
    "pairmeta": TableKind(
        "pairmeta",
        "0001,1,1,2,2,0.25\n0002,2,2,1,1,1",
        _make_directory_reader("tuebingen", _make_pair_field_reader("id", "label", "weight")),
        [["pair0001", 1, 0.25], ["pair0002", -1, 1]],
        False,
        " ",
    ),
    "MNIST": TableKind(
        "digits",
        ",".join(["label", *(f"pixel{i}" for i in range(784))]) + "\n" + _DIGITS,
        _read_digits,
        (_PIXELS, [3, 1, 7]),
    ),
    "ADE20K attributes": TableKind(
        "a_atr",
        "001,0,0,NA,NA,\n001,1,0,door,door,\n002,0,0,thé vert,tea,",
        _make_directory_reader("ade", _read_object_areas, "a_atr.txt"),
        [{"NA": 1, "thé vert": 1}],
        False,
        " # ",
    ),
}
