"""The choices that trade memory for time: sharding, recomputation and micro-batch."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from hetrl.cost.block import replica_seconds
from hetrl.cost.caching import remembered
from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.cost.shape import Channel, Seat, Seats, Shape, seat
from hetrl.cost.work import Work
from hetrl.solver.grid import Grid, Part
from hetrl.solver.layers import balanced_layers, stage_fullness
from hetrl.solver.savings import Savings
from hetrl.spec.plan import Sharding

ROOMS = (SAFE_MEMORY_SHARE, 0.75, 0.55, 0.4, 0.25, 0.1, 1.0)
"""Shares of a GPU that a task may be held to. The smaller ones let other models stay resident."""

_MANY_SHARDS = 16
_NO_HOP = Channel(math.inf, 0.0)


class Given(NamedTuple):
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

    def saving(self, savings: Savings, width: int) -> Self:
        """For stages whose GPUs all divide by `width`."""
        return self._replace(
            sequence_parallel=width if savings.split_sequences else 1,
            optimizer_on_cpu=savings.optimizer_on_cpu,
            weights_on_cpu=savings.weights_on_cpu,
        )


class Tuned(NamedTuple):
    excess: float  # 0 if it keeps to its room, or else the share of a GPU that it needs
    seconds: float
    shape: Shape


class Setting(NamedTuple):
    """One way to shard a grid, with each part of it tuned."""

    excess: float
    seconds: float  # of its slowest replica, with the links to itself
    parts: list[tuple[Part, Shape]]


def settings(work: Work, grid: Grid, given: Given, shares: Sequence[int], room: float) -> list[Setting]:
    """The ways to shard `grid` when its replicas have `shares`, the most promising first."""
    found: list[Setting] = []
    for sharding, size in shardings(work, grid, given):
        if found and not _worth_more_sharding(work, found):
            break
        # Past a few shards the optimizer is small anyway, so many sizes share one tuning.
        like = size if sharding == "full" or size <= _MANY_SHARDS else 1 << size.bit_length() - 1
        sharded = given._replace(sharding=sharding, shard_size=like)
        parts = grid.parts(size if sharding == "full" else 1)
        tuned = [tune(work, grid.widths, part.seats, sharded, max(shares[part.rows]), room) for part in parts]
        shapes = [option.shape._replace(shard_size=size) for option in tuned]
        excess, seconds = max(t.excess for t in tuned), max(t.seconds for t in tuned)
        found.append(Setting(excess, seconds, list(zip(parts, shapes, strict=True))))
    return sorted(found, key=lambda setting: setting[:2])


def _worth_more_sharding(work: Work, found: Sequence[Setting]) -> bool:
    """Larger groups only save memory, at the price of traffic, which a deep pipeline cannot spread."""
    last = found[-1]
    if last.excess:
        return True
    if work.kind != "train" or (len(found) > 2 and found[-2][:2] <= last[:2]):
        return False
    return any(len(shape.widths) <= (4 if shape.recompute else 1) for _, shape in last.parts)


def shardings(work: Work, grid: Grid, given: Given) -> Iterator[tuple[Sharding, int]]:
    """Each with the size of its groups, from the least traffic to the most."""
    if given.sharding:
        yield given.sharding, given.shard_size
        return
    # Sharding the optimizer sends no more than an all-reduce does, so it is never left out.
    many = grid.count * given.sequence_parallel > 1
    yield ("optimizer", grid.count) if work.kind == "train" and many else ("none", 1)
    if work.kind != "rollout" and many and given.expert_parallel == 1:
        yield from (("full", size) for size in grid.shard_sizes or [1])


@remembered(32768)
def tune(
    work: Work, widths: tuple[int, ...], seats: Seats, given: Given, sequences: int, room: float
) -> Tuned:
    """The quickest shape for one replica that keeps to `room`; if there is none, the leanest."""
    # Neither memory nor the division of layers depends on the hops, so more replicas share that work.
    bare = tuple(map(_without_hop, seats)) if len(seats) > 1 else seats

    def tuned(recompute: bool) -> Tuned:
        excess, shape = _largest(work, widths, bare, given._replace(recompute=recompute), room)
        return _best_micro_batch(work, seats, shape, sequences, excess, given.micro_batch)

    plain = tuned(bool(given.recompute))
    if work.kind != "train" or given.recompute is not None:
        return plain
    # Recomputation adds a pass, which only much larger micro-batches could win back.
    roomy = plain.shape._replace(micro_batch=8 * plain.shape.micro_batch)
    if not plain.excess and replica_seconds(work, roomy, seats, sequences) > 0.85 * plain.seconds:
        return plain
    return min(plain, tuned(True), key=lambda option: option[:2])


@remembered(16384)
def _without_hop(stage: Seat) -> Seat:
    return seat(stage.devices, stage.tensor, _NO_HOP, stage.shard)


@remembered(32768)
def _largest(
    work: Work, widths: tuple[int, ...], seats: Seats, given: Given, room: float
) -> tuple[float, Shape]:
    """The shape with the largest micro-batch that keeps to `room`, and its excess."""
    shape = Shape(
        widths,
        given.layers or (),
        given.micro_batch or 1,
        bool(given.recompute),
        given.sharding or "none",
        given.shard_size,
        given.sequence_parallel,
        given.optimizer_on_cpu,
        given.weights_on_cpu,
        given.expert_parallel,
    )
    if not given.layers:
        shape = shape._replace(layers=balanced_layers(work, shape, seats, room))
    least = stage_fullness(work, shape, seats)
    if max(least) > room:
        return max(least), shape
    if given.micro_batch:
        return 0.0, shape
    # Memory is convex in the micro-batch, so the chord to a large one never promises too much.
    large = max(2, work.sequences)
    most = stage_fullness(work, shape._replace(micro_batch=large), seats)
    size = min(1 + (large - 1) * (room - low) / (high - low) for low, high in zip(least, most, strict=True))
    return 0.0, shape._replace(micro_batch=min(work.sequences, max(1, math.floor(size - 1e-9))))


def _best_micro_batch(
    work: Work, seats: Seats, largest: Shape, sequences: int, excess: float, given: int | None
) -> Tuned:
    def timed(micro_batch: int) -> Tuned:
        shape = largest._replace(micro_batch=micro_batch)
        return Tuned(excess, replica_seconds(work, shape, seats, sequences), shape)

    if given or work.kind == "rollout":
        return timed(largest.micro_batch)
    # Larger micro-batches spread fixed costs and lengthen a pipeline's fill, so time has one minimum.
    # A gain too small to measure is not worth the memory.
    limit = min(largest.micro_batch, math.ceil(sequences / work.updates))
    best = timed(1)
    while best.shape.micro_batch < limit:
        larger = timed(min(limit, 2 * best.shape.micro_batch))
        if larger.seconds > 0.998 * best.seconds:
            break
        best = larger
    return best
