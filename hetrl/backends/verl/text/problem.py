"""The learning problem of a launch, as a workload."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hetrl.backends.verl import keys
from hetrl.backends.verl.text.choices import read_estimator
from hetrl.backends.verl.text.models import ACTOR_PATH, REWARD_PATH, read_model
from hetrl.backends.verl.text.schedule import Schedule
from hetrl.backends.verl.text.settings import Settings
from hetrl.backends.verl.text.spellings import mistyped
from hetrl.errors import InputError
from hetrl.inputs.reward_function import split_name
from hetrl.spec.fields import read_number
from hetrl.spec.limits import MAX_RESPONSES, MAX_TOKENS
from hetrl.spec.load import load_workload
from hetrl.spec.training import Training
from hetrl.spec.wording import show, within
from hetrl.spec.workload import ModelSource, Workload

_CRITIC_PATH = "critic.model.path"
_PRECISIONS = ("fsdp_config.mixed_precision.param_dtype", "fsdp_config.dtype", "megatron.dtype")


class Hints(NamedTuple):
    """What a launch does not say. A mean that is not given is its cap."""

    mean_prompt: float | str | None = None
    mean_response: float | str | None = None
    model: str | None = None  # one of the actor's shape
    reward_model: str | None = None


def read_workload(
    settings: Settings, schedule: Schedule, engine: str, folder: Path, hints: Hints
) -> Workload:
    half = any(settings.text(f"{keys.ACTOR}.{key}") in ("fp16", "float16") for key in _PRECISIONS)
    workload = _models(settings, folder, hints) | {
        "mode": schedule.mode,
        "engine": engine,
        "prompts_per_step": schedule.prompts,
        "responses_per_prompt": settings.whole(f"{keys.ROLLOUT}.n", 1, high=MAX_RESPONSES),
        "updates_per_step": schedule.updates,
        "prompt_tokens": _lengths(settings, "prompt", hints.mean_prompt),
        "response_tokens": _lengths(settings, "response", hints.mean_response),
        "precision": "fp16" if half else "bf16",
        "old_logprobs": "rollout" if settings.flag(keys.BYPASS, schedule.experimental) else "recompute",
    }
    training = _training(settings)
    return load_workload(workload | ({"training": training} if training else {}), allow_files=False)


def _models(settings: Settings, folder: Path, hints: Hints) -> dict[str, object]:
    actor = read_model(settings, ACTOR_PATH, folder, hints.model)
    if actor is None:
        if typed := mistyped(ACTOR_PATH, settings.given):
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


def _critic(settings: Settings, folder: Path, actor: ModelSource, shaped: bool) -> dict[str, ModelSource]:
    """Where the actor's shape was given, a critic that cannot be found is taken to have it too."""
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


def _lengths(settings: Settings, kind: str, mean: float | str | None) -> dict[str, float]:
    key = f"data.max_{kind}_length"
    cap = settings.whole(key, 512)
    if mean is None:
        settings.notes.assumptions.append(
            f"Every {kind} has all {cap} tokens of its cap; give --mean-{kind} if not."
        )
        return {"mean": cap, "max": cap}
    with within(f"--mean-{kind}"):
        if (tokens := read_number(mean, 1, MAX_TOKENS)) > cap:
            raise InputError(f"{tokens:g} is more than {key}={cap}; give at most that")
    return {"mean": tokens, "max": cap}


def _training(settings: Settings) -> dict[str, object]:
    """Those values that a `training` block can hold. None of them bears on time or memory."""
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
