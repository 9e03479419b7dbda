"""The candidates that a search may try, and their cost."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from hetrl.cost.evaluator import Evaluator, Score, Step
from hetrl.cost.layout import Layout
from hetrl.solver.budget import Budget
from hetrl.solver.builder import Builder
from hetrl.solver.candidate import Candidate, Extent
from hetrl.solver.ideal import ideal_speed
from hetrl.solver.packing import starts
from hetrl.spec.workload import NEEDS

# The weight of all tasks' times in a candidate's fitness. Speeding up a task that is off the critical
# path gains nothing yet, but it frees GPUs for the next move.
SLACK_WEIGHT = 0.02
# Coarse moves hand over whole nodes, or parts of them if that leaves fewer pieces than this.
_GRAINS = 8


class Trial(NamedTuple):
    fitness: Score
    candidate: Candidate
    step: Step


class Rules(NamedTuple):
    asynchronous: bool
    grouped: bool = False  # the paper's: disjoint groups that use all GPUs, and one set of degrees a task
    desperate: bool = False  # the last resorts are allowed
    hasty: bool = False  # fewer starts, and no odd numbers of GPUs, which each have to be tuned afresh


class Space:
    def __init__(self, evaluator: Evaluator, builder: Builder, budget: Budget, rules: Rules) -> None:
        self.evaluator, self.builder, self.budget = evaluator, builder, budget
        self.asynchronous, self.grouped, self.desperate, self.hasty = rules
        self.tasks = list(evaluator.works)
        self.works = list(evaluator.works.values())
        self.classes = builder.classes.all
        self.speeds = [[ideal_speed(work, c.site) for c in self.classes] for work in self.works]
        self._offsets = [0, *accumulate(gpu_class.size for gpu_class in self.classes)]
        self._needs = [
            [other in NEEDS[task] and not (self.asynchronous and other == "rollout") for other in self.tasks]
            for task in self.tasks
        ]
        # Large moves first: they are few, so their layouts recur, and they keep stages inside nodes.
        coarsest = 1 << max(0, (self._offsets[-1] // _GRAINS).bit_length() - 1)
        self.grains = [
            c.site.per_node if c.site.per_node <= coarsest else math.gcd(c.site.per_node, coarsest)
            for c in self.classes
        ]
        self._blocks: set[int] = set()
        self._ids: dict[object, int] = {}  # a number for each way that a task has been placed
        self._seconds: dict[int, float] = {}
        self._seen: set[object] = set()
        self._size = 1 + self._offsets[-1] / 1000
        # Work done, in units of about 0.1 ms. Unlike a clock it repeats exactly, and unlike a count
        # of evaluations it bounds the time on clusters of any shape.
        self.effort = 0.0

    def needs(self, task: int, other: int) -> bool:
        return self._needs[task][other]

    def trains(self, tasks: Sequence[int]) -> bool:
        return any(self.works[task].kind == "train" for task in tasks)

    def speed(self, tasks: Sequence[int], index: int) -> float:
        """Sequences a second that one GPU of a class would ideally take through all of `tasks`."""
        return 1 / sum(1 / self.speeds[task][index] for task in tasks)

    def ideal_seconds(self, tasks: Sequence[int]) -> float:
        """A sequence, on the whole cluster."""
        return 1 / sum(
            self.speed(tasks, index) * gpu_class.size for index, gpu_class in enumerate(self.classes)
        )

    def extents(self, candidate: Candidate) -> list[tuple[Extent, ...]]:
        extents: list[list[Extent]] = [[] for _ in self.tasks]
        for index, counts in enumerate(candidate.counts):
            size = self.classes[index].size
            for task, start in enumerate(starts(candidate.stack, candidate.apart, counts)):
                if counts[task]:
                    extents[task].append((index, min(start, size - counts[task]), counts[task]))
        return [tuple(found) for found in extents]

    def evaluate(self, candidate: Candidate, cutoff: float = math.inf) -> Trial | None:
        """None if it is no plan of this space, has been tried before, or would take over `cutoff` seconds."""
        self.budget.check_time()
        self.effort += 1
        extents = self.extents(candidate)
        keys = list(zip(self.works, extents, candidate.styles, strict=True))
        ids = [self._ids.setdefault(key, len(self._ids)) for key in keys]
        identity = (candidate.order, *ids)
        if identity in self._seen or self.budget.out_of_evaluations or not self.contains(candidate, extents):
            return None
        self.budget.count_evaluation()
        self._seen.add(identity)

        # Layouts are dear, so stop building them once those that are known rule the candidate out.
        waits = self.waits(candidate.order, extents)
        seconds = [
            self._seconds.get(ids[task]) or self.floor(task, extents[task]) for task in range(len(ids))
        ]
        build = self.builder.layout
        for task in sorted(range(len(ids)), key=lambda task: -seconds[task]):
            if ids[task] not in self._seconds:
                if longest_path(waits, seconds) > cutoff:
                    return None
                layout = build(*keys[task], self.desperate)
                seconds[task] = self._seconds[ids[task]] = layout.seconds if layout else math.inf
                self.effort += self._layout_effort(layout)
        if not longest_path(waits, seconds) < cutoff:
            return None

        layouts = {
            task: layout
            for task, key in zip(self.tasks, keys, strict=True)
            if (layout := build(*key, self.desperate))
        }
        step = self.evaluator.step(layouts, [self.tasks[task] for task in candidate.order], self.asynchronous)
        self.budget.offer(step)
        self.effort += 6 * self._size
        busy = math.fsum(span.seconds for span in step.spans.values())
        return Trial((step.score[0], step.seconds + SLACK_WEIGHT * busy), candidate, step)

    def _layout_effort(self, layout: Layout | None) -> float:
        effort = self._size
        for block in layout.blocks if layout else []:
            key = hash((id(block.work), block.gpus.tobytes(), block.shape))
            effort += 0.7
            if key not in self._blocks:
                self._blocks.add(key)
                tries = 2 if len(block.regions) > 1 and not self.grouped else 1
                effort += tries * (3 + 2 * len(block.shape.widths))
        return effort

    def floor(self, task: int, extents: tuple[Extent, ...]) -> float:
        return self.works[task].sequences / sum(
            self.speeds[task][index] * count for index, _, count in extents
        )

    def waits(self, order: tuple[int, ...], extents: list[tuple[Extent, ...]]) -> dict[int, list[int]]:
        """For each task, in order, those that it needs or shares a GPU with."""
        masks = [sum((2**n - 1) << (self._offsets[i] + start) for i, start, n in found) for found in extents]
        return {
            task: [other for other in order[:place] if masks[task] & masks[other] or self._needs[task][other]]
            for place, task in enumerate(order)
        }

    def contains(self, candidate: Candidate, extents: Sequence[tuple[Extent, ...]]) -> bool:
        return all(extents) and (not self.grouped or self._is_grouped(candidate))

    def _is_grouped(self, candidate: Candidate) -> bool:
        # A task's group is that of the last task with the same rivals.
        leaders = {mask: task for task, mask in enumerate(candidate.apart)}
        followed = [leaders[mask] for mask in candidate.apart]
        return all(
            sum([counts[task] for task in leaders.values()]) == gpu_class.size
            and tuple([counts[task] for task in followed]) == counts
            for counts, gpu_class in zip(candidate.counts, self.classes, strict=True)
        )


def longest_path(waits: dict[int, list[int]], seconds: Sequence[float]) -> float:
    ends = [0.0] * len(seconds)
    for task, others in waits.items():
        ends[task] = seconds[task] + max([ends[other] for other in others], default=0.0)
    return max(ends)
