"""A task is a `TaskDefinition`, a section of the settings and a screen: nothing else needs to know of it."""

import dataclasses

import pytest
from server_helpers import Visitor, make_study

from dissonance.collect.exports import read_export
from dissonance.collect.protocol import get_wording
from dissonance.collect.server.hosting import serve_in_background
from dissonance.collect.status import read_status
from dissonance.collect.tasks import TASKS, TaskDefinition
from dissonance.collect.tasks.base import validate_choice
from dissonance.study.settings import ImageTaskSettings, Settings

TYPICAL = TaskDefinition(
    transitions={
        ("typical", "score"): lambda rules, state, value: (
            "done",
            {"score": validate_choice(value, range(1, 8))},
        )
    },
    build_view=lambda rules, state: {"label": rules.get_label(state)},
    authorize_image=lambda rules, state, part, number: (state["image"], None) if part == "whole" else None,
    table="typicality",
    iter_rows=lambda rules, trial: iter([{"image": trial["image"], "score": trial["result"]["score"]}]),
    simulate=lambda person, view: person.add_timestamps([("score", 4)], 2),
    estimate_seconds=lambda study: 5,
)


class TypicalSettings(ImageTaskSettings):
    people: int = 0  # Studies that exist have the new task too.
    instructions: str = "Rate each photo from 1 to 7."
    question: str = "How typical is it?"  # On its screen, `app.getText("typical_question")`.


class WithTypical(Settings):
    typical: TypicalSettings = TypicalSettings()


def test_a_new_task_is_assigned_counted_and_exported(study_path, monkeypatch):
    study = make_study(study_path, ["kite"], select={"people": 0}, reveal={"people": 0})
    study = dataclasses.replace(study, settings=WithTypical(**dict(study.settings), typical={"people": 1}))
    monkeypatch.setitem(TASKS, "typical", TYPICAL)
    assert "Typical: 0 of 1 responses" in str(read_status(study))
    with serve_in_background(study) as url:
        person = Visitor(url, task="typical").begin()
        assert person.get("picture/0/whole/0").is_success
        assert person.post(person.make_message("score", 8)).status_code == 400
        assert person.send_action("score", 6).page == "complete"
        assert Visitor(url).page == "full"
    assert read_export(study).files["typicality.csv"].splitlines()[1].startswith("kite-0,6,")
    assert get_wording(study)["typical_question"] == "How typical is it?"

    # Its responses are never lost behind another table of the same name.
    monkeypatch.setitem(TASKS, "typical", dataclasses.replace(TYPICAL, table="trials"))
    assert len(read_export(study).files["trials.csv"].splitlines()) == 2
    monkeypatch.setitem(TASKS, "typical", dataclasses.replace(TYPICAL, table="guesses"))
    with pytest.raises(TypeError, match=r"guesses\.csv"):
        read_export(study)
