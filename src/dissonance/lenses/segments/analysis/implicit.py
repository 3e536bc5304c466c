"""Implicit dissonance: models' segment values against people's, with baselines and the noise ceiling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from dissonance.lenses.segments.analysis.agreement import PeopleAgreement, compute_people_agreement
from dissonance.lenses.segments.analysis.inputs import (
    Attributions,
    Images,
    People,
    SegmentSettings,
    list_shared_images,
)
from dissonance.lenses.segments.analysis.scoring import ImageJob, Scores, build_maps, score_images
from dissonance.lenses.segments.analysis.verdicts import (
    BASELINE_NAMES,
    BASELINES,
    MAX_ERROR_DIFFERENCE,
    MAX_RELATIVE_ERROR,
    MODELS,
    PERMUTED,
    PERSON,
    SHUFFLED,
    compute_checked_p,
    correct_comparisons,
    is_a_closer,
    read_agreement_records,
)
from dissonance.lenses.segments.measures import MEASURES, assign_shuffled_images
from dissonance.progress import Progress, ignore_progress
from dissonance.stats.bootstrap import Estimate, ImageBootstrap
from dissonance.stats.inference import Verdict, create_rng
from dissonance.stats.records import Records, Reference

_SUMMARY_COLUMNS = ("score", "random", "centre", "against_others", "human", "largest", "shuffled")
_JSON_VERDICTS = {
    Verdict.HIGHER: "above",
    Verdict.LOWER: "below",
    Verdict.UNDECIDED: "too little data",
    Verdict.TOO_NOISY: "too rough",
    None: None,
}

Means = dict[str, dict[str, Estimate]]
"""For one measure: by model, then by the keys that `score_model` returns."""


@dataclass(frozen=True)
class ImplicitResult:
    """The models against one source of people's evidence."""

    people: People
    agreement: PeopleAgreement | None
    scores: pd.DataFrame
    """Each measure for each image and model. `included` marks the images behind the other tables."""
    summary: pd.DataFrame
    """For each model and measure: its score, each baseline's and a person's, with intervals."""
    comparisons: pd.DataFrame
    """Each model against its baselines, a held-out person and each other model. `closer` names the winner."""
    noisy_models: dict[str, float]
    """The mean relative error of each model that exceeds `MAX_RELATIVE_ERROR`."""

    @cached_property
    def records(self) -> Records:
        """Every measure's scores and contrasts. The data set is the name of the source."""
        return Records.from_iterable(
            read_agreement_records(self.summary, self.comparisons, self.people.name, self.n_images)
        )

    @property
    def n_images(self) -> int:
        return int(self.scores.loc[self.scores["included"], "image"].nunique())

    @property
    def mean_tau_by_image(self) -> dict[str, float]:
        return self.scores.groupby("image")["tau"].mean().to_dict()

    @cached_property
    def taus(self) -> pd.DataFrame:
        """The rows of `summary` for τ, in descending order of score."""
        return self.summary[self.summary["measure"] == "tau"].sort_values("score", ascending=False)

    @cached_property
    def tau_pairs(self) -> pd.DataFrame:
        tests = self.comparisons
        return tests[(tests["against"] == MODELS) & (tests["measure"] == "tau")]

    @property
    def closest(self) -> str | None:
        """The model whose τ is significantly higher than every other model's."""
        leader = self.records.select(measure="tau").find_leader()
        return leader.subject if leader else None

    @property
    def highest_scorer(self) -> str | None:
        """The model with the highest τ, regardless of significance. None if several tie."""
        scores = self.taus["score"]
        highest = self.taus.loc[np.isclose(scores, scores.max()), "model"]
        return highest.item() if len(highest) == 1 else None

    def serialize_verdicts(self) -> dict[str, dict[str, str | None]]:
        """Return each model's verdicts on τ in the format of `summary.json`."""
        records, columns = self.records.select(measure="tau"), {v: k for k, v in BASELINE_NAMES.items()}
        return {
            score.subject: {
                "chance": _JSON_VERDICTS[records.get_verdict(score, Reference.CHANCE)],
                "best_baseline": columns[score.baseline_name],
                "baselines": _JSON_VERDICTS[records.get_verdict(score, Reference.BASELINE)],
                "person": _JSON_VERDICTS[records.get_verdict(score, Reference.PEOPLE)],
            }
            for score in sorted(records.scores, key=lambda score: -score.estimate.value)
        }


def compare_with_people(
    images: Images,
    models: Attributions,
    sources: Sequence[People],
    settings: SegmentSettings,
    *,
    measures: Sequence[str] = tuple(MEASURES),
    accuracy_p: Sequence[float] = (),
    progress: Progress = ignore_progress,
) -> list[ImplicitResult]:
    """Compare `models` with each source, and correct the tests over all sources.

    `accuracy_p` has the p-values of the models' accuracy differences, which share a family with τ.
    """
    results = [
        _compare_with_source(people, images, models, settings, measures, progress) for people in sources
    ]
    tests = {
        index: result.comparisons.assign(simulated=result.people.simulated)
        for index, result in enumerate(results)
        if result.n_images
    }
    if tests:
        corrected = correct_comparisons(pd.concat(tests), accuracy_p).drop(columns=["simulated", "variances"])
        for index in tests:
            results[index] = replace(results[index], comparisons=corrected.loc[index])
    return results


