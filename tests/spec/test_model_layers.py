"""Hybrid, sparse and multimodal models: their counts against transformers, their caches and their errors."""

import copy
import json
import math
import random
from typing import Any

import pytest
import torch
import transformers

from hetrl.errors import InputError
from hetrl.spec.layers import Attention, Recurrence
from hetrl.spec.model import Model
from hetrl.spec.model_keys import FAMILY_LISTS, FAMILY_SIZES, LISTS, SIZES
from hetrl.spec.model_source import load_model, resolve_model

Config = dict[str, Any]

BASE = {
    "num_hidden_layers": 6,
    "hidden_size": 96,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_size": 160,
    "vocab_size": 1000,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
EXPERTS = ROUTED | {"num_experts": 8}
DEEPSEEK_EXPERTS = ROUTED | {"n_routed_experts": 8, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 12, "qk_rope_head_dim": 4, "v_head_dim": 8}
INDEXER = {"q_lora_rank": 40, "index_n_heads": 3, "index_head_dim": 20, "index_topk": 16}
SPARSE = BASE | DEEPSEEK_EXPERTS | LATENT | INDEXER | {"num_key_value_heads": 8}
DELTA_NET = BASE | {
    "full_attention_interval": 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
}
NEMOTRON = (
    BASE
    | DEEPSEEK_EXPERTS
    | {"model_type": "nemotron_h", "hybrid_override_pattern": "ME*-ME", "n_groups": 2, "ssm_state_size": 10}
    | {"mamba_num_heads": 8, "mamba_head_dim": 14, "moe_shared_expert_intermediate_size": 40}
)
GRANITE = (
    BASE
    | {"model_type": "granitemoehybrid", "layer_types": ["mamba", "mamba", "attention"] * 2}
    | {"mamba_n_heads": 8, "mamba_d_state": 10, "shared_intermediate_size": 40}
)
GEMMA4 = BASE | {"model_type": "gemma4_text", "head_dim": 12, "global_head_dim": 20, "sliding_window": 8}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 3, "hidden_size_per_layer_input": 0}
QWEN_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 56, "num_heads": 4, "out_hidden_size": 96}
TOWER = {"num_hidden_layers": 3, "hidden_size": 32, "intermediate_size": 56, "num_attention_heads": 4}


def multimodal(model_type: str, text: Config, vision: Config, **outer: Any) -> Config:
    return {"model_type": model_type, "text_config": text, "vision_config": vision} | outer


CONFIGS: dict[str, Config] = {
    "qwen3_next": DELTA_NET | EXPERTS | {"model_type": "qwen3_next", "mlp_only_layers": [1]},
    "qwen3_5": multimodal("qwen3_5", DELTA_NET | {"attention_bias": True}, QWEN_TOWER),
    "qwen3_5_moe": multimodal("qwen3_5_moe", DELTA_NET | EXPERTS, QWEN_TOWER),
    "kimi_linear": BASE
    | EXPERTS
    | LATENT
    | {"model_type": "kimi_linear", "num_key_value_heads": 8}
    | {
        "linear_attn_config": {
            "kda_layers": [1, 2, 4, 5],
            "full_attn_layers": [3, 6],
            "num_heads": 4,
            "head_dim": 10,
            "short_conv_kernel_size": 3,
        }
    },
    "nemotron": NEMOTRON,
    "nemotron latent": NEMOTRON | {"moe_latent_size": 16, "use_bias": True, "use_conv_bias": False},
    "granite": GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "granite dense": GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "deepseek_v32": SPARSE | {"model_type": "deepseek_v32"},
    "glm5": SPARSE | {"model_type": "glm_moe_dsa", "index_topk_freq": 3},
    "glm5 pattern": SPARSE | {"model_type": "glm_moe_dsa", "index_topk_pattern": "FSSFSS"},
    "deepseek_v4": {key: value for key, value in BASE.items() if key != "intermediate_size"}
    | DEEPSEEK_EXPERTS
    | INDEXER
    | {"model_type": "deepseek_v4", "compress_ratios": [0, 128, 4, 128, 4, 4, 0], "num_key_value_heads": 1}
    | {"head_dim": 32, "qk_rope_head_dim": 4, "o_groups": 2, "o_lora_rank": 10, "sliding_window": 8},
    "gemma4 experts": multimodal(
        "gemma4",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 24}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        TOWER | {"num_key_value_heads": 2, "head_dim": 12},
    ),
    "gemma4 shared": GEMMA4
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": 500},
    "gemma4_unified": GEMMA4 | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True},
    "glm4_moe": BASE | DEEPSEEK_EXPERTS | {"model_type": "glm4_moe", "use_qk_norm": True},
    "hy_v3": BASE | EXPERTS | {"model_type": "hy_v3"},
    "qwen2_vl": BASE | {"model_type": "qwen2_vl", "vision_config": {"depth": 2, "hidden_size": 96}},
    "qwen2_5_vl": multimodal("qwen2_5_vl", BASE, QWEN_TOWER),
    "qwen3_vl": multimodal("qwen3_vl", BASE, QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}),
    "glm4v": multimodal("glm4v", BASE | {"head_dim": 12}, QWEN_TOWER),
    "glm4v_moe": multimodal("glm4v_moe", BASE | DEEPSEEK_EXPERTS, QWEN_TOWER | {"attention_bias": True}),
    "gemma3": multimodal("gemma3", BASE, TOWER | {"vision_use_head": False}, mm_tokens_per_image=49),
    "kimi_k25": multimodal(
        "kimi_k25",
        BASE | DEEPSEEK_EXPERTS | LATENT | {"model_type": "deepseek_v3", "num_key_value_heads": 8},
        TOWER,
        projection_hidden_size=32,
        tie_word_embeddings=False,
    ),
    "mistral3": multimodal(
        "mistral3",
        BASE | {"model_type": "mistral"},
        TOWER | {"model_type": "pixtral", "patch_size": 14},
        tie_word_embeddings=False,
    ),
}


