"""Moves tensors between layouts, a layer at a time: new weights, gradients and checkpoints."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from hetrl.backends.torch.engine.buckets import Bucket, Cell, Holding, Message, buckets_by_unit, copies, sums
from hetrl.backends.torch.engine.roles import Ranks
from hetrl.backends.torch.engine.slices import Box, Weight, contains, index_of
from hetrl.backends.torch.engine.world import World

Slices = Mapping[str, tuple[Box, Tensor]]
"""What a rank has of each tensor."""


class Exchange:
    def __init__(
        self, world: World, weights: Sequence[Weight], source: Holding, target: Holding, summing: bool = False
    ) -> None:
        """Holders have equal values; or with `summing`, terms of a sum, and every wanter is one of them."""
        self._world, self._summing, rank = world, summing, world.rank
        way: Callable[..., Iterator[Message]] = sums if summing else copies

        @cache
        def own_messages(holders: Ranks, wanters: Ranks) -> list[Message]:
            return [m for m in way(world.network, holders, wanters) if rank in (m.source, m.target)]

        self.units = {
            unit: [
                (bucket, own_messages(bucket.holders, bucket.wanters))
                for bucket in buckets
                if rank in bucket.holders + bucket.wanters
            ]
            for unit, buckets in buckets_by_unit(weights, source, target).items()
        }

    @property
    def counted(self) -> list[Cell]:
        """Each cell is in this list on exactly one of the ranks that want it."""
        buckets = (bucket for unit in self.units.values() for bucket, _ in unit)
        return [cell for bucket in buckets if bucket.wanters[0] == self._world.rank for cell in bucket.cells]

    def run(self, source: Slices, targets: Sequence[Slices], dtype: torch.dtype) -> None:
        for unit in self.units:
            self.run_unit(unit, source, targets, dtype)

    def run_unit(self, unit: int, source: Slices, targets: Sequence[Slices], dtype: torch.dtype) -> None:
        """Every rank must take the units in their order."""
        rank, rounds, arriving = self._world.rank, defaultdict(list), []
        for bucket, messages in self.units[unit]:
            holds = rank in bucket.holders
            if holds and not self._summing:
                _write(((cell, view(source, cell)) for cell in bucket.cells), targets)
            if messages:
                flat = torch.empty(sum(c.size for c in bucket.cells), dtype=dtype, device=self._world.device)
                for cell, values in _unpacked(bucket, flat) if holds else ():
                    values.copy_(view(source, cell))
                for message in messages:
                    start, stop = (len(flat) * (message.piece + end) // message.pieces for end in (0, 1))
                    if start < stop:
                        rounds[message.round].append((message, flat[start:stop]))
                if self._summing or not holds:
                    arriving.append((bucket, flat))
        for number in sorted(rounds):
            self._round(rounds[number])
        for bucket, flat in arriving:
            if rank in bucket.wanters:
                _write(_unpacked(bucket, flat), targets)

    def _round(self, messages: Sequence[tuple[Message, Tensor]]) -> None:
        operations, terms = [], []
        for message, piece in messages:
            if message.source == self._world.rank:
                operations.append(dist.P2POp(dist.isend, piece, message.target))
                continue
            if message.round < 0:
                terms.append((piece, piece := torch.empty_like(piece)))
            operations.append(dist.P2POp(dist.irecv, piece, message.source))
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        for total, term in terms:
            total += term


def view(slices: Slices, cell: Cell) -> Tensor:
    box, tensor = slices[cell.name]
    return tensor if box == cell.box else tensor[index_of(cell.box, box)]


def _unpacked(bucket: Bucket, flat: Tensor) -> Iterator[tuple[Cell, Tensor]]:
    for cell, values in zip(bucket.cells, flat.split([cell.size for cell in bucket.cells]), strict=True):
        yield cell, values.view([len(edge) for edge in cell.box])


def _write(cells: Iterable[tuple[Cell, Tensor]], targets: Sequence[Slices]) -> None:
    for cell, values in cells:
        for target in targets:
            if cell.name in target and contains(target[cell.name][0], cell.box):
                view(target, cell).copy_(values)
