"""A launch's lengths, against the positions that its models have."""

import re

from hetrl.backends.verl import keys
from hetrl.backends.verl.text.settings import Settings
from hetrl.spec.model import Model
from hetrl.spec.workload import ModelSource, Workload

_EXTENDS = re.compile(r"hf_config_path|max_position_embeddings|rope_")


def check_context(settings: Settings, workload: Workload) -> None:
    if _is_as_published(settings, workload.actor, f"{keys.MODEL}.path", (keys.MODEL, keys.ROLLOUT)):
        _check_rollout(settings, workload)
    reward, section = workload.models.get("reward"), f"{keys.REWARD}.rollout"
    if reward and _is_as_published(settings, workload.reward, f"{keys.REWARD}.model_path", (keys.REWARD,)):
        settings.notes.refused += filter(None, [_too_long(settings, section, reward)])


def _check_rollout(settings: Settings, workload: Workload) -> None:
    model, longest = workload.models["rollout"], workload.prompt.max + workload.response.max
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
    """A folder that is only named after a catalog model may hold any context."""
    if isinstance(source, str) and source != settings.peek(path):
        return False
    own = (key for key in settings.given if key.startswith(sections))
    return not any(_EXTENDS.search(key) and settings.peek(key) is not None for key in own)
