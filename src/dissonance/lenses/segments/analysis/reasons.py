"""Where a model looks when its prediction is correct, and when it is wrong."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from dissonance.lenses.segments.analysis.inputs import Attribution, HeldOut, Images, People, SegmentSettings
from dissonance.lenses.segments.analysis.scoring import Scores, build_maps, score_model
from dissonance.lenses.segments.analysis.verdicts import MAX_RELATIVE_ERROR, compute_checked_p, read_contrast
from dissonance.lenses.segments.measures import Scorer, assign_shuffled_images, compute_weighted_tau
from dissonance.stats.bootstrap import Estimate, compute_influences
from dissonance.stats.inference import HIGHER, UNDECIDED, adjust_holm, assign_verdicts, create_rng
from dissonance.stats.power import compute_power_columns
from dissonance.stats.records import Contrast, Interval, Records, Reference, Score

ALL, RIGHT, WRONG_ANSWER, WRONG_LABEL = "all", "right", "wrong, its answer", "wrong, the label"
"""Values of the column `group`: a subset of images, and the explained class. `ALL` explains the answer."""
WRONG_BUT_THERE, RIGHT_BUT_ELSEWHERE = "wrong, looked there", "right, looked elsewhere"
"""Values of the column `case`."""
TAU_BY_OUTCOME = "tau_by_outcome"
"""The measure of `Reasons.records`."""
MIN_IMAGE_COUNT = 3
"""A smaller group has no interval and no test."""
DENSITY_RATIO = 2
"""A case requires this ratio between the value per pixel on people's set and off it."""

_TAU_INDEX, _SHARE_INDEX = 0, 1
_MEAN_NAMES = ("score", "shuffled", "exact_score", "exact_shuffled", "equal_sizes")


@dataclass(frozen=True)
class Decision:
    """A model's prediction on one image, with its explanations."""

    prediction: str
    correct: bool
    label: Attribution
    wrong_answer: Attribution | None = None
    """None if the prediction is correct, or has not been explained."""

    @property
    def answer(self) -> Attribution | None:
        return self.label if self.correct else self.wrong_answer


Decisions = Mapping[str, Mapping[str, Decision]]
"""By model and image."""


@dataclass(frozen=True)
class Reasons:
    people: People
    people_agree: bool
    """False if their agreement is not significantly above chance. No image is then a case."""
    decisions: Decisions
    by_image: pd.DataFrame
    """For each model and image: τ of the label and the answer, the answer's `share` on people's set, the
    set's `area`, and its `case`."""
    groups: pd.DataFrame
    """For each model and group: τ, chance, and the `verdict` on their difference."""
    differences: pd.DataFrame
    """For each model and group of wrong images: τ on correct images minus τ on those, and the `verdict`."""

    @cached_property
    def records(self) -> Records:
        """Each model's τ and its test against chance. The data set is the group."""
        return Records.from_iterable(self._read_records())

    def _read_records(self) -> Iterator[Score | Contrast]:
        for row in self.groups.to_dict("records"):
            yield Score(
                measure=TAU_BY_OUTCOME,
                subject=row["model"],
                dataset=row["group"],
                estimate=Interval.from_row(row, "tau"),
                item_count=row["images"],
                chance=row["shuffled"],
            )
            yield read_contrast(row | {"a": row["model"]}, TAU_BY_OUTCOME, row["group"], Reference.CHANCE)

    def select_cases(self, case: str, model: str) -> pd.DataFrame:
        """Select rows of `by_image`, in descending order of |`share` − `area`|."""
        rows = self.by_image[(self.by_image["case"] == case) & (self.by_image["model"] == model)]
        excess = (rows["share"] - rows["area"]).abs()
        return rows.loc[excess.sort_values(ascending=False, kind="stable").index]


@dataclass(frozen=True)
class _ExplanationScores:
    scores: dict[str, Scores]
    influence: np.ndarray
    """Each person's influence on τ."""
    relative_error: float


_Group = Mapping[str, _ExplanationScores]
"""By image."""


