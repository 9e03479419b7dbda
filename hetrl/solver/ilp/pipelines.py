"""Every small replica, as the kinds of GPU in each stage, and the best division of layers among them."""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from hetrl.cost.shape import Shape
from hetrl.cost.topology import Floats, Ints
from hetrl.cost.work import Work
from hetrl.solver.degrees import legal_widths
from hetrl.solver.ilp.kinds import Crew, Kinds
from hetrl.solver.ilp.pareto import unbeaten

# How many pipelines are costed one by one: if that is all that there are, and otherwise.
_ALL_PIPELINES = 4000
_SOME_PIPELINES = 400

Pipeline = tuple[Crew, ...]


def gpu_counts(pipeline: Pipeline, kinds: int) -> tuple[int, ...]:
    return tuple(sum(crew.count(kind) for crew in pipeline) for kind in range(kinds))


def small_pipelines(work: Work, kinds: Kinds) -> tuple[list[Pipeline], int]:
    """All of up to some number of GPUs, and that number."""
    sizes = kinds.sizes
    by_size: list[list[Pipeline]] = [[()]]
    enough = 1
    for size in range(1, sum(sizes) + 1):
        longer = (
            (*pipeline, crew)
            for width in legal_widths(work, size)
            for crew in combinations_with_replacement(range(len(sizes)), width)
            for pipeline in by_size[size - width]
            if len(pipeline) < work.model.layers
        )
        by_size.append([p for p in longer if all(map(int.__le__, gpu_counts(p, len(sizes)), sizes))])
        count = sum(map(len, by_size))
        enough = size if count <= _SOME_PIPELINES else enough
        if count > _ALL_PIPELINES:
            del by_size[enough + 1 :]
            break
    pipelines = [pipeline for found in by_size[1:] for pipeline in found]
    return pipelines if work.kind == "train" else _best_orders(pipelines, kinds), len(by_size) - 1


def _best_orders(pipelines: Sequence[Pipeline], kinds: Kinds) -> list[Pipeline]:
    """Outside training, the order of the middle stages bears only on the hops."""

    def hops(pipeline: Pipeline) -> Floats:
        rates, latencies = np.array(list(map(kinds.hop, pipeline[:-1], pipeline[1:]))).T
        return np.array([-rates.min(), math.fsum(1 / rates), math.fsum(latencies)])

    alike: dict[Pipeline, list[Pipeline]] = {}
    for pipeline in pipelines:
        key = pipeline if len(pipeline) < 4 else (pipeline[0], *sorted(pipeline[1:-1]), pipeline[-1])
        alike.setdefault(key, []).append(pipeline)
    return [pipeline for orders in alike.values() for pipeline in unbeaten(orders, hops)]


class Stages(NamedTuple):
    """A row for each stage of a pipeline, and a column for each way to run it."""

    layer: Floats
    fixed: Floats  # with the head, in the last
    most: Floats  # layers that it has room for

    def columns(self, index: Ints) -> "Stages":
        return Stages(*(table.take(index, axis=1) for table in self))

    def fit(self, layers: int) -> Ints:
        return np.flatnonzero((self.most >= 1).all(axis=0) & (self.most.sum(axis=0) >= layers))

    def least_period(self, layers: int) -> Floats:
        """The slowest stage under the best division, in columns that fit.

        After a layer each, the rest go wherever they end soonest.
        """
        period: Floats = (self.fixed + self.layer).max(axis=0)
        if not (rest := layers - len(self.layer)) or not period.size:
            return period
        counts = np.arange(2, min(rest + 1, self.most.max()) + 1)
        ends = self.fixed.T[..., None] + self.layer.T[..., None] * counts
        ends[counts > self.most.T[..., None]] = np.inf
        return np.maximum(period, np.partition(ends.reshape(len(period), -1), rest - 1)[:, rest - 1])

    def division(self, layers: int, column: int) -> tuple[int, ...]:
        layer, fixed, most = (table[:, column] for table in self)
        counts = np.ones(len(layer), dtype=int)
        for _ in range(layers - len(layer)):
            counts[np.where(counts < most, fixed + (counts + 1) * layer, np.inf).argmin()] += 1
        return tuple(counts.tolist())

    def least_trip(self, layers: int, period: Floats) -> Floats:
        """All stages together, if none takes over `period`: the quickest take as many layers as they can."""
        order = self.layer.argsort(axis=0)
        room = np.minimum(self.most, np.floor((period - self.fixed) / self.layer + 1e-9)) - 1
        room, layer = (np.take_along_axis(table, order, axis=0) for table in (room, self.layer))
        taken = np.clip(layers - len(layer) - (room.cumsum(axis=0) - room), 0, room)
        trip: Floats = (self.fixed + (1 + taken) * layer).sum(axis=0)
        return trip

    def trip(self, layers: int) -> tuple[Floats, Floats]:
        """`whole` and `give`: all stages together take at least `whole - give * period`.

        A stage falls short of the period only by layers that it leaves to the others.
        """
        slowest = self.layer.max(axis=0)
        whole = slowest * (layers + (self.fixed / self.layer).sum(axis=0))
        return whole, (slowest / self.layer - 1).sum(axis=0)


class Variant(NamedTuple):
    """Choices that bear on a replica's cost. Its shard group has from `group` to `shard_size` replicas."""

    choices: Shape
    group: int = 1
    far: bool = False  # its shards, or in rollout its stages, lie in several regions


class Lines(NamedTuple):
    """However a pipeline runs, some line has `least <= share` and `fixed + slope * share <= time`."""

    variant: Ints
    least: Floats
    fixed: Floats
    slope: Floats
    stages: Stages

    def rates(self, deadlines: Floats) -> Floats:
        """For each line (rows), the most sequences a second in any time up to each deadline."""
        shares = (deadlines - self.fixed[:, None]) / self.slope[:, None]
        rates: Floats = shares * (shares >= self.least[:, None] * (1 - 1e-9)) / deadlines
        return rates
