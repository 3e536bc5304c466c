"""The dashboard, in real Chromium."""

import re
from datetime import datetime, timedelta

import pytest
from browser_participant import assert_accessible
from playwright.sync_api import expect
from server_helpers import (
    PROLIFIC,
    Visitor,
    join_from_prolific,
    make_reveal_study,
    make_study,
    post_dashboard,
    read_rows,
)

from dissonance.collect.api import serve_study_in_background
from dissonance.collect.responses import read_recognitions
from dissonance.study import schema
from dissonance.study.database import open_transaction
from dissonance.study.directory import open_study

SCREENS = {
    "laptop": {"viewport": {"width": 1280, "height": 720}},
    "phone": {"viewport": {"width": 360, "height": 640}, "has_touch": True, "is_mobile": True},
}


@pytest.fixture
def open_dashboard(browser):
    """A function that opens the dashboard with a fake clock, which `refresh` advances."""
    contexts, errors = [], []

    def open_page(study, url, screen="laptop"):
        contexts.append(browser.new_context(permissions=["clipboard-read"], **SCREENS[screen]))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.clock.install()
        page.goto(f"{url}dashboard#{study.secret}")
        page.get_by_text("Updated at").wait_for()
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert errors == []


def refresh(page):
    page.clock.fast_forward(15_000)


def get_button(page, name):
    return page.get_by_role("button", name=name)


def list_excluded(study):
    return [row.participant for row in read_rows(study, schema.runs, excluded=True)]


