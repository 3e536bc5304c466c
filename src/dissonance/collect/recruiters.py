"""Each recruiter's link parameters, completion codes and redirects, and the status of SONA credit."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote, urljoin

from dissonance.collect.assignment import get_quota
from dissonance.collect.tasks import list_tasks
from dissonance.errors import DissonanceError, format_list
from dissonance.study.database import Connection
from dissonance.study.directory import Study
from dissonance.study.identity_queries import GRANTED, WAITING, find_identity, list_identities
from dissonance.study.settings import RecruiterSettings

PROLIFIC_COMPLETION_URL = "https://app.prolific.com/submissions/complete?cc="
PROLIFIC_MIN_HOURLY_PAY = {"GBP": 6, "USD": 8}
_SYMBOLS = {"USD": "$", "GBP": "£", "EUR": "€"}


@dataclass(frozen=True)
class Recruiter:
    title: str
    parameters: tuple[str, str, str]
    """The query parameters that hold the person's, the submission's and the project's ids."""
    id_pattern: str
    can_resume: bool
    """Whether ids are hard enough to guess that an id alone may resume a run."""
    required: tuple[str, ...] = ()
    shares_exits: bool = True
    """Whether two postings can have the same `required` settings."""
    link: str = ""
    """The query string to append to a task's URL."""
    home_url: str = ""
    """The redirect for participants who have no code."""


RECRUITERS = {
    "link": Recruiter("", ("id", "", ""), r"(\w[\w.@-]{0,63})?", can_resume=False),
    "prolific": Recruiter(
        "Prolific",
        ("PROLIFIC_PID", "SESSION_ID", "STUDY_ID"),
        r"[A-Za-z0-9]{8,64}",
        can_resume=True,
        required=("complete_code", "no_consent_code"),
        link="?PROLIFIC_PID={{%PROLIFIC_PID%}}&STUDY_ID={{%STUDY_ID%}}&SESSION_ID={{%SESSION_ID%}}",
        home_url="https://app.prolific.com/",
    ),
    "connect": Recruiter(
        "Connect",
        ("participantId", "assignmentId", "projectId"),
        r"[A-Za-z0-9][A-Za-z0-9-]{7,63}",
        can_resume=True,
        required=("complete_url",),
        shares_exits=False,
        home_url="https://connect.cloudresearch.com/",
    ),
    "sona": Recruiter(
        "SONA",
        ("survey_code", "", ""),
        r"[0-9]{2,7}",
        can_resume=False,
        required=("credit_url",),
        shares_exits=False,
        link="?survey_code=%SURVEY_CODE%",
    ),
}
PAYING_RECRUITERS = ("prolific", "connect")
PAID_STATUSES = ("complete", "screened_out")
"""Recruiters do not accept gold as an attention check, so `screened_out` is paid too."""


def format_money(amount: float, currency: str) -> str:
    """Format `amount`, in major units, with its currency symbol."""
    return f"{_SYMBOLS.get(currency, f'{currency} ')}{amount:,.2f}"


def check_recruiter(study: Study) -> None:
    recruiter = RECRUITERS[study.settings.recruiter.name]
    task_by_exits: dict[tuple[str, ...], str] = {}
    for task in filter(lambda task: get_quota(study, task), list_tasks(study)):
        exits = {key: getattr(study.settings.get_posting(task), key) for key in recruiter.required}
        if missing := [key for key, value in exits.items() if not value]:
            raise DissonanceError(
                f"study.toml: [recruiter] needs {format_list(missing)} for {task}, "
                f"as given by {recruiter.title}."
            )
        if "webstudy_credit.aspx" in exits.get("credit_url", "").lower():
            raise DissonanceError(
                f"study.toml: the credit_url for {task} is SONA's client-side completion URL. Use the "
                "server-side one, which has /services/SonaAPI.svc/WebstudyCredit in it."
            )
        other = task_by_exits.setdefault(tuple(exits.values()), task)
        if other != task and not recruiter.shares_exits:
            raise DissonanceError(
                f"study.toml: {task} would report its people to {other}'s posting at {recruiter.title}. Give "
                f"it its own {format_list(exits)} under [{task}.posting], or people = 0 until it has one."
            )


