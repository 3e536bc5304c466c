"""A report's LaTeX tables compile with pdflatex, and its PDF figures embed TrueType fonts."""

import re
import shutil
import subprocess
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from prerequisites import skip_for_missing_prerequisite

from dissonance.report.charts import use_chart_style
from dissonance.report.document import FigureSpec, Report, write_report
from dissonance.report.findings import Wording
from dissonance.report.latex import ScoreTable, escape_latex, format_latex
from dissonance.report.scores import build_score_figure
from dissonance.stats.records import Interval, Records, Score

KAPPA = Wording(measure="kappa", name="error consistency κ")
DOCUMENT = r"""\documentclass[twocolumn]{article}
\usepackage{booktabs,graphicx}
\pagestyle{empty}
\begin{document}
\input{scores}
%s
\end{document}
"""


def run_program(*arguments, directory):
    if not shutil.which(arguments[0]):
        skip_for_missing_prerequisite(f"needs {arguments[0]} on the PATH")
    result = subprocess.run(arguments, cwd=directory, capture_output=True, timeout=120)
    output = result.stdout.decode(errors="replace")
    assert result.returncode == 0, output[-2000:]
    return output


def compile_latex(directory, body=""):
    """Compile `scores.tex` in `directory`, and return the text of the PDF."""
    (directory / "paper.tex").write_text(DOCUMENT % body)
    run_program("pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper", directory=directory)
    log = (directory / "paper.log").read_text(errors="replace")
    assert not re.findall(r"Missing character.*|Overfull.*|Float too large.*|.*multiply defined", log)
    assert "Type 3" not in run_program("pdffonts", "paper.pdf", directory=directory)
    text = run_program("pdftotext", "-layout", "paper.pdf", "-", directory=directory)
    return unicodedata.normalize("NFC", text)


def create_records(names, datasets=("",)):
    references = {"chance": 0, "baseline": 0.05, "people": Interval(0.43, 0.4, 0.46)}
    return Records.from_iterable(
        Score(
            measure="kappa", subject=name, dataset=dataset, estimate=Interval(0.18, -0.02, 0.31), **references
        )
        for name in names
        for dataset in datasets
    )


def test_a_saved_report_compiles_with_its_values_and_figure(tmp_path):
    records = create_records(["ResNet-50", "τ-net"])
    report = Report(
        "Scores",
        notices=["The people are simulated.\n\\undefined"],
        lead=build_score_figure("lead", "Agreement", records, [KAPPA]),
        score_tables=[ScoreTable("kappa", "Agreement", records, [KAPPA], columns={"Rank": {"τ-net": "1–2"}})],
    )
    assert 'href="scores.tex"' in write_report(report, tmp_path).read_text(encoding="utf-8")
    fonts = run_program("pdffonts", "figures/lead.pdf", directory=tmp_path).splitlines()[2:]
    assert fonts and all(re.search(r" TrueType +\S+ +yes ", font) for font in fonts)
    text = compile_latex(tmp_path, r"\newpage\noindent\includegraphics[width=\linewidth]{figures/lead.pdf}")
    rows = "".join(text.split())
    for row in ("ResNet-500.18[−0.02,0.31]", "τ-net1–20.18[−0.02,0.31]", "Chance0.00", "Bestbaseline0.05"):
        assert row in rows
    assert "People0.43[0.40,0.46]" in rows and rows.count("Errorconsistencyκ") == 2


def test_special_characters_are_printed_as_typed_or_transliterated(tmp_path):
    literal = [r"\input{x} 5% #1 & $2", "[1] a--b <x>|y", '*a^b~c "q"', "Gödel Dvořák Straße", "αβκλτ Σ ≥ ×"]
    transliterated = {"Модель": "Model'", "模型": "MoXing", "Việt Þór": "Vi", "a\n\nb\x00\x7f": "a b"}
    alphabets = "".join(map(chr, [*range(32, 0x250), *range(0x370, 0x400), *range(0x2000, 0x2070)]))
    names = [*literal, *transliterated, "vit_b"]
    tables = [
        ScoreTable("a{%κ", "Title #1", create_records(names), [KAPPA]),
        ScoreTable("alphabets", "Alphabets", create_records(["a"]), [KAPPA], " ".join(alphabets)),
    ]
    latex = format_latex(tables)
    assert "% 模型\n" in latex and r"vit\_b" in latex
    (tmp_path / "scores.tex").write_text(latex, encoding="utf-8")
    rows = "".join(compile_latex(tmp_path).split()).replace("’", "'")
    assert [name for name in [*literal, *transliterated.values()] if "".join(name.split()) not in rows] == []


def test_many_models_and_data_sets_are_split_into_tables_that_fit(tmp_path):
    records = create_records([f"model{index}" for index in range(60)], [f"set{index}" for index in range(17)])
    latex = format_latex([ScoreTable("all", "All", records, [KAPPA])])
    (tmp_path / "scores.tex").write_text(latex, encoding="utf-8")
    assert compile_latex(tmp_path).count("0.18") == 60 * 17


def test_references_that_differ_between_subjects_are_given_as_a_range():
    records = Records.from_iterable(
        Score(measure="kappa", subject=name, estimate=Interval(value), chance=chance)
        for name, value, chance in (("a", 0.5, 0.1), ("b", 0.6, 0.2), ("undefined", float("nan"), 0.9))
    )
    latex = format_latex([ScoreTable("kappa", "Agreement", records, [KAPPA])])
    assert "a & 0.50 \\\\\nb & 0.60 \\\\\n\\midrule\nChance & 0.10 to 0.20 \\\\\n\\bottomrule" in latex


@given(st.lists(st.integers(0, 127) | st.integers(0, 0x1FFFF)).map(lambda codes: "".join(map(chr, codes))))
def test_escaped_text_is_one_ascii_line_with_balanced_braces(text):
    escaped = re.sub(r"\\.", "", escape_latex(text))
    assert escaped.isascii() and escaped.isprintable() and not set(escaped) & set("%&#$_")
    assert escaped.count("{") == escaped.count("}")


@pytest.mark.parametrize(("is_edited", "expected_draw_count"), [(False, 1), (True, 2)])
def test_a_figure_is_drawn_once_for_all_formats_unless_the_caller_holds_it(
    tmp_path, is_edited, expected_draw_count
):
    figures = []

    @use_chart_style
    def draw():
        figures.append(Figure((8, 2)))
        figures[-1].subplots().set(xticks=[], yticks=[])
        return figures[-1]

    spec = FigureSpec("plot", "Plot", "", draw)
    if is_edited:
        spec.figure.axes[0].set_title("Edited")
    assert 'figure-phone" src' in write_report(Report("", pictures=[spec]), tmp_path).read_text("utf-8")
    assert len(figures) == expected_draw_count
    assert ("Edited" in (tmp_path / "figures/plot.svg").read_text("utf-8")) == is_edited
    assert not is_edited or (spec.figure.get_figwidth() == 8 and spec.figure.get_constrained_layout())