def stored(config: Config) -> Model:
    """The model, once its config has been through a plan's file."""
    return load_model(json.loads(json.dumps(resolve_model(config, folder=None), allow_nan=False)))


@pytest.mark.parametrize("name", CONFIGS)
def test_the_count_is_that_of_transformers(name: str) -> None:
    config = transformers.AutoConfig.for_model(**copy.deepcopy(CONFIGS[name]))
    sees = "vision_config" in CONFIGS[name]
    with torch.device("meta"):
        auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        built = auto.from_config(config)
    # Checkpoints count a router's bias, which transformers keeps as a buffer.
    biases = [buffer for key, buffer in built.named_buffers() if key.endswith("e_score_correction_bias")]
    if name == "deepseek_v4":  # only some of its routers have one, and HetRL counts none
        biases = []
    model = stored(CONFIGS[name])
    assert model.parameters == sum(tensor.numel() for tensor in (*built.parameters(), *biases))
    assert stored(json.loads(config.to_json_string())) == model  # a saved model has other keys


def test_delta_net_keeps_a_state_in_place_of_a_cache() -> None:
    model = load_model("Qwen3.5-27B")
    assert [type(layer.mixer) for layer in model.stack[:4]] == [Recurrence] * 3 + [Attention]
    assert model.state_bytes_per_sequence == 48 * (48 * 128 * 128 * 4 + 3 * 80 * 128 * 2)
    assert model.kv_bytes_per_token == 16 * 2 * 4 * 256 * 2
    delta_net = model.stack[0].mixer
    assert delta_net.flops(10) == delta_net.flops(1e6) == 6 * 48 * 128 * 128
    assert delta_net.read_values(1e6, 1) == 0


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("Qwen3.5-27B", [1, 2, 4, 8]),  # its attention alone would allow 12 and 24
        ("Qwen3.5-397B-A17B", [1, 2, 4, 8, 16]),
        ("Nemotron-3-Nano-30B-A3B", [1, 2, 4, 8]),
    ],
)
def test_recurrent_layers_limit_tensor_parallelism(name: str, sizes: list[int]) -> None:
    assert list(filter(load_model(name).splits_over, range(65))) == sizes


def test_nemotron_layers_have_one_part() -> None:
    stack = load_model(CONFIGS["nemotron latent"]).stack
    assert [bool(layer.mixer) for layer in stack] == [True, False] * 3
    assert [bool(layer.feed_forward) for layer in stack] == [False, True] * 3
    assert [layer.feed_forward.expert_input for layer in stack[1::2]] == [16, 0, 16]
    assert stack[0].mixer.state_bytes == 8 * 14 * 10 * 4 + 3 * (8 * 14 + 2 * 2 * 10) * 2


def test_only_the_indexer_of_sparse_attention_grows_with_the_context() -> None:
    indexed, _, sharing, *_ = (layer.mixer for layer in load_model(CONFIGS["glm5"]).stack)
    assert (indexed.cached_values(4), sharing.cached_values(4)) == (36 + 20, 36)
    assert indexed.read_values(1000, 4) == 16 * 36 + 1000 * 20
    assert sharing.flops(1000) == sharing.flops(16) == 2 * 8 * (16 + 8) * 16
    assert indexed.flops(1000) == sharing.flops(1000) + 2 * 3 * 20 * 1000


def test_compressed_attention_keeps_a_window_and_its_entries() -> None:
    model = load_model(CONFIGS["deepseek_v4"])
    mixers = [layer.mixer for layer in model.stack[:3]]
    kept = [mixer.kept_tokens(1280) * mixer.cached_values() for mixer in mixers]
    assert kept == pytest.approx([8 * 32, (8 + 10) * 32, 8 * 32 + 320 * (32 + 20)])
    assert [mixer.read_values(1280, 2) for mixer in mixers] == [8 * 32, 18 * 32, (8 + 16) * 32 + 320 * 20]
    assert model.unmodelled == ("the residual streams of hyper-connections",)


