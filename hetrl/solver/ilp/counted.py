"""The counting programme: each task's GPUs of each class, its patterns, and the order of tasks.

Every plan is a solution that takes no longer here, so the programme's bound holds for all of them.
"""

import math
from collections.abc import Mapping
from itertools import permutations
from operator import add

import numpy as np

from hetrl.cost.evaluator import LINKED, Evaluator
from hetrl.cost.topology import Floats
from hetrl.cost.work import Work
from hetrl.solver.budget import Budget
from hetrl.solver.candidate import Candidate, Style
from hetrl.solver.ilp.demands import Demand, by_mix, by_rate
from hetrl.solver.ilp.kinds import Kinds
from hetrl.solver.ilp.mixes import Mix, all_mixes, worth_offering
from hetrl.solver.ilp.patterns import Patterns
from hetrl.solver.ilp.programme import Programme, add_up, value
from hetrl.solver.ilp.timetable import Timetable
from hetrl.solver.packing import starts
from hetrl.spec.workload import Task

_DEADLINE_RATIO = 1.06
_MOST_DEADLINES = 48
MOST_MIXED_GPUS = 16


class Tables:
    """What each task can do in up to `horizon` seconds, on GPUs that may be `limit` full."""

    def __init__(
        self, evaluator: Evaluator, kinds: Kinds, limit: float, horizon: float, budget: Budget
    ) -> None:
        self.evaluator, self.kinds, self.limit, self.horizon = evaluator, kinds, limit, horizon
        works = dict.fromkeys(evaluator.works.values())
        patterns = {work: Patterns(work, kinds, limit, self._deadlines(work), budget) for work in works}
        few = sum(kinds.sizes) <= MOST_MIXED_GPUS
        mixes = {work: all_mixes(found, budget) for work, found in patterns.items() if found.complete and few}
        self.patterns = {task: patterns[work] for task, work in evaluator.works.items()}
        self.mixes: Mapping[Task, list[Mix]] = {
            task: mixes[work] for task, work in evaluator.works.items() if work in mixes
        }

    @property
    def possible(self) -> bool:
        """Whether each task can finish at all."""
        return all(self.mixes.get(task, patterns.useful) for task, patterns in self.patterns.items())

    def _deadlines(self, work: Work) -> Floats:
        least = work.sequences / float(self.kinds.ideal_speeds(work) @ self.kinds.sizes)
        count = min(max(2, math.ceil(math.log(self.horizon / least, _DEADLINE_RATIO))), _MOST_DEADLINES)
        return np.geomspace(min(least, self.horizon / 2), self.horizon, count + 1)[1:]


class Counted:
    def __init__(self, programme: Programme, tables: Tables) -> None:
        self.programme, self.tables = programme, tables
        self.evaluator, self.kinds, self.horizon = tables.evaluator, tables.kinds, tables.horizon
        sizes = [gpu_class.size for gpu_class in self.kinds.classes]
        self.gpus = {task: [programme.whole(size) for size in sizes] for task in self.evaluator.works}
        self.demands = {task: self._demand(task) for task in self.evaluator.works}
        self.timetable = table = Timetable(programme, self.evaluator, self.gpus, sizes)
        for task, demand in self.demands.items():
            programme.require(table.seconds[task] >= demand.with_sync)
            programme.require(add_up(self.gpus[task]) >= 1)
            for kind, used in zip(self.kinds.all, demand.gpus, strict=True):
                programme.require(add_up(self.gpus[task][index] for index in kind.classes) >= used)
        for index, size in enumerate(self.kinds.sizes):
            table.limit_load({task: demand.gpu_time[index] for task, demand in self.demands.items()}, size)

    def candidate(self) -> Candidate:
        """The last solution: its order, its counts, and which tasks run at the same time."""
        table, tasks = self.timetable, self.timetable.tasks
        counts = tuple(zip(*([round(value(n)) for n in self.gpus[task]] for task in tasks), strict=True))
        apart = tuple(
            sum(1 << place for place, b in enumerate(tasks) if a != b and value(table.ordered(a, b)) < 0.5)
            for a in tasks
        )

        def overbooked(stack: tuple[int, ...]) -> int:
            ends = (max(map(add, starts(stack, apart, own), own)) for own in counts)
            return sum(max(0, end - pool.size) for end, pool in zip(ends, self.kinds.classes, strict=True))

        stack = min(permutations(range(len(tasks))), key=overbooked)
        return Candidate(
            tuple(map(tasks.index, table.order())), stack, apart, counts, (Style(),) * len(tasks)
        )

    def _demand(self, task: Task) -> Demand:
        if task in self.tables.mixes:
            mixes = worth_offering(self.tables.mixes[task], linked=task in LINKED)
            return by_mix(self.programme, mixes, len(self.kinds.all), self.horizon)
        patterns = self.tables.patterns[task]
        return by_rate(self.programme, patterns, patterns.useful, self.horizon)
