"""Whether Ray's nodes have what verl will ask of them."""

from collections import Counter
from collections.abc import Sequence

from hetrl.nodes.matching import LiveNode, check_free, find_nodes
from hetrl.verl.placement import Placement, PoolName

_BUNDLE_CPUS: dict[PoolName, int] = {"trainer": 3, "rollout": 2, "reward": 3}
_CPUS_RULE = "as verl takes {trainer} with each GPU, or {rollout} in a rollout pool".format(**_BUNDLE_CPUS)


def find_room(placement: Placement, nodes: Sequence[LiveNode]) -> dict[str, LiveNode]:
    """Each node of the placement, by its name there. Raises `RunError` with every one that is short."""
    gpus, cpus = Counter[str](), Counter[str]()
    for pool, groups in placement.items():
        for group in groups:
            gpus[group.node] += len(group.gpus)
            cpus[group.node] += len(group.gpus) * _BUNDLE_CPUS[pool]
    return find_nodes(gpus, nodes, lambda name, node: check_free(node, gpus[name], cpus[name], _CPUS_RULE))
