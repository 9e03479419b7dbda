"""The baseline that a careful person would choose: the best plan on one type of GPU in one region."""

from collections.abc import Iterator
from typing import NamedTuple

from hetrl.backends.base import Backend
from hetrl.cost.constraints import allowed_gpus
from hetrl.cost.evaluator import Evaluator
from hetrl.cost.floor import cannot_fit, floor_price, floor_seconds
from hetrl.cost.topology import can_run
from hetrl.solver.budget import Budget
from hetrl.solver.problem import Options, SearchResult
from hetrl.spec.cluster import Cluster
from hetrl.spec.workload import Constraints, TaskConstraint, Workload


class BestType(NamedTuple):
    """`result` is on a part of the cluster, whose GPUs have their own names. It is None if nothing fits."""

    gpus: str = ""
    result: SearchResult | None = None
    is_complete: bool = True  # no part was cut short or left untried, so it is a fair baseline


def is_one_type(evaluator: Evaluator) -> bool:
    return len({(own.gpu_type, own.region) for own in evaluator.topology.classes}) == 1


def best_type(backend: Backend, evaluator: Evaluator, options: Options, budget: Budget) -> BestType:
    """The most promising part first, and then those that a floor does not rule out."""
    options, goal = options._replace(solver="hybrid", earlier=None, bounds=False), options.goal
    parts = {name: backend.evaluator(cluster, workload) for name, cluster, workload in _parts(evaluator)}
    floor = floor_seconds if goal.objective == "time" else floor_price
    usable = (
        name for name, part in parts.items() if all(allowed_gpus(part).values()) and not cannot_fit(part)
    )
    found, best = BestType(), None
    for least, name in sorted((floor(parts[name]), name) for name in usable):
        if best and not best.step.violation and least >= goal.value(best.step):
            break
        result = None if budget.is_spent else backend.search(parts[name], options, budget)
        if (
            result
            and result.best
            and goal.allows(result.best.step)
            and (not best or result.best.loss < best.loss)
        ):
            found, best = BestType(name, result), result.best
        if budget.is_spent:
            return found._replace(is_complete=False)
    return found


def _parts(evaluator: Evaluator) -> Iterator[tuple[str, Cluster, Workload]]:
    """Each with a description. A node with several types is paid for whole, and its other GPUs are barred."""
    cluster, workload = evaluator.topology.cluster, evaluator.workload
    types = {
        own.name: dict.fromkeys(gpu.name for gpu in own.gpus if can_run(gpu, workload.precision))
        for own in cluster.machines
    }
    kinds = dict.fromkeys((name, node.region) for node in cluster.nodes for name in types[node.names[0]])
    for name, region in kinds:
        nodes = tuple(own for own in cluster.nodes if own.region == region and name in types[own.names[0]])
        others = sorted({other for node in nodes for other in types[node.names[0]]} - {name})
        part = cluster.model_copy(update={"nodes": nodes, "links": ()})
        yield f"{name} in {region}" if region else name, part, _barring(workload, others)


def _barring(workload: Workload, names: list[str]) -> Workload:
    if not names:
        return workload
    rules = workload.constraints or Constraints()
    given = {task: rules.tasks.get(task) or TaskConstraint() for task in workload.models}
    tasks = {
        task: own.model_copy(update={"never": (*(own.never or ()), *names)}) for task, own in given.items()
    }
    return workload.model_copy(update={"constraints": rules.model_copy(update={"tasks": tasks})})
