"""Nothing acknowledged is lost or stored twice, on SQLite and on PostgreSQL."""

import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from server_helpers import (
    PROLIFIC,
    Visitor,
    edit_settings,
    expire_leases,
    find_free_port,
    join_from_prolific,
    make_study,
    post_dashboard,
    read_rows,
    run_server_process,
    wait_until,
)

from dissonance.collect.api import serve_study_in_background, study_status
from dissonance.collect.responses import read_selections
from dissonance.errors import DissonanceError
from dissonance.study import schema
from dissonance.study.database import open_transaction
from dissonance.study.directory import open_study
from dissonance.study.imported import read_maps


def test_migrations_give_the_schema(study_path, database):
    with open_transaction(make_study(study_path, database=database)) as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_sqlite_avoids_wal_and_syncs_each_commit(study_path):
    with open_transaction(make_study(study_path)) as connection:
        assert connection.scalar(sa.text("PRAGMA journal_mode")) == "truncate"
        assert connection.scalar(sa.text("PRAGMA synchronous")) == 2


def assert_no_code_until_stored(study, url, break_storage, restore_storage):
    person = join_from_prolific(url, 1).begin().send_action("pick", 3)
    last = person.make_message("submit")
    break_storage()
    try:
        refused = person.post(last)
    finally:
        restore_storage()
    assert refused.status_code == 503
    assert "DONE" not in refused.text + person.get("state").text
    assert not read_rows(study, schema.ledger)
    assert person.post(last).json()["code"] == "DONE"
    assert read_selections(study)["segment"].tolist() == [3]


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's files")
def test_a_full_disk_gives_no_acknowledgement(study_path):
    study = make_study(study_path, ["kite"], recruiter=PROLIFIC)
    with run_server_process(study) as (url, process):
        soft, hard = process.rlimit(psutil.RLIMIT_FSIZE)
        assert_no_code_until_stored(
            study,
            url,
            lambda: process.rlimit(psutil.RLIMIT_FSIZE, (1, hard)),
            lambda: process.rlimit(psutil.RLIMIT_FSIZE, (soft, hard)),
        )


def test_a_database_that_is_down_gives_no_acknowledgement(study_path, postgres):
    study = make_study(study_path, ["kite"], recruiter=PROLIFIC, database=postgres.create_database())
    with serve_study_in_background(study) as url:
        assert_no_code_until_stored(study, url, postgres.kill, postgres.start)


def test_killing_the_server_under_load_loses_nothing(study_path, database):
    study, port = make_study(study_path, database=database, select={"people": 12}), find_free_port()
    acknowledged, stop = [], threading.Event()

    def click(person):
        while not stop.is_set():
            message = person.make_message("unpick" if person.view["picks"] else "pick", 5)
            while True:
                try:
                    person.post(message).raise_for_status()
                    break
                except httpx.TransportError:
                    time.sleep(0.1)
            assert not person.view["stale"]
            acknowledged.append((person.id, message["step"]))

    def read_stored():
        return [(row.participant, row.step) for row in read_rows(study, schema.actions) if "pick" in row.type]

    with ThreadPoolExecutor(12) as pool:
        with run_server_process(study, port) as (url, process):
            people = [Visitor(url).begin() for _ in range(12)]
            clicking = [pool.submit(click, person) for person in people]
            wait_until(lambda: len(acknowledged) > 150)
            process.kill()
            process.wait()
        before, stored_after_kill = set(acknowledged), set(read_stored())
        with run_server_process(study, port):
            wait_until(lambda: len(acknowledged) > len(before) + 50)
            stop.set()
            for future in clicking:
                future.result()
            assert {person.finish(study).page for person in people} == {"complete"}
    assert before <= stored_after_kill
    assert set(acknowledged) <= set(read_stored())
    assert sum(row.value == "5" for row in read_rows(study, schema.actions)) == len(acknowledged)


def test_200_arrivals_at_once_overfill_no_slot(study_path, database):
    study = make_study(study_path, per_class=6, database=database)
    with run_server_process(study, workers=2 if database else 1) as (url, _), ThreadPoolExecutor(200) as pool:
        people = list(pool.map(lambda _: Visitor(url), range(200)))
        barrier = threading.Barrier(200)
        pages = Counter(pool.map(lambda person: (barrier.wait(), person.begin().page)[1], people))
    assert pages == {"active": 30, "not_open": 170}
    assert Counter(trial.image for trial in read_rows(study, schema.trials)) == dict.fromkeys(study.items, 5)


def test_finishing_twice_gives_one_completion(study_path, database):
    study = make_study(study_path, ["kite"], database=database, recruiter=PROLIFIC | {"reward": 1.5})
    with (
        serve_study_in_background(study) as one,
        serve_study_in_background(study) as other,
        ThreadPoolExecutor(8) as pool,
    ):
        person = join_from_prolific(one, 1).begin().send_action("pick", 2)
        tabs = [Visitor(url, person.token) for url in (one, other) * 4]
        retried = person.make_message("submit")
        messages = [retried] * 4 + [tab.make_message("submit") for tab in tabs[4:]]
        views = list(pool.map(lambda tab, message: tab.post(message).json(), tabs, messages))
    assert {view["code"] for view in views} == {"DONE"}
    assert [(row.participant, row.cents) for row in read_rows(study, schema.ledger)] == [(person.id, 150)]
    assert len(read_rows(study, schema.actions, type="submit")) == len(read_selections(study)) == 1


