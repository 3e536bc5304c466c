"""Random sequences of participants' and the researcher's operations, checked against a model of the study."""

import io
import tempfile
import warnings
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from server_helpers import PROLIFIC, make_study

from dissonance.collect.api import erase_participant, plan_study
from dissonance.collect.bonus_files import write_bonuses
from dissonance.collect.enrolment import (
    EnrolmentRejectedError,
    FreezeRequiredError,
    TokenOwner,
    enrol_visitor,
    set_excluded,
)
from dissonance.collect.exports import read_export
from dissonance.collect.orderings import open_reveal
from dissonance.collect.preparation import set_task_closed
from dissonance.collect.protocol import accept_guess
from dissonance.collect.runs import Message, RunEngine
from dissonance.collect.submissions import reconcile
from dissonance.errors import DissonanceError
from dissonance.study import schema
from dissonance.study.database import open_database, start_transaction
from dissonance.study.directory import open_study
from dissonance.study.run_queries import list_removed_selectors
from dissonance.study.trial_queries import read_ordering_names

INDEX = st.integers(0, 5)
SHOWN = st.integers(1, 4)
LAST_SHOWN = 5


@dataclass
class Participant:
    id: str
    prolific_id: str
    task: str
    ordering: str
    status: str = "active"
    excluded: bool = False
    excluded_manually: bool = False
    returned: bool = False
    shown_count: int = 0
    guess: str = ""
    """Typed at `shown_count` segments. If it is wrong, the label follows at `LAST_SHOWN`."""

    @property
    def is_valid(self):
        return self.status == "complete" and not self.excluded


