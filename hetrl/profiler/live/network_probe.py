"""Chooses which node pairs to probe, and infers regions. The probes grow as the nodes times the regions."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations, count
from typing import NamedTuple

import networkx as nx

from hetrl.profiler.live.measurements import LinkSpeed, best_gbps
from hetrl.spec.limits import MAX_REGIONS

Pair = tuple[str, str]
Probe = Callable[[Sequence[Sequence[Pair]]], Sequence[LinkSpeed | None]]
"""Runs one round. The pairs of each entry send as one, and give one route, or None if they could not."""

# Up to this many nodes, nothing is gained by probing more than one pair at a time.
_FEW_NODES = 6
# Two flows on links of their own give twice the rate of one, and on one link the same.
_UNSHARED_GAIN = 1.5

NEAR_MS = 2.0  # one way, which is about 400 km of fibre
REGION_SLOWDOWN = (
    3.0  # a pair that is this many times slower than either's best has more than their NICs between it
)


class RegionLink(NamedTuple):
    """The measurements between two regions."""

    pair: Pair
    alone: LinkSpeed
    together: LinkSpeed | None  # with a second pair, where there is one
    other_pairs: Mapping[Pair, LinkSpeed]  # that pair, alone

    @property
    def shared(self) -> bool:
        return not self.together or self.together.gbps.median < _UNSHARED_GAIN * self.alone.gbps.median


class NetworkProbe:
    def __init__(self, probe: Probe, nodes: Sequence[str]) -> None:
        self._probe, self._concurrency = probe, 1 if len(nodes) <= _FEW_NODES else len(nodes)
        self.routes: dict[str, dict[str, LinkSpeed | None]] = {node: {} for node in nodes}

    def measure(self, pairs: Iterable[Pair]) -> None:
        """Measure the pairs that are new. No node is in two probes at once."""
        new = {frozenset((a, b)): (a, b) for a, b in pairs if b not in self.routes[a]}
        self._measure(new.values(), lambda node: node)

    def keep(self, nodes: Collection[str]) -> None:
        """Drop the measurements of all other nodes."""
        self.routes = {a: {b: route for b, route in self.routes[a].items() if b in nodes} for a in nodes}

    def region_links(self, regions: Mapping[str, Sequence[str]]) -> dict[Pair, RegionLink]:
        """Measure each link between regions, by the faster of two node pairs.

        No region is in two probes at once, since its links may share an uplink.
        """
        region_of = {node: region for region, nodes in regions.items() for node in nodes}
        best = {
            r: sorted(own, key=lambda node: -best_gbps(self.routes[node]))[:2] for r, own in regions.items()
        }
        chosen = {
            (a, b): list(dict.fromkeys((best[a][end], best[b][end]) for end in (0, -1)))
            for a, b in combinations(regions, 2)
        }
        pairs = (pair for own in chosen.values() for pair in own)
        self._measure(
            [(a, b) for a, b in pairs if self._concurrency > 1 or b not in self.routes[a]], region_of.get
        )

        both = {own[0]: own for own in chosen.values() if len(self._working(own)) == 2}
        together: dict[Pair, LinkSpeed | None] = {}
        for firsts in rounds(both, region_of.get, self._concurrency):
            together.update(zip(firsts, self._probe([both[first] for first in firsts]), strict=True))
        found = {}
        for (first, second), own in chosen.items():
            known = ((a, b) for a in regions[first] for b in self.routes[a] if region_of[b] == second)
            if working := self._working(own) or self._working(known):
                pair = max(working, key=lambda pair: working[pair].gbps.median)
                other_pairs = self._working(other for other in own if other != pair)
                found[first, second] = RegionLink(pair, working[pair], together.get(own[0]), other_pairs)
        return found

    def components(self) -> list[set[str]]:
        """The sets of nodes that are known to reach each other."""
        graph: nx.Graph[str] = nx.Graph()
        graph.add_nodes_from(self.routes)
        graph.add_edges_from(self._working((a, b) for a, own in self.routes.items() for b in own))
        return list(nx.connected_components(graph))

    def _working(self, pairs: Iterable[Pair]) -> dict[Pair, LinkSpeed]:
        return {(a, b): route for a, b in pairs if (route := self.routes[a][b])}

    def _measure(self, pairs: Iterable[Pair], owner: Callable[[str], Hashable]) -> None:
        for chosen in rounds(pairs, owner, self._concurrency):
            for (a, b), route in zip(chosen, self._probe([[pair] for pair in chosen]), strict=True):
                self.routes[a][b] = self.routes[b][a] = route


def neighbours(nodes: Sequence[str]) -> list[Pair]:
    """Pair each node with the next two in a ring. For up to five nodes, that is every pair."""
    around = ((node, nodes[(index + by) % len(nodes)]) for by in (1, 2) for index, node in enumerate(nodes))
    return [(a, b) for a, b in around if a != b]


def rounds(pairs: Iterable[Pair], owner: Callable[[str], Hashable], concurrency: int) -> Iterator[list[Pair]]:
    """Schedule pairs in rounds of at most `concurrency`, in which no two pairs share an `owner`."""
    waiting = list(pairs)
    while waiting:
        chosen: list[Pair] = []
        taken: set[Hashable] = set()
        later = []
        for pair in waiting:
            if len(chosen) < concurrency and taken.isdisjoint(owners := set(map(owner, pair))):
                chosen.append(pair)
                taken |= owners
            else:
                later.append(pair)
        yield chosen
        waiting = later


def find_regions(
    nodes: Sequence[str], labels: Mapping[str, str], network: NetworkProbe
) -> dict[str, list[str]]:
    """Group the nodes into regions by link speed, and sample the links in each. Labels take precedence."""
    regions = defaultdict(list)
    for node in filter(labels.__contains__, nodes):
        regions[labels[node]].append(node)
    left = [node for node in nodes if node not in labels]
    names = (name for number in count(1) if (name := f"region-{number}") not in regions)
    while left:
        members = set(_grow_region(left[0], left, network) if len(regions) < MAX_REGIONS - 1 else left)
        regions[next(names)] = [node for node in left if node in members]
        left = [node for node in left if node not in members]
    network.measure(pair for members in regions.values() for pair in neighbours(members))
    return dict(regions)


def _grow_region(seed: str, nodes: Sequence[str], network: NetworkProbe) -> list[str]:
    """Grow a region from `seed`. In each round, every member probes one more node.

    Contention on an uplink only makes outside nodes look further away. From outside, a whole cluster looks
    like one slow region, so a much faster pair restarts the search.
    """

    def gbps(pair: Pair) -> float:
        route = network.routes[pair[0]][pair[1]]
        return route.gbps.median if route and route.least_latency_ms <= NEAR_MS else 0.0

    def best(node: str) -> float:
        return max((gbps((node, other)) for other in network.routes[node]), default=0.0)

    level, members, untried = best(seed), [seed], [node for node in nodes if node != seed]
    while True:
        pairs = list(zip(members, untried, strict=False)) or neighbours(members)
        network.measure(pairs)
        if pairs and gbps(fastest := max(pairs, key=gbps)) > REGION_SLOWDOWN * level:
            return _grow_region(fastest[0], nodes, network)
        if not untried:
            return members
        members += [
            b for a, b in pairs if REGION_SLOWDOWN * gbps((a, b)) >= max(level, best(b)) and gbps((a, b))
        ]
        del untried[: len(pairs)]
