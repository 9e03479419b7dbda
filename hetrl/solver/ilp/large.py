"""The boxes that large replicas are bounded in: three figures for a pass, and four for rollout.

A stage on unlike GPUs is no better than a like part of a stage on each kind, so only those are costed.
"""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from hetrl.cost.shape import Seat, Shape, seat
from hetrl.cost.topology import Floats, Ints
from hetrl.cost.work import Work
from hetrl.solver.budget import Budget
from hetrl.solver.degrees import legal_widths
from hetrl.solver.ilp.cover import Boxes, Cover
from hetrl.solver.ilp.kinds import Kinds
from hetrl.solver.ilp.pass_lines import micro_batch_ranges
from hetrl.solver.ilp.rollout_lines import batch_edges
from hetrl.solver.ilp.stages import decode_times, footprint, pass_times, prefill_seconds

_Figure = TypeVar("_Figure")
# Halving goes by index, so each micro-batch range counts as this many.
_STRETCH = 32


class LargeReplicas:
    """Of at least `gpus` GPUs, which may each be `limit` full."""

    def __init__(self, work: Work, kinds: Kinds, limit: float, gpus: int, budget: Budget) -> None:
        self.work, self.kinds, self.gpus, self.budget = work, kinds, gpus, budget
        self.widths = legal_widths(work, sum(kinds.sizes))
        self.rooms = np.array([kind.room(limit) for kind in kinds.all])

    def pass_rates(self, deadlines: Floats) -> Floats:
        """A box has whether it recomputes, the micro-batch, and a sequence's period and round trip."""
        work, layers, (low, high) = self.work, self.work.model.layers, micro_batch_ranges(self.work)
        options = [Shape((), (), recompute=again) for again in (False, True)[: 1 + (work.kind == "train")]]

        def times(choices: Shape, stage: Seat, width: int) -> Floats:
            tables = [pass_times(work, way, stage, width, high.tolist()) for way in _splits(choices, width)]
            least: Floats = np.min(tables, axis=0) / high
            return least

        def layer_bytes(choices: Shape, width: int) -> Floats:
            ways = _splits(choices._replace(weights_on_cpu=True), width)
            least: Floats = np.min([footprint(work, way, width, low).last_layer for way in ways], axis=0)
            return least

        layer, _, head = self._times(times, options)
        sizes = np.array([[layer_bytes(choices, width) for width in self.widths] for choices in options])
        fit = np.minimum(layers, self.rooms[:, None] / np.maximum(1, sizes.swapaxes(1, 2)[:, :, None]))
        slowest = (layers * layer + head)[..., 0].max()
        periods, trips = _edges(layer.min(), slowest, 1.003), _edges(layers * layer.min(), slowest, 1.01)

        def limits(first: Ints, last: Ints, kinds: slice) -> Boxes:
            option, smallest, largest = first[:, 0], first[:, 1] // _STRETCH, last[:, 1] // _STRETCH
            period, trip = periods[last[:, 2] + 1], trips[first[:, 3]]
            each, ending, room = (
                layer[option, largest, kinds],
                head[option, largest, kinds],
                fit[option, smallest, kinds],
            )
            once = work.updates * low[smallest]
            return Boxes(
                most=_whole(room, period[:, None, None] / each),
                most_in_last=_whole(room, (period[:, None, None] - ending) / each),
                layer_seconds=each,
                head_seconds=ending,
                layer=each,
                head=ending,
                trip=trips[last[:, 3] + 1],
                least=periods[first[:, 2]],
                longest=period,
                fixed=once * np.maximum(0, trip - period),
                ready=once * np.maximum(trip, periods[first[:, 2]]),
            )

        first = np.array(
            [[option, size * _STRETCH, 0, 0] for option in range(len(options)) for size in range(len(low))]
        )
        last = first + np.array([0, 0, len(periods) - 2, len(trips) - 2])
        return self._rates(limits, (first, last), deadlines)

    def rollout_rates(self, deadlines: Floats, latency: float) -> Floats:
        """A box has whether weights stream, the live sequences, a group of them, and a sequence's time in
        decoding and in prefill. `latency` is what a token's round trip spends between regions."""
        work, layers, mean = self.work, self.work.model.layers, self.work.response.mean
        batches = np.append(batch_edges(work), work.sequences)
        options = [Shape((), (), weights_on_cpu=streamed) for streamed in (False, True)]

        def times(choices: Shape, stage: Seat, width: int) -> Floats:
            return np.array(decode_times(work, choices, stage, width, batches.tolist()))

        layer, _, head = self._times(times, options)
        prefill = self._table(lambda _, stage, width: prefill_seconds(work, stage, width), options[0])
        fit = np.array(
            [
                [
                    [footprint(work, way, w, batches).most_layers(room, False, to_go) for w in self.widths]
                    for room in self.rooms
                ]
                for to_go in (2, 1)
                for way in options
            ]
        )
        fit = np.moveaxis(np.clip(fit, 0, layers), 3, 1).reshape(2, len(options), *layer.shape[1:])
        quickest = latency + layers * layer[:, 0].min() + head[:, 0].min()
        slowest = latency + (layers * layer[0, 0] + head[0, 0])[:, 0].max()
        tokens = _edges(max(layer[:, -1].min(), head[:, -1].min()) / batches[-1], slowest, 1.006)
        prefills = _edges(prefill.min(), layers * prefill.max(), 1.02)

        def limits(first: Ints, last: Ints, kinds: slice) -> Boxes:
            option, fewest, most_live = first[:, 0], batches[first[:, 1]], batches[last[:, 1] + 1]
            largest = np.minimum(last[:, 2], last[:, 1]) + 1
            token, step = tokens[last[:, 3] + 1], tokens[last[:, 3] + 1] * most_live
            period = (token * batches[largest])[:, None, None]
            each, ending = layer[option, largest, kinds], head[option, largest, kinds]
            prefilled = prefills[last[:, 4] + 1, None, None] / prefill[kinds]
            room = np.minimum(fit[:, option, first[:, 1], kinds], prefilled)
            seconds = prefills[first[:, 4]] + mean * tokens[first[:, 3]]
            possible = ((first[:, 2] <= last[:, 1] + 1) & (step >= quickest))[:, None, None]
            per_token = mean / batches[largest, None, None]
            return Boxes(
                most=_whole(room[0], period / each),
                most_in_last=_whole(room[1], (period - ending) / each) * possible,
                layer_seconds=prefill[kinds] + each * per_token,
                head_seconds=ending * per_token,
                layer=layer[option, first[:, 2], kinds],
                head=head[option, first[:, 2], kinds],
                trip=np.maximum(step, quickest) - latency,
                least=seconds,
                longest=prefills[last[:, 4] + 1] + mean * token,
                fixed=np.maximum(0, work.response.max * quickest - mean * step),
                ready=np.maximum(fewest * seconds, work.response.max * quickest),
            )

        first = np.array([[option, 0, 0, 0, 0] for option in range(len(options))])
        last = first + np.array([0, len(batches) - 2, len(batches) - 2, len(tokens) - 2, len(prefills) - 2])
        return self._rates(limits, (first, last), deadlines)

    def _rates(
        self, limits: Callable[[Ints, Ints, slice], Boxes], boxes: tuple[Ints, Ints], deadlines: Floats
    ) -> Floats:
        cover = Cover(limits, self.widths, self.work.model.layers, self.gpus)
        return cover.rates(boxes, self.kinds.ideal_speeds(self.work), deadlines, self.budget)

    def _times(self, times: Callable[[Shape, Seat, int], Floats], options: list[Shape]) -> Floats:
        """Each field of `Times`, by option, batch, kind and width."""
        return np.moveaxis(np.array([self._table(times, choices) for choices in options]), (3, 4), (0, 2))

    def _table(self, figure: Callable[[Shape, Seat, int], _Figure], choices: Shape) -> Floats:
        """By kind and width."""

        def stage(kind: int, width: int) -> Seat:
            ring = self.kinds.best_ring(kind, width)
            return seat((self.kinds.all[kind].device(self.work),), ring, ring, ring)

        self.budget.check_deadline()
        kinds = range(len(self.kinds.all))
        return np.array([[figure(choices, stage(kind, w), w) for w in self.widths] for kind in kinds])


def _splits(choices: Shape, width: int) -> list[Shape]:
    return [choices._replace(sequence_parallel=n) for n in range(1, width + 1) if width % n == 0]


def _edges(least: float, most: float, ratio: float) -> Floats:
    """The last range has no end."""
    return np.append(least * ratio ** np.arange(2 + max(0.0, math.log(most / least, ratio))), np.inf)


def _whole(room: Floats, in_time: Floats) -> Floats:
    return np.floor(np.minimum(room, in_time) + 1e-9)
