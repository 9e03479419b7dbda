"""Moves tensors between parallel layouts, a layer at a time: weight syncs, gradients and checkpoints.

Every rank computes the same schedule of messages, and runs its own part of it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from itertools import groupby, pairwise, product
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hetrl.backends.torch.engine.parallel_state import ParallelState, Ranks
from hetrl.backends.torch.engine.rank_topology import RankTopology
from hetrl.backends.torch.engine.weight_shards import Box, Weight, contains, index_of
from hetrl.backends.torch.engine.world import World
from hetrl.cost.constants import SLAB_VALUES

Boxes = tuple[tuple[int, Box], ...]
"""Ranks, each with its shard of one tensor."""
ShardMap = Callable[[Weight], Boxes]

_GOLDEN = (math.sqrt(5) - 1) / 2

Shards = Mapping[str, tuple[Box, Tensor]]
"""A rank's shard of each tensor, by name."""


class TensorChunk(NamedTuple):
    """A block of a tensor that each rank holds either entirely or not at all."""

    name: str
    box: Box

    @property
    def size(self) -> int:
        return math.prod(map(len, self.box))


class Bucket(NamedTuple):
    """The chunks of one layer with the same source and destination ranks, sent as one flat buffer."""

    slab: int  # a large layer travels in several, which bounds the buffers
    src_ranks: Ranks
    dst_ranks: Ranks
    chunks: list[TensorChunk]


