"""status, export, bonus, rescore and simulate, as a researcher runs them."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from server_helpers import (
    PROLIFIC,
    Visitor,
    add_maps,
    edit_settings,
    expire_leases,
    http,
    join_from_prolific,
    make_reveal_study,
    make_study,
    post_dashboard,
    read_rows,
)

from dissonance.collect.api import create_preview_link, has_finished, serve_study_in_background, study_status
from dissonance.collect.responses import read_recognitions, read_selections, read_trials
from dissonance.collect.simulation import compute_evidence, simulate
from dissonance.errors import DissonanceError
from dissonance.io.tables import read_table
from dissonance.io.tidy import RECOGNITIONS, SELECTIONS
from dissonance.study import schema
from dissonance.study.database import open_transaction
from dissonance.study.imported import store_import

CLASSES = [f"class {letter * 3}" for letter in "abcdefghijkl"]


def test_status_and_serve_import_no_heavy_modules(study_path):
    make_study(study_path, models=["net"])
    script = f"""
import sys, dissonance.cli.app
dissonance.cli.app.app(["status", {str(study_path)!r}], standalone_mode=False)
assert not {{"numpy", "pandas", "starlette", "alembic"}} & sys.modules.keys()
import dissonance.collect.server.hosting
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ)
    assert result.returncode == 0, result.stderr
    assert "Reveal (human, net): 0 of 20 responses. Needs 10 more people" in result.stdout


