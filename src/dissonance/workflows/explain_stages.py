"""The stages of explaining one model in a study. Each computes and stores only the missing results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Self

import numpy as np
from numpy.linalg import norm

from dissonance.collect.orderings import Orders
from dissonance.inference import (
    AttributionJob,
    AttributionOptions,
    Executor,
    LazyImage,
    RevealJob,
    compute_attributions,
    compute_reveal_curves,
)
from dissonance.io.explanations import ExplainedModel, StoredExplanation
from dissonance.io.files import compute_digest
from dissonance.models.identity import Identity
from dissonance.models.model import Model
from dissonance.progress import Progress
from dissonance.shapley.estimate import MIN_PASSES
from dissonance.study.directory import Study
from dissonance.study.explanations import (
    ANSWERS,
    add_counts,
    format_fill,
    hash_order,
    read_counts,
    read_results,
    read_runs,
    record_fill,
    save_result,
    save_run,
    with_fill,
)
from dissonance.study.label_classes import LabelClasses
from dissonance.study.model_names import (
    list_presented_orderings,
    read_identities,
    record_identity,
    register_model_name,
    require_name_for_weights,
)
from dissonance.study.settings import StudyFill

_MAX_VERIFIED_IMAGES = 50
_RELATIVE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ModelExplainer:
    study: Study
    run: ExplainedModel
    model: Model
    classes: LabelClasses
    executor: Executor
    progress: Progress

    def count_max_passes(self, other_fills: Sequence[StudyFill], ordering_count: int) -> int:
        """Bound the passes for the missing images, excluding those that explain wrong answers."""
        study, run = self.study, self.run
        fills = dict.fromkeys([study.settings.fill, *other_fills])
        missing_counts = [len(study.items) - len(read_results(with_fill(study, fill), run)) for fill in fills]
        reveal_passes = missing_counts[0] * ordering_count * study.manifest.n_segments
        return sum(missing_counts) * (run.budget or run.max_passes) + reveal_passes

    def explain_labels(self) -> list[dict[str, object]]:
        """Explain the missing images, and return a row for every image."""
        study, run = self.study, self.run
        results = read_results(study, run)
        cached = set(results)
        record_fill(study, run.model)
        missing = [image for image in study.items if image not in cached]
        for image, result in self.compute_results(run.model, missing):
            save_result(study, run, image, result)
            # A run is saved after its first image, unless it would replace a complete run.
            if len(results) == len(cached) and not _has_complete_run(study, run.model):
                register_model_name(study, run)
                save_run(study, run)
            results[image] = result
        register_model_name(study, run)
        save_run(study, run)
        return [
            {"model": run.model, "image": image}
            | results[image].model_dump(exclude={"values", "errors"})
            | {"cached": image in cached}
            for image in study.items
        ]

    def explain_wrong_answers(self) -> None:
        study, run = self.study, self.run
        stored = read_results(study, run, ANSWERS)
        missing = [
            image
            for image, result in read_results(study, run).items()
            if not (result.correct or study.items[image].labelled_by or image in stored)
        ]
        for image, result in self.compute_results(f"{run.model}: wrong answers", missing, of_answer=True):
            save_result(study, run, image, result, ANSWERS)

    def explain_with_fill(self, fill: StudyFill) -> None:
        study, run = with_fill(self.study, fill), self.run
        record_fill(study, run.model)
        stored = read_results(study, run)
        missing = [image for image in study.items if image not in stored]
        stage = f"{run.model}: {format_fill(fill)}"
        for image, result in replace(self, study=study).compute_results(stage, missing):
            save_result(study, run, image, result)

    def run_reveal_task(self, orderings: Orders) -> None:
        """Store, for each image and ordering, the segment count at which the model is first correct."""
        study, run, jobs = self.study, self.run, {}
        for image, item in study.items.items():
            stored = read_counts(study, run, image)
            orders = [by_image[image] for by_image in orderings.values() if image in by_image]
            if missing := {key: order for order in orders if (key := hash_order(order)) not in stored}:
                is_correct = partial(self.classes.check_logits, item.label)
                jobs[image] = RevealJob(*self._open_stimulus(image), missing, is_correct, study.settings.fill)
        progress = partial(self.progress, f"{run.model}: reveal task")
        for image, curves in compute_reveal_curves(
            self.model, jobs, executor=self.executor, progress=progress
        ):
            add_counts(study, run, image, {key: curve.stop_count for key, curve in curves.items()})

    def compute_results(
        self, stage: str, images: Sequence[str], of_answer: bool = False
    ) -> Iterator[tuple[str, StoredExplanation]]:
        """Explain each image's label, or the model's answer if `of_answer`. Nothing is stored."""
        items, classes = self.study.items, self.classes
        jobs = {
            image: AttributionJob(
                *self._open_stimulus(image),
                partial(_get_answer_classes, classes) if of_answer else classes.members[items[image].label],
                self.study.settings.fill,
            )
            for image in images
        }
        options = AttributionOptions(
            **self.run.model_dump(include={f.name for f in fields(AttributionOptions)})
        )
        progress = partial(self.progress, stage)
        for image, result in compute_attributions(
            self.model, jobs, options, use_cache=False, executor=self.executor, progress=progress
        ):
            stored = StoredExplanation(
                values=result.values.tolist(),
                errors=result.errors.tolist(),
                relative_error=result.relative_error,
                evaluations=result.evaluations,
                capped=result.capped,
                prediction=classes.get_answer(result.prediction, result.probabilities)[0],
                correct=classes.is_right(items[image].label, result.prediction, result.probabilities),
            )
            yield image, stored

    def update_run(self, **changes: object) -> Self:
        return replace(self, run=self.run.model_copy(update=changes))

    def _open_stimulus(self, image: str) -> tuple[LazyImage, LazyImage]:
        return LazyImage(partial(self.study.image, image)), LazyImage(partial(self.study.segments, image))


def _get_answer_classes(classes: LabelClasses, top_class: int, probabilities: np.ndarray) -> list[int]:
    return classes.get_answer(top_class, probabilities)[1]


def _has_complete_run(study: Study, name: str) -> bool:
    run = read_runs(study).get(name)
    return run is not None and len(read_results(study, run)) == len(study.items)


def assign_fingerprint(explainer: ModelExplainer) -> ModelExplainer:
    """Set `explainer.run.fingerprint`, the key under which the study stores this model's results."""
    study, run, identity = explainer.study, explainer.run, explainer.model.compute_identity()
    records = [
        (Identity.model_validate_json(text), key) for text, key in read_identities(study, run.model).items()
    ]
    recorded = next((key for other, key in records if identity.matches(other)), None)
    # Results without a record of their model's identity are keyed by `weights_hash` alone.
    candidates = {identity.weights_hash} - {key for _, key in records}
    # A refactoring or a Python upgrade must not invalidate a name that participants have seen.
    if run.model in list_presented_orderings(study):
        similar = [(other, key) for other, key in records if other.weights_hash == identity.weights_hash]
        candidates |= {key for other, key in similar if identity.has_same_outputs(other)}
        # `weights_hash` covers the whole source file of a user's class, so an unrelated edit changes it.
        latest = read_runs(study).get(run.model)
        if (
            latest
            and explainer.model.network.has_user_code
            and (latest.classes, latest.groups) == (run.classes, run.groups)
            and read_results(study, latest)
            and all(identity.has_same_outputs(other) for other, key in records if key == latest.fingerprint)
        ):
            candidates.add(latest.fingerprint)
    verified = (
        key for key in sorted(candidates) if _can_reproduce_results(explainer.update_run(fingerprint=key))
    )
    explainer = explainer.update_run(fingerprint=recorded or next(verified, compute_digest(identity)))
    require_name_for_weights(study, explainer.run)
    if not recorded:
        record_identity(study, explainer.run, identity.model_dump_json())
    return explainer


