"""Read cause-effect pairs: ChaLearn's files, Tübingen's directory, and tables of two columns."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from dissonance.errors import DissonanceError, format_list
from dissonance.io.columns import (
    CONTROL,
    detect_ambiguous_thousands,
    format_cell_text,
    parse_numbers,
    raise_row_error,
    strip_float_suffix,
)
from dissonance.io.files import PathLike, find_files
from dissonance.io.photos import ImageNames, describe_unread_files
from dissonance.io.rows import HEADER_ROWS
from dissonance.io.tables import (
    TABLE_SUFFIXES,
    Column,
    InputTable,
    read_grid,
    read_table,
    reject_invalid_rows,
)
from dissonance.io.text import as_path, normalize_name, normalize_unicode
from dissonance.lenses.causality.measures import LABEL_NAMES, MIN_POINTS, Pair

_CHALEARN = (Column("SampleID", aliases=("id", "pair")), Column("A"), Column("B"))
_INFO = (_CHALEARN[0], Column("A type", blank=True), Column("B type", blank=True))
_LABEL_IDS = Column("id", aliases=("SampleID", "pair", "file", "filename", "name"))
_LABELS_BY_NAME = {normalize_name(name): label for label, name in LABEL_NAMES.items()}
_LABELS_BY_NAME |= {"forward": 1, "backward": -1, "neither": 0}
_IS_CATEGORICAL = {"categorical": True} | dict.fromkeys(["numerical", "numeric", "binary", ""], False)
_COMPANION_KINDS = ("target", "publicinfo", "privateinfo")
_SUFFIXES = (*TABLE_SUFFIXES, ".txt", ".gz")
_LABELS_BY_DETAIL = {1: 1, 2: -1, 3: 0, 4: 0}
"""ChaLearn's finer classes: 3 is a common cause and 4 is independence."""
MAX_CATEGORIES = 100

_MISSING_CATEGORIES = ["", "na", "n/a", "#n/a", "nan", "null", "?"]
_MISSING_NUMBERS = [*_MISSING_CATEGORIES, "none", "-", "."]
_AMBIGUOUS_HEADER_MESSAGE = (
    "this could be a header or an observation. Add a header with the column names A and B."
)
_FORMATTED_NUMBER = r"[-+−]?[$€£¥]? ?\d[\d.,:/'’ ]*[%$€£]?"
"""Quantities such as 5%, $3, 1,000.50, 9:30 and 1/2/2024, which must not be read as categories."""


def read_pairs(
    source: PathLike | pd.DataFrame, labels: PathLike | pd.DataFrame | None = None
) -> tuple[list[Pair], list[str]]:
    """Read the pairs in `source`, and notices of skipped inputs. `labels` overrides their labels."""
    notices: list[str] = []
    path = None if isinstance(source, pd.DataFrame) else as_path(source)
    if path is None or not path.is_dir():
        pairs = _parse_table(_read_observations(source), path, use_companion_labels=labels is None)
    elif meta := _find_table(path, "pairmeta"):
        pairs, notices = _read_tuebingen(meta)
    else:
        labels_path = (
            None if labels is None or isinstance(labels, pd.DataFrame) else as_path(labels).resolve()
        )
        if unread := describe_unread_files(find_files(path, [""]), (*_SUFFIXES, ".safetensors"), path):
            notices.append(unread)
        files = [file for file in _list_tables(path) if file.resolve() != labels_path]
        pairs = [
            p
            for file in files
            for p in _parse_table(_read_observations(file), file, use_companion_labels=labels is None)
        ]
    if not pairs:
        raise DissonanceError(f"There are no pairs in {path or 'the table'}.")
    ids = pd.Index([pair.id for pair in pairs])
    if ids.has_duplicates:
        duplicates = format_list(ids[ids.duplicated()].unique())
        raise DissonanceError(f"{path or 'The table'} has several pairs named {duplicates}.")
    return (pairs if labels is None else _apply_labels(pairs, labels)), notices


def is_predictions_file(path: Path) -> bool:
    """Whether a file is one that `causality predict` wrote."""
    with path.open("rb") as file:
        return bool(re.match(rb"id[,\t]label[,\t]p_forward", file.read(64)))


