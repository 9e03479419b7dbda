"""`hetrl export`."""

from typing import Annotated

import typer

from hetrl.cli import console
from hetrl.cli.shared_options import AsJson
from hetrl.spec.wording import within


def export(
    plan: Annotated[str, typer.Argument(metavar="PLAN", help="A saved plan, or one that you typed.")],
    target: Annotated[str, typer.Option("--to", metavar="TRAINER", help="What is to run it: verl.")],
    as_json: AsJson = False,
) -> None:
    """Print the command that runs a plan on verl, pinned to its nodes.

    A plan that was made from a script comes back as that script, with its changes.
    A plan that verl cannot run is refused, with the reason.
    """
    from hetrl.spec.fields import read_choice
    from hetrl.spec.load import load_plan

    with within("--to"):
        read_choice(target, ("verl",))
    loaded = load_plan(plan)

    from hetrl.backends.verl import export as verl

    with within(source=plan):
        exported = verl.export(loaded, plan)
        answer = exported.to_dict() if as_json else exported.script
    console.print_exactly(answer) if isinstance(answer, str) else console.print_json(answer)
    if exported.launch and not as_json:
        from hetrl.report.changes import changes_view

        console.tell_view(changes_view(loaded))
    for warning in exported.warnings:
        console.tell(f"Warning: {warning}")
