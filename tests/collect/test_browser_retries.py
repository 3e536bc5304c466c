"""Double taps, slow networks and stale pages, in real Chromium."""

import itertools

import pandas as pd
import pytest
from playwright.sync_api import expect
from server_helpers import (
    PROLIFIC,
    Visitor,
    edit_settings,
    join_from_prolific,
    make_reveal_study,
    make_study,
    post_dashboard,
    read_rows,
)

from dissonance.collect.api import export_study, serve_study_in_background
from dissonance.collect.protocol import compute_version
from dissonance.collect.responses import read_selections
from dissonance.collect.server.credit import CreditReply
from dissonance.study import schema
from dissonance.study.identity_queries import GRANTED

# The page's own timer makes the late tap, because a busy machine would delay one sent from here.
TAP_AGAIN = """([x, y]) => addEventListener("click", () => {
    const tap = () => document.elementFromPoint(x, y).dispatchEvent(new MouseEvent("click", {bubbles: true}));
    window.tapped = new Promise((done) => setTimeout(() => done(tap()), 500));
}, {once: true, capture: true})"""

# Resolves to whether a tap on the page, 500 ms after the next click, was delivered.
TAP_NEXT_PAGE = """() => addEventListener("click", () => {
    const tap = () => document.querySelector("main section").dispatchEvent(
        new MouseEvent("click", {bubbles: true, cancelable: true}));
    window.wasDelivered = new Promise((done) => setTimeout(() => done(tap()), 500));
}, {once: true, capture: true})"""


