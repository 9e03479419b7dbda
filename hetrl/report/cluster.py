"""A profiled cluster, with what was measured and what is assumed."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rich.console import Group
from rich.table import Column
from rich.text import Text

from hetrl.catalog.gpus import Gpu
from hetrl.cost import constants
from hetrl.cost.topology import gpu_link_gbyte_s, host_memory_gib, nic_gbps
from hetrl.report.text import TIMES, figure, grid, headings, line, paragraph
from hetrl.spec.cluster import Cluster, Link, Machine, Node
from hetrl.spec.profile import Profile
from hetrl.spec.wording import counted

_MOST_ROWS = 12
_NOTHING = "-"
_LEGEND = "* measured, ~ assumed. Other figures are from the catalog or the spec."


def cluster_view(cluster: Cluster) -> Group:
    gpus = [gpu for machine in cluster.machines for gpu in machine.gpus]
    totals = f"{counted(len(cluster.machines), 'node')} · {counted(len(gpus), 'GPU')}"
    return Group(
        line(f"{cluster.name} · {totals}" if cluster.name else totals, "bold"),
        *_table(("Node", "GPUs", "Region"), ("NIC Gbit/s", "Bus GB/s", "RAM GiB"), _node_rows(cluster)),
        *_table(("GPU",), ("TFLOPS", "GiB", "GB/s", "Host GB/s"), list(map(_gpu_row, dict.fromkeys(gpus)))),
        *_table(("Link",), ("Gbit/s", "One way ms"), list(map(_link_row, cluster.links))),
        "",
        paragraph(_LEGEND, "dim"),
        *_assumptions(cluster.profile or Profile()),
    )


def _table(names: Sequence[str], figures: Sequence[str], rows: list[list[str]]) -> Iterator[Group]:
    """In a narrow terminal the names are folded, so that no figure is cut."""
    if not rows:
        return
    table = grid(*(Column() for _ in names), *(Column(justify="right", no_wrap=True) for _ in figures))
    table.add_row(*headings(*names, *figures))
    for row in rows[:_MOST_ROWS]:
        table.add_row(*map(paragraph, row))
    yield Group("", table, *_more(len(rows)))


def _assumptions(profile: Profile) -> Iterator[Group]:
    if not profile.assumptions:
        return
    table = grid(Column(), Column(ratio=1))
    for assumption in profile.assumptions[:_MOST_ROWS]:
        table.add_row(line("•"), paragraph(assumption))
    yield Group("", *headings("Assumptions"), table, *_more(len(profile.assumptions)))


def _more(count: int) -> Iterator[Text]:
    if count > _MOST_ROWS:
        yield line(f"and {count - _MOST_ROWS:,} more, which the spec lists", "dim")


def _node_rows(cluster: Cluster) -> list[list[str]]:
    """Nodes that would read alike share a row."""
    machines = {machine.name: machine for machine in cluster.machines}
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for node in cluster.nodes:
        alike[_node_cells(node, machines[node.names[0]])] += node.names
    return [
        [", ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1:,} more", *cells]
        for cells, names in alike.items()
    ]


def _node_cells(node: Node, machine: Machine) -> tuple[str, ...]:
    def cell(key: str, given: float | None, default: float | None) -> str:
        return _marked(given or default, measured=key in (node.measured or ()), assumed=given is None)

    kinds = Counter(gpu.name for gpu in machine.gpus)
    return (
        ", ".join(f"{count} {TIMES} {name}" for name, count in kinds.items()) or _NOTHING,
        machine.region or _NOTHING,
        cell("nic_gbps", node.nic_gbps, nic_gbps(machine) if kinds else None),
        cell("gpu_link_gbyte_s", node.gpu_link_gbyte_s, gpu_link_gbyte_s(machine) if node.gpus > 1 else None),
        cell("host_memory_gib", node.host_memory_gib, host_memory_gib(machine) if kinds else None),
    )


def _gpu_row(gpu: Gpu) -> list[str]:
    def cell(key: str, value: float | None) -> str:
        return _marked(value, measured=key in gpu.measured, assumed=key in gpu.assumed)

    only_fp32 = "fp32_tflops" in gpu.measured and "tflops" not in gpu.measured
    return [
        gpu.name,
        f"fp32 {cell('fp32_tflops', gpu.fp32_tflops)}" if only_fp32 else cell("tflops", gpu.tflops),
        cell("memory_gib", gpu.memory_gib),
        cell("memory_gbyte_s", gpu.memory_gbyte_s),
        cell("host_gbyte_s", gpu.host_gbyte_s),
    ]


def _link_row(link: Link) -> list[str]:
    measured = link.measured or ()
    latency = constants.DEFAULT_LINK_LATENCY_MS if link.latency_ms is None else link.latency_ms
    return [
        " and ".join(link.between) + (", for each node" if link.per_node else ""),
        _marked(link.gbps, measured="gbps" in measured, assumed=False),
        _marked(latency, measured="latency_ms" in measured, assumed=link.latency_ms is None),
    ]


def _marked(value: float | None, *, measured: bool, assumed: bool) -> str:
    if value is None:
        return _NOTHING
    return ("~" if assumed else "*" if measured else "") + figure(value)
