"""Find files, and write files and directories atomically."""

import errno
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dissonance.errors import DissonanceError

PathLike = str | os.PathLike[str]
MAX_FILES = 2_000_000

_RECORD = ".dissonance-files"
"""Lists the digest and name of each file written to a directory. Only these may be replaced."""
_JOURNAL = ".dissonance-journal"
"""The next record, from the moment that every new file is on the disk until each has been renamed."""
_TEMPORARY_PREFIX = ".dissonance-draft"
_WORKSPACE = ".dissonance-new"


@contextmanager
def annotate_os_errors(path: Path) -> Iterator[None]:
    """Set the file name of any `OSError` to `path`, in place of none or a temporary path."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_durably(path: Path, content: str | bytes, *, private: bool = False) -> None:
    """Write bytes, or text as UTF-8 with its own line ends, and fsync the file.

    Only its owner can read a new file that is `private`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if private:
        path.touch(0o600)
    with path.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: str | bytes, *, private: bool = False) -> None:
    """Write a file atomically, even if the process is killed or the disk fills.

    The permissions of a replaced file are kept, unless `private` is set.
    """
    temporary_path = path.parent / f".{secrets.token_hex(8)}.tmp"
    with annotate_os_errors(path):
        try:
            is_replacing = path.exists()
            write_durably(temporary_path, content, private=private or is_replacing)
            if is_replacing and not private:
                shutil.copymode(path, temporary_path)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def find_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """List the non-hidden files below `directory` that have one of the lower-case `suffixes`, sorted.

    Symbolic links are followed, unless they form a cycle.
    """
    if not directory.is_dir():
        raise DissonanceError(f"{directory} is not a directory.")

    def raise_read_error(error: OSError) -> None:
        raise DissonanceError(f"Cannot read {error.filename}: {error.strerror}.")

    paths, entry_count = [], 0
    for parent, subdirectories, names in os.walk(directory, onerror=raise_read_error, followlinks=True):
        if (entry_count := entry_count + len(subdirectories) + len(names)) > MAX_FILES:
            raise DissonanceError(f"{directory} is over the limit of {MAX_FILES:,} files and directories.")
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith((".", "__MACOSX")) and not _is_cycle(Path(parent, name), directory)
        ]
        paths += [
            Path(parent, name)
            for name in names
            if not name.startswith((".", "~$")) and name.lower().endswith(tuple(suffixes))
        ]
    return sorted(paths, key=lambda path: path.parts)  # Paths themselves sort without case on Windows.


def _is_cycle(directory: Path, root: Path) -> bool:
    ancestors = (ancestor.resolve() for ancestor in directory.parents if ancestor.is_relative_to(root))
    return directory.is_symlink() and any(
        ancestor.is_relative_to(directory.resolve()) for ancestor in ancestors
    )


def compute_digest(*parts: object) -> str:
    """A short hash of bytes and of values with a stable `repr`, for cache keys and tamper checks."""
    state = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else repr(part).encode()
        state.update(len(data).to_bytes(8) + data)
    return state.hexdigest()[:32]


def make_slug(text: str) -> str:
    """Reduce `text` to characters that are safe in a file name on any system."""
    return re.sub(r"[^\w.-]+", "_", text).strip("._")[:80] or "_"


def require_empty_directory(directory: Path) -> None:
    """Reject a `directory` that contains anything but hidden files, such as those that macOS leaves."""
    if directory.exists() and (not directory.is_dir() or any(directory.glob("[!.]*"))):
        raise DissonanceError(f"{directory} already exists and is not empty. Choose another directory.")


@contextmanager
def create_directory_atomically(directory: Path, last: str) -> Iterator[Path]:
    """Yield a temporary directory, then rename it to `directory`. The entry `last` is moved last."""
    require_empty_directory(directory)
    # An empty directory may be a mount point or a working directory, so it is filled, not replaced.
    with _create_workspace(
        directory if directory.exists() else directory.parent, directory
    ) as temporary_path:
        yield temporary_path
        require_empty_directory(directory)
        if not directory.exists():
            temporary_path.rename(directory)
            return
        with _lock_directory(directory):
            require_empty_directory(directory)
            for entry in sorted(temporary_path.iterdir(), key=lambda entry: entry.name == last):
                entry.rename(directory / entry.name)


