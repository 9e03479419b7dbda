"""Between the tasks of a plan file and the evaluator's layouts, in both directions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain, count, pairwise, repeat
from typing import NamedTuple

import numpy as np

from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.layout import BatchShare, Layout, exact_shares
from hetrl.cost.parallel import ParallelConfig
from hetrl.cost.task_cost import TaskCost, with_memory_choices
from hetrl.cost.topology import Ints, Topology
from hetrl.spec.plan import VERL_CHOICES, Replica, Stage, TaskPlan, Tasks
from hetrl.spec.workload import Task


class ReplicaChoice(NamedTuple):
    """A replica's parallel config, and its shard group if it has one."""

    config: ParallelConfig
    shard_group: int | None


def evaluate_tasks(evaluator: Evaluator, tasks: Mapping[Task, TaskPlan]) -> EvaluatedPlan:
    """Of tasks that have every choice written out. It picks nothing, and so is quick."""
    layouts = {
        name: read_layout(
            evaluator.topology,
            planned_cost(cost, tasks[name]),
            tasks[name].replicas,
            written_choices(tasks[name]),
        )
        for name, cost in evaluator.costs.items()
    }
    order = sorted(tasks, key=lambda name: tasks[name].order or 0)
    offload = {name: bool(task.offload) for name, task in tasks.items()}
    return evaluator.evaluate(layouts, order, offload, tasks["rollout"].weight_sync or "full")


def planned_cost(cost: TaskCost, task: TaskPlan) -> TaskCost:
    return with_memory_choices(cost, **{name: getattr(task, name) for name in VERL_CHOICES})


def written_choices(task: TaskPlan) -> list[ReplicaChoice]:
    sizes = Counter(replica.shard_group for replica in task.replicas)
    return [
        ReplicaChoice(
            ParallelConfig(
                tuple(len(stage.gpus) for stage in replica.stages),
                tuple(stage.layers for stage in replica.stages),
                replica.micro_batch or 1,
                bool(replica.recompute),
                replica.sharding or "none",
                1 if replica.shard_group is None else sizes[replica.shard_group],
                task.sequence_parallel or 1,
                bool(task.optimizer_on_cpu),
                bool(task.weights_on_cpu),
                task.expert_parallel or 1,
            ),
            replica.shard_group,
        )
        for replica in task.replicas
    ]


def token_budget(cost: TaskCost, replica: Replica) -> int:
    """Its `max_tokens`, or what its micro-batch comes to. The longest sequence always has room."""
    if replica.max_tokens:
        return max(replica.max_tokens, cost.longest)
    own = cost.with_tokens(replica.tokens / replica.sequences) if replica.tokens else cost
    return own.token_budget(min(replica.micro_batch or 1, cost.at_once(replica.sequences)))


def gpu_rows(topology: Topology, replicas: Sequence[Replica]) -> Ints:
    """Of replicas with the same number of GPUs."""
    return np.array([[topology.index[name] for name in replica.gpus] for replica in replicas], dtype=np.intp)


