"""Collection progress, notes and the next step. It must not import NumPy or pandas."""

import os
import shlex
import statistics
import time
from collections import Counter
from dataclasses import dataclass

from dissonance.collect.assignment import (
    compute_shortfall,
    count_checks,
    count_people_needed,
    get_quota,
    read_open_slots,
)
from dissonance.collect.enrolment import describe_rejections
from dissonance.collect.protocol import check_protocol
from dissonance.collect.recruiters import (
    PAYING_RECRUITERS,
    PROLIFIC_MIN_HOURLY_PAY,
    describe_credit_failures,
    format_money,
)
from dissonance.collect.tasks import TASKS, list_tasks
from dissonance.errors import DissonanceError, format_list
from dissonance.study.database import Connection, open_transaction, read_fact
from dissonance.study.directory import Study
from dissonance.study.explanations import read_results, read_runs
from dissonance.study.ledger_queries import list_rewards
from dissonance.study.participant_text import ParticipantText
from dissonance.study.run_queries import (
    WITHDRAWAL_REQUESTED,
    Mode,
    list_removed_selectors,
    list_slot_holders,
    read_run_statuses,
)
from dissonance.study.trial_queries import (
    count_slot_holders,
    list_mapped_images,
    list_unselected_images,
    read_closed_tasks,
    read_gold,
    read_ordering_names,
)

OVERHEAD_SECONDS = 60
"""The estimated time for consent and instructions."""
_PLACEHOLDER_MODEL = "a model"
"""The ordering's name while no model is explained."""


@dataclass(frozen=True)
class TaskStatus:
    """How far one task has come.

    Attributes
    ----------
    task : str
        Such as "select".
    is_open : bool
        Whether it can take people now.
    closed : bool
        Whether it was ended, whatever its quota.
    orderings : list of str
        Those that reveal has, or would open with. Empty for other tasks.
    responses : int
        Valid responses, as far as they fill slots.
    target : int
        The responses that fill every slot.
    people_needed : int
        The fewest people who must still finish, those at work included.
    people_at_work : int
        People who have started, and still hold their slots.
    minutes_each : float
        A guess at the length of a run, until three people have been timed.
    hourly_pay : float or None
        At the median time of the finished runs. None without a reward, or before anyone has finished.
    currency : str
        Of `hourly_pay`, such as "USD".

    Examples
    --------
    >>> print(dn.study_status("study").tasks[0])
    Select: 0 of 40 responses. Needs 5 more people, about 5 min each, 25 min in all.
    """

    task: str
    is_open: bool
    closed: bool
    orderings: list[str]
    responses: int
    target: int
    people_needed: int
    people_at_work: int
    minutes_each: float
    hourly_pay: float | None
    currency: str

    def __str__(self) -> str:
        orderings = f" ({', '.join(self.orderings)})" if self.orderings else ""
        sentences = [f"{self.task.capitalize()}{orderings}: {self.responses:,} of {self.target:,} responses."]
        if self.people_needed:
            people, total = format_people(self.people_needed, "more "), self.people_needed * self.minutes_each
            sentences.append(
                f"Needs {people}, about {self.minutes_each:.0f} min each, {total:,.0f} min in all."
            )
            if self.people_at_work:
                sentences.append(f"That includes {self.people_at_work:,} at work now.")
            if not self.is_open:
                sentences.append("Not open yet.")
        else:
            sentences.append("Closed." if self.responses < self.target else "Complete.")
        if self.hourly_pay:
            sentences.append(f"Pay: {format_money(self.hourly_pay, self.currency)} an hour.")
        return " ".join(sentences)


@dataclass(frozen=True)
class StudyStatus:
    """How far a study's collection has come. It prints as `dissonance status` does.

    Attributes
    ----------
    tasks : list of TaskStatus
        The tasks that are not skipped, in the order in which they open.
    people : dict of str to int
        How many real people's runs have each status, such as "active" or "complete".
    simulated_people : int
        How many finished a dry run. They count nowhere else here.
    paused : bool
        Whether new people are being turned away.
    notes : list of str
        What needs the researcher's attention.
    next_step : str
        What to do now.

    Examples
    --------
    >>> [task.task for task in dn.study_status("study").tasks]
    ['select', 'reveal']
    """

    tasks: list[TaskStatus]
    people: dict[str, int]
    simulated_people: int
    paused: bool
    notes: list[str]
    next_step: str

    def __str__(self) -> str:
        people = ", ".join(f"{n:,} {state.replace('_', ' ')}" for state, n in self.people.items())
        lines = [f"People: {people or 'none yet'}.", *map(str, self.tasks)]
        if self.simulated_people:
            lines.append(f"Simulated people: {self.simulated_people:,}. They are not counted above.")
        return "\n".join([*lines, *self.notes, f"Next: {self.next_step}"])


def format_people(people: int, adjective: str = "") -> str:
    return f"{people:,} {adjective}{'person' if people == 1 else 'people'}"


