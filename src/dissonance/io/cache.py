"""A file cache. Each entry is named by a `compute_digest` of all its inputs."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import platformdirs

from dissonance.io.files import write_atomically

RETENTION_DAYS = 30
"""An entry in the user's cache expires this long after its last use."""

Value = TypeVar("Value")


@dataclass(frozen=True)
class Cache:
    """Processes may share a directory: writes are atomic, and equal names imply equal content."""

    directory: Path
    best_effort: bool = False
    """Whether a failed write is kept in this object's memory instead of raising `OSError`."""
    _unwritten: dict[str, bytes] = field(default_factory=dict, compare=False, repr=False)

    def read(self, name: str, parse: Callable[[bytes], Value]) -> Value | None:
        """Return the parsed entry `name`, or None if it is missing or corrupt."""
        path = self.directory / name
        try:
            value = parse(self._unwritten.get(name) or path.read_bytes())
        except MemoryError:
            raise
        except Exception:  # The exception type depends on `parse`.
            return None
        with suppress(OSError):  # The directory may be read-only.
            os.utime(path)
        return value

    def write(self, name: str, content: str | bytes) -> bool:
        """Store `content`, and return whether it was written to disk."""
        try:
            write_atomically(self.directory / name, content)
        except OSError:
            if not self.best_effort:
                raise
            self._unwritten[name] = content.encode() if isinstance(content, str) else content
            return False
        return True


def open_user_cache(kind: str, expires: bool = True) -> Cache:
    """Open the user's cache for `kind`. With `expires`, delete the entries unused for `RETENTION_DAYS`."""
    directory = Path(os.environ.get("DISSONANCE_CACHE") or platformdirs.user_cache_dir("dissonance"))
    directory /= f"dissonance-{kind}"  # `DISSONANCE_CACHE` may contain unrelated files.
    oldest = time.time() - RETENTION_DAYS * 24 * 3600
    for path in directory.glob("*") if expires else ():
        with suppress(OSError):  # Another process may have deleted it.
            if path.stat().st_mtime < oldest:
                path.unlink()
    return Cache(directory, best_effort=True)
