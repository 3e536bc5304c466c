import errno
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from dissonance import DissonanceError
from dissonance.io import files
from dissonance.io.files import create_directory_atomically, is_output, recover_outputs, replace_outputs


def list_visible_files(directory):
    paths = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def test_outputs_replace_their_own_kind_and_nothing_else(tmp_path):
    (tmp_path / "mine.csv").write_text("mine")
    replace_outputs(tmp_path, "report", [("a.csv", "1"), ("figures/é.svg", b"1")])
    replace_outputs(tmp_path, "report", [("a.csv", "2")])
    assert list_visible_files(tmp_path) == {"mine.csv": "mine", "a.csv": "2"}
    assert [is_output(tmp_path / name, "report") for name in ("a.csv", "mine.csv")] == [True, False]
    for kind, name in (("report", "mine.csv"), ("export", "a.csv")):
        with pytest.raises(DissonanceError, match=f"{name} is not an unmodified file of a previous {kind}"):
            replace_outputs(tmp_path, kind, [("b.csv", "3"), (name, "3")])
    assert list_visible_files(tmp_path) == {"mine.csv": "mine", "a.csv": "2"}


def test_an_output_that_the_user_changed_is_kept(tmp_path):
    replace_outputs(tmp_path, "report", [("a.csv", "1"), ("b.csv", "1")])
    (tmp_path / "a.csv").write_text("mine")
    with pytest.raises(DissonanceError, match=r"a\.csv is not an unmodified file of a previous report"):
        replace_outputs(tmp_path, "report", [("a.csv", "2")])
    replace_outputs(tmp_path, "report", [("c.csv", "2")])
    assert list_visible_files(tmp_path) == {"a.csv": "mine", "c.csv": "2"}


def test_an_edited_record_deletes_nothing_outside_the_directory(tmp_path):
    (tmp_path / "thesis.tex").write_text("1")
    replace_outputs(tmp_path / "out", "report", [("a.csv", "1")])
    record = tmp_path / "out/.dissonance-files-report"
    line = record.read_text("utf-8")
    record.write_text("".join(line.replace("a.csv", name) for name in ("a.csv", "../thesis.tex")))
    replace_outputs(tmp_path / "out", "report", [("a.csv", "2")])
    assert list_visible_files(tmp_path) == {"thesis.tex": "1", "out/a.csv": "2"}


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_part_way_leaves_the_earlier_outputs(tmp_path, failure):
    def generate_then_fail():
        yield "a.csv", "2"
        raise failure

    replace_outputs(tmp_path, "report", [("a.csv", "1"), ("b.csv", "1")])
    before = sorted(tmp_path.iterdir())
    with pytest.raises(type(failure)):
        replace_outputs(tmp_path, "report", generate_then_fail())
    assert list_visible_files(tmp_path) == {"a.csv": "1", "b.csv": "1"}
    assert sorted(tmp_path.iterdir()) == before


def test_concurrent_writers_never_mix_their_files(tmp_path):
    def write(writer_name):
        replace_outputs(
            tmp_path, "report", [(f"{name}.csv", str(writer_name)) for name in (*"abcdef", writer_name)]
        )

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(6)))
    assert len(list_visible_files(tmp_path)) == 7
    assert len(set(list_visible_files(tmp_path).values())) == 1


@pytest.mark.parametrize("exists", [False, True])
def test_directory_creation_is_atomic(tmp_path, exists):
    directory = tmp_path / "étude 1"
    if exists:
        directory.mkdir()
        (directory / ".DS_Store").touch()
    before = sorted(tmp_path.rglob("*"))
    with (
        pytest.raises(KeyboardInterrupt),
        create_directory_atomically(directory, last="a") as temporary_directory,
    ):
        (temporary_directory / "a").write_text("interrupted")
        raise KeyboardInterrupt
    assert sorted(tmp_path.rglob("*")) == before
    with (
        pytest.raises(DissonanceError, match="not empty"),
        create_directory_atomically(directory, last="a") as slower,
    ):
        (slower / "a").write_text("slower")
        with create_directory_atomically(directory, last="a") as quicker:
            (quicker / "a").write_text("quicker")
    assert list_visible_files(tmp_path) == {"étude 1/a": "quicker"}


def test_links_are_followed_except_cycles(tmp_path, monkeypatch):
    for name in ("photos/cat/1.png", "elsewhere/2.PNG"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    try:
        (tmp_path / "photos/dog").symlink_to(tmp_path / "elsewhere", target_is_directory=True)
    except OSError:
        pytest.skip("needs the right to make links")
    for name in ("photos/cat/up", "photos/up", "elsewhere/back"):
        (tmp_path / name).symlink_to(tmp_path / "photos", target_is_directory=True)
    paths = files.find_files(tmp_path / "photos", [".png"])
    assert paths == [tmp_path / "photos/cat/1.png", tmp_path / "photos/dog/2.PNG"]
    monkeypatch.setattr(files, "MAX_FILES", 3)
    with pytest.raises(DissonanceError, match="over the limit of 3 files"):
        files.find_files(tmp_path / "photos", [".png"])


OLD = {"outputs.json": "old", "edges/a.csv": "old", "stale/a.csv": "old", "index.html": "old"}
NEW = {"outputs.json": "new", "edges/a.csv": "new", "added/a.csv": "new", "index.html": "new"}


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failure_or_kill_at_any_step_gives_the_old_outputs_or_the_new(tmp_path, monkeypatch, failure):
    """A copy that is taken just before a system call is what a kill at that moment leaves."""
    outcomes = []
    for failure_step in itertools.count():
        directory, killed_directory = (
            tmp_path / f"{failure_step}",
            tmp_path / f"{failure_step}-killed",
        )
        replace_outputs(directory, "report", OLD.items())
        steps = itertools.count(-failure_step)

        def inject_failure(function, *arguments, steps=steps, paths=(directory, killed_directory), **options):
            if next(steps) == 0:
                shutil.copytree(*paths)
                raise failure
            return function(*arguments, **options)

        with monkeypatch.context() as patch, suppress(type(failure)):
            for name in ("fsync", "replace", "unlink"):
                patch.setattr(os, name, partial(inject_failure, getattr(os, name)))
            replace_outputs(directory, "report", NEW.items())
        assert list_visible_files(directory) in (OLD, NEW)
        if not killed_directory.exists():
            break
        remaining = list_visible_files(killed_directory)
        assert len({*remaining.values()}) == 1 and "outputs.json" in remaining
        assert "index.html" not in remaining or remaining in (OLD, NEW)
        recover_outputs(killed_directory)
        assert list_visible_files(killed_directory) == list_visible_files(directory)
        outcomes.append(remaining["outputs.json"])
        replace_outputs(killed_directory, "report", [("index.html", "next")])
        assert list_visible_files(killed_directory) == {"index.html": "next"}
    assert {*outcomes} == {"old", "new"}


@pytest.mark.parametrize("first_producer", ["Judgments", ""])
def test_another_commands_report_is_not_replaced(tmp_path, first_producer):
    report = {"pairs.csv": "1", "index.html": "1"}
    replace_outputs(tmp_path, "report", report.items(), producer=first_producer)
    with pytest.raises(DissonanceError, match="another command's report"):
        replace_outputs(
            tmp_path, "report", [("grid.csv", "2"), ("index.html", "2")], producer="KnowledgeGrid"
        )
    assert list_visible_files(tmp_path) == report
    replace_outputs(tmp_path, "report", [("pairs.csv", "3")], producer="Judgments")
    assert list_visible_files(tmp_path) == {"pairs.csv": "3"}
