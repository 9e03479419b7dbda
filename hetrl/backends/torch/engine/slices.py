"""Which part of each of a model's tensors a rank has."""

import math
from enum import Enum, auto
from typing import NamedTuple

from hetrl.backends.torch.engine.roles import Role

Box = tuple[range, ...]
"""A part of a tensor: a range along each of its dimensions."""


class Split(Enum):
    """How a tensor group divides a tensor."""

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
    grain: int = 1  # rows that stay together. With fewer grains than ranks, neighbours share one.
    tied: bool = False  # the head uses it too

    @property
    def whole(self) -> Box:
        return tuple(map(range, self.shape))

    def used(self, role: Role) -> Box | None:
        """What a rank computes with."""
        if self.unit < 0:
            here = role.first or (self.tied and role.last)
        else:
            here = self.unit in role.layers or (role.last and self.unit == role.layers.stop)
        if not here or (self.split is Split.FIRST and not role.leads):
            return None
        box = list(self.whole)
        if self.split in (Split.ROWS, Split.COLUMNS):
            axis = int(self.split is Split.COLUMNS)
            box[axis] = tensor_slice(self.shape[axis], role, self.grain)
        return tuple(box)

    def owned(self, role: Role) -> Box | None:
        """What it keeps the optimizer's state for. Rows are dealt as FSDP deals them."""
        if not (box := self.used(role)):
            return None
        size = math.ceil(len(box[0]) / len(role.shard_group))
        start = size * role.shard_group.index(role.rank)
        return (rows, *box[1:]) if (rows := box[0][start : start + size]) else None

    def held(self, role: Role) -> Box | None:
        """What it keeps between passes."""
        return self.owned(role) if role.replica.sharding == "full" else self.used(role)


def tensor_slice(size: int, role: Role, grain: int = 1) -> range:
    place, width, grains = role.tensor_group.index(role.rank), len(role.tensor_group), size // grain
    start = place * grains // width
    return range(grain * start, grain * max(start + 1, (place + 1) * grains // width))


def contains(outer: Box, inner: Box) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, inner, strict=True))


def index_of(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """Picks `box` out of a whole tensor, or out of one that holds only a box round it."""
    starts = [edge.start for edge in within] if within else [0] * len(box)
    return tuple(
        slice(edge.start - start, edge.stop - start) for edge, start in zip(box, starts, strict=True)
    )
