"""Withdrawals, exclusions, the freeze and winning scores are recorded, and later changes keep them true."""

import shutil
from pathlib import Path

import httpx
import pandas as pd
import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from server_helpers import (
    PROLIFIC,
    Visitor,
    edit_settings,
    expire_leases,
    join_from_prolific,
    make_reveal_study,
    make_study,
    post_dashboard,
    read_rows,
)
from typer.testing import CliRunner

from dissonance.cli.app import app
from dissonance.collect import orderings
from dissonance.collect.api import close_task, export_study, serve_study_in_background, study_status
from dissonance.collect.submissions import reconcile
from dissonance.study import schema
from dissonance.study.database import PRE_MOVE_FILE, open_sqlite_transaction, open_transaction, read_fact


def read_exported_tables(study):
    return {file.name: pd.read_csv(file) for file in export_study(study) if file.suffix == ".csv"}


def test_a_withdrawal_after_the_last_action_deletes_the_answers_and_keeps_the_pay(study_path, database, run):
    recruiter = PROLIFIC | {"reward": 2}
    study = make_reveal_study(
        study_path, {"people": 1}, classes=["kite"], recruiter=recruiter, database=database
    )
    with serve_study_in_background(study) as url:
        person = join_from_prolific(url, 1, "reveal").finish(study, shown_count=3)
        run("bonus", study_path)
        for _ in range(2):
            view = person.send_action("withdraw").view
            assert [view[key] for key in ("page", "earned", "code", "stale")] == [
                "withdrawn",
                True,
                "DONE",
                False,
            ]
        assert join_from_prolific(url, 1, "reveal").view["code"] == "DONE"
        replacement = join_from_prolific(url, 2, "reveal").finish(study, shown_count=4)
    assert run("bonus", study_path, "--final") == "No bonus is due.\n"
    assert not read_rows(study, schema.trials, participant=person.id)
    tables = read_exported_tables(study)
    assert set(tables["recognitions.csv"]["participant"]) == {replacement.id}
    assert tables["actions.csv"].query("participant == @person.id")["type"].tolist() == ["withdraw"]
    ledger = tables["ledger.csv"].query("participant == @person.id")
    assert ledger[["cents", "status"]].to_numpy().tolist() == [[200, "withdrawn"], [3, "withdrawn"]]


def test_a_withdrawal_after_a_move_to_postgresql_reaches_the_kept_sqlite_file(study_path, postgres):
    study = make_study(study_path)
    with serve_study_in_background(study) as url:
        person = Visitor(url).finish(study)
    with serve_study_in_background(edit_settings(study, database=postgres.create_database())) as person.url:
        assert person.send_action("withdraw").page == "withdrawn"
    with open_sqlite_transaction(study_path / PRE_MOVE_FILE) as kept:
        assert [kept.execute(table.select()).all() for table in (schema.trials, schema.actions)] == [[], []]


def reconcile_status(study, number, status):
    file = study.path.with_name("submissions.csv")
    file.write_text(f"Submission id,Participant id,Status\ns1,{number:024x},{status}\n")
    return reconcile(study, [file])


def set_excluded(study, person, excluded):
    return post_dashboard(study, person.url, "exclude", participant=person.id, excluded=excluded).json()


@pytest.mark.parametrize("excluded_first", [False, True])
def test_a_returned_submission_has_no_answer_in_any_exported_file(study_path, database, run, excluded_first):
    study = make_reveal_study(
        study_path, {"people": 2}, classes=["kite"], recruiter=PROLIFIC, database=database
    )
    with serve_study_in_background(study) as url:
        person = (
            join_from_prolific(url, 1, "reveal")
            .begin()
            .send_action("guess", "zeppelin", signals=["pasted"])
            .finish(study)
        )
        join_from_prolific(url, 2, "reveal").finish(study, shown_count=2)
        run("bonus", study_path)
        set_excluded(study, person, excluded_first)
    reconcile_status(study, 1, "RETURNED")
    tables = {
        name: table[table.iloc[:, 0] == person.id] for name, table in read_exported_tables(study).items()
    }
    assert {name for name, table in tables.items() if len(table)} == {
        "participants.csv",
        "ledger.csv",
        "recruiter_ids.csv",
    }
    assert tables["participants.csv"][["status", "pasted"]].to_numpy().tolist() == [["returned", 0]]
    assert tables["ledger.csv"]["segments"].isna().tolist() == [True, True]
    reconcile_status(study, 1, "APPROVED")
    expected = {"complete": 1, "excluded": 1} if excluded_first else {"complete": 2}
    assert study_status(study).people == expected