def _compare_with_source(
    people: People,
    images: Images,
    models: Attributions,
    settings: SegmentSettings,
    measures: Sequence[str],
    progress: Progress,
) -> ImplicitResult:
    agreement = compute_people_agreement(people, images, settings)
    annotated = [image for image in images if image in people.targets]
    included = [image for image in list_shared_images(images, models) if models and image in people.targets]
    shuffled_images = assign_shuffled_images(included, settings.seed)

    def create_job(image: str) -> ImageJob:
        # Each model gets the same seed, so that identical models get identical scores.
        rngs = {model: create_rng(settings.seed, image) for model in models if image in models[model]}
        per_pixel, others = people.targets[image].per_pixel, shuffled_images.get(image, [])
        maps = {
            model: build_maps(image, others, models[model], images, per_pixel, rng)
            for model, rng in rngs.items()
        }
        geometry, is_included = images[image].geometry, image in shuffled_images
        return ImageJob(image, geometry, people.select_image(image), is_included, maps, rngs, measures)

    rows, held_out = [], {}
    included_scores: dict[str, list[dict[str, Scores]]] = {model: [] for model in models}
    results = score_images(map(create_job, annotated), len(annotated))
    for image, result in zip(annotated, results, strict=True):
        held_out[image], is_included = result.held_out, image in shuffled_images
        for model, image_scores in result.by_model.items():
            rows.append((image, images[image].label, model, is_included, *image_scores["score"].value))
            if is_included:
                included_scores[model].append(image_scores)
        progress(f"Comparing with {people.name}", len(held_out), len(annotated))
    scores = pd.DataFrame(rows, columns=["image", "label", "model", "included", *measures])
    scores = scores.astype({"included": bool})
    if not included:
        return ImplicitResult(people, agreement, scores, pd.DataFrame(), pd.DataFrame(), {})
    bootstrap = settings.create_bootstrap(held_out[image] for image in included)
    means = {name: _estimate_means(included_scores, index, bootstrap) for index, name in enumerate(measures)}
    errors = {model: [models[model][image].relative_error for image in included] for model in models}
    # The relative error is unbounded on an image whose values are all near 0, so it is clipped to 1.
    clipped = {model: float(np.minimum(errors[model], 1).mean()) for model in models}
    noisy = {model: float(np.mean(errors[model])) for model in models if clipped[model] > MAX_RELATIVE_ERROR}
    tests = _build_comparisons(means, has_ceiling=agreement is not None and agreement.above_chance)
    is_noisy = _find_noisy_tests(tests, clipped)
    tests = tests.assign(p_checked=tests["p_checked"].mask(is_noisy, 1.0), too_rough=is_noisy)
    return ImplicitResult(people, agreement, scores, _build_summary(means), tests, noisy)


def _estimate_means(
    scores: Mapping[str, list[dict[str, Scores]]], measure_index: int, bootstrap: ImageBootstrap
) -> Means:
    return {
        model: {
            name: bootstrap.estimate_mean(
                np.array([image[name].value[measure_index] for image in by_image]),
                np.concatenate([image[name].influence[:, measure_index] for image in by_image]),
            )
            for name in by_image[0]
        }
        for model, by_image in scores.items()
    }


def _build_summary(means: Mapping[str, Means]) -> pd.DataFrame:
    rows = []
    for measure, by_model in means.items():
        for model, estimates in by_model.items():
            row: dict[str, object] = {"model": model, "measure": measure}
            for column in _SUMMARY_COLUMNS:
                row |= estimates[column].to_row(column, *MEASURES[measure].limits)
            rows.append(row)
    return pd.DataFrame(rows)


def _build_comparisons(means: Mapping[str, Means], has_ceiling: bool) -> pd.DataFrame:
    rows = []

    def add_test(measure: str, against: str, a: str, b: str, difference: Estimate, *checks: Estimate) -> None:
        """`checks[0]` is `difference` corrected for the noise in the models' values."""
        rows.append(
            {"against": against, "measure": measure, "a": a, "b": b}
            | difference.to_row("difference", -np.inf, np.inf)
            | {"p": difference.p, "p_checked": compute_checked_p(difference, checks)}
            | {"variances": [estimate.variances for estimate in (difference, *checks)]}
            | {"needs_passes": checks[0].value * difference.value < difference.value**2 / 2}
        )

    for measure, by_model in means.items():
        for (a, first), (b, second) in combinations(by_model.items(), 2):
            exact = first["exact_score"] - second["exact_score"]
            add_test(measure, MODELS, a, b, first["score"] - second["score"], exact)
        for model, mean in by_model.items():
            for column, name in ({"random": PERMUTED} | BASELINES).items():
                checks = [mean["exact_score"] - mean[column]]
                if name == SHUFFLED:
                    checks += [mean["score"] - mean["exact_shuffled"], mean["score"] - mean["equal_sizes"]]
                add_test(measure, name, model, name, mean["score"] - mean[column], *checks)
            if has_ceiling and mean["human"].n_items:
                exact = mean["exact_against_others"] - mean["human"]
                add_test(measure, PERSON, model, PERSON, mean["against_others"] - mean["human"], exact)
    return pd.DataFrame(rows)


def _find_noisy_tests(tests: pd.DataFrame, errors: Mapping[str, float]) -> pd.Series:
    """Mark the tests whose result could be caused by the models' relative `errors` alone."""
    first, second = tests["a"].map(errors), tests["b"].where(tests["against"] == MODELS).map(errors)
    # Noise cannot make a model beat a baseline that permutes the same values.
    beats_baseline = ~tests["against"].isin([MODELS, PERSON]) & is_a_closer(tests)
    is_noisy = ((first > MAX_RELATIVE_ERROR) | (second > MAX_RELATIVE_ERROR)) & ~beats_baseline
    return is_noisy | (((first - second).abs() > MAX_ERROR_DIFFERENCE) & (tests["measure"] != "tau"))
