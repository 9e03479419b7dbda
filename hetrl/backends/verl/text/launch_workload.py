"""The workload of a launch: its models, algorithm, batch and lengths.

Model paths are often folders on another machine, so their shapes may have to come from the catalog.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from hetrl.backends.verl import keys
from hetrl.backends.verl.text.hints import Hints
from hetrl.backends.verl.text.job_config import with_job
from hetrl.backends.verl.text.renamed_keys import closest_key
from hetrl.backends.verl.text.settings import Settings
from hetrl.backends.verl.text.trainer_config import TrainerConfig
from hetrl.backends.verl.text.values import Unknown
from hetrl.catalog.models import CatalogModel, find_model
from hetrl.errors import InputError
from hetrl.inputs.reward_function import split_name
from hetrl.spec.limits import MAX_RESPONSES
from hetrl.spec.load import load_workload
from hetrl.spec.model import Model
from hetrl.spec.model_source import find_config, load_model, resolve_model
from hetrl.spec.training import Training
from hetrl.spec.wording import nearest, show, within
from hetrl.spec.workload import ModelSource, Workload
from hetrl.verl.hook import MODULE, MODULES_VARIABLE, VARIABLES_KEY

ACTOR_PATH = f"{keys.MODEL}.path"
REWARD_PATH = f"{keys.REWARD}.model_path"
_OPTIONS = {ACTOR_PATH: "--model", REWARD_PATH: "--reward-model"}

_CRITIC_PATH = "critic.model.path"
_PRECISIONS = ("fsdp_config.mixed_precision.param_dtype", "fsdp_config.dtype", "megatron.dtype")

_ESTIMATOR = "algorithm.adv_estimator"
_ESTIMATORS = (
    "gae",
    "gdpo",
    "gpg",
    "grpo",
    "grpo_passk",
    "grpo_vectorized",
    "opo",
    "optimal_token_baseline",
    "reinforce_plus_plus",
    "reinforce_plus_plus_baseline",
    "remax",
    "rloo",
    "rloo_vectorized",
    "tir_optimal_token_baseline",
)

_EXTENDS = re.compile(r"hf_config_path|max_position_embeddings|rope_")


def read_model(
    settings: Settings, key: str, folder: Path | None, shape: ModelSource | None = None
) -> ModelSource | None:
    """The model at `key`, or None if it is unset. `shape` is the user's --model or --reward-model.

    With no `folder`, nothing of this machine is read.
    """
    option = _OPTIONS.get(key, "--model")  # a critic is then taken to be like the actor
    if shape is not None:
        with within(option):
            return resolve_model(shape, folder=folder and Path())
    remedy = f"give {option}, with a catalog name or the config.json of a model of that shape"
    if (path := _path(settings, key)) is None:
        return None
    if not path.strip():
        raise InputError(f"is empty; write the model's hub id or folder, or {remedy}", key)
    value = settings.peek(key)
    here = os.path.expandvars(path) if folder and isinstance(value, Unknown) else path
    if not ((folder and find_config(here, folder)) or find_model(here)) and (
        catalog_match := _catalog_match(path)
    ):
        settings.notes.assumptions.append(
            f"The model {show(path)} is not here, and is taken to have the shape of {catalog_match[0].name}."
        )
        return catalog_match[0].name
    if isinstance(value, Unknown) and "$" in here.rstrip("/").rpartition("/")[2]:
        raise InputError(f"depends on {value.reason}; write the value, or {remedy}", key)
    try:
        return resolve_model(here, folder=folder)
    except InputError as error:
        raise InputError(f"{str(error).partition('; use ')[0]}; {remedy}", key) from None


def read_context(settings: Settings, key: str, source: ModelSource) -> int | None:
    """The `max_position_embeddings` that verl will find, where that is known."""
    extended = settings.peek(f"{key.rpartition('.')[0]}.override_config.max_position_embeddings")
    if isinstance(extended, int):
        return extended
    catalog_match = _catalog_match(_path(settings, key) or "")
    if catalog_match and catalog_match[0].name == source:
        return catalog_match[0].context_of(catalog_match[1])
    return load_model(source).context


def _path(settings: Settings, key: str) -> str | None:
    value = settings.peek(key)
    return value.text if isinstance(value, Unknown) else None if value is None else str(value)


def _catalog_match(path: str) -> tuple[CatalogModel, str] | None:
    """The last folder that is named after a catalog model, as it is or as a hub's cache spells it."""
    names = (part.rpartition("--")[2].replace("___", ".") for part in reversed(path.split("/")))
    return next(((model, name) for name in names if (model := find_model(name))), None)


