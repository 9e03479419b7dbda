"""What verl does with a launch: which ranks form each replica, and how much each gets."""

import math
from bisect import bisect_left
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from hetrl.backends.verl.launch import Launch, ModelRole, Role, Server
from hetrl.cost.caching import cached
from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.layout import Layout, exact_shares
from hetrl.cost.parallel import ParallelConfig, split_evenly
from hetrl.cost.plan_tasks import ReplicaChoice, write_task
from hetrl.cost.task_cost import TaskCost, with_memory_choices
from hetrl.cost.topology import Ints, Topology
from hetrl.spec.plan import Replica, Sharding, Stage, Tasks, WeightSync
from hetrl.spec.workload import Task, Workload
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


def role_of(workload: Workload, task: Task) -> ModelRole:
    return "actor" if task == "reference" and workload.lora else ROLE_OF[task]


class Arrangement(NamedTuple):
    """One task, with a replica in each row of `gpus`."""

    cost: TaskCost
    config: ParallelConfig
    gpus: Ints
    offload: bool
    live: tuple[int, ...] = ()  # in rollout, each replica's own micro-batch

    @property
    def shares(self) -> tuple[int, ...]:
        return split_evenly(self.cost.sequences, len(self.gpus))

    @property
    def largest_share(self) -> int:
        return math.ceil(self.cost.sequences / len(self.gpus))

    @property
    def configs(self) -> list[ParallelConfig]:
        return [self.config._replace(micro_batch=live) for live in self.live] or [self.config] * len(
            self.gpus
        )

    def layout(self, topology: Topology) -> Layout:
        sequences, live = (
            np.array(self.shares),
            np.array(self.live or [self.config.micro_batch] * len(self.gpus)),
        )
        shares = []
        for size in dict.fromkeys(live.tolist()):
            config, rows = self.config._replace(micro_batch=size), live == size
            shares += exact_shares(topology, self.cost, config, self.gpus[rows], sequences[rows])
        return Layout(topology, self.cost, shares)


def ranks_of(topology: Topology, placement: Placement) -> dict[PoolName, Ranks]:
    return {
        pool: tuple(topology.index[f"{group.node}:{gpu}"] for group in groups for gpu in group.gpus)
        for pool, groups in placement.items()
    }


def arrange(
    evaluator: Evaluator, launch: Launch, ranks: Mapping[PoolName, Ranks], tasks: Collection[Task] = ()
) -> dict[Task, Arrangement]:
    """Some `tasks`, or all."""
    arranged = {}
    for task in (task for task in ORDER if task in (tasks or evaluator.costs)):
        cost = evaluator.costs[task]
        if task in ROLE_OF:
            role = launch.roles[role_of(launch.workload, task)]
            arranged[task] = arrange_role(cost, role, ranks["trainer"], launch.megatron)
            continue
        pool: PoolName = "rollout" if task == "rollout" else "reward"
        server = launch.reward if launch.reward and pool == "reward" else launch.rollout
        own = ranks.get(pool) or ranks["trainer"]
        arranged[task] = arrange_server(evaluator.topology, cost, server, own, shared=pool not in ranks)
    return arranged


