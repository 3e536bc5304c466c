"""Reconcile a study with Prolific's export of submissions, the only record of who has returned theirs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dissonance.collect.recruiters import PAID_STATUSES
from dissonance.errors import DissonanceError, format_list
from dissonance.io.files import PathLike
from dissonance.io.tables import Column, read_table, reject_invalid_rows
from dissonance.io.text import normalize_name
from dissonance.study.database import Row, open_transaction
from dissonance.study.directory import open_study
from dissonance.study.identity_queries import list_identities
from dissonance.study.ledger_queries import list_rewards
from dissonance.study.run_queries import WITHDRAWAL_REQUESTED, record_exclusion

_COLUMNS = (
    Column("Submission id", aliases=("session_id",)),
    Column("Participant id"),
    Column("Status"),
)
_EXCLUDED = ("returned", "rejected")
_SUBMITTED = ("awaitingreview", "approved", "partiallyapproved")
_STATUSES = (*_EXCLUDED, *_SUBMITTED, "timedout", "active", "reserved", "screenedout", "unknown")
"""Prolific's, as `normalize_name` leaves them: it writes AWAITING REVIEW and TIMED-OUT."""


@dataclass(frozen=True)
class Submission:
    id: str
    person: str
    status: str


@dataclass
class Reconciliation:
    """Each list holds Prolific's ids of people."""

    matched: int = 0
    excluded: list[str] = field(default_factory=list)
    reincluded: list[str] = field(default_factory=list)
    timed_out: list[str] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        groups = {
            "Returned or rejected, so now left out of the results": self.excluded,
            "No longer returned or rejected, so back in the results": self.reincluded,
            "Finished here but timed out at Prolific, so kept; approve them there": self.timed_out,
            "Submitted at Prolific, but did not finish here": self.unfinished,
            "Finished here, but not in Prolific's export": self.missing,
        }
        lines = [f"{heading} ({len(ids)}): {', '.join(ids)}" for heading, ids in groups.items() if ids]
        return "\n".join([f"Submissions matched to runs: {self.matched}.", *(lines or ["All agree."])])


def reconcile(path: PathLike, files: Sequence[Path], *, dry_run: bool = False) -> Reconciliation:
    """Exclude the runs whose submissions were returned or rejected, and list all else that disagrees."""
    study, submissions = open_study(path), read_submissions(files)
    result = Reconciliation()
    with open_transaction(study) as connection:
        by_person = {run.recruiter_id: run for run in list_identities(connection, recruiter="prolific")}
        rewarded = {reward.participant for reward in list_rewards(connection)}
        matched = _match_submissions(submissions, by_person)
        if not matched:
            raise DissonanceError(
                f"No submission in {format_list(files)} matches a run of {study.path}. Check that the export "
                "is not another study's."
            )
        for person, submission in matched.items():
            run = by_person[person]
            if run.excluded and run.exclusion == WITHDRAWAL_REQUESTED:
                continue
            if submission.status in _EXCLUDED:
                is_recorded = run.excluded and run.exclusion in ("returned", submission.status)
                if not is_recorded and run.status in ("active", *PAID_STATUSES):
                    record_exclusion(connection, run.participant, submission.status)
                    result.excluded.append(person)
            elif run.exclusion and submission.status in _SUBMITTED:
                record_exclusion(connection, run.participant, None)
                if run.excluded and not run.excluded_manually:
                    result.reincluded.append(person)
            elif submission.status == "timedout" and run.participant in rewarded:
                result.timed_out.append(person)
        if dry_run:
            connection.rollback()
    finished = {person: run for person, run in by_person.items() if run.participant in rewarded}
    completed = {matched[person] for person in finished.keys() & matched.keys()}
    postings = {by_person[person].project for person in matched}
    result.matched = len(matched)
    result.unfinished = [s.person for s in submissions if s.status in _SUBMITTED and s not in completed]
    result.missing = sorted(p for p, run in finished.items() if p not in matched and run.project in postings)
    return result


def read_submissions(files: Sequence[Path]) -> list[Submission]:
    by_id: dict[str, Submission] = {}
    for file in files:
        table = read_table(file, _COLUMNS)
        statuses = table["Status"].map(normalize_name)
        reject_invalid_rows(
            table, ~statuses.isin(_STATUSES), "{Status!r} is not a status of a Prolific submission."
        )
        for row in zip(table["Submission id"], table["Participant id"], statuses, strict=True):
            submission = Submission(*row)
            if by_id.setdefault(submission.id, submission) != submission:
                raise DissonanceError(
                    f"Submission {submission.id} has two statuses. Pass only the newest export of each "
                    "posting."
                )
    return list(by_id.values())


def _match_submissions(submissions: list[Submission], by_person: dict[str, Row]) -> dict[str, Submission]:
    """Match each run with its own submission, since a person may have returned another task's.

    A run without a SESSION_ID takes its person's submission that was not returned, if there is one.
    """
    matched = {}
    for submission in sorted(submissions, key=lambda s: (s.person, s.status not in _EXCLUDED)):
        run = by_person.get(submission.person)
        if run and run.submission in ("", submission.id):
            matched[submission.person] = submission
    return matched
