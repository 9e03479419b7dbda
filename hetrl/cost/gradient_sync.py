"""The gradient sync: inside each node, then between nodes, then round a ring of regions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hetrl.cost import constants
from hetrl.cost.layer_copies import ROUNDING, by_region, layer_bytes, segments
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Floats, Topology


class GradientSync(NamedTuple):
    """Of all the updates of a step."""

    fixed_seconds: float  # inside nodes, and latency
    loads: Floats | None


def gradient_sync(
    topology: Topology, cost: TaskCost, copies: Floats, gpu_bytes: Floats, regions: Sequence[int]
) -> GradientSync:
    """`copies` is by node and layer, `gpu_bytes` each GPU's weights, and `regions` the ring's order."""
    widening = cost.trained_share * cost.gradient_bytes / cost.value_bytes
    updates = cost.repeats * cost.updates
    local = widening * _ring_share(copies[:, :-1].max(axis=1)) / topology.bus_rate
    fixed = float((gpu_bytes * local[topology.node_of]).max())
    # A node sums its own copies first, so at most one leaves it.
    held = np.minimum(copies, 1)
    holders = held.sum(axis=0)
    most = float(holders.max())
    if most <= 1 + ROUNDING:
        return GradientSync(updates * fixed, None)

    sizes, nodes = widening * layer_bytes(cost), len(held)
    loads = np.zeros(topology.link_count)
    loads[:nodes] = loads[nodes : 2 * nodes] = held @ (sizes * _ring_share(holders)) / topology.nic_rate
    fixed += 2 * (most - 1) * constants.REGION_LATENCY_SECONDS
    if len(regions) > 1:
        fixed += _cross_regions(topology, by_region(topology, held), sizes, regions, loads[2 * nodes :])
    return GradientSync(updates * fixed, updates * loads)


def _ring_share(members: Floats) -> Floats:
    """Bytes that each member of a ring all-reduce sends, per byte reduced."""
    return 2 - 2 / np.maximum(members, 1)


def _cross_regions(
    topology: Topology, holders: Floats, sizes: Floats, regions: Sequence[int], loads: Floats
) -> float:
    """Add each layer's ring to the `loads` of shared links. Return the time on other links, and latency."""
    own_links: dict[tuple[int, int], float] = {}
    latency = 0.0
    for nodes, size in segments(holders, sizes):
        ring = [region for region in regions if nodes[region]]
        copies = sum(min(nodes[region], 1) for region in ring)
        if copies <= 1 + ROUNDING:
            continue
        sent = size * min(max(nodes), 1) * (2 - 2 / copies)
        round_trip = 0.0
        for hop in zip(ring, ring[1:] + ring[:1], strict=True):
            route = topology.routes[hop[0]][hop[1]]
            for link, rate in route.links:
                loads[link] += sent / rate
            senders = max(1, min(nodes[hop[0]], nodes[hop[1]]))
            own_links[hop] = own_links.get(hop, 0.0) + sent / senders / route.node_rate
            round_trip += route.latency
        latency = max(latency, round_trip * (2 - 2 / len(ring)))
    return latency + max(own_links.values(), default=0.0)
