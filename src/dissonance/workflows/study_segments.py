"""Read a study into the inputs of the segments lens, and run its analyses."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from dissonance.collect.orderings import (
    count_removed_selectors,
    find_outdated_orderings,
    read_model_recognitions,
)
from dissonance.collect.responses import read_recognitions, read_selections
from dissonance.errors import DissonanceError
from dissonance.io.explanations import ExplainedModel, StoredExplanation
from dissonance.lenses.segments.analysis.fills import Fills, compare_fills
from dissonance.lenses.segments.analysis.inputs import (
    Attribution,
    Images,
    ModelResults,
    People,
    Rankings,
    SegmentedImage,
    SegmentSettings,
    Unranked,
    convert_ranking,
)
from dissonance.lenses.segments.analysis.lens import (
    Further,
    Player,
    Segments,
    analyse_segments,
    compare_player,
)
from dissonance.lenses.segments.analysis.model_reveals import ModelReveals, analyse_model_reveals
from dissonance.lenses.segments.analysis.reasons import Decision, Reasons, analyse_reasons
from dissonance.lenses.segments.measures import Geometry
from dissonance.progress import Progress, ignore_progress
from dissonance.stats.accuracy import compute_wilson_interval, detect_swapped_labels
from dissonance.study.database import open_transaction
from dissonance.study.directory import Study
from dissonance.study.explanations import (
    ANSWERS,
    format_fill,
    list_other_fills,
    read_models,
    read_results,
    with_fill,
)
from dissonance.study.imported import read_evidence, read_maps
from dissonance.study.trial_queries import get_reported_mode


def analyse_study_segments(study: Study, progress: Progress = ignore_progress) -> Segments:
    models, analysis = _read_model_results(study), study.settings.analysis
    settings = SegmentSettings(
        seed=study.settings.seed,
        fill=study.settings.fill,
        **analysis.model_dump(exclude={"include_misclassified"}),
    )
    images = {
        image: SegmentedImage(
            Geometry.from_segments(study.segments(image)),
            item.label,
            image not in models.misclassified,
            item.labelled_by,
        )
        for image, item in study.items.items()
    }
    correctness = {model: _get_correctness(study, results) for model, results in models.results.items()}
    lens = analyse_segments(
        images,
        models,
        _read_sources(study, images),
        settings,
        # Images that were filtered by a model's correctness would bias a comparison of accuracy.
        correctness=None if study.manifest.filtered_by else correctness,
        recognitions=read_recognitions(study),
        progress=progress,
    )
    warnings = {
        model: check_predictions(study, models.runs[model], results)
        for model, results in models.results.items()
    }
    values = {
        model: {image: attribution.values for image, attribution in by_image.items()}
        for model, by_image in models.attributions.items()
    }
    return replace(
        lens,
        accuracy=_build_accuracy_table(study, models),
        model_warnings={model: text for model, text in warnings.items() if text},
        outdated_models=find_outdated_orderings(study, values),
        excluded_in_ordering_count=count_removed_selectors(study),
    )


def analyse_further(study: Study, lens: Segments) -> Further:
    return Further(
        _analyse_reasons(study, lens),
        _analyse_model_reveals(study, lens),
        _compare_fills(study, lens),
        format_fill(study.settings.fill),
    )


def analyse_player(study: Study, lens: Segments, participant: str) -> Player:
    """Compare the preview run of `participant` with the study's models and people."""
    clicks = read_selections(study, preview=participant).sort_values("rank").groupby("image")["segment"]
    attributions = {
        str(image): Attribution(
            convert_ranking(ranking.tolist(), study.manifest.n_segments, lens.settings.prior)
        )
        for image, ranking in clicks
    }
    if not attributions or not lens.implicit or not lens.explicit:
        raise DissonanceError(
            f"The preview run {participant!r} is unfinished, or the study has no responses to compare."
        )
    guesses = read_recognitions(study, preview=participant).set_index("image")["segments"]
    medians = lens.explicit.cells.pivot(index="image", columns="ordering", values="median")
    return compare_player(lens, attributions, guesses, medians)


def _read_model_results(study: Study) -> ModelResults:
    stored = read_models(study)
    attributions = {
        model: {
            image: Attribution.from_stored(stored.results[model][image])
            if model in stored.results
            else Attribution(values, pixel_map=True)
            for image, values in by_image.items()
        }
        for model, by_image in stored.values.items()
    }
    misclassified = {
        image
        for results in stored.results.values()
        for image, is_correct in _get_correctness(study, results).items()
        if not is_correct and not study.settings.analysis.include_misclassified
    }
    return ModelResults(attributions, stored.runs, stored.results, misclassified)


def _read_sources(study: Study, images: Images) -> list[People]:
    """Read clicks, unranked evidence, pooled maps and masks. Real people replace simulated ones."""
    sources = []
    selections = read_selections(study).sort_values(["image", "participant", "rank"])
    if len(selections):
        rankings: Rankings = {}
        for image, person, segment in selections[["image", "participant", "segment"]].itertuples(index=False):
            rankings.setdefault(image, {}).setdefault(person, []).append(int(segment))
        prior, simulated = study.settings.analysis.prior, bool(selections["simulated"].any())
        sources.append(People.from_clicks("selections", rankings, images, prior, simulated))
    with open_transaction(study, "read") as connection:
        simulated = get_reported_mode(connection) == "simulated"
    evidence = read_evidence(study)
    evidence = evidence[(evidence["simulated"] == simulated) & evidence["image"].isin(list(images))]
    for (name, kind), rows in evidence.groupby(["source", "kind"]):
        unranked: Unranked = {}
        for image, person, values in rows[["image", "participant", "per_pixel"]].itertuples(index=False):
            unranked.setdefault(image, {})[person] = values
        sources.append(People.from_unranked(name, kind, unranked, simulated))
    maps = read_maps(study).set_index("image")
    for name, rows in maps[(maps["kind"] == "human") & (maps["simulated"] == simulated)].groupby("source"):
        sources.append(People.from_maps(str(name), rows["mass"].to_dict(), images, simulated))
    for name, rows in maps[maps["kind"] == "mask"].groupby("source"):
        sources.append(People.from_masks(str(name), rows["mass"].to_dict()))
    return sources


