"""Participants' responses as the tidy tables that the analyses read."""

import pandas as pd

from dissonance.collect.protocol import check_protocol, read_rules
from dissonance.collect.tasks import TASKS, State
from dissonance.io.tidy import RECOGNITIONS, SELECTIONS, TRIALS
from dissonance.study.database import Connection, open_transaction
from dissonance.study.directory import Study
from dissonance.study.imported import read_imported
from dissonance.study.run_queries import Mode
from dissonance.study.trial_queries import get_reported_mode, read_valid_trials

_LAYOUTS = {"selections": SELECTIONS, "recognitions": RECOGNITIONS, "trials": TRIALS}
"""The tables that can be imported as well as collected."""
# The default text dtype. In pandas 2 that is object, and "str" would convert a missing value to "None".
_DTYPES = {"text": pd.Series([""]).dtype, "integer": "Int64", "number": "float64", "flag": "bool"}


def read_selections(study: Study, *, preview: str | None = None) -> pd.DataFrame:
    """Valid selections; with `preview`, only those of the finished preview run of that id."""
    return _read_reported_table(study, "selections", preview)


def read_recognitions(study: Study, *, preview: str | None = None) -> pd.DataFrame:
    return _read_reported_table(study, "recognitions", preview)


def read_trials(study: Study) -> pd.DataFrame:
    return _read_reported_table(study, "trials", None)


def read_tidy_table(connection: Connection, study: Study, kind: str, mode: Mode) -> pd.DataFrame:
    """Return the valid imported and collected responses of `kind`. Models' trials are in every `mode`."""
    collected = [
        row | {"simulated": mode == "simulated"}
        for row in _read_collected_rows(connection, study, kind, mode)
    ]
    if kind not in _LAYOUTS:
        return pd.DataFrame(collected)
    layout = _LAYOUTS[kind]
    names = [column.name for column in layout]
    rows = []
    if mode != "preview":
        imported = read_imported(connection, kind)
        is_included = imported["simulated"].astype(bool) == (mode == "simulated")
        if kind == "trials":
            is_included |= imported["kind"] == "model"
        rows = imported.loc[is_included, names].to_dict("records")
    rows += collected
    return pd.DataFrame(rows, columns=names).astype({c.name: _DTYPES[c.kind] for c in layout})


def _read_reported_table(study: Study, kind: str, preview: str | None) -> pd.DataFrame:
    with open_transaction(study, "read") as connection:
        check_protocol(connection, study)
        table = read_tidy_table(
            connection, study, kind, "preview" if preview else get_reported_mode(connection)
        )
    return table[table.iloc[:, 0] == preview].reset_index(drop=True) if preview else table


def _read_collected_rows(connection: Connection, study: Study, kind: str, mode: Mode) -> list[State]:
    rows = []
    for name in (name for name, task in TASKS.items() if task.table == kind):
        if trials := sorted(
            read_valid_trials(connection, mode, name), key=lambda t: (t.participant, t.image)
        ):
            rules = read_rules(connection, study)
            rows += [row for trial in trials for row in TASKS[name].iter_rows(rules, trial._asdict())]
    return rows