@pytest.mark.filterwarnings("ignore:No real person's responses count yet")
def test_a_run_stays_returned_until_reconcile_includes_it(study_path, database):
    study = make_study(study_path, recruiter=PROLIFIC, database=database)
    with serve_study_in_background(study) as url:
        person = join_from_prolific(url, 1).finish(study)
        reconcile_status(study, 1, "RETURNED")
        with pytest.raises(httpx.HTTPStatusError) as refusal:
            set_excluded(study, person, False)
        assert "withdrew by returning their submission" in refusal.value.response.text
        set_excluded(study, person, True)
    reconcile_status(study, 1, "REJECTED")
    assert study_status(study).people == {"returned": 1}
    assert "actions.csv" not in read_exported_tables(study)
    assert reconcile_status(study, 1, "APPROVED").reincluded == [f"{1:024x}"]
    assert study_status(study).people == {"complete": 1}


@pytest.mark.parametrize("removal", ["exclude", "erase", "withdraw"])
def test_reveal_waits_when_a_closed_select_loses_its_only_finisher(study_path, run, removal):
    study = make_study(study_path, models=["net"])
    with serve_study_in_background(study) as url:
        person = Visitor(url).finish(study)
        run("close", study_path, "select")
        {
            "exclude": lambda: set_excluded(study, person, True),
            "erase": lambda: run("erase", study_path, person.id, "--yes"),
            "withdraw": lambda: person.send_action("withdraw"),
        }[removal]()
        assert Visitor(url).page == "not_open"
    assert not read_rows(study, schema.orderings)
    status = study_status(study)
    assert not status.tasks[1].is_open and "which 2 of 2 images lack" in str(status)


def test_an_exclusion_during_the_fit_postpones_the_freeze(study_path, monkeypatch):
    study = make_study(study_path, ["kite"], models=["net"], select={"people": 2})
    with serve_study_in_background(study) as url:
        first, second = (Visitor(url).finish(study, picks=(pick,)) for pick in (3, 7))
        close_task(study, "select")
        fit = orderings.plackett_luce
        with monkeypatch.context() as patch:
            patch.setattr(
                orderings, "plackett_luce", lambda *a, **k: set_excluded(study, first, True) and fit(*a, **k)
            )
            orderings.open_reveal(study, "real")
        assert not read_rows(study, schema.orderings)
        orderings.open_reveal(study, "real")
        assert read_rows(study, schema.orderings, name="human")[0].segments[0] == 7
        assert set_excluded(study, second, True) == {"left_in_ordering": True}


def test_someone_who_finishes_select_after_the_freeze_is_not_in_the_ordering(study_path):
    study = make_study(study_path, models=["net"])
    with serve_study_in_background(study) as url:
        early, late = Visitor(url).finish(study), Visitor(url).begin()
        close_task(study, "select")
        assert Visitor(url).page == "consent" and read_rows(study, schema.orderings)
        late.finish(study)
        assert [set_excluded(study, p, True)["left_in_ordering"] for p in (late, early)] == [False, True]


def test_exclusion_does_not_change_who_dropped_out(study_path):
    study = make_study(study_path, ["kite"])
    with serve_study_in_background(study) as url:
        complete, abandoned, _ = Visitor(url).finish(study), Visitor(url).begin(), Visitor(url).begin()
        Visitor(url).send_action("decline")
        Visitor(url).begin().send_action("withdraw")
        for person in (complete, abandoned):
            set_excluded(study, person, True)
        people = post_dashboard(study, url, "overview").json()["participants"]
    assert [person["dropped_out"] for person in people] == [0, 1, None, None, 1]


