"""Bonus files, one for each batch and posting, and the recovery of payments made after a backup.

Each batch also writes a copy of the ledger's bonuses to `LEDGER_COPY`. If that is lost with the database, the
bonus files still give each person's amount, but not the slots.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from dissonance.collect.payments import format_amount, list_due_bonuses, read_ledger_bonuses, record_batch
from dissonance.collect.protocol import check_protocol
from dissonance.collect.recruiters import is_prolific_id
from dissonance.errors import DissonanceError, format_list, warn
from dissonance.io.files import PathLike, write_atomically
from dissonance.io.text import read_text
from dissonance.study.database import Connection, open_transaction, read_fact, write_fact
from dissonance.study.directory import Study, acquire_lock_or_fail, open_study
from dissonance.study.identity_queries import list_identities
from dissonance.study.ledger_queries import Bonus, insert_bonuses, read_batch, read_last_batch

BONUS_DIRECTORY = "bonuses"
LEDGER_COPY = "bonuses-paid.json"
RESTORED_FILE = "restored.txt"
"""Marks a restored study until `bonus` is run with `--paid` or `--none-paid`."""
_FILE_NAME = re.compile(r"bonus-(\d{3,6})-.*\.csv")
_LINE = re.compile(r"([\w.@-]+),(\d{1,6}(?:\.\d\d?)?)")


@dataclass(frozen=True)
class BonusFile:
    path: Path
    recruiter: str
    project: str
    """The recruiter's id for the posting, if the link gave one."""
    cents: dict[str, int]
    """By the recruiter's id for each person, or else by pseudonym."""


@dataclass(frozen=True)
class Bonuses:
    files: list[BonusFile]
    """In a dry run, those that would be written."""
    unsettled_cents: int
    """The amount that `final=True` would add."""
    currency: str

    @property
    def cents(self) -> int:
        return sum(sum(file.cents.values()) for file in self.files)

    @property
    def people(self) -> int:
        return sum(len(file.cents) for file in self.files)


def write_bonuses(
    path: PathLike,
    out: PathLike | None = None,
    *,
    final: bool = False,
    again: int | None = None,
    dry_run: bool = False,
    paid: Sequence[Path] = (),
    none_paid: bool = False,
) -> Bonuses:
    """Record the due bonuses in the ledger and write their files, or rewrite the batch numbered `again`.

    A restored study requires either `paid`, the payments made after its backup, or `none_paid`.
    """
    study = open_study(path)
    if again and final:
        raise DissonanceError(
            f"--again {again} rewrites an existing batch, so it cannot be combined with --final."
        )
    if paid and none_paid:
        raise DissonanceError("--paid cannot be combined with --none-paid.")
    output_directory = Path(out) if out else study.path / BONUS_DIRECTORY
    is_confirmed = bool(paid) or none_paid
    with acquire_lock_or_fail(study, "bonus"):
        with open_transaction(study) as connection:
            check_protocol(connection, study)
            insert_bonuses(connection, read_ledger_copy(study.path))
            for paid_path in paid:
                record_paid(connection, study, paid_path)
            batch = again or _create_batch(
                connection, study, output_directory, final=final, is_confirmed=is_confirmed
            )
            files = _build_files(connection, batch, output_directory) if batch else []
            if again and again > read_last_batch(connection):
                raise DissonanceError(
                    f"--again {again}: the ledger has no batch {again}; its last is "
                    f"{read_last_batch(connection)}."
                )
            due, final_due = (
                sum_payable_cents(connection, study, final=is_final) for is_final in (False, True)
            )
            ledger_bonuses = read_ledger_bonuses(connection, study)
            if dry_run:
                connection.rollback()
            elif files:
                output_directory.mkdir(0o700, parents=True, exist_ok=True)
        if batch and not dry_run:
            _write_batch(study, batch, files, ledger_bonuses)
        if is_confirmed and not dry_run:
            (study.path / RESTORED_FILE).unlink(missing_ok=True)
    return Bonuses(files, final_due - due, study.settings.recruiter.currency)


