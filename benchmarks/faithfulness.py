"""Deletion and insertion by `measure_faithfulness` and by Quantus: the same curves, and the time of each.

python benchmarks/faithfulness.py [--photos 3] [--model resnet18.a1_in1k]

Quantus's PixelFlipping gets the same network, orders and fill, and all photos in one batch. As here, it runs
each random order once for both measures. Both are warmed up, so the export is timed separately.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from measurement import get_data_directory, measure_call

import dissonance as dn
from dissonance.io.images import make_fill_image
from dissonance.lenses.segments.analysis.faithfulness import (
    BASELINE,
    STEP_COUNT,
    create_cells,
    create_orders,
    pair_images,
    pool_on_cells,
)

REQUIREMENTS = ["quantus==0.6.0", "opencv-python-headless", "cachetools"]


def import_quantus():
    """Install it without dependencies in a directory of its own, so that it uses this environment's torch."""
    directory = Path(__file__).resolve().parents[1] / ".venv-quantus"
    if not (directory / "quantus").exists():
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", directory]
        subprocess.run([*command, *REQUIREMENTS], check=True)
    sys.path.append(str(directory))
    import quantus

    return quantus


def flip_pixels(quantus, model, start, end, ranks, labels):
    """Return each image's probabilities as the pixels of `start` are replaced by those of `end`."""

    def replace_pixels(arr, indices, **_):
        rows, result = np.arange(len(arr))[:, None], arr.copy()
        result[rows, indices] = end.reshape(len(end), -1)[rows, indices]
        return result

    metric = quantus.PixelFlipping(
        start[0].size // STEP_COUNT, normalise=False, perturb_func=replace_pixels, disable_warnings=True
    )
    # Its check of the step size omits the channels, although the steps include them.
    metric.custom_preprocess = lambda **_: None
    values = (ranks.max() - ranks[:, None]).astype(np.float32)
    return np.array(metric(model.module, start, labels, values, softmax=True, device=str(model.device)))


def run_quantus(quantus, model, images, maps, labels):
    """Return curves of shape (images, steps) by explainer and measure, without their first point."""
    visible = np.stack([model.prepare(image) for image in images])
    hidden = np.stack([model.prepare(make_fill_image(image, "blur")) for image in images])
    cells, curves = create_cells(model.input_size), {}
    orders = [
        create_orders({name: pool_on_cells(maps[name][i], model.input_size) for name in maps}, 0, str(i))
        for i in range(len(images))
    ]
    pairs = pair_images([str(index) for index in range(len(images))], 0)
    other_indices = [int(pairs[image]) for image in sorted(pairs)]
    for by_image in zip(*orders, strict=True):
        name, ranks = by_image[0][0], np.stack([np.argsort(order)[cells] for _, order in by_image])
        curves.setdefault((name or "random orders", "insertion"), []).append(
            flip_pixels(quantus, model, hidden, visible, ranks, labels)
        )
        if name != BASELINE:
            curves[name, "deletion"] = [flip_pixels(quantus, model, visible, hidden, ranks, labels)]
            # The control on another image's order is timed, but is not in the table of curves.
            flip_pixels(quantus, model, hidden, visible, ranks[other_indices], labels)
            flip_pixels(quantus, model, visible, hidden, ranks[other_indices], labels)
    return {key: np.mean(repeats, axis=0) for key, repeats in curves.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=3, choices=range(2, 11))
    parser.add_argument("--model", default="resnet18.a1_in1k")
    options = parser.parse_args()
    quantus, model = import_quantus(), dn.load_model(options.model)
    photos = sorted((get_data_directory() / "outlines/org_img").glob("*1.jpg"))[: options.photos]
    images = [model.prepare_pixels(dn.read_image(photo)) for photo in photos]
    labels, rng = model.logits(images).argmax(axis=1), np.random.default_rng(0)
    maps = {name: rng.random((len(images), 14, 14)) for name in "ab"}
    export_seconds, _ = measure_call(
        lambda: dn.measure_faithfulness(model, images[:1], {"a": maps["a"][:1]}, steps=2)
    )
    seconds, result = measure_call(lambda: dn.measure_faithfulness(model, images, maps, labels=labels))
    peer_seconds, expected = measure_call(lambda: run_quantus(quantus, model, images, maps, labels))
    curves = result.tables["faithfulness_curves"].query("step > 0").groupby(["explainer", "measure"])
    error = max(
        np.abs(curves.get_group(key)["probability"].to_numpy() - values.ravel()).max()
        for key, values in expected.items()
    )
    print(f"Dissonance {seconds:.1f} s, after {export_seconds:.1f} s to export; Quantus {peer_seconds:.1f} s")
    print(f"{peer_seconds / seconds:.2f} times as fast. The curves differ by at most {error:.1e}.")
    raise SystemExit("The curves differ." if error > 1e-4 else 0)


if __name__ == "__main__":
    main()