def analyse_reasons(
    images: Images, decisions: Decisions, people: People, people_agree: bool, settings: SegmentSettings
) -> Reasons:
    """Analyse each model on its own images, all of which must be in `people.targets`."""
    held_out = {image: people.build_held_out(image) for image in set().union(*decisions.values())}
    rows, group_rows, difference_rows = [], [], []
    for model, by_image in decisions.items():
        labels, answers = _score_decisions(images, by_image, people, held_out, settings.seed)
        for image, decision in by_image.items():
            areas = images[image].geometry.areas
            rows.append(
                {"model": model, "image": image, "label": images[image].label}
                | {"prediction": decision.prediction, "correct": decision.correct}
                | _build_image_row(labels[image], answers.get(image))
                | {"area": people.targets[image].in_set @ areas / areas.sum()}
            )
        groups = {
            ALL: answers,
            RIGHT: {image: scores for image, scores in labels.items() if by_image[image].correct},
            WRONG_ANSWER: {image: scores for image, scores in answers.items() if not by_image[image].correct},
            WRONG_LABEL: {image: scores for image, scores in labels.items() if not by_image[image].correct},
        }
        means = _estimate_means(
            groups, {image: list(held_out[image]) for image in sorted(by_image)}, settings
        )
        group_rows += [{"model": model, "group": name} | _test_against_chance(means[name]) for name in means]
        difference_rows += [
            {"model": model, "group": name}
            | _compare_groups(means[RIGHT], means[name], _is_noisy(groups[RIGHT]) or _is_noisy(groups[name]))
            for name in (WRONG_ANSWER, WRONG_LABEL)
            if RIGHT in means and name in means
        ]
    table, tests = pd.DataFrame(rows), _correct_tests(group_rows)
    above_chance = tests.loc[(tests["verdict"] == HIGHER) & (tests["group"] != WRONG_LABEL), "model"]
    table["case"] = _classify_cases(table, set(above_chance)) if people_agree else ""
    return Reasons(people, people_agree, decisions, table, tests, _correct_tests(difference_rows))


def _score_decisions(
    images: Images,
    decisions: Mapping[str, Decision],
    people: People,
    held_out: Mapping[str, Mapping[str, HeldOut]],
    seed: int,
) -> tuple[_Group, _Group]:
    """Score the explanations of the labels and of the answers. Chance is the labels' maps of other images."""
    shuffled_images = assign_shuffled_images(list(decisions), seed)

    def score_explanation(image: str, attribution: Attribution) -> _ExplanationScores:
        target, rng, others = people.targets[image], create_rng(seed, image), shuffled_images[image]
        attributions = {other: decisions[other].label for other in others} | {image: attribution}
        maps = build_maps(image, others, attributions, images, target.per_pixel, rng)
        scorer = Scorer(images[image].geometry, maps.per_pixel, ("tau", "on_set"))
        influence = np.empty(0)
        if jackknife := [person.others.distribution for person in held_out[image].values()]:
            influence = compute_influences(compute_weighted_tau(maps.model, np.array(jackknife)))
        scores = score_model(maps, target, [], scorer, rng)
        return _ExplanationScores(scores, influence, attribution.relative_error)

    labels = {image: score_explanation(image, decision.label) for image, decision in decisions.items()}
    answers = {
        image: labels[image] if decision.correct else score_explanation(image, decision.answer)
        for image, decision in decisions.items()
        if decision.answer
    }
    return labels, answers


def _build_image_row(label: _ExplanationScores, answer: _ExplanationScores | None) -> dict[str, float]:
    return {
        "tau_label": label.scores["score"].value[_TAU_INDEX],
        "tau_answer": answer.scores["score"].value[_TAU_INDEX] if answer else np.nan,
        "shuffled": label.scores["shuffled"].value[_TAU_INDEX],
        "relative_error": answer.relative_error if answer else np.nan,
        "share": answer.scores["score"].value[_SHARE_INDEX] if answer else np.nan,
    }


