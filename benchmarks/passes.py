"""Plain passes: `Model.logits` and `judgments --model` against an eager PyTorch loop at its best batch size.

`Model.logits` is timed with the model ready. The command is timed whole, report included, against a script
that loads the model and runs the loop over the same files. Images are crops of scikit-image's photos, and
people are simulated.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from commands import write_photos
from eager_loop import compute_eager_logits
from measurement import DISSONANCE, measure_call, measure_process

import dissonance as dn

MODELS = [
    "efficientnet_b0.ra_in1k",
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "deit_tiny_patch16_224.fb_in1k",
]
CLASSES = ["bird", "boat", "car", "cat"]


def write_trials(directory, files):
    rng, rows = np.random.default_rng(0), []
    for file in files:
        truth = rng.choice(CLASSES)
        rows += [(person, file.stem, rng.choice([truth, *CLASSES]), truth) for person in "abc"]
    trials = pd.DataFrame(rows, columns=["observer", "item", "response", "truth"])
    trials.assign(kind="human", simulated=True).to_csv(directory / "trials.csv", index=False)


def measure_model(name, directory, files):
    model, images = dn.load_model(name, device="cpu"), [dn.read_image(file) for file in files[:192]]

    def run_eager_loop(images, batch_size):
        return compute_eager_logits(model.module, images, model.input_size, model.mean, model.std, batch_size)

    run_eager_loop(images[:8], 8)
    best_batch_size = min(
        (1, 2, 4, 8, 16, 32), key=lambda size: measure_call(lambda: run_eager_loop(images[:32], size))[0]
    )
    model.logits(images * 4)  # Enough for a small network to be exported.
    eager_seconds, expected = measure_call(lambda: run_eager_loop(images, best_batch_size))
    logits_seconds, logits = measure_call(lambda: model.logits(images))
    script = [
        sys.executable,
        Path(__file__).with_name("eager_loop.py"),
        name,
        best_batch_size,
        directory / "photos",
    ]
    command = [*DISSONANCE, "judgments", "trials.csv", "--model", name, "--stimuli", "photos", "--out", name]
    command_seconds = measure_process(*command, cwd=directory)[0]
    return {
        "model": name.split(".")[0],
        "images a second": len(images) / logits_seconds,
        "logits": eager_seconds / logits_seconds,
        "largest difference": f"{np.abs(logits - expected).max():.0e}",
        "command's seconds": command_seconds,
        "command": measure_process(*script)[0] / command_seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--images", type=int, default=640, help="for the command")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_photos(directory / "photos", options.images)
        files = sorted(directory.rglob("*.jpg"))
        write_trials(directory, files)
        rows = [measure_model(model, directory, files) for model in options.models]
    print(f"PyTorch {torch.__version__}. How many times as long the eager loop takes:")
    print(pd.DataFrame(rows).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
