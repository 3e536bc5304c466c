"""Prepare a study for collection: its design, item sets and quotas, and the checks before serving."""

import random
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

import tomlkit

from dissonance.collect.assignment import compute_shortfall, count_people_needed, get_quota
from dissonance.collect.recruiters import check_recruiter
from dissonance.collect.status import compute_status, read_status
from dissonance.collect.tasks import list_tasks
from dissonance.collect.vocabulary import build_scoring, load_frozen_names, load_vocabulary
from dissonance.errors import DissonanceError, format_list
from dissonance.io.files import write_atomically
from dissonance.io.text import format_suggestions, read_text
from dissonance.study.database import Connection, write_fact
from dissonance.study.directory import Manifest, Stimulus, Study
from dissonance.study.settings import Settings
from dissonance.study.trial_queries import (
    count_slot_holders,
    list_unselected_images,
    read_closed_tasks,
    read_ordering_names,
)

MIN_CROWD_CLASSES = 10
"""The minimum for the crowd design, in which a participant sees each class once."""
LAB_TRIALS = 40


def plan_design(
    settings: Settings, manifest: Manifest, stimuli: list[Stimulus]
) -> tuple[Settings, list[Stimulus]]:
    """Fit `settings` to `stimuli`. A classify study drops the stimuli that fit in no balanced set."""
    if manifest.task == "classify":
        return _split_into_sets(settings, stimuli)
    values = settings.model_dump(exclude_unset=True)
    select, reveal = values.setdefault("select", {}), values.setdefault("reveal", {})
    if len({stimulus.label for stimulus in stimuli if stimulus.role == "item"}) < MIN_CROWD_CLASSES:
        values.setdefault("design", "lab")
    if values.get("design") == "lab":
        select.setdefault("trials", LAB_TRIALS)
        reveal.setdefault("trials", LAB_TRIALS)
    reveal.setdefault("uncover", max(1, manifest.n_segments // 2))
    return Settings.model_validate(values), stimuli


def prepare_study(study: Study) -> list[str]:
    """Freeze a new study's vocabulary. Returns lines on its design and the participants that it needs."""
    lines = []
    if study.manifest.task == "segments":
        load_frozen_names(study)
        has_few_classes = len({item.label for item in study.items.values()}) < MIN_CROWD_CLASSES
        reason = f", as there are fewer than {MIN_CROWD_CLASSES} classes" if has_few_classes else ""
        lines.append(
            f"Design: lab{reason}. "
            "Classes repeat, orderings vary within a person, and reveal takes one answer from a list."
            if study.settings.design == "lab"
            else "Design: crowd. A person does one task under one ordering, and sees a class at most once."
        )
    else:
        sets, examples = Counter(item.set for item in study.items.values()), study.settings.classify.examples
        lines.append(f"Examples of each class: {examples}. Sets: {len(sets)}, of {max(sets.values())} items.")
    return lines + [str(task) for task in read_status(study).tasks]


def check_servable(study: Study) -> None:
    """Raise if the secret, settings or stimuli would fail during a run."""
    if len(study.secret) < 16:
        raise DissonanceError(
            f"{study.path / 'secret'} has {len(study.secret)} characters; expected at least 16."
        )
    check_settings(study)
    for image in study.stimuli:
        study.files(image)


def check_settings(study: Study) -> None:
    """Raise if `study.settings` cannot be served."""
    settings = study.settings
    check_recruiter(study)
    if study.manifest.task == "segments":
        if settings.reveal.people and settings.fill in ("blur", "mean"):
            raise DissonanceError(
                f'study.toml: fill = "{settings.fill}" is computed from the hidden pixels, so reveal would '
                "leak them. Use a fixed colour, or set people = 0 under [reveal]."
            )
        load_vocabulary(study, build_scoring(study))
        tagged = {*settings.select.easy_classes, *settings.select.difficult_classes}
        if unknown := tagged - study.labels.keys():
            label = min(unknown)
            raise DissonanceError(
                f"study.toml: {label!r} in select.easy_classes or select.difficult_classes is not a "
                f"class.{format_suggestions(label, study.labels)}"
            )


def _split_into_sets(settings: Settings, stimuli: list[Stimulus]) -> tuple[Settings, list[Stimulus]]:
    classes = defaultdict(list)
    for stimulus in stimuli:
        if stimulus.role == "item":
            classes[stimulus.label].append(stimulus.id)
    if len(classes) < 2:
        raise DissonanceError(
            f"A classify study needs images of at least two classes; there are {len(classes)}."
        )
    examples, per_class = settings.classify.examples, max(1, settings.classify.set_size // len(classes))
    min_class_size = min(map(len, classes.values()))
    if (
        min_class_size < examples + per_class
        and not {"examples", "set_size"} & settings.classify.model_fields_set
    ):
        examples = min(examples, min_class_size // 2)
        per_class = min(per_class, min_class_size - examples)
        fitted: dict[str, object] = {"examples": examples, "set_size": per_class * len(classes)}
        if not examples and "instructions" not in settings.classify.model_fields_set:
            fitted["instructions"] = "You will see some pictures. Choose the class of each."
        settings = settings.model_copy(update={"classify": settings.classify.model_copy(update=fitted)})
    needed = examples + per_class
    if too_small := [f"{name!r} has {len(ids)}" for name, ids in classes.items() if len(ids) < needed]:
        raise DissonanceError(
            f"A classify study needs {needed} images of each class ({examples} examples, and "
            f"{per_class} for a set of items), but {format_list(too_small)}."
        )
    sets = (min_class_size - examples) // per_class
    roles: dict[str, dict[str, object]] = {s.id: {} for s in stimuli if s.role != "item"}
    for name, ids in classes.items():
        chosen = random.Random(f"{settings.seed} {name}").sample(sorted(ids), examples + sets * per_class)
        roles |= {image: {"role": "example"} for image in chosen[:examples]}
        roles |= {image: {"set": i // per_class + 1} for i, image in enumerate(chosen[examples:])}
    return settings, [s.model_copy(update=roles[s.id]) for s in stimuli if s.id in roles]


@dataclass(frozen=True)
class QuotaPlan:
    quotas: dict[str, int]
    """Each task's `people`."""
    newcomer_count: int
    """The number of new participants that fill them."""


def fit_quotas(connection: Connection, study: Study, people: int) -> QuotaPlan:
    """Increment the tasks' quotas in turn from 1, while `people` new participants can fill them all.

    Leased slots count as filled.
    """
    tasks = {task.task: task for task in compute_status(connection, study, "real").tasks if not task.closed}
    is_complete = {"select", "reveal"} <= tasks.keys() and not tasks["select"].people_needed
    if is_complete or read_ordering_names(connection, "real"):
        tasks.pop("select", None)  # New participants are assigned to reveal.
    slots = {
        name: (count_slot_holders(connection, "real", name, time.time()), task.orderings or [""])
        for name, task in tasks.items()
    }
    if not slots:
        raise DissonanceError(
            f"There is no quota to plan: every task of {study.path} is closed or has people = 0."
        )

    def count_needed(quotas: dict[str, int]) -> int:
        return sum(
            count_people_needed(study, task, compute_shortfall(study, n, *slots[task]))
            for task, n in quotas.items()
        )

    quotas = dict.fromkeys(slots, 1)
    is_crowd = study.manifest.task == "segments" and study.settings.design == "crowd"
    if (minimum := count_needed(quotas)) > people:
        alternative = ', or set design = "lab" in study.toml' if is_crowd else ""
        raise DissonanceError(
            f"--people {people} is below the {minimum} needed for one response in each slot. Use fewer "
            f"images or models{alternative}."
        )
    while fitting := [task for task, n in quotas.items() if count_needed(quotas | {task: n + 1}) <= people]:
        quotas[min(fitting, key=quotas.__getitem__)] += 1
    if not count_needed(quotas):  # `people` cannot fill another round; open a partial one anyway.
        quotas[list(quotas)[-1]] += 1
    return QuotaPlan(quotas, count_needed(quotas))


def write_quotas(study: Study, quotas: dict[str, int]) -> None:
    """Write `quotas` to `study.toml`, preserving the rest of the file."""
    document = tomlkit.parse(read_text(study.path / "study.toml"))
    for task, people in quotas.items():
        document.setdefault(task, {})["people"] = people
    write_atomically(study.path / "study.toml", tomlkit.dumps(document))


def set_task_closed(connection: Connection, study: Study, task: str, *, closed: bool = True) -> None:
    """Stop or resume enrolment for `task`. Active runs can still finish."""
    if task not in list_tasks(study):
        raise DissonanceError(f"This study has no task {task!r}, only {format_list(list_tasks(study))}.")
    before_reveal = (
        task == "select" and get_quota(study, "reveal") and not read_ordering_names(connection, "real")
    )
    if closed and before_reveal and (missing_images := list_unselected_images(connection, study, "real")):
        raise DissonanceError(
            f"Select cannot close: reveal needs a selection for every image, and {len(missing_images)} of "
            f"{len(study.items)} have none."
        )
    before = set(read_closed_tasks(connection, "real"))
    write_fact(connection, "closed", sorted(before | {task} if closed else before - {task}))
