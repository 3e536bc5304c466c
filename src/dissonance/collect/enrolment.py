"""Enrolment: tokens, the assignment and leasing of slots, exclusion, and counts of rejected visitors."""

import hmac
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from random import Random
from typing import NamedTuple

from dissonance.collect.assignment import (
    Shortfall,
    choose_practice_and_checks,
    choose_slots,
    get_quota,
    read_open_slots,
)
from dissonance.collect.recruiters import RECRUITERS, has_one_link, parse_identity
from dissonance.collect.tasks import TASKS, State, list_tasks
from dissonance.errors import DissonanceError
from dissonance.study.database import Connection, read_fact, write_fact
from dissonance.study.directory import Study
from dissonance.study.identity_queries import find_identity, insert_identity, update_identity
from dissonance.study.run_queries import (
    Mode,
    Run,
    count_started_runs,
    create_run,
    delete_runs,
    list_slot_holders,
    read_run,
    update_run,
)
from dissonance.study.trial_queries import (
    read_closed_tasks,
    read_gold,
    read_ordering_names,
    read_orderings,
    store_trials,
)

_RESUMABLE_PREFIX = "r"


class TokenOwner(NamedTuple):
    """The identity encoded in a token."""

    participant: str
    tab: str = ""
    """Identifies one opening of a link with a recruiter's id. The run stores the one that consented."""

    @property
    def can_resume(self) -> bool:
        """Whether the token is valid for a run to which another tab consented."""
        return not self.tab or self.tab.startswith(_RESUMABLE_PREFIX)


class EnrolmentRejectedError(Exception):
    """Raised before any write if a visitor cannot enrol. `page` is a key of `_REJECTION_REASONS`."""

    def __init__(self, page: str, reason: str = "") -> None:
        self.page, self.reason = page, reason


class SlotsReservedError(EnrolmentRejectedError):
    """The remaining slots of `task` are leased to active runs."""

    def __init__(self, task: str) -> None:
        super().__init__("reserved")
        self.task = task


class FreezeRequiredError(Exception):
    """Select has ended, so the orderings must be frozen before the next enrolment."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode


def create_repeat_error(status: str) -> EnrolmentRejectedError:
    """Return the error for an id that already has a run with `status`."""
    return EnrolmentRejectedError("repeat" if status in ("arrived", "active") else "ended")


def create_token(study: Study, participant: str, tab: str = "") -> str:
    """Sign `participant` and `tab` with the study's secret. Tokens are not stored."""
    suffix = f"_{tab}" if tab else ""
    signature = hmac.digest(study.secret.encode(), (participant + suffix).encode(), "sha256")
    return f"{participant}.{signature[:16].hex()}{suffix}"


def verify_token(study: Study, token: str) -> TokenOwner | None:
    participant, _, signed = token.partition(".")
    owner = TokenOwner(participant, signed.partition("_")[2])
    valid = "_" not in participant and hmac.compare_digest(
        token.encode(), create_token(study, *owner).encode()
    )
    return owner if valid else None


def find_open_task(
    connection: Connection, study: Study, mode: Mode, now: float, requested_task: str | None = None
) -> tuple[str, Shortfall]:
    """Return `requested_task`, or else the first task with open slots, and its shortfall."""
    if mode == "real" and read_fact(connection, "paused"):
        raise EnrolmentRejectedError("not_open")
    rejection = EnrolmentRejectedError("full")
    for task in [requested_task] if requested_task else list_tasks(study):
        if not get_quota(study, task) or task in read_closed_tasks(connection, mode):
            continue
        names = read_ordering_names(connection, mode) if TASKS[task].uses_orderings else [""]
        if not names:
            if not read_open_slots(connection, study, mode, "select", [""]):
                raise FreezeRequiredError(mode)
            rejection.page = "not_open"
        elif shortfall := read_open_slots(connection, study, mode, task, names, now):
            return task, shortfall
        elif read_open_slots(connection, study, mode, task, names):
            rejection = SlotsReservedError(task)
    raise rejection


def enrol_visitor(
    connection: Connection, study: Study, task: str | None, query: Mapping[str, str], *, admit: bool
) -> tuple[TokenOwner, bool]:
    """Find or create the run for a link's `query`. Returns its owner and whether it is new.

    The run holds no slot yet. It is bound to `task`, the one that the link's posting pays for.
    """
    identity = parse_identity(study.settings.recruiter, query)
    if identity is None or (task and task not in list_tasks(study)):
        raise EnrolmentRejectedError("bad_link")
    existing = find_identity(
        connection, recruiter=identity["recruiter"], recruiter_id=identity["recruiter_id"]
    )
    can_resume = RECRUITERS[identity["recruiter"]].can_resume
    tab = (_RESUMABLE_PREFIX if can_resume else "") + secrets.token_hex(4) if identity["recruiter_id"] else ""
    same_task = existing and (task is None or existing.task in (None, task))
    if existing and same_task and (can_resume or existing.status == "arrived"):
        ids = {key: identity[key] for key in ("submission", "project") if identity[key]}
        if any(getattr(existing, key) not in ("", value) for key, value in ids.items()):
            if existing.status not in ("arrived", "active"):  # One finished run must not earn a second code.
                raise create_repeat_error(existing.status)
            update_identity(connection, existing.participant, **ids)
        return TokenOwner(existing.participant, tab), False
    if existing and existing.status != "arrived":
        raise create_repeat_error(existing.status)
    if not task and not has_one_link(study):
        raise EnrolmentRejectedError("bad_link")
    if not admit:
        raise EnrolmentRejectedError("busy")
    find_open_task(connection, study, "real", time.time(), task)
    if existing:  # That run was for another task, and has no consent.
        delete_runs(connection, [existing.participant])
    participant = create_run(connection, "real", task)
    if identity["recruiter_id"]:
        insert_identity(connection, participant, identity)
    return TokenOwner(participant, tab), True