def read_status(study: Study, *, served: bool = False) -> StudyStatus:
    with open_transaction(study, "read") as connection:
        return compute_status(connection, study, "real", served=served)


def get_promised_bonus(study: Study) -> int:
    """Return the bonus in cents that participants are promised: 0 without pay, or without reveal."""
    paid = (
        study.settings.recruiter.name in PAYING_RECRUITERS
        and "reveal" in list_tasks(study)
        and get_quota(study, "reveal")
    )
    return study.settings.reveal.bonus_cents if paid else 0


def compute_status(connection: Connection, study: Study, mode: Mode, *, served: bool = False) -> StudyStatus:
    tasks, notes = [], list[str]()
    for task in (task for task in list_tasks(study) if get_quota(study, task)):
        names, is_open = read_ordering_names(connection, mode) if TASKS[task].uses_orderings else [""], True
        if not names:
            selecting = bool(read_open_slots(connection, study, mode, "select", [""]))
            names, notes = _list_expected_orderings(connection, study, mode, check=not selecting)
            is_open = not selecting and not notes
        tasks.append(_compute_task_status(connection, study, mode, task, names, is_open=is_open))
    people = Counter(read_run_statuses(connection, mode).values())
    simulated = Counter(read_run_statuses(connection, "simulated").values())["complete"]
    if mode == "real":
        notes += _list_notes(connection, study, tasks)
    paused = bool(read_fact(connection, "paused"))
    step = _describe_next_step(connection, study, tasks, paused=paused, served=served)
    return StudyStatus(tasks, dict(people.most_common()), simulated, paused, notes, step)


def list_late_models(connection: Connection, study: Study) -> list[str]:
    """List the models that were added after the orderings were frozen."""
    frozen = read_ordering_names(connection, "real")
    if not frozen:
        return []
    mapped = list_mapped_images(connection)
    return sorted(set(study.settings.reveal.models or [*read_runs(study), *mapped]) - set(frozen))


def _list_notes(connection: Connection, study: Study, tasks: list[TaskStatus]) -> list[str]:
    """List what needs the researcher's attention in the real runs."""
    notes = [
        *describe_rejections(connection),
        *describe_credit_failures(connection),
        *describe_missing_checks(connection, study),
    ]
    if any(task.people_at_work for task in tasks):
        notes.append("Active people hold slots. If one has left, Exclude on the dashboard frees theirs now.")
    if late_models := list_late_models(connection, study):
        notes.append(
            f"Reveal has no ordering for {format_list(late_models)}: the orderings were already frozen. "
            "Such a model is still compared with people's selections."
        )
    if removed_selectors := list_removed_selectors(connection):
        notes.append(
            f"The human ordering was frozen with the clicks of {format_people(len(removed_selectors))} "
            f"since excluded or erased ({format_list(removed_selectors, 3)}). Their clicks remain in it, and "
            "new selections cannot change it."
        )
    rewards = list_rewards(connection)
    if withdrawn := sorted(run.participant for run in rewards if run.status == "withdrawn"):
        notes.append(
            f"{format_people(len(withdrawn))} withdrew after finishing ({format_list(withdrawn, 3)}). "
            "Their answers are deleted, and their pay, credit and earned bonuses stand."
        )
    if requests := sorted(run.participant for run in rewards if run.status == WITHDRAWAL_REQUESTED):
        notes.append(
            f"{format_people(len(requests))} withdrew after finishing, from another browser tab "
            f"({format_list(requests)}). Their answers are in no result or export. Delete them with "
            "`dissonance erase`, or press Include if the person tells you that they did not withdraw."
        )
    text = study.settings.text
    is_custom = text.consent != ParticipantText().consent
    unset_keys = sorted(ParticipantText.model_fields.keys() - text.model_fields_set)
    if is_custom and "unpaid" in unset_keys and any(task.people_needed for task in tasks):
        notes.append(
            f"People who withdraw read: “{text.unpaid}” If your consent form says otherwise or is not in "
            f"English, set these under [text] in study.toml: {format_list(unset_keys, 20)}."
        )
    recruiter = study.settings.recruiter
    if recruiter.name == "prolific" and (minimum := PROLIFIC_MIN_HOURLY_PAY.get(recruiter.currency)):
        notes += [
            f"Pay for {task.task} is under Prolific's minimum of {format_money(minimum, task.currency)} "
            "an hour."
            for task in tasks
            if task.hourly_pay and round(task.hourly_pay, 2) < minimum
        ]
    if len(wordings := read_fact(connection, "wordings") or {}) > 1:
        notes.append(
            f"People have seen {len(wordings)} versions of the wording; the export says who saw which."
        )
    return notes


