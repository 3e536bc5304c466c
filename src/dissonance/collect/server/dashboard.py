"""The dashboard's overview and its routes. Each route requires the study's secret."""

import base64
import io
import json
import zipfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dissonance.collect.assignment import get_quota
from dissonance.collect.bonus_files import sum_payable_cents
from dissonance.collect.enrolment import create_token, set_excluded
from dissonance.collect.exports import FLAGS, IDENTITIES_FILE, iter_guesses, read_export, read_participants
from dissonance.collect.payments import format_amount
from dissonance.collect.preparation import set_task_closed
from dissonance.collect.previews import start_preview
from dissonance.collect.protocol import accept_guess, read_vocabulary
from dissonance.collect.recruiters import build_links, list_credit_failures
from dissonance.collect.server.live import LiveStudy
from dissonance.collect.server.participants import Body, read_body, require_secret
from dissonance.collect.server.pictures import ImageRenderer
from dissonance.collect.status import StudyStatus, compute_status, get_promised_bonus
from dissonance.collect.vocabulary import get_normalized_forms
from dissonance.errors import DissonanceError
from dissonance.io.text import StrictModel, normalize_name
from dissonance.study.database import Connection, open_transaction, read_fact, write_fact
from dissonance.study.directory import Study
from dissonance.study.identity_queries import list_identities, retry_credit
from dissonance.study.run_queries import Mode, list_removed_selectors
from dissonance.study.trial_queries import count_slot_holders, read_gold, remove_gold

ParticipantRow = dict[str, str | float | None]
"""A row of `participants.csv`, with the run's token, `recruiter_id` and `credit`."""


@dataclass(frozen=True)
class Coverage:
    task: str
    ordering: str
    quota: int
    counts: list[int]
    """Valid responses for each image."""


@dataclass(frozen=True)
class RejectedGuess:
    label: str
    guess: str
    people: int


@dataclass(frozen=True)
class PracticeImage:
    image: str
    label: str
    gold: list[int]


@dataclass(frozen=True)
class Overview(StudyStatus):
    title: str
    links: dict[str, str]
    has_kiosk: bool
    images: list[str]
    coverage: list[Coverage]
    participants: list[ParticipantRow]
    flags: tuple[str, ...]
    rejected: list[RejectedGuess]
    accepted: list[dict[str, str]]
    practice: list[PracticeImage]
    credit_failures: list[dict[str, str | bool]]
    bonuses_due: str
    currency: str


def read_overview(study: Study, mode: Mode) -> Overview:
    settings, has_segments = study.settings, study.manifest.task == "segments"
    with open_transaction(study, "read") as connection:
        status = compute_status(connection, study, mode, served=True)
        coverage = []
        for task in status.tasks:
            filled = count_slot_holders(connection, mode, task.task)
            for ordering in task.orderings or [""]:
                counts = [filled[image, ordering] for image in study.items]
                coverage.append(Coverage(task.task, ordering, get_quota(study, task.task), counts))
        gold = read_gold(connection)
        practice = [s for s in study.stimuli.values() if s.role == "practice" and has_segments]
        is_real, has_typed_guesses = mode == "real", has_segments and settings.design == "crowd"
        return Overview(
            **vars(status),
            title=settings.title,
            links=build_links(study),
            has_kiosk=settings.recruiter.name == "link",
            images=list(study.items),
            coverage=coverage,
            participants=_list_participants(connection, study, mode),
            flags=FLAGS,
            rejected=_list_rejected(connection, study, mode) if has_typed_guesses else [],
            accepted=_list_accepted(connection) if has_typed_guesses else [],
            practice=[PracticeImage(s.id, s.label, gold.get(s.id, [])) for s in practice],
            credit_failures=[failure._asdict() for failure in list_credit_failures(connection) if is_real],
            bonuses_due=format_amount(
                sum_payable_cents(connection, study) if is_real and get_promised_bonus(study) else 0
            ),
            currency=settings.recruiter.currency,
        )


def _list_participants(connection: Connection, study: Study, mode: Mode) -> list[ParticipantRow]:
    people = json.loads(read_participants(connection, mode).to_json(orient="records"))
    ids = {row.participant: row for row in list_identities(connection)}
    for person in people:
        person["token"] = create_token(study, person["participant"])
        if identity := ids.get(person["participant"]):
            person |= {"recruiter_id": identity.recruiter_id, "credit": identity.credit}
    return people


def _list_accepted(connection: Connection) -> list[dict[str, str]]:
    """The synonyms in the locked scoring, which `accept_guess` can remove."""
    locked = read_fact(connection, "protocol")
    synonyms = locked["scoring"]["synonyms"] if locked else {}
    return [{"label": label, "guess": guess} for label in sorted(synonyms) for guess in synonyms[label]]


def _list_rejected(connection: Connection, study: Study, mode: Mode) -> list[RejectedGuess]:
    """Wrong guesses, most frequent first, except those listed in `wrong_answers`."""
    wrong_answers = read_vocabulary(connection, study).wrong
    spellings: dict[str, str] = {}
    typed_by = defaultdict(set)
    for guess in iter_guesses(connection, study, mode):
        label, normalized = study.stimuli[guess.image].label, normalize_name(guess.guess)
        if (
            normalized
            and not guess.right
            and not get_normalized_forms(guess.guess) & wrong_answers.get(label, set())
        ):
            typed_by[label, spellings.setdefault(normalized, guess.guess)].add(guess.participant)
    rejected = [RejectedGuess(label, text, len(people)) for (label, text), people in sorted(typed_by.items())]
    return sorted(rejected, key=lambda guess: -guess.people)


