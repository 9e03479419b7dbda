"""The best plan of a search space, found by enumeration. `ilp` is checked against it.

It shares the space's columns and the evaluator with the solvers, and nothing else. It passes a plan over
only if the tasks on one GPU, which take turns there, already take longer than the best step so far.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise

import numpy as np

from hetrl.arguments import read_job
from hetrl.backends.registry import backend_of
from hetrl.cost.evaluator import EvaluatedPlan
from hetrl.cost.topology import Floats, indexes_of
from hetrl.cost.weight_sync import WEIGHT_USERS
from hetrl.solver.budget import Budget
from hetrl.solver.cells import union
from hetrl.solver.goal import Goal
from hetrl.solver.space import Candidate, Placement, Space, Unit
from hetrl.spec.cluster import Cluster
from hetrl.spec.load import Source
from hetrl.spec.workload import Workload


def optimum(cluster: Source | Cluster, workload: Source | Workload) -> EvaluatedPlan | None:
    """The quickest plan that fits, of the first space that has one; else the quickest that barely fits."""
    evaluator = read_job(cluster, workload).evaluator
    spaces = list(backend_of(evaluator.workload).spaces(evaluator, Budget()))
    searches = (*((space, 0) for space in spaces), (spaces[-1], 1))
    return next(filter(None, (_Enumeration(*search).best() for search in searches)), None)


class _Enumeration:
    def __init__(self, space: Space, violation: float) -> None:
        self._space, self._violation = space, violation
        self._best: EvaluatedPlan | None = None

    def best(self) -> EvaluatedPlan | None:
        idle = np.zeros(len(self._space.evaluator.topology.names))
        for units in self._space.groupings:
            self._extend([list(self._columns(unit)) for unit in units], (), idle)
        return self._best

    def _columns(self, unit: Unit) -> Iterator[tuple[Placement, Floats]]:
        """Each once, with how long it keeps each GPU busy."""
        space, seen = self._space, set()
        for placement in space.placements(unit):
            if (column := space.column(placement)) and column.violation <= self._violation:
                layouts, busy = space.exact_layouts(placement), np.zeros(len(space.evaluator.topology.names))
                shares = [share for layout in layouts.values() for share in layout.shares]
                replicas = [(group.config, group.gpus.tolist(), sequences) for group, sequences in shares]
                if (key := repr((placement.footprint, column.offload, replicas))) not in seen:
                    seen.add(key)
                    for layout in layouts.values():
                        busy[indexes_of(layout.mask)] += layout.seconds
                    yield placement, busy

    def _extend(
        self, menus: list[list[tuple[Placement, Floats]]], chosen: tuple[Placement, ...], busy: Floats
    ) -> None:
        if menus:
            for placement, own in sorted(menus[-1], key=lambda entry: (busy + entry[1]).max()):
                if (busy + own).max() < (self._best.seconds if self._best else math.inf):
                    self._extend(menus[:-1], (placement, *chosen), busy + own)
        elif self._is_in_space(chosen):
            for order in self._space.orders:
                found = self._space.evaluate(Candidate(chosen, order), Goal(), exact=True)
                if not found or found.step.violation > self._violation:
                    return  # in any order
                self._best = min(filter(None, (self._best, found.step)), key=lambda step: step.seconds)

    def _is_in_space(self, chosen: Sequence[Placement]) -> bool:
        space, footprints = self._space, {task: own.footprint for own in chosen for task in own.unit}
        ranks = {
            cell: sum(space.symmetry_weight(own.unit) for own in chosen if own.footprint & cell)
            for cell in space.cells()
        }
        trainers = {user: trainer for trainer, users in WEIGHT_USERS.items() for user in users}
        used = [union(layout.mask for layout in space.layouts(own).values()) for own in chosen]
        return (
            all(ranks[a] >= ranks[b] for cells in space.symmetry_classes for a, b in pairwise(cells))
            and all(
                own.footprint == footprints[trainers[own.unit[0]]] for own in chosen if space.is_aligned(own)
            )
            and not (space.exclusive and any(a & b for a, b in combinations(used, 2)))
        )
