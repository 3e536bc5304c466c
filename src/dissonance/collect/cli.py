"""Commands that collect responses from people."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from dissonance.cli.console import Seed, StudyPath, print_lines, sanitize_text, show_progress

app = typer.Typer()

Backup = Annotated[Path, typer.Argument(metavar="FILE", help="The backup, a zip file.", show_default=False)]


@app.command()
def plan(
    study: StudyPath,
    people: Annotated[
        int, typer.Option(min=1, max=5000, help="How many have yet to start.", show_default=False)
    ],
) -> None:
    """Set the quotas in study.toml to what this many people can fill."""
    from dissonance.collect.api import plan_study
    from dissonance.collect.status import format_people

    fitted, status = plan_study(study, people)
    written = ", ".join(f"people = {n} under [{task}]" for task, n in fitted.quotas.items())
    print_lines(
        f"Saved {written}. That has places for {format_people(fitted.newcomer_count)}, besides any at work.",
        status,
    )


@app.command()
def serve(
    study: StudyPath,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in, without HTTPS.")] = "127.0.0.1",
    workers: Annotated[int, typer.Option(min=1, max=64, help="Server processes, for PostgreSQL.")] = 1,
) -> None:
    """Collect responses from people."""
    from dissonance.collect import api as collection

    # Print the secret only to a terminal, so that it stays out of a service's log.
    collection.serve(
        study, host=host, port=port, workers=workers, show_secret=sys.stdout.isatty(), print_lines=print_lines
    )


@app.command()
def simulate(
    study: StudyPath,
    url: Annotated[str | None, typer.Option(help="The study's running server. Default: start one.")] = None,
    people: Annotated[int | None, typer.Option(min=1, help="At most this many.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Forget earlier dry runs first.")] = False,
    seed: Seed = 0,
) -> None:
    """Fill the open slots with simulated people: a dry run."""
    from dissonance.collect import simulation

    with show_progress() as progress:
        result = simulation.simulate(study, url=url, seed=seed, people=people, fresh=fresh, progress=progress)
    print_lines(result)


@app.command()
def status(study: StudyPath) -> None:
    """Show how far collection has come, and what it still needs."""
    from dissonance.collect.api import study_status

    print_lines(study_status(study))


@app.command()
def close(
    study: StudyPath,
    task: Annotated[str, typer.Argument(help="Such as select.", show_default=False)],
    reopen: Annotated[bool, typer.Option("--reopen", help="Take people again.")] = False,
) -> None:
    """End a task before its quota is met, and go on with what there is."""
    from dissonance.collect.api import close_task

    print_lines(close_task(study, task, reopen=reopen))


@app.command()
def export(
    study: StudyPath,
    out: Annotated[Path | None, typer.Option(help="Default: STUDY/export.")] = None,
) -> None:
    """Write the responses as CSV files."""
    from dissonance.collect.api import export_study

    files = export_study(study, out)
    print_lines(*files if files else ["The study has no responses yet."])
    if any(file.parent.name == "private" for file in files):
        print_lines("Keep private/ to yourself: it links pseudonyms to recruiters' ids.")


@app.command()
def bonus(
    study: StudyPath,
    out: Annotated[Path | None, typer.Option(help="Default: STUDY/bonuses.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what is due.")] = False,
    final: Annotated[bool, typer.Option("--final", help="Settle cohorts that will never fill, too.")] = False,
    again: Annotated[
        int | None, typer.Option(min=1, max=10**6, help="Rewrite this batch's lost file.")
    ] = None,
    paid: Annotated[
        list[Path] | None,
        typer.Option(
            help="After a restore: the original study's directory, or a later bonus file that was paid."
        ),
    ] = None,
    none_paid: Annotated[
        bool, typer.Option("--none-paid", help="After a restore: no bonus was paid since the backup.")
    ] = False,
) -> None:
    """Write the bonuses that are due into files for the recruiter, each only once."""
    from dissonance.collect.bonus_files import write_bonuses
    from dissonance.collect.recruiters import PAYING_RECRUITERS, RECRUITERS, format_money
    from dissonance.collect.status import format_people

    result = write_bonuses(
        study, out, final=final, again=again, dry_run=dry_run, paid=paid or (), none_paid=none_paid
    )
    total, unsettled = (
        format_money(cents / 100, result.currency) for cents in (result.cents, result.unsettled_cents)
    )
    print_lines(f"{total} for {format_people(result.people)}." if result.people else "No bonus is due.")
    for file in () if dry_run else result.files:
        if file.recruiter in PAYING_RECRUITERS:
            posting = f"study {file.project}" if file.project else "their study"
            advice = f"Upload it once, to {posting} at {RECRUITERS[file.recruiter].title}. Each upload pays."
        else:
            advice = "These people were promised no bonus. The file only lists who would have won one."
        print_lines(file.path, f"  {advice}")
    if result.unsettled_cents:
        print_lines(
            f"{unsettled} waits in cohorts that are not full. If no more people will come, add --final."
        )


@app.command()
def reconcile(
    study: StudyPath,
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Prolific's export of each posting's submissions.")
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would change.")] = False,
) -> None:
    """Leave out submissions that were returned or rejected at Prolific."""
    from dissonance.collect import submissions

    print_lines(submissions.reconcile(study, files, dry_run=dry_run))
    if dry_run:
        print_lines("This was a dry run: nothing has changed.")


@app.command()
def rescore(study: StudyPath) -> None:
    """Score every guess again, with the synonyms now in study.toml."""
    from dissonance.collect import protocol

    result = protocol.rescore(study)
    print_lines(f"Trials recognised sooner: {result.sooner}. Later, or revoked: {result.later}.")
    if result.newer_rules:
        print_lines(
            "This study began under an earlier version's rules for typing errors. It now has today's."
        )


@app.command()
def erase(
    study: StudyPath,
    participant: Annotated[str, typer.Argument(help="A pseudonym or a recruiter's id.", show_default=False)],
    origin: Annotated[
        str | None, typer.Option("--from", help="Which import, if several have someone with this id.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
) -> None:
    """Delete one person's responses and ids, for good."""
    from dissonance.collect.api import erase_participant, find_participant

    person, debt = find_participant(study, participant, origin)
    if debt:
        print_lines(debt)
    if not yes:
        typer.confirm(sanitize_text(f"Erase {person.description}? This cannot be undone."), abort=True)
    erase_participant(study, participant, origin)
    print_lines(
        "Erased. Earlier exports, reports, bonus files and backups still hold them: replace or delete those."
    )


@app.command()
def backup(study: StudyPath, file: Backup) -> None:
    """Copy a study into one file, even while it is served."""
    from dissonance.collect.api import backup_study

    backup_study(study, file)
    print_lines(f"Wrote {file}. It holds the study's secret and recruiters' ids: keep it private.")


@app.command()
def restore(file: Backup, study: StudyPath) -> None:
    """Unpack a backup into a new study directory."""
    from dissonance.collect.api import restore_study

    print_lines(restore_study(file, study))
