"""Matches a plan's nodes to Ray's, and says which GPUs to reserve on each."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from hetrl.backends.torch.engine.training_job import planned_gpus, spot_nodes
from hetrl.errors import RunError
from hetrl.nodes.listing import Queued, await_nodes
from hetrl.nodes.matching import LiveNode, check_free, find_node, find_nodes
from hetrl.spec.plan import Plan


class Claim(NamedTuple):
    """The GPUs that a run needs on one node."""

    name: str  # in the plan
    node: LiveNode
    indexes: Sequence[int]  # of its GPUs


def claims(plan: Plan, nodes: Sequence[LiveNode]) -> list[Claim]:
    """Match the plan's nodes to Ray's. Raise `RunError` with what they lack. Spot nodes may be missing."""
    wanted, spot = _wanted(plan), spot_nodes(plan)
    lasting = [name for name in wanted if name not in spot]
    found = find_nodes(lasting, nodes, lambda name, node: _check_capacity(node, wanted[name]))
    for name in spot:
        with suppress(RunError):
            found[name] = claim_of(plan, name, nodes).node
    return [Claim(name, found[name], indexes) for name, indexes in wanted.items() if name in found]


def claim_of(plan: Plan, name: str, nodes: Sequence[LiveNode]) -> Claim:
    _check_capacity(node := find_node(name, nodes), indexes := _wanted(plan)[name])
    return Claim(name, node, indexes)


def await_claims(plan: Plan, seconds: float, queued: Queued = None) -> list[Claim]:
    return await_nodes(lambda nodes: claims(plan, nodes), seconds, queued)


def _wanted(plan: Plan) -> dict[str, list[int]]:
    wanted = defaultdict(list)
    for name, _, index in (gpu.partition(":") for gpu in planned_gpus(plan)):
        wanted[name].append(int(index))
    return wanted


def _check_capacity(node: LiveNode, indexes: Sequence[int]) -> None:
    if max(indexes) >= node.gpus:
        needs = f"{len(indexes)} of its GPUs, up to number {max(indexes)}"
        raise RunError(f"the plan needs {needs}, and Ray has {node.gpus} there")
    check_free(node, len(indexes), len(indexes), "one for each GPU")
