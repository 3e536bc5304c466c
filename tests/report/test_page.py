"""The shared page: its order, terms, references, tables and charts."""

import base64
import re
import runpy
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
import yaml
from matplotlib.figure import Figure
from matplotlib.text import Text
from playwright.sync_api import expect
from simulated_trials import simulate_crowd

import dissonance as dn
from dissonance.report.document import (
    FigureSpec,
    Link,
    Report,
    Table,
    join_reports,
    render_report,
    write_report,
)
from dissonance.report.phone import apply_phone_layout, has_phone_layout
from dissonance.report.references import (
    GLOSSARY,
    REFERENCES,
    format_bibliography,
    format_citation,
    format_inline_citation,
)

ROOT = Path(__file__).parents[2]
NAMES = [
    "非常に長い名前を持つ画像認識モデル",
    "نموذج الرؤية الحاسوبية",
    "vit_base_patch16_clip_224.laion2b_ft_in1k",
]


@pytest.fixture(scope="module")
def result():
    return dn.judgments(simulate_crowd(models=NAMES, items=60, conditions=2), resamples=50)


@pytest.fixture(scope="module")
def page_path(result, tmp_path_factory):
    return result.save(tmp_path_factory.mktemp("report"))


def test_the_generated_glossary_is_current():
    expected = runpy.run_path(ROOT / "docs/make_glossary.py")["glossary"]()
    assert (ROOT / "docs/glossary.md").read_text(encoding="utf-8") == expected, "Run docs/make_glossary.py."


def test_a_term_is_defined_once_where_it_first_appears_and_only_then():
    tables = [
        Table(name, name, "Its error consistency.", pd.DataFrame({"a": [1]})) for name in ("one", "two")
    ]
    page = render_report(Report("", question="Why?", answer=["So."], tables=tables, topics=list(GLOSSARY)))
    assert re.findall(r"<dt>(.*?)</dt>", page) == ["Error consistency (κ)"]
    assert page.index('id="table-one"') < page.index("<dt>") < page.index('id="table-two"')


def test_a_model_that_is_only_named_after_mnist_gets_no_definition_from_the_causality_study():
    unrelated, causality = (
        dn.judgments(simulate_crowd(people=2, models=[name]), resamples=50).report
        for name in ("MNIST-cnn", "MNIST-all")
    )
    assert "<dt>MNIST</dt>" not in render_report(unrelated)
    assert "<dt>MNIST</dt>" in render_report(replace(causality, pictures=[], lead=None))


def test_joined_reports_keep_their_own_answers_and_deduplicate_notices():
    parts = [Report("", notices=["Mind."], question=f"Q{n}?", answer=[f"A{n}."]) for n in (1, 2)]
    page = render_report(join_reports("Both", parts))
    assert re.findall(r"[QA]\d[?.]|Mind\.", page) == ["Q1?", "A1.", "Mind.", "Q2?", "A2."]


def test_the_bibliography_has_just_the_works_that_the_text_names():
    text = (
        f"As in {format_inline_citation('geirhos2020')}, with a correction ({format_citation('holm1979')})."
    )
    assert text == "As in Geirhos et al. (2020), with a correction (Holm, 1979)."
    assert re.findall(r"@\w+\{(\w+),", format_bibliography(text)) == ["geirhos2020", "holm1979", "dissonance"]
    assert len({format_citation(key) for key in REFERENCES}) == len(REFERENCES)


def test_the_citation_file_agrees_with_the_reports():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    assert {"cff-version", "message", "title", "authors"} <= citation.keys()
    assert citation["authors"][0]["name"] in format_bibliography("") and citation[
        "title"
    ] in format_bibliography("")


def test_a_column_has_one_number_of_digits_and_a_header_in_words():
    data = pd.DataFrame({"mean_score": [0.5, -0.123, None], "p_holm": [0.00001, 0.04, 1], "n": [1, 2, 3]})
    page = Table("t", "", "", data, headers={"p_holm": "corrected p"}).page
    assert page.headers == ["mean score", "corrected p", "n"]
    assert [[text for text, _ in row] for row in page.rows] == [
        ["0.50", "< 0.001", "1"],
        ["−0.12", "0.040", "2"],
        ["–", "1.000", "3"],
    ]


@pytest.mark.filterwarnings("ignore:Glyph")
def test_long_names_in_any_script_stay_inside_the_phone_layout(result):
    figure = apply_phone_layout(result.report.lead.draw())
    figure.draw_without_rendering()
    labels = [label for axes in figure.axes for label in axes.get_yticklabels()]
    names = {"".join(label.get_text().split()).partition("(")[0] for label in labels}  # A verdict follows.
    assert {"".join(name.split()) for name in NAMES[:2]} < names
    assert all(label.get_window_extent().x0 >= 0 for label in labels)
    assert all(axes.get_position().width > 0.4 for axes in figure.axes)
    assert min(text.get_fontsize() for text in figure.findobj(Text)) >= 8
    boxes = [label.get_window_extent().padded(0.04 * figure.dpi) for label in labels]
    assert not any(a.overlaps(b) for a, b in pairwise(boxes))


@pytest.mark.filterwarnings("ignore:Glyph")
def test_a_heat_map_with_long_names_has_no_phone_layout(result):
    figure = result.figures["judgment_matrix"]
    figure.draw_without_rendering()
    assert not has_phone_layout(figure) and figure.axes[0].get_window_extent().width > 2 * figure.dpi


@pytest.mark.parametrize("screen", [(360, 740), (1280, 720)])
def test_the_answer_is_on_the_first_screen_and_no_label_is_under_nine_pixels(page_path, browser, screen):
    page = browser.new_page(viewport={"width": screen[0], "height": screen[1]})
    page.goto(page_path.as_uri())
    assert page.locator(".lead").bounding_box()["y"] < screen[1] - 150
    assert not page.locator("table:visible").count()
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == screen[0]
    charts = page.locator(".scroll img:visible").all()
    assert len(charts) == 3
    for chart in charts:
        source = base64.b64decode(chart.get_attribute("src").partition(",")[2]).decode()
        scale = chart.bounding_box()["width"] / float(
            ElementTree.fromstring(source).get("viewBox").split()[2]
        )
        assert min(map(float, re.findall(r"font(?:-size)?: (?:\w+ )*([\d.]+)px", source))) * scale >= 9


def test_only_a_table_that_cannot_wrap_to_the_screen_says_that_it_scrolls(browser, tmp_path):
    rows = {
        "wraps": {"name": "a", "note": "a long sentence " * 9},
        "wide": {f"score_{index}": "0.18 (0.15 to 0.21)" for index in range(5)},
    }
    tables = [Table(name, name, "", pd.DataFrame([row])) for name, row in rows.items()]
    page = browser.new_page(viewport={"width": 360, "height": 740})
    page.goto(write_report(Report("", tables=tables), tmp_path).as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    expect(page.locator("#table-wide .scroll-hint")).to_be_visible()
    expect(page.locator("#table-wraps .scroll-hint")).to_be_hidden()
    page.set_viewport_size({"width": 1280, "height": 720})
    expect(page.locator("#table-wide .scroll-hint")).to_be_hidden()


def test_a_page_links_to_its_parent_and_to_the_reports_behind_a_chart():
    figure = FigureSpec("empty", "", "", Figure, raster=True, links=[Link("<edges>", "a b/index.html")])
    page = render_report(Report("", lead=figure, parent=Link("Scorecard", "../index.html")))
    assert '<a href="../index.html">← Scorecard</a>' in page
    assert '<a href="a%20b/index.html">&lt;edges&gt;</a>' in page
