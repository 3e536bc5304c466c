import gc
import os
import re
import shutil
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings
from prerequisites import skip_for_missing_prerequisite

from dissonance.errors import DissonanceWarning

# Some tests download through timm itself, and a timeout of years overflows in the hub's HTTP library.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 86_400))

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# As in the command line: PyTorch's and pandas's imports create many objects and little garbage.
gc.set_threshold(20_000)


def pytest_collection_finish():
    """Exclude the imported modules from later garbage collections."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fail on each `DissonanceWarning` that neither `pytest.warns` nor a `filterwarnings` mark expects.

    The warnings are recorded, since a raised one could be lost in a thread or an `except` clause.
    """
    if "recwarn" in item.fixturenames:
        return (yield)
    with warnings.catch_warnings(record=True) as records:
        result = yield
    messages = {str(record.message) for record in records if record.category is DissonanceWarning}
    if messages:
        pytest.fail("\n".join(f"Unexpected DissonanceWarning: {text}" for text in messages), pytrace=False)
    for record in records:
        warnings.warn_explicit(record.message, record.category, record.filename, record.lineno)
    return result


pytest_runtest_setup = pytest_runtest_call


def reissue_warnings(output):
    """Issue the warnings that a command printed as notes, so that the test must expect them."""
    for message in re.findall(r"^Note: (.*)", output, re.MULTILINE):
        warnings.warn(message, DissonanceWarning, stacklevel=3)


@pytest.fixture(scope="session")
def data():
    """The directory of real data, which may not be redistributed."""
    directory = os.environ.get("DISSONANCE_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        skip_for_missing_prerequisite("needs real data: set DISSONANCE_TEST_DATA")
    return Path(directory)


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """An empty cache that all xdist workers share, so that each architecture is exported once."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    os.environ["DISSONANCE_CACHE"] = str(root / "cache")
    os.environ["DISSONANCE_DATA_HOST"] = "file:///nowhere"  # No test downloads the scorecard's data.


@pytest.fixture
def eager_engine(monkeypatch):
    """Run models in PyTorch. An export takes seconds, so use this where the engine is irrelevant."""
    monkeypatch.setattr("dissonance.inference.engines.export_graph", lambda *arguments: None)


@pytest.fixture
def quick_models(monkeypatch):
    """Give timm's models 64 × 64 inputs, and limit each explanation to 32 passes."""
    import timm

    from dissonance.inference import attributions

    def create_model(*arguments, create=timm.create_model, **options):
        network = create(*arguments, **options)
        network.pretrained_cfg |= {"input_size": (3, 64, 64)}
        return network

    def estimate_quickly(*arguments, estimate=attributions.estimate_shapley_values, **options):
        return estimate(*arguments, **options | {"budget": 32})

    monkeypatch.setattr(timm, "create_model", create_model)
    monkeypatch.setattr(attributions, "estimate_shapley_values", estimate_quickly)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """For a kind of transformers model: its directory, transformers' own model, and its processors."""
    from tiny_transformers import save

    root = tmp_path_factory.mktemp("models")
    return cache(lambda kind: (root / kind, *save(kind, root / kind)))


@pytest.fixture(scope="session")
def resnet18():
    import dissonance as dn

    return dn.load_model("resnet18.a1_in1k", device="cpu")


@pytest.fixture(scope="session")
def run():
    """Run a command in this process, and return its stdout. Exceptions propagate."""
    from typer.testing import CliRunner

    from dissonance.cli.app import app

    def invoke(*arguments):
        result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        reissue_warnings(result.stdout)
        return result.stdout

    return invoke


@pytest.fixture(scope="session")
def command():
    """Run a command in a subprocess."""

    def invoke(*arguments, **options):
        command_line = [sys.executable, "-m", "dissonance", *map(str, arguments)]
        result = subprocess.run(command_line, capture_output=True, text=True, timeout=600, **options)
        reissue_warnings(result.stdout)
        return result

    return invoke


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not path:
        skip_for_missing_prerequisite("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)
