"""Marking gold, and the checks that it gives."""

import pytest
from server_helpers import Visitor, make_study, post_dashboard, read_rows

from dissonance.collect.api import serve_study_in_background
from dissonance.collect.status import describe_missing_checks
from dissonance.collect.tasks import Action, Rules, advance, start_trial
from dissonance.errors import DissonanceError
from dissonance.study import schema
from dissonance.study.database import open_transaction
from dissonance.study.trial_queries import read_gold, remove_gold


def start_marking(study, url):
    return Visitor(url, post_dashboard(study, url, "preview", task="gold").json()["token"]).begin()


def read_stored_gold(study):
    with open_transaction(study, "read") as connection:
        return read_gold(connection)


def test_gold_changes_only_when_the_last_photo_is_saved(study_path):
    study = make_study(study_path, practice=["dog", "cat"])
    with serve_study_in_background(study) as url:
        first = start_marking(study, url).select(4, 5)
        assert (first.view["marking"], read_stored_gold(study)) == (True, {})
        first.select(6)
        second = start_marking(study, url)
        assert second.view["gold"] == [4, 5]
        second.select(0).send_action("pick", 1).send_action("withdraw")
    assert read_stored_gold(study) == {"dog-practice": [4, 5], "cat-practice": [6]}
    with open_transaction(study) as connection:
        remove_gold(connection, "dog-practice")
        assert list(read_gold(connection)) == ["cat-practice"]
        with pytest.raises(DissonanceError, match="No gold"):
            remove_gold(connection, "dog-practice")


def test_practice_takes_its_image_before_checks_and_status_notes_the_shortfall(study_path):
    study = make_study(study_path, ["kite"], practice=["dog", "cat"])
    with serve_study_in_background(study) as url:
        unchecked = Visitor(url)
        assert not unchecked.send_action("agree", unchecked.view["version"]).view["checks"]
        start_marking(study, url).finish(study)
        person = Visitor(url).begin()
    roles = [trial.role for trial in read_rows(study, schema.trials, participant=person.id)]
    assert sorted(roles) == ["check", "item", "practice"]
    with open_transaction(study, "read") as connection:
        count_note, threshold_note = describe_missing_checks(connection, study)
    assert ("1, not 2" in count_note, "--practice 3" in count_note, "can end no run" in threshold_note) == (
        True,
        True,
        True,
    )


def test_a_check_asks_for_no_more_gold_than_there_is(study_path):
    rules = Rules(make_study(study_path), None)

    def is_passing(marked, clicks):
        trial = {"task": "select", "image": "kite-0", "role": "check", "segments": marked}
        state = start_trial(trial, 0, instruct=False)
        for action in [*(Action(type="pick", value=click) for click in clicks), Action(type="submit")]:
            state = advance(rules, state, action)
        return state["result"]["passed"]

    assert is_passing([4], [4, 0, 1])
    assert is_passing([4, 5, 6], [0, 5, 6])
    assert not is_passing([4], [0, 1, 2, 4])
    assert not is_passing([4, 5, 6], [4, 0, 1])
