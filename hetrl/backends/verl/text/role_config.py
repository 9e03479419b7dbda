"""The parallelism, offloading and micro-batches of a launch's actor, reference and critic."""

from math import gcd

from hetrl.backends.verl import keys
from hetrl.backends.verl.launch import Batching, ModelRole, Role, logit_copies
from hetrl.backends.verl.legal import around, divisors
from hetrl.backends.verl.text.job_config import read_rank
from hetrl.backends.verl.text.pipeline_layout import read_layers
from hetrl.backends.verl.text.settings import Settings
from hetrl.backends.verl.text.trainer_config import TrainerConfig
from hetrl.spec.limits import MAX_TOKENS
from hetrl.spec.workload import Workload
from hetrl.verl import VERSION

_PLAIN = Role(Batching())
_READ_LOGITS = ("entropy_coeff", "calculate_entropy", "calculate_sum_pi_squared")

_ACTOR_TOKENS, _CRITIC_TOKENS = 16384, 32768


def read_roles(
    settings: Settings, trainer_config: TrainerConfig, workload: Workload
) -> dict[ModelRole, Role]:
    megatron, models = workload.engine == "verl-megatron", workload.models
    present = {"actor": "actor_train", "reference": "reference", "critic": "critic_train"}
    fused = settings.flag(f"{keys.MODEL}.use_fused_kernels")
    gpus = trainer_config.pools["trainer"].gpus
    roles: dict[ModelRole, Role] = {}
    for name, names in keys.ROLES.items():
        if present[name] not in models:
            continue
        if name == "reference" and workload.lora:
            read_batching(settings, trainer_config, name, "", roles["actor"].replica_gpus)  # verl checks it
            continue
        usual = roles["actor"] if name == "reference" else _PLAIN
        layers = models["critic_train" if name == "critic" else "actor_train"].layers
        if megatron:
            engine, role = names.megatron, _megatron(settings, names, usual, layers, gpus)
        else:
            engine, role = names.fsdp, _fsdp(settings, names, gpus)
        scoring, training = read_batching(settings, trainer_config, name, engine, role.replica_gpus)
        lora = bool(names.training and read_rank(settings, names.model, megatron))
        roles[name] = role._replace(
            scoring=scoring,
            training=training,
            fused_logits=fused and name != "critic",
            lora=lora,
            frozen_bits=32 if lora and not megatron and holds_fp32(settings, names) else 16,
            padded=not settings.flag(f"{names.model}.{keys.PACKED}", True),
        )
    return roles


def holds_fp32(settings: Settings, names: keys.RoleKeys) -> bool:
    return settings.peek(f"{names.fsdp}.model_dtype") in (None, 32, "32", "fp32", "float32")


def _fsdp(settings: Settings, names: keys.RoleKeys, gpus: int) -> Role:
    shard = settings.whole(f"{names.fsdp}.fsdp_size", -1, low=-MAX_TOKENS)
    if not shard:
        settings.notes.broken.append(f"{names.fsdp}.fsdp_size is 0; use -1, which is all the GPUs")
    role = _PLAIN._replace(
        sequence=_ulysses(settings, names),
        shard=shard if 0 < shard <= gpus else None,
        offloads_weights=settings.flag(f"{names.fsdp}.param_offload"),
        flash_attention=settings.text(f"{names.model}.{keys.ATTENTION}", "flash").startswith("flash"),
    )
    if not names.training:
        return role._replace(weights_on_cpu=True)
    streams = settings.flag(f"{names.fsdp}.offload_policy")
    return role._replace(
        recompute=settings.flag(f"{names.model}.enable_gradient_checkpointing", True),
        offloads_optimizer=settings.flag(f"{names.fsdp}.optimizer_offload"),
        weights_on_cpu=streams and settings.text(f"{names.section}.strategy") == "fsdp2",
        logit_copies=_logit_copies(settings) if names.section == keys.ACTOR else None,
    )


def _logit_copies(settings: Settings) -> int | None:
    """How many copies of the logits the loss keeps. None if it cannot work in place, as with entropy."""
    packed = settings.flag(f"{keys.MODEL}.{keys.PACKED}", True)
    if not packed or any(settings.peek(f"{keys.ACTOR}.{key}") for key in _READ_LOGITS):
        return None
    return logit_copies(settings.peek(f"{keys.ROLLOUT}.temperature"))