class Message(NamedTuple):
    round: int  # negative while terms are summed
    source: int
    target: int
    piece: int
    pieces: int

    def part_of(self, values: int) -> range:
        return range(values * self.piece // self.pieces, values * (self.piece + 1) // self.pieces)


def shard_map(
    states: Iterable[ParallelState], part: Callable[[Weight, ParallelState], Box | None]
) -> ShardMap:
    everyone = list(states)
    return lambda weight: tuple(
        (parallel.rank, box) for parallel in everyone if (box := part(weight, parallel))
    )


def buckets_by_unit(
    weights: Sequence[Weight], source: ShardMap, target: ShardMap, slab_values: int = SLAB_VALUES
) -> dict[int, list[Bucket]]:
    """Bucket each layer's chunks. Layers are interleaved, so that all pipeline stages send at once."""
    chunks, sizes = cache(_chunks), Counter[int]()
    units: dict[int, dict[tuple[int, Ranks, Ranks], list[TensorChunk]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for weight in sorted(weights, key=lambda weight: weight.unit * _GOLDEN % 1):
        row, offset = math.prod(weight.shape[1:]), sizes[weight.unit]
        sizes[weight.unit] += math.prod(weight.shape)
        for box, src_ranks, dst_ranks in chunks(source(weight), target(weight), max(1, slab_values // row)):
            slab = (offset + box[0].start * row) // slab_values
            units[weight.unit][slab, src_ranks, dst_ranks].append(TensorChunk(weight.name, box))
    return {unit: [Bucket(*key, found[key]) for key in sorted(found)] for unit, found in units.items()}


def _chunks(source: Boxes, target: Boxes, slab_rows: int) -> list[tuple[Box, Ranks, Ranks]]:
    def having(boxes: Boxes, chunk: Box) -> Ranks:
        return tuple(sorted({rank for rank, box in boxes if contains(box, chunk)}))

    edges = zip(*(box for _, box in source + target), strict=True)
    cuts = [{end for edge in axis for end in (edge.start, edge.stop)} for axis in edges]
    cuts[0].update(range(0, max(cuts[0]), slab_rows))
    grid = product(*([range(*ends) for ends in pairwise(sorted(axis))] for axis in cuts))
    return [(chunk, having(source, chunk), having(target, chunk)) for chunk in grid]


def broadcast_messages(topology: RankTopology, src_ranks: Ranks, dst_ranks: Ranks) -> Iterator[Message]:
    """The messages of a broadcast from ranks that hold identical values."""
    pieces = len(set(dst_ranks) - set(src_ranks))
    for piece in range(pieces):
        yield from (
            Message(*hop, piece, pieces) for hop in topology.broadcast_tree(src_ranks, dst_ranks, piece)
        )


def all_reduce_messages(
    topology: RankTopology, src_ranks: Ranks, dst_ranks: Ranks, ring: Sequence[int]
) -> Iterator[Message]:
    """An all-reduce: each piece is summed on its way round a `ring` of regions, and then goes round again.

    Each region with a destination finishes as many pieces as any other. All ranks get identical bits.
    """
    regions = [[rank for rank in dst_ranks if topology.region_of[rank] == region] for region in ring]
    turns = max(map(len, regions))
    roots = [(turn, ranks[turn % len(ranks)]) for turn in range(turns) for ranks in regions if ranks]
    for piece, (turn, root) in enumerate(roots):
        for number, source, target in topology.broadcast_tree([root], src_ranks, turn, ring[::-1]):
            yield Message(-number, target, source, piece, len(roots))
        yield from (
            Message(*hop, piece, len(roots)) for hop in topology.broadcast_tree([root], dst_ranks, turn, ring)
        )


class Resharder:
    def __init__(
        self,
        world: World,
        weights: Sequence[Weight],
        source: ShardMap,
        target: ShardMap,
        ring: Sequence[int] = (),
    ) -> None:
        """Source ranks hold equal values. With a `ring` of regions they hold addends, which go round it."""
        self._world, self._reduce, rank = world, bool(ring), world.rank
        schedule = partial(all_reduce_messages, ring=ring) if ring else broadcast_messages

        @cache
        def own_messages(src_ranks: Ranks, dst_ranks: Ranks) -> list[Message]:
            return [m for m in schedule(world.topology, src_ranks, dst_ranks) if rank in (m.source, m.target)]

        self.units = {
            unit: [
                (bucket, own_messages(bucket.src_ranks, bucket.dst_ranks))
                for bucket in buckets
                if rank in bucket.src_ranks + bucket.dst_ranks
            ]
            for unit, buckets in buckets_by_unit(weights, source, target).items()
        }

    @property
    def unique_chunks(self) -> list[TensorChunk]:
        """The chunks that this rank counts in a global norm. Each is counted on exactly one rank."""
        buckets = (bucket for unit in self.units.values() for bucket, _ in unit)
        return [
            chunk for bucket in buckets if bucket.dst_ranks[0] == self._world.rank for chunk in bucket.chunks
        ]

    @cached_property
    def values_from_other_nodes(self) -> int:
        """That this rank receives in one run."""
        rank, nodes = self._world.rank, self._world.topology.node_of
        return sum(
            len(message.part_of(sum(chunk.size for chunk in bucket.chunks)))
            for unit in self.units.values()
            for bucket, messages in unit
            for message in messages
            if nodes[message.source] != nodes[rank]
        )

    def run(self, source: Shards, targets: Sequence[Shards], dtype: torch.dtype) -> None:
        for unit in self.units:
            self.run_unit(unit, source, targets, dtype)

    def run_unit(self, unit: int, source: Shards, targets: Sequence[Shards], dtype: torch.dtype) -> None:
        """Reshard one layer. Every rank must go through `units` in the same order."""
        for _, slab in groupby(self.units[unit], key=lambda own: own[0].slab):
            self._run_slab(slab, source, targets, dtype)

    def _run_slab(
        self,
        slab: Iterable[tuple[Bucket, list[Message]]],
        source: Shards,
        targets: Sequence[Shards],
        dtype: torch.dtype,
    ) -> None:
        rank, rounds, arriving = self._world.rank, defaultdict(list), []
        for bucket, messages in slab:
            holds = rank in bucket.src_ranks
            if holds and not self._reduce:
                _write(((chunk, view(source, chunk)) for chunk in bucket.chunks), targets)
            if messages:
                flat = torch.empty(sum(c.size for c in bucket.chunks), dtype=dtype, device=self._world.device)
                for chunk, values in unpacked(bucket.chunks, flat) if holds else ():
                    values.copy_(view(source, chunk))
                for message in messages:
                    if part := message.part_of(len(flat)):
                        rounds[message.round].append((message, flat[part.start : part.stop]))
                if self._reduce or not holds:
                    arriving.append((bucket, flat))
        for number in sorted(rounds):
            self._round(rounds[number])
        for bucket, flat in arriving:
            if rank in bucket.dst_ranks:
                _write(unpacked(bucket.chunks, flat), targets)

    def _round(self, messages: Sequence[tuple[Message, Tensor]]) -> None:
        world, terms = self._world, []
        operations: dict[dist.ProcessGroup | None, list[dist.P2POp]] = defaultdict(list)
        for message, piece in messages:
            sends = message.source == world.rank
            if not sends and message.round < 0:
                terms.append((piece, piece := torch.empty_like(piece)))
            peer = message.target if sends else message.source
            group = world.fabric_group(peer)
            operations[group].append(dist.P2POp(dist.isend if sends else dist.irecv, piece, peer, group))
        # Every rank starts on its own fabric, since NCCL's communicators must be used in one order.
        batches = [operations[group] for group in sorted(operations, key=lambda group: group is None)]
        for work in [work for batch in batches for work in dist.batch_isend_irecv(batch)]:
            work.wait()
        world.progress.tick()
        for total, term in terms:
            total += term


def view(slices: Shards, chunk: TensorChunk) -> Tensor:
    box, tensor = slices[chunk.name]
    return tensor if box == chunk.box else tensor[index_of(chunk.box, box)]


def unpacked(chunks: Sequence[TensorChunk], flat: Tensor) -> Iterator[tuple[TensorChunk, Tensor]]:
    for chunk, values in zip(chunks, flat.split([chunk.size for chunk in chunks]), strict=True):
        yield chunk, values.view([len(edge) for edge in chunk.box])


def _write(chunks: Iterable[tuple[TensorChunk, Tensor]], targets: Sequence[Shards]) -> None:
    for chunk, values in chunks:
        for target in targets:
            if chunk.name in target and contains(target[chunk.name][0], chunk.box):
                view(target, chunk).copy_(values)
