"""What a step sends between its tasks, and how long that and the tasks' own traffic keep each link busy."""

from hetrl.cost.evaluator import Step
from hetrl.cost.schedule import Span, inputs
from hetrl.cost.topology import Floats
from hetrl.cost.transfers import batch_seconds
from hetrl.spec.workload import Task


def deliveries(step: Step) -> dict[Task, Span]:
    """For each task whose output leaves its node: from its end until the furthest reader has it."""
    spans = {}
    for source, layout in step.layouts.items():
        times = [batch_seconds(layout, step.layouts[reader]) for reader in _readers(step, source)]
        if any(times):
            spans[source] = Span(step.spans[source].end, max(times))
    return spans


def link_loads(step: Step) -> dict[str, Floats]:
    """Seconds on each of the topology's links, by task."""
    return {task: layout.loads for task, layout in step.layouts.items() if layout.loads is not None}


def _readers(step: Step, source: Task) -> list[Task]:
    return [task for task in step.layouts if source in inputs(task, step.layouts, asynchronous=False)]
