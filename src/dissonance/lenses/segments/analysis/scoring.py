"""Score models on single images, with their baselines and robustness checks."""

import signal
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import joblib
import numpy as np

from dissonance.lenses.segments import disable_pot_backends
from dissonance.lenses.segments.analysis.inputs import Attribution, HeldOut, Images, People
from dissonance.lenses.segments.measures import (
    Geometry,
    Scorer,
    Target,
    order_by_centrality,
    permute_within_sizes,
    reorder_values,
)
from dissonance.stats.bootstrap import compute_held_out_influences, compute_influences

_DRAW_COUNT = 4
_HELD_OUT_ROW_COUNT = 2
"""People's influence on a mean over several maps is estimated from this many of them."""
_IMAGES_PER_PROCESS = 100
"""With fewer, a worker's start-up time exceeds its gain."""
_MAX_PROCESSES = 8


@dataclass(frozen=True, eq=False)
class Maps:
    """A model's values on one image, with its baselines and checks. Each has the shape (rows, segments)."""

    per_pixel: bool
    model: np.ndarray
    centre: np.ndarray
    largest: np.ndarray
    shuffled: np.ndarray
    """The values in the rank order of the model's maps of other images."""
    shuffled_twice: np.ndarray
    """As `shuffled`, but pooled on a third image's segments first."""
    equal_sizes: np.ndarray
    noisier: np.ndarray
    """The values plus noise of twice their standard errors, since the effect of noise is concave."""


class Scores(NamedTuple):
    value: np.ndarray
    """Shape (measures,)."""
    influence: np.ndarray
    """Each person's influence on `value`: shape (people, measures)."""


@dataclass(frozen=True)
class ImageJob:
    image: str
    geometry: Geometry
    people: People
    holds_people_out: bool
    maps: dict[str, Maps]
    """By model, like `rngs`."""
    rngs: dict[str, np.random.Generator]
    measures: Sequence[str]


class ImageScores(NamedTuple):
    held_out: list[str]
    """The people, in the order of their influences."""
    by_model: dict[str, dict[str, Scores]]