def test_maintenance_commands_need_no_model_or_plot_libraries(study_path):
    study = make_reveal_study(study_path, {"people": 1}, recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        join_from_prolific(url, 1, "reveal").finish(study)
    (study_path.parent / "export.csv").write_text(
        f"Submission id,Participant id,Status\ns1,{1:024x},APPROVED\n"
    )
    script = f"""
import sys
absent = "torch torchvision timm onnx openvino skimage sklearn matplotlib".split()
sys.modules.update(dict.fromkeys(absent))
from dissonance.cli.app import app
import dissonance.collect.server.hosting
for line in (
    "status study", "export study", "bonus study", "reconcile study export.csv", "plan study --people 3",
    "close study reveal", "rescore study", "backup study b.zip", "restore b.zip again",
    "erase study {1:024x} --yes",
):
    app(line.split(), standalone_mode=False)
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=study_path.parent
    )
    assert result.returncode == 0, result.stderr
    assert "Erased" in result.stdout


def test_an_export_leaves_other_files_alone(study_path, tmp_path, run):
    simulate(make_study(study_path, select={"people": 1}))
    for name in ("participants.csv", "trials.csv"):
        (tmp_path / name).write_text("mine\n")
    run("export", study_path, "--out", tmp_path / "out")
    assert (tmp_path / "out" / "selections.csv").exists()
    with pytest.raises(DissonanceError, match="not an unmodified file of a previous export"):
        run("export", study_path, "--out", tmp_path)
    assert {(tmp_path / name).read_text("utf-8") for name in ("participants.csv", "trials.csv")} == {"mine\n"}


def test_status_warns_of_pay_below_the_minimum(study_path):
    study = make_study(study_path, recruiter=PROLIFIC | {"reward": 1.5})
    with serve_study_in_background(study) as url:
        join_from_prolific(url, 1).finish(study)
    with open_transaction(study) as connection:
        connection.execute(schema.runs.update(), {"started": 0, "finished": 900})
    assert study_status(study).tasks[0].hourly_pay == 6
    assert "Pay: $6.00 an hour" in str(study_status(study))
    assert "under Prolific's minimum of $8.00" in str(study_status(study))
    assert "minimum" not in str(study_status(edit_settings(study, "recruiter", currency="GBP")))
    with open_transaction(study) as connection:
        connection.execute(schema.runs.update(), {"finished": 1000})
    assert "under Prolific's minimum of £6.00" in str(study_status(study_path))
    assert "minimum" not in str(study_status(edit_settings(study, "recruiter", name="link")))


def test_exports_and_reports_are_pseudonymous_and_keep_guesses_as_text(study_path, run):
    study = make_study(study_path, ["kite"], models=["net"], select={"people": 1}, recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        join_from_prolific(url, 0xFEED).finish(study)
        join_from_prolific(url, 0xBEEF, "reveal").begin().send_action("guess", "=1+1").send_action(
            "guess", "<script>alert"
        ).finish(study)
        join_from_prolific(url, 3, "reveal").begin().send_action("guess", "abandoned")
    run("export", study_path)
    files = {
        path.relative_to(study_path / "export").as_posix(): path.read_text("utf-8")
        for path in (study_path / "export").rglob("*.*")
    }
    assert [name for name, text in files.items() if "0feed" in text] == ["private/recruiter_ids.csv"]
    assert ",'=1+1," in files["guesses.csv"]
    assert not any(",=1+1" in text for text in files.values())
    assert "abandoned" not in files["guesses.csv"]
    run("report", study_path)
    reported = "".join(path.read_text(encoding="utf-8") for path in (study_path / "report").glob("*.*"))
    assert not any(text in reported for text in ("<script>alert", ",=1+1", "0feed", "0beef"))
    for name, layout, table in [
        ("selections", SELECTIONS, read_selections),
        ("recognitions", RECOGNITIONS, read_recognitions),
    ]:
        exported = read_table(study_path / "export" / f"{name}.csv", layout).reset_index(drop=True)
        pd.testing.assert_frame_equal(exported, table(study), check_dtype=False)


def test_bonuses_go_to_the_fewest_segments_once_the_cohort_closes_and_only_once(study_path, database, run):
    study = make_reveal_study(study_path, {"people": 3}, database=database, recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        late = join_from_prolific(url, 9, "reveal").begin()
        expire_leases(study)
        join_from_prolific(url, 1, "reveal").finish(study, shown_count=2)
        join_from_prolific(url, 2, "reveal").begin().submit_answer(study, 2).submit_answer(study, 4)
        assert run("bonus", study_path).startswith(
            "No bonus is due.\n$0.09 waits in cohorts that are not full"
        )
        assert "0.09 for 2 people" in run("bonus", study_path, "--final", "--dry-run")
        join_from_prolific(url, 3, "reveal").finish(study, shown_count=3)
        run("bonus", study_path)
        assert "No bonus is due" in run("bonus", study_path)
        late.submit_answer(study, 1).submit_answer(study, 5)
    run("bonus", study_path)
    first, second = sorted((study_path / "bonuses").iterdir())
    assert first.read_text("utf-8") == f"{1:024x},0.06\n{2:024x},0.03\n"
    assert second.read_text("utf-8") == f"{9:024x},0.03\n"
    second.unlink()
    run("bonus", study_path, "--again", 2)
    assert second.read_text("utf-8") == f"{9:024x},0.03\n"
    assert sum(row.cents for row in read_rows(study, schema.ledger)) == 12


def test_rescoring_accepts_and_revokes(study_path, run):
    study = make_reveal_study(study_path, classes=["teapot"])
    with serve_study_in_background(study) as url:
        accepted_visitor = (
            Visitor(url).begin().send_action("guess", "Kettle", seconds=2).submit_answer(study, 4)
        )
        revoked_visitor = Visitor(url).begin().submit_answer(study, 3, "teapott")
        (rejected,) = post_dashboard(study, url, "overview").json()["rejected"]
    assert rejected == {"label": "teapot", "guess": "Kettle", "people": 1}
    study = edit_settings(study, "reveal", synonyms={"teapot": ["kettle"]}, edit_distance=0)
    with pytest.raises(DissonanceError, match="dissonance rescore"):
        read_recognitions(study)
    assert "sooner: 1. Later, or revoked: 1" in run("rescore", study_path)
    table = read_recognitions(study).set_index("participant")[["segments", "outcome", "shown", "seconds"]]
    assert table.loc[accepted_visitor.id].tolist() == [1, "recognised", 1, 2]
    assert table.fillna({"segments": 0}).loc[revoked_visitor.id].tolist() == [0, "revoked", 3, 5]
    edit_settings(study, "reveal", synonyms={"tea pots": ["kettle"]})
    with pytest.raises(DissonanceError, match="Closest: 'teapot'"):
        run("rescore", study_path)


@pytest.mark.slow
def test_simulation_fills_every_slot_exactly_and_recovers_the_better_ordering(study_path):
    study = make_study(study_path, CLASSES, 2, practice=["spare"], select={"trials": 8}, reveal={"trials": 8})
    truth = {image: compute_evidence(study.image(image), study.segments(image)) for image in study.items}
    add_maps(study, "better", truth)
    add_maps(
        study,
        "worse",
        {image: np.random.default_rng(i).permutation(v) for i, (image, v) in enumerate(truth.items())},
    )
    needed = sum(task.people_needed for task in study_status(study).tasks)
    result = simulate(study)
    assert (result.people, result.responses, result.notes) == (needed, {"select": 120, "reveal": 360}, [])
    selections, recognitions = read_selections(study), read_recognitions(study)
    assert set(selections.groupby("image")["participant"].nunique()) == {5}
    assert set(recognitions.groupby(["image", "ordering"]).size()) == {5}
    responses = pd.concat([selections.assign(ordering="select").query("rank == 1"), recognitions])
    assert responses["simulated"].all()
    assert responses.groupby("participant")["ordering"].nunique().max() == 1
    assert not responses.assign(label=responses["image"].str[:-2]).duplicated(["participant", "label"]).any()
    mean = recognitions["segments"].fillna(12).groupby(recognitions["ordering"]).mean()
    assert mean["better"] + 2 < mean["worse"]
    assert simulate(study).people == 0


@pytest.mark.slow
def test_twenty_simulated_people_fill_a_lab_study_and_it_is_reported(study_path, run):
    study = make_study(
        study_path, per_class=20, models=["one", "two"], design="lab", analysis={"resamples": 50}
    )
    assert "20 simulated people gave responses: 200 in select, 600 in reveal" in run("simulate", study_path)
    table = read_recognitions(study)
    assert table.groupby(["image", "ordering"]).size().tolist() == [5] * 120
    assert not table.duplicated(["participant", "image"]).any()
    assert set(table.groupby(["participant", "ordering", table["image"].str[0]]).size()) == {6, 7}
    run("report", study_path)
    assert "simulated" in (study_path / "report" / "index.html").read_text(encoding="utf-8").lower()


def test_a_seed_gives_the_same_dry_run_again(study_path):
    study = make_study(study_path, ["a", "b", "c"], 11, task="classify", classify={"people": 3})
    with serve_study_in_background(study) as url:
        assert simulate(study, url=url, people=2).people == 2
        simulate(study, url=url)
        first = read_trials(study)
        simulate(study, url=url, fresh=True)
        assert read_trials(study).equals(first)
        simulate(study, url=url, fresh=True, seed=1)
        assert not read_trials(study).equals(first)
        with pytest.raises(DissonanceError, match="not this study's secret"):
            simulate(make_study(study_path.with_name("other")), url=url)


def test_a_dry_run_and_previews_leave_no_trace_in_a_real_run(tmp_path, database, run):
    settings = {"models": ["net"], "select": {"people": 1}, "reveal": {"people": 1}, "recruiter": PROLIFIC}
    clean_study = make_study(tmp_path / "clean", **settings)
    simulated_study = make_study(tmp_path / "tried", database=database, **settings)
    simulate(simulated_study)
    with serve_study_in_background(simulated_study) as url:
        participant, link = create_preview_link(
            simulated_study, url, {"reveal": ["kite-0"], "select": ["teapot-0"]}
        )
        assert not has_finished(simulated_study, participant)
        assert "code" not in Visitor(url, link.partition("#")[2]).finish(simulated_study, shown_count=3).view
    assert has_finished(simulated_study, participant)
    assert read_recognitions(simulated_study, preview=participant)[
        ["ordering", "segments"]
    ].to_numpy().tolist() == [["human", 3]]
    assert read_selections(simulated_study, preview=participant)["image"].tolist() == ["teapot-0"] * 2
    assert read_selections(simulated_study)["participant"].str.startswith("simulated").all()
    assert "No bonus is due" in run("bonus", simulated_study.path)
    assert not read_rows(simulated_study, schema.ledger)
    run("export", simulated_study.path)

    outcomes = []
    for study in (
        edit_settings(clean_study, "reveal", uncover=4),
        edit_settings(simulated_study, "reveal", uncover=4),
    ):
        with serve_study_in_background(study) as url:
            join_from_prolific(url, 1).finish(study, picks=(8, 3))
            assert read_recognitions(study).empty
            run("export", study.path)
            assert not any(
                "simulated-" in file.read_text("utf-8") for file in (study.path / "export").rglob("*.*")
            )
            assert [join_from_prolific(url, n, "reveal").finish(study).page for n in (2, 3, 4)] == [
                "complete",
                "complete",
                "full",
            ]
        assigned_trials = [
            [t[1:-1] for t in read_rows(study, schema.trials, participant=person.participant)]
            for person in sorted(read_rows(study, schema.identities), key=lambda row: row.recruiter_id)
        ]
        outcomes.append((assigned_trials, read_rows(study, schema.orderings, mode="real")))
    assert outcomes[0] == outcomes[1]


def test_a_second_export_replaces_only_what_the_first_wrote(study_path, tmp_path, run):
    simulate(make_study(study_path, select={"people": 1}))
    (tmp_path / "trials.csv").write_text("mine\n")
    for _ in range(2):
        run("export", study_path, "--out", tmp_path)
    assert (tmp_path / "trials.csv").read_text("utf-8") == "mine\n"


def test_status_says_when_reveal_waits_for_peoples_ordering(study_path):
    study = make_reveal_study(study_path)
    add_maps(study, "gaze", {"kite-0": np.arange(12.0)}, kind="human")
    with serve_study_in_background(study) as url:
        assert Visitor(url).page == "not_open"
    status = study_status(study)
    assert not status.tasks[0].is_open
    assert "which 1 of 2 images lack" in str(status)


@pytest.mark.parametrize(
    ("kind", "table", "columns"),
    [
        ("maps", schema.pooled_maps, {"kind": "human", "mass": [[1.0] * 12] * 2}),
        (
            "evidence",
            schema.imported_evidence,
            {"participant": "d1", "kind": "outlines", "per_pixel": [[1.0] * 12] * 2},
        ),
    ],
    ids=["maps", "evidence"],
)
def test_simulated_maps_and_outlines_are_no_ordering_for_real_people(study_path, run, kind, table, columns):
    study = make_study(study_path, models=["net"])
    store_import(study, kind, "drawn", pd.DataFrame({"image": list(study.items)} | columns))
    assert "Closed." in run("close", study_path, "select")
    assert "human" in study_status(edit_settings(study, "select", people=0)).tasks[0].orderings
    with open_transaction(study) as connection:
        connection.execute(table.update().filter_by(source="drawn"), {"simulated": True})
    assert study_status(study_path).tasks[0].orderings == ["net"]
    with pytest.raises(DissonanceError, match="2 of 2 have none"):
        run("close", study_path, "select")


def test_a_smaller_quota_pays_no_further_bonus_and_plan_opens_slots(study_path, run):
    study = make_reveal_study(study_path, {"people": 2}, models=["a", "b"], recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        for number, shown_count in enumerate([4, 4, 2, 2]):
            join_from_prolific(url, number, "reveal").finish(study, shown_count=shown_count)
        response = http.get(f"{url}reveal/?PROLIFIC_PID=abc", follow_redirects=True)
        assert (response.status_code, str(response.url)) == (200, f"{url}reveal?PROLIFIC_PID=abc")
    assert "dissonance bonus" in study_status(study_path).next_step
    assert "0.12 for 2 people" in run("bonus", study_path)
    edit_settings(study, "reveal", people=1)
    assert "No bonus is due" in run("bonus", study_path)
    run("plan", study_path, "--people", 1)
    assert study_status(study_path).tasks[-1].people_needed == 2


@pytest.mark.filterwarnings("ignore:The values of secretnet have changed")
def test_a_study_counts_nobody_twice_and_says_when_a_model_has_changed(study_path, run):
    study = make_reveal_study(study_path, {"people": 1}, analysis={"resamples": 50})
    with serve_study_in_background(study) as url:
        Visitor(url).finish(study)
    run("export", study_path)
    with pytest.raises(DissonanceError, match="would count twice"):
        run("import", study_path, study_path / "export/recognitions.csv")
    assert "have changed" not in run("report", study_path)
    maps = pd.DataFrame({"image": list(study.items), "kind": "model", "mass": [[*range(12, 0, -1)]] * 2})
    store_import(study, "maps", "secretnet", maps, replace=True)
    assert "The values of secretnet have changed since reveal opened" in run("report", study_path)
