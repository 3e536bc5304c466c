"""Back up a study to one zip file, also while it is served, and restore it."""

import os
import shutil
import zipfile
import zlib
from pathlib import Path
from typing import BinaryIO

import tomlkit

from dissonance.errors import DissonanceError
from dissonance.io.files import annotate_os_errors, create_directory_atomically, find_files, write_atomically
from dissonance.io.text import read_text
from dissonance.study.database import CLAIM_FILE, PRE_MOVE_FILE, SQLITE_FILE, dump_database, make_private
from dissonance.study.directory import Study, open_study, wait_for_lock

_TEMPORARY_SUFFIX = ".unfinished"
_TEMPORARY_PATH_FILE = ".backup-draft"
"""Holds the path of a backup in progress, so that it can be removed after a crash."""


def write_backup(study: Study, path: Path) -> None:
    """Write the backup to `path`. Its database is SQLite, so a restored study never uses the original's."""
    with wait_for_lock(study, "backup"), annotate_os_errors(path):
        if path.exists():
            raise DissonanceError(f"{path} already exists. Choose another name for the backup.")
        _discard_temporary_file(study)
        database = dump_database(study)
        temporary_path = path.with_name(path.name + _TEMPORARY_SUFFIX).absolute()
        temporary_path.parent.mkdir(parents=True, exist_ok=True)
        try:
            write_atomically(study.path / _TEMPORARY_PATH_FILE, os.fsencode(temporary_path))
            temporary_path.touch(0o600)
            with temporary_path.open("wb") as file:
                _write_archive(study, database, file)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            _discard_temporary_file(study)


def discard_unfinished_backup(study: Study) -> None:
    """Wait for any running backup, then remove the temporary file of an interrupted one."""
    with wait_for_lock(study, "backup"):
        _discard_temporary_file(study)


def _discard_temporary_file(study: Study) -> None:
    record = study.path / _TEMPORARY_PATH_FILE
    if record.exists():
        temporary_path = Path(os.fsdecode(record.read_bytes()))
        if temporary_path.suffix == _TEMPORARY_SUFFIX:
            temporary_path.unlink(missing_ok=True)
        record.unlink()


def _write_archive(study: Study, database: bytes, file: BinaryIO) -> None:
    settings = tomlkit.parse(read_text(study.path / "study.toml"))
    settings["database"] = ""
    with zipfile.ZipFile(
        file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as archive:
        archive.writestr(SQLITE_FILE, database)
        archive.writestr("study.toml", tomlkit.dumps(settings))
        for path in find_files(study.path, suffixes=[""]):
            name = path.relative_to(study.path)
            if _should_archive(name):
                archive.write(path, name)


def _should_archive(name: Path) -> bool:
    """Exclude the database and settings, which are written separately, generated outputs, and backups."""
    top_level_name = name.parts[0]
    is_written_separately = top_level_name.startswith((SQLITE_FILE, PRE_MOVE_FILE, CLAIM_FILE, "study.toml"))
    return (
        not is_written_separately
        and top_level_name not in ("report", "export")
        and name.suffix not in (".zip", _TEMPORARY_SUFFIX)
    )


def restore(path: Path, directory: Path) -> Study:
    if not path.is_file():
        raise DissonanceError(f"{path} is not a file.")
    with (
        create_directory_atomically(directory, last="manifest.json") as temporary_directory,
        annotate_os_errors(directory),
    ):
        try:
            with zipfile.ZipFile(path) as archive:
                if not {SQLITE_FILE, "study.toml", "manifest.json", "secret"} <= set(archive.namelist()):
                    raise DissonanceError(f"{path} is not a backup of a study.")
                if (
                    sum(entry.file_size for entry in archive.infolist())
                    > shutil.disk_usage(temporary_directory).free
                ):
                    raise DissonanceError(f"There is not enough free space to restore {path}.")
                archive.extractall(temporary_directory)
        except (zipfile.BadZipFile, zlib.error):
            raise DissonanceError(f"{path} is damaged, or not a backup of a study.") from None
        make_private(temporary_directory)
        open_study(temporary_directory)
    return open_study(directory)
