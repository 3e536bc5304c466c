"""The life cycle of a run, over HTTP."""

import numpy as np
import pytest
from server_helpers import (
    PROLIFIC,
    Visitor,
    add_maps,
    edit_settings,
    join_from_prolific,
    make_reveal_study,
    make_study,
    post_dashboard,
    read_rows,
    wait_until,
)

from dissonance.collect.api import serve_study_in_background, study_status
from dissonance.collect.responses import read_recognitions, read_selections, read_trials
from dissonance.errors import DissonanceError
from dissonance.study import schema
from dissonance.study.database import open_transaction


def test_the_recruiters_link_resumes_a_run_but_earns_one_code(study_path, database):
    study = make_study(study_path, recruiter=PROLIFIC, database=database)
    with serve_study_in_background(study) as url:
        first = join_from_prolific(url, 1).begin().send_action("pick", 9)
        again = join_from_prolific(url, 1)
        assert (again.id, again.view["picks"]) == (first.id, [9])
        assert again.finish(study).view["url"] == "https://app.prolific.com/submissions/complete?cc=DONE"
        assert join_from_prolific(url, 1).view["code"] == "DONE"
        assert join_from_prolific(url, 1, session="another-posting").page == "ended"
        assert Visitor(url, task="select", PROLIFIC_PID="{{%PROLIFIC_PID%}}").page == "bad_link"


def test_a_postings_link_gives_only_its_own_task_pay_and_code(study_path, database):
    study = make_study(
        study_path,
        database=database,
        models=["net"],
        recruiter=PROLIFIC | {"reward": 1},
        select={"people": 1},
        reveal={"posting": {"reward": 4, "complete_code": "SEEN"}},
    )
    with serve_study_in_background(study) as url:
        assert list(post_dashboard(study, url, "overview").json()["links"]) == ["select", "reveal"]
        assert (
            join_from_prolific(url, 1, task=None).page
            == join_from_prolific(url, 1, task="classify").page
            == "bad_link"
        )
        assert join_from_prolific(url, 1, "reveal").page == "not_open"
        slow_reader, selector = join_from_prolific(url, 2), join_from_prolific(url, 1).begin()
        assert join_from_prolific(url, 1, "reveal", session="s2").page == "repeat"
        assert selector.finish(study).view["code"] == "DONE"
        assert join_from_prolific(url, 3, "reveal").finish(study).view["code"] == "SEEN"
        assert join_from_prolific(url, 4).page == slow_reader.begin().page == "full"
        assert join_from_prolific(url, 2, "reveal", session="s2").begin().view["task"] == "reveal"
        post_dashboard(study, url, "exclude", participant=selector.id, excluded=True)
        assert join_from_prolific(url, 5, "reveal").begin().view["task"] == "reveal"
        post_dashboard(study, url, "exclude", participant=selector.id, excluded=False)
    with open_transaction(study) as connection:
        connection.execute(schema.runs.update(), {"started": 0, "finished": 600})
    assert [task.hourly_pay for task in study_status(edit_settings(study, "recruiter", reward=9)).tasks] == [
        6,
        24,
    ]


def test_no_posting_gives_its_completion_code_to_those_who_do_not_finish(study_path):
    with pytest.raises(DissonanceError, match="no_consent_code = 'DONE' is also a complete_code"):
        edit_settings(
            make_study(study_path, recruiter=PROLIFIC), "reveal", posting={"no_consent_code": "DONE"}
        )


def test_declining_and_withdrawing_keep_no_answers_and_hold_no_slot(study_path):
    study = make_study(study_path, recruiter=PROLIFIC, select={"people": 1})
    with serve_study_in_background(study) as url:
        assert join_from_prolific(url, 1).send_action("decline").view["code"] == "NO"
        withdrawer = (
            join_from_prolific(url, 2).begin().select(3).send_action("pick", 4).send_action("withdraw")
        )
        assert (withdrawer.page, withdrawer.view["code"]) == ("withdrawn", "NO")
        assert not read_rows(study, schema.trials)
        assert [row.type for row in read_rows(study, schema.actions, participant=withdrawer.id)] == [
            "withdraw"
        ]
        assert join_from_prolific(url, 2).page == "withdrawn"
        assert join_from_prolific(url, 3).begin().page == "active"


