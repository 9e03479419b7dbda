"""Warnings about GPUs, buses and links that are much slower than their peers."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from statistics import median_high
from typing import TypeVar

from hetrl.profiler.live.cluster_probe import ProbeResults
from hetrl.profiler.live.gpu_grouping import spec_figures
from hetrl.profiler.live.measurements import best_gbps
from hetrl.profiler.live.network_probe import NEAR_MS, REGION_SLOWDOWN

_Item = TypeVar("_Item")

# What each is called, its unit, and the share of the usual figure under which it is flagged.
_GPU_FIGURES = {
    "tflops": ("matmuls", "TFLOP/s", 0.8),
    "memory_gbyte_s": ("memory", "GB/s", 0.7),
    "host_gbyte_s": ("copies from the host", "GB/s", 0.6),
}
_LINK_SHARE = 0.6


def straggler_warnings(results: ProbeResults) -> Iterator[str]:
    yield from _gpus(results)
    models = {node: tuple(results.devices[p].name for p in results.gpus_on(node)) for node in results.nodes}
    buses = {node: bus.median for node in results.nodes if (bus := results.buses.get(node))}
    for node, own, usual in _under(_LINK_SHARE, buses, models.get):
        yield f"{node} is slow: its all-reduce gives {own:.3g} GB/s, and that of like nodes {usual:.3g}."
    for members in results.regions.values():
        nics = {node: gbps for node in members if (gbps := best_gbps(results.routes[node]))}
        for node, own, usual in _under(_LINK_SHARE, nics, models.get):
            yield f"{node} is slow: its network gives {own:.3g} Gbit/s, and that of like nodes {usual:.3g}."
        yield from _pairs(results, nics)
    yield from _far_pairs(results)
    yield from _isolated_nodes(results)


def _under(
    share: float, figures: Mapping[_Item, float], kind: Callable[[_Item], Hashable]
) -> Iterator[tuple[_Item, float, float]]:
    """Yield each item under `share` of its kind's median, with its own figure and that median."""
    kinds = defaultdict(list)
    for item, figure in figures.items():
        kinds[kind(item)].append(figure)
    usual = {key: median_high(found) for key, found in kinds.items()}
    for item, figure in figures.items():
        if figure < share * usual[kind(item)]:
            yield item, figure, usual[kind(item)]


def _gpus(results: ProbeResults) -> Iterator[str]:
    figures = {gpu_ref: spec_figures(results, gpu_ref) for gpu_ref in results.gpu_refs}
    faults = defaultdict(list)
    for key, (what, unit, share) in _GPU_FIGURES.items():
        own_figures = {gpu_ref: found[key] for gpu_ref, found in figures.items()}
        for gpu_ref, own, usual in _under(share, own_figures, lambda gpu_ref: results.devices[gpu_ref].name):
            faults[gpu_ref].append(f"{what} {own:.3g} against {usual:.3g} {unit}")
    for gpu_ref, found in faults.items():
        yield f"{gpu_ref} is slower than the usual {results.devices[gpu_ref].name}: {', '.join(found)}."


def _pairs(results: ProbeResults, nics: Mapping[str, float]) -> Iterator[str]:
    for a in nics:
        for b, route in results.routes[a].items():
            if route and a < b and route.gbps.median < _LINK_SHARE * (both := min(nics[a], nics.get(b, 0.0))):
                own = f"{route.gbps.median:.3g} Gbit/s"
                yield f"The link from {a} to {b} is slow: {own}, though both reach {both:.3g} with others."


def _far_pairs(results: ProbeResults) -> Iterator[str]:
    """Find slow pairs between regions, among those that were timed without competing traffic."""
    for region_link in results.region_links.values():
        for (a, b), route in region_link.other_pairs.items():
            limits = region_link.alone.gbps.median, best_gbps(results.routes[a]), best_gbps(results.routes[b])
            if route.gbps.median < _LINK_SHARE * min(limits):
                figures = f"{route.gbps.median:.3g} Gbit/s, where another pair has {limits[0]:.3g}"
                yield f"The link from {a} to {b} is slow: {figures}."


def _isolated_nodes(results: ProbeResults) -> Iterator[str]:
    """Find nearby nodes that form a region of their own, which suggests a bad cable or NIC."""
    for (first, second), region_link in results.region_links.items():
        route, sizes = region_link.alone, [len(results.regions[region]) for region in (first, second)]
        (node, other) = region_link.pair if sizes[0] == 1 else region_link.pair[::-1]
        usual = best_gbps(results.routes[other])
        near = route.least_latency_ms <= NEAR_MS and not results.resources[node].region
        if near and min(sizes) == 1 < max(sizes) and REGION_SLOWDOWN * route.gbps.median < usual:
            figures = f"{route.gbps.median:.3g} Gbit/s to {other}, which has {usual:.3g} with others"
            yield f"{node} is close by, but has a region to itself: {figures}. Is its NIC at fault?"
