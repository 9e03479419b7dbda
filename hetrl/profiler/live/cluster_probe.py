"""Runs every probe in order: the GPUs, the bus inside each node, then the network."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice, zip_longest
from typing import NamedTuple

from hetrl.nodes.cores import threads_each
from hetrl.profiler.live.measurements import DeviceInfo, Figures, GpuRef, HostInfo, LinkSpeed, Sample
from hetrl.profiler.live.network_probe import NetworkProbe, Pair, RegionLink, find_regions
from hetrl.profiler.live.prober_pool import ProbeGroup, ProberPool
from hetrl.spec.limits import MAX_REGIONS
from hetrl.spec.wording import counted

Tell = Callable[[str], None]


class NodeResources(NamedTuple):
    """What is known of a node before it is probed."""

    gpus: int
    cpus_each: int = 1
    region: str = ""


@dataclass
class ProbeResults:
    """Everything that was measured. Only the nodes in `regions` completed every probe."""

    resources: Mapping[str, NodeResources]
    excluded: Mapping[str, str]
    cuda: bool = False
    hosts: dict[str, HostInfo] = field(default_factory=dict)
    devices: dict[GpuRef, DeviceInfo] = field(default_factory=dict)
    figures: dict[GpuRef, Figures] = field(default_factory=dict)
    buses: dict[str, Sample | None] = field(default_factory=dict)  # None where the all-reduce failed
    regions: Mapping[str, Sequence[str]] = field(default_factory=dict)
    routes: Mapping[str, Mapping[str, LinkSpeed | None]] = field(default_factory=dict)
    region_links: Mapping[Pair, RegionLink] = field(default_factory=dict)

    @property
    def nodes(self) -> list[str]:
        kept = {node for nodes in self.regions.values() for node in nodes}
        return [node for node in self.resources if node in kept]

    @property
    def gpu_refs(self) -> list[GpuRef]:
        """The GPUs that were measured."""
        return [gpu_ref for node in self.nodes for gpu_ref in self.gpus_on(node)]

    def gpus_on(self, node: str) -> list[GpuRef]:
        return [
            gpu_ref
            for gpu in range(self.resources[node].gpus)
            if (gpu_ref := GpuRef(node, gpu)) in self.figures
        ]

    @property
    def backend(self) -> str:
        return "NCCL" if self.cuda else "gloo"


def probe_cluster(pool: ProberPool, resources: Mapping[str, NodeResources], tell: Tell) -> ProbeResults:
    results = ProbeResults(resources, pool.excluded)
    _find_idle_gpus(pool, results)
    tell(f"Starting PyTorch on {counted(len(pool.probers), 'GPU')} of {counted(len(pool.nodes), 'node')}.")
    _identify(pool, results)
    _probe_gpus(pool, results, tell)
    if several := [node for node in pool.nodes if len(pool.on(node)) > 1]:
        tell(f"Timing an all-reduce inside {counted(len(several), 'node')}.")
    for batch in _rounds([pool.on(node)[0] for node in several], results):
        groups = [ProbeGroup(pool.on(gpu_ref.node)) for gpu_ref in batch]
        buses = pool.run_collective("link_probes:all_reduce", groups)
        results.buses.update(zip((gpu_ref.node for gpu_ref in batch), buses, strict=True))
    _probe_network(pool, results, tell)
    return results


def _find_idle_gpus(pool: ProberPool, results: ProbeResults) -> None:
    answers = pool.run({pool.on(node)[0]: ("host_probes:describe",) for node in pool.nodes})
    for (node, _), host in answers.items():
        results.hosts[node] = host
        for gpu_ref in pool.on(node):
            if (card := host.card(pool.probers[gpu_ref].gpu_id)) and card.busy:
                del pool.probers[gpu_ref]
        if not pool.on(node):
            pool.exclude(node, "all of its GPUs are busy")


def _identify(pool: ProberPool, results: ProbeResults) -> None:
    neighbours = Counter(results.hosts[gpu_ref.node].host_name for gpu_ref in pool.probers)

    def threads(node: str) -> int:
        host = results.hosts[node]
        return threads_each(results.resources[node].cpus_each, host.cores, neighbours[host.host_name])

    found = pool.run({gpu_ref: ("gpu_probes:identify", threads(gpu_ref.node)) for gpu_ref in pool.probers})
    for gpu_ref, device_info in found.items():
        card = results.hosts[gpu_ref.node].card(pool.probers[gpu_ref].gpu_id)
        others = card.used_gib if card and device_info.cuda else 0.0
        results.devices[gpu_ref] = device_info._replace(memory_gib=device_info.memory_gib - others)
    results.cuda = any(device_info.cuda for device_info in found.values())
    for gpu_ref, device_info in found.items():
        if results.cuda and not device_info.cuda:
            pool.exclude(gpu_ref.node, "PyTorch finds no GPU there; check its build and the driver")


def _probe_gpus(pool: ProberPool, results: ProbeResults, tell: Tell) -> None:
    """Probe each GPU. A node's GPUs copy from the host at the same time, as they do in a run."""
    for batch in _rounds(list(pool.probers), results):
        where = counted(len(batch), "GPU") if results.cuda else f"the CPU of {', '.join(map(str, batch))}"
        tell(f"Timing matmuls and memory on {where}.")
        computed = pool.run(dict.fromkeys(batch, ("gpu_probes:compute",)))
        for gpu_ref, copied in pool.run(dict.fromkeys(batch, ("gpu_probes:host_copy",))).items():
            results.figures[gpu_ref] = computed[gpu_ref] | copied


