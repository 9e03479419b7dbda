"""One task on its GPUs: its time, what it holds and what it sends."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from hetrl.cost.gradient_sync import GradientSync, gradient_sync
from hetrl.cost.hardware import find_hardware
from hetrl.cost.layer_copies import node_copies
from hetrl.cost.parallel import ParallelConfig
from hetrl.cost.replica_group import GpuBytes, ReplicaGroup
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Floats, Ints, Topology, total


class BatchShare(NamedTuple):
    """A replica group's part of the batch, divided evenly among its replicas."""

    group: ReplicaGroup
    sequences: int

    @property
    def largest(self) -> int:
        return math.ceil(self.sequences / self.group.count)

    @property
    def per_replica(self) -> Ints:
        smallest, more = divmod(self.sequences, self.group.count)
        return smallest + (np.arange(self.group.count) < more)


class Layout:
    """A task's replicas with their shares. Nothing in it depends on another task."""

    def __init__(self, topology: Topology, cost: TaskCost, shares: Sequence[BatchShare]) -> None:
        self.topology, self.cost, self.shares = topology, cost, shares
        self.groups = [share.group for share in shares]
        self.compute_seconds = max(share.group.seconds(share.largest) for share in shares)

    @cached_property
    def mask(self) -> int:
        return reduce(or_, (group.mask for group in self.groups))

    @cached_property
    def node_mask(self) -> int:
        return reduce(or_, (group.node_mask for group in self.groups))

    @cached_property
    def slowest_nic(self) -> float:
        return min(group.slowest_nic for group in self.groups)

    @cached_property
    def regions(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(region for group in self.groups for region in group.regions))

    @cached_property
    def gpu_types(self) -> list[str]:
        devices = (device for group in self.groups for stage in group.hardware for device in stage.devices)
        return list(dict.fromkeys(device.gpu_type for device in devices))

    @cached_property
    def gpu_bytes(self) -> GpuBytes:
        table = np.zeros((len(GpuBytes._fields), len(self.topology.names)))
        gpus = np.concatenate([group.gpus.ravel() for group in self.groups])
        table[:, gpus] = np.concatenate([group.gpu_bytes for group in self.groups], axis=1)
        return GpuBytes(*table)

    @cached_property
    def utilization(self) -> float:
        """The most of any GPU that it fills, with no other task there."""
        held, topology = self.gpu_bytes, self.topology
        return float(((held.state + held.working + topology.reserve) / topology.memory).max())

    @cached_property
    def host_bytes(self) -> Floats:
        """On each node, if its state waits there."""
        held, topology = self.gpu_bytes, self.topology
        return np.bincount(topology.node_of, held.state + held.on_host, len(topology.machines)).astype(
            np.float64
        )

    @cached_property
    def weight_copies(self) -> Floats:
        """How many copies of each layer's weights each node holds."""
        return node_copies(self.topology, self.cost, self.groups)

    @cached_property
    def compute_loads(self) -> Floats | None:
        """The load of the activations and shards that travel while the replicas compute."""
        return total([share.group.loads(share.largest) for share in self.shares])

    @cached_property
    def gradient_sync(self) -> GradientSync:
        if self.cost.kind != "train":
            return GradientSync(0.0, None)
        return gradient_sync(
            self.topology, self.cost, self.weight_copies, self.gpu_bytes.weights, self.regions
        )

    @cached_property
    def link_loads(self) -> Floats | None:
        """Seconds for which it keeps each network link busy; None if nothing leaves a node."""
        return total([self.compute_loads, self.gradient_sync.loads])

    @cached_property
    def host_copy_seconds(self) -> float:
        """To copy its state to or from the host."""
        return max(group.host_copy_seconds for group in self.groups)

    @cached_property
    def exact(self) -> "Layout":
        """As it costs when it is read back from a plan file, where no replica is charged as another."""
        shares = [
            own
            for share in self.shares
            for own in exact_shares(
                self.topology, self.cost, share.group.config, share.group.gpus, share.per_replica
            )
        ]
        return Layout(self.topology, self.cost, shares)

    @property
    def crosses_regions(self) -> bool:
        """Whether any one replica does."""
        return any(self.topology.crosses_regions(group.gpus) for group in self.groups)

    @property
    def has_unequal_stages(self) -> bool:
        """Whether any one replica's stages differ in their number of GPUs."""
        return any(len(set(group.config.stage_sizes)) > 1 for group in self.groups)

    @cached_property
    def pp_size(self) -> int:
        """Of its longest pipeline."""
        return max(group.config.pp_size for group in self.groups)

    @cached_property
    def seconds(self) -> float:
        """With the links to itself."""
        return self.seconds_with_contention([])

    def seconds_with_contention(self, concurrent: Sequence[Floats]) -> float:
        """While other tasks put the `concurrent` loads on the links."""
        sending = _busiest(self.compute_loads, concurrent)
        if self.cost.stack.blocking_sends:
            working = sending + max(share.group.busy_seconds(share.largest) for share in self.shares)
        else:
            working = max(self.compute_seconds, sending)
        return working + self.gradient_sync.fixed_seconds + _busiest(self.gradient_sync.loads, concurrent)


def exact_shares(
    topology: Topology, cost: TaskCost, config: ParallelConfig, gpus: Ints, sequences: Ints
) -> list[BatchShare]:
    """Sort replicas into groups whose members cost the same, so that none is charged as a slower one."""
    blocks = gpus.reshape(-1, config.lockstep * gpus.shape[1])
    nodes = topology.node_of[blocks]
    largest = sequences.reshape(len(blocks), -1).max(axis=1)
    alike: dict[bytes, list[int]] = {}
    for block, traits in enumerate(
        np.column_stack([largest, topology.class_of[blocks], nodes - nodes[:, :1]])
    ):
        alike.setdefault(traits.tobytes(), []).append(block)
    shares = []
    for members in alike.values():
        rows = blocks[members].reshape(-1, gpus.shape[1])
        hardware = find_hardware(topology, rows, config.stage_sizes, config.lockstep)
        share, given = int(largest[members[0]]), int(sequences.reshape(len(blocks), -1)[members].sum())
        group = ReplicaGroup(topology, cost, cost.trimmed(config, share), rows, hardware)
        shares.append(BatchShare(group, max(given, group.count * (share - 1) + 1)))  # however uneven they are
    return shares


def _busiest(loads: Floats | None, concurrent: Sequence[Floats]) -> float:
    """Links are divided fairly, so of two flows, each is held up by no more than the shorter takes."""
    if loads is None:
        return 0.0
    return float(sum((np.minimum(loads, other) for other in concurrent), loads).max())
