"""How two plans of one job differ, in sentences."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from hetrl.cost.evaluator import Step
from hetrl.cost.layout import Layout
from hetrl.spec.workload import Task

# A smaller share of the step is not worth a sentence.
_NOTABLE = 0.001


def differences(old: Step, new: Step) -> Iterator[str]:
    """What `new` does in place of what `old` does."""
    for task in new.layouts:
        changes = list(_changes(old, new, task))
        before, now = old.spans[task].seconds, new.spans[task].seconds
        if changes or abs(now - before) > _NOTABLE * new.seconds:
            how = "; ".join(changes) or "other layers, shares or micro-batches"
            yield f"{task} takes {now:.4g} s, not {before:.4g} s: {how}."
    for a, b in combinations(new.layouts, 2):
        if (together := _overlap(new, a, b)) != _overlap(old, a, b):
            yield f"{a} and {b} {'run at the same time' if together else 'take turns'}."
    for trainer, move in new.weight_moves.items():
        if abs(move.seconds - (before := old.weight_moves[trainer].seconds)) > _NOTABLE * new.seconds:
            yield f"The weights of {trainer} move in {move.seconds:.4g} s, not {before:.4g} s."


def _overlap(step: Step, a: Task, b: Task) -> bool:
    first, second = step.spans[a], step.spans[b]
    return min(first.end, second.end) - max(first.start, second.start) > _NOTABLE * step.seconds


def _changes(old: Step, new: Step, task: Task) -> Iterator[str]:
    for aspect in (_gpus, _replicas):
        if (now := aspect(new.layouts[task])) != (before := aspect(old.layouts[task])):
            yield f"{now} in place of {before}"
    earlier = _savings(old, task)
    for name, used in _savings(new, task).items():
        if used != earlier[name]:
            yield f"{'with' if used else 'without'} {name}"


def _savings(step: Step, task: Task) -> dict[str, bool]:
    layout = step.layouts[task]
    shapes = [block.shape for block in layout.blocks]
    return {
        "recomputation": any(shape.recompute for shape in shapes),
        "full sharding": any(shape.sharding == "full" for shape in shapes),
        "sequence parallelism": shapes[0].sequence_parallel > 1,
        "the optimizer on the host": shapes[0].optimizer_on_cpu and not shapes[0].weights_on_cpu,
        "weights on the host": shapes[0].weights_on_cpu,
        "offload": task in step.offloaded,
    }


def _gpus(layout: Layout) -> str:
    topology = layout.topology
    sites = [
        topology.sites[site] for site in topology.site_of[np.flatnonzero(layout.holdings.working)].tolist()
    ]
    types = Counter(site.gpu_type for site in sites)
    regions = sorted(topology.regions[region] for region in layout.regions)
    where = f" in {', '.join(regions)}" if len(topology.regions) > 1 else ""
    return " + ".join(f"{count} {name}" for name, count in sorted(types.items())) + where


def _replicas(layout: Layout) -> str:
    counts = Counter[tuple[int, int]]()
    for block in layout.blocks:
        counts[len(block.shape.widths), max(block.shape.widths)] += block.count
    return " + ".join(f"DP{count} PP{depth} TP{width}" for (depth, width), count in sorted(counts.items()))
