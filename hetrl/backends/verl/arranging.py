"""What verl does with a launch: which ranks form each replica, and how much each gets."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hetrl.backends.verl.launch import Launch, ModelRole, Role, Server
from hetrl.cost.caching import remembered
from hetrl.cost.evaluator import Evaluator, Step
from hetrl.cost.layout import Layout, exact_shares
from hetrl.cost.memory import stage_memory
from hetrl.cost.reading import Choice
from hetrl.cost.shape import Shape
from hetrl.cost.topology import Ints, Topology
from hetrl.cost.work import Work, with_memory_choices
from hetrl.solver.layers import even_layers
from hetrl.solver.writing import write_task
from hetrl.spec.plan import Replica, Sharding, Stage, TaskPlan
from hetrl.spec.plan_checks import legal_tensor_parallel
from hetrl.spec.workload import Task
from hetrl.verl.placement import Placement, PoolName

ORDER: tuple[Task, ...] = (
    *("rollout", "reward", "actor_logprob", "reference", "critic_value"),
    *("critic_train", "actor_train"),
)
ROLE_OF: dict[Task, ModelRole] = {
    "actor_train": "actor",
    "actor_logprob": "actor",
    "reference": "reference",
    "critic_train": "critic",
    "critic_value": "critic",
}
_SCORED_TOKENS = 8192  # that a reward model's engine takes at a time, by default

Ranks = tuple[int, ...]
"""A pool's GPUs, by their numbers in the topology."""


class Arrangement(NamedTuple):
    """One task, with a replica in each row of `gpus`."""

    work: Work
    shape: Shape
    gpus: Ints
    offload: bool
    live: tuple[int, ...] = ()  # in rollout, each replica's own micro-batch

    @property
    def shares(self) -> tuple[int, ...]:
        return even_layers(self.work.sequences, len(self.gpus))

    @property
    def largest_share(self) -> int:
        return math.ceil(self.work.sequences / len(self.gpus))

    @property
    def shapes(self) -> list[Shape]:
        return [self.shape._replace(micro_batch=live) for live in self.live] or [self.shape] * len(self.gpus)

    def layout(self, topology: Topology) -> Layout:
        sequences, live = (
            np.array(self.shares),
            np.array(self.live or [self.shape.micro_batch] * len(self.gpus)),
        )
        shares = []
        for size in dict.fromkeys(live.tolist()):
            shape, rows = self.shape._replace(micro_batch=size), live == size
            shares += exact_shares(topology, self.work, shape, self.gpus[rows], sequences[rows])
        return Layout(topology, self.work, shares)


def ranks_of(topology: Topology, placement: Placement) -> dict[PoolName, Ranks]:
    return {
        pool: tuple(topology.index[f"{group.node}:{gpu}"] for group in groups for gpu in group.gpus)
        for pool, groups in placement.items()
    }


def arrange(evaluator: Evaluator, launch: Launch, ranks: Mapping[PoolName, Ranks]) -> dict[Task, Arrangement]:
    arranged = {}
    for task in (task for task in ORDER if task in evaluator.works):
        work = evaluator.works[task]
        if task in ROLE_OF:
            arranged[task] = arrange_role(
                work, launch.roles[ROLE_OF[task]], ranks["trainer"], launch.megatron
            )
            continue
        pool: PoolName = "rollout" if task == "rollout" else "reward"
        server = launch.reward if launch.reward and pool == "reward" else launch.rollout
        own = ranks.get(pool, ranks["trainer"])
        arranged[task] = arrange_server(evaluator.topology, work, server, own, shared=pool not in ranks)
    return arranged


