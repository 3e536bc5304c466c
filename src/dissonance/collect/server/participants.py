"""The routes for participants' browsers, and their limits on request rate and size."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from dissonance.collect.enrolment import (
    EnrolmentRejectedError,
    FreezeRequiredError,
    SlotsReservedError,
    TokenOwner,
    create_token,
    enrol_visitor,
    find_open_task,
    preempt_lease,
    record_rejection,
    verify_token,
)
from dissonance.collect.orderings import open_reveal
from dissonance.collect.previews import start_recruiter_preview
from dissonance.collect.recruiters import get_credit_status, is_recruiter_preview
from dissonance.collect.runs import Message, RunEngine, UnknownRunError
from dissonance.collect.server.pictures import ImageRenderer
from dissonance.collect.server.writer import Writer, log
from dissonance.collect.tasks import InvalidActionError, authorize_image
from dissonance.errors import DissonanceError
from dissonance.io.text import StrictModel
from dissonance.study.database import Connection
from dissonance.study.directory import Study
from dissonance.study.run_queries import Run, create_run

MAX_BODY_BYTES = 16 * 1024
MAX_KEYS = 100_000

Body = TypeVar("Body", bound=BaseModel)


class RateLimiter:
    """A token bucket for each key, in this process's memory: `burst` at once, then `per_second`."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second, self._burst = per_second, burst
        self._levels: dict[str, tuple[float, float]] = {}

    def try_acquire(self, key: str, cost: float = 1) -> bool:
        now = time.monotonic()
        level, last_time = self._levels.pop(key, (self._burst, now))
        level = min(self._burst, level + (now - last_time) * self._per_second)
        allowed = level >= cost
        self._levels[key] = (level - cost if allowed else level, now)
        if len(self._levels) > MAX_KEYS:
            del self._levels[next(iter(self._levels))]
        return allowed

    def require(self, key: str) -> None:
        if not self.try_acquire(key):
            raise HTTPException(429, "Too many requests. Wait a moment.", {"Retry-After": "1"})


