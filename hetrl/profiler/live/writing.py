"""A survey as a cluster spec, which says what was measured, what was assumed and what was left out."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from statistics import mode
from typing import Any

from hetrl.errors import RunError
from hetrl.profiler.live.findings import Figures, Place, Route, best_gbps, rounded
from hetrl.profiler.live.gpu_kinds import Kinds, catalog_name, gpu_kinds
from hetrl.profiler.live.laggards import laggards
from hetrl.profiler.live.network import Crossing, Pair
from hetrl.profiler.live.survey import Survey
from hetrl.spec.cluster import Cluster
from hetrl.spec.limits import MAX_REGIONS
from hetrl.spec.load import load_cluster

_MOST_ENTRIES = 3_000  # of each kind, which keeps the largest cluster's spec within the limit on its size
_NOISY_SPREAD = 0.25


def cluster_of(survey: Survey, warnings: Sequence[str] = ()) -> Cluster:
    left_out = [f"{node} is left out: {reason}." for node, reason in survey.lost.items()]
    if not survey.nodes:
        raise RunError("\n  ".join(["no node could be profiled", *left_out]))
    kinds = gpu_kinds(survey)
    readings = [
        *islice(_node_readings(survey), _MOST_ENTRIES),
        *islice(_link_readings(survey), _MOST_ENTRIES),
    ]
    problems = [*warnings, *left_out, *_failures(survey), *laggards(survey), *_noise(readings)]
    nodes = [_node(survey, node, kinds) for node in survey.nodes]
    return load_cluster(
        {
            "nodes": nodes
            + [{"name": name, "gpus": 0} for name, own in survey.listings.items() if not own.gpus],
            "links": [_link(regions, crossing) for regions, crossing in survey.crossings.items()],
            "gpu_types": kinds.types,
            "profile": {
                "readings": readings,
                "assumptions": [*islice(_assumptions(survey, kinds), _MOST_ENTRIES)],
                "warnings": problems[:_MOST_ENTRIES],
            },
        }
    )


def _node(survey: Survey, node: str, kinds: Kinds) -> dict[str, Any]:
    listing, bus = survey.listings[node], survey.buses.get(node)
    gpus = [kinds.of.get(place) or _kind_of_busy(survey, place, kinds) for place in _all_places(survey, node)]
    figures = {
        "nic_gbps": best_gbps(survey.routes[node]),
        "gpu_link_gbyte_s": bus and bus.median,
        "host_memory_gib": survey.computers[node].memory_gib,
    }
    measured = {key: rounded(figure) for key, figure in figures.items() if figure}
    region = next(region for region, nodes in survey.regions.items() if node in nodes)
    return {
        "name": node,
        "gpu": gpus[0] if len(set(gpus)) == 1 else gpus,
        "gpus": listing.gpus,
        "region": region if len(survey.regions) > 1 or listing.region else None,
        **measured,
        "measured": [*measured],
    }


def _all_places(survey: Survey, node: str) -> list[Place]:
    return [Place(node, gpu) for gpu in range(survey.listings[node].gpus)]


def _kind_of_busy(survey: Survey, place: Place, kinds: Kinds) -> str:
    """The commonest measured type of its model; or the catalog's; or the commonest on its node."""
    if survey.cuda and (card := survey.computers[place.node].card(str(place.gpu))):
        if alike := [kind for other, kind in kinds.of.items() if survey.processors[other].name == card.name]:
            return mode(alike)
        if name := catalog_name(card.name):
            return name
    return mode(kind for other, kind in kinds.of.items() if other.node == place.node)


def _link(regions: Pair, crossing: Crossing) -> dict[str, Any]:
    routes = [crossing.alone, crossing.together] if crossing.shared else [crossing.alone]
    return {
        "between": list(regions),
        "gbps": rounded(max(route.gbps.median for route in routes if route)),
        "latency_ms": rounded(crossing.alone.latency_ms.median),
        "per_node": not crossing.shared,
        "measured": ["gbps", "latency_ms"],
    }


def _node_readings(survey: Survey) -> Iterator[dict[str, Any]]:
    for node in survey.nodes:
        for place in survey.places_on(node):
            processor = survey.processors[place]
            reading = _reading(
                str(place), processor.name + " (CPU)" * (not processor.cuda), survey.figures[place]
            )
            reading["figures"] |= {"memory_gib": round(processor.memory_gib, 2)} if processor.cuda else {}
            yield reading
        if bus := survey.buses.get(node):
            yield _reading(node, f"{survey.back_end} all-reduce", {"gpu_link_gbyte_s": bus})


def _link_readings(survey: Survey) -> Iterator[dict[str, Any]]:
    for (a, b), crossing in survey.crossings.items():
        if crossing.together:
            yield _reading(
                f"{a} to {b}", f"{survey.back_end}, two pairs at once", {"gbps": crossing.together.gbps}
            )
    for (a, b), route in _routes(survey).items():
        if route:
            yield _reading(
                f"{a} to {b}", survey.back_end, {"gbps": route.gbps, "latency_ms": route.latency_ms}
            )


def _routes(survey: Survey) -> dict[Pair, Route | None]:
    nodes = set(survey.nodes)
    return {
        (a, b): route for a in survey.nodes for b, route in survey.routes[a].items() if a < b and b in nodes
    }


def _reading(of: str, source: str, samples: Figures) -> dict[str, Any]:
    return {
        "of": of,
        "source": source,
        "figures": {name: rounded(sample.median) for name, sample in samples.items()},
        "spreads": {name: round(sample.spread, 3) for name, sample in samples.items()},
    }


def _assumptions(survey: Survey, kinds: Kinds) -> Iterator[str]:
    if not survey.cuda:
        yield "No GPU was measured. CPUs stand in, with their fp32 rate and half of the host's memory."
    for node in survey.nodes:
        for place in _all_places(survey, node):
            if place not in kinds.of:
                kind = _kind_of_busy(survey, place, kinds)
                yield f"{place} was busy, so it was left alone and is taken to be like any {kind}."
    for nodes in survey.regions.values():
        if len(nodes) == 1 < len(survey.regions):
            yield f"{nodes[0]} is alone in its region, so its NIC is taken to be as fast as its best link."
    for (a, b), crossing in survey.crossings.items():
        if not crossing.together:
            yield f"The link from {a} to {b} was tried with one pair of nodes, and is taken to be shared."
        elif not crossing.shared:
            yield f"The link from {a} to {b} did not hold two pairs back, and is taken not to hold more back."
    if len(survey.regions) == MAX_REGIONS:
        yield f"A spec has at most {MAX_REGIONS} regions, so the last holds every node that was left."


def _failures(survey: Survey) -> Iterator[str]:
    for node in survey.nodes:
        if node in survey.buses and not survey.buses[node]:
            yield f"The all-reduce inside {node} failed, as a run may; its gpu_link_gbyte_s is a default."
    for (a, b), route in _routes(survey).items():
        if not route:
            yield f"{a} and {b} could not talk over {survey.back_end}; open their ports, or raise --wait."


def _noise(readings: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Latencies always scatter."""
    for reading in readings:
        spreads = {name: spread for name, spread in reading["spreads"].items() if name != "latency_ms"}
        if spreads[worst := max(spreads, key=spreads.__getitem__)] > _NOISY_SPREAD:
            yield f"{worst} of {reading['of']} varied by {spreads[worst]:.0%}; was something else running?"
