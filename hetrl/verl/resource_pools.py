"""Assigns a placement's GPUs to verl's resource pools, and checks that Ray's nodes can hold them."""

import re
from collections import Counter, deque
from collections.abc import Sequence
from itertools import groupby

from hetrl.errors import RunError
from hetrl.nodes.matching import LiveNode, check_free, find_nodes
from hetrl.spec.wording import counted
from hetrl.verl.placement import Group, Placement, PoolName

_WHOLE_POOLS: dict[str, PoolName] = {
    "global_pool": "trainer",
    "trainer_pool": "trainer",  # as the experimental trainers call it
    "reward_pool": "reward",
}
_REPLICA = re.compile(r"rollout_pool_\d+")
_REMEDY = "launch with the overrides that were exported with this placement, or plan again"

_BUNDLE_CPUS: dict[PoolName, int] = {"trainer": 3, "rollout": 2, "reward": 3}
_CPUS_RULE = "as verl takes {trainer} with each GPU, or {rollout} in a rollout pool".format(**_BUNDLE_CPUS)


class PoolAssigner:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        # Replicas ask in order, but their numbers start after those of any on the trainer's GPUs.
        self._unused = deque((node, index) for node, gpus in placement.get("rollout", ()) for index in gpus)

    def assign(self, name: str, sizes: Sequence[int]) -> Sequence[Group]:
        """Return the GPUs for verl's pool `name`, which asks for groups of these `sizes`."""
        pool = "rollout" if _REPLICA.fullmatch(name) else _WHOLE_POOLS.get(name)
        if not pool or pool not in self._placement:
            raise RunError(f"verl asks for {name}, and the placement has no such pool; {_REMEDY}")
        groups = self._replica(sizes) if pool == "rollout" else self._placement[pool]
        if (planned := [len(group.gpus) for group in groups]) != list(sizes):
            has = f"the placement has {_shape(planned)} for it"
            raise RunError(f"verl asks for {name} as {_shape(sizes)}, and {has}; {_REMEDY}")
        return groups

    def _replica(self, sizes: Sequence[int]) -> list[Group]:
        """Take the next rollout GPUs for one replica. A group that would span nodes is split."""
        groups = []
        for size in sizes:
            taken = [self._unused.popleft() for _ in range(min(size, len(self._unused)))]
            for node, gpus in groupby(taken, key=lambda gpu: gpu[0]):
                groups.append(Group(node, tuple(index for _, index in gpus)))
        return groups


def _shape(sizes: Sequence[int]) -> str:
    runs = (f"{len(list(run))} x {counted(size, 'GPU')}" for size, run in groupby(sizes))
    return " and ".join(runs) or "no GPU left"


def find_pool_nodes(placement: Placement, nodes: Sequence[LiveNode]) -> dict[str, LiveNode]:
    """Find each node of the placement. Raise `RunError` naming all that lack GPUs or CPUs."""
    gpus, cpus = _needs(placement)
    return find_nodes(gpus, nodes, lambda name, node: check_free(node, gpus[name], cpus[name], _CPUS_RULE))


def queue_hosts(placement: Placement, nodes: Sequence[LiveNode], units: int) -> list[LiveNode]:
    """Choose a node for each storage unit of verl's queue, which takes a CPU. The trainer's come first.

    The queue would spread them over every node, be it far away, full, or a head that has no CPUs.
    """
    found, (_, cpus) = find_pool_nodes(placement, nodes), _needs(placement)
    taken = {found[name].id: count for name, count in cpus.items()}
    trainers = {found[group.node].id for group in placement["trainer"]}
    slots = sorted(
        (node.id not in trainers, node.id not in taken, turn, index)
        for index, node in enumerate(nodes)
        if node.alive
        for turn in range(min(units, node.free_cpus - taken.get(node.id, 0)))
    )
    if len(slots) < units:
        raise RunError(
            f"verl's queue needs {units} CPUs beside those of the pools, and Ray has {len(slots)} free"
        )
    return [nodes[index] for *_, index in slots[:units]]


def _needs(placement: Placement) -> tuple[Counter[str], Counter[str]]:
    """The GPUs and the CPUs of each node."""
    gpus, cpus = Counter[str](), Counter[str]()
    for pool, groups in placement.items():
        for group in groups:
            gpus[group.node] += len(group.gpus)
            cpus[group.node] += len(group.gpus) * _BUNDLE_CPUS[pool]
    return gpus, cpus
