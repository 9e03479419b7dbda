import pytest

from hetrl.backends.verl.launch import Batching, Pool, Role
from hetrl.backends.verl.rules import broken_rules
from tests.verl.launches import ONE, launch

TWO = Role(Batching(2), Batching(2))
TOKENS = Role(Batching(tokens=4096), Batching(tokens=4096))
MEGATRON = {"engine": "verl-megatron"}
EXPERTS = MEGATRON | {"actor": "Qwen/Qwen3-30B-A3B"}
SEPARATE = {"mode": "async", "pools": {"rollout": Pool(1, 6)}}

BROKEN = {
    "ulysses": (
        {
            "gpus": (2, 8),
            "role": ONE._replace(sequence=16),
            "others": {"reference": ONE._replace(sequence=16)},
        },
        "ulysses_sequence_parallel_size=16 does not divide the 40 attention heads",
        "allows 1, 2, 4, 8 or 40",
    ),
    "ulysses and key-value heads": (
        {"gpus": (5, 2), "role": TOKENS._replace(sequence=10)},
        "8 key-value heads",
    ),
    "ulysses and GPUs": ({"gpus": (1, 6), "role": ONE._replace(sequence=4)}, "6 GPUs allow 1 or 2"),
    "fsdp_size": ({"role": ONE._replace(shard=3)}, "fsdp_size=3", "use 1, 2, 4 or 8"),
    "tensor under FSDP": ({"role": ONE._replace(tensor=2)}, "model_engine=megatron"),
    "seven GPUs": ({"gpus": (1, 7), "role": TWO}, "mini_batch_size=256", "of 252 or 266 with", "on 4 GPUs"),
    "six GPUs": (
        {"gpus": (1, 6), "role": TOKENS, "prompts_per_step": 512, "updates_per_step": 2},
        "of 252 or 258 with a train_batch_size of 504 or 516",
    ),
    "another pass's needs": ({"gpus": (1, 7), "role": Role(Batching(8), Batching(2))}, "need 224 or 280"),
    "micro-batch": ({"role": Role(Batching(1), Batching(5))}, "per_gpu=5", "micro-batch of 4 or 8"),
    "scoring micro-batch": (
        {"others": {"reference": Role(Batching(64))}},
        "ref.log_prob_micro_batch_size_per_gpu=64",
        "micro-batch of 32",
    ),
    "scoring a mini-batch at a time": (
        SEPARATE | {"role": Role(Batching(32), Batching(1)), "updates_per_step": 2},
        "micro-batch of 16",
    ),
    "batch over all GPUs": ({"role": ONE._replace(sequence=2), "prompts_per_step": 12}, "8 or 16"),
    "updates": ({"updates_per_step": 3}, "use 2 or 4"),
    "token budget": (
        {"role": Role(Batching(tokens=2048), Batching(tokens=2000), sequence=2)},
        "ppo_max_token_len_per_gpu=2000",
        "at least 2048",
    ),
    "two kinds of micro-batch": (
        {"role": Role(Batching(1), Batching(tokens=4096))},
        "log_prob_use_dynamic_bsz",
    ),
    "critic's budgets": (
        {"others": {"critic": TOKENS._replace(scoring=Batching(tokens=8192))}},
        "one token budget",
    ),
    "Megatron's heads": (MEGATRON | {"role": ONE._replace(tensor=3)}, "use 1, 2, 4 or 8"),
    "Megatron's GPUs": (
        MEGATRON | {"role": ONE._replace(tensor=2, layers=(16,) * 3)},
        "2 x 3 x 1",
        "6 or 12 GPUs",
    ),
    "layers": (MEGATRON | {"role": ONE._replace(layers=(20, 20))}, "has 40 layers", "the 48 of"),
    "critic's sizes": (
        MEGATRON | {"role": ONE._replace(tensor=2), "others": {"critic": ONE}},
        "critic.",
        "use 2",
    ),
    "no experts": (MEGATRON | {"role": ONE._replace(expert=2)}, "has no experts"),
    "experts": (EXPERTS | {"role": ONE._replace(expert=6)}, "128 experts"),
    "experts and GPUs": (EXPERTS | {"role": ONE._replace(expert=8, tensor=2)}, "8 x 2 x 1"),
    "rollout and pool": ({"gpus": (3, 2), "rollout": 4, "prompts_per_step": 6}, "the 6 GPUs", "use 1 or 2"),
    "rollout across nodes": ({"gpus": (2, 6), "rollout": 4, "prompts_per_step": 12}, "n_gpus_per_node=6"),
    "rollout's heads": ({"gpus": (2, 8), "rollout": 16}, "40 attention heads"),
    "rollout over its pool": (SEPARATE | {"rollout": 8}, "more than the 6 GPUs", "use 1, 2 or 4"),
    "reward and its pool": (
        {"pools": {"reward": Pool(1, 3)}, "reward_tensor": 2},
        "reward_model.rollout",
        "use 1",
    ),
    "reward beside separate rollout": (SEPARATE | {"reward_tensor": 1}, "enable_resource_pool=True"),
    "separate rollout in sync": (SEPARATE | {"mode": "sync"}, "separate_async"),
}
LEGAL = {
    "Ulysses over the key-value heads": {"gpus": (5, 8), "role": TOKENS._replace(sequence=40)},
    "fsdp_size over the GPUs": {"role": ONE._replace(shard=12)},
    "scoring the whole batch": {"role": Role(Batching(32), Batching(1)), "updates_per_step": 2},
    "a pass that is skipped": {"role": Role(Batching(5), Batching(1)), "old_logprobs": "rollout"},
    "idle rollout GPUs": SEPARATE | {"rollout": 4},
    "rollout over whole nodes": {"gpus": (4, 2), "rollout": 4},
    "experts not split by tensor": EXPERTS | {"role": ONE._replace(expert=8, tensor=2, expert_tensor=1)},
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_rule_is_said_once_with_legal_values(name):
    changes, *phrases = BROKEN[name]
    [sentence] = broken_rules(launch(**changes))
    assert [phrase for phrase in phrases if phrase not in sentence] == []


@pytest.mark.parametrize("name", LEGAL)
def test_what_verl_runs_breaks_no_rule(name):
    assert broken_rules(launch(**LEGAL[name])) == []
