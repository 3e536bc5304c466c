"""The files of an export. Only `IDENTITIES_FILE` holds recruiters' ids."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from dissonance.collect.orderings import read_model_recognitions
from dissonance.collect.protocol import check_protocol, read_vocabulary
from dissonance.collect.responses import read_tidy_table
from dissonance.collect.tasks import TASKS
from dissonance.collect.vocabulary import is_right
from dissonance.io.tables import format_csv
from dissonance.study.database import Connection, open_transaction, read_fact
from dissonance.study.directory import Study
from dissonance.study.identity_queries import read_identity_table
from dissonance.study.imported import read_segment_evidence
from dissonance.study.ledger_queries import read_ledger_table
from dissonance.study.run_queries import Mode, read_action_table, read_run_table
from dissonance.study.trial_queries import get_reported_mode, read_orderings, read_valid_trials

IDENTITIES_FILE = "private/recruiter_ids.csv"
FLAGS = ("pasted", "left_tab", "fast", "automation", "failed_check", "skipped")


@dataclass(frozen=True)
class Export:
    files: dict[str, str]
    """Each file's text, by name."""
    simulated: bool
    note: str | None
    """A warning about the export's contents, if any."""


class Guess(NamedTuple):
    """A row of `guesses.csv`."""

    participant: str
    image: str
    ordering: str
    guess: str
    right: bool
    shown: int
    whole: bool
    seconds: float
    present: str | None


def read_export(study: Study) -> Export:
    """Read every file in one transaction, for the people whom `get_reported_mode` selects."""
    with open_transaction(study, "read") as connection:
        check_protocol(connection, study)
        mode = get_reported_mode(connection)
        responses = {
            f"{t.table}.csv": read_tidy_table(connection, study, t.table, mode) for t in TASKS.values()
        }
        responses["evidence.csv"] = read_segment_evidence(connection, simulated=mode == "simulated")
        details = {
            "participants.csv": read_participants(connection, mode),
            "guesses.csv": pd.DataFrame(iter_guesses(connection, study, mode)),
            "orderings.csv": _build_orderings_table(connection, mode),
            "actions.csv": _format_dates(read_action_table(connection, mode), "received"),
        }
        tables = {name: table.assign(simulated=mode == "simulated") for name, table in details.items()}
        if mode == "real":
            ledger = read_ledger_table(connection).assign(currency=study.settings.recruiter.currency)
            tables["ledger.csv"] = _format_dates(ledger, "recorded").convert_dtypes()
            tables[IDENTITIES_FILE] = read_identity_table(connection)
        protocol = {name: read_fact(connection, name) for name in ("protocol", "wordings")}
    tables = dict(**responses, **tables)  # Raises TypeError on a duplicate file name.
    files = {name: format_csv(table) for name, table in tables.items() if len(table)}
    if len(by_models := read_model_recognitions(study).trials):
        files["model_recognitions.csv"] = format_csv(by_models)
    if protocol["protocol"] and mode == "real":
        files["protocol.json"] = json.dumps(protocol, indent=1, ensure_ascii=False)
    simulated = any(table["simulated"].any() for table in tables.values() if "simulated" in table)
    note = None
    if simulated:
        note = "The people in this export are simulated: the study has no real ones yet."
    elif "participants.csv" in files and not files.keys() & responses.keys():
        note = "No real person's responses count yet. Only their runs are exported, and no simulated ones."
    return Export(files, simulated, note)


def read_participants(connection: Connection, mode: Mode) -> pd.DataFrame:
    """Return one row for each run, valid or not."""
    table = read_run_table(connection, mode)
    flags = [run_flags if isinstance(run_flags, dict) else {} for run_flags in table.pop("flags")]
    table["dropped_out"] = table["dropped_out"].astype("Int64")
    minutes = (table["finished"].astype(float) - table["started"].astype(float)) / 60
    counts = {flag: [run_flags.get(flag, 0) for run_flags in flags] for flag in FLAGS}
    return _format_dates(table.assign(minutes=minutes.round(2), **counts), "arrived", "started", "finished")


def iter_guesses(connection: Connection, study: Study, mode: Mode) -> Iterator[Guess]:
    """Yield every valid guess as typed, and an empty guess for a trial that has none."""
    if trials := read_valid_trials(connection, mode, "reveal"):
        vocabulary = read_vocabulary(connection, study)
        for participant, image, ordering, result in trials:
            for guess in result["guesses"] or [result | {"text": "", "chosen": True}]:
                yield Guess(
                    participant,
                    image,
                    ordering,
                    guess=guess["text"],
                    right=is_right(vocabulary, study.stimuli[image].label, guess),
                    shown=guess["shown"],
                    whole=guess["whole"],
                    seconds=guess["seconds"],
                    present=result.get("present"),
                )


def _build_orderings_table(connection: Connection, mode: Mode) -> pd.DataFrame:
    frozen = read_orderings(connection, mode)
    rows = ((r.name, r.image, rank, segment) for r in frozen for rank, segment in enumerate(r.segments, 1))
    return pd.DataFrame(sorted(rows), columns=["ordering", "image", "rank", "segment"])


def _format_dates(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    for column in columns:
        times = pd.to_datetime(table[column].astype(float), unit="s")
        table[column] = times.dt.strftime("%Y-%m-%dT%H:%M:%SZ")
    return table
