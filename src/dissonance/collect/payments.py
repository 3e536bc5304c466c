"""The rules for bonuses. The ledger records each paid one, so that none is paid twice."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from dissonance.collect.protocol import read_vocabulary
from dissonance.collect.recruiters import PAYING_RECRUITERS, format_money
from dissonance.collect.vocabulary import score_trial
from dissonance.study.database import Connection, Row, read_fact, write_fact
from dissonance.study.directory import Study
from dissonance.study.identity_queries import GRANTED, find_identity
from dissonance.study.ledger_queries import (
    Bonus,
    insert_bonuses,
    list_trials_of_slotless_bonuses,
    read_batch,
    read_bonuses,
    read_last_batch,
    update_bonus,
)
from dissonance.study.trial_queries import Slot, read_valid_trials


def list_due_bonuses(connection: Connection, study: Study, *, final: bool = False) -> list[Bonus]:
    """List the bonuses that are earned and in no batch.

    A slot's cohort is its first `reveal.people` valid completions. It settles when it is full, or with
    `final`. A later finisher who matches the cohort's best score earns the bonus as well.
    """
    settings, n_segments = study.settings.reveal, study.manifest.n_segments
    finished = read_valid_trials(connection, "real", "reveal")
    ledger_bonuses = read_ledger_bonuses(connection, study)
    reserved = [bonus for bonus in ledger_bonuses if bonus.batch is None]
    if not finished or not settings.bonus_cents:
        return reserved
    vocabulary = read_vocabulary(connection, study)
    entries: dict[Slot, list[Bonus]] = defaultdict(list)
    for participant, image, ordering, result in finished:
        segments = score_trial(vocabulary, study.stimuli[image].label, result, n_segments).segments
        entries[image, ordering].append(Bonus(participant, image, ordering, segments, settings.bonus_cents))

    paid_by_slot = defaultdict(list)
    for bonus in ledger_bonuses:
        paid_by_slot[bonus.image, bonus.ordering].append(bonus)
    earned = []
    for (image, ordering), entrants in sorted(entries.items()):
        may_be_paid = (image, None) in paid_by_slot and (image, ordering) not in paid_by_slot
        if not final and (len(entrants) < settings.people or may_be_paid):
            continue
        cohort = entrants[: settings.people or None]
        best_score = min(entrant.segments or n_segments for entrant in cohort)
        # A paid slot's winning score never rises, even if its winner is removed or the quota is reduced.
        if slot_bonuses := paid_by_slot.get((image, ordering)):
            late_finishers = {entrant.participant for entrant in entrants[len(cohort) :]}
            best_score = min(best_score, _get_score_to_match(slot_bonuses, late_finishers, n_segments))
        winners = (entrant for entrant in entrants if entrant.segments and entrant.segments <= best_score)
        earned += [replace(winner, winning_segments=best_score) for winner in winners]
    recorded = {(bonus.participant, bonus.image) for bonus in ledger_bonuses}
    return reserved + [bonus for bonus in earned if (bonus.participant, bonus.image) not in recorded]


def _get_score_to_match(slot_bonuses: list[Bonus], late_finishers: set[str], n_segments: int) -> int:
    """Return the lowest `winning_segments` of a slot's bonuses.

    For rows from before that column, it is the highest score that their batch paid within the cohort.
    """
    scores = [max(bonus.winning_segments or bonus.segments or n_segments for bonus in slot_bonuses)]
    scores_by_batch = defaultdict(list)
    for bonus in slot_bonuses:
        if bonus.winning_segments:
            scores.append(bonus.winning_segments)
        elif bonus.participant not in late_finishers:
            scores_by_batch[bonus.batch].append(bonus.segments or n_segments)
    return min(*scores, *map(max, scores_by_batch.values()), n_segments)


def reserve_bonuses(connection: Connection, study: Study, participant: str) -> None:
    """Record a participant's earned bonuses without a `batch`, so that a withdrawal keeps them."""
    earned = (bonus for bonus in list_due_bonuses(connection, study) if bonus.participant == participant)
    insert_bonuses(connection, [replace(bonus, recorded=time.time()) for bonus in earned])
    backfill_ledger_slots(connection, study, participant)


def read_ledger_bonuses(connection: Connection, study: Study) -> list[Bonus]:
    """Return the ledger's bonuses. A row without `ordering` takes it, and `segments`, from its trial."""
    bonuses = {(bonus.participant, bonus.image): bonus for bonus in read_bonuses(connection)}
    if trials := list_trials_of_slotless_bonuses(connection):
        vocabulary = read_vocabulary(connection, study)
        for trial in trials:
            label, key = study.stimuli[trial.image].label, (trial.participant, trial.image)
            score = score_trial(vocabulary, label, trial.result, study.manifest.n_segments)
            segments = score.segments or score.shown
            bonuses[key] = replace(bonuses[key], ordering=trial.ordering, segments=segments)
    return list(bonuses.values())


def backfill_ledger_slots(connection: Connection, study: Study, participant: str) -> None:
    """Store the slots and scores of a participant's bonuses, before their trials are deleted."""
    for bonus in read_ledger_bonuses(connection, study):
        if bonus.participant == participant:
            update_bonus(connection, bonus)


def record_batch(connection: Connection, batch: int, bonuses: Iterable[Bonus]) -> None:
    """Record `bonuses` under `batch`, whose number is consumed even if `bonuses` is empty."""
    now = time.time()
    insert_bonuses(connection, [replace(bonus, batch=batch, recorded=now) for bonus in bonuses])
    write_fact(connection, "last batch", max(batch, read_last_batch(connection)))


def format_amount(cents: int) -> str:
    """Format `cents` in major units, as recruiters read them: 3 is "0.03"."""
    return f"{cents // 100}.{cents % 100:02}"


def describe_debt(connection: Connection, study: Study, participant: str) -> str:
    """Describe the bonus or credit that erasing `participant` would leave unpaid; "" if there is none."""
    identity = find_identity(connection, participant=participant)
    if identity and identity.credit not in (None, GRANTED):
        return f"SONA has not granted credit to survey code {identity.recruiter_id}. Grant it in SONA."
    if not identity or identity.recruiter not in PAYING_RECRUITERS:
        return ""
    unwritten = read_batch(connection, read_fact(connection, "unwritten batch") or 0)
    unpaid: list[Bonus | Row] = [*list_due_bonuses(connection, study, final=True), *unwritten]
    cents = sum(bonus.cents for bonus in unpaid if bonus.participant == participant)
    if not cents:
        return ""
    total = format_money(cents / 100, study.settings.recruiter.currency)
    return f"{identity.recruiter_id} has an unpaid bonus of {total}, which `bonus` cannot pay after erasure."
