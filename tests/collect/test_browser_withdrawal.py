"""A confirmed withdrawal always reaches the server, in real Chromium."""

import pytest
from playwright.sync_api import Error, expect
from server_helpers import PROLIFIC, make_study, read_rows

from dissonance.collect.api import serve_study_in_background
from dissonance.collect.responses import read_selections
from dissonance.study import schema

BLOCK_STORAGE = "Object.defineProperty(window, 'localStorage', {get() { throw new DOMException('') }})"


def click(person, name):
    """Unlike `press`, this does not wait for the server."""
    person.page.get_by_role("button", name=name, exact=True).click()


def assert_withdrawn(study):
    assert read_rows(study, schema.runs)[0].status == "withdrawn"
    assert [action.type for action in read_rows(study, schema.actions)] == ["withdraw"]
    assert read_selections(study).empty


@pytest.mark.parametrize("interruption", ["none", "reload", "closed tab"])
def test_an_offline_withdrawal_after_the_last_done_counts(study_path, create_participant, interruption):
    study = make_study(study_path, ["kite"], recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        person, link = create_participant(), f"{url}select?PROLIFIC_PID={'a' * 24}"
        context = person.page.context
        if interruption == "reload":
            person.page.add_init_script(BLOCK_STORAGE)
        person.page.on("dialog", lambda dialog: dialog.accept())
        person.begin(link).pick(1)
        context.set_offline(True)
        click(person, "Done")
        click(person, "Withdraw")
        person.confirm_withdrawal().assert_visible("Sending your withdrawal")
        if interruption == "reload":
            with pytest.raises(Error, match="ERR_INTERNET_DISCONNECTED"):
                person.page.reload()
        elif interruption == "closed tab":
            person.page.goto("about:blank")  # Closing directly would end the offline emulation first.
            person.page.close()
        assert read_rows(study, schema.runs)[0].status == "active"
        context.set_offline(False)
        if interruption == "reload":
            person.page.reload()
        elif interruption == "closed tab":
            person = create_participant(context=context).visit(link)
        person.assert_visible("You have withdrawn").assert_visible("you will not receive any")
        if interruption != "reload":
            assert person.page.evaluate("localStorage.length") == 0
    assert_withdrawn(study)


def test_a_withdrawal_does_not_wait_for_an_action_that_hangs(study_path, create_participant):
    study = make_study(study_path)
    with serve_study_in_background(study) as url:
        person = create_participant().begin(url)
        with person.delay_replies():
            person.pick(1, 2, 3).press("Withdraw").confirm_withdrawal().assert_visible("You have withdrawn")
        person.wait_until_idle().assert_visible("You have withdrawn")
    assert_withdrawn(study)


@pytest.mark.parametrize(
    ("classes", "expected"), [(["kite", "teapot"], "will not receive any"), (["kite"], "credit is yours")]
)
def test_the_dialog_survives_a_late_reply(study_path, create_participant, classes, expected):
    study = make_study(study_path, classes)
    with serve_study_in_background(study) as url:
        person = create_participant().begin(url)
        with person.page.expect_response("**/api/act"):
            person.pick(1)
        with person.page.expect_response("**/api/act"), person.delay_replies():
            click(person, "Done")
            click(person, "Withdraw")
            box = person.page.locator("dialog button:enabled", has_text="Withdraw").bounding_box()
        person.page.wait_for_timeout(300)  # In which the next screen would be drawn.
        person.page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        person.assert_visible("You have withdrawn").assert_visible(expected)
    assert_withdrawn(study)


def test_keep_going_draws_the_reply_that_arrived_behind_the_dialog(study_path, create_participant):
    with serve_study_in_background(make_study(study_path)) as url:
        person = create_participant().begin(url)
        with person.delay_replies():
            click(person.pick(1), "Done")
            click(person, "Withdraw")
        person.press("Keep going").assert_visible("2 of 2")
        expect(person.page.locator("dialog, .numbers b")).to_have_count(0)


def test_declining_says_that_it_is_unpaid(study_path, create_participant):
    with serve_study_in_background(make_study(study_path)) as url:
        create_participant().visit(url).press("No, thank you").assert_visible("you will not receive any")
