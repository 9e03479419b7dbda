"""A launch as overrides for `python -m verl.trainer.main_ppo`."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from hetrl.backends.verl import keys
from hetrl.backends.verl.job_overrides import job_overrides
from hetrl.backends.verl.launch import UNSET_CONTEXT, Launch, Server
from hetrl.backends.verl.learning import learning_overrides
from hetrl.backends.verl.quoting import spelt
from hetrl.backends.verl.role_overrides import DTYPES, Overrides, role_overrides
from hetrl.spec.workload import Workload

_PREFILL_TOKENS = 8192  # verl's default; longer prompts are prefilled in chunks


def to_overrides(launch: Launch, folders: Sequence[Path] = ()) -> list[str]:
    """The launch must break no rule, and its workload must not be foreign."""
    settings = learning_overrides(launch.workload, folders) | job_overrides(launch.workload)
    settings |= _mode(launch) | layout_overrides(launch)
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
    if "rollout" in launch.pools:
        settings[keys.BACKEND] = keys.DELTA if launch.weight_sync == "delta" else "nccl"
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
        # So many batches are always in flight, and a step waits for any sample that would get too old.
        keys.warm_up(mode): launch.workload.staleness,
        keys.MOST_VERSIONS: launch.workload.staleness + 1,
        keys.WHEN_STALE: "wait",
    }
    if "rollout" in launch.pools:
        settings |= {
            keys.SYNC_STEP: launch.workload.updates_per_step,
            keys.HYBRID: False,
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
    sizes = {keys.SERVER_DATA: server.data, keys.SERVER_EXPERT: server.expert}
    return {
        f"{section}.name": "vllm",
        f"{section}.dtype": DTYPES[workload.precision],
        f"{section}.{keys.TENSOR}": server.tensor,
        **{f"{section}.{key}": size for key, size in sizes.items() if size > 1},
        f"{section}.gpu_memory_utilization": server.memory_share,
        f"{section}.max_num_seqs": server.max_sequences,
        # vLLM wants room in each batch for a token of every sequence.
        f"{section}.max_num_batched_tokens": max(_PREFILL_TOKENS, server.max_sequences),
        f"{section}.free_cache_engine": server.sleeps,
    }