@pytest.mark.parametrize("screen", SCREENS)
def test_exclude_hits_the_same_row_after_a_refresh(study_path, open_dashboard, screen):
    study = make_study(study_path, ["kite"], select={"people": 40}, recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        people = [join_from_prolific(url, number) for number in range(36)]
        page, target_visitor = open_dashboard(study, url, screen), people[20]
        target = get_button(page, f"Exclude {20:024x}")
        target.evaluate("button => button.scrollIntoView({block: 'center'})")
        box = target.bounding_box()
        point = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        if screen == "laptop":
            page.mouse.move(*point)

        # Meanwhile a note appears above the list, an earlier row grows, and others arrive.
        people[0].begin().send_action("pick", 1, signals=["pasted", "left_tab", "automation"])
        Visitor(url, task="select")
        join_from_prolific(url, 36)
        refresh(page)
        expect(page.get_by_role("listitem")).to_have_count(37)
        expect(page.get_by_text("People were turned away once")).to_be_attached()
        assert target.bounding_box() == pytest.approx(box, abs=1)

        page.mouse.dblclick(*point, delay=100) if screen == "laptop" else page.touchscreen.tap(*point)
        expect(page.get_by_role("status")).to_contain_text(
            f"Excluded {20:024x} ({target_visitor.id}), who arrived"
        )
        assert list_excluded(study) == [target_visitor.id]
        page.get_by_text("What the words mean").click()
        expect(page.get_by_text("Idle for so long")).to_be_visible()
        assert_accessible(page)
        page.clock.fast_forward(3000)
        get_button(page, "Undo").click()
        expect(page.get_by_role("status")).to_contain_text("Included")
        assert list_excluded(study) == []


def test_counts_update_while_searching_and_links_are_copied(study_path, open_dashboard):
    study = make_study(study_path, ["kite"])
    with serve_study_in_background(study) as url:
        expected, other = Visitor(url, id="P07"), Visitor(url, id="P08")
        page = open_dashboard(study, url)
        page.get_by_label("Search").press_sequentially("p0")
        other.finish(study)
        refresh(page)
        expect(page.get_by_text("1 of 5 responses")).to_be_visible()
        page.keyboard.type("7")
        expect(page.get_by_role("listitem")).to_have_count(1)
        arrived = page.get_by_role("listitem").locator("time").evaluate("time => Date.parse(time.dateTime)")
        assert arrived // 1000 == int(read_rows(study, schema.runs, participant=expected.id)[0].arrived)
        for name, copied in [("Copy the Kiosk link", f"{url}?kiosk"), ("Copy link", f"{url}#{expected.id}.")]:
            get_button(page, name).click()
            assert page.evaluate("navigator.clipboard.readText()").startswith(copied)
    refresh(page)
    expect(page.get_by_role("alert")).to_have_text("Not up to date. The server cannot be reached.")


def test_a_rejected_guess_is_accepted_in_one_click(study_path, open_dashboard):
    study = make_reveal_study(study_path, classes=["teapot"])
    with serve_study_in_background(study) as url:
        Visitor(url).begin().send_action("guess", "kettle").send_action("guess", "zebra").submit_answer(
            study, 4
        )
        page = open_dashboard(study, url)
        get_button(page, "Accept kettle for teapot").dblclick(delay=200)
        expect(page.get_by_role("status")).to_contain_text("Trials recognised sooner: 1")
        expect(get_button(page, re.compile("^Accept "))).to_have_count(1)
        with page.expect_download():
            get_button(page, "Export").click()
    assert open_study(study_path).settings.reveal.synonyms == {"teapot": ("kettle",)}
    assert read_recognitions(open_study(study_path))["segments"].tolist() == [1]


def test_gold_is_shown_and_removed_and_sona_failures_are_shown(study_path, open_dashboard, run):
    study = make_study(study_path, ["kite"], practice=["dog", "cat"])
    with serve_study_in_background(study) as url:
        Visitor(url, id="4711")
        with open_transaction(study) as connection:
            connection.execute(schema.gold.insert(), {"image": "dog-practice", "segments": [5]})
            connection.execute(schema.identities.update(), {"credit": "SONA said: <b>No sign-up</b>"})
        page = open_dashboard(study, url)
        marked = page.locator(".practice", has_text="dog").locator("path")
        assert marked.evaluate("path => ['x', 'y', 'width'].map(key => path.getBBox()[key])") == [16, 16, 16]
        page.on("dialog", lambda dialog: dialog.accept())
        get_button(page, "Remove dog-practice").click()
        expect(page.get_by_text("0 of 2 marked")).to_be_visible()
        assert read_rows(study, schema.gold) == []

        assert "survey code 4711. SONA said: <b>No sign-up</b>" in run("status", study_path)
        expect(page.get_by_text("Survey code 4711 (")).to_contain_text("<b>No sign-up</b>")
        get_button(page, "Ask SONA again").click()
        expect(page.get_by_text("Still trying.")).to_be_visible()


def get_center(locator):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


@pytest.mark.parametrize("screen", SCREENS)
def test_a_second_click_accepts_nothing_and_an_accepted_guess_can_be_removed(
    study_path, open_dashboard, screen
):
    study = make_reveal_study(study_path, classes=["teapot"])
    with serve_study_in_background(study) as url:
        Visitor(url).begin().send_action("guess", "kettle").send_action("guess", "zebra").submit_answer(
            study, 4
        )
        page = open_dashboard(study, url, screen)
        target = get_button(page, "Accept kettle")
        target.evaluate("button => button.scrollIntoView({block: 'center'})")
        point, click = get_center(target), page.mouse.click if screen == "laptop" else page.touchscreen.tap
        click(*point)
        expect(get_button(page, "Remove kettle")).to_be_attached()
        assert get_center(get_button(page, "Accepted kettle")) == pytest.approx(point, abs=1)
        for delay_ms in (1500, 5000):
            page.clock.fast_forward(delay_ms)
            click(*point)
        page.reload()
        expect(page.get_by_role("list", name="Accepted guesses")).to_have_text("kettle for teapotRemove")
        get_button(page, "Remove kettle").click()
        expect(get_button(page, "Accept kettle")).to_be_attached()
    assert open_study(study_path).settings.reveal.synonyms == {}
    assert read_recognitions(open_study(study_path))["segments"].tolist() == [4]


def test_every_rejected_guess_can_be_reached(study_path, open_dashboard):
    study = make_reveal_study(study_path, {"guesses": 10}, classes=["teapot"])
    with serve_study_in_background(study) as url:
        person = Visitor(url).begin()
        for number in range(35):
            if not person.send_action("guess", f"thing {number:02}").view["guesses_left"]:
                person.send_action("more")
        person.submit_answer(study)
        page = open_dashboard(study, url)
        items = page.get_by_role("list", name="Rejected guesses").get_by_role("listitem")
        expect(page.get_by_text("Showing 30 of 35.")).to_be_visible()
        expect(items).to_have_count(30)
        page.get_by_label("Filter rejected guesses").fill("34 for tea")
        expect(items).to_contain_text(["thing 34"])
        page.get_by_label("Filter rejected guesses").clear()
        page.get_by_label("Show all").first.check()
        expect(items).to_have_count(35)


def test_a_second_click_on_exclude_changes_nobody_in_a_filtered_list(study_path, open_dashboard):
    study = make_study(study_path, ["kite"])
    with serve_study_in_background(study) as url:
        first, _ = Visitor(url).finish(study), Visitor(url).finish(study)
        page = open_dashboard(study, url)
        page.get_by_label("Search").fill("complete")
        page.clock.pause_at(datetime.now() + timedelta(seconds=5))
        point = get_center(get_button(page, f"Exclude {first.id}"))
        page.mouse.click(*point)
        expect(page.get_by_role("status")).to_contain_text("Excluded")
        assert get_center(get_button(page, f"Include {first.id}")) == pytest.approx(point, abs=1)
        page.clock.fast_forward(1500)
        page.mouse.click(*point)
        page.reload()
        expect(get_button(page, f"Include {first.id}")).to_be_attached()
    assert list_excluded(study) == [first.id]


def test_drop_out_includes_excluded_people(study_path, open_dashboard):
    study = make_study(study_path, ["kite"])
    with serve_study_in_background(study) as url:
        dropout = Visitor(url).begin()
        Visitor(url).finish(study)
        Visitor(url)
        post_dashboard(study, url, "exclude", participant=dropout.id, excluded=True)
        expect(open_dashboard(study, url).get_by_text("Drop-out after consent: 1 of 2")).to_be_visible()


def test_the_dashboard_recovers_from_outages_and_signs_out(study_path, open_dashboard):
    study = make_study(study_path, ["kite"])
    with serve_study_in_background(study) as url:
        page = open_dashboard(study, url)
        warning = page.get_by_text("cannot be reached")
        # A refresh clears the warning about stale data, but not the message about a failed command.
        for send_request, remaining_count in ((page.reload, 0), (get_button(page, "Pause").click, 1)):
            page.route("**/api/dashboard/*", lambda route: route.abort())
            send_request()
            expect(warning).to_be_visible()
            page.unroute("**/api/dashboard/*")
            with page.expect_response("**/overview"):
                refresh(page)
            expect(warning).to_have_count(remaining_count)
            expect(page.get_by_text("Updated at")).to_be_visible()
        get_button(page, "Sign out").click()
        page.reload()
        page.get_by_label("The study's secret").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_contain_text("not this study's secret")
        expect(page.get_by_text("Updated at")).to_have_count(0)


def test_a_failed_command_leaves_a_message_and_can_be_retried_at_once(study_path, open_dashboard):
    study = make_study(study_path)
    with serve_study_in_background(study) as url:
        page = open_dashboard(study, url)
        page.route("**/pause", lambda route: route.abort(), times=1)
        get_button(page, "Pause").click()
        expect(page.get_by_role("status")).to_contain_text("Pause failed. The server cannot be reached.")
        get_button(page, "Pause").click()
        expect(get_button(page, "Resume")).to_be_visible()
