"""Pipelines that run through several classes, which send activations between them in place of gradients."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from hetrl.cost.topology import Ints
from hetrl.cost.work import Work
from hetrl.solver.candidate import Chain, Extent
from hetrl.solver.classes import Classes
from hetrl.solver.degrees import legal_widths
from hetrl.solver.fitting import Brief, Fitted, Fitter
from hetrl.solver.grid import arrange
from hetrl.solver.ideal import ideal_speed

# With fewer layers than this to a stage, they cannot be balanced well, and wider stages are tried.
_FEW_LAYERS = 4


class Chainer:
    def __init__(self, classes: Classes, fitter: Fitter) -> None:
        self.classes, self.fitter = classes, fitter
        self.chain = lru_cache(4 * fitter.topology.cache_size)(self._chain)

    def teams(self, work: Work, extents: Sequence[Extent], number: int) -> list[list[Extent]]:
        """Open the ring of classes at its slowest hop, and cut it into runs of about equal speed."""
        by_index = {extent[0]: extent for extent in extents}
        ring = self.classes.in_ring_order(by_index)
        sites, routes = [self.classes.all[index].site for index in ring], self.fitter.topology.routes
        first = min(range(len(ring)), key=lambda i: routes[sites[i - 1].region][sites[i].region].rate)
        path = [by_index[index] for index in ring[first:] + ring[:first]]
        speeds = [count * ideal_speed(work, self.classes.all[index].site) for index, _, count in path]
        teams: list[list[Extent]] = [[] for _ in range(number)]
        for extent, speed, so_far in zip(path, speeds, accumulate(speeds), strict=True):
            teams[int(number * (so_far - speed / 2) / sum(speeds))].append(extent)
        return [team for team in teams if team]

    def _chain(self, brief: Brief, chain: Chain, extents: tuple[Extent, ...], load: float) -> Fitted:
        """For `load` sequences in all. What `chain` leaves open is tried from shallow pipelines to deep."""
        layers, widths = brief.work.model.layers, {index: width for index, width, _ in chain.members}
        most = max(1, min(int(load), self._copies_that_fit(brief, extents)))
        found: list[tuple[float, float, Fitted]] = []
        for default_width in (1,) if widths and all(widths.values()) else (1, 2, 4, 8):
            slots = [
                self._slots(brief.work, extent, widths.get(extent[0]) or default_width) for extent in extents
            ]
            for replicas in _replica_counts(slots, chain.replicas, most, layers):
                fitted = self._fit(brief, slots, replicas, chain.across, load / replicas)
                shape = fitted.block.shape
                found.append((fitted.excess, fitted.block.seconds(math.ceil(load / replicas)), fitted))
                if not (fitted.excess or shape.recompute or shape.sharding == "full"):
                    break  # depth only saves memory, and this has enough
            if not fitted.excess and (len(shape.widths) * _FEW_LAYERS <= layers or default_width > 1):
                break
        return min(found, key=lambda option: option[:2])[2]

    def _copies_that_fit(self, brief: Brief, extents: Sequence[Extent]) -> int:
        """Of the weights, and in training their gradients."""
        work = brief.work
        if brief.savings.weights_on_cpu:
            return 1
        memory = sum(count * self.classes.all[index].site.device.memory for index, _, count in extents)
        size = (2 if work.kind == "train" else 1) * work.value_bytes * work.model.parameters
        return int(brief.room * memory / size)

    def _slots(self, work: Work, extent: Extent, width: int) -> Ints:
        """As wide as is asked for, or as the model and the nodes allow."""
        index, start, count = extent
        options = (
            self.classes.all[index].slots(start, count, w) for w in reversed(legal_widths(work, width))
        )
        return next(slots for slots in options if len(slots))

    def _fit(self, brief: Brief, slots: Sequence[Ints], replicas: int, across: bool, load: float) -> Fitted:
        used = [rows for rows in slots if len(rows) >= replicas]
        widths = tuple(rows.shape[1] for rows in used for _ in range(len(rows) // replicas))[
            : brief.work.model.layers
        ]
        gpus = np.hstack([arrange(rows, replicas, across) for rows in used])[:, : sum(widths)]
        return self.fitter.fit(brief, self.fitter.grid(gpus, widths), load)


def _replica_counts(slots: Sequence[Ints], given: int, most: int, layers: int) -> Iterator[int]:
    if given:
        yield min(given, most, max(map(len, slots)))
        return
    replicas = min(map(len, slots))
    while replicas > most:
        replicas //= 2
    yield replicas
    while replicas > 1 and sum(len(rows) // replicas for rows in slots) < layers:
        replicas //= 2
        yield replicas
