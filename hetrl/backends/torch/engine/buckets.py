"""From one layout of some tensors to another: what is sent, and by whom. The same on every rank."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise, product
from typing import NamedTuple

from hetrl.backends.torch.engine.network import Network
from hetrl.backends.torch.engine.roles import Ranks, Role
from hetrl.backends.torch.engine.slices import Box, Weight, contains

Boxes = tuple[tuple[int, Box], ...]
"""Ranks, and what each has of one tensor."""
Holding = Callable[[Weight], Boxes]

_GOLDEN = (math.sqrt(5) - 1) / 2


class Cell(NamedTuple):
    """A part of a tensor that no rank has only some of."""

    name: str
    box: Box

    @property
    def size(self) -> int:
        return math.prod(map(len, self.box))


class Bucket(NamedTuple):
    """The cells of one layer that the same ranks hold and the same ranks want. They travel as one."""

    holders: Ranks
    wanters: Ranks
    cells: list[Cell]


class Message(NamedTuple):
    round: int  # negative while terms are summed
    source: int
    target: int
    piece: int
    pieces: int


def holding(roles: Iterable[Role], part: Callable[[Weight, Role], Box | None]) -> Holding:
    everyone = list(roles)
    return lambda weight: tuple((role.rank, box) for role in everyone if (box := part(weight, role)))


def buckets_by_unit(weights: Sequence[Weight], source: Holding, target: Holding) -> dict[int, list[Bucket]]:
    """Layers come scattered, so that the stages of a pipeline are all busy from the start."""
    cells = cache(_cells)
    units: dict[int, dict[tuple[Ranks, Ranks], list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for weight in sorted(weights, key=lambda weight: weight.unit * _GOLDEN % 1):
        for box, holders, wanters in cells(source(weight), target(weight)):
            units[weight.unit][holders, wanters].append(Cell(weight.name, box))
    return {unit: [Bucket(*ranks, own) for ranks, own in found.items()] for unit, found in units.items()}


def _cells(source: Boxes, target: Boxes) -> list[tuple[Box, Ranks, Ranks]]:
    def having(boxes: Boxes, cell: Box) -> Ranks:
        return tuple(sorted({rank for rank, box in boxes if contains(box, cell)}))

    edges = zip(*(box for _, box in source + target), strict=True)
    cuts = [sorted({end for edge in axis for end in (edge.start, edge.stop)}) for axis in edges]
    grid = product(*([range(*ends) for ends in pairwise(axis)] for axis in cuts))
    return [(cell, having(source, cell), having(target, cell)) for cell in grid]


def copies(network: Network, holders: Ranks, wanters: Ranks) -> Iterator[Message]:
    """Where every holder has the same values."""
    pieces = len(set(wanters) - set(holders))
    for piece in range(pieces):
        yield from (Message(*hop, piece, pieces) for hop in network.spread(holders, wanters, piece))


def sums(network: Network, holders: Ranks, wanters: Ranks) -> Iterator[Message]:
    """Each wanter sums one piece, up the tree that would spread it, and then spreads the total.

    So all get the very same bits, and a link between regions carries the bucket once each way.
    """
    for piece, root in enumerate(wanters):
        for turn, source, target in network.spread([root], holders, piece):
            yield Message(-turn, target, source, piece, len(wanters))
        yield from (Message(*hop, piece, len(wanters)) for hop in network.spread([root], wanters, piece))
