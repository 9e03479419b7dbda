"""A candidate's loss from its columns' own figures, which is far quicker to find than an evaluation."""

import math
from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Hashable
from functools import cache

import numpy as np

from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.cost.schedule import makespan
from hetrl.cost.traffic import weight_loads
from hetrl.cost.weight_sync import SyncSeconds
from hetrl.solver.cells import union
from hetrl.solver.goal import Goal
from hetrl.solver.space import Candidate, Column, Placement, Space
from hetrl.spec.workload import Task

# A host that overflows costs about what leaner layouts will, so that a search can pass through such plans.
_OVERFLOW_LOSS, _OVERFLOW_LOSS_PER_HOST = 0.02, 0.1
_LEAST_SAMPLES = 4


class Surrogate:
    """It leaves out GPU memory that tasks share, links that they contend for, and batches in transit."""

    def __init__(self, space: Space, goal: Goal) -> None:
        self._space, self._evaluator, self._goal = space, space.evaluator, goal
        self.host_memory_is_short = False
        # Its own record, so that a search does not depend on what others have built in the same space.
        self.columns: dict[Placement, Column | None] = {}
        self._sync_seconds, self._overflow = cache(self._weight_sync_seconds), cache(self._host_overflow)
        self._regions, self._traffic_price = cache(self._count_regions), cache(self._find_traffic_price)
        self._slowdowns: dict[tuple[Task, Hashable, int], list[float]] = defaultdict(list)

    def loss(
        self,
        candidate: Candidate,
        offloaded: Collection[Task],
        cutoff: float = math.inf,
        work_weight: float = 0.0,
    ) -> float:
        """Infinite if it is over `cutoff`. Columns are costly, so one is built only while there is hope."""
        evaluator, goal, built = self._evaluator, self._goal, self.columns
        seconds: dict[Task, float] = {}
        masks: dict[Task, int] = {}
        columns: dict[Task, Column] = {}
        unbuilt, violation = list[Placement](), 0.0
        for placement in candidate.placements:
            if column := built.get(placement):
                violation = max(violation, column.violation)
                for task, mask, resident, with_offload in column.tasks:
                    seconds[task] = with_offload if task in offloaded else resident
                    masks[task], columns[task] = mask, column
            elif placement in built:
                return math.inf
            else:
                unbuilt.append(placement)
                for task in placement.unit:
                    seconds[task], masks[task] = (
                        self._optimistic_seconds(task, placement),
                        placement.footprint,
                    )
        step = makespan(evaluator.predecessors(candidate.order, masks), seconds) + evaluator.other_seconds
        rate = 1.0 if goal.objective == "time" else self._space.price(union(masks.values()))
        penalty = work_weight * sum(
            [own * self._space.compute_fraction(masks[task]) for task, own in seconds.items()]
        )
        if goal.loss(violation, step, rate * (step + penalty)) > cutoff:
            return math.inf
        if unbuilt:
            longest = max(unbuilt, key=lambda own: max(map(seconds.__getitem__, own.unit)))
            return self.loss(candidate, offloaded, cutoff, work_weight) if self._build(longest) else math.inf
        for trainer, users in evaluator.weight_users.items():
            syncs = self._sync_seconds(trainer, columns[trainer], *map(columns.__getitem__, users))
            step = min([max(step + exposed, overlapped) for exposed, overlapped in syncs])
            if (loss := goal.loss(violation, step, rate * (step + penalty))) > cutoff:
                return math.inf
        if goal.objective == "cost" and evaluator.topology.link_prices.any():
            loss = goal.loss(violation, step, rate * (step + penalty) + self._traffic_price(*columns.items()))
        if overflow := self._overflow(*dict.fromkeys(columns.values())):
            self.host_memory_is_short = True
            loss += _OVERFLOW_LOSS + _OVERFLOW_LOSS_PER_HOST * overflow
        return loss if loss <= cutoff else math.inf

    def _build(self, placement: Placement) -> Column | None:
        column = self.columns[placement] = self._space.column(placement)
        for task, _, seconds, _ in column.tasks if column else ():
            slowdown = seconds / self._space.task_lower_bound(task, placement.footprint)
            insort(self._slowdowns[task, placement.variant, self._regions(placement.footprint)], slowdown)
        return column

    def _optimistic_seconds(self, task: Task, placement: Placement) -> float:
        """As near to the ideal as the best column yet over as many regions."""
        seen = self._slowdowns[task, placement.variant, self._regions(placement.footprint)]
        slowdown = 0.98 * seen[0] if len(seen) >= _LEAST_SAMPLES else 1.0
        return slowdown * self._space.task_lower_bound(task, placement.footprint)

    def _count_regions(self, footprint: int) -> int:
        return len({pool.region for pool in self._space.inventory.pools(footprint)})

    def _weight_sync_seconds(self, trainer: Task, *columns: Column) -> list[SyncSeconds]:
        tasks = zip((trainer, *self._evaluator.weight_users[trainer]), columns, strict=True)
        layouts = {task: self._space.layouts(column.placement)[task] for task, column in tasks}
        return self._evaluator.syncs(trainer, layouts)

    def _find_traffic_price(self, *columns: tuple[Task, Column]) -> float:
        """With new weights sent in the cheapest way."""
        evaluator, price = self._evaluator, self._evaluator.topology.traffic_price
        layouts = {task: self._space.layouts(column.placement)[task] for task, column in columns}
        found = sum(price(layout.link_loads) for layout in layouts.values())
        for trainer, users in evaluator.weight_users.items():
            share = min(
                own.payload_share(layouts[trainer].cost) for own in evaluator.transports_to(users[0]).values()
            )
            found += share * price(weight_loads(layouts[trainer], [layouts[user] for user in users]))
        return found

    def _host_overflow(self, *columns: Column) -> float:
        if np.add.reduce([column.host_utilization for column in columns]).max() <= SAFE_MEMORY_SHARE:
            return 0.0
        layouts = dict(item for column in columns for item in self._space.layouts(column.placement).items())
        offload = {task: own for column in columns for task, own in column.offload.items()}
        return self._evaluator.host_overflow(layouts, offload)
