"""The pages, in real Chromium."""

import json
import zipfile

import numpy as np
import pytest
from browser_participant import BrowserParticipant
from playwright.sync_api import expect
from server_helpers import PROLIFIC, Visitor, make_reveal_study, make_study, read_rows

from dissonance.collect.api import serve_study_in_background
from dissonance.collect.responses import read_recognitions, read_selections, read_trials
from dissonance.study import schema

DEVICES = ["mouse", "touch", "keyboard"]


@pytest.mark.parametrize("device", DEVICES)
def test_select_to_the_end(study_path, create_participant, device):
    study = make_study(study_path, ["kite"], practice=["dog"], text={"title": "Ein <b>Spiel</b>"})
    with serve_study_in_background(study) as url:
        person = (
            create_participant(device, audit=device != "keyboard")
            .begin(url)
            .assert_visible("Ein <b>Spiel</b>")
            .assert_visible("Practice")
        )
        person.pick(1).press("Done").assert_visible("That is how it works").press("Next").assert_visible(
            "kite"
        )
        person.pick(6, 11, 0, 3).press("Undo").pick(11, 9)
        expect(person.page.locator(".numbers b")).to_have_text(["1", "2", "3"])
        person.press("Done").assert_visible("Thank you!").assert_accessible()
    table = read_selections(study)
    assert table["segment"].tolist() == [6, 0, 9]
    assert table["seconds"].is_monotonic_increasing