def _get_correctness(study: Study, results: Mapping[str, StoredExplanation]) -> dict[str, bool]:
    """Return whether each prediction is correct, except on model-labelled images."""
    return {image: result.correct for image, result in results.items() if not study.items[image].labelled_by}


def check_predictions(study: Study, run: ExplainedModel, results: Mapping[str, StoredExplanation]) -> str:
    """Return a warning if the predictions suggest that the model's description is wrong, or else ""."""
    correctness = _get_correctness(study, results)
    if len(correctness) < 8:
        return ""
    labels = np.array([study.items[image].label for image in correctness])
    predictions = [run.labels.get(results[image].prediction, "") for image in correctness]
    if swaps := detect_swapped_labels(labels, np.array(predictions)):
        examples = ", ".join(f"{label} “{other}”" for label, other in list(swaps.items())[:4])
        return f"{run.model} mostly calls {examples}. Its classes may be listed in the wrong order."
    correct_count, total, class_count = sum(correctness.values()), len(correctness), len(set(labels))
    result = f"{run.model} is right on {correct_count} of {total} images"
    advice = "Check its classes, input_size, mean and std against how it was trained."
    # Chance is below 1 / class_count for a model that also predicts classes outside the study.
    if correct_count <= (total / class_count if all(predictions) and class_count > 1 else 0):
        return f"{result}, no better than a guess. {advice}"
    _, high = compute_wilson_interval(np.array(correct_count), np.array(total))
    if run.accuracy and high < run.accuracy - 0.1:
        return f"{result}, far under its stated accuracy. {advice}"
    return ""


def _build_accuracy_table(study: Study, models: ModelResults) -> pd.DataFrame:
    """Take top-1 accuracy from each model's description, or else from the unfiltered labelled images."""
    rows = []
    for model, results in models.results.items():
        correctness = _get_correctness(study, results)
        count, total = sum(correctness.values()), len(correctness)
        if study.manifest.filtered_by:
            count, total = study.manifest.filtered_by.get(model, (0, 0))
        if (stated := models.runs[model].accuracy) is not None:
            rows.append((model, stated, np.nan, np.nan, "its description"))
        elif total and correctness:
            low, high = compute_wilson_interval(np.array(count), np.array(total))
            rows.append((model, count / total, float(low), float(high), f"{total:,} of the study's photos"))
    return pd.DataFrame(rows, columns=["model", "top_1", "top_1_low", "top_1_high", "source"])


def _analyse_reasons(study: Study, lens: Segments) -> Reasons | None:
    """Compare with the main source. Model-labelled images have no ground truth, and are excluded."""
    if not lens.implicit:
        return None
    people, agreement, decisions = lens.implicit[0].people, lens.implicit[0].agreement, {}
    for model, results in lens.models.results.items():
        stored_answers = read_results(study, lens.models.runs[model], ANSWERS)
        answers = {image: Attribution.from_stored(result) for image, result in stored_answers.items()}
        by_image = {
            image: Decision(
                result.prediction,
                result.correct,
                Attribution.from_stored(result),
                None if result.correct else answers.get(image),
            )
            for image, result in sorted(results.items())
            if image in people.targets and not study.items[image].labelled_by
        }
        if by_image:
            decisions[model] = by_image
    # Agreement is undefined for masks, pooled maps and a single person, so it is assumed.
    people_agree = not agreement or not agreement.score.n_items or agreement.above_chance
    return analyse_reasons(lens.images, decisions, people, people_agree, lens.settings) if decisions else None


def _analyse_model_reveals(study: Study, lens: Segments) -> ModelReveals | None:
    """Add the visible share of each image's area, since some orderings start with larger segments."""
    recognitions, shares = read_model_recognitions(study), []
    if recognitions.trials.empty:
        return None
    for ordering, image, count in recognitions.trials[["ordering", "image", "segments"]].itertuples(
        index=False
    ):
        visible = recognitions.orders[ordering][image][: None if pd.isna(count) else count]
        areas = lens.images[image].geometry.areas
        shares.append(areas[visible].sum() / areas.sum())
    trials = recognitions.trials.assign(area=np.array(shares))
    reveals = analyse_model_reveals(trials, study.manifest.n_segments, lens.settings)
    return replace(reveals, pending_orderings=recognitions.waiting)


def _compare_fills(study: Study, lens: Segments) -> Fills | None:
    """Compare the models that are complete under each fill, with the study's own fill first."""
    others = {
        format_fill(fill): _read_model_results(with_fill(study, fill)) for fill in list_other_fills(study)
    }
    if not others:
        return None
    by_fill, excluded = {}, set()
    for fill, models in ({format_fill(study.settings.fill): lens.models} | others).items():
        excluded |= models.misclassified
        incomplete = {model for model, results in models.results.items() if len(results) < len(study.items)}
        if models.results.keys() - incomplete:
            by_fill[fill] = {
                model: by_image for model, by_image in models.attributions.items() if model not in incomplete
            }
    images = {name: replace(image, included=name not in excluded) for name, image in lens.images.items()}
    sources = [result.people for result in lens.implicit]
    return compare_fills(images, by_fill, sources, lens.settings, lens.choice.pairs["p"].tolist())
