"""A made-up cluster that answers probes, so that the profiler can be checked against the truth."""

from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

from hetrl.profiler.live.cluster_probe import NodeResources, probe_cluster
from hetrl.profiler.live.cluster_spec import cluster_of
from hetrl.profiler.live.measurements import DeviceInfo, GpuRef, HostInfo, LinkSpeed, Sample, SmiGpu
from hetrl.profiler.live.prober_pool import ProberPool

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


class Simulated(ProberPool):
    def __init__(self, machines, gbps=5.0, latency_ms=10.0, shared=True, cables=None):
        """`cables` has the rates of pairs that are slower than their ends; 0 is a firewall."""
        gpu_refs = [GpuRef(name, gpu) for name, each in machines.items() for gpu in range(len(each.speeds))]
        super().__init__(
            {gpu_ref: SimpleNamespace(gpu_id=str(gpu_ref.gpu), restart=lambda: None) for gpu_ref in gpu_refs},
            None,
            60,
        )
        self.machines, self.gbps, self.latency_ms, self.shared = machines, gbps, latency_ms, shared
        self.cables = {frozenset(pair): rate for pair, rate in (cables or {}).items()}
        self.touched, self.rounds = set(), []  # GPUs that ran PyTorch; each round's probes as pairs of nodes

    def profile(self):
        resources = {name: NodeResources(len(m.speeds), region=m.label) for name, m in self.machines.items()}
        return cluster_of(probe_cluster(self, resources, lambda _: None))

    def _gather(self, calls):
        for node in {gpu_ref.node for gpu_ref in calls}:
            self.machines[node].answers -= 1
        self.touched |= {gpu_ref for gpu_ref, call in calls.items() if not call[0].startswith("host_probes")}
        if any(call[0] == "link_probes:route" for call in calls.values()):
            return self._routes(calls)
        silent = {gpu_ref: "did not answer" for gpu_ref in calls if self.machines[gpu_ref.node].answers < 0}
        return {
            gpu_ref: self._answer(gpu_ref, calls[gpu_ref][0]) for gpu_ref in calls.keys() - silent
        }, silent

    def _answer(self, gpu_ref, probe):
        own = self.machines[gpu_ref.node]
        speed = own.speeds[gpu_ref.gpu]
        cards = [SmiGpu((str(n), ""), own.model, 80, 70 * (n in own.busy), 0) for n in range(len(own.speeds))]
        rates = {
            "tflops_8192": 700 * speed,
            "tflops_1024": 200,
            "fp32_tflops_1024": 40,
            "memory_gbyte_s": 3000,
        }
        return {
            "gpu_probes:synchronize": None,
            "host_probes:describe": HostInfo(gpu_ref.node, 64, 1000.0, cards),
            "gpu_probes:identify": DeviceInfo(own.model, own.cuda, 79.0, True),
            "gpu_probes:compute": {
                name: Sample(rate, 0.01) for name, rate in (rates | {"layer_ms": 0.4}).items()
            },
            "gpu_probes:host_copy": {"host_gbyte_s": Sample(25, 0.01)},
            "link_probes:all_reduce": Sample(own.bus, 0.01),
        }[probe]

    def _routes(self, calls):
        groups = {}
        for gpu_ref, (_, rendezvous, rank, flows) in calls.items():
            groups.setdefault(rendezvous.name, (flows, {}))[1][rank] = gpu_ref
        probes = [({(at[a].node, at[b].node) for a, b in flows}, at) for flows, at in groups.values()]
        self.rounds.append([pairs for pairs, _ in probes])
        everything = [pair for pairs, _ in probes for pair in pairs]
        users = Counter([*(node for pair in everything for node in pair), *map(self._regions, everything)])
        answers, failures = {}, {}
        for pairs, at in probes:
            gbps = len(pairs) * min(self._rate(pair, users) for pair in pairs)
            latency = self.latency_ms if len(self._regions(min(pairs))) > 1 else 0.02
            if gbps:
                answers |= dict.fromkeys(
                    at.values(), LinkSpeed(Sample(gbps, 0.01), Sample(latency, 0.5), latency)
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
