"""Check that the sample size that the segments report recommends gives 80% power.

python benchmarks/power.py [--studies 200]

A simulated model follows the object only weakly. One large study gives its true difference from chance.
The recommended size is the median over small, undecided studies whose estimate is near that difference.
"""

import argparse

import numpy as np
import pandas as pd
from null_inputs_segments import SIDE, TAU, SimulatedScenes, make_gaussian_map

from dissonance.lenses.segments.analysis.implicit import compare_with_people
from dissonance.lenses.segments.analysis.inputs import Attribution
from dissonance.lenses.segments.analysis.verdicts import SHUFFLED


def simulate_chance_test(seed: int, n_images: int) -> pd.Series:
    """One study's row of `comparisons.csv`."""
    scenes, model = SimulatedScenes(seed, n_images), {}
    for image, photo in scenes.photos.items():
        distractor = make_gaussian_map(scenes.rng.normal(0.5, 0.15, 2))
        pixels = 0.25 * photo.object + distractor + scenes.rng.normal(0, 1, SIDE**2)
        model[image] = Attribution(photo.sum_by_segment(pixels), pixel_map=True)
    (result,) = compare_with_people(
        scenes.images, {"model": model}, [scenes.sample_gaze()], scenes.settings, measures=TAU
    )
    return result.comparisons.set_index("against").loc[SHUFFLED]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=200)
    count = parser.parse_args().studies
    true_difference = simulate_chance_test(0, 2000)["difference"]
    pilots = pd.DataFrame([simulate_chance_test(seed, 20) for seed in range(1, count + 1)])
    typical = pilots[(pilots["difference"] / true_difference - 1).abs() < 0.2].dropna(subset="items_needed")
    predicted_size = int(np.median(typical["items_needed"]))
    is_significant = [
        simulate_chance_test(count + seed, predicted_size)["closer"] == "model"
        for seed in range(1, count + 1)
    ]
    print(
        f"The true difference is {true_difference:.3f}. Of studies of 20 images, "
        f"{(pilots['closer'] == 'model').mean():.0%}"
    )
    print(f"show it, and {len(typical)} typical undecided ones ask for a median of {predicted_size} images.")
    print(f"Of studies of that size, {np.mean(is_significant):.0%} show it.")


if __name__ == "__main__":
    main()
