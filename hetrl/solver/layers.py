"""Load balancing of layers over a pipeline's stages."""

import heapq
import math

from hetrl.cost.caching import remembered
from hetrl.cost.memory import stage_memory
from hetrl.cost.passes import stage_seconds
from hetrl.cost.rollout import decode_stage_seconds
from hetrl.cost.shape import Seats, Shape
from hetrl.cost.work import Work

# Rollout stages are balanced for a batch in which both weights and caches matter.
_DECODE_BATCH = 32


def even_layers(layers: int, depth: int) -> tuple[int, ...]:
    """Any left over go to the first stages, since the last has the head too."""
    each, more = divmod(layers, depth)
    return tuple(each + (stage < more) for stage in range(depth))


def stage_fullness(work: Work, shape: Shape, seats: Seats) -> list[float]:
    """The share of its smallest GPU that each stage fills."""
    fullness = []
    for memory, seat in zip(stage_memory(work, shape), seats, strict=True):
        size = sum(memory)
        fullness.append(max([(size + device.reserve) / device.memory for device in seat.devices]))
    return fullness


@remembered(16384)
def balanced_layers(work: Work, shape: Shape, seats: Seats, room: float) -> tuple[int, ...]:
    """The division with the quickest slowest stage within `room`; if there is none, the least full one.

    A stage's time and memory only grow with its layers, so giving each next layer to the stage that
    suffers least is exact.
    """
    total, depth = work.model.layers, len(seats)
    if depth in (1, total):
        return even_layers(total, depth)
    probes = [shape._replace(layers=(layers,) * depth, micro_batch=1) for layers in (1, total)]
    fullness = [stage_fullness(work, probe, seats) for probe in probes]
    if work.kind == "rollout":
        seconds = [decode_stage_seconds(work, probe, seats, _DECODE_BATCH) for probe in probes]
    else:
        seconds = [stage_seconds(work, probe, seats, work.tokens) for probe in probes]

    def strain(stage: int, layers: int) -> tuple[float, float, int]:
        along = (layers - 1) / (total - 1)
        full = fullness[0][stage] + along * (fullness[1][stage] - fullness[0][stage])
        time = seconds[0][stage] + along * (seconds[1][stage] - seconds[0][stage])
        return (full if full > room else -math.inf), time, stage

    layers = [1] * depth
    heap = [strain(stage, 2) for stage in range(depth)]
    heapq.heapify(heap)
    for _ in range(total - depth):
        stage = heap[0][-1]
        layers[stage] += 1
        heapq.heapreplace(heap, strain(stage, layers[stage] + 1))
    return tuple(layers)