def arrange_role(work: Work, role: Role, ranks: Ranks, megatron: bool) -> Arrangement:
    """Ranks run through a stage's GPUs, then through the replicas, and last through the stages."""
    trains, width = work.kind == "train", role.tensor * role.sequence
    gpus = _rows(ranks, role.pipeline, width)
    batching = role.training if trains else role.scoring
    max_tokens = batching.tokens and batching.tokens * role.sequence
    sharding: Sharding = "none" if megatron else "full"
    if megatron and trains and role.distributed_optimizer:
        sharding = "optimizer"
    group = len(gpus) if megatron else math.gcd(len(gpus), max(1, (role.shard or len(ranks)) // width))
    if role.shard == 1 < width and not megatron:  # `full` would divide the weights over the sequence's GPUs
        sharding = "none"
    experts, sequence_parallel = _expert_cut(work, role, len(gpus))
    shape = Shape(
        widths=(width,) * role.pipeline,
        layers=role.layers or (work.model.layers,),
        micro_batch=batching.sequences or max(1, int((max_tokens or 0) // work.tokens)),
        recompute=trains and role.recompute,
        sharding=sharding,
        shard_size=1 if sharding == "none" else group,
        sequence_parallel=sequence_parallel,
        optimizer_on_cpu=trains and role.optimizer_on_cpu,
        weights_on_cpu=role.weights_on_cpu,
        expert_parallel=experts,
    )
    return Arrangement(
        with_memory_choices(
            work,
            max_tokens=max_tokens,
            fused_logits=role.fused_logits and work.has_logits,
            lora=role.lora and trains,
            logit_copies=role.logit_copies if trains else None,
        ),
        shape.trimmed(math.ceil(work.sequences / len(gpus)), work.updates),
        gpus,
        offload=not role.weights_on_cpu and (role.offloads_optimizer if trains else role.offloads_weights),
    )


def _expert_cut(work: Work, role: Role, replicas: int) -> tuple[int, int]:
    """A plan's `expert_parallel`, which counts replicas, and its `sequence_parallel`.

    Megatron also divides experts over the GPUs of one sequence. A plan can say that only as more TP.
    """
    ways = math.gcd(
        work.model.experts or 1, max(1, role.expert * (role.expert_tensor or role.tensor) // role.tensor)
    )
    within = math.gcd(ways // math.gcd(ways, replicas), role.sequence)
    legal = legal_tensor_parallel(work.model, role.tensor * within)
    return math.gcd(ways, replicas), role.sequence // (within if legal else 1)


@remembered(64)
def _rows(ranks: Ranks, depth: int, width: int) -> Ints:
    return np.array(ranks).reshape(depth, -1, width).swapaxes(0, 1).reshape(-1, depth * width)


def arrange_server(topology: Topology, work: Work, server: Server, ranks: Ranks, shared: bool) -> Arrangement:
    """A replica is a run of ranks, and any left over idle. Requests all come at once, so shares are even."""
    count = min(len(ranks) // server.tensor, work.sequences)
    gpus = np.array(ranks[: count * server.tensor]).reshape(count, server.tensor)
    shape = Shape((server.tensor,), (work.model.layers,), server.max_sequences)
    work = with_memory_choices(work, weight_bits=server.weight_bits)
    own = Arrangement(
        with_memory_choices(work, memory_share=server.memory_share), shape, gpus, shared and server.sleeps
    )
    if work.kind != "rollout":
        most = min(server.max_sequences, max(1, int(_SCORED_TOKENS // work.tokens)), own.largest_share)
        return own._replace(shape=shape._replace(micro_batch=most))
    rooms = (server.memory_share * topology.memory[gpus].min(axis=1)).tolist()
    live = (
        max(1, min(share, most_live(work, shape, room)))
        for share, room in zip(own.shares, rooms, strict=True)
    )
    return own._replace(live=tuple(live))


@remembered(4096)
def most_live(work: Work, shape: Shape, room: float) -> int:
    """The sequences, up to the shape's own, that an engine holds in `room` bytes."""

    def overflows(live: int) -> bool:
        return sum(stage_memory(work, shape._replace(micro_batch=live))[0]) > room

    return bisect_left(range(1, shape.micro_batch + 1), True, key=overflows)


def step_of(evaluator: Evaluator, arranged: Mapping[Task, Arrangement]) -> Step:
    layouts = {task: arranged[task].layout(evaluator.topology) for task in evaluator.works}
    offload = {task: own.offload for task, own in arranged.items()}
    return evaluator.step(layouts, list(arranged), evaluator.workload.mode == "async", offload)


def tasks_of(evaluator: Evaluator, arranged: Mapping[Task, Arrangement]) -> dict[Task, TaskPlan]:
    step, names, tasks = step_of(evaluator, arranged), evaluator.topology.names, {}
    for task in evaluator.works:
        own, replicas, choices = arranged[task], [], []
        for index, (row, share, shape) in enumerate(zip(own.gpus, own.shares, own.shapes, strict=True)):
            stages = (
                Stage.model_construct(gpus=tuple(names[gpu] for gpu in gpus), layers=layers)
                for gpus, layers in zip(
                    row.reshape(len(shape.layers), -1).tolist(), shape.layers, strict=True
                )
            )
            replicas.append(Replica.model_construct(sequences=share, stages=tuple(stages)))
            choices.append(Choice(shape, None if shape.sharding == "none" else index // shape.shard_size))
        tasks[task] = write_task(step, task, replicas, choices)
    return tasks


def least_share(topology: Topology, work: Work, server: Server, ranks: Ranks) -> float:
    """Of each GPU, in hundredths, that an engine needs for its weights and one sequence of its context."""
    work, layers = with_memory_choices(work, weight_bits=server.weight_bits), work.model.layers
    memory = stage_memory(work, Shape((server.tensor,), (layers,)))[0]
    if server.context:
        cache = work.visible(server.context) * layers * work.kv_bytes(server.tensor)
        memory = memory._replace(kv_cache=cache)
    return math.ceil(100 * sum(memory) / float(topology.memory[list(ranks)].min())) / 100
