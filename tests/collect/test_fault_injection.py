"""A study stays consistent under concurrent commands, a full disk and Ctrl-C."""

import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from server_helpers import (
    PROLIFIC,
    Visitor,
    add_maps,
    http,
    join_from_prolific,
    make_auth_header,
    make_reveal_study,
    make_study,
    read_rows,
    run_server_process,
)

from dissonance.collect import api as collection
from dissonance.collect import bonus_files, protocol
from dissonance.collect.api import serve_study_in_background, study_status
from dissonance.collect.responses import read_recognitions
from dissonance.collect.simulation import simulate
from dissonance.errors import DissonanceError
from dissonance.study import schema
from dissonance.study.directory import acquire_lock_or_fail


@pytest.fixture
def study_with_bonus(study_path):
    """A study with a bonus due."""
    study = make_reveal_study(study_path, {"people": 1}, recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        join_from_prolific(url, 1, "reveal").finish(study)
    return study


def test_a_second_server_is_refused_until_the_first_is_gone(study_path, run):
    study = make_study(study_path)
    with run_server_process(study) as (url, process):
        with pytest.raises(DissonanceError, match="Another `dissonance serve` is running"):
            run("serve", study_path, "--port", 0)
        assert Visitor(url).finish(study).page == "complete"
        process.kill()
        process.wait()
    with (
        socket.create_server(("127.0.0.1", 0)) as occupied_socket,
        pytest.raises(DissonanceError, match="another program is using it"),
    ):
        run("serve", study_path, "--port", occupied_socket.getsockname()[1])


@pytest.mark.parametrize("name", ["bonus", "simulate"])
def test_a_second_copy_is_refused(study_with_bonus, run, name):
    with (
        acquire_lock_or_fail(study_with_bonus, name),
        pytest.raises(DissonanceError, match=f"Another `dissonance {name}`"),
    ):
        run(name, study_with_bonus.path)
    assert "0.06 for 1 person" in run("bonus", study_with_bonus.path)


@pytest.mark.filterwarnings("ignore:No real person's responses count yet")
def test_every_other_command_runs_while_people_answer(study_path, database, tmp_path):
    study = make_reveal_study(study_path, {"people": 500}, database=database)
    stop = threading.Event()

    def send_answer():
        people = []
        while not stop.is_set():
            people.append(Visitor(url).finish(study, shown_count=2).id)
        return people

    with serve_study_in_background(study) as url, ThreadPoolExecutor(8) as pool:
        erased, kept = Visitor(url).finish(study), Visitor(url).finish(study)
        answering = pool.submit(send_answer)
        commands = [
            lambda: simulate(study, people=2),
            lambda: add_maps(study, "gaze", dict.fromkeys(study.items, np.arange(12)), kind="human"),
            lambda: collection.export_study(study),
            lambda: collection.export_study(study),
            lambda: bonus_files.write_bonuses(study, final=True),
            lambda: collection.backup_study(study, tmp_path / "backup.zip"),
            lambda: collection.erase_participant(study, erased.id),
            lambda: protocol.rescore(study),
        ]
        try:
            list(pool.map(lambda command: command(), commands))
        finally:
            stop.set()
        people = [kept.id, *answering.result()]
    assert read_recognitions(study)["participant"].value_counts().to_dict() == dict.fromkeys(people, 2)
    restored = collection.restore_study(tmp_path / "backup.zip", tmp_path / "restored")
    assert restored.tasks[0].responses == 2 * restored.people["complete"]


def test_two_commands_can_create_the_database_concurrently(study_path, database, command):
    study = make_study(study_path, database=database)
    assert not (study_path / "study.db").exists()
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: command("status", study_path), range(2)))
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 2
    assert read_rows(study, schema.runs) == []


@contextmanager
def simulate_full_disk():
    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (64, hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, (soft, hard))


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
def test_a_full_disk_changes_nothing(study_with_bonus, run, monkeypatch):
    monkeypatch.chdir(study_with_bonus.path.parent)
    run("export", "study")
    run("backup", "study", "earlier.zip")

    def read_contents():
        files = (
            path
            for path in study_with_bonus.path.parent.rglob("*")
            if path.is_file() and path.suffix != ".db-journal"
        )
        return {path: content for path in files if (content := path.read_bytes())}

    before = read_contents()
    for line, expected_message in {
        "backup study new.zip": "new.zip",
        "restore earlier.zip restored": "restored",
        "export study": "export",
        "plan study --people 4": "study.toml",
        "bonus study": "nothing was changed",
        "close study reveal": "nothing was changed",
        f"erase study {1:024x} --yes": "nothing was changed",
        "simulate study": "nothing was changed",
    }.items():
        with pytest.raises((DissonanceError, OSError), match=expected_message), simulate_full_disk():
            run(*line.split())
        study_status(study_with_bonus)
        assert read_contents() == before, line


def test_an_interrupted_bonus_is_neither_lost_nor_paid_twice(study_with_bonus, run, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bonus_files, "write_atomically", raise_interrupt)
        bonus_files.write_bonuses(study_with_bonus)
    with pytest.raises(DissonanceError, match="--again 1"):
        run("bonus", study_with_bonus.path)
    assert "0.06 for 1 person" in run("bonus", study_with_bonus.path, "--again", 1)
    assert "No bonus is due" in run("bonus", study_with_bonus.path)


def test_an_interrupted_dry_run_resumes(study_path):
    study = make_study(study_path, select={"people": 2}, reveal={"people": 0})
    with serve_study_in_background(study) as url:
        joined = http.post(f"{url}api/join", json={"simulated": True}, headers=make_auth_header(study.secret))
        Visitor(url, joined.json()["token"]).begin()
    assert simulate(study).responses == {"select": 4}
