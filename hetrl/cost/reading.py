"""From the replicas of a plan file to the evaluator's layouts."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from hetrl.cost.evaluator import Evaluator, Step
from hetrl.cost.layout import Layout, Share, exact_shares
from hetrl.cost.shape import Shape
from hetrl.cost.topology import Ints, Topology
from hetrl.cost.work import Work, with_memory_choices
from hetrl.spec.plan import VERL_CHOICES, Replica, TaskPlan
from hetrl.spec.workload import Task


class Choice(NamedTuple):
    """A replica's shape, and its shard group if it has one."""

    shape: Shape
    shard_group: int | None


def read_step(evaluator: Evaluator, tasks: Mapping[Task, TaskPlan]) -> Step:
    """Of tasks that have every choice written out. It picks nothing, and so is quick."""
    layouts = {
        name: read_layout(
            evaluator.topology,
            planned_work(work, tasks[name]),
            tasks[name].replicas,
            written_choices(tasks[name]),
        )
        for name, work in evaluator.works.items()
    }
    order = sorted(tasks, key=lambda name: tasks[name].order or 0)
    offload = {name: bool(task.offload) for name, task in tasks.items()}
    return evaluator.step(layouts, order, evaluator.workload.mode == "async", offload)


def planned_work(work: Work, task: TaskPlan) -> Work:
    return with_memory_choices(work, **{name: getattr(task, name) for name in VERL_CHOICES})


def written_choices(task: TaskPlan) -> list[Choice]:
    sizes = Counter(replica.shard_group for replica in task.replicas)
    return [
        Choice(
            Shape(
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


def gpu_rows(topology: Topology, replicas: Sequence[Replica]) -> Ints:
    """Of replicas with the same number of GPUs."""
    names = [[gpu for stage in replica.stages for gpu in stage.gpus] for replica in replicas]
    return np.array([[topology.index[name] for name in row] for row in names], dtype=np.intp)


def read_layout(
    topology: Topology, work: Work, replicas: Sequence[Replica], choices: Sequence[Choice]
) -> Layout:
    units: dict[tuple[bool, int | None], list[int]] = {}  # replicas in lockstep
    for index, (shape, shard_group) in enumerate(choices):
        sharded = shape.sharding == "full" and shape.shard_size > 1
        units.setdefault((sharded, shard_group if sharded else index // shape.expert_parallel), []).append(
            index
        )

    alike: dict[tuple[Shape, float], list[Replica]] = {}
    for members in units.values():
        unit = [replicas[index] for index in members]
        tokens = max(
            replica.tokens / replica.sequences if replica.tokens else work.tokens for replica in unit
        )
        alike.setdefault((choices[members[0]].shape, tokens), []).extend(unit)

    shares: list[Share] = []
    for (shape, tokens), rows in alike.items():
        sequences = np.array([replica.sequences for replica in rows])
        own_work = work if tokens == work.tokens else work.with_tokens(tokens)
        shares += exact_shares(topology, own_work, shape, gpu_rows(topology, rows), sequences)
    # The ring of regions follows the plan's own order, so the blocks must too.
    place: Mapping[int, int] = {
        topology.index[replica.stages[0].gpus[0]]: i for i, replica in enumerate(replicas)
    }
    return Layout(topology, work, sorted(shares, key=lambda share: place[int(share.block.gpus[0, 0])]))
