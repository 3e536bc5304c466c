"""Missing databases, file permissions, interrupted writes and timeouts."""

import configparser
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import sqlalchemy as sa
from server_helpers import (
    PROLIFIC,
    Visitor,
    edit_settings,
    join_from_prolific,
    make_study,
    read_rows,
    run_server_process,
    wait_until,
)

from dissonance import DissonanceError
from dissonance.collect.api import backup_study, erase_participant, export_study, serve_study_in_background
from dissonance.collect.server import hosting
from dissonance.io.files import create_directory_atomically
from dissonance.study import database as storage
from dissonance.study import schema
from dissonance.study.directory import open_study

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and signals")


def drop_tables(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("VACUUM")


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b""), drop_tables])
@pytest.mark.parametrize("marked", [True, False], ids=["marked", "known by its export"])
def test_a_lost_database_is_not_recreated(study_path, tmp_path, run, lose, marked):
    with serve_study_in_background(study := make_study(study_path, ["kite"])) as url:
        Visitor(url).finish(study)
    run("export", study_path)
    exported = (study_path / "export/selections.csv").read_bytes()
    lose(study_path / "study.db")
    if not marked:
        (study_path / storage.OPENED_FILE).unlink()
    for command in (["export"], ["backup", tmp_path / "backup.zip"], ["status"], ["serve", "--port=0"]):
        with pytest.raises(DissonanceError, match=r"study.db is (missing|empty)"):
            run(command[0], study_path, *command[1:])
    assert (study_path / "export/selections.csv").read_bytes() == exported
    assert not list(tmp_path.glob("backup*"))


def test_a_lost_database_is_not_moved_to_postgresql(study_path, postgres):
    study = make_study(study_path, models=["net"])
    (study_path / "study.db").unlink()
    with pytest.raises(DissonanceError, match="is missing"):
        read_rows(edit_settings(study, database=postgres.create_database()), schema.runs)


def test_a_copied_directory_cannot_change_the_original_s_database(study_path, postgres, tmp_path, run):
    study = make_study(study_path, ["kite"], recruiter=PROLIFIC, database=postgres.create_database())
    with serve_study_in_background(study) as url:
        person = join_from_prolific(url, 1).finish(study)
    copy = shutil.copytree(study_path, tmp_path / "copy")
    for command in (["erase", copy, person.id, "--yes"], ["serve", copy, "--port=0"]):
        with pytest.raises(DissonanceError, match="is a copy"):
            run(*command)
    assert len(read_rows(open_study(copy), schema.runs)) == 1

    run("close", study_path.rename(tmp_path / "renamed"), "select")
    (copy / "database.id").write_text((copy / "database.id").read_text().splitlines()[0])
    run("erase", copy, person.id, "--yes")
    assert not read_rows(open_study(copy), schema.runs)


@posix
def test_only_the_owner_can_read_responses_and_passwords(study_path, tmp_path, run):
    def list_exposed_files(study):
        return [p.name for p in [*study.glob("study.*"), study / "secret"] if p.stat().st_mode & 0o077]

    make_study(study_path, models=["net"])
    run("plan", study_path, "--people", "12")
    run("backup", study_path, tmp_path / "backup.zip")
    run("restore", tmp_path / "backup.zip", tmp_path / "restored")
    assert list_exposed_files(study_path) == list_exposed_files(tmp_path / "restored") == []
    assert (tmp_path / "backup.zip").stat().st_mode & 0o077 == 0

    (study_path / storage.OPENED_FILE).unlink()
    (study_path / "study.db").chmod(0o644)
    run("status", study_path)
    assert list_exposed_files(study_path) == []


def run_until_killed(code):
    prelude = "import os, pathlib\nfrom dissonance.study import backup, directory\n"
    assert subprocess.run([sys.executable, "-c", prelude + code]).returncode == 9


@pytest.mark.parametrize("then", ["backup", "erase"])
def test_a_killed_backups_temporary_file_is_visible_and_is_removed(study_path, tmp_path, run, then):
    with serve_study_in_background(study := make_study(study_path, ["kite"])) as url:
        person = Visitor(url).finish(study)
    target = tmp_path / "out" / "monday.zip"
    run_until_killed(
        "pathlib.Path.is_symlink = lambda path: os._exit(9)\n"
        f"backup.write_backup(directory.open_study({str(study_path)!r}), pathlib.Path({str(target)!r}))"
    )
    assert [path.name for path in target.parent.iterdir()] == ["monday.zip.unfinished"]
    run(then, study_path, *([tmp_path / "tuesday.zip"] if then == "backup" else [person.id, "--yes"]))
    assert not list(target.parent.iterdir())


