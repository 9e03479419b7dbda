"""Rates of GPU buses, NICs and links, from nccl-tests, iperf3, perftest and `nvidia-smi topo`."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from hetrl.catalog.gpus import Gpu
from hetrl.cost.constants import FABRIC_EFFICIENCY
from hetrl.cost.topology import gpu_link_gbyte_s
from hetrl.errors import InputError
from hetrl.profiler.importers.cluster_builder import ClusterBuilder
from hetrl.profiler.importers.formats import iperf, nccl, perftest
from hetrl.profiler.importers.formats.iperf import IperfTest
from hetrl.profiler.importers.formats.nccl import Collective
from hetrl.profiler.importers.formats.perftest import RdmaTest
from hetrl.profiler.importers.formats.smi_topo import GpuTopology
from hetrl.profiler.importers.node_resolver import NodeResolver
from hetrl.profiler.importers.tool_output import ToolResult, some
from hetrl.spec.cluster import Machine
from hetrl.spec.limits import MIB
from hetrl.spec.wording import counted, show

_LOOPBACK = ("127.", "::1", "::ffff:127.")
_FAR_RTT_US = 2000  # longer than inside a data centre
_FULL_LOSS_PERCENT = 1  # with less, UDP did not fill the path

_BUS_KEY = "gpu_link_gbyte_s"

# One way, for one NVLink. The bridges of RTX and A40 cards bond four slower ones.
_NVLINK_GBYTE_S = 25
_BRIDGE_LINK_GBYTE_S = 14
_BRIDGE_LINKS = 4

# Of their full bus bandwidth, eight A100s reach 28% at 4 MiB, 67% at 32 MiB and 86% at 128 MiB.
_USABLE_BYTES = 32 * MIB
_AMPLE_BYTES = 128 * MIB


class LinkTarget(NamedTuple):
    """A node's NIC, or the link between two regions."""

    of: str
    regions: tuple[str, str] | None = None

    @property
    def key(self) -> str:
        return "gbps" if self.regions else "nic_gbps"


class NetworkLinks:
    def __init__(self, builder: ClusterBuilder, resolver: NodeResolver, link: tuple[str, str] | None) -> None:
        self._builder, self._resolver, self._link = builder, resolver, link

    def targets(self, test: Collective, nodes: Sequence[str]) -> list[LinkTarget]:
        """The NICs or the link that a test measured. --link does not apply to a test on one host."""
        named = [] if len(test.hosts) == 1 else self._named()
        return named or self._between(nodes or [self._resolver.default_node(test)], test)

    def use_all_reduce(self, test: Collective, targets: Sequence[LinkTarget]) -> None:
        """Set rates from a multi-node all-reduce. In a ring, bus bandwidth is each node's network rate."""
        for target in targets:
            self._set_rate(target, round(8 * test.largest.busbw, 2))
            reason = "the network, and not the bus inside a node, held back the all-reduce of several hosts"
            self._builder.notes.assume(target.of, target.key, reason)

    def use_transfers(self, transfers: Sequence[IperfTest]) -> None:
        found = defaultdict(list)
        for transfer in transfers:
            _check(transfer)
            for target in self._named() or self._between(self._nodes(transfer), transfer):
                self._builder.notes.record(target.of, transfer)
                found[target].append(transfer)
        for target, own in found.items():
            best = _representative(own)
            self._set_rate(target, best.bits_per_s / 1e9)
            if target.regions and (rtts := [transfer.rtt_us for transfer in own if transfer.rtt_us]):
                self._builder.set_link(target.regions, "latency_ms", min(rtts) / 2000)
            for warning in _rate_warnings(best, target):
                self._builder.notes.warn(target.of, target.key, warning)

    def use_rdma(self, tests: Sequence[RdmaTest]) -> None:
        """Each test is of one NIC, so a node's rate is the sum over its devices. NCCL prefers RDMA to TCP."""
        found: defaultdict[LinkTarget, dict[str, float]] = defaultdict(dict)
        for test in sorted(tests, key=lambda test: test.gbps):
            for target in self._named() or [LinkTarget(self._own_node(test))]:
                self._builder.notes.record(target.of, test)
                found[target][test.device] = test.gbps
        for target, rates in found.items():
            self._set_rate(target, round((max if target.regions else sum)(rates.values()), 2))
            if not target.regions:
                nics = f"{counted(len(rates), 'NIC')} ({some(sorted(rates))})"
                remedy = f"for each other one, add {perftest.COMMAND}"
                self._builder.notes.assume(target.of, target.key, f"it has only the {nics} tested; {remedy}")

    def _set_rate(self, target: LinkTarget, gbps: float) -> None:
        self._builder.notes.forget(target.of, target.key)
        if target.regions:
            self._builder.set_link(target.regions, target.key, gbps)
        else:
            self._builder.set_node(target.of, target.key, gbps, measured=True)

    def _nodes(self, transfer: IperfTest) -> list[str]:
        ends = [node for node in map(self._resolver.match, transfer.ends) if node]
        return ends if len(ends) == 2 else [self._own_node(transfer)]

    def _own_node(self, result: ToolResult) -> str:
        try:
            default_node = self._resolver.default_node(result)
        except InputError as error:
            raise InputError(
                f"{error.problem}, or --link with two regions or nodes", "", error.source
            ) from None
        if not self._builder.node(default_node):
            raise InputError(
                f"the cluster has no node {show(default_node)}; it has {some(self._builder.machines)}",
                "--node",
            )
        return default_node

    def _named(self) -> list[LinkTarget]:
        """The targets that --link names."""
        if not self._link:
            return []
        regions = self._builder.regions
        nodes = [None if end in regions else self._resolver.match(end) for end in self._link]
        for end, node in zip(self._link, nodes, strict=True):
            if not node and end not in regions:
                known = some([*sorted(regions), *self._builder.machines])
                raise InputError(
                    f"{show(end)} is neither a region nor a node; the cluster has {known}", "--link"
                )
        one, other = (
            self._region(node) if node else end for end, node in zip(self._link, nodes, strict=True)
        )
        if one != other and one and other:
            return [_link(one, other)]
        if one != other:
            bare = nodes[0] if other else nodes[1]
            remedy = f"give it one with --node {bare} --region NAME"
            raise InputError(
                f"{bare} has no region, and the other end is in {one or other}; {remedy}", "--link"
            )
        if None in nodes or nodes[0] == nodes[1]:
            raise InputError("needs two regions, or two nodes; for one node's NIC, give --node", "--link")
        return [LinkTarget(node) for node in nodes if node]

    def _between(self, nodes: Sequence[str], result: ToolResult) -> list[LinkTarget]:
        regions = sorted({region for node in nodes if (region := self._region(node))})
        if len(regions) > 2:
            raise result.refusal(f"It crossed {some(regions)}; say which link held it back with --link")
        return [_link(*regions)] if len(regions) == 2 else [LinkTarget(node) for node in dict.fromkeys(nodes)]

    def _region(self, node: str) -> str:
        return str(self._builder.node(node).get("region", ""))


