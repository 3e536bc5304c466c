"""The tasks, each a pure state machine from a trial's state and an action to the next state.

A state is JSON, and holds secrets: the image's id, the ordering and the gold. Browsers get only `build_view`.

A new task needs a module here, an entry in `TASKS`, a section of the same name in `study/settings.py`, and a
screen of the same name in `server/static`.
"""

from dissonance.collect.tasks.base import Action, InvalidActionError, Rules, State, TaskDefinition
from dissonance.collect.tasks.classify import CLASSIFY
from dissonance.collect.tasks.reveal import REVEAL
from dissonance.collect.tasks.select import SELECT
from dissonance.study.directory import Study

__all__ = ["TASKS", "Action", "InvalidActionError", "Rules", "State", "TaskDefinition"]

TASKS = {"select": SELECT, "reveal": REVEAL, "classify": CLASSIFY}
"""In the order in which they open."""


def list_tasks(study: Study) -> list[str]:
    """List the tasks for this kind of study."""
    return [name for name, task in TASKS.items() if task.kind == study.manifest.task]


def start_trial(trial: State, now: float, *, instruct: bool) -> State:
    """Return the initial state of `trial`, with an empty `result`."""
    result = TASKS[trial["task"]].initial_result | {"seconds": 0.0}
    phase = "instructions" if instruct else trial["task"]
    return trial | {"phase": phase, "opened": now, "actions": 0, "result": result}


def advance(rules: Rules, state: State, action: Action) -> State:
    """Return the state after `action`. The last phase is "done"."""
    state = state | {"actions": state["actions"] + 1}
    if (state["phase"], action.type) == ("instructions", "start"):
        return state | {"phase": state["task"]}
    transition = TASKS[state["task"]].transitions.get((state["phase"], action.type))
    if transition is None:
        raise InvalidActionError(f"Action {action.type!r} is not valid in phase {state['phase']!r}.")
    result = state["result"]
    if state["phase"] == state["task"]:
        result = result | {"seconds": round(max(result["seconds"], action.seconds), 3)}
    phase, changes = transition(rules, state | {"result": result}, action.value)
    return state | {"phase": phase, "result": result | changes}


def build_view(rules: Rules, state: State) -> State:
    """Return the part of `state` that the page needs."""
    return TASKS[state["task"]].build_view(rules, state) | {
        "task": state["task"],
        "phase": state["phase"],
        "practice": state["role"] == "practice",
        "seconds": state["result"]["seconds"],
    }


def authorize_image(rules: Rules, state: State, part: str, number: int) -> tuple[str, int | None]:
    """Return the image, and the segment if only one, for a requested `part`; raise if it is hidden."""
    has_started = state["phase"] != "instructions"
    if (has_started or part == "example") and (
        access := TASKS[state["task"]].authorize_image(rules, state, part, number)
    ):
        return access
    raise InvalidActionError(f"Image {part}/{number} is not visible in phase {state['phase']!r}.")
