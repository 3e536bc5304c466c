"""Nobody is paid twice, and the study agrees with the recruiter's records."""

import os
import shutil

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from server_helpers import (
    PROLIFIC,
    Visitor,
    edit_settings,
    join_from_prolific,
    make_reveal_study,
    make_study,
    post_dashboard,
    read_rows,
)

from dissonance.collect.api import erase_person, export_study, serve_study_in_background, study_status
from dissonance.collect.enrolment import make_trial, set_excluded
from dissonance.collect.payments import list_due_bonuses, record_batch
from dissonance.collect.responses import read_recognitions, read_selections
from dissonance.errors import DissonanceError, DissonanceWarning
from dissonance.study import schema
from dissonance.study.database import open_transaction
from dissonance.study.directory import open_study
from dissonance.study.identity_queries import find_person
from dissonance.study.run_queries import create_run
from dissonance.study.trial_queries import store_trials


def make_pid(number):
    return f"{number:024x}"


def read_payments(study_path):
    return {file.name: file.read_text("utf-8") for file in (study_path / "bonuses").glob("*")}


def complete_runs(study, **shown_by_person):
    """People `n1`, `n2`... finish reveal in turn, each with its value as `shown_count`."""
    with serve_study_in_background(study) as url:
        for name, shown_count in shown_by_person.items():
            assert (
                join_from_prolific(url, int(name[1:]), "reveal").finish(study, shown_count=shown_count).page
                == "complete"
            )


def clear_ledger_slots(study):
    """Leave the ledger as it was before it kept slots."""
    (study.path / "bonuses-paid.json").unlink()
    with open_transaction(study) as connection:
        connection.execute(schema.ledger.update(), {"ordering": None, "segments": None})


@pytest.fixture
def study(study_path):
    """One slot, with a cohort of two."""
    return make_reveal_study(study_path, {"people": 2}, classes=["kite"], recruiter=PROLIFIC)


@pytest.mark.parametrize("old_ledger", [False, True])
@pytest.mark.parametrize("how", ["erase", "exclude"])
def test_a_slot_does_not_pay_again_without_its_winner(study, run, how, old_ledger):
    complete_runs(study, n1=2, n2=3)
    run("bonus", study.path)
    if old_ledger:
        clear_ledger_slots(study)
    if how == "erase":
        run("erase", study.path, make_pid(1), "--yes")
    else:
        with serve_study_in_background(study) as url:
            winner = read_rows(study, schema.identities, recruiter_id=make_pid(1))[0].participant
            post_dashboard(study, url, "exclude", participant=winner, excluded=True)
    assert run("bonus", study.path, "--final") == "No bonus is due.\n"
    complete_runs(study, n3=4)
    assert run("bonus", study.path, "--final") == "No bonus is due.\n"
    assert read_payments(study.path) == {"bonus-001-prolific.csv": f"{make_pid(1)},0.03\n"}


@pytest.mark.filterwarnings("ignore:An erased participant had a bonus")
def test_a_slot_with_an_erased_winner_of_unknown_ordering_is_not_settled(study, run):
    complete_runs(study, n1=2, n2=3)
    run("bonus", study.path)
    run("erase", study.path, make_pid(1), "--yes")
    clear_ledger_slots(study)
    complete_runs(study, n3=4)
    output = run("bonus", study.path)
    assert "does not record its ordering" in output and "No bonus is due" in output


@pytest.fixture
def restored(study, run, tmp_path):
    """A study restored from a backup that predates the winner's run and payment."""
    complete_runs(study, n1=3)
    run("backup", study.path, tmp_path / "backup.zip")
    complete_runs(study, n2=2)
    run("bonus", study.path)
    run("restore", tmp_path / "backup.zip", tmp_path / "restored")
    complete_runs(restored := open_study(tmp_path / "restored"), n3=4)
    return restored


def test_a_restored_study_asks_what_was_paid_and_learns_it_from_the_original(study, restored, run):
    for options in ([], ["--dry-run"], ["--final"]):
        with pytest.raises(DissonanceError, match=r"restored from a backup.*--paid.*--none-paid"):
            run("bonus", restored.path, *options)
    (study.path / "study.db").unlink()
    assert run("bonus", restored.path, "--paid", study.path, "--dry-run") == "No bonus is due.\n"
    assert not any(row.batch for row in read_rows(restored, schema.ledger))
    with pytest.raises(DissonanceError, match="is not the study from which"):
        run("bonus", restored.path, "--paid", make_study(study.path.with_name("other")).path)
    assert run("bonus", restored.path, "--paid", study.path) == "No bonus is due.\n"
    complete_runs(edit_settings(restored, "reveal", people=3), n4=1)
    run("bonus", restored.path)
    assert read_payments(restored.path) == {"bonus-002-prolific.csv": f"{make_pid(4)},0.03\n"}


def test_a_restored_study_pays_when_nothing_was_paid(restored, run):
    assert "$0.03 for 1 person" in run("bonus", restored.path, "--none-paid")
    assert run("bonus", restored.path) == "No bonus is due.\n"