def _read_observations(source: PathLike | pd.DataFrame) -> InputTable:
    """Read `source` as a grid. A DataFrame's numeric column names are prefixed, to mark them as headers."""
    if isinstance(source, pd.DataFrame):
        numeric = [name for name in source.columns if re.fullmatch(r"[-\d.,]+", str(name))]
        source = source.rename(columns={name: f"column {name}" for name in numeric})
    return read_grid(source, keep_numbers=True)


def _list_tables(directory: Path) -> list[Path]:
    """List the tables in `directory`, without predictions, companion files and descriptions."""
    files = [file for file in find_files(directory, _SUFFIXES) if not is_predictions_file(file)]
    companions = {(f.parent, _get_companion_stem(f, kind)) for f in files for kind in _COMPANION_KINDS}
    pair_files = (f for f in files if (f.parent, _get_stem(f).lower()) not in companions)
    return [file for file in pair_files if not _get_stem(file).lower().endswith(("_des", "readme"))]


def _get_stem(path: Path) -> str:
    return normalize_unicode(Path(path.name.removesuffix(".gz")).stem)


def _find_table(directory: Path, stem: str | None) -> Path | None:
    """Find the table named `stem` in `directory`, in any format and letter case."""
    files = sorted(directory.iterdir()) if stem else []
    return next((f for f in files if f.suffix.lower() in _SUFFIXES and _get_stem(f).lower() == stem), None)


def _get_companion_stem(path: Path, kind: str) -> str | None:
    """ChaLearn keeps `train_target.csv` beside `train_pairs.csv`."""
    before, separator, after = _get_stem(path).lower().rpartition("pairs")
    return before + kind + after if separator else None


def _find_companion(path: Path | None, kind: str) -> Path | None:
    return _find_table(path.parent, _get_companion_stem(path, kind)) if path else None


def _parse_table(grid: InputTable, path: Path | None, *, use_companion_labels: bool) -> list[Pair]:
    grid, name = align_header(grid), _get_stem(path) if path else "pair"
    for number, row in grid.head(HEADER_ROWS).iterrows():
        ids, a, b = (column.find_indices([*map(format_cell_text, row.iloc[:1000])]) for column in _CHALEARN)
        # A row of categories can hold an A and a B too, but then they recur beside other values.
        if a and b and (ids or len(grid[grid[a[0]] == row[a[0]]].drop_duplicates()) == 1):
            body = grid.loc[number:].iloc[1:]
            body = body[(body != row).any(axis=1)]
            has_extra_cells = (body.loc[:, row[row != ""].index[-1] + 1 :] != "").any(axis=1)
            reject_invalid_rows(
                body,
                has_extra_cells,
                "more cells than the header has. Put quotes around any number with a decimal comma.",
            )
            values = body[a[0]].astype(str)
            is_value_list = values.str.contains(r"\d\s+\S*\d") & ~values.str.contains(":")  # Not times.
            if not ids or (len(body) and not is_value_list.any()):
                if ids:
                    _require_one_pair(body[[ids[0]]].map(format_cell_text).set_axis(["id"], axis=1))
                return [parse_pair(name, grid.loc[number:, [a[0], b[0]]])]
            table = body[[ids[0], a[0], b[0]]].map(format_cell_text).set_axis(["id", "a", "b"], axis=1)
            pairs = _parse_chalearn(table, _find_companion(path, "publicinfo"))
            target = _find_companion(path, "target")
            return _apply_labels(pairs, target) if target and use_companion_labels and pairs else pairs
    return [parse_pair(name, grid)]


def _require_one_pair(table: pd.DataFrame) -> None:
    """Reject repeated ids, which may denote several pairs. Unique ids are row numbers."""
    if (ids := table["id"].mask(table["id"] == "")).nunique() > 1:
        reject_invalid_rows(
            table,
            ids.duplicated() & ids.notna(),
            "the id {id!r} recurs. For one pair, remove the ids. For several, give each a file, "
            "or one row with spaces between its values.",
        )


