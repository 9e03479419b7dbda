"""A trainer's pipelines through several kinds of GPU, in closed form, before any link is charged."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.cost.topology import Site
from hetrl.cost.work import Work
from hetrl.solver.degrees import legal_widths
from hetrl.solver.draft.lanes import Crew
from hetrl.solver.draft.readings import Readings
from hetrl.solver.draft.tiled import local_sync_seconds

# Stages are made as wide as loses no more than each of these shares to tensor parallelism.
_WIDENING_LOSSES = (0.0, 0.08, 0.2, 0.45)
_STAGES_OF_THE_SMALLEST = (1, 2, 3, 4, 6, 8, 12, 16)
# Whole layers and the pipeline's fill take at least about this share, times its stages over its layers.
_DEPTH_LOSS = 0.2
_RECOMPUTING_SPEED = 0.78
_MOST_HEADROOM = 4


class Cut(NamedTuple):
    replicas: int
    widths: tuple[int, ...]  # by class
    recompute: bool


class Stages(NamedTuple):
    """Times are a micro-batch's, or an update's. Each tuple has an entry for each class of a crew."""

    replicas: int
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    layers: tuple[int, ...]
    through: float
    period: float
    headroom: int  # micro-batches could be this many times as large
    fixed_share: float  # of their time, what would then not grow
    updating: float
    local_sync: float


class Stager(Readings):
    def __init__(self, work: Work, sites: Sequence[Site], on_cpu: bool) -> None:
        super().__init__(work, sites, on_cpu)
        self.cuts, self.divide = lru_cache(maxsize=4096)(self._cuts), lru_cache(maxsize=8192)(self._divide)
        self._offers, self._run = cache(self._widenings), cache(self._run_of_stages)

    def _cuts(self, crew: Crew) -> list[tuple[float, Cut]]:
        """Each with the sequences a second that it could at best reach, the highest first."""
        layers, counts, found = self.work.model.layers, [gpus for _, gpus in crew], []
        most = min(*counts, max(1, self.work.sequences // self.work.updates))
        for replicas in {math.gcd(most, *counts), *[most // n for n in _STAGES_OF_THE_SMALLEST if n <= most]}:
            for offers in dict.fromkeys(
                zip(*[self._offers(kind, n // replicas) for kind, n in crew], strict=True)
            ):
                widths, depths, speeds = zip(*offers, strict=True)
                if (depth := sum(depths)) <= layers:
                    hope = replicas * sum(speeds) * (1 - _DEPTH_LOSS * depth / layers)
                    found.append((hope, Cut(replicas, widths, False)))
                    found.append((_RECOMPUTING_SPEED * hope, Cut(replicas, widths, True)))
        return sorted(found, reverse=True)

    def _widenings(self, kind: int, gpus: int) -> list[tuple[int, int, float]]:
        """For each loss, the width of the stages that `gpus` make, their number, and their speed in all."""
        per_node, offers = self.sites[kind].per_node, []
        for width in legal_widths(self.work, min(gpus, per_node)):
            if gpus % width == per_node % width == 0:
                layer, head = self.seconds(kind, width, False)
                speed = gpus // width * self.micro_batch / (self.work.model.layers * layer + head)
                offers.append((width, gpus // width, speed))
        return [
            max(offer for offer in offers if offer[2] >= (1 - loss) * offers[0][2])
            for loss in _WIDENING_LOSSES
        ]

    def _run_of_stages(
        self, kind: int, width: int, recompute: bool, replicas: int, to_go: int, count: int, first: bool
    ) -> tuple[list[int], list[tuple[float, float, float, float]]]:
        """The most layers that each can hold. Then its free bytes and a layer's, and what of each grows."""
        device, size = self.sites[kind].device, self.bytes(width, recompute, replicas)
        room, stages = SAFE_MEMORY_SHARE * device.memory - device.reserve, []
        for left in range(to_go, to_go - count, -1):
            base = size.last if left == 1 else size.first if first and left == to_go else size.middle
            in_flight = left * size.in_flight
            stages.append(
                (room - base, size.layer + in_flight, size.middle + (left == 1) * size.logits, in_flight)
            )
        return [int(free / layer) for free, layer, _, _ in stages], stages

    def _divide(self, crew: Crew, cut: Cut) -> Stages | None:
        """Whole layers, so that the slowest stage is as quick as memory allows; None if they do not fit."""
        work, (replicas, widths, recompute) = self.work, cut
        depths = tuple([gpus // replicas // width for (_, gpus), width in zip(crew, widths, strict=True)])
        to_go = sum(depths)
        seconds: list[float] = []
        caps: list[int] = []
        sizes: list[tuple[float, float, float, float]] = []
        for (kind, _), width, count in zip(crew, widths, depths, strict=True):
            own_caps, own_sizes = self._run(kind, width, recompute, replicas, to_go, count, not caps)
            layer, head = self.seconds(kind, width, recompute)
            seconds, caps, sizes, to_go = (
                seconds + [layer] * count,
                caps + own_caps,
                sizes + own_sizes,
                to_go - count,
            )
        if sum(caps) < work.model.layers or min(caps) < 1:
            return None
        layers, times = _balanced(work.model.layers, seconds, head, caps)
        spare = [
            (free - n * each) / (n * held + base)
            for (free, each, base, held), n in zip(sizes, layers, strict=True)
        ]

        by_class, start, updating, local_sync = [], 0, 0.0, 0.0
        for (kind, _), width, count in zip(crew, widths, depths, strict=True):
            by_class.append(sum(layers[start : start + count]))
            site, parameters, start = (
                self.sites[kind],
                by_class[-1] / count / width * work.layer_parameters,
                start + count,
            )
            updating = max(updating, parameters / replicas * self.update_seconds[kind])
            copies = min(replicas, site.per_node / count / width)
            local_sync = max(local_sync, local_sync_seconds(parameters * work.value_bytes, copies, site))
        headroom = min(_MOST_HEADROOM, 1 + int(min(spare)))
        fixed_share = min([self.fixed_shares[kind] for kind, _ in crew])
        return Stages(
            replicas,
            widths,
            depths,
            tuple(by_class),
            sum(times),
            max(times),
            headroom,
            fixed_share,
            updating,
            local_sync,
        )


def _balanced(
    total: int, seconds: list[float], head: float, caps: list[int]
) -> tuple[list[int], list[float]]:
    """Each stage's layers and time. From a fluid division, each layer left goes where it ends soonest."""
    period = (total + head / seconds[-1]) / sum([1 / each for each in seconds])
    layers = [min(cap, int(period / each)) or 1 for cap, each in zip(caps, seconds, strict=True)]
    layers[-1] = max(1, min(caps[-1], int((period - head) / seconds[-1])))
    times = [n * each for n, each in zip(layers, seconds, strict=True)]
    times[-1] += head
    ends = [
        t + each if n < cap else math.inf
        for t, each, n, cap in zip(times, seconds, layers, caps, strict=True)
    ]
    for _ in range(total - sum(layers)):
        stage = ends.index(min(ends))
        layers[stage], times[stage] = layers[stage] + 1, ends[stage]
        ends[stage] = ends[stage] + seconds[stage] if layers[stage] < caps[stage] else math.inf
    for _ in range(sum(layers) - total):  # slow stages were given the one layer that each must have
        stage = max(range(len(layers)), key=lambda stage: (layers[stage] > 1, times[stage]))
        layers[stage], times[stage] = layers[stage] - 1, times[stage] - seconds[stage]
    return layers, times
