"""From a step that a solver found to the tasks of a plan file."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, count, pairwise, repeat
from typing import NamedTuple

from hetrl.cost.block import Block
from hetrl.cost.evaluator import Evaluator, Step
from hetrl.cost.layout import Layout, Share, exact_shares
from hetrl.cost.reading import Choice, read_step
from hetrl.cost.topology import Topology
from hetrl.spec.plan import VERL_CHOICES, Replica, Stage, TaskPlan
from hetrl.spec.workload import Task


class Found(NamedTuple):
    """A plan as it costs when it is read back. Writing it is slow, so that waits until it has won."""

    step: Step
    tasks: Callable[[], dict[Task, TaskPlan]]

    @classmethod
    def of_step(cls, evaluator: Evaluator, step: Step) -> "Found":
        written, exact = finish(evaluator, step)
        return cls(exact, lambda: write_tasks(written))

    @classmethod
    def of_tasks(cls, evaluator: Evaluator, tasks: dict[Task, TaskPlan]) -> "Found":
        return cls(read_step(evaluator, tasks), lambda: tasks)


def finish(evaluator: Evaluator, found: Step) -> tuple[Step, Step]:
    """The step to write down, and the same step as it costs when it is read back, replica by replica."""
    layouts = {task: _trimmed(layout) for task, layout in found.layouts.items()}
    read_back = {task: _exact(evaluator.topology, layout) for task, layout in layouts.items()}
    exact = min(
        (
            evaluator.step(read_back, found.order, evaluator.workload.mode == "async", offload)
            for offload in ({}, {task: task in found.offloaded for task in layouts})
        ),
        key=lambda step: step.score,
    )
    return exact._replace(layouts=layouts), exact


def _trimmed(layout: Layout) -> Layout:
    shares = []
    for share in layout.shares:
        block, shape = share.block, share.block.shape.trimmed(share.largest, layout.work.updates)
        shares.append(
            Share(Block(block.topology, block.work, shape, block.gpus, block.seats), share.sequences)
        )
    return Layout(layout.topology, layout.work, shares)


def _exact(topology: Topology, layout: Layout) -> Layout:
    shares = [exact_shares(topology, layout.work, s.block.shape, s.block.gpus, s.each) for s in layout.shares]
    return Layout(topology, layout.work, [share for split in shares for share in split])


def write_tasks(step: Step) -> dict[Task, TaskPlan]:
    tasks = {}
    for task, layout in step.layouts.items():
        replicas, choices = zip(*_replicas(layout), strict=True)
        tasks[task] = write_task(step, task, replicas, choices)
    return tasks


def _replicas(layout: Layout) -> Iterator[tuple[Replica, Choice]]:
    """A shard group is the next few replicas that are cut and sharded alike, in any blocks."""
    names, numbers = layout.topology.names, count()
    groups: dict[object, Iterator[int]] = {}
    for share in layout.shares:
        shape = share.block.shape
        stages = list(zip(pairwise([0, *accumulate(shape.widths)]), shape.layers, strict=True))
        members = chain.from_iterable(map(repeat, numbers, repeat(shape.shard_size)))
        group = groups.setdefault((shape.widths, shape.layers, shape.sharding, shape.shard_size), members)
        for gpus, sequences in zip(share.block.gpus.tolist(), share.each.tolist(), strict=True):
            # These need no second check, which would double the time to write a large plan.
            written = [
                Stage.model_construct(gpus=tuple(names[g] for g in gpus[a:b]), layers=n)
                for (a, b), n in stages
            ]
            replica = Replica.model_construct(sequences=sequences, stages=tuple(written))
            yield replica, Choice(shape, None if shape.sharding == "none" else next(group))


def write_task(step: Step, task: Task, replicas: Sequence[Replica], choices: Sequence[Choice]) -> TaskPlan:
    """With every choice that applies to the task spelled out."""
    work, first = step.layouts[task].work, choices[0].shape
    kind = work.kind
    return TaskPlan(
        order=step.order.index(task),
        offload=task in step.offloaded,
        optimizer_on_cpu=first.optimizer_on_cpu if kind == "train" else None,
        weights_on_cpu=first.weights_on_cpu,
        sequence_parallel=None if kind == "rollout" else first.sequence_parallel,
        expert_parallel=first.expert_parallel if first.expert_parallel > 1 else None,
        **{name: getattr(work, name) for name in VERL_CHOICES},
        replicas=tuple(
            replica.model_copy(
                update={
                    "micro_batch": shape.micro_batch,
                    "recompute": shape.recompute if kind == "train" else None,
                    "sharding": None if kind == "rollout" else shape.sharding,
                    "shard_group": shard_group,
                }
            )
            for replica, (shape, shard_group) in zip(replicas, choices, strict=True)
        ),
    )
