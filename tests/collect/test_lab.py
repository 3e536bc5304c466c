"""Studies with fewer participants than the default quotas need."""

import shlex
import socket
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from server_helpers import Visitor, add_maps, make_reveal_study, make_study, post_dashboard, read_rows

from dissonance.collect.api import serve_study_in_background, study_status
from dissonance.collect.responses import read_recognitions, read_selections
from dissonance.collect.server.hosting import list_addresses
from dissonance.collect.simulation import simulate
from dissonance.errors import DissonanceError
from dissonance.study import schema
from dissonance.study.directory import open_study


@pytest.mark.parametrize(("people", "select", "reveal"), [(3, 1, 1), (8, 4, 2), (9, 3, 3), (10, 4, 3)])
def test_a_plan_changes_only_the_quotas(study_path, run, people, select, reveal):
    make_study(study_path, per_class=2, design="lab")
    before = (study_path / "study.toml").read_text(encoding="utf-8")
    run("plan", study_path, "--people", people)
    after = before.replace("5 # for each image;", f"{select} # for each image;")
    after = after.replace("5 # for each image and", f"{reveal} # for each image and")
    assert (study_path / "study.toml").read_text(encoding="utf-8") == after
    assert sum(task.people_needed for task in study_status(study_path).tasks) == people


def test_as_many_people_as_planned_fill_the_study(study_path, run):
    make_study(study_path, per_class=2, models=["net"])
    with pytest.raises(DissonanceError, match=r'--people 5 is below the 6 needed.*design = "lab"'):
        run("plan", study_path, "--people", 5)
    run("plan", study_path, "--people", 8)
    assert simulate(study_path).people == 8


def test_select_closes_early_and_status_leads_to_the_report(tmp_path, run, database):
    study_path = tmp_path / "my étude"
    study = make_study(study_path, design="lab", database=database)
    assert "dissonance explain" in study_status(study_path).next_step
    add_maps(study, "net", dict.fromkeys(study.items, np.arange(12)))
    assert "dissonance plan" in study_status(study_path).next_step
    with serve_study_in_background(study) as url:
        dropout, slow = Visitor(url).begin().select(9), Visitor(url).begin()
        with pytest.raises(DissonanceError, match="2 of 2 have none"):
            run("close", study_path, "select")
        Visitor(url).finish(study, picks=(7, 2))
        command = shlex.split(study_status(study_path).next_step.split("`")[-2])
        assert command == ["dissonance", "close", str(study_path), "select"]
        assert "Closed" in run(*command[1:])
        assert slow.finish(study, picks=(7, 2)).page == "complete"
        assert Visitor(url, task="select").page == "full"
        assert Visitor(url).finish(study).page == "complete"
        assert "dissonance report" in study_status(study_path).next_step
        assert "people = 2 under [reveal]. " in run("plan", study_path, "--people", 3)
        run("close", study_path, "reveal")
        assert Visitor(url).page == "full"
        run("close", study_path, "select", "--reopen")
        assert Visitor(url).begin().view["task"] == "select"
    assert {tuple(row.segments[:2]) for row in read_rows(study, schema.orderings, name="human")} == {(7, 2)}
    assert dropout.id not in set(read_selections(study)["participant"])
    assert len(read_recognitions(study)) == 2
    assert open_study(study_path).settings.select.people == 5


def test_a_lab_dashboard_lists_no_bonus_or_rejected_guess(study_path):
    study = make_reveal_study(study_path, {"people": 1}, design="lab")
    with serve_study_in_background(study) as url:
        person = Visitor(url).begin().submit_answer(study)
        wrong = "kite" if person.read_trial(study).image == "teapot-0" else "teapot"
        assert (
            person.send_action("guess", wrong).send_action("present", "no").send_action("rate", 1).page
            == "complete"
        )
        overview = post_dashboard(study, url, "overview").json()
    assert (overview["rejected"], overview["bonuses_due"]) == ([], "0.00")


def test_network_links_use_only_active_routable_interfaces(monkeypatch):
    addresses = {"lo": "127.0.0.1", "wifi": "192.0.2.7", "unplugged": "192.0.2.8", "self-made": "169.254.1.1"}
    interfaces = {
        name: [SimpleNamespace(family=socket.AF_INET, address=ip)] for name, ip in addresses.items()
    }
    states = {name: SimpleNamespace(isup=name != "unplugged") for name in addresses}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: states)
    assert list_addresses("0.0.0.0", 80) == ("http://127.0.0.1:80/", ["http://192.0.2.7:80/"])
    assert list_addresses("127.0.0.1", 80) == ("http://127.0.0.1:80/", [])
