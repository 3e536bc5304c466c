"""The input files of the manual's and the docstrings' examples. An example gets those that it names."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import skimage.data
import timm
from checkpoints import save_runs, save_validation_set
from networks import create_photo, save_photos
from published_data import copy_published_files
from safetensors.torch import save_file
from synthetic_scenes import save_image, write_synthetic_dataset

from dissonance.scorecards import api as scorecard
from dissonance.scorecards import published as downloads
from dissonance.scorecards.registry import DATASETS

CLASSES = ("go-kart", "teapot", "daisy", "espresso")
IMAGE_IDS = [f"{name}-{index}" for name in CLASSES for index in range(2)]


def write_photos(per_class=2, directory=Path("photos")):
    save_photos(directory, [f"{name}/{name}-{i}.png" for name in CLASSES for i in range(per_class)])


def write_selections():
    rows = [
        f"simulated {p},{name}-0,{r + 1},{p + 5 * r}" for p in range(3) for name in CLASSES for r in range(3)
    ]
    Path("selections.csv").write_text("\n".join(["participant,image,rank,segment", *rows]))


def write_triplets():
    """Write simulated votes that pair each image with the other one of its class."""
    rows = [(a, b, c) for a, b, c in itertools.permutations(IMAGE_IDS, 3) if a[:-1] == b[:-1]]
    pd.DataFrame(rows, columns=["reference", "chosen", "other"]).to_csv("triplets.csv", index=False)


def write_fixations():
    """Write four fixations on each image for each of three simulated participants."""
    rng = np.random.default_rng(0)
    rows = [
        (f"simulated {person}", image_id, rng.uniform(0, 55), rng.uniform(0, 39), rng.integers(100, 400))
        for person, image_id, _ in itertools.product(range(3), IMAGE_IDS, range(4))
    ]
    columns = ["participant", "image", "x", "y", "duration"]
    pd.DataFrame(rows, columns=columns).to_csv("fixations.csv", index=False)


def write_random_maps(directory, shape):
    Path(directory).mkdir()
    for seed, image_id in enumerate(IMAGE_IDS):
        np.save(f"{directory}/{image_id}.npy", np.random.default_rng(seed).random(shape))


def write_participant_maps():
    """Write a greyscale map of each image for each of three simulated participants."""
    rng = np.random.default_rng(0)
    for person, image_id in itertools.product((1, 2, 3), IMAGE_IDS):
        save_image(Path(f"people/p{person}/{image_id}.png"), rng.integers(0, 256, (10, 14), np.uint8))


def write_labelme_files():
    for person, name in itertools.product(range(3), CLASSES):
        shape = {"label": name, "points": [[5 + person, 5], [40, 8], [20, 30 + person]]}
        path = Path(f"drawings/simulated {person}/{name}-0.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"imagePath": f"{name}-0.png", "shapes": [shape]}))


def write_pair_table():
    cause, noise = np.random.default_rng(0).normal(size=(2, 200))
    pd.DataFrame({"A": cause, "B": cause**3 + noise}).to_csv("pairs.csv", index=False)


def copy_test_data(request, source, destination):
    shutil.copytree(request.getfixturevalue("data") / source, destination)


def patch_scorecard_data(request, name):
    """Restrict the scorecard to one data set, and replace its download by a copy from the test data."""
    data, monkeypatch = request.getfixturevalue("data"), request.getfixturevalue("monkeypatch")
    monkeypatch.setattr(scorecard, "select_datasets", lambda only: [DATASETS[name]])
    monkeypatch.setattr(
        downloads,
        "download_files",
        lambda files, commits, directory, _: copy_published_files(data, [name], directory),
    )


def write_inputs(source, request):
    """Write to the working directory each input whose key occurs in the example code `source`."""
    writers = {
        "scorecard": lambda: patch_scorecard_data(request, "objects" if "dinov2" in source else "edges"),
        "photos": lambda: write_photos(5 if "grid" in source else 2),
        "selections.csv": write_selections,
        "triplets.csv": write_triplets,
        "fixations.csv": write_fixations,
        "gradcam": lambda: write_random_maps("gradcam", (7, 7)),
        "gaze/": lambda: write_random_maps("gaze", (5, 10, 14)),
        "import study people": write_participant_maps,
        '"people/"': write_participant_maps,
        "drawings/": write_labelme_files,
        "kart.jpg": lambda: save_image(Path("kart.jpg"), create_photo(size=(60, 80))),
        "cat.jpg": lambda: save_image(Path("cat.jpg"), skimage.data.chelsea()),
        "dataset": lambda: write_synthetic_dataset(Path("dataset"), per_scene=3),
        '"ADE20K"': lambda: write_synthetic_dataset(Path("ADE20K"), per_scene=6),
        "boxes.csv": lambda: save_validation_set(".", per_class=2),
        "runs/a/best.pt": lambda: save_runs("."),
        "best.safetensors": lambda: save_file(
            timm.create_model("resnet18", num_classes=16).state_dict(), "best.safetensors"
        ),
        '"pairs.csv"': write_pair_table,
        '"tuebingen"': lambda: copy_test_data(request, "tuebingen", "tuebingen"),
        "raw-data": lambda: copy_test_data(request, "trials", "raw-data"),
        "stimuli/edge": lambda: copy_test_data(request, "stimuli", "stimuli"),
    }
    for key, write in writers.items():
        if key in source:
            write()