def assign_trials(connection: Connection, study: Study, run: Run, now: float) -> State:
    """Store a run's trials, which then hold their slots. Returns the changes to its row."""
    participant, mode = run.participant, run.mode
    task, shortfall = find_open_task(connection, study, mode, now, run.task)
    condition_counts = Counter(holder.condition for holder in list_slot_holders(connection, mode, task, now))
    rng = Random(f"{study.settings.seed} {count_started_runs(connection, mode)}")
    slots = choose_slots(study, task, shortfall, condition_counts, rng)
    gold = read_gold(connection)
    practice, checks = choose_practice_and_checks(study, task, slots, set(gold), rng)

    frozen = read_orderings(connection, mode, [image for image, _ in slots])
    orders = {(image, name): order for name, image, order in frozen}
    trials = [make_trial(task, image, "item", orders.get((image, name), []), name) for image, name in slots]
    for image in checks:
        trials.insert(rng.randint(0, len(trials)), make_trial(task, image, "check", gold[image]))
    for image in practice:
        segments = gold.get(image, [])
        if TASKS[task].uses_orderings:
            rest = [segment for segment in range(study.manifest.n_segments) if segment not in segments]
            segments = segments + rng.sample(rest, len(rest))
        trials.insert(0, make_trial(task, image, "practice", segments))
    store_trials(connection, participant, trials)

    image, name = slots[0]
    ordering = name if study.settings.design == "crowd" else ""
    return {"task": task, "condition": str(study.items[image].set or ordering), "total": len(trials)}


def preempt_lease(connection: Connection, task: str, origins: Mapping[str, str], address: str) -> bool:
    """End one lease of the network address that holds most, for a visitor from `address`.

    A run with no finished trial is preempted if its address has at least two more such runs than `address`;
    another run only if one other address holds every lease. A preempted run can still finish.
    Returns whether a lease was ended.
    """
    now = time.time()
    leased, idle = defaultdict(list), defaultdict(list)
    for run in list_slot_holders(connection, "real", task, now):
        if run.status == "active":
            origin = origins.get(run.participant)
            leased[origin].append(run.participant)
            if origin and not run.position:
                idle[origin].append(run.participant)
    candidates = max(idle.values(), key=len, default=[])
    if len(candidates) < len(idle[address]) + 2:
        has_one_holder = len(leased) == 1 and not leased.keys() & {address, None}
        candidates = next(iter(leased.values())) if has_one_holder else []
    if len(candidates) < 2:
        return False
    update_run(connection, candidates[0], {"lease_until": now})
    return True


def make_trial(task: str, image: str, role: str, segments: list[int], ordering: str = "") -> State:
    return {"task": task, "image": image, "role": role, "segments": segments, "ordering": ordering}


def set_excluded(connection: Connection, participant: str, excluded: bool) -> None:
    """Apply the researcher's Exclude or Include. A run keeps its `exclusion`, so each undoes the other."""
    run = read_run(connection, participant)
    if run is None:
        raise DissonanceError(f"There is no participant {participant!r}.")
    if run.exclusion == "returned" and not excluded:
        raise DissonanceError(
            f"{participant} withdrew by returning their submission, and cannot be included. If Prolific has "
            "since approved it, run `dissonance reconcile` with a new export."
        )
    manual = {} if run.exclusion else {"excluded_manually": excluded}
    update_run(connection, participant, {"excluded": excluded} | manual)


_REJECTIONS_FACT = "turned away"
_REJECTION_REASONS = {
    "busy": "too many came from one network address. If that is your class, raise arrivals_per_hour under "
    "[server] in study.toml, and restart the server",
    "full": "their task was full or closed",
    "not_open": "the study was paused, or their task had not opened",
    "bad_link": "their link lacked its task or the recruiter's id",
    "repeat": "their id had been used before",
    "ended": "their id belonged to a run that had ended",
    "reserved": "people at work held their task's last slots",
}


def record_rejection(connection: Connection, page: str) -> None:
    counts = read_fact(connection, _REJECTIONS_FACT) or {}
    times = counts.get(page, {}).get("times", 0) + 1
    write_fact(connection, _REJECTIONS_FACT, counts | {page: {"times": times, "last": time.time()}})


def describe_rejections(connection: Connection) -> list[str]:
    """Return a note for each reason. Attempts are counted, not visitors."""
    notes = []
    for page, count in (read_fact(connection, _REJECTIONS_FACT) or {}).items():
        times = "once" if count["times"] == 1 else f"{count['times']:,} times"
        last = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(count["last"]))
        notes.append(f"People were turned away {times} (last on {last}): {_REJECTION_REASONS[page]}.")
    return notes
