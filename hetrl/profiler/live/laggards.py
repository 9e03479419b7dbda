"""GPUs, buses and links that are much slower than their like."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from statistics import median_high
from typing import TypeVar

from hetrl.profiler.live.findings import best_gbps
from hetrl.profiler.live.gpu_kinds import spec_figures
from hetrl.profiler.live.regions import APART, NEAR_MS
from hetrl.profiler.live.survey import Survey

_Subject = TypeVar("_Subject")

# What each is called, its unit, and the share of the usual figure under which it is flagged.
_GPU_FIGURES = {
    "tflops": ("matrix products", "TFLOP/s", 0.8),
    "memory_gbyte_s": ("memory", "GB/s", 0.7),
    "host_gbyte_s": ("copies from the host", "GB/s", 0.6),
}
_LINK_SHARE = 0.6


def laggards(survey: Survey) -> Iterator[str]:
    yield from _gpus(survey)
    models = {node: tuple(survey.processors[p].name for p in survey.places_on(node)) for node in survey.nodes}
    buses = {node: bus.median for node in survey.nodes if (bus := survey.buses.get(node))}
    for node, own, usual in _under(_LINK_SHARE, buses, models.get):
        yield f"{node} is slow: its all-reduce gives {own:.3g} GB/s, and that of like nodes {usual:.3g}."
    for members in survey.regions.values():
        nics = {node: gbps for node in members if (gbps := best_gbps(survey.routes[node]))}
        for node, own, usual in _under(_LINK_SHARE, nics, models.get):
            yield f"{node} is slow: its network gives {own:.3g} Gbit/s, and that of like nodes {usual:.3g}."
        yield from _pairs(survey, nics)
    yield from _far_pairs(survey)
    yield from _outcasts(survey)


def _under(
    share: float, figures: Mapping[_Subject, float], kind: Callable[[_Subject], Hashable]
) -> Iterator[tuple[_Subject, float, float]]:
    """Each with its own figure, and the usual one of its kind."""
    kinds = defaultdict(list)
    for subject, figure in figures.items():
        kinds[kind(subject)].append(figure)
    usual = {key: median_high(found) for key, found in kinds.items()}
    for subject, figure in figures.items():
        if figure < share * usual[kind(subject)]:
            yield subject, figure, usual[kind(subject)]


def _gpus(survey: Survey) -> Iterator[str]:
    figures, faults = {place: spec_figures(survey, place) for place in survey.places}, defaultdict(list)
    for key, (what, unit, share) in _GPU_FIGURES.items():
        own_figures = {place: found[key] for place, found in figures.items()}
        for place, own, usual in _under(share, own_figures, lambda place: survey.processors[place].name):
            faults[place].append(f"{what} {own:.3g} against {usual:.3g} {unit}")
    for place, found in faults.items():
        yield f"{place} is slower than the usual {survey.processors[place].name}: {', '.join(found)}."


def _pairs(survey: Survey, nics: Mapping[str, float]) -> Iterator[str]:
    for a in nics:
        for b, route in survey.routes[a].items():
            if route and a < b and route.gbps.median < _LINK_SHARE * (both := min(nics[a], nics.get(b, 0.0))):
                own = f"{route.gbps.median:.3g} Gbit/s"
                yield f"The link from {a} to {b} is slow: {own}, though both reach {both:.3g} with others."


def _far_pairs(survey: Survey) -> Iterator[str]:
    """Only those that were timed alone, since others may have crowded each other."""
    for crossing in survey.crossings.values():
        for (a, b), route in crossing.rivals.items():
            limits = crossing.alone.gbps.median, best_gbps(survey.routes[a]), best_gbps(survey.routes[b])
            if route.gbps.median < _LINK_SHARE * min(limits):
                figures = f"{route.gbps.median:.3g} Gbit/s, where another pair has {limits[0]:.3g}"
                yield f"The link from {a} to {b} is slow: {figures}."


def _outcasts(survey: Survey) -> Iterator[str]:
    """A bad cable looks like a region of one."""
    for (first, second), crossing in survey.crossings.items():
        route, sizes = crossing.alone, [len(survey.regions[region]) for region in (first, second)]
        (node, other) = crossing.pair if sizes[0] == 1 else crossing.pair[::-1]
        usual = best_gbps(survey.routes[other])
        near = route.least_latency_ms <= NEAR_MS and not survey.listings[node].region
        if near and min(sizes) == 1 < max(sizes) and APART * route.gbps.median < usual:
            figures = f"{route.gbps.median:.3g} Gbit/s to {other}, which has {usual:.3g} with others"
            yield f"{node} is close by, but has a region to itself: {figures}. Is its NIC at fault?"