async def read_body(request: Request, schema: type[Body]) -> Body:
    too_large = HTTPException(
        413, f"The request body exceeds {MAX_BODY_BYTES} bytes.", {"Connection": "close"}
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    try:
        return schema.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors()[0]
        raise HTTPException(
            400, f"{'.'.join(map(str, problem['loc'])) or 'body'}: {problem['msg']}"
        ) from None


T = TypeVar("T")
Work = Callable[[Connection], T]

_FREEZE_RETRY_SECONDS = 1


class JoinRequest(StrictModel):
    task: str | None = None
    query: dict[str, str] = Field(default_factory=dict)
    simulated: bool = False


def get_bearer_token(request: Request) -> str:
    return request.headers.get("authorization", "").removeprefix("Bearer ")


def require_secret(study: Study, request: Request) -> None:
    if not hmac.compare_digest(get_bearer_token(request).encode(), study.secret.encode()):
        raise HTTPException(401, "That is not this study's secret.")


class ParticipantRoutes:
    def __init__(self, study: Study, writer: Writer, renderer: ImageRenderer) -> None:
        self._study, self._writer = study, writer
        self._runs, self._renderer = RunEngine(study), renderer
        limits = study.settings.server
        self._arrivals = RateLimiter(limits.arrivals_per_hour / 3600, limits.arrivals_per_hour)
        self._joins = RateLimiter(
            limits.requests_per_second, 5 * limits.requests_per_second + limits.arrivals_per_hour
        )
        self._requests = RateLimiter(limits.requests_per_second, 5 * limits.requests_per_second)
        self._origins: dict[str, str] = {}  # The address that each run came from, in memory only.
        self._freeze_lock = asyncio.Lock()
        self._next_freeze_time = 0.0

    def get_routes(self) -> list[Route]:
        return [
            Route("/api/act", self.handle_actions, methods=["POST"]),
            Route("/api/picture/{position:int}/{part}/{number:int}", self.get_picture),
            Route("/api/state", self.get_state),
            Route("/api/join", self.join, methods=["POST"]),
            Route("/api/settings", self.get_settings),
        ]

    async def reload(self, study: Study) -> None:
        """Switch to `study` and its current scoring. Rate limits do not change."""
        self._runs, self._study = await run_in_threadpool(RunEngine, study), study

    async def get_settings(self, request: Request) -> Response:
        return JSONResponse(self._runs.get_page_settings())

    async def join(self, request: Request) -> Response:
        """Return a run's token. It is a POST, so that a crawler that fetches a link creates no run."""
        arrival = await read_body(request, JoinRequest)
        if arrival.simulated:
            require_secret(self._study, request)
            owner = TokenOwner(await self._submit_with_freeze(self._create_simulated_run))
        else:
            async with self._count_rejections():
                owner = await self._enrol(arrival, request.client.host if request.client else "")
        return JSONResponse({"token": create_token(self._study, *owner)})

    async def get_state(self, request: Request) -> Response:
        run = await self._read_run(request)
        # Except at a kiosk, an excluded run can still finish and be paid.
        if "kiosk" in request.query_params and run.excluded and run.status in ("arrived", "active"):
            return JSONResponse({"page": "excluded"})
        view = self._runs.build_view(run)
        if view.get("credit"):
            read_status = partial(get_credit_status, participant=run.participant)
            view["credit_status"] = await self._writer.submit(read_status)
        return JSONResponse(view)

    async def handle_actions(self, request: Request) -> Response:
        owner = self._authenticate(request)
        message = await read_body(request, Message)
        work = partial(self._runs.apply_message, owner=owner, message=message)
        if message.actions[0].type != "agree":
            return JSONResponse(await self._writer.submit(work, run=owner.participant))
        if owner.participant.startswith("simulated-"):
            return JSONResponse(await self._submit_with_freeze(work))
        async with self._count_rejections():  # Consent assigns slots, and there may be none left.
            return JSONResponse(
                await self._submit_with_preemption(self._origins.get(owner.participant), work)
            )

    async def get_picture(self, request: Request) -> Response:
        """Return an image of the current trial, if `authorize_image` allows it."""
        run, parameters = await self._read_run(request), request.path_params
        if run.status != "active" or run.position != parameters["position"]:
            raise InvalidActionError(f"position={parameters['position']} is not the run's current trial.")
        image, segment = authorize_image(
            self._runs.rules, run.state, parameters["part"], parameters["number"]
        )
        if segment is not None:
            piece = await self._renderer.submit(self._renderer.render_piece, image, segment)
            return Response(piece.png, headers={"X-Frame": piece.frame}, media_type="image/png")
        if parameters["part"] == "outlines":
            return JSONResponse(await self._renderer.submit(self._renderer.trace_outlines, image))
        return Response(await run_in_threadpool(self._renderer.read_png, image), media_type="image/png")

    def _authenticate(self, request: Request) -> TokenOwner:
        owner = verify_token(self._study, get_bearer_token(request))
        if owner is None:
            raise UnknownRunError
        if not owner.participant.startswith("simulated-"):
            self._requests.require(owner.participant)
        return owner

    async def _read_run(self, request: Request) -> Run:
        owner = self._authenticate(request)
        return await self._writer.submit(lambda c: self._runs.read(c, owner), run=owner.participant)

    async def _enrol(self, arrival: JoinRequest, address: str) -> TokenOwner:
        self._joins.require(address)
        admit, is_new = self._arrivals.try_acquire(address), False

        def enrol(connection: Connection) -> tuple[TokenOwner, bool]:
            if is_recruiter_preview(self._study.settings.recruiter, arrival.query):
                participant = start_recruiter_preview(connection, self._study, arrival.task, admit=admit)
                return TokenOwner(participant), True
            return enrol_visitor(connection, self._study, arrival.task, arrival.query, admit=admit)

        try:
            owner, is_new = await self._submit_with_preemption(address, enrol)
        finally:
            if admit and not is_new:  # Only a new run counts against its address.
                self._arrivals.try_acquire(address, -1)
        self._origins.setdefault(owner.participant, address)
        if len(self._origins) > MAX_KEYS:
            del self._origins[next(iter(self._origins))]
        return owner

    @asynccontextmanager
    async def _count_rejections(self) -> AsyncIterator[None]:
        try:
            yield
        except EnrolmentRejectedError as error:
            await self._writer.submit(partial(record_rejection, page=error.page))
            raise

    def _create_simulated_run(self, connection: Connection) -> str:
        find_open_task(connection, self._study, "simulated", time.time())
        return create_run(connection, "simulated")

    async def _submit_with_preemption(self, address: str | None, work: Work[T]) -> T:
        """Submit `work`, ending other addresses' idle leases while they block it."""
        while True:
            try:
                return await self._submit_with_freeze(work)
            except SlotsReservedError as error:
                if not address or not await self._writer.submit(
                    partial(preempt_lease, task=error.task, origins=self._origins, address=address)
                ):
                    raise

    async def _submit_with_freeze(self, work: Work[T]) -> T:
        """Submit `work`. On `FreezeRequiredError`, freeze the orderings and retry once."""
        try:
            return await self._writer.submit(work)
        except FreezeRequiredError as due:
            async with self._freeze_lock:
                if due.mode == "simulated":
                    try:
                        await run_in_threadpool(open_reveal, self._study, due.mode)
                    except DissonanceError as error:  # The cause is sent only to holders of the secret.
                        raise EnrolmentRejectedError("not_open", str(error)) from None
                elif time.monotonic() >= self._next_freeze_time:
                    try:
                        await run_in_threadpool(open_reveal, self._study, due.mode)
                    except DissonanceError as error:
                        log.warning("%s", error)
                    self._next_freeze_time = time.monotonic() + _FREEZE_RETRY_SECONDS
        try:
            return await self._writer.submit(work)
        except FreezeRequiredError:
            raise EnrolmentRejectedError("not_open") from None