class StudyMachine(RuleBasedStateMachine):
    """One image, a model's ordering and, unless select is skipped, people's."""

    def __init__(self):
        super().__init__()
        self.resources = ExitStack()
        self.participants, self.finishers, self.join_count = [], [], 0
        self.frozen_from, self.accepted = None, False
        self.paid, self.reserved, self.winning_scores = set(), set(), {}

    @initialize(select_quota=st.sampled_from([0, 2]))
    def create_study(self, select_quota):
        directory = Path(self.resources.enter_context(tempfile.TemporaryDirectory()))
        self.study = make_study(
            directory / "study",
            ["kite"],
            models=["net"],
            recruiter=PROLIFIC,
            select={"people": select_quota},
            reveal={"people": 2},
        )
        self.engine, self.runs = open_database(self.study), RunEngine(self.study)
        self.resources.callback(self.engine.dispose)

    def teardown(self):
        with self.resources:
            if self.participants:
                self.export()

    def reload_study(self):
        self.study = open_study(self.study.path)
        self.runs = RunEngine(self.study)

    def get_participant(self, index):
        return self.participants[-1 - index % len(self.participants)]

    def get_score(self, participant):
        return participant.shown_count if participant.guess == "kite" or self.accepted else LAST_SHOWN

    def send_actions(self, participant_id, *actions):
        with start_transaction(self.engine) as connection:
            for kind, value in actions:
                step = self.runs.read(connection, TokenOwner(participant_id)).step
                message = Message(step=step, key="key", actions=[{"type": kind, "value": value}])
                view = self.runs.apply_message(connection, TokenOwner(participant_id), message)
        return view

    def set_excluded(self, participant, excluded):
        with start_transaction(self.engine) as connection:
            set_excluded(connection, participant.id, excluded)

    def read_state(self):
        with start_transaction(self.engine, "read") as connection:
            tables = (schema.runs, schema.facts, schema.ledger)
            return [connection.execute(t.select().order_by(*t.primary_key)).all() for t in tables]

    def enrol(self, task):
        self.join_count += 1
        prolific_id = f"{self.join_count:024x}"
        with start_transaction(self.engine) as connection:
            owner, _ = enrol_visitor(connection, self.study, task, {"PROLIFIC_PID": prolific_id}, admit=True)
        self.send_actions(owner.participant, ("agree", self.runs.consent_version), ("start", ""))
        with start_transaction(self.engine) as connection:
            trial = connection.execute(schema.trials.select().filter_by(participant=owner.participant)).one()
            connection.execute(schema.runs.update(), {"lease_until": 0})  # This allows late finishers.
        self.participants.append(Participant(owner.participant, prolific_id, task, trial.ordering))

    @rule()
    def join(self):
        for task in ("reveal", "select"):
            with suppress(EnrolmentRejectedError, DissonanceError):
                try:
                    return self.enrol(task)
                except FreezeRequiredError:
                    open_reveal(self.study, "real")
                    self.frozen_from = [p for p in self.participants if p.is_valid]
                    return self.enrol(task)
        return None

    @precondition(lambda self: any(p.status == "active" for p in self.participants))
    @rule(index=INDEX, shown_count=SHOWN, guess=st.sampled_from(["kite", "glider"]))
    def submit_answer(self, index, shown_count, guess):
        active = [p for p in self.participants if p.status == "active"]
        participant = active[-1 - index % len(active)]
        actions = [("pick", shown_count), ("submit", "")]
        if participant.task == "reveal":
            actions = [("more", "")] * (shown_count - 1) + [("guess", guess)]
            if guess != "kite" and not self.accepted:
                actions += [("more", "")] * (LAST_SHOWN - shown_count) + [("guess", "kite")]
            actions.append(("rate", 1))
        assert self.send_actions(participant.id, *actions)["code"] == "DONE"
        participant.status, participant.shown_count, participant.guess = "complete", shown_count, guess
        self.finishers.append(participant)

    @rule(answers=st.lists(st.tuples(SHOWN, st.sampled_from(["kite", "glider"])), min_size=1, max_size=3))
    def join_and_answer(self, answers):
        for shown_count, guess in answers:
            self.join()
            if any(p.status == "active" for p in self.participants):
                self.submit_answer(0, shown_count, guess)

    @precondition(lambda self: self.participants)
    @rule(index=INDEX)
    def withdraw(self, index):
        participant = self.get_participant(index)
        for entrant, best in self.list_winners(final=False):
            if entrant is participant:
                self.reserved.add(participant.prolific_id)
                self.winning_scores[participant.ordering, participant.id] = best
        view = self.send_actions(participant.id, ("withdraw", ""))
        assert (view["page"], view["code"]) == ("withdrawn", "DONE" if participant.guess else "NO")
        participant.status = "withdrawn"

    @precondition(lambda self: self.participants)
    @rule(index=INDEX, undo=st.booleans())
    def toggle_exclusion(self, index, undo):
        participant, before = self.get_participant(index), self.read_state()
        if participant.returned:
            with pytest.raises(DissonanceError, match="cannot be included"):
                self.set_excluded(participant, False)
            assert self.read_state() == before
            return
        self.set_excluded(participant, not participant.excluded)
        if undo:
            self.set_excluded(participant, participant.excluded)
            assert self.read_state() == before
        else:
            participant.excluded = not participant.excluded
            participant.excluded_manually = participant.excluded

    @precondition(lambda self: self.participants)
    @rule(index=INDEX, status=st.sampled_from(["RETURNED", "APPROVED"]))
    def reconcile_submission(self, index, status):
        participant, file = self.get_participant(index), self.study.path.with_name("submissions.csv")
        file.write_text(f"Submission id,Participant id,Status\ns,{participant.prolific_id},{status}\n")
        reconcile(self.study, [file])
        participant.excluded_manually &= participant.excluded
        if status == "RETURNED" and participant.status != "withdrawn":
            participant.returned = participant.excluded = True
        elif status == "APPROVED":
            participant.returned, participant.excluded = False, participant.excluded_manually

    @precondition(lambda self: self.participants)
    @rule(undo=st.booleans())
    def accept(self, undo):
        before = self.read_state()
        accept_guess(self.study, "kite", "glider")
        if undo and not self.accepted:
            accept_guess(self.study, "kite", "glider", accepted=False)
            assert self.read_state() == before
        else:
            self.accepted = True
        self.reload_study()

    @precondition(lambda self: self.participants)
    @rule(index=INDEX)
    def erase(self, index):
        participant = self.get_participant(index)
        with warnings.catch_warnings(action="ignore"):
            erase_participant(self.study, participant.id)
        self.participants.remove(participant)
        participant.status = "erased"
        if participant.prolific_id in self.reserved:
            self.reserved.remove(participant.prolific_id)
            del self.winning_scores[participant.ordering, participant.id]

    @precondition(lambda self: self.study.settings.select.people)
    @rule(closed=st.booleans())
    def close_select(self, closed):
        with suppress(DissonanceError), start_transaction(self.engine) as connection:
            set_task_closed(connection, self.study, "select", closed=closed)

    @rule(people_count=st.integers(2, 4))
    def plan(self, people_count):
        quota = self.study.settings.select.people
        is_complete = sum(p.is_valid and p.task == "select" for p in self.participants) >= quota
        with suppress(DissonanceError):
            plan_study(self.study, people_count)
        self.reload_study()
        assert not is_complete or self.study.settings.select.people == quota

    def list_winners(self, final):
        """Return each unpaid winner with the slot's score to match."""
        slots, winners, quota = defaultdict(list), [], self.study.settings.reveal.people
        for participant in self.finishers:
            if participant.is_valid and participant.task == "reveal":
                slots[participant.ordering].append(participant)
        for ordering, entrants in slots.items():
            recorded = [score for p, score in self.winning_scores.items() if p[0] == ordering]
            best = min(*map(self.get_score, entrants[:quota]), *recorded, LAST_SHOWN)
            if final or len(entrants) >= quota:
                winners += [(p, best) for p in entrants if self.get_score(p) <= best]
        return [(p, best) for p, best in winners if p.prolific_id not in self.paid]

    @precondition(lambda self: self.frozen_from is not None)
    @rule(final=st.booleans())
    def write_bonus_batch(self, final):
        expected, self.reserved = dict.fromkeys(self.reserved, 3), set()
        for participant, best in self.list_winners(final):
            self.winning_scores[participant.ordering, participant.id] = best
            expected[participant.prolific_id] = 3
        files = write_bonuses(self.study, final=final).files
        assert sum((Counter(file.cents) for file in files), Counter()) == Counter(expected)
        self.paid |= expected.keys()

    @precondition(lambda self: self.participants)
    @rule()
    def export(self):
        files = read_export(self.study).files

        def read_ids(name, query="participant != ''"):
            return (
                set(pd.read_csv(io.StringIO(files[name])).query(query)["participant"])
                if name in files
                else set()
            )

        valid = {p.id for p in self.participants if p.is_valid}
        assert read_ids("selections.csv") | read_ids("recognitions.csv") == valid
        assert read_ids("guesses.csv") <= valid
        consenting = {
            p.id for p in self.participants if p.status != "withdrawn" and not (p.returned and p.excluded)
        }
        assert read_ids("actions.csv", "type != 'withdraw'") == consenting

    @invariant()
    def check_freeze(self):
        with start_transaction(self.engine, "read") as connection:
            names, remaining = read_ordering_names(connection, "real"), list_removed_selectors(connection)
        expected_names = ["human", "net"] if self.study.settings.select.people else ["net"]
        assert names == ([] if self.frozen_from is None else expected_names)
        assert remaining == sorted(p.id for p in self.frozen_from or [] if not p.is_valid)


TestStudyMachine = StudyMachine.TestCase
TestStudyMachine.settings = settings(max_examples=8, stateful_step_count=25)
