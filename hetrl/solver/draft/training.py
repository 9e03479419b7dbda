"""A trainer on all of its crews: their shares, and the gradients between them."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import NamedTuple

from hetrl.cost.memory import state_bytes
from hetrl.cost.spread import layer_bytes
from hetrl.cost.work import Work
from hetrl.solver.draft.lanes import Crew
from hetrl.solver.draft.pipelines import Pipelines, Piper
from hetrl.solver.draft.tiled import Tiled
from hetrl.solver.ideal import ideal_speed

# The optimizer is tried on the host where the state is between these shares of a crew's memory, and the crew
# is under this share of its ideal speed. It must then be this much faster.
_CRAMPED_SHARES, _EFFICIENT, _WORTH_THE_HOST = (0.25, 3.5), 0.85, 1.05

_Loads = dict[int, float]
"""Seconds on each shared link."""


class Training(NamedTuple):
    crews: Sequence[Pipelines]
    optimizer_on_cpu: bool
    compute_seconds: float
    streams: _Loads
    fixed_seconds: float  # of the gradient sync
    nic_seconds: float
    sync: _Loads
    holders: dict[tuple[int, ...], float]  # regions, and the bytes of the layers that just those hold

    def seconds(self, rival: "Training | None") -> float:
        streams, sync = _busiest(self.streams, rival), _busiest(self.sync, rival)
        return max(self.compute_seconds, streams) + self.fixed_seconds + max(self.nic_seconds, sync)


class Trainer:
    def __init__(self, tiled: Tiled, work: Work) -> None:
        self.work, self._classes = work, tiled.space.builder.classes
        self._piper, self._piper_on_cpu = Piper(tiled, work, on_cpu=False), Piper(tiled, work, on_cpu=True)
        self._speeds = [ideal_speed(work, site) for site in self._piper.sites]
        *layers, self._embedding_bytes = layer_bytes(work).tolist()
        self._bytes_before = [0.0, *accumulate(layers)]
        self.weight_bytes = sum(layers) + self._embedding_bytes
        # Gradient bytes a step, for each byte of weights.
        self._sent = work.updates * work.gradient_bytes / work.value_bytes
        self.training = lru_cache(maxsize=4096)(self._training)
        self._cramped = lru_cache(maxsize=16384)(self._is_cramped)
        self._ring = cache(self._ring_costs)

    def _training(self, crews: tuple[Crew, ...]) -> Training | None:
        """Crews that the model does not fit on are left idle. None if all are."""
        plain = self._with(self._piper, crews)
        if not any(map(self._cramped, crews)) or not (on_cpu := self._with(self._piper_on_cpu, crews)):
            return plain
        return plain if plain and plain.seconds(None) <= on_cpu.seconds(None) else on_cpu

    def _is_cramped(self, crew: Crew) -> bool:
        """Whether it would gain by the optimizer on the host, which all crews must then have."""
        sites, work = self._piper.sites, self.work
        memory = sum([sites[index].device.memory * gpus for index, gpus in crew])
        if not _CRAMPED_SHARES[0] < work.model.parameters * state_bytes(work) / memory < _CRAMPED_SHARES[1]:
            return False
        plain, ideal = self._piper.pipelines(crew), sum([self._speeds[index] * gpus for index, gpus in crew])
        if plain and plain.line.rate > _EFFICIENT * ideal:
            return False
        on_cpu = self._piper_on_cpu.pipelines(crew)
        return bool(on_cpu and (not plain or on_cpu.line.rate > _WORTH_THE_HOST * plain.line.rate))

    def _with(self, piper: Piper, crews: tuple[Crew, ...]) -> Training | None:
        if not (working := [found for crew in crews if (found := piper.pipelines(crew))]):
            return None
        deadline = _deadline(working, self.work.sequences)
        streams: _Loads = {}
        for crew in working:
            share = min(crew.line.rate * deadline - crew.line.lost, crew.link_rate * deadline)
            for link, seconds in crew.loads.items():
                streams[link] = streams.get(link, 0.0) + share * seconds

        holders, order = self._holders(working), self._ring_order(working)
        fixed = self._sent * max([crew.local_sync for crew in working])
        sync: _Loads = {}
        for regions, size in holders.items():
            loads, own_link, latency = self._ring(
                tuple(sorted(regions, key=order.index)) if order else regions
            )
            for link, seconds in loads:
                sync[link] = sync.get(link, 0.0) + size * seconds
            fixed += size * own_link + latency / len(holders)
        nodes, nic = sum([crew.holders for crew in working]), max([crew.nic_seconds for crew in working])
        nic *= (2 - 2 / nodes) * self._sent * self.weight_bytes
        return Training(working, piper.on_cpu, deadline, streams, fixed, nic, sync, holders)

    def _ring_order(self, crews: Sequence[Pipelines]) -> list[int]:
        """Of the regions, as the builder will list them; none where no ring has four, and so an order."""
        if len(crews) * (1 + self.work.tied) < 4:
            return []
        ring = self._classes.ring(frozenset([crew.regions[0] for crew in crews]))
        ranked = sorted(crews, key=lambda crew: (ring[crew.regions[0]], len(crew.regions) == 1, crew.chain))
        return [region for crew in ranked for region in crew.regions]

    def _holders(self, crews: Sequence[Pipelines]) -> dict[tuple[int, ...], float]:
        regions = [crew.regions[0] for crew in crews]
        tied = [crew.regions[-1] for crew in crews] if self.work.tied else []
        holders, start = {(*regions, *tied): self._embedding_bytes}, 0
        changes = [
            (end, number, region)
            for number, crew in enumerate(crews)
            for end, region in zip(crew.ends, crew.regions[1:], strict=False)
        ]
        for end, number, region in [*sorted(changes), (self.work.model.layers, 0, 0)]:
            if end > start:
                key = tuple(regions)
                holders[key] = holders.get(key, 0.0) + self._bytes_before[end] - self._bytes_before[start]
            regions[number], start = region, end
        return holders

    def _ring_costs(self, regions: tuple[int, ...]) -> tuple[list[tuple[int, float]], float, float]:
        """For a byte of weights, the seconds on each shared link and on a node's own; and the latency."""
        ring = list(dict.fromkeys(regions))
        if len(ring) == 1:
            return [], 0.0, 0.0
        routes, rounds = (
            [self._piper.routes[ring[i - 1]][ring[i]] for i in range(len(ring))],
            2 - 2 / len(ring),
        )
        return (
            [(link, rounds * self._sent / rate) for route in routes for link, rate in route.shared],
            rounds * self._sent / min(route.node_rate for route in routes),
            rounds * self.work.updates * sum(route.latency for route in routes),
        )


def _deadline(crews: Sequence[Pipelines], sequences: int) -> float:
    """When they have done `sequences` between them. Each is held to its GPUs' pace or to its links'."""
    deadline, last = (sequences + sum([c.line.lost for c in crews])) / sum([c.line.rate for c in crews]), 0.0
    while deadline > last:
        rate, lost = 0.0, 0.0
        for crew in crews:
            if crew.link_rate * deadline < crew.line.rate * deadline - crew.line.lost:
                rate += crew.link_rate
            else:
                rate, lost = rate + crew.line.rate, lost + crew.line.lost
        deadline, last = (sequences + lost) / rate, deadline * (1 + 1e-9)
    return deadline


def _busiest(loads: _Loads, rival: Training | None) -> float:
    if not (loads and rival):
        return max(loads.values(), default=0.0)
    streams, sync = rival.streams, rival.sync
    return max([own + min(own, streams.get(i, 0.0) + sync.get(i, 0.0)) for i, own in loads.items()])
