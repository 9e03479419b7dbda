"""The way that data takes from the ranks that have it to those that want it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

from hetrl.cost.routes import Route, find_routes
from hetrl.spec.cluster import Cluster

_Place = TypeVar("_Place", int, str)


class Hop(NamedTuple):
    round: int  # later than that of the hop which brought the data to its source
    source: int
    target: int


@dataclass(frozen=True)
class Network:
    node_of: Sequence[str]  # by rank
    region_of: Sequence[int]
    routes: Sequence[Sequence[Route]]

    @classmethod
    def of(cls, cluster: Cluster, gpus: Sequence[str]) -> Self:
        nodes = [gpu.partition(":")[0] for gpu in gpus]
        region_of = {machine.name: machine.region for machine in cluster.machines}
        regions = list(dict.fromkeys(region_of[node] for node in nodes))
        indexes = [regions.index(region_of[node]) for node in nodes]
        return cls(nodes, indexes, find_routes(regions, cluster.links))

    def spread(self, holders: Sequence[int], wanters: Sequence[int], turn: int = 0) -> list[Hop]:
        """It enters each region once, along the widest tree, and each node once.

        Each `turn` has other ranks relay it, so that the pieces of a large message load them all alike.
        """
        arrived, hops = dict.fromkeys(holders, 0), []

        def send(source: int, target: int) -> int:
            arrived[target] = arrived[source] + 1
            hops.append(Hop(arrived[target], source, target))
            return target

        def pick(ranks: Sequence[int]) -> int:
            return ranks[turn % len(ranks)]

        lacking = _by([rank for rank in wanters if rank not in arrived], self.region_of)
        have = _by(holders, self.region_of)
        entered = {}
        for source, region in self._widest_tree(have, lacking):
            entered[region] = send(pick(have[source]), pick(lacking[region]))
            have[region] = [entered[region]]
        for region, ranks in lacking.items():
            on_node, relay = _by(have[region], self.node_of), entered.get(region)
            nodes = _by(ranks, self.node_of)
            for node in sorted(nodes, key=lambda node: node != self.node_of[pick(ranks)]):
                if node not in on_node:
                    # A holder sends one copy. The node that gets it serves the others.
                    on_node[node] = [send(pick(have[region]) if relay is None else relay, pick(nodes[node]))]
                    relay = on_node[node][0] if relay is None else relay
                for rank in nodes[node]:
                    if rank not in arrived:
                        send(pick(on_node[node]), rank)
        return hops

    def _widest_tree(self, reached: Iterable[int], wanting: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Of two routes that are as wide, the shorter crosses fewer links."""
        inside = list(reached)
        outside = [region for region in wanting if region not in inside]

        def merit(pair: tuple[int, int]) -> tuple[float, ...]:
            route = self.routes[pair[0]][pair[1]]
            return route.rate, -len(route.shared), -route.latency

        while outside:
            yield (pair := max(((a, b) for a in inside for b in outside), key=merit))
            inside.append(pair[1])
            outside.remove(pair[1])


def _by(ranks: Iterable[int], places: Sequence[_Place]) -> dict[_Place, list[int]]:
    grouped = defaultdict(list)
    for rank in ranks:
        grouped[places[rank]].append(rank)
    return dict(grouped)
