"""What moves between tasks: the batch to those that read it, and new weights to those that use them."""

import math
from collections.abc import Sequence

import numpy as np

from hetrl.cost.layout import Layout
from hetrl.cost.spread import ROUNDING, by_region, layer_bytes, segments
from hetrl.cost.topology import Topology
from hetrl.cost.work import Work

# A token's id and its log-probability from rollout; one fp32 figure a token from a forward task.
_BATCH_BYTES = {"rollout": 8, "forward": 4}


def batch_bytes(work: Work) -> float:
    return _BATCH_BYTES[work.kind] * work.sequences * work.tokens


def batch_seconds(source: Layout, reader: Layout) -> float:
    """To bring the output of `source` to every node of `reader`, crossing each link once."""
    if source.node_mask == reader.node_mask and source.node_mask.bit_count() == 1:
        return 0.0
    rate, latency = source.topology.worst_route(source.regions, reader.regions)
    return batch_bytes(source.work) / min(rate, source.slowest_nic, reader.slowest_nic) + latency


def weight_seconds(trainer: Layout, users: Sequence[Layout]) -> float:
    """To bring the trainer's new weights to `users`: once into each region and node, then to each GPU."""
    topology, work = trainer.topology, trainer.work
    key = trainer.holdings.slice_key
    missing = np.sum([user.holdings.weights * (user.holdings.slice_key != key) for user in users], axis=0)
    copying = float(np.max(missing / topology.bus_rate[topology.node_of]))
    if not copying:
        return 0.0
    seconds = local_move_seconds(topology, work, copying)

    held = np.minimum(trainer.copies, 1)
    short = np.bincount(topology.node_of, missing, len(held))[:, None] > 0
    wanted = np.minimum(sum((user.copies for user in users[1:]), users[0].copies), 1) * short
    # The part of a layer that a node wants is cut another way than the part that it holds.
    lacking = wanted * (1 - held)
    sizes = layer_bytes(work)
    receiving = float((lacking @ sizes / topology.nic_rate).max())
    sending = float((sizes * lacking.max(axis=0) / (topology.nic_rate @ (held > 0))).sum())
    regions = {*trainer.regions, *(region for user in users for region in user.regions)}
    if len(regions) == 1:
        return seconds + max(receiving, sending)

    holds, wants = np.minimum(by_region(topology, held), 1), np.minimum(by_region(topology, wanted), 1)
    crossing = sum(
        size / broadcast_rate(topology, column[: len(holds)], column[len(holds) :])
        for column, size in segments(np.concatenate([holds, wants]), sizes)
    )
    latency = max(topology.worst_route(trainer.regions, user.regions)[1] for user in users)
    return seconds + max(receiving, sending, crossing) + latency


def local_move_seconds(topology: Topology, work: Work, copying: float) -> float:
    """The part of a weight move that is inside nodes, where the slowest GPU is `copying` for so long."""
    corrections = topology.cluster.corrections
    factor = (corrections and corrections.weight_move) or 1.0
    return factor * (copying + work.model.layers * work.constants["weight_move_layer_seconds"])


def inward_rate(topology: Topology, region: int) -> float:
    """No broadcast reaches a region from another any faster."""
    return max(np.delete(topology.route_rate[region], region).tolist(), default=math.inf)


def broadcast_rate(topology: Topology, holds: Sequence[float], wants: Sequence[float]) -> float:
    """The slowest hop of the widest tree from the regions that hold a layer to those that want it."""
    waiting = {region for region, part in enumerate(wants) if part and holds[region] < 1 - ROUNDING}
    if not waiting:
        return math.inf
    sources = [region for region, part in enumerate(holds) if part >= 1 - ROUNDING]
    if not sources:  # the layer is sharded across regions, which must all take part
        first, *others = (region for region, part in enumerate(holds) if part)
        sources, waiting = [first], (waiting | set(others)) - {first}
    routes = topology.routes
    reach = {region: max(routes[source][region].rate for source in sources) for region in waiting}
    slowest = math.inf
    while reach:
        nearest = max(reach, key=reach.__getitem__)
        slowest = min(slowest, reach.pop(nearest))
        reach = {region: max(rate, routes[nearest][region].rate) for region, rate in reach.items()}
    return slowest
