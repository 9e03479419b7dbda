"""Which GPUs a pool might take. verl gives every rank as much work, so a slow GPU may be best left out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hetrl.cost.topology import Topology
from hetrl.cost.work import Work
from hetrl.solver.ideal import ideal_speed
from hetrl.verl.placement import Group, Placement

Groups = tuple[Group, ...]

_SPEED_STEP = 1.1  # nodes within this ratio of each other are taken for one kind
_MOST_KINDS = 6


class Host(NamedTuple):
    """A node's free GPUs, which are its last."""

    name: str
    region: int
    start: int
    free: int
    speed: float  # of its slowest GPU, at the work in hand
    price: float  # of one GPU
    mixed: bool  # then it is taken whole or not at all, since verl cannot choose among its GPUs


def free_hosts(topology: Topology, work: Work, taken: Iterable[Group] = ()) -> list[Host]:
    used = Counter[str]()
    for group in taken:
        used[group.node] += len(group.gpus)
    hosts = []
    for node, machine in enumerate(topology.machines):
        gpus = [topology.index.get(f"{machine.name}:{gpu}") for gpu in range(len(machine.gpus))]
        if None not in gpus and (free := len(gpus) - used[machine.name]):
            sites = {int(topology.site_of[gpu]) for gpu in gpus if gpu is not None}
            speed = min(ideal_speed(work, topology.sites[site]) for site in sites)
            price, region = (machine.price_per_hour or 0.0) / len(gpus), int(topology.region_of[node])
            hosts.append(Host(machine.name, region, used[machine.name], free, speed, price, len(sites) > 1))
    return hosts


def lineups(topology: Topology, hosts: Sequence[Host]) -> list[tuple[Host, ...]]:
    """Lists of hosts, the most wanted first: each run of kinds, in one region or in those nearest to it."""
    quickest = sorted(hosts, key=lambda host: (-host.speed, -host.free, host.price))
    found: dict[tuple[Host, ...], None] = {}
    for regions in _neighbourhoods(topology, {host.region for host in hosts}):
        kinds = _kinds([host for host in quickest if host.region in regions])
        for first in range(len(kinds)):
            for last in range(first, len(kinds)):
                found[tuple(host for kind in kinds[first : last + 1] for host in kind)] = None
    return list(found)


def _neighbourhoods(topology: Topology, regions: set[int]) -> Iterator[set[int]]:
    for home in sorted(regions):
        nearest = sorted(regions, key=lambda other: -topology.route_rate[home, other])
        yield from (set(nearest[:count]) for count in sorted({1, 2, 3, len(regions) // 2 or 1, len(regions)}))


def _kinds(quickest: Sequence[Host]) -> list[list[Host]]:
    ratio = _SPEED_STEP
    while True:
        kinds: list[list[Host]] = []
        for host in quickest:
            if kinds and kinds[-1][0].speed <= ratio * host.speed:
                kinds[-1].append(host)
            else:
                kinds.append([host])
        if len(kinds) <= _MOST_KINDS:
            return kinds
        ratio *= _SPEED_STEP


def packings(lineup: Sequence[Host], gpus: int) -> Iterator[Groups]:
    """Equal groups: the largest that there can be, and the largest on the first hosts."""
    enough, count = [], 0
    for host in lineup:
        if count < gpus:
            enough.append(host)
            count += host.free
    sizes = [size for size in range(max(host.free for host in lineup), 0, -1) if gpus % size == 0]
    found = (
        next(filter(None, (_packed(hosts, gpus, size) for size in sizes)), None) for hosts in (lineup, enough)
    )
    return iter(dict.fromkeys(filter(None, found)))


def _packed(hosts: Sequence[Host], gpus: int, size: int) -> Groups | None:
    """Ranks go region by region, so that a pipeline crosses each link once."""
    groups = [
        (host.region, Group(host.name, tuple(range(start, start + size))))
        for host in hosts
        if not host.mixed or host.free == size
        for start in range(host.start, host.start + host.free - size + 1, size)
    ][: gpus // size]
    order = list(dict.fromkeys(region for region, _ in groups))
    groups.sort(key=lambda entry: order.index(entry[0]))
    return tuple(group for _, group in groups) if len(groups) == gpus // size else None


def sizes(most: int, legal: Callable[[int], bool], spacing: float) -> Iterator[int]:
    """From the largest down, each at least `spacing` times the next. A power of two is never passed over."""
    last = float("inf")
    for gpus in range(most, 0, -1):
        if (gpus * spacing <= last or gpus.bit_count() == 1) and legal(gpus):
            yield (last := gpus)


def alone(trainer: Groups) -> Placement:
    return {"trainer": trainer}


def gpu_count(groups: Groups) -> int:
    return len(groups) * len(groups[0].gpus)
