"""Why a plan leaves a node idle: the first fact about it that speaks against using it."""

from collections import defaultdict
from functools import reduce
from operator import or_

import numpy as np

from hetrl.cost.constants import GIB
from hetrl.cost.constraints import allowed_gpus
from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.layer_copies import layer_bytes
from hetrl.cost.price import price_per_second, used_nodes
from hetrl.cost.topology import indexes_of
from hetrl.spec.plan import Idle, Limit

_NEGLIGIBLE = 0.02  # of the plan's arithmetic
_SLOWER = 0.8
_BEYOND_GPUS = {"longest_response": "the longest response", "tools": "tools", "network": "the network"}


def idle_nodes(
    evaluator: Evaluator, step: EvaluatedPlan, limit: Limit, objective: str | None
) -> tuple[Idle, ...]:
    """`objective` is that of the search which could have used them, if there was one."""
    topology, used = evaluator.topology, {machine.name for machine in used_nodes(step)}
    reasons, places = (
        _Reasons(evaluator, step, limit, objective),
        {m.name: n for n, m in enumerate(topology.machines)},
    )
    found = defaultdict(list)
    for name in (own.name for own in topology.cluster.machines if own.gpus and own.name not in used):
        found[reasons.of(places[name]) if name in places else "its GPUs have no bf16"].append(name)
    return tuple(Idle(nodes=tuple(names), reason=reason) for reason, names in found.items())


class _Reasons:
    def __init__(
        self, evaluator: Evaluator, step: EvaluatedPlan, limit: Limit, objective: str | None
    ) -> None:
        self._evaluator, self._step, self._limit, self._objective = evaluator, step, limit, objective
        self._topology = topology = evaluator.topology
        self._allowed = set(
            topology.node_of[indexes_of(reduce(or_, allowed_gpus(evaluator).values()))].tolist()
        )
        speeds = np.array([own.device.flops for own in topology.classes])[topology.class_of]
        working = speeds[indexes_of(reduce(or_, (layout.mask for layout in step.layouts.values())))]
        self._adds = np.bincount(topology.node_of, speeds) / working.sum()
        self._pace = np.minimum.reduceat(speeds, topology.first_gpus) / working.min()
        self._memory = np.bincount(topology.node_of, topology.memory - topology.reserve)
        self._weights = float(layer_bytes(step.layouts["rollout"].cost).sum())
        self._regions = {region for layout in step.layouts.values() for region in layout.regions}
        self._price = price_per_second(used_nodes(step))

    def of(self, node: int) -> str:
        topology, adds = self._topology, self._adds[node]
        if node not in self._allowed:
            return "the constraints give it no task"
        own = price_per_second([topology.machines[node]])
        if self._objective == "cost" and own and self._price and own / self._price > adds:
            return (
                f"it would add {own / self._price:.0%} to the hourly price, and {adds:.0%} to the arithmetic"
            )
        if (region := int(topology.region_of[node])) not in self._regions and (far := self._too_far(region)):
            return far
        if self._evaluator.software.in_turn and self._pace[node] < _SLOWER:
            pace = f"{self._pace[node]:.0%} as fast as the plan's slowest"
            return f"verl gives the GPUs of a pool equal shares, and these are {pace}"
        if self._memory[node] < self._weights:
            return f"it cannot hold the actor's {self._weights / GIB:,.0f} GiB, so a replica would span nodes"
        if self._objective and self._limit in _BEYOND_GPUS:
            return f"the step waits for {_BEYOND_GPUS[self._limit]}, which more GPUs would not shorten"
        if adds < _NEGLIGIBLE:
            return f"it would add under {_NEGLIGIBLE:.0%} to the arithmetic"
        return "no plan was found in which it pays" if self._objective else "the plan gives it no task"

    def _too_far(self, region: int) -> str:
        """If the least that must cross to its region takes longer than all the GPUs there could save."""
        topology, step, cost = self._topology, self._step, self._step.layouts["rollout"].cost
        share = min(own.payload_share(cost) for own in self._evaluator.transports_to("rollout").values())
        seconds = (
            share
            * self._weights
            / topology.route_rate[list(step.layouts["actor_train"].regions), region].max()
        )
        adds = self._adds[topology.region_of == region].sum()
        if seconds < step.seconds * adds / (1 + adds):
            return ""
        time, place = f"{seconds:,.0f}" if seconds >= 10 else f"{seconds:.2g}", topology.regions[region]
        return f"new weights would take {time} s to reach {place}, more than its GPUs could save"
