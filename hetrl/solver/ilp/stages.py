"""What one stage takes and holds, as tables. They are read off the cost model, which is linear in layers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hetrl.cost.caching import remembered
from hetrl.cost.memory import stage_memory
from hetrl.cost.passes import stage_seconds
from hetrl.cost.rollout import decode_stage_seconds, prefill_stage_seconds
from hetrl.cost.shape import Seat, Shape
from hetrl.cost.topology import Floats
from hetrl.cost.work import Work

# Enough stages and layers to tell a layer's time from the stage's own and from the head's.
_PROBE_LAYERS = (1, 2, 1)
_LARGE = 2**20


class Times(NamedTuple):
    """A stage takes `fixed + layers * layer` seconds, and the last one `head` more."""

    layer: Floats
    fixed: Floats
    head: Floats


def pass_times(work: Work, choices: Shape, seat: Seat, width: int, micro_batches: Sequence[int]) -> Times:
    shape = choices._replace(widths=(width,) * 3, layers=_PROBE_LAYERS)
    return _times([stage_seconds(work, shape, (seat,) * 3, size * work.tokens) for size in micro_batches])


def decode_times(work: Work, choices: Shape, seat: Seat, width: int, batches: Sequence[float]) -> Times:
    shape = choices._replace(widths=(width,) * 3, layers=_PROBE_LAYERS)
    return _times([decode_stage_seconds(work, shape, (seat,) * 3, batch) for batch in batches])


def prefill_seconds(work: Work, seat: Seat, width: int) -> float:
    """Of one prompt in one layer."""
    return work.prompt.mean * prefill_stage_seconds(work, Shape((width,), (1,)), (seat,))[0]


def _times(probes: Sequence[Sequence[float]]) -> Times:
    one, two, last = np.array(probes).T
    return Times(two - one, np.maximum(0, 2 * one - two), last - one)


class Footprint(NamedTuple):
    """Bytes on one GPU: for each layer, and for the stage as a whole according to its place."""

    last_layer: Floats
    earlier_layer: Floats  # in the stage before the last, which keeps two micro-batches
    middle: Floats
    first: Floats
    last: Floats
    only: Floats

    def most_layers(self, room: float, first: bool, to_go: int) -> Floats:
        """`to_go` counts the stages from this one to the end."""
        own = (self.only if first else self.last) if to_go == 1 else self.first if first else self.middle
        layer = self.last_layer + (to_go - 1) * (self.earlier_layer - self.last_layer)
        return np.floor((room - own) / np.maximum(layer, 1) + 1e-6)


def footprint(work: Work, choices: Shape, width: int, micro_batches: Floats) -> Footprint:
    """Each term is convex in the micro-batch, so it is never under its asymptote or its first value."""
    least, large, larger = (
        _probe(_lightest(work), choices._replace(micro_batch=size), width) for size in (1, _LARGE, 2 * _LARGE)
    )
    asymptote = large[:, None] + np.outer((larger - large) / _LARGE, micro_batches - _LARGE)
    return Footprint(*np.maximum(least[:, None], asymptote))


def _probe(work: Work, choices: Shape, width: int) -> Floats:
    def sizes(*layers: int) -> Floats:
        shape = choices._replace(widths=(width,) * len(layers), layers=layers)
        return np.array([sum(memory) for memory in stage_memory(work, shape)])

    one = sizes(1, 1, 1)
    layer = sizes(2, 2, 2) - one
    first, middle, last = one - layer
    return np.array([layer[2], layer[1], middle, first, last, sizes(1)[0] - layer[2]])


@remembered(16)
def _lightest(work: Work) -> Work:
    """With like layers that no stage's are lighter than, and at least two of them to probe."""
    model = work.model
    each = min(work.stage_parameters(n, False, False) // n for n in range(1, model.layers + 1))
    doubled = replace(
        model,
        layers=2 * model.layers,
        windowed_layers=2 * model.windowed_layers,
        layer_parameters=(each,) * 2 * model.layers,
    )
    return replace(work, model=doubled)
