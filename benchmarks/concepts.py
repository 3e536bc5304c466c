"""The concepts lens: deconvolution against Captum, the search against deconvolution, and peak memory.

Run `python benchmarks/concepts.py`. `--quick` only checks that it runs.
"""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measurement import DISSONANCE, measure_call, measure_process
from PIL import Image
from skimage import data
from torch import nn

import dissonance as dn
from dissonance.lenses.concepts.analysis.plan import CHANCE_IMAGES
from dissonance.lenses.concepts.measures import find_active_pixels, pack_pixels, search_cover

CONCEPT_COUNT = 12
"""Masks per image. The ADE20K sample that the tests use has 9 on average."""


def segment_regions(photo):
    """Return superpixels as object masks. They tile the image, so the search can rule out few maps."""
    return dn.segment(photo, n_segments=CONCEPT_COUNT)


def measure_speed(quick):
    from captum.attr import NeuronDeconvolution

    model, layer = dn.load_model("resnet18.a1_in1k", device="cpu"), "layer3"
    photo = np.array(Image.fromarray(data.coffee()).resize((224, 224)))
    pixels = torch.tensor(model.prepare(photo)[None], requires_grad=True)
    captum_method = NeuronDeconvolution(model.module, model.module.get_submodule(layer))
    # Captum processes each map once, in batches that alternate with full runs of `dn.deconvolve`.
    parts = [range(16)] if quick else [range(start, start + 64) for start in range(0, 256, 64)]

    def run_captum(numbers):
        with warnings.catch_warnings(action="ignore"):
            return [
                captum_method.attribute(pixels, lambda a, k=k: a[:, k].square().sum((1, 2)) / 2)[0]
                .detach()
                .numpy()
                for k in numbers
            ]

    def run_search():
        active = np.stack([find_active_pixels(projection, 0.5) for projection in projections])
        return [search_cover(mask, active, 0.01) for mask in masks]

    views = [
        np.rot90(side, turns)
        for side in (segment_regions(photo), segment_regions(photo).T)
        for turns in range(4)
    ]
    masks = pack_pixels(
        np.stack([view == k for view in views[: 1 + CHANCE_IMAGES] for k in range(CONCEPT_COUNT)])
    )
    run_captum(range(2))
    times, expected = [], []
    for maps in parts:
        dissonance_seconds, projections = measure_call(lambda: dn.deconvolve(model, photo, layer))
        captum_seconds, results = measure_call(partial(run_captum, maps))
        times.append((dissonance_seconds, captum_seconds * 256 / len(maps), measure_call(run_search)[0]))
        expected += results
    dissonance_seconds, captum_seconds, search_seconds = np.median(times, axis=0)
    error = max(
        np.abs(a - b).max() / np.abs(b).max() for a, b in zip(projections, expected, strict=False) if b.any()
    )
    print(f"ResNet-18 {layer}, 256 maps, {torch.get_num_threads()} threads, median of {len(parts)}")
    print(f"  Captum, a call for each map  {captum_seconds:6.2f} s (timed {len(maps)} maps at a time)")
    print(
        f"  dn.deconvolve                {dissonance_seconds:6.2f} s, "
        f"{captum_seconds / dissonance_seconds:.1f} times faster"
    )
    print(f"  largest difference           {error:.0e} of a map's peak")
    print(
        f"  active pixels and search     {search_seconds:6.2f} s, "
        f"{search_seconds / dissonance_seconds:.2f} of the deconvolution"
    )
    print(
        f"                               ({CONCEPT_COUNT} masks, and "
        f"{CONCEPT_COUNT * CHANCE_IMAGES} more for chance)"
    )


def write_dataset(root, n_images):
    photo, rng = data.astronaut(), np.random.default_rng(0)
    pair = {"images": photo, "masks": segment_regions(photo).astype(np.uint8) + 1}
    for i in range(n_images):
        top, left = rng.integers(0, 200, 2)
        for directory, pixels in pair.items():
            path = root / directory / f"scene{i % 6}" / f"{i}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[top : top + 300, left : left + 300]).save(path, compress_level=1)
    (root / "names.csv").write_text(
        "index,name\n" + "".join(f"{k},part {k}\n" for k in range(1, CONCEPT_COUNT + 1))
    )


def build_wide_network():
    """ResNet-18 up to layer3, widened to 2,048 maps. ResNet-50's own take over a minute to deconvolve."""
    stages = list(dn.load_model("resnet18.a1_in1k", device="cpu").module.children())[:7]
    torch.manual_seed(0)
    head = nn.Sequential(nn.Conv2d(256, 2048, 1), nn.ReLU())
    return nn.Sequential(*stages, head, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 10))


def measure_peak_gigabytes(directory, model, layer, method, n_images):
    """Measure the peak memory of the whole command, including the report."""
    write_dataset(root := directory / f"{method}{n_images}", n_images)
    options = ["--model", model, "--layer", layer, "--method", method, "--device", "cpu"]
    return measure_process(
        *DISSONANCE, "concepts", root, *options, "--out", root / "report", cwd=Path(__file__).parent
    )[1]


def measure_memory(directory, quick):
    (file := directory / "wide.toml").write_text(
        'architecture = "concepts:build_wide_network"\ninput_size = 224'
        "\nmean = [0.485, 0.456, 0.406]\nstd = [0.229, 0.224, 0.225]"
    )
    # Deconvolution holds one image at a time. The cheaper method shares all that grows with their number.
    runs = [("ResNet-18, widened", file, "7", "deconvolution", 1)]
    runs += [("ResNet-50 layer4", "resnet50.a1_in1k", "layer4", "activation", n) for n in (6, 18)]
    print("Peak memory with 2,048 maps")
    for name, *options, method, n_images in [(*runs[0][:3], "activation", 1)] if quick else runs:
        peak = measure_peak_gigabytes(directory, *options, method, n_images)
        print(f"  {name:19} {method:13} {n_images:3} images  {peak:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    measure_speed(quick)
    with tempfile.TemporaryDirectory() as directory:
        measure_memory(Path(directory), quick)
