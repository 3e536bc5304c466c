"""Agreement among the people of one source, between models, and between sources."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
import pandas as pd

from dissonance.lenses.segments.analysis.inputs import (
    Attribution,
    Attributions,
    Images,
    People,
    Rankings,
    SegmentSettings,
    list_shared_images,
)
from dissonance.lenses.segments.analysis.scoring import build_maps
from dissonance.lenses.segments.analysis.verdicts import compute_checked_p
from dissonance.lenses.segments.measures import assign_shuffled_images, compute_weighted_tau
from dissonance.stats.bootstrap import Estimate, compute_held_out_influences, compute_influences
from dissonance.stats.inference import SIGNIFICANCE_LEVEL, create_rng
from dissonance.stats.power import PowerEstimate, estimate_power
from dissonance.stats.rankings import compute_chance_rbo, compute_inclusion_probabilities, rbo


@dataclass(frozen=True)
class PeopleAgreement:
    measure: str
    """Either "rbo", between pairs of people's clicks, or "tau", between each person and the others."""
    by_image: pd.DataFrame
    """The number of people, their agreement and its `chance`; for clicks, also the mean click count."""
    score: Estimate
    chance: Estimate
    checks: tuple[Estimate, ...] = ()
    """Other estimates of chance, which `score` must also exceed."""

    def to_row(self) -> dict[str, float]:
        """Return the score and its interval, keyed by `measure`."""
        return self.score.to_row(self.measure, 0 if self.measure == "rbo" else -1)

    @property
    def power(self) -> PowerEstimate:
        """The power of the test against chance."""
        return estimate_power([excess.variances for excess in self._excesses])

    @property
    def _excesses(self) -> list[Estimate]:
        return [self.score - chance for chance in (self.chance, *self.checks)]

    @property
    def above_chance(self) -> bool:
        excess, *checks = self._excesses
        return excess.value > 0 and compute_checked_p(excess, checks) < SIGNIFICANCE_LEVEL


@dataclass(frozen=True)
class ModelAgreement:
    pairs: pd.DataFrame
    """For each pair of models: their weighted τ, and that of each with the other's shuffled maps."""
    by_image: dict[str, float]
    """The mean τ over the pairs."""


def compute_people_agreement(
    people: People, images: Images, settings: SegmentSettings
) -> PeopleAgreement | None:
    """Return None for pooled maps and object masks."""
    if people.rankings:
        return _compare_rankings(people.rankings, images, settings)
    return _compare_unranked(people, images, settings) if people.unranked else None


def _compare_rankings(rankings: Rankings, images: Images, settings: SegmentSettings) -> PeopleAgreement:
    """Chance is the same number of clicks on random pixels."""
    rows, influence = [], []
    for image, by_person in rankings.items():
        clicks, count = list(by_person.values()), len(by_person)
        pairs = np.array(list(combinations(range(count), 2)), int).reshape(-1, 2)
        inclusion = compute_inclusion_probabilities(images[image].geometry.areas)
        overlaps = np.array([rbo(clicks[a], clicks[b], settings.rbo_p) for a, b in pairs])
        chances = [
            compute_chance_rbo(len(clicks[a]), len(clicks[b]), inclusion, settings.rbo_p) for a, b in pairs
        ]
        means = (overlaps.mean(), np.mean(chances)) if count > 1 else (np.nan, np.nan)
        rows.append((image, count, np.mean([len(ranking) for ranking in clicks]), *means))
        if count > 2:
            person_sums = np.bincount(pairs.ravel(), overlaps.repeat(2))
            influence += list(compute_influences((overlaps.sum() - person_sums) / (len(pairs) - count + 1)))
    table = pd.DataFrame(rows, columns=["image", "people", "clicks", "rbo", "chance"])
    bootstrap = settings.create_bootstrap(group if len(group) > 2 else () for group in rankings.values())
    score = bootstrap.estimate_mean(table["rbo"].to_numpy(), np.array(influence))
    return PeopleAgreement("rbo", table, score, bootstrap.estimate_mean(table["chance"].to_numpy()))


