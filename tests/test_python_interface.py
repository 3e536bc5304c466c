"""Each public name is documented and typed, and the manual's reference is made from its docstring."""

import inspect
import re
import runpy
import subprocess
import sys
import tomllib
import typing
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from numpydoc.docscrape import NumpyDocString
from simulated_trials import simulate_crowd

import dissonance as dn

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("name", dn.__all__)
def test_docstring_is_complete(name):
    member = getattr(dn, name)
    doc = NumpyDocString(inspect.getdoc(member))
    assert doc["Summary"] and ">>>" in "".join(doc["Examples"])
    if not inspect.isclass(member):
        documented = [word for entry in doc["Parameters"] for word in re.findall(r"\w+", entry.name)]
        assert sorted(documented) == sorted(inspect.signature(member).parameters)
        assert doc["Returns"]


def test_result_types_are_exported():
    public = [getattr(dn, name) for name in dn.__all__]
    for function in filter(inspect.isfunction, public):
        returned = inspect.signature(function).return_annotation
        assert returned not in (inspect.Signature.empty, typing.Any), function
        if getattr(returned, "__module__", "").startswith("dissonance"):
            assert returned in public, function


def test_the_reference_page_is_current():
    expected = runpy.run_path(ROOT / "docs/make_reference.py")["format_reference"]()
    assert (ROOT / "docs/python.md").read_text(encoding="utf-8") == expected, "Run docs/make_reference.py."


def test_import_loads_no_heavy_library():
    script = "import sys, dissonance; assert not {'numpy', 'torch', 'pydantic'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_tables_draw_no_figure_and_notices_are_warnings(monkeypatch):
    result = dn.judgments(simulate_crowd(0).assign(simulated=True), resamples=50)
    with monkeypatch.context() as patch, pytest.warns(dn.DissonanceWarning, match="simulated"):
        patch.setattr(Figure, "__init__", None)
        assert len(result.tables) > 3
    assert all(isinstance(figure, Figure) for figure in result.figures.values()) and result.figures


def test_server_requirements_are_a_subset_of_the_dependencies():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    lines = (ROOT / "requirements-server.txt").read_text(encoding="utf-8").splitlines()
    assert {line for line in lines if not line.startswith("#")} < set(declared)
