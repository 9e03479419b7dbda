"""The GPUs and links under each stage of a replica."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hetrl.cost.caching import cached
from hetrl.cost.constants import MOST_NODE_HOPS, NODE_LATENCY_SECONDS
from hetrl.cost.device import Device
from hetrl.cost.parallel import next_in_group, rank_table
from hetrl.cost.topology import Floats, Ints, Topology


class Channel(NamedTuple):
    """A hop, or a ring of hops: its slowest rate and its whole latency."""

    rate: float
    latency: float

    def gather_seconds(self, size: float, members: int) -> float:
        """An all-gather or a reduce-scatter of `size` bytes round the ring. An all-reduce is both."""
        return (members - 1) / members * (size / self.rate + self.latency)


@dataclass(frozen=True, eq=False, slots=True)
class StageHardware:
    """Many caches are keyed on these, so `stage_hardware` makes equal ones one object."""

    devices: tuple[Device, ...]  # the smallest sets the memory
    slowest: Device  # the lowest of each of their rates
    tensor: Channel  # through its own GPUs
    hop: Channel  # to the next stage, and from the last to the first
    shard: Channel  # round the replicas that it runs in lockstep with


@cached(16384)
def stage_hardware(
    devices: tuple[Device, ...], tensor: Channel, hop: Channel, shard: Channel
) -> StageHardware:
    return StageHardware(devices, Device._make(map(min, zip(*devices, strict=True))), tensor, hop, shard)


Hardware = tuple[StageHardware, ...]
"""Of a replica, stage by stage."""


def find_hardware(topology: Topology, gpus: Ints, stage_sizes: tuple[int, ...], lockstep: int) -> Hardware:
    """The worst hardware that each stage has in any row of `gpus`, which holds one replica a row."""
    ranks, nodes = rank_table(stage_sizes), topology.node_of[gpus]
    peers = np.array(
        [nodes[:, ranks.next_in_stage], nodes[:, ranks.in_next_stage], next_in_group(nodes, lockstep)]
    )
    rates, latencies = topology.channels(nodes[None], peers)
    tensor, hop, shard = np.minimum.reduceat(rates.min(axis=1), ranks.starts, axis=1).tolist()
    tensor_latency = _tree_latency(latencies[0], nodes != peers[0], ranks.starts, stage_sizes)
    ring_latency = latencies[2].reshape(-1, lockstep, gpus.shape[1]).sum(axis=1).max(axis=0)
    hop_latency, shard_latency = np.maximum.reduceat(
        [latencies[1].max(axis=0), ring_latency], ranks.starts, axis=1
    ).tolist()
    classes = topology.class_of[gpus].T.tolist()
    return tuple(
        stage_hardware(
            tuple(
                sorted(
                    {topology.classes[each].device for each in set().union(*classes[start : start + size])}
                )
            ),
            Channel(tensor[stage], float(tensor_latency[stage])),
            Channel(hop[stage], hop_latency[stage]),
            Channel(shard[stage], shard_latency[stage]),
        )
        for stage, (start, size) in enumerate(zip(ranks.starts.tolist(), stage_sizes, strict=True))
    )


def _tree_latency(hops: Floats, remote: NDArray[np.bool], starts: Ints, sizes: tuple[int, ...]) -> Floats:
    """Of each stage, one way through its GPUs: inside a node, and then along a tree of its nodes."""
    local = NODE_LATENCY_SECONDS * np.minimum(sizes, MOST_NODE_HOPS)
    if not remote.any():
        return local
    depth = np.log2(np.maximum(1, np.add.reduceat(remote, starts, axis=1, dtype=np.intp)))
    found: Floats = local + (depth * np.maximum.reduceat(hops, starts, axis=1)).max(axis=0)
    return found
