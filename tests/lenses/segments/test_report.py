import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from builders import create_grid_study
from networks import ColourNetwork, save_photos
from scipy import stats

import dissonance as dn
from dissonance.stats.bootstrap import ImageBootstrap, compute_influences


@pytest.fixture(scope="module")
def report_directory(simulated_study, command):
    result = command("report", simulated_study.path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.stdout.splitlines()[-1] == str(simulated_study.path / "report/index.html"), result.stderr[
        -2000:
    ]
    assert "| torch\n" not in result.stderr.replace("  ", "").replace("|torch", "| torch")
    return simulated_study.path / "report"


def test_simulated_effects_are_found_and_noise_is_not(report_directory):
    summary = json.loads((report_directory / "summary.json").read_text("utf-8"))
    assert summary["findings"][0].startswith("aligned is closest to simulated people")
    assert summary["explicit"]["quickest"] == "aligned"
    assert "simulated" in summary["notices"][0]
    closer = (
        pd.read_csv(report_directory / "comparisons.csv")
        .query("measure == 'tau'")
        .set_index(["a", "b"])["closer"]
    )
    assert closer["aligned", "random floor"] == closer["aligned", "centre floor"] == "aligned"
    assert closer["noise", "random floor"] == "cannot tell"
    assert closer["noise", "held-out person"] == "held-out person"
    taus = pd.read_csv(report_directory / "scores.csv").groupby("model")["tau"].apply(list)
    assert pd.read_csv(report_directory / "anova.csv")["F"][0] == pytest.approx(
        stats.f_oneway(*taus).statistic
    )


def test_page_in_a_browser(report_directory, browser):
    page, problems = browser.new_page(viewport={"width": 390, "height": 800}), []
    page.on("pageerror", problems.append)
    page.on(
        "request", lambda request: request.url.startswith(("data:", "file:")) or problems.append(request.url)
    )
    page.goto((report_directory / "index.html").as_uri())
    assert page.inner_text("h1") == "<script>x</script>"
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    worst = pd.read_csv(report_directory / "scores.csv").groupby("image")["tau"].mean().idxmin()
    assert page.locator(".card small").first.inner_text() == worst
    page.select_option("#gallery-class", "kite")
    page.click("#gallery-more")
    assert page.inner_text("#gallery-count") == "12 of 12 images"
    page.select_option("#gallery-view", "top")
    page.wait_for_function(
        """() => {
            const canvas = document.querySelector('.card canvas');
            const pixels = canvas.getContext('2d').getImageData(0, 0, 40, 32).data;
            return new Uint32Array(pixels.buffer).filter(pixel => pixel === 0xff68747c).length === 15 * 64;
        }"""
    )
    assert not problems


def test_real_people_displace_simulated_ones_and_their_files(
    simulated_study, report_directory, tmp_path, run
):
    study = shutil.copytree(simulated_study.path, tmp_path / "copy")
    (study / "report/mine.csv").write_text("kept")
    dn.import_data(
        study, pd.DataFrame({"participant": ["a"], "image": "kite-0", "rank": 1, "segment": 2}), name="real"
    )
    run("report", study)
    assert "simulated" not in (study / "report/index.html").read_text("utf-8").lower()
    assert not (study / "report/explicit.csv").exists()
    assert (study / "report/mine.csv").exists()


@pytest.mark.filterwarnings("ignore:Left out of the comparisons of where models look")
def test_misclassified_images_are_left_out(tmp_path, eager_engine):
    photos = save_photos(tmp_path / "in", ["red/a.png", "red/b.png", "green/c.png"])
    (photos / "green/c.png").rename(photos / "red/c.png")
    study = dn.init_study(tmp_path / "s", photos, n_segments=4)
    dn.explain_study(
        study, dn.load_model(ColourNetwork(), classes=["red", "green", "blue"], input_size=16, mean=0, std=1)
    )
    dn.import_data(study, pd.DataFrame({"participant": "p", "image": list("abc"), "rank": 1, "segment": 0}))
    analysis = dn.analyse_study(study)
    assert analysis.tables["scores"].set_index("image")["included"].to_dict() == {
        "a": True,
        "b": True,
        "c": False,
    }
    assert analysis.tables["implicit"]["top_1"][0] == pytest.approx(2 / 3)


def test_an_empty_study_says_what_is_missing(tmp_path):
    analysis = dn.analyse_study(create_grid_study(tmp_path / "s"))
    assert "dissonance explain" in analysis._repr_html_()


@pytest.mark.parametrize("person_sd", [0, 1])
def test_intervals_cover_when_people_differ_as_well_as_images(person_sd):
    rng, covered = np.random.default_rng(0), []
    bootstrap = ImageBootstrap(30, np.arange(30).repeat(6), list("abcdef") * 30, 300, seed=0)
    for _ in range(400):
        cells = rng.normal(size=(30, 1)) + rng.normal(0, person_sd, 6) + rng.normal(size=(30, 6))
        jackknife_means = (cells.sum(axis=1, keepdims=True) - cells) / 5
        row = bootstrap.estimate_mean(
            cells.mean(axis=1), compute_influences(jackknife_means.T).T.ravel()
        ).to_row("x", -9, 9)
        covered.append(row["x_low"] <= 0 <= row["x_high"])
    assert 0.92 <= np.mean(covered) <= 0.985
