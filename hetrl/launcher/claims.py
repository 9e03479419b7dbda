"""Matches a plan's nodes to Ray's, and says which GPUs to reserve on each."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from hetrl.backends.torch.engine.training_job import planned_gpus
from hetrl.errors import RunError
from hetrl.nodes.listing import await_nodes
from hetrl.nodes.matching import LiveNode, check_free, find_nodes
from hetrl.spec.plan import Plan


class Claim(NamedTuple):
    """The GPUs that a run needs on one node."""

    name: str  # in the plan
    node: LiveNode
    indexes: Sequence[int]  # of its GPUs


def claims(plan: Plan, nodes: Sequence[LiveNode]) -> list[Claim]:
    """Match the plan's nodes to Ray's. Raise `RunError` naming every node that lacks resources."""
    wanted = defaultdict(list)
    for name, _, index in (gpu.partition(":") for gpu in planned_gpus(plan)):
        wanted[name].append(int(index))
    found = find_nodes(wanted, nodes, lambda name, node: _check_capacity(node, wanted[name]))
    return [Claim(name, node, wanted[name]) for name, node in found.items()]


def await_claims(plan: Plan, seconds: float) -> list[Claim]:
    return await_nodes(lambda nodes: claims(plan, nodes), seconds)


def _check_capacity(node: LiveNode, indexes: Sequence[int]) -> None:
    if max(indexes) >= node.gpus:
        needs = f"{len(indexes)} of its GPUs, up to number {max(indexes)}"
        raise RunError(f"the plan needs {needs}, and Ray has {node.gpus} there")
    check_free(node, len(indexes), len(indexes), "one for each GPU")
