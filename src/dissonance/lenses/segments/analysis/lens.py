"""The lens's entry point and its result types, including the choice between models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from dissonance.io.explanations import HUMAN
from dissonance.lenses.segments.analysis.agreement import (
    ModelAgreement,
    compute_model_agreement,
    compute_source_agreement,
)
from dissonance.lenses.segments.analysis.explicit import ExplicitResult, analyse_recognitions
from dissonance.lenses.segments.analysis.faithfulness import FaithfulnessResult
from dissonance.lenses.segments.analysis.fills import Fills
from dissonance.lenses.segments.analysis.implicit import ImplicitResult, compare_with_people
from dissonance.lenses.segments.analysis.inputs import (
    Attribution,
    Images,
    ModelResults,
    People,
    SegmentedImage,
    SegmentSettings,
)
from dissonance.lenses.segments.analysis.model_reveals import ModelReveals
from dissonance.lenses.segments.analysis.paper_tables import (
    RecognitionTables,
    ScoreTables,
    build_recognition_tables,
    build_score_tables,
)
from dissonance.lenses.segments.analysis.reasons import Reasons
from dissonance.lenses.segments.analysis.verdicts import (
    CANNOT_TELL,
    adjust_holm_subset,
    read_contrast,
    select_winners,
)
from dissonance.lenses.segments.measures import MEASURES
from dissonance.progress import Progress, ignore_progress
from dissonance.stats.accuracy import (
    compute_difference_variance,
    compute_mcnemar_p,
    estimate_paired_difference,
)
from dissonance.stats.power import compute_power_columns
from dissonance.stats.records import Interval, Records, Score

ACCURACY = ""
"""The key of accuracy among the criteria of a choice. The others are source names, which are not empty."""
YOU = "You"
"""The player's name among the models."""


@dataclass(frozen=True)
class Choice:
    pairs: pd.DataFrame
    """Each pair of models' accuracy on the labelled images that both have. `ahead` names the better."""
    wins: dict[tuple[str, str], list[str]]
    """By winner and loser, the criteria on which their difference is significant."""
    best: str | None
    """The model that beats every other one on some criterion and loses on none."""
    most_accurate: str | None
    """The model that is significantly more accurate than every other one."""


@dataclass(frozen=True)
class Segments:
    settings: SegmentSettings
    images: dict[str, SegmentedImage]
    models: ModelResults
    choice: Choice
    between_models: ModelAgreement
    implicit: list[ImplicitResult]
    """One for each source of people's evidence. The first is the main source."""
    between_sources: pd.DataFrame
    score_tables: list[ScoreTables]
    """One for each of `implicit`."""
    explicit: ExplicitResult | None = None
    recognition_tables: RecognitionTables | None = None
    accuracy: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=["model", "top_1"]))
    """By model: `top_1` with its interval, and its `source`."""
    model_warnings: dict[str, str] = field(default_factory=dict)
    """By model, the evidence that its description is wrong."""
    outdated_models: list[str] = field(default_factory=list)
    """The models that were explained again after their ordering was first served."""
    excluded_in_ordering_count: int = 0
    """The number of people excluded or erased after their clicks were frozen into the human ordering."""

    @cached_property
    def records(self) -> Records:
        """The records of each source, of the reveal task, and of accuracy."""
        scores = (
            Score(measure="accuracy", subject=row["model"], estimate=Interval.from_row(row, "top_1"))
            for row in self.accuracy.to_dict("records")
        )
        contrasts = (read_contrast(row, "accuracy", ACCURACY) for row in self.choice.pairs.to_dict("records"))
        parts = [result.records for result in (*self.implicit, self.explicit) if result]
        return sum(parts, Records()) + Records(tuple(scores), tuple(contrasts))


@dataclass(frozen=True)
class Further:
    """The further analyses of a study. Each is None if the study has no data for it."""

    reasons: Reasons | None
    reveals: ModelReveals | None
    fills: Fills | None
    main_fill: str
    """The name of the fill behind the main results."""
    faithfulness: FaithfulnessResult | None = None

    @property
    def records(self) -> Records:
        results = self.reasons, self.reveals, self.faithfulness
        return sum((result.records for result in results if result), Records())


@dataclass(frozen=True)
class Player:
    """One player's preview run, compared with a study's models and people."""

    settings: SegmentSettings
    images: dict[str, SegmentedImage]
    models: ModelResults
    """The models and the player, on the images where the player selected segments."""
    implicit: ImplicitResult
    with_models: pd.DataFrame
    reveal: pd.DataFrame
    """By image: the segments that the player needed (NaN if missed), and the median under each ordering."""


