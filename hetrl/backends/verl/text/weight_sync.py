"""How a launch's new weights reach rollout, and the rules on that."""

from hetrl.backends.verl import keys
from hetrl.backends.verl.launch import Launch
from hetrl.backends.verl.learning import rank_problem
from hetrl.backends.verl.software import WITH_FSDP
from hetrl.backends.verl.text.server_config import is_vllm
from hetrl.backends.verl.text.settings import Settings
from hetrl.spec.plan import WeightSync

_VLLM = f"{keys.ROLLOUT}.engine_kwargs.vllm"


def read_weight_sync(settings: Settings, launch: Launch) -> WeightSync:
    """Engines on the trainer's GPUs take weights from its processes, whatever the backend."""
    _check_adapters(settings, launch)
    if settings.text(keys.BACKEND) != keys.DELTA:
        return "full"
    notes, setting, apart = settings.notes, f"{keys.BACKEND}={keys.DELTA}", "rollout" in launch.pools
    if apart and (obstacle := delta_obstacle(settings, launch)):
        notes.broken.append(f"{setting} cannot go with {obstacle}; use nccl")
    elif is_vllm(settings, keys.ROLLOUT):  # whose engines check this even where no delta is sent
        notes.warnings.append(WITH_FSDP.delta_warning)
        if launch.rollout.data > 1:
            notes.broken.append(f"{setting} needs {keys.ROLLOUT}.{keys.SERVER_DATA}=1; use that, or nccl")
    return "delta" if apart else "full"


def delta_obstacle(settings: Settings, launch: Launch) -> str | None:
    """A setting that rules deltas out on any layout."""
    vllm, workload = is_vllm(settings, keys.ROLLOUT), launch.workload
    speculates = settings.peek(f"{keys.MODEL}.mtp.enable_rollout") or any(
        key.startswith(f"{_VLLM}.speculative_config") for key in settings.given
    )
    own_experts = settings.peek(f"{_VLLM}.moe_backend") not in (None, "auto", "triton")
    obstacles = {
        "this rollout.name": not vllm and settings.peek(f"{keys.ROLLOUT}.name") != "sglang",
        "LoRA": workload.lora,
        "fp16": workload.precision != "bf16",
        "quantised rollout": settings.peek(keys.QUANTISATION),
        "vanilla_mbridge": launch.megatron and settings.peek(f"{keys.ACTOR}.megatron.vanilla_mbridge"),
        "speculative decoding": vllm and speculates,
        "this moe_backend or enable_eplb": vllm and (own_experts or settings.peek(f"{_VLLM}.enable_eplb")),
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)


def _check_adapters(settings: Settings, launch: Launch) -> None:
    if not launch.workload.lora:
        return
    merged = settings.flag(keys.MERGE)
    if is_vllm(settings, keys.ROLLOUT) and (problem := rank_problem(launch.workload, merged)):
        settings.notes.refused.append(f"{keys.lora_rank(keys.MODEL, launch.megatron)} {problem}")
    if "rollout" in launch.pools and not merged:
        settings.notes.warnings.append(
            f"verl sends a rollout pool the frozen weights and not their adapters; add {keys.MERGE}=True"
        )
