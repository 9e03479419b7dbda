"""Classes of interchangeable GPUs, which the solvers count instead of naming."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations

import numpy as np

from hetrl.cost.topology import Ints, Site, Topology


@dataclass(frozen=True, eq=False)
class GpuClass:
    site: Site
    gpus: Ints  # node by node

    @property
    def size(self) -> int:
        return len(self.gpus)

    def slots(self, start: int, count: int, width: int) -> Ints:
        """Cut a range of its GPUs into rows of `width` that each lie inside one node."""
        index = np.arange(start, start + count)
        node_start = index - index % self.site.per_node
        first, end = np.maximum(node_start, start), np.minimum(node_start + self.site.per_node, start + count)
        whole: Ints = self.gpus[index[index - first < (end - first) // width * width]]
        return whole.reshape(-1, width)


class Classes:
    """A cluster's classes, region by region along a good ring. Names play no part in the order."""

    def __init__(self, topology: Topology) -> None:
        self._cost = (1e9 / topology.route_rate) ** 4  # a ring is as slow as its slowest hop
        self.ring = lru_cache(maxsize=4096)(self._ring)
        ring = self.ring(frozenset(range(len(topology.regions))))
        found = [
            GpuClass(site, np.flatnonzero(topology.site_of == i)) for i, site in enumerate(topology.sites)
        ]
        self.all = sorted(
            found,
            key=lambda c: (
                ring[c.site.region],
                -c.site.device.flops,
                -c.site.device.memory_rate,
                -c.site.device.memory,
            ),
        )

    @cached_property
    def kind_of(self) -> list[int]:
        """For each class, the largest that differs from it only in where it is, and so can stand for it."""
        hardware = [gpu_class.site._replace(region=0, host_memory=0.0) for gpu_class in self.all]
        largest = {hardware[i]: i for i in sorted(range(len(hardware)), key=lambda i: self.all[i].size)}
        return [largest[site] for site in hardware]

    def in_ring_order(self, indexes: Iterable[int]) -> list[int]:
        regions = {index: self.all[index].site.region for index in indexes}
        ring = self.ring(frozenset(regions.values()))
        return sorted(regions, key=lambda index: ring[regions[index]])

    def _ring(self, regions: frozenset[int]) -> dict[int, int]:
        """Each region's place in a ring that avoids slow links: nearest neighbours, then 2-opt."""
        cost = self._cost.tolist()
        tour, left = [min(regions)], sorted(regions)[1:]
        while left:
            tour.append(min(left, key=cost[tour[-1]].__getitem__))
            left.remove(tour[-1])
        improved = len(tour) > 3
        while improved:
            improved = False
            for i, j in combinations(range(1, len(tour)), 2):
                before, after = tour[i - 1], tour[(j + 1) % len(tour)]
                old = cost[before][tour[i]] + cost[tour[j]][after]
                if cost[before][tour[j]] + cost[tour[i]][after] < 0.999 * old:
                    tour[i : j + 1] = reversed(tour[i : j + 1])
                    improved = True
        return {region: place for place, region in enumerate(tour)}
