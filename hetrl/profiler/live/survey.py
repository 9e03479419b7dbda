"""Every probe, in its turn: the GPUs, the bus inside each node, then the network."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice, zip_longest
from typing import NamedTuple

from hetrl.profiler.live.crew import Crew, Party
from hetrl.profiler.live.findings import Computer, Figures, Place, Processor, Route, Sample
from hetrl.profiler.live.network import Crossing, Network, Pair
from hetrl.profiler.live.regions import find_regions
from hetrl.solver.cores import threads_each
from hetrl.spec.limits import MAX_REGIONS
from hetrl.spec.wording import counted

Tell = Callable[[str], None]


class Listing(NamedTuple):
    """What is known of a node before it is probed."""

    gpus: int
    cpus_each: int = 1
    region: str = ""


@dataclass
class Survey:
    """Only the nodes in `regions` answered to the end."""

    listings: Mapping[str, Listing]
    lost: Mapping[str, str]
    cuda: bool = False
    computers: dict[str, Computer] = field(default_factory=dict)
    processors: dict[Place, Processor] = field(default_factory=dict)
    figures: dict[Place, Figures] = field(default_factory=dict)
    buses: dict[str, Sample | None] = field(default_factory=dict)  # None where the all-reduce failed
    regions: Mapping[str, Sequence[str]] = field(default_factory=dict)
    routes: Mapping[str, Mapping[str, Route | None]] = field(default_factory=dict)
    crossings: Mapping[Pair, Crossing] = field(default_factory=dict)

    @property
    def nodes(self) -> list[str]:
        kept = {node for nodes in self.regions.values() for node in nodes}
        return [node for node in self.listings if node in kept]

    @property
    def places(self) -> list[Place]:
        """The GPUs that were measured."""
        return [place for node in self.nodes for place in self.places_on(node)]

    def places_on(self, node: str) -> list[Place]:
        return [
            place for gpu in range(self.listings[node].gpus) if (place := Place(node, gpu)) in self.figures
        ]

    @property
    def back_end(self) -> str:
        return "NCCL" if self.cuda else "gloo"


def take_survey(crew: Crew, listings: Mapping[str, Listing], tell: Tell) -> Survey:
    survey = Survey(listings, crew.lost)
    _find_idle_gpus(crew, survey)
    tell(f"Starting PyTorch on {counted(len(crew.probers), 'GPU')} of {counted(len(crew.nodes), 'node')}.")
    _identify(crew, survey)
    _probe_gpus(crew, survey, tell)
    if several := [node for node in crew.nodes if len(crew.on(node)) > 1]:
        tell(f"Timing an all-reduce inside {counted(len(several), 'node')}.")
    for turn in _turns([crew.on(node)[0] for node in several], survey):
        parties = [Party(crew.on(place.node)) for place in turn]
        buses = crew.ask_together("link_probes:all_reduce", parties)
        survey.buses.update(zip((place.node for place in turn), buses, strict=True))
    _probe_network(crew, survey, tell)
    return survey


def _find_idle_gpus(crew: Crew, survey: Survey) -> None:
    answers = crew.ask({crew.on(node)[0]: ("computer:describe",) for node in crew.nodes})
    for (node, _), computer in answers.items():
        survey.computers[node] = computer
        for place in crew.on(node):
            if (card := computer.card(crew.probers[place].gpu_id)) and card.busy:
                del crew.probers[place]
        if not crew.on(node):
            crew.lose(node, "all of its GPUs are busy")


def _identify(crew: Crew, survey: Survey) -> None:
    neighbours = Counter(survey.computers[place.node].host_name for place in crew.probers)

    def threads(node: str) -> int:
        computer = survey.computers[node]
        return threads_each(survey.listings[node].cpus_each, computer.cores, neighbours[computer.host_name])

    found = crew.ask({place: ("gpu_probes:identify", threads(place.node)) for place in crew.probers})
    for place, processor in found.items():
        card = survey.computers[place.node].card(crew.probers[place].gpu_id)
        others = card.used_gib if card and processor.cuda else 0.0
        survey.processors[place] = processor._replace(memory_gib=processor.memory_gib - others)
    survey.cuda = any(processor.cuda for processor in found.values())
    for place, processor in found.items():
        if survey.cuda and not processor.cuda:
            crew.lose(place.node, "PyTorch finds no GPU there; check its build and the driver")


def _probe_gpus(crew: Crew, survey: Survey, tell: Tell) -> None:
    """A node's GPUs copy from the host at once, as they do in a run."""
    for turn in _turns(list(crew.probers), survey):
        where = counted(len(turn), "GPU") if survey.cuda else f"the CPU of {', '.join(map(str, turn))}"
        tell(f"Timing matrix products and memory on {where}.")
        computed = crew.ask(dict.fromkeys(turn, ("gpu_probes:compute",)))
        for place, copied in crew.ask(dict.fromkeys(turn, ("gpu_probes:host_copy",))).items():
            survey.figures[place] = computed[place] | copied


