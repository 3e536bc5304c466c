"""The ASGI application of one study, and its server. Its pages' URLs are relative, so it works under any
path.
"""

import asyncio
import errno
import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dissonance.collect.enrolment import EnrolmentRejectedError
from dissonance.collect.preparation import check_servable
from dissonance.collect.protocol import check_protocol
from dissonance.collect.runs import UnknownRunError
from dissonance.collect.server.credit import grant_credit
from dissonance.collect.server.dashboard import Dashboard
from dissonance.collect.server.live import LiveStudy
from dissonance.collect.server.participants import ParticipantRoutes
from dissonance.collect.server.pictures import ImageRenderer
from dissonance.collect.server.writer import DatabaseUnavailableError, Writer, log
from dissonance.collect.tasks import InvalidActionError, list_tasks
from dissonance.errors import DissonanceError
from dissonance.study.database import open_database, open_transaction
from dissonance.study.directory import Study, acquire_lock_or_fail, open_study

STUDY_VARIABLE, ADDRESS_VARIABLE = "DISSONANCE_STUDY", "DISSONANCE_ADDRESS"

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = [
    (b"cache-control", b"no-store"),
    (
        b"content-security-policy",
        b"default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; frame-ancestors 'none'",
    ),
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
]


def create_app(study: Study, address: str = "") -> Starlette:
    writer, renderer = Writer(open_database(study)), ImageRenderer(study)
    participants = ParticipantRoutes(study, writer, renderer)
    live = LiveStudy(study, writer, participants.reload)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        background_tasks = [asyncio.create_task(writer.serve())]
        if "reveal" in list_tasks(study) and study.settings.reveal.people:
            background_tasks.append(asyncio.create_task(renderer.preload_images()))
        if study.settings.recruiter.name == "sona":
            background_tasks.append(asyncio.create_task(grant_credit(study.settings, writer)))
        yield
        for task in background_tasks:
            task.cancel()
        writer.close()

    pages = {"dashboard": "dashboard.html"} | dict.fromkeys(["", *list_tasks(study)], "index.html")
    pages |= {f"static/{path.name}": path.name for path in _STATIC.iterdir() if path.suffix in _TYPES}
    files = [_create_static_route(f"/{route}", _STATIC / name) for route, name in pages.items()]
    files += [Route(f"/{page}/", _redirect_without_slash) for page in ("dashboard", *list_tasks(study))]
    error_types = (
        HTTPException,
        DissonanceError,
        EnrolmentRejectedError,
        DatabaseUnavailableError,
        ClientDisconnect,
    )
    app = Starlette(
        routes=[*participants.get_routes(), *Dashboard(live, address).get_routes(), *files],
        middleware=[Middleware(_with_headers), Middleware(live.wrap_app)],
        exception_handlers=dict.fromkeys(error_types, _handle_error),
        lifespan=lifespan,
    )
    app.router.redirect_slashes = False  # Its absolute addresses would lose a proxy's path.
    return app


async def _redirect_without_slash(request: Request) -> Response:
    return RedirectResponse(f"..{request.url.path.rstrip('/')}?{request.url.query}".removesuffix("?"))


def _create_static_route(route: str, file: Path) -> Route:
    return Route(route, Response(file.read_bytes(), media_type=_TYPES[file.suffix]), methods=["GET"])


def _with_headers(app: ASGIApp) -> ASGIApp:
    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        async def add_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        await app(scope, receive, add_headers)

    return handle_request


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, EnrolmentRejectedError):
        return JSONResponse({"page": error.page, "error": error.reason}, 429 if error.page == "busy" else 409)
    if isinstance(error, UnknownRunError):
        return JSONResponse({"page": "bad_link", "error": str(error)}, 401)
    if isinstance(error, InvalidActionError) or (
        isinstance(error, DissonanceError) and request.scope["path"].startswith("/api/dashboard/")
    ):
        return JSONResponse({"error": str(error)}, 400)
    if isinstance(error, DissonanceError):  # It may name a file, which a participant must not learn.
        log.error("%s", error)
    return JSONResponse(
        {"error": "The server cannot do that just now. Try again."}, 503, {"Retry-After": "1"}
    )


