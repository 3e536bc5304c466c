"""Simulated null inputs for the segments lens's further questions."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from null_inputs_segments import IMAGES, SEGMENTS, SIDE, SimulatedScenes

from dissonance.lenses.segments.analysis.agreement import compute_people_agreement
from dissonance.lenses.segments.analysis.fills import REVERSED, compare_fills
from dissonance.lenses.segments.analysis.inputs import Attribution, People, SegmentSettings
from dissonance.lenses.segments.analysis.model_reveals import analyse_model_reveals
from dissonance.lenses.segments.analysis.reasons import (
    RIGHT_BUT_ELSEWHERE,
    WRONG_BUT_THERE,
    Decision,
    Reasons,
    analyse_reasons,
)
from dissonance.lenses.segments.analysis.verdicts import CANNOT_TELL
from dissonance.stats.inference import UNDECIDED

Values = dict[str, Attribution]


def analyse_with_errors(
    scenes: SimulatedScenes, people: People, label: Values, answer: Values, wrong_label: Values
) -> Reasons:
    """Every third image is wrong. On those, the model has the last two sets of values."""
    decisions = {
        image: Decision("", True, label[image])
        if index % 3
        else Decision("", False, wrong_label[image], answer[image])
        for index, image in enumerate(scenes.images)
    }
    agreement = compute_people_agreement(people, scenes.images, scenes.settings)
    agree = not agreement or agreement.above_chance
    return analyse_reasons(scenes.images, {"model": decisions}, people, agree, scenes.settings)


def has_case(result: Reasons, case: str) -> bool:
    return bool((result.by_image["case"] == case).any())


def has_difference(result: Reasons) -> bool:
    return bool((result.differences["verdict"] != UNDECIDED).any())


def simulate_equal_attributions(seed: int) -> dict[str, bool]:
    """The model always looks at the object. On odd seeds, its values on wrong images are noisier."""
    scenes = SimulatedScenes(seed, 2 * IMAGES)
    label, *wrong = (
        scenes.add_estimation_error(scenes.sample_attributions(), error)
        for error in (0.1, *[0.1 + seed % 2 * 0.35] * 2)
    )
    result = analyse_with_errors(scenes, scenes.sample_gaze(), label, *wrong)
    return {
        "right and wrong differ": has_difference(result),
        "a shortcut": has_case(result, RIGHT_BUT_ELSEWHERE),
    }


def simulate_noise_errors(seed: int) -> dict[str, bool]:
    scenes = SimulatedScenes(seed)
    noise = [
        {image: Attribution(scenes.rng.normal(size=SEGMENTS)) for image in scenes.images} for _ in range(3)
    ]
    result = analyse_with_errors(scenes, scenes.sample_gaze(), *noise)
    return {
        "right and wrong differ": has_difference(result),
        "wrong for the right reasons": has_case(result, WRONG_BUT_THERE),
    }


def simulate_errors_with_random_clicks(seed: int) -> dict[str, bool]:
    scenes = SimulatedScenes(seed)
    people = scenes.sample_clicks(lambda photo: photo.sum_by_segment(np.ones(SIDE**2)))
    result = analyse_with_errors(
        scenes,
        people,
        scenes.sample_attributions(),
        scenes.sample_attributions(),
        scenes.sample_attributions(),
    )
    return {
        "a shortcut or right reasons": has_case(result, RIGHT_BUT_ELSEWHERE)
        or has_case(result, WRONG_BUT_THERE)
    }


def simulate_equal_model_orderings(seed: int) -> dict[str, bool]:
    """Only a model's own ordering is quicker. Images differ in difficulty, and some trials fail."""
    rng, rows = np.random.default_rng(seed), []
    for observer in ("a", "b"):
        difficulty = rng.normal(1.5, 0.7, IMAGES * (1 + seed % 3))
        for ordering in ("human", "a", "b", "random"):
            counts = rng.geometric(1 / (1 + np.exp(difficulty - 2 * (ordering == observer))))
            rows += [
                (observer, ordering, image, n if n <= SEGMENTS else None) for image, n in enumerate(counts)
            ]
    trials = pd.DataFrame(rows, columns=["observer", "ordering", "image", "segments"]).assign(area=np.nan)
    result = analyse_model_reveals(trials, SEGMENTS, SegmentSettings(seed=seed, resamples=200))
    return {
        "soonest under one ordering": any(map(result.find_quickest, "ab")),
        "one quicker than another": bool((result.pairs["quicker"].dropna() != CANNOT_TELL).any()),
    }


def simulate_equal_fills(seed: int) -> dict[str, bool]:
    """The same values are estimated under each fill, with a larger error under one."""
    scenes = SimulatedScenes(seed)
    exact = scenes.sample_attributions()
    by_fill = {
        fill: {"model": scenes.add_estimation_error(exact, error)} for fill, error in (("a", 0.1), ("b", 0.3))
    }
    result = compare_fills(scenes.images, by_fill, [scenes.sample_gaze()], scenes.settings)
    return {
        "closer under one fill": bool((result.pairs["closer"] != CANNOT_TELL).any()),
        "a conclusion reversed": bool((result.conclusions["outcome"] == REVERSED).any()),
    }


CASES: dict[str, Callable[[int], dict[str, bool]]] = {
    "the same look, right or wrong": simulate_equal_attributions,
    "mistakes of a model that is noise": simulate_noise_errors,
    "mistakes, and random clickers": simulate_errors_with_random_clicks,
    "equal orderings, for models": simulate_equal_model_orderings,
    "fills that change nothing": simulate_equal_fills,
}