@pytest.mark.parametrize("command", ["export", "backup"])
def test_erase_waits_for_a_temporary_file_that_is_being_written(study_path, tmp_path, monkeypatch, command):
    with serve_study_in_background(study := make_study(study_path, ["kite"])) as url:
        person = Visitor(url).finish(study)
    erase_futures, replace = [], Path.replace

    def erase_first(temporary_path, target):
        if not erase_futures and Path(target).name in ("selections.csv", "backup.zip"):
            erase_futures.append(pool.submit(erase_participant, study, person.id))
            assert not wait(erase_futures, timeout=1).done
            assert Visitor(url).begin().page == "active"  # A waiting erase holds nobody up.
        return replace(temporary_path, target)

    monkeypatch.setattr(Path, "replace", erase_first)
    with serve_study_in_background(study) as url, ThreadPoolExecutor() as pool:
        export_study(study) if command == "export" else backup_study(study, tmp_path / "backup.zip")
        erase_futures[0].result()
    assert read_rows(study, schema.runs, participant=person.id) == []


def test_only_a_killed_inits_temporary_directory_is_removed(tmp_path):
    path = f"pathlib.Path({str(tmp_path / 'a')!r})"
    run_until_killed(f"with directory.create_directory_atomically({path}, ''): os._exit(9)")
    assert len(list(tmp_path.iterdir())) == 1
    with create_directory_atomically(tmp_path / "b", "x") as running:
        (running / "x").touch()
        make_study(tmp_path / "a")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]
    assert (tmp_path / "b/x").exists()


@posix
def test_an_unresponsive_database_times_out_and_the_action_is_stored_once(study_path, postgres, monkeypatch):
    monkeypatch.setattr(storage, "SERVER_TIMEOUT_SECONDS", 1)
    study = make_study(study_path, ["kite"], database=postgres.create_database())
    others = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    with serve_study_in_background(study) as url:
        person = Visitor(url).begin()
        with storage.open_transaction(study, "read") as connection:
            backends = list(connection.scalars(sa.text(others)))
        assert backends
        for backend in backends:
            os.kill(backend, signal.SIGSTOP)
        try:
            message = person.make_message("pick", 3)
            wait_until(lambda: person.post(message).status_code == 200)
        finally:
            for backend in backends:
                os.kill(backend, signal.SIGCONT)
    assert len(read_rows(study, schema.actions, type="pick")) == 1


@pytest.mark.parametrize(
    "sent",
    [b"", b"GET / HTTP/1.1\r\nHost: x", b"POST /api/join HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{"],
)
def test_a_half_sent_request_is_closed(study_path, monkeypatch, sent):
    monkeypatch.setattr(hosting, "REQUEST_SECONDS", 0.2)
    with (
        serve_study_in_background(make_study(study_path)) as url,
        socket.create_connection(("127.0.0.1", urlsplit(url).port)) as client,
    ):
        client.settimeout(30)
        client.sendall(sent)
        assert client.recv(1000) == b""


def test_a_connection_between_two_requests_stays_open(study_path, monkeypatch):
    monkeypatch.setattr(hosting, "REQUEST_SECONDS", 0.5)
    with (
        serve_study_in_background(make_study(study_path)) as url,
        socket.create_connection(("127.0.0.1", urlsplit(url).port)) as client,
    ):
        for _ in range(2):
            client.sendall(b"HEAD / HTTP/1.1\r\nHost: x\r\n\r\n")
            assert b"200 OK" in client.recv(65536)
            time.sleep(0.6)


def test_workers_stop_with_a_killed_parent(study_path):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    with run_server_process(make_study(study_path), workers=2) as (_, parent):
        workers = parent.children()
        assert len(workers) >= 2
        parent.kill()
        wait_until(lambda: not any(map(is_alive, workers)))


def test_the_manual_s_systemd_unit_always_restarts():
    manual = (Path(__file__).parents[2] / "docs/deploying.md").read_text(encoding="utf-8")
    unit = configparser.ConfigParser()
    unit.read_string(re.search(r"^\[Unit\].*?(?=```)", manual, re.DOTALL | re.MULTILINE)[0])
    assert (unit["Unit"]["StartLimitIntervalSec"], unit["Service"]["Restart"]) == ("0", "always")