REQUEST_SECONDS = 30.0


class TimedProtocol(HttpToolsProtocol):
    """Closes a connection whose request is incomplete after `REQUEST_SECONDS`, which uvicorn does not."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()

    def data_received(self, data: bytes | memoryview) -> None:
        self._start_timer()
        super().data_received(data)

    def on_message_complete(self) -> None:
        self._stop_timer()
        super().on_message_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _start_timer(self) -> None:
        if self._timer is None:
            self._timer = self.loop.call_later(REQUEST_SECONDS, self.transport.close)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


# An access log would hold participants' addresses and recruiter ids.
_UVICORN_OPTIONS: dict[str, Any] = {
    "access_log": False,
    "log_level": "warning",
    "server_header": False,
    "ws": "none",
    "http": TimedProtocol,
    "timeout_keep_alive": 75,
    "timeout_graceful_shutdown": 5,
    "timeout_worker_healthcheck": 60,
}


def serve_forever(
    study: Study, host: str, port: int, workers: int, announce: Callable[[str, list[str]], None]
) -> None:
    """Serve until interrupted. `announce` receives the local URL and the network URLs."""
    with acquire_lock_or_fail(study, "serve"):  # Two servers could have read different settings.
        _check_study(study)
        with _open_listener(host, port) as listener:
            port = listener.getsockname()[1]
            local_url, network_urls = list_addresses(host, port)
            address = network_urls[0] if network_urls else ""
            if workers == 1:
                server = uvicorn.Server(uvicorn.Config(create_app(study, address), **_UVICORN_OPTIONS))
                announce(local_url, network_urls)
                return server.run([listener])
        announce(local_url, network_urls)
        os.environ.update({STUDY_VARIABLE: str(study.path), ADDRESS_VARIABLE: address})
        return uvicorn.run(
            f"{__name__}:start_worker",
            factory=True,
            host=host,
            port=port,
            workers=workers,
            **_UVICORN_OPTIONS,
        )


def start_worker() -> ASGIApp:
    """Create the application of one worker process, which stops with its parent."""
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    return create_app(open_study(os.environ[STUDY_VARIABLE]), os.environ[ADDRESS_VARIABLE])


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        signal.raise_signal(signal.SIGTERM)


def list_addresses(host: str, port: int) -> tuple[str, list[str]]:
    """Return the local URL and, if `host` is a wildcard address, the URLs on each network."""
    if host not in ("0.0.0.0", "::"):
        return _format_url(host, port), []
    import psutil

    family, loopback = (socket.AF_INET6, "::1") if ":" in host else (socket.AF_INET, "127.0.0.1")
    active_interfaces = {name for name, state in psutil.net_if_stats().items() if state.isup}
    local_addresses = [
        a.address
        for name, interface_addresses in psutil.net_if_addrs().items()
        if name in active_interfaces
        for a in interface_addresses
        if a.family == family
    ]
    reachable = [ip for ip in map(ip_address, local_addresses) if not ip.is_loopback and not ip.is_link_local]
    return _format_url(loopback, port), [_format_url(str(ip), port) for ip in reachable]


@contextmanager
def serve_in_background(study: Study) -> Iterator[str]:
    """Serve on loopback from a thread. Yields the study's address, with its final slash."""
    _check_study(study)
    server = uvicorn.Server(uvicorn.Config(create_app(study), **_UVICORN_OPTIONS))
    with _open_listener("127.0.0.1", 0) as listener:
        url = _format_url(*listener.getsockname())
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while thread.is_alive() and not server.started:
                time.sleep(0.005)
            yield url
        finally:
            server.should_exit = True
            thread.join()


def _check_study(study: Study) -> None:
    with open_transaction(study) as connection:
        check_protocol(connection, study)
    check_servable(study)


@contextmanager
def _open_listener(host: str, port: int) -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        if error.errno == errno.EADDRINUSE:
            cause = "another program is using it. Choose another with --port"
        raise DissonanceError(f"Cannot listen on {host}, port {port}: {cause}.") from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield listener


def _format_url(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/"
