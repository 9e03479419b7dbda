"""What the counting programme knows of links: weights must reach their users, and gradients their copies."""

from itertools import combinations

from hetrl.cost.evaluator import WEIGHT_USERS
from hetrl.cost.spread import layer_bytes
from hetrl.cost.topology import Topology
from hetrl.cost.transfers import inward_rate, local_move_seconds
from hetrl.solver.ilp.counted import Counted
from hetrl.solver.ilp.programme import Linear, add_up
from hetrl.spec.workload import Task

# Past this many regions, only the worst connected are charged for.
_MOST_REGIONS = 12


def charge_links(counted: Counted) -> None:
    for trainer, users in WEIGHT_USERS.items():
        if trainer in counted.gpus:
            _charge(counted, trainer, [user for user in users if user in counted.gpus])


def _charge(counted: Counted, trainer: Task, users: list[Task]) -> None:
    programme, table, topology = counted.programme, counted.timetable, counted.evaluator.topology
    work, pools = counted.evaluator.works[trainer], counted.kinds.classes
    moved = programme.flag()
    crossing = table.moves[trainer] - local_move_seconds(topology, work, 0.0) / counted.horizon * moved
    programme.require(crossing >= 0)
    for user in users:
        for own, trainers, pool in zip(counted.gpus[user], counted.gpus[trainer], pools, strict=True):
            programme.require(own <= trainers + pool.size * moved)
    if len(topology.regions) == 1:
        return

    inward = {region: inward_rate(topology, region) for region in range(len(topology.regions))}
    regions = sorted(inward, key=inward.__getitem__)[:_MOST_REGIONS]
    size = float(layer_bytes(work).sum()) / counted.horizon
    gradients = size * work.updates * work.gradient_bytes / work.value_bytes
    wanted = [_local_replicas(counted, user, regions) for user in users]
    # The part of the model that the trainer has a whole copy of, in a region and in both of two.
    held = {region: programme.number(1) for region in regions}
    for region, local in _local_replicas(counted, trainer, regions).items():
        there = (
            n for n, pool in zip(counted.gpus[trainer], pools, strict=True) if pool.site.region == region
        )
        programme.require(held[region] >= local)
        programme.require(held[region] <= add_up(there))
        for wants in wanted:
            programme.require(wants[region] - held[region] <= moved)
            programme.require(crossing >= size / inward[region] * (wants[region] - held[region]))
    for a, b in combinations(regions, 2):
        both = programme.number(1)
        programme.require(both >= held[a] + held[b] - 1)
        syncing = gradients / min(_outward_rate(topology, a), _outward_rate(topology, b)) * both
        programme.require(table.seconds[trainer] >= counted.demands[trainer].time + syncing)
        for wants in wanted:
            programme.require(crossing >= size / max(inward[a], inward[b]) * (wants[a] + wants[b] - 1 - both))


def _local_replicas(counted: Counted, task: Task, regions: list[int]) -> dict[int, Linear]:
    """Whether each region has one. In a region that has none, no GPU serves a local pattern."""
    programme, pools = counted.programme, counted.kinds.classes
    local = {region: programme.flag() for region in regions}
    for kind, needed in zip(counted.kinds.all, counted.demands[task].local_gpus, strict=True):
        serving = {index: programme.number() for index in kind.classes}
        for index, gpus in serving.items():
            programme.require(gpus <= counted.gpus[task][index])
            programme.require(gpus <= pools[index].size * local.get(pools[index].site.region, 1))
        programme.require(add_up(serving.values()) >= needed)
    return local


def _outward_rate(topology: Topology, region: int) -> float:
    """Of all its routes at once. Those that begin to share on one link have that link's rate between them."""
    nodes = int((topology.region_of == region).sum())
    routes = [route for other, route in enumerate(topology.routes[region]) if other != region]
    shared = dict(route.shared[0] for route in routes if route.shared)
    return sum(shared.values()) + nodes * sum(route.node_rate for route in routes if not route.shared)
