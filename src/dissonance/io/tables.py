"""Read and write tables."""

import csv
import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from dissonance.errors import DissonanceError, format_list
from dissonance.io.columns import (
    UNCALCULATED,
    UNCALCULATED_MESSAGE,
    Column,
    clean_cell,
    convert_column,
    escape_formulas,
    format_cell_text,
    raise_row_error,
)
from dissonance.io.files import PathLike, write_atomically
from dissonance.io.rows import SPREADSHEET_SUFFIXES, ParseCandidate, list_parse_candidates

TABLE_SUFFIXES = (".csv", ".tsv", *SPREADSHEET_SUFFIXES)

_SEPARATORS = "\t;|, "
_DECIMAL_COMMA = re.compile(r"[-−+]?\d+,\d+([eE][-+]?\d+)?")
_NAME_AND_DECIMAL = re.compile(r"[^\W\d][^\t;|,]* -?\d+,\d+")
"""As in `group 1,5`, which is also `group 1` and `5`."""

Columns = Sequence[Column]

_CHUNK_ROWS = 1 << 17
_SEPARATOR_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".txt": ",", "": ","}


class MissingHeaderError(DissonanceError):
    """A table lacks a required column."""


class InputTable(pd.DataFrame):
    """Input rows, indexed by row number. Selections keep `source` and `skipped`."""

    source: str = "The table"
    """The file and sheet, for messages."""
    skipped: int = 0
    """The number of rows dropped for an empty cell in a column with `selects=True`."""

    _metadata: ClassVar[list[str]] = ["source", "skipped"]

    @property
    def _constructor(self) -> type["InputTable"]:
        return InputTable

    @classmethod
    def from_frame(cls, rows: pd.DataFrame, source: str, skipped: int = 0) -> "InputTable":
        table = cls(rows)
        table.source, table.skipped = source, skipped
        return table


def read_table(source: PathLike | pd.DataFrame, columns: Columns) -> InputTable:
    """Read the given columns from a text table, a spreadsheet or a DataFrame.

    Text stays text (`007`, `NA`). Optional columns that the source lacks are left out.
    """
    return read_any_table(source, {"table": columns})[1]


def read_any_table(source: PathLike | pd.DataFrame, layouts: Mapping[str, Columns]) -> tuple[str, InputTable]:
    """Return the name of the first of `layouts` that `source` matches, and the table."""
    candidates = list_parse_candidates(source, _SEPARATORS)
    for kind, columns in layouts.items():
        if headers := {
            candidate: row for candidate in candidates if (row := _find_header(candidate, columns))
        }:
            candidate = (
                _select_only_sheet(source, list(headers)) if candidates[0].sheet else next(iter(headers))
            )
            return kind, _read_columns(candidate, headers[candidate], columns)
    name = "The table" if isinstance(source, pd.DataFrame) else source
    rows = [row for candidate in candidates for row in candidate.head.values()]
    if not rows:
        candidates[0].read_cells()  # A first row that cannot be split raises its own error.
        raise MissingHeaderError(f"{name} is empty.")

    def score_header(row: list[str]) -> tuple[int, bool]:
        return max(sum(bool(c.find_indices(row)) for c in cs) for cs in layouts.values()), len(row) > 1

    required_columns = " or ".join(
        f"({format_list(c.name for c in cs if c.required)})" for cs in layouts.values()
    )
    nearest_row = format_list(repr(cell[:30]) for cell in max(rows, key=score_header))
    raise MissingHeaderError(
        f"{name} needs a header with the columns {required_columns}. The nearest row has {nearest_row}."
    )


def read_grid(
    source: PathLike | pd.DataFrame, separators: str = _SEPARATORS, *, keep_numbers: bool = False
) -> InputTable:
    """Read every cell as text, without a header, into columns numbered from 0.

    With `keep_numbers`, a number that a spreadsheet or DataFrame stored stays a number.
    """
    candidate = _select_most_regular(source, list_parse_candidates(source, separators))
    cells = candidate.read_cells()
    codes, distinct = pd.factorize(cells.to_numpy().ravel())
    distinct = [clean_cell(cell) if keep_numbers else format_cell_text(clean_cell(cell)) for cell in distinct]
    values = np.array([*distinct, ""], object)[codes].reshape(cells.shape)  # NaN has the code -1.
    grid = InputTable.from_frame(
        pd.DataFrame(values, cells.index, dtype=object, copy=False), candidate.source
    )
    if UNCALCULATED in distinct:
        reject_invalid_rows(grid, grid.eq(UNCALCULATED).any(axis=1), f"a cell is {UNCALCULATED_MESSAGE}.")
    return grid


def read_lines(path: PathLike) -> pd.Series:
    """Read one entry per row, indexed by row number. A spreadsheet row's cells are joined by tabs."""
    grid = read_grid(path, "\t")
    return pd.Series(["\t".join(filter(None, row)) for row in grid.to_numpy().tolist()], grid.index, str)


