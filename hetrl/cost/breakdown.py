"""What fills every GPU at its peak."""

from typing import NamedTuple

import numpy as np

from hetrl.cost.evaluator import Step
from hetrl.cost.layout import Layout
from hetrl.cost.memory import Memory, stage_memory
from hetrl.cost.residency import footprint
from hetrl.cost.shape import columns
from hetrl.cost.topology import Floats, Topology
from hetrl.spec.workload import Task

TERMS = (*Memory._fields, "spare_share", "other_tasks", "reserve")
"""`spare_share` is what an engine takes beyond its needs, and `other_tasks` what idle ones keep resident."""


class GpuPeak(NamedTuple):
    task: Task  # the one that is running
    terms: dict[str, float]  # bytes, which add up to the peak


def gpu_peaks(topology: Topology, step: Step) -> dict[str, GpuPeak]:
    """Of each GPU that the step uses, by name."""
    tasks = list(step.layouts)
    footprints = [footprint(task, step.layouts, step.offloaded) for task in tasks]
    running = np.array([found.while_running for found in footprints])
    kept = np.array([np.zeros_like(running[0]) if f.always is None else f.always for f in footprints])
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
    for block in layout.blocks:
        table[block.gpus] = np.array(stage_memory(block.work, block.shape))[columns(block.shape.widths).stage]
    spare = layout.holdings.state + layout.holdings.working - table.sum(axis=1)
    # A task that scores with its trainer's weights holds those, or none, in place of its own.
    table[:, Memory._fields.index("weights")] += held - table.sum(axis=1) - spare
    return np.maximum(0.0, np.column_stack([table, spare]))
