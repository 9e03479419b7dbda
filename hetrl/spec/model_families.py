"""How each `model_type` builds its layers, and the defaults of its config keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from hetrl.spec.model_keys import ConfigKeys

Switch = bool | str  # fixed for the family, or the name of the key that decides
MixerKind = Literal["attention", "delta_net", "kimi_delta", "mamba", "sparse", "compressed", "gemma4"]


@dataclass(frozen=True)
class ModelFamily:
    """A family's departures from Llama."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()  # sizes without which the model would pass for a simpler one
    mixer: MixerKind = "attention"  # what it has beside plain attention, or in its place
    one_part_layers: bool = False  # a layer has a mixer or a feed-forward block, not both
    dense_beside_experts: bool = False  # experts are added to a layer's dense block, and do not replace it
    dense_width: str = "intermediate_size"  # the key that gives it
    gated: bool = True
    output_gate: bool = False  # of attention
    qkv_bias: Switch = "attention_bias"
    output_bias: Switch = "attention_bias"
    ffn_bias: Switch = "mlp_bias"
    norms: int = 2  # in each layer
    norm_vectors: int = 1  # a scale; 2 with a bias as well
    qk_norm: Literal["none", "shared", "per_head"] = "none"
    has_qk_norm: Switch = True
    sinks: bool = False  # a learned logit for each head
    router_bias: bool = False
    shared_expert_gate: bool = False
    head_bias: bool = False
    position_offset: int | None = None  # spare rows of the learned position table; None without a table
    ffn_ratio: int | None = None  # of the feed-forward width to the hidden size, where a config may omit it

    def but(self, defaults: Mapping[str, Any] | None = None, **changes: Any) -> "ModelFamily":
        return replace(self, defaults={**self.defaults, **(defaults or {})}, **changes)


def is_on(switch: Switch, keys: ConfigKeys) -> bool:
    return keys.flag(switch) if isinstance(switch, str) else switch


def _biases(switch: Switch) -> dict[str, Any]:
    return {"qkv_bias": switch, "output_bias": switch, "ffn_bias": switch}


_TIED = {"tie_word_embeddings": True}
_EXPERTS = ("num_experts",)
_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}

