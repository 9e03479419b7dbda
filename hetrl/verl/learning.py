"""What a workload learns, from which data, and what it saves, in verl's keys. No plan changes these."""

from collections.abc import Iterator

from hetrl.errors import InputError
from hetrl.spec.load import load_training
from hetrl.spec.model_location import model_location
from hetrl.spec.model_source import load_model
from hetrl.spec.wording import show
from hetrl.spec.workload import ModelSource, Workload
from hetrl.verl import keys
from hetrl.verl.legal import around, divisors
from hetrl.verl.role_overrides import Overrides

_PRECISIONS = ("bf16", "fp16")


def learning_overrides(workload: Workload) -> Overrides:
    """The workload must not be foreign."""
    settings = _problem(workload) | _training(workload)
    settings[keys.VALIDATE_FIRST] = False  # or it generates for the whole training set before step 1
    settings[keys.LOGGER] = ["console"]  # verl's default loggers include wandb, which needs an account
    return settings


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
    if workload.precision not in _PRECISIONS:
        yield InputError(f"verl does not train in {workload.precision}; use bf16 or fp16", "precision")


def _origin(source: ModelSource) -> str:
    """With no look at the disk, since the workload may be a request to the service."""
    return (
        _path(source) if isinstance(source, str) else source.get("_name_or_path") or load_model(source).name
    )


def _path(source: ModelSource) -> str:
    return model_location(source) or load_model(source).name


def _problem(workload: Workload) -> Overrides:
    mini_batch = workload.prompts_per_step // workload.updates_per_step
    settings: Overrides = {
        "algorithm.adv_estimator": "gae" if workload.algorithm == "ppo" else "grpo",
        "algorithm.use_kl_in_reward": False,
        keys.BYPASS: workload.old_logprobs == "rollout",
        keys.BATCH: workload.prompts_per_step,
        "data.max_prompt_length": workload.prompt.max,
        "data.max_response_length": workload.response.max,
        "data.filter_overlong_prompts": True,  # or the first of them stops the run
        f"{keys.MODEL}.path": _path(workload.actor),
        keys.MINI_BATCH: mini_batch,
        f"{keys.ACTOR}.use_kl_loss": "reference" in workload.models,
    }
    if workload.algorithm == "ppo":
        settings["critic.model.path"] = _path(workload.critic or workload.actor)
        settings["critic.ppo_mini_batch_size"] = mini_batch
    if workload.reward != "function":
        settings |= {f"{keys.REWARD}.enable": True, f"{keys.REWARD}.model_path": _path(workload.reward)}
    return settings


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