@pytest.mark.filterwarnings("ignore:.* for answers that this study does not hold")
def test_a_bonus_file_with_unmatched_payments_warns(study, restored, run):
    output = run("bonus", restored.path, "--paid", study.path / "bonuses", "--dry-run")
    assert f"paid {make_pid(2)} for answers that this study does not hold" in output


def test_bonus_files_rebuild_the_ledger_of_a_lost_study(study, run, tmp_path):
    complete_runs(study, n1=2, n2=3)
    run("backup", study.path, tmp_path / "backup.zip")
    run("bonus", study.path, "--out", tmp_path / "uploads")
    shutil.rmtree(study.path)
    run("restore", tmp_path / "backup.zip", study.path)
    file = tmp_path / "uploads/bonus-001-prolific.csv"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))  # As Excel saves it.
    for _ in range(2):
        assert run("bonus", study.path, "--paid", file) == "No bonus is due.\n"
    assert [(row.batch, row.cents) for row in read_rows(study, schema.ledger, image="kite-0")] == [(1, 3)]
    file.write_text("id;amount")
    with pytest.raises(DissonanceError, match="lines of id,amount"):
        run("bonus", study.path, "--paid", file)
    with pytest.raises(DissonanceError, match="a name like bonus-002"):
        run("bonus", study.path, "--paid", tmp_path / "backup.zip")


def test_an_older_database_copied_back_by_hand_pays_nobody_again(study, run):
    complete_runs(study, n1=2, n2=3)
    older = (study.path / "study.db").read_bytes()
    run("bonus", study.path)
    (study.path / "study.db").write_bytes(older)
    assert run("bonus", study.path, "--out", study.path / "elsewhere") == "No bonus is due.\n"
    (study.path / "study.db").write_bytes(older)
    (study.path / "bonuses-paid.json").unlink()
    with pytest.raises(DissonanceError, match="ledger is older than bonus-001-prolific"):
        run("bonus", study.path, "--out", study.path / "elsewhere")


def test_each_prolific_study_has_a_file_that_only_its_owner_can_read(study, run):
    with serve_study_in_background(edit_settings(study, "reveal", people=3)) as url:
        for number, posting in enumerate(["pilot", "main", "main"]):
            Visitor(url, task="reveal", PROLIFIC_PID=make_pid(number), STUDY_ID=posting).finish(study)
    with open_transaction(study) as connection:  # An older version took Prolific's preview for a person.
        preview = schema.identities.update().filter_by(recruiter_id=make_pid(2))
        connection.execute(preview, {"recruiter_id": "Ab3dEf6hIj9l"})
    output = run("bonus", study.path)
    assert "to study pilot at Prolific" in output and "to study main at Prolific" in output
    assert read_payments(study.path) == {
        "bonus-001-prolific-pilot.csv": f"{make_pid(0)},0.03\n",
        "bonus-001-prolific-main.csv": f"{make_pid(1)},0.03\n",
    }
    personal = [*export_study(study), *study.path.glob("bonuses*"), *study.path.glob("bonuses/*")]
    if os.name == "posix":
        assert [path.name for path in personal if path.stat().st_mode & 0o077] == []


def test_an_unpaid_study_is_told_to_upload_nothing(study_path, run):
    study = make_reveal_study(study_path, {"people": 1}, design="lab")
    with serve_study_in_background(study) as url:
        Visitor(url).finish(study)
    output = run("bonus", study_path)
    assert "promised no bonus" in output and "upload" not in output.lower()
    assert "bonus" not in study_status(study_path).next_step.replace(str(study_path), "")


def test_someone_who_failed_the_checks_is_in_the_ledger_but_not_the_results(study_path):
    checked = {"practice": 0, "checks": 1, "failures_allowed": 0}
    study = make_study(study_path, practice=["dog"], select=checked, recruiter=PROLIFIC | {"reward": 2})
    with open_transaction(study) as connection:
        connection.execute(schema.gold.insert(), {"image": "dog-practice", "segments": [11]})
    with serve_study_in_background(study) as url:
        assert join_from_prolific(url, 1).finish(study).page == "screened_out"
    with pytest.warns(DissonanceWarning, match="No real person's responses count yet"):
        assert "selections.csv" not in [file.name for file in export_study(study)]
    ledger = pd.read_csv(study_path / "export/ledger.csv")
    assert ledger[["cents", "currency", "status"]].to_numpy().tolist() == [[200, "USD", "screened_out"]]


def write_prolific_export(path, submissions):
    """With the first columns of the real file, as Prolific heads them."""
    header = "Submission id,Participant id,Status,Custom study tncs accepted at,Started at,Fluent languages\n"
    lines = (
        f'{session},{make_pid(number)},{status},Not Applicable,2026-10-25T12:27:09.179000Z,"Czech, English"\n'
        for session, number, status in submissions
    )
    path.write_text(header + "".join(lines), encoding="utf-8")
    return path