class DoubleTapper:
    """Repeats each tap at once and after 500 ms, with 400 ms of latency on every third."""

    def __init__(self, person):
        self.person, self.page = person, person.page
        self.devtools, self.delays = (
            self.page.context.new_cdp_session(self.page),
            itertools.cycle([0, 0, 400]),
        )

    def tap(self, x, y):
        network = {"offline": False, "downloadThroughput": -1, "uploadThroughput": -1}
        self.devtools.send("Network.emulateNetworkConditions", network | {"latency": next(self.delays)})
        self.page.evaluate(TAP_AGAIN, [x, y])
        self.page.mouse.dblclick(x, y)
        self.page.evaluate("tapped")
        self.person.wait_until_idle()
        return self

    def press(self, *names):
        for name in names:
            target = self.page.get_by_role("button", name=name, exact=True)
            self.page.locator("dialog[open] button:disabled").first.wait_for(state="detached")
            target.scroll_into_view_if_needed()
            box = target.bounding_box()
            self.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        return self

    def pick(self, *segments):
        for segment in segments:
            self.tap(*self.person.locate_pixel(segment % 4 * 16 + 8, segment // 4 * 16 + 8))
        return self


def read_exported_table(study, name):
    export_study(study)
    return pd.read_csv(study.path / "export" / name)


def test_select_with_double_taps(study_path, create_participant):
    study = make_study(study_path)
    with serve_study_in_background(study) as url:
        person = create_participant("touch", real_time=True).begin(url)
        tapper, first = DoubleTapper(person), person.read_trial(study).image
        tapper.pick(6, 11, 0).press("Undo", "Withdraw", "Keep going")
        # On a phone, the next picture may lie where Done was.
        person.page.evaluate(TAP_AGAIN, list(person.locate_pixel(8, 8)))
        person.press("Done").page.evaluate("tapped")
        tapper.pick(9).press("Done").person.assert_visible("Thank you!")
    segments_by_image = read_exported_table(study, "selections.csv").groupby("image")["segment"].agg(list)
    assert (segments_by_image.pop(first), segments_by_image.tolist()) == ([6, 11], [[9]])


def test_reveal_with_double_taps_and_keys(study_path, create_participant):
    study = make_reveal_study(study_path, classes=["foxhound", "teapot"])
    with serve_study_in_background(study) as url:
        person = create_participant(real_time=True).begin(url)
        tapper, keyboard, label = (
            DoubleTapper(person),
            person.page.keyboard,
            person.read_trial(study).image[:-2],
        )
        tapper.press("Guess", "Show one more")
        for word in ("sea lion", "spoon", "flag"):
            keyboard.type(f"{word}\n\n")
            person.assert_visible(f"Not “{word}”").wait_until_idle()
        keyboard.type("a cloud\n")
        person.assert_visible("Pieces shown: 2").page.keyboard.press("ArrowDown")
        person.assert_visible("Pieces shown: 3").wait_until_idle().page.keyboard.type("spoon\n")
        person.assert_visible("You have tried “spoon” already").assert_visible(
            "Guesses left: 3"
        ).wait_until_idle()
        keyboard.type(label)
        tapper.press("Guess").person.assert_visible("That's right").assert_visible(label).assert_visible(
            "Your score: 9"
        )
        canvas = "c => [...c.getContext('2d').getImageData(0, 0, 64, 48).data].filter((_, i) => i % 4 < 3)"
        assert person.page.locator("canvas").evaluate(canvas) == study.image(f"{label}-0").ravel().tolist()
        tapper.press("Easy", "Give up, and show the whole photo", "I don't know", "Yes", "Difficult")
        person.assert_visible("Your score: 9").assert_visible("You named 1 of 2.")
    table = read_exported_table(study, "recognitions.csv").sort_values("rating").fillna({"segments": 0})
    assert table[["outcome", "segments", "shown", "rating"]].to_numpy().tolist() == [
        ["recognised", 3, 3, 2],
        ["failed", 0, 1, 4],
    ]
    assert read_exported_table(study, "guesses.csv")["guess"].dropna().tolist() == [
        "sea lion",
        "spoon",
        "flag",
        label,
    ]


def test_lab_reveal_with_double_taps(study_path, create_participant):
    study = make_reveal_study(study_path, design="lab")
    with serve_study_in_background(study) as url:
        person = create_participant("touch", real_time=True).begin(url)
        tapper, first = DoubleTapper(person), person.read_trial(study).image
        label = study.stimuli[first].label
        tapper.press("Show one more", label, "Easy", label, "No", "Very difficult").person.assert_visible(
            "Thank you!"
        )
    table = read_exported_table(study, "recognitions.csv").sort_values("rating")
    assert table["image"].iloc[0] == first
    assert table[["outcome", "shown", "rating"]].to_numpy().tolist() == [
        ["recognised", 2, 2],
        ["failed", 1, 5],
    ]


def test_classify_with_double_taps(study_path, create_participant):
    study = make_study(
        study_path, ["left", "right"], 3, task="classify", classify={"examples": 1, "set_size": 4}
    )
    with serve_study_in_background(study) as url:
        person, expected_answers = create_participant(real_time=True).visit(url), {}
        tapper = DoubleTapper(person).press("I agree to take part", "Start")
        for answer in ("left", "right", "right", "left"):
            expected_answers[person.read_trial(study).image] = answer
            tapper.press(answer)
        person.assert_visible("Thank you!")
    assert (
        read_exported_table(study, "trials.csv").set_index("item")["response"].to_dict() == expected_answers
    )


def test_a_double_tap_on_withdraw_does_not_press_next_person(study_path, create_participant):
    with serve_study_in_background(make_study(study_path)) as url:
        person = create_participant(real_time=True).begin(f"{url}?kiosk").press("Withdraw")
        person.page.evaluate(TAP_NEXT_PAGE)
        person.page.locator("dialog").get_by_role("button", name="Withdraw").click()
        assert not person.page.evaluate("wasDelivered")
        person.wait_until_idle().assert_visible("You have withdrawn")


def test_a_changed_consent_form_is_shown_before_it_is_agreed_to(study_path, create_participant):
    study = make_study(study_path)
    with serve_study_in_background(study) as before:
        person = create_participant().visit(before)
    with serve_study_in_background(edit_settings(study, "text", consent="New terms.", start="Go")) as after:
        person.page.route(
            "**/api/**",
            lambda route: route.fulfill(response=route.fetch(url=route.request.url.replace(before, after))),
        )
        person.press("I agree to take part").assert_visible("New terms.").assert_visible(
            "has just been changed"
        )
        assert read_rows(study, schema.runs)[0].status == "arrived"
        person.press("I agree to take part", "Go")
    assert read_rows(study, schema.runs)[0].consent_version == compute_version("New terms.")


def test_a_page_retries_scripts_keeps_elapsed_time_and_reports_dropped_actions(
    study_path, create_participant
):
    study = make_study(study_path)
    with serve_study_in_background(study) as url:
        person = create_participant()
        person.page.route("**/pages.js", lambda route: route.abort(), times=1)
        person.page.goto(url)
        person.assert_visible("reload this page").page.route(
            "**/select.js", lambda route: route.abort(), times=1
        )
        person.begin(url).page.wait_for_timeout(2500)
        person.page.reload()
        person.wait_until_idle().pick(1).press("Done")
        Visitor(url, person.page.url.partition("#")[2]).send_action("pick", 5)
        person.pick(7).assert_visible("your last action was not saved").wait_until_idle().press("Done")
        expect(person.page.get_by_text("was not saved")).to_have_count(0)
    seconds = read_selections(study).set_index("segment")["seconds"]
    assert sorted(seconds.index) == [1, 5]
    assert seconds[1] > 2.5


def test_excluding_a_run_frees_its_kiosk_and_undo_restores_it(study_path, create_participant):
    study = make_study(study_path)
    with serve_study_in_background(study) as url:
        person, remote_visitor = create_participant(), Visitor(url).begin()
        person.page.clock.install()
        person.begin(f"{url}?kiosk").pick(1).press("Done")
        for excluded, expected in [(True, "This turn has ended"), (False, "2 of 2"), (True, "This turn has")]:
            for run in read_rows(study, schema.runs):
                post_dashboard(study, url, "exclude", participant=run.participant, excluded=excluded)
            person.page.clock.fast_forward(3000)
            person.assert_visible(expected).wait_until_idle()
        person.press("Next person").assert_visible("Before you begin")
        assert Visitor(url, remote_visitor.token).finish(study).page == "complete"


def test_each_rejection_page_has_one_instruction_and_a_recruiter_link(study_path, create_participant):
    study = make_study(study_path, ["kite"], recruiter=PROLIFIC, select={"people": 1})

    def check_page(number, heading, expected, can_retry=False):
        page = (
            person.visit(f"{url}select?PROLIFIC_PID={number:024x}&SESSION_ID=s2").assert_visible(heading).page
        )
        text = page.locator("main").inner_text()
        phrases = ("other tab", "do not need one", "please return", "rather not wait")
        assert [phrase for phrase in phrases if phrase in text] == expected
        assert page.get_by_role("button", name="Try again").count() == can_retry
        expect(page.get_by_role("link")).to_have_attribute("href", "https://app.prolific.com/")

    with serve_study_in_background(study) as url:
        person = create_participant("touch")
        join_from_prolific(url, 4).send_action("decline")
        check_page(4, "Your turn has ended", ["do not need one"])
        leaseholder = join_from_prolific(url, 1).begin()
        check_page(2, "Every place is in use", ["rather not wait"], can_retry=True)
        leaseholder.finish(study)
        check_page(1, "Your turn has ended", ["do not need one"])
        check_page(2, "is full", ["do not need one", "please return"])
        post_dashboard(study, url, "pause", paused=True)
        check_page(3, "Not open yet", ["rather not wait"], can_retry=True)
        person.assert_accessible()


def test_a_student_reads_whether_sona_granted_the_credit(study_path, create_participant, monkeypatch):
    replies = [CreditReply("SONA said: No sign-up", is_refusal=True)]

    async def mock_sona_reply(*arguments):
        return replies[-1]

    monkeypatch.setattr("dissonance.collect.server.credit._request_credit", mock_sona_reply)
    monkeypatch.setattr("dissonance.collect.server.credit._POLL_SECONDS", 0.02)
    recruiter = {"name": "sona", "credit_url": "http://127.0.0.1/services/SonaAPI.svc/WebstudyCredit"}
    study = make_study(study_path, ["kite"], recruiter=recruiter, reveal={"people": 0})
    with serve_study_in_background(study) as url:
        person = create_participant().begin(f"{url}select?survey_code=4711").pick(1).press("Done")
        person.assert_visible("SONA did not grant your credit")
        replies.append(CreditReply(GRANTED))
        post_dashboard(study, url, "retry_credit")
        person.assert_visible("Your credit has been granted")


def test_guesses_typed_before_a_reply_are_stored_one_by_one(study_path, create_participant):
    study = make_reveal_study(study_path, classes=["kite"])
    with serve_study_in_background(study) as url:
        person = create_participant().begin(url)
        keyboard, field = person.page.keyboard, person.page.get_by_label("Your guess")
        with person.delay_replies():
            keyboard.type("cat\ndog\ncow\npig\n")
        person.assert_visible("Guesses left: 0").wait_until_idle()
        expect(field).to_have_value("pig")
        person.press("Show one more")
        with person.delay_replies():
            keyboard.type("kite\nhen\n")
        person.assert_visible("That's right").wait_until_idle().press("Easy")
    guesses = read_rows(study, schema.trials)[0].result["guesses"]
    assert [(g["text"], g["shown"]) for g in guesses] == [("cat", 1), ("dog", 1), ("cow", 1), ("kite", 2)]


@pytest.mark.parametrize("key", ["Enter", "Escape"])
def test_a_guess_typed_straight_after_keep_going_is_stored(study_path, create_participant, key):
    study = make_reveal_study(study_path)
    with serve_study_in_background(study) as url:
        person = create_participant().begin(url).press("Withdraw")
        expect(person.page.get_by_role("button", name="Keep going")).to_be_focused()
        person.page.keyboard.press(key)
        person.page.keyboard.type("sea lion\n")
        person.assert_visible("Not “sea lion”")


@pytest.mark.parametrize("alignment", ["start", "end"])
def test_the_reply_to_a_guess_is_visible_above_a_phones_keyboard(study_path, create_participant, alignment):
    study = make_reveal_study(study_path, classes=["foxhound"])
    with serve_study_in_background(study) as url:
        person = create_participant("touch").begin(url)
        field = person.page.get_by_label("Your guess")
        field.tap()
        person.page.set_viewport_size({"width": 360, "height": 300})  # The viewport above a keyboard.
        field.evaluate("(field, block) => field.scrollIntoView({block})", alignment)
        for guess, reply in [("cat", "Not “cat”"), ("dog", "is close")]:
            person.page.keyboard.type(f"{guess}\n")
            expect(person.page.get_by_text(reply)).to_be_in_viewport(ratio=0.95)


def test_excluding_a_run_closes_its_kiosks_withdrawal_dialog(study_path, create_participant):
    study = make_study(study_path)
    with serve_study_in_background(study) as url:
        person = create_participant()
        person.page.clock.install()
        person.begin(f"{url}?kiosk").press("Withdraw")
        expect(person.page.get_by_role("dialog")).to_be_visible()
        post_dashboard(
            study, url, "exclude", participant=read_rows(study, schema.runs)[0].participant, excluded=True
        )
        person.page.clock.fast_forward(3000)
        person.assert_visible("This turn has ended")
        expect(person.page.get_by_role("dialog")).to_have_count(0)