def _link(one: str, other: str) -> LinkTarget:
    return LinkTarget(" and ".join(sorted((one, other))), (one, other))


def _check(transfer: IperfTest) -> None:
    if any(end.startswith(_LOOPBACK) for end in transfer.ends):
        raise transfer.refusal(f"That never left the machine; run {iperf.COMMAND} against another one")
    if transfer.lost_percent is not None and transfer.lost_percent < _FULL_LOSS_PERCENT:
        raise transfer.refusal(f"UDP with no loss only shows the rate that -b asked for; run {iperf.COMMAND}")


def _representative(transfers: Sequence[IperfTest]) -> IperfTest:
    """The best test of each direction, then the slower direction, of the best pair of hosts."""
    best = {each.ends: each for each in sorted(transfers, key=_rate)}
    return max((min(each, best.get(ends[::-1], each), key=_rate) for ends, each in best.items()), key=_rate)


def _rate(transfer: IperfTest) -> float:
    return transfer.bits_per_s


def _rate_warnings(transfer: IperfTest, target: LinkTarget) -> Iterator[str]:
    bound = f"{transfer.bits_per_s / 1e9:.3g} Gbit/s is only a lower bound"
    if transfer.lost_percent is not None:
        remedy = f"TCP may get less, so run {iperf.COMMAND}"
        yield f"comes from UDP, which lost {transfer.lost_percent:.3g}%; {remedy}"
    elif transfer.paced:
        yield f"{bound}, since -b held iperf3 back; run it without"
    elif transfer.streams == 1:
        limit = "its window" if transfer.retransmits == 0 else "its window, losses or one CPU"
        yield f"{bound}, since one stream is often limited by {limit}; run {iperf.COMMAND}"
    if not target.regions and (rtt := transfer.rtt_us or 0) > _FAR_RTT_US:
        yield f"an RTT of {rtt / 1e3:.3g} ms suggests a link between regions; if so, name them with --link"


