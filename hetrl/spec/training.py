"""A workload's `training` block. Planning checks it, and a run follows it."""

from typing import Annotated, Literal

from pydantic import model_validator

from hetrl.errors import InputError
from hetrl.spec.base import Spec
from hetrl.spec.fields import Flag, Text, number, one_of, whole
from hetrl.spec.wording import field_path, nearest

Optimizer = Literal["adamw", "sgd"]
_Rate = Annotated[float, number(0, 1e6)]
_Share = Annotated[float, number(0, 1)]
_Positive = Annotated[float, number(1e-6, 1e30)]
_Steps = Annotated[int, whole(1, 10**9)]
# What people look for here, though it bears on time and memory.
_OF_THE_WORKLOAD = {
    "lora_rank": "lora: {rank: N}",
    "lora": "lora: {rank: N}",
    "ppo_epochs": "epochs_per_step: N",
    "max_staleness": "max_staleness: N",
    "max_turns": "turns: {mean: M, max: N}",
}


class Training(Spec):
    data: Text | None = None
    prompt_key: Text = "prompt"
    shuffle: Flag = True
    reward_function: Text | None = None
    environment: Text | None = None
    reward_timeout_seconds: Annotated[float, number(1e-3, 1e6)] = 300.0
    stall_timeout_seconds: Annotated[float, number(1, 1e9)] = 600.0
    steps: _Steps | None = None
    checkpoint_every: _Steps = 10
    replan: Flag = True
    seed: Annotated[int, whole(0, 2**63 - 1)] = 0
    temperature: _Positive = 1.0
    optimizer: Annotated[Optimizer, one_of(Optimizer)] = "adamw"
    learning_rate: _Rate = 1e-6
    critic_learning_rate: _Rate = 1e-5
    weight_decay: _Rate = 0.0
    max_gradient_norm: _Positive = 1.0
    kl_coefficient: _Rate = 0.001
    clip: _Positive = 0.2
    value_clip: _Positive = 0.5
    discount: _Share = 1.0
    gae_lambda: _Share = 0.95

    @property
    def stall_seconds(self) -> float:
        return max(self.stall_timeout_seconds, 2 * self.reward_timeout_seconds)

    @model_validator(mode="before")
    @classmethod
    def _check_misplaced(cls, data: object) -> object:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields and (meant := nearest(key, _OF_THE_WORKLOAD, cutoff=0.75)):
                remedy = f"write `{_OF_THE_WORKLOAD[meant]}` beside `training`, where the planner reads it"
                raise InputError(f"unknown key; {remedy}", field_path(key))
        return data
