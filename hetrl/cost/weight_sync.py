"""The time to bring a trainer's new weights to the tasks that use them."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np

from hetrl.cost.caching import cached
from hetrl.cost.constants import (
    CHANGED_AT_LEARNING_RATE,
    CHANGED_SHARE,
    DELTA_CHANGE_SECONDS,
    HASH_RATE,
    HASHING_THREADS,
    MOST_CHANGED_SHARE,
    REGION_LATENCY_SECONDS,
)
from hetrl.cost.layer_copies import ROUNDING, by_region, layer_bytes, segments
from hetrl.cost.layout import Layout
from hetrl.cost.software import Software
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Floats, Topology
from hetrl.errors import InputError
from hetrl.spec.fields import read_number
from hetrl.spec.plan import WeightSync
from hetrl.spec.workload import Task, Workload

WEIGHT_USERS: dict[Task, tuple[Task, ...]] = {
    "actor_train": ("rollout", "actor_logprob"),
    "critic_train": ("critic_value",),
}


class Receivers(NamedTuple):
    """Layouts that take a trainer's weights. Every field has a row for each."""

    weights: Floats  # bytes on each GPU
    slice_key: Floats
    copies: Floats  # by node and layer

    @classmethod
    def of(cls, layouts: Sequence[Layout]) -> Self:
        fields = ((own.gpu_bytes.weights, own.gpu_bytes.slice_key, own.weight_copies) for own in layouts)
        return cls._make(map(np.array, zip(*fields, strict=True)))


class SyncSeconds(NamedTuple):
    exposed: float  # for which the step waits
    overlapped: float = 0.0  # on the network beside the tasks. No step is shorter.


class Transport(NamedTuple):
    """How weights travel."""

    changed: float | None = None  # the share of them that a delta has; None for full weights
    overlaps: bool = False
    merged: bool = False  # adapters are added to the frozen weights, which are all sent
    to_rollout: bool = True

    def payload_share(self, cost: TaskCost) -> float:
        """What is sent, for each byte of the weights."""
        if self.changed is None or (cost.software.native and self.changed > MOST_CHANGED_SHARE):
            return 1.0 if self.merged else cost.trained_share
        return self.changed * cost.software.delta_bytes / cost.value_bytes


FULL = Transport(to_rollout=False)


def rollout_transports(workload: Workload, software: Software) -> dict[WeightSync, Transport]:
    """The ways in which rollout may get new weights. Only in bf16 are most too coarse to change in a step."""
    overlaps = software.streams_weights and workload.staleness > 1
    found: dict[WeightSync, Transport] = {
        "full": Transport(None, overlaps, software.merges_adapters(workload))
    }
    if (
        software.delta_bytes
        and (workload.rollout_precision or workload.precision) == "bf16"
        and not workload.lora
    ):
        rate = CHANGED_AT_LEARNING_RATE
        with suppress(InputError):  # a stored plan may have anything there
            rate = read_number((workload.training or {}).get("learning_rate"), rate, math.inf)
        found["delta"] = Transport(min(1.0, CHANGED_SHARE * rate / CHANGED_AT_LEARNING_RATE), overlaps)
    elif software.native:  # a typed plan may ask for it, and then every weight changes
        found["delta"] = Transport(1.0, overlaps)
    return found


def weight_sync_seconds(trainer: Layout, users: Sequence[Layout], transport: Transport) -> SyncSeconds:
    """Each layer enters each region once, then each node once, and is then copied to each GPU.

    The `transport` is the first user's. The others need full weights before the next step.
    """
    is_apart = trainer.cost.software.native and (
        trainer.cost.is_frozen or users[0].mask & trainer.topology.spot_mask
    )
    if users[1:] and (is_apart or transport != Transport()):
        exposed, overlapped = weight_sync_seconds(trainer, users[:1], transport)
        return SyncSeconds(exposed + weight_sync_seconds(trainer, users[1:], FULL).exposed, overlapped)
    weights, slice_key, copies = Receivers.of(users)
    missing = weights * (slice_key != trainer.gpu_bytes.slice_key)
    return SyncSeconds(
        *_seconds(trainer, missing.sum(axis=0)[None], copies.sum(axis=0)[None], transport)[0].tolist()
    )


def weight_sync_table(
    trainer: Layout, users: Receivers, transports: Iterable[Transport], has_more_users: bool
) -> Floats:
    """A row of `SyncSeconds` for each of `users` alone, with the least that each figure can be."""
    missing = users.weights * (users.slice_key != trainer.gpu_bytes.slice_key)
    tables = [_seconds(trainer, missing, users.copies, own, has_more_users) for own in transports]
    least: Floats = np.minimum.reduce(tables)
    return least