def analyse_segments(
    images: Images,
    models: ModelResults,
    sources: Sequence[People],
    settings: SegmentSettings,
    *,
    correctness: Mapping[str, Mapping[str, bool]] | None = None,
    recognitions: pd.DataFrame | None = None,
    measures: Sequence[str] = tuple(MEASURES),
    progress: Progress = ignore_progress,
) -> Segments:
    """Compare where models and people look.

    `correctness` is by model and image, if accuracy can be compared. `recognitions` has people's reveal
    trials, and requires the same number of segments in every image.
    """
    images, pairs = dict(sorted(images.items())), compare_accuracies(correctness or {})
    implicit = compare_with_people(
        images,
        models.attributions,
        sources,
        settings,
        measures=measures,
        accuracy_p=pairs["p"].tolist(),
        progress=progress,
    )
    explicit = recognition_tables = is_difficult = None
    if recognitions is not None and len(recognitions):
        labels = {name: image.label for name, image in images.items()}
        n_segments = max(len(image.geometry.areas) for image in images.values())
        explicit = analyse_recognitions(recognitions, labels, n_segments, settings)
        recognition_tables = build_recognition_tables(explicit.cells, _count_selected(models, implicit))
        is_difficult = explicit.difficulty.set_index("image")["difficult"]
    return Segments(
        settings=settings,
        images=images,
        models=models,
        choice=choose_model(list(models.results), pairs, implicit),
        between_models=compute_model_agreement(images, models.attributions, settings),
        implicit=implicit,
        between_sources=compute_source_agreement(images, sources, settings),
        score_tables=[build_score_tables(result.scores, is_difficult) for result in implicit],
        explicit=explicit,
        recognition_tables=recognition_tables,
    )


def _count_selected(models: ModelResults, implicit: list[ImplicitResult]) -> dict[str, dict[str, float]]:
    """Count the selected segments by ordering and image: a model's positive values, or the mean clicks."""
    counts = {
        model: {image: float(np.sum(attribution.values > 0)) for image, attribution in by_image.items()}
        for model, by_image in models.attributions.items()
    }
    if implicit and implicit[0].agreement and implicit[0].people.kind == "clicks":
        counts[HUMAN] = implicit[0].agreement.by_image.set_index("image")["clicks"].to_dict()
    return counts


def compare_accuracies(correctness: Mapping[str, Mapping[str, bool]]) -> pd.DataFrame:
    """Test each pair of models' accuracy difference. `correctness` is by model and image."""
    rows = []
    for (a, first), (b, second) in combinations(correctness.items(), 2):
        shared = np.array([(first[image], second[image]) for image in first if image in second], int)
        if len(shared):
            differences = shared[:, 0] - shared[:, 1]
            test = (*estimate_paired_difference(differences), compute_mcnemar_p(differences))
            rows.append(
                (a, b, len(shared), *shared.sum(axis=0), *test, [compute_difference_variance(differences)])
            )
    columns = ["a", "b", "images", "a_right", "b_right", "difference", "difference_low", "difference_high"]
    return pd.DataFrame(rows, columns=[*columns, "p", "variances"])


def choose_model(models: Sequence[str], pairs: pd.DataFrame, results: Sequence[ImplicitResult]) -> Choice:
    """Choose by accuracy and by τ against each real source, with Holm's correction over all those tests.

    `pairs` comes from `compare_accuracies`, and `results` must have been given its p-values as `accuracy_p`.
    """
    criteria = {
        result.people.name: result.tau_pairs
        for result in results
        if result.n_images and not result.people.simulated
    }
    tau_p = [p for tests in criteria.values() for p in tests["p_checked"]]
    p_holm = adjust_holm_subset(pairs["p"].tolist(), tau_p)
    pairs = pairs.assign(p_holm=p_holm, ahead=select_winners(pairs, pairs["difference"] > 0, p_holm))
    undecided_count = sum(int((tests["closer"] == CANNOT_TELL).sum()) for tests in criteria.values())
    pairs = pairs.join(
        compute_power_columns(pairs.pop("variances"), pairs["ahead"] == CANNOT_TELL, undecided_count)
    )
    wins: dict[tuple[str, str], list[str]] = {}
    for criterion, tests in ({ACCURACY: pairs.rename(columns={"ahead": "closer"})} | criteria).items():
        for a, b, winner in tests[["a", "b", "closer"]].itertuples(index=False):
            if winner != CANNOT_TELL and a in models and b in models:
                wins.setdefault((winner, b if winner == a else a), []).append(criterion)
    best, most_accurate = None, None
    for model in models if len(pairs) else []:
        others = [other for other in models if other != model]
        if all((model, other) in wins and (other, model) not in wins for other in others):
            best = model
        if all(ACCURACY in wins.get((model, other), []) for other in others):
            most_accurate = model
    return Choice(pairs, wins, best, most_accurate)


def compare_player(
    lens: Segments, attributions: dict[str, Attribution], guesses: pd.Series, medians: pd.DataFrame
) -> Player:
    """Score a player's `attributions` as one more model. `guesses` and `medians` are by image."""
    models = {YOU: attributions}
    for model, by_image in lens.models.attributions.items():
        models[model] = {image: by_image[image] for image in attributions}
    images = {name: replace(image, included=name in attributions) for name, image in lens.images.items()}
    people = lens.implicit[0].people
    people = replace(people, targets={image: people.targets[image] for image in attributions})
    labels = {name: image.label for name, image in images.items()}
    return Player(
        lens.settings,
        images,
        replace(lens.models, attributions=models),
        compare_with_people(images, models, [people], lens.settings)[0],
        compute_model_agreement(images, models, lens.settings).pairs.query("model_a == @YOU"),
        guesses.astype(float).to_frame(YOU).join(medians).rename(labels).reset_index(),
    )
