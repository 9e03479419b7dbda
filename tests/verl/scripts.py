"""Launches as people write them: each is an experiment, in one of several styles of script."""

import re
import shlex
import subprocess
from itertools import cycle

BASE = """algorithm.adv_estimator=grpo data.train_files=/data/train.parquet data.val_files=/data/aime.parquet
data.train_batch_size=96 data.max_prompt_length=512 data.max_response_length=2048
A.model.path=/ckpt/sft-v3/Qwen3-4B A.actor.optim.lr=2e-6 A.actor.ppo_mini_batch_size=48
A.rollout.name=vllm A.rollout.n=4 A.rollout.tensor_model_parallel_size=4 trainer.nnodes=1
trainer.n_gpus_per_node=4 trainer.save_freq=20 trainer.total_epochs=3"""
FIXED = "A.actor.ppo_micro_batch_size_per_gpu=1 A.rollout.log_prob_micro_batch_size_per_gpu=1"
DYNAMIC = "A.actor.use_dynamic_bsz=True A.actor.ppo_max_token_len_per_gpu=3000"
KL = "A.actor.use_kl_loss=True A.actor.kl_loss_coef=0.01"
CRITIC = (
    "algorithm.adv_estimator=gae critic.model.path=/ckpt/Qwen3-1.7B critic.optim.lr=3e-5 algorithm.lam=0.9"
)
MEGATRON = "model_engine=megatron A.actor.megatron.tensor_model_parallel_size=4"
JUDGE = "reward.reward_model.enable=True reward.reward_model.model_path=/rm/Qwen3-0.6B"
JUDGE += " reward.reward_model.rollout.name=vllm"
APART = "trainer.v1.trainer_mode=separate_async trainer.v1.separate_async.parameter_sync_step=2"
APART += " A.rollout.nnodes=1 A.rollout.n_gpus_per_node=4 A.rollout.checkpoint_engine.backend=nccl"
ONE_STEP_OFF = "--config-name=one_step_off_ppo_trainer"
EXPERIMENTS = {
    "plain": FIXED,
    "sglang": f"{DYNAMIC} A.rollout.name=sglang A.rollout.top_p=0.95 A.rollout.temperature=0.8",
    "rloo": f"{DYNAMIC} algorithm.adv_estimator=rloo algorithm.use_kl_in_reward=True",
    "remax": f"{FIXED} algorithm.adv_estimator=remax data.filter_overlong_prompts=False data.truncation=left",
    "kl": f"{FIXED} {KL} A.ref.log_prob_micro_batch_size_per_gpu=1 A.actor.entropy_coeff=0.001",
    "dapo": f"{DYNAMIC} A.actor.clip_ratio_high=0.28 A.actor.loss_agg_mode=token-mean "
    "reward.reward_manager.name=dapo +reward.reward_kwargs.max_resp_len=2048",
    "gspo": f"{DYNAMIC} A.actor.policy_loss.loss_mode=gspo A.actor.ppo_epochs=2 "
    "A.actor.optim.lr_warmup_steps=10",
    "logged": f"{DYNAMIC} trainer.logger=[console,wandb] trainer.default_local_dir=/ckpt/out "
    "trainer.resume_mode=disable trainer.test_freq=5",
    "own reward": f"{FIXED} reward.custom_reward_function.path=/code/r.py "
    "reward.custom_reward_function.name=f",
    "multi-turn": f"{DYNAMIC} A.rollout.multi_turn.enable=True A.rollout.multi_turn.max_assistant_turns=5",
    "fp8": f"{DYNAMIC} A.rollout.quantization=fp8",
    "lora": f"{FIXED} A.model.lora_rank=32 A.model.lora_alpha=64 A.rollout.load_format=safetensors",
    "lora kl": f"{DYNAMIC} {KL} A.model.lora_rank=32 A.actor.fsdp_config.model_dtype=bf16",
    "filtered": f"{DYNAMIC} {JUDGE} algorithm.filter_groups.enable=True",
    "divided experts": f"{DYNAMIC} A.model.path=Qwen/Qwen3-30B-A3B A.rollout.tensor_model_parallel_size=2 "
    "A.rollout.data_parallel_size=2 A.rollout.expert_parallel_size=4",
    "total micro-batch": "A.actor.ppo_micro_batch_size=4 A.rollout.log_prob_micro_batch_size=4",
    "ulysses": f"{DYNAMIC} {KL} A.actor.strategy=fsdp2 A.actor.ulysses_sequence_parallel_size=4",
    "offloaded": f"{DYNAMIC} A.actor.fsdp_config.param_offload=True "
    "A.actor.fsdp_config.optimizer_offload=True",
    "too large": f"{DYNAMIC} A.model.path=Qwen/Qwen3-32B",
    "own modules": f"{DYNAMIC} +ray_kwargs.ray_init.runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES=mine",
    "ppo": f"{DYNAMIC} {CRITIC} trainer.critic_warmup=5",
    "judged": f"{DYNAMIC} {JUDGE}",
    "megatron": f"{DYNAMIC} {KL} {MEGATRON}",
    "megatron ppo": f"{DYNAMIC} {CRITIC} {MEGATRON} critic.megatron.tensor_model_parallel_size=4",
    "megatron experts": f"{DYNAMIC} {MEGATRON} A.model.path=Qwen/Qwen3-30B-A3B",
    "colocated async": f"{DYNAMIC} trainer.v1.trainer_mode=colocate_async",
    "async apart": f"{DYNAMIC} {APART} A.hybrid_engine=False",
    "one step off": f"{ONE_STEP_OFF} {DYNAMIC} A.hybrid_engine=False "
    "rollout.nnodes=1 rollout.n_gpus_per_node=4",
}


