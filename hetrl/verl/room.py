"""Whether Ray's nodes have what verl will ask of them."""

from collections import Counter
from collections.abc import Sequence

from hetrl.errors import RunError
from hetrl.nodes.matching import LiveNode, check_free, find_nodes
from hetrl.verl.placement import Placement, PoolName

_BUNDLE_CPUS: dict[PoolName, int] = {"trainer": 3, "rollout": 2, "reward": 3}
_CPUS_RULE = "as verl takes {trainer} with each GPU, or {rollout} in a rollout pool".format(**_BUNDLE_CPUS)


def find_room(placement: Placement, nodes: Sequence[LiveNode]) -> dict[str, LiveNode]:
    """Each node of the placement, by its name there. Raises `RunError` with every one that is short."""
    gpus, cpus = _needs(placement)
    return find_nodes(gpus, nodes, lambda name, node: check_free(node, gpus[name], cpus[name], _CPUS_RULE))


def queue_hosts(placement: Placement, nodes: Sequence[LiveNode], units: int) -> list[LiveNode]:
    """For the storage units of verl's queue, which take a CPU each: the trainer's nodes, while they have one.

    The queue would spread them over every node, be it far away, full, or a head that has no CPUs.
    """
    found, (_, cpus) = find_room(placement, nodes), _needs(placement)
    taken = {found[name].id: count for name, count in cpus.items()}
    trainers = {found[group.node].id for group in placement["trainer"]}
    seats = sorted(
        (node.id not in trainers, node.id not in taken, turn, place)
        for place, node in enumerate(nodes)
        if node.alive
        for turn in range(min(units, node.free_cpus - taken.get(node.id, 0)))
    )
    if len(seats) < units:
        raise RunError(
            f"verl's queue needs {units} CPUs beside those of the pools, and Ray has {len(seats)} free"
        )
    return [nodes[place] for *_, place in seats[:units]]


def _needs(placement: Placement) -> tuple[Counter[str], Counter[str]]:
    """The GPUs and the CPUs of each node."""
    gpus, cpus = Counter[str](), Counter[str]()
    for pool, groups in placement.items():
        for group in groups:
            gpus[group.node] += len(group.gpus)
            cpus[group.node] += len(group.gpus) * _BUNDLE_CPUS[pool]
    return gpus, cpus