def _parse_chalearn(table: InputTable, info: Path | None) -> list[Pair]:
    reject_invalid_rows(table, table["id"] == "", "the pair has no id.")
    reject_invalid_rows(
        table, table["id"].str.contains(CONTROL), "{id!r} contains a line break or a control character."
    )
    table["id"] = strip_float_suffix(table["id"])
    categorical = {} if info is None else _read_variable_types(info)
    pairs = []
    for number, name, *cells in table.itertuples():
        location = f"{table.source}, row {number}"
        a, b = (parse_cell_values(cell, location) for cell in cells)
        if len(a) != len(b):
            raise DissonanceError(f"{location}: {name!r} has {len(a)} values of A but {len(b)} of B.")
        pairs.append(Pair(name, a, b, categorical=categorical.get(name, (False, False))))
    return pairs


def _read_variable_types(info: Path) -> dict[str, tuple[bool, bool]]:
    table = read_table(info, _INFO)
    flags = {side: table[side].map(normalize_name).map(_IS_CATEGORICAL) for side in ("A type", "B type")}
    for side, is_categorical in flags.items():
        reject_invalid_rows(
            table, is_categorical.isna(), f"{side} is {{{side}!r}}, not Numerical, Categorical or Binary."
        )
    return dict(zip(table["SampleID"], zip(*flags.values(), strict=True), strict=True))


def _apply_labels(pairs: list[Pair], source: PathLike | pd.DataFrame) -> list[Pair]:
    """Label `pairs` from a table of id and label, with or without a header. `Details` takes precedence."""
    grid = read_grid(source)
    names, path = {pair.id for pair in pairs}, grid.source
    id_index = ImageNames({name: name for name in names})

    def resolve_id(cell: str) -> str:
        """Match `cell` to an id, ignoring case, an extension, a trailing `.0` and leading zeros."""
        matches = id_index.find(cell) or id_index.find(Path(cell).stem)
        return matches[0] if len(matches) == 1 else cell

    ids = grid.map(cache(resolve_id))
    matches = ids.isin(names).sum()
    if grid.shape[1] < 2 or not matches.any():
        raise DissonanceError(f"{path} needs a column of ids, such as {pairs[0].id!r}, and one of labels.")
    headers = grid.iloc[: ids.isin(names).any(axis=1).argmax()].map(normalize_name)

    def find_column(*starts: str) -> int | None:
        return next((i for i in grid if headers[i].str.startswith(starts).any() and i != key), None)

    # Row numbers and labels can match ids, so a column name takes precedence over the match count.
    id_columns = [
        i for row in headers.to_numpy().tolist() for i in _LABEL_IDS.find_indices(row) if matches[i]
    ]
    key = id_columns[-1] if id_columns else matches.idxmax()
    is_matched = ids[key].isin(names)
    details, label_column = find_column("details"), find_column("target", "label", "truth")
    if details is not None and not parse_numbers(grid[details][is_matched]).count():
        details = None
    filled = [i for i in grid if i != key and (grid[i][is_matched] != "").any()]
    if details is None and label_column is None and len(filled) != 1:
        raise DissonanceError(f"Cannot tell which column of {path} has the labels. Name that column 'label'.")
    selected_column = next(i for i in (details, label_column, *filled) if i is not None)
    table = pd.DataFrame({"id": ids[key], "text": grid[selected_column]})[
        is_matched & (grid[selected_column] != "")
    ]
    table = InputTable.from_frame(table, path)
    codes = _LABELS_BY_DETAIL if details is not None else {label: label for label in LABEL_NAMES}
    table["label"] = (
        parse_numbers(table["text"]).map(codes).fillna(table["text"].map(normalize_name).map(_LABELS_BY_NAME))
    )
    reject_invalid_rows(
        table, table["label"].isna(), f"the label is {{text!r}}, not one of {format_list(codes)}."
    )
    table = table.drop_duplicates(["id", "label"])
    reject_invalid_rows(table, table.duplicated("id"), "{id!r} already has another label.")
    labels = {name: int(label) for name, label in zip(table["id"], table["label"], strict=True)}
    return [replace(pair, label=labels.get(pair.id)) for pair in pairs]


