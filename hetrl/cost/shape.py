"""How a replica divides its model, and what its stages find under them."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from hetrl.cost.caching import remembered
from hetrl.cost.device import Device
from hetrl.cost.topology import Floats, Ints, Topology
from hetrl.spec.plan import Sharding


class Division(NamedTuple):
    """The ways that a stage's parameters are divided, apart from its width."""

    sequence_parallel: int
    expert_parallel: int
    weight_shards: int
    optimizer_shards: int


class Shape(NamedTuple):
    """All that a replica's cost depends on, apart from its hardware and its share."""

    widths: tuple[int, ...]  # GPUs in each stage
    layers: tuple[int, ...]
    micro_batch: int = 1  # in rollout, the most sequences live at once
    recompute: bool = False
    sharding: Sharding = "none"
    shard_size: int = 1  # replicas that divide one copy of the sharded state
    sequence_parallel: int = 1
    optimizer_on_cpu: bool = False
    weights_on_cpu: bool = False
    expert_parallel: int = 1  # consecutive replicas that divide the experts

    def trimmed(self, sequences: int, updates: int) -> Self:
        """Without room for more than an update's part of `sequences`."""
        return self._replace(micro_batch=min(self.micro_batch, math.ceil(sequences / updates)))

    @property
    def uses_host(self) -> bool:
        return self.optimizer_on_cpu or self.weights_on_cpu

    @property
    def lockstep(self) -> int:
        """Replicas that exchange weights or tokens at every micro-batch, and so run at one pace."""
        return self.shard_size if self.sharding == "full" else self.expert_parallel

    @property
    def weight_shards(self) -> int:
        return self.shard_size * self.sequence_parallel if self.sharding == "full" else 1

    @property
    def division(self) -> Division:
        optimizer_shards = 1 if self.sharding == "none" else self.shard_size * self.sequence_parallel
        return Division(self.sequence_parallel, self.expert_parallel, self.weight_shards, optimizer_shards)


class Channel(NamedTuple):
    """A hop, or a ring of hops: its slowest rate and its whole latency."""

    rate: float
    latency: float

    def gather_seconds(self, size: float, members: int) -> float:
        """An all-gather or a reduce-scatter of `size` bytes round the ring. An all-reduce is both."""
        return (members - 1) / members * (size / self.rate + self.latency)


@dataclass(frozen=True, eq=False, slots=True)
class Seat:
    """The hardware of one stage. Many caches are keyed on seats, so `seat` makes equal ones one object."""

    devices: tuple[Device, ...]  # the smallest sets the memory
    pace: Device  # the lowest of each of their rates
    tensor: Channel  # round its own GPUs
    hop: Channel  # to the next stage, and from the last to the first
    shard: Channel  # round the replicas that it runs in lockstep with


@remembered(16384)
def seat(devices: tuple[Device, ...], tensor: Channel, hop: Channel, shard: Channel) -> Seat:
    return Seat(devices, Device._make(map(min, zip(*devices, strict=True))), tensor, hop, shard)


Seats = tuple[Seat, ...]


class Columns(NamedTuple):
    """For each GPU of a replica, listed stage by stage: its stage, and the GPUs that it sends to."""

    starts: Ints
    stage: Ints
    rank: Ints
    next_in_stage: Ints
    in_next_stage: Ints


@remembered(4096)
def columns(widths: tuple[int, ...]) -> Columns:
    sizes = np.array(widths)
    starts = np.array([0, *accumulate(widths[:-1])])
    stage = np.repeat(np.arange(len(widths)), widths)
    rank = np.arange(len(stage)) - starts[stage]
    following = (stage + 1) % len(widths)
    return Columns(
        starts,
        stage,
        rank,
        starts[stage] + (rank + 1) % sizes[stage],
        starts[following] + rank % sizes[following],
    )


def next_in_group(rows: Ints, size: int, by: int = 1) -> Ints:
    """For each row, the one `by` places on in the ring of its `size` consecutive rows."""
    index = np.arange(len(rows))
    return rows[index - index % size + (index + by) % size]


def find_seats(topology: Topology, gpus: Ints, widths: tuple[int, ...], lockstep: int) -> Seats:
    """The worst hardware that each stage has in any row of `gpus`, which holds one replica a row."""
    column = columns(widths)
    nodes = topology.node_of[gpus]
    peers = np.stack(
        [nodes[:, column.next_in_stage], nodes[:, column.in_next_stage], next_in_group(nodes, lockstep)]
    )
    rates, latencies = topology.channels(nodes[None], peers)
    slowest = np.minimum.reduceat(rates.min(axis=1), column.starts, axis=1).tolist()
    tensor_latency: Floats = np.add.reduceat(latencies[0], column.starts, axis=1).max(axis=0)
    shard_latency = latencies[2].reshape(-1, lockstep, gpus.shape[1]).sum(axis=1).max(axis=0)
    longest = np.maximum.reduceat([latencies[1].max(axis=0), shard_latency], column.starts, axis=1).tolist()
    sites = topology.site_of[gpus].T.tolist()
    return tuple(
        seat(
            tuple(
                sorted({topology.sites[site].device for site in set().union(*sites[start : start + width])})
            ),
            Channel(slowest[0][stage], float(tensor_latency[stage])),
            Channel(slowest[1][stage], longest[0][stage]),
            Channel(slowest[2][stage], longest[1][stage]),
        )
        for stage, (start, width) in enumerate(zip(column.starts.tolist(), widths, strict=True))
    )
