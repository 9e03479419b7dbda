"""When each task runs: a GPU runs one task at a time, in the order that the plan gives."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from hetrl.cost.layout import Layout
from hetrl.cost.residency import offload_seconds
from hetrl.cost.topology import Floats
from hetrl.cost.transfers import batch_seconds
from hetrl.spec.workload import NEEDS, Task


class Span(NamedTuple):
    start: float
    seconds: float

    @property
    def end(self) -> float:
        return self.start + self.seconds


class Schedule(NamedTuple):
    spans: dict[Task, Span]
    end: float  # when all tasks, and the batches that they send, are done


_Waits = dict[Task, list[tuple[Task, float]]]
"""For each task, in order, those that it follows and the delay after each."""


def inputs(task: Task, tasks: Collection[Task], asynchronous: bool) -> list[Task]:
    """Those of the same step whose output it reads."""
    return [need for need in NEEDS[task] if need in tasks and not (asynchronous and need == "rollout")]


def schedule(
    layouts: Mapping[Task, Layout], order: Sequence[Task], offloaded: Collection[Task], asynchronous: bool
) -> Schedule:
    """In async mode rollout makes the next step's batch, so no task of this step waits for it."""
    waits = _waits(layouts, order, asynchronous)
    spans: dict[Task, Span] = {}
    for task, rivals in _rivals(layouts, waits).items():
        layout = layouts[task]
        start = max((spans[other].end + delay for other, delay in waits[task]), default=0.0)
        seconds = layout.seconds_beside(list(rivals.values())) if rivals else layout.seconds
        spans[task] = Span(start, seconds + (offload_seconds(task, layout) if task in offloaded else 0.0))

    end = max(span.end for span in spans.values())
    if asynchronous:
        delivery = max(
            batch_seconds(layouts["rollout"], layouts[task]) for task in order if task != "rollout"
        )
        end = max(end, spans["rollout"].end + delivery)
    return Schedule(spans, end)


def rivals_of(
    layouts: Mapping[Task, Layout], order: Sequence[Task], asynchronous: bool
) -> dict[Task, dict[Task, Floats]]:
    """For each task, the others that it shares the links with, and their loads."""
    return _rivals(layouts, _waits(layouts, order, asynchronous))


def _waits(layouts: Mapping[Task, Layout], order: Sequence[Task], asynchronous: bool) -> _Waits:
    if not asynchronous:
        order = ["rollout", *(task for task in order if task != "rollout")]
    waits: _Waits = {}
    in_turn, ahead = layouts["rollout"].work.software.in_turn, {"rollout"} if asynchronous else set()
    if ahead and in_turn and "reward" in layouts and not layouts["reward"].mask & layouts["actor_train"].mask:
        ahead.add("reward")  # on GPUs of its own, it scores each response as that ends
    for task in order:
        layout = layouts[task]
        sharing = [(other, 0.0) for other in waits if layouts[other].mask & layout.mask]
        if in_turn and task not in ahead:
            sharing += [(other, 0.0) for other in waits if other not in ahead]
        needed = [need for need in NEEDS[task] if need in layouts and need not in ahead]
        waits[task] = [(need, batch_seconds(layouts[need], layout)) for need in needed] + sharing
    return waits


def _rivals(layouts: Mapping[Task, Layout], waits: _Waits) -> dict[Task, dict[Task, Floats]]:
    """Tasks are rivals for a link if nothing orders them, whether or not their times happen to meet.

    Otherwise a faster GPU could lengthen the step by making them meet.
    """
    earlier: dict[Task, set[Task]] = {}
    for task, others in waits.items():
        earlier[task] = set().union(*({other, *earlier[other]} for other, _ in others))
    return {
        task: {
            other: loads
            for other in waits
            if other != task and other not in earlier[task] and task not in earlier[other]
            if (loads := layouts[other].loads) is not None
        }
        for task in waits
    }
