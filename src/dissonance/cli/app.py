"""The command line: parse, call one workflow, print.

Commands import their workflow when they run, so that `--help` starts quickly.
"""

import gc
import io
import signal
import sys
from typing import Annotated

import typer

from dissonance import __version__
from dissonance.cli.console import print_lines, print_warnings, sanitize_text
from dissonance.collect import cli as collect
from dissonance.errors import DissonanceError
from dissonance.lenses.concepts import cli as concepts
from dissonance.lenses.grid import cli as grid
from dissonance.lenses.segments import disable_pot_backends
from dissonance.lenses.similarity import cli as similarity
from dissonance.scorecards import cli as scorecard
from dissonance.workflows import causality_cli as causality
from dissonance.workflows import cli as workflows
from dissonance.workflows import judgments_cli as judgments

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for commands in (scorecard, workflows, collect, concepts, judgments, similarity, grid):
    app.add_typer(commands.app)
app.add_typer(causality.app, name="causality")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print_lines(__version__)
        raise typer.Exit


@app.callback()
def _apply_options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Measure how far a vision model is from people."""
    context.with_resource(print_warnings())
    disable_pot_backends()


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return "The command ran out of memory." if isinstance(error, MemoryError) else str(error)


def main() -> None:
    # Where output is piped on Windows, its encoding lacks letters such as κ.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # Imports make many objects and no garbage; scanning them takes a third of a short command's time.
    gc.set_threshold(100_000)
    # SIGTERM then runs the same cleanup as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="dissonance")
    except (DissonanceError, OSError, MemoryError) as error:
        sys.exit(f"Error: {sanitize_text(_describe_error(error))}")
    except ModuleNotFoundError as error:
        sys.exit(
            f"Error: This command needs the package {error.name}, which is not installed. An installation "
            "for the study server alone lacks it: use a full one, from `pip install .`."
        )
    finally:
        # This skips the garbage collection at exit. PyTorch's Triton would list them as leaks.
        if "torch" not in sys.modules:
            gc.freeze()
