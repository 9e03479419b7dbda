"""From a task's counts of GPUs to its layout, with layers and shares balanced."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np

from hetrl.cost.block import Block
from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.cost.layout import Layout
from hetrl.cost.topology import Ints, Topology
from hetrl.cost.work import Work
from hetrl.solver.candidate import Chain, Degrees, Extent, Member, Style
from hetrl.solver.chains import Chainer
from hetrl.solver.classes import Classes
from hetrl.solver.degrees import degrees_for, nearest_degrees
from hetrl.solver.fitting import Brief, Fitted, Fitter, coarse
from hetrl.solver.grid import arrange, like_rows
from hetrl.solver.ideal import ideal_speed
from hetrl.solver.savings import Savings, last_resorts
from hetrl.solver.shares import balanced_shares
from hetrl.solver.tiles import Tiler

# Chains are tried unasked once the gradient sync takes this share of a task.
_SYNC_BOUND = 0.12

_Loads = Mapping[int, float]
"""Roughly the sequences that one GPU of each class will get."""


class Builder:
    """Everything here is cached, and depends on its arguments alone."""

    def __init__(self, topology: Topology) -> None:
        self.topology, self.classes, self.fitter = topology, Classes(topology), Fitter(topology)
        self.tiler, self.chainer = Tiler(self.classes, self.fitter), Chainer(self.classes, self.fitter)
        self.layout = lru_cache(topology.cache_size)(self._layout)

    def _layout(
        self, work: Work, extents: tuple[Extent, ...], style: Style, desperate: bool
    ) -> Layout | None:
        """None if the style is regular, and the number of GPUs allows no degrees.

        With `desperate`, a task that does not fit as its style says goes on to the last resorts.
        """
        speeds = {index: ideal_speed(work, self.classes.all[index].site) for index, _, _ in extents}
        seconds = work.sequences / sum(speeds[index] * count for index, _, count in extents)
        loads = {index: coarse(speed * seconds) for index, speed in speeds.items()}
        options: list[tuple[float, Layout]] = []
        for savings in (
            Savings(style.optimizer_on_cpu, style.weights_on_cpu),
            *(last_resorts(work) if desperate else ()),
        ):
            brief = Brief(work, style.room, savings)
            # A task has one degree of sequence parallelism, so its stages must all be as wide.
            if style.regular or savings.split_sequences:
                options += self._regular(brief, extents, style.degrees, loads)
            else:
                options += self._free(brief, extents, style.chains, loads)
            if not options:
                return None
            if min(excess for excess, _ in options) <= SAFE_MEMORY_SHARE:
                break
        return min(options, key=lambda option: (option[0], option[1].seconds))[1]

    def _free(
        self, brief: Brief, extents: Sequence[Extent], chains: Sequence[Chain], loads: _Loads
    ) -> Iterator[tuple[float, Layout]]:
        """Each class on its own; and where that does not fit or waits on gradients, classes in teams."""
        loose = {extent[0]: extent for extent in extents}
        chained: list[Fitted] = []
        for chain in chains:
            if team := [_take(loose, member) for member in chain.members if member.gpu_class in loose]:
                chained += self._team(brief, team, loads, chain)
        tiles = {extent: self._team(brief, [extent], loads) for extent in loose.values()}
        tiled = [fitted for found in tiles.values() for fitted in found]
        excess, layout = self._balanced(brief.work, chained + tiled)
        yield excess, layout
        if brief.work.kind != "train" and not excess and (pooled := self._pooled(brief, tiles, loads)):
            yield self._balanced(brief.work, chained + tiled + pooled)
        if len(loose) > 1 and _needs_chains(excess, layout):
            for number in (1, 2) if len(loose) > 2 and not chained else (1,):
                teams = self.chainer.teams(brief.work, list(loose.values()), number)
                yield self._balanced(
                    brief.work, chained + [f for t in teams for f in self._team(brief, t, loads)]
                )

    def _pooled(self, brief: Brief, tiles: Mapping[Extent, list[Fitted]], loads: _Loads) -> list[Fitted]:
        """Classes that are too small for the model alone may hold it together with others of their region."""
        regions: dict[int, list[Extent]] = {}
        for extent, found in tiles.items():
            if all(excess for excess, _ in found):
                regions.setdefault(self.classes.all[extent[0]].site.region, []).append(extent)
        return [
            fitted for team in regions.values() if len(team) > 1 for fitted in self._team(brief, team, loads)
        ]

    def _team(
        self, brief: Brief, team: Sequence[Extent], loads: _Loads, chain: Chain | None = None
    ) -> list[Fitted]:
        if len(team) == 1 and not chain:
            return self.tiler.tile(brief, team[0], loads[team[0][0]])
        load = min(brief.work.sequences, coarse(sum(loads[index] * count for index, _, count in team)))
        return [self.chainer.chain(brief, chain or Chain(), tuple(team), load)]

    def _balanced(self, work: Work, fitted: Sequence[Fitted]) -> tuple[float, Layout]:
        """Of the blocks that fit best, those that help. The GPUs of the others are left idle."""
        least = min(excess for excess, _ in fitted)
        blocks = _at_most([block for excess, block in fitted if excess == least], work.sequences)
        ring = self.classes.ring(frozenset(block.regions[0] for block in blocks))
        blocks.sort(key=lambda block: ring[block.regions[0]])
        return least, Layout(self.topology, work, balanced_shares(blocks, work.sequences, may_drop=True))

    def _regular(
        self, brief: Brief, extents: Sequence[Extent], wish: Degrees | None, loads: _Loads
    ) -> Iterator[tuple[float, Layout]]:
        """One tensor and pipeline degree on all of the GPUs: those of `wish`, or else likely ones."""
        ranges = {
            index: self.classes.all[index].gpus[start : start + count] for index, start, count in extents
        }
        gpus = np.concatenate([ranges[index] for index in self.classes.in_ring_order(ranges)])
        if not (legal := degrees_for(brief.work, len(gpus))):
            return
        if wish:
            yield self._with_degrees(brief, gpus, nearest_degrees(legal, wish))
            return
        wishes = [self.tiler.best_degrees(brief, i, self.classes.all[i].size, loads[i]) for i in ranges]
        deepest = max(wishes, key=lambda degrees: (degrees.width * degrees.depth, degrees.depth))
        yield (first := self._with_degrees(brief, gpus, nearest_degrees(legal, deepest)))
        if _needs_chains(*first):
            replicas = max(1, min(map(len, ranges.values())) // 2)
            through_all = Degrees(1, len(gpus) // replicas, across=True)
            yield self._with_degrees(brief, gpus, nearest_degrees(legal, through_all))

    def _with_degrees(self, brief: Brief, gpus: Ints, degrees: Degrees) -> tuple[float, Layout]:
        work, (width, depth, across) = brief.work, degrees
        replicas = arrange(gpus.reshape(-1, width), len(gpus) // (width * depth), across)
        grids = [
            self.fitter.grid(replicas[rows], (width,) * depth) for rows in like_rows(self.topology, replicas)
        ]
        fitted = [self.fitter.fit(brief, grid, work.sequences / len(replicas)) for grid in grids]
        shares = balanced_shares([block for _, block in fitted], work.sequences, may_drop=False)
        return max(excess for excess, _ in fitted), Layout(self.topology, work, shares)


def _take(loose: dict[int, Extent], member: Member) -> Extent:
    index, start, count = loose.pop(member.gpu_class)
    if 0 < member.gpus < count:
        loose[index] = index, start + member.gpus, count - member.gpus
    return index, start, min(count, member.gpus or count)


def _needs_chains(excess: float, layout: Layout) -> bool:
    return bool(excess) or layout.compute_seconds < (1 - _SYNC_BOUND) * layout.seconds


def _at_most(blocks: list[Block], replicas: int) -> list[Block]:
    """The quickest blocks that have no more replicas than there are sequences to give them."""
    if sum(block.count for block in blocks) <= replicas:
        return blocks
    kept = []
    for block in sorted(blocks, key=lambda block: block.seconds(1)):
        if block.count <= replicas:
            kept.append(block)
            replicas -= block.count
    return kept
