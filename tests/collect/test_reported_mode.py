"""The report and the export drop simulated people at the same moment."""

import pandas as pd
import pytest
from server_helpers import PROLIFIC, join_from_prolific, make_study, post_dashboard

from dissonance.collect.api import erase_participant, serve_study_in_background
from dissonance.collect.exports import read_export
from dissonance.collect.responses import read_selections
from dissonance.collect.simulation import simulate
from dissonance.study.imported import store_import


@pytest.fixture
def rehearsed_study(study_path):
    study = make_study(study_path, select={"people": 1}, reveal={"people": 0}, recruiter=PROLIFIC)
    assert simulate(study).notes == []
    return study


def assert_simulated(study, expected):
    assert read_selections(study)["simulated"].any() == expected
    assert any("simulated-" in text for text in read_export(study).files.values()) == expected


def test_simulated_people_drop_out_at_the_first_consent_and_stay_out(rehearsed_study):
    with serve_study_in_background(rehearsed_study) as url:
        assert join_from_prolific(url, 1).send_action("decline").page == "declined"
        person = join_from_prolific(url, 2)
        assert_simulated(rehearsed_study, True)
        person.begin()
        assert_simulated(rehearsed_study, False)
        person.finish(rehearsed_study)
        assert_simulated(rehearsed_study, False)
        post_dashboard(rehearsed_study, url, "exclude", participant=person.id, excluded=True)
        assert_simulated(rehearsed_study, False)
    erase_participant(rehearsed_study, person.id)
    assert_simulated(rehearsed_study, False)


def test_a_real_import_drops_simulated_people_and_a_later_dry_run_says_so(rehearsed_study):
    clicks = pd.DataFrame({"participant": ["p1"], "image": "kite-0", "rank": 1, "segment": 3})
    store_import(rehearsed_study, "selections", "pilot", clicks)
    assert "leave out the simulated ones" in str(simulate(rehearsed_study, fresh=True))
    assert_simulated(rehearsed_study, False)
