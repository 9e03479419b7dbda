"""The engines that a workload may name, and what a plan for each may hold."""

from typing import Literal, NamedTuple

Engine = Literal["torch", "verl", "verl-fsdp", "verl-megatron"]
DEFAULT_ENGINE: Engine = "torch"


class Features(NamedTuple):
    model_types: tuple[str, ...] | None = None  # the only ones that it runs
    expert_parallel: bool = False
    ring_attention: bool = False  # sequence parallelism passes keys round a ring, and splits no heads
    verl_choices: bool = False  # a task may have `max_tokens`, `memory_share` and their like


_VERL = Features(expert_parallel=True, verl_choices=True)

FEATURES: dict[Engine, Features] = {
    "torch": Features(
        model_types=("llama", "mistral", "ministral", "qwen2", "qwen3", "qwen3_moe", "smollm3")
    ),
    "verl": _VERL,
    "verl-fsdp": _VERL,
    "verl-megatron": _VERL._replace(ring_attention=True),
}
