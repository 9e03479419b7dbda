"""What the counting programme knows of links: weights must reach their users, and gradients their copies."""

from itertools import combinations

from hetrl.cost.evaluator import WEIGHT_USERS
from hetrl.cost.gradients import outward_rate
from hetrl.cost.spread import layer_bytes
from hetrl.cost.transfers import inward_rate, local_move_seconds
from hetrl.solver.ilp.counted import Counted
from hetrl.solver.ilp.programme import Linear, add_up
from hetrl.solver.ilp.sides import Sides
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
    # Tied embeddings may be in the replicas' own times already.
    tied = work.tied * work.value_bytes * work.model.embedding_parameters / counted.horizon
    widening = work.updates * work.gradient_bytes / work.value_bytes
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
    if trainer in counted.tables.mixes and Sides.known(counted.tables.patterns[trainer]):
        _limit_held(counted, trainer, held)
    for a, b in combinations(regions, 2):
        both = programme.number(1)
        programme.require(both >= held[a] + held[b] - 1)
        syncing = widening * (size * both - tied) / min(outward_rate(topology, a), outward_rate(topology, b))
        programme.require(table.seconds[trainer] >= counted.demands[trainer].time + syncing)
        for wants in wanted:
            programme.require(crossing >= size / max(inward[a], inward[b]) * (wants[a] + wants[b] - 1 - both))


def _limit_held(counted: Counted, trainer: Task, held: dict[int, Linear]) -> None:
    """A single replica has no more layers in a region than its GPUs there can compute in the time."""
    demand, patterns = counted.demands[trainer], counted.tables.patterns[trainer]
    speeds = Sides(patterns).speeds * counted.horizon / patterns.work.sequences
    work, parameters = patterns.work, layer_bytes(patterns.work).sum() / patterns.work.value_bytes
    heaviest = work.model.layers * max(work.model.layer_parameters) / parameters
    outer = 1 - sum(work.model.layer_parameters) / parameters
    longer = counted.timetable.seconds[trainer] - demand.time
    for region, part in held.items():
        times = (
            time + size * longer for time, size in zip(demand.gpu_time, counted.kinds.sizes, strict=True)
        )
        computed = add_up(speed * time for speed, time in zip(speeds[:, region].tolist(), times, strict=True))
        counted.programme.require(part <= float(heaviest) * computed + float(outer) + 1 - demand.single)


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
