"""The replicas that suit one class of GPUs best."""

import math
from functools import lru_cache

import numpy as np

from hetrl.cost.work import Work
from hetrl.solver.candidate import Degrees, Extent
from hetrl.solver.classes import Classes
from hetrl.solver.degrees import legal_widths
from hetrl.solver.fitting import Brief, Fitted, Fitter, coarse
from hetrl.solver.grid import Grid, arrange
from hetrl.solver.ideal import pipeline_floor
from hetrl.solver.tuning import settings

_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_FEW_GPUS = 32
# No replica reaches its floor, so one whose floor is over this share of the best time is hardly ever better.
_WORTH_TUNING = 0.97


class Tiler:
    """A `load` is the sequences that each GPU is expected to get."""

    def __init__(self, classes: Classes, fitter: Fitter) -> None:
        self.classes, self.fitter = classes, fitter
        self.tile = lru_cache(4 * fitter.topology.cache_size)(self._tile)
        self._degrees = lru_cache(16384)(self._best_degrees)
        self._grids = lru_cache(8 * fitter.topology.cache_size)(self._grid)

    def best_degrees(self, brief: Brief, index: int, count: int, load: float) -> Degrees:
        return self._degrees(brief, self.classes.kind_of[index], count, load)

    def _tile(self, brief: Brief, extent: Extent, load: float) -> list[Fitted]:
        """The best replicas for a range of a class, then smaller ones on what they leave at its end."""
        index, start, count = extent
        # Past a few nodes the exact count hardly bears on the best degrees, so many counts share them.
        like = count if count <= _FEW_GPUS else min(count, round(coarse(count / 1.4)))
        width, depth, _ = self.best_degrees(brief, index, like, load)
        if len(self.classes.all[index].slots(start, count, width)) < depth:
            # The range straddles nodes in a way that leaves too few stages of this width.
            width, depth = 1, min(width * depth, brief.work.model.layers)
        grid = self._grids(extent, width, depth, _most_replicas(brief.work, count, load))
        fitted = [self.fitter.fit(brief, grid, load * width * depth)]
        end = int(np.searchsorted(self.classes.all[index].gpus, grid.gpus[-1, -1])) + 1
        if 0 < start + count - end < width * depth:
            fitted += self.tile(brief, (index, end, start + count - end), load)
        return fitted

    def _grid(self, extent: Extent, width: int, depth: int, most: int) -> Grid:
        slots = self.classes.all[extent[0]].slots(*extent[1:], width)
        replicas = min(len(slots) // depth, most)
        return self.fitter.grid(arrange(slots[: replicas * depth], replicas, across=False), (width,) * depth)

    def _best_degrees(self, brief: Brief, index: int, count: int, load: float) -> Degrees:
        """For `count` GPUs of a class, by branch and bound."""
        work, site = brief.work, self.classes.all[index].site
        most, total = _most_replicas(work, count, load), min(work.sequences, load * count)
        options = []
        for width in legal_widths(work, min(count, site.per_node)):
            slots = count // site.per_node * (site.per_node // width) + count % site.per_node // width
            for depth in {*_DEPTHS, slots, slots // 2, slots // 3, work.model.layers}:
                if 0 < depth <= min(slots, work.model.layers):
                    share = math.ceil(total / min(slots // depth, most))
                    options.append((pipeline_floor(work, site, width, depth, share), width, depth, share))
        best = (math.inf, math.inf, 1, 1)
        for floor, width, depth, share in sorted(options):
            if not best[0] and floor >= _WORTH_TUNING * best[1]:
                break
            grid = self._grids((index, 0, count), width, depth, most)
            setting = settings(work, grid, brief.given(grid), [share] * grid.count, brief.room)[0]
            best = min(best, (setting.excess, setting.seconds, width, depth))
        return Degrees(*best[2:])


def _most_replicas(work: Work, count: int, load: float) -> int:
    """A replica needs a sequence. Loads are rough, hence the factor of two."""
    return min(count, work.sequences, math.ceil(2 * load * count))
