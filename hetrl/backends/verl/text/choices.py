"""The training engine and the advantage estimator that a launch chooses."""

import re

from hetrl.backends.verl import keys
from hetrl.backends.verl.text.settings import Settings
from hetrl.spec.wording import nearest, show
from hetrl.verl.hook import MODULE, MODULES_VARIABLE, VARIABLES_KEY

_MEGATRON_KEY = re.compile(r"(actor_rollout_ref\.(actor|ref)|critic)\.megatron\.")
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


def is_megatron(settings: Settings) -> bool:
    """It is guessed only where the choice may be out of sight, as for a bare list."""
    engine, strategy = settings.text("model_engine"), settings.text(f"{keys.ACTOR}.strategy")
    chosen = "megatron" in (engine or settings.options.get("name", ""))
    if engine or (settings.entry and not settings.unread_config):
        return chosen
    if chosen or "megatron" in strategy:
        return True
    if strategy or not any(map(_MEGATRON_KEY.match, settings.given)):
        return False
    settings.notes.assumptions.append(
        "The engine is Megatron, as its keys are set; verl needs model_engine=megatron."
    )
    return True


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