@contextmanager
def _create_workspace(parent: Path, reported_path: Path) -> Iterator[Path]:
    """Yield an empty, private directory. First remove those that killed processes left in `parent`."""
    for temporary_path in parent.glob(f"{_WORKSPACE}-*/draft"):
        with suppress(OSError):  # It is in use, or another account's.
            with _lock_directory(temporary_path.parent, blocking=False):
                shutil.rmtree(temporary_path)
            shutil.rmtree(temporary_path.parent)
    workspace = parent / f"{_WORKSPACE}-{secrets.token_hex(4)}"
    try:
        with ExitStack() as stack:
            with annotate_os_errors(reported_path):
                workspace.mkdir(0o700, parents=True)
                stack.enter_context(_lock_directory(workspace))
                (workspace / "draft").mkdir()
            yield workspace / "draft"
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def replace_outputs(
    directory: Path,
    kind: str,
    files: Iterable[tuple[str, str | bytes]],
    *,
    private: bool = False,
    producer: str = "",
) -> list[Path]:
    """Replace all that the last call of this `kind` wrote in `directory`, in one transaction.

    Nothing changes until every file is on the disk. From then on the transaction is completed: at once after
    Ctrl-C, or by `recover_outputs` after a kill. Old and new files are never visible together. The outputs of
    another `producer` are not replaced. Only their owner can read `private` files. Returns the new paths.
    """
    if directory.is_file():
        raise DissonanceError(f"{directory} is a file, not a directory.")
    with annotate_os_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    record = directory / f"{_RECORD}-{kind}"
    with _lock_directory(directory):
        _complete_transaction(directory)
        previous, digests = _list_unmodified(record), dict[str, str]()
        try:
            for index, (name, content) in enumerate(files):
                temporary_path = directory / f"{_TEMPORARY_PREFIX}-{index}"
                with annotate_os_errors(directory / name):
                    write_durably(temporary_path, content, private=private)
                digests[name] = compute_file_digest(temporary_path)
            if producer and not _is_same_producer(record, producer, previous, digests.keys()):
                raise DissonanceError(
                    f"{directory} contains another command's {kind}, which would be lost. Delete it, or "
                    "write to another directory (--out)."
                )
            for name in digests:
                if name not in previous and (directory / name).exists():
                    raise DissonanceError(
                        f"{directory / name} is not an unmodified file of a previous {kind}, and would be "
                        "overwritten. Move it, or write to another directory."
                    )
            for parent in {(directory / name).parent for name in (*previous, *digests)}:
                parent.mkdir(parents=True, exist_ok=True)
                if not os.access(parent, os.W_OK):
                    raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(parent))
            lines = _format_record(digests.items(), producer)
            write_atomically(directory / f"{_JOURNAL}-{kind}", lines, private=private)
            _complete_transaction(directory)
        except BaseException:
            _complete_transaction(directory)
            raise
    return [directory / name for name in digests]


def recover_outputs(directory: Path) -> None:
    """Complete a `replace_outputs` that was killed after its commit point."""
    if any(directory.glob(f"{_JOURNAL}-*")):
        discard_temporary_files(directory)


def discard_temporary_files(directory: Path) -> None:
    """Wait for any running `replace_outputs`, then clean up the temporary files of a killed one."""
    if directory.is_dir():
        with _lock_directory(directory):
            _complete_transaction(directory)


def _complete_transaction(directory: Path) -> None:
    """Apply a committed transaction, and delete the temporary files of any other. This is idempotent."""
    for journal in directory.glob(f"{_JOURNAL}-*"):
        record = journal.with_name(journal.name.replace(_JOURNAL, _RECORD))
        names = [name for name, _ in _read_record(journal)]
        temporary_paths = {
            name: directory / f"{_TEMPORARY_PREFIX}-{index}" for index, name in enumerate(names)
        }
        pending = {name: path for name, path in temporary_paths.items() if path.exists()}
        previous = _list_unmodified(record)
        # The last file, a report's page, is deleted first and renamed last. The first file is never absent.
        for name in reversed(previous):
            if name not in temporary_paths or (name in pending and name != names[0]):
                (directory / name).unlink()
        for name, path in pending.items():
            if name in previous or not (directory / name).exists():
                with annotate_os_errors(directory / name):
                    path.replace(directory / name)
        journal.replace(record)
    for path in directory.glob(f"{_TEMPORARY_PREFIX}-*"):
        path.unlink()


def merge_records(directory: Path, kind: str, other_kind: str, subdirectories: Iterable[str]) -> None:
    """Move the files of `other_kind`, and those of `kind` in `subdirectories`, into `directory`'s record."""
    record, other = (directory / f"{_RECORD}-{name}" for name in (kind, other_kind))
    if not other.exists():
        return
    with _lock_directory(directory):
        sources = [*(directory / name / record.name for name in subdirectories), other]
        entries = [
            ((source.parent / name).relative_to(directory).as_posix(), digest)
            for source in (*sources, record)
            for name, digest in _read_record(source)
        ]
        write_atomically(record, _format_record(entries, ""))
        for source in sources:
            source.unlink(missing_ok=True)


def is_output(file: Path, kind: str) -> bool:
    """Whether `replace_outputs` wrote a file of this name, into its directory or the one above."""
    return any(
        file.relative_to(directory).as_posix() in dict(_read_record(directory / f"{_RECORD}-{kind}"))
        for directory in file.parents[:2]
    )


def _is_same_producer(record: Path, producer: str, previous: list[str], names: Iterable[str]) -> bool:
    """If `record` names no producer, compare the names of its tables, which differ between commands."""
    if not previous:
        return True
    if (header := record.read_text(encoding="utf-8").partition("\n")[0]).startswith("#"):
        return header == f"#{producer}"
    tables = {name for name in previous if name.endswith(".csv")}
    return not tables or not tables.isdisjoint(names)


def _format_record(entries: Iterable[tuple[str, str]], producer: str) -> str:
    return (f"#{producer}\n" if producer else "") + "".join(f"{digest} {name}\n" for name, digest in entries)


def _read_record(record: Path) -> list[tuple[str, str]]:
    """Names and digests, in the order that the files were written."""
    lines = record.read_text(encoding="utf-8").split("\n") if record.exists() else []
    entries = ((name, digest) for digest, _, name in (line.partition(" ") for line in lines) if name)
    return [
        (name, digest) for name, digest in entries if not Path(name).anchor and ".." not in Path(name).parts
    ]


def _list_unmodified(record: Path) -> list[str]:
    """The names in `record` whose files still have the recorded digest."""
    directory, entries = record.parent.resolve(), _read_record(record)
    paths = {name: path for name, _ in entries if directory in (path := (directory / name).resolve()).parents}
    digests = {name: compute_file_digest(path) for name, path in paths.items() if path.is_file()}
    return list(dict.fromkeys(name for name, digest in entries if digests.get(name) == digest))


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _lock_directory(directory: Path, *, blocking: bool = True) -> Iterator[None]:
    from filelock import FileLock  # It imports asyncio, which `status` can do without.

    with FileLock(directory / ".dissonance-lock", blocking=blocking):
        yield
