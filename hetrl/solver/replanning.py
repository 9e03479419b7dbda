"""An earlier plan on a cluster that may have changed: what is left of it, as a start and as a plan."""

from collections.abc import Iterator

from hetrl.cost.evaluator import Evaluator
from hetrl.cost.plan_tasks import read_layout, written_choices
from hetrl.cost.task_cost import TaskCost
from hetrl.cost.topology import Topology
from hetrl.solver.cells import union
from hetrl.solver.columns.shares import balanced_shares
from hetrl.solver.restrictions import Start
from hetrl.solver.space import Space
from hetrl.spec.plan import Plan, Replica, TaskPlan, Tasks


def earlier_starts(space: Space, earlier: Plan) -> Iterator[Start]:
    """Each unit on the GPUs that it had, or on their whole cells. One that has none left may go anywhere."""
    index = space.evaluator.topology.index
    had = {
        name: union(1 << index[gpu] for replica in task.replicas for gpu in replica.gpus if gpu in index)
        for name, task in earlier.tasks.items()
    }
    for units in space.groupings:
        masks = [union(had.get(task, 0) for task in unit) or space.usable(unit) for unit in units]
        yield units, masks
        yield units, [union(cell for cell in space.cells() if cell & mask) for mask in masks]


def kept_tasks(evaluator: Evaluator, earlier: Plan) -> Tasks | None:
    """With the replicas that have all of their GPUs left just where they are; None if that is no plan."""
    before, now = earlier.workload, evaluator.workload
    if (before.models, before.sequences, before.mode) != (now.models, now.sequences, now.mode):
        return None
    kept, topology = {}, evaluator.topology
    for name, cost in evaluator.costs.items():
        task = earlier.tasks[name]
        whole = [replica for replica in task.replicas if all(gpu in topology.index for gpu in replica.gpus)]
        if not whole or any(replica.tokens for replica in whole):
            return None
        kept[name] = task if len(whole) == len(task.replicas) else _rebalanced(topology, cost, task, whole)
    return kept


def _rebalanced(topology: Topology, cost: TaskCost, task: TaskPlan, replicas: list[Replica]) -> TaskPlan:
    """With its batch divided among `replicas` alone."""
    choices = written_choices(task.model_copy(update={"replicas": replicas}))
    groups = read_layout(topology, cost, replicas, choices).groups
    shares = {
        topology.names[first]: sequences
        for share in balanced_shares(groups, cost.sequences, may_drop=False)
        for first, sequences in zip(share.group.gpus[:, 0].tolist(), share.per_replica.tolist(), strict=True)
    }
    shared = (replica.model_copy(update={"sequences": shares[replica.gpus[0]]}) for replica in replicas)
    return task.model_copy(update={"replicas": tuple(shared)})
