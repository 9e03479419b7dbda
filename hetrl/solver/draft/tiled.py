"""What some GPUs of one class can do on their own, read off the replicas that the builder would make."""

import math
from functools import cache
from typing import NamedTuple

from hetrl.cost.block import Holdings
from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.cost.topology import Site
from hetrl.cost.work import Work
from hetrl.solver.fitting import Brief, coarse
from hetrl.solver.ideal import ideal_speed
from hetrl.solver.savings import Savings
from hetrl.solver.space import Space

# Past this many GPUs, 24 or the next lower power of two stands for them all.
_FEW_GPUS = 16


class Line(NamedTuple):
    """Sequences done by a deadline: `rate * deadline - lost`."""

    rate: float
    lost: float


class Tiles(NamedTuple):
    line: Line
    local_sync: float  # seconds to sync a copy of the weights inside its nodes


class Tiled:
    def __init__(self, space: Space) -> None:
        self.space = space
        self.kind_of = space.builder.classes.kind_of
        self.tiles = cache(self._tiles)
        self._measure = cache(self._measured)

    def horizon(self, work: Work) -> float:
        """About how long a task takes, which is all that tuning needs."""
        speed = sum(ideal_speed(work, c.site) * c.size for c in self.space.classes)
        return 1.5 * work.sequences / speed

    def _tiles(self, work: Work, gpu_class: int, gpus: int, on_cpu: bool) -> Tiles:
        like = gpus if gpus <= _FEW_GPUS else 24 if 24 <= gpus < 32 else 1 << gpus.bit_length() - 1
        (rate, lost), local_sync = self._measure(work, self.kind_of[gpu_class], like, on_cpu)
        return Tiles(Line(rate * gpus / like, lost * gpus / like), local_sync)

    def _measured(self, work: Work, kind: int, gpus: int, on_cpu: bool) -> Tiles:
        site = self.space.classes[kind].site
        load = coarse(ideal_speed(work, site) * self.horizon(work))
        brief = Brief(work, SAFE_MEMORY_SHARE, Savings(on_cpu))
        rate = lost = weights = copies = 0.0
        for excess, block in self.space.builder.tiler.tile(brief, (kind, 0, gpus), load):
            if not excess:
                low = work.updates * math.ceil(load * block.gpus.shape[1] / work.updates)
                first, last = block.seconds(low), block.seconds(3 * low)
                slope = max(last - first, 1e-3 * first) / (2 * low)
                # Shares are whole, so the last replica to end is about half a sequence an update late.
                fixed = first - slope * (low - work.updates / 2)
                rate, lost = rate + block.count / slope, lost + block.count * fixed / slope
                if work.kind == "train":
                    weights = max(weights, float(Holdings(*block.holdings).weights.max()))
                    copies = max(copies, float(block.copies[1].max()))
        return Tiles(Line(rate, lost), local_sync_seconds(weights, copies, site))


def local_sync_seconds(gpu_bytes: float, copies: float, site: Site) -> float:
    return gpu_bytes * (2 - 2 / max(1.0, copies)) / site.bus_rate
