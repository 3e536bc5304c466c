"""Inject Ctrl-C, a full disk or a concurrent process into commands that run as subprocesses."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from builders import create_grid_study
from networks import save_photos

import dissonance as dn

PRELUDES = {
    # The second file that the command starts to write, or else the moment that it has the database open.
    "ctrl-c": """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits ignoring it.
seen = []
def hook(event, arguments):
    if event == "open" and arguments[1] in ("w", "wb") and not str(arguments[0]).endswith(".pyc"):
        seen.append(event)
        if len(seen) == 2:
            signal.raise_signal(signal.SIGINT)
    if event == "sqlite3.connect/handle" and sys.argv[1] in ("import", "backup"):
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(hook)
""",
    "full disk": "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))",
}
COMMANDS = {
    "init": ["init", "new", "photos", "--classes", "own", "--segments", "6"],
    "import": ["import", "study", "later.csv"],
    "report": ["report", "study"],
    "export": ["export", "study"],
    "backup": ["backup", "study", "copy.zip"],
}


def format_selections(study, people):
    rows = [
        f"simulated {p},{i},{r + 1},{(r + p) % 12}" for p in people for i in study.items for r in range(4)
    ]
    return "\n".join(["participant,image,rank,segment", *rows])


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    """A study whose report and export are out of date."""
    directory = tmp_path_factory.mktemp("original")
    save_photos(directory / "photos", [f"{colour}/{n}.png" for colour in ("red", "blue") for n in "ab"])
    study = create_grid_study(directory / "study", analysis={"resamples": 50})
    for name, people in {"first": range(3), "second": range(3, 6), "later": range(6, 9)}.items():
        (directory / f"{name}.csv").write_text(format_selections(study, people))
    dn.import_data(study, directory / "first.csv")
    dn.analyse_study(study).save(study.path / "report")
    dn.export_study(study)
    dn.import_data(study, directory / "second.csv")
    return directory


@pytest.fixture
def directory(template_directory, tmp_path):
    return shutil.copytree(template_directory, tmp_path / "mes études")


def read_contents(directory):
    """Read every file except locks, with the database as its rows."""
    with closing(sqlite3.connect(directory / "study/study.db")) as database:
        rows = {"rows": list(database.iterdump())}
    files = (path for path in directory.rglob("*") if path.is_file() and "lock" not in path.name)
    return rows | {path.relative_to(directory): path.read_bytes() for path in files if ".db" not in path.name}


def start_command(directory, name, prelude=""):
    command_line = [
        sys.executable,
        "-B",
        "-c",
        f"{prelude}\nfrom dissonance.cli.app import main; main()",
        *COMMANDS[name],
    ]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    return subprocess.Popen(command_line, cwd=directory, text=True, errors="replace", **pipes)


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("fault", PRELUDES)
def test_fault_changes_nothing(directory, name, fault):
    if fault == "full disk":
        pytest.importorskip("resource")
    before, process = read_contents(directory), start_command(directory, name, PRELUDES[fault])
    stderr = process.communicate()[1]
    expected = (130, 0) if fault == "ctrl-c" else (1, 1)
    assert (process.returncode, stderr.count("Error: ")) == expected, stderr
    assert "Traceback" not in stderr
    assert read_contents(directory) == before


@pytest.mark.parametrize(("name", "codes"), [("init", [0, 1]), ("import", [0, 1]), ("export", [0, 0])])
def test_concurrent_runs_equal_one_run(
    template_directory, directory, tmp_path, run, monkeypatch, name, codes
):
    processes = [start_command(directory, name) for _ in range(2)]
    assert not any("Traceback" in process.communicate()[1] for process in processes)
    assert sorted(process.returncode for process in processes) == codes
    monkeypatch.chdir(sequential_directory := shutil.copytree(template_directory, tmp_path / "alone"))
    run(*COMMANDS[name])
    for directory_copy in (directory, sequential_directory):
        for name_to_ignore in ("new/secret", "study/export/.dissonance-files-export"):
            (directory_copy / name_to_ignore).unlink(missing_ok=True)
    assert read_contents(directory) == read_contents(sequential_directory)
