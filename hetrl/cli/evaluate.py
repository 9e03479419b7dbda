"""`hetrl evaluate`."""

from typing import Annotated

import typer

from hetrl.cli.destination import check_destination, output_plan
from hetrl.cli.shared_options import AsJson, Output, named_as_typed


def evaluate(
    plan: Annotated[str, typer.Argument(metavar="PLAN", help="A saved plan, or one that you typed.")],
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Predict a plan's step time and memory afresh.

    Choices that the plan leaves out are filled in with the best that fit.
    """
    from hetrl.spec.load import load_plan

    loaded = load_plan(plan)
    if output is not None:
        check_destination(output)

    from hetrl import planner

    with named_as_typed(flags={}, files={"plan": plan}):
        evaluated = planner.evaluate(loaded)
    output_plan(evaluated, output, as_json)
