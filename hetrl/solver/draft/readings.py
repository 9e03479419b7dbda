"""A training stage's time and memory, which are linear in its layers, as read off the cost model."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from hetrl.cost.constants import NODE_LATENCY_SECONDS
from hetrl.cost.memory import stage_memory
from hetrl.cost.passes import stage_seconds, update_seconds
from hetrl.cost.shape import Channel, Seat, Shape, seat
from hetrl.cost.topology import Site
from hetrl.cost.work import Work

_MICRO_BATCH_TOKENS = 1500


class Bytes(NamedTuple):
    """On one GPU of a stage."""

    layer: float
    in_flight: float  # for each layer, and each stage to go
    first: float
    middle: float
    last: float
    logits: float  # a part of `last`


class Readings:
    """A kind is an index into `sites`."""

    def __init__(self, work: Work, sites: Sequence[Site], on_cpu: bool) -> None:
        self.work, self.sites = work, sites
        self.micro_batch = max(
            1, min(round(_MICRO_BATCH_TOKENS / work.tokens), work.sequences // work.updates)
        )
        self._shape = Shape((), (), self.micro_batch, sharding="optimizer", optimizer_on_cpu=on_cpu)
        self.seconds, self.bytes = cache(self._seconds), cache(self._bytes)
        self.update_seconds = [update_seconds(work, self._shape, _seat(site, 1)) for site in sites]
        # Of a stage's time, what does not grow with the micro-batch.
        self.fixed_shares = [
            2 - self._seconds(kind, 1, False, 2)[0] / self._seconds(kind, 1, False)[0]
            for kind in range(len(sites))
        ]

    def _seconds(self, kind: int, width: int, recompute: bool, scale: int = 1) -> tuple[float, float]:
        """A micro-batch's in one layer, and in the head."""
        shape = self._shape._replace(widths=(width, width), layers=(1, 0), recompute=recompute)
        seats, tokens = (_seat(self.sites[kind], width),) * 2, scale * self.micro_batch * self.work.tokens
        layer, head = stage_seconds(self.work, shape, seats, tokens)
        return layer, head

    def _bytes(self, width: int, recompute: bool, replicas: int) -> Bytes:
        probe = self._shape._replace(widths=(width,) * 4, recompute=recompute, shard_size=replicas)
        empty, with_layer = (stage_memory(self.work, probe._replace(layers=(n,) * 4)) for n in (0, 1))
        layer = [sum(full) - sum(bare) for full, bare in zip(with_layer, empty, strict=True)]
        in_flight = layer[1] - layer[2]
        return Bytes(
            layer[3] - in_flight, in_flight, sum(empty[0]), sum(empty[1]), sum(empty[3]), empty[3].logits
        )


def _seat(site: Site, width: int) -> Seat:
    bus = Channel(site.bus_rate, width * NODE_LATENCY_SECONDS)
    return seat((site.device,), bus, bus, bus)