def apply_topology(builder: ClusterBuilder, node: str, topology: GpuTopology) -> None:
    builder.notes.record(node, topology)
    gpus, groups, entry = _gpus(builder, node), topology.nvlink_groups, builder.node(node)
    is_whole = groups == [list(range(len(gpus)))]
    builder.notes.forget(node, "NVLink")
    if groups and not is_whole:
        problem = f"joins only the GPUs within each of {groups}"
        builder.notes.warn(node, "NVLink", f"{problem}; a node has one bus speed, so plans count on PCIe's")
    if len(gpus) < 2 or _BUS_KEY in (entry.get("measured") or ()):
        return
    if is_whole:
        peak = _nvlink_peak(gpus, topology)
        rate, reason = FABRIC_EFFICIENCY * peak, f"{FABRIC_EFFICIENCY:.0%} of its NVLinks' peak"
    else:
        peak = min(gpu.host_gbyte_s for gpu in gpus)
        rate = _default_bus_rate(node, [replace(gpu, link="pcie") for gpu in gpus])
        reason = "PCIe's usual rate, since NVLink does not join all its GPUs"
    if typed := not builder.notes.is_assumed(node, _BUS_KEY) and entry.get(_BUS_KEY):
        if typed <= peak:
            return
        reason += f" (the spec's {typed:g} was over the peak of {peak:g})"
    builder.notes.forget(node, _BUS_KEY)
    is_default = math.isclose(rate, _default_bus_rate(node, gpus))
    builder.set_node(node, _BUS_KEY, None if is_default else round(rate, 2))
    builder.notes.assume(node, _BUS_KEY, f"{rate:.3g}, {reason}; nccl-tests would measure it")


def _use_bus_all_reduce(builder: ClusterBuilder, node: str, test: Collective) -> None:
    """Set a node's bus rate, from a test that used no more GPUs than the node has."""
    gpus, busbw = _gpus(builder, node), test.largest.busbw
    is_whole = test.ranks == len(gpus) if test.ranks else test.compare_ranks(len(gpus)) == 0
    if not is_whole:
        # Some of the GPUs may be faster among themselves than all are, and hardly slower.
        is_slower = bool(test.hosts) and busbw < (
            builder.node(node).get(_BUS_KEY) or _default_bus_rate(node, gpus)
        )
        verdict = "all of them may be slower still" if is_slower else f"its {busbw:g} GB/s is not used"
        problem = f"did not run on all {counted(len(gpus), 'GPU')} of the node"
        builder.notes.warn(node, test.tool, f"{problem}, so {verdict}; run it with -g {len(gpus)}")
        if not is_slower:
            return
    builder.notes.forget(node, _BUS_KEY)
    builder.set_node(node, _BUS_KEY, busbw, measured=True)
    if not test.hosts:
        builder.notes.assume(
            node, _BUS_KEY, "nccl-tests, which does not list its devices, ran inside this node"
        )


def _gpus(builder: ClusterBuilder, node: str) -> list[Gpu]:
    return [builder.gpu(name) for name in builder.gpu_names(node)]


def _default_bus_rate(node: str, gpus: list[Gpu]) -> float:
    return gpu_link_gbyte_s(Machine(node, tuple(gpus)))


def _nvlink_peak(gpus: list[Gpu], topology: GpuTopology) -> float:
    """The peak NVLink rate. Behind a switch a GPU lists all its links to each peer, so the sum is capped."""
    links = min(map(sum, topology.nvlinks))
    if all(gpu.link == "nvlink" for gpu in gpus):
        return min(links * _NVLINK_GBYTE_S, *(gpu.link_gbyte_s for gpu in gpus))
    bonded = max(map(max, topology.nvlinks))
    return bonded * (_BRIDGE_LINK_GBYTE_S if bonded <= _BRIDGE_LINKS else _NVLINK_GBYTE_S)


def all_reduce_weight(test: Collective) -> tuple[int, int, float]:
    """A sort key that puts the more informative tests last."""
    return test.ranks or 0, test.largest.size, test.largest.busbw


def all_reduce_flaw(test: Collective) -> str | None:
    if test.largest.size < _USABLE_BYTES:
        return f"{test.largest.size / MIB:g} MiB is too small to show the link's speed"
    return None if test.largest.busbw else "one rank has nobody to talk to"


def apply_all_reduce(
    builder: ClusterBuilder, network: NetworkLinks, test: Collective, nodes: list[str]
) -> None:
    """Set a bus or network rate from an all-reduce. `nodes` are those that it is known to have run on."""
    targets = network.targets(test, nodes)
    of = targets[0].of
    for target in targets:
        builder.notes.record(target.of, test)
        builder.notes.forget(target.of, test.tool)
    if problem := all_reduce_flaw(test):
        builder.notes.warn(of, test.tool, f"{problem}, so it is not used; run {nccl.COMMAND}")
        return
    if len(targets) > 1 or targets[0].regions or _left_node(test, len(builder.gpu_names(of))):
        network.use_all_reduce(test, targets)
    else:
        _use_bus_all_reduce(builder, of, test)
    if (size := test.largest.size) < _AMPLE_BYTES:
        builder.notes.warn(of, test.tool, f"{size / MIB:g} MiB is small, and gives a lower bound; add -e 4G")


def _left_node(test: Collective, gpus: int) -> bool:
    return not gpus or len(test.hosts) > 1 or (test.ranks or 0) > gpus or test.compare_ranks(gpus) > 0
