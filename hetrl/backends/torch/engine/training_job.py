"""The configuration that the driver sends to every worker."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from hetrl.backends.registry import evaluator_for
from hetrl.backends.torch.engine.parallel_state import ParallelState, parallel_states
from hetrl.backends.torch.engine.rank_topology import RankTopology
from hetrl.cost.plan_tasks import token_budget
from hetrl.cost.task_cost import TaskCost
from hetrl.spec.plan import Plan, Replica
from hetrl.spec.training import Training
from hetrl.spec.workload import Precision, Task

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from hetrl.backends.torch.engine.model_definition import ModelDefinition
    from hetrl.inputs.reward_function import RewardFunction

DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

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


@dataclass(frozen=True)
class TrainingSetup:
    """The models, tokenizers, reward and hyperparameters. They do not depend on the plan."""

    training: Training
    definitions: Mapping[ModelName, ModelDefinition]
    tokenizer: PreTrainedTokenizerBase
    stop_tokens: frozenset[int]
    reward_function: RewardFunction | None
    reward_tokenizer: PreTrainedTokenizerBase | None  # where the reward model's is not the actor's


class WorkerHost(NamedTuple):
    """Where one rank runs."""

    address: str
    gpu: str  # as CUDA_VISIBLE_DEVICES names it
    rdma: str  # the kind of its node's RDMA network, if it has one


@dataclass(frozen=True)
class TrainingJob:
    setup: TrainingSetup
    plan: Plan  # with every choice made
    precision: Precision
    uses_vllm: bool = False
    key: str = field(default_factory=secrets.token_hex, repr=False)  # by which its processes know each other

    @cached_property
    def gpus(self) -> list[str]:
        """The plan's GPUs, in rank order."""
        return planned_gpus(self.plan)

    @cached_property
    def topology(self) -> RankTopology:
        return RankTopology.of(self.plan.cluster, self.gpus)

    @cached_property
    def task_ranks(self) -> dict[Task, dict[int, ParallelState]]:
        """Each task's ranks and their parallel state. Tasks are in execution order."""
        rank_of, tasks = {gpu: rank for rank, gpu in enumerate(self.gpus)}, self.plan.tasks
        order = sorted(tasks, key=lambda task: (self.asynchronous or task != "rollout", tasks[task].order))
        return {task: parallel_states(tasks[task], rank_of) for task in order}

    @property
    def torch_tasks(self) -> list[Task]:
        """Those whose model is in the workers' own processes."""
        return [task for task in self.task_ranks if task != "rollout" or not self.uses_vllm]

    def output_ranks(self, task: Task) -> list[int]:
        """The rank of each replica that publishes its output. vLLM's scheduler is on the first."""
        states = self.task_ranks[task].values()
        if task in self.torch_tasks:
            return [parallel.rank for parallel in states if parallel.is_output_rank]
        return list(dict.fromkeys(parallel.replica_ranks[0] for parallel in states))

    def models_to_read(self, rank: int, resumes: bool) -> list[ModelDefinition]:
        """Those whose own files the rank reads. A checkpoint has the ones that learn."""
        names = {MODEL_OF[task] for task in self.torch_tasks if rank in self.task_ranks[task]}
        read = names - {"actor", "critic"} if resumes else names
        return [own for name, own in self.setup.definitions.items() if name in read and own.location]

    @cached_property
    def costs(self) -> Mapping[Task, TaskCost]:
        """In the precision that it runs in."""
        workload = self.plan.workload.model_copy(update={"precision": self.precision})
        return evaluator_for(self.plan.cluster, workload).costs

    def max_tokens(self, task: Task, replica: Replica) -> int:
        """What its memory was planned for: the tokens of a micro-batch, or of rollout's cache."""
        return token_budget(self.costs[task], replica)

    @property
    def asynchronous(self) -> bool:
        return self.plan.workload.mode == "async"


def planned_gpus(plan: Plan) -> list[str]:
    """The GPUs that some task uses, in the cluster's order."""
    replicas = (replica for task in plan.tasks.values() for replica in task.replicas)
    used = {gpu for replica in replicas for stage in replica.stages for gpu in stage.gpus}
    names = (f"{node.name}:{index}" for node in plan.cluster.machines for index in range(len(node.gpus)))
    return [name for name in names if name in used]


def planned_nodes(plan: Plan) -> list[str]:
    return list(dict.fromkeys(gpu.partition(":")[0] for gpu in planned_gpus(plan)))
