"""One pipeline's choices that trade memory for time: layers, recomputation, micro-batch and sharding."""

import heapq
import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hetrl.cost.caching import cached
from hetrl.cost.hardware import Channel, Hardware, StageHardware, stage_hardware
from hetrl.cost.parallel import ParallelConfig, split_evenly
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Ints, Topology
from hetrl.spec.plan import Sharding

_NO_HOP = Channel(math.inf, 0.0)


class Fixed(NamedTuple):
    """What is already decided about some replicas. The rest is None, and is picked."""

    layers: tuple[int, ...] | None = None
    micro_batch: int | None = None
    recompute: bool | None = None
    sharding: Sharding | None = None
    shard_size: int = 1
    sequence_parallel: int = 1
    optimizer_on_cpu: bool = False
    weights_on_cpu: bool = False
    expert_parallel: int = 1


class Tuned(NamedTuple):
    violation: float  # 0 if it keeps to its memory limit, or else the share of a GPU that it needs
    seconds: float
    config: ParallelConfig


def shardings(cost: TaskCost, topology: Topology, gpus: Ints, fixed: Fixed) -> Iterator[tuple[Sharding, int]]:
    """For replicas in the rows of `gpus`: each with the size of its groups, from the least traffic up."""
    if fixed.sharding:
        yield fixed.sharding, fixed.shard_size
        return
    # Sharding the optimizer sends no more than an all-reduce does, so it is never left out.
    count, many = len(gpus), len(gpus) * fixed.sequence_parallel > 1
    yield ("optimizer", count) if cost.kind == "train" and many else ("none", 1)
    if not cost.generates and many and fixed.expert_parallel == 1:
        # Over the replicas on one node, on two, on four, and over all.
        local = math.gcd(*(rows.stop for rows in equal_row_runs(topology.node_of[gpus])))
        sizes = sorted(own for own in {local, 2 * local, 4 * local, count} if own > 1 and count % own == 0)
        yield from (("full", size) for size in sizes or [1])


def equal_row_runs(traits: Ints, block_size: int = 1) -> list[slice]:
    """The runs of rows, taken `block_size` at a time, that are the same in every column."""
    blocks = traits.reshape(len(traits) // block_size, -1)
    changes = (np.flatnonzero((blocks[1:] != blocks[:-1]).any(axis=1)) + 1) * block_size
    return [slice(*ends) for ends in pairwise([0, *changes.tolist(), len(traits)])]


@cached(32768)
def tune(
    cost: TaskCost,
    stage_sizes: tuple[int, ...],
    hardware: Hardware,
    fixed: Fixed,
    sequences: int,
    memory_limit: float,
) -> Tuned:
    """The quickest config for one replica that keeps to the limit; if there is none, the leanest."""
    # Neither memory nor the division of layers depends on the hops, so more replicas share that work.
    bare = tuple(map(_without_hop, hardware))

    def tuned(recompute: bool) -> Tuned:
        chosen = fixed._replace(recompute=recompute)
        violation, largest = _max_micro_batch_config(cost, stage_sizes, bare, chosen, memory_limit)
        if fixed.micro_batch or cost.generates:
            return Tuned(violation, cost.replica_seconds(largest, hardware, sequences), largest)
        return Tuned(violation, *_best_micro_batch(cost, hardware, largest, sequences))

    plain = tuned(bool(fixed.recompute))
    if cost.kind != "train" or fixed.recompute is not None:
        return plain
    # Recomputation adds a pass, which only much larger micro-batches could win back.
    larger = plain.config._replace(micro_batch=8 * plain.config.micro_batch)
    if not plain.violation and cost.replica_seconds(larger, hardware, sequences) > 0.85 * plain.seconds:
        return plain
    return min(plain, tuned(True), key=lambda option: option[:2])


def balanced_layers(
    cost: TaskCost, config: ParallelConfig, hardware: Hardware, memory_limit: float
) -> tuple[int, ...]:
    """The division with the quickest slowest stage within the limit; if there is none, the least full one.

    A stage's time and memory only grow with its layers, so giving each next layer to the stage that
    suffers least is exact.
    """
    total, pp_size = cost.model.layers, len(hardware)
    if pp_size in (1, total):
        return split_evenly(total, pp_size)
    probes = [config._replace(layers=(layers,) * pp_size, micro_batch=1) for layers in (1, total)]
    least_full, most_full = (cost.utilization(probe, hardware) for probe in probes)
    shortest, longest = (cost.stage_seconds(probe, hardware) for probe in probes)

    def strain(stage: int, layers: int) -> tuple[float, float, int]:
        along = (layers - 1) / (total - 1)
        full = least_full[stage] + along * (most_full[stage] - least_full[stage])
        if memory_limit < full < 1.05 * memory_limit:  # memory is convex, so the chord may be just too high
            full = cost.utilization(probes[0]._replace(layers=(layers,) * pp_size), hardware)[stage]
        seconds = shortest[stage] + along * (longest[stage] - shortest[stage])
        return full * (full > memory_limit), seconds, stage

    layers, heap = [1] * pp_size, sorted(strain(stage, 2) for stage in range(pp_size))
    for _ in range(total - pp_size):
        stage = heap[0][-1]
        layers[stage] += 1
        heapq.heapreplace(heap, strain(stage, layers[stage] + 1))
    return tuple(layers)


@cached(16384)
def _without_hop(stage: StageHardware) -> StageHardware:
    return stage_hardware(stage.devices, stage.tensor, _NO_HOP, stage.shard)


@cached(32768)
def _max_micro_batch_config(
    cost: TaskCost, stage_sizes: tuple[int, ...], hardware: Hardware, fixed: Fixed, memory_limit: float
) -> tuple[float, ParallelConfig]:
    """The config with the largest micro-batch that keeps to the limit, and its violation."""
    given = {key: value for key, value in fixed._asdict().items() if value is not None}
    config = ParallelConfig(stage_sizes, ())._replace(**given)
    if not fixed.layers:
        config = config._replace(layers=balanced_layers(cost, config, hardware, memory_limit))
    least = cost.utilization(config, hardware)
    if max(least) > memory_limit:
        return max(least), config
    if fixed.micro_batch:
        return 0.0, config
    # Memory is convex in the micro-batch, so the chord to a large one never promises too much.
    large = max(2, limit := max(cost.sequences, cost.at_once(cost.sequences)))
    most = cost.utilization(config._replace(micro_batch=large), hardware)
    shares = (
        (memory_limit - low) / (high - low) for low, high in zip(least, most, strict=True) if high > low
    )
    size = 1 + (large - 1) * min(shares, default=2)
    return 0.0, config._replace(micro_batch=min(limit, max(1, math.floor(size - 1e-9))))


def _best_micro_batch(
    cost: TaskCost, hardware: Hardware, largest: ParallelConfig, sequences: int
) -> tuple[float, ParallelConfig]:
    """Larger ones spread fixed costs and lengthen a pipeline's fill, so time has one minimum."""

    def timed(micro_batch: int) -> tuple[float, ParallelConfig]:
        config = largest._replace(micro_batch=micro_batch)
        return cost.replica_seconds(config, hardware, sequences), config

    limit, best = min(largest.micro_batch, cost.at_once(sequences)), timed(1)
    while best[1].micro_batch < limit:
        larger = timed(min(limit, 2 * best[1].micro_batch))
        if larger[0] > 0.998 * best[0]:  # a gain too small to measure is not worth the memory
            between = timed(min(limit, math.ceil(1.5 * best[1].micro_batch)))
            return between if between[0] <= 0.998 * best[0] else best
        best = larger
    return best