def test_consent_is_to_the_version_that_was_read(study_path):
    study = make_study(study_path)
    with serve_study_in_background(study) as url:
        early, reader = Visitor(url).finish(study), Visitor(url)
    with serve_study_in_background(edit_settings(study, "text", consent="New terms.")) as reader.url:
        assert reader.send_action("agree", reader.view["version"]).page == "consent"
        reader.finish(study)
    versions = {run.participant: run.consent_version for run in read_rows(study, schema.runs)}
    assert versions[early.id] != versions[reader.id]
    assert "2 versions of the wording" in str(study_status(study))


def test_a_recruiter_without_a_completion_code_is_refused(study_path):
    with (
        pytest.raises(DissonanceError, match="needs complete_code"),
        serve_study_in_background(make_study(study_path, recruiter={"name": "prolific"})),
    ):
        pass


def test_pausing_stops_enrolment_but_not_active_runs(study_path):
    study = make_study(study_path)
    with serve_study_in_background(study) as url:
        active, unconsented = Visitor(url).begin(), Visitor(url)
        post_dashboard(study, url, "pause", paused=True)
        assert Visitor(url).page == unconsented.begin().page == "not_open"
        assert active.finish(study).page == "complete"
        post_dashboard(study, url, "pause", paused=False)
        assert Visitor(url, unconsented.token).begin().page == "active"


def test_reveal_opens_by_itself_with_all_orderings_frozen(study_path, database):
    study = make_study(
        study_path, database=database, select={"people": 2}, reveal={"people": 1, "random_control": True}
    )
    with serve_study_in_background(study) as url:
        first, second = Visitor(url).finish(study, picks=(7, 2)), Visitor(url).begin()
        assert Visitor(url).page == "not_open"
        second.finish(study, picks=(7, 5, 2))
        assert Visitor(url).page == "not_open"
        assert "needs a model" in str(study_status(study))
        add_maps(study, "net", dict.fromkeys(study.items, np.arange(12)))
        wait_until(lambda: Visitor(url).page == "consent")
        frozen = read_rows(study, schema.orderings)
        add_maps(study, "latecomer", dict.fromkeys(study.items, np.arange(12)))
        for _ in range(3):
            Visitor(url).finish(study)
        assert Visitor(url).page == "full"
        post_dashboard(study, url, "exclude", participant=first.id, excluded=True)
        assert Visitor(url).page == "full"
        post_dashboard(study, url, "close", task="select", closed=False)
        assert Visitor(url).finish(study, picks=(0,)).page == "complete"
    assert read_rows(study, schema.orderings) == frozen
    orders = {row.name: row.segments for row in frozen}
    assert (orders["human"][:3], orders["net"]) == ([7, 2, 5], list(range(11, -1, -1)))
    assert sorted(orders["random"]) == sorted(orders["human"]) == list(range(12))
    assert read_recognitions(study).groupby("ordering").size().to_dict() == {
        "human": 2,
        "net": 2,
        "random": 2,
    }


def test_reveal_waits_for_a_model_that_lacks_images(study_path):
    study = make_reveal_study(study_path)
    add_maps(study, "partial", {"kite-0": np.arange(12)})
    with serve_study_in_background(study) as url:
        assert Visitor(url).page == "not_open"
    assert "waiting for 'partial', which has 1 of 2" in str(study_status(study))
    with serve_study_in_background(edit_settings(study, "reveal", models=["secretnet"])) as url:
        assert Visitor(url).begin().view["task"] == "reveal"


def test_a_pooled_map_provides_the_human_ordering(study_path):
    study = make_reveal_study(study_path)
    add_maps(study, "gaze", dict.fromkeys(study.items, np.arange(12.0)[::-1]), kind="human")
    with serve_study_in_background(study) as url:
        Visitor(url)
    assert {tuple(row.segments) for row in read_rows(study, schema.orderings, name="human")} == {
        tuple(range(12))
    }


