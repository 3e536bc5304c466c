"""The types from which a task is defined."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, StrictInt

from dissonance.collect.vocabulary import Vocabulary
from dissonance.errors import DissonanceError
from dissonance.io.text import StrictModel
from dissonance.study.directory import Study

if TYPE_CHECKING:
    from dissonance.collect.simulation import SimulatedPerson

State = dict[str, Any]
Transition = tuple[str, State]
"""The next phase, and what to add to the trial's result."""
ImageAccess = tuple[str, int | None] | None
"""The image that may be sent, and its segment or None for all of it. None denies access."""

MAX_ACTIONS = 1000
"""The limit in one trial on actions that make no progress."""

_TEXT_PATTERN = r"^[^\x00-\x1f]{0,200}$"


class InvalidActionError(DissonanceError):
    """An action that the rules do not allow. It is raised before anything is written."""


class Action(StrictModel):
    type: str = Field(pattern=r"^[a-z_]{1,20}$")
    value: Annotated[StrictInt, Field(ge=0, le=255)] | Annotated[str, Field(pattern=_TEXT_PATTERN)] = ""
    seconds: float = Field(0, ge=0, le=1e6)
    """The browser's time in this trial, which runs only while the image is visible."""


@dataclass(frozen=True)
class Rules:
    study: Study
    vocabulary: Vocabulary | None

    def get_label(self, state: State) -> str:
        return self.study.stimuli[state["image"]].label


@dataclass(frozen=True, kw_only=True)
class TaskDefinition:
    kind: str = "segments"
    """The manifest's `task` in the studies that have this task."""
    initial_result: State = field(default_factory=dict)
    """A trial's result before any action."""
    transitions: dict[tuple[str, str], Callable[[Rules, State, int | str], Transition]]
    """For each phase and type of action. The first phase has the task's name, and the last is "done"."""
    build_view: Callable[[Rules, State], State]
    authorize_image: Callable[[Rules, State, str, int], ImageAccess]
    """Authorises a request for a part (whole, outlines, piece or example) and its number."""
    table: str
    """The name of its file in an export."""
    iter_rows: Callable[[Rules, State], Iterator[State]]
    """That table's rows for one finished trial, given its participant, image, ordering and result."""
    simulate: Callable[[SimulatedPerson, State], list[State]]
    """A simulated person's actions for a whole trial, given its view."""
    estimate_seconds: Callable[[Study], float]
    """The estimated duration of a trial, used until participants have been timed."""
    update_score: Callable[[Rules, State], State] = lambda rules, state: {}
    """What a run has scored up to and including this trial. The next trial's state has it as `score`."""
    locked_settings: tuple[str, ...] = ()
    """The settings that the protocol locks."""
    uses_orderings: bool = False
    """Whether each image is shown under each frozen ordering, which needs select to have ended."""


def validate_choice(value: int | str, options: Container[object]) -> int | str:
    if value not in options:
        raise InvalidActionError(f"value={value!r} is not one of the options.")
    return value