def _estimate_means(
    groups: Mapping[str, _Group], people_by_image: Mapping[str, list[str]], settings: SegmentSettings
) -> dict[str, dict[str, Estimate]]:
    """Estimate each non-empty group's mean τ under each of `_MEAN_NAMES`."""
    bootstrap = settings.create_bootstrap(people_by_image.values())

    def estimate_mean(group: _Group, name: str) -> Estimate:
        taus = [
            group[image].scores[name].value[_TAU_INDEX] if image in group else np.nan
            for image in people_by_image
        ]
        influence = [
            group[image].influence if image in group else np.zeros(len(people))
            for image, people in people_by_image.items()
        ]
        is_model_score = name in ("score", "exact_score")
        return bootstrap.estimate_mean(np.array(taus), np.concatenate(influence) if is_model_score else None)

    return {
        key: {name: estimate_mean(group, name) for name in _MEAN_NAMES}
        for key, group in groups.items()
        if group
    }


def _is_noisy(group: _Group) -> bool:
    return bool(np.mean([min(scores.relative_error, 1) for scores in group.values()]) > MAX_RELATIVE_ERROR)


def _test_against_chance(means: Mapping[str, Estimate]) -> dict[str, object]:
    score, chance = means["score"], means["shuffled"]
    checks = [means["exact_score"] - chance, score - means["exact_shuffled"], score - means["equal_sizes"]]
    row = {"images": score.n_items, **_to_row(score, "tau", 1), **_to_row(chance, "shuffled", 1)}
    return row | _test_difference(score - chance, checks, is_noisy=False)


def _compare_groups(
    right: Mapping[str, Estimate], wrong: Mapping[str, Estimate], is_noisy: bool
) -> dict[str, object]:
    """The checks control for differences between the groups in segment layout and in noise."""
    difference = right["score"] - wrong["score"]
    checks = [
        difference - (right["shuffled"] - wrong["shuffled"]),
        right["exact_score"] - wrong["exact_score"],
    ]
    sizes = {"right": right["score"].n_items, "wrong": wrong["score"].n_items, "too_rough": is_noisy}
    return sizes | _test_difference(difference, checks, is_noisy)


def _test_difference(difference: Estimate, checks: list[Estimate], is_noisy: bool) -> dict[str, object]:
    is_testable = not is_noisy and difference.n_items >= MIN_IMAGE_COUNT
    return {
        **_to_row(difference, "difference", 2),
        "p": compute_checked_p(difference, checks) if is_testable else np.nan,
        "variances": [estimate.variances for estimate in (difference, *checks)],
    }


def _to_row(mean: Estimate, column: str, limit: float) -> dict[str, float]:
    row = mean.to_row(column, -limit, limit)
    return row if mean.n_items >= MIN_IMAGE_COUNT else dict.fromkeys(row, np.nan) | {column: mean.value}


def _correct_tests(rows: list[dict[str, object]]) -> pd.DataFrame:
    """Correct `rows` as one family over all models."""
    if not rows:
        return pd.DataFrame(columns=["model", "group", "verdict"])
    tests = pd.DataFrame(rows)
    tests["p_holm"] = adjust_holm(tests["p"].to_numpy())
    tests["verdict"] = assign_verdicts(tests["difference"].to_numpy(), tests["p_holm"].to_numpy())
    is_undecided = (tests["verdict"] == UNDECIDED) & tests["p"].notna()
    return tests.join(compute_power_columns(tests.pop("variances"), is_undecided))


def _classify_cases(rows: pd.DataFrame, above_chance: set[str]) -> np.ndarray:
    """Classify by the share of positive value on people's set, which is more sensitive to shortcuts than τ.

    Values also fall on the set by chance, so `WRONG_BUT_THERE` requires a model in `above_chance`.
    """
    share, area, is_precise = rows["share"], rows["area"], rows["relative_error"] <= MAX_RELATIVE_ERROR
    on_set, off_set = share / area, (1 - share) / (1 - area).where(~np.isclose(area, 1))
    beats_chance = (rows["tau_answer"] > rows["shuffled"]) & rows["model"].isin(above_chance)
    is_on_set = (on_set >= DENSITY_RATIO * off_set) & beats_chance
    has_margin = (off_set >= DENSITY_RATIO * on_set) | (rows["tau_answer"] < 0)
    is_off_set = (share < 0.5) & (off_set > on_set) & has_margin
    return np.select(
        [is_precise & is_on_set & ~rows["correct"], is_precise & is_off_set & rows["correct"]],
        [WRONG_BUT_THERE, RIGHT_BUT_ELSEWHERE],
        "",
    )
