"""Split a text file, a spreadsheet or a DataFrame into rows of cells."""

import csv
import io
import math
import posixpath
import re
import string
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from typing import IO, Any
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

import numpy as np
import pandas as pd
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetVisibleEnum

from dissonance.errors import DissonanceError
from dissonance.io.columns import (
    UNCALCULATED,
    UNCALCULATED_MESSAGE,
    clean_cell,
    format_cell_text,
    raise_row_error,
)
from dissonance.io.files import PathLike
from dissonance.io.text import MAX_TEXT_MIB, as_path, decode_text, read_bytes

MAX_ROWS, MAX_COLUMNS, MAX_CELLS, MAX_LINE_MIB = 10_000_000, 16_384, 60_000_000, 8
HEADER_ROWS = 50
"""The number of leading non-empty rows in which the header is searched for."""

_NON_DATA_ROW = re.compile(r"|(```|~~~).{0,30}|[-: ]*(---|:-+:)[-: ]*|sep=.?")
"""An empty row, a Markdown fence, the rule under a Markdown header, and Excel's hint at the separator."""
_NON_DATA_PREFIX = re.compile(r"\s*($|[`~:]|-(?!\d)|sep=)")
"""A prefilter for `_NON_DATA_ROW`, applied to the first cell only."""
_ROW_END = "\x1eEND"
"""Added to each row as a last cell, since pandas pads a short row with cells that look empty."""
_OPEN_QUOTE_MESSAGE = "a quote is left open, or a line within a cell looks like another row."

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
MAX_SHEET_CELLS = 20_000_000

_ZIP, _XLS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_CORRUPTION_ERRORS = (
    CalamineError,
    BadZipFile,
    zlib.error,
    OSError,
    EOFError,
    RuntimeError,
    SyntaxError,
    KeyError,
    ValueError,
)

CellPosition = tuple[int, int]
"""A row and a column, counted from 1."""


@dataclass(frozen=True, eq=False)
class ParseCandidate:
    """One possible parse of a source: one of its sheets, or its text split at one separator."""

    source: str
    head: dict[int, list[str]]
    """The first rows that hold data, by row number."""
    split: Callable[[], pd.DataFrame]
    sheet: str = ""
    separator: str = ""
    is_unterminated: bool = False
    """Whether the text ends without a line end."""

    def read_cells(self) -> pd.DataFrame:
        """Return the data rows, indexed by row number from 1.

        A cell is text, a number that the source stored as one, or NaN past the end of its row.
        """
        cells = self.split()
        starts = [cell for cell in cells[0].unique() if pd.isna(cell) or _NON_DATA_PREFIX.match(str(cell))]
        candidate_rows = cells[cells[0].isin(starts)].fillna("")
        rows = zip(candidate_rows.index, candidate_rows.to_numpy().tolist(), strict=True)
        dropped = [number for number, row in rows if not _has_data(row)]
        return cells.drop(index=dropped) if dropped else cells


def list_parse_candidates(source: PathLike | pd.DataFrame, separators: str) -> list[ParseCandidate]:
    """Return a candidate for each sheet or separator. The format is detected from the content."""
    if isinstance(source, pd.DataFrame):
        return [_create_typed_candidate("The table", _convert_frame(source))]
    path = as_path(source)
    data = read_bytes(path)
    if not data.startswith((_ZIP, _XLS)):
        return _create_text_candidates(str(path), data, separators)
    sheets = read_sheets(str(path), data) or {"": np.array([[""]], object)}
    return [
        _create_typed_candidate(f"{path}, sheet {name!r}" if len(sheets) > 1 else str(path), cells, name)
        for name, cells in sheets.items()
    ]


def _has_data(row: Sequence[str | float]) -> bool:
    return not _NON_DATA_ROW.fullmatch("".join(map(str, row)).strip())


def _read_head(rows: Iterable[Sequence[str | float]]) -> dict[int, list[str]]:
    head = {}
    filled = ((number, row) for number, row in enumerate(rows, 1) if _has_data(row))
    with suppress(csv.Error):  # The separator may be wrong. If not, `_split_text` raises the error.
        for number, row in islice(filled, HEADER_ROWS):
            head[number] = [format_cell_text(clean_cell(cell)) for cell in row[: MAX_COLUMNS + 1]]
    return head


def _convert_frame(table: pd.DataFrame) -> np.ndarray:
    """Stack the header on the values. Non-string column names are blanked, since they resemble data."""
    named = [name for name in table.index.names if name is not None and name not in table.columns]
    table = table.reset_index(named) if named else table
    if table.columns.empty:
        return np.array([[""]], object)
    header = np.array([name if isinstance(name, str) else "" for name in table.columns], object)
    return np.vstack([header, np.where(table.notna(), table.astype(object), "")])


def _to_text_or_number(cell: Any) -> str | float:
    """Keep numbers, and convert other values, such as dates and booleans, to strings."""
    if type(cell) in (str, int, float):
        return cell
    return float(cell) if isinstance(cell, np.floating) else str(cell)


