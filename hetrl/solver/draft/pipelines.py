"""One crew of a trainer: its pace, what it sends, and where it holds each layer."""

import math
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from hetrl.cost.work import Work
from hetrl.solver.candidate import Chain, Member
from hetrl.solver.draft.lanes import Crew
from hetrl.solver.draft.stages import Stager, Stages
from hetrl.solver.draft.tiled import Line, Tiled

# Of the ways to cut a crew into stages, no more than this many that fit are compared.
_MOST_TRIED = 3


class Pipelines(NamedTuple):
    line: Line
    link_rate: float  # the most sequences a second that its links carry
    loads: dict[int, float]  # the seconds that a sequence takes of each shared link
    regions: tuple[int, ...]  # of each class
    ends: tuple[int, ...]  # the layers up to the end of each class
    nic_seconds: float  # on its busiest NIC, for each byte of the model that every node sends its part of
    holders: float  # nodes that hold each layer
    local_sync: float
    chain: Chain


class _Hops(NamedTuple):
    """Between a crew's classes, there and back."""

    seconds: float  # to send one sequence
    latency: float
    loads: dict[int, float]
    own_link: float  # a sequence's seconds on the slowest link that a node has to itself


class Piper:
    def __init__(self, tiled: Tiled, work: Work, on_cpu: bool) -> None:
        self.tiled, self.work, self.on_cpu = tiled, work, on_cpu
        self.sites = [gpu_class.site for gpu_class in tiled.space.classes]
        self.routes = tiled.space.evaluator.topology.routes
        self._stager = Stager(work, self.sites, on_cpu)
        self._horizon = 2 * tiled.horizon(work)  # a crew seldom has the whole cluster beside it
        self._sequence_bytes = work.tokens * work.model.hidden * work.value_bytes
        self.pipelines = lru_cache(maxsize=8192)(self._pipelines)
        self._hops = lru_cache(maxsize=8192)(self._find_hops)

    def _pipelines(self, crew: Crew) -> Pipelines | None:
        """Those that do most by the horizon; None if the model does not fit."""
        if len(crew) == 1:
            return self._alone(*crew[0])
        kinds = tuple([(self.tiled.kind_of[index], gpus) for index, gpus in crew])
        hops, stager = self._hops(tuple([index for index, _ in crew])), self._stager
        best, most, tried = None, 0.0, 0
        for hope, cut in stager.cuts(kinds):
            if hope <= most or tried == _MOST_TRIED:
                break
            if stages := stager.divide(kinds, cut):
                tried += 1
                for scale in (1, stages.headroom)[: stages.headroom]:
                    rate, lost = line = self._line(stages, hops, scale)
                    late = lost / rate + self.work.updates * stages.local_sync
                    if (pace := rate * self._horizon / (self._horizon + late)) > most:
                        best, most = (stages, line), pace
        return self._chained(crew, hops, *best) if best else None

    def _alone(self, index: int, gpus: int) -> Pipelines | None:
        (line, local_sync), site = self.tiled.tiles(self.work, index, gpus, self.on_cpu), self.sites[index]
        if not line.rate:
            return None
        ends, nodes = (self.work.model.layers,), math.ceil(gpus / site.per_node)
        chain = Chain((Member(index, gpus=gpus),))
        return Pipelines(
            line, math.inf, {}, (site.region,), ends, 1 / site.nic_rate, nodes, local_sync, chain
        )

    def _find_hops(self, indexes: tuple[int, ...]) -> _Hops:
        size, seconds, latency, own_link = self._sequence_bytes, 0.0, 0.0, 0.0
        loads: dict[int, float] = {}
        for before, after in pairwise([self.sites[index] for index in indexes]):
            route = self.routes[before.region][after.region]
            rate = min(route.rate, before.nic_rate, after.nic_rate, before.bus_rate, after.bus_rate)
            seconds, latency = seconds + 2 * size / rate, latency + 2 * route.latency
            own_link = max(own_link, size / route.node_rate)
            for link, link_rate in route.shared + self.routes[after.region][before.region].shared:
                loads[link] = loads.get(link, 0.0) + size / link_rate
        return _Hops(seconds, latency, loads, own_link)

    def _line(self, stages: Stages, hops: _Hops, scale: int) -> Line:
        """Micro-batches `scale` times as large spread fixed costs and latency, and fill a pipeline later."""
        micro_batch, kept = self._stager.micro_batch, 1 - stages.fixed_share * (1 - 1 / scale)
        trip = kept * stages.through + micro_batch * hops.seconds + hops.latency / scale
        period = max(kept * stages.period, trip / sum(stages.depths))
        rate = stages.replicas * micro_batch / period
        return Line(rate, rate * self.work.updates * (scale * (trip - period) + period / 3 + stages.updating))

    def _chained(self, crew: Crew, hops: _Hops, stages: Stages, line: Line) -> Pipelines:
        sending, nic_seconds, holders = max([hops.own_link, *hops.loads.values()]), 0.0, 1.0
        regions, members = [], []
        for place, (index, _) in enumerate(crew):
            site, width = self.sites[index], stages.widths[place]
            each = width * stages.depths[place]
            nodes, part = math.ceil(each * stages.replicas / site.per_node), min(1.0, site.per_node / each)
            neighbours = 1 + (0 < place < len(crew) - 1)
            sending = max(sending, neighbours * self._sequence_bytes / site.nic_rate / nodes)
            nic_seconds = max(nic_seconds, part * stages.layers[place] / site.nic_rate)
            holders = max(holders, nodes * part)
            regions.append(site.region)
            members.append(Member(index, width, each * stages.replicas))
        return Pipelines(
            line,
            1 / sending,
            hops.loads,
            tuple(regions),
            tuple(accumulate(stages.layers)),
            nic_seconds / self.work.model.layers,
            holders,
            stages.local_sync,
            Chain(tuple(members), stages.replicas),
        )
