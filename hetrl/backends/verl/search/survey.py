"""One back end's search: the trainer's pool, the most promising first, and for each the other pools."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from itertools import chain, zip_longest
from typing import NamedTuple

from hetrl.backends.verl.arranging import ROLE_OF, ranks_of
from hetrl.backends.verl.search.pools import Groups, Host, free_hosts, gpu_count, lineups, packings, sizes
from hetrl.backends.verl.search.roles import degrees
from hetrl.backends.verl.search.servers import tensor_sizes
from hetrl.backends.verl.search.tuner import Tuner
from hetrl.cost.price import price_per_second
from hetrl.solver.goal import Goal
from hetrl.solver.ideal import ideal_speed
from hetrl.spec.workload import Task
from hetrl.verl.placement import Placement

_TRAINER_SPACING, _ENGINE_SPACING = 1.2, 1.3  # between the sizes of pool that are tried
_PARTNERS = 3  # pools for an engine that are tried beside each trainer
_RANKED = 12  # and those that are costed to find them


class Prospect(NamedTuple):
    floor: float  # no plan on it has a lower value
    groups: Groups


class Surveyor:
    def __init__(self, tuner: Tuner, goal: Goal, every_size: bool = False) -> None:
        self._tuner, self._goal, self._spacing = tuner, goal, 1.0 if every_size else _TRAINER_SPACING
        evaluator = tuner.evaluator
        self._topology, self._works, self._workload = evaluator.topology, evaluator.works, evaluator.workload
        self._machines = {machine.name: machine for machine in self._topology.machines}
        self._divides = cache(self._has_degrees)

    @cached_property
    def hosts(self) -> list[Host]:
        return free_hosts(self._topology, self._works["actor_train"])

    @cached_property
    def _pools(self) -> dict[Groups, None]:
        return dict.fromkeys(
            groups
            for line in lineups(self._topology, self.hosts)
            for gpus in sizes(sum(host.free for host in line), self._divides, self._spacing)
            for groups in packings(line, gpus)
        )

    def roomiest(self) -> list[Groups]:
        """The pools likeliest to fit: by the memory of their GPUs, and as if all were the smallest."""
        memories = {groups: self._topology.memory[list(self._ranks(groups))] for groups in self._pools}
        if not memories:
            return []
        by_sum = max(memories, key=lambda groups: memories[groups].sum())
        return list(dict.fromkeys([by_sum, max(memories, key=lambda g: memories[g].min() * gpu_count(g))]))

    def prospects(self) -> list[Prospect]:
        """For the trainer. A floor knows nothing of links, so pools in one region get every other turn."""
        hosts = {host.name: host for host in self.hosts}
        ranked = sorted(Prospect(self._floor(groups), groups) for groups in self._pools)
        near = [p for p in ranked if len({hosts[group.node].region for group in p.groups}) == 1]
        far = [p for p in ranked if len({hosts[group.node].region for group in p.groups}) > 1]
        return list(filter(None, chain.from_iterable(zip_longest(near, far))))

    def placements(
        self, trainer: Groups, keep: Callable[[Sequence[Host]], bool] = bool
    ) -> Iterator[Placement]:
        """Everything on the trainer's pool; then with engines apart, on the lineups to `keep`."""
        if not (fitted := self._tuner.trainer(trainer)):
            return
        yield {"trainer": trainer}
        busy, apart = fitted.score[1], self._workload.mode == "async"
        if "reward" not in self._works:
            for own in self._partners("rollout", trainer, busy, keep) if apart else ():
                yield {"trainer": trainer, "rollout": own}
            return
        free = sum(host.free for host in self.hosts) - gpu_count(trainer)
        for most in dict.fromkeys(math.ceil(free / part) for part in ((2, 4, 8) if apart else (1,))):
            for reward in self._partners("reward", trainer, busy * apart, keep, most)[:1]:
                yield {"trainer": trainer, "reward": reward}
                for own in self._partners("rollout", trainer + reward, busy, keep) if apart else ():
                    yield {"trainer": trainer, "rollout": own, "reward": reward}

    def _partners(
        self,
        task: Task,
        taken: Groups,
        beside: float,
        keep: Callable[[Sequence[Host]], bool],
        most: float = math.inf,
    ) -> list[Groups]:
        """The best pools for an engine, which need be no quicker than the seconds that run `beside` it."""
        work = self._works[task]
        hosts = {host.name: host for host in free_hosts(self._topology, work, taken)}
        home = int(self._topology.region_of[self._topology.node_of[self._ranks(taken[:1])[0]]])

        def value(groups: Groups, seconds: float) -> tuple[float, int]:
            rate = min(self._topology.route_rate[home, hosts[group.node].region] for group in groups)
            moving = work.value_bytes * work.model.parameters / rate if task == "rollout" else 0.0
            return self._valued(max(beside, seconds) + moving, taken + groups), gpu_count(groups)

        def ideal(groups: Groups) -> tuple[float, int]:
            return value(
                groups, work.sequences / gpu_count(groups) / min(hosts[g.node].speed for g in groups)
            )

        pools = dict.fromkeys(
            groups
            for line in filter(keep, lineups(self._topology, list(hosts.values())))
            for gpus in sizes(int(min(most, sum(host.free for host in line))), bool, _ENGINE_SPACING)
            for groups in packings(line, gpus)
            if any(tensor_sizes(work, gpus, len(groups[0].gpus)))
        )
        # An ideal time is far too short, so the largest pools are costed as well as those that seem enough.
        ideals = {groups: ideal(groups) for groups in pools}
        least = sorted(ideals, key=ideals.__getitem__)[: _RANKED // 2]
        largest = sorted(ideals, key=lambda groups: (ideals[groups][0], -ideals[groups][1]))[:_RANKED]
        served = ((groups, self._tuner.server(task, groups)) for groups in (*least, *largest))
        scores = {groups: (own.score[0], value(groups, own.score[1])) for groups, own in served if own}
        return sorted(scores, key=scores.__getitem__)[:_PARTNERS]

    def _has_degrees(self, gpus: int) -> bool:
        megatron = self._workload.engine == "verl-megatron"
        return any(degrees([work for work in self._works.values() if work.kind == "train"], gpus, megatron))

    def _floor(self, groups: Groups) -> float:
        """Under FSDP the slowest GPU sets the pace. Megatron's stages can give it less to do."""
        topology, seconds = self._topology, 0.0
        sites = topology.site_of[list(self._ranks(groups))].tolist()
        for task, work in self._works.items():
            speeds = {site: ideal_speed(work, topology.sites[site]) for site in set(sites)}
            if task in ROLE_OF and self._workload.engine == "verl-megatron":
                seconds += work.sequences / sum(map(speeds.__getitem__, sites))
            elif task in ROLE_OF or (task == "rollout" and self._workload.mode == "sync"):
                seconds += work.sequences / (len(sites) * min(speeds.values()))
        return self._valued(seconds, groups)

    def _valued(self, seconds: float, groups: Groups) -> float:
        if self._goal.objective == "time":
            return seconds
        if seconds > self._goal.limit:  # last of all, and the quickest of those first
            return 1e30 * seconds
        return seconds * (price_per_second(self._machines[node] for node in {g.node for g in groups}) or 0.0)

    def _ranks(self, groups: Groups) -> tuple[int, ...]:
        return ranks_of(self._topology, {"trainer": groups})["trainer"]
