"""Simulated null inputs for the segments lens.

Each case takes a seed, and returns for each finding whether the lens claimed it. The photos have an
object near the centre, and smaller segments on it, as real superpixels are.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

import dissonance as dn
from dissonance.io.segmentation import pool
from dissonance.lenses.segments.analysis.explicit import analyse_recognitions
from dissonance.lenses.segments.analysis.implicit import ImplicitResult, compare_with_people
from dissonance.lenses.segments.analysis.inputs import Attribution, People, SegmentedImage, SegmentSettings
from dissonance.lenses.segments.analysis.lens import choose_model, compare_accuracies
from dissonance.lenses.segments.analysis.verdicts import CANNOT_TELL, MODELS, SHUFFLED
from dissonance.lenses.segments.measures import Geometry
from dissonance.stats.inference import Verdict
from dissonance.stats.records import Reference

SIDE, SEGMENTS, IMAGES, PEOPLE = 32, 20, 12, 4
PIXELS = np.indices((SIDE, SIDE)).reshape(2, -1).T / (SIDE - 1)
TAU = ["tau"]


@dataclass(frozen=True)
class SimulatedPhoto:
    segments: np.ndarray
    object: np.ndarray
    """A pixel map that peaks at 1 on the object."""

    def sum_by_segment(self, pixels: np.ndarray) -> np.ndarray:
        return pool(pixels, self.segments)


class SimulatedScenes:
    def __init__(self, seed: int, n_images: int = IMAGES) -> None:
        self.rng = np.random.default_rng(seed)
        self.settings = SegmentSettings(seed=seed, resamples=200)
        self.photos = {f"image-{number}": self._sample_photo() for number in range(n_images)}
        self.images = {
            name: SegmentedImage(Geometry.from_segments(photo.segments))
            for name, photo in self.photos.items()
        }

    def _sample_photo(self) -> SimulatedPhoto:
        peak = make_gaussian_map(self.rng.normal(0.5, 0.15, 2))
        probabilities = (0.3 + peak) / (0.3 + peak).sum()
        seeds = PIXELS[self.rng.choice(len(PIXELS), SEGMENTS, replace=False, p=probabilities)]
        return SimulatedPhoto(cdist(PIXELS, seeds).argmin(axis=1).reshape(SIDE, SIDE), peak)

    def sample_gaze(self, name: str = "gaze") -> People:
        masses = {
            image: photo.sum_by_segment(photo.object) * self.rng.lognormal(0, 0.5, SEGMENTS)
            for image, photo in self.photos.items()
        }
        return People.from_maps(name, masses, self.images)

    def sample_clicks(self, compute_weights: Callable[[SimulatedPhoto], np.ndarray]) -> People:
        rankings = {
            image: {
                f"person-{person}": np.argsort(
                    -np.log(compute_weights(photo)) - self.rng.gumbel(size=SEGMENTS)
                )[:6].tolist()
                for person in range(PEOPLE)
            }
            for image, photo in self.photos.items()
        }
        return People.from_clicks("clicks", rankings, self.images, self.settings.prior)

    def sample_pixel_maps(self, sample_pixels: Callable[[], np.ndarray]) -> dict[str, Attribution]:
        return {
            image: Attribution(photo.sum_by_segment(sample_pixels()), pixel_map=True)
            for image, photo in self.photos.items()
        }

    def sample_attributions(self) -> dict[str, Attribution]:
        """Exact values of a model that looks mostly at the object."""
        return {
            image: Attribution(photo.sum_by_segment(photo.object - 0.1) * self.rng.lognormal(0, 1, SEGMENTS))
            for image, photo in self.photos.items()
        }

    def add_estimation_error(self, model: dict[str, Attribution], error: float) -> dict[str, Attribution]:
        estimates = {}
        for image, exact in model.items():
            errors = np.full(SEGMENTS, error * np.linalg.norm(exact.values) / np.sqrt(SEGMENTS))
            values = self.rng.normal(exact.values, errors)
            estimates[image] = Attribution(
                values, False, errors, np.linalg.norm(errors) / np.linalg.norm(values)
            )
        return estimates


def make_gaussian_map(centre: np.ndarray) -> np.ndarray:
    return np.exp(-((PIXELS - centre) ** 2).sum(axis=1) / (2 * 0.2**2))


def get_chance_claims(result: ImplicitResult) -> dict[str, bool]:
    verdict = result.serialize_verdicts()["model"]
    claims = {
        "above chance": verdict["chance"] == "above",
        "below chance": verdict["chance"] == "below",
        "above the best baseline": verdict["baselines"] == "above",
    }
    others = result.comparisons.query(f"measure != 'tau' and against == '{SHUFFLED}'")
    if len(others):
        claims["above chance on another measure"] = bool((others["closer"] == "model").any())
    return claims


def simulate_white_noise(seed: int) -> dict[str, bool]:
    """Even seeds have noise from 0 to 1, and odd ones noise about 0."""
    scenes = SimulatedScenes(seed)
    noise = scenes.sample_pixel_maps(lambda: scenes.rng.random(SIDE**2) - seed % 2 / 2)
    return get_chance_claims(
        compare_with_people(scenes.images, {"model": noise}, [scenes.sample_gaze()], scenes.settings)[0]
    )


def simulate_constant_map(seed: int) -> dict[str, bool]:
    scenes = SimulatedScenes(seed)
    models = {"model": scenes.sample_pixel_maps(lambda: make_gaussian_map(np.array([0.5, 0.5])))}
    return get_chance_claims(
        compare_with_people(scenes.images, models, [scenes.sample_gaze()], scenes.settings, measures=TAU)[0]
    )


def simulate_shuffled_masks(seed: int) -> dict[str, bool]:
    """Each photo has the mask of a photo that is not in the study."""
    scenes, covered = SimulatedScenes(seed), {}
    for image, photo in scenes.photos.items():
        mask = make_gaussian_map(scenes.rng.normal(0.5, 0.15, 2)) > 0.5
        covered[image] = photo.sum_by_segment(mask) / photo.sum_by_segment(np.ones(SIDE**2))
    masks = People.from_masks("masks", covered)
    return get_chance_claims(
        compare_with_people(
            scenes.images, {"model": scenes.sample_attributions()}, [masks], scenes.settings, measures=TAU
        )[0]
    )


def simulate_random_clicks(seed: int) -> dict[str, bool]:
    """People click random pixels, and so favour large segments."""
    scenes = SimulatedScenes(seed)
    people = scenes.sample_clicks(lambda photo: photo.sum_by_segment(np.ones(SIDE**2)))
    result = compare_with_people(
        scenes.images, {"model": scenes.sample_attributions()}, [people], scenes.settings, measures=TAU
    )[0]
    return get_chance_claims(result) | {
        "people agree above chance": result.agreement.above_chance,
        "differs from a person": result.serialize_verdicts()["model"]["person"] in ("above", "below"),
    }


def simulate_unrelated_outlines(seed: int) -> dict[str, bool]:
    """People outline a region near the centre, independent of the photo, each with a fixed offset."""
    scenes = SimulatedScenes(seed)
    centres, unit_map = scenes.rng.normal(0.5, 0.05, (PEOPLE, 2)), np.ones(SIDE**2)
    outlines = {
        image: {
            str(person): photo.sum_by_segment(make_gaussian_map(scenes.rng.normal(centre, 0.08)) > 0.4)
            / photo.sum_by_segment(unit_map)
            for person, centre in enumerate(centres)
        }
        for image, photo in scenes.photos.items()
    }
    people = People.from_unranked("outlines", "outlines", outlines)
    result = compare_with_people(
        scenes.images, {"model": scenes.sample_attributions()}, [people], scenes.settings, measures=TAU
    )[0]
    return get_chance_claims(result) | {"people agree above chance": result.agreement.above_chance}


def simulate_model_as_viewer(seed: int) -> dict[str, bool]:
    """The model's maps are made just as each person's are."""
    scenes = SimulatedScenes(seed)

    def sample_map(photo: SimulatedPhoto) -> np.ndarray:
        return photo.sum_by_segment(photo.object) * scenes.rng.lognormal(0, 1, SEGMENTS)

    densities = {
        image: {
            str(person): sample_map(photo) / photo.sum_by_segment(np.ones(SIDE**2))
            for person in range(PEOPLE)
        }
        for image, photo in scenes.photos.items()
    }
    people = People.from_unranked("fixations", "fixations", densities)
    models = {
        "model": {image: Attribution(sample_map(photo), True) for image, photo in scenes.photos.items()}
    }
    result = compare_with_people(scenes.images, models, [people], scenes.settings, measures=TAU)[0]
    return {"differs from a person": result.serialize_verdicts()["model"]["person"] in ("above", "below")}


def simulate_random_arrays(seed: int) -> dict[str, bool]:
    """`dn.compare` of two models of noise, and people who fixate random positions."""
    scenes = SimulatedScenes(seed)

    def sample_fixations() -> np.ndarray:
        return sum(make_gaussian_map(position) for position in scenes.rng.normal(0.5, 0.25, (3, 2))).reshape(
            SIDE, SIDE
        )

    comparison = dn.compare(
        np.zeros((IMAGES, SIDE, SIDE, 3), np.uint8),
        {name: scenes.rng.random((IMAGES, 7, 7)) for name in ("model", "other")},
        [[sample_fixations() for _ in range(PEOPLE)] for _ in range(IMAGES)],
        segments=[photo.segments for photo in scenes.photos.values()],
        kind="fixations",
        measures=TAU,
        resamples=200,
        seed=seed,
    )
    (result,) = comparison.segments.implicit
    return get_chance_claims(result) | {
        "people agree above chance": result.agreement.above_chance,
        "closest to a source": result.closest is not None,
    }


def simulate_equal_models(source_count: int, seed: int) -> dict[str, bool]:
    """The models are compared on accuracy and on `source_count` sets of maps."""
    scenes = SimulatedScenes(seed)
    models = {"a": scenes.sample_attributions(), "b": scenes.sample_attributions()}
    pairs = compare_accuracies({name: dict(enumerate(scenes.rng.random(100) < 0.7)) for name in models})
    people = [scenes.sample_gaze(f"gaze-{number}") for number in range(source_count)]
    results = compare_with_people(
        scenes.images, models, people, scenes.settings, measures=TAU, accuracy_p=pairs["p"].tolist()
    )
    choice = choose_model(list(models), pairs, results)
    return {
        "choose one": choice.best is not None,
        "most accurate": choice.most_accurate is not None,
        "closest to a source": any(result.closest for result in results),
    }


def simulate_repeated_estimate(seed: int) -> dict[str, bool]:
    """Once nearly exactly, and once with a relative error of 0.3, 0.5 or 1.5."""
    scenes = SimulatedScenes(seed)
    exact = scenes.sample_attributions()
    models = {
        "fine": scenes.add_estimation_error(exact, 0.05),
        "rough": scenes.add_estimation_error(exact, (0.3, 0.5, 1.5)[seed % 3]),
    }
    result = compare_with_people(scenes.images, models, [scenes.sample_gaze()], scenes.settings)[0]
    others = result.comparisons.query(f"measure != 'tau' and against == '{MODELS}'")
    return {
        "closest to a source": result.closest is not None,
        "closer on another measure": bool((others["closer"] != CANNOT_TELL).any()),
    }


def simulate_equal_orderings(seed: int) -> dict[str, bool]:
    """Each ordering has its own people. Images differ in difficulty, and people in skill."""
    rng, rows = np.random.default_rng(seed), []
    difficulty = rng.normal(2, 0.4, IMAGES)
    for ordering in ("human", "a", "b"):
        for person, skill in enumerate(rng.normal(0, 0.2, 5)):
            for image, segment_count in enumerate(1 + rng.poisson(np.exp(difficulty - skill))):
                rows.append(
                    (
                        f"{ordering}-{person}",
                        str(image),
                        ordering,
                        segment_count if segment_count < SEGMENTS else np.nan,
                    )
                )
    trials = pd.DataFrame(rows, columns=["participant", "image", "ordering", "segments"])
    trials = trials.assign(shown=np.nan, seconds=np.nan, rating=np.nan, simulated=True)
    result = analyse_recognitions(trials, {}, SEGMENTS, SegmentSettings(seed=seed, resamples=200))
    return {
        "soonest under one ordering": result.quickest is not None,
        "one quicker than another": bool((result.dissonance["quicker"] != CANNOT_TELL).any()),
        "dissonance above its baseline": bool(result.dissonance["above_baseline"].any()),
    }


@cache
def load_tiny_model() -> "dn.Model":
    """A random convolutional network that weights positions unequally, with logits of a realistic scale."""
    import torch

    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [torch.nn.Conv2d(3, 4, 3, 2), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(196, 5)]
    layers[-1].weight.data *= 20
    return dn.load_model(torch.nn.Sequential(*layers), input_size=16, mean=0.5, std=0.25, device="cpu")


def simulate_noise_faithfulness(seed: int) -> dict[str, bool]:
    """Maps of white noise at a finer resolution than the grid's, and of noise at a coarser one."""
    rng = np.random.default_rng(seed)
    images = rng.integers(0, 256, (IMAGES, 8, 8, 3), np.uint8).repeat(2, 1).repeat(2, 2)
    maps = {"fine": rng.random((IMAGES, 16, 16)), "coarse": rng.random((IMAGES, 3, 3))}
    result = dn.measure_faithfulness(
        load_tiny_model(), images, maps, grid=4, steps=4, resamples=200, seed=seed
    )
    return {
        claim: any(test.verdict is not Verdict.UNDECIDED for test in result.records.list_contrasts(kind))
        for claim, kind in (
            ("differs from random orders", Reference.CHANCE),
            ("one more faithful", Reference.MODEL),
        )
    }


CASES: dict[str, Callable[[int], dict[str, bool]]] = {
    "white noise": simulate_white_noise,
    "one map for every photo": simulate_constant_map,
    "shuffled masks": simulate_shuffled_masks,
    "random clickers": simulate_random_clicks,
    "outlines of no photo": simulate_unrelated_outlines,
    "random arrays": simulate_random_arrays,
    "one more viewer": simulate_model_as_viewer,
    "equal models, one source": partial(simulate_equal_models, 1),
    "equal models, nine sources": partial(simulate_equal_models, 9),
    "one model, estimated twice": simulate_repeated_estimate,
    "faithfulness of noise": simulate_noise_faithfulness,
    "equal orderings": simulate_equal_orderings,
}