def _can_reproduce_results(explainer: ModelExplainer) -> bool:
    """Return whether the model reproduces the results stored under `explainer.run.fingerprint`.

    One image is explained again in full. For the others, the prediction and the sum of the Shapley values
    are compared, because neither depends on the budget.
    """
    if explainer.model.network.module is None:  # The hash of an ONNX or vision-language model is complete.
        return True
    run, latest = explainer.run, read_runs(explainer.study).get(explainer.run.model)
    is_latest = latest is not None and latest.fingerprint == run.fingerprint
    if latest and is_latest and (latest.weights, latest.groups) == (run.weights, run.groups):
        explainer = replace(explainer, run=latest)
    stored = read_results(explainer.study, explainer.run)
    if not stored:
        return latest is None or is_latest
    first, *others = list(stored)[:: -(-len(stored) // _MAX_VERIFIED_IMAGES)]
    stage = f"{run.model}: verifying"
    results = dict(explainer.compute_results(stage, [first]))
    error = norm(np.subtract(results[first].values, stored[first].values))
    if error > 3 * norm(stored[first].errors) + _RELATIVE_TOLERANCE * norm(stored[first].values) + 1e-6:
        return False
    results.update(
        explainer.update_run(budget=MIN_PASSES, half_precision=False).compute_results(stage, others)
    )
    return all(_has_same_total(result, stored[image]) for image, result in results.items())


def _has_same_total(result: StoredExplanation, stored: StoredExplanation) -> bool:
    tolerance = _RELATIVE_TOLERANCE * norm(stored.values, 1) + 1e-4
    return (
        result.prediction == stored.prediction and abs(sum(result.values) - sum(stored.values)) <= tolerance
    )
