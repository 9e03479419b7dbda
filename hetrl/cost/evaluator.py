"""A whole step: the tasks in their order, then the weight syncs."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from hetrl.cost.constants import ON_CPU, SAFE_MEMORY_SHARE, WORTH_A_DELTA
from hetrl.cost.correction import correction
from hetrl.cost.fitted import FITTED, Constants, with_early_rocm
from hetrl.cost.judge import JudgeCost
from hetrl.cost.layout import Layout
from hetrl.cost.passes import ForwardCost, TrainingCost
from hetrl.cost.residency import Peaks, choose_offload, peaks
from hetrl.cost.rollout import RolloutCost
from hetrl.cost.schedule import Predecessors, Span, predecessors, schedule
from hetrl.cost.software import Software
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Topology
from hetrl.cost.weight_sync import (
    FULL,
    WEIGHT_USERS,
    SyncSeconds,
    Transport,
    rollout_transports,
    weight_sync_seconds,
)
from hetrl.spec.cluster import Cluster
from hetrl.spec.plan import Fits, WeightSync
from hetrl.spec.workload import KINDS, Constraints, Kind, Task, Workload

_TASK_COSTS: dict[Kind, type[TaskCost]] = {
    "rollout": RolloutCost,
    "forward": ForwardCost,
    "train": TrainingCost,
}

Score = tuple[float, float]
"""Lower is better: first the violation of memory, then the seconds."""


class EvaluatedPlan(NamedTuple):
    """A plan with every choice made, and what one step of it costs."""

    layouts: Mapping[Task, Layout]
    order: Sequence[Task]
    asynchronous: bool
    offloaded: frozenset[Task]
    spans: Mapping[Task, Span]
    weight_syncs: Mapping[Task, Span]  # by trainer
    utilization: float  # of the fullest memory, on a GPU or a host
    violation: float  # see `Evaluator.violation`
    seconds: float
    weight_sync: WeightSync  # to rollout
    transport: Transport  # of that
    in_transit: float  # seconds for which those weights travel beside the tasks

    @property
    def scheduled_seconds(self) -> float:
        """When its last task and weight sync have ended."""
        return max(sync.end for sync in self.weight_syncs.values())

    @property
    def peaks(self) -> Peaks:
        delta = self.weight_sync == "delta"
        return peaks(self.layouts["rollout"].topology, self.layouts, self.offloaded, delta)

    @property
    def score(self) -> Score:
        return self.violation, self.seconds

    @property
    def fits(self) -> Fits:
        return "no" if self.utilization > 1 else "marginal" if self.utilization > SAFE_MEMORY_SHARE else "yes"


class Evaluator:
    """Costs plans of one workload on one cluster. Every solver and `evaluate` go through it."""

    def __init__(
        self, cluster: Cluster, workload: Workload, software: Software, constants: Constants = FITTED
    ) -> None:
        self.workload, self.software, self.asynchronous = workload, software, workload.mode == "async"
        constants = {**constants, **ON_CPU} if software.on_cpu else constants
        constants = with_early_rocm(constants) if software.early_rocm else constants
        self.topology = Topology(cluster, workload.precision, software.trainer.tf32, constants)
        self.constraints = workload.constraints or Constraints()
        margin = self.constraints.memory_margin
        # The share of a GPU that a plan should keep to, and the share that it must.
        self.memory_limit, self.hard_memory_limit = (
            (SAFE_MEMORY_SHARE, 1.0) if margin is None else (1 - margin,) * 2
        )

        # Tasks that do the same work share one object, and so all that is cached for it.
        classes = {task: _TASK_COSTS[kind] for task, kind in KINDS.items()}
        classes["reward"] = JudgeCost if workload.reward_tokens else ForwardCost
        costs = {
            task: classes[task].of(workload, task, software, constants, correction(cluster, task))
            for task in workload.models
        }
        self.costs = {
            task: next(
                other for other in costs.values() if (other.kind, vars(other)) == (cost.kind, vars(cost))
            )
            for task, cost in costs.items()
        }
        self.weight_users = {
            trainer: [user for user in users if user in costs]
            for trainer, users in WEIGHT_USERS.items()
            if trainer in costs
        }
        self._transports = rollout_transports(workload, software)
        self._weight_sync_seconds = lru_cache(self.topology.cache_size)(weight_sync_seconds)

    @cached_property
    def in_sync_mode(self) -> "Evaluator":
        """For the same job in sync mode. It shares all that is cached."""
        twin = copy(self)
        twin.workload, twin.asynchronous = self.workload.model_copy(update={"mode": "sync"}), False
        return twin

    @cached_property
    def other_seconds(self) -> float:
        """What a step takes outside its tasks and transfers."""
        corrections, cost = self.topology.cluster.corrections, self.costs["rollout"]
        if corrections and corrections.other_seconds is not None:
            return corrections.other_seconds
        padded = cost.sequences * cost.longest
        return padded * cost.constants["driver_token_seconds"] if self.software.driver else 0.0

    def evaluate(
        self,
        layouts: Mapping[Task, Layout],
        order: Sequence[Task],
        offload: Mapping[Task, bool] | None = None,
        weight_sync: WeightSync | None = None,
    ) -> EvaluatedPlan:
        """Tasks that `offload` leaves out stay resident where they fit. A delta is sent where that pays."""
        offloaded, peak = self._residency(layouts, offload or {}, self.memory_limit)
        if peak.utilization > 1 and self.hard_memory_limit > self.memory_limit:
            # A marginal fit on the GPUs may spare the hosts.
            squeezed = self._residency(layouts, offload or {}, self.hard_memory_limit)
            offloaded, peak = min((offloaded, peak), squeezed, key=lambda found: found[1].utilization)
        spans, end = schedule(layouts, order, offloaded, self.asynchronous)

        def synced(method: WeightSync) -> EvaluatedPlan:
            own = peaks(self.topology, layouts, offloaded, delta=True) if method == "delta" else peak
            ways = {trainer: self.sync(trainer, layouts, method) for trainer in self.weight_users}
            syncs, moment, in_transit = {}, end, ways["actor_train"].overlapped
            for trainer, found in ways.items():
                syncs[trainer] = Span(moment, found.exposed)
                moment = syncs[trainer].end
            return EvaluatedPlan(
                *(layouts, order, self.asynchronous, offloaded, spans, syncs),
                utilization=own.utilization,
                violation=self.violation(own.gpu_utilization, own.host_utilization),
                seconds=max(moment + self.other_seconds, in_transit),
                weight_sync=method,
                transport=self._transports[method],
                in_transit=in_transit,
            )

        if weight_sync == "delta" and (self.software.native or self._suits_deltas(layouts)):
            return synced("delta")
        full = synced("full")
        at_best = full.seconds - full.weight_syncs["actor_train"].seconds - full.in_transit
        if weight_sync or at_best >= (1 - WORTH_A_DELTA) * full.seconds or not self._suits_deltas(layouts):
            return full
        delta = synced("delta")
        return delta if delta.score < (full.violation, (1 - WORTH_A_DELTA) * full.seconds) else full

    def sync(self, trainer: Task, layouts: Mapping[Task, Layout], method: WeightSync) -> SyncSeconds:
        """The `method` is only rollout's."""
        users = self.weight_users[trainer]
        transport = self._transports[method] if users[0] == "rollout" else FULL
        return self._weight_sync_seconds(layouts[trainer], tuple(map(layouts.__getitem__, users)), transport)

    def syncs(self, trainer: Task, layouts: Mapping[Task, Layout]) -> list[SyncSeconds]:
        """In each way that a search may choose."""
        has_choice = trainer == "actor_train" and self._suits_deltas(layouts)
        methods: tuple[WeightSync, ...] = ("full", "delta") if has_choice else ("full",)
        return [self.sync(trainer, layouts, method) for method in methods]

    def _suits_deltas(self, layouts: Mapping[Task, Layout]) -> bool:
        """They are for a rollout with GPUs of its own and whole replicas, where few weights change."""
        rollout, delta = layouts["rollout"], self._transports.get("delta")
        is_apart = (
            rollout.mask & ~layouts["actor_train"].mask and rollout.groups[0].config.expert_parallel == 1
        )
        return bool(is_apart and delta and delta.payload_share(rollout.cost) < 1 and not self.workload.lora)

    def transports_to(self, user: Task) -> Mapping[WeightSync, Transport]:
        return self._transports if user == "rollout" else {"full": FULL}

    def violation(self, gpu_utilization: float, host_utilization: float = 0.0) -> float:
        """0 within the memory limits, 1 if it barely fits, and past that how many times too much it needs."""
        if gpu_utilization <= self.memory_limit and host_utilization <= SAFE_MEMORY_SHARE:
            return 0.0
        return max(1.0, gpu_utilization / self.hard_memory_limit, host_utilization)

    def host_overflow(self, layouts: Mapping[Task, Layout], offload: Mapping[Task, bool]) -> float:
        """By how much the hosts are over their limit, in hosts. Unlike a violation, it counts every one."""
        hosts = self._residency(layouts, offload, self.memory_limit)[1].hosts
        return float(np.maximum(0, hosts / self.topology.host_memory - SAFE_MEMORY_SHARE).sum())

    def predecessors(self, order: Sequence[Task], masks: Mapping[Task, int]) -> Predecessors:
        """Of tasks on the GPUs of `masks`."""
        return predecessors(order, masks, self.asynchronous, self.software.in_turn)

    def _residency(
        self, layouts: Mapping[Task, Layout], given: Mapping[Task, bool], limit: float
    ) -> tuple[frozenset[Task], Peaks]:
        offloaded = choose_offload(self.topology, layouts, given, limit)
        return offloaded, peaks(self.topology, layouts, offloaded)