def sum_payable_cents(connection: Connection, study: Study, *, final: bool = False) -> int:
    return sum(bonus.cents for bonus in _list_payable_bonuses(connection, study, final=final))


def _list_payable_bonuses(connection: Connection, study: Study, *, final: bool) -> list[Bonus]:
    """Omit Prolific previews, which stored studies hold as runs: Prolific rejects a file with such an id."""
    from_prolific = list_identities(connection, recruiter="prolific")
    previews = {row.participant for row in from_prolific if not is_prolific_id(row.recruiter_id)}
    due = list_due_bonuses(connection, study, final=final)
    return [bonus for bonus in due if bonus.participant not in previews]


def _create_batch(
    connection: Connection, study: Study, output_directory: Path, *, final: bool, is_confirmed: bool
) -> int | None:
    """Record the due bonuses and return their batch number; None if none is due."""
    if unwritten := read_fact(connection, "unwritten batch"):
        raise DissonanceError(
            f"Batch {unwritten} is in the ledger, but was interrupted before its file was written. "
            f"Write it with --again {unwritten}."
        )
    if unknown := {b.image for b in read_ledger_bonuses(connection, study) if b.ordering is None}:
        warn(
            f"An erased participant had a bonus for {format_list(sorted(unknown), 3)}, and the ledger does "
            "not record its ordering. Those images' unpaid slots are settled only with --final."
        )
    due = _list_payable_bonuses(connection, study, final=final)
    if not due:
        return None
    require_complete_ledger(connection, study, is_confirmed=is_confirmed)
    batch = read_last_batch(connection) + 1
    if existing := sorted(output_directory.glob(f"bonus-{batch:03}-*.csv")):
        raise DissonanceError(
            f"{existing[0]} exists, but is not in this study's ledger. If it is another study's, use another "
            "--out. If it was paid after a backup that you have restored, name it with --paid."
        )
    record_batch(connection, batch, due)
    write_fact(connection, "unwritten batch", batch)
    return batch


def _build_files(connection: Connection, batch: int, output_directory: Path) -> list[BonusFile]:
    """Group the bonuses of `batch` by posting, since recruiters pay one posting at a time."""
    postings: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in read_batch(connection, batch):
        postings[row.recruiter or "link", row.project or ""][row.recruiter_id or row.participant] += row.cents
    per_recruiter = Counter(recruiter for recruiter, _ in postings)
    files = []
    for (recruiter, project), cents in sorted(postings.items()):
        name = f"{recruiter}-{project}" if project and per_recruiter[recruiter] > 1 else recruiter
        files.append(
            BonusFile(output_directory / f"bonus-{batch:03}-{name}.csv", recruiter, project, dict(cents))
        )
    return files


def _write_batch(study: Study, batch: int, files: list[BonusFile], ledger_bonuses: list[Bonus]) -> None:
    """Write the files of `batch` after its commit, since a file without ledger rows could be paid twice."""
    try:
        copy_ledger(study, ledger_bonuses)
        for file in files:
            lines = (f"{person},{format_amount(cents)}\n" for person, cents in sorted(file.cents.items()))
            write_atomically(file.path, "".join(lines), private=True)
    except OSError as error:
        raise DissonanceError(
            f"Batch {batch} is in the ledger, but {error.filename} could not be written: {error.strerror}. "
            f"Write it with --again {batch}."
        ) from None
    with open_transaction(study) as connection:
        if read_fact(connection, "unwritten batch") == batch:
            write_fact(connection, "unwritten batch", 0)


def mark_restored(study: Study, backup: Path) -> None:
    text = f"Restored from {backup.name}. `dissonance bonus` will ask what was paid after that backup.\n"
    write_atomically(study.path / RESTORED_FILE, text)


def copy_ledger(study: Study, bonuses: list[Bonus]) -> None:
    text = json.dumps([asdict(bonus) for bonus in bonuses])
    write_atomically(study.path / LEDGER_COPY, text, private=True)


