"""Hands a finished plan to the user."""

from typing import TYPE_CHECKING

from hetrl.cli import console
from hetrl.cli.destination import is_standard_output
from hetrl.errors import NoFitError

if TYPE_CHECKING:
    from hetrl.spec.plan import Plan


def deliver(plan: "Plan", output: str | None, as_json: bool) -> None:
    """Saves and prints the plan, even one that does not fit: its figures show what to change."""
    from rich.console import Group

    from hetrl.report.changes import changes_view
    from hetrl.report.terminal import PlanView

    if output is not None and is_standard_output(output):
        output, as_json = None, True
    if output is not None:
        plan.save(output)
    if as_json:
        console.print_json(plan.to_dict())
    else:
        console.print_view(PlanView(plan))
        if plan.launch:
            console.print_view(Group("", changes_view(plan)))
        if output is not None:
            console.tell(f"Saved the plan to {output}")

    assert plan.estimate is not None
    if plan.estimate.fits == "no":
        raise NoFitError("\n  ".join(["this plan does not fit in memory", *plan.estimate.warnings]))
    for warning in plan.estimate.warnings:
        console.tell(f"Warning: {warning}")
