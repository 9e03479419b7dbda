"""`profile --from`: detects what each file holds, then imports the nodes, their GPUs and their links."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from hetrl.errors import InputError
from hetrl.profiler.importers import listed_resources, ray_resources
from hetrl.profiler.importers.bandwidth import (
    NetworkLinks,
    all_reduce_flaw,
    all_reduce_weight,
    apply_all_reduce,
    apply_topology,
)
from hetrl.profiler.importers.cluster_builder import ClusterBuilder
from hetrl.profiler.importers.formats import (
    amd_smi,
    iperf,
    kubernetes,
    nccl,
    perftest,
    ray_nodes,
    ray_totals,
    slurm,
    smi_csv,
    smi_text,
    smi_topo,
)
from hetrl.profiler.importers.formats.gpu_list import GpuList
from hetrl.profiler.importers.formats.iperf import IperfTest
from hetrl.profiler.importers.formats.listed_node import ListedNode
from hetrl.profiler.importers.formats.nccl import Collective
from hetrl.profiler.importers.formats.perftest import RdmaTest
from hetrl.profiler.importers.formats.ray_nodes import RayNode
from hetrl.profiler.importers.formats.ray_totals import RayTotals
from hetrl.profiler.importers.formats.smi_topo import GpuTopology
from hetrl.profiler.importers.gpu_identifier import GpuIdentifier
from hetrl.profiler.importers.gpu_inventory import GpuReport, NodeReports, take_inventory
from hetrl.profiler.importers.node_resolver import NodeResolver
from hetrl.profiler.importers.tool_output import (
    AMD_QUERY,
    QUERY,
    GpuInfo,
    ToolOutput,
    ToolResult,
    outputs_in,
    read_outputs,
    tally,
)
from hetrl.spec.cluster import Cluster
from hetrl.spec.fields import read_name
from hetrl.spec.wording import either, show, within

_F = TypeVar("_F", bound=ToolResult)

_PASTED = "the pasted text"
_PARSERS: tuple[Callable[[ToolOutput], Iterable[ToolResult]], ...] = (
    smi_csv.parse,
    smi_text.parse,
    smi_topo.parse,
    amd_smi.parse,
    nccl.parse,
    iperf.parse,
    perftest.parse,
    slurm.parse,
    kubernetes.parse,
    ray_nodes.parse,
    ray_totals.parse,
)
_COMMANDS = (
    *("`nvidia-smi`", AMD_QUERY, slurm.COMMAND, kubernetes.COMMAND, ray_nodes.COMMAND),
    *(nccl.COMMAND, iperf.COMMAND, perftest.COMMAND),
)


@dataclass(frozen=True)
class ImportOptions:
    node: str | None = None
    region: str | None = None
    link: tuple[str, str] | None = None  # two regions, or two nodes
    gpus: Sequence[str] = ()  # what the GPUs are that the files do not identify

    def __post_init__(self) -> None:
        given = {"node": [self.node], "region": [self.region], "link": self.link or (), "gpu": self.gpus}
        for option, names in given.items():
            with within(f"--{option}"):
                for name in names:
                    if name is not None:
                        read_name(name)


def import_files(paths: Sequence[str], options: ImportOptions, earlier: Cluster | None = None) -> Cluster:
    """The cluster that the files describe, or `earlier` with what they add. Their order does not matter."""
    results = [found for path in dict.fromkeys(paths) for found in read_results(path)]
    return _imported(results, options, earlier)


def import_text(text: str, options: ImportOptions, earlier: Cluster | None = None) -> Cluster:
    """The same for what was pasted. It reads no file."""
    return _imported(_results(outputs_in(text, _PASTED), _PASTED), options, earlier)


def is_tool_output(text: str) -> bool:
    try:
        return bool(_results(outputs_in(text, _PASTED), _PASTED))
    except InputError:
        return False


def _imported(results: Sequence[ToolResult], options: ImportOptions, earlier: Cluster | None) -> Cluster:
    builder = _Import(results, options, earlier).run(uses_labels=True)
    with suppress(InputError):  # no links may join the regions of the labels; any other fault comes again
        return builder.finish()
    return _Import(results, options, earlier).run(uses_labels=False).finish()


class _Import:
    def __init__(
        self, results: Sequence[ToolResult], options: ImportOptions, earlier: Cluster | None
    ) -> None:
        self._results, self._options = results, options
        self._builder = ClusterBuilder(earlier)
        self._resolver = NodeResolver(self._builder, options.node)
        self._network = NetworkLinks(self._builder, self._resolver, options.link)
        self._seen: defaultdict[str, NodeReports] = defaultdict(NodeReports)

    def run(self, uses_labels: bool) -> ClusterBuilder:
        listed, on_ray = self._place_listed_nodes(), self._place_ray_nodes() or self._place_lone_node()
        topologies = self._place_machines()
        tests = [
            (test, self._place_test(test)) for test in sorted(self._all(Collective), key=all_reduce_weight)
        ]
        self._take_inventories()
        self._check_use()
        self._set_regions()
        listed_resources.use_regions(self._builder, {**listed, **on_ray}, uses_labels)
        for name, own in listed.items():
            listed_resources.use_listed_node(self._builder, name, own)
        for name, node in on_ray.items():
            ray_resources.use_ray_node(self._builder, name, node)
        for name, topology in topologies:
            apply_topology(self._builder, name, topology)
        for test, nodes in tests:
            apply_all_reduce(self._builder, self._network, test, nodes)
        self._network.use_transfers(self._all(IperfTest))
        self._network.use_rdma(self._all(RdmaTest))
        for totals in self._all(RayTotals):
            ray_resources.use_totals(self._builder, totals)
        return self._builder

    def _all(self, kind: type[_F]) -> list[_F]:
        return [found for found in self._results if isinstance(found, kind)]

    def _place_listed_nodes(self) -> dict[str, ListedNode]:
        named = {}
        for node in listed_resources.usable(self._builder, self._all(ListedNode)):
            name = self._resolver.match(node.host) or node.host
            named[self._resolver.register(name, node.aliases, has_gpus=bool(node.cards))] = node
            self._seen[name].schedulers.append(GpuReport(node, list(node.cards)))
        return named

    def _place_ray_nodes(self) -> dict[str, RayNode]:
        nodes = self._all(RayNode)
        named = self._resolver.register_ray(ray_resources.living(nodes))
        for name, node in named.items():
            self._seen[name].schedulers.append(GpuReport(node, node.cards))
        if nodes:
            ray_resources.note_absent(self._builder, nodes, named)
        return named

    def _place_lone_node(self) -> dict[str, RayNode]:
        for totals in self._all(RayTotals):
            if node := totals.only_node:
                (name,) = self._resolver.register_ray([node])
                self._seen[name].schedulers.append(GpuReport(totals, node.cards))
                return {name: node}
        return {}

    def _place_machines(self) -> list[tuple[str, GpuTopology]]:
        tests = [test for test in self._all(Collective) if len(test.hosts) == 1]
        results = [*self._all(GpuList), *self._all(GpuTopology), *tests]
        guesses = [not self._resolver.is_named(found) for found in results]
        topologies = []
        for found, name, is_guess in zip(results, self._resolver.place(results), guesses, strict=True):
            seen = self._seen[name]
            if isinstance(found, GpuList):
                self._builder.notes.record(name, found)
                seen.is_guess = is_guess and not seen.schedulers
                seen.lists.append(found)
            elif isinstance(found, GpuTopology):
                seen.topologies.append(GpuReport(found, [GpuInfo()] * len(found.paths)))
                topologies.append((name, found))
            elif isinstance(found, Collective):
                seen.tests += [GpuReport(found, cards) for cards in found.hosts.values()]
        return topologies

    def _place_test(self, test: Collective) -> list[str]:
        """The nodes that it ran on, as far as they are known."""
        if len(test.hosts) == 1:
            return [name for name, seen in self._seen.items() if any(s.source is test for s in seen.tests)]
        for host in test.hosts if self._resolver.is_empty else ():
            self._resolver.register(host)
        known = {node: cards for host, cards in test.hosts.items() if (node := self._resolver.match(host))}
        for node, cards in known.items():
            self._seen[node].tests.append(GpuReport(test, cards))
        return list(known)

    def _take_inventories(self) -> None:
        cards = [card for seen in self._seen.values() for card in seen.cards]
        identifier = GpuIdentifier(self._builder, self._options.gpus, cards)
        for name, seen in self._seen.items():
            take_inventory(self._builder, identifier, name, seen)
        names = [gpu for node in self._builder.machines for gpu in self._builder.gpu_names(node)]
        if not names:
            raise _no_gpu(self._results[0])
        for offered in identifier.offered:
            if not any(identifier.is_same(offered, name) for name in set(names)):
                raise InputError(
                    f"the files leave no GPU open to be {offered}: they have {tally(names)}", "--gpu"
                )

    def _check_use(self) -> None:
        """Refuse an option or a file that would have no effect."""
        if not self._seen and len(self._all(RayTotals)) == len(self._results):
            raise _no_gpu(self._results[0])
        if (
            self._options.link
            and not any(isinstance(found, IperfTest | RdmaTest) for found in self._results)
            and all(len(t.hosts) == 1 for t in self._all(Collective))
        ):
            raise InputError(
                "no file here measures a link; add what iperf3 printed, or leave it out", "--link"
            )
        if (node := self._resolver.chosen) and not self._builder.node(node):
            problem = f"the cluster has no node {show(node)}, and no file here lists its GPUs"
            raise InputError(f"{problem}; check the name, or add the output of {QUERY}", "--node")

    def _set_regions(self) -> None:
        if not (region := self._options.region):
            return
        chosen = self._resolver.chosen
        if not chosen and not self._seen:
            raise InputError("no file here describes a node; name one with --node", "--region")
        for name in filter(None, (*self._seen, chosen)):
            if not chosen or name == chosen or not self._builder.node(name).get("region"):
                self._builder.set_node(name, "region", region)


def _no_gpu(result: ToolResult) -> InputError:
    if isinstance(result, RayTotals):
        problem = "Totals only do not say what GPUs each node has"
        return result.refusal(f"{problem}; give the output of {ray_nodes.COMMAND}")
    problem = "That leaves a cluster's GPUs unknown"
    if isinstance(result, RayNode | ListedNode):
        problem = "No living node in its list has a GPU"
    elif isinstance(result, Collective):
        problem = "Its list of devices is not whole, which leaves the GPUs unknown"
        if flaw := all_reduce_flaw(result):
            problem += f", and {flaw}"
    return result.refusal(f"{problem}; add the output of {QUERY}, or name a spec to update with --into")


def read_results(path: str) -> list[ToolResult]:
    return _results(read_outputs(path), path)


def _results(outputs: Sequence[ToolOutput], path: str) -> list[ToolResult]:
    try:
        results = [found for output in outputs for parse in _PARSERS for found in parse(output)]
    except InputError as error:
        raise InputError(error.problem, error.field, path) from None
    if not results:
        raise InputError(_why_not([line for output in outputs for line in output.lines]), source=path)
    return results


def _why_not(lines: list[str]) -> str:
    if any(line.lstrip().startswith(("nodes:", '"nodes":', '{"nodes":')) for line in lines):
        return "looks like a cluster spec; to update it, give it with --into"
    problem = "holds no table or result that HetRL reads" if any(lines) else "is empty"
    return f"{problem}; give the output of {either(_COMMANDS)}"
