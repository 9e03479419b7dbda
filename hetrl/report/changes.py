"""What a plan changes in the user's launch of verl, and what that gains."""

import json
from typing import NamedTuple

from rich.console import Group
from rich.table import Column
from rich.text import Text

from hetrl.report.text import TIMES, grid, headings, paragraph, seconds
from hetrl.spec.plan import CHECK, Plan
from hetrl.verl.hook import VARIABLES_KEY
from hetrl.verl.placement import gpus_by_node

_SECTION = "actor_rollout_ref."  # which nearly every key starts with
_MOST_NODES = 4


class LaunchChanges(NamedTuple):
    verdict: Text
    rows: list[tuple[str, str, str]]  # a key, and its values before and after
    pinning: str = ""


def changes_view(plan: Plan) -> Group:
    verdict, rows, pinning = launch_changes(plan)
    table = grid(Column(overflow="fold"), Column(), Column())
    table.add_row(*headings("Changed", "From", "To"))
    for cells in rows:
        table.add_row(*map(paragraph, cells))
    return Group(verdict, *[table] * bool(rows), *[paragraph(pinning)] * bool(pinning))


def launch_changes(plan: Plan) -> LaunchChanges:
    """Of a plan that carries a launch."""
    assert plan.launch
    if not plan.launch.changes:
        searched = plan.search and plan.search.solver != CHECK
        start = "No better layout was found, so the" if searched else "The"
        return LaunchChanges(paragraph(f"{start} launch is unchanged."), [])
    rows = [
        (change.key.removeprefix(_SECTION), _value(change.before), _value(change.after))
        for change in plan.launch.changes
        if not change.key.startswith(VARIABLES_KEY)
    ]
    nodes = list(gpus_by_node(plan.launch.placement))
    more = f" and {len(nodes) - _MOST_NODES:,} more" if len(nodes) > _MOST_NODES else ""
    pinning = f"It is pinned to {', '.join(nodes[:_MOST_NODES])}{more}."
    return LaunchChanges(_gain(plan, plan.launch.step_seconds), rows, pinning)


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
