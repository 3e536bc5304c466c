"""Reveal: name an image from as few segments as possible (Zhang et al., 2019)."""

from __future__ import annotations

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
    validate_choice,
)
from dissonance.collect.vocabulary import get_normalized_forms, is_right, score_trial
from dissonance.study.directory import Study

if TYPE_CHECKING:
    from dissonance.collect.simulation import SimulatedPerson


def _is_multiple_choice(study: Study) -> bool:
    return study.settings.design == "lab"


def _get_max_shown(study: Study) -> int:
    return max(1, min(study.settings.reveal.uncover, study.manifest.n_segments - 1))


def _list_wrong_guesses(result: State) -> list[State]:
    """List the guesses that counted against the limit."""
    missed = result["guesses"][:-1] if result["right"] else result["guesses"]
    return [guess for guess in missed if not guess.get("general")]


def _count_guesses_left(study: Study, result: State) -> int:
    settings = study.settings.reveal
    typed = settings.last_guesses if result["whole"] else settings.guesses
    allowed = 1 if _is_multiple_choice(study) else typed
    stage = (result["shown"], result["whole"])
    return allowed - sum((guess["shown"], guess["whole"]) == stage for guess in _list_wrong_guesses(result))


def _handle_guess(rules: Rules, state: State, value: int | str) -> Transition:
    result, chosen = state["result"], _is_multiple_choice(rules.study)
    remaining = _count_guesses_left(rules.study, result)
    text = str(value) if chosen else " ".join(str(value).split())
    if remaining <= 0:
        raise InvalidActionError(f"No guesses are left at shown={result['shown']}.")
    if not text or (chosen and text not in rules.study.labels):
        raise InvalidActionError(f"The guess {text!r} is empty, or not one of the options.")
    guess = {"text": text, "chosen": chosen} | {key: result[key] for key in ("shown", "whole", "seconds")}
    changes = {"guesses": [*result["guesses"], guess], "reply": None}
    vocabulary, label = rules.vocabulary, rules.get_label(state)
    assert vocabulary
    if is_right(vocabulary, label, guess):
        return "rate", changes | {"right": True}
    general = not chosen and vocabulary.is_general(label, text)
    repeated = any(
        get_normalized_forms(text) & get_normalized_forms(previous["text"]) for previous in result["guesses"]
    )
    if general or repeated:  # These cost no guess.
        if state["actions"] > MAX_ACTIONS:
            raise InvalidActionError(f"The trial exceeds the limit of {MAX_ACTIONS} actions.")
        guesses = result["guesses"] if repeated else [*result["guesses"], guess | {"general": True}]
        return "reveal", {"guesses": guesses, "reply": ["general" if general else "repeated", text]}
    if chosen or (result["whole"] and remaining == 1):
        return "present", changes | {"whole": True}
    return "reveal", changes | {"reply": ["wrong", text]}


def _handle_more(rules: Rules, state: State, value: int | str) -> Transition:
    shown_count = state["result"]["shown"]
    if shown_count < _get_max_shown(rules.study) and not state["result"]["whole"]:
        return "reveal", {"shown": shown_count + 1, "reply": None}
    return _show_whole(rules, state, value)


def _show_whole(rules: Rules, state: State, value: int | str) -> Transition:
    """Show the whole image. Every failure passes through this step, so failures are comparable."""
    if state["result"]["whole"]:
        raise InvalidActionError("The whole image is already visible.")
    return "reveal", {
        "whole": True,
        "skipped": state["result"]["shown"] < _get_max_shown(rules.study),
        "reply": None,
    }


def _handle_give_up(rules: Rules, state: State, value: int | str) -> Transition:
    if not state["result"]["whole"]:
        raise InvalidActionError("Action 'give_up' requires the whole image to be visible.")
    return "present", {}


def _handle_present(rules: Rules, state: State, value: int | str) -> Transition:
    return "rate", {"present": validate_choice(value, ("yes", "no", "unsure"))}


def _handle_rating(rules: Rules, state: State, value: int | str) -> Transition:
    return "done", {"rating": validate_choice(value, range(1, 6))}


