"""What a plan changes in the user's launch of verl, and what that gains."""

import json

from rich.console import Group
from rich.table import Column
from rich.text import Text

from hetrl.report.text import TIMES, grid, headings, paragraph, seconds
from hetrl.spec.plan import CHECK, Plan
from hetrl.verl.hook import VARIABLES_KEY
from hetrl.verl.placement import gpus_by_node

_SECTION = "actor_rollout_ref."  # which nearly every key starts with
_MOST_NODES = 4


def changes_view(plan: Plan) -> Group:
    """Of a plan that carries a launch."""
    assert plan.launch
    if not plan.launch.changes:
        searched = plan.search and plan.search.solver != CHECK
        return Group(
            paragraph(f"{'No better layout was found, so the' if searched else 'The'} launch is unchanged.")
        )
    table = grid(Column(overflow="fold"), Column(), Column())
    table.add_row(*headings("Changed", "From", "To"))
    for change in plan.launch.changes:
        if not change.key.startswith(VARIABLES_KEY):
            cells = change.key.removeprefix(_SECTION), _value(change.before), _value(change.after)
            table.add_row(*map(paragraph, cells))
    nodes = list(gpus_by_node(plan.launch.placement))
    more = f" and {len(nodes) - _MOST_NODES:,} more" if len(nodes) > _MOST_NODES else ""
    pinned = paragraph(f"It is pinned to {', '.join(nodes[:_MOST_NODES])}{more}.")
    return Group(_gain(plan, plan.launch.step_seconds), *[table] * (table.row_count > 1), pinned)


def _gain(plan: Plan, before: float | None) -> Text:
    if not plan.estimate:
        return Text()
    step = plan.estimate.step_seconds
    if before is None:
        return paragraph(
            f"With these changes the launch is predicted to start and fit, at {seconds(step)} a step."
        )
    gain = (f"{before / step:,.2f}{TIMES}", "bold green" if step < before else "bold yellow")
    times = f" as fast: {seconds(step)} a step, not {seconds(before)}."
    return Text.assemble("With these changes the launch is predicted to be ", gain, times)


def _value(value: object) -> str:
    return "unset" if value is None else json.dumps(value) if isinstance(value, dict | list) else str(value)
