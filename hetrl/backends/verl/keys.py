"""What verl 0.9.1 calls things, for those who write its overrides and those who read them."""

from typing import NamedTuple

from hetrl.backends.verl.launch import ModelRole
from hetrl.verl.hook import VARIABLES_KEY
from hetrl.verl.placement import PoolName

MODEL = "actor_rollout_ref.model"
ACTOR = "actor_rollout_ref.actor"
REFERENCE = "actor_rollout_ref.ref"
ROLLOUT = "actor_rollout_ref.rollout"
REWARD = "reward.reward_model"
REWARD_FUNCTION = "reward.custom_reward_function"

BATCH = "data.train_batch_size"
MINI_BATCH = f"{ACTOR}.ppo_mini_batch_size"
BYPASS = "algorithm.rollout_correction.bypass_mode"
IMPORTANCE = "algorithm.rollout_correction.rollout_is"
FILTER = "algorithm.filter_groups"
PASSES = f"{ACTOR}.ppo_epochs"
MERGE = f"{MODEL}.lora.merge"
QUANTISATION = f"{ROLLOUT}.quantization"
TURNS = f"{ROLLOUT}.multi_turn"
AGENT_LOOP = f"{ROLLOUT}.agent.default_agent_loop"
VERDICT_LENGTH = f"{REWARD}.rollout.response_length"
MODE = "trainer.v1.trainer_mode"
MOST_VERSIONS = "trainer.v1.sampler.max_off_policy_threshold"
WHEN_STALE = "trainer.v1.sampler.max_off_policy_strategy"
SYNC_STEP = "trainer.v1.separate_async.parameter_sync_step"
BACKEND = f"{ROLLOUT}.checkpoint_engine.backend"
DELTA = "delta_sharded"
HYBRID = "actor_rollout_ref.hybrid_engine"
LOGGER = "trainer.logger"
VALIDATE_FIRST = "trainer.val_before_train"
EPOCHS = "trainer.total_epochs"
STEPS = "trainer.total_training_steps"
TRAIN_FILES = "data.train_files"
SAVE_EVERY = "trainer.save_freq"
SAVE_FOLDER = "trainer.default_local_dir"
SAVE_CONTENTS = f"{ACTOR}.checkpoint.save_contents"
KEPT_CHECKPOINTS = ("trainer.max_actor_ckpt_to_keep", "trainer.max_critic_ckpt_to_keep")
RESUME = "trainer.resume_mode"
REWARD_ADAPTER = "pkg://hetrl.verl.reward_adapter"
LOG_LEVEL_VARIABLE = "VERL_LOGGING_LEVEL"
LOG_LEVEL = f"{VARIABLES_KEY}.{LOG_LEVEL_VARIABLE}"

TENSOR = "tensor_model_parallel_size"
PIPELINE = "pipeline_model_parallel_size"
CONTEXT = "context_parallel_size"
EXPERT = "expert_model_parallel_size"
EXPERT_TENSOR = "expert_tensor_parallel_size"
SERVER_DATA, SERVER_EXPERT = "data_parallel_size", "expert_parallel_size"
ULYSSES = "ulysses_sequence_parallel_size"
TRANSFORMER = "override_transformer_config"
ATTENTION = "override_config.attn_implementation"
PACKED = "use_remove_padding"
CONTEXT_LENGTH = f"{ROLLOUT}.max_model_len"
LAYOUT = "pipeline_model_parallel_layout"

POOLS: dict[PoolName, str] = {"trainer": "trainer", "rollout": ROLLOUT, "reward": REWARD}


def lora_rank(model: str, megatron: bool) -> str:
    return f"{model}.{'lora.rank' if megatron else 'lora_rank'}"


def warm_up(mode: str) -> str:
    return f"trainer.v1.{mode}.num_warmup_batches"


class PassKeys(NamedTuple):
    dynamic: str
    sequences: str
    tokens: str


class RoleKeys(NamedTuple):
    section: str
    model: str
    fsdp: str
    scoring: PassKeys
    training: PassKeys | None = None

    @property
    def megatron(self) -> str:
        return f"{self.section}.megatron"

    @property
    def ulysses(self) -> str:
        return f"{self.section}.{ULYSSES}"


def _log_prob(section: str) -> PassKeys:
    names = ("use_dynamic_bsz", "micro_batch_size_per_gpu", "max_token_len_per_gpu")
    return PassKeys(*(f"{section}.log_prob_{name}" for name in names))


def _update(section: str) -> PassKeys:
    names = ("use_dynamic_bsz", "ppo_micro_batch_size_per_gpu", "ppo_max_token_len_per_gpu")
    return PassKeys(*(f"{section}.{name}" for name in names))


_VALUES = PassKeys(
    "critic.use_dynamic_bsz",
    "critic.forward_micro_batch_size_per_gpu",
    "critic.forward_max_token_len_per_gpu",
)
CRITIC_TOKENS = "critic.ppo_infer_max_token_len_per_gpu"  # the V1 trainer's budget for both of its passes

ROLES: dict[ModelRole, RoleKeys] = {
    "actor": RoleKeys(ACTOR, MODEL, f"{ACTOR}.fsdp_config", _log_prob(ROLLOUT), _update(ACTOR)),
    "reference": RoleKeys(REFERENCE, MODEL, f"{REFERENCE}.fsdp_config", _log_prob(REFERENCE)),
    "critic": RoleKeys("critic", "critic.model", "critic.fsdp", _VALUES, _update("critic")),
}

# The keys that each one of a workload's `training` block sets.
TRAINING = {
    "data": (TRAIN_FILES, "data.val_files"),
    "prompt_key": ("data.prompt_key",),
    "shuffle": ("data.shuffle",),
    "steps": (STEPS, EPOCHS),  # verl also stops when its epochs run out
    "checkpoint_every": (SAVE_EVERY,),
    "seed": ("data.seed", f"{ROLLOUT}.seed"),
    "temperature": (f"{ROLLOUT}.temperature",),
    "learning_rate": (f"{ACTOR}.optim.lr",),
    "critic_learning_rate": ("critic.optim.lr",),
    "weight_decay": (f"{ACTOR}.optim.weight_decay", "critic.optim.weight_decay"),
    "max_gradient_norm": (f"{ACTOR}.optim.clip_grad", "critic.optim.clip_grad"),
    "kl_coefficient": (f"{ACTOR}.kl_loss_coef",),
    "clip": (f"{ACTOR}.clip_ratio", f"{ACTOR}.clip_ratio_low", f"{ACTOR}.clip_ratio_high"),
    "value_clip": ("critic.cliprange_value",),
    "discount": ("algorithm.gamma",),
    "gae_lambda": ("algorithm.lam",),
}