def reject_invalid_rows(table: pd.DataFrame, is_invalid: pd.Series, problem: str) -> None:
    """Raise for the first row where `is_invalid` is true. `problem` may contain `{column}` fields."""
    if is_invalid.any():
        index = int(is_invalid.to_numpy(dtype=bool, na_value=False).argmax())
        cells = {str(key): column.iloc[[index]].tolist()[0] for key, column in table.items()}
        short = {key: cell[:200] if isinstance(cell, str) else cell for key, cell in cells.items()}
        source = table.source if isinstance(table, InputTable) else InputTable.source
        raise_row_error(source, table.index[index], problem.format(**short))


def _find_header(candidate: ParseCandidate, columns: Columns) -> int | None:
    """Return the number of the first row that names every required column."""
    required, rows = [column for column in columns if column.required], candidate.head
    if len(required) == 1:  # A single column name could also match a data cell.
        rows = {n: row for n, row in rows.items() if n - 1 not in rows and candidate.separator != " "}
    return next((number for number, row in rows.items() if all(c.find_indices(row) for c in required)), None)


def _select_only_sheet(source: object, candidates: Sequence[ParseCandidate]) -> ParseCandidate:
    """Return the only sheet with data. Raise if there are several, since rows would be lost."""
    filled = [candidate for candidate in candidates if len(candidate.head) > 1]
    if len(filled) > 1:
        sheets = format_list(repr(candidate.sheet) for candidate in filled)
        raise DissonanceError(
            f"{source} has such a table on several sheets: {sheets}. "
            "Put the rows on one sheet, or each sheet in a file of its own."
        )
    return (filled or candidates)[0]


def _read_columns(candidate: ParseCandidate, header_row: int, columns: Columns) -> InputTable:
    header = _get_header(candidate, header_row)
    indices = {}
    for column in columns:
        matches = column.find_indices(header)
        if len(matches) > 1:
            raise_row_error(
                candidate.source, header_row, f"there are {len(matches)} columns named {column.name!r}."
            )
        if matches:
            indices[column] = matches[0]
    cells = candidate.read_cells().loc[header_row + 1 :]
    # Qualtrics has three header rows.
    if candidate.head.get(header_row + 2, [""])[0].startswith('{"ImportId"'):
        cells = cells.loc[header_row + 3 :]
    cells = cells.drop(
        index=_find_repeated_headers(cells, {index: header[index] for index in indices.values()})
    )
    selecting = [index for column, index in indices.items() if column.selects]
    skipped = pd.Series(~_is_filled(cells[selecting]).all(axis=1), cells.index)
    if candidate.separator:
        required_width = 1 + max(index for column, index in indices.items() if column.required)
        _reject_misaligned_rows(
            candidate, InputTable.from_frame(cells, candidate.source), header, required_width, skipped
        )
    cells = cells[~skipped] if skipped.any() else cells
    converted = {
        column.name: convert_column(candidate.source, cells[index], column)
        for column, index in indices.items()
    }
    return InputTable.from_frame(pd.DataFrame(converted, copy=False), candidate.source, int(skipped.sum()))


def _get_header(candidate: ParseCandidate, header_row: int) -> list[str]:
    """R's `write.table` numbers the rows, and gives that column no heading."""
    names = candidate.head[header_row]
    below = [row for number, row in candidate.head.items() if number > header_row]
    numbered = (len(row) == len(names) + 1 and row[0] == str(n) and row[-1] for n, row in enumerate(below, 1))
    return ["", *names] if candidate.separator in (" ", "\t") and len(below) > 1 and all(numbered) else names


def _find_repeated_headers(cells: pd.DataFrame, names: Mapping[int, str]) -> pd.Index:
    """Find the rows that repeat the header, as in concatenated files."""
    for index, name in names.items():
        same = [
            c for c in cells[index].unique() if str(clean_cell(c)).strip('"').casefold() == name.casefold()
        ]
        cells = cells[cells[index].isin(same)]
    return cells.index


def _is_filled(cells: pd.DataFrame) -> np.ndarray:
    codes, distinct = pd.factorize(cells.to_numpy().ravel())
    return np.array([*(clean_cell(cell) != "" for cell in distinct), False])[codes].reshape(cells.shape)


