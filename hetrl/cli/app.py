"""The commands, and the exit code of each kind of failure."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from hetrl.cli import (
    apply,
    calibrate,
    check,
    compare,
    console,
    evaluate,
    explain,
    export,
    plan,
    profile,
    recount,
    report,
    serve,
    show,
)
from hetrl.errors import HetRLError, NoFitError, RunError

_BAD_INPUT = 2
_EXIT_CODES = {NoFitError: 3, RunError: 4}

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # a framed error would break the user's paths across lines
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(plan.plan)
app.command()(evaluate.evaluate)
app.command()(explain.explain)
app.command()(compare.compare)
app.command()(report.report)
app.command(context_settings=calibrate.SETTINGS)(profile.profile)
app.command()(apply.apply)
app.command(context_settings=calibrate.SETTINGS)(calibrate.calibrate)
app.command()(export.export)
app.command()(check.check)
app.add_typer(show.app, name="show")
app.command()(serve.serve)
app.command(hidden=True)(recount.recount)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        console.print_line(f"hetrl {version('hetrl')}")
        raise typer.Exit


@app.callback()
def _hetrl(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Plan reinforcement learning of language models on mixed GPUs and uneven networks.

    To see a plan, run: hetrl plan --example
    """


def run(arguments: Sequence[str]) -> None:
    """Runs one command, and exits."""
    try:
        app(arguments, prog_name="hetrl")
    except HetRLError as error:
        console.tell(f"Error: {error}")
        sys.exit(next((code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)), _BAD_INPUT))