def _compare_unranked(people: People, images: Images, settings: SegmentSettings) -> PeopleAgreement:
    """Chance is people's evidence on other images, with the same checks as for a model."""
    shuffled_images = assign_shuffled_images(list(people.unranked), settings.seed)
    means = np.full((len(shuffled_images), 4), np.nan)
    influence: list[float] = []
    for index, (image, by_person) in enumerate(people.unranked.items()):
        if len(by_person) > 1:
            rng = create_rng(settings.seed, image)
            taus = _score_held_out(people, image, shuffled_images[image], images, rng)
            means[index] = taus.mean(axis=0)
            influence += list(compute_held_out_influences(taus[:, 0]))
    tau, shuffled, shuffled_twice, equal_sizes = means.T
    counts = [len(by_person) for by_person in people.unranked.values()]
    table = pd.DataFrame({"image": list(people.unranked), "people": counts, "tau": tau, "chance": shuffled})
    bootstrap = settings.create_bootstrap(
        group if len(group) > 1 else () for group in people.unranked.values()
    )
    checks = bootstrap.estimate_mean(2 * shuffled - shuffled_twice), bootstrap.estimate_mean(equal_sizes)
    score = bootstrap.estimate_mean(tau, np.array(influence))
    return PeopleAgreement("tau", table, score, bootstrap.estimate_mean(shuffled), checks)


def _score_held_out(
    people: People, image: str, shuffled_images: list[str], images: Images, rng: np.random.Generator
) -> np.ndarray:
    """Compute each person's τ against the others: as is, shuffled, shuffled twice, and within sizes."""

    def make_attribution(name: str, index: int) -> Attribution:
        evidence = list(people.unranked[name].values())
        areas = images[name].geometry.areas if people.per_pixel else 1
        return Attribution(evidence[index % len(evidence)] * areas, pixel_map=people.per_pixel)

    rows, count = [], len(shuffled_images)
    for index, person in enumerate(people.build_held_out(image).values()):
        # Two images per person suffice, since each person gets a different pair.
        subset = [shuffled_images[(2 * index + offset) % count] for offset in range(min(2, count))]
        attributions = {name: make_attribution(name, index) for name in (image, *subset)}
        maps = build_maps(image, subset, attributions, images, people.per_pixel, rng)
        rows.append(
            [
                compute_weighted_tau(values, person.others.distribution).mean() if len(values) else np.nan
                for values in (person.values[None], maps.shuffled, maps.shuffled_twice, maps.equal_sizes)
            ]
        )
    return np.array(rows)


def compute_model_agreement(
    images: Images, models: Attributions, settings: SegmentSettings
) -> ModelAgreement:
    shared = list_shared_images(images, models)
    if not shared or len(models) < 2:
        return ModelAgreement(pd.DataFrame(), {})
    shuffled_images = assign_shuffled_images(shared, settings.seed)
    bootstrap = settings.create_bootstrap(() for _ in shared)
    rows, pair_taus = [], []
    for a, b in combinations(models, 2):
        taus, shuffled = np.full((2, len(shared)), np.nan)
        for index, image in enumerate(shared):
            per_pixel = models[a][image].pixel_map or models[b][image].pixel_map
            rng = create_rng(settings.seed, image)
            first, second = (
                build_maps(image, shuffled_images[image], models[name], images, per_pixel, rng)
                for name in (a, b)
            )
            taus[index] = compute_weighted_tau(first.model[0], second.model[0])
            if shuffled_images[image]:
                directions = (first.shuffled, second.model), (second.shuffled, first.model)
                shuffled[index] = np.mean([compute_weighted_tau(*direction) for direction in directions])
        pair_taus.append(taus)
        rows.append(
            {"model_a": a, "model_b": b, "images": len(shared)}
            | bootstrap.estimate_mean(taus).to_row("tau")
            | bootstrap.estimate_mean(shuffled).to_row("shuffled")
        )
    by_image = dict(zip(shared, np.mean(pair_taus, axis=0).tolist(), strict=True))
    return ModelAgreement(pd.DataFrame(rows), by_image)


def compute_source_agreement(
    images: Images, sources: Sequence[People], settings: SegmentSettings
) -> pd.DataFrame:
    """Compute `ModelAgreement.pairs` for each pair of sources that share images."""
    images = {name: replace(image, included=True) for name, image in images.items()}
    # As pixel maps, each source's segments keep the ranks that they have against the models.
    maps = [
        {
            image: Attribution(target.distribution * images[image].geometry.areas, pixel_map=True)
            for image, target in source.targets.items()
        }
        for source in sources
    ]
    rows: list[dict] = []
    for (a, first), (b, second) in combinations(zip(sources, maps, strict=True), 2):
        pair = compute_model_agreement(images, {"a": first, "b": second}, settings).pairs
        rows += pair.assign(model_a=a.name, model_b=b.name).to_dict("records") if len(pair) else []
    return pd.DataFrame(rows).rename(columns={"model_a": "source_a", "model_b": "source_b"})
