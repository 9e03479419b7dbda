"""Imports what a scheduler says of its nodes besides their GPUs: their state, memory and regions."""

from collections.abc import Mapping, Sequence

from hetrl.nodes.matching import region_of
from hetrl.profiler.importers.cluster_builder import CLUSTER, ClusterBuilder
from hetrl.profiler.importers.formats.listed_node import ListedNode
from hetrl.profiler.importers.formats.ray_nodes import RayNode
from hetrl.profiler.importers.tool_output import some


def usable(builder: ClusterBuilder, nodes: Sequence[ListedNode]) -> list[ListedNode]:
    """Each once, as the list that says most has it, and without those that can take no job."""
    flaws = {node.host: node.flaw for node in nodes if node.flaw}
    if nodes:
        builder.notes.forget(CLUSTER, "states")
    if flaws:
        left_out = some(f"{host} ({flaw})" for host, flaw in flaws.items())
        builder.notes.warn(CLUSTER, "states", f"nothing was taken from {left_out}")
    best: dict[str, ListedNode] = {}
    for node in (node for node in nodes if node.host not in flaws):
        best[node.host] = max(best.get(node.host, node), node, key=lambda own: bool(own.memory_gib))
    return list(best.values())


def use_listed_node(builder: ClusterBuilder, name: str, node: ListedNode) -> None:
    builder.notes.record(name, node)
    if node.memory_gib:
        builder.set_node(name, "host_memory_gib", node.memory_gib)


def use_regions(
    builder: ClusterBuilder, nodes: Mapping[str, RayNode | ListedNode], uses_labels: bool
) -> None:
    """Give nodes with no region the one in their labels, or warn that the labels were not used."""
    labels = {name: region_of(node.labels) for name, node in nodes.items() if node.cards}
    regions = {
        name: label for name, label in labels.items() if label and not builder.node(name).get("region")
    }
    if nodes:
        builder.notes.forget(CLUSTER, "regions")
    if uses_labels:
        for name, region in regions.items():
            builder.set_node(name, "region", region)
    elif regions:
        problem = f"the nodes' labels ({some(sorted({*regions.values()}))}) are not used"
        reason = "since no known links would join all the nodes, so plans take them to be close"
        remedy = "import the list again with iperf3's runs between the regions, or write regions and links"
        builder.notes.warn(CLUSTER, "regions", f"{problem}, {reason}; {remedy}")
