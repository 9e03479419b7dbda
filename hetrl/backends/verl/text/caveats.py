"""Warnings about a launch: what HetRL does not model, and settings that surprise."""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from hetrl.backends.verl import keys
from hetrl.backends.verl.launch import Launch
from hetrl.backends.verl.software import WITH_FSDP
from hetrl.backends.verl.text.job_config import GENERATED, STALE_SHARE, oldest_allowed, oldest_reached
from hetrl.backends.verl.text.role_config import holds_fp32
from hetrl.backends.verl.text.settings import Settings
from hetrl.backends.verl.text.trainer_config import TrainerConfig
from hetrl.backends.verl.text.values import Unknown
from hetrl.spec.wording import show
from hetrl.verl import VERSION

_SLOWER, _FASTER = "steps will take longer than predicted", "steps may be faster than predicted"
_SMALLER, _LARGER = "it needs less memory than predicted", "it needs more memory than predicted"
_EITHER = "the prediction may be off either way"


class Caveat(NamedTuple):
    feature: str  # as `Workload.unmodelled` has it
    setting: str
    effect: str  # on the prediction

    def __str__(self) -> str:
        return f"HetRL does not model {self.feature} ({self.setting}): {self.effect}."


def _above(limit: int) -> Callable[[object], bool]:
    return lambda value: isinstance(value, int | float) and value > limit


def _among(*values: object) -> Callable[[object], bool]:
    return lambda value: value in values


def _other_than(*values: object) -> Callable[[object], bool]:
    return lambda value: value not in values


# The end of a key, the values that matter, what they turn on, and how that moves the prediction.
_UNMODELLED: tuple[tuple[str, Callable[[object], bool], str, str], ...] = (
    (r"critic\.model\.lora[._]rank", _above(0), "the critic's adapters", _EITHER),
    (r"model\.target_modules", _other_than("all-linear"), "the choice of adapted matrices", _FASTER),
    (r"use_remove_padding", _among(False), "padding", f"{_LARGER}, and {_SLOWER}"),
    (r"enable_activation_offload", bool, "activation offload", f"{_SMALLER}, and {_SLOWER}"),
    (
        r"actor\.megatron\.virtual_pipeline_\w+",
        _above(1),
        "an interleaved pipeline",
        f"{_LARGER}, and {_FASTER}",
    ),
    (r"recompute_granularity", _among("selective"), "selective recomputation", _SMALLER),
    (r"actor\.entropy_from_logits_with_chunking", bool, "chunked entropy", _SMALLER),
    (r"reshard_after_forward", _among(False), "weights that stay gathered", f"{_LARGER}, and {_FASTER}"),
    (r"optimizer_offload_fraction", _other_than(1), "a partly offloaded optimizer", _LARGER),
    (r"rollout\.name", _other_than("vllm"), "an engine other than vLLM", _EITHER),
    (r"ref\.rollout\.enforce_eager", bool, "rollout without CUDA graphs", _SLOWER),
    (r"rollout\.quantization", _among("torchao", "ascend"), "this quantisation", _EITHER),
    (r"ref\.rollout\.enable_prefix_caching", _among(False), "rollout without a prefix cache", _SLOWER),
    (r"kv_cache_dtype", _other_than("auto"), "a quantised KV cache", _FASTER),
    (r"mtp\.enable_rollout|speculative_config\.\w+", bool, "speculative decoding", _FASTER),
    (r"hybrid_rollout\.enable_switch", bool, "rollout on idle training GPUs", _FASTER),
    (r"async_training\.partial_rollout", _among(False), "responses that a weight sync cuts off", _EITHER),
    (r"adv_estimator", _among("remax"), "ReMax's extra rollout", _SLOWER),
    (r"distillation\.enabled", bool, "a teacher model", f"it needs more GPUs, and {_SLOWER}"),
    (r"model_engine|actor\.strategy", _other_than("dp", "fsdp", "fsdp2", "megatron"), "this engine", _EITHER),
)


def caveats(settings: Settings, trainer_config: TrainerConfig, launch: Launch) -> list[Caveat]:
    found = [*_by_value(settings, launch), *_of_the_job(settings, launch)]
    return [*found, *_of_the_trainer(settings, trainer_config, launch)]


def _by_value(settings: Settings, launch: Launch) -> Iterator[Caveat]:
    values = {
        key: settings.peek(key) for key in settings.given if "critic" in launch.roles or "critic." not in key
    }
    known = {key: value for key, value in values.items() if not isinstance(value, Unknown | None)}
    for ending, matters, feature, effect in _UNMODELLED:
        pattern = re.compile(rf"(?:{ending})\Z")
        if key := next((key for key, value in known.items() if pattern.search(key) and matters(value)), None):
            yield Caveat(feature, _setting(settings, key), effect)


