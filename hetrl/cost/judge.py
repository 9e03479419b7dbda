"""The cost of a reward model that writes its verdict."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from hetrl.cost.caching import cached
from hetrl.cost.correction import Correction
from hetrl.cost.fitted import Constants
from hetrl.cost.hardware import Hardware
from hetrl.cost.parallel import ParallelConfig
from hetrl.cost.passes import ForwardCost
from hetrl.cost.rollout import RolloutCost
from hetrl.cost.software import Software
from hetrl.cost.task_cost import Memory, Stage
from hetrl.spec.workload import Lengths, Task, Workload

_ONE_TOKEN = Lengths(mean=1, max=1)


@dataclass(frozen=True, eq=False)
class JudgeCost(ForwardCost):
    """It reads each sequence as a reward model does, and then generates as rollout does."""

    verdict: Lengths = _ONE_TOKEN

    @classmethod
    def of(
        cls, workload: Workload, task: Task, software: Software, constants: Constants, correction: Correction
    ) -> Self:
        reading = super().of(workload, task, software, constants, correction)
        return replace(reading, has_logits=True, verdict=workload.reward_tokens or _ONE_TOKEN)

    @cached(32768)
    def replica_seconds(self, config: ParallelConfig, hardware: Hardware, sequences: int) -> float:
        reading = super().replica_seconds(config._replace(micro_batch=1), hardware, sequences)
        return self.writer.batch_seconds(config, hardware, self.repeats * sequences, reading)

    def gpu_memory(self, config: ParallelConfig, stage: Stage) -> Memory:
        return self.writer.gpu_memory(config, stage)

    def token_budget(self, micro_batch: int) -> int:
        return self.writer.token_budget(micro_batch)

    def sequences_within(self, budget: int) -> int:
        return self.writer.sequences_within(budget)

    def at_once(self, sequences: int) -> int:
        return math.ceil(self.repeats * sequences)

    @property
    def generates(self) -> bool:
        return True

    @cached_property
    def writer(self) -> RolloutCost:
        """Its prompt is a whole sequence."""
        return RolloutCost(
            model=self.model,
            has_logits=True,
            value_bytes=self.value_bytes,
            sequences=self.sequences,
            updates=1,
            prompt=Lengths.model_construct(mean=self.tokens, max=self.longest),
            response=self.verdict,
            tokens=self.tokens + self.verdict.mean,
            software=self.software,
            constants=self.constants,
            correction=self.correction,
            max_tokens=self.max_tokens,
        )
