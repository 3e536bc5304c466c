"""Authentication, hidden data, input validation, rate limits and the locked protocol."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from server_helpers import (
    PROLIFIC,
    Visitor,
    edit_settings,
    http,
    join_from_prolific,
    make_auth_header,
    make_reveal_study,
    make_study,
    read_rows,
)

from dissonance.collect.api import export_study, serve_study_in_background, study_status
from dissonance.collect.enrolment import describe_rejections
from dissonance.collect.responses import read_recognitions
from dissonance.collect.server.pictures import ImageRenderer
from dissonance.collect.simulation import simulate
from dissonance.errors import DissonanceError
from dissonance.study import schema
from dissonance.study.database import open_transaction
from dissonance.study.directory import create_study


def test_a_token_is_invalid_in_another_study(tmp_path):
    one, other = make_study(tmp_path / "one"), make_study(tmp_path / "other")
    with serve_study_in_background(one) as url, serve_study_in_background(other) as other_url:
        person, other_person = Visitor(url).begin(), Visitor(url)
        signature = person.token.partition(".")[2]
        for address, token in [
            (other_url, person.token),
            (url, f"{other_person.id}.{signature}"),
            (url, person.id),
        ]:
            foreign_client = Visitor(address, token)
            assert foreign_client.page == "bad_link"
            assert foreign_client.post(person.make_message("pick", 1)).status_code == 401
            assert foreign_client.get("picture/0/whole/0").status_code == 401


def test_reveal_sends_nothing_that_is_hidden(study_path):
    study = make_reveal_study(study_path, practice=["walrus"], classes=["teapot"])
    with serve_study_in_background(study) as url:
        person = Visitor(url)
        sent = [json.dumps(person.view), person.get("settings").text, http.get(url).text]
        person.send_action("agree", person.view["version"])
        assert person.get("picture/0/piece/0").status_code == 400
        person.send_action("start")
        for position in range(2):
            trial = person.read_trial(study)
            pixels, segments = study.image(trial.image), study.segments(trial.image)
            person.send_action("guess", "spoon").send_action("more").send_action("more")
            received_pixels = np.zeros((*segments.shape, 4), np.uint8)
            for index, part, number in np.ndindex(3, 4, 13):
                response = person.get(
                    f"picture/{index}/{('piece', 'whole', 'outlines', 'example')[part]}/{number}"
                )
                sent.append(f"{response.headers}")
                assert response.is_success == (index == position and part == 0 and number < 3)
                if response.is_success:
                    left, top, *_ = map(int, response.headers["x-frame"].split(","))
                    piece = np.array(Image.open(io.BytesIO(response.content)))
                    received_pixels[top : top + piece.shape[0], left : left + piece.shape[1]] |= piece
                else:
                    sent.append(response.text)
            is_visible = np.isin(segments, trial.segments[:3])
            assert (received_pixels[is_visible, :3] == pixels[is_visible]).all()
            assert not received_pixels[~is_visible].any()
            for path in (
                f"stimuli/{trial.image}.png",
                "manifest.json",
                "secret",
                "static/..%2fapp.py",
                "study.db",
            ):
                assert http.get(url + path).status_code == 404
            sent.append(json.dumps(person.view))
            label = study.stimuli[trial.image].label
            assert person.send_action("guess", label).view["label"] == label  # The trial's guessing is over.
            assert person.get(f"picture/{position}/whole/0").content == study.files(trial.image)[0]
            sent.append(json.dumps(person.send_action("rate", 1).view))
    for hidden in ("teapot", "walrus", "alias", "secretnet", '"gold"', '"segments"', "answer_key"):
        assert hidden not in " ".join(sent)


def test_a_piece_holds_no_pixel_of_its_neighbours(study_path):
    model = make_study(study_path.with_name("model"), ["kite"])
    segments = np.random.default_rng(0).integers(0, 12, (48, 64))
    stimuli = [(model.items["kite-0"], np.full((48, 64, 3), 200, np.uint8), segments)]
    piece = ImageRenderer(create_study(study_path, model.settings, model.manifest, stimuli)).render_piece(
        "kite-0", 3
    )
    assert piece.frame == "0,0,64,48"
    assert (np.array(Image.open(io.BytesIO(piece.png))).any(axis=2) == (segments == 3)).all()


@pytest.mark.parametrize("fill", ["blur", "mean"])
def test_reveal_refuses_a_fill_made_from_the_image(study_path, fill):
    with (
        pytest.raises(DissonanceError, match="hidden pixels"),
        serve_study_in_background(make_study(study_path, fill=fill)),
    ):
        pass


def test_the_dashboard_previews_and_simulations_need_the_secret(study_path, tmp_path):
    study = make_study(study_path)
    assert study.secret != make_study(tmp_path / "other").secret
    with serve_study_in_background(study) as url:
        person = Visitor(url)
        for headers in (
            {},
            make_auth_header("admin"),
            make_auth_header(person.token),
            make_auth_header(study.secret[:-1]),
        ):
            for name in ("overview", "preview", "pause", "exclude", "export"):
                assert http.post(f"{url}api/dashboard/{name}", json={}, headers=headers).status_code == 401
            assert http.post(f"{url}api/join", json={"simulated": True}, headers=headers).status_code == 401
    (study_path / "secret").write_text("\n")
    with pytest.raises(DissonanceError, match="at least 16"), serve_study_in_background(study_path):
        pass


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "ftp://127.0.0.1/", "http://127.0.0.1:99999/", "http://"])
def test_a_dry_run_sends_its_secret_to_no_malformed_address(study_path, monkeypatch, url):
    monkeypatch.setattr("httpx.Client.send", lambda *_, **__: pytest.fail("a request was sent"))
    with pytest.raises(DissonanceError, match="not a valid HTTP URL"):
        simulate(make_study(study_path), url=url)


def test_no_address_is_stored_or_logged(study_path, capfd):
    study = make_study(study_path)
    with serve_study_in_background(study) as url:
        token = http.post(f"{url}api/join", json={}, headers={"X-Forwarded-For": "203.0.113.9"}).json()[
            "token"
        ]
        Visitor(url, token).finish(study)
    export_study(study)
    stored_bytes = b"".join(path.read_bytes() for path in study_path.rglob("*") if path.is_file())
    stored_bytes += "".join(capfd.readouterr()).encode()
    assert b"203.0.113.9" not in stored_bytes
    assert b"127.0.0.1" not in stored_bytes


def test_bad_messages_are_refused_and_store_nothing(study_path):
    study = make_study(study_path)
    with serve_study_in_background(study) as url:
        person = Visitor(url).begin()
        for kind, value in [
            ("pick", 12),
            ("pick", -1),
            ("pick", "1"),
            ("pick", True),
            ("unpick", 1),
            ("submit", ""),
            ("rate", 3),
            ("agree", ""),
            ("guess", "x" * 300),
            ("guess", "a\0b"),
            ("dance", ""),
        ]:
            assert person.post(person.make_message(kind, value)).status_code == 400
        valid_message = person.make_message("pick", 1)
        assert person.post(valid_message | {"actions": valid_message["actions"] * 2}).status_code == 400
        for body, status in [
            (b"{", 400),
            (b"[" * 9000, 400),
            (b" " * 20_000, 413),
            (iter([b" " * 9000] * 2), 413),
        ]:
            assert (
                http.post(f"{url}api/act", content=body, headers=make_auth_header(person.token)).status_code
                == status
            )
        assert Visitor(url, person.token).view["picks"] == []
    assert len(read_rows(study, schema.actions)) == 2


def test_rate_limits_apply_to_each_address_and_run(study_path):
    study = make_study(
        study_path, recruiter=PROLIFIC, server={"arrivals_per_hour": 3, "requests_per_second": 2}
    )
    with serve_study_in_background(study) as url:
        visitors = [join_from_prolific(url, number) for number in range(5)]
        assert [person.begin().page for person in visitors] == ["active"] * 3 + ["busy"] * 2
        assert join_from_prolific(url, 0).page == "active"
        assert join_from_prolific(url, 9, address="203.0.113.9").begin().page == "active"
        rejected_response = next(
            r for r in (visitors[1].get("state") for _ in range(500)) if not r.is_success
        )
        assert (rejected_response.status_code, rejected_response.headers["retry-after"]) == (429, "1")
        assert visitors[2].get("state").is_success


def test_idle_clicks_do_not_renew_a_lease(study_path):
    study = make_study(study_path)
    with serve_study_in_background(study) as url:
        person = Visitor(url).begin()
        (before,) = read_rows(study, schema.runs)
        person.send_action("pick", 1).send_action("unpick", 1)
        assert read_rows(study, schema.runs)[0].lease_until == before.lease_until == before.started + 300
        person.select(1)
        assert read_rows(study, schema.runs)[0].lease_until > before.started + 900


@pytest.fixture
def started_study(study_path):
    study = make_reveal_study(study_path)
    with serve_study_in_background(study) as url:
        Visitor(url).finish(study)
    return study


def assert_every_command_fails(study, message):
    for use in (read_recognitions, export_study, lambda study: serve_study_in_background(study).__enter__()):
        with pytest.raises(DissonanceError, match=message):
            use(study)


def test_editing_the_protocol_after_collection_began_is_refused(started_study):
    assert len(read_recognitions(edit_settings(started_study, "reveal", people=9, trials=3))) == 2
    assert_every_command_fails(
        edit_settings(started_study, "reveal", uncover=4), r"Restore reveal\.uncover = 6"
    )
    assert "Restore reveal.uncover = 6" in str(study_status(started_study))
    assert_every_command_fails(
        edit_settings(edit_settings(started_study, "reveal", uncover=6), fill="white"),
        r"fill = \[124, 116, 104\]",
    )


def test_editing_the_labels_or_images_after_collection_began_is_refused(started_study):
    image = started_study.path / "stimuli" / "kite-0.png"
    image.write_bytes((started_study.path / "stimuli" / "teapot-0.png").read_bytes())
    with pytest.raises(DissonanceError, match="changed or removed"), serve_study_in_background(started_study):
        pass
    manifest = started_study.path / "manifest.json"
    manifest.write_text(manifest.read_text("utf-8").replace('"label": "kite"', '"label": "teapot"'))
    assert_every_command_fails(edit_settings(started_study), r"manifest\.json was changed")


def test_an_image_replaced_while_serving_is_not_shown_or_named(study_path):
    study = make_study(study_path, ["kite"])
    with serve_study_in_background(study) as url:
        person = Visitor(url).begin()
        (study_path / "stimuli" / "kite-0.png").write_bytes(b"other")
        response = person.get("picture/0/whole/0")
    assert (response.status_code, "kite" in response.text) == (503, False)


def test_a_refused_message_cannot_test_a_guess(study_path):
    study = make_reveal_study(study_path, classes=["kite"])
    with serve_study_in_background(study) as url:
        person, answers = Visitor(url).begin(), set()
        for guess in ("bird", "kite"):
            probe = person.make_message("guess", guess)
            probe["actions"].append({"type": "rate", "value": 1})
            response = person.post(probe)
            answers.add((response.status_code, response.text))
    assert [status for status, _ in answers] == [400]
    assert not read_rows(study, schema.actions, type="guess")


def test_idle_leases_of_one_address_are_preempted_and_can_still_finish(study_path):
    study = make_study(study_path, select={"people": 5})
    with serve_study_in_background(study) as url:
        remote_visitor = Visitor(url, address="203.0.113.9")
        local_visitors = [Visitor(url).begin() for _ in range(5)]
        local_visitors[0].select(1)
        assert Visitor(url).page == "not_open"
        assert study_status(study).people["active"] == 5

        assert remote_visitor.begin().page == "active"
        assert [Visitor(url, address="203.0.113.9").begin().page for _ in range(2)] == ["active", "not_open"]
        assert Visitor(url).page == "not_open"
        assert study_status(study).people["expired"] == 2
        assert [person.finish(study).page for person in local_visitors] == ["complete"] * 5


def test_one_address_cannot_hold_every_slot_by_doing_one_trial_of_each_run(study_path):
    study = make_study(study_path, select={"people": 3})
    with serve_study_in_background(study) as url:
        local_visitors = [Visitor(url).begin().select(1) for _ in range(3)]
        assert Visitor(url).page == "not_open"
        others = [Visitor(url, address=f"203.0.113.{i}").begin().page for i in (1, 2)]
        assert others == ["active", "not_open"]
        assert [person.finish(study).page for person in local_visitors] == ["complete"] * 3


def test_default_limits_admit_200_from_one_address_and_rejections_are_counted(study_path):
    study = make_study(study_path, ["kite"], select={"people": 200}, server={})
    with serve_study_in_background(study) as url:
        with ThreadPoolExecutor(20) as pool:
            visitors = list(pool.map(lambda _: Visitor(url, address="203.0.113.9").begin(), range(200)))
        assert {person.page for person in visitors} == {"active"}
        assert Visitor(url, address="203.0.113.9").page == "not_open"
        assert Visitor(url, address="198.51.100.7").begin().page == "active"
    with serve_study_in_background(
        edit_settings(edit_settings(study, "select", people=300), "server", arrivals_per_hour=1)
    ) as url:
        assert [Visitor(url).page for _ in range(3)] == ["consent", "busy", "busy"]
    with open_transaction(study, "read") as connection:
        reserved_note, busy = describe_rejections(connection)
    assert ("once" in reserved_note, "2 times" in busy, "arrivals_per_hour" in busy) == (True, True, True)
    assert b"203.0.113" not in (study_path / "study.db").read_bytes()


def test_a_withdrawal_applies_after_other_actions_and_from_a_stale_tab(study_path):
    study = make_study(study_path)
    with serve_study_in_background(study) as url:
        person = Visitor(url).begin()
        message = person.make_message("pick", 2)
        message["actions"].append({"type": "withdraw"})
        person.send_action("pick", 1).post(message)
        assert (person.page, person.view["stale"]) == ("withdrawn", False)
        assert not person.post(message).json()["stale"]
