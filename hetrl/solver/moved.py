"""What a new plan moves, against an earlier one, in sentences."""

from collections import Counter
from collections.abc import Iterator, Mapping, Set

from hetrl.solver.earlier import gpu_names
from hetrl.spec.cluster import Cluster
from hetrl.spec.plan import Plan, TaskPlan
from hetrl.spec.workload import Task

_NAMED = 3


def moved(earlier: Plan, cluster: Cluster, tasks: Mapping[Task, TaskPlan]) -> tuple[str, ...]:
    """A replica stays if it has the GPUs and layers that it had. A change of shares moves no weights."""
    before, now = _nodes(earlier.cluster), _nodes(cluster)
    changed = ("Gone", before - now), ("New", now - before)
    nodes = [f"{word}: {_listed(sorted(names))}." for word, names in changed if names]
    return *nodes, *(list(_tasks(earlier, tasks)) or ["Every replica stays where it is."])


def _tasks(earlier: Plan, tasks: Mapping[Task, TaskPlan]) -> Iterator[str]:
    for name in dict.fromkeys([*tasks, *earlier.tasks]):
        if name not in tasks or name not in earlier.tasks:
            yield f"{name} is {'new' if name in tasks else 'no longer run'}."
        elif changes := list(_changes(earlier.tasks[name], tasks[name])):
            yield f"{name} {', '.join(changes)}."


def _nodes(cluster: Cluster) -> set[str]:
    return {machine.name for machine in cluster.machines}


def _changes(old: TaskPlan, new: TaskPlan) -> Iterator[str]:
    before, now = ({replica.stages for replica in task.replicas} for task in (old, new))
    if before != now:
        yield f"keeps {len(before & now):,} of {len(before):,} replicas"
        had, has = ({gpu for replica in task.replicas for gpu in gpu_names(replica)} for task in (old, new))
        for word, gpus in (("leaves", had - has), ("takes", has - had)):
            if gpus:
                yield f"{word} {_on_nodes(gpus)}"


def _on_nodes(gpus: Set[str]) -> str:
    nodes = Counter(gpu.rpartition(":")[0] for gpu in gpus)
    return f"{len(gpus):,} GPU{'s' * (len(gpus) > 1)} ({_listed(sorted(nodes))})"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")
