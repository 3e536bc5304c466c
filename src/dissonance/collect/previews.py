"""Runs in which the researcher tries a task or marks gold. They hold no slot and are never analysed."""

import random
import time
from collections.abc import Sequence

from dissonance.collect.enrolment import EnrolmentRejectedError, make_trial
from dissonance.collect.orderings import compute_preview_orders
from dissonance.collect.tasks import TASKS, State, list_tasks, start_trial
from dissonance.errors import DissonanceError, format_list
from dissonance.study.database import Connection, open_transaction
from dissonance.study.directory import Study
from dissonance.study.run_queries import create_run, update_run
from dissonance.study.trial_queries import read_gold, store_trials

PREVIEW_TRIALS = 3


def start_preview(study: Study, tasks: dict[str, Sequence[str]]) -> str:
    """Create a run of `tasks`, each on its listed images or on `PREVIEW_TRIALS` random ones. Returns its id.

    The task "gold" is select on the practice images; finishing it saves the clicks as gold.
    """
    trials = []
    for task, requested_images in tasks.items():
        if ("select" if task == "gold" else task) not in list_tasks(study):
            raise DissonanceError(f"This study has no task {task!r}, only {format_list(list_tasks(study))}.")
        if unknown := set(requested_images) - study.stimuli.keys():
            raise DissonanceError(f"The study has no image {format_list(sorted(unknown))}.")
        sample_size = min(PREVIEW_TRIALS, len(study.items))
        images = list(requested_images) or random.sample(list(study.items), sample_size)
        if task == "gold":
            images = [
                image
                for image in _list_practice_images(study)
                if not requested_images or image in requested_images
            ]
            if not images:
                raise DissonanceError(
                    "There is no practice image to mark gold on. Create some with `init --practice N`."
                )
            with open_transaction(study, "read") as connection:
                gold = read_gold(connection)
            trials += [make_trial("select", image, "marking", gold.get(image, [])) for image in images]
        elif TASKS[task].uses_orderings:
            orders = compute_preview_orders(study, images)
            trials += [
                make_trial(task, image, "item", order, name) for image, (name, order) in orders.items()
            ]
        else:
            trials += [make_trial(task, image, "item", []) for image in images]
    with open_transaction(study) as connection:
        return _create_preview_run(connection, trials)


def start_recruiter_preview(connection: Connection, study: Study, task: str | None, *, admit: bool) -> str:
    """Create a preview without the secret. It has fixed images and a random ordering."""
    if task is None or task not in list_tasks(study):
        raise EnrolmentRejectedError("bad_link")
    if not admit:
        raise EnrolmentRejectedError("busy")
    images = (_list_practice_images(study) or list(study.items))[:PREVIEW_TRIALS]
    n = study.manifest.n_segments if TASKS[task].uses_orderings else 0
    return _create_preview_run(
        connection, [make_trial(task, image, "item", random.sample(range(n), n)) for image in images]
    )


def _list_practice_images(study: Study) -> list[str]:
    return [stimulus.id for stimulus in study.stimuli.values() if stimulus.role == "practice"]


def _create_preview_run(connection: Connection, trials: list[State]) -> str:
    participant = create_run(connection, "preview")
    store_trials(connection, participant, trials)
    run: State = {"total": len(trials)}
    if trials[0]["role"] == "marking":  # The researcher needs no consent form.
        run |= {
            "task": "gold",
            "status": "active",
            "state": start_trial(trials[0], time.time(), instruct=True),
        }
    update_run(connection, participant, run)
    return participant
