"""How long each link is busy in one step, and with what."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hetrl.cost.evaluator import EvaluatedPlan
from hetrl.cost.topology import Floats, Topology, nic_gbps
from hetrl.cost.traffic import link_loads
from hetrl.report.limits import link_lines
from hetrl.report.names import node_ranges
from hetrl.report.text import figure
from hetrl.spec.plan import Estimate

_MOST_LINKS = 32
_LABELS = {"weights": "new weights", "batches": "sequences and scores"}


class Load(NamedTuple):
    """Of one direction of a link."""

    names: list[str]  # its two regions from the sender on, or the nodes whose NICs read the same
    note: str
    parts: dict[str, float]  # seconds, by cause

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())


class Links(NamedTuple):
    """Only those that carry something, the busiest first."""

    between_regions: list[Load]
    nics: list[Load]
    unused: int
    per_node: int
    traffic: list[str]
    labels: Mapping[str, str] = _LABELS


def links(topology: Topology, step: EvaluatedPlan, estimate: Estimate) -> Links:
    loads = link_loads(step)
    shared = list(_between_regions(topology, loads))
    per_node = sum(link.per_node for link in topology.cluster.links)
    unused = len(topology.cluster.links) - per_node - len({frozenset(load.names) for load in shared})
    nics = _busiest_first(list(_nics(topology, loads)))
    return Links(_busiest_first(shared), nics, unused, per_node, list(link_lines(estimate))[:_MOST_LINKS])


def _busiest_first(loads: list[Load]) -> list[Load]:
    return sorted(loads, key=lambda load: -load.seconds)


def _parts(loads: Mapping[str, Floats], link: int) -> dict[str, float]:
    return {cause: float(load[link]) for cause, load in loads.items() if load[link] > 0}


def _between_regions(topology: Topology, loads: Mapping[str, Floats]) -> Iterator[Load]:
    for index, link in enumerate(topology.cluster.links, start=len(topology.machines)):
        for back, ends in enumerate((link.between, link.between[::-1])):
            if not link.per_node and (parts := _parts(loads, 2 * index + back)):
                yield Load(list(ends), f"{link.gbps:,.4g} Gbit/s", parts)


def _nics(topology: Topology, loads: Mapping[str, Floats]) -> Iterator[Load]:
    """Each in its busier direction."""
    alike: dict[tuple[str, object], tuple[list[str], dict[str, float]]] = {}
    for node, machine in enumerate(topology.machines):
        ways = {"sending": _parts(loads, node), "receiving": _parts(loads, len(topology.machines) + node)}
        way, parts = max(ways.items(), key=lambda entry: sum(entry[1].values()))
        if parts:
            note = f"{nic_gbps(machine):,.4g} Gbit/s{'' if machine.nic_gbps else ' (assumed)'}, {way}"
            reading = tuple((cause, figure(time)) for cause, time in parts.items())
            alike.setdefault((note, reading), ([], parts))[0].append(machine.name)
    for (note, _), (names, parts) in alike.items():
        yield Load(node_ranges(names), note, parts)
