"""`hetrl report`."""

from typing import Annotated

import typer

from hetrl.cli import console
from hetrl.cli.destination import check_destination, is_standard_output
from hetrl.cli.shared_options import AsJson, named_as_typed
from hetrl.errors import InputError, NoFitError


def report(
    plan: Annotated[str, typer.Argument(metavar="PLAN", help="A saved plan, or one that you typed.")],
    output: Annotated[
        str, typer.Option("-o", metavar="FILE", help="The HTML file to write, or - to print it.")
    ],
    comparison: Annotated[
        str | None,
        typer.Option(
            "--comparison", metavar="FILE", help="What `hetrl compare --json` printed, to draw too."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Draw a plan as one HTML file that works offline.

    The plan is evaluated afresh. One that does not fit is drawn too.
    """
    from hetrl.spec.load import load_comparison, load_plan
    from hetrl.spec.output import write_whole

    loaded = load_plan(plan)
    solvers = None if comparison is None else load_comparison(comparison)
    if output != "-":
        check_destination(output, filter(None, (plan, comparison)), "report")
    printed = output == "-" or is_standard_output(output)
    if printed and as_json:
        raise InputError("is standard output, which --json needs for itself; name a file", "-o")

    from hetrl import planner
    from hetrl.report.html import document

    with named_as_typed(flags={}, files={"plan": plan}):
        evaluated = planner.evaluate(loaded)
    page, estimate = document.report(evaluated, solvers), evaluated.estimate
    assert estimate is not None
    if printed:
        console.print_exactly(page)
    else:
        write_whole(output, page + "\n")
        if as_json:
            console.print_json({"path": output, "step_seconds": estimate.step_seconds, "fits": estimate.fits})
        else:
            console.tell(f"Saved the report to {output}")

    if estimate.fits == "no":
        raise NoFitError("\n  ".join(["this plan does not fit in memory", *estimate.warnings]))
    for warning in estimate.warnings:
        console.tell(f"Warning: {warning}")
