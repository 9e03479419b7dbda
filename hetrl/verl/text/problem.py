"""The learning problem of a launch, as a workload."""

from contextlib import suppress
from pathlib import Path

from hetrl.errors import InputError
from hetrl.spec.fields import read_number
from hetrl.spec.limits import MAX_RESPONSES
from hetrl.spec.load import load_workload
from hetrl.spec.training import Training
from hetrl.spec.wording import within
from hetrl.spec.workload import ModelSource, Workload
from hetrl.verl import keys
from hetrl.verl.text.choices import is_megatron, read_estimator
from hetrl.verl.text.models import read_model
from hetrl.verl.text.schedule import Schedule
from hetrl.verl.text.settings import Settings

_PRECISIONS = ("fsdp_config.mixed_precision.param_dtype", "fsdp_config.dtype", "megatron.dtype")


def read_workload(
    settings: Settings,
    schedule: Schedule,
    folder: Path,
    mean_prompt: float | None,
    mean_response: float | None,
) -> Workload:
    half = any(settings.text(f"{keys.ACTOR}.{key}") in ("fp16", "float16") for key in _PRECISIONS)
    workload = _models(settings, folder) | {
        "mode": schedule.mode,
        "engine": "verl-megatron" if is_megatron(settings) else "verl-fsdp",
        "prompts_per_step": schedule.prompts,
        "responses_per_prompt": settings.whole(f"{keys.ROLLOUT}.n", 1, high=MAX_RESPONSES),
        "updates_per_step": schedule.updates,
        "prompt_tokens": _lengths(settings, "prompt", mean_prompt),
        "response_tokens": _lengths(settings, "response", mean_response),
        "precision": "fp16" if half else "bf16",
        "old_logprobs": "rollout" if settings.flag(keys.BYPASS, schedule.experimental) else "recompute",
    }
    training = _training(settings)
    return load_workload(workload | ({"training": training} if training else {}), allow_files=False)


def _models(settings: Settings, folder: Path) -> dict[str, object]:
    actor = read_model(settings, f"{keys.MODEL}.path", folder)
    if actor is None:
        raise InputError("missing; give the model's hub id or folder", f"{keys.MODEL}.path")
    models: dict[str, object] = {"actor": actor, "algorithm": "grpo"}
    if not (settings.flag(f"{keys.ACTOR}.use_kl_loss") | settings.flag("algorithm.use_kl_in_reward")):
        models["reference"] = "none"
    if settings.flag("critic.enable", read_estimator(settings) == "gae"):
        models |= {"algorithm": "ppo", **_critic(settings, folder, actor)}
    if settings.flag(f"{keys.REWARD}.enable"):
        if reward := read_model(settings, f"{keys.REWARD}.model_path", folder):
            models["reward"] = reward
        else:
            settings.notes.broken.append(
                f"the reward model is on, but {keys.REWARD}.model_path is not set; set it"
            )
    return models


def _critic(settings: Settings, folder: Path, actor: ModelSource) -> dict[str, ModelSource]:
    critic = read_model(settings, "critic.model.path", folder)
    if critic is None:
        settings.notes.warnings.append(
            "critic.model.path is not set, so verl would look in ~/models/deepseek-llm-7b-chat; the "
            "prediction is for a critic like the actor. For no critic, set algorithm.adv_estimator=grpo"
        )
    return {} if critic is None or critic == actor else {"critic": critic}


def _lengths(settings: Settings, kind: str, mean: float | None) -> dict[str, float]:
    key = f"data.max_{kind}_length"
    cap = settings.whole(key, 512)
    if mean is None:
        settings.notes.assumptions.append(
            f"Every {kind} has all {cap} tokens of its cap; give --mean-{kind} if not."
        )
        return {"mean": cap, "max": cap}
    if mean > cap:
        raise InputError(f"{mean:g} is more than {key}={cap}; give at most that", f"--mean-{kind}")
    with within(f"--mean-{kind}"):
        return {"mean": read_number(mean, 1, cap), "max": cap}


def _training(settings: Settings) -> dict[str, object]:
    """Those values that a `training` block can hold. None of them bears on time or memory."""
    found = {name: settings.peek(key) for name, (key, *_) in keys.TRAINING.items()}
    path, name = (settings.peek(f"{keys.REWARD_FUNCTION}.{key}") for key in ("path", "name"))
    if isinstance(path, str) and isinstance(name, str | None):
        found["reward_function"] = f"{path.removeprefix('pkg://')}:{name or 'compute_score'}"
    training: dict[str, object] = {}
    for name, value in found.items():
        with suppress(ValueError):
            if isinstance(value, str | int | float) and Training.model_validate({name: value}):
                training[name] = value
    return training
