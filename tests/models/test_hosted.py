"""Hosted vision-language models, against a mock of an OpenAI-compatible service on this machine."""

import base64
import io
import json
import shutil
import socket
import threading
import time

import numpy as np
import pytest
from builders import create_grid_study
from PIL import Image
from published_data import copy_published_files
from tiny_transformers import CLASSES, save_class_images

import dissonance as dn
from dissonance.models.loaders import hosted

pytestmark = pytest.mark.filterwarnings("ignore:.* is asked about")
KEY = "not-a-real-key-0123456789"


def create_completion(text, **fields):
    return 200, {}, {"choices": [{"message": {"role": "assistant", "content": text}, **fields}]}


def parse_request(request):
    image_part, text = json.loads(request.body)["messages"][0]["content"]
    png = base64.b64decode(image_part["image_url"]["url"].removeprefix("data:image/png;base64,"))
    return np.array(Image.open(io.BytesIO(png))), text["text"]


def get_true_class(request):
    return CLASSES[parse_request(request)[0].mean(axis=(0, 1)).argmax()]


@pytest.fixture
def run_judgments(mock_server, tmp_path, monkeypatch):
    """Run judgments on 12 images with a service that answers by `respond`. It keeps its `requests`."""
    monkeypatch.setenv("DISSONANCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("DISSONANCE_API_KEY", KEY)
    monkeypatch.setattr(hosted, "INITIAL_DELAY", 0.001)
    trials = save_class_images(tmp_path / "stimuli", 0, per_class=4)

    def run(respond, source=None, seed=0, **options):
        run.respond, run.requests = respond, []
        model = dn.load_model(source or f"chat@{run.address}/v1", **options)
        return dn.judgments(trials, models=model, stimuli=tmp_path / "stimuli", resamples=50, seed=seed)

    run.address = mock_server(lambda request: run.requests.append(request) or run.respond(request))
    return run


@pytest.mark.filterwarnings("ignore:chat was asked", "ignore:4 of chat's 12 replies named no class")
@pytest.mark.filterwarnings("ignore:Trials without an answer", "ignore:Two people share about 12 items")
def test_replies_are_matched_to_classes_and_cached(run_judgments, tmp_path):
    reply_by_class = {"cat": "**Cat.**", "dog": f"A dog, or {KEY}", "fire truck": "Fire Truck\n"}
    result = run_judgments(
        lambda request: create_completion(reply_by_class[get_true_class(request)]), question="Which?"
    )
    answers = result.model_trials.groupby("truth")["response"].agg(set).to_dict()
    assert answers == {"cat": {"cat"}, "dog": {""}, "fire truck": {"fire truck"}}
    assert any("4 of chat's 12 replies named no class" in notice for notice in result.notices)

    assert len(run_judgments.requests) == 12
    request_fields = {
        (request.path, request.headers["Authorization"], json.loads(request.body)["model"])
        for request in run_judgments.requests
    }
    assert request_fields == {("/v1/chat/completions", f"Bearer {KEY}", "chat")}
    texts = [parse_request(request)[1] for request in run_judgments.requests]
    orders = {tuple(text.rpartition(": ")[2].rstrip(".").split(", ")) for text in texts}
    assert all(text.startswith("Which? ") for text in texts)
    assert len(orders) > 2 and all(sorted(order) == CLASSES for order in orders)

    result.save(tmp_path / "report")
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert run_judgments(None, question="Which?").model_trials.equals(result.model_trials)
    assert run_judgments.requests == []
    run_judgments(lambda _: create_completion("cat"), question="What?")
    assert len(run_judgments.requests) == 12


def test_concurrency_limits_open_requests(run_judgments):
    open_requests, counts, limit_reached = [], [], threading.Event()

    def respond(request):
        open_requests.append(request)
        counts.append(len(open_requests))
        if len(open_requests) == 3:
            limit_reached.set()
        if len(counts) > 1:
            limit_reached.wait(30)
            time.sleep(0.02)
        open_requests.remove(request)
        return create_completion("cat")

    run_judgments(respond, concurrency=3)
    assert max(counts) == 3


def test_retry_honours_retry_after(run_judgments):
    times = []

    def respond(request):
        times.append(time.monotonic())
        error_responses = {1: (429, {"Retry-After": 0.3}, b""), 2: (503, {"Retry-After": "soon"}, b"")}
        return error_responses.get(len(times)) or create_completion(get_true_class(request))

    answers = run_judgments(respond).model_trials
    assert (len(times), list(answers["response"])) == (14, list(answers["truth"]))
    assert times[1] - times[0] >= 0.3


def test_a_rate_limited_run_resumes_from_the_cache(run_judgments):
    with pytest.raises(dn.DissonanceError, match=r"HTTP 429.*replies so far are kept"):
        run_judgments(
            lambda _: create_completion("cat") if len(run_judgments.requests) <= 5 else (429, {}, b""),
            concurrency=1,
        )
    assert len(run_judgments.requests) == 5 + hosted.MAX_ATTEMPTS
    run_judgments(lambda _: create_completion("cat"))
    assert len(run_judgments.requests) == 7


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ((401, {}, {"error": {"message": f"Bad key {KEY}"}}), "Bad key …. Put a key.*DISSONANCE_API_KEY"),
        ((404, {}, b""), r"HTTP 404\): Not Found. Check the model's name"),
        ((307, {"Location": "/elsewhere"}, b""), "HTTP 307"),
        ((200, {}, b"<html>"), "did not reply as an OpenAI-compatible service does"),
        (create_completion(None, finish_reason="length"), "ran out of tokens"),
    ],
)
def test_a_permanent_error_is_not_retried(response, message, run_judgments):
    with pytest.raises(dn.DissonanceError, match=message):
        run_judgments(lambda _: response)
    assert len(run_judgments.requests) == 1