def _seconds(
    trainer: Layout, missing: Floats, copies: Floats, transport: Transport, relayed: bool = False
) -> Floats:
    """Of several syncs, each with the bytes that every GPU is `missing` and the `copies` on every node.

    With `relayed`, any region may pass weights on, as it would if it had another user.
    """
    topology, cost, corrections = trainer.topology, trainer.cost, trainer.topology.cluster.corrections
    share, constants = transport.payload_share(cost), cost.constants
    copying = (missing / topology.bus_rate[topology.node_of]).max(axis=1)
    local = cost.trained_share * copying + cost.model.layers * constants["weight_move_layer_seconds"]
    # Without a barrier, full weights go through the hosts too, but beside the other side's work.
    via_hosts = copies.any(axis=2) @ topology.is_spot | (transport.changed is not None or cost.is_frozen)
    via_hosts &= cost.software.native and transport.to_rollout
    if via_hosts.any():  # a trainer copies and hashes its part, and rollout reads its node's copy
        own = cost.trained_share * float(layer_bytes(cost).sum()) / trainer.mask.bit_count()
        publishing = own / topology.host_rate.min() + own / HASH_RATE
        local += via_hosts * (publishing + (missing / topology.host_rate).max(axis=1))
        if transport.changed is not None and transport.changed <= MOST_CHANGED_SHARE:
            local += transport.changed * own / cost.value_bytes * DELTA_CHANGE_SECONDS
    elif (
        transport.changed is not None
    ):  # the trainer reads its last weights from the host, and writes the new
        local += 2 * float((trainer.gpu_bytes.weights / topology.host_rate).max())
        local += transport.changed * cost.model.parameters * constants["delta_change_seconds"]
    elif not cost.software.native:  # other engines make each tensor whole on every GPU
        local += share * float(layer_bytes(cost).sum()) / (1e9 * constants["weight_gather_gbyte_s"])
    apart = missing[:, trainer.gpu_bytes.slice_key == 0].any(axis=1)
    if not cost.software.native:
        local += apart * constants["server_pause_seconds"]
    local *= (corrections and corrections.weight_move) or 1.0

    held, sizes = np.minimum(trainer.weight_copies, 1), share * layer_bytes(cost)
    is_short = np.add.reduceat(missing, topology.first_gpus, axis=1) > 0
    wanted = np.minimum(copies, 1) * is_short[:, :, None]
    # The part of a layer that a node wants is cut another way than the part that it holds.
    lacking = wanted * (1 - held)
    receiving = (lacking @ sizes / topology.nic_rate).max(axis=1)
    sending = lacking.max(axis=1) @ (sizes / (topology.nic_rate @ (held > 0)))
    network = np.maximum(receiving, sending)
    if via_hosts.any():  # each node hashes all of its copy that can change
        hashed = cost.trained_share * (np.minimum(copies, 1) @ layer_bytes(cost)).max(axis=1)
        network = np.maximum(network, via_hosts * hashed / (HASH_RATE * HASHING_THREADS))
    if cost.software.weight_sender:
        network = np.maximum(network, apart * sizes.sum() / (1e9 * constants["weight_sender_gbyte_s"]))
    if len(topology.regions) > 1:
        network = np.maximum(network, _crossing_seconds(topology, held, wanted, sizes, relayed))
        has_user = copies.any(axis=2) @ topology.region_nodes.T > 0
        latency = (has_user * topology.route_latency[list(trainer.regions)].max(axis=0)).max(axis=1)
        network += latency * (latency > REGION_LATENCY_SECONDS)
    parts = (local, network) if transport.overlaps else (local + network, np.zeros_like(local))
    found: Floats = np.column_stack(parts) * (copying > 0)[:, None]
    return found


def _crossing_seconds(
    topology: Topology, held: Floats, wanted: Floats, sizes: Floats, relayed: bool
) -> Floats:
    """Layer after layer between regions. Sets of regions are bit masks, since few of them differ."""
    bits, holds = 1 << np.arange(len(topology.regions), dtype=np.uint64), by_region(topology, held)
    sources, holders = bits @ (holds >= 1 - ROUNDING), bits @ (holds > 0)
    table = np.concatenate([[sources, holders], bits @ (by_region(topology, wanted) > 0) & ~sources])
    seconds = np.zeros(len(wanted))
    for (source, holder, *wants), size in segments(table, sizes):
        seconds += [size / _broadcast_rate(topology, source, holder, own, relayed) for own in wants]
    return seconds


@cached(131072)
def _broadcast_rate(topology: Topology, sources: int, holders: int, waiting: int, relayed: bool) -> float:
    """The slowest hop of the widest tree from the regions that hold a layer to those that want it."""
    if waiting and not sources:  # the layer is sharded across regions, which must all take part
        sources = holders & -holders
        waiting = (waiting | holders) & ~sources
    regions, routes, slowest = range(len(topology.regions)), topology.routes, math.inf
    senders, reachable = (
        [region for region in regions if sources >> region & 1],
        ~sources if relayed else waiting,
    )
    rates = {
        region: max([routes[sender][region].rate for sender in senders])
        for region in regions
        if waiting and reachable >> region & 1
    }
    while waiting:
        nearest = max(rates, key=rates.__getitem__)
        slowest, waiting = min(slowest, rates.pop(nearest)), waiting & ~(1 << nearest)
        rates = {region: max(rate, routes[nearest][region].rate) for region, rate in rates.items()}
    return slowest