def has_one_link(study: Study) -> bool:
    """Return whether the root URL assigns any open task. A paid posting needs a link to its own task."""
    rewards = (study.settings.get_posting(task).reward for task in list_tasks(study))
    return study.settings.recruiter.name == "link" and not any(rewards)


def build_links(study: Study) -> dict[str, str]:
    """Return the URL suffix for each task, or a single one under "participants"."""
    query = RECRUITERS[study.settings.recruiter.name].link
    if has_one_link(study):
        return {"participants": query}
    return {task: task + query for task in list_tasks(study) if get_quota(study, task)}


def parse_identity(settings: RecruiterSettings, query: Mapping[str, str]) -> dict[str, str] | None:
    """Return a row of `identities` from `query`; None if it has no valid id for this recruiter."""
    recruiter = RECRUITERS[settings.name]
    person, submission, project = (
        query.get(name, "").strip() if name else "" for name in recruiter.parameters
    )
    if not re.fullmatch(recruiter.id_pattern, person):
        return None
    submission, project = (
        text if re.fullmatch(r"[\w-]{1,64}", text) else "" for text in (submission, project)
    )
    return {"recruiter": settings.name, "recruiter_id": person, "submission": submission, "project": project}


def is_prolific_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-fA-F]{24}", text))


def is_recruiter_preview(settings: RecruiterSettings, query: Mapping[str, str]) -> bool:
    """Whether a link came from Prolific's Preview, whose mock ids have about 12 letters and digits."""
    identity = parse_identity(settings, query)
    if settings.name != "prolific" or identity is None:
        return False
    mock_submission = re.fullmatch(r"[a-z0-9]{10,13}", identity["submission"])
    return bool(mock_submission) or not is_prolific_id(identity["recruiter_id"])


def can_stop_early(settings: RecruiterSettings) -> bool:
    """Whether failed checks can end a run. Connect's `complete_url` is only for those who did every trial."""
    return settings.name != "connect" or bool(settings.paid_screen_out_url)


def build_exit(
    settings: RecruiterSettings, participant: str, *, earned: bool, screened_out: bool
) -> dict[str, str | bool]:
    """Return the code, URL or credit flag for a run that has ended."""
    if settings.name == "prolific":
        code = settings.complete_code if earned else settings.no_consent_code
        return {"code": code, "url": PROLIFIC_COMPLETION_URL + quote(code, safe="")}
    if not earned:
        return {}
    if settings.name == "connect":
        return {"url": (screened_out and settings.paid_screen_out_url) or settings.complete_url}
    return {"code": participant, "credit": settings.name == "sona"}


def get_recruiter_url(study: Study) -> str:
    """Return the URL for participants who leave without a code; "" if there is no recruiter."""
    if study.settings.recruiter.name != "sona":
        return RECRUITERS[study.settings.recruiter.name].home_url
    urls = (study.settings.get_posting(task).credit_url for task in list_tasks(study))
    return next((urljoin(url, "/") for url in urls if url), "")


class CreditFailure(NamedTuple):
    participant: str
    survey_code: str
    reason: str
    retrying: bool


def get_credit_status(connection: Connection, participant: str) -> str:
    """Return "granted", "waiting", or "refused" once no retry is due."""
    identity = find_identity(connection, participant=participant)
    if identity and identity.credit == GRANTED:
        return GRANTED
    return WAITING if identity and identity.credit_due is not None else "refused"


def list_credit_failures(connection: Connection) -> list[CreditFailure]:
    return [
        CreditFailure(row.participant, row.recruiter_id, row.credit, row.credit_due is not None)
        for row in sorted(list_identities(connection), key=lambda row: row.recruiter_id)
        if row.credit not in (None, GRANTED, WAITING)
    ]


def describe_credit_failures(connection: Connection) -> list[str]:
    """Return a note for each reason why credit has not been granted."""
    codes = defaultdict(list)
    for failure in list_credit_failures(connection):
        codes[failure.reason.rstrip("."), failure.retrying].append(failure.survey_code)
    notes = []
    for (reason, retrying), survey_codes in codes.items():
        remedy = (
            "The server keeps asking" if retrying else "Ask again from the dashboard, or grant it in SONA"
        )
        notes.append(f"No SONA credit yet for survey code {format_list(survey_codes)}. {reason}. {remedy}.")
    return notes