def test_plan_leaves_a_complete_select_alone(study_path, run):
    study = make_study(study_path, models=["net"], select={"people": 1})
    with serve_study_in_background(study) as url:
        Visitor(url).finish(study)
        assert "first run `dissonance plan" in study_status(study).next_step
        assert "Saved people = 4 under [reveal]." in run("plan", study_path, "--people", 8)
        assert Visitor(url).begin().view["task"] == "reveal"


def test_the_dashboard_advises_no_restart_that_would_be_refused(study_path):
    def read_notes():
        return " ".join(post_dashboard(study, url, "overview").json()["notes"])

    study = make_reveal_study(study_path)
    with serve_study_in_background(study) as url:
        edit_settings(study, "reveal", bonus_cents=9)
        assert "restart" in read_notes()
        Visitor(url).begin()
        assert "Restore reveal.bonus_cents = 3" in read_notes() and "restart" not in read_notes()
        edit_settings(edit_settings(study, "reveal", bonus_cents=3), "recruiter", name="prolific")
        assert "needs complete_code" in read_notes() and "restart" not in read_notes()


def clear_winning_segments(study):
    """Leave the ledger as migration 0005 does."""
    with open_transaction(study) as connection:
        connection.execute(schema.ledger.update(), {"winning_segments": None})


