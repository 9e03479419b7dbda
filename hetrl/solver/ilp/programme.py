"""The mixed-integer programme over a space's columns.

A choice k is a column with the tasks that it offloads, or several such on the same GPUs with the least of
their figures. Times are shares of a horizon, the longest step that could still beat the best plan. GPUs
that the same choices use form a resource g.

    minimise    step = end + sum of sync[trainer] + other           or the price of the nodes, times step

    cover       sum of x[k] over the choices with task t = 1        x is binary
    duration    start[t] + sum of seconds[k, t] x[k] <= end
    inputs      start[b] >= the end of a                            where b reads the output of a
    no overlap  before[a, b] + before[b, a] >= uses[a, g] + uses[b, g] - 1      before is binary
                start[b] >= the end of a, if before[a, b]
    memory      all that stays on g, and what t needs while it runs <= the limit; the same for each host
    symmetry    interchangeable cells are in the space's order
    sync        sync[trainer] >= sum of table[k, l] y[k, l], where y pairs its choice with a user's
    trainers    the same for the time that both trainers take, together or in turn
    work        the sum of the work on g of the tasks between two moments <= the time between them

The last two follow from `no overlap`, and tighten the relaxation. The programme leaves out batches in transit
and links that tasks contend for, and chooses what is offloaded freely, so no plan is under its optimum.
"""

import math
from collections.abc import Iterable
from itertools import combinations, pairwise, permutations, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.cost.topology import Floats, bit_mask
from hetrl.solver.cells import union
from hetrl.solver.goal import Goal
from hetrl.solver.ilp.column_pool import ColumnPool
from hetrl.solver.ilp.mip import Linear, Mip, dot
from hetrl.solver.ilp.tables import Pairs
from hetrl.spec.workload import TRAINING_TASKS, Task

_ROUNDING = 1e-6
_MOST_PAIRS = 20_000  # in one table. A larger one is bounded by a term for each of the two choices.


