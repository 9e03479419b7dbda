"""The node and region of each rank, and broadcast trees that respect them."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self, TypeVar

from hetrl.cost.routes import Route, find_routes
from hetrl.spec.cluster import Cluster

_Location = TypeVar("_Location", int, str)


class Hop(NamedTuple):
    round: int  # later than that of the hop which brought the data to its source
    source: int
    target: int


@dataclass(frozen=True)
class RankTopology:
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

    def fabrics(self, rdma: Sequence[str]) -> list[tuple[int, ...]]:
        """The ranks of each RDMA network that has only some of them. None is taken to leave its region."""
        found = _by(
            range(len(rdma)), [f"{region} {kind}" for region, kind in zip(self.region_of, rdma, strict=True)]
        )
        return [tuple(ranks) for ranks in found.values() if rdma[ranks[0]] and 1 < len(ranks) < len(rdma)]

    def broadcast_tree(
        self, src_ranks: Sequence[int], dst_ranks: Sequence[int], turn: int = 0, ring: Sequence[int] = ()
    ) -> list[Hop]:
        """Build a broadcast tree that enters each region once, over the fastest links, and each node once.

        Each `turn` picks other relay ranks, so that the pieces of a large message load all ranks equally.
        With a `ring` of regions, and one source, it goes round that instead.
        """
        arrived, hops = dict.fromkeys(src_ranks, 0), []

        def send(source: int, target: int) -> int:
            arrived[target] = arrived[source] + 1
            hops.append(Hop(arrived[target], source, target))
            return target

        def pick(ranks: Sequence[int]) -> int:
            return ranks[turn % len(ranks)]

        missing = _by([rank for rank in dst_ranks if rank not in arrived], self.region_of)
        have = _by(src_ranks, self.region_of)
        edges = _round(ring, min(have), missing) if ring else self._widest_tree(have, missing)
        entered = {}
        for source, region in edges:
            entered[region] = send(pick(have[source]), pick(missing[region]))
            have[region] = [entered[region]]
        for region, ranks in missing.items():
            on_node, relay = _by(have[region], self.node_of), entered.get(region)
            nodes = _by(ranks, self.node_of)
            for node in sorted(nodes, key=lambda node: node != self.node_of[pick(ranks)]):
                if node not in on_node:
                    # A source sends one copy, and the node that gets it relays it to the others.
                    on_node[node] = [send(pick(have[region]) if relay is None else relay, pick(nodes[node]))]
                    relay = on_node[node][0] if relay is None else relay
                for rank in nodes[node]:
                    if rank not in arrived:
                        send(pick(on_node[node]), rank)
        return hops

    def _widest_tree(self, reached: Iterable[int], wanting: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Yield the edges of a maximum-bandwidth spanning tree. Ties go to the route with fewer links."""
        inside = list(reached)
        outside = [region for region in wanting if region not in inside]

        def quality(pair: tuple[int, int]) -> tuple[float, ...]:
            route = self.routes[pair[0]][pair[1]]
            return route.rate, -len(route.links), -route.latency

        while outside:
            yield (pair := max(((a, b) for a in inside for b in outside), key=quality))
            inside.append(pair[1])
            outside.remove(pair[1])


def _round(ring: Sequence[int], start: int, wanting: Container[int]) -> Iterator[tuple[int, int]]:
    place = ring.index(start)
    return pairwise([start, *(region for region in (*ring[place + 1 :], *ring[:place]) if region in wanting)])


def _by(ranks: Iterable[int], locations: Sequence[_Location]) -> dict[_Location, list[int]]:
    grouped = defaultdict(list)
    for rank in ranks:
        grouped[locations[rank]].append(rank)
    return dict(grouped)
