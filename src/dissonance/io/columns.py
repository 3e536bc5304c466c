"""Column specifications, and the conversion of cells to text, numbers and flags."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NoReturn
from unicodedata import normalize

import numpy as np
import pandas as pd

from dissonance.errors import DissonanceError
from dissonance.io.text import normalize_name, normalize_unicode

CONTROL = r"[\x00-\x08\x0a-\x1f]"

_MISSING = ["", "na", "n/a", "nan", "null", "none", "<na>", "-"]
_TRUE = ["true", "t", "yes", "y", "1", "1.0", "1,0", "wahr", "vrai", "verdadero"]
_FALSE = ["false", "f", "no", "n", "0", "0.0", "0,0", "falsch", "faux", "falso", ""]
_SHEET_ERROR = r"#(N/[ABD]|NV|[¡¿]?[A-ZÄÖÜ][A-ZÄÖÜ/0. ]{1,20}[!?])"
"""As in #N/A, #REF! and #NAME?, in the languages of spreadsheets."""
_ROUNDED_ID_MESSAGE = (
    "is {!r}, a long id that a spreadsheet has rounded. Format the original's column as text"
)
_THOUSANDS_MESSAGE = "is {!r}. Leave out thousands separators, which could be decimal marks"
_CELL_START = r"(?:^|(?<=[,;\t\r\n]))"
"""Where a cell may start for a spreadsheet, whose separator depends on its language."""
_FORMULA_AHEAD = r"""(?=(?:["'\ufeff\u200b]|[^\S\t\r\n])*[-=+@－＝＋＠])"""
_FORMULA = re.compile(_CELL_START + _FORMULA_AHEAD)
_ESCAPED_FORMULA = re.compile(_CELL_START + "'" + _FORMULA_AHEAD)
UNCALCULATED = "#UNCALCULATED!"
"""The value of a formula that has no stored result. Calamine would return an empty cell."""
UNCALCULATED_MESSAGE = (
    "a formula that has no value yet. Open the file in a spreadsheet, recalculate and save it"
)
_normalize_heading = lru_cache(4096)(normalize_name)

_Reject = Callable[[pd.Series, str], None]
"""Raises if any value of the mask is true. The message may contain `{!r}` for the cell."""

_GROUPED_DIGITS = re.compile(r"[-−]?[1-9]\d{0,2}[.,]\d{3}")
_POINT_ZERO = re.compile(r"(-?(?:0|[1-9]\d*))[.,]0")
_FRACTION = re.compile(r"-?\d*[.,]\d+")


@dataclass(frozen=True)
class Column:
    """A column to read. `blank` allows empty cells, as does `required=False`.

    In text, `1.0` is the id `1`, unless the column holds other fractions or is to be kept `as_written`.
    A row that is empty in a column with `selects=True` is dropped unchecked, and counted as `skipped`.
    """

    name: str
    kind: Literal["text", "integer", "number", "flag"] = "text"
    required: bool = True
    blank: bool = False
    aliases: tuple[str, ...] = ()
    as_written: bool = False
    selects: bool = False

    @property
    def may_be_empty(self) -> bool:
        return self.blank or not self.required

    def find_indices(self, header: Sequence[str]) -> list[int]:
        """Return the indices in `header` of this column's name, or else of its first matching alias."""
        headings = [_normalize_heading(cell[:100]) for cell in header]
        for name in (self.name, *self.aliases):
            if matches := [i for i, cell in enumerate(headings) if cell == _normalize_heading(name)]:
                # jsPsych can have both trial_type and trialType.
                return [i for i in matches if header[i].casefold() == name.casefold()] or matches
        return []


def raise_row_error(source: str, row: object, problem: str) -> NoReturn:
    raise DissonanceError(f"{source}, row {row}: {problem}")


def clean_cell(cell: str | float) -> str | float:
    """Strip surrounding whitespace and the apostrophes of `escape_formulas`."""
    if not isinstance(cell, str):
        return cell
    cell = cell.strip()
    if not cell.isascii():  # Byte-order marks and zero-width spaces occur in pasted and joined text.
        cell = normalize_unicode(cell.strip("\ufeff\u200b").strip())
    return _ESCAPED_FORMULA.sub("", cell) if "'" in cell else cell


def escape_formulas(cell: object) -> str:
    """Put an apostrophe before text that a spreadsheet would evaluate."""
    if not isinstance(cell, str) or re.fullmatch(r"-[\d.]+", cell):
        return str(cell)
    return _FORMULA.sub("'", cell)


def convert_column(source: str, cells: pd.Series, column: Column) -> pd.Series:
    """Convert `cells` to `column.kind`. For speed, each distinct value is converted once."""
    codes, unique_values = pd.factorize(cells.to_numpy(), use_na_sentinel=False)
    distinct = pd.Series([*map(clean_cell, unique_values)], dtype=object)
    distinct[distinct.isna()] = ""  # In pandas 2, `fillna` would downcast numbers, with a warning.

    def reject_cells(is_invalid: pd.Series, problem: str) -> None:
        if is_invalid.any():
            index = is_invalid.idxmax()
            row = cells.index[(codes == index).argmax()]
            raise_row_error(
                source, row, f"{column.name} {problem.format(format_cell_text(distinct[index])[:60])}."
            )

    reject_cells(distinct == UNCALCULATED, f"is {UNCALCULATED_MESSAGE}")
    if not column.may_be_empty:
        reject_cells(distinct == "", "is empty")
    converter = {
        "text": _convert_text,
        "flag": _convert_flags,
        "number": _convert_numbers,
        "integer": _convert_integers,
    }[column.kind]
    return converter(distinct, column, reject_cells).take(codes).set_axis(cells.index)


