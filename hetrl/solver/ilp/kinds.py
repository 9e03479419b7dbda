"""A cluster as a few kinds of GPU, each with the best figures of its members, so that bounds hold."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from hetrl.cost.constants import NODE_LATENCY_SECONDS, REGION_LATENCY_SECONDS
from hetrl.cost.device import Device
from hetrl.cost.shape import Channel
from hetrl.cost.topology import Floats, Ints, Topology
from hetrl.cost.work import Work
from hetrl.solver.classes import GpuClass
from hetrl.solver.ideal import ideal_speed

_MOST_KINDS = 6
# Up to this many classes each is a kind, so that a replica's kinds tell which regions it is in.
_FEW_CLASSES = 3

NO_CHANNEL = Channel(1e-9, 1e9)

Crew = tuple[int, ...]
"""The kind of each GPU of a stage, in order."""


class Kind(NamedTuple):
    classes: tuple[int, ...]
    size: int
    devices: tuple[Device, ...]
    regions: frozenset[int]

    def device(self, work: Work) -> Device:
        best = Device._make(map(max, zip(*self.devices, strict=True)))
        return best._replace(gpu_type=min((d.gpu_type for d in self.devices), key=work.correction.on))

    def room(self, limit: float) -> float:
        """Bytes that tasks may hold, where a GPU may be `limit` full."""
        return max(limit * device.memory - device.reserve for device in self.devices)


class Kinds:
    """Each channel here is at least as good as any that such GPUs can have."""

    def __init__(self, topology: Topology, classes: Sequence[GpuClass]) -> None:
        self.topology, self.classes = topology, classes
        self.all: list[Kind] = []
        in_nodes = []
        for members in _grouped(classes):
            gpus: Ints = np.concatenate([classes[index].gpus for index in members])
            sites = [topology.sites[site] for site in set(topology.site_of[gpus].tolist())]
            devices, regions = sorted({s.device for s in sites}), frozenset(s.region for s in sites)
            self.all.append(Kind(members, len(gpus), tuple(devices), regions))
            in_nodes.append(np.bincount(topology.node_of[gpus], minlength=len(topology.machines)))
        self.in_nodes = np.array(in_nodes)  # GPUs by kind and node
        self.of_class = {index: kind for kind, own in enumerate(self.all) for index in own.classes}
        self.sizes = [kind.size for kind in self.all]
        apart = ~np.eye(len(topology.regions), dtype=bool)
        self.far = Channel(
            float(topology.route_rate[apart].max(initial=NO_CHANNEL.rate)),
            float(topology.route_latency[apart].min(initial=NO_CHANNEL.latency)),
        )
        self.ring, self.hop = cache(self._ring), cache(self._hop)

    def ideal_speeds(self, work: Work) -> Floats:
        """Of a member of each. It is a guide, and bounds nothing."""
        return np.array([ideal_speed(work, self.classes[kind.classes[0]].site) for kind in self.all])

    def shared_regions(self, kinds: Sequence[int]) -> frozenset[int]:
        return frozenset.intersection(*(self.all[kind].regions for kind in kinds))

    def may_span(self, kinds: Sequence[int]) -> bool:
        return len(kinds) > 1 and len(frozenset().union(*(self.all[kind].regions for kind in kinds))) > 1

    def bus_rate(self, kind: int) -> float:
        return float(self.topology.bus_rate[self.in_nodes[kind] > 0].max())

    def best_ring(self, kind: int, width: int) -> Channel:
        """Round any `width` GPUs that include one of `kind`."""
        roomy = (self.in_nodes[kind] > 0) & (self.in_nodes.sum(axis=0) >= width)
        rate = max(self._flow_rate(kind), float(self.topology.bus_rate[roomy].max(initial=0)))
        return Channel(rate, width * NODE_LATENCY_SECONDS)

    def _flow_rate(self, kind: int) -> float:
        rates = np.minimum(self.topology.bus_rate, self.topology.nic_rate)
        return float(rates[self.in_nodes[kind] > 0].max())

    def _ring(self, crew: Crew) -> Channel:
        """Round some GPUs: inside a node that has them all, or else between nodes."""
        rate, latency = min(map(self._flow_rate, set(crew))), 2 * REGION_LATENCY_SECONDS
        if not self.shared_regions(crew):
            return Channel(min(rate, self.far.rate), 2 * self.far.latency)
        holds = np.all([self.in_nodes[kind] >= count for kind, count in Counter(crew).items()], axis=0)
        if holds.any():
            rate = max(rate, float(self.topology.bus_rate[holds].max()))
            latency = min(latency, len(crew) * NODE_LATENCY_SECONDS)
        return Channel(rate, latency)

    def _hop(self, senders: Crew, receivers: Crew) -> Channel:
        """Each GPU of a stage sends to one of the next, and the slowest sets the pace."""
        rings = [[self.ring((a, b)) for b in set(receivers)] for a in set(senders)]
        return Channel(
            min(max(ring.rate for ring in options) for options in rings),
            max(min(ring.latency for ring in options) for options in rings) / 2,
        )


def _grouped(classes: Sequence[GpuClass]) -> list[tuple[int, ...]]:
    """Each class goes with the nearest of a few that are as unlike each other as possible."""
    if len(classes) <= _FEW_CLASSES:
        return [(index,) for index in range(len(classes))]
    devices = [gpu_class.site.device for gpu_class in classes]
    points = [[math.log(figure) for figure in (d.flops, d.memory_rate, d.memory)] for d in devices]
    distances = [[math.dist(point, points[0]) for point in points]]
    while len(distances) < _MOST_KINDS and (nearest := np.min(distances, axis=0)).any():
        distances.append([math.dist(point, points[int(nearest.argmax())]) for point in points])
    owners = np.argmin(distances, axis=0)
    return [tuple(np.flatnonzero(owners == kind).tolist()) for kind in range(len(distances))]
