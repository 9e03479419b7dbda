"""Where verl's pools land when nothing pins them."""

from collections.abc import Mapping
from typing import get_args

from hetrl.backends.verl.keys import POOLS
from hetrl.backends.verl.launch import Pool
from hetrl.errors import NoFitError
from hetrl.spec.cluster import Cluster
from hetrl.spec.wording import counted
from hetrl.verl.placement import Group, Placement, PoolName

_Free = dict[str, list[int]]  # each node's GPUs


def place(pools: Mapping[PoolName, Pool], cluster: Cluster, precision: str) -> Placement:
    """Ray may choose any nodes with room. This takes the first, in the spec's order."""
    free = {
        machine.name: [index for index, gpu in enumerate(machine.gpus) if gpu.bf16 or precision != "bf16"]
        for machine in cluster.machines
    }
    unable = sum(len(machine.gpus) for machine in cluster.machines) - sum(map(len, free.values()))
    placement: Placement = {}
    for name in get_args(PoolName):
        if name not in pools:
            continue
        if _room(free, pools[name].group_size) < pools[name].groups:
            raise _no_room(name, pools[name], free, list(placement), unable)
        placement[name] = _take(free, pools[name])
    return placement


def _room(free: _Free, group_size: int) -> int:
    return sum(len(gpus) // group_size for gpus in free.values())


def _take(free: _Free, pool: Pool) -> tuple[Group, ...]:
    groups: list[Group] = []
    for node, gpus in free.items():
        while len(gpus) >= pool.group_size and len(groups) < pool.groups:
            groups.append(Group(node, tuple(gpus[: pool.group_size])))
            del gpus[: pool.group_size]
    return tuple(groups)


def _no_room(name: PoolName, pool: Pool, free: _Free, placed: list[PoolName], unable: int) -> NoFitError:
    total = sum(map(len, free.values()))
    left = f" left by the {' and '.join(placed)} pool{'s' * (len(placed) > 1)}" if placed else ""
    asked = f"the {name} pool ({_setting(name, pool)})"
    if total < pool.gpus:
        problem = (
            f"verl would stop: {asked} needs {counted(pool.gpus, 'GPU')}, and the cluster has {total}{left}"
        )
    else:
        problem = (
            f"verl would wait for ever: {asked} needs {counted(pool.groups, 'group')} of {pool.group_size} "
            f"GPUs, each on one node, and the GPUs{left} hold {_room(free, pool.group_size)}"
        )
    if unable:
        problem += f", not counting {counted(unable, 'GPU')} that cannot run bf16"
    remedy = f"use {_setting(name, _nearest(pool, free))}" if total else "free some GPUs for it"
    error = NoFitError(f"{problem}; {remedy}")
    error.proven = True
    return error


def _nearest(pool: Pool, free: _Free) -> Pool:
    """The most GPUs up to those asked for, in the largest groups."""
    sizes = range(1, min(pool.gpus, max(map(len, free.values()))) + 1)
    shapes = (Pool(min(_room(free, size), pool.gpus // size), size) for size in sizes)
    return max(shapes, key=lambda shape: (shape.gpus, shape.group_size))


def _setting(name: PoolName, pool: Pool) -> str:
    return f"{POOLS[name]}.n_gpus_per_node={pool.group_size} {POOLS[name]}.nnodes={pool.groups}"
