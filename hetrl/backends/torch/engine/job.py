"""All that a worker is told."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from hetrl.backends.torch.engine.network import Network
from hetrl.backends.torch.engine.roles import Role, roles_in
from hetrl.spec.plan import Plan
from hetrl.spec.training import Training
from hetrl.spec.workload import Precision, Task

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from hetrl.backends.torch.engine.origin import Origin
    from hetrl.inputs.reward_function import RewardFunction

Model = Literal["actor", "reference", "critic", "reward"]
MODEL_OF: dict[Task, Model] = {
    "rollout": "actor",
    "reward": "reward",
    "reference": "reference",
    "actor_logprob": "actor",
    "critic_value": "critic",
    "actor_train": "actor",
    "critic_train": "critic",
}


@dataclass(frozen=True)
class Problem:
    """What is learnt, which no plan changes."""

    training: Training
    origins: Mapping[Model, Origin]
    tokenizer: PreTrainedTokenizerBase
    stop_tokens: frozenset[int]
    reward_function: RewardFunction | None
    reward_tokenizer: PreTrainedTokenizerBase | None  # where the reward model's is not the actor's


@dataclass(frozen=True)
class Job:
    problem: Problem
    plan: Plan  # with every choice made
    precision: Precision

    @cached_property
    def gpus(self) -> list[str]:
        """By rank."""
        return planned_gpus(self.plan)

    @cached_property
    def network(self) -> Network:
        return Network.of(self.plan.cluster, self.gpus)

    @cached_property
    def roles(self) -> dict[Task, dict[int, Role]]:
        """In the order in which a GPU runs the tasks."""
        rank_of, tasks = {gpu: rank for rank, gpu in enumerate(self.gpus)}, self.plan.tasks
        order = sorted(tasks, key=lambda task: (self.asynchronous or task != "rollout", tasks[task].order))
        return {task: roles_in(tasks[task], rank_of) for task in order}

    @property
    def asynchronous(self) -> bool:
        return self.plan.workload.mode == "async"


def planned_gpus(plan: Plan) -> list[str]:
    """Those that some task uses, in the cluster's order."""
    replicas = (replica for task in plan.tasks.values() for replica in task.replicas)
    used = {gpu for replica in replicas for stage in replica.stages for gpu in stage.gpus}
    names = (f"{node.name}:{index}" for node in plan.cluster.machines for index in range(len(node.gpus)))
    return [name for name in names if name in used]


def planned_nodes(plan: Plan) -> list[str]:
    return list(dict.fromkeys(gpu.partition(":")[0] for gpu in planned_gpus(plan)))
