"""Times with no overhead, bubble or memory limit. They bound real times from below."""

import math
from typing import NamedTuple

from hetrl.cost.block import replica_seconds
from hetrl.cost.caching import remembered
from hetrl.cost.shape import Channel, Shape, seat
from hetrl.cost.topology import Site
from hetrl.cost.work import Work

_ENDLESS = 2**24  # a batch on which fixed costs vanish


class Ideal(NamedTuple):
    """Seconds a sequence on one stage."""

    layer: float
    head: float


@remembered(16384)
def ideal(work: Work, site: Site, width: int) -> Ideal:
    bus = Channel(site.bus_rate, 0.0)
    seats = (seat((site.device,), bus, bus, bus),)
    sequences = _ENDLESS * work.updates
    head, with_layer = (
        replica_seconds(work, Shape((width,), (n,), _ENDLESS), seats, sequences) / sequences for n in (0, 1)
    )
    return Ideal(with_layer - head, head)


def ideal_speed(work: Work, site: Site) -> float:
    """Sequences a second on one GPU."""
    layer, head = ideal(work, site, 1)
    return 1 / (work.model.layers * layer + head)


def pipeline_floor(work: Work, site: Site, width: int, depth: int, sequences: int) -> float:
    """For a replica of `depth` like stages, however its layers are divided."""
    layer, head = ideal(work, site, width)
    whole = work.model.layers * layer + head
    slowest = max(whole / depth, math.ceil(work.model.layers / depth) * layer, layer + head)
    if work.kind == "rollout":  # prefill and decoding may each have a different slowest stage
        return sequences * whole / depth
    return work.updates * (whole + (math.ceil(sequences / work.updates) - 1) * slowest)
