"""The configuration that the driver sends to every worker."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from hetrl.backends.registry import evaluator_for
from hetrl.backends.torch.engine.parallel_state import ParallelState, parallel_states
from hetrl.backends.torch.engine.rank_topology import RankTopology
from hetrl.cost.plan_tasks import token_budget
from hetrl.cost.task_cost import TaskCost
from hetrl.spec.plan import Plan, Replica, TaskPlan
from hetrl.spec.training import Training
from hetrl.spec.workload import Precision, Task

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from hetrl.backends.torch.engine.model_definition import ModelDefinition
    from hetrl.inputs.reward_function import RewardFunction

DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
DTYPE_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4}

ModelName = Literal["actor", "reference", "critic", "reward"]
MODEL_OF: dict[Task, ModelName] = {
    "rollout": "actor",
    "reward": "reward",
    "reference": "reference",
    "actor_logprob": "actor",
    "critic_value": "critic",
    "actor_train": "actor",
    "critic_train": "critic",
}
LEARNING_MODELS: tuple[ModelName, ...] = ("actor", "critic")


@dataclass(frozen=True)
class TrainingSetup:
    """The models, tokenizers, reward and hyperparameters. They do not depend on the plan."""

    training: Training
    definitions: Mapping[ModelName, ModelDefinition]
    tokenizer: PreTrainedTokenizerBase
    stop_tokens: frozenset[int]
    reward_function: RewardFunction | None
    reward_tokenizer: PreTrainedTokenizerBase | None  # where the reward model's is not the actor's
    environment: RewardFunction | None = None


class WorkerHost(NamedTuple):
    """Where one rank runs."""

    address: str
    gpu: str  # as CUDA_VISIBLE_DEVICES names it
    rdma: str  # the kind of its node's RDMA network, if it has one


@dataclass(frozen=True)
class TrainingJob:
    """What one group of ranks runs: every task, a replica of a decoupled rollout, or the other tasks."""

    setup: TrainingSetup
    plan: Plan  # with every choice made
    precision: Precision
    uses_vllm: bool = False
    decoupled: bool = False
    replica: int | None = None
    key: str = field(default_factory=secrets.token_hex, repr=False)  # by which its processes know each other

    def of_replica(self, index: int) -> TrainingJob:
        return replace(self, replica=index, key=secrets.token_hex())

    def of_learners(self) -> TrainingJob:
        return replace(self, replica=None)

    @cached_property
    def tasks(self) -> Mapping[Task, TaskPlan]:
        if self.replica is not None:
            rollout = self.plan.tasks["rollout"]
            return {"rollout": rollout.model_copy(update={"replicas": (rollout.replicas[self.replica],)})}
        return learners(self.plan) if self.decoupled else self.plan.tasks

    @cached_property
    def gpus(self) -> list[str]:
        """In rank order."""
        return planned_gpus(self.plan, self.tasks.values())

    @property
    def weight_precision(self) -> Precision:
        """CPUs compute in fp32, but the weights of a bf16 job keep to the values that bf16 has."""
        return "bf16" if self.plan.workload.precision == "bf16" else self.precision

    def definition(self, task: Task) -> ModelDefinition:
        """Rollout's weights have the adapters added in."""
        own = self.setup.definitions[MODEL_OF[task]]
        return replace(own, lora_rank=0) if task == "rollout" and own.lora_rank else own

    @cached_property
    def topology(self) -> RankTopology:
        return RankTopology.of(self.plan.cluster, self.gpus)

    @cached_property
    def task_ranks(self) -> dict[Task, dict[int, ParallelState]]:
        """Each task's ranks and their parallel state. Tasks are in execution order."""
        rank_of, tasks = {gpu: rank for rank, gpu in enumerate(self.gpus)}, self.tasks
        order = sorted(tasks, key=lambda task: (self.asynchronous or task != "rollout", tasks[task].order))
        return {task: parallel_states(tasks[task], rank_of) for task in order}

    @property
    def torch_tasks(self) -> list[Task]:
        """Those whose model is in the workers' own processes."""
        return [task for task in self.task_ranks if task != "rollout" or not self.uses_vllm]

    def output_ranks(self, task: Task) -> list[int]:
        """The rank of each replica that publishes its output. In rollout, it is the one that leads."""
        states = self.task_ranks[task].values()
        if task == "rollout":
            return list(dict.fromkeys(parallel.replica_ranks[0] for parallel in states))
        return [parallel.rank for parallel in states if parallel.is_output_rank]

    def models_to_read(self, rank: int, resumes: bool) -> list[ModelDefinition]:
        """Those whose own files the rank reads. A checkpoint has what learns, and rollout reads none."""
        names = {MODEL_OF[task] for task in self.tasks if task != "rollout" and rank in self.task_ranks[task]}
        return [
            own
            for name, own in self.setup.definitions.items()
            if name in names
            and own.location
            and (not resumes or own.lora_rank or name not in LEARNING_MODELS)
        ]

    @cached_property
    def costs(self) -> Mapping[Task, TaskCost]:
        """In the precision that it runs in."""
        workload = self.plan.workload.model_copy(update={"precision": self.precision})
        return evaluator_for(self.plan.cluster, workload).costs

    def max_tokens(self, task: Task, replica: Replica) -> int:
        """What its memory was planned for: the tokens of a micro-batch, or of rollout's cache."""
        return token_budget(self.costs[task], replica)

    def live_sequences(self, replica: Replica) -> int:
        """The most that a rollout replica decodes at once."""
        return min(replica.micro_batch or 1, self.costs["rollout"].at_once(replica.sequences))

    @property
    def asynchronous(self) -> bool:
        return self.plan.workload.mode == "async"


def node_of(gpu: str) -> str:
    return gpu.partition(":")[0]


def learners(plan: Plan) -> dict[Task, TaskPlan]:
    """Every task but rollout."""
    return {name: task for name, task in plan.tasks.items() if name != "rollout"}


def planned_gpus(plan: Plan, tasks: Iterable[TaskPlan] = ()) -> list[str]:
    """The GPUs that some of these tasks use, or any of the plan's, in the cluster's order."""
    used = {gpu for task in tasks or plan.tasks.values() for replica in task.replicas for gpu in replica.gpus}
    names = (f"{node.name}:{index}" for node in plan.cluster.machines for index in range(len(node.gpus)))
    return [name for name in names if name in used]


def planned_nodes(plan: Plan, tasks: Iterable[TaskPlan] = ()) -> list[str]:
    return list(dict.fromkeys(map(node_of, planned_gpus(plan, tasks))))


def shares_gpus(plan: Plan, replica: Replica) -> bool:
    """Whether another task runs on any GPU of this rollout replica."""
    others = (own.gpus for task in learners(plan).values() for own in task.replicas)
    return not all(map(set(replica.gpus).isdisjoint, others))


def spot_nodes(plan: Plan) -> list[str]:
    """Those that a run can do without. Only a typed plan has another task on one, and then it cannot."""
    spot = {node.name for node in plan.cluster.machines if node.spot}
    needed = set(planned_nodes(plan, learners(plan).values()))
    return [name for name in planned_nodes(plan) if name in spot and name not in needed]


def needs_decoupling(plan: Plan) -> bool:
    """Whether rollout cannot keep in step with the other tasks, as ranks of one group."""
    sends_deltas = plan.tasks["rollout"].weight_sync == "delta"
    return bool(plan.workload.staleness > 1 or plan.workload.lora or sends_deltas or spot_nodes(plan))
