"""The sets of nodes that may be paid for."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import product

import numpy as np

from hetrl.cost.evaluator import Evaluator
from hetrl.cost.price import price_per_second
from hetrl.solver.bound import cannot_fit, quick_bound
from hetrl.solver.ideal import ideal_speed
from hetrl.spec.cluster import Machine

Purchase = tuple[int, ...]
"""How many nodes of each kind. Nodes of a kind differ only in name and price, and the cheapest go first."""


class Market:
    def __init__(self, evaluator: Evaluator) -> None:
        self.whole, topology = evaluator, evaluator.topology
        kinds: dict[Machine, list[int]] = {}
        for node, machine in sorted(
            enumerate(topology.machines), key=lambda pair: pair[1].price_per_hour or 0
        ):
            kinds.setdefault(replace(machine, name="", price_per_hour=None), []).append(node)
        self._kinds = list(kinds.values())
        self.everything: Purchase = tuple(map(len, self._kinds))
        sites = [
            1 / sum(1 / ideal_speed(work, site) for work in evaluator.works.values())
            for site in topology.sites
        ]
        nodes = np.bincount(topology.node_of, np.array(sites)[topology.site_of])
        self._speeds: list[float] = [float(nodes[kind[0]]) for kind in self._kinds]
        self.evaluator = lru_cache(maxsize=8)(self._evaluator)
        self.bound, self.price = cache(self._bound), cache(self._price)

    def machines(self, purchase: Purchase) -> list[Machine]:
        nodes = sorted(
            node for kind, count in zip(self._kinds, purchase, strict=True) for node in kind[:count]
        )
        return [self.whole.topology.machines[node] for node in nodes]

    def of(self, machines: Iterable[Machine]) -> Purchase:
        names, known = {machine.name for machine in machines}, self.whole.topology.machines
        return tuple(sum(known[node].name in names for node in kind) for kind in self._kinds)

    def speed(self, purchase: Purchase) -> float:
        """Sequences a second through every task, with no overhead."""
        return sum(speed * count for speed, count in zip(self._speeds, purchase, strict=True))

    def distance(self, one: Purchase, other: Purchase) -> float:
        """The share of the speed of both together that only one has."""
        return 1 - self.speed(tuple(map(min, one, other))) / self.speed(tuple(map(max, one, other)))

    def every(self, most: int) -> list[Purchase]:
        """All of them, or none if they are over `most`."""
        if math.prod(count + 1 for count in self.everything) > most:
            return []
        return list(filter(any, product(*(range(count + 1) for count in self.everything))))

    def likely(self) -> Iterator[Purchase]:
        """Growing numbers of the best value for money: of each kind, in each region, and anywhere."""
        machines = self.whole.topology.machines
        ranked = sorted(
            ((machines[node].price_per_hour or 0) / self._speeds[kind], -self._speeds[kind], kind)
            for kind, nodes in enumerate(self._kinds)
            for node in nodes
        )
        groups: dict[object, list[int]] = {}
        for *_, kind in ranked:
            for key in (kind, machines[self._kinds[kind][0]].region, None):
                groups.setdefault(key, []).append(kind)
        free = self.of(machine for machine in machines if not machine.price_per_hour)
        yield from filter(any, [free])
        for kinds in groups.values():
            for size in {
                len(kinds),
                *(round(1.4**power) for power in range(int(math.log(len(kinds), 1.4)) + 1)),
            }:
                yield tuple(map(kinds[:size].count, range(len(self._kinds))))

    def near(self, purchase: Purchase) -> Iterator[Purchase]:
        """With a few nodes more, or fewer, or both."""
        steps = {1, max(1, sum(purchase) // 6)}
        for more, fewer, step in product(range(-1, len(purchase)), range(-1, len(purchase)), steps):
            counts = [n + step * ((kind == more) - (kind == fewer)) for kind, n in enumerate(purchase)]
            if any(other := tuple(max(0, min(pair)) for pair in zip(counts, self.everything, strict=True))):
                yield other

    def _evaluator(self, purchase: Purchase) -> Evaluator:
        return Evaluator(self.whole.topology.cluster, self.whole.workload, self.machines(purchase))

    def _bound(self, purchase: Purchase) -> float:
        """On the seconds of a step that fits."""
        evaluator = self.evaluator(purchase)
        return math.inf if cannot_fit(evaluator) else quick_bound(evaluator)

    def _price(self, purchase: Purchase) -> float:
        """A second."""
        return price_per_second(self.machines(purchase)) or 0.0