def test_reveal_allows_three_guesses_a_segment_and_scores_each_ending(study_path):
    study = make_reveal_study(study_path, classes=["kite"], reveal={"uncover": 3})
    with serve_study_in_background(study) as url:
        early = (
            Visitor(url)
            .begin()
            .send_action("guess", "bird")
            .send_action("guess", "cloud")
            .send_action("guess", "flag")
        )
        assert early.post(early.make_message("guess", "kite")).status_code == 400
        assert early.post(early.make_message("give_up")).status_code == 400
        early.send_action("more").send_action("guess", "A Kiite", seconds=9).send_action(
            "rate", 1, seconds=20
        )
        late, never = (
            Visitor(url).begin().send_action("more").send_action("more").send_action("more") for _ in range(2)
        )
        late.send_action("guess", "kite-alias").send_action("rate", 4)
        never.send_action("guess", "a").send_action("guess", "b").send_action("guess", "c")
        assert (never.view["phase"], never.view["label"]) == ("present", "kite")
        never.send_action("present", "no").send_action("rate", 5)
    table = read_recognitions(study).set_index("participant").fillna({"segments": 0})
    actual = table.loc[[early.id, late.id, never.id], ["segments", "outcome", "shown", "seconds", "rating"]]
    assert actual.to_numpy().tolist() == [
        [2, "recognised", 2, 9, 1],
        [12, "whole", 3, 5, 4],
        [0, "failed", 3, 5, 5],
    ]


def test_the_lab_design_takes_one_committed_answer(study_path):
    study = make_reveal_study(study_path, design="lab")
    with serve_study_in_background(study) as url:
        person = Visitor(url).begin().send_action("more")
        assert person.view["options"] == ["kite", "teapot"]
        assert person.post(person.make_message("guess", "kettle")).status_code == 400
        wrong = "kite" if person.read_trial(study).image == "teapot-0" else "teapot"
        person.send_action("guess", wrong).send_action("present", "yes").send_action("rate", 3).finish(study)
    table = read_recognitions(study).sort_values("outcome")
    assert table[["outcome", "shown"]].to_numpy().tolist() == [["failed", 2], ["recognised", 1]]


def test_gold_is_marked_by_doing_the_task_and_a_failed_check_stays_failed(study_path):
    study = make_study(study_path, practice=["dog", "cat", "cow"], recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        Visitor(url, post_dashboard(study, url, "preview", task="gold").json()["token"]).finish(
            study, picks=(4, 5, 6)
        )
        passing = join_from_prolific(url, 1).finish(study, picks=(5, 6, 0, 1, 2))
        failing = join_from_prolific(url, 2).begin()
        assert failing.view["practice"]
        while failing.read_trial(study).role != "check":
            failing.select(0) if failing.view["phase"] == "select" else failing.send_action("next")
        assert not {"gold", "passed"} & failing.view.keys()
        assert not failing.view["practice"]
        failing.select(0)
        refreshed = join_from_prolific(url, 2)
        assert (refreshed.view["passed"], refreshed.view["gold"]) == (False, [4, 5, 6])
        assert refreshed.post(refreshed.make_message("pick", 4)).status_code == 400
        refreshed.finish(study, picks=(0,))
    assert (passing.view["code"], refreshed.page, refreshed.view["code"]) == ("DONE", "screened_out", "DONE")
    roles = sorted(trial.role for trial in read_rows(study, schema.trials, participant=passing.id))
    assert roles == ["check", "check", "item", "item", "practice"]
    table = read_selections(study)
    assert (set(table["participant"]), set(table["image"])) == ({passing.id}, set(study.items))


def test_classify_gives_each_person_one_whole_set(study_path):
    study = make_study(study_path, ["a", "b", "c"], 11, task="classify", classify={"people": 2})
    with serve_study_in_background(study) as url:
        person = Visitor(url).begin()
        assert person.view["examples"] == ["a"] * 3 + ["b"] * 3 + ["c"] * 3
        assert person.finish(study).page == "complete"
        assert [Visitor(url).finish(study).page for _ in range(4)] == ["complete"] * 3 + ["full"]
    table = read_trials(study)
    assert table.groupby(["observer", "set", "truth"]).size().tolist() == [4] * 12
    assert table.groupby("item").size().tolist() == [2] * 24


def test_suspicious_behaviour_is_flagged_and_never_rejected(study_path):
    study = make_study(study_path, ["kite"], server={"fast_seconds": 60}, recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        person = (
            join_from_prolific(url, 1)
            .begin()
            .send_action("pick", 1, signals=["pasted", "left_tab", "left_tab", "automation"])
        )
        person.send_action("submit", seconds=500)  # The server's elapsed time overrides it.
        (row,) = post_dashboard(study, url, "overview").json()["participants"]
    assert [row[flag] for flag in ("pasted", "left_tab", "automation", "fast")] == [1, 2, 1, 1]
    assert (person.view["code"], len(read_selections(study))) == ("DONE", 1)
