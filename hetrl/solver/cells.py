"""Cells: the sets of GPUs that the search gives out whole. Every set here is a bit mask of GPUs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, reduce
from itertools import combinations, pairwise
from operator import or_

import numpy as np

from hetrl.cost.evaluator import Evaluator
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import GpuClass, Ints, bit_mask, indexes_of

_MOST_CELLS = 8
_MANY_GPUS = 256  # past which columns are so costly to build that there are two cells fewer
# Measured figures make no two nodes quite alike. Past this many classes, near ones form one kind.
_MOST_CLASSES = 24
_SPEED_RATIOS = (1.1, 1.3, 2.0, 4.0)
_MEMORY_RATIO = 1.1  # memory decides what fits, so it is never rounded far


def union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


@dataclass(frozen=True, eq=False)
class NodePool:
    """Like GPUs on like nodes of one region, with a row for each node."""

    gpus: Ints
    gpu_class: GpuClass  # of the quickest
    speed: float  # of one GPU at training, in sequences a second

    @property
    def region(self) -> int:
        return self.gpu_class.region


def ideal_rate(cost: TaskCost, pools: Iterable[NodePool]) -> float:
    """Sequences a second."""
    return sum([pool.gpus.size * cost.ideal_speed(pool.gpu_class) for pool in pools])


class Inventory:
    """A cluster's usable GPUs, sorted into kinds: GPUs of one class, or of nearly the same figures."""

    def __init__(self, evaluator: Evaluator, allowed: Sequence[int]) -> None:
        """`allowed` has the GPUs of each task. A kind is all inside or all outside each."""
        self.topology = topology = evaluator.topology
        self.usable, self.merges_similar_gpus = union(allowed), len(topology.classes) > _MOST_CLASSES
        self.is_large = self.usable.bit_count() > _MANY_GPUS
        self.has_one_gpu_cells = self.usable.bit_count() <= _MOST_CELLS
        self.ring = lru_cache(4096)(self._ring)
        self.cells = cache(self._cells)
        self.pools = lru_cache(4096)(self._pools)
        self._pool = lru_cache(16384)(self._new_pool)
        devices = {each.device: each for each in topology.classes}
        trainer = evaluator.costs["actor_train"]
        speeds = {device: trainer.ideal_speed(each) for device, each in devices.items()}
        self._speed = np.array([speeds[each.device] for each in topology.classes])[topology.class_of]
        keys = _merged_classes(topology.classes)[topology.class_of] << len(allowed)
        for task, mask in enumerate(allowed):
            keys[indexes_of(mask)] |= 1 << task
        self.kind_of: Ints = np.unique(keys, return_inverse=True)[1]
        self._node_kind_of: Ints = topology.node_of * len(keys) + self.kind_of
        self._price = np.array([machine.price_per_hour or 0.0 for machine in topology.machines])

    @cached_property
    def all_pools(self) -> list[NodePool]:
        """Region by region round a good ring, and in each the quickest first. Names play no part."""
        pools = self.pools(self.usable)
        ring = self.ring(frozenset(pool.region for pool in pools))
        return sorted(pools, key=lambda pool: (ring.index(pool.region), -pool.speed))

    def _cells(self, mixed: bool = True) -> list[int]:
        """A few, with neighbours next to each other.

        Kinds are halved, first between nodes and then inside them. If there are too many kinds, and cells
        may be `mixed`, neighbouring ones are joined.
        """
        kinds = [self.by_price(pool.gpus) for pool in self.all_pools]
        most = _MOST_CELLS - 2 * self.is_large
        if mixed and len(kinds) > most:
            return self._joined(list(map(bit_mask, kinds)), most)
        while len(kinds) < most:
            if not (halvable := [place for place, gpus in enumerate(kinds) if gpus.size > 1]):
                break
            place = max(halvable, key=lambda place: (len(kinds[place]) > 1, self._speed[kinds[place]].sum()))
            kinds[place : place + 1] = np.array_split(kinds[place], 2, axis=int(len(kinds[place]) == 1))
        return list(map(bit_mask, kinds))

    def by_price(self, gpus: Ints) -> Ints:
        """The rows of a pool, from the cheapest node."""
        return gpus[np.argsort(self._price[self.topology.node_of[gpus[:, 0]]], kind="stable")]

    def _joined(self, cells: list[int], most: int) -> list[int]:
        """Ward's method along the ring: weak neighbours that are alike and well connected go first."""
        weights = [float(self._speed[pool.gpus].sum()) for pool in self.all_pools]
        distances = [self._distance(a, b) for a, b in pairwise(self.all_pools)]
        while len(cells) > most:
            losses = [far / (1 / a + 1 / b) for far, (a, b) in zip(distances, pairwise(weights), strict=True)]
            place = losses.index(min(losses))
            cells[place] |= cells.pop(place + 1)
            weights[place] += weights.pop(place + 1)
            del distances[place]
        return cells

    @staticmethod
    def _distance(a: NodePool, b: NodePool) -> float:
        one, other = a.gpu_class.device, b.gpu_class.device
        ratios = a.speed / b.speed, one.memory_rate / other.memory_rate, one.memory / other.memory
        return 1 + sum(abs(math.log(ratio)) for ratio in ratios) + 20 * (a.region != b.region)

    def _pools(self, mask: int) -> tuple[NodePool, ...]:
        """The GPUs of a mask by kind, and by how many of a node it has."""
        gpus = indexes_of(mask)
        _, part, sizes = np.unique(self._node_kind_of[gpus], return_inverse=True, return_counts=True)
        keys = self.kind_of[gpus] * (len(gpus) + 1) + sizes[part]
        return tuple(
            self._pool(gpus[keys == key].tobytes(), key % (len(gpus) + 1))
            for key in sorted(set(keys.tolist()))
        )

    def _new_pool(self, listed: bytes, per_node: int) -> NodePool:
        gpus = np.frombuffer(listed, np.intp)
        quickest = gpus[self._speed[gpus].argmax()]
        gpu_class = self.topology.classes[self.topology.class_of[quickest]]
        return NodePool(gpus.reshape(-1, per_node), gpu_class, float(self._speed[quickest]))

    def _ring(self, regions: frozenset[int], closed: bool = True) -> list[int]:
        """A tour that avoids slow links, by nearest neighbours and then 2-opt. An open one is a path."""
        cost, nowhere = self._hop_costs, len(self.topology.regions)
        tour, left = [min(regions)], sorted(regions)[1:]
        while left:
            tour.append(min(left, key=cost[tour[-1]].__getitem__))
            left.remove(tour[-1])
        tour = tour if closed else [nowhere, *tour]
        improved = len(tour) > 3
        while improved:
            improved = False
            for i, j in combinations(range(1, len(tour)), 2):
                before, after = tour[i - 1], tour[(j + 1) % len(tour)]
                old = cost[before][tour[i]] + cost[tour[j]][after]
                if cost[before][tour[j]] + cost[tour[i]][after] < 0.999 * old:
                    tour[i : j + 1] = reversed(tour[i : j + 1])
                    improved = True
        return tour if closed else tour[1:]

    @cached_property
    def _hop_costs(self) -> list[list[float]]:
        """A high power, since a ring is as slow as its slowest hop. The last region is free to reach."""
        costs: list[list[float]] = np.pad((1e9 / self.topology.route_rate) ** 4, (0, 1)).tolist()
        return costs


def _merged_classes(classes: Sequence[GpuClass]) -> Ints:
    """A number for each class, which those with nearly the same figures share if there are many."""
    numbers = np.arange(len(classes))
    for ratio in _SPEED_RATIOS:
        if numbers.max() < max(_MOST_CLASSES, len({each.region for each in classes})):
            break
        rates = (
            (c.device.flops, c.device.memory_rate, c.bus_rate, c.nic_rate, c.host_memory) for c in classes
        )
        traits = [_bands(figures, ratio) for figures in zip(*rates, strict=True)]
        traits.append(_bands([each.device.memory for each in classes], _MEMORY_RATIO))
        traits += [[each.region for each in classes], [each.per_node for each in classes]]
        numbers = np.unique(np.array(traits).T, axis=0, return_inverse=True)[1].ravel()
    return numbers


def _bands(figures: Sequence[float], ratio: float) -> list[float]:
    """Each figure, rounded down to the lowest of a band that spans `ratio`."""
    floors, floor = {}, -math.inf
    for figure in sorted(set(figures)):
        floors[figure] = floor = floor if figure <= ratio * floor else figure
    return [floors[figure] for figure in figures]
