"""The study server under load, and its durable actions a second beside oTree's.

Each runs as one process on SQLite, driven by the same client on this machine, and is killed before its
actions are counted. oTree is installed into .venv-otree on the first run.
"""

import argparse
import asyncio
import os
import random
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from measurement import install_peer
from paper_study import generate_study

OTREE = "otree==6.0.15"
OTREE_SETTINGS = """
SESSION_CONFIGS = [dict(name="guess", app_sequence=["guess"], num_demo_participants=1)]
SESSION_CONFIG_DEFAULTS = dict(real_world_currency_per_point=1, participation_fee=0)
LANGUAGE_CODE, REAL_WORLD_CURRENCY_CODE, USE_POINTS, SECRET_KEY = "en", "USD", False, "benchmark"
"""
OTREE_APP = """
from otree.api import *
class C(BaseConstants):
    NAME_IN_URL, PLAYERS_PER_GROUP, NUM_ROUNDS = "guess", None, {rounds}
class Subsession(BaseSubsession): pass
class Group(BaseGroup): pass
class Player(BasePlayer):
    guess = models.StringField()
class Guess(Page):
    form_model, form_fields = "player", ["guess"]
page_sequence = [Guess]
"""
OTREE_PAGE = (
    "{{ block title }}Guess{{ endblock }}{{ block content }}{{ formfields }}{{ next_button }}{{ endblock }}"
)


@contextmanager
def run_server(line, port, **options):
    process = psutil.Popen(line, stdout=subprocess.DEVNULL, **options)
    try:
        while True:
            assert process.poll() is None, f"{line[0]} stopped"
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield process
    finally:
        for each in [*process.children(recursive=True), process]:
            each.kill()
        process.wait()


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def create_session(port: int) -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector, raise_for_status=True)


def count(database: Path, query: str) -> int:
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(query).fetchone()[0]


class Player:
    """Does the reveal task as a browser would: one action a request. Any error stops the benchmark."""

    def __init__(self, client, tally: Counter):
        self.client, self.tally, self.headers = client, tally, {}

    async def call(self, path, body=None):
        method = "GET" if body is None else "POST"
        async with self.client.request(method, f"/api/{path}", json=body, headers=self.headers) as response:
            return await (response.read() if path.startswith("picture") else response.json())

    async def send(self, kind, value=""):
        step = self.view["step"]
        self.view = await self.call(
            "act", {"step": step, "key": f"k{step}", "actions": [{"type": kind, "value": value}]}
        )
        assert self.view["step"] == step + 1
        self.tally["acknowledged"] += 1

    async def enrol(self):
        self.headers = {"Authorization": f"Bearer {(await self.call('join', {}))['token']}"}
        self.view = await self.call("state")
        await self.send("agree", self.view["version"])
        await self.send("start")
        return self

    async def send_action(self) -> str | None:
        """Returns the picture that the page would now fetch, if any."""
        before = self.view
        if before["phase"] != "reveal":
            await self.send(*(("present", "yes") if before["phase"] == "present" else ("rate", 3)))
        elif before["guesses_left"] == 3:
            await self.send("guess", f"spoon {before['step']}")  # A repeated guess would use up no try.
        else:
            await self.send("give_up" if before["whole"] else "more")
        view = self.view
        if view["page"] == "active" and any(
            view[key] != before[key] for key in ("position", "shown", "whole")
        ):
            return f"picture/{view['position']}/" + (
                "whole/0" if view["whole"] else f"piece/{view['shown'] - 1}"
            )
        return None


async def run_paced(port: int, tally: Counter, people: int, seconds: float) -> None:
    waits = {"action": [], "picture": []}

    async def run_client(player):
        due = start + random.uniform(0, 2)
        while due < start + seconds:
            await asyncio.sleep(due - time.perf_counter())
            picture = await player.send_action()
            waits["action"].append((answered := time.perf_counter()) - due)  # From when it was due, not sent.
            if picture:
                await player.call(picture)
                waits["picture"].append(time.perf_counter() - answered)
            due += 2

    async with create_session(port) as client:
        start = time.perf_counter()
        players = await asyncio.gather(*(Player(client, tally).enrol() for _ in range(people)))
        print(
            f"{people} people arrived at once, and all had begun after {time.perf_counter() - start:.1f} s."
        )
        start = time.perf_counter()
        await asyncio.gather(*map(run_client, players))
    print(f"Each acted every 2 s for {seconds:.0f} s, with no error:")
    for kind, times in waits.items():
        figures = zip(
            ("median", "p95", "p99", "max"), np.percentile(times, [50, 95, 99, 100]) * 1000, strict=True
        )
        print(f"  {len(times):,} {kind}s: " + ", ".join(f"{name} {ms:.0f} ms" for name, ms in figures))


