"""The engines that a workload may name, and what each can run."""

from typing import Literal, NamedTuple, get_args

Engine = Literal["torch", "verl", "verl-fsdp", "verl-megatron"]
DEFAULT_ENGINE: Engine = "torch"

Need = Literal[
    "max_staleness",
    "epochs_per_step",
    "lora",
    "rollout_precision",
    "oversampling",
    "turns",
    "image_tokens",
    "reward_tokens",
]
"""The keys of a workload that not every engine can follow."""


class Features(NamedTuple):
    follows: tuple[Need, ...] = get_args(Need)
    model_types: tuple[str, ...] | None = None  # the only ones that it runs
    expert_parallel: bool = False
    ring_attention: bool = False  # sequence parallelism passes keys round a ring, and splits no heads
    verl_choices: bool = False  # a task may have `max_tokens`, `memory_share` and their like


_VERL = Features(expert_parallel=True, verl_choices=True)

FEATURES: dict[Engine, Features] = {
    "torch": Features(
        follows=("max_staleness", "lora", "turns"),
        model_types=("llama", "mistral", "ministral", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
    ),
    "verl": _VERL,
    "verl-fsdp": _VERL,
    "verl-megatron": _VERL._replace(ring_attention=True),
}
