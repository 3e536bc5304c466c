"""The life cycle of a run: consent, trials, and completion or withdrawal. Each call needs one transaction."""

import time
from collections import Counter
from typing import Literal

from pydantic import Field

from dissonance.collect import tasks
from dissonance.collect.enrolment import TokenOwner, assign_trials, create_repeat_error
from dissonance.collect.payments import reserve_bonuses
from dissonance.collect.protocol import (
    compute_version,
    get_wording,
    read_protocol,
    read_rules,
    record_protocol,
)
from dissonance.collect.recruiters import (
    PAID_STATUSES,
    PAYING_RECRUITERS,
    RECRUITERS,
    build_exit,
    can_stop_early,
    format_money,
    get_recruiter_url,
)
from dissonance.collect.tasks import Action, InvalidActionError, State
from dissonance.io.text import StrictModel
from dissonance.study.database import PRE_MOVE_FILE, Connection, open_sqlite_transaction, open_transaction
from dissonance.study.directory import Study
from dissonance.study.identity_queries import schedule_credit
from dissonance.study.ledger_queries import insert_reward
from dissonance.study.run_queries import (
    WITHDRAWAL_REQUESTED,
    Run,
    delete_answers,
    insert_actions,
    read_run,
    update_run,
)
from dissonance.study.trial_queries import list_trials, read_trial, save_gold, save_trial_result


class UnknownRunError(InvalidActionError):
    def __init__(self) -> None:
        super().__init__("The token matches no run of this study.")


class Message(StrictModel):
    """A browser's request: actions within one trial, which are stored atomically."""

    step: int = Field(ge=0)
    """The number of stored actions, according to the sender."""
    key: str = Field(pattern=r"^[\w-]{1,40}$")
    """The idempotency key, which is the same in each retry."""
    actions: list[Action] = Field(min_length=1, max_length=100)
    signals: list[Literal["pasted", "left_tab", "automation"]] = Field([], max_length=100)


