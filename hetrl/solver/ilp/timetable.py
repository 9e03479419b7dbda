"""The part that both programmes share: which tasks run together, and when the step ends."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, permutations

from hetrl.cost.evaluator import WEIGHT_USERS, Evaluator
from hetrl.cost.schedule import inputs
from hetrl.solver.ilp.programme import Linear, Programme, add_up, value
from hetrl.spec.workload import Task


def _inputs(evaluator: Evaluator, task: Task) -> list[Task]:
    return inputs(task, evaluator.works, evaluator.workload.mode == "async")


def around(evaluator: Evaluator, task: Task, seconds: Mapping[Task, float]) -> float:
    """The longest chain of tasks that it needs, and that of those that need it, if each takes `seconds`."""

    def before(task: Task) -> float:
        return max((seconds[need] + before(need) for need in _inputs(evaluator, task)), default=0.0)

    def after(task: Task) -> float:
        readers = (other for other in seconds if task in _inputs(evaluator, other))
        return max((seconds[reader] + after(reader) for reader in readers), default=0.0)

    return before(task) + after(task)


class Timetable:
    """Times are shares of a horizon that the step must keep to, so 1 switches any of them off.

    `gpus` has each task's GPUs in each pool, and `sizes` the pools'.
    """

    def __init__(
        self,
        programme: Programme,
        evaluator: Evaluator,
        gpus: Mapping[Task, Sequence[Linear]],
        sizes: Sequence[int],
    ) -> None:
        self._programme, self._asynchronous = programme, evaluator.workload.mode == "async"
        self.tasks = tasks = list(evaluator.works)
        self.seconds = {task: programme.number(1) for task in tasks}
        self.start = {task: programme.number(1) for task in tasks}
        self.end = programme.number(1)
        self.moves = {task: programme.number(1) for task in tasks if task in WEIGHT_USERS}
        self.step = self.end + add_up(self.moves.values())
        programme.require(self.step <= 1)

        self.needs = {(need, task) for task in tasks for need in _inputs(evaluator, task)}
        self.before: dict[tuple[Task, Task], Linear] = {
            pair: 1 if pair in self.needs else 0 if pair[::-1] in self.needs else programme.flag()
            for pair in permutations(tasks, 2)
        }
        for task in tasks:
            programme.require(self.finish(task) <= self.end)
        for (first, second), before in self.before.items():
            if (second, first) not in self.needs:
                programme.require(self.finish(first) <= self.start[second] + 1 - before)
        for a, b in self._free_sets(2):
            programme.require(self.ordered(a, b) <= 1)
        for a, b, c in permutations(tasks, 3):
            if (a, c) not in self.needs and not {(b, a), (c, b)} & self.needs:
                programme.require(add_up([self.before[a, b], self.before[b, c]]) <= 1 + self.before[a, c])
        self._limit_pools(programme, gpus, sizes)

    def finish(self, task: Task) -> Linear:
        return self.start[task] + self.seconds[task]

    def ordered(self, a: Task, b: Task) -> Linear:
        return self.before[a, b] + self.before[b, a]

    def limit_load(self, times: Mapping[Task, Linear], size: int) -> None:
        """A pool's GPUs have only so much time between them. The order implies it, once that is settled."""
        tasks = [task for task in self.tasks if self._asynchronous or task != "rollout"]
        left = self.end - (0 if self._asynchronous else self.seconds["rollout"])
        self._programme.require(add_up(times[task] for task in tasks) <= size * left)

    def order(self) -> list[Task]:
        """Of the last solution."""
        return sorted(self.tasks, key=lambda b: sum(value(self.before[a, b]) for a in self.tasks if a != b))

    def _limit_pools(
        self, programme: Programme, gpus: Mapping[Task, Sequence[Linear]], sizes: Sequence[int]
    ) -> None:
        """Tasks that overlap in pairs all run at one moment, so they must fit into each pool together."""
        for count in range(2, len(self.tasks) + 1 if max(sizes) > 1 else 3):
            for together in self._free_sets(count):
                turns = 1 + add_up(self.ordered(a, b) for a, b in combinations(together, 2))
                for pool, size in enumerate(sizes):
                    programme.require(add_up(gpus[task][pool] for task in together) <= size * turns)

    def _free_sets(self, count: int) -> Iterator[tuple[Task, ...]]:
        """Of tasks that do not need each other."""
        for tasks in combinations(self.tasks, count):
            if self.needs.isdisjoint(permutations(tasks, 2)):
                yield tasks
