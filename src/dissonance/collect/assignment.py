"""Quotas, and the choice of one run's trials from the open slots."""

import math
from collections import Counter, defaultdict
from itertools import chain, zip_longest
from random import Random

from dissonance.study.database import Connection
from dissonance.study.directory import Study
from dissonance.study.run_queries import Mode
from dissonance.study.trial_queries import Slot, count_slot_holders, read_closed_tasks

Shortfall = dict[Slot, int]
"""The number of further participants that each open slot needs."""


def choose_slots(
    study: Study, task: str, shortfall: Shortfall, condition_counts: Counter[str], rng: Random
) -> list[Slot]:
    """Choose one run's slots, largest `shortfall` first, balancing `condition_counts`."""
    if study.manifest.task == "classify":
        slots = _choose_item_set(study, shortfall, rng)
    elif study.settings.design == "lab":
        slots = _choose_lab_slots(
            study, shortfall, study.settings.get_task(task).trials, condition_counts.total(), rng
        )
    else:
        slots = _choose_crowd_slots(
            study, shortfall, study.settings.get_task(task).trials, condition_counts, rng
        )
    return rng.sample(slots, len(slots))


def count_people_needed(study: Study, task: str, shortfall: Shortfall) -> int:
    """Return the fewest runs that fill `shortfall`, as `choose_slots` assigns them."""
    if study.manifest.task == "classify":
        return sum({study.items[image].set: n for (image, _), n in shortfall.items()}.values())
    # For each ordering (one pool in the lab design), the shortfall of each key that a run has at most once.
    pools: dict[str, Counter[str]] = defaultdict(Counter)
    for (image, name), n in shortfall.items():
        pool, unique_key = ("", image) if study.settings.design == "lab" else (name, study.items[image].label)
        pools[pool][unique_key] += n
    trial_count = study.settings.get_task(task).trials
    return sum(max(math.ceil(pool.total() / trial_count), *pool.values()) for pool in pools.values())


def _choose_item_set(study: Study, shortfall: Shortfall, rng: Random) -> list[Slot]:
    first_image, _ = max(shortfall, key=lambda slot: (shortfall[slot], rng.random()))
    return [(image, "") for image, item in study.items.items() if item.set == study.items[first_image].set]


def _choose_crowd_slots(
    study: Study, shortfall: Shortfall, trial_count: int, condition_counts: Counter[str], rng: Random
) -> list[Slot]:
    # Taking an ordering with the fewest people, ties at random, is block randomisation.
    ordering = min(
        sorted({name for _, name in shortfall}), key=lambda name: (condition_counts[name], rng.random())
    )
    classes = defaultdict(list)
    for slot in shortfall:
        if slot[1] == ordering:
            classes[study.items[slot[0]].label].append(slot)
    # A run has one image of each class, so the largest class shortfall bounds the number of runs.
    ranked = sorted(
        classes.values(), key=lambda slots: (-sum(shortfall[slot] for slot in slots), rng.random())
    )
    return [max(slots, key=lambda slot: (shortfall[slot], rng.random())) for slots in ranked[:trial_count]]


def _choose_lab_slots(
    study: Study, shortfall: Shortfall, trial_count: int, person_index: int, rng: Random
) -> list[Slot]:
    names = sorted({name for _, name in shortfall})
    images = defaultdict(list)
    for image, name in shortfall:
        images[image].append(name)
    ranked = sorted(
        images, key=lambda image: (-sum(shortfall[image, n] for n in images[image]), rng.random())
    )
    used: Counter[str] = Counter()
    slots = []
    for i, image in enumerate(
        sorted(ranked[:trial_count], key=lambda image: (study.items[image].label, image))
    ):
        # The last key follows a Latin square, so orderings are balanced within each person and class.
        name = min(
            images[image],
            key=lambda n: (-shortfall[image, n], used[n], (names.index(n) - i - person_index) % len(names)),
        )
        used[name] += 1
        slots.append((image, name))
    return slots


def count_checks(study: Study, gold_count: int) -> int:
    """Return the number of checks in a run of select. Practice trials take their images first."""
    practice_count = sum(stimulus.role == "practice" for stimulus in study.stimuli.values())
    select = study.settings.select
    return max(0, min(select.checks, gold_count, practice_count - select.practice))


def choose_practice_and_checks(
    study: Study, task: str, slots: list[Slot], gold: set[str], rng: Random
) -> tuple[list[str], list[str]]:
    """Choose the practice images and the gold checks for a run with `slots`."""
    if study.manifest.task == "classify":
        return [], []
    settings = study.settings
    candidates = [stimulus for stimulus in study.stimuli.values() if stimulus.role == "practice"]
    rng.shuffle(candidates)
    if settings.design == "crowd":
        # A repeated class would hint at an answer in reveal. Select names the class anyway, so there a
        # repeat is better than no check.
        item_labels = {study.items[image].label for image, _ in slots}
        unseen = list({s.label: s for s in candidates if s.label not in item_labels}.values())
        candidates = unseen + [s for s in candidates if task == "select" and s not in unseen]
    checks: list[str] = []
    if task == "select":
        tags = (settings.select.easy_classes, settings.select.difficult_classes)
        marked = [s for s in candidates if s.id in gold]
        tagged = zip_longest(*([s.id for s in marked if s.label in classes] for classes in tags))
        balanced = dict.fromkeys(filter(None, chain(*tagged, (s.id for s in marked))))
        checks = list(balanced)[: count_checks(study, len(marked))]
    return [s.id for s in candidates if s.id not in checks][: settings.get_task(task).practice], checks


def get_quota(study: Study, task: str) -> int:
    return study.settings.get_task(task).people


def compute_shortfall(study: Study, people: int, counts: Counter[Slot], names: list[str]) -> Shortfall:
    """Return `people` minus `counts` for each unfilled slot of the orderings in `names`."""
    slots = ((image, name) for image in study.items for name in names)
    return {slot: people - counts[slot] for slot in slots if counts[slot] < people}


def read_open_slots(
    connection: Connection, study: Study, mode: Mode, task: str, names: list[str], now: float | None = None
) -> Shortfall:
    """Return the shortfall of `task`. Unless `now` is None, leases at `now` fill slots too."""
    if task in read_closed_tasks(connection, mode):
        return {}
    return compute_shortfall(
        study, get_quota(study, task), count_slot_holders(connection, mode, task, now), names
    )
