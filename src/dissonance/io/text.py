"""Read text, JSON and TOML files, and normalise names."""

import gzip
import json
import math
import os
import re
import tomllib
import unicodedata
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import charset_normalizer
from pydantic import BaseModel, ConfigDict, ValidationError
from rapidfuzz import fuzz, process

from dissonance.errors import DissonanceError, format_list
from dissonance.io.files import PathLike

MAX_TEXT_MIB = 512

_UTF_8_ACCENTS = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|\xe2\x80|\xef\xbb\xbf|(?:[\xc6-\xf4][\x80-\xbf]+){2}")
"""UTF-8's accents, punctuation, byte-order mark and other scripts. Windows-1252 text has no such bytes."""

MAX_TOML_MIB = 1

_DEEP_KEY = re.compile(r"""^[ \t\[]*+(?:[\w"'-]++[ \t]*+\.[ \t]*+){64}""", re.MULTILINE)
"""The parser's memory grows with the square of a key's depth."""


def as_path(path: object) -> Path:
    """Convert `path` to a `Path`, or raise `DissonanceError`."""
    if not isinstance(path, str | os.PathLike):
        raise DissonanceError(f"Expected the path of a file or directory, not {type(path).__name__}.")
    return Path(path)


def read_bytes(path: PathLike, max_mib: int = MAX_TEXT_MIB) -> bytes:
    """Read a file, decompressing `.gz`. Reject one of over `max_mib` before loading it."""
    path = as_path(path)
    if path.exists() and not path.is_file():
        raise DissonanceError(
            f"Cannot read {path}: it is {'a directory' if path.is_dir() else 'not a file'}."
        )
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            file.seek(max_mib << 20)
            if not file.read(1):
                file.seek(0)
                return file.read()
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DissonanceError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    raise DissonanceError(f"{path} is over the limit of {max_mib} MiB for such a file.")


def decode_text(data: bytes, source: object) -> str:
    """Decode UTF-8, UTF-16 with a byte-order mark, or Windows-1252."""
    # A one-byte sample disables the library's heuristics, so it returns the first valid encoding.
    match = charset_normalizer.from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        preemptive_behaviour=False,
    ).best()
    if match is None:
        raise DissonanceError(f"{source} is not text in a known encoding. Save it as UTF-8.")
    if match.encoding == "cp1252" and _UTF_8_ACCENTS.search(data):
        raise DissonanceError(f"{source} mixes UTF-8 with another encoding. Save each of its parts as UTF-8.")
    return str(match)


def read_text(path: PathLike, max_mib: int = MAX_TEXT_MIB) -> str:
    return decode_text(read_bytes(path, max_mib), path)


def read_json(path: PathLike) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else "it is nested too deeply"
        raise DissonanceError(f"{path} is not valid JSON: {cause}.") from None


def normalize_unicode(text: str) -> str:
    """Compose accents (NFC), which macOS stores decomposed, and replace no-break spaces."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ")


def normalize_spacing(name: str) -> str:
    """Casefold `name`, and replace each run of spaces or underscores by one space."""
    return " ".join(normalize_unicode(name).replace("_", " ").casefold().split())


def normalize_name(name: str) -> str:
    """Remove case, accents, spacing and punctuation, so that "Go-Kart" equals "go_kart"."""
    letters = (c for c in unicodedata.normalize("NFKD", name) if not "\u0300" <= c <= "\u036f")
    return re.sub(r"[\s_\-‐–'’.]+", "", "".join(letters)).casefold()


def format_suggestions(name: str, choices: Iterable[str]) -> str:
    """Format the `choices` closest to `name`, with a leading space; empty if there are none."""
    matches = process.extract(
        name, list(choices), scorer=fuzz.WRatio, processor=normalize_name, limit=5, score_cutoff=50
    )
    return f" Closest: {format_list(repr(choice) for choice, _, _ in matches)}." if matches else ""


class StrictModel(BaseModel):
    """Settings in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


Schema = TypeVar("Schema", bound=BaseModel)


def validate(schema: type[Schema], values: Any, source: object) -> Schema:
    """Check values against a schema; a failure names the source and each key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, e['loc'])) or 'settings'}: {e['msg']}" for e in error.errors()]
        raise DissonanceError(f"{source}: {'; '.join(problems[:5]).rstrip('.')}.") from None


def read_toml(path: Path, schema: type[Schema]) -> Schema:
    text = read_text(path, MAX_TOML_MIB)
    too_deep = DissonanceError(f"{path} is not valid TOML: it is nested too deeply.")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        values = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise DissonanceError(f"{path} is not valid TOML: {error}.{_format_hint(text, str(error))}") from None
    return validate(schema, values, path)


def _format_hint(text: str, error: str) -> str:
    """Quote the line that `error` refers to, with its likely cause."""
    match = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(match[1]) - 1].split("\r")[0].strip() if match else ""
    hints = {
        "\\": " Write paths with / in place of \\.",
        "“”‘’": " Use straight quotes.",
        "\u00a0": " Replace the no-break space.",
    }
    hint = next((hint for marks, hint in hints.items() if set(marks) & set(line)), "")
    return f"{hint} The line is: {line[:100]}" if line else ""
