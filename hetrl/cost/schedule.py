"""When each task runs: a GPU runs one task at a time, in the order that the plan gives."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from hetrl.cost.layout import Layout
from hetrl.cost.residency import offload_seconds
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Floats
from hetrl.spec.workload import NEEDS, Task

# A token's id and its log-probability from rollout; one fp32 figure a token from a forward task.
_BATCH_BYTES = {"rollout": 8, "forward": 4}

Predecessors = dict[Task, list[Task]]
"""For each task, in order, those that must end before it starts."""


class Span(NamedTuple):
    start: float
    seconds: float

    @property
    def end(self) -> float:
        return self.start + self.seconds


class Schedule(NamedTuple):
    spans: dict[Task, Span]
    end: float  # when all tasks, and the batches that they send, are done


def schedule(
    layouts: Mapping[Task, Layout], order: Sequence[Task], offloaded: Collection[Task], asynchronous: bool
) -> Schedule:
    """In async mode rollout makes the next step's batch, so no task of this step waits for it."""
    masks, in_turn = (
        {task: layout.mask for task, layout in layouts.items()},
        layouts["rollout"].cost.software.in_turn,
    )
    waits, ahead = (
        predecessors(order, masks, asynchronous, in_turn),
        _a_step_ahead(masks, asynchronous, in_turn),
    )
    spans: dict[Task, Span] = {}
    for task, others in concurrent_tasks(waits).items():
        layout, start = layouts[task], 0.0
        for other in waits[task]:
            sends = other in NEEDS[task] and other not in ahead
            start = max(start, spans[other].end + (batch_seconds(layouts[other], layout) if sends else 0.0))
        concurrent: list[Floats] = [
            loads for other in others if (loads := layouts[other].link_loads) is not None
        ]
        seconds = layout.seconds_with_contention(concurrent) if concurrent else layout.seconds
        spans[task] = Span(start, seconds + (offload_seconds(task, layout) if task in offloaded else 0.0))
    end = max(span.end for span in spans.values())
    if asynchronous:
        delivery = max(
            batch_seconds(layouts["rollout"], layouts[task]) for task in order if task != "rollout"
        )
        end = max(end, spans["rollout"].end + delivery)
    return Schedule(spans, end)


def predecessors(
    order: Sequence[Task], masks: Mapping[Task, int], asynchronous: bool, in_turn: bool
) -> Predecessors:
    """A task follows those whose output it reads, and those before it on any of its GPUs."""
    if not asynchronous and order[0] != "rollout":
        order = ["rollout", *(task for task in order if task != "rollout")]
    ahead = _a_step_ahead(masks, asynchronous, in_turn)
    waits: Predecessors = {}
    for task in order:
        mask, needs = masks[task], waits if in_turn and task not in ahead else NEEDS[task]
        waits[task] = [
            other for other in waits if masks[other] & mask or (other in needs and other not in ahead)
        ]
    return waits


def makespan(waits: Predecessors, seconds: Mapping[Task, float]) -> float:
    """With no time between tasks."""
    ends: dict[Task, float] = {}
    for task, others in waits.items():
        start = 0.0
        for other in others:
            if ends[other] > start:
                start = ends[other]
        ends[task] = start + seconds[task]
    return max(ends.values())


def ancestors(waits: Predecessors) -> dict[Task, set[Task]]:
    """For each task, all that end before it starts."""
    earlier: dict[Task, set[Task]] = {}
    for task, others in waits.items():
        earlier[task] = set(others).union(*(earlier[other] for other in others))
    return earlier


def concurrent_tasks(waits: Predecessors) -> dict[Task, list[Task]]:
    """Tasks contend for a link if nothing orders them, whether or not their times happen to meet.

    Otherwise a faster GPU could lengthen the step by making them meet.
    """
    earlier = ancestors(waits)
    return {
        task: [
            other
            for other in waits
            if other != task and other not in earlier[task] and task not in earlier[other]
        ]
        for task in waits
    }


def batch_bytes(cost: TaskCost) -> float:
    return _BATCH_BYTES[cost.kind] * cost.sequences * cost.tokens


def batch_seconds(source: Layout, reader: Layout) -> float:
    """To bring the output of `source` to every node of `reader`, crossing each link once."""
    if source.node_mask == reader.node_mask and source.node_mask.bit_count() == 1:
        return 0.0
    rate, latency = source.topology.worst_route(source.regions, reader.regions)
    return batch_bytes(source.cost) / min(rate, source.slowest_nic, reader.slowest_nic) + latency


def _a_step_ahead(masks: Mapping[Task, int], asynchronous: bool, in_turn: bool) -> tuple[Task, ...]:
    """Where tasks run in turn, a reward model on GPUs of its own scores each response as that ends."""
    if not asynchronous:
        return ()
    apart = in_turn and "reward" in masks and not masks["reward"] & masks["actor_train"]
    return ("rollout", "reward") if apart else ("rollout",)
