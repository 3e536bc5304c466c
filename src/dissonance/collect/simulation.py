"""Dry runs: simulated participants fill a study's open slots through its HTTP interface.

They respond to colour contrast near the image's centre, use no model, and do not represent real people.
"""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import httpx
import numpy as np
from pydantic import HttpUrl, TypeAdapter, ValidationError

from dissonance.arguments import Count, Seed, validate_arguments
from dissonance.collect.api import serve_study_in_background
from dissonance.collect.status import compute_status, format_people
from dissonance.collect.tasks import TASKS, State
from dissonance.errors import DissonanceError
from dissonance.io.files import PathLike
from dissonance.progress import Progress, ignore_progress
from dissonance.stats.inference import create_rng
from dissonance.study.database import open_transaction
from dissonance.study.directory import Study, acquire_lock_or_fail, open_study
from dissonance.study.run_queries import delete_simulated_runs
from dissonance.study.trial_queries import get_reported_mode

_CONCURRENCY = 8
_MAX_ATTEMPTS = 6
_MAX_ACTIONS_PER_MESSAGE = 100


def compute_evidence(image: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """Return each segment's share of the evidence by which a simulated person recognises `image`."""
    flat, area = segments.ravel(), np.bincount(segments.ravel())
    y, x = np.indices(segments.shape) / np.reshape(segments.shape, (2, 1, 1)) - 0.5
    means = np.stack(
        [np.bincount(flat, plane.ravel()) / area for plane in (*image.transpose(2, 0, 1), y, x)], 1
    )
    contrast = np.linalg.norm(means[:, :3] - image.mean(axis=(0, 1)), axis=1) + 1
    share = (contrast * np.exp(-(means[:, 3:] ** 2).sum(1) / (2 * 0.3**2))) ** 2
    return share / share.sum()


class SimulatedPerson:
    """The random traits from which each task generates a simulated participant's actions."""

    def __init__(self, rng: np.random.Generator, evidence: Callable[[str], np.ndarray]) -> None:
        self.rng, self.evidence = rng, evidence
        self.noise, self.skill = rng.uniform(0.4, 1), rng.uniform(0.15, 0.85)

    def add_timestamps(self, steps: Sequence[tuple[str, int | str]], pace: float) -> list[dict[str, Any]]:
        """Convert `steps`, each a type and a value, to actions about `pace` seconds apart."""
        times = np.cumsum(pace * self.rng.lognormal(0, 0.3, len(steps))).round(2).tolist()
        return [
            {"type": kind, "value": value, "seconds": t}
            for (kind, value), t in zip(steps, times, strict=True)
        ]


@dataclass(frozen=True)
class Simulation:
    """What a dry run added to a study.

    Attributes
    ----------
    people : int
        How many simulated people took part.
    responses : dict of str to int
        Their responses in each task, without practice and checks.
    notes : list of str
        Why the dry run stopped early, or will not be reported.

    Examples
    --------
    >>> dn.simulate("study", people=10).people
    10
    """

    people: int
    responses: dict[str, int]
    notes: list[str]

    def __str__(self) -> str:
        counts = ", ".join(f"{n:,} in {task}" for task, n in self.responses.items() if n)
        summary = f"{format_people(self.people, 'simulated ')} gave responses: {counts}."
        return "\n".join([summary if self.people else "No slot is open to simulated people.", *self.notes])


@validate_arguments
def simulate(
    study_path: PathLike,
    *,
    url: str | None = None,
    seed: Seed = 0,
    people: Count | None = None,
    fresh: bool = False,
    progress: Progress = ignore_progress,
) -> Simulation:
    """Send simulated people through a study's server, as a dry run.

    They have their own slots and orderings, lock and earn nothing, and say nothing about real people.

    Parameters
    ----------
    study_path : str or Path
        The study's directory.
    url : str, optional
        The address of the study's running server. By default a server is started for the dry run.
    seed : int
        The same seed gives the same responses.
    people : int, optional
        Send at most this many. By default, as many as fill every open slot.
    fresh : bool
        Delete earlier dry runs first.
    progress : callable, optional
        Called with a description, the work done and the total.

    Returns
    -------
    Simulation
        How many people were sent, and how many responses they gave.

    Examples
    --------
    >>> dry_run = dn.simulate("study", people=10)
    >>> dry_run.responses
    {'select': 40, 'reveal': 40}
    """
    study = open_study(study_path)
    with acquire_lock_or_fail(study, "simulate"):
        with open_transaction(study) as connection:
            delete_simulated_runs(connection, everything=fresh)
        return _fill_slots(study, url, seed, people, progress)


def _fill_slots(
    study: Study, url: str | None, seed: int, people: int | None, progress: Progress
) -> Simulation:
    before, target = _count_responses(study)
    shares = cache(lambda image: compute_evidence(study.image(image), study.segments(image)))
    count, done = 0, 0
    notes: list[str] = []
    pending: set[Future[int]] = set()
    with (
        nullcontext(url) if url else serve_study_in_background(study) as address,
        _create_client(address) as client,
        ThreadPoolExecutor(_CONCURRENCY) as pool,
    ):
        # Enrolment is sequential, so that `seed` assigns the same slots however the runs overlap.
        while count != people:
            entry = _send_request(client, "api/join", study.secret, {"simulated": True}).json()
            if token := entry.get("token"):
                entry = _start_run(client, token)
            if entry["page"] == "active":
                person = SimulatedPerson(create_rng(seed, token.partition(".")[0]), shares)
                pending.add(pool.submit(_complete_run, client, token, entry, person))
                count += 1
            elif not pending:
                notes += filter(None, [entry.get("error")])
                break
            if entry["page"] != "active" or len(pending) >= _CONCURRENCY:
                finished, pending = wait(pending, return_when=FIRST_COMPLETED)
                done += sum(future.result() for future in finished)
                progress("Simulating people", done, max(done, target - before.total()))
        for future in pending:
            future.result()
    if notes and not count:
        raise DissonanceError(notes[0])
    after, _ = _count_responses(study)
    with open_transaction(study, "read") as connection:
        if get_reported_mode(connection) == "real":
            notes.append("The study has real people, so its report and export leave out the simulated ones.")
    if count:
        progress("Simulating people", 1, 1)
    return Simulation(count, dict(after - before), notes)


def _count_responses(study: Study) -> tuple[Counter[str], int]:
    with open_transaction(study, "read") as connection:
        tasks = compute_status(connection, study, "simulated").tasks
    return Counter({task.task: task.responses for task in tasks}), sum(task.target for task in tasks)


def _create_client(url: str) -> httpx.Client:
    ssl_context = httpx.create_ssl_context()  # It reads SSL_CERT_FILE, which `trust_env=False` would ignore.
    try:
        # A port above 65535 would wrap around, and the secret would be sent to the wrong port.
        TypeAdapter(HttpUrl).validate_python(url)
        return httpx.Client(base_url=url.partition("?")[0], timeout=120, trust_env=False, verify=ssl_context)
    except (ValidationError, httpx.InvalidURL):
        raise DissonanceError(
            f"url={url!r} is not a valid HTTP URL, such as http://127.0.0.1:8000/."
        ) from None


def _start_run(client: httpx.Client, token: str) -> State:
    view = _send_request(client, "api/state", token).json()
    return _send_actions(client, token, view, [{"type": "agree", "value": view["version"]}])


def _complete_run(client: httpx.Client, token: str, view: State, person: SimulatedPerson) -> int:
    while view["page"] == "active":
        task, phase = TASKS[view["task"]], view["phase"]
        if phase in ("instructions", "feedback"):
            actions: list[State] = [{"type": "start" if phase == "instructions" else "next"}]
        else:
            _send_request(
                client,
                f"api/picture/{view['position']}/{'piece' if task.uses_orderings else 'whole'}/0",
                token,
            )
            actions = task.simulate(person, view)
        trials = view["total"]
        for start in range(0, len(actions), _MAX_ACTIONS_PER_MESSAGE):
            view = _send_actions(client, token, view, actions[start : start + _MAX_ACTIONS_PER_MESSAGE])
    return trials


def _send_actions(client: httpx.Client, token: str, view: State, actions: list[State]) -> State:
    message = {"step": view["step"], "key": secrets.token_hex(8), "actions": actions}
    return _send_request(client, "api/act", token, message).json()


def _send_request(client: httpx.Client, path: str, token: str, body: object = None) -> httpx.Response:
    """Send a request with retries. A 409, for a rejected enrolment, is returned and not raised."""
    for attempt in range(_MAX_ATTEMPTS):
        time.sleep(0.05 * (2**attempt - 1))
        try:
            headers = {"Authorization": f"Bearer {token}"}
            response = client.request("POST" if body else "GET", path, json=body, headers=headers)
        except httpx.TransportError as error:
            cause = str(error) or type(error).__name__
            continue
        if response.status_code in (200, 409) and "html" not in response.headers.get("content-type", "html"):
            return response
        cause = f"HTTP {response.status_code}, {response.text[:200]}"
        if response.status_code < 500:
            cause += ". Check that `url` is this study's server."
            break
    raise DissonanceError(f"The dry run stopped at {client.base_url}: {cause}")