def read_layout(
    topology: Topology, cost: TaskCost, replicas: Sequence[Replica], choices: Sequence[ReplicaChoice]
) -> Layout:
    units: dict[tuple[bool, int | None], list[int]] = {}  # replicas in lockstep
    for index, (config, shard_group) in enumerate(choices):
        sharded = config.sharding == "full" and config.shard_size > 1
        units.setdefault((sharded, shard_group if sharded else index // config.expert_parallel), []).append(
            index
        )

    alike: dict[tuple[ParallelConfig, float, int], list[Replica]] = {}
    for members in units.values():
        unit = [replicas[index] for index in members]
        tokens = max(
            replica.tokens / replica.sequences if replica.tokens else cost.tokens for replica in unit
        )
        budget = (
            max((token_budget(cost, replica) for replica in unit if replica.max_tokens), default=0)
            * cost.software.native
        )
        alike.setdefault((choices[members[0]].config, tokens, budget), []).extend(unit)

    shares: list[BatchShare] = []
    for (config, tokens, budget), rows in alike.items():
        sequences = np.array([replica.sequences for replica in rows])
        own_cost = cost if tokens == cost.tokens else cost.with_tokens(tokens)
        # Where sequences have grown, fewer go at once.
        most = own_cost.sequences_within(budget) if budget else config.micro_batch
        own_cost = with_memory_choices(own_cost, max_tokens=budget)
        own = config._replace(micro_batch=min(config.micro_batch, most))
        shares += exact_shares(topology, own_cost, own, gpu_rows(topology, rows), sequences)
    # The ring of regions follows the plan's own order, so the groups must too.
    place: Mapping[int, int] = {
        topology.index[replica.stages[0].gpus[0]]: i for i, replica in enumerate(replicas)
    }
    return Layout(topology, cost, sorted(shares, key=lambda share: place[int(share.group.gpus[0, 0])]))


def write_tasks(step: EvaluatedPlan) -> Tasks:
    tasks = {}
    for task, layout in step.layouts.items():
        replicas, choices = zip(*_replicas(layout), strict=True)
        tasks[task] = write_task(step, task, replicas, choices)
    return tasks


def _replicas(layout: Layout) -> Iterator[tuple[Replica, ReplicaChoice]]:
    """A shard group is the next few replicas that are cut and sharded alike, in any groups."""
    names, numbers = layout.topology.names, count()
    groups: dict[object, Iterator[int]] = {}
    for share in layout.shares:
        config = share.group.config
        stages = list(zip(pairwise([0, *accumulate(config.stage_sizes)]), config.layers, strict=True))
        members = chain.from_iterable(map(repeat, numbers, repeat(config.shard_size)))
        group = groups.setdefault(
            (config.stage_sizes, config.layers, config.sharding, config.shard_size), members
        )
        for gpus, sequences in zip(share.group.gpus.tolist(), share.per_replica.tolist(), strict=True):
            # These need no second check, which would double the time to write a large plan.
            written = [
                Stage.model_construct(gpus=tuple(names[g] for g in gpus[a:b]), layers=n)
                for (a, b), n in stages
            ]
            replica = Replica.model_construct(sequences=sequences, stages=tuple(written))
            yield replica, ReplicaChoice(config, None if config.sharding == "none" else next(group))


def write_task(
    step: EvaluatedPlan, task: Task, replicas: Sequence[Replica], choices: Sequence[ReplicaChoice]
) -> TaskPlan:
    """With every choice that applies to the task spelled out."""
    cost, first = step.layouts[task].cost, choices[0].config
    kind = cost.kind
    return TaskPlan(
        order=step.order.index(task),
        offload=task in step.offloaded,
        optimizer_on_cpu=first.optimizer_on_cpu if kind == "train" else None,
        weights_on_cpu=first.weights_on_cpu,
        sequence_parallel=None if kind == "rollout" else first.sequence_parallel,
        expert_parallel=first.expert_parallel if first.expert_parallel > 1 else None,
        **{name: getattr(cost, name) for name in VERL_CHOICES},
        weight_sync=step.weight_sync if task == "rollout" else None,
        replicas=tuple(_with_choice(cost, *own) for own in zip(replicas, choices, strict=True)),
    )


def _with_choice(cost: TaskCost, replica: Replica, choice: ReplicaChoice) -> Replica:
    config, kind = choice.config, cost.kind
    made = {
        "micro_batch": config.micro_batch,
        "recompute": config.recompute if kind == "train" else None,
        "sharding": None if kind == "rollout" else config.sharding,
        "shard_group": choice.shard_group,
    }
    replica = replica.model_copy(update=made)
    budget = (replica.max_tokens or token_budget(cost, replica)) if cost.software.native else None
    return replica.model_copy(update={"max_tokens": budget})
