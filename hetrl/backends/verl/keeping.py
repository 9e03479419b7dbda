"""What the search for a user's launch must keep, so that it stays the same experiment."""

from typing import Any

from hetrl.backends.verl import keys
from hetrl.backends.verl.changes import on_engine
from hetrl.backends.verl.launch import ModelRole
from hetrl.backends.verl.reading import ParsedLaunch
from hetrl.backends.verl.text.server_config import is_vllm
from hetrl.backends.verl.text.settings import Settings
from hetrl.backends.verl.text.weight_sync import delta_obstacle
from hetrl.errors import InputError
from hetrl.spec.engines import FEATURES, Engine
from hetrl.verl import VERSION

# verl's losses that are normalised over a mini-batch, and those that choose tokens within a micro-batch.
_GLOBAL_LOSSES = ("vanilla", "dppo_tv", "dppo_kl", "gspo", "sapo", "gpg", "dro", "cispo", "bypass_mode")
_CHOOSING_LOSSES = ("clip_cov", "kl_cov")
# Each key, and what it turns on that takes GPUs which a plan knows nothing of.
_UNPLANNED = {
    "distillation.enabled": "a teacher's pool",
    f"{keys.ROLLOUT}.disaggregation.enabled": "separate engines for prefill and decoding",
}


def check_plannable(reading: ParsedLaunch, engine: Engine | None) -> None:
    settings, launch = reading.settings, reading.launch
    if engine and not FEATURES[engine].verl_choices:
        remedy = "use verl-fsdp or verl-megatron, or write a workload"
        raise InputError(
            f"the {engine} engine would not follow a launch's other settings; {remedy}", "engine"
        )
    if engine not in (None, launch.workload.engine) and any(role.lora for role in launch.roles.values()):
        raise InputError(
            "FSDP and Megatron read LoRA from different keys, so it would be lost; leave it out", "engine"
        )
    unplanned = [(key, what) for key, what in _UNPLANNED.items() if settings.peek(key)]
    if (name := settings.text("model_engine", "dp")) not in ("dp", "megatron"):
        unplanned.append(("model_engine", f"{name}, which is neither FSDP nor Megatron"))
    old = next(
        (each.key for each in settings.typed if each.key == "reward_model.enable" and each.value), None
    )
    if old and reading.schedule.trainer != "fully_async":
        unplanned.append(
            (old, f"a reward model that verl {VERSION} ignores, unless it is under {keys.REWARD}")
        )
    for key, what in unplanned:
        raise InputError(
            f"HetRL cannot plan for {what}; `hetrl check` still reads the rest", key, reading.path
        )


def launch_pins(reading: ParsedLaunch, engine: Engine) -> dict[str, dict[str, Any]]:
    """What the search must leave as the launch has it."""
    launch, settings = reading.launch, reading.settings
    roles = on_engine(reading, engine).launch.roles
    kept = ["lora", "frozen_bits", "padded", "fused_logits", "logit_copies", "flash_attention"]
    pins: dict[str, dict[str, Any]] = {
        name: {field: getattr(role, field) for field in kept} for name, role in roles.items()
    }
    for name in filter(lambda name: _feels_micro_batches(settings, name), launch.roles):
        pins[name] |= {"training": launch.roles[name].training, "sequence": launch.roles[name].sequence}
    if _loss_mode(settings) not in (*_GLOBAL_LOSSES, *_CHOOSING_LOSSES):
        # Such a loss may add up over a replica's micro-batches, as geo_mean's does, and so feel how many.
        pins["trainer"] = {"replicas": launch.pools["trainer"].gpus // launch.roles["actor"].replica_gpus}
    pins["rollout"] = {}
    sizes = {name: getattr(launch.rollout, name) for name in ("tensor", "data", "expert")}
    if launch.rollout.weight_bits:  # in blocks, which another TP may not cut evenly
        pins["rollout"] = {"weight_bits": launch.rollout.weight_bits, **sizes}
    elif not is_vllm(settings, keys.ROLLOUT) and launch.rollout.data == 1:  # the rules are vLLM's
        pins["rollout"] = {"data": 1}
    if not _may_cap_context(reading):
        pins["rollout"]["context"] = launch.rollout.context
    if settings.peek(f"{keys.ROLLOUT}.enable_sleep_mode") is False:
        pins["rollout"]["sleeps"] = False
    if reading.schedule.trainer == "separate_async" and settings.flag(keys.HYBRID, True):
        # The trainer's GPUs hold such engines too, which are not costed. So they get no less room.
        pins["rollout"] |= {**sizes, "memory_share": launch.rollout.memory_share}
        pins["actor"] |= {"offloads_weights": True, "offloads_optimizer": True}
    if launch.reward:
        pins["reward"] = {"context": launch.reward.context}
    return pins


def may_send_deltas(reading: ParsedLaunch) -> bool:
    """They go over NCCL. Another transport was chosen for the network's sake, and stays."""
    backend = reading.settings.peek(keys.BACKEND)
    return backend in (None, "nccl", keys.DELTA) and not delta_obstacle(reading.settings, reading.launch)


def _loss_mode(settings: Settings) -> object:
    return settings.peek(f"{keys.ACTOR}.policy_loss.loss_mode") or "vanilla"


def _feels_micro_batches(settings: Settings, role: ModelRole) -> bool:
    """Whether its gradient depends on them. Dr. GRPO's is divided by the longest response in each."""
    if role == "reference":
        return False
    mode, factor = (
        settings.peek(f"{keys.ROLES[role].section}.{key}") or settings.peek(f"{keys.ACTOR}.{key}")
        for key in ("loss_agg_mode", "loss_scale_factor")
    )
    is_scaled = mode == "seq-mean-token-sum-norm" and not factor
    return is_scaled or (role == "actor" and _loss_mode(settings) not in _GLOBAL_LOSSES)


def _may_cap_context(reading: ParsedLaunch) -> bool:
    """At the longest sequence. That must cut nothing short that is not cut now, nor anything less."""
    settings, workload, context = reading.settings, reading.launch.workload, reading.launch.rollout.context
    own_lengths = ("prompt_length", "response_length", "engine_kwargs.vllm.max_model_len")
    return (
        is_vllm(settings, keys.ROLLOUT)
        and not any(settings.peek(f"{keys.ROLLOUT}.{key}") for key in own_lengths)
        and (not context or context > workload.longest_tokens)
    )