def _reject_misaligned_rows(
    candidate: ParseCandidate, cells: InputTable, header: list[str], required_width: int, skipped: pd.Series
) -> None:
    """Reject text rows whose cells may be misaligned with `header`.

    An empty cell is a value, such as "never recognised", so a missing or extra cell must not be read as one.
    """
    width, lengths = len(header), cells.notna().sum(axis=1)
    is_too_long, is_ragged = lengths > width, (lengths != width).any()
    if is_too_long.any():
        # Where the last cell may be empty, a row with an empty one too many may have a cell split in two.
        last_filled = _is_filled(cells[[width - 1]])[:, 0]
        split = is_too_long & last_filled & ((lengths == width) & ~last_filled).any()
        problem = "more cells than the header has. Put quotes around text with a separator in it."
        reject_invalid_rows(cells, split | _is_filled(cells.iloc[:, width:]).any(axis=1), problem)
    # Spaces cannot mark an empty cell, so there a short row may lack any of its cells.
    short = lengths < (width if candidate.separator == " " else required_width)
    if candidate.is_unterminated and len(lengths) > 1:
        short.iloc[-1] |= lengths.iloc[-1] < min(lengths.iloc[:-1].min(), width)
    problem = "fewer cells than the header has. The file may be truncated. An empty cell needs its separator."
    reject_invalid_rows(cells, short & ~skipped, problem)
    # Extra tabs for visual alignment leave rows of unequal length, or gaps in the header.
    if candidate.separator == "\t" and (is_ragged or "\t\t" in "\t".join(header).strip("\t")):
        filled = _is_filled(cells)
        unnamed = np.array([not name for name in header] + [False] * (cells.shape[1] - width))
        is_before_value = ~filled[:, :-1] & filled[:, 1:] & ~unnamed[:-1]
        is_after_value = ~filled[:, 1:] & filled[:, :-1] & unnamed[:-1]
        gaps = pd.Series((is_before_value | is_after_value).any(axis=1), cells.index)
        problem = (
            "an empty cell could be a stray tab. Put one tab between cells, and as many cells in every row."
        )
        reject_invalid_rows(cells, gaps & ~skipped, problem)


def _select_most_regular(source: object, candidates: Sequence[ParseCandidate]) -> ParseCandidate:
    """Return the sheet or separator with the highest `_score_regularity`."""
    scores = [_score_regularity(candidate) for candidate in candidates]
    close_candidates = [
        candidate for candidate, score in zip(candidates, scores, strict=True) if 2 * score > max(scores)
    ]
    if candidates[0].sheet:
        return _select_only_sheet(source, close_candidates or candidates)
    # A title row can change the scores, so prefer a separator that is rare in prose if its score is close.
    rare = (candidate for candidate in close_candidates if candidate.separator not in ", ")
    return next(rare, candidates[int(np.argmax(scores))])


def _score_regularity(candidate: ParseCandidate) -> int:
    """Count the leading rows that `candidate` splits into the same number of cells."""
    rows = [row for row in candidate.head.values() if sum(map(bool, row)) > 1]
    if candidate.separator == " ":
        rows = [row for row in rows if not row[0].endswith(",")]
    if candidate.separator == "," and _has_decimal_commas(candidate):
        return 0
    return max(Counter(map(len, rows)).values(), default=0)


def _has_decimal_commas(candidate: ParseCandidate) -> bool:
    """Whether the commas are decimal marks, in one column or in columns with spaces between them."""
    lines = {number: ",".join(row) for number, row in candidate.head.items()}
    first = next((number for number, line in lines.items() if re.search(r"\d,", line)), None)
    if first is None:
        return False
    above = next((lines[number] for number in reversed(lines) if number < first), "")
    rows = [line.split() for number, line in lines.items() if number >= first and line]
    if "," in above or not all(_DECIMAL_COMMA.fullmatch(w) for row in rows for w in row if "," in w):
        return False
    if not above and all(_NAME_AND_DECIMAL.fullmatch(line) for line in lines.values()):
        raise_row_error(
            candidate.source, first, "the comma could be a separator or a decimal mark. Add a header."
        )
    spaced = any(len(row) > 1 for row in rows)
    return spaced or first - 1 in lines or any("," not in row[0] for row in rows)


def format_csv(table: pd.DataFrame) -> str:
    """Format `table` as CSV without its index, with formulas escaped."""
    return _encode_table(table, ",").decode()


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write `table` as CSV, or as TSV if `path` ends in .tsv."""
    if path.suffix.lower() not in _SEPARATOR_BY_SUFFIX:
        raise DissonanceError(f"Cannot write {path}. End its name with .csv or .tsv; spreadsheets open both.")
    write_atomically(path, _encode_table(table, _SEPARATOR_BY_SUFFIX[path.suffix.lower()]))


def _encode_table(table: pd.DataFrame, separator: str) -> bytes:
    text = io.TextIOWrapper(content := io.BytesIO(), "utf-8", newline="")
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerow(map(escape_formulas, table.columns))
    for start in range(0, len(table), _CHUNK_ROWS):
        columns = (_format_column(column) for _, column in table.iloc[start : start + _CHUNK_ROWS].items())
        writer.writerows(zip(*columns, strict=True))
    text.flush()
    return content.getvalue()


def _format_column(column: pd.Series) -> list[str]:
    """Each distinct value is formatted once, which on long tables is several times faster than `to_csv`."""
    codes, distinct = pd.factorize(column)
    return np.array([*map(escape_formulas, distinct.to_numpy()), ""], object)[codes].tolist()