def test_a_layer_that_shares_a_cache_reads_it_and_adds_nothing_to_it() -> None:
    model = load_model(CONFIGS["gemma4 shared"])
    assert [layer.mixer.cached_values() for layer in model.stack] == [48, 80, 48, 80, 0, 0]
    assert [layer.mixer.read_values(100, 1) for layer in model.stack] == [8 * 48, 100 * 80] * 3


def test_an_encoder_works_on_every_patch_of_a_token() -> None:
    layer = 4 * 1152**2 + 2 * 1152 * 4304
    by_patch = 27 * (2 * layer + 4 * 1152 * 4096)
    assert load_model("gemma-3-4b").encoder.flops == pytest.approx(16 * by_patch, rel=0.01)


@pytest.mark.parametrize(
    ("towers", "parameters", "unmodelled"),
    [
        ({"vision_config": None}, 0, ()),
        ({"vision_config": TOWER}, 3 * (4 * 32**2 + 2 * 32 * 56) + 32 * 96, ("the vision encoder",)),
        ({"vision_config": {"depth": [2, 2], "hidden_size": 32}}, 0, ("the vision encoder",)),
        ({"audio_config": {"encoder_layers": 2, "d_model": 96}}, 25 * 96**2, ("the audio encoder",)),
        ({"image_token_index": 5}, 0, ("the vision encoder",)),
    ],
)
def test_an_unknown_tower_is_named(towers: Config, parameters: int, unmodelled: tuple[str, ...]) -> None:
    model = stored({"model_type": "newcomer", "text_config": BASE | {"model_type": "llama"}} | towers)
    assert model.encoder_parameters == pytest.approx(parameters, rel=0.05)
    assert model.unmodelled == unmodelled


def test_a_config_that_was_stored_without_its_tower_opens_and_says_so() -> None:
    model = load_model({"model_type": "qwen2_5_vl", "text_config": BASE})
    assert (model.encoder, model.unmodelled) == (None, ("the vision encoder",))


@pytest.mark.parametrize(
    ("name", "changes", "field", "words"),
    [
        ("qwen3_next", {"linear_num_key_heads": 3}, "linear_num_key_heads", "must divide"),
        ("qwen3_next", {"linear_conv_kernel_dim": 0}, "linear_conv_kernel_dim", "not 0"),
        ("glm5", {"indexer_types": ["full"] * 5 + [[]]}, "indexer_types", "full or shared"),
        ("glm5", {"index_topk_pattern": "FS"}, "index_topk_pattern", "has 6"),
        ("nemotron", {"hybrid_override_pattern": "M*"}, "hybrid_override_pattern", "has 6"),
        ("nemotron", {"hybrid_override_pattern": "M*X"}, "hybrid_override_pattern", "M, *, - or E"),
        ("nemotron", {"n_groups": 3}, "n_groups", "must divide"),
        ("granite", {"layer_types": None}, "layer_types", "missing"),
        ("deepseek_v4", {"compress_ratios": [0, 4, 8] * 2}, "compress_ratios", "0, 4 or 128"),
        ("gemma4 shared", {"num_kv_shared_layers": 6}, "num_kv_shared_layers", "less than"),
        (
            "gemma4 shared",
            {"per_layer_config": {"1": {"skip": True}}},
            "per_layer_config.1.skip",
            "reads only",
        ),
        (
            "gemma4 shared",
            {"global_head_dims": 8, "global_head_dim": ...},
            "global_head_dims",
            "did you mean",
        ),
        ("qwen3_vl", {"vision_config": {"depth": -1}}, "vision_config.depth", "not -1"),
        ("qwen3_vl", {"vision_config": "vit"}, "vision_config", "mapping"),
    ],
)
def test_a_mistake_names_its_key(name: str, changes: Config, field: str, words: str) -> None:
    with pytest.raises(InputError) as caught:
        load_model({key: value for key, value in (CONFIGS[name] | changes).items() if value is not ...})
    assert caught.value.field == field
    assert words in caught.value.problem


def test_a_damaged_config_gives_a_sound_model_or_an_input_error() -> None:
    rng = random.Random(0)
    keys: list[Any] = [*SIZES, *FAMILY_SIZES, *LISTS, *FAMILY_LISTS, "patch_size", "image_size", 7]
    keys += ["per_layer_config", "linear_attn_config", "compress_rates", "audio_config"]
    values: list[Any] = [
        None,
        0,
        1,
        2,
        8,
        1024,
        -1,
        1e300,
        "x",
        "",
        True,
        [],
        [[]] * 6,
        [0],
        {},
        {1: 2},
        BASE,
    ]
    built = 0
    for _ in range(2000):
        config = copy.deepcopy(rng.choice(list(CONFIGS.values())))
        part = rng.choice([config, *(inner for inner in config.values() if isinstance(inner, dict))])
        part |= {rng.choice(among): rng.choice(values) for among in (keys, list(part))}
        try:
            model = load_model(config)
        except InputError:
            continue
        built += 1
        assert stored(config) == model
        assert 0 < model.active_parameters <= model.parameters
        assert model.kv_bytes_per_token > 0
        assert 0 < model.mixer_mean(lambda own: own.flops(100) * own.read_values(100, 1)) < math.inf
    assert built > 200
