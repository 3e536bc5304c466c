"""The public functions that serve, monitor, export and maintain a study.

Heavy modules are imported inside functions, so that `status` starts quickly.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dissonance.arguments import validate_arguments
from dissonance.collect.bonus_files import mark_restored
from dissonance.collect.enrolment import create_token
from dissonance.collect.payments import backfill_ledger_slots, describe_debt
from dissonance.collect.preparation import QuotaPlan, fit_quotas, set_task_closed, write_quotas
from dissonance.collect.recruiters import build_links
from dissonance.collect.status import StudyStatus, read_status
from dissonance.errors import warn
from dissonance.io.files import PathLike, discard_temporary_files, replace_outputs
from dissonance.study.database import PRE_MOVE_FILE, Connection, open_sqlite_transaction, open_transaction
from dissonance.study.directory import Study, open_study
from dissonance.study.identity_queries import StoredPerson, delete_person, find_person
from dissonance.study.ledger_queries import delete_reserved_bonuses
from dissonance.study.participant_text import ParticipantText
from dissonance.study.run_queries import read_run
from dissonance.study.trial_queries import read_ordering_names


@validate_arguments
def study_status(study: PathLike) -> StudyStatus:
    """Say how far collection has come, and how many people and minutes it still needs.

    It only reads, so it is safe while the study is served.

    Parameters
    ----------
    study : Study or path
        The study, or its directory.

    Returns
    -------
    StudyStatus
        Progress by task, counts of people, and the next step. It prints as `dissonance status` does.

    Examples
    --------
    >>> status = dn.study_status("study")
    >>> {task.task: task.people_needed for task in status.tasks}
    {'select': 5, 'reveal': 10}
    """
    return read_status(open_study(study))


def plan_study(path: PathLike, people: int) -> tuple[QuotaPlan, StudyStatus]:
    """Set the quotas in `study.toml` to the largest that `people` new participants can fill."""
    study = open_study(path)
    with open_transaction(study, "read") as connection:
        plan = fit_quotas(connection, study, people)
    write_quotas(study, plan.quotas)
    return plan, study_status(path)


def close_task(path: PathLike, task: str, *, reopen: bool = False) -> StudyStatus:
    """Stop or, with `reopen`, resume enrolment for `task`. Closing it opens the next task."""
    study = open_study(path)
    with open_transaction(study) as connection:
        set_task_closed(connection, study, task, closed=not reopen)
    return read_status(study)


def serve(
    path: PathLike, *, host: str, port: int, workers: int, show_secret: bool, print_lines: Callable[..., None]
) -> None:
    """Serve a study until interrupted."""
    from dissonance.collect.server.hosting import serve_forever

    study = open_study(path)
    recruiter = study.settings.recruiter.name

    def announce(local_url: str, network_urls: list[str]) -> None:
        link_suffixes = build_links(study)
        lines = [
            (name, url + suffix)
            for name, suffix in link_suffixes.items()
            for url in network_urls or [local_url]
        ]
        if recruiter == "link":
            lines += [("kiosk", f"{local_url}{suffix}?kiosk") for suffix in link_suffixes.values()]
        key = f"#{study.secret}" if show_secret else f" (the secret is in {study.path / 'secret'})"
        print_lines(
            *(f"{name.capitalize() + ':':13} {url}" for name, url in lines),
            f"Dashboard:    {local_url}dashboard{key}",
        )
        if recruiter != "link" and study.settings.text.consent == ParticipantText().consent:
            print_lines(
                "The consent form is still the default. Put your approved text under [text] in study.toml."
            )
        print_lines(read_status(study, served=True))

    serve_forever(study, host, port, workers, announce)


@contextmanager
def serve_study_in_background(study: PathLike) -> Iterator[str]:
    """Serve a study on loopback from a background thread. Yields its URL, which ends in a slash."""
    from dissonance.collect.server.hosting import serve_in_background

    with serve_in_background(open_study(study)) as url:
        yield url


def create_preview_link(path: PathLike, url: str, tasks: dict[str, Sequence[str]]) -> tuple[str, str]:
    """Create a preview run of `tasks`, each on its listed images. Returns its id and its URL."""
    from dissonance.collect.previews import start_preview

    study = open_study(path)
    participant = start_preview(study, tasks)
    return participant, f"{url}#{create_token(study, participant)}"


def has_finished(study: PathLike, participant: str) -> bool:
    """Return whether the run of `participant` has ended, with any status."""
    with open_transaction(open_study(study), "read") as connection:
        run = read_run(connection, participant)
    return run is not None and run.status not in ("arrived", "active")


@validate_arguments
def export_study(study: PathLike, out: PathLike | None = None) -> list[Path]:
    """Write a study's responses, runs and ledger as CSV files that only you can read.

    A new export replaces an earlier one in the same directory, but never a file of your own. People appear
    under pseudonyms, except in `private/recruiter_ids.csv`.

    Parameters
    ----------
    study : Study or path
        The study, or its directory.
    out : path, optional
        The directory to write to. By default, `export/` in the study's directory.

    Returns
    -------
    list of Path
        The files. A table with no rows has none.

    Warns
    -----
    DissonanceWarning
        If the people in it are simulated, or if no real person's responses count yet.

    Examples
    --------
    >>> [file.name for file in dn.export_study("study")][:2]
    ['selections.csv', 'recognitions.csv']
    """
    from dissonance.collect.exports import IDENTITIES_FILE, read_export

    opened_study = open_study(study)
    output_directory = Path(out) if out else opened_study.path / "export"
    export = read_export(opened_study)
    if IDENTITIES_FILE in export.files:
        (output_directory / IDENTITIES_FILE).parent.mkdir(0o700, parents=True, exist_ok=True)
    written = replace_outputs(output_directory, "export", export.files.items(), private=True)
    if export.note:
        warn(export.note)
    return written


def find_participant(
    path: PathLike, participant_id: str, origin: str | None = None
) -> tuple[StoredPerson, str]:
    """Return the person whom `erase_participant` would erase, and any pay that they are owed."""
    study = open_study(path)
    with open_transaction(study, "read") as connection:
        person = find_person(connection, participant_id, origin)
        return person, describe_debt(connection, study, person.participant) if person.participant else ""


def erase_participant(path: PathLike, participant_id: str, origin: str | None = None) -> None:
    """Delete one person's responses and ids from the database and from `PRE_MOVE_FILE`."""
    from dissonance.study.backup import discard_unfinished_backup

    study = open_study(path)
    # These may wait for a backup or an export, and the transaction would block the server meanwhile.
    discard_unfinished_backup(study)
    discard_temporary_files(study.path / "export")
    with open_transaction(study) as connection:
        person = find_person(connection, participant_id, origin)
        erase_person(connection, study, person)
        if (study.path / PRE_MOVE_FILE).exists():
            with open_sqlite_transaction(study.path / PRE_MOVE_FILE) as retained:
                erase_person(retained, study, person)
        frozen = person.has_selections and read_ordering_names(connection, "real")
    if frozen:
        warn("The orderings are frozen as reveal shows them, so clicks that went into them remain there.")


def erase_person(connection: Connection, study: Study, person: StoredPerson) -> None:
    """Delete a person's rows. The ledger keeps the paid amounts and slots, under the pseudonym."""
    if person.participant:
        backfill_ledger_slots(connection, study, person.participant)
        delete_reserved_bonuses(connection, person.participant)
    delete_person(connection, person)


def backup_study(study: PathLike, file: PathLike) -> None:
    from dissonance.study.backup import write_backup

    write_backup(open_study(study), Path(file))


def restore_study(file: PathLike, study: PathLike) -> StudyStatus:
    from dissonance.study.backup import restore

    restored = restore(Path(file), Path(study))
    mark_restored(restored, Path(file))
    return read_status(restored)
