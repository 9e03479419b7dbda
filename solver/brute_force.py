"""The best plan for a tiny case, found by enumeration. Exact solvers are checked against it.

It covers every plan that a plan file can hold, apart from `tokens` and `expert_parallel`. A plan is left out
only by a rule marked Symmetry, Dominance or Bound, here or in the modules that this one imports, and only
`Evaluator.step` can make a plan the best.
"""

import math
from collections.abc import Mapping

import numpy as np

import hetrl
from all_tunings import Room
from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.cost.evaluator import Evaluator
from hetrl.spec.cluster import Cluster
from hetrl.spec.load import Source, load_cluster, load_workload
from hetrl.spec.workload import Task, Workload
from step_bounds import Bounds, Drafts, Order
from task_drafts import Level, root

# Steps closer than this share of their time differ only by rounding.
_TIE = 1e-12
# These two set how soon the search ends, but not what it finds.
_DEADLINES = (1.2, 1.4, 1.7, 2, 2.5, 3, 4, 6, math.inf)  # over the first bound, tried until one is met
_TURNS: Order = (
    "actor_train",
    "rollout",
    "actor_logprob",
    "critic_train",
    "critic_value",
    "reference",
    "reward",
)


def optimum(cluster: Source | Cluster, workload: Source | Workload) -> hetrl.Plan | None:
    """The quickest plan that fits, else the quickest that is marginal, else None."""
    evaluator = Evaluator(load_cluster(cluster), load_workload(workload))
    for fullness in (SAFE_MEMORY_SHARE, 1.0):
        if found := _Search(evaluator, fullness).run():
            drafts, order = found
            tasks = {task: drafts[task].written(order.index(task)) for task in evaluator.works}
            plan = hetrl.Plan(cluster=evaluator.topology.cluster, workload=evaluator.workload, tasks=tasks)
            return hetrl.evaluate(plan)
    return None


class _Search:
    """Depth first, through the plans that fill no memory beyond `fullness`."""

    def __init__(self, evaluator: Evaluator, fullness: float) -> None:
        self.evaluator, self.topology, self.fullness = evaluator, evaluator.topology, fullness
        self.bounds = Bounds(evaluator)
        self.free = fullness * self.topology.memory - self.topology.reserve
        self.best: tuple[Drafts, Order] | None = None
        self.deadline = math.inf  # what a step must be under to be the best
        # Whose draft is split at each depth: all GPUs, then each outline and residence, then all tunings.
        tasks = [task for task in _TURNS if task in evaluator.works]
        self.agenda = tasks + [task for task in tasks for _ in range(2)] + tasks

    def run(self) -> tuple[Drafts, Order] | None:
        drafts, room = {}, tuple(self.free.tolist())
        for task in self.evaluator.works:
            if not (draft := root(self.evaluator, task, room)):
                return None
            drafts[task] = draft
        seconds = {task: draft.busy_seconds for task, draft in drafts.items()}
        for factor in _DEADLINES:
            self.deadline = factor * self.bounds.longest_chain(drafts, seconds)
            self._visit(drafts, dict.fromkeys(drafts, room), 0)
            if self.best:
                break
        return self.best

    def _visit(self, drafts: Drafts, rooms: Mapping[Task, Room], depth: int) -> None:
        seconds = {task: draft.least_seconds(rooms[task]) for task, draft in drafts.items()}
        if not self.bounds.may_end_by(drafts, seconds, self.deadline):
            return
        if depth == len(self.agenda):
            self._try_orders(drafts)
            return
        task = self.agenda[depth]
        for part in drafts[task].split(rooms[task]):
            least = max(seconds[task], part.busy_seconds + drafts[task].added_seconds)
            if not self.bounds.may_end_by(drafts, {**seconds, task: least}, self.deadline):
                break  # the parts that follow are no quicker
            chosen = {**drafts, task: part}
            if part.level != Level.RESIDENCE:
                self._visit(chosen, rooms, depth + 1)
            elif self._hosts_hold(chosen):
                self._visit(chosen, self._rooms(chosen), depth + 1)

    def _rooms(self, drafts: Drafts) -> dict[Task, Room]:
        """Bound: a task runs in what the others leave, and those still to choose can only take more."""
        resident = {
            task: draft.layout.holdings.state
            for task, draft in drafts.items()
            if draft.level >= Level.RESIDENCE and not draft.offload
        }
        taken = {task: sum(held for other, held in resident.items() if other != task) for task in drafts}
        return {task: tuple((self.free - taken[task]).tolist()) for task in drafts}

    def _hosts_hold(self, drafts: Drafts) -> bool:
        """Bound: tasks that are still to choose can only add to what the hosts hold."""
        held = np.zeros(len(self.free))
        for draft in drafts.values():
            if draft.level >= Level.RESIDENCE:
                held += draft.layout.holdings.on_host + draft.offload * draft.layout.holdings.state
        by_node = np.bincount(self.topology.node_of, held)
        return bool((by_node <= self.fullness * self.topology.host_memory).all())

    def _try_orders(self, drafts: Drafts) -> None:
        layouts = {task: draft.layout for task, draft in drafts.items()}
        offload = {task: draft.offload for task, draft in drafts.items()}
        for order in self.bounds.orders(drafts):
            step = self.evaluator.step(layouts, order, self.bounds.asynchronous, offload)
            if step.fullness <= self.fullness and step.seconds < self.deadline:
                self.best, self.deadline = (drafts, order), step.seconds * (1 - _TIE)
