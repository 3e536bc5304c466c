"""The optional column `group`, which assigns observers to groups in any format of trials."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from dissonance.errors import DissonanceError, format_list
from dissonance.io.tables import Column
from dissonance.io.text import normalize_name
from dissonance.lenses.judgments.read.cleaning import MISSING_VALUES, canonicalize_value
from dissonance.lenses.judgments.read.formats import GROUP_KEY, TrialFile, TrialFormat

MAX_GROUPS = 20

_PATH_PARTS: dict[str, Callable[[Path], str]] = {
    "@file": lambda path: Path(path.name.removesuffix(".gz")).stem,
    "@directory": lambda path: path.parent.name,
}


def add_group_column(trial_format: TrialFormat, header: str) -> TrialFormat:
    """Extend `trial_format` to copy the column `header`, or a part of each file's path, to `GROUP_KEY`."""
    columns = {normalize_name(column.name): column for column in trial_format.columns}
    if header not in _PATH_PARTS:
        header = columns.setdefault(normalize_name(header), Column(header, required=False)).name

    def convert(files: list[TrialFile]) -> pd.DataFrame:
        for table, path in files:
            if header in table:
                table[GROUP_KEY] = table[header]
            elif header in _PATH_PARTS:
                if path is None:
                    raise DissonanceError(f"group={header} needs files, but `sources` has a DataFrame.")
                table[GROUP_KEY] = _PATH_PARTS[header](path)
        return trial_format.convert(files)

    return TrialFormat(tuple(columns.values()), convert)


def normalize_groups(trials: pd.DataFrame) -> pd.Series:
    """Give all of an observer's trials one `group`. It is blank for a model that is alone in its group."""
    counts = trials["group"].value_counts().sort_index().sort_values(kind="stable")
    spellings = {canonicalize_value(text): text for text in counts.index}  # The most frequent is last.
    spellings |= dict.fromkeys(map(canonicalize_value, MISSING_VALUES), "")
    groups = trials["group"].map({text: spellings[canonicalize_value(text)] for text in counts.index})
    keys = ["experiment", "kind", "observer"]
    members = trials[keys].assign(group=groups)[groups != ""].drop_duplicates()
    if (is_conflict := members.duplicated(keys, keep=False)).any():
        observer = members["observer"][is_conflict].iloc[0]
        names = members["group"][is_conflict & (members["observer"] == observer)].unique()
        raise DissonanceError(
            f"The observer {observer!r} has more than one `group`: {format_list(map(repr, names))}. "
            "If these are different observers, give them different names."
        )
    members = members[(members["kind"] == "human") | members.duplicated([*keys[:2], "group"], keep=False)]
    if (group_count := members.groupby(keys[:2])["group"].nunique().max()) > MAX_GROUPS:
        raise DissonanceError(
            f"`group` has {group_count:,} values; the limit is {MAX_GROUPS}. Combine them, as in age ranges."
        )
    return trials[keys].merge(members, how="left")["group"].fillna("").set_axis(trials.index)
