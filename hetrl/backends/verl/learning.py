"""What a workload learns, from which data, and what it saves, in verl's keys. No plan changes these."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from hetrl.backends.verl import keys
from hetrl.backends.verl.legal import around, divisors
from hetrl.backends.verl.role_overrides import DTYPES, Overrides
from hetrl.backends.verl.software import WITH_FSDP
from hetrl.errors import InputError
from hetrl.inputs.paths import find_path
from hetrl.inputs.reward_function import split_name
from hetrl.spec.load import load_training
from hetrl.spec.metrics import KEPT_CHECKPOINTS
from hetrl.spec.model_source import load_model, model_location
from hetrl.spec.wording import show, within
from hetrl.spec.workload import ModelSource, Workload
from hetrl.verl.hook import LAUNCH_FOLDER_VARIABLE, RUN_ID_VARIABLE

NO_DATA = (
    "There is no training.data. The torch engine would learn its built-in task, which verl lacks: it reads "
    "~/data/rlhf/gsm8k/train.parquet. Add training.data, or data.train_files and data.val_files."
)

_FIXED: Overrides = {
    "data.custom_cls.path": "pkg://hetrl.verl.dataset",
    "data.custom_cls.name": "PromptDataset",
    "data.gen_batch_size": 1,  # or each epoch would drop the prompts that do not fill a batch
    f"+{keys.ROLLOUT}.agent.agent_loop_manager_class": "hetrl.verl.rollout_manager.FailFastManager",
    f"{keys.ACTOR}.clip_ratio_c": 1e9,  # no dual clip, since verl keeps a ratio under e^20
    keys.EPOCHS: 1,
    keys.SAVE_CONTENTS: ["model", "optimizer", "extra", "hf_model"],
    **dict.fromkeys(keys.KEPT_CHECKPOINTS, KEPT_CHECKPOINTS),
    keys.VALIDATE_FIRST: False,  # or it generates for the whole training set before step 1
    keys.LOGGER: ["console"],  # verl's default loggers include wandb, which needs an account
}

_MOST_RANK = 512  # of the adapters that vLLM serves


def learning_overrides(workload: Workload, folders: Sequence[Path] = ()) -> Overrides:
    """The workload must not be foreign. Relative paths are looked for in `folders`."""
    with within("workload"):
        return _problem(workload, folders) | _FIXED | _training(workload, folders)


def own_folder_overrides(overrides: Sequence[str]) -> list[str]:
    """A folder for the checkpoints of this plan, and in it a new one for each start of verl."""
    digest = hashlib.sha256("\0".join(overrides).encode(errors="replace")).hexdigest()[:10]
    start, run = f"${{oc.env:{LAUNCH_FOLDER_VARIABLE},.}}", f"${{oc.env:{RUN_ID_VARIABLE},run}}"
    return [
        f"{keys.SAVE_FOLDER}='{start}/checkpoints/hetrl-{digest}/{run}'",
        f"{keys.RESUME}=disable",
    ]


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
    if excess := rank_problem(workload, WITH_FSDP.merges_adapters(workload)):
        yield InputError(excess, "lora.rank")


def rank_problem(workload: Workload, merged: bool) -> str | None:
    if workload.lora and workload.lora.rank > _MOST_RANK and not merged:
        return f"is {workload.lora.rank}, and vLLM serves adapters of at most {_MOST_RANK}; lower it"
    return None


def _origin(source: ModelSource) -> str:
    """With no look at the disk, since the workload may be a request to the service."""
    location = model_location(source) if isinstance(source, str) else source.get("_name_or_path")
    return location or load_model(source).name


def _model_path(source: ModelSource, role: str, folders: Sequence[Path]) -> str:
    if not (
        location := model_location(source)
        if folders or isinstance(source, str)
        else source.get("_name_or_path")
    ):
        problem = "is given by its keys, and verl cannot start from random weights"
        raise InputError(f"{problem}; give its hub id or folder, and plan again", role)
    # A name in the catalog was not a folder when the plan was read. verl refuses a last slash.
    return location if isinstance(source, str) else _located(location, folders).rstrip("/")


def _located(name: str, folders: Sequence[Path]) -> str:
    """verl's actors have other working folders. What is not here is left for the cluster to find."""
    return str(path) if folders and os.path.exists(path := find_path(name, folders)) else name  # noqa: PTH110


def _problem(workload: Workload, folders: Sequence[Path]) -> Overrides:
    mini_batch = workload.prompts_per_step // workload.updates_per_step
    settings: Overrides = {
        "algorithm.adv_estimator": "gae" if workload.algorithm == "ppo" else "grpo",
        "algorithm.use_kl_in_reward": False,
        keys.BYPASS: workload.old_logprobs == "rollout",
        keys.BATCH: workload.prompts_per_step,
        "data.max_prompt_length": workload.prompt.max,
        "data.max_response_length": workload.completion.max,
        "data.filter_overlong_prompts": True,  # or the first of them stops the run
        f"{keys.MODEL}.path": _model_path(workload.actor, "actor", folders),
        keys.MINI_BATCH: mini_batch,
        f"{keys.ACTOR}.use_kl_loss": "reference" in workload.models,
    }
    if workload.algorithm == "ppo":
        settings["critic.model.path"] = _model_path(workload.critic or workload.actor, "critic", folders)
        settings["critic.ppo_mini_batch_size"] = mini_batch
    if workload.reward != "function":
        settings[f"{keys.REWARD}.enable"] = True
        settings[f"{keys.REWARD}.model_path"] = _model_path(workload.reward, "reward", folders)
    return settings


def _training(workload: Workload, folders: Sequence[Path]) -> Overrides:
    """Our defaults are written too, since several of verl's differ."""
    training = load_training(workload)
    if training.optimizer != "adamw":
        raise InputError("HetRL sets verl up for AdamW only; use adamw", "training.optimizer")
    for key in sorted(training.model_fields_set & {"reward_timeout_seconds", "stall_timeout_seconds"}):
        raise InputError("only the torch engine keeps to it; remove it", f"training.{key}")
    values = training.model_dump(exclude_none=True)
    if training.data:
        values["data"] = _located(training.data, folders)
    settings = {key: value for name, value in values.items() for key in keys.TRAINING.get(name, ())}
    settings[f"{keys.ROLLOUT}.seed"] %= 2**31  # vLLM adds a replica's rank, and takes 32 bits
    if training.reward_function:
        settings[f"{keys.REWARD_FUNCTION}.path"] = keys.REWARD_ADAPTER
        settings[f"{keys.REWARD_FUNCTION}.name"] = _reward_name(training.reward_function, folders)
    return settings


def _reward_name(given: str, folders: Sequence[Path]) -> str:
    """As the adapter takes it."""
    module, name = split_name(given)
    if module.endswith(".py"):
        return f"{_located(module, folders)}:{name}"
    path = module.replace(".", "/")
    holders = (f for f in folders if (f / f"{path}.py").is_file() or (f / path / "__init__.py").is_file())
    return f"{next(holders, Path()) / module}:{name}"
