"""A tiny random model, and a task on which its reward soon rises: answer a question with digits."""

import pyarrow
import torch
from pyarrow import parquet
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

SYMBOLS = ["<end>", "<pad>", *"?:1234abcdefghij"]
TEMPLATE = "{% for one in messages %}{{ one.content }}{% endfor %}{% if add_generation_prompt %}:{% endif %}"
ROWS = [
    {"prompt": [{"role": "user", "content": f"{letter * times}?"}], "answer": "1234"}
    for letter in "abcdefgh"
    for times in range(1, 5)
]
REWARD = """
def reward(response, answer):
    return sum(character in answer for character in response) / 6
"""
VERL_REWARD = """
def score(data_source, solution_str, ground_truth, extra_info=None):
    return sum(character in ground_truth for character in solution_str) / 6
"""
SCRIPT = r"""#!/bin/bash
set -x
GPUS=${GPUS:-1}
python3 -m verl.trainer.main_ppo \
    algorithm.adv_estimator=grpo \
    data.train_files=prompts.parquet data.val_files=prompts.parquet \
    data.train_batch_size=6 data.max_prompt_length=8 data.max_response_length=6 \
    actor_rollout_ref.model.path=tiny \
    actor_rollout_ref.actor.optim.lr=0.008 \
    actor_rollout_ref.actor.ppo_mini_batch_size=6 \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8 \
    actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=4 \
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 \
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8 \
    reward.custom_reward_function.path=rewards.py reward.custom_reward_function.name=score \
    trainer.logger=console trainer.val_before_train=False \
    trainer.nnodes=1 trainer.n_gpus_per_node=$GPUS trainer.total_epochs=2 "$@"
"""


def write_task(folder):
    """The keys of a workload that learns it."""
    write_model(folder / "tiny")
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), folder / "prompts.parquet")
    (folder / "rewards.py").write_text(REWARD)
    return {
        "algorithm": "grpo",
        "actor": str(folder / "tiny"),
        "prompts_per_step": 6,
        "responses_per_prompt": 4,
        "prompt_tokens": {"mean": 4, "max": 8},
        "response_tokens": {"mean": 5, "max": 6},
        "training": {
            "data": str(folder / "prompts.parquet"),
            "reward_function": f"{folder / 'rewards.py'}:reward",
            "learning_rate": 0.003,
        },
    }


def write_launch(folder):
    """The same task as a user of verl has it, for one GPU, with paths that start from the script."""
    write_model(folder / "tiny")
    rows = [
        {"prompt": row["prompt"], "data_source": "digits", "reward_model": {"ground_truth": row["answer"]}}
        for row in ROWS
    ]
    parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "prompts.parquet")
    (folder / "rewards.py").write_text(VERL_REWARD)
    (folder / "train.sh").write_text(SCRIPT)
    return folder / "train.sh"


def write_model(folder):
    inner = Tokenizer(models.WordLevel({symbol: index for index, symbol in enumerate(SYMBOLS)}, "<pad>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Split(Regex("."), "isolated"), decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", pad_token="<pad>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(SYMBOLS),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,  # vLLM's CPU attention takes no head under 32 wide
        max_position_embeddings=128,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
