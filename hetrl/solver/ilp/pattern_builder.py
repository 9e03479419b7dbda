"""Real layouts from patterns: the replicas that bound a task's time are also the best guess at it."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from operator import le
from typing import NamedTuple

import numpy as np

from hetrl.cost.block import Block
from hetrl.cost.layout import Layout
from hetrl.cost.shape import Shape
from hetrl.cost.topology import Ints, Topology
from hetrl.cost.work import Work
from hetrl.solver.budget import Budget
from hetrl.solver.builder import Builder
from hetrl.solver.candidate import Extent, Style
from hetrl.solver.fitting import coarse
from hetrl.solver.ilp.mixes import Mix
from hetrl.solver.ilp.patterns import Counts, Patterns
from hetrl.solver.shares import balanced_shares
from hetrl.solver.tuning import Given, tune

_MIXES_TRIED = 16
_GREEDY_TRIED = 3
_EXAMPLES_TRIED = 2

_Flags = tuple[int, bool, bool]
"""The choices that all replicas of a task must share."""
_Crews = tuple[tuple[tuple[int, ...], ...], ...]
"""The GPUs of like replicas, by replica and kind."""


class Known(NamedTuple):
    patterns: Patterns
    mixes: Sequence[Mix]  # none on a large cluster


class PatternBuilder(Builder):
    """Where a style leaves the choice open, the quicker of the search's own layout and one of patterns."""

    def __init__(self, topology: Topology, known: Mapping[Work, Known], budget: Budget) -> None:
        super().__init__(topology)
        self._known, self._budget = known, budget
        self._blocks = lru_cache(topology.cache_size)(self._best_blocks)
        self._alternatives = lru_cache(topology.cache_size)(self._from_patterns)

    def _layout(
        self, work: Work, extents: tuple[Extent, ...], style: Style, desperate: bool
    ) -> Layout | None:
        own = super()._layout(work, extents, style, desperate)
        if style.regular or style.chains or style.optimizer_on_cpu or style.weights_on_cpu:
            return own
        fitting = [own] if own and own.fullness <= style.room else []
        found = [*fitting, *self._alternatives(work, extents, style.room)]
        return min(found, key=lambda layout: layout.seconds, default=own)

    def _from_patterns(self, work: Work, extents: tuple[Extent, ...], room: float) -> list[Layout]:
        patterns, mixes = self._known[work]
        # Without mixes nothing tells which pipelines may cross regions, so none does.
        pools: dict[int, list[list[int]]] = {}
        for index, start, count in extents:
            gpu_class = self.classes.all[index]
            pool = pools.setdefault(0 if mixes else gpu_class.site.region, [[] for _ in patterns.kinds.all])
            pool[patterns.kinds.of_class[index]] += gpu_class.gpus[start : start + count].tolist()
        speeds = patterns.kinds.ideal_speeds(work)
        counts = [tuple(map(len, pool)) for pool in pools.values()]
        seconds = work.sequences / float(speeds @ np.sum(counts, axis=0))
        divisions: list[tuple[tuple[Counts, ...], ...]]
        if mixes:
            within = (mix for mix in mixes if all(map(le, mix.counts, counts[0])))
            divisions = [(replicas,) for replicas in islice(_distinct(within), _MIXES_TRIED)]
        else:
            greedy = [
                [patterns.greedy(own, seconds, skip) for own in counts] for skip in range(_GREEDY_TRIED)
            ]
            divisions = list(dict.fromkeys(map(tuple, greedy)))

        layouts = []
        for division in divisions:
            crews = [crew for pair in zip(pools.values(), division, strict=True) for crew in _deal(*pair)]
            if not 0 < sum(map(len, crews)) <= work.sequences:
                continue
            loads = (coarse(seconds * float(speeds @ list(map(len, crew[0])))) for crew in crews)
            options = [self._blocks(work, crew, load, room) for crew, load in zip(crews, loads, strict=True)]
            for flags in sorted(set.intersection(*map(set, options))):
                shares = balanced_shares([blocks[flags] for blocks in options], work.sequences, may_drop=True)
                layouts.append(Layout(self.topology, work, shares))
        return layouts

    def _best_blocks(self, work: Work, crews: _Crews, load: float, room: float) -> dict[_Flags, Block]:
        self._budget.check_time()
        share, tried = min(work.sequences, math.ceil(load)), Counter[_Flags]()
        best: dict[_Flags, Block] = {}
        for variant, pipeline, shape in self._known[work].patterns.examples(tuple(map(len, crews[0]))):
            flags = shape.sequence_parallel, shape.optimizer_on_cpu, shape.weights_on_cpu
            most = len(crews) if shape.sharding == "optimizer" else shape.shard_size
            size = max(n for n in range(1, most + 1) if len(crews) % n == 0)
            if size < variant.group or tried[flags] == _EXAMPLES_TRIED:
                continue
            grid, shape = (
                self.fitter.grid(_rows(crews, sum(pipeline, ())), shape.widths),
                shape._replace(shard_size=size),
            )
            seats = grid.seats(shape.lockstep)
            excess, _, shape = tune(work, shape.widths, seats, _given(shape), share, room)
            if not excess:
                tried[flags] += 1
                block = Block(self.topology, work, shape, grid.gpus, seats)
                best[flags] = min(block, best.get(flags, block), key=lambda block: block.seconds(share))
        return best


def _distinct(mixes: Iterator[Mix]) -> Iterator[tuple[Counts, ...]]:
    seen = set()
    for mix in mixes:
        if mix.replicas not in seen:
            seen.add(mix.replicas)
            yield mix.replicas


def _deal(pool: Sequence[Sequence[int]], replicas: Sequence[Counts]) -> Iterator[_Crews]:
    """The largest first, so that they lie inside nodes."""
    left = [iter(gpus) for gpus in pool]
    for counts, copies in sorted(Counter(replicas).items(), key=lambda item: -sum(item[0])):
        yield tuple(
            tuple(tuple(islice(gpus, n)) for gpus, n in zip(left, counts, strict=True)) for _ in range(copies)
        )


def _rows(crews: _Crews, kinds: tuple[int, ...]) -> Ints:
    return np.array([[crew[kind][kinds[:i].count(kind)] for i, kind in enumerate(kinds)] for crew in crews])


def _given(shape: Shape) -> Given:
    """All but the micro-batch."""
    return Given(**{field: getattr(shape, field) for field in Given._fields})._replace(micro_batch=None)
