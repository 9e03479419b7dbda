"""One task on all GPUs of a pool with even shares and layers, as it is set up without a planner."""

import math
import sys
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import chain, permutations, product, starmap
from typing import NamedTuple

import numpy as np

from hetrl.cost.block import Block
from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.cost.evaluator import Score
from hetrl.cost.layout import Layout
from hetrl.cost.topology import Ints
from hetrl.cost.work import Work
from hetrl.solver.budget import Budget
from hetrl.solver.builder import Builder
from hetrl.solver.candidate import Degrees
from hetrl.solver.degrees import degrees_for
from hetrl.solver.grid import arrange
from hetrl.solver.ideal import ideal
from hetrl.solver.layers import even_layers
from hetrl.solver.savings import Savings, last_resorts, ordinary_savings
from hetrl.solver.shares import even_shares
from hetrl.solver.tuning import ROOMS, Given, settings

# The best pipelines over unlike GPUs are also tried with their stages in other orders: as many as
# have this many GPUs between them.
_REORDERED_GPUS = 128
# Runners-up may spare an offload or a weight move. As many are kept as have this many GPUs between them.
_KEPT_GPUS, _LEAST_KEPT = 8192, 4


class Pool(NamedTuple):
    """A range of the GPUs of some classes."""

    classes: tuple[int, ...]
    start: int
    size: int


class Setup(NamedTuple):
    degrees: Degrees
    savings: Savings
    order: tuple[int, ...] = ()  # of the pool's classes, where it is not the pool's own


class Option(NamedTuple):
    excess: float
    seconds: float
    layout: Layout