class Programme:
    def __init__(self, mip: Mip, pool: ColumnPool, goal: Goal, horizon: float, overfilled: set[int]) -> None:
        """Memory is limited on a GPU of each resource, and on the `overfilled` GPUs."""
        tables, choices, pairs = pool.tables, pool.choices, pool.pairs
        self.mip, self._space, self._evaluator = mip, tables.space, tables.space.evaluator
        self._tasks, self._choices, self._horizon, self._tables = tables.tasks, choices, horizon, pairs
        self.x = [mip.add_binary() for _ in choices.seconds]
        self._seconds = dict(zip(self._tasks, choices.seconds.T / horizon, strict=True))
        self._uses = {task: choices.uses & 1 << bit > 0 for bit, task in enumerate(self._tasks)}
        self._resources = _resources(choices.uses > 0)
        self._end = mip.add_var()
        self._training = mip.add_var()  # when the inputs that all trainers need are ready
        self._add_schedule()
        self._add_memory(tables.violation, sorted({*self._resources, *overfilled}))
        self._break_symmetry()
        syncs = {trainer: mip.add_var() for trainer in self._evaluator.weight_users}
        training = self._end - self._training
        self._pairs = [
            self._add_pair_costs(own, training if own.right in syncs else syncs[own.left]) for own in pairs
        ]
        step = mip.add_aux_var(self._end + sum(syncs.values()) + self._evaluator.other_seconds / horizon)
        mip.constrain(step <= 1)
        self.objective = step if goal.objective == "time" else self._price(step)

    def chosen(self) -> list[int]:
        """The choices of the last solution."""
        return [choice for choice, x in enumerate(self.x) if x.varValue > 0.5]

    def exclude(self, choices: Iterable[int], units: int) -> None:
        self.mip.constrain(sum(self.x[choice] for choice in choices) <= units - 1)

    def reduced_costs(self) -> tuple[Floats, list[Floats]]:
        """Of a solved relaxation: the least by which each choice, and each pair, would raise it."""
        costs, tables = np.array([max(0.0, x.dj) for x in self.x]), []
        for own, (constraint, variables) in zip(self._tables, self._pairs, strict=True):
            extra, allowed = np.zeros(own.table.shape), np.isfinite(own.table)
            if variables:
                extra[allowed] = [max(0.0, y.dj) for y in variables]
            else:
                lefts, rights = _separable_bound(own.table)
                dual = abs(constraint.pi) / self._horizon
                extra[allowed] = dual * (own.table - lefts[:, None] - rights)[allowed]
            differ = own.lefts[:, None] != own.rights
            tables.append(extra + costs[own.lefts, None] + costs[own.rights] * differ)
        return costs, tables

    def _sum(self, weights: NDArray[Any]) -> Linear:
        places = np.flatnonzero(weights)
        return dot(map(self.x.__getitem__, places.tolist()), weights[places].astype(float).tolist())

    def _add_schedule(self) -> None:
        mip, tasks = self.mip, self._tasks
        start = {task: mip.add_var() for task in tasks}
        end = {task: mip.add_aux_var(start[task] + self._sum(self._seconds[task])) for task in tasks}
        earlier = {task: set(own) for task, own in self._space.precedences.items()}
        for task in tasks:
            mip.constrain(self._sum(self._seconds[task] > 0) == 1)
            mip.constrain(end[task] <= self._end)
            for other in self._space.precedences[task]:
                mip.constrain(start[task] >= end[other])
        if self._space.exclusive:
            for gpu in self._resources:
                mip.constrain(self._sum(self._choices.uses[:, gpu] > 0) <= 1)
        else:
            self._add_no_overlap(start, end, earlier)

        trainers = [task for task in TRAINING_TASKS if task in tasks]
        inputs = set.intersection(*(earlier[task] for task in trainers))
        for task in trainers:
            mip.constrain(self._training <= start[task])
        for task in inputs:
            mip.constrain(self._training >= end[task])
        # Each moment, with the tasks that lie wholly after it; and then with those that lie wholly before.
        openings = [(0, set(tasks)), (self._training, set(trainers))]
        openings += [(end[task], {other for other in tasks if task in earlier[other]}) for task in tasks]
        closings = [(self._end, set(tasks)), (self._training, inputs)]
        closings += [(start[task], earlier[task]) for task in tasks]
        work = {
            (task, gpu): mip.add_aux_var(self._sum(self._seconds[task] * self._uses[task][:, gpu]))
            for task, gpu in product(tasks, self._resources)
        }
        for (opening, later), (closing, sooner), gpu in product(openings, closings, self._resources):
            if len(between := [task for task in tasks if task in later & sooner]) > 1:
                mip.constrain(opening + sum(work[task, gpu] for task in between) <= closing)

    def _add_no_overlap(
        self, start: dict[Task, Linear], end: dict[Task, Linear], earlier: dict[Task, set[Task]]
    ) -> None:
        mip = self.mip
        uses = {
            (task, gpu): mip.add_aux_var(self._sum(self._uses[task][:, gpu]), integer=True)
            for task, gpu in product(self._tasks, self._resources)
        }
        # Counts are better to branch on.
        for cells, task in product(self._space.symmetry_classes, self._tasks):
            if len(gpus := [gpu for gpu in self._resources if union(cells) >> gpu & 1]) > 1:
                mip.constrain(mip.add_var(len(gpus), integer=True) == sum(uses[task, gpu] for gpu in gpus))
        for a, b in combinations(self._tasks, 2):
            if a not in earlier[b] and b not in earlier[a]:
                a_first, b_first = mip.add_binary(), mip.add_binary()
                mip.constrain(a_first + b_first <= 1)
                if self._space.take_turns(a, b):
                    mip.constrain(a_first + b_first >= 1)
                mip.constrain(start[b] >= end[a] - (1 - a_first))
                mip.constrain(start[a] >= end[b] - (1 - b_first))
                for gpu in self._resources:
                    mip.constrain(a_first + b_first >= uses[a, gpu] + uses[b, gpu] - 1)

    def _add_memory(self, violation: float, gpus: list[int]) -> None:
        mip, choices, evaluator, topology = self.mip, self._choices, self._evaluator, self._evaluator.topology
        gpu_limit = (evaluator.hard_memory_limit if violation else evaluator.memory_limit) + _ROUNDING
        host_limit = (1.0 if violation else SAFE_MEMORY_SHARE) + _ROUNDING
        for gpu in gpus:
            resident = mip.add_aux_var(self._sum(choices.resident[:, gpu]))
            free = max(0.0, gpu_limit - topology.reserve[gpu] / topology.memory[gpu])
            for seconds in self._seconds.values():
                mip.constrain(resident + self._sum(choices.running[:, gpu] * (seconds > 0)) <= free)
        for node in np.unique(choices.on_host, axis=1, return_index=True)[1]:
            mip.constrain(self._sum(choices.on_host[:, node]) <= host_limit)

    def _break_symmetry(self) -> None:
        weights = self._choices.symmetry
        for cells in self._space.symmetry_classes:
            for a, b in pairwise(map(self._space.cells().index, cells)):
                self.mip.constrain(self._sum(weights[:, a] - weights[:, b]) >= 0)

    def _add_pair_costs(self, pairs: Pairs, seconds: Linear) -> tuple[Linear, list[Linear]]:
        """A transport problem, which is exact once x is whole. Returns its bound and variables."""
        table = pairs.table / self._horizon
        ends = np.nonzero(np.isfinite(table))
        if len(ends[0]) > _MOST_PAIRS or np.ptp(table[ends]) < self.mip.gap / 2:
            least = np.zeros(len(self.x))
            for choices, terms in zip((pairs.lefts, pairs.rights), _separable_bound(table), strict=True):
                least[choices] += terms
            return self.mip.constrain(self._sum(least) <= seconds), []
        y = [self.mip.add_var() for _ in ends[0]]
        for choices, sides in zip((pairs.lefts, pairs.rights), ends, strict=True):
            for side, choice in enumerate(choices.tolist()):
                own = [y[pair] for pair in np.flatnonzero(sides == side).tolist()]
                self.mip.constrain(dot([*own, self.x[choice]], [1] * len(own) + [-1]) == 0)
        return self.mip.constrain(dot(y, table[ends].tolist()) <= seconds), y

    def _price(self, step: Linear) -> Linear:
        """Each node that is used is paid for the whole step, which is at least the work on its GPUs."""
        mip, topology, terms = self.mip, self._evaluator.topology, []
        on_node = np.logical_or.reduceat(self._choices.uses > 0, topology.first_gpus, axis=1)
        prices: dict[bytes, tuple[int, float]] = {}
        for node, machine in enumerate(topology.machines):
            first, price = prices.get(key := on_node[:, node].tobytes(), (node, 0.0))
            prices[key] = first, price + (machine.price_per_hour or 0.0) / 3600
        for node, price in prices.values():
            rented, paid, gpu = mip.add_binary(), mip.add_var(), topology.first_gpus[node]
            mip.constrain(paid >= step - (1 - rented))
            for seconds in self._seconds.values():
                mip.constrain(rented >= self._sum((seconds > 0) & on_node[:, node]))
            work = [seconds * self._uses[task][:, gpu] for task, seconds in self._seconds.items()]
            mip.constrain(paid >= self._sum(np.add.reduce(work)))
            terms.append(price * paid)
        return sum(terms)


def _separable_bound(table: Floats) -> tuple[Floats, Floats]:
    """One for each row of the table and one for each column, whose sum is at most their entry."""
    lefts = table.min(axis=1, initial=math.inf)
    return lefts, (table - lefts[:, None]).min(axis=0, initial=math.inf)


def _resources(uses: NDArray[np.bool_]) -> list[int]:
    """A GPU for each set of choices that use it. One whose choices all use another adds nothing."""
    patterns = {bit_mask(np.flatnonzero(column)): gpu for gpu, column in reversed(list(enumerate(uses.T)))}
    covered = {own for own, other in permutations(patterns, 2) if own & other == own}
    return sorted(gpu for own, gpu in patterns.items() if own and own not in covered)