def _ulysses(settings: Settings, names: keys.RoleKeys) -> int:
    if settings.peek("model_engine") == "veomni":
        key = "veomni.ulysses_parallel_size"
        return settings.size(
            f"{names.section}.{key}", 1 if names.training else settings.size(f"{keys.ACTOR}.{key}")
        )
    inner = f"{names.fsdp}.{keys.ULYSSES}"
    outer = settings.size(names.ulysses, 1 if names.training else settings.size(keys.ROLES["actor"].ulysses))
    if names.section == "critic" and not settings.dated:
        if outer not in (1, settings.size(inner)):
            settings.notes.warnings.append(f"verl {VERSION} ignores {names.ulysses}; write it as {inner}")
        return settings.size(inner)
    return outer if outer > 1 else settings.size(inner)


def _megatron(settings: Settings, names: keys.RoleKeys, usual: Role, layers: int, gpus: int) -> Role:
    """Read a role's Megatron settings. Unset keys default to those of `usual`."""
    section, table = names.megatron, f"{names.megatron}.{keys.TRANSFORMER}"
    stages = settings.size(f"{section}.{keys.PIPELINE}", usual.pipeline)
    follows = not names.training and not any(key.startswith(table) for key in settings.given)
    tensor = settings.size(f"{section}.{keys.TENSOR}", usual.tensor)
    sequence = settings.size(f"{section}.{keys.CONTEXT}", usual.sequence)
    max_stages = gpus // gcd(gpus, tensor * sequence)
    role = _PLAIN._replace(
        tensor=tensor,
        layers=usual.layers
        if follows and stages == usual.pipeline
        else read_layers(settings, section, stages, layers, max_stages),
        sequence=sequence,
        expert=settings.size(f"{section}.{keys.EXPERT}", usual.expert),
        expert_tensor=settings.size(f"{section}.{keys.EXPERT_TENSOR}", usual.expert_tensor or 0) or None,
        offloads_weights=settings.flag(f"{section}.param_offload", usual.offloads_weights),
    )
    if not names.training:
        return role
    return role._replace(
        distributed_optimizer=settings.flag(f"{section}.use_distributed_optimizer", True),
        recompute=settings.text(f"{table}.recompute_granularity") == "full",
        offloads_optimizer=settings.flag(f"{section}.optimizer_offload"),
        optimizer_on_cpu=settings.flag(
            f"{names.section}.optim.override_optimizer_config.optimizer_cpu_offload"
        ),
    )


def read_batching(
    settings: Settings, trainer_config: TrainerConfig, name: ModelRole, engine: str, replica_gpus: int
) -> tuple[Batching, Batching]:
    """A role's batching for scoring and for training. `engine` is its FSDP or Megatron section."""
    names = keys.ROLES[name]
    passes = _Passes(settings, trainer_config, max(1, trainer_config.pools["trainer"].gpus // replica_gpus))
    if not names.training:
        return passes.reference(names.scoring), Batching()
    if name == "actor":
        return passes.read(names.scoring), passes.read(names.training)
    return passes.critic(names.scoring, names.training, engine)


class _Passes:
    def __init__(self, settings: Settings, trainer_config: TrainerConfig, replicas: int) -> None:
        self._settings, self._trainer_config, self._replicas = settings, trainer_config, replicas
        self._dynamic = settings.flag(f"{keys.ACTOR}.use_dynamic_bsz")

    def read(self, names: keys.PassKeys, tokens: int | None = None) -> Batching:
        """Read one pass's batching. Unset keys default to those of the actor's update."""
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
        if settings.dated or not self._trainer_config.v1:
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
        notes, key, trainer_config = self._settings.notes, "critic.ppo_mini_batch_size", self._trainer_config
        size = self._settings.whole(key, trainer_config.mini_batch)
        if size == trainer_config.mini_batch:
            return
        if fixed and size > trainer_config.prompts:
            prompts = trainer_config.prompts
            notes.refused.append(f"{key}={size} is more than {keys.BATCH}={prompts}; use {prompts}")
        else:
            notes.warnings.append(
                f"{key}={size} is not the actor's {trainer_config.mini_batch}, which is predicted for"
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
        broken, mini_batch = self._settings.notes.broken, self._trainer_config.mini_batch
        if total < self._replicas:
            broken.append(f"{key}={total} is for all {self._replicas} ranks together; use {key}_per_gpu=1")
        elif key.endswith("ppo_micro_batch_size") and mini_batch % total:
            legal = around(total, divisors(mini_batch))
            broken.append(f"{key}={total} does not divide ppo_mini_batch_size={mini_batch}; use {legal}")
