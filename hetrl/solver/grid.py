"""GPUs arranged as replicas, before any choice about memory is made."""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hetrl.cost.shape import Seats, find_seats
from hetrl.cost.topology import Ints, Topology


class Part(NamedTuple):
    """Consecutive replicas on like hardware."""

    rows: slice
    seats: Seats


class Grid:
    """One replica to a row of `gpus`, in stages of `widths` GPUs."""

    def __init__(self, topology: Topology, gpus: Ints, widths: tuple[int, ...]) -> None:
        self.topology, self.gpus, self.widths = topology, gpus, widths
        self.count = len(gpus)
        self._parts: dict[int, list[Part]] = {}

    def parts(self, lockstep: int) -> list[Part]:
        """Groups of `lockstep` replicas are never parted."""
        if lockstep not in self._parts:
            self._parts[lockstep] = [
                Part(rows, find_seats(self.topology, self.gpus[rows], self.widths, lockstep))
                for rows in like_rows(self.topology, self.gpus, lockstep)
            ]
        return self._parts[lockstep]

    def seats(self, lockstep: int) -> Seats:
        """The worst of any of its replicas."""
        parts = self.parts(lockstep)
        return (
            parts[0].seats if len(parts) == 1 else find_seats(self.topology, self.gpus, self.widths, lockstep)
        )

    @cached_property
    def shard_sizes(self) -> list[int]:
        """Sizes of group that are worth sharding over: those on one node, on two, on four, and all."""
        nodes = self.topology.node_of[self.gpus]
        changes = np.flatnonzero((nodes[1:] != nodes[:-1]).any(axis=1)) + 1
        local = int(np.gcd.reduce([self.count, *changes]))
        sizes = {local, 2 * local, 4 * local, self.count}
        return sorted(size for size in sizes if size > 1 and self.count % size == 0)


def like_rows(topology: Topology, gpus: Ints, unit: int = 1) -> list[slice]:
    """The runs of rows, taken `unit` at a time, that have the same site in every column."""
    sites = topology.site_of[gpus].reshape(len(gpus) // unit, -1)
    changes = (np.flatnonzero((sites[1:] != sites[:-1]).any(axis=1)) + 1) * unit
    return [slice(*ends) for ends in pairwise([0, *changes.tolist(), len(gpus)])]


def arrange(slots: Ints, replicas: int, across: bool) -> Ints:
    """Deal rows of `slots` to replicas as their stages, leaving out those that do not go round.

    Neighbouring slots form one pipeline, which keeps activations inside a node. With `across` they
    hold one stage of many pipelines instead, which keeps gradients inside it.
    """
    depth = len(slots) // replicas
    used = slots[: replicas * depth]
    stages = used.reshape(depth, replicas, -1).swapaxes(0, 1) if across else used
    return stages.reshape(replicas, depth * slots.shape[1])