def build_maps(
    image: str,
    shuffled_images: Sequence[str],
    attributions: Mapping[str, Attribution],
    images: Images,
    against_pixels: bool,
    rng: np.random.Generator,
) -> Maps:
    attribution, geometry = attributions[image], images[image].geometry
    per_pixel = attribution.pixel_map or against_pixels
    values = attribution.get_ranked_values(geometry, against_pixels)
    divisor = geometry.areas if per_pixel else 1
    sources = [images[other].geometry for other in shuffled_images]
    rasters = []
    for index, (other, source) in enumerate(zip(shuffled_images, sources, strict=True)):
        raster, intermediate = source.rasterize(attributions[other].values), sources[index - 1]
        rasters += [raster, intermediate.rasterize(intermediate.pool_rasters(raster))]
    pooled = geometry.pool_rasters(np.reshape(rasters, (-1, len(geometry.cell_segments))))
    reordered = reorder_values(values, pooled / divisor, rng)
    noisier = values[None]
    if attribution.errors is not None and attribution.errors.any():
        noise = 2 * attribution.errors / divisor * rng.standard_normal((_DRAW_COUNT // 2, len(values)))
        noisier = values + np.vstack([noise, -noise])
    return Maps(
        per_pixel,
        values[None],
        order_by_centrality(values, geometry, rng)[None],
        reorder_values(values, geometry.areas, rng)[None],
        reordered[0::2],
        reordered[1::2],
        np.array([permute_within_sizes(values, geometry, rng) for _ in range(_DRAW_COUNT)]),
        noisier,
    )


def score_people(held_out: Sequence[HeldOut], scorer: Scorer) -> Scores:
    """Compute the noise ceiling: the mean score of each person against the others."""
    if not held_out:
        return Scores(np.full(len(scorer.measures), np.nan), np.empty((0, len(scorer.measures))))
    scores = np.array([scorer.score_rows(person.values[None], person.others)[0] for person in held_out])
    return Scores(scores.mean(axis=0), compute_held_out_influences(scores))


def score_model(
    maps: Maps, target: Target, held_out: Sequence[HeldOut], scorer: Scorer, rng: np.random.Generator
) -> dict[str, Scores]:
    """Score the model and each baseline, keyed by the columns of `measures.csv`, and then the checks."""
    compared = {
        "score": maps.model,
        "centre": maps.centre,
        "largest": maps.largest,
        "shuffled": maps.shuffled,
    }
    checks = {"twice": maps.shuffled_twice, "equal_sizes": maps.equal_sizes, "noisier": maps.noisier}
    means = _average_scores(compared | checks, target, scorer)
    first_rows = {name: rows[:_HELD_OUT_ROW_COUNT] for name, rows in compared.items()}
    jackknife = [_average_scores(first_rows, person.others, scorer) for person in held_out]
    no_influence = np.zeros((len(held_out), len(scorer.measures)))
    scores = {name: Scores(means[name], no_influence) for name in compared}
    for name, rows in compared.items():
        if held_out and len(rows):
            scores[name] = Scores(means[name], compute_influences(np.array([row[name] for row in jackknife])))
    model, shuffled = scores["score"], scores["shuffled"]
    against_others = np.full(len(scorer.measures), np.nan)
    if held_out:
        against_others = np.mean([row["score"] for row in jackknife], axis=0)
    # Simulation-extrapolation: estimate the bias from an error by adding the same error again.
    noise_bias = np.nan_to_num(model.value - means["noisier"])
    pooling_bias = shuffled.value - means["twice"]
    return scores | {
        "random": Scores(scorer.score_permutations(maps.model[0], target, rng), no_influence),
        "against_others": Scores(against_others, model.influence),
        "exact_score": Scores(model.value + noise_bias, model.influence),
        "exact_against_others": Scores(against_others + noise_bias, model.influence),
        "exact_shuffled": Scores(shuffled.value + pooling_bias, shuffled.influence),
        "equal_sizes": Scores(means["equal_sizes"], shuffled.influence),
    }


def _average_scores(
    groups: Mapping[str, np.ndarray], target: Target, scorer: Scorer
) -> dict[str, np.ndarray]:
    """Average each measure over each group's rows, scored in one batch. NaN for an empty group."""
    scores = scorer.score_rows(np.vstack(list(groups.values())), target)
    blocks = np.split(scores, np.cumsum([len(rows) for rows in groups.values()])[:-1])
    return {
        name: block.mean(axis=0) if len(block) else np.full(scores.shape[1], np.nan)
        for name, block in zip(groups, blocks, strict=True)
    }


def score_images(jobs: Iterable[ImageJob], job_count: int) -> Iterator[ImageScores]:
    """Yield the scores in the order of `jobs`. They do not depend on the number of processes."""
    process_count = min(job_count // _IMAGES_PER_PROCESS, joblib.cpu_count(), _MAX_PROCESSES)
    if process_count < 2:
        return map(_score_image, jobs)
    parallel = joblib.Parallel(
        process_count, backend="loky", return_as="generator", initializer=_start_worker
    )
    return iter(parallel(map(joblib.delayed(_score_image), jobs)))


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the main process stops its workers.
    disable_pot_backends()


def _score_image(job: ImageJob) -> ImageScores:
    target = job.people.targets[job.image]
    held_out = job.people.build_held_out(job.image) if job.holds_people_out else {}
    people = list(held_out.values())
    ceiling = score_people(people, Scorer(job.geometry, target.per_pixel, job.measures))
    by_model = {}
    for model, maps in job.maps.items():
        scorer = Scorer(job.geometry, maps.per_pixel, job.measures)
        by_model[model] = score_model(maps, target, people, scorer, job.rngs[model]) | {"human": ceiling}
    return ImageScores(list(held_out), by_model)