class EvenLayouts:
    def __init__(self, builder: Builder, budget: Budget) -> None:
        self.topology, self.builder, self.budget = builder.topology, builder, budget
        self.options = lru_cache(self.topology.cache_size)(self._options)
        self.best_setups = cache(self._best_setups)

    def option(self, work: Work, pool: Pool, setup: Setup, room: float = ROOMS[0]) -> Option:
        return self.options(work, pool, setup, room)[0]

    def by_room(self, work: Work, pool: Pool, slack: float) -> Iterator[list[Option]]:
        """For each of `ROOMS`, the options of the setups within `slack` seconds of the best."""
        setups = self.best_setups(work, pool, slack)
        limit = 0.0, next(iter(setups.values()))[1] + slack
        found = {setup: self.options(work, pool, setup, ROOMS[0]) for setup in setups}
        for room in ROOMS:
            # Less room only costs time, and more is of use only while nothing fits.
            for setup, (best, *_) in found.items():
                if slack == math.inf or (room < ROOMS[0] and best[:2] <= limit):
                    found[setup] = self.options(work, pool, setup, room)
            yield list(chain.from_iterable(found.values()))

    def _best_setups(self, work: Work, pool: Pool, slack: float) -> dict[Setup, Score]:
        """Those within `slack` seconds of the best, in order, each with its excess and seconds."""
        scores = self._branch_and_bound(work, pool, ordinary_savings(work), slack)
        if slack == math.inf or all(excess > SAFE_MEMORY_SHARE for excess, _ in scores.values()):
            scores |= self._branch_and_bound(work, pool, last_resorts(work), slack)
        if len(pool.classes) > 1 and pool.size == len(self.topology.names):
            mixed = sorted(
                (s for s in scores if self._mixes_classes(pool, s.degrees)), key=scores.__getitem__
            )
            for setup, order in product(mixed[: max(2, _REORDERED_GPUS // pool.size)], self._orders(pool)):
                reordered = setup._replace(order=order)
                scores[reordered] = self.option(work, pool, reordered)[:2]
        ranked = sorted(scores, key=scores.__getitem__)
        limit = (scores[ranked[0]][0], scores[ranked[0]][1] + slack) if ranked else None
        return {
            setup: scores[setup]
            for setup in ranked[: _most_kept(pool, slack)]
            if limit and scores[setup] <= limit
        }

    def _branch_and_bound(
        self, work: Work, pool: Pool, savings: Sequence[Savings], slack: float
    ) -> dict[Setup, Score]:
        sites = {self.topology.sites[site] for site in self.topology.site_of[self._gpus(pool)].tolist()}

        def floor(setup: Setup) -> float:
            width, depth, _ = setup.degrees
            share = work.sequences // (pool.size // (width * depth))
            fill = 0 if work.kind == "rollout" or len(sites) > 1 else (depth - 1) * work.updates
            if setup.savings.split_sequences:
                slowest_layer = max(ideal(work, site, 1).layer for site in sites) / width
            else:
                slowest_layer = max(ideal(work, site, width).layer for site in sites)
            return (share + fill) * (work.model.layers // depth) * slowest_layer

        scores = {}
        limit, most = (math.inf, math.inf), _most_kept(pool, slack)
        for setup in sorted(starmap(Setup, product(degrees_for(work, pool.size), savings)), key=floor):
            if (0.0, floor(setup)) > limit:
                break
            if slack == math.inf or self._may_help(work, pool, setup):
                excess, seconds = scores[setup] = self.option(work, pool, setup)[:2]
                limit = min(limit, (excess, seconds + slack), *sorted(scores.values())[most - 1 : most])
        return scores

    def _may_help(self, work: Work, pool: Pool, setup: Setup) -> bool:
        """Savings cost time, so they help only where memory is short."""
        if setup.savings == Savings():
            return True
        if setup.savings.split_sequences and setup.degrees.width == 1:
            return False
        excess, _, layout = self.option(work, pool, setup._replace(savings=Savings()))
        return bool(excess) or any(b.shape.recompute or b.shape.sharding == "full" for b in layout.blocks)

    def _mixes_classes(self, pool: Pool, degrees: Degrees) -> bool:
        size = degrees.width * degrees.depth
        return degrees.across or any(self.builder.classes.all[index].size % size for index in pool.classes)

    def _orders(self, pool: Pool) -> list[tuple[int, ...]]:
        """Other orders of the classes along a pipeline: all of a few, or else the spec's and reversals."""
        written = tuple(sorted(pool.classes, key=lambda index: self.builder.classes.all[index].gpus[0]))
        some = (
            permutations(pool.classes) if len(written) <= 3 else (pool.classes[::-1], written, written[::-1])
        )
        return [order for order in dict.fromkeys(some) if order != pool.classes]

    def _gpus(self, pool: Pool, order: tuple[int, ...] = ()) -> Ints:
        gpus = np.concatenate([self.builder.classes.all[index].gpus for index in order or pool.classes])
        return gpus[pool.start : pool.start + pool.size]

    def _options(self, work: Work, pool: Pool, setup: Setup, room: float) -> list[Option]:
        """The best sharding, then others. Whole weights are kept, since they may spare a weight move."""
        self.budget.check_time()
        width, depth, across = setup.degrees
        replicas = pool.size // (width * depth)
        gpus = arrange(self._gpus(pool, setup.order).reshape(-1, width), replicas, across)
        grid = self.builder.fitter.grid(gpus, (width,) * depth)
        given = Given(even_layers(work.model.layers, depth)).saving(setup.savings, width)
        shares = [math.ceil(work.sequences / replicas)] * replicas
        found: list[Option] = []
        for excess, floor, parts in settings(work, grid, given, shares, room):
            beaten = any(option[:2] <= (excess, floor) for option in found)
            if beaten and (excess or parts[0][1].sharding == "full"):
                continue
            blocks = [Block(self.topology, work, shape, gpus[part.rows], part.seats) for part, shape in parts]
            layout = Layout(self.topology, work, even_shares(blocks, work.sequences))
            found.append(Option(excess, layout.seconds, layout))
        return sorted(found, key=lambda option: option[:2])


def _most_kept(pool: Pool, slack: float) -> int:
    """All, while nothing fits."""
    return sys.maxsize if slack == math.inf else max(_LEAST_KEPT, _KEPT_GPUS // pool.size)
