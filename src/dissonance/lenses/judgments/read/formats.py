"""The built-in formats of trials: tidy, crowd-kit, model-vs-human and robustness-development."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from dissonance.errors import DissonanceError, format_list
from dissonance.io.classes import WNID
from dissonance.io.tables import Column, Columns, InputTable, reject_invalid_rows
from dissonance.io.text import normalize_name
from dissonance.io.tidy import TRIALS
from dissonance.lenses.judgments.read.cleaning import (
    MISSING_VALUES,
    STIMULUS,
    TRUTH_NAMES,
    canonicalize_value,
)


class TrialFile(NamedTuple):
    table: InputTable
    path: Path | None
    """Absolute; None for a DataFrame."""


class TrialFormat(NamedTuple):
    columns: Columns
    """A table has this format if its header has all the required columns."""
    convert: Callable[[list[TrialFile]], pd.DataFrame]
    """Converts all files of this format to one table with the tidy columns."""


GROUP_KEY = "@group"
"""The column in which a format passes on the groups, since a table's own `group` may have another role."""

STAGES = ("practice", "is_practice", "Attempt")
"""The columns in which OpenSesame marks practice, and Gorilla a second answer to one trial."""
STAGE_COLUMNS = (
    *STAGES,
    "block",
    "block_type",
    "block_name",
    "phase",
    "stage",
    "part",
    "trial_type",
    "display",
    "task",
)
"""The columns that may mark practice."""

_STAGE_LAYOUT = tuple(Column(name, required=False) for name in STAGE_COLUMNS)
_PRACTICE = re.compile(r"practi[cs]e|warm.?up|tutorial|^train(ing)?$", re.IGNORECASE)


def reject_mixed_stages(trials: pd.DataFrame, used_headers: list[str]) -> None:
    """Reject `trials` that mix practice and main rows, unless the marking column is in `used_headers`."""
    for header in STAGE_COLUMNS:
        values = sorted(set(trials.get(header, pd.Series()).dropna().unique()) - {""}, key=canonicalize_value)
        main_values = [value for value in values if not _PRACTICE.search(value)]
        is_mixed = len(values) > 1 and (header in STAGES or 0 < len(main_values) < len(values))
        if is_mixed and header not in used_headers:
            raise DissonanceError(
                f"The column {header!r} is {format_list(map(repr, values))}, so some rows may not be "
                f"trials to score. Select them, as in --where {header}={(main_values or values)[0]}. "
                "Repeat it to keep several."
            )


_KINDS = dict.fromkeys(["", "human", "person"], "human") | dict.fromkeys(["model", "machine"], "model")


def normalize_kinds(table: pd.DataFrame) -> pd.DataFrame:
    """Map `kind` to human (the default) or model. If `table` lacks the column, it is blank."""
    if "kind" not in table:
        return table.assign(kind="")
    kinds = table["kind"].map({kind: _KINDS.get(kind.lower()) for kind in table["kind"].unique()})
    reject_invalid_rows(table, kinds.isna(), "kind is {kind!r}, not human or model.")
    stated = kinds[table["kind"] != ""].groupby(table["observer"]).first()
    return table.assign(kind=kinds.where(table["kind"] != "", table["observer"].map(stated)).fillna("human"))


def _convert_tidy(files: list[TrialFile], names: dict[str, str] | None = None) -> pd.DataFrame:
    trials = pd.concat(normalize_kinds(file.table.rename(columns=names or {})) for file in files)
    reject_mixed_stages(trials, [])
    return trials


TIDY = TrialFormat((*TRIALS, *_STAGE_LAYOUT), _convert_tidy)
CROWD_KIT = TrialFormat(
    (
        Column("worker", aliases=("performer", "observer")),
        Column("task", aliases=("item",)),
        Column("response", blank=True, aliases=("label",)),
        Column("truth", required=False, aliases=TRUTH_NAMES),
        *(column for column in TRIALS if not column.required),
        *(column for column in _STAGE_LAYOUT if column.name != "task"),
    ),
    partial(_convert_tidy, names={"worker": "observer", "task": "item"}),
)


def _convert_model_vs_human(files: list[TrialFile]) -> pd.DataFrame:
    reject_mixed_stages(pd.concat(file.table for file in files), [])
    origins = [_parse_session_path(file) for file in files]
    distinct_origins = set(origins)

    def infer_experiment(prefix: str, directory: str) -> str:
        """Name an experiment after `directory` if that abbreviates `prefix` and is unique; else `prefix`."""
        is_unique = sum(p == prefix or directory in (p, f) for p, f in distinct_origins) == 1
        return directory if is_unique and normalize_name(directory) in normalize_name(prefix) else prefix

    trials = pd.concat(
        [
            _convert_session(file.table, infer_experiment(*origin))
            for file, origin in zip(files, origins, strict=True)
        ],
        ignore_index=True,
    )
    reject_merged_experiments(trials)
    return trials


def _convert_session(table: pd.DataFrame, experiment: str) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "observer": table["subj"],
            "item": table["imagename"].map(strip_prefix),
            "response": table["object_response"],
            "truth": table["category"],
            "kind": np.where(table["subj"].str.lower().str.startswith("subject"), "human", "model"),
            "condition": table["condition"].mask(table["condition"].str.lower().isin(MISSING_VALUES), ""),
            "seconds": table.get("rt", np.nan),
            GROUP_KEY: table.get(GROUP_KEY, np.nan),
            "experiment": table["experiment"].replace("", experiment)
            if "experiment" in table
            else experiment,
            "code": table["imagename"].str.extract(r"^\d+_([^_]+)_(?:[^_]+_){3}\d+_", expand=False),
        }
    )


