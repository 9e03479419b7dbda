"""Which shard of each of a model's tensors a rank has."""

import math
from enum import Enum, auto
from typing import NamedTuple

from hetrl.backends.torch.engine.parallel_state import ParallelState

Box = tuple[range, ...]
"""A part of a tensor: a range along each of its dimensions."""


class Split(Enum):
    """How tensor parallelism splits a tensor."""

    ROWS = auto()
    COLUMNS = auto()
    FIRST = auto()  # the first rank has it all, since the group's outputs are summed
    COPIES = auto()  # each has it all, and finds the whole gradient
    PARTIAL = auto()  # each has it all, and finds a term of the gradient


class Weight(NamedTuple):
    """One tensor of a model, by its name in a Hugging Face checkpoint."""

    name: str
    shape: tuple[int, ...]
    unit: int  # its layer. The token table is -1, and the head comes after the last layer.
    split: Split
    granularity: int = 1  # rows that stay together. With fewer grains than ranks, neighbours share one.
    tied: bool = False  # the head uses it too
    frozen: bool = False

    @property
    def whole(self) -> Box:
        return tuple(map(range, self.shape))

    def in_stage(self, parallel: ParallelState) -> bool:
        if self.unit < 0:
            return parallel.is_first_stage or (self.tied and parallel.is_last_stage)
        return self.unit in parallel.layers or (parallel.is_last_stage and self.unit == parallel.layers.stop)

    def unsharded(self, parallel: ParallelState) -> Box | None:
        """All of it, if the rank's stage uses it."""
        return self.whole if self.in_stage(parallel) else None

    def used(self, parallel: ParallelState) -> Box | None:
        """The rank's TP shard, or None if its stage does not use this tensor."""
        if not self.in_stage(parallel) or (self.split is Split.FIRST and not parallel.is_tp_leader):
            return None
        box = list(self.whole)
        if self.split in (Split.ROWS, Split.COLUMNS):
            axis = int(self.split is Split.COLUMNS)
            box[axis] = tensor_slice(self.shape[axis], parallel, self.granularity)
        return tuple(box)

    def owned(self, parallel: ParallelState) -> Box | None:
        """The shard for which the rank keeps optimizer state. Rows are split as FSDP splits them."""
        if not (box := self.used(parallel)):
            return None
        size = math.ceil(len(box[0]) / len(parallel.shard_group))
        start = size * parallel.shard_group.index(parallel.rank)
        return (rows, *box[1:]) if (rows := box[0][start : start + size]) else None

    def held(self, parallel: ParallelState) -> Box | None:
        """The shard that the rank keeps in memory between passes."""
        return self.owned(parallel) if parallel.replica.sharding == "full" else self.used(parallel)


def tensor_slice(size: int, parallel: ParallelState, granularity: int = 1) -> range:
    tp_rank = parallel.tp_ranks.index(parallel.rank)
    tp_size = len(parallel.tp_ranks)
    blocks = size // granularity
    start = tp_rank * blocks // tp_size
    return range(granularity * start, granularity * max(start + 1, (tp_rank + 1) * blocks // tp_size))


def contains(outer: Box, inner: Box) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, inner, strict=True))


def index_of(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """The index of `box` in a whole tensor, or in the shard `within`."""
    starts = [edge.start for edge in within] if within else [0] * len(box)
    return tuple(
        slice(edge.start - start, edge.stop - start) for edge, start in zip(box, starts, strict=True)
    )