LLAMA = ModelFamily()
_MISTRAL = ModelFamily({"num_key_value_heads": 8})
_QWEN2 = ModelFamily(_QWEN_WINDOW, qkv_bias=True, output_bias=False)
_QWEN3 = ModelFamily(_QWEN_WINDOW | {"head_dim": 128}, qk_norm="shared")
_QWEN3_MOE = ModelFamily(
    {"use_sliding_window": False, "num_key_value_heads": 4},
    needs=(*_EXPERTS, "moe_intermediate_size"),
    qk_norm="shared",
)
_DELTA_NET = {
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
_QWEN3_5 = ModelFamily(
    _DELTA_NET | {"head_dim": 256, "num_key_value_heads": 4},
    mixer="delta_net",
    output_gate=True,
    qk_norm="shared",
)
_QWEN3_NEXT = _QWEN3_5.but(
    {"num_key_value_heads": 2, "shared_expert_intermediate_size": 512},
    needs=(*_EXPERTS, "moe_intermediate_size"),
    shared_expert_gate=True,
)
_GEMMA = ModelFamily(_TIED | {"head_dim": 256})
_GEMMA2 = _GEMMA.but({"num_key_value_heads": 4, "sliding_window": 4096, "sliding_window_pattern": 2}, norms=4)
_GEMMA3 = _GEMMA2.but(
    {"num_attention_heads": 8, "vocab_size": 262_208, "sliding_window_pattern": 6}, qk_norm="shared"
)
_GEMMA4 = _GEMMA3.but(
    {"vocab_size": 262_144, "global_head_dim": 512},
    mixer="gemma4",
    dense_beside_experts=True,
    router_bias=True,  # a scale for each expert, which counts the same
)
_DEEPSEEK_V2 = ModelFamily({"q_lora_rank": 1536, "n_shared_experts": 2}, needs=(*_EXPERTS, "kv_lora_rank"))
_DEEPSEEK_V3 = _DEEPSEEK_V2.but({"n_shared_experts": 1, "first_k_dense_replace": 3}, router_bias=True)
_INDEXER = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
_DEEPSEEK_V32 = _DEEPSEEK_V3.but(_INDEXER | {"index_skip_topk_offset": 2}, mixer="sparse")
_GLM = ModelFamily({"attention_bias": True, "head_dim": 128, "num_key_value_heads": 2}, output_bias=False)
_GLM4_MOE = ModelFamily(
    {"n_shared_experts": 1, "first_k_dense_replace": 1},
    needs=_EXPERTS,
    output_bias=False,
    qk_norm="shared",
    has_qk_norm="use_qk_norm",
    router_bias=True,
)
_MAMBA = {"conv_kernel": 4, "use_conv_bias": True, "mamba_conv_bias": True}
_OLMO2 = ModelFamily(qk_norm="per_head")
_COHERE = ModelFamily(_TIED, norms=1)
_GPT = ModelFamily(_TIED, gated=False, norm_vectors=2, ffn_ratio=4, **_biases(True))
_UNTIED_GPT = _GPT.but({"tie_word_embeddings": False})

FAMILIES: dict[str, ModelFamily] = {
    "llama": LLAMA,
    "llama4_text": ModelFamily(
        {"head_dim": 128, "n_shared_experts": 1, "sliding_window": 8192, "sliding_window_pattern": 4},
        needs=(*_EXPERTS, "intermediate_size_mlp"),
    ),
    "mistral": _MISTRAL.but({"sliding_window": 4096}),
    "ministral": _MISTRAL.but({"sliding_window": 4096}),
    "ministral3": _MISTRAL.but({"head_dim": 128}),
    "mixtral": _MISTRAL.but(needs=_EXPERTS),
    "qwen2": _QWEN2,
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen2_moe": _QWEN2.but({"qkv_bias": True}, needs=_EXPERTS, qkv_bias="qkv_bias", shared_expert_gate=True),
    "qwen3": _QWEN3,
    "qwen3_vl": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_vl_moe": _QWEN3_MOE,
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_NEXT,
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA3,
    "gemma4": _GEMMA4.but(
        {"sliding_window": 512, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262_144}
    ),
    "gemma4_unified": _GEMMA4.but({"sliding_window": 1024}),
    "deepseek": ModelFamily(needs=_EXPERTS),
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V32,
    "deepseek_v4": ModelFamily(
        _INDEXER
        | {"index_topk": 512, "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024}
        | {"sliding_window": 128, "n_shared_experts": 1, "hc_mult": 4},
        needs=_EXPERTS,
        mixer="compressed",
    ),
    "kimi_k2": _DEEPSEEK_V3,
    "kimi_k25": _DEEPSEEK_V3,
    "kimi_linear": _DEEPSEEK_V3.but(
        {"q_lora_rank": None, "first_k_dense_replace": 1}
        | {"linear_num_heads": 32, "linear_head_dim": 128, "linear_conv_kernel_dim": 4},
        mixer="kimi_delta",
    ),
    "gpt_oss": ModelFamily(
        {"attention_bias": True, "head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2},
        needs=_EXPERTS,
        ffn_bias=True,
        sinks=True,
        router_bias=True,
    ),
    "phi": _UNTIED_GPT.but(norms=1, head_bias=True),
    "phi3": LLAMA,
    "phimoe": _MISTRAL.but(needs=_EXPERTS, norm_vectors=2),
    "glm": _GLM,
    "glm4": _GLM.but(norms=4),
    "glm4v": _GLM.but(norms=4),
    "glm4_moe": _GLM4_MOE,
    "glm4v_moe": _GLM4_MOE.but({"attention_bias": True}),
    "glm_moe_dsa": _DEEPSEEK_V32.but({"q_lora_rank": 2048, "index_n_heads": 32}),
    "glm4_moe_lite": _DEEPSEEK_V3.but({"q_lora_rank": 768, "first_k_dense_replace": 1}),
    "chatglm": ModelFamily(
        qkv_bias="add_qkv_bias", output_bias="add_bias_linear", ffn_bias="add_bias_linear"
    ),
    "olmo": ModelFamily(norm_vectors=0),
    "olmo2": _OLMO2,
    "olmo3": _OLMO2.but({"sliding_window": 4096, "sliding_window_pattern": 4}),
    "olmoe": _OLMO2.but(needs=_EXPERTS),
    "smollm3": ModelFamily(_TIED | {"use_sliding_window": False, "num_key_value_heads": 4}),
    "granite": LLAMA,
    "granitemoe": ModelFamily(needs=_EXPERTS),
    "granitemoehybrid": ModelFamily(
        _MAMBA | {"mamba_num_heads": 128, "mamba_expand": 2, "n_groups": 1, "ssm_state_size": 256},
        needs=("shared_expert_intermediate_size",),
        mixer="mamba",
        dense_width="shared_expert_intermediate_size",
    ),
    "hy_v3": ModelFamily(
        {"head_dim": 128, "n_shared_experts": 1, "first_k_dense_replace": 1},
        needs=(*_EXPERTS, "moe_intermediate_size"),
        qk_norm="shared",
        router_bias=True,
    ),
    "cohere": _COHERE,
    "cohere2": _COHERE.but({"sliding_window": 4096, "sliding_window_pattern": 4}),
    "ernie4_5": ModelFamily(_TIED | {"head_dim": 128, "num_key_value_heads": 2}, **_biases("use_bias")),
    "exaone": LLAMA,
    "exaone4": ModelFamily({"sliding_window": 4096, "sliding_window_pattern": 4}, qk_norm="shared"),
    "internlm2": LLAMA,
    "internlm3": ModelFamily({"head_dim": 128}, qkv_bias="qkv_bias"),
    "mimo": _QWEN2,
    "minimax_m2": ModelFamily({"head_dim": 128}, needs=_EXPERTS, qk_norm="per_head", router_bias=True),
    "seed_oss": ModelFamily({"attention_bias": True, "head_dim": 128}, output_bias="attention_out_bias"),
    "stablelm": ModelFamily(qkv_bias="use_qkv_bias", norm_vectors=2),
    "nemotron": ModelFamily(gated=False, norm_vectors=2),
    "nemotron_h": ModelFamily(
        _MAMBA
        | {"mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128}
        | {"mamba_ssm_cache_dtype": "float32", "head_dim": 128, "num_key_value_heads": 8},
        mixer="mamba",
        one_part_layers=True,
        gated=False,
        norms=1,
        router_bias=True,
    ),
    "arcee": ModelFamily(gated=False),
    "apertus": ModelFamily(gated=False, qk_norm="shared"),
    "gpt2": _GPT.but({"max_position_embeddings": 1024}, position_offset=0),
    "gpt_bigcode": _GPT.but({"max_position_embeddings": 1024, "multi_query": True}, position_offset=0),
    "gpt_neo": _GPT.but({"max_position_embeddings": 2048}, qkv_bias=False, position_offset=0),
    "gpt_neox": _UNTIED_GPT.but(
        {"attention_bias": True}, qkv_bias="attention_bias", output_bias="attention_bias"
    ),
    "gptj": _UNTIED_GPT.but(qkv_bias=False, output_bias=False, norms=1, head_bias=True),
    "opt": _GPT.but(
        {"max_position_embeddings": 2048, "enable_bias": True}, position_offset=2, **_biases("enable_bias")
    ),
    "bloom": _GPT,
    "falcon": _GPT.but({"multi_query": True}, norms=1, **_biases("bias")),
    "mpt": _GPT.but(norm_vectors=1, **_biases(False)),
    "starcoder2": _GPT.but({"use_bias": True, "num_key_value_heads": 2}, **_biases("use_bias")),
}


def find_family(model_type: str) -> ModelFamily | None:
    """Look a family up, with or without the `_text` suffix that multimodal configs use."""
    base = model_type.removesuffix("_text")
    return FAMILIES.get(base) or FAMILIES.get(f"{base}_text")
