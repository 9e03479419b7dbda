"""Where memory is tightest, and what fills it."""

from typing import NamedTuple

import numpy as np

from hetrl.cost.constants import GIB
from hetrl.cost.evaluator import Step
from hetrl.cost.memory import stage_memory
from hetrl.cost.residency import footprint, peaks
from hetrl.cost.shape import columns
from hetrl.cost.topology import Topology
from hetrl.spec.workload import Task


class Fullest(NamedTuple):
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


def fullest(topology: Topology, step: Step) -> Fullest:
    gpus, hosts, _ = peaks(topology, step.layouts, step.offloaded)
    gpu, node = int((gpus / topology.memory).argmax()), int((hosts / topology.host_memory).argmax())
    if hosts[node] / topology.host_memory[node] > gpus[gpu] / topology.memory[gpu]:
        return _host(topology, step, node)
    task = max(
        step.layouts, key=lambda task: footprint(task, step.layouts, step.offloaded).while_running[gpu]
    )
    return fullest_during(topology, step, task, gpu)


def fullest_during(topology: Topology, step: Step, task: Task, gpu: int | None = None) -> Fullest:
    """One of its GPUs while it runs: by default, the fullest."""
    footprints = {name: footprint(name, step.layouts, step.offloaded) for name in step.layouts}
    running, kept = (
        footprints[task].while_running,
        (f.always for f in footprints.values() if f.always is not None),
    )
    totals = sum(kept, running + topology.reserve) * (running > 0)
    gpu = int((totals / topology.memory).argmax()) if gpu is None else gpu
    needed = float(totals[gpu])
    block = next(block for block in step.layouts[task].blocks if gpu in block.gpus)
    stage = columns(block.shape.widths).stage[np.argwhere(block.gpus == gpu)[0, 1]]
    memory = stage_memory(block.work, block.shape)[stage]
    terms = {name.replace("_", " ").replace("kv", "KV"): size for name, size in memory._asdict().items()}
    terms["the runtime's reserve"] = float(topology.reserve[gpu])
    for other, (always, _, _) in footprints.items():
        if other != task and always is not None:
            terms[f"the resident state of {other}"] = float(always[gpu])
    if block.work.memory_share and needed > sum(terms.values()):
        terms["the rest of the engine's share, which it takes as it wakes"] = needed - sum(terms.values())
    place = f"{topology.names[gpu]} ({topology.sites[topology.site_of[gpu]].gpu_type})"
    return Fullest(place, task, needed, float(topology.memory[gpu]), terms)


def _host(topology: Topology, step: Step, node: int) -> Fullest:
    here = topology.node_of == node
    sizes = {
        task: float(footprint(task, step.layouts, step.offloaded).on_host[here].sum())
        for task in step.layouts
    }
    terms = {f"the offloaded state of {task}": size for task, size in sizes.items()}
    place = f"the host of {topology.machines[node].name}"
    task = max(sizes, key=sizes.__getitem__)
    return Fullest(place, task, sum(sizes.values()), float(topology.host_memory[node]), terms)
