"""Which of verl's trainers a launch starts, and so its mode, its pools and its batches."""

from typing import NamedTuple

from hetrl.backends.verl import keys
from hetrl.backends.verl.launch import Pool
from hetrl.backends.verl.legal import around, divisors, multiples
from hetrl.backends.verl.text.settings import Settings
from hetrl.spec.fields import read_choice
from hetrl.spec.limits import MAX_PROMPTS
from hetrl.spec.wording import either, within
from hetrl.verl import VERSION
from hetrl.verl.placement import PoolName

_V1 = ("sync", "colocate_async", "separate_async")
_EXPERIMENTAL = ("one_step_off", "fully_async")
_QUIET_LEVELS = ("WARN", "WARNING", "ERROR", "CRITICAL", "FATAL")


class TrainerConfig(NamedTuple):
    trainer: str  # a mode of the V1 trainer, an experimental trainer, or "legacy"
    prompts: int
    mini_batch: int
    pools: dict[PoolName, Pool]

    @property
    def v1(self) -> bool:
        return self.trainer in _V1

    @property
    def experimental(self) -> bool:
        return self.trainer in _EXPERIMENTAL

    @property
    def mode(self) -> str:
        return "sync" if self.trainer in ("sync", "legacy") else "async"

    @property
    def updates(self) -> int:
        """Updates per step. If the mini-batch does not divide the batch, the nearest count that does."""
        wanted = -(-self.prompts // self.mini_batch)
        return min(divisors(self.prompts), key=lambda count: abs(count - wanted))


def read_trainer_config(settings: Settings, trainer: str) -> TrainerConfig:
    mini_batch = settings.whole(keys.MINI_BATCH, 256, high=MAX_PROMPTS)
    trainer_config = TrainerConfig(
        trainer, _prompts(settings, trainer, mini_batch), mini_batch, _pools(settings, trainer)
    )
    _check_mini_batch(settings, trainer_config)
    if trainer == "separate_async":
        _check_separate(settings, trainer_config)
    if trainer_config.experimental and settings.flag(keys.HYBRID, True):
        settings.notes.refused.append(f"the {trainer} trainer needs {keys.HYBRID}=False")
    return trainer_config


def read_trainer(settings: Settings) -> str:
    started = f"{settings.entry} {settings.options.get('name', '')}"
    if named := next((name for name in _EXPERIMENTAL if name in started), None):
        return named
    for section, trainer in (("async_training.", "fully_async"), ("rollout.", "one_step_off")):
        if not settings.entry and any(key.startswith(section) for key in settings.given):
            settings.notes.assumptions.append(f"The {section}* keys are for verl's {trainer}_policy trainer.")
            return trainer
    if not settings.flag("trainer.use_v1", True) or (settings.entry and "main_ppo" not in settings.entry):
        return "legacy"
    mode = settings.text(keys.MODE, "sync")
    with within(keys.MODE):
        return read_choice(mode, _V1)


def _prompts(settings: Settings, trainer: str, mini_batch: int) -> int:
    if trainer != "fully_async":
        return settings.whole(keys.BATCH, 1024, high=MAX_PROMPTS)
    for key, default, needed in ((keys.BATCH, 1024, 0), ("data.gen_batch_size", 1, 1)):
        if (value := settings.whole(key, default, low=0)) != needed:
            settings.notes.refused.append(
                f"{key}={value}, but the fully_async trainer streams prompts; use {needed}"
            )
    settings.notes.assumptions.append(
        "A step of the fully_async trainer is from one weight sync to the next."
    )
    updates = settings.size("async_training.require_batches")
    return mini_batch * updates * settings.size("async_training.trigger_parameter_sync_step", 4)


def _pools(settings: Settings, trainer: str) -> dict[PoolName, Pool]:
    main = Pool(settings.size("trainer.nnodes"), settings.size("trainer.n_gpus_per_node", 8))
    wanted: dict[PoolName, tuple[str, Pool]] = {}
    if trainer in _EXPERIMENTAL:
        wanted["rollout"] = "rollout", Pool(1, 8)
    elif trainer == "separate_async":
        wanted["rollout"] = keys.ROLLOUT, Pool(0, main.group_size)
    if settings.flag(f"{keys.REWARD}.enable") and settings.flag(f"{keys.REWARD}.enable_resource_pool"):
        wanted["reward"] = keys.REWARD, Pool(0, 8)
    others = {name: _pool(settings, name, *where) for name, where in wanted.items()}
    return {"trainer": main, **others}


def _pool(settings: Settings, name: PoolName, section: str, default: Pool) -> Pool:
    sizes = []
    for key, usual in zip((f"{section}.nnodes", f"{section}.n_gpus_per_node"), default, strict=True):
        sizes.append(settings.size(key, usual, low=0))
        if not sizes[-1]:
            settings.notes.broken.append(f"{key} is 0, which leaves the {name} pool empty; use 1 or more")
    return Pool(*(size or 1 for size in sizes))


def _check_mini_batch(settings: Settings, trainer_config: TrainerConfig) -> None:
    prompts, mini_batch = trainer_config.prompts, trainer_config.mini_batch
    if prompts % mini_batch == 0:
        return
    relation = "is more than" if mini_batch > prompts else "does not divide"
    problem = f"{keys.MINI_BATCH}={mini_batch} {relation} {keys.BATCH}={prompts}"
    remedy = (
        f"use {around(mini_batch, divisors(prompts))}, or a batch of {either(multiples(prompts, mini_batch))}"
    )
    refused = mini_batch > prompts and not settings.flag(f"{keys.ACTOR}.use_dynamic_bsz")
    if refused or trainer_config.trainer not in ("sync", "colocate_async"):
        settings.notes.refused.append(f"{problem}; {remedy}")
    else:
        settings.notes.warnings.append(f"{problem}, so verl pads each step with empty sequences; {remedy}")


def _check_separate(settings: Settings, trainer_config: TrainerConfig) -> None:
    notes, step = settings.notes, settings.whole(keys.SYNC_STEP, 4)
    if (
        step * trainer_config.mini_batch != trainer_config.prompts
        and trainer_config.prompts % trainer_config.mini_batch == 0
    ):
        notes.refused.append(
            f"{keys.SYNC_STEP}={step} x ppo_mini_batch_size={trainer_config.mini_batch} is not "
            f"{keys.BATCH}={trainer_config.prompts}; use {trainer_config.updates}"
        )
    if settings.text(keys.BACKEND, "naive") == "naive":
        notes.refused.append(f"{keys.BACKEND}=naive cannot reach a separate rollout pool; use nccl")
    if settings.flag(keys.HYBRID, True):
        notes.warnings.append(
            f"Without {keys.HYBRID}=False the training GPUs hold rollout engines too, so they need more "
            "memory than predicted."
        )
    elif (settings.peek(keys.LOG_LEVEL) or settings.env.get(keys.LOG_LEVEL_VARIABLE)) not in _QUIET_LEVELS:
        notes.warnings.append(
            f"verl {VERSION} fails in a log call once the models have loaded, with {keys.HYBRID}=False; "
            f"add +{keys.LOG_LEVEL}=WARN"
        )
