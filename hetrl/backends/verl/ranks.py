"""A plan's GPUs as verl's pools, each in the order of its ranks."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby

from hetrl.backends.verl.arranging import ROLE_OF
from hetrl.errors import InputError
from hetrl.spec.cluster import Machine
from hetrl.spec.plan import Plan, TaskPlan
from hetrl.spec.workload import Task
from hetrl.verl.placement import Group, Placement, PoolName


def placement_of(plan: Plan) -> Placement:
    """Raises `InputError` if the tasks do not fall into pools."""
    pools: dict[PoolName, list[str]] = {"trainer": _in_rank_order(plan.tasks["actor_train"])}
    trainers = set(pools["trainer"])
    for name in plan.workload.models:
        gpus = _in_rank_order(plan.tasks[name])
        if set(gpus) != trainers:
            pools[_own_pool(plan, name, set(gpus), pools)] = gpus
    if "rollout" in pools and "reward" in plan.tasks and "reward" not in pools:
        raise InputError("with rollout apart, verl needs GPUs for the reward model alone", "tasks.reward")
    placement = {name: _groups(gpus) for name, gpus in pools.items()}
    _check_indexes(placement, {machine.name: machine for machine in plan.cluster.machines})
    return placement


def _in_rank_order(task: TaskPlan) -> list[str]:
    """Stage by stage. The replicas of a shard group are neighbours."""
    groups = list(dict.fromkeys(replica.shard_group for replica in task.replicas))
    replicas = sorted(task.replicas, key=lambda replica: groups.index(replica.shard_group))
    depth = max(len(replica.stages) for replica in replicas)
    return [
        gpu for stage in range(depth) for r in replicas for own in r.stages[stage:][:1] for gpu in own.gpus
    ]


def _own_pool(plan: Plan, name: Task, gpus: set[str], pools: Mapping[PoolName, Sequence[str]]) -> PoolName:
    field = f"tasks.{name}"
    if name in ROLE_OF:
        counts = f"it has {len(gpus)} GPUs, {len(gpus & set(pools['trainer']))} of them among actor_train's"
        raise InputError(f"verl runs it on just the GPUs that train the actor, and {counts}", field)
    for pool, others in pools.items():
        if shared := gpus & set(others):
            problem = f"shares {len(shared)} of its {len(gpus)} GPUs with the {pool}, which has {len(others)}"
            raise InputError(f"{problem}; verl gives it all of the trainer's GPUs, or GPUs of its own", field)
    if name == "rollout" and plan.workload.mode == "sync":
        raise InputError("has GPUs of its own, which verl allows only with `mode: async`", field)
    return "rollout" if name == "rollout" else "reward"


def _groups(gpus: Sequence[str]) -> tuple[Group, ...]:
    """verl takes every group to be as large as the first."""
    places = [(node, int(index)) for node, _, index in (gpu.rpartition(":") for gpu in gpus)]
    size = math.gcd(*(len(list(run)) for _, run in groupby(node for node, _ in places)))
    runs = (places[start : start + size] for start in range(0, len(places), size))
    return tuple(Group(run[0][0], tuple(index for _, index in run)) for run in runs)


def _check_indexes(placement: Placement, machines: Mapping[str, Machine]) -> None:
    """Ray hands out a node's GPUs from the first, and verl cannot ask for others."""
    groups = [group for own in placement.values() for group in own]
    used = Counter(group.node for group in groups for _ in group.gpus)
    for group in groups:
        gpus = machines[group.node].gpus
        if len(set(gpus)) > 1 and group.gpus != tuple(range(len(gpus))):
            remedy = "it can use that node only whole, in order, in a pool whose other groups are as large"
            raise InputError(
                f"{group.node} has unlike GPUs, among which verl cannot choose; {remedy}", "tasks"
            )
        if max(group.gpus) >= used[group.node]:
            remedy = f"use GPUs 0 to {used[group.node] - 1} there"
            raise InputError(f"verl cannot choose GPU {max(group.gpus)} of {group.node}; {remedy}", "tasks")