def _parse_session_path(file: TrialFile) -> tuple[str, str]:
    """Return the file name's prefix before the observer, and the name of its directory."""
    if file.path is None or file.table.empty:
        return "", ""
    path = file.path
    observer = "[-_]".join(map(re.escape, re.split("[-_]", file.table["subj"].iloc[0])))
    named = re.match(rf"(.+?)_{observer}", path.name, re.IGNORECASE)
    return named[1] if named else path.parent.name, path.parent.name


MODEL_VS_HUMAN = TrialFormat(
    (
        Column("subj"),
        Column("object_response", blank=True),
        Column("category"),
        Column("imagename"),
        Column("condition", blank=True, as_written=True),
        Column("rt", "number", required=False),
        Column("experiment", required=False),
        *_STAGE_LAYOUT,
    ),
    _convert_model_vs_human,
)


def _convert_development(files: list[TrialFile]) -> pd.DataFrame:
    trials = _convert_tidy(files, _DEVELOPMENT_ROLES)
    return trials.assign(kind=np.where(trials["item"].str.match(r"\d+_[^_]+_dnn_"), "model", "human"))


_DEVELOPMENT_ROLES = {
    "subj": "observer",
    "object_response": "response",
    "category": "truth",
    "imagename": "item",
    "difficulty": "condition",
    "rt": "seconds",
}
DEVELOPMENT = TrialFormat(
    tuple(replace(c, name="difficulty") if c.name == "condition" else c for c in MODEL_VS_HUMAN.columns),
    _convert_development,
)
"""Huber, Geirhos and Wichmann (2023): model-vs-human's columns, with `difficulty` as the condition."""


_FULL_PREFIX = r"(?:[^_]+_){2}\d+_"
_PREFIX = rf"^\d{{4}}_(?P<code>[^_]+)_(?P<observer>dnn|hum|s\d+(?=_{_FULL_PREFIX}))_(?P<condition>[^_]+)_."
"""Stricter than `strip_prefix`, since it applies to every format, where names may contain underscores."""


def strip_prefix(image_name: str) -> str:
    """An image's name without the prefix that model-vs-human adds to it on each trial."""
    standard = re.fullmatch(rf"\d+_(?:[^_]+_){{2}}{_FULL_PREFIX}(.+)", image_name)
    standard = standard or re.fullmatch(r"\d+_[^_]+_(?:dnn|hum)_[^_]+_(.+)", image_name)
    prefixed = standard or re.fullmatch(rf"\d+_(?:[^_]+_)+?((?:{WNID}_)?[^_]+)", image_name)
    return prefixed[1] if prefixed else image_name


def remove_prefixes(trials: pd.DataFrame) -> pd.DataFrame:
    """Remove the prefix in any format. If prefixes state several conditions, they fill a blank `condition`.

    A name has a prefix only if its third field is constant for the observer, and so describes no image.
    """
    names = pd.Series(trials["item"].unique())
    fields = names.str.extract(_PREFIX).set_axis(names).dropna()
    if fields.empty:
        return trials
    fields = fields.reindex(trials["item"]).set_axis(trials.index)
    by_observer = fields["observer"].groupby([trials["experiment"], trials["observer"]])
    fields = fields[fields["observer"].notna() & (by_observer.transform("nunique") == 1)]
    _reject_undeclared_models(trials, fields["observer"])
    rows = trials.loc[fields.index]
    levels = fields["condition"].map(canonicalize_value)
    is_missing = (rows["condition"] == "") & (levels.groupby(rows["experiment"]).transform("nunique") > 1)
    rows = rows.assign(
        item=rows["item"].map(strip_prefix), condition=rows["condition"].mask(is_missing, fields["condition"])
    )
    reject_merged_experiments(rows.assign(code=fields["code"]))
    if len(merged := rows["item"][levels.groupby([rows[key] for key in STIMULUS]).transform("nunique") > 1]):
        raise DissonanceError(
            f"The prefixes of {merged.iloc[0]!r} state several conditions, which the column `condition` does "
            "not distinguish. To use the prefixes' conditions, pass `--column condition=`."
        )
    return pd.concat([trials.drop(rows.index), rows]).sort_index()


def reject_merged_experiments(trials: pd.DataFrame) -> None:
    """Reject an observer and stimulus that occur with several values of `code`, the experiment's prefix."""
    keys = ["observer", *STIMULUS]
    coded = trials.dropna(subset="code").drop_duplicates([*keys, "code"])
    codes = coded["code"][coded.duplicated(keys, keep=False)].unique()
    if len(codes):
        raise DissonanceError(
            f"The image names are of different experiments ({format_list(sorted(codes))}), which would "
            "merge. Add a column `experiment`, or put each one's files in its own directory."
        )


def _reject_undeclared_models(trials: pd.DataFrame, observer_fields: pd.Series) -> None:
    """Reject undeclared observers with the prefix `dnn`, unless all observers have that prefix."""
    has_dnn_prefix = (
        (observer_fields.reindex(trials.index) == "dnn").groupby(trials["observer"]).transform("any")
    )
    suspects = trials["observer"][has_dnn_prefix & (trials["kind"] == "")].unique()
    if len(suspects) and not has_dnn_prefix.all():
        options = " ".join(f"--machine {name}" for name in suspects[:20])
        raise DissonanceError(
            f"The image names of {format_list(map(repr, suspects))} have the prefix `dnn`, but they "
            f"would count as people. Pass {options}, or add a column `kind` with human or model."
        )
