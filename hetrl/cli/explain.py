"""`hetrl explain`."""

from typing import Annotated, Any

import typer

from hetrl.cli import console
from hetrl.cli.shared_options import SEARCH_FLAGS, AsJson, Evaluations, TimeLimit, named_as_typed


def explain(
    plan: Annotated[str, typer.Argument(metavar="PLAN", help="A saved plan, or one that you typed.")],
    time_limit: TimeLimit = None,
    evaluations: Evaluations = None,
    as_json: AsJson = False,
) -> None:
    """Show the changes that would help a plan most, each planned again and priced.

    Each search has the limits to itself. Ctrl-C shows the changes so far.
    """
    from hetrl.spec.load import load_plan

    loaded = load_plan(plan)

    from hetrl import explainer
    from hetrl.cli.progress import live_progress
    from hetrl.report.explanation import explanation_view

    limits: dict[str, Any] = {"time_limit_seconds": time_limit, "evaluations": evaluations}
    with named_as_typed(SEARCH_FLAGS, {"plan": plan}), live_progress() as progress:
        found = explainer.explain(loaded, progress=progress, **limits)
    console.print_json(found.to_dict()) if as_json else console.print_view(explanation_view(found))
