"""Trials of a classification task, from any mixture of formats into one tidy table.

A new format is a `TrialFormat` in `formats.py`, and an entry in `FORMATS`.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import pandas as pd

from dissonance.errors import DissonanceError, format_list, warn
from dissonance.io.files import find_files, is_output
from dissonance.io.tables import TABLE_SUFFIXES, Column, MissingHeaderError, read_any_table
from dissonance.io.text import format_suggestions, normalize_name
from dissonance.lenses.judgments.read.cleaning import (
    STIMULUS,
    TRUTHS,
    Notify,
    Source,
    Truth,
    Where,
    add_truth,
    fill_columns,
    join_experiments,
    normalize_trials,
    read_truths,
)
from dissonance.lenses.judgments.read.formats import (
    CROWD_KIT,
    DEVELOPMENT,
    GROUP_KEY,
    MODEL_VS_HUMAN,
    TIDY,
    TrialFile,
    remove_prefixes,
)
from dissonance.lenses.judgments.read.groups import add_group_column, normalize_groups
from dissonance.lenses.judgments.read.images import find_images, read_model_answers
from dissonance.lenses.judgments.read.named import add_row_filter, build_named_format

__all__ = [
    "FORMATS",
    "STIMULUS",
    "Source",
    "Truth",
    "find_images",
    "read_model_answers",
    "read_trial_files",
]

FORMATS = {
    "tidy": TIDY,
    "model-vs-human": MODEL_VS_HUMAN,
    "crowd-kit": CROWD_KIT,
    "robustness-development": DEVELOPMENT,
}
"""A table is of the first format whose columns it has."""

_TABLES = (*TABLE_SUFFIXES, ".csv.gz", ".tsv.gz")
_OTHER_DATA = (".txt", ".txt.gz", ".dat", ".tab", ".json", ".jsonl", ".parquet", ".mat")
"""Suffixes that are not read from a directory, but are listed in a notice."""


def read_trial_files(
    paths: Source | list[Source],
    *,
    truth: Truth | None = None,
    machines: Collection[str] = (),
    columns: Mapping[str, str] | None = None,
    where: Where | None = None,
    notify: Notify = warn,
) -> pd.DataFrame:
    """Read files, directories or DataFrames into one table with every column of the tidy layout.

    `truth` gives the right answer by task, for tables without one; it may also be among the paths. `machines`
    names observers that are models. `columns` has the header of each tidy column that has another name,
    and `where` selects the rows that are trials. Missing text is "". `notify` receives the notices.
    """
    columns, where = dict(columns or {}), where or {}
    is_group_named = "group" in columns
    group_header = columns.pop("group", "" if "group" in map(normalize_name, columns.values()) else "group")
    named = [*columns.values(), *where]
    custom = {"named": build_named_format(columns, where, notify)} if named else {}
    for name in list(FORMATS)[1:] if where and not columns else ():
        custom[f"filtered {name}"] = add_row_filter(FORMATS[name], where, notify)
    formats = custom | FORMATS
    if group_header:
        formats = {name: add_group_column(kind, group_header) for name, kind in formats.items()}
    layouts = {name: kind.columns for name, kind in formats.items()}
    if not named:  # Trials that lack one of the named columns must not be read as a truth table.
        layouts["truth"] = (*TRUTHS, Column("response", required=False))
    files: dict[str, list[TrialFile]] = {name: [] for name in layouts}
    for source in _expand_sources(paths if isinstance(paths, list) else [paths], notify):
        try:
            name, table = read_any_table(source, layouts)
        except MissingHeaderError as error:
            raise DissonanceError(
                f"{error} Name a table's own columns as in `dissonance judgments --column observer=subject`, "
                "and give a model's bare answers with --predictions."
            ) from None
        if name == "truth" and "response" in table:
            raise DissonanceError(f"{table.source} needs a column `observer`.")
        files[name].append(TrialFile(table, source.absolute() if isinstance(source, Path) else None))
    if named and not any(files[name] for name in custom):
        raise DissonanceError(f"No table has all the columns {format_list(map(repr, named))}.")
    truths = [file.table for file in files.pop("truth", ())]
    tables = [formats[name].convert(format_files) for name, format_files in files.items() if format_files]
    if not sum(map(len, tables)):
        only = ", only a truth table (one without a column `worker` or `observer`)" if truths else ""
        raise DissonanceError(f"`sources` contains no trials{only}.")
    stated = pd.concat(tables, ignore_index=True)
    stated = stated.drop(columns="group", errors="ignore").rename(columns={GROUP_KEY: "group"})
    stated = stated.dropna(axis="columns", how="all")
    if is_group_named and group_header and "group" not in stated:
        raise DissonanceError(
            f"`columns` (--column) has group={group_header!r}, but no table has that column."
        )
    trials = fill_columns(stated).assign(kind=stated["kind"])
    observers = trials["observer"].unique()
    if absent := sorted(set(machines) - set(observers)):
        raise DissonanceError(
            f"`machines` (--machine): there is no observer {absent[0]!r}."
            f"{format_suggestions(absent[0], observers)}"
        )
    trials.loc[trials["observer"].isin(machines), "kind"] = "model"
    names, trials = trials["item"], remove_prefixes(trials)
    renamed = trials["item"].set_axis(names)[(names != trials["item"]).to_numpy()].to_dict()
    truths += [] if truth is None else [read_truths(truth)]
    for table in truths:
        table["task"] = table["task"].map(lambda task: renamed.get(task, task))
    trials = join_experiments(trials.replace({"kind": {"": "human"}}), notify)
    trials = add_truth(trials, truths, notify)
    trials = pd.DataFrame(normalize_trials(trials))
    try:
        return trials.assign(group=normalize_groups(trials)) if "group" in trials else trials
    except DissonanceError as error:
        if is_group_named:
            raise
        notify(f"The column `group` is ignored. {error}")  # It may group items or blocks.
        return trials.drop(columns="group")


def _expand_sources(sources: list[Source], notify: Notify) -> Iterator[Path | pd.DataFrame]:
    """Yield each DataFrame in `sources`, and each distinct table file."""
    read: set[Path] = set()
    unread: list[Path] = []
    for source in sources:
        if isinstance(source, pd.DataFrame):
            yield source
            continue
        if not isinstance(source, str | os.PathLike) or source == "":
            raise DissonanceError(f"`sources` contains {source!r:.60}; expected a path or a DataFrame.")
        path = Path(source)
        files = _find_tables(path) if path.is_dir() else [path]
        if not files:
            raise DissonanceError(f"{path} holds no tables ({format_list(TABLE_SUFFIXES)}).")
        yield from (file for file in files if file.resolve() not in read)
        read |= {file.resolve() for file in files}
        unread += _find_tables(path, _OTHER_DATA) if path.is_dir() else []
    if names := [file.name for file in unread if file.resolve() not in read]:
        notify(
            f"These files are not read: {format_list(names)}. If they are tables of trials, give their paths."
        )


def _find_tables(directory: Path, suffixes: Collection[str] = _TABLES) -> list[Path]:
    return [file for file in find_files(directory, suffixes) if not is_output(file, "report")]