def _create_typed_candidate(source: str, values: np.ndarray, sheet: str = "") -> ParseCandidate:
    values = np.frompyfunc(_to_text_or_number, 1, 1)(values)
    cells = pd.DataFrame(values, pd.RangeIndex(1, len(values) + 1), dtype=object, copy=False)
    return ParseCandidate(source, _read_head(values), lambda: cells, sheet)


def _create_text_candidates(source: str, data: bytes, separators: str) -> list[ParseCandidate]:
    _require_short_lines(source, data)
    content = decode_text(data, source).encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in content:
        raise DissonanceError(f"{source} is damaged, or is not text in UTF-8. Save it as CSV UTF-8 or .xlsx.")
    is_unterminated = not content.endswith(b"\n")
    content += b"\n" if is_unterminated else b""
    candidates = []
    for separator in separators:
        # The csv module reads lazily, but rejects a cell of over 131,072 characters.
        lines = (line[:130_000].rstrip(" \n") for line in io.TextIOWrapper(io.BytesIO(content), "utf-8"))
        head = _read_head(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        split = partial(_split_text, source, content, separator, max(map(len, head.values()), default=1))
        candidates.append(
            ParseCandidate(source, head, split, separator=separator, is_unterminated=is_unterminated)
        )
    return candidates


def _require_short_lines(source: str, data: bytes) -> None:
    """Enforce `MAX_ROWS` and `MAX_LINE_MIB` before `data` is decoded."""
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_ROWS + HEADER_ROWS:
        raise DissonanceError(f"{source} is over the limit of {MAX_ROWS:,} rows. Split it.")
    start, limit = 0, MAX_LINE_MIB << 20
    while start + limit < len(data):
        start = max(data.rfind(b"\n", start, start + limit), data.rfind(b"\r", start, start + limit)) + 1
        if not start:
            raise DissonanceError(f"{source} has a line over the limit of {MAX_LINE_MIB} MiB.")


def _split_text(source: str, content: bytes, separator: str, width: int) -> pd.DataFrame:
    """Split `content` into cells. `width` is an initial estimate of the column count."""
    n_lines, row_end = content.count(b"\n"), f"{separator}{_ROW_END}\n"
    if width > MAX_COLUMNS:
        raise DissonanceError(f"{source} is over the limit of {MAX_COLUMNS:,} columns.")
    if n_lines * width > MAX_CELLS:
        raise DissonanceError(f"{source} is over the limit of {MAX_CELLS:,} cells. Split it.")
    first_row = separator.join(["x"] * width) + row_end  # It sets pandas's column count.
    try:
        values = pd.read_csv(
            io.BytesIO(first_row.encode() + content.replace(b"\n", row_end.encode())),
            sep=separator,
            header=None,
            dtype=object,
            na_values=[_ROW_END],
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
        ).to_numpy()[1:]
    except pd.errors.ParserError as error:
        if width_match := re.search(r"saw (\d+)", str(error)):
            return _split_text(source, content, separator, max(int(width_match[1]), width + width // 4))
        if quote_match := re.search(r"EOF inside string starting at row (\d+)", str(error)):
            raise_row_error(source, quote_match[1], _OPEN_QUOTE_MESSAGE)
        raise DissonanceError(f"Cannot read {source}: {str(error).strip()}") from None
    lengths = pd.isna(values).argmax(axis=1)
    values = np.where(np.arange(width + 1) < lengths[:, None], values, np.nan)[:, : max(lengths.max(), 1)]
    if len(values) < n_lines:  # Some cell holds a line break.
        for row, column in np.argwhere(np.frompyfunc(lambda cell: row_end in str(cell), 1, 1)(values)):
            lines = values[row, column].split(row_end)
            if any(_is_row_like(line, separator, lengths[row]) for line in lines[1:]):
                raise_row_error(source, row + 1, _OPEN_QUOTE_MESSAGE)
            values[row, column] = "\n".join(lines)
    return pd.DataFrame(values, pd.RangeIndex(1, len(values) + 1), dtype=object, copy=False)


def _is_row_like(line: str, separator: str, cell_count: int) -> bool:
    """Prose, such as a model's reply, has a space after each separator and several words between them."""
    separator_count = line.count(separator)
    is_prose = line.count(f"{separator} ") == separator_count and len(line.split()) > 3 * separator_count
    return separator_count >= cell_count - 1 and not is_prose


def read_sheets(source: str, data: bytes) -> dict[str, np.ndarray]:
    """Read each visible, non-empty sheet from A1. Unlike pandas, keep error values and merged cells."""
    try:
        uncalculated = _scan_archive(source, ZipFile(io.BytesIO(data))) if data.startswith(_ZIP) else {}
        has_merges = b"opendocument" not in data[:100]
        with CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
            names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            sheets = [book.get_sheet_by_name(name, load_merged_cells=has_merges) for name in names]
    except DissonanceError:
        raise
    except _CORRUPTION_ERRORS as error:
        raise DissonanceError(
            f"Cannot read {source}: it is damaged, has a password, or is not a spreadsheet ({error})."
        ) from None
    return {s.name: _read_sheet(s, uncalculated.get(s.name, []), has_merges) for s in sheets if s.height}


def _read_sheet(sheet: CalamineSheet, uncalculated: list[CellPosition], has_merges: bool) -> np.ndarray:
    values = np.array(sheet.to_python(skip_empty_area=False, preserve_errors=True), object)
    values = np.frompyfunc(lambda cell: cell.value if isinstance(cell, CellError) else cell, 1, 1)(values)
    cells = np.full(np.max([values.shape, *uncalculated], axis=0), "", object)
    cells[: values.shape[0], : values.shape[1]] = values
    for row, column in uncalculated:
        cells[row - 1, column - 1] = UNCALCULATED
    # The value of a vertically merged cell is copied to each of its non-empty rows.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else []:
        rows = cells[top : bottom + 1]
        if len(rows) and left < cells.shape[1]:
            rows[(rows != "").any(axis=1), left] = rows[0, left]
    return cells


def _scan_archive(source: str, archive: ZipFile) -> dict[str, list[CellPosition]]:
    """Enforce the size limits, and return each sheet's formulas that have no value.

    Calamine exposes no formulas, and allocates the whole rectangle up to a sheet's last cell.
    """
    if (
        sum(part.file_size for part in archive.infolist() if "media/" not in part.filename)
        > MAX_TEXT_MIB << 20
    ):
        raise DissonanceError(f"{source} unpacks to over the limit of {MAX_TEXT_MIB} MiB. Save it as CSV.")
    extents = list(_scan_ods(source, archive)) if "content.xml" in archive.namelist() else []
    uncalculated = {}
    if "xl/workbook.xml" in archive.namelist():
        book = ElementTree.parse(archive.open("xl/workbook.xml"))
        links = ElementTree.parse(archive.open("xl/_rels/workbook.xml.rels")).getroot()
        targets = {link.get("Id"): posixpath.join("/xl", link.attrib["Target"])[1:] for link in links}
        # XlsxWriter gives every formula the value 0, and requests a calculation on load.
        is_stale = any(e.get("fullCalcOnLoad") in ("1", "true") for e in book.iterfind("{*}calcPr"))
        for sheet in book.iterfind(".//{*}sheet"):
            if target := targets.get(next((v for key, v in sheet.items() if key.endswith("}id")), "")):
                extent, uncalculated[sheet.attrib["name"]] = _scan_worksheet(archive.open(target), is_stale)
                extents.append(extent)
    if sum(map(math.prod, extents)) > MAX_SHEET_CELLS:
        row, column = max(extents, key=math.prod)
        raise DissonanceError(
            f"{source} reaches to row {row:,} and column {column:,}, over the limit of "
            f"{MAX_SHEET_CELLS:,} cells. Delete any stray cell, or save it as CSV."
        )
    return uncalculated


def _scan_worksheet(file: IO[bytes], is_stale: bool) -> tuple[CellPosition, list[CellPosition]]:
    """Return the last non-empty row and column of an .xlsx sheet, and its formulas that have no value."""
    row = height = width = 0
    uncalculated = []
    for _, element in ElementTree.iterparse(file):
        if not element.tag.endswith("}row"):
            continue
        namespace, column, row = element.tag.removesuffix("row"), 0, int(element.get("r", row + 1))
        for cell in element:
            if address := cell.get("r"):  # Without an address, a cell follows the previous one.
                letters = address.rstrip(string.digits)
                row, column = int(address[len(letters) :]), _parse_column_letters(letters)
            else:
                column += 1
            if len(cell):
                height, width = max(height, row), max(width, column)
            if cell.find(f"{namespace}f") is not None:
                value = cell.findtext(f"{namespace}v")
                if (is_stale and value == "0") or not (value or cell.get("t") == "str"):
                    uncalculated.append((row, column))
        element.clear()
    return (height, width), uncalculated


@lru_cache(MAX_COLUMNS)
def _parse_column_letters(letters: str) -> int:
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(letters.upper()[::-1]))


def _scan_ods(source: str, archive: ZipFile) -> Iterator[CellPosition]:
    """Yield each sheet's last non-empty row and column. Rows and cells have repeat counts, not addresses."""
    row = column = height = width = 0
    for _, element in ElementTree.iterparse(archive.open("content.xml")):
        kind = element.tag.removeprefix(_ODS)
        if kind.endswith("table-cell"):
            column += int(element.get(f"{_ODS}number-columns-repeated", 1))
            if any(key.endswith("value-type") for key in element.attrib):
                width = max(width, column)
            elif element.get(f"{_ODS}formula") and not len(element):
                raise DissonanceError(f"{source}, row {row + 1}: column {column} is {UNCALCULATED_MESSAGE}.")
        elif kind == "table-row":
            row, column = row + int(element.get(f"{_ODS}number-rows-repeated", 1)), 0
            if any(key.endswith("value-type") for cell in element for key in cell.attrib):
                height = row
            element.clear()
        elif kind == "table":
            yield height, width
            row = height = width = 0
