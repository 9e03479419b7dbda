"""Which pairs of nodes to probe, and when. The probes grow as the nodes times the regions."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import networkx as nx

from hetrl.profiler.live.findings import Route, best_gbps

Pair = tuple[str, str]
Probe = Callable[[Sequence[Sequence[Pair]]], Sequence[Route | None]]
"""Runs one round. The pairs of each entry send as one, and give one route, or None if they could not."""

# Up to this many nodes, nothing is gained by probing more than one pair at a time.
_FEW_NODES = 6
# Two flows on links of their own give twice the rate of one, and on one link the same.
_UNSHARED_GAIN = 1.5


class Crossing(NamedTuple):
    """From one region to another."""

    pair: Pair
    alone: Route
    together: Route | None  # with a second pair, where there is one
    rivals: Mapping[Pair, Route]  # that pair, alone

    @property
    def shared(self) -> bool:
        return not self.together or self.together.gbps.median < _UNSHARED_GAIN * self.alone.gbps.median


class Network:
    def __init__(self, probe: Probe, nodes: Sequence[str]) -> None:
        self._probe, self._width = probe, 1 if len(nodes) <= _FEW_NODES else len(nodes)
        self.routes: dict[str, dict[str, Route | None]] = {node: {} for node in nodes}

    def measure(self, pairs: Iterable[Pair]) -> None:
        """Those not yet measured. No node is in two probes at once."""
        new = {frozenset((a, b)): (a, b) for a, b in pairs if b not in self.routes[a]}
        self._measure(new.values(), lambda node: node)

    def keep(self, nodes: Collection[str]) -> None:
        """Forgets the others."""
        self.routes = {a: {b: route for b, route in self.routes[a].items() if b in nodes} for a in nodes}

    def crossings(self, regions: Mapping[str, Sequence[str]]) -> dict[Pair, Crossing]:
        """By the better of two pairs. No region is in two probes at once: its links may share a way out."""
        region_of = {node: region for region, nodes in regions.items() for node in nodes}
        best = {
            r: sorted(own, key=lambda node: -best_gbps(self.routes[node]))[:2] for r, own in regions.items()
        }
        chosen = {
            (a, b): list(dict.fromkeys((best[a][end], best[b][end]) for end in (0, -1)))
            for a, b in combinations(regions, 2)
        }
        pairs = (pair for own in chosen.values() for pair in own)
        self._measure([(a, b) for a, b in pairs if self._width > 1 or b not in self.routes[a]], region_of.get)

        both = {own[0]: own for own in chosen.values() if len(self._working(own)) == 2}
        together: dict[Pair, Route | None] = {}
        for firsts in rounds(both, region_of.get, self._width):
            together.update(zip(firsts, self._probe([both[first] for first in firsts]), strict=True))
        found = {}
        for (first, second), own in chosen.items():
            known = ((a, b) for a in regions[first] for b in self.routes[a] if region_of[b] == second)
            if working := self._working(own) or self._working(known):
                pair = max(working, key=lambda pair: working[pair].gbps.median)
                rivals = self._working(other for other in own if other != pair)
                found[first, second] = Crossing(pair, working[pair], together.get(own[0]), rivals)
        return found

    def islands(self) -> list[set[str]]:
        """The sets of nodes that are known to reach each other."""
        graph: nx.Graph[str] = nx.Graph()
        graph.add_nodes_from(self.routes)
        graph.add_edges_from(self._working((a, b) for a, own in self.routes.items() for b in own))
        return list(nx.connected_components(graph))

    def _working(self, pairs: Iterable[Pair]) -> dict[Pair, Route]:
        return {(a, b): route for a, b in pairs if (route := self.routes[a][b])}

    def _measure(self, pairs: Iterable[Pair], owner: Callable[[str], Hashable]) -> None:
        for chosen in rounds(pairs, owner, self._width):
            for (a, b), route in zip(chosen, self._probe([[pair] for pair in chosen]), strict=True):
                self.routes[a][b] = self.routes[b][a] = route


def neighbours(nodes: Sequence[str]) -> list[Pair]:
    """Each with the next two round a ring, which for five nodes or fewer is every pair."""
    around = ((node, nodes[(place + by) % len(nodes)]) for by in (1, 2) for place, node in enumerate(nodes))
    return [(a, b) for a, b in around if a != b]


def rounds(pairs: Iterable[Pair], owner: Callable[[str], Hashable], width: int) -> Iterator[list[Pair]]:
    """At most `width` pairs each, of which no two have an `owner` in common."""
    waiting = list(pairs)
    while waiting:
        chosen: list[Pair] = []
        taken: set[Hashable] = set()
        later = []
        for pair in waiting:
            if len(chosen) < width and taken.isdisjoint(owners := set(map(owner, pair))):
                chosen.append(pair)
                taken |= owners
            else:
                later.append(pair)
        yield chosen
        waiting = later
