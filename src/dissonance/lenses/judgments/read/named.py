"""Trials with user-named columns, such as the export of an experiment tool."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from dissonance.errors import DissonanceError, format_list
from dissonance.io.tables import Column, InputTable, reject_invalid_rows
from dissonance.io.text import normalize_name
from dissonance.io.tidy import TRIALS
from dissonance.lenses.judgments.read.cleaning import Notify, Where, canonicalize_value
from dissonance.lenses.judgments.read.formats import (
    GROUP_KEY,
    STAGE_COLUMNS,
    TrialFile,
    TrialFormat,
    normalize_kinds,
    reject_mixed_stages,
)

FILE = "@file"
"""The header of `observer` that makes each file one observer."""

_ROLES = {
    column.name: column
    for column in (*TRIALS, Column("milliseconds", "number", required=False), Column("trial", required=False))
}
_SELECTING = ("trial", "truth")
"""Roles whose empty cells mark rows to skip, such as instructions, fixation crosses and practice."""


def build_named_format(headers: Mapping[str, str], where: Where, notify: Notify) -> TrialFormat:
    """Build the tidy format with `headers` by role, filtered by `where`. A blank header omits its role."""
    header: str | None
    for role, header in headers.items():
        if role not in _ROLES:
            raise DissonanceError(
                f"`columns` (--column) has the unknown role {role!r}. "
                f"The roles are {format_list([*_ROLES, 'group'], 20)}."
            )
        if not isinstance(header, str) or (not header and role in ("observer", "item", "response")):
            raise DissonanceError(f"`columns` (--column) has {role}={header!r}; expected a header.")
    if headers.get("seconds") and headers.get("milliseconds"):
        raise DissonanceError("`columns` (--column) has both `seconds` and `milliseconds`; expected one.")
    if normalize_name(headers.get("response", "response")) == normalize_name(headers.get("truth", "truth")):
        raise DissonanceError("`columns` (--column) gives `response` and `truth` the same column.")
    used_headers, columns = {normalize_name(header) for header in headers.values()}, {}
    for role, column in _ROLES.items():
        header = headers.get(role)
        if (role, header) == ("observer", FILE):
            columns[role] = replace(column, required=False)
        elif header:
            columns[role] = replace(column, name=header, required=True, blank=True)
        elif header is None and role in ("observer", "item", "response"):
            columns[role] = replace(column, blank=True)
        elif header is None and role not in (*used_headers, "trial"):
            columns[role] = replace(column, required=False)
    for role in {*_SELECTING} & {*columns}:
        columns[role] = replace(columns[role], selects=True)
    # A header is read once, even if it occurs in `headers`, `where` and `ROW_KINDS`.
    read = {normalize_name(column.name): column for column in columns.values()}
    for header in where:
        read[normalize_name(header)] = replace(
            read.get(normalize_name(header), Column(header)), required=True, blank=True
        )
    for header in (*ROW_KINDS, *STAGE_COLUMNS):
        columns[header] = read.setdefault(normalize_name(header), Column(header, required=False))
    filters = {read[normalize_name(header)].name: values for header, values in where.items()}
    return TrialFormat(tuple(read.values()), partial(_convert_named, columns, filters, notify))


def add_row_filter(trial_format: TrialFormat, where: Where, notify: Notify) -> TrialFormat:
    """Extend a built-in `trial_format` to require the headers of `where`, and to keep only matching rows."""
    columns = {normalize_name(column.name): column for column in trial_format.columns}
    for header in where:
        column = columns.get(normalize_name(header), Column(header))
        columns[normalize_name(header)] = replace(column, required=True, blank=True)
    filters = {columns[normalize_name(header)].name: values for header, values in where.items()}

    def convert(files: list[TrialFile]) -> pd.DataFrame:
        _reject_absent_values(files, filters)
        selected = []
        for table, path in files:
            rows = _filter_rows(table, filters).drop(columns=[*{*filters} & {*STAGE_COLUMNS} - {"task"}])
            selected.append(TrialFile(InputTable.from_frame(rows, table.source), path))
        if skipped := sum(len(file.table) for file in files) - sum(len(file.table) for file in selected):
            notify(f"Rows that are no trials are left out: {skipped:,}.")
        return trial_format.convert(selected)

    return TrialFormat(tuple(columns.values()), convert)


def _filter_rows(table: pd.DataFrame, where: Where) -> pd.DataFrame:
    for header, values in where.items():
        table = table[_match_values(table[header], values)]
    return table


def _convert_named(
    columns: dict[str, Column], where: Where, notify: Notify, files: list[TrialFile]
) -> pd.DataFrame:
    unnamed = [file for file in files if columns["observer"].name not in file.table]
    _check_for_copies(unnamed, columns, notify)
    _reject_absent_values(files, where)
    names, tables, skipped = (
        iter(_derive_observer_names([file.path for file in unnamed]) if unnamed else ()),
        [],
        0,
    )
    for file in files:
        kept = _filter_rows(file.table, where)
        skipped += file.table.skipped + len(file.table) - len(kept)
        by_role = {role: kept[column.name] for role, column in columns.items() if column.name in kept}
        table = InputTable.from_frame(
            pd.DataFrame(by_role | dict(kept.filter([GROUP_KEY]))), file.table.source
        )
        if "observer" not in table:
            table["observer"] = next(names)
        if "milliseconds" in table:
            times = table["milliseconds"]
            problem = (
                "{milliseconds} is too few milliseconds. Are they seconds, or is there a thousands separator?"
            )
            reject_invalid_rows(table, (times > 0) & (times < 10) & (times[times > 0].median() < 10), problem)
            table["seconds"] = times / 1000
        for role in ("observer", "item"):
            reject_invalid_rows(table, table[role] == "", f"the {role} is empty.")
        tables.append(normalize_kinds(table))
    trials = pd.concat(tables, ignore_index=True)
    reject_event_rows(trials)
    used = {*where, *(columns[role].name for role in _ROLES if role in columns)}
    reject_mixed_stages(trials, [name for name in STAGE_COLUMNS if columns[name].name in used])
    if "trial" not in columns:
        reject_unanswered_practice(trials)
    if skipped:
        notify(f"Rows that are no trials are left out: {skipped:,}.")
    return trials


def _match_values(cells: pd.Series, values: Collection[str]) -> pd.Series:
    expected = {canonicalize_value(value) for value in values}
    return cells.isin([cell for cell in cells.unique() if canonicalize_value(str(cell)) in expected])


def _reject_absent_values(files: list[TrialFile], where: Where) -> None:
    for header, values in where.items():
        cells = pd.concat([file.table[header] for file in files]).drop_duplicates()
        if absent := [value for value in values if not _match_values(cells, [value]).any()]:
            raise DissonanceError(
                f"No row has {absent[0]!r} in the column {header!r}, which holds "
                f"{format_list(map(repr, cells))}."
            )


def _check_for_copies(files: list[TrialFile], columns: dict[str, Column], notify: Notify) -> None:
    """Detect duplicate files: an error if response times match too, else a notice."""
    timed = [columns[role].name for role in ("seconds", "milliseconds") if role in columns]
    seen: dict[bytes, Path | None] = {}
    for table, path in files:
        hashes = pd.util.hash_pandas_object(table.drop(columns=GROUP_KEY, errors="ignore"), index=False)
        first = seen.setdefault(hashes.to_numpy().tobytes(), path)
        if first != path and len(table):
            if table.filter(timed).nunique().sum() > 1:
                raise DissonanceError(f"{path} is a copy of {first}. With observer=@file, remove one.")
            notify(f"{Path(str(path)).name} has just the rows of {Path(str(first)).name}. Is it a copy?")


def _derive_observer_names(paths: list[Path | None]) -> list[str]:
    """Return the shortest path suffixes that distinguish `paths`."""
    parts = [path.with_suffix("").parts for path in paths if path]
    if len(parts) < len(paths):
        raise DissonanceError("observer=@file needs files, but `sources` has a DataFrame.")
    for depth in range(1, max(map(len, parts)) + 1):
        if len(set(names := ["/".join(path[-depth:]) for path in parts])) == len(parts):
            return names
    duplicate = next(name for name in names if names.count(name) > 1)
    raise DissonanceError(
        f"With observer=@file, two files give the observer {Path(duplicate).name!r}. Remove one."
    )


ROW_KINDS = ("Zone Type", "Response Type", "sender", "task")
"""The columns that hold the row type in Gorilla, lab.js and jsPsych."""
_MIN_OCCURRENCES = 3


def reject_event_rows(trials: pd.DataFrame) -> None:
    """Reject exports with several event rows per trial, as from Gorilla, lab.js and jsPsych.

    They are detected as runs of rows with one observer and item, where most runs have a non-class response.
    """
    keys = trials.filter(["observer", "experiment", "condition", "trial", "item"]).fillna("")
    run = (keys != keys.shift()).any(axis=1).cumsum()
    rows, run = trials[run.duplicated(keep=False)], run[run.duplicated(keep=False)]
    classes = {canonicalize_value(text) for text in trials.get("truth", pd.Series()).dropna().unique()}
    others = [text for text in rows["response"].unique() if canonicalize_value(text) not in classes]
    is_event = rows["response"].isin(others if classes else [""])
    has_event = is_event.groupby(run).any()
    if has_event.sum() < _MIN_OCCURRENCES or has_event.mean() <= 0.5:
        return
    response = rows["response"][is_event].mode().iloc[0]
    event = f"the response {response!r}" if response else "no response"
    raise DissonanceError(
        f"One trial has several rows, as for the item {rows['item'][is_event].iloc[0]!r}, and those "
        f"with {event} would count as wrong answers. Select the rows with answers, as in "
        f'--where "{_suggest_row_filter(trials, classes)}". If every row is a trial, name the '
        "column that numbers them (--column trial=HEADER)."
    )


def reject_unanswered_practice(trials: pd.DataFrame) -> None:
    """Reject items that nobody answered: PsychoPy stores practice responses in another column."""
    blank = (trials["response"] == "").groupby([trials["item"], trials["observer"]]).any().groupby("item")
    suspect = blank.all() & (blank.size() >= _MIN_OCCURRENCES)
    if len(items := suspect.index[suspect]):
        raise DissonanceError(
            f"Everyone has a blank response to {format_list(map(repr, items), 3)}, as in practice. "
            "Name a column that is filled only in real trials, as in --column trial=trials.thisN."
        )


def _suggest_row_filter(trials: pd.DataFrame, classes: set[str]) -> str:
    """Suggest a `--where` value: the most frequent row kind among the rows with an answer."""
    answers = [
        text
        for text in trials["response"].unique()
        if text and (canonicalize_value(text) in classes or not classes)
    ]
    for header, kinds in trials.filter(ROW_KINDS).items():
        modes = kinds[trials["response"].isin(answers)].mode()
        if kinds.nunique() > 1 and len(modes):
            return f"{header}={modes.iloc[0]}"
    return "HEADER=VALUE"
