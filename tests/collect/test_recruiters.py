"""Pay and credit: each recruiter's links, exits and replies. SONA and Connect are local mocks."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from server_helpers import (
    PROLIFIC,
    Visitor,
    edit_settings,
    join_from_prolific,
    make_reveal_study,
    make_study,
    post_dashboard,
    read_rows,
    wait_until,
)

from dissonance.collect.api import find_participant, serve_study_in_background, study_status
from dissonance.collect.recruiters import describe_credit_failures, get_credit_status, list_credit_failures
from dissonance.collect.responses import read_recognitions, read_selections
from dissonance.collect.server import credit
from dissonance.errors import DissonanceError
from dissonance.study import schema
from dissonance.study.database import open_transaction, read_fact
from dissonance.study.identity_queries import retry_credit

CONNECT = {"name": "connect", "complete_url": "http://127.0.0.1/done"}
REPLY = """<WebstudyCreditResponse xmlns="http://schemas.datacontract.org/2004/07/emsdotnet.sonasystems">
<WebstudyCreditResult>{}</WebstudyCreditResult></WebstudyCreditResponse>"""
GRANTED = (
    200,
    REPLY.format('<a:Errors i:nil="true"/><a:Result><a:credit_status>G</a:credit_status></a:Result>'),
)


def make_refusal(reason):
    errors = f'<a:Errors xmlns:b="arrays"><b:string>{reason}</b:string></a:Errors><a:Result i:nil="true"/>'
    return 200, REPLY.format(errors)


@contextmanager
def mock_site(replies, path):
    """Serve `replies` in order, repeating the last. Yields the URL and the list of received queries."""
    queries = []

    class Recruiter(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/favicon.ico":
                return
            queries.append(parse_qs(urlsplit(self.path).query))
            reply = replies.pop(0) if len(replies) > 1 else replies[0]
            if reply == "disconnect":
                return
            if callable(reply):
                reply = reply()
            with suppress(OSError):
                self.send_response(reply[0])
                self.end_headers()
                self.wfile.write(reply[1].encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Recruiter) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{mock.server_port}/{path}", queries
        mock.shutdown()


def mock_sona(replies):
    return mock_site(replies, "WebstudyCredit?credit_token=t0ken&survey_code=XXXX")


def make_delayed_reply(seconds, reply):
    def wait_and_reply():
        time.sleep(seconds)
        return reply

    return wait_and_reply


@pytest.fixture(autouse=True)
def short_retry_delays(monkeypatch):
    monkeypatch.setattr("dissonance.collect.server.credit._POLL_SECONDS", 0.02)
    monkeypatch.setattr("dissonance.collect.server.credit._MAX_RETRY_SECONDS", 0.05)


def make_select_study(study_path, recruiter, **settings):
    return make_study(study_path, ["kite"], recruiter=recruiter, reveal={"people": 0}, **settings)


def join_from_sona(url, code="4711"):
    return Visitor(url, task="select", survey_code=code)


def run_query(study, read):
    with open_transaction(study, "read") as connection:
        return read(connection)


def test_sona_is_credited_by_the_server_and_its_code_resumes_nothing(study_path):
    with mock_sona([make_refusal("Not now"), GRANTED]) as (address, queries):
        study = make_study(
            study_path,
            recruiter={"name": "sona", "credit_url": address.replace("t0ken", "reveals")},
            select={"posting": {"credit_url": address}},
        )
        with serve_study_in_background(study) as url:
            assert join_from_sona(url, "1").page == "bad_link"
            guesser = join_from_sona(url)
            person = join_from_sona(url).begin().send_action("pick", 2)
            assert join_from_sona(url).page == Visitor(url, guesser.token).page == "repeat"
            assert guesser.send_action("withdraw").page == "repeat"
            assert Visitor(url, person.token.partition("_")[0]).page == "bad_link"
            resumed = Visitor(url, person.token)
            assert resumed.view["picks"] == [2]
            assert "t0ken" not in str(resumed.finish(study).view) + person.get("settings").text
            wait_until(lambda: read_rows(study, schema.identities, credit="granted"))
    assert queries == [{"credit_token": ["t0ken"], "survey_code": ["4711"]}] * 2


def test_a_sona_link_opened_twice_works_in_its_first_tab(study_path):
    with mock_sona([GRANTED]) as (address, queries):
        study = make_select_study(study_path, {"name": "sona", "credit_url": address})
        with serve_study_in_background(study) as url:
            first, second = join_from_sona(url), join_from_sona(url)
            assert first.finish(study).view["credit"]
            assert second.begin().page == "ended"
            wait_until(lambda: read_rows(study, schema.identities, credit="granted"))
    assert len(read_rows(study, schema.runs)) == len(queries) == 1


def test_credit_survives_errors_and_a_grant_whose_reply_came_too_late(study_path, monkeypatch):
    monkeypatch.setattr("dissonance.collect.server.credit._TIMEOUT_SECONDS", 1)
    errors = [(503, "<html>Down</html>"), "disconnect", (200, "Sign in")]
    repeated = make_refusal("You have already received credit for this study.")
    with mock_sona([*errors, make_delayed_reply(4, GRANTED), repeated]) as (address, queries):
        study = make_select_study(study_path, {"name": "sona", "credit_url": address})
        with serve_study_in_background(study) as url:
            join_from_sona(url).finish(study)
            wait_until(lambda: read_rows(study, schema.identities, credit="granted", credit_due=None))
    assert len(queries) >= 5  # On a busy machine, the last reply may come too late as well.
    assert run_query(study, describe_credit_failures) == []


@pytest.mark.parametrize(
    ("reply", "limit", "reason"),
    [
        (make_refusal("Bad id &amp; token t0ken."), ("MAX_REFUSALS", 2), "SONA said: Bad id & token …."),
        ((500, ""), ("OUTAGE_SECONDS", 0.3), "SONA did not grant it (HTTP 500)"),
    ],
)
def test_retries_end_and_keep_sonas_reason_until_the_researcher_asks_again(
    study_path, monkeypatch, reply, limit, reason
):
    monkeypatch.setattr(credit, *limit)
    with mock_sona(replies := [reply]) as (address, queries):
        study = make_select_study(study_path, {"name": "sona", "credit_url": address})
        with serve_study_in_background(study) as url:
            person = join_from_sona(url).finish(study)
            wait_until(lambda: run_query(study, list_credit_failures) == [(person.id, "4711", reason, False)])
            assert "4711" in run_query(study, describe_credit_failures)[0]
            requests, replies[0] = len(queries), GRANTED
            time.sleep(0.2)
            assert len(queries) == requests
            assert "not granted credit to survey code 4711" in find_participant(study, "4711")[1]
            with open_transaction(study) as connection:
                assert get_credit_status(connection, person.id) == "refused"
                assert retry_credit(connection) == 1
            wait_until(lambda: read_rows(study, schema.identities, credit="granted"))


def test_a_slow_request_uses_up_no_students_retries(study_path, monkeypatch):
    replies = [make_refusal("Not now")] * 4 + [GRANTED]
    with mock_sona(replies) as (address, requests):
        study = make_select_study(study_path, {"name": "sona", "credit_url": address})
        with monkeypatch.context() as patch:
            patch.setattr(credit, "claim_due_credit", lambda *_: None)
            with serve_study_in_background(study) as url:
                students = [join_from_sona(url, code).finish(study) for code in ("41", "42")]
        with open_transaction(study) as connection:  # SONA has been unreachable for a minute.
            connection.execute(schema.runs.update().values(finished=schema.runs.c.finished - 60))
            assert {get_credit_status(connection, person.id) for person in students} == {"waiting"}
        with serve_study_in_background(study):
            wait_until(lambda: len(read_rows(study, schema.identities, credit="granted")) == 2)
    assert len(requests) == 6


def test_sonas_client_side_url_is_refused(study_path):
    address = "http://127.0.0.1/webstudy_credit.aspx?experiment_id=1&credit_token=a&survey_code=XXXX"
    study = make_select_study(study_path, {"name": "sona", "credit_url": address})
    with pytest.raises(DissonanceError, match="client-side"), serve_study_in_background(study):
        pass


def test_connect_redirects_only_those_who_took_part(study_path):
    study = edit_settings(
        make_study(study_path, recruiter=CONNECT), "recruiter", paid_screen_out_url="http://127.0.0.1/out"
    )
    with (
        pytest.raises(DissonanceError, match="reveal would report its people to select's"),
        serve_study_in_background(study),
    ):
        pass
    with serve_study_in_background(
        edit_settings(study, "reveal", posting={"complete_url": "http://127.0.0.1/other"})
    ) as url:
        people = [Visitor(url, task="select", participantId=c * 32, assignmentId="a-1") for c in "ABC"]
        assert "url" not in people[0].begin().view
        again = Visitor(url, task="select", participantId="A" * 32)
        assert again.finish(study).view["url"] == CONNECT["complete_url"]
        assert (
            "url"
            not in people[1].send_action("decline").view | people[2].begin().send_action("withdraw").view
        )


def test_the_exit_link_can_be_retried_after_connect_fails(study_path, create_participant):
    replies = [(503, "<html>Connect is down</html>"), make_delayed_reply(1, (200, "<html>Submitted</html>"))]
    with mock_site(replies, "done?project=1") as (address, queries):
        study = make_select_study(study_path, {"name": "connect", "complete_url": address, "reward": 2})
        with serve_study_in_background(study) as url:
            link = f"{url}select?participantId={'A' * 32}&assignmentId=a-1"
            person = create_participant().begin(link).pick(1).press("Done")
            exit_link = person.page.get_by_role("link", name="Return to Connect")
            exit_link.click()
            person.assert_visible("Connect is down").page.go_back()
            person.wait_until_idle()
            exit_link.click()
            person.assert_visible("Submitted").visit(link)
            exit_link.click()
            person.assert_visible("Submitted")
    assert queries == [{"project": ["1"]}] * 3
    assert [row.cents for row in read_rows(study, schema.ledger)] == [200]


@pytest.mark.parametrize("name", ["prolific", "connect", "sona"])
def test_people_who_fail_gold_were_told_of_checks_and_are_paid(study_path, name):
    with mock_sona([GRANTED]) as (address, _):
        recruiter, query, exit_view = {
            "prolific": (PROLIFIC, {"PROLIFIC_PID": "a" * 24}, {"code": "DONE"}),
            "connect": (CONNECT, {"participantId": "A" * 32}, {"url": "http://127.0.0.1/out"}),
            "sona": ({"name": "sona", "credit_url": address}, {"survey_code": "42"}, {"credit": True}),
        }[name]
        study = make_select_study(study_path, recruiter | {"reward": 2.5}, practice=["dog", "cat", "cow"])
        study = edit_settings(
            study, "recruiter", failed_checks_code="FAIL", screen_out_url="http://127.0.0.1/unpaid"
        )
        study = edit_settings(study, "recruiter", paid_screen_out_url="http://127.0.0.1/out")
        with serve_study_in_background(study) as url:
            Visitor(url, post_dashboard(study, url, "preview", task="gold").json()["token"]).finish(
                study, (4,)
            )
            person = Visitor(url, task="select", **query)
            assert person.send_action("agree", person.view["version"]).view["checks"]
            assert person.finish(study, (0,)).page == "screened_out"
            assert exit_view.items() <= person.view.items()
            assert name != "sona" or wait_until(lambda: read_rows(study, schema.identities, credit="granted"))
    assert [(row.participant, row.cents) for row in read_rows(study, schema.ledger)] == [(person.id, 250)]


def test_without_a_paid_screen_out_url_connect_participants_finish_every_trial_and_are_excluded(study_path):
    checks = {"practice": 0, "checks": 2, "failures_allowed": 0}
    study = make_select_study(study_path, CONNECT | {"reward": 2}, practice=["dog", "cat"], select=checks)
    study = edit_settings(study, "recruiter", screen_out_url="http://127.0.0.1/unpaid")  # A retired key.
    with serve_study_in_background(study) as url:
        Visitor(url, post_dashboard(study, url, "preview", task="gold").json()["token"]).finish(study, (4,))
        person = Visitor(url, task="select", participantId="A" * 32).finish(study, (0,))
    assert (person.page, person.view["url"]) == ("complete", CONNECT["complete_url"])
    assert read_rows(study, schema.runs, participant=person.id)[0].position == 3
    assert study_status(study).people == {"failed_checks": 1} and read_selections(study).empty
    assert [row.cents for row in read_rows(study, schema.ledger)] == [200]


@pytest.mark.parametrize(("person", "session"), [("k3j9x0q2m7ab", "s"), ("a" * 24, "0z5kq1w8e2rt")])
def test_prolifics_preview_stores_no_identity_and_locks_nothing(study_path, person, session):
    study = make_reveal_study(study_path, practice=["dog"], recruiter=PROLIFIC)
    with serve_study_in_background(study) as url:
        post_dashboard(study, url, "pause", paused=True)
        preview = Visitor(url, task="reveal", PROLIFIC_PID=person, SESSION_ID=session).finish(study)
        assert (preview.page, preview.view["preview"], "code" in preview.view) == ("complete", True, False)
        assert [trial.image for trial in read_rows(study, schema.trials)] == ["dog-practice"]
        assert not any(
            read_rows(study, table) for table in (schema.identities, schema.ledger, schema.orderings)
        )
        assert run_query(study, lambda connection: read_fact(connection, "protocol")) is None
        assert read_recognitions(study).empty
        post_dashboard(study, url, "pause", paused=False)
        assert not join_from_prolific(url, 1, "reveal", session="b" * 24).view["preview"]


def test_the_bonus_is_promised_in_the_studys_currency(study_path):
    with serve_study_in_background(
        make_reveal_study(study_path, recruiter=PROLIFIC | {"currency": "GBP"})
    ) as url:
        assert join_from_prolific(url, 1, "reveal").get("settings").json()["bonus"] == "£0.03"