@pytest.mark.parametrize("is_migrated", [False, True])
@pytest.mark.parametrize("removal", ["exclude", "erase"])
def test_the_best_paid_winning_score_stays_the_one_to_match(study_path, run, removal, is_migrated):
    study = make_reveal_study(study_path, {"people": 2}, classes=["kite"], recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        join_from_prolific(url, 1, "reveal").finish(study, shown_count=5)
        second = (
            join_from_prolific(url, 2, "reveal")
            .begin()
            .send_action("more")
            .send_action("guess", "glider")
            .finish(study, shown_count=6)
        )
        assert "for 1 person" in run("bonus", study_path)
        post_dashboard(study, url, "accept", label="kite", guess="glider", accepted=True)
        assert "for 1 person" in run("bonus", study_path)
        if is_migrated:
            clear_winning_segments(study)
        if removal == "erase":
            run("erase", study_path, second.id, "--yes")
        else:
            set_excluded(study, second, True)
        join_from_prolific(url, 3, "reveal").finish(study, shown_count=4)
    assert run("bonus", study_path, "--final") == "No bonus is due.\n"


@pytest.mark.parametrize("is_migrated", [False, True])
def test_a_late_finishers_better_score_does_not_become_the_one_to_match(study_path, run, is_migrated):
    study = make_reveal_study(study_path, {"people": 1}, classes=["kite"], recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        people = []
        for number in range(3):
            people.append(join_from_prolific(url, number, "reveal").begin())
            expire_leases(study)
        for person, shown_count in zip(people, [5, 2, 4], strict=True):
            person.finish(study, shown_count=shown_count)
            if is_migrated:
                clear_winning_segments(study)
            assert "for 1 person" in run("bonus", study_path)


def test_erase_names_an_unpaid_bonus_before_it_asks(study_path, run):
    study = make_reveal_study(study_path, {"people": 3}, classes=["kite"], recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        winner, loser = (
            join_from_prolific(url, shown_count, "reveal").finish(study, shown_count=shown_count)
            for shown_count in (1, 2)
        )
    output = CliRunner().invoke(app, ["erase", str(study_path), winner.id], input="n\n").output
    assert f"{1:024x} has an unpaid bonus of $0.03" in output.partition("This cannot be undone")[0]
    assert "unpaid" not in run("erase", study_path, loser.id, "--yes")
    run("bonus", study_path, "--final")
    assert "unpaid" not in run("erase", study_path, winner.id, "--yes")


def test_the_migration_records_the_freeze_and_manual_exclusions(tmp_path, database):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored/format-1-revision-0004.zip", tmp_path)
    source = sa.create_engine(f"sqlite:///{tmp_path / 'segments/study.db'}", poolclass=sa.NullPool)
    url = database.replace("postgresql:", "postgresql+psycopg:") or f"sqlite:///{tmp_path / 'copy.db'}"
    with source.connect() as stored, sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "dissonance:study/migrations")
        command.upgrade(config, "0004")
        tables = sa.MetaData()
        tables.reflect(stored, only=["runs", "orderings"])
        for table in tables.sorted_tables:
            connection.execute(table.insert(), [row._asdict() for row in stored.execute(table.select())])
        connection.execute(schema.runs.update().filter_by(participant="p-9c84f5e67971"), {"excluded": True})
        command.upgrade(config, "head")
        assert read_fact(connection, "closed") == ["select"]
        assert read_fact(connection, "frozen from") == ["p-27b1297b02b9", "p-5cefe960eaa0", "p-f9db31f58417"]
        manual = connection.scalars(
            sa.select(schema.runs.c.participant).where(schema.runs.c.excluded_manually)
        )
        assert list(manual) == ["p-9c84f5e67971"]


def test_an_earned_bonus_is_paid_once_after_a_late_withdrawal(study_path, database, run):
    study = make_reveal_study(
        study_path, {"people": 2}, classes=["kite"], recruiter=PROLIFIC, database=database
    )
    with serve_study_in_background(study) as url:
        winner, _ = (
            join_from_prolific(url, shown_count, "reveal").finish(study, shown_count=shown_count)
            for shown_count in (2, 5)
        )
        winner.send_action("withdraw")
        set_excluded(study, winner, True)
    assert study_status(study).people == {"withdrawn": 1, "complete": 1}
    run("bonus", study_path, "--final")
    assert (study_path / "bonuses/bonus-001-prolific.csv").read_text() == f"{2:024x},0.03\n"
    assert run("bonus", study_path, "--final") == "No bonus is due.\n"


@pytest.mark.parametrize("joins_at", ["consent", "active", "complete"])
@pytest.mark.filterwarnings("ignore:No real person's responses count yet")
def test_a_withdrawal_with_only_the_recruiters_id_counts_and_deletes_nothing(study_path, joins_at):
    study = make_study(study_path, recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        person, other_tabs = join_from_prolific(url, 1), {}
        for advance in (lambda: None, person.begin, lambda: person.finish(study)):
            advance()
            other_tabs[person.page] = join_from_prolific(url, 1)
        trials = read_rows(study, schema.trials)
        view = other_tabs[joins_at].send_action("withdraw").view
        assert (view["page"], view["kept"], view["code"]) == ("withdrawn", True, "DONE")
        reconcile_status(study, 1, "APPROVED")
        assert read_rows(study, schema.trials) == trials
        assert not {"selections.csv", "actions.csv"} & read_exported_tables(study).keys()
        status = study_status(study)
        assert status.people == {"withdrawal_requested": 1} and "dissonance erase" in str(status)
        set_excluded(study, person, False)
        assert study_status(study).people == {"complete": 1}
        assert "kept" not in person.send_action("withdraw").view and not read_rows(study, schema.trials)


@pytest.mark.filterwarnings("ignore:No real person's responses count yet")
def test_the_exported_ledger_has_no_score_of_an_erased_participant(study_path, run):
    study = make_reveal_study(study_path, {"people": 1}, classes=["kite"], recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        person = join_from_prolific(url, 1, "reveal").finish(study, shown_count=2)
    run("bonus", study_path)
    run("erase", study_path, person.id, "--yes")
    assert read_exported_tables(study)["ledger.csv"]["segments"].isna().tolist() == [True, True]


def test_a_run_excluded_by_failed_checks_has_not_dropped_out_while_it_is_active(study_path):
    study = make_study(study_path)
    with serve_study_in_background(study) as url:
        Visitor(url).begin()
        with open_transaction(study) as connection:
            connection.execute(schema.runs.update(), {"excluded": True, "exclusion": "failed_checks"})
        assert post_dashboard(study, url, "overview").json()["participants"][0]["dropped_out"] is None


def test_status_quotes_the_default_unpaid_text_to_a_study_with_its_own_consent_form(study_path):
    study = edit_settings(make_study(study_path), text={"consent": "You get credit even if you withdraw."})
    assert "you will not receive any" in str(study_status(study))
    assert "who withdraw" not in str(study_status(edit_settings(study, "text", unpaid="You get credit.")))