def read_workload(
    settings: Settings, trainer_config: TrainerConfig, engine: str, folder: Path | None, hints: Hints
) -> Workload:
    half = any(settings.text(f"{keys.ACTOR}.{key}") in ("fp16", "float16") for key in _PRECISIONS)
    workload = _models(settings, folder, hints) | {
        "mode": trainer_config.mode,
        "engine": engine,
        "prompts_per_step": trainer_config.prompts,
        "responses_per_prompt": settings.whole(f"{keys.ROLLOUT}.n", 1, high=MAX_RESPONSES),
        "updates_per_step": trainer_config.updates,
        "prompt_tokens": _lengths(settings, "prompt", hints),
        "response_tokens": _lengths(settings, "response", hints),
        "precision": "fp16" if half else "bf16",
        "old_logprobs": "rollout" if settings.flag(keys.BYPASS, trainer_config.experimental) else "recompute",
    }
    training = _training(settings)
    plain = load_workload(workload | ({"training": training} if training else {}), allow_files=False)
    return with_job(plain, settings, trainer_config, hints)


def _models(settings: Settings, folder: Path | None, hints: Hints) -> dict[str, object]:
    actor = read_model(settings, ACTOR_PATH, folder, hints.model)
    if actor is None:
        if typed := closest_key(ACTOR_PATH, settings.given):
            raise InputError(f"verl has no key {show(typed)}; did you mean {ACTOR_PATH}?")
        unread = f", and the {settings.unread_config} was not read" if settings.unread_config else ""
        raise InputError(f"missing{unread}; give the model's hub id or folder, or --model", ACTOR_PATH)
    models: dict[str, object] = {"actor": actor, "algorithm": "grpo"}
    if not (settings.flag(f"{keys.ACTOR}.use_kl_loss") | settings.flag("algorithm.use_kl_in_reward")):
        models["reference"] = "none"
    if settings.flag("critic.enable", read_estimator(settings) == "gae"):
        models |= {"algorithm": "ppo", **_critic(settings, folder, actor, hints.model is not None)}
    if settings.flag(f"{keys.REWARD}.enable"):
        if reward := read_model(settings, REWARD_PATH, folder, hints.reward_model):
            models["reward"] = reward
        else:
            problem = f"the reward model is on, but {keys.REWARD}.model_path is not set; set it"
            settings.notes.refused.append(problem)
    return models


def _critic(
    settings: Settings, folder: Path | None, actor: ModelSource, shaped: bool
) -> dict[str, ModelSource]:
    """The critic's model. If --model was given, a critic that cannot be found gets that shape too."""
    if settings.peek(_CRITIC_PATH) == settings.peek(ACTOR_PATH):
        return {}
    try:
        critic = read_model(settings, _CRITIC_PATH, folder)
    except InputError:
        if not shaped:
            raise
        settings.notes.assumptions.append("The critic is not here, and is taken to have the actor's shape.")
        return {}
    if critic is None:
        settings.notes.warnings.append(
            "critic.model.path is not set, so verl would look in ~/models/deepseek-llm-7b-chat; the "
            "prediction is for a critic like the actor. For no critic, set algorithm.adv_estimator=grpo"
        )
    return {} if critic is None or critic == actor else {"critic": critic}


def _lengths(settings: Settings, kind: str, hints: Hints) -> dict[str, float]:
    cap = settings.whole(key := f"data.max_{kind}_length", 512)
    if not (mean := hints.figure(f"mean_{kind}", cap, f"{key}=")):
        settings.notes.assumptions.append(
            f"Every {kind} has all {cap} tokens of its cap; give --mean-{kind} if not."
        )
    return {"mean": mean or cap, "max": cap}


