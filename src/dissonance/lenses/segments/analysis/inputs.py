"""The lens's inputs: settings, segmented images, models' attributions and people's evidence."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal, Self

import numpy as np
import pandas as pd
from scipy.special import softmax

from dissonance.io.explanations import ExplainedModel, StoredExplanation
from dissonance.io.images import Fill
from dissonance.lenses.segments.measures import Geometry, Target
from dissonance.stats.bootstrap import ImageBootstrap
from dissonance.stats.rankings import plackett_luce

Rankings = dict[str, dict[str, list[int]]]
"""The clicked segments in order, by image and person."""
Unranked = dict[str, dict[str, np.ndarray]]
"""The mean per pixel in each segment, by image and person."""
EvidenceKind = Literal["clicks", "maps", "masks", "outlines", "boxes", "fixations", "selections"]
"""The form of people's evidence. "clicks" are ranked, and "selections" are not."""


@dataclass(frozen=True, kw_only=True)
class SegmentSettings:
    seed: int = 0
    resamples: int = 1000
    prior: float = 0.1
    """The Plackett-Luce penalty on squared log-worths."""
    rbo_p: float = 0.9
    """The persistence of rank-biased overlap."""
    difficult_above: float = 10
    """An image that needs more segments than this is difficult."""
    fill: Fill = (124, 116, 104)
    """What the report draws over hidden segments."""

    def create_bootstrap(self, people_by_image: Iterable[Iterable[str]]) -> ImageBootstrap:
        """Resample images and people. `people_by_image` lists those who influence each image's score."""
        groups = list(people_by_image)
        cells = [(index, person) for index, people in enumerate(groups) for person in people]
        indices, people = [index for index, _ in cells], [person for _, person in cells]
        return ImageBootstrap(len(groups), indices, people, self.resamples, self.seed)


@dataclass(frozen=True)
class SegmentedImage:
    geometry: Geometry
    label: str = ""
    included: bool = True
    """False for an image that is scored, but excluded from the means and tests."""
    labelled_by: str | None = None
    """The model whose prediction is the label."""


Images = Mapping[str, SegmentedImage]


@dataclass(frozen=True, eq=False)
class Attribution:
    """A model's value for each segment of one image: Shapley values, or a pixel map's mass."""

    values: np.ndarray
    pixel_map: bool = False
    errors: np.ndarray | None = None
    """Standard errors, if the values are estimates."""
    relative_error: float = 0.0
    label: str = ""
    """The class that the values explain, if an `Explanation` names it."""

    @classmethod
    def from_stored(cls, stored: StoredExplanation) -> Self:
        return cls(np.array(stored.values), False, np.array(stored.errors), stored.relative_error)

    def get_ranked_values(self, geometry: Geometry, against_pixels: bool) -> np.ndarray:
        """Return the values to rank: per pixel if either side of the comparison is a pixel map."""
        return geometry.compute_density(self.values) if self.pixel_map or against_pixels else self.values


Attributions = Mapping[str, Mapping[str, Attribution]]
"""By model and image."""


@dataclass(frozen=True)
class ModelResults:
    attributions: dict[str, dict[str, Attribution]]
    runs: dict[str, ExplainedModel] = field(default_factory=dict)
    results: dict[str, dict[str, StoredExplanation]] = field(default_factory=dict)
    """Like `runs`, only for models that were explained in a study."""
    misclassified: set[str] = field(default_factory=set)
    """The images that are excluded because a model misclassifies them."""

    def tabulate_outcomes(self) -> pd.DataFrame:
        """Return a row for each model and explained image."""
        columns = ["prediction", "correct", "evaluations", "relative_error", "capped"]
        rows = [
            (model, image, *(getattr(result, column) for column in columns))
            for model, results in self.results.items()
            for image, result in results.items()
        ]
        return pd.DataFrame(rows, columns=["model", "image", *columns])

    def compute_mean_errors(self) -> pd.Series:
        """Compute each explained model's mean relative error."""
        return self.tabulate_outcomes().groupby("model")["relative_error"].mean()

    def tabulate_values(self) -> pd.DataFrame:
        """Return a row for each model, image and segment. Pixel maps have no standard error."""
        rows = [
            (model, image, segment, value, np.nan if entry.errors is None else entry.errors[segment])
            for model, by_image in self.attributions.items()
            for image, entry in by_image.items()
            for segment, value in enumerate(entry.values.tolist())
        ]
        return pd.DataFrame(rows, columns=["model", "image", "segment", "value", "error"])


@dataclass(frozen=True, eq=False)
class HeldOut:
    """One person's evidence as segment values, and the aggregate of everyone else's."""

    values: np.ndarray
    others: Target


