"""Warnings about a launch: what HetRL does not model, and settings that surprise."""

import re
from collections.abc import Callable, Iterator

from hetrl.backends.verl import keys
from hetrl.backends.verl.launch import Launch
from hetrl.backends.verl.text.settings import Settings
from hetrl.backends.verl.text.values import Unknown
from hetrl.spec.wording import show

_SLOWER, _FASTER = "steps will take longer than predicted", "steps may be faster than predicted"
_SMALLER, _LARGER = "it needs less memory than predicted", "it needs more memory than predicted"
_EITHER = "the prediction may be off either way"


def _above(limit: int) -> Callable[[object], bool]:
    return lambda value: isinstance(value, int | float) and value > limit


def _among(*values: object) -> Callable[[object], bool]:
    return lambda value: value in values


def _other_than(*values: object) -> Callable[[object], bool]:
    return lambda value: value not in values


# The end of a key, the values that matter, what they turn on, and how that moves the prediction.
_UNMODELLED: tuple[tuple[str, Callable[[object], bool], str, str], ...] = (
    (r"lora[._]rank", _above(0), "LoRA's speed", f"the time is that of full training, so {_FASTER}"),
    (r"ppo_epochs", _above(1), "more than one epoch", "updates will take that many times as long"),
    (r"use_remove_padding", _among(False), "padding", f"{_LARGER}, and {_SLOWER}"),
    (r"enable_activation_offload", bool, "activation offload", f"{_SMALLER}, and {_SLOWER}"),
    (
        r"actor\.megatron\.virtual_pipeline_\w+",
        _above(1),
        "an interleaved pipeline",
        f"{_LARGER}, and {_FASTER}",
    ),
    (r"recompute_granularity", _among("selective"), "selective recomputation", _SMALLER),
    (
        r"(actor\.fsdp_config|critic\.fsdp)\.model_dtype",
        _other_than("fp32", "float32"),
        "16-bit state",
        _SMALLER,
    ),
    (r"actor\.entropy_from_logits_with_chunking", bool, "chunked entropy", _SMALLER),
    (r"reshard_after_forward", _among(False), "weights that stay gathered", f"{_LARGER}, and {_FASTER}"),
    (r"optimizer_offload_fraction", _other_than(1), "a partly offloaded optimizer", _LARGER),
    (r"rollout\.name", _other_than("vllm"), "an engine other than vLLM", _EITHER),
    (r"ref\.rollout\.enforce_eager", bool, "rollout without CUDA graphs", _SLOWER),
    (r"rollout\.quantization", bool, "the speed of quantised rollout", _FASTER),
    (r"rollout\.expert_parallel_size", _above(1), "expert-parallel rollout", _FASTER),
    (r"multi_turn\.enable", bool, "multi-turn rollout", _SLOWER),
    (r"filter_groups\.enable", bool, "DAPO's resampling", _SLOWER),
    (r"adv_estimator", _among("remax"), "ReMax's extra rollout", _SLOWER),
    (r"distillation\.enabled", bool, "a teacher model", f"it needs more GPUs, and {_SLOWER}"),
    (r"staleness_threshold", _above(0), "stale samples", _FASTER),
    (r"model_engine|actor\.strategy", _other_than("dp", "fsdp", "fsdp2", "megatron"), "this engine", _EITHER),
)


def unmodelled(settings: Settings, launch: Launch) -> Iterator[str]:
    values = {
        key: settings.peek(key) for key in settings.given if "critic" in launch.roles or "critic." not in key
    }
    known = {key: value for key, value in values.items() if not isinstance(value, Unknown | None)}
    for ending, matters, feature, effect in _UNMODELLED:
        pattern = re.compile(rf"(?:{ending})\Z")
        if key := next((key for key, value in known.items() if pattern.search(key) and matters(value)), None):
            yield f"HetRL does not model {feature} ({key}={show(known[key])}): {effect}."


def surprises(settings: Settings, launch: Launch) -> Iterator[str]:
    """Settings that do not do what they seem to."""
    checkpointing = f"{keys.MODEL}.enable_gradient_checkpointing"
    if launch.megatron and settings.peek(checkpointing) is True and not launch.roles["actor"].recompute:
        yield f"Megatron ignores {checkpointing}; it needs {keys.TRANSFORMER}.recompute_granularity=full."
    key, longest = keys.CONTEXT_LENGTH, launch.workload.longest_tokens
    if isinstance(context := settings.peek(key), int) and context < longest:
        yield f"{key}={context} cuts sequences short of their {longest} tokens: {_FASTER}"
    if config := settings.unread_config:
        yield (
            f"The {config} was not read. What the launch leaves to it is taken to be verl's default, "
            "with micro-batches of one sequence, and no critic unless the launch sets one up."
        )
