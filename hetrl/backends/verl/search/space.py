"""The plans that verl can run: a pool for the trainer, and perhaps pools for rollout and the reward model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property, lru_cache, partial
from itertools import islice, product
from typing import NamedTuple

from hetrl.backends.verl.arranging import ORDER, ROLE_OF, EvaluatedLaunch, arrange, ranks_of
from hetrl.backends.verl.learning import foreign_workload
from hetrl.backends.verl.rules import broken_rules
from hetrl.backends.verl.search.pools import Groups, Host, gpu_count, hosts_of, packed, prefixes, renumbered
from hetrl.backends.verl.search.roles import Pins, degrees
from hetrl.backends.verl.search.servers import engine_sizes
from hetrl.backends.verl.search.tuner import PartialLaunch, Tuner, joined
from hetrl.backends.verl.software import uses_megatron
from hetrl.cost.constraints import DEFAULT_MAX_STAGES, describe
from hetrl.cost.evaluator import Evaluator
from hetrl.cost.layout import Layout
from hetrl.cost.residency import peaks
from hetrl.errors import InputError
from hetrl.solver.budget import Budget
from hetrl.solver.space import BuiltColumn, Column, Placement, Solution, Space, Style, Unit
from hetrl.spec.plan import Tasks
from hetrl.spec.workload import Task

_MOST_STAGES = 32
_POOLS = 3  # of each footprint
_NEGLIGIBLE = 0.004  # of a pool's time, which is not worth keeping a model on its GPUs for
_NO_PLAN_OF_ITS_KIND = {
    "uniform": "no parallel sizes of verl's put every task on all of these GPUs",
    "split": "verl has rollout apart only in async mode, and each pool must be of one type in one region",
    "grouped": "no pools of verl's use all of these GPUs",
}


class Variant(NamedTuple):
    style: Style
    pool_rank: int = 0  # among the pools that the footprint can give, from the largest
    resident: int = 0  # among the sets of models that stay on their GPUs, from none
    order: int = 0  # of its ranks: along quick links, backwards, or from the quickest GPUs
    whole_replicas: bool = False  # rollout has no expert parallelism, and so can take a delta


def stage_limits(evaluator: Evaluator) -> list[int]:
    """Of the preferred space, and of the one for a job that fits in no other way."""
    given = evaluator.constraints.max_pipeline_stages
    return [given] if given else [DEFAULT_MAX_STAGES, _MOST_STAGES][: 1 + uses_megatron(evaluator)]


class VerlSpace(Space):
    exclusive, effort = True, 0.6

    def __init__(self, evaluator: Evaluator, budget: Budget, max_stages: int, pins: Pins) -> None:
        for error in foreign_workload(evaluator.workload):
            raise error
        super().__init__(evaluator, budget, max_stages)
        self.fixed_order = tuple(task for task in ORDER if task in evaluator.costs)
        self.tuners = {even: Tuner(evaluator, pins, even, max_stages, budget) for even in (False, True)}
        whole = {**pins, "rollout": {"data": 1, **pins.get("rollout", {})}}
        self._engine_tuners = {False: self.tuners[False], True: Tuner(evaluator, whole, budget=budget)}
        self._parts: dict[Placement, PartialLaunch] = {}
        self._divides, self._hosts = (
            cache(self._has_degrees),
            lru_cache(1024)(partial(hosts_of, self.inventory)),
        )
        self._costed = lru_cache(evaluator.topology.cache_size)(self._cost)
        if not any(all(map(self.usable, units)) for units in self.groupings):
            rules = (
                f"{task} has {describe(evaluator.workload, task)}" for task in evaluator.constraints.tasks
            )
            problem = f"{' and '.join(rules)}, which leaves no GPU for tasks that verl runs in one pool"
            remedy = "only the reward model, and rollout in async mode, can be apart"
            raise InputError(f"{problem}; {remedy}", "constraints.tasks")

    @cached_property
    def groupings(self) -> Sequence[tuple[Unit, ...]]:
        """Beside a rollout pool a reward model needs its own, which may be cut from the same cells."""
        trainer = tuple(task for task in self.evaluator.costs if task in ROLE_OF)
        engines = tuple(task for task in self.evaluator.costs if task not in ROLE_OF)
        found: list[tuple[Unit, ...]] = [(engines + trainer,)]
        if "reward" in engines:
            if (self.evaluator.workload.oversampling or 1) > 1:  # groups are filtered as they are scored
                found.clear()
            found.append((("reward",), ("rollout", *trainer)))
        if self.evaluator.asynchronous:
            found += [(engines, trainer), (*((task,) for task in engines), trainer)]
        return list(dict.fromkeys(found))

    def variants(self, unit: Unit, style: Style) -> Sequence[Variant]:
        first, trains = Variant(style), "actor_train" in unit
        sizes = _POOLS if style == "free" and (trains or len(unit) > 1) else 1
        found = [first._replace(pool_rank=rank) for rank in range(sizes)]
        if trains:
            found += [
                first._replace(resident=way) for way in range(1, len(self.tuners[False].ways_to_offload))
            ]
            found += [first._replace(order=order) for order in (1, 2)] * uses_megatron(self.evaluator)
        elif "rollout" in unit and self.evaluator.costs["rollout"].model.experts:
            found += [first._replace(whole_replicas=True)] * (
                "delta" in self.evaluator.transports_to("rollout")
            )
        return found

    def variant_after_move(self, placement: Placement, style: Style) -> Variant:
        return Variant(style)

    def build(self, placement: Placement) -> BuiltColumn | None:
        unit, footprint, variant = placement
        assert isinstance(variant, Variant)
        if variant.resident and not self._offload_matters(placement._replace(variant=Variant(variant.style))):
            return None
        hosts = self._hosts(
            self.evaluator.costs["actor_train" if "actor_train" in unit else unit[0]], footprint
        )
        if not hosts or (variant.style != "free" and gpu_count(hosts) < footprint.bit_count()):
            return None
        if not (part := (self._trainer if "actor_train" in unit else self._engines)(unit, hosts, variant)):
            return None
        self._parts[placement], (layouts, violation, offload) = part, self._costed(part, unit)
        return Column(placement, layouts, violation, offload), layouts

    def exact_layouts(self, placement: Placement) -> Mapping[Task, Layout]:
        return self.layouts(placement)

    def launch_of(self, solution: Solution) -> EvaluatedLaunch:
        evaluator, part = self.evaluator, joined([self._parts[own] for own in solution.candidate.placements])
        placement = renumbered(part.placement)
        launch = part.launch(evaluator.workload)._replace(weight_sync=solution.step.weight_sync)
        return EvaluatedLaunch(evaluator, launch, placement, solution.step)

    def accepts(self, solution: Solution) -> bool:
        return not broken_rules(self.launch_of(solution).launch)

    def write(self, solution: Solution) -> Tasks:
        return self.launch_of(solution).tasks()

    def why_none(self, solver: str) -> str:
        if not self._hosts(self.evaluator.costs["actor_train"], self.inventory.usable):
            return "each node has a GPU that lacks bf16, and verl cannot choose among a node's GPUs"
        return _NO_PLAN_OF_ITS_KIND.get(solver, "no number of GPUs that verl can take divides the batch")

    def _cost(self, part: PartialLaunch, unit: Unit) -> tuple[dict[Task, Layout], float, dict[Task, bool]]:
        """Its layouts, their violation, and which are offloaded. Many footprints give the same pools."""
        evaluator, topology = self.evaluator, self.evaluator.topology
        ranks = ranks_of(topology, part.placement)
        arranged = arrange(evaluator, part.launch(evaluator.workload), ranks, unit)
        layouts = {task: own.layout(topology) for task, own in arranged.items()}
        peak = peaks(topology, layouts, {task for task, own in arranged.items() if own.offload})
        violation = evaluator.violation(peak.gpu_utilization, peak.host_utilization)
        return layouts, violation, {task: own.offload for task, own in arranged.items()}

    def _offload_matters(self, first: Placement) -> bool:
        if not (column := self.column(first)) or column.violation:
            return bool(column)
        layouts = self.layouts(first)
        offloading = sum(own - layouts[task].seconds for task, _, own, _ in column.tasks if task in ROLE_OF)
        return offloading > _NEGLIGIBLE * sum(own.seconds for own in column.tasks)

    def _trainer(self, unit: Unit, hosts: Sequence[Host], variant: Variant) -> PartialLaunch | None:
        """On as many GPUs as divide the batch. The slowest are left out first."""
        most, kinds = gpu_count(hosts), {(host.speed, host.region) for host in hosts}
        if len(hosts) > len(kinds) == 1 and most <= min(host.node_gpus for host in hosts):
            return None  # any one of these nodes would hold it
        sizes = filter(self._divides, range(most, 0 if variant.style == "free" else most - 1, -1))
        pools = filter(None, (packed(self.inventory, hosts, gpus) for gpus in sizes))
        if not (groups := next(islice(pools, variant.pool_rank, None), None)):
            return None
        speeds = {host.name: host.speed for host in hosts}
        orders = groups, groups[::-1], tuple(sorted(groups, key=lambda group: -speeds[group.node]))
        tuner = self.tuners[variant.style == "even"]
        return tuner.trainer_pool(orders[variant.order], tuner.ways_to_offload[variant.resident], unit)

    def _engines(self, unit: Unit, hosts: Sequence[Host], variant: Variant) -> PartialLaunch | None:
        """Two engines run side by side, so the slower counts."""
        if len(unit) == 1:
            found = [self._engine(unit[0], hosts, variant)]
        else:
            pairs = (
                (self._engine("rollout", rest, variant), self._engine("reward", own, variant))
                for own, rest in self._reward_splits(hosts)
            )
            found = [joined([rollout, reward]) for rollout, reward in pairs if rollout and reward]
        ranked = sorted(filter(None, found), key=lambda part: part.score)
        return next(iter(ranked[variant.pool_rank :]), None)

    def _reward_splits(self, hosts: Sequence[Host]) -> Iterator[tuple[list[Host], list[Host]]]:
        """The reward model's GPUs and the rest: from either end, and about as many as its work needs."""
        total = gpu_count(hosts)
        rollout, reward = (
            self.task_lower_bound(task, self.inventory.usable) for task in ("rollout", "reward")
        )
        fair = total * reward / (rollout + reward)
        sizes = {size for size in (1, 2, 4, *range(8, total, max(4, total // 64 * 4))) if size < total}
        nearest = sorted(sizes, key=lambda size: abs(math.log(size / fair)))[:2]
        for size, ordered in product(nearest, (hosts[::-1], hosts)):
            own, rest = list[Host](), list[Host]()
            for host in ordered:
                taken = min(len(host.gpus), size - gpu_count(own))
                taken = len(host.gpus) if host.mixed and taken > 0 else max(0, taken)
                own += [host._replace(gpus=host.gpus[:taken])] * bool(taken)
                rest += [host._replace(gpus=host.gpus[taken:])] * (taken < len(host.gpus))
            yield own, rest

    def _engine(self, task: Task, hosts: Sequence[Host], variant: Variant) -> PartialLaunch | None:
        everywhere, tuner = variant.style != "free", self._engine_tuners[variant.whole_replicas]
        cost, hosts = self.evaluator.costs[task], sorted(hosts, key=lambda host: -host.speed)
        pools: list[Groups | None] = []
        for kept in islice(prefixes(hosts), None if self.is_coarse and not everywhere else 1):
            # Without the GPUs that would keep its groups small, and so its TP size.
            counts = {gpu_count(kept) // size * size for size in ((1,) if everywhere else (1, 2, 4, 8))} - {0}
            pools += [packed(self.inventory, kept, min(own, cost.sequences)) for own in sorted(counts)[::-1]]
        legal = (own for own in pools if own and any(engine_sizes(cost, gpu_count(own), len(own[0].gpus))))
        parts = filter(None, (tuner.engine_pool(task, groups) for groups in legal))
        return min(parts, key=lambda part: part.score, default=None)

    def _has_degrees(self, gpus: int) -> bool:
        trained = [cost for cost in self.evaluator.costs.values() if cost.kind == "train"]
        return any(degrees(trained, gpus, uses_megatron(self.evaluator), self.max_stages))
