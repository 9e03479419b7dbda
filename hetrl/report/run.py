"""A run as a person follows it: where it is placed, each step, and predicted times beside measured ones."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from rich.console import Group
from rich.table import Column, Table

from hetrl.report.text import grid, headings, line, paragraph, seconds
from hetrl.spec.metrics import StepRecord
from hetrl.spec.plan import IN_TRANSIT, OTHER, Plan
from hetrl.spec.wording import counted


def placement_view(rows: Sequence[Mapping[str, Any]]) -> Table:
    table = grid(Column(), Column(), Column(ratio=1))
    table.add_row(*headings("GPU", "Ray node", "Tasks"))
    for row in rows:
        table.add_row(line(row["gpu"]), line(row["address"]), paragraph(", ".join(row["tasks"])))
    return table


def step_line(record: StepRecord, steps: int) -> str:
    parts = [f"Step {record.step:>{len(str(steps))}}/{steps}", f"reward {record.reward:7.3f}"]
    parts += [] if record.kl is None else [f"KL {record.kl:.4f}"]
    return "  ".join(
        [*parts, f"response {record.response_tokens_mean:,.0f} tokens", seconds(record.step_seconds)]
    )


def times(plan: Plan, records: Sequence[StepRecord]) -> dict[str, dict[str, float]]:
    """Medians, without warm-up unless there is nothing else. `records` are of this plan."""
    assert plan.estimate
    usual, estimate = [record for record in records if not record.warm_up] or records, plan.estimate
    moving = sum(
        transfer.seconds for transfer in estimate.transfers if transfer.name not in (OTHER, IN_TRANSIT)
    )
    rows: dict[str, tuple[float, list[float]]] = {
        task: (predicted.seconds, [record.task_seconds[task] for record in usual])
        for task, predicted in sorted(estimate.tasks.items(), key=lambda entry: entry[1].start_seconds)
    }
    rows["weight_move"] = moving, [record.weight_move_seconds for record in usual]
    rows["step"] = estimate.step_seconds, [record.step_seconds for record in usual]
    return {
        name: {"predicted_seconds": one, "measured_seconds": median(many)}
        for name, (one, many) in rows.items()
    }


def times_view(plan: Plan, records: Sequence[StepRecord]) -> Group:
    table = grid(Column(), Column(justify="right"), Column(justify="right"))
    table.add_row(
        *headings("Task", "Predicted", "Measured on CPU" if records[-1].device == "cpu" else "Measured")
    )
    for name, row in times(plan, records).items():
        table.add_row(
            *(line(text, "bold" * (name == "step")) for text in (name, *map(seconds, row.values())))
        )
    return Group(table)


def reward_line(records: Sequence[StepRecord]) -> str:
    count = max(1, len(records) // 10)
    first, last = (
        sum(record.reward for record in part) / count for part in (records[:count], records[-count:])
    )
    return f"Reward went from {first:.3f} to {last:.3f}, as the mean of {counted(count, 'step')} at each end."
