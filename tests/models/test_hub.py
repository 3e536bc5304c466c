"""Models by name, from a mock of the hub on this machine."""

import hashlib
import socket

import numpy as np
import pytest
from huggingface_hub import constants
from tiny_transformers import CLASSES, create_random_image

import dissonance as dn

COMMIT = "a" * 40


@pytest.fixture
def use_hub(monkeypatch, tmp_path):
    def use(address):
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    def require_loopback(host, *arguments, look_up=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(f"A request was meant for {host}.")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", require_loopback)
    return use


@pytest.fixture
def hub(mock_server, use_hub, tiny):
    """The requests made to a hub that has `tiny/clip`, `tiny/detector`, and `tiny/gated` for others only."""
    clip, requests = {path.name: path.read_bytes() for path in tiny("clip")[0].iterdir()}, []
    detector = b'{"model_type": "vit", "architectures": ["YolosForObjectDetection"]}'
    repositories = {
        "tiny/clip": clip | {"pytorch_model.bin": b"", "own.py": b"", "onnx/config.json": b""},
        "tiny/detector": clip | {"config.json": detector},
        "tiny/empty": {},
    }

    def respond(request):
        requests.append(request)
        path = request.path.partition("?")[0]
        name, _, file = path.removeprefix("/api/models")[1:].partition("/resolve/main/")
        if name == "tiny/gated":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if name == "tiny/outage":
            return 503, {}, b""
        if name not in repositories:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if not file:
            return 200, {}, {"id": name, "siblings": [{"rfilename": entry} for entry in repositories[name]]}
        if (content := repositories[name].get(file)) is None:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        return 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()}, content

    use_hub(mock_server(respond))
    return requests


def list_downloads(requests):
    return {
        entry.path.rpartition("/")[2]
        for entry in requests
        if entry.command == "GET" and "resolve" in entry.path
    }


def test_a_model_is_downloaded_once_without_telemetry(hub, tiny, tmp_path):
    directory = tiny("clip")[0]
    model, local = (dn.load_model(source, classes=CLASSES) for source in ("tiny/clip", directory))
    assert (model.name, model.fingerprint) == ("tiny/clip", local.fingerprint)
    np.testing.assert_array_equal(
        model.logits([create_random_image(0)]), local.logits([create_random_image(0)])
    )
    assert list_downloads(hub) == {path.name for path in directory.iterdir()}
    assert all("tiny/clip" in entry.path and "torch" not in entry.headers["User-Agent"] for entry in hub)
    assert constants.HF_HUB_DISABLE_TELEMETRY is False

    hub.clear()
    dn.load_model("tiny/clip", classes=["cat", "dog"])
    assert hub == []

    weights = next(tmp_path.glob("hub/*/snapshots/*/model.safetensors"))  # As after an interruption.
    weights.resolve().unlink()
    weights.unlink(missing_ok=True)
    assert dn.load_model("tiny/clip", classes=CLASSES).fingerprint == local.fingerprint
    assert list_downloads(hub) == {"model.safetensors"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tiny/clap", "no model 'tiny/clap' on the Hugging Face hub.*Check the name"),
        ("tiny/gated", "is gated. Ask for access"),
        ("tiny/empty", "no config.json, so it is not a transformers model"),
        ("tiny/detector", "is a YolosForObjectDetection"),
        ("tiny/outage", "not on this machine.*cannot be reached"),
    ],
)
def test_each_failure_is_one_error_before_any_weights_are_downloaded(name, message, hub):
    with pytest.raises(dn.DissonanceError, match=message):
        dn.load_model(name)
    assert "model.safetensors" not in list_downloads(hub)


def test_an_overflowing_timeout_is_capped(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    assert dn.load_model("tiny/clip", classes=CLASSES).has_classes
    assert constants.HF_HUB_ETAG_TIMEOUT == 10**9


@pytest.mark.parametrize("offline", [False, True])
def test_an_unreachable_hub_is_an_error(offline, use_hub, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_hub(f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        with pytest.raises(dn.DissonanceError, match=r"tiny/clip is not on this machine.*cannot be reached"):
            dn.load_model("tiny/clip")


@pytest.mark.parametrize("kind", ["vit", "siglip", "smolvlm"])
def test_a_local_directory_needs_no_connection(kind, tiny, monkeypatch):
    directory, connection_attempts = tiny(kind)[0], []
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda *address, **_: connection_attempts.append(address) or []
    )
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: connection_attempts.append(address))
    assert dn.load_model(directory).for_task(["a", "cat", "dog"]).logits([create_random_image(0)]).shape == (
        1,
        3,
    )
    assert connection_attempts == []
