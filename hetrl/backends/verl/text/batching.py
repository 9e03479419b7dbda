"""The micro-batches of each role's passes."""

from hetrl.backends.verl import keys
from hetrl.backends.verl.launch import Batching, ModelRole
from hetrl.backends.verl.legal import around, divisors
from hetrl.backends.verl.text.schedule import Schedule
from hetrl.backends.verl.text.settings import Settings
from hetrl.verl import VERSION

_ACTOR_TOKENS, _CRITIC_TOKENS = 16384, 32768


def read_batching(
    settings: Settings, schedule: Schedule, name: ModelRole, engine: str, replica_gpus: int
) -> tuple[Batching, Batching]:
    """For scoring, and for training. `engine` is the role's FSDP or Megatron section."""
    names = keys.ROLES[name]
    passes = _Passes(settings, schedule, max(1, schedule.pools["trainer"].gpus // replica_gpus))
    if not names.training:
        return passes.reference(names.scoring), Batching()
    if name == "actor":
        return passes.read(names.scoring), passes.read(names.training)
    return passes.critic(names.scoring, names.training, engine)


class _Passes:
    def __init__(self, settings: Settings, schedule: Schedule, replicas: int) -> None:
        self._settings, self._schedule, self._replicas = settings, schedule, replicas
        self._dynamic = settings.flag(f"{keys.ACTOR}.use_dynamic_bsz")

    def read(self, names: keys.PassKeys, tokens: int | None = None) -> Batching:
        """What is not given follows the actor's update."""
        settings = self._settings
        if not settings.flag(names.dynamic, self._dynamic):
            return Batching(sequences=self._sequences(names))
        usual = tokens or settings.whole(f"{keys.ACTOR}.ppo_max_token_len_per_gpu", _ACTOR_TOKENS)
        return Batching(tokens=settings.whole(names.tokens, usual))

    def reference(self, names: keys.PassKeys) -> Batching:
        batching = self.read(names)
        if batching.tokens and not self._dynamic:
            self._sequences(names)  # validate_config asks for it all the same
        return batching

    def critic(self, values: keys.PassKeys, update: keys.PassKeys, engine: str) -> tuple[Batching, Batching]:
        settings = self._settings
        written = self.read(update, _CRITIC_TOKENS)
        self._check_critic_mini_batch(fixed=bool(written.sequences))
        if not settings.flag(f"{engine}.use_dynamic_bsz", True):
            sizes = (f"{engine}.infer_micro_batch_size_per_gpu", f"{engine}.micro_batch_size_per_gpu")
            for key in (key for key in sizes if key not in settings.given):
                settings.require(f"{key} is not set; add it, with a +", settings.notes.broken)
            scoring, training = (Batching(settings.whole(key, written.sequences or 1)) for key in sizes)
            return scoring, training
        if settings.dated or not self._schedule.v1:
            forward = written.sequences and settings.whole(values.sequences, written.sequences)
            return written._replace(sequences=forward), written
        budget = Batching(tokens=settings.whole(keys.CRITIC_TOKENS, _CRITIC_TOKENS))
        if budget != written:
            key = update.tokens if written.tokens else update.sequences
            settings.notes.warnings.append(
                f"verl {VERSION} ignores {key}, and gives the critic {budget.tokens} tokens at a time; "
                f"to change that, add +{keys.CRITIC_TOKENS}"
            )
        return budget, budget

    def _check_critic_mini_batch(self, fixed: bool) -> None:
        notes, key, schedule = self._settings.notes, "critic.ppo_mini_batch_size", self._schedule
        size = self._settings.whole(key, schedule.mini_batch)
        if size == schedule.mini_batch:
            return
        if fixed and size > schedule.prompts:
            notes.refused.append(
                f"{key}={size} is more than {keys.BATCH}={schedule.prompts}; use {schedule.prompts}"
            )
        else:
            notes.warnings.append(
                f"{key}={size} is not the actor's {schedule.mini_batch}, which is predicted for"
            )

    def _sequences(self, names: keys.PassKeys) -> int:
        settings, key = self._settings, names.sequences
        old_key = key.removesuffix("_per_gpu")
        each, total = settings.optional(key), settings.optional(old_key)
        if each and total:
            settings.notes.broken.append(f"both {old_key} and {key} are set; remove the first")
        elif total:
            settings.notes.warnings.append(f"verl {VERSION} spells {old_key} as {key}")
            self._check_total(old_key, total)
        elif not each:
            problem = f"{key} is not set; set it, to 1 at the least, or {names.dynamic}=True"
            settings.require(problem, settings.notes.broken)
        return each or max(1, (total or 0) // self._replicas)

    def _check_total(self, key: str, total: int) -> None:
        broken, mini_batch = self._settings.notes.broken, self._schedule.mini_batch
        if total < self._replicas:
            broken.append(f"{key}={total} is for all {self._replicas} ranks together; use {key}_per_gpu=1")
        elif key.endswith("ppo_micro_batch_size") and mini_batch % total:
            legal = around(total, divisors(mini_batch))
            broken.append(f"{key}={total} does not divide ppo_mini_batch_size={mini_batch}; use {legal}")
