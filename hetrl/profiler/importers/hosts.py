"""What Ray says of nodes, besides their GPUs."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence

from hetrl.nodes.matching import region_of
from hetrl.profiler.importers.draft import Draft
from hetrl.profiler.importers.finding import some
from hetrl.profiler.importers.formats.ray_nodes import COMMAND, RayNode
from hetrl.profiler.importers.formats.ray_totals import RayTotals
from hetrl.spec.wording import counted

_CLUSTER = "the cluster"
_MEMORY = "host_memory_gib"
_VERL_CPUS_PER_GPU = 3
_RAY_LIST_LIMIT = 100


def use_ray_node(draft: Draft, name: str, node: RayNode) -> None:
    draft.notes.record(name, node)
    if node.memory_gib and not draft.node(name).get(_MEMORY):
        draft.set_node(name, _MEMORY, node.memory_gib)
        draft.notes.assume("Ray's nodes", _MEMORY, "what Ray hands out, which is less than a machine has")
    draft.notes.forget(name, "CPUs")
    if node.cpus < (needed := _VERL_CPUS_PER_GPU * node.gpus):
        needs = (
            f"a verl pool of its {counted(node.gpus, 'GPU')} needs {needed}, and `hetrl apply` {node.gpus}"
        )
        draft.notes.warn(name, "CPUs", f"Ray has {node.cpus}, but {needs}; start Ray with more --num-cpus")


def living(nodes: Sequence[RayNode]) -> list[RayNode]:
    """Each once, though several files list it."""
    found: dict[tuple[str, str], RayNode] = {}
    for node in nodes:
        if node.alive and (node.host or (node.id, node.address) not in found):
            found[node.id, node.address] = node
    return list(found.values())


def note_absent(draft: Draft, nodes: Sequence[RayNode], named: Container[str]) -> None:
    """A node that was started again is listed as dead too."""
    alive = {node.host or node.address for node in nodes if node.alive}
    draft.notes.forget(_CLUSTER, "nodes")
    if dead := sorted({node.host or node.address for node in nodes} - alive):
        draft.notes.warn(_CLUSTER, "nodes", f"nothing was taken from Ray's dead ones, {some(dead)}")
    if others := [name for name in draft.machines if name not in named]:
        problem = f"the spec keeps {some(others)}, though Ray has no living node by such a name"
        draft.notes.warn(_CLUSTER, "nodes", f"{problem}; remove any that is gone, or is now there twice")
    # Only `ray.nodes()`, which has no limit, gives host names.
    if _RAY_LIST_LIMIT in Counter(node.path for node in nodes if not node.host).values():
        problem = f"Ray's list has {_RAY_LIST_LIMIT} nodes, which is where it stops unless told otherwise"
        draft.notes.warn(_CLUSTER, "nodes", f"{problem}; give the output of {COMMAND}")


def use_regions(draft: Draft, nodes: Mapping[str, RayNode], uses_labels: bool) -> None:
    """Those of their labels, for the nodes that have none. A spec cannot hold regions that no link joins."""
    labels = {name: region_of(node.labels) for name, node in nodes.items() if node.gpus}
    regions = {name: label for name, label in labels.items() if label and not draft.node(name).get("region")}
    if nodes:
        draft.notes.forget(_CLUSTER, "regions")
    if uses_labels:
        for name, region in regions.items():
            draft.set_node(name, "region", region)
    elif regions:
        problem = f"Ray's labels ({some(sorted({*regions.values()}))}) are not used"
        reason = "since no known links would join all the nodes, so plans take them to be close"
        remedy = "import the list again with iperf3's runs between the regions, or write regions and links"
        draft.notes.warn(_CLUSTER, "regions", f"{problem}, {reason}; {remedy}")


def use_totals(draft: Draft, totals: RayTotals) -> None:
    draft.notes.record(_CLUSTER, totals)
    draft.notes.forget(_CLUSTER, "GPUs")
    if (gpus := sum(len(draft.gpu_names(name)) for name in draft.machines)) != totals.gpus:
        draft.notes.warn(_CLUSTER, "GPUs", f"Ray has {totals.gpus}, and the spec {gpus}")
    if totals.free_gpus is not None and totals.free_gpus < totals.gpus:
        draft.notes.warn(_CLUSTER, "GPUs", f"{totals.free_gpus:g} of Ray's {totals.gpus} were free")
    if totals.pending_gpus:
        problem = f"a placement group was waiting for {totals.pending_gpus:g} on one node"
        draft.notes.warn(_CLUSTER, "GPUs", problem)
