"""Take models through each data set's protocol, and compare them with those of a previous scorecard."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dissonance.errors import DissonanceError, format_list
from dissonance.io.class_groups import ClassMapping, LabelGroups, get_member_names
from dissonance.progress import Progress
from dissonance.scorecards.outputs import Outputs
from dissonance.scorecards.protocol import (
    FITTED_HEAD,
    Analysis,
    Dataset,
    NotApplicableError,
    PreparedModel,
    RunOptions,
)
from dissonance.scorecards.published import require_intact
from dissonance.scorecards.ranking import Rankings, Subjects, rank_subjects, read_known_values
from dissonance.scorecards.registry import download_datasets
from dissonance.stats.inference import Verdict, adjust_holm, assign_verdicts
from dissonance.stats.power import PowerEstimate
from dissonance.stats.records import Contrast, Records, Reference

if TYPE_CHECKING:
    from dissonance.models.model import Model

_CURRENT, _PREVIOUS = "now", "earlier"
"""The subjects of a paired analysis, since the two models can have the same name."""


@dataclass
class ScoringRun:
    """The results of `score_models`."""

    outputs: Outputs
    subjects: Subjects
    analyses: dict[str, Analysis] = field(default_factory=dict)
    """By the name of the report's subdirectory, which is the data set's unless it has two reports."""
    changes: list[Contrast] = field(default_factory=list)
    """Each score minus the previous scorecard's, with Holm's correction over all of them."""
    notices: list[str] = field(default_factory=list)
    label_groups: dict[str, LabelGroups] = field(default_factory=dict)
    rankings: Rankings = field(default_factory=dict)
    group_records: Records = field(default_factory=Records)

    @property
    def records(self) -> Records:
        records = sum((analysis.records for analysis in self.analyses.values()), self.group_records)
        names = [
            name + suffix
            for subject, members in self.subjects.members.items()
            for name in (subject, *members)
            for suffix in ("", FITTED_HEAD)
        ]
        scores = sorted(records.scores, key=lambda score: names.index(score.subject))
        return replace(records, scores=tuple(scores))


def score_models(
    models: Sequence["Model"],
    subjects: Subjects,
    datasets: Sequence[Dataset],
    directory: Path | None,
    mapping: ClassMapping,
    previous: Outputs | None,
    options: RunOptions,
    progress: Progress,
    *,
    require_all: bool,
) -> ScoringRun:
    """Validate all inputs before any download. A `directory` from the user is never written to.

    Without `require_all`, a data set is skipped with a notice if it does not apply to a model, or if neither
    `directory` nor `previous` has it.
    """
    heads = [model.name for model in models if model.examples]
    outputs = Outputs(
        models=[model.name for model in models], tolerance=options.tolerance, fitted_heads=heads
    )
    run = ScoringRun(outputs, subjects)
    classes = {name for dataset in datasets for name in dataset.classes}
    if unused := [repr(name) for name in mapping if name.casefold() not in classes]:
        run.notices.append(f"These classes of the mapping are in no data set: {format_list(unused)}.")

    prepared_models = {}
    for index, model in enumerate(models):  # A zero-shot model takes minutes to encode 1,000 class names.
        progress("Matching classes", index, len(models))
        prepared_models[model.name], notices = _prepare_model(model, datasets, mapping, require_all)
        run.notices += notices
    progress("Matching classes", len(models), len(models))
    datasets = [d for d in datasets if any(d.name in prepared for prepared in prepared_models.values())]
    if directory and not require_all:
        datasets, notices = _select_present(datasets, directory, previous.datasets if previous else [])
        run.notices += notices
    names, pairs = [dataset.name for dataset in datasets], {}
    if previous:
        pairs = _pair_models(outputs, subjects, names, previous)
        outputs.segments = {name: files for name, files in previous.segments.items() if name in names}
        if new_names := format_list(name for name in names if name not in previous.datasets):
            run.notices.insert(0, f"The earlier scorecard lacks {new_names}, so no change is tested there.")
    if directory is None:
        directory = download_datasets(datasets, None, progress)
    else:
        require_intact([file for dataset in datasets for file in dataset.files], directory)

    unpaired: set[str] = set()
    for dataset in datasets:
        data, model_outputs, notices = dataset.load(directory, outputs), {}, []
        known_values, absent = read_known_values(dataset, data, directory)
        unpaired.update(absent)
        for name, by_dataset in prepared_models.items():
            if dataset.name not in by_dataset:
                continue
            report_progress = partial(progress, f"{name}: {dataset.name}")
            model_outputs[name], messages = dataset.infer(
                data, by_dataset[dataset.name], options, report_progress
            )
            notices += messages
        getattr(outputs, dataset.output_field)[dataset.name] = model_outputs
        # Fitted heads have their own analysis, so that they are never ranked among classifiers.
        groups: dict[bool, dict[str, object]] = {}
        for name, output in model_outputs.items():
            subject = _format_subject(name, dataset, outputs)
            groups.setdefault(subject != name, {})[subject] = output
        for has_head, group in sorted(groups.items()):
            key = f"{dataset.name}-fitted-head" if has_head and len(groups) > 1 else dataset.name
            analysis = run.analyses[key] = dataset.analyse(data, group, options, notices)
            rivals, suffix = ({}, FITTED_HEAD) if has_head else (known_values, "")
            rankings, records = rank_subjects(dataset, data, analysis, rivals, subjects, suffix)
            run.rankings |= {} if has_head else rankings
            run.group_records += records
        run.notices += [f"On {dataset.name}, {notice}" for notice in notices]
        if previous and (stored := getattr(previous, dataset.output_field).get(dataset.name)):
            # A separate analysis keeps the previous model out of the data set's report and corrections.
            for name, output in model_outputs.items():
                if name not in pairs:
                    continue
                if pairs[name] not in stored:
                    run.notices.append(f"The earlier scorecard lacks {pairs[name]} on {dataset.name}.")
                    continue
                records = dataset.analyse(
                    data, {_CURRENT: output, _PREVIOUS: stored[pairs[name]]}, options
                ).records
                run.changes += _read_changes(
                    records,
                    _format_subject(name, dataset, outputs),
                    _format_subject(pairs[name], dataset, previous),
                )

    if previous and not run.changes:
        raise DissonanceError("No model shares a data set with its counterpart in `against`.")
    run.changes = _correct_changes(run.changes)
    if unpaired:
        run.notices.append(
            f"The copy of the data lacks the answers of {len(unpaired)} published models, so tests against "
            "them are unpaired, and ranks are wider. Complete it with "
            "`dissonance scorecard --download-only --data DIR`."
        )
    run.notices += _merge_model_notices(
        prepared.model for by_dataset in prepared_models.values() for prepared in by_dataset.values()
    )
    for name, by_dataset in prepared_models.items():
        run.label_groups[name] = {}
        for prepared in by_dataset.values():
            if prepared.groups:
                run.label_groups[name] |= get_member_names(prepared.groups, prepared.model.classes)
    return run


def _merge_model_notices(models: Iterable["Model"]) -> list[str]:
    """Merge the notices that differ only in the model's name, as those of a run's checkpoints do."""
    names: dict[str, dict[str, None]] = {}
    for model in models:
        for notice in model.notices:
            text = notice.removeprefix(f"For {model.name}, ")
            names.setdefault(text, {}).update({} if text == notice else {model.name: None})
    return [f"For {format_list(group)}, {text}" if group else text for text, group in names.items()]


def _format_subject(name: str, dataset: Dataset, outputs: Outputs) -> str:
    return name + FITTED_HEAD if dataset.uses_classes and name in outputs.fitted_heads else name


def _prepare_model(
    model: "Model", datasets: Sequence[Dataset], mapping: ClassMapping, require_all: bool
) -> tuple[Mapping[str, PreparedModel], list[str]]:
    """Return `model` as prepared for each data set that applies, and notices on the others."""
    prepared, errors = {}, []
    skipped: dict[str, list[str]] = {}
    for dataset in datasets:
        try:
            prepared[dataset.name] = dataset.prepare_model(model, mapping)
        except DissonanceError as error:
            if isinstance(error, NotApplicableError) and not require_all:
                skipped.setdefault(str(error), []).append(dataset.name)
            else:
                errors.append(f"{model.name} cannot be scored on {dataset.name}. {error}")
    if errors:
        flags = " ".join(f"--only {name}" for name in prepared)
        raise DissonanceError(errors[0] + (flags and f" To score it where it can be, add {flags}."))
    return prepared, [
        f"{model.name} is not scored on {format_list(names)}. {reason}" for reason, names in skipped.items()
    ]


def _select_present(
    datasets: Sequence[Dataset], directory: Path, required_names: Sequence[str]
) -> tuple[Sequence[Dataset], list[str]]:
    """Drop the data sets of which `directory` has no file, unless none would remain."""
    absent = [
        dataset.name
        for dataset in datasets
        if dataset.name not in required_names and not any(map(Path.exists, dataset.list_paths(directory)))
    ]
    if len(absent) in (0, len(datasets)):
        return datasets, []
    return [dataset for dataset in datasets if dataset.name not in absent], [
        f"The copy of the data lacks {format_list(absent)}, so no model is scored there. Complete it with "
        "`dissonance scorecard --download-only --data DIR`."
    ]


def _pair_models(
    outputs: Outputs, subjects: Subjects, dataset_names: Sequence[str], previous: Outputs
) -> dict[str, str]:
    """Map each model to the only model of `previous`, or else to the one with the same name.

    A run's earlier steps are omitted, since a fall there says nothing about its result.
    """
    models = [model for subject in subjects.ranked for model in subjects.members[subject]]
    if set(dataset_names).isdisjoint(previous.datasets):
        raise DissonanceError(
            f"The scorecard in `against` has {format_list(previous.datasets)}, and so no data set in common "
            f"with {format_list(dataset_names)}."
        )
    if previous.tolerance != outputs.tolerance and previous.explanations.keys() & dataset_names:
        raise DissonanceError(
            f"tolerance={outputs.tolerance} differs from the {previous.tolerance} of the scorecard in "
            f"`against`. Pass tolerance={previous.tolerance}."
        )
    if len(previous.models) == 1:
        return dict.fromkeys(models, previous.models[0])
    if unpaired := [model for model in models if model not in previous.models]:
        raise DissonanceError(
            f"The scorecard in `against` has {format_list(previous.models)}, and none is named "
            f"{unpaired[0]!r}. Give the model one of those names, or use a scorecard of one model."
        )
    return {model: model for model in models}


def _read_changes(records: Records, name: str, previous_name: str) -> Iterator[Contrast]:
    for score in records.select(subject=_CURRENT).scores:
        for contrast in records.list_contrasts(Reference.MODEL, score):
            yield replace(contrast, subject=name, reference=previous_name)


def _correct_changes(changes: Sequence[Contrast]) -> list[Contrast]:
    """Correct over all `changes`. The lenses' power estimates assume other corrections, so drop them."""
    p_values = adjust_holm(np.array([change.p for change in changes]))
    verdicts = assign_verdicts(np.array([change.difference.value for change in changes]), p_values)
    return [
        replace(change, p_holm=p_holm, verdict=Verdict(verdict), power=PowerEstimate())
        for change, p_holm, verdict in zip(changes, p_values, verdicts, strict=True)
    ]