def _continued(entry, words):
    lines = " \\\n    ".join(map(shlex.quote, words))
    return f'#!/bin/bash\n# My experiment\nset -x\npython3 -m {entry} \\\n    {lines} "$@"\n'


def _with_variables(entry, words):
    pairs = [word.partition("=") for word in words]
    lines = [f"V{at}=${{V{at}:-{value}}}  # {key}" for at, (key, _, value) in enumerate(pairs)]
    command = " \\\n  ".join(f'{key}="${{V{at}}}"' for at, (key, *_) in enumerate(pairs))
    return "\n".join(["set -euo pipefail", *lines, f"python3 -m {entry} \\\n  {command} $@\n"])


def _with_arrays(entry, words):
    half = len(words) // 2
    first, second = ("\n    ".join(map(shlex.quote, part)) for part in (words[:half], words[half:]))
    return (
        f"FIRST=(\n    {first}\n)\nREST=()\nif [ $((2 * 4)) -gt 1 ]; then\n  REST+=(\n    {second}\n  )\nfi\n"
        f'train() {{\n  python3 -m {entry} "${{FIRST[@]}}" "${{REST[@]}}" "$@"\n}}\ntrain "$@" 2>&1\n'
    )


def _for_slurm(entry, words):
    text = _continued(entry, words).replace("trainer.nnodes=1", "trainer.nnodes=${SLURM_NNODES:-1}")
    return text.replace("# My", "#SBATCH --nodes=1\n#SBATCH --gres=gpu:4\n# My")


def script(name, style):
    """A key that is given twice keeps its last value, and Hydra's options come first."""
    words = f"{BASE} {EXPERIMENTS[name]}".replace("A.", "actor_rollout_ref.").split()
    words = sorted({word.partition("=")[0]: word for word in words}.values(), key=lambda word: word[0] != "-")
    experimental = ONE_STEP_OFF in words
    return style(f"verl.{'experimental.one_step_off_policy' if experimental else 'trainer'}.main_ppo", words)


STYLES = (_continued, _with_variables, _with_arrays, _for_slurm)
SCRIPTS = {name: script(name, style) for name, style in zip(EXPERIMENTS, cycle(STYLES), strict=False)}


def arguments_from_bash(text, *given):
    """What bash hands to verl under sbatch, with a function in the place of Python."""
    if nodes := re.search(r"(?m)^#SBATCH --nodes=(\d+)", text):
        text = f"SLURM_NNODES={nodes[1]}\n{text}"
    program = f'python3() {{ shift 2; printf "%s\\0" "$@" >&3; }}\nexec 3>&1 >/dev/null\n{text}'
    done = subprocess.run(
        ["bash", "-c", program, "launch", *given], capture_output=True, text=True, check=True
    )
    return done.stdout.split("\0")[:-1]
