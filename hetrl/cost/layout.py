"""One task on its GPUs: its time, what it holds and what it sends."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from hetrl.cost.block import Block, Holdings
from hetrl.cost.gradients import GradientSync, gradient_sync
from hetrl.cost.shape import Shape, find_seats
from hetrl.cost.spread import node_copies
from hetrl.cost.topology import Floats, Ints, Topology, total
from hetrl.cost.work import Work


class Share(NamedTuple):
    """A block's part of the batch, divided evenly among its replicas."""

    block: Block
    sequences: int

    @property
    def largest(self) -> int:
        return math.ceil(self.sequences / self.block.count)

    @property
    def each(self) -> Ints:
        smallest, more = divmod(self.sequences, self.block.count)
        return smallest + (np.arange(self.block.count) < more)


class Layout:
    """A task's replicas with their shares. Nothing in it depends on another task."""

    def __init__(self, topology: Topology, work: Work, shares: Sequence[Share]) -> None:
        self.topology, self.work, self.shares = topology, work, shares
        self.blocks = [share.block for share in shares]
        self.compute_seconds = max(share.block.seconds(share.largest) for share in shares)

    @cached_property
    def mask(self) -> int:
        return reduce(or_, (block.mask for block in self.blocks))

    @cached_property
    def node_mask(self) -> int:
        return reduce(or_, (block.node_mask for block in self.blocks))

    @cached_property
    def slowest_nic(self) -> float:
        return min(block.slowest_nic for block in self.blocks)

    @cached_property
    def regions(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(region for block in self.blocks for region in block.regions))

    @cached_property
    def gpu_types(self) -> list[str]:
        devices = (device for block in self.blocks for seat in block.seats for device in seat.devices)
        return list(dict.fromkeys(device.gpu_type for device in devices))

    @cached_property
    def holdings(self) -> Holdings:
        table = np.zeros((len(Holdings._fields), len(self.topology.names)))
        gpus = np.concatenate([block.gpus.ravel() for block in self.blocks])
        table[:, gpus] = np.concatenate([block.holdings for block in self.blocks], axis=1)
        return Holdings(*table)

    @property
    def fullness(self) -> float:
        """The most of any GPU that it fills, with no other task there."""
        held, topology = self.holdings, self.topology
        return float(((held.state + held.working + topology.reserve) / topology.memory).max())

    @cached_property
    def copies(self) -> Floats:
        return node_copies(self.topology, self.work, self.blocks)

    @cached_property
    def streams(self) -> Floats | None:
        """The load of the activations and shards that travel while the replicas compute."""
        return total([share.block.loads(share.largest) for share in self.shares])

    @cached_property
    def sync(self) -> GradientSync:
        if self.work.kind != "train":
            return GradientSync(0.0, None)
        return gradient_sync(self.topology, self.work, self.copies, self.holdings.weights, self.regions)

    @cached_property
    def loads(self) -> Floats | None:
        return total([self.streams, self.sync.loads])

    @cached_property
    def host_copy_seconds(self) -> float:
        """To copy its state to or from the host."""
        return max(block.host_copy_seconds for block in self.blocks)

    @cached_property
    def seconds(self) -> float:
        """With the links to itself."""
        return self.seconds_beside([])

    def seconds_beside(self, rivals: Sequence[Floats]) -> float:
        """While other tasks put the loads `rivals` on the links."""
        sending = _busiest(self.streams, rivals)
        if self.work.trainer.blocking_sends:
            working = sending + max(share.block.busy_seconds(share.largest) for share in self.shares)
        else:
            working = max(self.compute_seconds, sending)
        return working + self.sync.fixed_seconds + _busiest(self.sync.loads, rivals)


def exact_shares(topology: Topology, work: Work, shape: Shape, gpus: Ints, sequences: Ints) -> list[Share]:
    """Sort replicas into blocks whose members cost the same, so that none is charged as a slower one."""
    units = gpus.reshape(-1, shape.lockstep * gpus.shape[1])
    nodes = topology.node_of[units]
    largest = sequences.reshape(len(units), -1).max(axis=1)
    alike: dict[bytes, list[int]] = {}
    for unit, traits in enumerate(np.column_stack([largest, topology.site_of[units], nodes - nodes[:, :1]])):
        alike.setdefault(traits.tobytes(), []).append(unit)
    shares = []
    for members in alike.values():
        rows = units[members].reshape(-1, gpus.shape[1])
        seats, share = find_seats(topology, rows, shape.widths, shape.lockstep), int(largest[members[0]])
        block = Block(topology, work, shape.trimmed(share, work.updates), rows, seats)
        shares.append(Share(block, block.count * share))
    return shares


def _busiest(loads: Floats | None, rivals: Sequence[Floats]) -> float:
    """Links are divided fairly, so a rival holds a flow up by no more than the shorter of the two takes."""
    if loads is None:
        return 0.0
    return float(sum((np.minimum(loads, rival) for rival in rivals), loads).max())
