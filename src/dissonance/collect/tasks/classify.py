"""Classify: study labelled examples, then answer multiple-choice items (Kazama et al.)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from dissonance.collect.tasks.base import (
    ImageAccess,
    Rules,
    State,
    TaskDefinition,
    Transition,
    validate_choice,
)
from dissonance.study.directory import Stimulus, Study

if TYPE_CHECKING:
    from dissonance.collect.simulation import SimulatedPerson


def _list_examples(study: Study) -> list[Stimulus]:
    examples = [stimulus for stimulus in study.stimuli.values() if stimulus.role == "example"]
    return [stimulus for label in study.labels for stimulus in examples if stimulus.label == label]


def _handle_answer(rules: Rules, state: State, value: int | str) -> Transition:
    return "done", {"answer": validate_choice(value, rules.study.labels)}


def _build_view(rules: Rules, state: State) -> State:
    return {"options": list(rules.study.labels), "examples": [s.label for s in _list_examples(rules.study)]}


def _authorize_image(rules: Rules, state: State, part: str, number: int) -> ImageAccess:
    if part == "example" and number < len(examples := _list_examples(rules.study)):
        return examples[number].id, None
    return (state["image"], None) if part == "whole" else None


def _iter_rows(rules: Rules, trial: State) -> Iterator[State]:
    stimulus = rules.study.stimuli[trial["image"]]
    yield {
        "observer": trial["participant"],
        "item": stimulus.id,
        "response": trial["result"]["answer"],
        "truth": stimulus.label,
        "kind": "human",
        "set": None if stimulus.set is None else str(stimulus.set),
        "seconds": trial["result"]["seconds"],
    }


def _simulate(person: SimulatedPerson, view: State) -> list[State]:
    """Answer correctly with probability `skill` squared, and otherwise at random."""
    guess = view["options"][person.rng.integers(len(view["options"]))]
    is_correct = person.rng.random() < person.skill**2
    return person.add_timestamps([("answer", view["answer_key"]["label"] if is_correct else guess)], 6)


CLASSIFY = TaskDefinition(
    kind="classify",
    transitions={("classify", "answer"): _handle_answer},
    build_view=_build_view,
    authorize_image=_authorize_image,
    table="trials",
    iter_rows=_iter_rows,
    simulate=_simulate,
    estimate_seconds=lambda study: 10,
    locked_settings=("classify.question",),
)
