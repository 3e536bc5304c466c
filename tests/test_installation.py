"""The example notebook, optional packages, and the site's navigation."""

from pathlib import Path

import nbformat
import pytest
import transformers as tf
import yaml
from nbclient import NotebookClient
from published_data import copy_published_files
from tiny_transformers import CLASSES

import dissonance as dn
from dissonance.io.cache import open_user_cache

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOK = ROOT / "docs" / "scorecard.ipynb"


def test_the_notebook_has_no_stored_outputs():
    assert not any(cell.get("outputs") for cell in nbformat.read(NOTEBOOK, as_version=4).cells)


@pytest.mark.slow
def test_the_notebook_runs_in_a_kernel(data, tmp_path, monkeypatch):
    monkeypatch.setenv("DISSONANCE_CACHE", str(tmp_path / "cache"))
    # The kernel finds the data in the cache, and so downloads none.
    copy_published_files(data, ["objects"], open_user_cache("data", expires=False).directory)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = {cell.id: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}
    assert "<iframe" in outputs["score"][-1].data["text/html"]
    assert "dinov2-small" in outputs["rank"][-1].data["text/html"]
    latex = "".join(output.text for output in outputs["latex"])
    assert "dinov2-small" in latex and r"\toprule" in latex
    assert latex.strip() == (tmp_path / "scorecard" / "scorecard.tex").read_text(encoding="utf-8").strip()


def test_smolvlm_without_num2words_names_the_package(tiny, tmp_path, monkeypatch):
    _, network, processor = tiny("smolvlm")
    network.save_pretrained(tmp_path)
    parts = tf.SmolVLMImageProcessor(), processor.tokenizer, tf.SmolVLMVideoProcessor()
    tf.SmolVLMProcessor(*parts, chat_template=processor.chat_template).save_pretrained(tmp_path)
    monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", None)
    with pytest.raises(dn.DissonanceError, match="pip install num2words") as caught:
        dn.load_model(tmp_path, classes=CLASSES)
    assert "damaged" not in str(caught.value)


def test_the_site_navigation_lists_every_page():
    """Zensical checks links, but not `nav`."""
    sections = yaml.safe_load((ROOT / "mkdocs.yml").read_text(encoding="utf-8"))["nav"]
    entries = [entry for section in sections for entry in section.values()]
    listed = [page for entry in entries for page in ([entry] if isinstance(entry, str) else entry)]
    assert sorted(ROOT / page for page in listed) == sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
