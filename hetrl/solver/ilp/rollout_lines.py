"""The least time of a small replica that generates, however many sequences it keeps live."""

import math
from functools import cache
from itertools import product

import numpy as np

from hetrl.cost.constants import REGION_LATENCY_SECONDS
from hetrl.cost.shape import Seat, Shape, seat
from hetrl.cost.topology import Floats, Ints
from hetrl.cost.work import Work
from hetrl.solver.ilp.kinds import Crew, Kinds
from hetrl.solver.ilp.pipelines import Lines, Pipeline, Stages, Variant
from hetrl.solver.ilp.stages import Footprint, Times, decode_times, footprint, prefill_seconds

_BATCH_RATIO = 1.008
# The largest batches that fit are costed with whole layers, and the rest as if layers could be cut.
_DIVIDED = 100
# Prefill and decoding want the layers divided differently. For the most promising batches, the slowest
# stage of prefill is held to each of these places among its possible times.
_PROMISING = 24
_PREFILL_LEVELS = np.array([0, 1, 2, 3, 4, 5, 7, 9, 12, 16, 22, 30])


def batch_edges(work: Work) -> Floats:
    return np.geomspace(1, work.sequences, 1 + math.ceil(math.log(work.sequences, _BATCH_RATIO)))


def far_latency(kinds: Kinds) -> float:
    """What a token's round trip gains by leaving its region, over any ring that stays inside."""
    return 2 * max(0.0, kinds.far.latency - 10 * REGION_LATENCY_SECONDS)


