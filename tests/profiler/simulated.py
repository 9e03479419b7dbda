"""A made-up cluster that answers probes, so that a survey can be checked against the truth."""

from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

from hetrl.profiler.live.crew import Crew
from hetrl.profiler.live.findings import Card, Computer, Place, Processor, Route, Sample
from hetrl.profiler.live.survey import Listing, take_survey
from hetrl.profiler.live.writing import cluster_of

H100 = "NVIDIA H100 80GB HBM3"


@dataclass
class Machine:
    region: str = ""
    speeds: tuple = (1.0,)  # of its GPUs
    nic: float = 100.0
    bus: float = 200.0
    model: str = H100
    busy: tuple = ()
    label: str = ""
    cuda: bool = True
    answers: float = float("inf")  # how many rounds, before it falls silent


class Simulated(Crew):
    def __init__(self, machines, gbps=5.0, latency_ms=10.0, shared=True, cables=None):
        """`cables` has the rates of pairs that are slower than their ends; 0 is a firewall."""
        places = [Place(name, gpu) for name, each in machines.items() for gpu in range(len(each.speeds))]
        super().__init__(
            {place: SimpleNamespace(gpu_id=str(place.gpu), restart=lambda: None) for place in places},
            None,
            60,
        )
        self.machines, self.gbps, self.latency_ms, self.shared = machines, gbps, latency_ms, shared
        self.cables = {frozenset(pair): rate for pair, rate in (cables or {}).items()}
        self.touched, self.rounds = set(), []  # GPUs that ran PyTorch; each round's probes as pairs of nodes

    def profile(self):
        listings = {name: Listing(len(m.speeds), region=m.label) for name, m in self.machines.items()}
        return cluster_of(take_survey(self, listings, lambda _: None))

    def _gather(self, calls):
        for node in {place.node for place in calls}:
            self.machines[node].answers -= 1
        self.touched |= {place for place, call in calls.items() if not call[0].startswith("computer")}
        if any(call[0] == "link_probes:route" for call in calls.values()):
            return self._routes(calls)
        silent = {place: "did not answer" for place in calls if self.machines[place.node].answers < 0}
        return {place: self._answer(place, calls[place][0]) for place in calls.keys() - silent}, silent

    def _answer(self, place, probe):
        own = self.machines[place.node]
        speed = own.speeds[place.gpu]
        cards = [Card((str(n), ""), own.model, 80, 70 * (n in own.busy), 0) for n in range(len(own.speeds))]
        rates = {
            "tflops_8192": 700 * speed,
            "tflops_1024": 200,
            "fp32_tflops_1024": 40,
            "memory_gbyte_s": 3000,
        }
        return {
            "gpu_probes:settle": None,
            "computer:describe": Computer(place.node, 64, 1000.0, cards),
            "gpu_probes:identify": Processor(own.model, own.cuda, 79.0, True),
            "gpu_probes:compute": {
                name: Sample(rate, 0.01) for name, rate in (rates | {"layer_ms": 0.4}).items()
            },
            "gpu_probes:host_copy": {"host_gbyte_s": Sample(25, 0.01)},
            "link_probes:all_reduce": Sample(own.bus, 0.01),
        }[probe]

    def _routes(self, calls):
        parties = {}
        for place, (_, meeting, rank, flows) in calls.items():
            parties.setdefault(meeting.name, (flows, {}))[1][rank] = place
        probes = [({(at[a].node, at[b].node) for a, b in flows}, at) for flows, at in parties.values()]
        self.rounds.append([pairs for pairs, _ in probes])
        everything = [pair for pairs, _ in probes for pair in pairs]
        users = Counter([*(node for pair in everything for node in pair), *map(self._regions, everything)])
        answers, failures = {}, {}
        for pairs, at in probes:
            gbps = len(pairs) * min(self._rate(pair, users) for pair in pairs)
            latency = self.latency_ms if len(self._regions(min(pairs))) > 1 else 0.02
            if gbps:
                answers |= dict.fromkeys(
                    at.values(), Route(Sample(gbps, 0.01), Sample(latency, 0.5), latency)
                )
            else:
                failures |= dict.fromkeys(at.values(), "timed out")
        return answers, failures

    def _regions(self, pair):
        return frozenset(self.machines[node].region for node in pair)

    def _rate(self, pair, users):
        rates = [self.machines[node].nic / users[node] * (self.machines[node].answers >= 0) for node in pair]
        if len(regions := self._regions(pair)) > 1:
            rates.append(self.gbps / (users[regions] if self.shared else 1))
        return min(*rates, self.cables.get(frozenset(pair), float("inf")))
