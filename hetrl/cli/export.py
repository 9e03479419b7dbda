"""`hetrl export`."""

from typing import Annotated

import typer

from hetrl.cli import console
from hetrl.cli.options import AsJson
from hetrl.spec.wording import within


def export(
    plan: Annotated[str, typer.Argument(metavar="PLAN", help="A saved plan, or one that you typed.")],
    target: Annotated[str, typer.Option("--to", metavar="TRAINER", help="What is to run it: verl.")],
    as_json: AsJson = False,
) -> None:
    """Print the command that runs a plan on verl, pinned to its nodes.

    A plan that verl cannot run is refused, with the reason.
    """
    from hetrl.spec.fields import read_choice
    from hetrl.spec.load import load_plan

    with within("--to"):
        read_choice(target, ("verl",))
    loaded = load_plan(plan)

    from hetrl.verl import export as verl

    with within(source=plan):
        exported = verl.export(loaded)
    if as_json:
        console.print_json({"overrides": exported.overrides, "env": exported.env})
    else:
        console.print_exactly(exported.script)
    for warning in exported.warnings:
        console.tell(f"Warning: {warning}")
