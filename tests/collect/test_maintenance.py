"""What the researcher does during a study: erase, export, plan, exclude and rescore."""

import numpy as np
import pandas as pd
import pytest
from server_helpers import (
    PROLIFIC,
    Visitor,
    add_maps,
    edit_settings,
    http,
    join_from_prolific,
    make_auth_header,
    make_reveal_study,
    make_study,
    post_dashboard,
    read_rows,
)

from dissonance.collect.api import export_study, serve_study_in_background, study_status
from dissonance.collect.responses import read_recognitions
from dissonance.collect.simulation import simulate
from dissonance.errors import DissonanceError
from dissonance.study import schema
from dissonance.study.imported import store_import
from dissonance.workflows.study_report import analyse_study


def test_erasing_an_id_that_two_imports_use_takes_only_the_one_chosen(study_path, run):
    study = make_study(study_path)
    for source, image in [("pilot", "kite-0"), ("main", "teapot-0")]:
        clicks = pd.DataFrame({"participant": ["1", source], "image": image, "rank": 1, "segment": 3})
        store_import(study, "selections", source, clicks)
    with serve_study_in_background(study) as url:
        third = Visitor(url, id="1").finish(study)
    with pytest.raises(DissonanceError, match=f"--from: '{third.id}', 'selections/main', 'selections/pilot'"):
        run("erase", study_path, "1", "--yes")
    with pytest.raises(DissonanceError, match="no '1' from 'other'"):
        run("erase", study_path, "1", "--from", "other", "--yes")
    run("erase", study_path, "1", "--from", "selections/pilot", "--yes")
    remaining_rows = [(row.participant, row.source) for row in read_rows(study, schema.imported_selections)]
    assert remaining_rows == [("1", "main"), ("main", "main"), ("pilot", "pilot")]
    assert len(read_rows(study, schema.runs)) == 1


def test_imported_outlines_are_exported_and_erased(study_path, run):
    study = make_study(study_path)
    drawn = {
        "participant": ["d1", "d2"],
        "image": "kite-0",
        "kind": "outlines",
        "per_pixel": [[1.0] * 12] * 2,
    }
    store_import(study, "evidence", "drawn", pd.DataFrame(drawn))
    run("erase", study_path, "d1", "--yes")
    (file,) = export_study(study)
    assert (file.name, pd.read_csv(file)["participant"].tolist()) == ("evidence.csv", ["d2"] * 12)


def test_erase_distinguishes_experiments_and_ignores_models(study_path, run):
    study = make_study(study_path, per_class=4, task="classify")
    trials = pd.DataFrame({"experiment": ["edges", "noise", "noise"], "kind": ["human", "human", "model"]})
    store_import(study, "trials", "all", trials.assign(observer="1", item="a", response="b", truth="b"))
    with pytest.raises(DissonanceError, match="2 different people"):
        run("erase", study_path, "1", "--yes")
    run("erase", study_path, "1", "--from", "trials/all/noise", "--yes")
    remaining_rows = [(row.experiment, row.kind) for row in read_rows(study, schema.imported_trials)]
    assert remaining_rows == [("edges", "human"), ("noise", "model")]


@pytest.mark.filterwarnings("ignore:No real person's responses count yet")
def test_an_export_with_nobody_valid_has_the_runs_and_the_ledger_and_names_simulated_people(study_path, run):
    study = make_study(study_path, select={"people": 1}, reveal={"people": 0}, recruiter=PROLIFIC)
    assert run("export", study_path) == "The study has no responses yet.\n"
    simulate(study)
    assert "The people in this export are simulated" in run("export", study_path)
    with serve_study_in_background(study) as url:
        assert post_dashboard(study, url, "export").headers["X-Simulated"] == "true"
        person = join_from_prolific(url, 1).finish(study)
        assert "Note" not in run("export", study_path)
        post_dashboard(study, url, "exclude", participant=person.id, excluded=True)
        join_from_prolific(url, 2).begin()
    assert "No real person's responses count yet" in run("export", study_path)
    files = {file.name: pd.read_csv(file) for file in (study_path / "export").rglob("*.csv")}
    assert files.keys() == {"participants.csv", "actions.csv", "ledger.csv", "recruiter_ids.csv"}
    assert files["participants.csv"]["status"].tolist() == ["excluded", "active"]
    assert files["ledger.csv"]["participant"].tolist() == [person.id]


def test_plan_counts_active_runs_separately_and_the_server_reloads_it(study_path, run):
    study = make_study(study_path, design="lab", select={"people": 3}, reveal={"people": 0})
    with serve_study_in_background(study) as url:
        active_visitors = [Visitor(url).begin() for _ in range(3)]
        assert "That includes 3 at work now" in run("status", study_path)
        assert "people = 5 under [select]. That has places for 2 people" in run(
            "plan", study_path, "--people", 2
        )
        overview = post_dashboard(study, url, "overview").json()
        assert overview["tasks"][0]["target"] == 10 and "study.toml" not in "".join(overview["notes"])
        new_pages = [Visitor(url).finish(study).page for _ in range(2)]
        assert [*new_pages, *(person.finish(study).page for person in active_visitors)] == ["complete"] * 5
        assert Visitor(url).page == "full"
        assert "turned away once" in run("status", study_path)