def test_returned_submissions_leave_the_results(study_path, database, run, tmp_path):
    study = make_reveal_study(
        study_path, {"people": 6}, classes=["kite"], recruiter=PROLIFIC, database=database
    )
    with serve_study_in_background(study) as url:
        people = {
            n: join_from_prolific(url, n, "reveal", f"s{n}").finish(study, shown_count=n).id
            for n in range(1, 6)
        }
        join_from_prolific(url, 6, "reveal", "s6").begin()
    statuses = {1: "RETURNED", 2: "APPROVED", 3: "TIMED-OUT", 4: "REJECTED", 6: "AWAITING REVIEW"}
    file = write_prolific_export(
        tmp_path / "prolific_export.csv", [(f"s{n}", n, s) for n, s in statuses.items()]
    )

    def list_valid():
        return {
            n
            for n, participant in people.items()
            if participant in set(read_recognitions(study)["participant"])
        }

    planned = run("reconcile", study_path, file, "--dry-run")
    assert list_valid() == {1, 2, 3, 4, 5}
    output = run("reconcile", study_path, file)
    assert planned.startswith(output)
    assert list_valid() == {2, 3, 5}
    listed = dict(line.split(": ") for line in output.splitlines()[1:])
    assert listed == {
        "Returned or rejected, so now left out of the results (2)": f"{make_pid(1)}, {make_pid(4)}",
        "Finished here but timed out at Prolific, so kept; approve them there (1)": make_pid(3),
        "Submitted at Prolific, but did not finish here (1)": make_pid(6),
        "Finished here, but not in Prolific's export (1)": make_pid(5),
    }
    assert study_status(study).people == {"complete": 3, "returned": 1, "rejected": 1, "active": 1}
    run("bonus", study_path, "--final")
    assert list(read_payments(study_path).values()) == [f"{make_pid(2)},0.03\n"]
    assert "back in the results" in run(
        "reconcile", study_path, write_prolific_export(file, [("s4", 4, "APPROVED")])
    )
    assert list_valid() == {2, 3, 4, 5}


def test_returning_another_posting_excludes_no_run(study_path, run, tmp_path):
    study = make_study(study_path, ["kite"], recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        join_from_prolific(url, 1, session="select").finish(study)
    select = write_prolific_export(tmp_path / "select.csv", [("select", 1, "APPROVED")])
    reveal = write_prolific_export(tmp_path / "reveal.csv", [("reveal", 1, "RETURNED")])
    assert run("reconcile", study_path, select, reveal) == "Submissions matched to runs: 1.\nAll agree.\n"
    for files, cause in [
        ([reveal], "another study's"),
        ([write_prolific_export(tmp_path / "odd.csv", [("select", 1, "GONE")])], "'GONE' is not a status"),
        ([select, write_prolific_export(tmp_path / "new.csv", [("select", 1, "RETURNED")])], "two statuses"),
        ([study_path / "secret"], "Submission id"),
    ]:
        with pytest.raises(DissonanceError, match=cause):
            run("reconcile", study_path, *files)
    assert read_selections(study)["participant"].nunique() == 1


@pytest.fixture(scope="module")
def empty_study(tmp_path_factory):
    study_path = tmp_path_factory.mktemp("pay") / "study"
    return make_reveal_study(study_path, {"people": 3}, classes=["kite"], recruiter=PROLIFIC)


STEPS = st.tuples(st.sampled_from(["finish", "finish", "pay", "exclude", "erase"]), st.integers(1, 4))


@given(st.lists(STEPS, min_size=12, max_size=30))
def test_no_later_batch_pays_a_worse_score(empty_study, steps):
    scores, present, payments = {}, [], []
    with open_transaction(empty_study) as connection:
        for time, (step, n) in enumerate(steps):
            if step == "finish":
                participant = create_run(connection, "real", "reveal")
                guess = {"text": "kite", "chosen": False, "shown": n, "whole": False, "seconds": 1}
                store_trials(
                    connection, participant, [make_trial("reveal", "kite-0", "item", [], "secretnet")]
                )
                connection.execute(
                    schema.trials.update().filter_by(participant=participant),
                    {"result": {"guesses": [guess]}},
                )
                finished = {"status": "complete", "finished": time}
                connection.execute(schema.runs.update().filter_by(participant=participant), finished)
                scores[participant] = n
                present.append(participant)
            elif step == "pay":
                due = list_due_bonuses(connection, empty_study)
                if not payments and len(present) >= 3:
                    best = min(scores[participant] for participant in present[:3])
                    assert [b.participant for b in due] == [
                        participant for participant in present if scores[participant] <= best
                    ]
                if payments:
                    assert all(
                        scores[b.participant] <= max(scores[participant] for participant in payments)
                        for b in due
                    )
                record_batch(connection, time + 1, due)
                payments += [bonus.participant for bonus in due]
            elif present and step == "exclude":
                set_excluded(connection, present.pop(n % len(present)), True)
            elif present:
                erase_person(connection, empty_study, find_person(connection, present.pop(n % len(present))))
        connection.rollback()
    assert len(payments) == len(set(payments))