def test_a_lease_expires_and_the_late_finisher_is_kept_and_paid(study_path, database):
    study = make_study(
        study_path, database=database, select={"people": 1}, reveal={"people": 0}, recruiter=PROLIFIC
    )
    with serve_study_in_background(study) as url:
        slow = join_from_prolific(url, 1).begin().select(4)
        assert join_from_prolific(url, 2).page == "reserved"
        expire_leases(study)
        assert study_status(study).people == {"expired": 1}
        quick = join_from_prolific(url, 2).finish(study)
        assert set(read_selections(study)["participant"]) == {quick.id}
        assert slow.finish(study).view["code"] == "DONE"
    assert set(read_selections(study)["participant"]) == {quick.id, slow.id}
    assert {row.participant for row in read_rows(study, schema.ledger)} == {quick.id, slow.id}


def test_excluding_someone_refills_their_slots(study_path, database):
    study = make_study(study_path, database=database, select={"people": 1}, reveal={"people": 0})
    with serve_study_in_background(study) as url:
        excluded_visitor = Visitor(url).finish(study)
        assert Visitor(url).page == "full"
        post_dashboard(study, url, "exclude", participant=excluded_visitor.id, excluded=True)
        replacement = Visitor(url).finish(study)
        assert post_dashboard(study, url, "overview").json()["people"] == {"complete": 1, "excluded": 1}
    assert set(read_selections(study)["participant"]) == {replacement.id}


def test_a_live_backup_restores(study_path, database, tmp_path, run):
    study = make_study(study_path, database=database, models=["net"], recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        join_from_prolific(url, 1).finish(study)
        midway = join_from_prolific(url, 2).begin().send_action("pick", 7)
        run("backup", study_path, tmp_path / "backup.zip")
    run("restore", tmp_path / "backup.zip", tmp_path / "restored")
    restored = open_study(tmp_path / "restored")
    assert restored.settings.database == ""
    for table in schema.metadata.sorted_tables:
        assert read_rows(restored, table) == read_rows(study, table)
    with serve_study_in_background(restored) as url:
        assert Visitor(url, midway.token).view["picks"] == [7]
        assert join_from_prolific(url, 2).finish(restored).page == "complete"
    assert read_selections(study)["participant"].nunique() == 1
    with pytest.raises(DissonanceError, match="not empty"):
        run("restore", tmp_path / "backup.zip", study_path)
    with pytest.raises(DissonanceError, match="not a backup"):
        run("restore", study_path / "study.toml", tmp_path / "other")


def test_erasing_one_person(study_path, database, run):
    study = make_study(study_path, database=database, recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        erased, kept = (join_from_prolific(url, number).finish(study) for number in (0xABCDEF, 2))
        run("erase", study_path, f"{0xABCDEF:024x}", "--yes")
        assert erased.get("state").status_code == 401
    for table in (schema.runs, schema.identities, schema.trials, schema.actions):
        assert {row.participant for row in read_rows(study, table)} == {kept.id}
    assert not any(b"0abcdef" in file.read_bytes() for file in study_path.glob("study.db*"))
    with pytest.raises(DissonanceError, match="no participant"):
        run("erase", study_path, erased.id, "--yes")


def test_a_study_moves_to_postgresql_and_keeps_its_database_to_itself(study_path, postgres, tmp_path):
    study = make_study(study_path, models=["net"])
    with serve_study_in_background(study) as url:
        Visitor(url).finish(study)
        midway = Visitor(url).begin()
        before, address = read_selections(study), postgres.create_database()
        moved = edit_settings(study, database=address)
        assert read_selections(moved).equals(before)
        assert midway.post(midway.make_message("pick", 1)).status_code == 503
    with serve_study_in_background(moved) as midway.url:
        assert midway.finish(moved).page == "complete"
    assert len(read_maps(moved)) == 2
    with pytest.raises(DissonanceError, match="not this study's"):
        study_status(make_study(tmp_path / "other", database=address))
    with pytest.raises(DissonanceError, match="not this study's"):
        study_status(edit_settings(study, database=postgres.create_database()))
    with pytest.raises(DissonanceError, match="are in PostgreSQL"):
        study_status(edit_settings(study, database=""))


def test_a_move_keeps_a_copy_that_erasure_reaches(study_path, postgres, run):
    study = make_study(study_path, recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        _, retained = (join_from_prolific(url, number).finish(study) for number in (0xABCDEF, 2))
        join_from_prolific(url, 3).begin().select(1)
    with serve_study_in_background(moved := edit_settings(study, database=postgres.create_database())) as url:
        later = join_from_prolific(url, 4).finish(moved)
    for participant in (f"{0xABCDEF:024x}", later.id):
        run("erase", study_path, participant, "--yes")
    assert not any(b"0abcdef" in file.read_bytes() for file in study_path.glob("*.db*"))
    (study_path / "study-before-move.db").rename(study_path / "study.db")
    (study_path / "database.id").unlink()
    for table in (schema.runs, schema.identities, schema.trials, schema.actions):
        assert {row.participant for row in read_rows(edit_settings(study, database=""), table)} == {
            retained.id
        }


def test_a_backup_holds_a_causality_studys_network(study_path, tmp_path, run):
    make_study(study_path)
    (study_path / "network").mkdir()
    for name in ("machines.json", "network/weights"):
        (study_path / name).write_text(name)
    run("backup", study_path, tmp_path / "backup.zip")
    run("restore", tmp_path / "backup.zip", tmp_path / "restored")
    for name in ("machines.json", "network/weights"):
        assert (tmp_path / "restored" / name).read_text("utf-8") == name