class RunEngine:
    """Applies a snapshot of a study's rules and wording to its runs."""

    def __init__(self, study: Study) -> None:
        self.study, self.wording = study, get_wording(study)
        with open_transaction(study, "read") as connection:
            self.protocol = read_protocol(connection, study)
            self.rules = read_rules(connection, study)
        self.consent_version, self.wording_version = (
            compute_version(study.settings.text.consent),
            compute_version(self.wording),
        )

    def read(self, connection: Connection, owner: TokenOwner, *, lock: bool = False) -> Run:
        run = read_run(connection, owner.participant, lock=lock)
        if run is None:
            raise UnknownRunError
        if not owner.can_resume and run.tab not in (None, owner.tab):
            raise create_repeat_error(run.status)
        return run

    def get_page_settings(self) -> State:
        """Return the settings that every page needs. They require no token."""
        settings, recruiter = self.study.settings, self.study.settings.recruiter
        bonus = settings.reveal.bonus_cents if recruiter.name in PAYING_RECRUITERS else 0
        return {
            "text": self.wording,
            "wording": self.wording_version,
            "tasks": tasks.list_tasks(self.study),
            "fill": settings.fill,
            "guesses": settings.reveal.guesses,
            "bonus": format_money(bonus / 100, recruiter.currency) if bonus else "",
            "recruiter": RECRUITERS[recruiter.name].title,
            "recruiter_url": get_recruiter_url(self.study),
        }

    def build_view(self, run: Run) -> State:
        """Return the part of `run` that its browser may see."""
        view = {
            "step": run.step,
            "page": run.status,
            "wording": self.wording_version,
            "preview": run.mode == "preview",
            "marking": run.task == "gold",
        }
        if run.status == "arrived":  # Sent together, so that `version` always matches `form`.
            form = self.wording["consent"]
            return view | {"page": "consent", "version": self.consent_version, "form": form}
        if run.status != "active":
            view |= run.state or {}
            if _has_withdrawal_request(run):
                view |= {"page": "withdrawn", "earned": True, "kept": True, "score": {}}
            if run.mode == "real":
                view |= build_exit(
                    self.study.settings.get_posting(run.task),
                    run.participant,
                    earned=run.status in PAID_STATUSES or "earned" in view,
                    screened_out=run.status == "screened_out" or run.position < run.total,
                )
            return view
        view |= {"position": run.position, "total": run.total} | tasks.build_view(self.rules, run.state)
        if run.mode == "simulated":  # Creating such a run requires the study's secret.
            key = {name: run.state[name] for name in ("image", "segments")}
            view["answer_key"] = key | {"label": self.rules.get_label(key)}
        return view

    def apply_message(self, connection: Connection, owner: TokenOwner, message: Message) -> State:
        """Apply `message` idempotently. If `message.step` is wrong, nothing changes and the view is stale."""
        run, actions, now = self.read(connection, owner, lock=True), message.actions, time.time()
        last = next((action for action in actions if action.type == "withdraw"), actions[-1])
        if last.type == "withdraw":  # It applies at any `step`, and discards the message's other actions.
            if run.status in ("declined", "withdrawn") or (run.task, run.status) == ("gold", "complete"):
                return self.build_view(run) | {"stale": False}
            actions, changes = [last], self._withdraw(connection, run, owner, now)
        elif message.step != run.step:
            return self.build_view(run) | {"stale": message.key != run.last_key}
        elif run.status == "active":
            changes = self._apply_actions(connection, run, actions, now)
        elif run.status != "arrived" or last.type not in ("agree", "decline") or len(actions) > 1:
            raise InvalidActionError(
                f"Action {last.type!r} is not valid for a run with status {run.status!r}."
            )
        elif last.type == "decline":
            changes = self._discard_run(connection, run, now)
        elif last.value != self.consent_version:
            return self.build_view(run) | {"stale": True}
        else:
            changes = self._start_run(connection, run, now) | {"tab": owner.tab}
        if message.signals and last.type not in ("decline", "withdraw"):
            changes["flags"] = Counter(changes.get("flags", run.flags)) + Counter(message.signals)
        changes |= {"step": run.step + len(actions), "last_key": message.key}
        update_run(connection, run.participant, changes)
        common = {"participant": run.participant, "position": run.position, "received": now}
        log = [
            common
            | {"step": step, "type": action.type, "value": str(action.value), "seconds": action.seconds}
            for step, action in enumerate(actions, run.step)
        ]
        insert_actions(connection, log)
        saved = run._replace(**{name: changes[name] for name in Run._fields if name in changes})
        return self.build_view(saved) | {"stale": False}

    def _start_run(self, connection: Connection, run: Run, now: float) -> State:
        changes = {}
        if run.mode != "preview":  # A preview's trials are chosen when it is made.
            changes = assign_trials(connection, self.study, run, now)
        if run.mode == "real":
            record_protocol(connection, self.protocol, self.wording)
        has_checks = bool(list_trials(connection, run.participant, "check"))
        first = read_trial(connection, run.participant, 0) | {"checks": has_checks}
        return changes | {
            "status": "active",
            "state": tasks.start_trial(first, now, instruct=True),
            "consent_version": self.consent_version,
            "wording_version": self.wording_version,
            "started": now,
            "lease_until": now + 60 * self.study.settings.server.first_lease_minutes,
        }

    def _apply_actions(self, connection: Connection, run: Run, actions: list[Action], now: float) -> State:
        # An invalid message stores nothing, so an error after a guess would test that guess at no cost.
        if run.mode != "simulated" and any(a.type not in ("pick", "unpick") for a in actions[:-1]):
            raise InvalidActionError("In `actions`, only 'pick' or 'unpick' may precede another action.")
        state = run.state
        for action in actions:
            state = tasks.advance(self.rules, state, action)
        if state["phase"] != "done":
            return {"state": state}
        return self._finish_trial(connection, run, state, now)

    def _finish_trial(self, connection: Connection, run: Run, state: State, now: float) -> State:
        settings, result = self.study.settings, state["result"]
        save_trial_result(connection, run, result)
        flags = Counter(run.flags) + Counter(
            fast=int(min(result["seconds"], now - state["opened"]) < settings.server.fast_seconds),
            failed_check=int(state["role"] == "check" and not result["passed"]),
            skipped=int(result.get("skipped", False)),
        )
        position = run.position + 1
        score = {"score": tasks.TASKS[state["task"]].update_score(self.rules, state)}
        changes = {"flags": flags, "position": position}
        failed = run.mode == "real" and flags["failed_check"] > settings.select.failures_allowed
        if failed and not can_stop_early(settings.get_posting(run.task)):
            failed = False
            if flags["failed_check"] > run.flags.get("failed_check", 0):
                changes |= {"excluded": True, "exclusion": "failed_checks"}
        if failed or position == run.total:
            if run.mode == "real":
                self._record_pay(connection, run, now)
            elif run.task == "gold":
                save_gold(connection, run.participant)
            return changes | {
                "status": "screened_out" if failed else "complete",
                "state": score,
                "finished": now,
            }
        next_trial = read_trial(connection, run.participant, position) | score
        return changes | {
            "state": tasks.start_trial(next_trial, now, instruct=next_trial["task"] != state["task"]),
            # Only progress renews a lease, so that idle clicks cannot hold slots indefinitely.
            "lease_until": now + 60 * settings.server.lease_minutes,
        }

    def _record_pay(self, connection: Connection, run: Run, now: float) -> None:
        cents = round(100 * self.study.settings.get_posting(run.task).reward)
        insert_reward(connection, run.participant, cents, now)
        schedule_credit(connection, run.participant, now)

    def _withdraw(self, connection: Connection, run: Run, owner: TokenOwner, now: float) -> State:
        """Withdraw a run, which keeps its pay, credit and earned bonuses if it has finished.

        Anyone who knows a recruiter's id can get a token for its run. So a finished run is deleted only by
        the tab that consented, or by a token from the dashboard; any other token excludes it.
        """
        if run.mode == "real" and run.status in PAID_STATUSES:
            reserve_bonuses(connection, self.study, run.participant)
            if owner.tab not in ("", run.tab):
                return {"excluded": True, "exclusion": WITHDRAWAL_REQUESTED}
        return self._discard_run(connection, run, now)

    def _discard_run(self, connection: Connection, run: Run, now: float) -> State:
        """Decline or withdraw `run`, deleting its answers. Its row stays, so that its id cannot enrol again.

        A run that had finished keeps its pay or credit, which its state records as `earned`.
        """
        earned = run.mode == "real" and run.status in PAID_STATUSES
        changes = {
            "status": "declined" if run.status == "arrived" else "withdrawn",
            "state": {"earned": True} if earned else None,
            "flags": {},
            "finished": now,
        }
        delete_answers(connection, run.participant)
        if earned and (self.study.path / PRE_MOVE_FILE).exists():
            with open_sqlite_transaction(self.study.path / PRE_MOVE_FILE) as retained:
                delete_answers(retained, run.participant)
                update_run(retained, run.participant, changes)
        return changes


def _has_withdrawal_request(run: Run) -> bool:
    return run.status in PAID_STATUSES and run.excluded and run.exclusion == WITHDRAWAL_REQUESTED