def test_the_key_is_sent_only_to_the_configured_host(run_judgments, mock_server, monkeypatch):
    proxied = []
    monkeypatch.setenv(
        "http_proxy", mock_server(lambda request: proxied.append(request) or create_completion("dog"))
    )
    for name in ("no_proxy", "NO_PROXY", "DISSONANCE_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    run_judgments(lambda _: create_completion("cat"))
    assert not any("Authorization" in request.headers for request in run_judgments.requests)
    run_judgments(lambda _: create_completion("cat"), key_variable="OPENAI_API_KEY", question="Which?")
    assert (run_judgments.requests[0].headers["Authorization"], proxied) == (f"Bearer {KEY}", [])

    monkeypatch.setattr(hosted, "_LOOPBACK_HOSTS", ())  # The mock then counts as another machine.
    with pytest.raises(dn.DissonanceError, match="unencrypted"):
        run_judgments(None, key_variable="OPENAI_API_KEY", question="What?")
    with pytest.raises(dn.DissonanceError, match="no password or query") as error:
        run_judgments(None, f"chat@{run_judgments.address}/v1?key={KEY}")
    assert (KEY not in str(error.value), run_judgments.requests, proxied) == (True, [], [])


def test_an_unreachable_service_is_an_error(run_judgments):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(dn.DissonanceError, match=r"Cannot reach 127.0.0.1:\d+ for chat"):
            run_judgments(None, f"chat@http://127.0.0.1:{closed.getsockname()[1]}/v1")


def test_other_lenses_reject_a_hosted_model_before_any_request(run_judgments, tmp_path):
    run_judgments.requests, source = [], f"chat@{run_judgments.address}/v1"
    with pytest.raises(dn.DissonanceError, match="Only the judgments lens"):
        dn.explain_study(create_grid_study(tmp_path / "study"), source)
    with pytest.raises(dn.DissonanceError, match="Only the judgments lens"):
        dn.init_study(tmp_path / "other", tmp_path / "stimuli", correct_by=source)
    assert run_judgments.requests == []


def make_error(code, message="", status=400):
    return status, {}, {"error": {"code": code, "message": message}}


def test_reasoning_and_markup_do_not_change_an_answer(run_judgments):
    reply_by_class = {
        "cat": "<think>A dog?</think> cat",
        "dog": "**Dog**.",
        "fire truck": [{"type": "thinking", "thinking": "cat"}, {"type": "text", "text": "Firetruck"}],
    }
    trials = run_judgments(
        lambda request: create_completion(reply_by_class[get_true_class(request)])
    ).model_trials
    assert list(trials["response"]) == list(trials["truth"])


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        ((200, {}, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}), "blocked"),
        (create_completion("cat", finish_reason="content_filter"), "blocked"),
        (make_error("content_filter"), "blocked"),
        (make_error("content_policy_violation"), "blocked"),
        (
            (200, {}, {"choices": [{"message": {"content": None, "refusal": "No."}}]}),
            "refused. They include “No.”",
        ),
    ],
)
def test_a_filtered_or_rejected_image_is_a_named_non_answer(response, cause, run_judgments):
    result = run_judgments(
        lambda request: (
            response if get_true_class(request) == "cat" else create_completion(get_true_class(request))
        )
    )
    trials = result.model_trials
    assert list(trials["response"]) == list(trials["truth"].replace("cat", ""))
    assert any(f"count as no answer: 4 {cause}" in notice for notice in result.notices)
    assert (run_judgments(None).notices, run_judgments.requests) == (result.notices, [])


