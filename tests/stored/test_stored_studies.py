"""Studies that previous versions stored must open without data loss.

Each archive here was made by the version that brought in its format, from synthetic images and simulated
people, who went through the server as real ones do. It holds a segments study, its backup, a classify study
with one run unfinished, and what that version exported from them. `causality/` has such a study of generated
pairs, with shrunken plots and no network. Never remake or edit an archive.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from server_helpers import Visitor, read_rows

import dissonance as dn
from dissonance.collect.api import serve_study_in_background
from dissonance.collect.bonus_files import write_bonuses
from dissonance.collect.exports import FLAGS
from dissonance.collect.payments import list_due_bonuses, read_ledger_bonuses
from dissonance.study.database import open_transaction
from dissonance.study.directory import FORMAT
from dissonance.study.explanations import read_model_values
from dissonance.study.imported import read_evidence
from dissonance.study.schema import REVISION, ledger

ARCHIVES = sorted(Path(__file__).parent.glob("*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def archive_directory(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path / "études stockées")
    return tmp_path / "études stockées"


def read_expected(archive_directory):
    return json.loads((archive_directory / "expected.json").read_text(encoding="utf-8"))


def assert_exports_as_before(study, before):
    dn.export_study(study)
    files = sorted(before.rglob("*.csv"))
    assert len(files) >= 5
    returned = pd.read_csv(before / "participants.csv").query("status == 'returned'")["participant"]
    for file in files:
        old, new = (
            pd.read_csv(path, dtype=str, keep_default_na=False)
            for path in (file, study / "export" / file.relative_to(before))
        )
        if file.name == "actions.csv":  # Earlier versions exported what returned submissions had done.
            old = old[~old["participant"].isin(returned)]
        elif file.name == "participants.csv":
            old.loc[old["participant"].isin(returned), old.columns.intersection(FLAGS)] = "0"
        # Whether an unfinished run counts as abandoned depends on today's date.
        date_dependent = ["status", "dropped_out"] if study.name == "classify" else []
        compared_columns = old.columns.drop(date_dependent, errors="ignore")
        assert sorted(new[compared_columns].to_numpy().tolist()) == sorted(
            old[compared_columns].to_numpy().tolist()
        ), file.name


def test_the_current_format_has_an_archive():
    assert f"format-{FORMAT}-revision-{REVISION}" in [path.stem for path in ARCHIVES]


@pytest.mark.parametrize("name", ["segments", "classify"])
def test_export_equals_the_archived_export(archive_directory, name):
    assert_exports_as_before(archive_directory / name, archive_directory / "exported" / name)


def test_a_backup_restores(archive_directory, run):
    run("restore", archive_directory / "segments.zip", archive_directory / "restored")
    assert_exports_as_before(archive_directory / "restored", archive_directory / "exported/segments")


def test_values_are_preserved_and_no_bonus_is_due_twice(archive_directory):
    study = dn.open_study(archive_directory / "segments")
    values = {
        m: {i: v.tolist() for i, v in by_image.items()} for m, by_image in read_model_values(study).items()
    }
    assert values == read_expected(archive_directory)["values"]
    assert write_bonuses(study).cents == read_expected(archive_directory)["bonus_due_cents"]


def test_erasing_the_paid_winners_makes_no_new_ones(archive_directory, run):
    study = dn.open_study(archive_directory / "segments")
    for winner in {row.participant for row in read_rows(study, ledger, batch=1)}:
        run("erase", study.path, winner, "--yes")
    assert None not in {row.ordering for row in read_rows(study, ledger, batch=1)}
    with open_transaction(study, "read") as connection:
        paid = {(b.image, b.ordering): b.segments for b in read_ledger_bonuses(connection, study)}
        due = list_due_bonuses(connection, study, final=True)
    assert paid and all(b.segments <= paid.get((b.image, b.ordering), b.segments) for b in due)


@pytest.mark.filterwarnings("ignore:For .* the usual values were assumed")
@pytest.mark.filterwarnings("ignore:Two people share about")
@pytest.mark.filterwarnings("ignore:Always right, or always wrong")
@pytest.mark.filterwarnings("ignore:The human ordering in reveal holds")
def test_both_studies_report(archive_directory):
    segments, classify = (dn.analyse_study(archive_directory / name) for name in ("segments", "classify"))
    summary = segments.report.summary
    assert set(summary["implicit"]["models"]) == {"tiny"} and not summary["explicit"]["simulated"]
    assert set(classify.tables["judgment_observers"]["kind"]) == {"human", "model"}


def test_imported_outlines_are_preserved(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1-revision-0004.zip"), tmp_path)
    evidence = read_evidence(dn.open_study(tmp_path / "segments")).set_index(
        ["source", "image", "participant"]
    )
    assert (len(evidence), set(evidence["kind"])) == (18, {"outlines"})
    assert evidence.loc[("drawn", "blue-007", "d2"), "per_pixel"].tolist() == [1, 1, 0, 0, 0, 0, 0, 0]


def test_an_unfinished_run_resumes(archive_directory):
    study = dn.open_study(archive_directory / "classify")
    with serve_study_in_background(study) as url:
        visitor = Visitor(url, read_expected(archive_directory)["unfinished_run"])
        assert visitor.view["position"] == 1
        assert visitor.finish(study).page == "complete"


@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parent.glob("causality/*.zip")), ids=lambda p: p.stem
)
def test_a_causality_study_keeps_its_machines(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    before = pd.read_csv(tmp_path / "grid_accuracy.csv")
    actual = dn.analyse_study(tmp_path / "study").tables["grid_accuracy"]
    for column in ("machine", "accuracy", "accuracy_low", "accuracy_high"):
        assert actual[column].tolist() == pytest.approx(before[column].tolist())
