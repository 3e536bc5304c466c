"""A simulated study of the paper's size, from `init` to the report, with one better ordering.

300 generated images in 50 classes, under people's ordering and three imported maps. It tests the pipeline,
and is no evidence about real people or models.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import dissonance as dn
from dissonance.collect.responses import read_recognitions, read_selections
from dissonance.collect.simulation import compute_evidence


def generate_study(directory: Path, classes: int, per_class: int, width: int, models: dict, **settings):
    """Smooth, grainy colours. Each model's map is the true evidence times that much noise."""
    rng = np.random.default_rng(0)
    size = (width, width * 3 // 4)
    for c, i in np.ndindex(classes, per_class):
        smooth = Image.fromarray(rng.integers(8, 248, (5, 6, 3), dtype=np.uint8)).resize(size)
        grainy = (np.array(smooth) + rng.integers(-8, 8, (*size[::-1], 3))).clip(0, 255).astype(np.uint8)
        (directory / "photos" / f"kind{c:02}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(grainy).save(directory / "photos" / f"kind{c:02}" / f"{c}_{i}.jpg", quality=90)
    dn.init_study(directory / "study", directory / "photos", classes="own", settings=settings)
    study = dn.open_study(directory / "study")
    for image in study.items:
        segments = study.segments(image)
        density = compute_evidence(study.image(image), segments) / np.bincount(segments.ravel())
        for name, noise in models.items():
            (directory / name).mkdir(exist_ok=True)
            noisy = density * rng.lognormal(0, noise, len(density))
            np.save(directory / name / f"{image}.npy", noisy[segments].astype(np.float32))
    for name in models:
        dn.import_data(study, directory / name, kind="model", simulated=True)
    return study


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="20 classes of one image")
    quick = parser.parse_args().quick
    classes, per_class = (20, 1) if quick else (50, 6)
    with tempfile.TemporaryDirectory() as directory:
        study = generate_study(
            Path(directory), classes, per_class, 128, {"noiseless": 0, "noisy-a": 1.5, "noisy-b": 1.5}
        )
        print(dn.study_status(study))
        start = time.perf_counter()
        print(dn.simulate(study), f"({time.perf_counter() - start:.1f} s)")

        selections, recognitions = read_selections(study).query("rank == 1"), read_recognitions(study)
        trials = pd.concat([selections.assign(ordering="select"), recognitions])
        trials["label"] = trials["image"].map({image: item.label for image, item in study.items.items()})
        cross_condition_count = (trials.groupby("participant")["ordering"].nunique() > 1).sum()
        repeated_class_count = trials.duplicated(["participant", "label"]).sum()
        print(f"{len(selections):,} selections, {len(recognitions):,} recognitions.")
        print(
            f"People in two conditions: {cross_condition_count}. Classes seen twice: {repeated_class_count}."
        )
        assert set(trials.groupby(["image", "ordering"]).size()) == {5}
        assert (len(trials), cross_condition_count, repeated_class_count) == (25 * len(study.items), 0, 0)

        start = time.perf_counter()
        dn.analyse_study(study).save(study.path / "report")
        pairs = pd.read_csv(study.path / "report" / "explicit.csv")
        print(f"Report ({time.perf_counter() - start:.1f} s):")
        print(
            pairs[["a", "b", "difference", "difference_low", "difference_high", "quicker"]]
            .round(2)
            .to_string(index=False)
        )
        noisy_pairs = pairs[pairs["a"].str.startswith("noisy") & (pairs["b"] == "noiseless")]
        assert (noisy_pairs["difference"] > 0).tolist() == [True] * 2
        assert quick or set(noisy_pairs["quicker"]) == {"noiseless"}


if __name__ == "__main__":
    main()
