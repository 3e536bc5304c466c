"""Each lens says what would settle its undecided tests, and simulated studies of that size settle them."""

import numpy as np
import pandas as pd

from dissonance.lenses.concepts.analysis.relations import summarize_controls
from dissonance.lenses.grid.analysis import EXAMPLE, ITEM, KNOWN, classify
from dissonance.lenses.judgments.analysis.experts import SkillTest, build_skill_columns, compute_cochran_q


def test_people_who_differ_in_skill():
    rng, offsets = np.random.default_rng(0), np.linspace(-1, 1, 8) / np.linspace(-1, 1, 8).std()

    def run_test(n_items, deviation):
        right = rng.random((n_items, 8)) < 0.6 + deviation * offsets
        stimulus, observer = np.indices(right.shape).reshape(2, -1)
        trials = {"stimulus": stimulus, "observer": observer, "set": 0, "right": right.ravel().astype(float)}
        return compute_cochran_q(pd.DataFrame(trials))

    def measure_power(n_items, deviation):
        return np.mean([run_test(int(n_items), deviation).p < 0.05 for _ in range(80)])

    promised = build_skill_columns(SkillTest(*np.mean([run_test(80, 0.04) for _ in range(60)], axis=0)), 80)
    assert 0.68 <= measure_power(80, promised["skill_detectable"]) <= 0.92
    assert 0.68 <= measure_power(promised["skill_items_needed"], 0.04) <= 0.92
    assert np.isnan(build_skill_columns(run_test(80, 0.2), 80)["skill_detectable"])


def test_concepts_that_are_covered_better_than_chance():
    rng = np.random.default_rng(0)

    def search(excesses):
        """Each image has two masks."""
        score = 0.3 + excesses.repeat(2) + np.tile([-0.02, 0.02], len(excesses))
        scores = pd.DataFrame({"image": np.arange(len(score)) // 2, "score": score, "chance": 0.3})
        return summarize_controls(scores).iloc[0]

    def measure_power(n_images, excess):
        studies = rng.normal(excess, 0.05, (80, int(n_images)))
        return np.mean([search(study)["verdict"] != "cannot tell" for study in studies])

    pilot = np.linspace(-1, 1, 12)
    promised = search(0.02 + 0.05 * pilot / pilot.std(ddof=1))
    assert 0.68 <= measure_power(12, promised["detectable"]) <= 0.92
    assert 0.68 <= measure_power(promised["items_needed"], 0.02) <= 0.92


def test_the_grid_gives_an_outlook_for_just_its_undecided_tests():
    rng, labels = np.random.default_rng(0), np.tile([0, 1], 30)
    roles = np.repeat([ITEM, EXAMPLE, KNOWN], [40, 4, 16])
    images = pd.DataFrame({"id": np.arange(60).astype(str), "label": labels.astype(str), "role": roles})
    features = {"good": labels[:, None] + rng.normal(0, 0.3, (60, 2)), "noise": rng.normal(size=(60, 2))}
    grid = classify(images, features, seed=0)
    above = grid.accuracy["above_chance"]
    assert above.any() and not above.all()
    assert grid.accuracy["chance_detectable"].isna().equals(above)
    undecided = grid.contrasts["verdict"] == "undecided"
    assert undecided.any() and not undecided.all()
    assert (grid.contrasts["items_needed"] > 40).equals(undecided)
