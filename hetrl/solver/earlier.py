"""An earlier plan on a cluster that may have changed: what is left of it, as a candidate and as a plan."""

from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import fmean

from hetrl.cost.evaluator import Evaluator
from hetrl.cost.reading import read_layout, written_choices
from hetrl.cost.topology import Topology
from hetrl.cost.work import Work
from hetrl.solver.candidate import Candidate, Chain, Member, Style, tidy
from hetrl.solver.classes import Classes
from hetrl.solver.proof import is_unbounded
from hetrl.solver.shares import balanced_shares
from hetrl.spec.plan import Plan, Replica, TaskPlan
from hetrl.spec.workload import NEEDS, Task


def gpu_names(replica: Replica) -> list[str]:
    return [gpu for stage in replica.stages for gpu in stage.gpus]


def earlier_candidate(evaluator: Evaluator, classes: Classes, earlier: Mapping[Task, TaskPlan]) -> Candidate:
    """A task that is new, or has lost all of its GPUs, gets a turn on the whole cluster."""
    names, tasks = evaluator.topology.names, range(len(evaluator.works))
    places = {
        names[gpu]: (index, rank)
        for index, gpu_class in enumerate(classes.all)
        for rank, gpu in enumerate(gpu_class.gpus.tolist())
    }
    plans = [earlier.get(task) for task in evaluator.works]
    held = [
        {
            places[gpu]
            for replica in (plan.replicas if plan else ())
            for gpu in gpu_names(replica)
            if gpu in places
        }
        or set(places.values())
        for plan in plans
    ]
    counts = [Counter(index for index, _ in own) for own in held]
    return Candidate(
        order=tuple(map(list(evaluator.works).index, _order(evaluator, earlier))),
        stack=tuple(sorted(tasks, key=lambda task: fmean(rank for _, rank in held[task]))),
        apart=tuple(sum(1 << other for other in tasks if own.isdisjoint(held[other])) for own in held),
        counts=tuple(tuple(own[index] for own in counts) for index in range(len(classes.all))),
        styles=tuple(
            Style(tidy(_chains(plan, places)), optimizer_on_cpu=bool(plan.optimizer_on_cpu))
            if plan
            else Style()
            for plan in plans
        ),
    )


def _order(evaluator: Evaluator, earlier: Mapping[Task, TaskPlan]) -> list[Task]:
    """The earlier one, as far as each task still follows those that it needs."""
    waiting = sorted(evaluator.works, key=lambda task: (earlier[task].order or 0) if task in earlier else 0)
    optional = {"rollout"} if evaluator.workload.mode == "async" else set()
    order = []
    while waiting:
        order.append(next(task for task in waiting if not (set(NEEDS[task]) - optional) & set(waiting)))
        waiting.remove(order[-1])
    return order


def _chains(plan: TaskPlan, places: Mapping[str, tuple[int, int]]) -> Iterator[Chain]:
    """Its replicas that ran through several classes, without the stages that are gone."""
    alike = Counter[tuple[Member, ...]]()
    for replica in plan.replicas:
        stages = [(places[s.gpus[0]][0], len(s.gpus)) for s in replica.stages if s.gpus[0] in places]
        widths = dict(stages)
        gpus = {index: sum(width for other, width in stages if other == index) for index in widths}
        alike[tuple(Member(index, widths[index], gpus[index]) for index in widths)] += 1
    for members, replicas in alike.items():
        if len(members) > 1:
            yield Chain(tuple(member._replace(gpus=replicas * member.gpus) for member in members), replicas)


def kept_tasks(evaluator: Evaluator, earlier: Plan) -> dict[Task, TaskPlan] | None:
    """With the replicas that have all of their GPUs left just where they are; None if that is no plan."""
    before, now = earlier.workload, evaluator.workload
    if (before.models, before.sequences, before.mode) != (now.models, now.sequences, now.mode):
        return None
    kept = {}
    for name, work in evaluator.works.items():
        task = earlier.tasks[name]
        whole = [r for r in task.replicas if all(gpu in evaluator.topology.index for gpu in gpu_names(r))]
        if not whole or is_unbounded(task):
            return None
        kept[name] = (
            task if len(whole) == len(task.replicas) else _shared_out(evaluator.topology, work, task, whole)
        )
    return kept


def _shared_out(topology: Topology, work: Work, task: TaskPlan, replicas: list[Replica]) -> TaskPlan:
    """With its batch divided among `replicas` alone."""
    layout = read_layout(
        topology, work, replicas, written_choices(task.model_copy(update={"replicas": replicas}))
    )
    shares = {
        topology.names[first]: sequences
        for share in balanced_shares(layout.blocks, work.sequences, may_drop=False)
        for first, sequences in zip(share.block.gpus[:, 0].tolist(), share.each.tolist(), strict=True)
    }
    shared = (r.model_copy(update={"sequences": shares[r.stages[0].gpus[0]]}) for r in replicas)
    return task.model_copy(update={"replicas": tuple(shared)})
