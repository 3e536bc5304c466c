"""Reports in print, and after the Back button, in Chromium and in Firefox."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from browser_drivers import ChromiumTab, open_firefox_tab
from builders import create_grid_study
from matplotlib.figure import Figure
from prerequisites import skip_for_missing_prerequisite
from synthetic_scenes import draw_boxes, load_colour_model, save_image, write_synthetic_dataset

import dissonance as dn
from dissonance.report.charts import use_chart_style
from dissonance.report.document import FigureSpec, Panel, Report, Table, write_report


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def tab(request, tmp_path_factory):
    if request.param == "chromium":
        yield ChromiumTab(request.getfixturevalue("browser"))
    else:
        with open_firefox_tab(tmp_path_factory.mktemp("firefox")) as opened:
            yield opened


def write_panels(result, directory):
    """Write a page with the interactive panels of `result`, without its charts, which are slow to draw."""
    panels = [part for part in result.report.pictures if isinstance(part, Panel)]
    return write_report(Report(result.report.title, pictures=panels), directory)


@pytest.fixture(scope="module")
def segments_page(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("segments"), np.random.default_rng(0)
    study = create_grid_study(directory / "study", per_class=6)
    (directory / "net").mkdir()
    for image in study.items:
        np.save(directory / "net" / f"{image}.npy", rng.normal(size=(3, 4)))
    dn.import_data(study, directory / "net", kind="model")
    return write_panels(dn.analyse_study(study), directory / "report")


@pytest.fixture(scope="module")
def concepts_page(tmp_path_factory):
    """Six concepts, of which the screen starts with four."""
    directory = write_synthetic_dataset(tmp_path_factory.mktemp("concepts"), per_scene=4)
    (directory / "names.csv").write_text("index,name\n1,ant\n2,bee\n3,cow\n4,doe\n5,eel\n6,fox")
    labels = dn.read_image(mask := directory / "masks/0.png")[..., 0]
    save_image(mask, np.where(labels > 0, labels + 3, 0).astype(np.uint8))
    return write_panels(dn.concepts(directory, load_colour_model()), tmp_path_factory.mktemp("report"))


@pytest.fixture(scope="module")
def grid_page(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("grid"), np.random.default_rng(0)
    for number in range(12):
        save_image(directory / "photos" / "ab"[number % 2] / f"photo{number}.png", draw_boxes(rng)[0])
    return write_panels(
        dn.knowledge_grid(directory / "photos", load_colour_model(), examples=1), directory / "report"
    )


@pytest.fixture(scope="module")
def charts_page(tmp_path_factory):
    @use_chart_style
    def draw(number):
        figure = Figure((8, 2.5 + 0.7 * number))
        figure.subplots().set_xlabel(f"axis{number}")
        return figure

    pictures = [
        FigureSpec(f"p{n}", f"heading{n}", "A caption.", lambda n=n: draw(n), folded=n > 3) for n in range(7)
    ]
    wide = pd.DataFrame({f"measure number {n}": [f"value{n} (0.123 to 0.456)"] for n in range(16)})
    report = Report(
        "Title", findings=["A finding."], pictures=pictures, tables=[Table("t", "Wide", "", wide)]
    )
    return write_report(report, tmp_path_factory.mktemp("charts"))


def get_printed_text(tab):
    if not shutil.which("pdftotext"):
        skip_for_missing_prerequisite("needs pdftotext, from Poppler, on the PATH")
    process = subprocess.run(
        ["pdftotext", "-raw", "-", "-"], input=tab.print_pdf(), capture_output=True, check=True
    )
    return process.stdout.decode()


def select_option(tab, menu, index):
    tab.run(
        f"(menu => (menu.selectedIndex = {index}, menu.dispatchEvent(new Event('change'))))"
        f"(document.querySelector('{menu}'))"
    )


def navigate_away_and_back(tab, tmp_path):
    (tmp_path / "other.html").write_text("<p>Elsewhere</p>")
    tab.run("window.stillInMemory = true")
    tab.open(tmp_path / "other.html")
    tab.go_back()
    assert not tab.run("window.stillInMemory")


def test_the_whole_gallery_is_printed(tab, segments_page):
    tab.open(segments_page)
    assert tab.run("document.getElementById('gallery-count').textContent") == "8 of 12 images"
    text = get_printed_text(tab)
    assert len(set(re.findall(r"(?:kite|teapot)-\d", text))) == 12
    assert "Printed: 12 of 12 images" in text
    tab.wait_for(
        "[...document.querySelectorAll('.card canvas')]"
        ".every(canvas => canvas.getContext('2d').getImageData(0, 0, 1, 1).data[3] === 255)"
    )


def test_concepts_that_the_screen_hides_are_printed(tab, concepts_page):
    tab.open(concepts_page)
    text = get_printed_text(tab)
    assert len(re.findall(r"in \d images?: score", text)) == 6 and "Printed: 6 of 6 concepts" in text


def test_print_has_collapsed_sections_every_column_and_each_chart_with_its_heading(tab, charts_page):
    tab.open(charts_page)
    text = get_printed_text(tab)
    assert set(re.findall(r"value(\d+)", text)) == set(map(str, range(16)))
    pages = text.split("\f")
    for kind in ("heading", "axis"):
        assert re.findall(rf"{kind}(\d)", text) == list("0123456")
    assert all(re.findall(r"heading(\d)", page) == re.findall(r"axis(\d)", page) for page in pages)
    assert not tab.run("document.querySelector('details.fold[open]')")


def test_after_back_the_gallery_shows_the_class_that_its_menu_names(tab, segments_page, tmp_path):
    tab.open(segments_page)
    select_option(tab, "#gallery-class", 2)
    navigate_away_and_back(tab, tmp_path)
    tab.wait_for("document.getElementById('gallery-class').value === 'teapot'")
    tab.wait_for("[...document.querySelectorAll('.card h3')].every(h => h.innerText.startsWith('teapot'))")


def test_after_back_the_concept_is_the_one_that_its_menu_names(tab, concepts_page, tmp_path):
    tab.open(concepts_page)
    select_option(tab, "#concept-choice", 7)
    navigate_away_and_back(tab, tmp_path)
    tab.wait_for("document.getElementById('concept-choice').selectedOptions[0].text === 'fox (1)'")
    tab.wait_for("document.querySelector('.card:not([hidden]) h3').innerText.startsWith('fox')")


def test_after_back_the_item_is_the_one_that_its_menu_names(tab, grid_page, tmp_path):
    tab.open(grid_page)
    select_option(tab, "#neighbours select", 2)
    item = tab.run("document.querySelector('#neighbours select').value")
    navigate_away_and_back(tab, tmp_path)
    tab.wait_for(f"document.querySelector('#neighbours select').value === '{item}'")
    tab.wait_for(f"document.querySelector('.truth').innerText.includes('{item} is')")
