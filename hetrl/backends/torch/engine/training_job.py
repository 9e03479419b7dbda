"""The configuration that the driver sends to every worker."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from hetrl.backends.torch.engine.parallel_state import ParallelState, parallel_states
from hetrl.backends.torch.engine.rank_topology import RankTopology
from hetrl.spec.plan import Plan
from hetrl.spec.training import Training
from hetrl.spec.workload import Precision, Task

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from hetrl.backends.torch.engine.model_definition import ModelDefinition
    from hetrl.inputs.reward_function import RewardFunction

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


@dataclass(frozen=True)
class TrainingJob:
    setup: TrainingSetup
    plan: Plan  # with every choice made
    precision: Precision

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