def test_a_truncated_reply_is_neither_scored_nor_cached(run_judgments):
    def truncate_third(request):
        return (
            create_completion("cat", finish_reason="length")
            if len(run_judgments.requests) == 3
            else create_completion(get_true_class(request))
        )

    result = run_judgments(truncate_third, concurrency=1)
    assert list(result.model_trials["response"]).count("") == 1
    assert any("1 cut off at the token limit" in notice for notice in result.notices)
    trials = run_judgments(truncate_third).model_trials
    assert (len(run_judgments.requests), list(trials["response"])) == (1, list(trials["truth"]))
    with pytest.raises(dn.DissonanceError, match="Set a larger `max_completion_tokens`"):
        run_judgments(truncate_third, concurrency=1, arguments={"max_completion_tokens": 20})


def test_a_reply_stored_as_bare_text_is_requested_again_only_if_it_is_no_answer(run_judgments, tmp_path):
    run_judgments(lambda _: create_completion("dog"))
    for index, path in enumerate((tmp_path / "cache/dissonance-replies").iterdir()):
        path.write_text(json.dumps({"reply": "cat" if index else "<think>It has"}))
    responses = run_judgments(lambda _: create_completion("dog")).model_trials["response"]
    assert (len(run_judgments.requests), responses.value_counts().to_dict()) == (1, {"cat": 11, "dog": 1})


def test_a_reasoning_model_gets_the_arguments_that_it_accepts(run_judgments):
    def respond(request):
        body = json.loads(request.body)
        if "max_tokens" in body:
            return make_error(
                "unsupported_parameter", "Not 'max_tokens'. Use 'max_completion_tokens' instead."
            )
        if "temperature" in body:
            return make_error("unsupported_value", "'temperature' does not support 0 with this model.")
        return create_completion(get_true_class(request))

    result = run_judgments(respond)
    assert len(run_judgments.requests) == 13 and any(
        "rejects temperature=0" in notice for notice in result.notices
    )
    assert run_judgments(None).notices == result.notices
    run_judgments(respond, arguments={"max_tokens": 900})
    assert [json.loads(request.body).get("max_completion_tokens") for request in run_judgments.requests] == [
        None
    ] + [900] * 12
    with pytest.raises(dn.DissonanceError, match=r"'temperature' does not support.*`arguments`"):
        run_judgments(respond, arguments={"temperature": 0.5})


def test_a_dropped_connection_and_a_timeout_status_are_retried(run_judgments):
    def respond(request):
        if len(run_judgments.requests) == 1:
            request.connection.shutdown(socket.SHUT_RDWR)
        failures = {2: (408, {}, b""), 3: (200, {"Content-Length": 99}, b"{"), 4: (524, {}, b"")}
        return failures.get(len(run_judgments.requests)) or create_completion(get_true_class(request))

    trials = run_judgments(respond).model_trials
    assert (len(run_judgments.requests), list(trials["response"])) == (16, list(trials["truth"]))


@pytest.mark.filterwarnings("ignore:chat was asked", "ignore:On edges, .* replies named no class")
def test_the_scorecard_counts_non_answers_and_caches_only_the_replies(
    data, mock_server, tmp_path, monkeypatch
):
    published = copy_published_files(data, ["edges"], tmp_path / "published")
    monkeypatch.setenv("DISSONANCE_CACHE", str(tmp_path))
    choices = [{"finish_reason": "content_filter"}] * 3 + [{"message": {"content": "A zebra"}}] * 2
    default = {"message": {"content": "cat"}}
    address = mock_server(lambda _: (200, {}, {"choices": [choices.pop() if choices else default]}))
    model = dn.load_model(f"chat@{address}/v1", input_size=16, concurrency=1)
    with pytest.raises(
        dn.DissonanceError, match=r"add --only cue-conflict --only edges --only silhouettes\.$"
    ):
        dn.scorecard(model, data=published)
    for _ in ("requested", "cached"):
        result = dn.scorecard(model, only="edges", data=published)
        assert result.report.summary["no_answers"] == {"chat": {"edges": 5}}
        for report in (result.report, result.results["edges"]):
            assert "2 not one of the options, 3 blocked by a content filter" in " ".join(report.notices)
    assert len(result.results["edges"].trials.query("observer == 'chat'")) == 160

    shutil.rmtree(tmp_path / "dissonance-replies")
    default["message"]["content"] = "A zebra"
    with pytest.raises(dn.DissonanceError, match=r"160 of the 160 answers.*--allow-other-answers"):
        dn.scorecard(model, only="edges", data=published)
    result = dn.scorecard(model, only="edges", data=published, allow_other_answers=True)
    assert result.report.summary["no_answers"] == {"chat": {"edges": 160}}
