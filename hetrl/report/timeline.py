"""When each task and each weight move runs within one step."""

from rich.table import Column, Table

from hetrl.report.bar import Bar
from hetrl.report.text import LABEL_WIDTH, grid, headings, line, seconds
from hetrl.spec.plan import IN_TRANSIT, OTHER, Estimate, TaskEstimate
from hetrl.spec.workload import TRAINING_TASKS

_NOTABLE = 0.02  # of the step


def timeline(estimate: Estimate) -> Table:
    least = _NOTABLE * estimate.step_seconds
    waits = {task for task, own in estimate.tasks.items() if (own.network_seconds or 0) > least}
    table = grid(
        Column(width=LABEL_WIDTH), Column(ratio=1), *(Column(justify="right") for _ in range(1 + bool(waits)))
    )
    table.add_row(*headings("Timeline", "One step", seconds(estimate.step_seconds)))

    def add(name: str, span: TaskEstimate, style: str) -> None:
        start, length = span.start_seconds / estimate.step_seconds, span.seconds / estimate.step_seconds
        waiting = [line(f"{seconds(span.network_seconds or 0)} on links", "yellow")] if name in waits else []
        table.add_row(line(name), Bar(start, start + length, style), line(seconds(span.seconds)), *waiting)

    for task, span in sorted(estimate.tasks.items(), key=lambda entry: entry[1].start_seconds):
        add(task, span, "cyan" if task == "rollout" else "magenta" if task in TRAINING_TASKS else "blue")
    if moves := [
        move for move in estimate.transfers if move.seconds and move.name not in (OTHER, IN_TRANSIT)
    ]:
        # They follow one another at the end of the step, so one row shows them all.
        start, length = min(move.start_seconds for move in moves), sum(move.seconds for move in moves)
        add("new weights", TaskEstimate(start_seconds=start, seconds=length), "yellow")
    for own in (transfer for transfer in estimate.transfers if transfer.name in (OTHER, IN_TRANSIT)):
        name, style = (OTHER, "white") if own.name == OTHER else ("in transit", "yellow")
        add(name, TaskEstimate(start_seconds=own.start_seconds, seconds=own.seconds), style)
    return table
