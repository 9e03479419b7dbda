"""Imports Ray's memory, CPUs and totals."""

from collections import Counter
from collections.abc import Container, Sequence

from hetrl.profiler.importers.cluster_builder import CLUSTER, ClusterBuilder
from hetrl.profiler.importers.formats.ray_nodes import COMMAND, RayNode
from hetrl.profiler.importers.formats.ray_totals import RayTotals
from hetrl.profiler.importers.tool_output import some
from hetrl.spec.wording import counted

_MEMORY = "host_memory_gib"
_VERL_CPUS_PER_GPU = 3
_RAY_LIST_LIMIT = 100


def use_ray_node(builder: ClusterBuilder, name: str, node: RayNode) -> None:
    builder.notes.record(name, node)
    if node.memory_gib and not builder.node(name).get(_MEMORY):
        builder.set_node(name, _MEMORY, node.memory_gib)
        builder.notes.assume("Ray's nodes", _MEMORY, "what Ray hands out, which is less than a machine has")
    builder.notes.forget(name, "CPUs")
    if node.cpus < (needed := _VERL_CPUS_PER_GPU * node.gpus):
        needs = (
            f"a verl pool of its {counted(node.gpus, 'GPU')} needs {needed}, and `hetrl apply` {node.gpus}"
        )
        builder.notes.warn(name, "CPUs", f"Ray has {node.cpus}, but {needs}; start Ray with more --num-cpus")


def living(nodes: Sequence[RayNode]) -> list[RayNode]:
    """The live nodes, without duplicates."""
    found: dict[tuple[str, str], RayNode] = {}
    for node in nodes:
        if node.alive and (node.host or (node.id, node.address) not in found):
            found[node.id, node.address] = node
    return list(found.values())


def note_absent(builder: ClusterBuilder, nodes: Sequence[RayNode], named: Container[str]) -> None:
    """Warn of nodes that are dead or absent from Ray's list. A restarted node is also listed as dead."""
    alive = {node.host or node.address for node in nodes if node.alive}
    builder.notes.forget(CLUSTER, "nodes")
    if dead := sorted({node.host or node.address for node in nodes} - alive):
        builder.notes.warn(CLUSTER, "nodes", f"nothing was taken from Ray's dead ones, {some(dead)}")
    if others := [name for name in builder.machines if name not in named]:
        problem = f"the spec keeps {some(others)}, though Ray has no living node by such a name"
        builder.notes.warn(CLUSTER, "nodes", f"{problem}; remove any that is gone, or is now there twice")
    # Only `ray.nodes()`, which has no limit, gives host names.
    if _RAY_LIST_LIMIT in Counter(node.path for node in nodes if not node.host).values():
        problem = f"Ray's list has {_RAY_LIST_LIMIT} nodes, which is where it stops unless told otherwise"
        builder.notes.warn(CLUSTER, "nodes", f"{problem}; give the output of {COMMAND}")


def use_totals(builder: ClusterBuilder, totals: RayTotals) -> None:
    builder.notes.record(CLUSTER, totals)
    builder.notes.forget(CLUSTER, "GPUs")
    if (gpus := sum(len(builder.gpu_names(name)) for name in builder.machines)) != totals.gpus:
        builder.notes.warn(CLUSTER, "GPUs", f"Ray has {totals.gpus}, and the spec {gpus}")
    if totals.free_gpus is not None and totals.free_gpus < totals.gpus:
        builder.notes.warn(CLUSTER, "GPUs", f"{totals.free_gpus:g} of Ray's {totals.gpus} were free")
    if totals.pending_gpus:
        problem = f"a placement group was waiting for {totals.pending_gpus:g} on one node"
        builder.notes.warn(CLUSTER, "GPUs", problem)