def _read_tuebingen(description: Path) -> tuple[list[Pair], list[str]]:
    """Read `pairmeta.txt`: pair number, first and last column of the cause and of the effect, and weight."""
    meta, directory = read_grid(description), description.parent
    if meta.empty:
        return [], []
    numbers = meta.reindex(columns=range(6), fill_value="").apply(parse_numbers)
    is_data_row = (numbers.count(axis=1) > 3).cummax()
    if is_data_row.any():
        meta, numbers = meta[is_data_row], numbers[is_data_row]
    is_invalid = ~np.isfinite(numbers).all(axis=1) | (numbers < 0).any(axis=1) | (numbers[1] == numbers[3])
    is_invalid |= (numbers.iloc[:, :5] % 1 > 0).any(axis=1) | (numbers[[1, 3]] == 0).any(axis=1)
    reject_invalid_rows(
        meta, is_invalid, "expected a pair's number, the cause's and the effect's columns, and a weight."
    )
    pairs, multivariate, absent = [], [], []
    for number, cause, last_cause, effect, last_effect, weight in numbers.to_numpy().tolist():
        path = directory / f"pair{int(number):04}.txt"
        if cause != last_cause or effect != last_effect:
            multivariate.append(path.stem)
        elif not path.is_file():
            absent.append(path.stem)
        else:
            grid = read_grid(path)
            used = grid.loc[:, grid.ne("").any()]
            pair_columns = used.loc[:, np.isin(np.arange(used.shape[1]) + 1, (cause, effect))]
            pair = parse_pair(path.stem, pair_columns)
            pairs.append(replace(pair, label=1 if cause < effect else -1, weight=weight))
    reasons = {"several variables on a side": multivariate, "no file": absent}
    return pairs, [
        f"Left out, with {reason}: {format_list(names)}." for reason, names in reasons.items() if names
    ]


def parse_cell_values(cell: str, location: str) -> np.ndarray:
    """Parse the space-separated numbers in `cell`."""
    words = cell.split()
    with suppress(ValueError):
        return np.array(words, float)
    cells = pd.Series(words, dtype=str)
    numbers = parse_numbers(cells)
    text = cells[_is_text(cells, numbers)]
    if len(text):
        raise DissonanceError(f"{location}: {text.iloc[0][:60]!r} is not a number.")
    return numbers.to_numpy()


def align_header(grid: InputTable) -> InputTable:
    """Align the first row with its columns: NumPy prefixes `#`, and R omits the index's header."""
    if len(grid) < 2 or grid.shape[1] < 3:
        return grid
    first, body, grid = grid.iloc[0].tolist(), grid.iloc[1:], grid.copy()
    if first[0] == "#" and (body.iloc[:, -1] == "").all():
        grid.iloc[0] = [*first[1:], ""]
    elif first[-1] == "" and "" not in first[:-1] and (body.iloc[:, -1] != "").all():
        is_numbered = (parse_numbers(body.iloc[:, 0]) == np.arange(len(body)) + 1).all()
        grid.iloc[0] = ["", *first[:-1]] if is_numbered else first
    return grid


def parse_pair(name: str, grid: InputTable) -> Pair:
    """Parse a grid of two columns, with an optional header and an optional index column."""
    source = grid.source
    if grid.empty:
        raise DissonanceError(f"{source} is empty.")
    grid = grid.loc[:, grid.ne("").any()]
    row_names = grid.shape[1] == 3 and grid.iloc[0, 0] == ""  # As pandas and R write them.
    grid = grid.iloc[:, 1:] if row_names else grid
    has_header = False
    # pandas's default header is 0 and 1. In a column of floats it would write observations as 0.0 and 1.0.
    if [*map(format_cell_text, grid.iloc[0])] == ["0", "1"]:
        has_integers = [
            grid[i].iloc[1:].map(format_cell_text).astype(str).str.fullmatch(r"-?\d+").any() for i in grid
        ]
        if row_names or not any(has_integers):
            grid, has_header = grid.iloc[1:], True
        elif not all(has_integers):
            raise_row_error(source, grid.index[0], _AMBIGUOUS_HEADER_MESSAGE)
    if grid.shape[1] != 2:
        raise DissonanceError(
            f"{source} needs two columns of values, A and B, but has {grid.shape[1]}: "
            f"{format_list(repr(format_cell_text(cell)[:30]) for cell in grid.iloc[0])}. "
            "Name the two columns to use A and B."
        )
    numbers = grid.apply(_parse_quantities)
    text = pd.DataFrame({i: _is_text(grid[i], numbers[i]) for i in grid})
    numeric = numbers.count() >= text.tail(-1).sum()
    is_observation = ~_find_header_rows(grid, text.loc[:, numeric])
    if is_observation.all() and not has_header and numeric.all() and _is_possible_header(numbers):
        raise_row_error(source, grid.index[0], _AMBIGUOUS_HEADER_MESSAGE)
    values = []
    for i in grid:
        column = grid.loc[is_observation, [i]].set_axis(["cell"], axis=1)
        if numeric[i]:
            reject_invalid_rows(
                column, text[i][is_observation], "{cell!r} is not a number, as most of its column is."
            )
            is_ambiguous = detect_ambiguous_thousands(column["cell"])
            reject_invalid_rows(
                column, is_ambiguous, "{cell!r} is ambiguous. Save it without thousands separators."
            )
        values.append(numbers[i][is_observation].to_numpy() if numeric[i] else _encode_categories(column))
    first, second = (not is_number for is_number in numeric)
    return Pair(name, values[0], values[1], categorical=(first, second))


