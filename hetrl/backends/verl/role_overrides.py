"""The overrides of the actor, the reference and the critic. A key with a + is not in verl's YAML."""

from hetrl.backends.verl import keys
from hetrl.backends.verl.launch import Batching, Launch, ModelRole, Role

Overrides = dict[str, object]

DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
_CPU_OPTIMIZER = {
    "optimizer_cpu_offload": True,
    "optimizer_offload_fraction": 1.0,
    "overlap_cpu_optimizer_d2h_h2d": True,
    "use_precision_aware_optimizer": True,
}


def role_overrides(launch: Launch) -> Overrides:
    settings: Overrides = {f"{keys.MODEL}.use_fused_kernels": launch.roles["actor"].fused_logits}
    for name, role in launch.roles.items():
        settings |= (_megatron if launch.megatron else _fsdp)(launch, name, role)
        settings |= _batching(launch, name, role)
    if launch.scores_base_model:
        settings |= _unused_reference(launch)
    return settings


def layout(layers: tuple[int, ...]) -> str | None:
    """Megatron's spelling of uneven stages: the embedding, each stage's layers, and the loss."""
    return "E" + "|".join(f"t*{count}" for count in layers) + "L" if len(set(layers)) > 1 else None


def _fsdp(launch: Launch, name: ModelRole, role: Role) -> Overrides:
    names = keys.ROLES[name]
    settings: Overrides = {
        f"{names.section}.strategy": "fsdp2",
        f"{names.model}.{keys.PACKED}": not role.padded,
        names.ulysses: role.sequence,
        f"{names.fsdp}.{keys.ULYSSES}": role.sequence,  # the critic's engine reads only this one
        f"{names.fsdp}.fsdp_size": role.shard or -1,
        f"{names.fsdp}.param_offload": role.offloads_weights,
    }
    if names.training:
        settings[f"{names.fsdp}.optimizer_offload"] = role.offloads_optimizer
        settings[f"{names.fsdp}.offload_policy"] = role.weights_on_cpu
        settings[f"{names.model}.enable_gradient_checkpointing"] = role.recompute
    if role.lora:
        settings[f"{names.fsdp}.model_dtype"] = "fp32" if role.frozen_bits == 32 else "bf16"
    if not role.flash_attention:
        settings[f"+{names.model}.{keys.ATTENTION}"] = "sdpa"
    if launch.workload.precision == "fp16":
        settings[f"+{names.fsdp}.mixed_precision.param_dtype"] = "fp16"
    return settings


def _megatron(launch: Launch, name: ModelRole, role: Role) -> Overrides:
    names = keys.ROLES[name]
    engine, transformer = names.megatron, f"{names.megatron}.{keys.TRANSFORMER}"
    settings: Overrides = {
        f"{names.model}.{keys.PACKED}": not role.padded,
        f"{engine}.dtype": DTYPES[launch.workload.precision],
        f"{engine}.{keys.TENSOR}": role.tensor,
        f"{engine}.{keys.PIPELINE}": role.pipeline,
        f"{engine}.{keys.CONTEXT}": role.sequence,
        f"{engine}.{keys.EXPERT}": role.expert,
        f"{engine}.{keys.EXPERT_TENSOR}": role.expert_tensor,
        f"{engine}.param_offload": role.offloads_weights,
    }
    if not names.training:
        # The reference's table is an alias of the actor's, so it can only be replaced whole.
        if layout(role.layers) or layout(launch.roles["actor"].layers):
            settings[f"++{transformer}"] = {keys.LAYOUT: layout(role.layers)}
        return settings
    settings[f"{engine}.optimizer_offload"] = role.offloads_optimizer
    settings[f"{engine}.use_distributed_optimizer"] = role.distributed_optimizer
    settings |= {
        f"{transformer}.{key}": value if role.recompute else None for key, value in _RECOMPUTE.items()
    }
    if layout(role.layers):
        settings[f"+{transformer}.{keys.LAYOUT}"] = layout(role.layers)
    if role.optimizer_on_cpu:
        optimizer = f"+{names.section}.optim.override_optimizer_config"
        settings |= {f"{optimizer}.{key}": value for key, value in _CPU_OPTIMIZER.items()}
    return settings


def _batching(launch: Launch, name: ModelRole, role: Role) -> Overrides:
    names = keys.ROLES[name]
    update = _pass(names.training, role.training) if names.training else {}
    if name == "critic":
        return update | _critic_batching(names.megatron if launch.megatron else names.fsdp, role)
    if name == "actor":
        # Even where verl skips the pass, it wants a micro-batch for it, of the update's kind.
        usable = role.scoring.tokens if role.training.tokens else role.scoring.sequences
        return update | _pass(names.scoring, role.scoring if usable else role.training)
    return _unused_reference(launch) | _pass(names.scoring, role.scoring)


def _unused_reference(launch: Launch) -> Overrides:
    """validate_config asks the reference for a micro-batch whenever the actor has one."""
    return {keys.ROLES["reference"].scoring.sequences: 1} if launch.roles["actor"].training.sequences else {}


def _pass(names: keys.PassKeys, batching: Batching) -> Overrides:
    if batching.tokens:
        return {names.dynamic: True, names.tokens: batching.tokens}
    return {names.dynamic: False, names.sequences: batching.sequences}


def _critic_batching(engine: str, role: Role) -> Overrides:
    """The V1 trainer hands the critic's engine none of the critic's usual keys."""
    if role.training.tokens:
        return {f"+{keys.CRITIC_TOKENS}": role.training.tokens}
    return {
        f"+{engine}.use_dynamic_bsz": False,
        f"+{engine}.micro_batch_size_per_gpu": role.training.sequences,
        f"+{engine}.infer_micro_batch_size_per_gpu": role.scoring.sequences,
    }