async def measure_max_rate(port: int, tally: Counter, people: int, each: int) -> float:
    async def run_client(player):
        for _ in range(each):
            await player.send_action()

    async with create_session(port) as client:
        players = [await Player(client, tally).enrol() for _ in range(people)]
        start = time.perf_counter()
        await asyncio.gather(*map(run_client, players))
        return people * each / (time.perf_counter() - start)


async def measure_otree_max_rate(port: int, people: int, each: int, *, next_page: bool) -> float:
    async def run_client(path):
        for _ in range(each):
            async with client.post(path, data={"guess": "a spoon"}, allow_redirects=next_page) as response:
                await response.read()
                path = response.url.path if next_page else response.headers["Location"]

    async with create_session(port) as client:
        made = await client.post(
            "/api/sessions", json={"session_config_name": "guess", "num_participants": people}
        )
        listed = await client.post(f"/api/get_session/{(await made.json())['code']}", json={})
        info = await listed.json(content_type=None)
        paths = []
        for person in info["participants"]:
            async with client.get(f"/InitializeParticipant/{person['code']}") as response:
                paths.append(response.url.path)
        start = time.perf_counter()
        await asyncio.gather(*map(run_client, paths))
        return people * each / (time.perf_counter() - start)


def measure_otree_rates(directory: Path, people: int, each: int) -> list[float]:
    programs = install_peer("otree", [OTREE]).parent
    for name in ("guess", "_static"):
        (directory / name).mkdir(parents=True)
    (directory / "settings.py").write_text(OTREE_SETTINGS)
    (directory / "guess" / "__init__.py").write_text(OTREE_APP.format(rounds=each + 1))
    (directory / "guess" / "Guess.html").write_text(OTREE_PAGE)
    environment = os.environ | {
        "OTREE_PRODUCTION": "1",
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
    }
    environment.pop("DATABASE_URL", None)
    port = find_free_port()
    with run_server(
        [programs / "otree", "prodserver", f"127.0.0.1:{port}"], port, cwd=directory, env=environment
    ):
        rates = [
            asyncio.run(measure_otree_max_rate(port, people, each, next_page=shown))
            for shown in (True, False)
        ]
    assert count(directory / "db.sqlite3", "SELECT count(guess) FROM guess_player") == 2 * people * each
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few seconds of each part")
    parser.add_argument("--alone", action="store_true", help="leave oTree out")
    options = parser.parse_args()
    people, seconds, classes, clients, each = (40, 4, 10, 8, 10) if options.quick else (500, 40, 50, 64, 20)
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "select": {"people": 0},
            "reveal": {"people": 60, "uncover": 6},
            "server": {"arrivals_per_hour": 10_000, "requests_per_second": 10_000},
        }
        study = generate_study(Path(scratch), classes, 2, 448, dict.fromkeys("abcd", 1), **settings)
        port, tally = find_free_port(), Counter()
        with run_server(
            [sys.executable, "-m", "dissonance", "serve", study.path, f"--port={port}"], port
        ) as server:
            asyncio.run(run_paced(port, tally, people, seconds))
            ours = asyncio.run(measure_max_rate(port, tally, clients, 10 * each))
            print(f"The server's memory: {server.memory_info().rss / 2**20:.0f} MiB.")
        stored = count(study.path / "study.db", "SELECT count(*) FROM actions")
        print(f"Acknowledged {tally['acknowledged']:,} actions; {stored:,} survived the kill.")
        assert stored == tally["acknowledged"]
        print(f"Durable actions a second, from {clients} clients that never pause:")
        print(f"  Dissonance, each answered with the next view  {ours:7,.0f}")
        if options.alone:
            return
        with_page, without = measure_otree_rates(Path(scratch, "otree"), clients, each)
    print(f"  oTree, each followed by its next page         {with_page:7,.0f}   ratio {ours / with_page:.1f}")
    print(f"  oTree, the form's POST alone                  {without:7,.0f}   ratio {ours / without:.1f}")


if __name__ == "__main__":
    main()
