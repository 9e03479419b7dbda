"""How two plans differ, in sentences: two solvers' plans of one job, or a new plan and an earlier one."""

from collections import Counter
from collections.abc import Iterator, Mapping, Set
from itertools import combinations

import numpy as np

from hetrl.cost.evaluator import EvaluatedPlan
from hetrl.cost.layout import Layout
from hetrl.spec.cluster import Cluster
from hetrl.spec.plan import Plan, TaskPlan
from hetrl.spec.workload import Task

# A smaller share of the step is not worth a sentence.
_NOTABLE = 0.001
_NAMED = 3


def differences(old: EvaluatedPlan, new: EvaluatedPlan) -> Iterator[str]:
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
    for trainer, sync in new.weight_syncs.items():
        if abs(sync.seconds - (before := old.weight_syncs[trainer].seconds)) > _NOTABLE * new.seconds:
            yield f"The weights of {trainer} move in {sync.seconds:.4g} s, not {before:.4g} s."


def _overlap(step: EvaluatedPlan, a: Task, b: Task) -> bool:
    first, second = step.spans[a], step.spans[b]
    return min(first.end, second.end) - max(first.start, second.start) > _NOTABLE * step.seconds


def _changes(old: EvaluatedPlan, new: EvaluatedPlan, task: Task) -> Iterator[str]:
    for aspect in (_gpus, _replicas):
        if (now := aspect(new.layouts[task])) != (before := aspect(old.layouts[task])):
            yield f"{now} in place of {before}"
    earlier = _savings(old, task)
    for name, used in _savings(new, task).items():
        if used != earlier[name]:
            yield f"{'with' if used else 'without'} {name}"


def _savings(step: EvaluatedPlan, task: Task) -> dict[str, bool]:
    layout = step.layouts[task]
    configs = [group.config for group in layout.groups]
    return {
        "recomputation": any(config.recompute for config in configs),
        "full sharding": any(config.sharding == "full" for config in configs),
        "sequence parallelism": configs[0].sequence_parallel > 1,
        "the optimizer on the host": configs[0].optimizer_on_cpu and not configs[0].weights_on_cpu,
        "weights on the host": configs[0].weights_on_cpu,
        "offload": task in step.offloaded,
    }


def _gpus(layout: Layout) -> str:
    topology = layout.topology
    classes = topology.class_of[np.flatnonzero(layout.gpu_bytes.working)].tolist()
    types = Counter(topology.classes[each].gpu_type for each in classes)
    regions = sorted(topology.regions[region] for region in layout.regions)
    where = f" in {', '.join(regions)}" if len(topology.regions) > 1 else ""
    return " + ".join(f"{count} {name}" for name, count in sorted(types.items())) + where


def _replicas(layout: Layout) -> str:
    counts = Counter[tuple[int, int]]()
    for group in layout.groups:
        counts[group.config.pp_size, max(group.config.stage_sizes)] += group.count
    return " + ".join(f"DP{count} PP{pp} TP{tp}" for (pp, tp), count in sorted(counts.items()))


def moved(earlier: Plan, cluster: Cluster, tasks: Mapping[Task, TaskPlan]) -> tuple[str, ...]:
    """A replica stays if it has the GPUs and layers that it had. A change of shares moves no weights."""
    before, now = _nodes(earlier.cluster), _nodes(cluster)
    changed = ("Gone", before - now), ("New", now - before)
    nodes = [f"{word}: {_listed(sorted(names))}." for word, names in changed if names]
    return *nodes, *(list(_moved_tasks(earlier, tasks)) or ["Every replica stays where it is."])


def _moved_tasks(earlier: Plan, tasks: Mapping[Task, TaskPlan]) -> Iterator[str]:
    for name in dict.fromkeys([*tasks, *earlier.tasks]):
        if name not in tasks or name not in earlier.tasks:
            yield f"{name} is {'new' if name in tasks else 'no longer run'}."
        elif changes := list(_moves(earlier.tasks[name], tasks[name])):
            yield f"{name} {', '.join(changes)}."


def _nodes(cluster: Cluster) -> set[str]:
    return {machine.name for machine in cluster.machines}


def _moves(old: TaskPlan, new: TaskPlan) -> Iterator[str]:
    before, now = ({replica.stages for replica in task.replicas} for task in (old, new))
    if before != now:
        yield f"keeps {len(before & now):,} of {len(before):,} replicas"
        had, has = ({gpu for replica in task.replicas for gpu in replica.gpus} for task in (old, new))
        for word, gpus in (("leaves", had - has), ("takes", has - had)):
            if gpus:
                yield f"{word} {_on_nodes(gpus)}"


def _on_nodes(gpus: Set[str]) -> str:
    nodes = Counter(gpu.rpartition(":")[0] for gpu in gpus)
    return f"{len(gpus):,} GPU{'s' * (len(gpus) > 1)} ({_listed(sorted(nodes))})"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")
