"""The actor, the reference and the critic of a launch."""

from math import gcd

from hetrl.backends.verl import keys
from hetrl.backends.verl.launch import Batching, ModelRole, Role, logit_copies
from hetrl.backends.verl.text.batching import read_batching
from hetrl.backends.verl.text.schedule import Schedule
from hetrl.backends.verl.text.settings import Settings
from hetrl.backends.verl.text.stages import read_layers
from hetrl.spec.limits import MAX_TOKENS
from hetrl.spec.workload import Workload
from hetrl.verl import VERSION

_PLAIN = Role(Batching())
_READ_LOGITS = ("entropy_coeff", "calculate_entropy", "calculate_sum_pi_squared")


def read_roles(settings: Settings, schedule: Schedule, workload: Workload) -> dict[ModelRole, Role]:
    megatron, models = workload.engine == "verl-megatron", workload.models
    present = {"actor": "actor_train", "reference": "reference", "critic": "critic_train"}
    fused = settings.flag(f"{keys.MODEL}.use_fused_kernels")
    gpus = schedule.pools["trainer"].gpus
    roles: dict[ModelRole, Role] = {}
    for name, names in keys.ROLES.items():
        if present[name] not in models:
            continue
        usual = roles["actor"] if name == "reference" else _PLAIN
        layers = models["critic_train" if name == "critic" else "actor_train"].layers
        if megatron:
            engine, role = names.megatron, _megatron(settings, names, usual, layers, gpus)
        else:
            engine, role = names.fsdp, _fsdp(settings, names, gpus)
        scoring, training = read_batching(settings, schedule, name, engine, role.replica_gpus)
        roles[name] = role._replace(
            scoring=scoring,
            training=training,
            fused_logits=fused and name != "critic",
            lora=bool(names.training) and _has_adapters(settings, names.model, megatron),
            padded=not settings.flag(f"{names.model}.{keys.PACKED}", True),
        )
    return roles


def _has_adapters(settings: Settings, model: str, megatron: bool) -> bool:
    return settings.whole(f"{model}.{'lora.rank' if megatron else 'lora_rank'}", 0, low=-MAX_TOKENS) > 0


def _fsdp(settings: Settings, names: keys.RoleKeys, gpus: int) -> Role:
    shard = settings.whole(f"{names.fsdp}.fsdp_size", -1, low=-MAX_TOKENS)
    if not shard:
        settings.notes.broken.append(f"{names.fsdp}.fsdp_size is 0; use -1, which is all the GPUs")
    role = _PLAIN._replace(
        sequence=_ulysses(settings, names),
        shard=shard if 0 < shard <= gpus else None,
        offloads_weights=settings.flag(f"{names.fsdp}.param_offload"),
        flash_attention=settings.text(f"{names.model}.{keys.ATTENTION}", "flash").startswith("flash"),
    )
    if not names.training:
        return role._replace(weights_on_cpu=True)
    streams = settings.flag(f"{names.fsdp}.offload_policy")
    return role._replace(
        recompute=settings.flag(f"{names.model}.enable_gradient_checkpointing", True),
        offloads_optimizer=settings.flag(f"{names.fsdp}.optimizer_offload"),
        weights_on_cpu=streams and settings.text(f"{names.section}.strategy") == "fsdp2",
        logit_copies=_logit_copies(settings) if names.section == keys.ACTOR else None,
    )


def _logit_copies(settings: Settings) -> int | None:
    """The loss cannot work in place if an entropy needs the logits too."""
    packed = settings.flag(f"{keys.MODEL}.{keys.PACKED}", True)
    if not packed or any(settings.peek(f"{keys.ACTOR}.{key}") for key in _READ_LOGITS):
        return None
    return logit_copies(settings.peek(f"{keys.ROLLOUT}.temperature"))


def _ulysses(settings: Settings, names: keys.RoleKeys) -> int:
    inner = f"{names.fsdp}.{keys.ULYSSES}"
    outer = settings.size(names.ulysses, 1 if names.training else settings.size(keys.ROLES["actor"].ulysses))
    if names.section == "critic" and not settings.dated:
        if outer not in (1, settings.size(inner)):
            settings.notes.warnings.append(f"verl {VERSION} ignores {names.ulysses}; write it as {inner}")
        return settings.size(inner)
    return outer if outer > 1 else settings.size(inner)


def _megatron(settings: Settings, names: keys.RoleKeys, usual: Role, layers: int, gpus: int) -> Role:
    """What is not given is as in `usual`."""
    section, table = names.megatron, f"{names.megatron}.{keys.TRANSFORMER}"
    stages = settings.size(f"{section}.{keys.PIPELINE}", usual.pipeline)
    follows = not names.training and not any(key.startswith(table) for key in settings.given)
    tensor = settings.size(f"{section}.{keys.TENSOR}", usual.tensor)
    sequence = settings.size(f"{section}.{keys.CONTEXT}", usual.sequence)
    room = gpus // gcd(gpus, tensor * sequence)
    role = _PLAIN._replace(
        tensor=tensor,
        layers=usual.layers
        if follows and stages == usual.pipeline
        else read_layers(settings, section, stages, layers, room),
        sequence=sequence,
        expert=settings.size(f"{section}.{keys.EXPERT}", usual.expert),
        expert_tensor=settings.size(f"{section}.{keys.EXPERT_TENSOR}", usual.expert_tensor or 0) or None,
        offloads_weights=settings.flag(f"{section}.param_offload", usual.offloads_weights),
    )
    if not names.training:
        return role
    return role._replace(
        distributed_optimizer=settings.flag(f"{section}.use_distributed_optimizer", True),
        recompute=settings.text(f"{table}.recompute_granularity") == "full",
        offloads_optimizer=settings.flag(f"{section}.optimizer_offload"),
        optimizer_on_cpu=settings.flag(
            f"{names.section}.optim.override_optimizer_config.optimizer_cpu_offload"
        ),
    )
