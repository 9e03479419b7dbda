"""Regions from the links alone: nodes that are close, and about as fast to each other as to anyone."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count

from hetrl.profiler.live.network import Network, Pair, neighbours
from hetrl.spec.limits import MAX_REGIONS

NEAR_MS = 2.0  # one way, which is about 400 km of fibre
APART = 3.0  # a pair that is this many times slower than either's best has more than their NICs between it


def find_regions(nodes: Sequence[str], labels: Mapping[str, str], network: Network) -> dict[str, list[str]]:
    """Nodes with a label keep it. Each region's own links have been sampled by the end."""
    regions = defaultdict(list)
    for node in filter(labels.__contains__, nodes):
        regions[labels[node]].append(node)
    left = [node for node in nodes if node not in labels]
    names = (name for number in count(1) if (name := f"region-{number}") not in regions)
    while left:
        members = set(_grown(left[0], left, network) if len(regions) < MAX_REGIONS - 1 else left)
        regions[next(names)] = [node for node in left if node in members]
        left = [node for node in left if node not in members]
    network.measure(pair for members in regions.values() for pair in neighbours(members))
    return dict(regions)


def _grown(seed: str, nodes: Sequence[str], network: Network) -> list[str]:
    """In each round, each member tries one more node. To crowd a way out only makes others look further off.

    From outside, a whole cluster looks like one slow region, so a much faster pair starts it afresh.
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
        if pairs and gbps(fastest := max(pairs, key=gbps)) > APART * level:
            return _grown(fastest[0], nodes, network)
        if not untried:
            return members
        members += [b for a, b in pairs if APART * gbps((a, b)) >= max(level, best(b)) and gbps((a, b))]
        del untried[: len(pairs)]
