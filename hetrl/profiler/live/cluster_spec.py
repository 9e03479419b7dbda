"""Builds a cluster spec from probe results, noting what was measured, assumed and left out."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from statistics import mode
from typing import Any

from hetrl.errors import RunError
from hetrl.profiler.live.cluster_probe import ProbeResults
from hetrl.profiler.live.gpu_grouping import GpuGrouping, catalog_name, group_gpus
from hetrl.profiler.live.measurements import Figures, GpuRef, LinkSpeed, best_gbps, rounded
from hetrl.profiler.live.network_probe import Pair, RegionLink
from hetrl.profiler.live.stragglers import straggler_warnings
from hetrl.spec.cluster import Cluster
from hetrl.spec.limits import MAX_REGIONS
from hetrl.spec.load import load_cluster

_MOST_ENTRIES = 3_000  # of each kind, which keeps the largest cluster's spec within the limit on its size
_NOISY_SPREAD = 0.25


def cluster_of(results: ProbeResults, warnings: Sequence[str] = ()) -> Cluster:
    left_out = [f"{node} is left out: {reason}." for node, reason in results.excluded.items()]
    if not results.nodes:
        raise RunError("\n  ".join(["no node could be profiled", *left_out]))
    grouping = group_gpus(results)
    readings = [
        *islice(_node_readings(results), _MOST_ENTRIES),
        *islice(_link_readings(results), _MOST_ENTRIES),
    ]
    problems = [*warnings, *left_out, *_failures(results), *straggler_warnings(results), *_noise(readings)]
    nodes = [_node(results, node, grouping) for node in results.nodes]
    return load_cluster(
        {
            "nodes": nodes
            + [{"name": name, "gpus": 0} for name, own in results.resources.items() if not own.gpus],
            "links": [_link(regions, region_link) for regions, region_link in results.region_links.items()],
            "gpu_types": grouping.types,
            "profile": {
                "readings": readings,
                "assumptions": [*islice(_assumptions(results, grouping), _MOST_ENTRIES)],
                "warnings": problems[:_MOST_ENTRIES],
            },
        }
    )


def _node(results: ProbeResults, node: str, grouping: GpuGrouping) -> dict[str, Any]:
    node_resources, bus = results.resources[node], results.buses.get(node)
    gpus = [
        grouping.of.get(gpu_ref) or _type_of_busy_gpu(results, gpu_ref, grouping)
        for gpu_ref in _all_gpus(results, node)
    ]
    figures = {
        "nic_gbps": best_gbps(results.routes[node]),
        "gpu_link_gbyte_s": bus and bus.median,
        "host_memory_gib": results.hosts[node].memory_gib,
    }
    measured = {key: rounded(figure) for key, figure in figures.items() if figure}
    region = next(region for region, nodes in results.regions.items() if node in nodes)
    return {
        "name": node,
        "gpu": gpus[0] if len(set(gpus)) == 1 else gpus,
        "gpus": node_resources.gpus,
        "region": region if len(results.regions) > 1 or node_resources.region else None,
        **measured,
        "measured": [*measured],
    }


def _all_gpus(results: ProbeResults, node: str) -> list[GpuRef]:
    return [GpuRef(node, gpu) for gpu in range(results.resources[node].gpus)]


def _type_of_busy_gpu(results: ProbeResults, gpu_ref: GpuRef, grouping: GpuGrouping) -> str:
    """Guess a busy GPU's type: the commonest of its model, the catalog's, or the commonest on its node."""
    if results.cuda and (card := results.hosts[gpu_ref.node].card(str(gpu_ref.gpu))):
        if alike := [kind for other, kind in grouping.of.items() if results.devices[other].name == card.name]:
            return mode(alike)
        if name := catalog_name(card.name):
            return name
    return mode(kind for other, kind in grouping.of.items() if other.node == gpu_ref.node)


def _link(regions: Pair, region_link: RegionLink) -> dict[str, Any]:
    routes = [region_link.alone, region_link.together] if region_link.shared else [region_link.alone]
    return {
        "between": list(regions),
        "gbps": rounded(max(route.gbps.median for route in routes if route)),
        "latency_ms": rounded(region_link.alone.latency_ms.median),
        "per_node": not region_link.shared,
        "measured": ["gbps", "latency_ms"],
    }


def _node_readings(results: ProbeResults) -> Iterator[dict[str, Any]]:
    for node in results.nodes:
        for gpu_ref in results.gpus_on(node):
            device_info = results.devices[gpu_ref]
            reading = _reading(
                str(gpu_ref), device_info.name + " (CPU)" * (not device_info.cuda), results.figures[gpu_ref]
            )
            reading["figures"] |= {"memory_gib": round(device_info.memory_gib, 2)} if device_info.cuda else {}
            yield reading
        if bus := results.buses.get(node):
            yield _reading(node, f"{results.backend} all-reduce", {"gpu_link_gbyte_s": bus})


def _link_readings(results: ProbeResults) -> Iterator[dict[str, Any]]:
    for (a, b), region_link in results.region_links.items():
        if region_link.together:
            yield _reading(
                f"{a} to {b}", f"{results.backend}, two pairs at once", {"gbps": region_link.together.gbps}
            )
    for (a, b), route in _routes(results).items():
        if route:
            yield _reading(
                f"{a} to {b}", results.backend, {"gbps": route.gbps, "latency_ms": route.latency_ms}
            )


def _routes(results: ProbeResults) -> dict[Pair, LinkSpeed | None]:
    nodes = set(results.nodes)
    return {
        (a, b): route for a in results.nodes for b, route in results.routes[a].items() if a < b and b in nodes
    }


def _reading(of: str, source: str, samples: Figures) -> dict[str, Any]:
    return {
        "of": of,
        "source": source,
        "figures": {name: rounded(sample.median) for name, sample in samples.items()},
        "spreads": {name: round(sample.spread, 3) for name, sample in samples.items()},
    }


def _assumptions(results: ProbeResults, grouping: GpuGrouping) -> Iterator[str]:
    if not results.cuda:
        yield "No GPU was measured. CPUs stand in, with their fp32 rate and half of the host's memory."
    for node in results.nodes:
        for gpu_ref in _all_gpus(results, node):
            if gpu_ref not in grouping.of:
                kind = _type_of_busy_gpu(results, gpu_ref, grouping)
                yield f"{gpu_ref} was busy, so it was left alone and is taken to be like any {kind}."
    for nodes in results.regions.values():
        if len(nodes) == 1 < len(results.regions):
            yield f"{nodes[0]} is alone in its region, so its NIC is taken to be as fast as its best link."
    for (a, b), region_link in results.region_links.items():
        if not region_link.together:
            yield f"The link from {a} to {b} was tried with one pair of nodes, and is taken to be shared."
        elif not region_link.shared:
            yield f"The link from {a} to {b} did not hold two pairs back, and is taken not to hold more back."
    if len(results.regions) == MAX_REGIONS:
        yield f"A spec has at most {MAX_REGIONS} regions, so the last holds every node that was left."


def _failures(results: ProbeResults) -> Iterator[str]:
    for node in results.nodes:
        if node in results.buses and not results.buses[node]:
            yield f"The all-reduce inside {node} failed, as a run may; its gpu_link_gbyte_s is a default."
    for (a, b), route in _routes(results).items():
        if not route:
            yield f"{a} and {b} could not talk over {results.backend}; open their ports, or raise --wait."


def _noise(readings: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Warn of noisy measurements. Latencies are always noisy, so they are skipped."""
    for reading in readings:
        spreads = {name: spread for name, spread in reading["spreads"].items() if name != "latency_ms"}
        if spreads[worst := max(spreads, key=spreads.__getitem__)] > _NOISY_SPREAD:
            yield f"{worst} of {reading['of']} varied by {spreads[worst]:.0%}; was something else running?"