@pytest.mark.parametrize("device", DEVICES)
def test_reveal_to_the_end(study_path, create_participant, device):
    study = make_reveal_study(study_path, {"uncover": 3})
    with serve_study_in_background(study) as url:
        person = create_participant(device, audit=device != "keyboard").begin(url)
        trial = (
            person.submit_guess("bird").assert_visible("Not “bird”").press("Show one more").read_trial(study)
        )
        canvas = person.page.locator("canvas").evaluate(
            "c => [...c.getContext('2d').getImageData(0, 0, 64, 48).data]"
        )
        is_visible = np.isin(study.segments(trial.image), trial.segments[:2])[..., None]
        assert (
            np.reshape(canvas, (48, 64, 4))[..., :3]
            == np.where(is_visible, study.image(trial.image), (124, 116, 104))
        ).all()
        person.submit_guess(study.stimuli[trial.image].label).assert_visible("That's right").press("Easy")
        person.submit_guess("a").submit_guess("b").submit_guess("c").assert_visible("Guesses left: 0")
        person.press("Show one more", "Show one more", "Show the whole photo").submit_guess("d").press(
            "I don't know"
        )
        person.assert_visible("Is it in the photo?").press("Yes", "Very difficult").assert_visible(
            "Thank you!"
        )
    table = read_recognitions(study).sort_values("rating")
    assert table[["outcome", "shown", "rating"]].to_numpy().tolist() == [
        ["recognised", 2, 2],
        ["failed", 3, 5],
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_classify_to_the_end(study_path, create_participant, device):
    classify = {"examples": 1, "set_size": 2, "question": "Which way?"}
    study = make_study(study_path, ["left", "right"], 2, task="classify", classify=classify)
    with serve_study_in_background(study) as url:
        person = (
            create_participant(device, audit=device != "keyboard").visit(url).press("I agree to take part")
        )
        expect(person.page.get_by_alt_text("An example of left")).to_be_visible()
        person.press("Start").assert_visible("Which way?").press("right", "right").assert_visible(
            "Thank you!"
        )
    assert read_trials(study)["response"].tolist() == ["right", "right"]


def test_a_lab_reveal_by_number_keys_and_withdrawal(study_path, create_participant):
    study = make_reveal_study(study_path, design="lab")
    with serve_study_in_background(study) as url:
        person = create_participant("keyboard").begin(url)
        person.assert_accessible()
        person.page.keyboard.press("1" if person.read_trial(study).image == "kite-0" else "2")
        person.assert_visible("That's right").wait_until_idle().page.keyboard.press("4")
        person.assert_visible("2 of 2").wait_until_idle()
        assert read_rows(study, schema.actions, type="rate")[0].value == "4"
        person.press("Withdraw").assert_accessible()
        person.page.locator("dialog").get_by_role("button", name="Withdraw").click()
        person.assert_visible("You have withdrawn")
    assert not read_rows(study, schema.trials)


def test_one_tap_selects_one_segment_at_any_zoom(study_path, create_participant):
    study = make_study(study_path, ["kite"])
    with serve_study_in_background(study) as url:
        person = create_participant("touch").begin(url)
        devtools = person.page.context.new_cdp_session(person.page)
        # A touch with a large radius, half an image pixel from a border.
        for zoom, x, y in [
            (1, 15.5, 15.5),
            (1, 16.5, 15.5),
            (2, 15.5, 16.5),
            (2, 16.5, 16.5),
            (1.5, 32.5, 15.5),
        ]:
            devtools.send("Emulation.setPageScaleFactor", {"pageScaleFactor": zoom})
            assert person.page.evaluate("visualViewport.scale") == zoom
            left, top = person.locate_pixel(x, y)
            touch_point = {"x": left, "y": top, "radiusX": 20, "radiusY": 20}
            devtools.send("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [touch_point]})
            devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
            person.page.wait_for_timeout(100)
        devtools.send("Emulation.setPageScaleFactor", {"pageScaleFactor": 1})
        person.press("Done")
    assert read_selections(study)["segment"].tolist() == [0, 1, 4, 5, 2]


def test_thirty_seconds_offline_and_a_lost_answer_store_each_action_once(study_path, create_participant):
    study = make_study(study_path, ["kite"])
    with serve_study_in_background(study) as url:
        person = create_participant(real_time=True)
        person.page.clock.install()
        person.begin(url).page.route("**/api/act", lambda route: (route.fetch(), route.abort()), times=1)
        person.pick(0).page.wait_for_timeout(1000)
        person.page.context.set_offline(True)
        person.pick(1, 2, 3).press("Undo").pick(4).page.get_by_role("button", name="Done").click()
        for _ in range(10):
            with person.assert_visible("Reconnecting").page.expect_event("requestfailed"):
                person.page.clock.fast_forward(3000)
        assert read_selections(study).empty
        person.page.context.set_offline(False)
        person.assert_visible("Thank you!")
    stored = [f"{row.type} {row.value}".strip() for row in read_rows(study, schema.actions)][2:]
    assert stored == ["pick 0", "pick 1", "pick 2", "pick 3", "unpick 3", "pick 4", "submit"]


def test_refresh_back_and_a_second_tab_reset_nothing(study_path, create_participant):
    study = make_reveal_study(study_path)
    with serve_study_in_background(study) as url:
        first = create_participant().begin(url).press("Show one more").submit_guess("bird")
        first.page.reload()
        first.wait_until_idle().assert_visible("Pieces shown: 2").assert_visible("Guesses left: 2")
        first.page.goto(f"{url}dashboard")
        first.page.go_back()
        first.wait_until_idle().assert_visible("Pieces shown: 2").assert_visible("Guesses left: 2")
        second = (
            create_participant(context=first.page.context)
            .visit(first.page.url)
            .submit_guess("flag")
            .submit_guess("cloud")
        )
        second.assert_visible("Guesses left: 0")
        first.submit_guess("a fourth").assert_visible("Guesses left: 0")
    assert [row.value for row in read_rows(study, schema.actions, type="guess")] == ["bird", "flag", "cloud"]


def test_two_ids_in_one_browser_are_two_people_with_cookies_blocked(
    study_path, create_participant, browser, chromium_path, tmp_path
):
    study = make_study(study_path, ["kite"], recruiter=PROLIFIC)
    profile = tmp_path / "profile" / "Default"
    profile.mkdir(parents=True)
    (profile / "Preferences").write_text(
        json.dumps({"profile": {"default_content_setting_values": {"cookies": 2}}})
    )
    with (
        serve_study_in_background(study) as url,
        browser.browser_type.launch_persistent_context(
            profile.parent, executable_path=chromium_path
        ) as context,
    ):
        person = create_participant(context=context).begin(f"{url}select?PROLIFIC_PID={'a' * 24}").pick(3)
        assert person.page.evaluate("(document.cookie = 'a=1', document.cookie)") == ""
        person.press("Done").assert_visible("DONE")
        link = person.page.get_by_role("link", name="Return to Prolific")
        expect(link).to_have_attribute("href", "https://app.prolific.com/submissions/complete?cc=DONE")
        person.begin(f"{url}select?PROLIFIC_PID={'b' * 24}").pick(8).press("Done")
        person.page.goto(f"{url}dashboard#{study.secret}")
        person.assert_visible("b" * 24)
    assert sorted(read_selections(study).groupby("participant")["segment"].sum()) == [3, 8]


def test_the_clock_waits_for_a_picture_that_failed_to_load(study_path, create_participant):
    study = make_study(study_path, ["kite"])
    with serve_study_in_background(study) as url:
        person = create_participant().visit(url).press("I agree to take part")
        failures = [{"status": 502}, {"body": b"not a picture"}] * 2

        def send_failure(route):
            route.fulfill(**failures.pop())
            nonlocal last_failure
            last_failure = person.page.evaluate("performance.now()")

        last_failure = 0
        person.page.route("**/whole/0", send_failure, times=4)
        person.press("Start").pick(2)
        since_failure = (person.page.evaluate("performance.now()") - last_failure) / 1000
        person.press("Done")
    assert not failures
    assert 0 < read_selections(study)["seconds"].item() < since_failure


def test_a_kiosk_runs_participants_in_sequence(study_path, create_participant):
    study = make_study(study_path, models=["net"], design="lab", select={"people": 3})
    with serve_study_in_background(study) as url:
        person = create_participant().begin(f"{url}?kiosk").pick(1).press("Done").pick(2).press("Done")
        first = person.page.url
        person.page.reload()
        person.wait_until_idle().press("Next person").assert_visible("Before you begin")
        person.page.go_back()
        assert person.page.url != first
        person.begin(f"{url}?kiosk").pick(3).press("Done", "Withdraw")
        person.page.locator("dialog").get_by_role("button", name="Withdraw").click()
        person.assert_visible("You have withdrawn").wait_until_idle().press("Next person").assert_visible(
            "Before you begin"
        )

        researcher = create_participant()
        researcher.page.on("dialog", lambda dialog: dialog.accept())
        researcher.page.goto(f"{url}dashboard#{study.secret}")
        researcher.page.get_by_role("button", name="Close select").click()
        researcher.assert_visible("invite people to reveal")
        person.press("I agree to take part", "Start").assert_visible("What is in the photo?")
        reopened = create_participant().visit(first.replace("?kiosk", "")).assert_visible("Thank you!")
        expect(reopened.page.get_by_role("button")).to_have_count(0)
    assert read_selections(study)["participant"].nunique() == 1


def test_behind_the_manuals_nginx_with_https_under_a_sub_path(study_path, create_participant, nginx, run):
    study = make_study(study_path, ["kite"], practice=["dog"], models=["net"], select={"people": 1})
    with serve_study_in_background(study) as upstream:
        url = nginx(upstream)
        assert "in reveal" in run("simulate", study_path, "--url", url)
        person = (
            create_participant().begin(f"{url}select").pick(1).press("Done", "Next").pick(4).press("Done")
        )
        assert person.assert_visible("Thank you!").page.url.startswith(f"{url}select#")

        researcher = create_participant()
        page = researcher.page
        page.goto(f"{url}dashboard/")
        researcher.assert_visible("The study's secret").assert_accessible()
        page.get_by_label("The study's secret").fill(study.secret)
        page.keyboard.press("Enter")
        researcher.assert_visible(url)
        expect(page.get_by_role("button", name="Pause")).not_to_be_focused()
        with page.expect_download() as download:
            page.get_by_role("button", name="Export", exact=True).click()
        with page.expect_popup() as popup:
            page.get_by_role("button", name="Mark gold").click()
        BrowserParticipant(popup.value, "mouse", False).wait_until_idle().press("Start").pick(7).press(
            "Save gold"
        ).assert_visible("Gold saved")
        page.reload()
        researcher.assert_visible("1 of 1 marked")
        page.get_by_role("button", name="Pause").click()
        researcher.assert_visible("Paused")
        create_participant().visit(url).assert_visible("Not open yet").assert_accessible()
    with zipfile.ZipFile(download.value.path()) as archive:
        assert b"kite-0,1,4," in archive.read("selections.csv")
        assert not any("private" in name for name in archive.namelist())


@pytest.mark.parametrize("device", ["mouse", "touch"])
def test_guesses_stay_text_and_behaviour_is_flagged(study_path, create_participant, device):
    study = make_reveal_study(study_path, classes=["kite"])
    markup = "<script>document.title='hit'</script><img src=x>"
    with serve_study_in_background(study) as url:
        person = (
            create_participant(device)
            .begin(url)
            .submit_guess(markup)
            .assert_visible(markup)
            .submit_guess("=1+1")
        )
        person.page.keyboard.press("ControlOrMeta+C")
        person.page.get_by_label("Your guess").focus()
        person.page.keyboard.press("ControlOrMeta+V")
        # A headless tab is never hidden, so the page is told that it is.
        person.page.evaluate("""() => {
            Object.defineProperty(document, 'hidden', {value: true});
            document.dispatchEvent(new Event('visibilitychange'));
        }""")
        person.page.get_by_label("Your guess").fill("")
        person.submit_guess("kite").press("Easy").assert_visible("Thank you!")

        researcher = create_participant(device)
        researcher.page.goto(f"{url}dashboard#{study.secret}")
        researcher.assert_visible(markup).assert_visible("=1+1").assert_visible(
            "pasted ×1, left tab ×1"
        ).assert_visible("automation ×1").assert_accessible()
        assert researcher.page.locator("main script, main img").count() == 0
        assert study.secret not in researcher.page.url
        researcher.page.get_by_role("button", name="Exclude").click()
        researcher.assert_visible("1 excluded")
    assert read_recognitions(study).empty


def test_a_click_on_an_outdated_picture_is_not_stored_for_the_next(study_path, create_participant):
    study = make_study(study_path)
    with serve_study_in_background(study) as url:
        stale_tab, pending_routes = create_participant().begin(url), []
        Visitor(url, stale_tab.page.url.partition("#")[2]).select(1)
        stale_tab.page.route("**/1/whole/0", lambda route: pending_routes.append(route))
        with stale_tab.page.expect_request("**/1/whole/0"):
            stale_tab.pick(2)
        stale_tab.pick(3).page.wait_for_timeout(300)
        pending_routes[0].continue_()
        stale_tab.assert_visible("2 of 2").wait_until_idle().pick(4).press("Done")
    assert sorted(read_selections(study)["segment"]) == [1, 4]