class _OverviewRequest(StrictModel):
    simulated: bool = False


class _PreviewRequest(StrictModel):
    task: str
    images: list[str] = []  # noqa: RUF012 (pydantic copies it)


class _CloseRequest(StrictModel):
    task: str
    closed: bool


class _PauseRequest(StrictModel):
    paused: bool


class _ExcludeRequest(StrictModel):
    participant: str
    excluded: bool


class _AcceptRequest(StrictModel):
    label: str
    guess: str
    accepted: bool


class _ImageRequest(StrictModel):
    image: str


class _ExportRequest(StrictModel):
    recruiter_ids: bool = False


class Dashboard:
    def __init__(self, live: LiveStudy, address: str) -> None:
        """`address` is the study's URL on the local network, or empty."""
        self._live, self._address = live, address
        self._pictures = ImageRenderer(live.study)

    @property
    def _study(self) -> Study:
        return self._live.study

    def get_routes(self) -> list[Route]:
        return [
            self._create_route("overview", _OverviewRequest, self._get_overview),
            self._create_route("preview", _PreviewRequest, self._start_preview),
            self._create_route("pause", _PauseRequest, self._set_paused),
            self._create_route("close", _CloseRequest, self._set_closed),
            self._create_route("exclude", _ExcludeRequest, self._set_excluded),
            self._create_route("accept", _AcceptRequest, self._set_accepted),
            self._create_route("picture", _ImageRequest, self._get_picture),
            self._create_route("remove_gold", _ImageRequest, self._remove_gold),
            self._create_route("retry_credit", StrictModel, self._retry_credit),
            self._create_route("export", _ExportRequest, self._export),
        ]

    def _create_route(self, name: str, schema: type[Body], handle: Callable[[Body], Response]) -> Route:
        async def handle_request(request: Request) -> Response:
            require_secret(self._study, request)
            return await run_in_threadpool(handle, await read_body(request, schema))

        return Route(f"/api/dashboard/{name}", handle_request, methods=["POST"])

    def _get_overview(self, body: _OverviewRequest) -> Response:
        overview = read_overview(self._study, "simulated" if body.simulated else "real")
        notes = [*self._live.notes, *overview.notes]
        return JSONResponse(asdict(overview) | {"address": self._address, "notes": notes})

    def _start_preview(self, body: _PreviewRequest) -> Response:
        participant = start_preview(self._study, {body.task: body.images})
        return JSONResponse({"token": create_token(self._study, participant)})

    def _set_paused(self, body: _PauseRequest) -> Response:
        with open_transaction(self._study) as connection:
            write_fact(connection, "paused", body.paused)
        return JSONResponse({})

    def _set_closed(self, body: _CloseRequest) -> Response:
        with open_transaction(self._study) as connection:
            set_task_closed(connection, self._study, body.task, closed=body.closed)
        return JSONResponse({})

    def _set_excluded(self, body: _ExcludeRequest) -> Response:
        with open_transaction(self._study) as connection:
            set_excluded(connection, body.participant, body.excluded)
            return JSONResponse({"left_in_ordering": body.participant in list_removed_selectors(connection)})

    def _set_accepted(self, body: _AcceptRequest) -> Response:
        try:
            rescored = accept_guess(self._study, body.label, body.guess, accepted=body.accepted)
        except OSError as error:
            raise DissonanceError(f"The server cannot write study.toml: {error.strerror}.") from None
        return JSONResponse(asdict(rescored))

    def _get_picture(self, body: _ImageRequest) -> Response:
        """An image and its segments' outlines, on which to show its gold."""
        self._study.require_segments()
        if body.image not in self._study.stimuli:
            raise DissonanceError(f"The study has no image {body.image!r}.")
        png = base64.b64encode(self._pictures.read_png(body.image)).decode()
        return JSONResponse({"png": png, "outlines": self._pictures.trace_outlines(body.image)})

    def _remove_gold(self, body: _ImageRequest) -> Response:
        with open_transaction(self._study) as connection:
            remove_gold(connection, body.image)
        return JSONResponse({})

    def _retry_credit(self, body: StrictModel) -> Response:
        with open_transaction(self._study) as connection:
            return JSONResponse({"people": retry_credit(connection)})

    def _export(self, body: _ExportRequest) -> Response:
        """Return the pseudonymous files as a zip, or the recruiters' ids alone; never both."""
        export = read_export(self._study)
        if body.recruiter_ids:
            return Response(export.files.get(IDENTITIES_FILE, ""), media_type="text/csv")
        if not export.files:
            raise DissonanceError("The study has no responses yet.")
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in export.files.items():
                if name != IDENTITIES_FILE:
                    archive.writestr(name, text)
        headers = {"X-Simulated": str(export.simulated).lower(), "X-Note": export.note or ""}
        return Response(buffer.getvalue(), headers=headers, media_type="application/zip")
