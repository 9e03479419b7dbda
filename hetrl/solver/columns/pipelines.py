"""Pipeline groups: pipelines that run through some pools of GPUs in turn, each of them tuned."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from hetrl.cost.hardware import Hardware, find_hardware
from hetrl.cost.replica_group import ReplicaGroup
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Ints, bit_mask
from hetrl.solver.budget import Budget
from hetrl.solver.cells import Inventory, NodePool, ideal_rate
from hetrl.solver.columns.tuning import Fixed, Tuned, shardings, tune

_GOOD_ENOUGH = 0.97  # of the ideal rate, which no pipeline reaches
_FAST_TP = 0.8  # where TP keeps this share of the GPUs' speed, it is tried even if the model fits without
_HOST_VIOLATION = 1e-6  # for each host's worth, so that any GPU over its limit is worse
_STAGE_PENALTY = 0.001  # a stage more must gain this share


class TuningTarget(NamedTuple):
    """What all pipelines of one column are tuned for."""

    cost: TaskCost
    seconds: float  # roughly what the task will take, which sets each replica's share
    memory_limit: float
    max_stages: int
    host_share: float | None = None  # that a replica may take, of its GPUs' even part of their hosts
    optimizer_on_cpu: bool = False
    weights_on_cpu: bool = False
    sequence_parallel: int = 1  # then every stage has just so many GPUs

    @property
    def fixed(self) -> Fixed:
        return Fixed(
            sequence_parallel=self.sequence_parallel,
            optimizer_on_cpu=self.optimizer_on_cpu,
            weights_on_cpu=self.weights_on_cpu,
        )


class Replicas(NamedTuple):
    """Tuned replicas. Those that do not fit are left out, unless none does."""

    violation: float
    rate: float  # sequences a second, with the links to themselves
    groups: tuple[ReplicaGroup, ...]

    @property
    def rank(self) -> tuple[float, float]:
        """Lower is better."""
        return self.violation, -self.rate * (1 - _STAGE_PENALTY * self.groups[0].config.pp_size)

    @classmethod
    def least_violating(cls, parts: Sequence["Replicas"]) -> "Replicas":
        least = min(part.violation for part in parts)
        return cls.all_of([part for part in parts if part.violation == least])

    @classmethod
    def all_of(cls, parts: Sequence["Replicas"]) -> "Replicas":
        groups = tuple(group for part in parts for group in part.groups)
        return cls(max(part.violation for part in parts), sum(part.rate for part in parts), groups)


PipelineGrid = tuple[Ints, tuple[int, ...]]
"""Like pipelines, one to a row of GPUs, and the sizes of their stages."""


class PipelineBuilder:
    """Everything here is cached, and depends on its arguments alone."""

    def __init__(self, inventory: Inventory, budget: Budget) -> None:
        self.inventory, self.topology, self._budget = inventory, inventory.topology, budget
        self.best = lru_cache(8 * self.topology.cache_size)(self._best)
        self._tuned = lru_cache(16 * self.topology.cache_size)(self._tune)
        self._hardware = lru_cache(16 * self.topology.cache_size)(self._find_hardware)

    def tuned(self, target: TuningTarget, rows: PipelineGrid, fixed: Fixed | None = None) -> Replicas:
        return self._tuned(target, rows[0].tobytes(), rows[1], fixed or target.fixed)

    def _best(self, target: TuningTarget, chain: tuple[NodePool, ...], local_search: bool) -> Replicas | None:
        """The pipelines through a chain of pools that process the most sequences a second."""
        best: Replicas | None = None
        for sizes, is_likely in self._stage_sizes(target, chain):
            if best and not best.violation and not is_likely:
                continue
            stages = [_stages(pool.gpus, size) for pool, size in zip(chain, sizes, strict=True)]
            ideal = sum(
                len(own) * target.cost.ideal_speed(pool.gpu_class, size)
                for own, pool, size in zip(stages, chain, sizes, strict=True)
            )
            spare = self._leftovers(target, chain, sizes)
            ideal += sum(part.rate for part in spare)
            for grids in self._arrangements(target, chain, stages, local_search):
                if best and not best.violation and best.rate >= _GOOD_ENOUGH * ideal:
                    break
                found = Replicas.least_violating([*(self.tuned(target, rows) for rows in grids), *spare])
                best = found if not best or found.rank < best.rank else best
        return best

    def _stage_sizes(
        self, target: TuningTarget, chain: Sequence[NodePool]
    ) -> Iterator[tuple[tuple[int, ...], bool]]:
        """For each pool, and whether to try them even if the model fits without."""
        cost, seen = target.cost, set()
        if target.sequence_parallel > 1:
            yield (target.sequence_parallel,) * len(chain), True
            return
        for most in cost.tp_sizes(max(pool.gpus.shape[1] for pool in chain)):
            largest = tuple(cost.tp_sizes(min(most, pool.gpus.shape[1]))[-1] for pool in chain)
            keeps_speed = (
                cost.ideal_speed(pool.gpu_class, size) / cost.ideal_speed(pool.gpu_class) / size >= _FAST_TP
                for pool, size in zip(chain, largest, strict=True)
            )
            fast = tuple(size if keeps else 1 for size, keeps in zip(largest, keeps_speed, strict=True))
            if cost.takes_whole_tensors:
                fast, largest = (min(fast),) * len(chain), (min(largest),) * len(chain)
            for sizes, is_likely in ((fast, len(chain) == 1 or most <= 2), (largest, cost.kind == "rollout")):
                if sizes not in seen:
                    seen.add(sizes)
                    yield sizes, is_likely

    def _leftovers(
        self, target: TuningTarget, chain: Sequence[NodePool], sizes: Sequence[int]
    ) -> list[Replicas]:
        """Replicas of their own on the GPUs of each node that make no whole stage, where those fit."""
        found = []
        for pool, size in zip(chain, sizes, strict=True):
            if (left := pool.gpus.shape[1] % size) and target.sequence_parallel == 1:
                found.append(self.best(target, self.inventory.pools(bit_mask(pool.gpus[:, -left:])), False))
        return [part for part in found if part and not part.violation]

    def _arrangements(
        self, target: TuningTarget, chain: Sequence[NodePool], stages: Sequence[Ints], local_search: bool
    ) -> Iterator[list[PipelineGrid]]:
        """From short pipelines to long. In one pool a pipeline keeps to neighbouring GPUs."""
        cost, total = target.cost, sum(map(len, stages))
        most_stages = min(target.max_stages, cost.model.layers, total)
        most = math.ceil(min(cost.sequences, 2 * target.seconds * ideal_rate(cost, chain)))
        if not total:
            return
        if len(chain) == 1:
            lengths = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, most_stages}
            for count in sorted(
                {math.ceil(total / length) for length in lengths if length <= most_stages}, reverse=True
            ):
                used = stages[0][: min(count, most) * math.ceil(total / count)]
                yield consecutive(used, min(count, most))
            return
        # Pipelines are alike if their number divides each pool's stages, and cross a link at the same
        # layer if it divides each region's.
        regions: dict[int, int] = {}
        for pool, own in zip(chain, stages, strict=True):
            regions[pool.region] = regions.get(pool.region, 0) + len(own)
        least = math.ceil(total / most_stages)
        common = math.gcd(*(regions.values() if len(regions) > 1 else map(len, stages)))
        counts = [count for count in range(least, common + 1) if common % count == 0][:2]
        if not counts or local_search:
            counts += [least, math.ceil(1.3 * least), 2 * least][: 3 if local_search else 1]
        for count in sorted({min(count, most, total) for count in counts}):
            yield round_robin(stages, count, most_stages)

    def _tune(
        self, target: TuningTarget, listed: bytes, stage_sizes: tuple[int, ...], fixed: Fixed
    ) -> Replicas:
        self._budget.check()
        cost, topology = target.cost, self.topology
        gpus = np.frombuffer(listed, np.intp).reshape(-1, sum(stage_sizes))
        classes = topology.class_of[gpus[0]].tolist()
        speed = sum([cost.ideal_speed(topology.classes[each]) for each in classes])
        most = cost.sequences / len(gpus)
        fair = min(target.seconds * speed, most)
        share = math.ceil(min(2.0 ** round(math.log2(fair)), most))  # so that like loads share a tuning
        best: tuple[Tuned, ReplicaGroup] | None = None
        for sharding, size in shardings(cost, topology, gpus, fixed):
            hardware = self._hardware(listed, stage_sizes, size if sharding == "full" else 1)
            sharded = fixed._replace(sharding=sharding, shard_size=size)
            tuned = tune(cost, stage_sizes, hardware, sharded, share, target.memory_limit)
            group = ReplicaGroup(topology, cost, tuned.config, gpus, hardware)
            if sharding == "full":  # shards may keep a NIC busy for longer than the arithmetic takes
                tuned = tuned._replace(seconds=group.seconds(share))
            if target.host_share and not tuned.violation and group.host_share > target.host_share:
                tuned = tuned._replace(violation=_HOST_VIOLATION * group.host_share)
            if best and not best[0].violation and best[0][:2] <= tuned[:2]:
                break
            best = (tuned, group) if not best or tuned[:2] < best[0][:2] else best
            # More sharding only saves memory, at the price of traffic that a long pipeline cannot spread.
            if not tuned.violation and (
                cost.kind != "train" or len(stage_sizes) > (4 if tuned.config.recompute else 1)
            ):
                break
        assert best
        (violation, seconds, _), group = best
        if (
            cost.kind == "rollout"
        ):  # whose rate grows with its share, since every replica waits out a long tail
            seconds = group.seconds(share := math.ceil(fair))
        return Replicas(violation, len(gpus) * share / seconds, (group,))

    def _find_hardware(self, listed: bytes, stage_sizes: tuple[int, ...], lockstep: int) -> Hardware:
        gpus = np.frombuffer(listed, np.intp).reshape(-1, sum(stage_sizes))
        return find_hardware(self.topology, gpus, stage_sizes, lockstep)


def consecutive(stages: Ints, count: int) -> list[PipelineGrid]:
    """Neighbouring stages form one pipeline, which keeps activations inside a node."""
    (length, longer), size = divmod(len(stages), count), stages.shape[1]
    cut = longer * (length + 1)
    parts = (stages[:cut], length + 1), (stages[cut:], length)
    return [(part.reshape(-1, length * size), (size,) * length) for part, length in parts if len(part)]


def round_robin(stages: Sequence[Ints], count: int, max_stages: int) -> list[PipelineGrid]:
    """Neighbouring stages go to different pipelines, so a node holds few layers and syncs few gradients.

    Every pipeline runs through the pools in turn, and they differ where `count` does not divide a pool.
    """
    starts, found = [0, *accumulate(map(len, stages))], []
    for first, end in pairwise(sorted({start % count for start in starts} | {count})):
        taken = [
            own[place : place + end - first]
            for own, start in zip(stages, starts, strict=False)
            for place in range((first - start) % count, len(own), count)
        ][:max_stages]
        found.append((np.concatenate(taken, axis=1), tuple(stage.shape[1] for stage in taken)))
    return found


def _stages(gpus: Ints, size: int) -> Ints:
    """A pool's GPUs in rows of `size` that each lie inside one node."""
    return gpus[:, : gpus.shape[1] // size * size].reshape(-1, size)
