"""Select: choose the segments that help to identify the label, most important first (Zhang et al., 2019)."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from dissonance.collect.tasks.base import (
    MAX_ACTIONS,
    ImageAccess,
    InvalidActionError,
    Rules,
    State,
    TaskDefinition,
    Transition,
)

if TYPE_CHECKING:
    from dissonance.collect.simulation import SimulatedPerson

CHECKED_CLICKS = 3


def _handle_pick(rules: Rules, state: State, value: int | str) -> Transition:
    result = state["result"]
    if value not in range(rules.study.manifest.n_segments) or value in dict(result["picks"]):
        raise InvalidActionError(f"Segment {value!r} does not exist, or is already picked.")
    if state["actions"] > MAX_ACTIONS and result["picks"]:
        raise InvalidActionError(f"The trial exceeds the limit of {MAX_ACTIONS} actions.")
    return "select", {"picks": [*result["picks"], [value, result["seconds"]]]}


def _handle_unpick(rules: Rules, state: State, value: int | str) -> Transition:
    picks = state["result"]["picks"]
    if value not in dict(picks) or state["actions"] > MAX_ACTIONS:
        raise InvalidActionError(
            f"Segment {value!r} is not picked, or the trial exceeds {MAX_ACTIONS} actions."
        )
    return "select", {"picks": [pick for pick in picks if pick[0] != value]}


def _handle_submit(rules: Rules, state: State, value: int | str) -> Transition:
    first_picks = [segment for segment, _ in state["result"]["picks"][:CHECKED_CLICKS]]
    if not first_picks:
        raise InvalidActionError("Action 'submit' requires at least one picked segment.")
    if state["role"] not in ("practice", "check"):
        return "done", {}
    if not (gold := set(state["segments"])):
        return "feedback", {"passed": None}
    # The overlap can be at most `len(gold)`.
    overlap = len(gold.intersection(first_picks)) / min(len(first_picks), len(gold))
    return "feedback", {"passed": overlap >= rules.study.settings.select.check_overlap}


def _build_view(rules: Rules, state: State) -> State:
    if state["phase"] == "instructions":
        return {"checks": state.get("checks", False)}
    view: State = {"label": rules.get_label(state), "picks": [pick for pick, _ in state["result"]["picks"]]}
    if state["role"] == "marking":
        view["gold"] = state["segments"]
    if state["phase"] == "feedback":
        view |= {"gold": state["segments"], "passed": state["result"]["passed"]}
    return view


def _authorize_image(rules: Rules, state: State, part: str, number: int) -> ImageAccess:
    return (state["image"], None) if part in ("whole", "outlines") else None


def _iter_rows(rules: Rules, trial: State) -> Iterator[State]:
    identifiers = {"participant": trial["participant"], "image": trial["image"]}
    for rank, (segment, seconds) in enumerate(trial["result"]["picks"], 1):
        yield identifiers | {"rank": rank, "segment": segment, "seconds": seconds}


def _simulate(person: SimulatedPerson, view: State) -> list[State]:
    """Click by evidence, with Plackett-Luce noise."""
    shares = person.evidence(view["answer_key"]["image"])
    clicks = int(min(max(person.rng.normal(0.2, 0.05) * len(shares), 1), 60))
    worth = shares * math.e ** (person.noise * person.rng.gumbel(size=len(shares)))
    picks = [("pick", int(segment)) for segment in (-worth).argsort()[:clicks]]
    return person.add_timestamps([*picks, ("submit", "")], 2)


SELECT = TaskDefinition(
    initial_result={"picks": []},
    transitions={
        ("select", "pick"): _handle_pick,
        ("select", "unpick"): _handle_unpick,
        ("select", "submit"): _handle_submit,
        ("feedback", "next"): lambda rules, state, value: ("done", {}),
    },
    build_view=_build_view,
    authorize_image=_authorize_image,
    table="selections",
    iter_rows=_iter_rows,
    simulate=_simulate,
    estimate_seconds=lambda study: 30,
    locked_settings=("design",),
)