def _rounds(gpu_refs: Sequence[GpuRef], results: ProbeResults) -> Iterator[list[GpuRef]]:
    """Batch the devices to probe: all GPUs at once, but CPUs on one host in turn, as they would compete."""
    queues: dict[object, list[GpuRef]] = defaultdict(list)
    for gpu_ref in gpu_refs:
        queues[gpu_ref if results.cuda else results.hosts[gpu_ref.node].host_name].append(gpu_ref)
    return ([gpu_ref for gpu_ref in batch if gpu_ref] for batch in zip_longest(*queues.values()))


def _probe_network(pool: ProberPool, results: ProbeResults, tell: Tell) -> None:
    def measure(entries: Sequence[Sequence[Pair]], sockets: bool) -> dict[tuple[Pair, ...], LinkSpeed | None]:
        groups = [_probe_group(pool, pairs, results.cuda) for pairs in entries]
        return dict(
            zip(map(tuple, entries), pool.run_collective("link_probes:route", groups, sockets), strict=True)
        )

    def has_rdma(pairs: Sequence[Pair]) -> bool:
        nodes = {node for pair in pairs for node in pair}
        return nodes <= set(pool.nodes) and any(results.hosts[node].rdma for node in nodes)

    def probe(entries: Sequence[Sequence[Pair]]) -> list[LinkSpeed | None]:
        alive = set(pool.nodes)
        able = [pairs for pairs in entries if all(alive.issuperset(pair) for pair in pairs)]
        found = measure(able, sockets=False)
        # Which nodes an RDMA network joins shows only by trying it.
        if results.cuda and (failed := [own for own in able if not found[tuple(own)] and has_rdma(own)]):
            found |= measure(failed, sockets=True)
        if able:
            tell(_progress(able, list(found.values())))
        return [found.get(tuple(pairs)) for pairs in entries]

    network = NetworkProbe(probe, pool.nodes)
    labels = {
        node: node_resources.region
        for node, node_resources in results.resources.items()
        if node_resources.region
    }
    if len(set(labels.values())) >= MAX_REGIONS:  # more than a spec holds, with one for the rest
        labels = {}
    nodes: list[str] | None = None
    while nodes != pool.nodes:  # a node that is lost on the way may have misled the search
        nodes = pool.nodes
        network.keep(nodes)
        results.regions = find_regions(nodes, labels, network)
        results.region_links = network.region_links(results.regions)
        if nodes == pool.nodes:
            _keep_largest(pool, network.components())
    results.routes = network.routes


def _keep_largest(pool: ProberPool, components: Sequence[set[str]]) -> None:
    kept = max(
        components, key=lambda nodes: sum(gpu_ref.node in nodes for gpu_ref in pool.probers), default=set()
    )
    for node in pool.nodes:
        if node not in kept:
            pool.exclude(
                node, "it could not talk to the others; open the ports between them, or raise --wait"
            )


def _probe_group(pool: ProberPool, pairs: Sequence[Pair], cuda: bool) -> ProbeGroup:
    """Build a probe group with one flow per GPU, since each may have its own NIC."""
    ranks: dict[GpuRef, int] = {}
    flows = []
    for pair in pairs:
        ends = [pool.on(node)[: None if cuda else 1] for node in pair]
        for a, b in islice(zip(*map(cycle, ends), strict=True), max(map(len, ends))):
            flows.append((ranks.setdefault(a, len(ranks)), ranks.setdefault(b, len(ranks))))
    return ProbeGroup(list(ranks), (flows,))


def _progress(entries: Sequence[Sequence[Pair]], routes: Sequence[LinkSpeed | None]) -> str:
    names = " with ".join(f"{a} to {b}" for a, b in entries[0])
    rates = sorted(route.gbps.median for route in routes if route)
    if len(entries) == 1 or not rates:
        return f"Link {names}: {f'{rates[0]:.3g} Gbit/s' if rates else 'failed'}."
    return f"Links {names} and {len(entries) - 1} more: {rates[0]:.3g} to {rates[-1]:.3g} Gbit/s."