def _setting(settings: Settings, key: str) -> str:
    return f"{key}={show(settings.peek(key))}" if key in settings.given else f"{key} is not set"


def _of_the_job(settings: Settings, launch: Launch) -> Iterator[Caveat]:
    workload = launch.workload
    for name, role in launch.roles.items():
        names = keys.ROLES[name]
        if names.training and not (launch.megatron or role.lora or holds_fp32(settings, names)):
            yield Caveat("16-bit state", _setting(settings, f"{names.fsdp}.model_dtype"), _SMALLER)
    if workload.lora and (merged := settings.flag(keys.MERGE)) != WITH_FSDP.merges_adapters(workload):
        yield Caveat(
            "merged adapters" if merged else "unmerged adapters", _setting(settings, keys.MERGE), _EITHER
        )
    epochs = workload.epochs_per_step or 1
    if "critic" in launch.roles and settings.whole(key := "critic.ppo_epochs", epochs) != epochs:
        yield Caveat("the critic's own epochs", _setting(settings, key), _EITHER)
    if workload.reward_tokens and settings.flag(key := f"{keys.REWARD}.rollout.enforce_eager", True):
        yield Caveat("a judge without CUDA graphs", _setting(settings, key), _SLOWER)
    workers = WITH_FSDP.reward_workers
    if workload.reward_seconds and settings.whole(key := "reward.num_workers", workers) != workers:
        yield Caveat(f"other than {workers} reward workers", _setting(settings, key), _EITHER)
    if launch.weight_sync == "delta" and launch.rollout.data > 1 and workload.models["rollout"].experts:
        yield Caveat("deltas to divided experts", _setting(settings, keys.BACKEND), _FASTER)


def _of_the_trainer(settings: Settings, trainer_config: TrainerConfig, launch: Launch) -> Iterator[Caveat]:
    trainer, workload, short_lead = trainer_config.trainer, launch.workload, "a lead of less than a batch"
    batches = (None, 0, workload.prompts_per_step)
    if trainer == "fully_async":
        if settings.number(STALE_SHARE, 0.1, 0, math.inf) < 1:
            yield Caveat(short_lead, _setting(settings, STALE_SHARE), _SLOWER)
        prompts = settings.whole(key := "async_training.concurrent_samples_per_replica", 16)
        if prompts * workload.responses_per_prompt < launch.rollout.max_sequences * launch.rollout.data:
            yield Caveat("the cap on prompts in flight", _setting(settings, key), _SLOWER)
    elif trainer_config.v1 and trainer_config.mode == "async":
        allowed, key = oldest_allowed(settings), keys.warm_up(trainer)
        if settings.number(key, 1, 0, math.inf) < 1 or not allowed:
            yield Caveat(short_lead, _setting(settings, key if allowed else keys.MOST_VERSIONS), _SLOWER)
        drops = settings.text(keys.WHEN_STALE, "drop") == "drop"
        if drops and oldest_reached(settings, trainer_config, workload.response) > allowed:
            yield Caveat(
                "samples that are dropped as too old", _setting(settings, keys.MOST_VERSIONS), _EITHER
            )
    elif not (trainer_config.v1 or workload.oversampling or settings.peek(GENERATED) in batches):
        yield Caveat("a step of another batch size", _setting(settings, GENERATED), _EITHER)


def surprises(settings: Settings, launch: Launch) -> Iterator[str]:
    """Settings that do not do what they seem to."""
    checkpointing = f"{keys.MODEL}.enable_gradient_checkpointing"
    if launch.megatron and settings.peek(checkpointing) is True and not launch.roles["actor"].recompute:
        yield f"Megatron ignores {checkpointing}; it needs {keys.TRANSFORMER}.recompute_granularity=full."
    key, longest = keys.CONTEXT_LENGTH, launch.workload.longest_tokens
    if isinstance(context := settings.peek(key), int) and context < longest:
        yield f"{key}={context} cuts sequences short of their {longest} tokens: {_FASTER}"
    if settings.peek(key := f"{keys.ROLLOUT}.over_sample_rate"):
        yield f"verl {VERSION} ignores {key}, and finishes every response."
    if config := settings.unread_config:
        yield (
            f"The {config} was not read. What the launch leaves to it is taken to be verl's default, "
            "with micro-batches of one sequence, and no critic unless the launch sets one up."
        )
