"""Measure time and memory, locate the test data, and install comparison libraries."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

DISSONANCE = [sys.executable, "-m", "dissonance"]


def measure_call(call):
    """The seconds that a call takes, and its result."""
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def measure_process(*command, cwd=None):
    """The seconds that a process takes, start-up included, and its peak memory in GB."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(
        list(map(str, command)), cwd=cwd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while process.poll() is None:
        with suppress(psutil.Error):  # It may have just ended.
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
    if process.returncode:
        sys.exit(f"Failed: {' '.join(map(str, command))}")
    return time.perf_counter() - start, peak / 1e9


def get_data_directory():
    return Path(
        os.environ.get("DISSONANCE_TEST_DATA") or sys.exit("Set DISSONANCE_TEST_DATA: see CONTRIBUTING.md.")
    )


def install_peer(name, requirements, python=sys.executable):
    """Install `requirements` in a separate virtual environment on first use, and return its interpreter."""
    environment_directory = Path(__file__).resolve().parents[1] / f".venv-{name}"
    environment_python = environment_directory / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not (environment_directory / "ready").exists():
        subprocess.run([python, "-m", "venv", environment_directory], check=True)
        subprocess.run([environment_python, "-m", "pip", "install", "--quiet", *requirements], check=True)
        (environment_directory / "ready").touch()
    return environment_python