def _training(settings: Settings) -> dict[str, object]:
    """The settings that a workload's `training` block can hold. None affects time or memory."""
    found = {name: settings.peek(key) for name, (key, *_) in keys.TRAINING.items()}
    path, name = (settings.peek(f"{keys.REWARD_FUNCTION}.{key}") for key in ("path", "name"))
    if isinstance(path, str) and isinstance(name, str | None):
        function = f"{path.removeprefix('pkg://')}:{name or 'compute_score'}"
        if path == keys.REWARD_ADAPTER and name:  # which may give a module's folder
            function = name if ".py:" in name else name.rpartition("/")[2]
        with suppress(InputError):
            found["reward_function"] = ":".join(split_name(function))
    training: dict[str, object] = {}
    for name, value in found.items():
        with suppress(ValueError):
            if isinstance(value, str | int | float) and Training.model_validate({name: value}).model_dump(
                exclude_defaults=True
            ):
                training[name] = value
    return training


def read_estimator(settings: Settings) -> str:
    has_critic = not settings.unread_config or any(key.startswith("critic.") for key in settings.given)
    name = settings.text(_ESTIMATOR, "gae" if has_critic else "grpo")
    if name in _ESTIMATORS:
        return name
    swapped = (known for known in _ESTIMATORS if sorted(known) == sorted(name))
    meant = next(swapped, None) or nearest(name, _ESTIMATORS)
    problem = f"verl has no {_ESTIMATOR} {show(name)}"
    if _has_own_code(settings):
        settings.notes.warnings.append(f"{problem}, unless your code registers it; did you mean {meant}?")
    else:
        settings.notes.refused.append(f"{problem}; did you mean {meant}?")
    return name


def _has_own_code(settings: Settings) -> bool:
    modules = settings.peek(f"{VARIABLES_KEY}.{MODULES_VARIABLE}") or settings.env.get(MODULES_VARIABLE)
    own_model = settings.peek(f"{keys.MODEL}.external_lib")
    return bool(settings.unread_config or modules not in (None, MODULE) or own_model)


def check_context(settings: Settings, workload: Workload) -> None:
    if _is_as_published(settings, workload.actor, f"{keys.MODEL}.path", (keys.MODEL, keys.ROLLOUT)):
        _check_rollout(settings, workload)
    reward, section = workload.models.get("reward"), f"{keys.REWARD}.rollout"
    if reward and _is_as_published(settings, workload.reward, f"{keys.REWARD}.model_path", (keys.REWARD,)):
        settings.notes.refused += filter(None, [_too_long(settings, section, reward)])


def _check_rollout(settings: Settings, workload: Workload) -> None:
    model, longest = workload.models["rollout"], workload.longest_tokens
    extension = f"or extend it with +{keys.MODEL}.override_config.max_position_embeddings"
    if problem := _too_long(settings, keys.ROLLOUT, model):
        settings.notes.broken.append(f"{problem}, {extension}")
    elif model.context and longest > model.context:
        settings.notes.warnings.append(
            f"A prompt and its response may have {longest} tokens, but rollout stops at the {model.context} "
            f"of {model.name}'s context; lower their caps, {extension}={longest}."
        )


def _too_long(settings: Settings, section: str, model: Model) -> str | None:
    length = settings.peek(key := f"{section}.max_model_len")
    if model.context and isinstance(length, int) and length > model.context:
        return f"{key}={length} is more than the context of {model.name}; use at most {model.context}"
    return None


def _is_as_published(settings: Settings, source: ModelSource, path: str, sections: tuple[str, ...]) -> bool:
    """Whether the model's context length is known: not overridden, and not guessed from a folder's name."""
    if isinstance(source, str) and source != settings.peek(path):
        return False
    own = (key for key in settings.given if key.startswith(sections))
    return not any(_EXTENDS.search(key) and settings.peek(key) is not None for key in own)