def _is_possible_header(numbers: pd.DataFrame) -> bool:
    """Whether the first row is whole numbers unlike the rest: far outside both columns, or two years."""
    if len(numbers) <= MIN_POINTS or (numbers.iloc[0] % 1 != 0).any():
        return False
    first, rest = numbers.iloc[0], numbers.iloc[1:]
    spread = rest.max() - rest.min()
    is_outlier = ~first.between(rest.min() - spread, rest.max() + spread)
    years = numbers.ge(1900) & numbers.le(2100)
    return is_outlier.all() or (years.iloc[0].all() and years.iloc[1:].all(axis=1).mean() < 0.5)


def _parse_quantities(cells: pd.Series) -> pd.Series:
    """Parse numbers or, in a column of ISO dates, elapsed days."""
    numbers = parse_numbers(cells)
    others = cells[numbers.isna()].astype(str)
    dated = others[others.str.match(r"\d{4}-\d\d")]
    if len(dated) <= numbers.count():
        return numbers
    dates = pd.to_datetime(dated, format="ISO8601", errors="coerce", utc=True)
    return ((dates - dates.min()) / pd.Timedelta(days=1)).reindex(cells.index)


def _is_text(cells: pd.Series, numbers: pd.Series) -> pd.Series:
    return numbers.isna() & ~cells.astype(str).str.lower().isin(_MISSING_NUMBERS)


def _find_header_rows(grid: pd.DataFrame, is_text: pd.DataFrame) -> pd.Series:
    """Mark title and header rows. `is_text` marks the text cells in numeric columns."""
    complete = (grid != "").all(axis=1)
    if is_text.shape[1]:
        above_data = ~(complete & ~is_text.any(axis=1)).cummax()
        names = (above_data & complete & is_text.all(axis=1)).head(HEADER_ROWS)
        header = grid.loc[names.index[names]].tail(1)
        is_header = (
            pd.Series(grid.index <= header.index[0], grid.index) if len(header) else above_data & ~complete
        )
    else:  # Among categories, a header is a first row with a name that no other row has.
        header = grid[complete].head(1)
        is_header = pd.Series(False, grid.index)
        if len(header) and (grid == header.iloc[0]).sum().min() > 1:
            return is_header
    return is_header | (grid == header.iloc[0]).all(axis=1) if len(header) else is_header


def _encode_categories(column: pd.DataFrame) -> np.ndarray:
    cells = column["cell"].map(format_cell_text).astype(str).str.casefold().str.split().str.join(" ")
    formatted = cells.str.fullmatch(_FORMATTED_NUMBER)
    if formatted.sum() > (~cells.isin(_MISSING_CATEGORIES)).sum() / 2:
        reject_invalid_rows(
            column,
            formatted & parse_numbers(cells).isna(),
            "{cell!r} is not a plain number. Leave out symbols and thousands separators, "
            "and write dates like 2024-12-31.",
        )
    codes, names = pd.factorize(cells.mask(cells.isin(_MISSING_CATEGORIES)), sort=True)
    if len(names) > min(MAX_CATEGORIES, max((codes >= 0).sum() / 2, 3)):
        reject_invalid_rows(
            column,
            pd.Series(codes >= 0),
            f"{{cell!r}} is not a plain number or a date like 2024-12-31, and its column has too many "
            f"different values ({len(names)}) to be categories.",
        )
    return np.where(codes < 0, np.nan, codes)
