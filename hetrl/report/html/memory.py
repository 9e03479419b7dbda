"""Memory at its peak: each GPU's by term, and each host's. Those that read the same are listed once."""

from typing import NamedTuple

from hetrl.cost.constants import GIB, SAFE_MEMORY_SHARE
from hetrl.cost.evaluator import EvaluatedPlan
from hetrl.cost.peak_memory import TERMS, gpu_peaks
from hetrl.cost.topology import Topology
from hetrl.report.names import gpu_ranges, node_ranges
from hetrl.report.text import figure
from hetrl.spec.plan import Estimate
from hetrl.spec.workload import Task

_LABELS = {
    "optimizer_state": "optimizer",
    "kv_cache": "KV cache",
    "spare_share": "engine's spare share",
    "other_tasks": "other tasks",
    "reserve": "runtime",
}
# Less of a GPU than this is rounding, or the byte that marks it as in use.
_LEAST_SHARE = 1e-6


class Gpus(NamedTuple):
    """Sizes are GiB, of the fullest of them."""

    ranges: list[str]
    number: int
    fullest: str
    gpu_type: str
    task: Task
    terms: dict[str, float]
    used: float
    total: float


class Hosts(NamedTuple):
    ranges: list[str]
    number: int
    used: float
    total: float
    assumed: bool


class MemoryView(NamedTuple):
    """Each list has the fullest first."""

    labels: dict[str, str]  # of the terms that some GPU has
    leading: list[Gpus]  # one for each type of GPU and task that it peaks in
    gpus: list[Gpus]
    hosts: list[Hosts]
    safe_share: float = SAFE_MEMORY_SHARE


def memory(estimate: Estimate, topology: Topology, step: EvaluatedPlan) -> MemoryView:
    gpus = sorted(_gpus(topology, step), key=lambda group: -group.used / group.total)
    leading: dict[tuple[str, Task], Gpus] = {}
    for group in gpus:
        leading.setdefault((group.gpu_type, group.task), group)
    present = {term for group in gpus for term in group.terms}
    labels = {term: _LABELS.get(term, term) for term in TERMS if term in present}
    hosts = sorted(_hosts(estimate, topology), key=lambda group: -group.used / group.total)
    return MemoryView(labels, list(leading.values()), gpus, hosts)


def _gpus(topology: Topology, step: EvaluatedPlan) -> list[Gpus]:
    alike: dict[object, list[Gpus]] = {}
    for name, (task, sizes) in gpu_peaks(topology, step).items():
        gpu_class = topology.classes[topology.class_of[topology.index[name]]]
        total = gpu_class.device.memory
        terms = {term: size / GIB for term, size in sizes.items() if size > _LEAST_SHARE * total}
        one = Gpus([], 1, name, gpu_class.gpu_type, task, terms, sum(sizes.values()) / GIB, total / GIB)
        reading = tuple((term, figure(size)) for term, size in terms.items())
        alike.setdefault((gpu_class.gpu_type, task, reading), []).append(one)
    return [
        max(members, key=lambda one: one.used)._replace(
            ranges=gpu_ranges(one.fullest for one in members), number=len(members)
        )
        for members in alike.values()
    ]


def _hosts(estimate: Estimate, topology: Topology) -> list[Hosts]:
    alike: dict[tuple[str, float, bool], dict[str, float]] = {}
    for machine, total in zip(topology.machines, topology.host_memory.tolist(), strict=True):
        if used := estimate.host_memory_gib.get(machine.name):
            key = figure(used), total / GIB, machine.host_memory_gib is None
            alike.setdefault(key, {})[machine.name] = used
    return [
        Hosts(node_ranges(members), len(members), max(members.values()), total, assumed)
        for (_, total, assumed), members in alike.items()
    ]