def _format_cells(cells: pd.Series) -> pd.Series:
    return cells.map(format_cell_text).astype(str)


def _convert_text(cells: pd.Series, column: Column, reject_cells: _Reject) -> pd.Series:
    texts = _format_cells(cells)
    reject_cells(texts.str.contains(CONTROL), "{!r} contains a line break or a control character")
    reject_cells(texts.str.fullmatch(_SHEET_ERROR), "is {!r}, a spreadsheet's error")
    reject_cells(texts.str.fullmatch(r"\d[.,]\d{1,9}E\+1\d"), _ROUNDED_ID_MESSAGE)
    return texts if column.as_written else strip_float_suffix(texts)


def _convert_flags(cells: pd.Series, column: Column, reject_cells: _Reject) -> pd.Series:
    words = _format_cells(cells).str.lower()
    reject_cells(~words.isin(_TRUE + _FALSE), "is {!r}, not true or false")
    return words.isin(_TRUE)


def _convert_numbers(cells: pd.Series, column: Column, reject_cells: _Reject) -> pd.Series:
    numbers = parse_numbers(cells)
    others = _format_cells(cells[~np.isfinite(numbers)])
    reject_cells(others.str.fullmatch(r"-?\d{1,3}([., '’]\d{3})+([.,]\d+)?"), _THOUSANDS_MESSAGE)
    reject_cells(detect_ambiguous_thousands(cells), _THOUSANDS_MESSAGE)
    reject_cells(~others.str.lower().isin(_MISSING if column.may_be_empty else []), "is {!r}, not a number")
    return numbers


def _convert_integers(cells: pd.Series, column: Column, reject_cells: _Reject) -> pd.Series:
    numbers = _convert_numbers(cells, column, reject_cells)
    reject_cells(_format_cells(cells).str.fullmatch(r"[1-9]\d{0,2},\d{3}"), _THOUSANDS_MESSAGE)
    reject_cells(
        (numbers % 1 > 0) | (numbers.abs() >= 2**31), "is {!r}, not a whole number between −2³¹ and 2³¹"
    )
    return numbers.astype("Int64" if column.may_be_empty else "int64")


def parse_numbers(cells: pd.Series) -> pd.Series:
    """Parse `cells` as floats, with a decimal point or comma. Non-numeric text becomes NaN."""
    return pd.Series(np.fromiter(map(_parse_number, cells.tolist()), float, len(cells)), cells.index)


def format_cell_text(cell: str | float) -> str:
    """Format `cell` as a string, without the `.0` of an integral float."""
    is_integral = isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e17
    return str(int(cell) if is_integral else cell)


def detect_ambiguous_thousands(cells: pd.Series) -> pd.Series:
    """Flag text such as 1,050 or 1.050 if the other cells suggest a thousands separator.

    A cell that a spreadsheet or DataFrame stored as a number is never flagged.
    """
    is_ambiguous = pd.Series(False, cells.index)
    texts = [cell for cell in cells.tolist() if isinstance(cell, str)]
    for mark, other in (",.", ".,"):
        marked = [text for text in texts if mark in text and text != mark]
        if marked and all(map(_GROUPED_DIGITS.fullmatch, marked)):
            rest = cells[~cells.isin(marked)]
            numbers = parse_numbers(rest).where(np.isfinite).dropna()
            has_larger_value = numbers.max() > max(20, *map(_parse_number, marked))
            has_other_mark = any(other in format_cell_text(cell) for cell in rest[numbers.index])
            # A format that writes the 0 of 1.200 as a decimal would not write a bare 16.
            has_trailing_zero = any(text.endswith("0") for text in marked) and numbers.max() > 0
            if has_larger_value or has_other_mark or has_trailing_zero or (mark == "," and len(numbers)):
                is_ambiguous |= cells.isin(marked)
    return is_ambiguous


def strip_float_suffix(ids: pd.Series) -> pd.Series:
    """Convert the id `1.0` to `1`, unless other `ids` are fractions such as 1.5."""
    fractions = [text for text in ids.tolist() if _FRACTION.fullmatch(text)]
    if fractions and all(map(_POINT_ZERO.fullmatch, fractions)):
        return ids.mask(ids.isin(fractions), ids.str[:-2])
    return ids


def _parse_number(cell: str | float) -> float:
    if not isinstance(cell, str):
        return cell
    if not cell.isascii():  # Full-width digits and the minus sign, but not 10² or ½.
        cell = "".join(normalize("NFKC", c) if c >= "\uff00" else c for c in cell).replace("−", "-")
    try:
        return np.nan if "_" in cell else float(cell.replace(",", "."))
    except ValueError:
        return np.nan
