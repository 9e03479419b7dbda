"""The training engine and the advantage estimator that a launch chooses."""

import re

from hetrl.spec.wording import nearest, show
from hetrl.verl import VERSION, keys
from hetrl.verl.hook import MODULE, MODULES_VARIABLE, VARIABLES_KEY
from hetrl.verl.text.settings import Settings

_MEGATRON_KEY = re.compile(r"(actor_rollout_ref\.(actor|ref)|critic)\.megatron\.")
_FSDP_KEY = re.compile(r"(actor_rollout_ref\.(actor|ref)\.fsdp_config|critic\.fsdp)\.")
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
        _check_engine_keys(settings, chosen)
        return chosen or (not engine and "megatron" in strategy)
    if chosen or "megatron" in strategy:
        return True
    if strategy or not any(map(_MEGATRON_KEY.match, settings.given)):
        return False
    settings.notes.assumptions.append(
        "The engine is Megatron, as its keys are set; verl needs model_engine=megatron."
    )
    return True


def _check_engine_keys(settings: Settings, megatron: bool) -> None:
    """Hydra loads the keys of one engine only."""
    foreign = _FSDP_KEY if megatron else _MEGATRON_KEY
    if stray := [key for key in settings.given if foreign.match(key) and key not in settings.added]:
        where = "under Megatron" if megatron else "without model_engine=megatron"
        remedy = "remove FSDP's keys" if megatron else "add that, or remove Megatron's keys"
        settings.notes.broken.append(f"verl {VERSION} has no key {stray[0]} {where}; {remedy}")


def read_estimator(settings: Settings) -> str:
    name = settings.text(_ESTIMATOR, "gae")
    if name in _ESTIMATORS:
        return name
    swapped = (known for known in _ESTIMATORS if sorted(known) == sorted(name))
    meant = next(swapped, None) or nearest(name, _ESTIMATORS)
    problem = f"verl has no {_ESTIMATOR} {show(name)}"
    if _has_own_code(settings):
        settings.notes.warnings.append(f"{problem}, unless your code registers it; did you mean {meant}?")
    else:
        settings.notes.broken.append(f"{problem}; did you mean {meant}?")
    return name


def _has_own_code(settings: Settings) -> bool:
    modules = settings.peek(f"{VARIABLES_KEY}.{MODULES_VARIABLE}") or settings.env.get(MODULES_VARIABLE)
    own_entry = settings.entry and not re.search(r"verl[./](trainer|experimental)[./]", settings.entry)
    return bool(own_entry or modules not in (None, MODULE) or settings.peek(f"{keys.MODEL}.external_lib"))
