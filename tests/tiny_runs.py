"""Tiny models on disk, and plans for them on the nodes of the tests' Ray."""

import json
import string
from random import Random

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForTokenClassification

import hetrl
from hetrl.launcher.training_inputs import character_tokenizer
from hetrl.spec.load import load_workload
from tests.cases import cluster, link

# Neither the vocabulary nor the feed-forward width divides by 4.
SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 50,
    "vocab_size": 37,
}
KINDS = {
    "llama": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "pad_token_id": 30},
    "tied-llama": {"model_type": "llama", "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "tied-qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
    "experts": {
        "model_type": "qwen3_moe",
        "head_dim": 8,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 11,
        "mlp_only_layers": [2],
        "norm_topk_prob": True,
    },
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2},
    "mistral": {"model_type": "mistral", "sliding_window": 9},
    "ministral": {"model_type": "ministral", "head_dim": 8, "sliding_window": 9},
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 3},
}
# vLLM's kernels for CPUs need heads of 32 or more.
KINDS |= {f"wide-{name}": keys | {"head_dim": 32} for name, keys in KINDS.items()}
KINDS["wide-experts"] |= {"moe_intermediate_size": 64}
STOPS = [0, 5, 20]
THREE_REGIONS = cluster(
    *((name, 2, {"region": name}) for name in "abc"), links=[link("a", "b", 10), link("b", "c", 1)]
)
REWARD = (
    "import zlib\n\ndef reward(response, bonus):\n    return zlib.crc32(response.encode()) % 7 / 7 + bonus\n"
)


def save_model(folder, kind, seed=0, scores=False):
    """With every tensor at random, since a norm of ones or a bias of zeros would hide mistakes."""
    special = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": STOPS}
    config = AutoConfig.for_model(**SIZES | special | KINDS[kind] | ({"num_labels": 1} if scores else {}))
    model = (AutoModelForTokenClassification if scores else AutoModelForCausalLM).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        # Under 1, fp32 is twice as fine, and the smallest changes to a norm are a few thousand of its steps.
        parameter.data = 0.7 * ("norm" in name) + 0.15 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    character_tokenizer(SIZES["vocab_size"]).save_pretrained(folder)
    return str(folder)


def save_task(folder):
    """Prompts of very unlike lengths, and a reward that looks random."""
    rng = Random(0)
    texts = ["".join(rng.choices(string.printable[:35], k=n)) for n in (1, 70, 3, 9, 52, 5, 2, 14, 6, 4, 8)]
    (folder / "data.jsonl").write_text(
        "".join(json.dumps({"prompt": t, "bonus": len(t) % 2}) + "\n" for t in texts)
    )
    (folder / "rewards.py").write_text(REWARD)
    return {"data": str(folder / "data.jsonl"), "reward_function": f"{folder / 'rewards.py'}:reward"}


def replica(sequences, stages, **choices):
    """`stages` is as `a:0 a:1=3 | b:0=1`: each stage's GPUs and layers. A lone stage has all four."""
    parts = [stage.partition("=") for stage in stages.split("|")]
    each = [{"gpus": gpus.split(), "layers": int(layers or 4)} for gpus, _, layers in parts]
    return {"sequences": sequences, "stages": each, "micro_batch": 3} | choices


def typed_plan(workload, nodes=THREE_REGIONS, **tasks):
    """Each task that the workload has is laid out as given, or else as `others` is."""
    names = load_workload(workload).models
    chosen = {name: tasks[name] if name in tasks else tasks["others"] for name in names}
    return hetrl.evaluate({"cluster": nodes, "workload": workload, "tasks": chosen})
