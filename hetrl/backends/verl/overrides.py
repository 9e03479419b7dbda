"""A launch as overrides for `python -m verl.trainer.main_ppo`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from hetrl.backends.verl import keys
from hetrl.backends.verl.launch import UNSET_CONTEXT, Launch, Server
from hetrl.backends.verl.learning import learning_overrides
from hetrl.backends.verl.quoting import spelt
from hetrl.backends.verl.role_overrides import DTYPES, Overrides, role_overrides
from hetrl.spec.workload import Workload

_PREFILL_TOKENS = 8192  # verl's default; longer prompts are prefilled in chunks


def to_overrides(launch: Launch, folders: Sequence[Path] = ()) -> list[str]:
    """The launch must break no rule, and its workload must not be foreign."""
    settings = learning_overrides(launch.workload, folders) | _mode(launch) | layout_overrides(launch)
    settings[f"{keys.ROLLOUT}.n"] = launch.workload.responses_per_prompt
    settings[f"{keys.ROLLOUT}.calculate_log_probs"] = True
    return [f"{key}={spelt(value)}" for key, value in settings.items()]


def layout_overrides(launch: Launch) -> Overrides:
    """Where and how it runs, apart from its mode."""
    workload, settings = launch.workload, _pools(launch)
    settings["model_engine"] = "megatron" if launch.megatron else "dp"
    settings |= _server(keys.ROLLOUT, launch.rollout, workload)
    if (context := launch.rollout.context) != UNSET_CONTEXT:
        settings[keys.CONTEXT_LENGTH] = context or workload.longest_tokens
    return settings | _reward(launch) | role_overrides(launch)


def context_warnings(workload: Workload) -> Iterator[str]:
    model, longest = workload.models["rollout"], workload.longest_tokens
    if model.context and longest > model.context:
        yield (
            f"A prompt and its response may have {longest} tokens, and {model.name} has a context of "
            f"{model.context}, so verl will not start; lower their caps, or extend the model's context with "
            f"+{keys.MODEL}.override_config.max_position_embeddings={longest}."
        )


def _pools(launch: Launch) -> Overrides:
    settings: Overrides = {}
    for name, pool in launch.pools.items():
        settings[f"{keys.POOLS[name]}.nnodes"] = pool.groups
        settings[f"{keys.POOLS[name]}.n_gpus_per_node"] = pool.group_size
    return settings


def _mode(launch: Launch) -> Overrides:
    if launch.workload.mode == "sync":
        return {"trainer.use_v1": True, keys.MODE: "sync"}
    mode = "separate_async" if "rollout" in launch.pools else "colocate_async"
    settings: Overrides = {
        "trainer.use_v1": True,
        keys.MODE: mode,
        # One batch is always in flight, and a step waits for all that the step before it asked for.
        f"trainer.v1.{mode}.num_warmup_batches": 1,
        "trainer.v1.sampler.max_off_policy_threshold": 2,
        "trainer.v1.sampler.max_off_policy_strategy": "wait",
    }
    if "rollout" in launch.pools:
        settings |= {
            keys.SYNC_STEP: launch.workload.updates_per_step,
            keys.HYBRID: False,
            keys.BACKEND: "nccl",
            # Without a hybrid engine verl calls logger.info(..., flush=True), a TypeError at its usual level.
            f"+{keys.LOG_LEVEL}": "WARN",
        }
    return settings


def _reward(launch: Launch) -> Overrides:
    if not launch.reward:
        return {}
    settings: Overrides = {f"{keys.REWARD}.enable_resource_pool": "reward" in launch.pools}
    if launch.reward.context not in (UNSET_CONTEXT, None, launch.workload.models["reward"].context):
        settings[f"{keys.REWARD}.rollout.max_model_len"] = launch.reward.context
    return settings | _server(f"{keys.REWARD}.rollout", launch.reward, launch.workload)


def _server(section: str, server: Server, workload: Workload) -> Overrides:
    return {
        f"{section}.name": "vllm",
        f"{section}.dtype": DTYPES[workload.precision],
        f"{section}.{keys.TENSOR}": server.tensor,
        f"{section}.gpu_memory_utilization": server.memory_share,
        f"{section}.max_num_seqs": server.max_sequences,
        # vLLM wants room in each batch for a token of every sequence.
        f"{section}.max_num_batched_tokens": max(_PREFILL_TOKENS, server.max_sequences),
        f"{section}.free_cache_engine": server.sleeps,
    }
