"""What fills each GPU at its peak, and where memory is tightest."""

from typing import NamedTuple

import numpy as np

from hetrl.cost.constants import GIB
from hetrl.cost.evaluator import EvaluatedPlan
from hetrl.cost.layout import Layout
from hetrl.cost.parallel import rank_table
from hetrl.cost.residency import memory_use
from hetrl.cost.task_cost import Memory
from hetrl.cost.topology import Floats, Topology
from hetrl.spec.workload import Task

TERMS = (*Memory._fields, "spare_share", "other_tasks", "reserve")
"""`spare_share` is what an engine takes beyond its needs, and `other_tasks` what idle ones keep resident."""


class GpuPeak(NamedTuple):
    task: Task  # the one that is running
    terms: dict[str, float]  # bytes, which add up to the peak


class MemoryPeak(NamedTuple):
    """One GPU or host at its peak. Sizes are bytes."""

    place: str
    task: Task
    needed: float
    available: float
    terms: dict[str, float]

    def __str__(self) -> str:
        term = max(self.terms, key=self.terms.__getitem__)
        return (
            f"{self.task} needs {gib(self.needed)} on {self.place}, which has {gib(self.available)}; "
            f"the largest term is {term}, {gib(self.terms[term])}"
        )


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / GIB:.2g} GiB"


def highest_peak(topology: Topology, step: EvaluatedPlan) -> MemoryPeak:
    gpus, hosts, *_ = step.peaks
    gpu, node = int((gpus / topology.memory).argmax()), int((hosts / topology.host_memory).argmax())
    if hosts[node] / topology.host_memory[node] > gpus[gpu] / topology.memory[gpu]:
        return _host(topology, step, node)
    task = max(
        step.layouts, key=lambda task: memory_use(task, step.layouts, step.offloaded).while_running[gpu]
    )
    return peak_during(topology, step, task, gpu)


def peak_during(topology: Topology, step: EvaluatedPlan, task: Task, gpu: int | None = None) -> MemoryPeak:
    """One of its GPUs while it runs: by default, the fullest."""
    uses = {name: memory_use(name, step.layouts, step.offloaded) for name in step.layouts}
    running, kept = (
        uses[task].while_running,
        (f.always for f in uses.values() if f.always is not None),
    )
    totals = sum(kept, running + topology.reserve) * (running > 0)
    gpu = int((totals / topology.memory).argmax()) if gpu is None else gpu
    needed = float(totals[gpu])
    group = next(group for group in step.layouts[task].groups if gpu in group.gpus)
    stage = rank_table(group.config.stage_sizes).stage[np.argwhere(group.gpus == gpu)[0, 1]]
    memory = group.cost.stage_memory(group.config)[stage]
    terms = {name.replace("_", " ").replace("kv", "KV"): size for name, size in memory._asdict().items()}
    terms["the runtime's reserve"] = float(topology.reserve[gpu])
    for other, (always, _, _) in uses.items():
        if other != task and always is not None:
            terms[f"the resident state of {other}"] = float(always[gpu])
    if group.cost.memory_share and needed > sum(terms.values()):
        terms["the rest of the engine's share, which it takes as it wakes"] = needed - sum(terms.values())
    place = f"{topology.names[gpu]} ({topology.classes[topology.class_of[gpu]].gpu_type})"
    return MemoryPeak(place, task, needed, float(topology.memory[gpu]), terms)


def _host(topology: Topology, step: EvaluatedPlan, node: int) -> MemoryPeak:
    here = topology.node_of == node
    sizes = {
        task: float(memory_use(task, step.layouts, step.offloaded).on_host[here].sum())
        for task in step.layouts
    }
    terms = {f"the offloaded state of {task}": size for task, size in sizes.items()}
    if step.weight_sync == "delta":
        terms["the weights of the last sync"] = float(
            step.layouts["actor_train"].gpu_bytes.weights[here].sum()
        )
    place = f"the host of {topology.machines[node].name}"
    task = max(sizes, key=sizes.__getitem__)
    return MemoryPeak(place, task, sum(terms.values()), float(topology.host_memory[node]), terms)


def gpu_peaks(topology: Topology, step: EvaluatedPlan) -> dict[str, GpuPeak]:
    """Of each GPU that the step uses, by name."""
    tasks = list(step.layouts)
    uses = [memory_use(task, step.layouts, step.offloaded) for task in tasks]
    running = np.array([found.while_running for found in uses])
    kept = np.array([np.zeros_like(running[0]) if f.always is None else f.always for f in uses])
    tables = [
        np.column_stack([_own_terms(layout, own + rest), kept.sum(axis=0) - own, topology.reserve])
        for layout, own, rest in zip(step.layouts.values(), kept, running, strict=True)
    ]
    return {
        topology.names[gpu]: GpuPeak(tasks[index], dict(zip(TERMS, tables[index][gpu].tolist(), strict=True)))
        for gpu, index in enumerate(running.argmax(axis=0).tolist())
        if running[index, gpu] > 0
    }


def _own_terms(layout: Layout, held: Floats) -> Floats:
    """The terms of `Memory` and then the spare share, with a row a GPU, of a task that has `held` in all."""
    table = np.zeros((len(held), len(Memory._fields)))
    for group in layout.groups:
        table[group.gpus] = np.array(group.cost.stage_memory(group.config))[
            rank_table(group.config.stage_sizes).stage
        ]
    spare = layout.gpu_bytes.state + layout.gpu_bytes.working - table.sum(axis=1)
    # A task that scores with its trainer's weights holds those, or none, in place of its own.
    table[:, Memory._fields.index("weights")] += held - table.sum(axis=1) - spare
    return np.maximum(0.0, np.column_stack([table, spare]))