def _describe_next_step(
    connection: Connection, study: Study, tasks: list[TaskStatus], *, paused: bool, served: bool
) -> str:
    try:
        check_protocol(connection, study)
    except DissonanceError as error:
        return str(error)
    quoted_path = f'"{study.path}"' if os.name == "nt" else shlex.quote(str(study.path))
    task = next((task for task in tasks if task.people_needed), None)
    if task is None:
        step = ""
        if study.settings.recruiter.name == "prolific":
            step += f"`dissonance reconcile {quoted_path} FILE` with Prolific's export of submissions, then "
        if get_promised_bonus(study):
            step += f"`dissonance bonus {quoted_path}`, "
        return f"{step}`dissonance report {quoted_path}`, and `dissonance export {quoted_path}`."
    if any(_PLACEHOLDER_MODEL in task.orderings for task in tasks):
        return f"`dissonance explain {quoted_path} --model NAME`."
    if not task.is_open:
        return f"supply what {task.task} is waiting for."
    if paused:
        return "press Resume on the dashboard. Until then, new people are told that the study is not open."
    step = f"{'' if served else f'`dissonance serve {quoted_path}`, and '}invite people to {task.task}."
    if not task.responses:
        return f"{step} If you have fewer, first run `dissonance plan {quoted_path} --people N`."
    ending = f"report {quoted_path}" if task is tasks[-1] else f"close {quoted_path} {task.task}"
    return f"{step} If no more will come, `dissonance {ending}` goes on with what there is."


def _list_expected_orderings(
    connection: Connection, study: Study, mode: Mode, *, check: bool
) -> tuple[list[str], list[str]]:
    """Return the orderings that reveal would open with, and what blocks it. `check` reads every result."""
    settings, explained = study.settings, read_runs(study)
    mapped = list_mapped_images(connection)
    covered = Counter(name for name, images in mapped.items() for image in images if image in study.items)
    models = sorted(settings.reveal.models or {*explained, *covered})
    notes = [] if models else ["Reveal needs a model. Each model adds an ordering, and so more people."]
    for name in models if check else ():
        image_count = len(read_results(study, explained[name])) if name in explained else covered[name]
        if image_count < len(study.items):
            notes.append(
                f"Reveal is waiting for {name!r}, which has {image_count} of {len(study.items)} images."
            )
    missing_count = len(list_unselected_images(connection, study, mode))
    human = bool(settings.select.people) or missing_count < len(study.items)
    if check and human and missing_count:
        notes.append(
            "Reveal is waiting for people's selections, "
            f"which {missing_count} of {len(study.items)} images lack. "
            "Import them, or collect them with select. If it is closed, reopen it."
        )
    others = {"human": human, "random": settings.reveal.random_control}
    return sorted([*(models or [_PLACEHOLDER_MODEL]), *(name for name in others if others[name])]), notes


def _compute_task_status(
    connection: Connection, study: Study, mode: Mode, task: str, names: list[str], *, is_open: bool
) -> TaskStatus:
    shortfall = compute_shortfall(
        study, get_quota(study, task), count_slot_holders(connection, mode, task), names
    )
    target = get_quota(study, task) * len(study.items) * len(names)
    closed = task in read_closed_tasks(connection, mode)
    people = count_people_needed(study, task, shortfall)
    finished_runs = [run for run in list_rewards(connection) if (run.task, run.status) == (task, "complete")]
    trials_per_run = sum(shortfall.values()) / max(people, 1)
    if len(finished_runs) >= 3:
        seconds = trials_per_run * statistics.median(run.seconds / run.total for run in finished_runs)
    else:
        seconds = OVERHEAD_SECONDS + trials_per_run * TASKS[task].estimate_seconds(study)
    pay = None
    if finished_runs:  # Each run keeps the reward that it finished under.
        reward = statistics.median(
            run.cents / 100 or study.settings.get_posting(task).reward for run in finished_runs
        )
        pay = 3600 * reward / max(1, statistics.median(run.seconds for run in finished_runs)) or None
    holders = list_slot_holders(connection, mode, task, time.time())
    return TaskStatus(
        task,
        is_open=is_open and not closed,
        closed=closed,
        orderings=[name for name in names if name],
        responses=target - sum(shortfall.values()),
        target=target,
        people_needed=0 if closed else people,
        people_at_work=sum(run.status == "active" for run in holders),
        minutes_each=max(1, seconds / 60),
        hourly_pay=pay,
        currency=study.settings.recruiter.currency,
    )


def describe_missing_checks(connection: Connection, study: Study) -> list[str]:
    """Return notes if gold is marked but runs have fewer than `select.checks` checks."""
    select, marked = study.settings.select, len(read_gold(connection))
    checks = count_checks(study, marked)
    if not marked or not select.people or checks == select.checks:
        return []
    if checks == marked:
        reason = f"gold is marked on only {marked} of the practice images"
    else:
        reason = (
            "practice comes first, and there are too few practice images for both. "
            f"Lower `practice` under [select], or use `init --practice {select.practice + select.checks}`"
        )
    notes = [f"Gold checks in a run of select: {checks}, not {select.checks}, because {reason}."]
    if 0 < checks <= select.failures_allowed:
        notes.append(f"With failures_allowed = {select.failures_allowed}, failed checks can end no run.")
    return notes
