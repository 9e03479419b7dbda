"""Routes between regions."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from hetrl.cost import constants
from hetrl.spec.cluster import Link
from hetrl.spec.regions import NETWORK_EFFICIENCY


class Route(NamedTuple):
    """The way from one region to another. Rates are bytes a second."""

    links: tuple[tuple[int, float], ...]  # the index and the `shared_rate` of each directed link
    node_rate: float  # the slowest link that each node has to itself
    rate: float  # what one flow alone gets
    latency: float


_UNLIMITED = 1e30
LOCAL = Route((), math.inf, math.inf, constants.REGION_LATENCY_SECONDS)


def payload_rate(gbps: float) -> float:
    return gbps * 1e9 / 8 * NETWORK_EFFICIENCY


def shared_rate(link: Link) -> float:
    """What all nodes divide. A link that each has to itself limits no sum, and its load only counts bytes."""
    return _UNLIMITED if link.per_node else payload_rate(link.nominal_gbps)


def find_routes(regions: Sequence[str], links: Sequence[Link]) -> list[list[Route]]:
    """The route for each ordered pair of regions. Link `i` has the directed indexes `2i` and `2i + 1`."""
    directed = {
        ends: (2 * index + back, link)
        for index, link in enumerate(links)
        for back, ends in enumerate((link.between, link.between[::-1]))
    }
    apart = [(a, b) for a in regions for b in regions if a != b and (a, b) not in directed]
    detours = _detours(apart, links) if apart else {}

    def route(a: str, b: str) -> Route:
        path = detours.get((a, b), [a, b])
        return LOCAL if a == b else _join(directed[hop] for hop in pairwise(path))

    return [[route(a, b) for b in regions] for a in regions]


def _latency(link: Link) -> float:
    given = constants.DEFAULT_LINK_LATENCY_MS if link.latency_ms is None else link.latency_ms
    return max(given / 1e3, constants.REGION_LATENCY_SECONDS)


def _join(hops: Iterable[tuple[int, Link]]) -> Route:
    links, node_rate, rate, latency = [], math.inf, math.inf, 0.0
    for index, link in hops:
        link_rate = payload_rate(link.nominal_gbps)
        if link.per_node:
            node_rate = min(node_rate, link_rate)
        links.append((index, shared_rate(link)))
        rate, latency = min(rate, link_rate), latency + _latency(link)
    return Route(tuple(links), node_rate, rate, latency)


def _detours(pairs: Sequence[tuple[str, str]], links: Sequence[Link]) -> dict[tuple[str, str], list[str]]:
    """For regions with no direct link: the widest path, and among those the one of least latency."""
    import networkx as nx  # slow to import, and most clusters need no detour

    graph: nx.Graph[str] = nx.Graph()
    wanted = set(pairs)
    paths = {}
    # Adding links from the fastest down joins each pair at the width of its widest path.
    for gbps in sorted({link.nominal_gbps for link in links}, reverse=True):
        graph.add_weighted_edges_from(
            (*link.between, _latency(link)) for link in links if link.nominal_gbps == gbps
        )
        island = {region: i for i, regions in enumerate(nx.connected_components(graph)) for region in regions}
        joined = {(a, b) for a, b in wanted if a in island and island[a] == island.get(b)}
        for start in {a for a, _ in joined}:
            reached = nx.single_source_dijkstra_path(graph, start)
            paths.update({(a, b): reached[b] for a, b in joined if a == start})
        wanted -= joined
        if not wanted:
            break
    return paths
