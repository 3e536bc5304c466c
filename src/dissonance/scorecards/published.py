"""Verify a local copy of files that are published in a Git repository, and download the missing ones.

A file's checksum is its Git object id at the pinned commit.
"""

import csv
import hashlib
import io
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from dissonance.errors import DissonanceError, format_list, warn
from dissonance.io.files import write_atomically
from dissonance.progress import Progress, ignore_progress
from dissonance.scorecards.data_host import ChecksumError, DataHost, NotFoundError

CHECKSUM_DIRECTORY = Path(__file__).with_name("checksums")
MAX_RAW_FILES = 100
"""If more of a repository's files are missing, one archive request replaces a request for each."""
CHUNK_BYTES = 65_536


@dataclass(frozen=True)
class Publication:
    repository: str
    commit: str
    reference: str
    """A key of `report/references.toml`."""
    licence: str


@dataclass(frozen=True)
class PublishedFile:
    repository: str
    """As `owner/name`."""
    path: str
    size: int
    object_id: str

    def get_path(self, directory: Path) -> Path:
        return directory / self.repository / self.path


def read_checksums(dataset_name: str, repository: str) -> list[PublishedFile]:
    """Read a data set's rows of object id, size and path, which are from `git ls-tree`."""
    with (CHECKSUM_DIRECTORY / f"{dataset_name}.csv").open(encoding="utf-8", newline="") as file:
        return [
            PublishedFile(repository, path, int(size), object_id)
            for object_id, size, path in csv.reader(file)
        ]


def list_missing_files(files: Sequence[PublishedFile], directory: Path) -> list[PublishedFile]:
    """List the `files` that are absent from `directory`, or whose checksum differs."""
    return [file for file in files if not _is_intact(file, file.get_path(directory))]


def require_intact(files: Sequence[PublishedFile], directory: Path) -> None:
    paths = [file.get_path(directory) for file in list_missing_files(files, directory)]
    damaged = [path for path in paths if path.exists()]
    missing = [path for path in paths if not path.exists()]
    problems = []
    if damaged:
        problems.append(f"These files differ from the published ones: {format_list(damaged, 3)}.")
    if missing:
        problems.append(f"These files are missing: {format_list(missing, 3)}.")
    if problems:
        hint = f"Repair the copy with `dissonance scorecard --download-only --data {directory}`."
        raise DissonanceError(" ".join([*problems, hint]))


def download_missing(
    files: Sequence[PublishedFile], commits: Mapping[str, str], directory: Path, progress: Progress
) -> None:
    """Download the `files` that are absent or damaged in `directory`, after a warning."""
    pending = list_missing_files(files, directory)
    if damaged := [path for file in pending if (path := file.get_path(directory)).exists()]:
        warn(f"These files differ from the published ones, and will be replaced: {format_list(damaged, 3)}.")
    if pending:
        warn(f"Downloading {sum(file.size for file in pending) / 1e6:,.1f} MB of public data to {directory}.")
        download_files(pending, commits, directory, progress)


def download_files(
    files: Sequence[PublishedFile],
    commits: Mapping[str, str],
    directory: Path,
    progress: Progress = ignore_progress,
) -> None:
    """Write `files` below `directory`, each verified and atomically. `commits` is keyed by repository."""
    writer = _FileWriter(files, directory, progress)
    with closing(DataHost()) as host:
        for repository, pending in writer.pending.items():
            commit = commits[repository]
            if len(pending) > MAX_RAW_FILES:
                with suppress(NotFoundError):  # A mirror may serve raw files only.
                    url = host.get_archive_url(repository, commit)
                    host.stream_url(url, repository, partial(writer.extract_archive, repository))
            # .gitattributes can omit a file from an archive, or convert its line endings.
            for file in list(pending.values()):
                url = host.get_raw_url(repository, commit, file.path)
                host.stream_url(url, f"{repository}/{file.path}", partial(writer.save_response, file))


class _FileWriter:
    """Verifies and writes response bodies, and tracks the pending files and the byte count."""

    def __init__(self, files: Sequence[PublishedFile], directory: Path, progress: Progress) -> None:
        self.pending: dict[str, dict[str, PublishedFile]] = {}
        for file in files:
            self.pending.setdefault(file.repository, {})[file.path] = file
        self._directory, self._progress = directory, progress
        self._written_bytes, self._total_bytes = 0, sum(file.size for file in set(files))
        self._report_progress()

    def save_response(self, file: PublishedFile, response: httpx.Response) -> None:
        if not self._save_file(file, response.iter_bytes()):
            raise ChecksumError("the content does not match its checksum")

    def extract_archive(self, repository: str, response: httpx.Response) -> None:
        """Save the pending files in a streamed archive. Member names are never used as output paths."""
        pending = self.pending[repository]
        with tarfile.open(fileobj=_ChunkReader(response.iter_bytes()), mode="r|gz") as archive:
            for member in archive:
                file = pending.get(member.name.partition("/")[2])
                if file and member.isfile() and (content := archive.extractfile(member)):
                    self._save_file(file, iter(partial(content.read, CHUNK_BYTES), b""))
                self._report_progress()
                if not pending:
                    break

    def _save_file(self, file: PublishedFile, chunks: Iterator[bytes]) -> bool:
        """Write `chunks` if they match the checksum of `file`, and return whether they do."""
        content = bytearray()
        for chunk in chunks:
            content += chunk
            if len(content) > file.size:
                return False
            self._report_progress(len(content))
        if _compute_object_id(bytes(content)) != file.object_id:
            return False
        write_atomically(file.get_path(self._directory), bytes(content))
        del self.pending[file.repository][file.path]
        self._written_bytes += file.size
        return True

    def _report_progress(self, buffered_bytes: int = 0) -> None:
        self._progress("Downloading", self._written_bytes + buffered_bytes, self._total_bytes)


class _ChunkReader(io.RawIOBase):
    """A readable file object over an iterator of byte strings."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._remainder = chunks, b""

    def readinto(self, buffer: Any) -> int:
        chunk = self._remainder or next(self._chunks, b"")
        byte_count = min(len(buffer), len(chunk))
        buffer[:byte_count], self._remainder = chunk[:byte_count], chunk[byte_count:]
        return byte_count


def _is_intact(file: PublishedFile, path: Path) -> bool:
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    return _compute_object_id(path.read_bytes()) == file.object_id


def _compute_object_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