def _turns(places: Sequence[Place], survey: Survey) -> Iterator[list[Place]]:
    """GPUs go all at once. Stand-ins on one computer would slow each other, so they go one by one."""
    queues: dict[object, list[Place]] = defaultdict(list)
    for place in places:
        queues[place if survey.cuda else survey.computers[place.node].host_name].append(place)
    return ([place for place in turn if place] for turn in zip_longest(*queues.values()))


def _probe_network(crew: Crew, survey: Survey, tell: Tell) -> None:
    def probe(entries: Sequence[Sequence[Pair]]) -> list[Route | None]:
        alive = set(crew.nodes)
        able = [pairs for pairs in entries if all(alive.issuperset(pair) for pair in pairs)]
        routes = crew.ask_together("link_probes:route", [_party(crew, pairs, survey.cuda) for pairs in able])
        if able:
            tell(_progress(able, routes))
        found = dict(zip(map(tuple, able), routes, strict=True))
        return [found.get(tuple(pairs)) for pairs in entries]

    network = Network(probe, crew.nodes)
    labels = {node: listing.region for node, listing in survey.listings.items() if listing.region}
    if len(set(labels.values())) >= MAX_REGIONS:  # more than a spec holds, with one for the rest
        labels = {}
    nodes: list[str] | None = None
    while nodes != crew.nodes:  # a node that is lost on the way may have misled the search
        nodes = crew.nodes
        network.keep(nodes)
        survey.regions = find_regions(nodes, labels, network)
        survey.crossings = network.crossings(survey.regions)
        if nodes == crew.nodes:
            _keep_largest(crew, network.islands())
    survey.routes = network.routes


def _keep_largest(crew: Crew, islands: Sequence[set[str]]) -> None:
    kept = max(islands, key=lambda nodes: sum(place.node in nodes for place in crew.probers), default=set())
    for node in crew.nodes:
        if node not in kept:
            crew.lose(node, "it could not talk to the others; open the ports between them, or raise --wait")


def _party(crew: Crew, pairs: Sequence[Pair], cuda: bool) -> Party:
    """A flow for each GPU, since each may have a NIC of its own."""
    ranks: dict[Place, int] = {}
    flows = []
    for pair in pairs:
        ends = [crew.on(node)[: None if cuda else 1] for node in pair]
        for a, b in islice(zip(*map(cycle, ends), strict=True), max(map(len, ends))):
            flows.append((ranks.setdefault(a, len(ranks)), ranks.setdefault(b, len(ranks))))
    return Party(list(ranks), (flows,))


def _progress(entries: Sequence[Sequence[Pair]], routes: Sequence[Route | None]) -> str:
    names = " with ".join(f"{a} to {b}" for a, b in entries[0])
    rates = sorted(route.gbps.median for route in routes if route)
    if len(entries) == 1 or not rates:
        return f"Link {names}: {f'{rates[0]:.3g} Gbit/s' if rates else 'failed'}."
    return f"Links {names} and {len(entries) - 1} more: {rates[0]:.3g} to {rates[-1]:.3g} Gbit/s."