@pytest.mark.filterwarnings("ignore:The orderings are frozen")
def test_excluding_after_the_orderings_froze_reopens_no_select_and_says_what_remains(
    study_path, database, run
):
    study = make_study(study_path, design="lab", models=["net"], select={"people": 2}, database=database)
    with serve_study_in_background(study) as url:
        before = Visitor(url).finish(study)
        post_dashboard(study, url, "exclude", participant=before.id, excluded=True)
        first, second = (Visitor(url).finish(study) for _ in range(2))
        assert Visitor(url).begin().view["task"] == "reveal"
        reply = post_dashboard(study, url, "exclude", participant=first.id, excluded=True).json()
        assert reply == {"left_in_ordering": True}
        assert Visitor(url).begin().view["task"] == "reveal"
        assert f"clicks of 1 person since excluded or erased ({first.id})" in run("status", study_path)
        post_dashboard(study, url, "exclude", participant=first.id, excluded=False)
        assert "frozen" not in run("status", study_path).replace(str(study_path), "")
        assert "clicks that went into them remain" in run("erase", study_path, second.id, "--yes")
        assert Visitor(url).begin().view["task"] == "reveal"
    add_maps(study, "latecomer", dict.fromkeys(study.items, np.arange(12)))
    assert "Reveal has no ordering for latecomer:" in run("status", study_path)
    assert "latecomer" not in str(study_status(edit_settings(study, "reveal", models=["net"])))


@pytest.mark.filterwarnings("ignore:The human ordering in reveal holds")
def test_the_report_says_when_an_excluded_persons_clicks_remain_in_the_ordering(study_path):
    def read_notices():
        return " ".join(analyse_study(study_path).report.notices)

    study = make_study(study_path, models=["net"], select={"people": 2}, analysis={"resamples": 50})
    with serve_study_in_background(study) as url:
        selector, *_ = (Visitor(url).finish(study) for _ in range(4))
        assert "frozen" not in read_notices()
        post_dashboard(study, url, "exclude", participant=selector.id, excluded=True)
    assert "holds the clicks of 1 person excluded or erased" in read_notices()


def test_a_running_server_follows_rescore_and_says_what_it_does_not_follow(study_path, database, run):
    study = make_reveal_study(study_path, classes=["teapot"], database=database)

    def read_notes():
        return " ".join(post_dashboard(study, url, "overview").json()["notes"])

    def is_right(guess):
        return Visitor(url).begin().send_action("guess", guess).view["right"]

    with serve_study_in_background(study) as url:
        Visitor(url).begin().send_action("guess", "kettle").submit_answer(study, 4)
        edit_settings(study, "reveal", synonyms={"teapot": ["kettle"]})
        assert "`dissonance rescore` applies it" in read_notes()
        assert not is_right("kettle")
        post_dashboard(study, url, "export")
        run("rescore", study_path)
        assert is_right("kettle")
        assert "study.toml" not in read_notes()
        assert post_dashboard(study, url, "overview").json()["rejected"] == []
        post_dashboard(study, url, "export")
        edit_settings(study, "text", title="Another title")
        assert "when you restart the server" in read_notes()
        (study_path / "study.toml").write_text("[reveal")
        assert "keeps its earlier settings" in read_notes()
        assert is_right("kettle")


def test_accepting_a_guess_rescores_that_alone_and_can_be_undone(study_path):
    study = make_reveal_study(study_path, classes=["teapot"])
    before, guess = (study_path / "study.toml").read_text("utf-8"), 'bouilloire "à" thé\\'

    def accept(accepted):
        return post_dashboard(study, url, "accept", label="teapot", guess=guess, accepted=accepted).json()

    with serve_study_in_background(study) as url:
        Visitor(url).begin().send_action("guess", guess).submit_answer(study, 4)
        assert accept(True)["sooner"] == 1
        assert read_recognitions(edit_settings(study))["segments"].tolist() == [1]
        assert Visitor(url).begin().send_action("guess", guess).view["right"]
        assert accept(False)["later"] == 1
        assert (study_path / "study.toml").read_text("utf-8") == before
        edit_settings(study, "reveal", edit_distance=0)
        accept(True)
        assert Visitor(url).begin().send_action("guess", "teapott").view["right"]
        unknown = {"label": "cup", "guess": "mug", "accepted": True}
        assert (
            http.post(
                f"{url}api/dashboard/accept", json=unknown, headers=make_auth_header(study.secret)
            ).status_code
            == 400
        )
    with pytest.raises(DissonanceError, match="dissonance rescore"):
        export_study(study_path)


@pytest.mark.parametrize("name", ["accept", "picture", "remove_gold", "retry_credit"])
def test_the_dashboards_requests_need_the_secret(study_path, name):
    with serve_study_in_background(make_study(study_path)) as url:
        assert http.post(f"{url}api/dashboard/{name}", json={}).status_code == 401