def arrange_role(cost: TaskCost, role: Role, ranks: Ranks, megatron: bool) -> Arrangement:
    """Ranks run through a stage's GPUs, then through the replicas, and last through the stages."""
    trains, width = cost.kind == "train", role.tensor * role.sequence
    gpus = _rows(ranks, role.pipeline, width)
    batching = role.training if trains else role.scoring
    max_tokens = batching.tokens and batching.tokens * role.sequence
    sharding: Sharding = "none" if megatron else "full"
    if megatron and trains and role.distributed_optimizer:
        sharding = "optimizer"
    group = len(gpus) if megatron else math.gcd(len(gpus), max(1, (role.shard or len(ranks)) // width))
    if role.shard == 1 < width and not megatron:  # `full` would divide the weights over the sequence's GPUs
        sharding = "none"
    experts, sequence_parallel = _expert_cut(cost, role, len(gpus))
    config = ParallelConfig(
        stage_sizes=(width,) * role.pipeline,
        layers=role.layers or (cost.model.layers,),
        micro_batch=batching.sequences or max(1, int((max_tokens or 0) // cost.tokens)),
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
            cost,
            max_tokens=max_tokens,
            fused_logits=role.fused_logits and cost.has_logits,
            lora=role.lora and trains,
            weight_bits=role.frozen_bits if role.lora and trains else None,
            logit_copies=role.logit_copies if trains else None,
        ),
        cost.trimmed(config, math.ceil(cost.sequences / len(gpus))),
        gpus,
        offload=not role.weights_on_cpu and (role.offloads_optimizer if trains else role.offloads_weights),
    )


def _expert_cut(cost: TaskCost, role: Role, replicas: int) -> tuple[int, int]:
    """A plan's `expert_parallel`, which counts replicas, and its `sequence_parallel`.

    Megatron also divides experts over the GPUs of one sequence. A plan can say that only as more TP.
    """
    ways = math.gcd(
        cost.model.experts or 1, max(1, role.expert * (role.expert_tensor or role.tensor) // role.tensor)
    )
    within = math.gcd(ways // math.gcd(ways, replicas), role.sequence)
    legal = cost.model.splits_over(role.tensor * within)
    return math.gcd(ways, replicas), role.sequence // (within if legal else 1)


@cached(64)
def _rows(ranks: Ranks, pp_size: int, size: int) -> Ints:
    return np.array(ranks).reshape(pp_size, -1, size).swapaxes(0, 1).reshape(-1, pp_size * size)


def arrange_server(
    topology: Topology, cost: TaskCost, server: Server, ranks: Ranks, shared: bool
) -> Arrangement:
    """A replica is a run of ranks, and any left over idle. Requests all come at once, so shares are even."""
    count = min(len(ranks) // server.engine_gpus * server.data, cost.sequences)
    ways = math.gcd(count, server.data, cost.model.experts or 1)
    gpus = np.array(ranks[: count * server.tensor]).reshape(count, server.tensor)
    config = ParallelConfig(
        (server.tensor,), (cost.model.layers,), server.max_sequences, expert_parallel=ways
    )
    cost = with_memory_choices(cost, weight_bits=server.weight_bits)
    own = Arrangement(
        with_memory_choices(cost, memory_share=server.memory_share), config, gpus, shared and server.sleeps
    )
    if not cost.generates:
        most = min(server.max_sequences, max(1, int(_SCORED_TOKENS // cost.tokens)), own.largest_share)
        return own._replace(config=config._replace(micro_batch=most))
    limits = (server.memory_share * topology.memory[gpus].reshape(count // ways, -1).min(axis=1)).tolist()
    live = (
        max(1, min(cost.at_once(share), most_live(cost, config, memory_limit)))
        for share, memory_limit in zip(own.shares[::ways], limits, strict=True)
    )
    return own._replace(live=tuple(each for each in live for _ in range(ways)))


@cached(4096)
def most_live(cost: TaskCost, config: ParallelConfig, memory_limit: float) -> int:
    """The sequences, up to the config's own, that an engine holds in so many bytes."""

    def overflows(live: int) -> bool:
        return sum(cost.stage_memory(config._replace(micro_batch=live))[0]) > memory_limit

    return bisect_left(range(1, config.micro_batch + 1), True, key=overflows)


def step_of(
    evaluator: Evaluator, arranged: Mapping[Task, Arrangement], sync: WeightSync | None
) -> EvaluatedPlan:
    """With no `sync`, the better one is taken."""
    layouts = {task: arranged[task].layout(evaluator.topology) for task in evaluator.costs}
    offload = {task: own.offload for task, own in arranged.items()}
    return evaluator.evaluate(layouts, list(arranged), offload, sync)


def tasks_of(evaluator: Evaluator, arranged: Mapping[Task, Arrangement], sync: WeightSync) -> Tasks:
    step, names, tasks = step_of(evaluator, arranged, sync), evaluator.topology.names, {}
    for task in evaluator.costs:
        own, replicas, choices = arranged[task], [], []
        for index, (row, share, config) in enumerate(zip(own.gpus, own.shares, own.configs, strict=True)):
            stages = (
                Stage.model_construct(gpus=tuple(names[gpu] for gpu in gpus), layers=layers)
                for gpus, layers in zip(
                    row.reshape(len(config.layers), -1).tolist(), config.layers, strict=True
                )
            )
            replicas.append(Replica.model_construct(sequences=share, stages=tuple(stages)))
            choices.append(
                ReplicaChoice(config, None if config.sharding == "none" else index // config.shard_size)
            )
        tasks[task] = write_task(step, task, replicas, choices)
    return tasks


def least_share(topology: Topology, cost: TaskCost, server: Server, ranks: Ranks) -> float:
    """Of each GPU, in hundredths, that an engine needs for its weights and one sequence of its context."""
    cost, layers = with_memory_choices(cost, weight_bits=server.weight_bits), cost.model.layers
    ways = math.gcd(server.data, cost.model.experts or 1)
    memory = cost.stage_memory(ParallelConfig((server.tensor,), (layers,), expert_parallel=ways))[0]
    if server.context:
        cache = layers * cost.cache_bytes(server.tensor, cost.kept_tokens(server.context), 1)
        memory = memory._replace(kv_cache=cache)
    return math.ceil(100 * sum(memory) / float(topology.memory[list(ranks)].min())) / 100


class EvaluatedLaunch(NamedTuple):
    evaluator: Evaluator
    launch: Launch
    placement: Placement
    step: EvaluatedPlan

    def tasks(self) -> Tasks:
        ranks = ranks_of(self.evaluator.topology, self.placement)
        return tasks_of(self.evaluator, arrange(self.evaluator, self.launch, ranks), self.launch.weight_sync)


def evaluate_launch(
    evaluator: Evaluator, launch: Launch, placement: Placement, chooses_sync: bool = False
) -> EvaluatedLaunch:
    arranged = arrange(evaluator, launch, ranks_of(evaluator.topology, placement))
    step = step_of(evaluator, arranged, None if chooses_sync else launch.weight_sync)
    return EvaluatedLaunch(evaluator, launch._replace(weight_sync=step.weight_sync), placement, step)