def read_ledger_copy(directory: Path) -> list[Bonus]:
    file = directory / LEDGER_COPY
    try:
        return TypeAdapter(list[Bonus]).validate_json(file.read_bytes()) if file.exists() else []
    except ValidationError:
        raise DissonanceError(
            f"{file} is damaged. Move it out of the study, and pass the bonus files with --paid."
        ) from None


def require_complete_ledger(connection: Connection, study: Study, *, is_confirmed: bool) -> None:
    """Raise if a payment may be missing from the ledger."""
    last = read_last_batch(connection)
    if newer := [
        file.name for file in _list_bonus_files(study.path / BONUS_DIRECTORY) if _parse_batch(file) > last
    ]:
        raise DissonanceError(
            f"The ledger is older than {format_list(newer)} in {study.path / BONUS_DIRECTORY}. Pass each "
            "paid file with --paid, and move the unpaid ones out of that directory."
        )
    if (study.path / RESTORED_FILE).exists() and not is_confirmed:
        raise DissonanceError(
            f"{study.path} was restored from a backup, so its ledger lacks any later payment. If there was "
            "one, pass --paid with the original study's directory or the later bonus files. Otherwise pass "
            "--none-paid."
        )


def record_paid(connection: Connection, study: Study, path: Path) -> None:
    """Record the payments in `path`: the original study, a directory of bonus files, or one file."""
    if (path / "manifest.json").exists():
        if path.samefile(study.path) or open_study(path).manifest != study.manifest:
            raise DissonanceError(f"--paid {path} is not the study from which {study.path} was restored.")
        insert_bonuses(connection, read_ledger_copy(path))
        files = _list_bonus_files(path / BONUS_DIRECTORY)
    elif path.is_dir():
        files = _list_bonus_files(path)
        if not files:
            raise DissonanceError(f"--paid {path} is neither a study nor a directory of bonus files.")
    elif path.is_file() and _FILE_NAME.fullmatch(path.name):
        files = [path]
    else:
        raise DissonanceError(
            f"--paid {path} is neither a directory nor a file with a name like bonus-002-prolific.csv."
        )
    last = read_last_batch(connection)
    for file in files:
        unmatched = _record_file(connection, study, file)
        if unmatched and _parse_batch(file) > last:
            warn(
                f"{file.name} paid {format_list(unmatched, 3)} for answers that this study does not hold. "
                "The file does not identify their slots, so those slots can pay a bonus again."
            )


def _record_file(connection: Connection, study: Study, file: Path) -> list[str]:
    """Match each amount in `file` with that person's wins. Returns the ids that were paid for more."""
    batch = _parse_batch(file)
    pseudonyms = {row.recruiter_id: row.participant for row in list_identities(connection)}
    in_ledger = {b.participant for b in read_ledger_bonuses(connection, study) if b.batch == batch}
    settled = list_due_bonuses(connection, study)
    wins = defaultdict(list)  # Bonuses of full cohorts come first, since every batch includes them.
    for bonus in dict.fromkeys([*settled, *list_due_bonuses(connection, study, final=True)]):
        wins[bonus.participant].append(bonus)
    matched, unmatched = [], []
    for person, cents in _read_lines(file):
        participant = pseudonyms.get(person, person)
        if participant not in in_ledger:
            count = cents // max(1, study.settings.reveal.bonus_cents)
            matched += wins[participant][:count]
            if len(wins[participant]) < count:
                unmatched.append(person)
    record_batch(connection, batch, matched)
    return unmatched


def _read_lines(file: Path) -> list[tuple[str, int]]:
    """Return each line's id and cents."""
    lines = []
    for line in read_text(file).split():
        match = _LINE.fullmatch(line)
        if not match:
            raise DissonanceError(f"{file} has {line[:60]!r}, where `bonus` writes lines of id,amount.")
        lines.append((match[1], round(100 * float(match[2]))))
    return lines


def _list_bonus_files(directory: Path) -> list[Path]:
    return sorted(file for file in directory.glob("bonus-*") if _FILE_NAME.fullmatch(file.name))


def _parse_batch(file: Path) -> int:
    return int(file.name.split("-")[1])
