"""A launch as overrides for `python -m verl.trainer.main_ppo`."""

from collections.abc import Iterator

from hetrl.errors import InputError
from hetrl.spec.load import load_training
from hetrl.spec.model_location import model_location
from hetrl.spec.model_source import load_model
from hetrl.spec.wording import show
from hetrl.spec.workload import ModelSource, Workload
from hetrl.verl import keys
from hetrl.verl.launch import Launch, Server
from hetrl.verl.legal import around, divisors
from hetrl.verl.quoting import quoted, spelt
from hetrl.verl.role_overrides import DTYPES, Overrides, role_overrides

__all__ = ["context_warnings", "foreign_workload", "quoted", "to_overrides"]

_PREFILL_TOKENS = 8192  # verl's default; longer prompts are prefilled in chunks


def to_overrides(launch: Launch) -> list[str]:
    """The launch must break no rule, and its workload must not be foreign."""
    settings = _problem(launch) | _pools(launch) | _mode(launch) | _rollout(launch) | _reward(launch)
    settings |= role_overrides(launch) | _training(launch.workload)
    settings[keys.VALIDATE_FIRST] = False  # or it generates for the whole training set before step 1
    # verl's default loggers include wandb, which needs an account.
    return [*(f"{key}={spelt(value)}" for key, value in settings.items()), f"{keys.LOGGER}=[console]"]


def context_warnings(workload: Workload) -> Iterator[str]:
    model, longest = workload.models["rollout"], workload.prompt.max + workload.response.max
    if model.context and longest > model.context:
        yield (
            f"A prompt and its response may have {longest} tokens, and {model.name} has a context of "
            f"{model.context}, so verl will not start; lower their caps, or extend the model's context with "
            f"+{keys.MODEL}.override_config.max_position_embeddings={longest}."
        )


def foreign_workload(workload: Workload) -> Iterator[InputError]:
    """Why verl cannot run this workload on any cluster."""
    prompts, updates = workload.prompts_per_step, workload.updates_per_step
    if prompts % updates:
        problem = (
            f"{updates} does not divide the {prompts} prompts of a step, and verl updates on whole prompts"
        )
        yield InputError(f"{problem}; use {around(updates, divisors(prompts))}", "updates_per_step")
    if workload.reference not in (None, "none") and _origin(workload.reference) != _origin(workload.actor):
        problem = f"is {show(_origin(workload.reference))}, but verl's reference is the actor's own model"
        yield InputError(f"{problem}; leave it out, or use `none`", "reference")
    if workload.precision not in DTYPES:
        yield InputError(f"verl does not train in {workload.precision}; use bf16 or fp16", "precision")


def _origin(source: ModelSource) -> str:
    """With no look at the disk, since the workload may be a request to the service."""
    return (
        _path(source) if isinstance(source, str) else source.get("_name_or_path") or load_model(source).name
    )


def _path(source: ModelSource) -> str:
    return model_location(source) or load_model(source).name


def _problem(launch: Launch) -> Overrides:
    workload = launch.workload
    mini_batch = workload.prompts_per_step // workload.updates_per_step
    settings: Overrides = {
        "model_engine": "megatron" if launch.megatron else "dp",
        "algorithm.adv_estimator": "gae" if workload.algorithm == "ppo" else "grpo",
        "algorithm.use_kl_in_reward": False,
        keys.BYPASS: workload.old_logprobs == "rollout",
        keys.BATCH: workload.prompts_per_step,
        "data.max_prompt_length": workload.prompt.max,
        "data.max_response_length": workload.response.max,
        "data.filter_overlong_prompts": True,  # or the first of them stops the run
        f"{keys.MODEL}.path": _path(workload.actor),
        keys.MINI_BATCH: mini_batch,
        f"{keys.ACTOR}.use_kl_loss": "reference" in launch.roles,
    }
    if "critic" in launch.roles:
        settings["critic.model.path"] = _path(workload.critic or workload.actor)
        settings["critic.ppo_mini_batch_size"] = mini_batch
    return settings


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


def _rollout(launch: Launch) -> Overrides:
    workload = launch.workload
    return _server(keys.ROLLOUT, launch.rollout, workload) | {
        f"{keys.ROLLOUT}.n": workload.responses_per_prompt,
        f"{keys.ROLLOUT}.max_model_len": workload.prompt.max + workload.response.max,
        f"{keys.ROLLOUT}.calculate_log_probs": True,
    }


def _reward(launch: Launch) -> Overrides:
    if not launch.reward:
        return {}
    settings: Overrides = {
        f"{keys.REWARD}.enable": True,
        f"{keys.REWARD}.model_path": _path(launch.workload.reward),
        f"{keys.REWARD}.enable_resource_pool": "reward" in launch.pools,
    }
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


def _training(workload: Workload) -> Overrides:
    """Only what the user gave: the rest keeps verl's defaults."""
    given = load_training(workload).model_dump(exclude_unset=True, exclude_none=True)
    if given.get("optimizer", "adamw") != "adamw":
        raise InputError("HetRL sets verl up for AdamW only; use adamw", "training.optimizer")
    settings = {key: value for name, value in given.items() for key in keys.TRAINING.get(name, ())}
    if function := given.get("reward_function"):
        module, _, name = function.rpartition(":") if ":" in function else (function, "", "reward")
        settings[f"{keys.REWARD_FUNCTION}.path"] = module if module.endswith(".py") else f"pkg://{module}"
        settings[f"{keys.REWARD_FUNCTION}.name"] = name
    return settings