class RolloutLines:
    def __init__(self, work: Work, kinds: Kinds, limit: float) -> None:
        self.work, self.kinds, self.limit = work, kinds, limit
        self.variants = [
            Variant(Shape((), (), weights_on_cpu=streamed), far=far)
            for streamed, far in product((False, True), repeat=2)
        ]
        self._batches = batch_edges(work)
        self._times, self._footprint = cache(self._stage_times), cache(self._stage_footprint)
        self._lives = cache(self._live_ranges)

    def is_local(self, pipeline: Pipeline, variant: Variant) -> bool:
        return not variant.far

    def lines(self, pipeline: Pipeline) -> Lines:
        gpus = sum(pipeline, ())
        possible = bool(self.kinds.shared_regions(gpus)), self.kinds.may_span(gpus)
        found = [self._lines(pipeline, i) for i, variant in enumerate(self.variants) if possible[variant.far]]
        *figures, stages = zip(*found, strict=True)
        variant, least, fixed, slope = map(np.concatenate, figures)
        return Lines(variant, least, fixed, slope, Stages(*map(np.hstack, zip(*stages, strict=True))))

    def _lines(self, pipeline: Pipeline, variant: int) -> Lines:
        work, layers = self.work, self.work.model.layers
        choices, _, far = self.variants[variant]
        low, high, batch = self._lives(len(pipeline))
        stages = self._stages(pipeline, choices, batch)
        # Memory only grows with the live sequences, so those that fit come first.
        fitting = stages.fit(layers)
        stages, latency = stages.columns(fitting), self._latency(pipeline, far)
        # Streamed weights and stages across regions are far too slow to be worth a close bound.
        closely = not choices.weights_on_cpu and all(map(self.kinds.shared_regions, pipeline))
        largest = np.arange(len(fitting))[::-1][: _DIVIDED * closely]
        period = (stages.fixed + stages.layer).max(axis=0)
        period[largest] = stages.columns(largest).least_period(layers)
        token = self._step(stages, period, high[fitting], latency) / high[fitting]

        each = np.array([prefill_seconds(work, self._seat(crew), len(crew)) for crew in pipeline])
        ends = np.sort(np.outer(each, np.arange(1, layers + 1)), axis=None)
        ends = np.unique(ends[ends >= max(ends[layers - 1], each.max())])
        levels = _PREFILL_LEVELS[len(ends) > _PREFILL_LEVELS]
        promising, others = np.split(np.argsort(token), [_PROMISING * closely])
        promising = np.repeat(promising, len(levels))
        level = np.arange(len(promising)) % len(levels)
        held = stages.columns(promising)
        longest = ends[np.append(levels[1:], len(ends)) - 1][level]
        np.minimum(held.most, np.floor(longest / each[:, None] + 1e-9), out=held.most)
        kept = held.fit(layers)
        held, promising = held.columns(kept), promising[kept]

        steps = self._step(held, held.least_period(layers), high[promising], latency)
        columns = np.concatenate([promising, others])
        prefill = np.concatenate([ends[levels][level[kept]], np.full(len(others), ends[0])])
        decode = np.concatenate([steps / high[promising], token[others]])
        decode *= work.response.mean
        tail = np.maximum(1, low[columns] * work.response.mean / work.response.max)
        last_batch = work.response.max * tail * token[np.searchsorted(high, tail)]
        return Lines(
            np.full(len(columns), variant),
            low[columns],
            np.maximum(0, last_batch - high[columns] * decode),
            prefill + decode,
            Stages(*map(np.hstack, zip(held, stages.columns(others), strict=True))),
        )

    def _step(self, stages: Stages, period: Floats, live: Floats, latency: float) -> Floats:
        """The least time of one token for each of `live` sequences."""
        layers, groups = self.work.model.layers, np.minimum(len(stages.layer), live)
        whole, give = stages.trip(layers)
        even = whole / (len(stages.layer) + give)
        period = np.max([period, even, (whole + latency) / (groups + give)], axis=0)
        quickest = latency + layers * stages.layer.min(axis=0) + stages.fixed.sum(axis=0)
        step: Floats = np.maximum(groups * period, quickest)
        return step

    def _latency(self, pipeline: Pipeline, far: bool) -> float:
        hops = map(self.kinds.hop, pipeline, (*pipeline[1:], pipeline[0])) if len(pipeline) > 1 else ()
        latency = sum(hop.latency for hop in hops)
        # A stage that lies across regions has paid in its layers.
        unpaid = far and all(map(self.kinds.shared_regions, pipeline))
        return max(latency, far_latency(self.kinds)) if unpaid else latency

    def _stages(self, pipeline: Pipeline, choices: Shape, batch: Ints) -> Stages:
        depth, times = len(pipeline), [self._times(crew, choices) for crew in pipeline]
        fixed = np.zeros((depth, len(batch)))
        fixed[-1] = times[-1].head[batch]
        most = [
            self._footprint(len(crew), choices, depth).most_layers(
                min(self.kinds.all[kind].room(self.limit) for kind in crew), i == 0, depth - i
            )
            for i, crew in enumerate(pipeline)
        ]
        return Stages(np.array([stage.layer[batch] for stage in times]), fixed, np.array(most))

    def _live_ranges(self, depth: int) -> tuple[Floats, Floats, Ints]:
        """Ranges of live sequences, and the batch of one group at the top of each."""
        high = np.concatenate([np.arange(1.0, depth), depth * self._batches])
        batch = np.concatenate([np.zeros(depth - 1, dtype=np.intp), np.arange(len(self._batches))])
        low = np.floor(np.concatenate([[0], high[:-1]]) + 1e-9) + 1
        whole = (low <= high + 1e-9) & (low <= self.work.sequences)
        return low[whole], np.maximum(low, high)[whole], batch[whole]

    def _seat(self, crew: Crew) -> Seat:
        devices, ring = (self.kinds.all[kind].device(self.work) for kind in set(crew)), self.kinds.ring(crew)
        return seat(tuple(sorted(devices)), ring, ring, ring)

    def _stage_times(self, crew: Crew, choices: Shape) -> Times:
        return decode_times(self.work, choices, self._seat(crew), len(crew), self._batches.tolist())

    def _stage_footprint(self, width: int, choices: Shape, depth: int) -> Footprint:
        return footprint(self.work, choices, width, self._lives(depth)[0])