@dataclass(frozen=True)
class People:
    """One source of people's evidence. The kind "masks" without `unranked` means object masks."""

    name: str
    kind: EvidenceKind
    targets: dict[str, Target]
    simulated: bool = False
    rankings: Rankings = field(default_factory=dict)
    prior: float = 0.1
    unranked: Unranked = field(default_factory=dict)

    @classmethod
    def from_clicks(
        cls, name: str, rankings: Rankings, images: Images, prior: float, simulated: bool = False
    ) -> Self:
        targets = {
            image: aggregate_rankings(list(by_person.values()), len(images[image].geometry.areas), prior)
            for image, by_person in rankings.items()
        }
        return cls(name, "clicks", targets, simulated, rankings, prior)

    @classmethod
    def from_maps(
        cls, name: str, masses: Mapping[str, np.ndarray], images: Images, simulated: bool = False
    ) -> Self:
        """`masses` has each image's pooled map, summed by segment."""
        targets = {
            image: average_evidence([images[image].geometry.compute_density(mass)], "maps")
            for image, mass in masses.items()
            if mass.any()
        }
        return cls(name, "maps", targets, simulated)

    @classmethod
    def from_masks(cls, name: str, coverage: Mapping[str, np.ndarray]) -> Self:
        """`coverage` has, by image, the share of each segment that the object covers."""
        targets = {image: average_evidence([shares], "masks") for image, shares in coverage.items()}
        return cls(name, "masks", targets)

    @classmethod
    def from_unranked(
        cls, name: str, kind: EvidenceKind, unranked: Unranked, simulated: bool = False
    ) -> Self:
        """Number people by their sorted evidence, so that results do not depend on their names or order."""
        by_person: dict[str, list[tuple[str, list[float]]]] = {}
        for image in sorted(unranked):
            for person, values in unranked[image].items():
                by_person.setdefault(person, []).append((image, values.tolist()))
        numbered: Unranked = {image: {} for image in sorted(unranked)}
        for index, entries in enumerate(sorted(by_person.values())):
            for image, entry in entries:
                numbered[image][str(index)] = np.array(entry)
        targets = {image: average_evidence(evidence.values(), kind) for image, evidence in numbered.items()}
        return cls(name, kind, targets, simulated, unranked=numbered)

    @property
    def n_people(self) -> int:
        """0 for pooled maps and object masks."""
        return len({person for people in (self.rankings or self.unranked).values() for person in people})

    @property
    def is_objects(self) -> bool:
        return self.kind == "masks" and not self.unranked

    @property
    def is_pooled(self) -> bool:
        return self.kind == "maps" and not self.unranked

    @property
    def per_pixel(self) -> bool:
        """Whether the evidence marks pixels rather than segments."""
        return self.kind not in ("clicks", "selections")

    def select_image(self, image: str) -> Self:
        return replace(
            self,
            targets={image: self.targets[image]},
            rankings={image: self.rankings[image]} if self.rankings else {},
            unranked={image: self.unranked[image]} if self.unranked else {},
        )

    def build_held_out(self, image: str) -> dict[str, HeldOut]:
        """Hold out each person on `image` in turn. Empty if it has fewer than 2 people."""
        rankings, n_segments = self.rankings.get(image, {}), len(self.targets[image].distribution)
        if len(rankings) > 1:
            return {
                person: HeldOut(
                    convert_ranking(ranking, n_segments, self.prior),
                    aggregate_rankings(_list_others(rankings, person), n_segments, self.prior),
                )
                for person, ranking in rankings.items()
            }
        evidence = self.unranked.get(image, {})
        if len(evidence) < 2:
            return {}
        return {
            person: HeldOut(values, average_evidence(_list_others(evidence, person), self.kind))
            for person, values in evidence.items()
        }


def _list_others(by_person: Mapping, excluded: str) -> list:
    return [evidence for person, evidence in by_person.items() if person != excluded]


def average_evidence(evidence: Iterable[np.ndarray], kind: EvidenceKind) -> Target:
    """Average people's segment values, with rounding so that equal sums stay tied."""
    values = np.array(list(evidence), float)
    total = values.sum(axis=0)
    mean = np.round(total / total.max(), 9)
    if kind == "selections":
        size = int(np.count_nonzero(values) / len(values) + 0.5)
    elif kind in ("maps", "fixations"):
        size = max(round(len(mean) / 3), 1)
    else:
        size = int((mean >= 0.5).sum())
    return Target(mean / mean.sum(), size, per_pixel=kind != "selections")


def aggregate_rankings(rankings: list[list[int]], n_segments: int, prior: float) -> Target:
    """Return the softmax of the Plackett-Luce fit. The set size is the mean length of `rankings`."""
    size = int(np.mean([len(ranking) for ranking in rankings]) + 0.5)
    return Target(softmax(plackett_luce(rankings, n_segments, prior=prior)), size)


def convert_ranking(ranking: list[int], n_segments: int, prior: float) -> np.ndarray:
    """Convert one person's clicks to segment values: their fitted distribution, and 0 where unclicked."""
    values = np.zeros(n_segments)
    values[ranking] = _fit_single_ranking(len(ranking), n_segments, prior)
    return values


@cache
def _fit_single_ranking(click_count: int, n_segments: int, prior: float) -> np.ndarray:
    """The fitted share of each click, in order. It does not depend on which segments were clicked."""
    return aggregate_rankings([list(range(click_count))], n_segments, prior).distribution[:click_count]


def list_shared_images(images: Images, models: Attributions) -> list[str]:
    """List the included images that every model has."""
    return [
        name
        for name, image in images.items()
        if image.included and all(name in by_image for by_image in models.values())
    ]