def _count_points(rules: Rules, result: State) -> int:
    """Return the number of segments that were hidden at the correct guess."""
    return rules.study.manifest.n_segments - result["shown"] if result["right"] and not result["whole"] else 0


def _update_score(rules: Rules, state: State) -> State:
    totals, result = state.get("score") or {"photos": 0, "named": 0, "points": 0}, state["result"]
    if state["role"] == "practice":
        return totals
    return {
        "photos": totals["photos"] + 1,
        "named": totals["named"] + int(result["right"]),
        "points": totals["points"] + _count_points(rules, result),
    }


def _build_view(rules: Rules, state: State) -> State:
    study, result, view = rules.study, state["result"], State()
    if _is_multiple_choice(study):
        view["options"] = sorted({item.label for item in study.stimuli.values()}, key=str.casefold)
    if state["phase"] == "instructions":
        return view
    if state["phase"] != "reveal":  # No more guesses are accepted, so the label can be sent.
        view |= {
            "label": rules.get_label(state),
            "points": _count_points(rules, result),
            "score": _update_score(rules, state),
        }
    return view | {
        "shown": result["shown"],
        "uncover": _get_max_shown(study),
        "whole": result["whole"],
        "right": result["right"],
        "wrong": [guess["text"] for guess in _list_wrong_guesses(result)[-6:]],
        "reply": result.get("reply"),
        "guesses_left": _count_guesses_left(study, result),
    }


def _authorize_image(rules: Rules, state: State, part: str, number: int) -> ImageAccess:
    if part == "piece" and number < state["result"]["shown"]:
        return state["image"], state["segments"][number]
    uncovered = state["result"]["whole"] or state["result"]["right"]
    return (state["image"], None) if part == "whole" and uncovered else None


def _iter_rows(rules: Rules, trial: State) -> Iterator[State]:
    assert rules.vocabulary
    scored = score_trial(
        rules.vocabulary, rules.get_label(trial), trial["result"], rules.study.manifest.n_segments
    )
    identifiers = {key: trial[key] for key in ("participant", "image", "ordering")}
    yield identifiers | scored._asdict() | {"rating": trial["result"]["rating"]}


def _simulate(person: SimulatedPerson, view: State) -> list[State]:
    """Recognise the image once enough evidence is uncovered; on the whole image, sometimes fail."""
    key, rng = view["answer_key"], person.rng
    threshold = 0.4 * rng.lognormal(0.5 - person.skill, 0.4)
    needed = int(person.evidence(key["image"])[key["segments"]].cumsum().searchsorted(threshold)) + 1
    shown_count = min(needed, view["uncover"] + 1)
    steps = [("more", "")] * (shown_count - view["shown"])
    difficulty = shown_count / view["uncover"]
    if shown_count > view["uncover"] and rng.random() < 0.3:
        others = [name for name in view.get("options", ()) if name != key["label"]]
        last = ("guess", others[rng.integers(len(others))]) if others else ("give_up", "")
        steps, difficulty = [*steps, last, ("present", "unsure")], 1
    else:
        steps.append(("guess", key["label"]))
    actions = person.add_timestamps(steps, 4)
    return [*actions, {"type": "rate", "value": min(max(round(rng.normal(1 + 4 * difficulty, 0.5)), 1), 5)}]


REVEAL = TaskDefinition(
    initial_result={"guesses": [], "shown": 1, "whole": False, "right": False},
    transitions={
        ("reveal", "guess"): _handle_guess,
        ("reveal", "more"): _handle_more,
        ("reveal", "skip"): _show_whole,
        ("reveal", "give_up"): _handle_give_up,
        ("present", "present"): _handle_present,
        ("rate", "rate"): _handle_rating,
    },
    build_view=_build_view,
    authorize_image=_authorize_image,
    table="recognitions",
    iter_rows=_iter_rows,
    simulate=_simulate,
    # 100 is near the mean of the paper's Table 2.
    estimate_seconds=lambda study: 30 if _is_multiple_choice(study) else 100,
    update_score=_update_score,
    locked_settings=("fill", "reveal.uncover", "reveal.guesses", "reveal.last_guesses", "reveal.bonus_cents"),
    uses_orderings=True,
)
