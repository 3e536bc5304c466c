"""Validate tables of selections and recognitions."""

from collections.abc import Sequence
from difflib import get_close_matches
from unicodedata import normalize

import pandas as pd

from dissonance.errors import DissonanceError, format_list, warn
from dissonance.io.explanations import HUMAN, RANDOM
from dissonance.io.tables import InputTable, reject_invalid_rows
from dissonance.io.text import normalize_name

_RECOGNISED = ("recognised", "whole")
_NOT_RECOGNISED = ("failed", "revoked")


def check_selections(rows: pd.DataFrame, n_segments: int) -> pd.DataFrame:
    _check_seconds(rows)
    is_out_of_range = ~rows["segment"].between(0, n_segments - 1)
    reject_invalid_rows(
        rows, is_out_of_range, f"segment is {{segment}}, but segments are numbered 0 to {n_segments - 1}."
    )
    if "rank" in rows:
        reject_invalid_rows(rows, rows["rank"] < 1, "rank is {rank}, but ranks start at 1.")
    for column in ("rank", "segment") if "rank" in rows else ("segment",):
        is_duplicate = rows.duplicated(["participant", "image", column])
        reject_invalid_rows(
            rows, is_duplicate, f"{{participant!r}} has {column} {{{column}}} twice on {{image!r}}."
        )
    return rows


def check_recognitions(
    rows: InputTable, n_segments: int, existing_orderings: Sequence[str] = ()
) -> pd.DataFrame:
    """Validate `rows`, drop abandoned trials, and match spellings to `existing_orderings`."""
    source = rows.source
    rows = _drop_abandoned(rows) if "outcome" in rows else rows
    if rows.empty:
        raise DissonanceError(f"{source} has no finished trial.")
    _check_seconds(rows)
    rows["ordering"] = _normalize_orderings(rows, existing_orderings)
    for column, lowest, highest in (("segments", 1, n_segments), ("shown", 0, n_segments), ("rating", 1, 5)):
        if column in rows:
            is_out_of_range = ~rows[column].between(lowest, highest)
            reject_invalid_rows(
                rows,
                is_out_of_range,
                f"{column} is {{{column}}}, but must be {lowest} to {highest}, or empty.",
            )
    if "participant" in rows:
        is_duplicate = rows.duplicated(["participant", "image", "ordering"])
        reject_invalid_rows(
            rows, is_duplicate, "{participant!r} has a second row for {image!r} under {ordering!r}."
        )
    if "outcome" not in rows and rows["segments"].isna().any():
        warn(
            f"{source}: the rows with no segments count as never recognised "
            f"({format_list(rows.index[rows['segments'].isna()])}). If any was abandoned or is missing data, "
            "add a column `outcome` that says failed or abandoned for each."
        )
    return rows


def _drop_abandoned(rows: InputTable) -> InputTable:
    """Drop abandoned trials, after checking that each `outcome` is consistent with `segments`."""
    outcome = rows["outcome"].str.lower().replace("recognized", "recognised")
    outcomes = [*_RECOGNISED, *_NOT_RECOGNISED, "abandoned"]
    reject_invalid_rows(
        rows, ~outcome.isin([*outcomes, ""]), f"outcome is {{outcome!r}}, not one of {format_list(outcomes)}."
    )
    is_empty = rows["segments"].isna()
    reject_invalid_rows(
        rows, outcome.isin(_RECOGNISED) & is_empty, "outcome is {outcome!r}, but segments is empty."
    )
    reject_invalid_rows(
        rows,
        outcome.isin(_NOT_RECOGNISED) & ~is_empty,
        "outcome is {outcome!r}, but segments is {segments}, which means recognised. "
        "Put how many were uncovered in a column `shown`, and leave segments empty.",
    )
    reject_invalid_rows(
        rows,
        (outcome == "") & is_empty,
        "segments and outcome are both empty. Set outcome to failed or abandoned.",
    )
    return rows.assign(outcome=outcome)[outcome != "abandoned"].copy()


def _normalize_orderings(rows: pd.DataFrame, existing_orderings: Sequence[str]) -> pd.Series:
    """Unify the spellings of each ordering. Reject a new name that is probably a typo of another."""
    spellings = {_normalize_case(name): name for name in reversed([HUMAN, RANDOM, *existing_orderings])}
    names = rows["ordering"].unique()
    for name in names:
        if _normalize_case(name) not in spellings:
            similar = [other for other in spellings.values() if normalize_name(other) == normalize_name(name)]
            similar += get_close_matches(
                _normalize_case(name).replace("people", HUMAN), [HUMAN, RANDOM], cutoff=0.8
            )
            if similar:
                suggestion = similar[0].replace("{", "{{").replace("}", "}}")
                problem = (
                    f"does {{ordering!r}} mean {suggestion!r}? Spell it so, or give it a more distinct name."
                )
                reject_invalid_rows(rows, rows["ordering"] == name, problem)
            spellings[_normalize_case(name)] = name
    return rows["ordering"].map({name: spellings[_normalize_case(name)] for name in names})


def _normalize_case(ordering: str) -> str:
    return normalize("NFKC", ordering).casefold().removesuffix(".")


def _check_seconds(rows: pd.DataFrame) -> None:
    if "seconds" in rows:
        reject_invalid_rows(rows, rows["seconds"] < 0, "seconds is {seconds}, which is negative.")
