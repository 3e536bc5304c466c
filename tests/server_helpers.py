"""Studies, servers and HTTP clients for tests of collection."""

import secrets
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.parse import urljoin

import httpx
import numpy as np
import pandas as pd
import psutil
import sqlalchemy as sa
import tomlkit
from builders import make_grid_segments

from dissonance.collect.preparation import plan_design
from dissonance.study.database import open_transaction
from dissonance.study.directory import Label, Manifest, Stimulus, create_study, open_study
from dissonance.study.imported import store_import
from dissonance.study.schema import trials
from dissonance.study.settings import Settings

http = httpx.Client(
    trust_env=False, timeout=60, limits=httpx.Limits(max_connections=None, max_keepalive_connections=12)
)

PROLIFIC = {"name": "prolific", "complete_code": "DONE", "no_consent_code": "NO"}
UNLIMITED = {"arrivals_per_hour": 100_000, "requests_per_second": 100_000}


def make_study(
    path, classes=("kite", "teapot"), per_class=1, practice=(), models=(), task="segments", **settings
):
    """Noise images `<class>-<n>` in a 3 × 4 grid. A model's values run 0 to 11, rolled by its index."""
    rng = np.random.default_rng(0)
    segments = make_grid_segments(3, 4, 16) if task == "segments" else None
    labels = [Label(name=name, synonyms=(f"{name}-alias",)) for name in dict.fromkeys([*classes, *practice])]
    manifest = Manifest(task=task, n_segments=12 if task == "segments" else 0, labels=labels)
    stimuli = [Stimulus(id=f"{name}-{i}", label=name) for name in classes for i in range(per_class)]
    stimuli += [Stimulus(id=f"{name}-practice", label=name, role="practice") for name in practice]
    chosen, stimuli = plan_design(
        Settings(**{"design": "crowd", "server": UNLIMITED} | settings), manifest, stimuli
    )
    frozen = ((s, rng.integers(0, 256, (48, 64, 3), dtype=np.uint8), segments) for s in stimuli)
    study = create_study(path, chosen, manifest, frozen)
    for i, name in enumerate(models):
        add_maps(study, name, dict.fromkeys(study.items, np.roll(np.arange(12), i)))
    return study


def make_reveal_study(path, reveal=None, **settings):
    """A study with no select task, so that reveal is open from the start."""
    return make_study(
        path, **{"models": ["secretnet"], "select": {"people": 0}, "reveal": reveal or {}} | settings
    )


def add_maps(study, name, values, kind="model"):
    rows = pd.DataFrame({"image": list(values), "kind": kind, "mass": [v.tolist() for v in values.values()]})
    store_import(study, "maps", name, rows)


def edit_settings(study, section=None, **values):
    """Change `study.toml` as a researcher would."""
    document = tomlkit.parse((study.path / "study.toml").read_text(encoding="utf-8"))
    (document[section] if section else document).update(values)
    (study.path / "study.toml").write_text(tomlkit.dumps(document), encoding="utf-8")
    return open_study(study.path)


def read_rows(study, table, **where):
    with open_transaction(study, "read") as connection:
        return connection.execute(sa.select(table).filter_by(**where).order_by(*table.primary_key)).all()


def expire_leases(study):
    with open_transaction(study) as connection:
        connection.execute(sa.text("UPDATE runs SET lease_until = 0"))


def post_dashboard(study, url, name, **body):
    response = http.post(f"{url}api/dashboard/{name}", json=body, headers=make_auth_header(study.secret))
    return response.raise_for_status()


def make_auth_header(token):
    return {"Authorization": f"Bearer {token}"}


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        time.sleep(0.05)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_responding(url):
    with suppress(httpx.TransportError):
        return http.get(url).is_success


@contextmanager
def run_server_process(study, port=0, workers=1):
    """`dissonance serve` in a process of its own. Yields the address and the process."""
    command = [
        sys.executable,
        "-m",
        "dissonance",
        "serve",
        study.path,
        f"--port={port}",
        f"--workers={workers}",
    ]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = urljoin(process.stdout.readline().split()[1], ".")
            wait_until(lambda: is_responding(url))
            yield url, process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.terminate()


class Visitor:
    """An HTTP client that enrols in the mode "real"."""

    def __init__(self, url, token=None, task=None, address=None, **query):
        self.url, self.token = url, token
        if not token:
            headers = {"X-Forwarded-For": address} if address else {}
            self.view = http.post(
                f"{url}api/join", json={"task": task, "query": query}, headers=headers
            ).json()
            self.token = self.view.get("token")
        if self.token:
            self.id = self.token.partition(".")[0]
            self.view = self.get("state").json()

    @property
    def page(self):
        return self.view["page"]

    def get(self, path):
        return http.get(f"{self.url}api/{path}", headers=make_auth_header(self.token))

    def make_message(self, kind, value="", seconds=5, signals=()):
        action = {"type": kind, "value": value, "seconds": seconds}
        return {
            "step": self.view["step"],
            "key": secrets.token_hex(4),
            "actions": [action],
            "signals": signals,
        }

    def post(self, message):
        response = http.post(f"{self.url}api/act", json=message, headers=make_auth_header(self.token))
        if response.status_code in (200, 409):
            self.view = response.json()
        return response

    def send_action(self, kind, value="", **options):
        response = self.post(self.make_message(kind, value, **options))
        assert response.status_code in (200, 409), response.text
        return self

    def begin(self):
        if self.page == "consent":
            self.send_action("agree", self.view["version"])
        return self.send_action("start") if self.page == "active" else self

    def read_trial(self, study):
        return read_rows(study, trials, participant=self.id, position=self.view["position"])[0]

    def select(self, *segments):
        for segment in segments:
            self.send_action("pick", segment)
        return self.send_action("submit")

    def submit_answer(self, study, shown_count=1, guess=None):
        while self.view["shown"] < shown_count:
            self.send_action("more")
        return self.send_action(
            "guess", guess or study.stimuli[self.read_trial(study).image].label
        ).send_action("rate", 2)

    def finish(self, study, picks=(0, 1), shown_count=1):
        """Complete the remaining trials with `picks`, and with correct guesses at `shown_count`."""
        if self.page == "consent":
            self.begin()
        while self.page == "active":
            phase = self.view["phase"]
            if phase == "select":
                self.select(*(pick for pick in picks if pick not in self.view["picks"]))
            elif phase == "reveal":
                self.submit_answer(study, shown_count)
            elif phase == "classify":
                self.send_action("answer", self.view["options"][0])
            else:
                self.send_action("start" if phase == "instructions" else "next")
        return self


def join_from_prolific(url, number, task="select", session="s1", **options):
    return Visitor(url, task=task, PROLIFIC_PID=f"{number:024x}", STUDY_ID="s", SESSION_ID=session, **options)
