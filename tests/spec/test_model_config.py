import csv
import json
import random
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from hetrl.errors import InputError
from hetrl.spec.model import Model
from hetrl.spec.model_config import model_from_config
from hetrl.spec.model_families import FAMILIES
from hetrl.spec.model_keys import LISTS, SIZES
from hetrl.spec.model_source import load_model

SAMPLES = Path(__file__).parents[3] / "shared" / "samples"
RECENT = SAMPLES.parent / "faults" / "models"

BASE = {
    "num_hidden_layers": 4,
    "hidden_size": 96,
    "num_attention_heads": 8,
    "intermediate_size": 160,
    "vocab_size": 1000,
}
GROUPED = BASE | {"num_key_value_heads": 2}
WIDE_EXPERTS = GROUPED | {"num_local_experts": 8, "num_experts_per_tok": 2}
NARROW = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 12, "qk_rope_head_dim": 4, "v_head_dim": 8}
DEEPSEEK = BASE | NARROW | LATENT | {"first_k_dense_replace": 1, "q_lora_rank": None}
GPT = {"n_layer": 4, "n_embd": 96, "n_head": 8, "vocab_size": 1000}


def build(config: dict[str, Any], **changes: Any) -> Model:
    return model_from_config(config | changes, "tiny")


def refusal(config: dict[str, Any], **changes: Any) -> InputError:
    with pytest.raises(InputError) as caught:
        build(config, **changes)
    return caught.value


# Each count is that of the model which transformers 5.27.1 builds from the same keys.
@pytest.mark.parametrize(
    ("model_type", "config", "parameters"),
    [
        ("llama", GROUPED, 469_344),
        ("llama", GROUPED | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, 375_968),
        ("llama", GROUPED | {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}, 373_440),
        ("qwen2", GROUPED, 469_920),
        ("qwen3", GROUPED, 1_361_248),
        ("gemma", GROUPED, 2_247_264),
        ("gemma2", GROUPED, 2_248_032),
        ("gemma3_text", GROUPED, 2_250_080),
        ("phi", GROUPED, 410_984),
        ("olmo", GROUPED, 468_480),
        ("olmo2", GROUPED, 469_824),
        ("cohere", GROUPED, 372_960),
        ("nemotron", GROUPED, 408_768),
        ("starcoder2", GROUPED, 314_752),
        ("mixtral", WIDE_EXPERTS, 1_762_656),
        ("olmoe", WIDE_EXPERTS, 1_763_136),
        ("gpt_oss", WIDE_EXPERTS, 2_178_848),
        ("llama4_text", WIDE_EXPERTS | {"intermediate_size_mlp": 320, "moe_layers": [1, 3]}, 2_191_200),
        (
            "qwen2_moe",
            GROUPED | NARROW | {"shared_expert_intermediate_size": 40, "decoder_sparse_step": 2},
            513_120,
        ),
        ("qwen3_moe", GROUPED | NARROW | {"mlp_only_layers": [0]}, 499_392),
        ("deepseek_v2", DEEPSEEK, 556_768),
        ("gpt2", GPT | {"n_positions": 64, "n_inner": None}, 549_696),
        ("gptj", GPT, 638_248),
        ("gpt_bigcode", GPT, 576_672),
        ("gpt_neox", BASE, 466_624),
        ("falcon", GPT, 474_816),
        ("opt", GPT | {"ffn_dim": 160, "word_embed_proj_dim": 48}, 528_640),
    ],
)
def test_a_family_is_counted_exactly(model_type: str, config: dict[str, Any], parameters: int) -> None:
    assert build(config, model_type=model_type).parameters == parameters


def test_a_dense_shape() -> None:
    model = build(GROUPED)
    layer = 2 * 96 * 96 + 2 * 96 * 24 + 3 * 96 * 160 + 2 * 96
    assert model.layer_parameters == (layer,) * 4
    assert (model.head_dim, model.ffn_width, model.experts, model.routed_layer_parameters) == (12, 160, 0, 0)
    assert model.active_parameters == model.parameters
    assert model.kv_bytes_per_token == 4 * 2 * 2 * 12 * 2


def test_experts_and_latent_attention() -> None:
    model = build(DEEPSEEK, model_type="deepseek_v2")
    expert = 3 * 96 * 24
    assert model.parameters - model.active_parameters == 3 * 6 * expert
    assert model.routed_layer_parameters == 3 * 8 * expert / 4
    assert model.ffn_width == (160 + 3 * (2 + 2) * 24) / 4
    assert (model.head_dim, model.attention.value_dim, model.attention.cached_values(tp_size=4)) == (
        16,
        8,
        36,
    )


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({"model_type": "mistral"}, [4096] * 4),
        ({"model_type": "mistral", "sliding_window": None}, [None] * 4),
        ({"model_type": "qwen2", "sliding_window": 64, "max_window_layers": 1}, [None] * 4),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, [None] + [4096] * 3),
        ({"model_type": "gemma2"}, [4096, None] * 2),
        ({"sliding_window": 64, "layer_types": ["full_attention", "sliding_attention"] * 2}, [None, 64] * 2),
    ],
)
def test_sliding_windows_are_in_their_order(changes: dict[str, Any], windows: list[int | None]) -> None:
    assert [layer.mixer.window for layer in build(GROUPED, **changes).stack] == windows


def test_a_nested_language_model_takes_no_key_from_the_vision_tower() -> None:
    text = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128}
    model = build({"model_type": "gemma3", "text_config": text, "vision_config": BASE})
    assert (model.heads, model.kv_heads, model.head_dim, model.vocab, model.tied) == (
        8,
        4,
        256,
        262_208,
        True,
    )


def test_the_outer_config_decides_on_tying() -> None:
    text = GROUPED | {"model_type": "qwen3_vl_text", "tie_word_embeddings": True}
    assert build({"text_config": text}).tied
    assert not build({"text_config": text}, tie_word_embeddings=False).tied


def test_quoted_values_give_the_same_model() -> None:
    typed = build(BASE, hidden_size=" 96 ", vocab_size="1e3", num_hidden_layers=4.0, mlp_bias="False")
    assert typed == build(BASE)


def test_an_unknown_family_passes_only_if_nothing_sets_it_apart_from_llama() -> None:
    config = BASE | {"model_type": "newcomer", "hidden_act": "silu", "tie_word_embeddings": False}
    assert build(config, rope_theta=1e4) == build(BASE)
    assert "kv_sharing" in refusal(config, kv_sharing=2).problem
    assert "gated" in refusal(config, hidden_act="relu2").problem
    assert "tie_word_embeddings" in refusal(config, tie_word_embeddings=None).problem


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"layer_types": ["linear_attention", "full_attention"] * 2}, "linear attention"),
        ({"model_type": "olmo_hybrid", "linear_num_key_heads": 16}, "linear attention"),
        ({"model_type": "minimax_m1"}, "linear attention"),
        ({"model_type": "kimi_linear", "attn_res_block_size": 12}, "attention-residual"),
        ({"model_type": "llama", "per_layer_config": {"1": {"head_dim": 8}}}, "differently shaped"),
        ({"model_type": "qwen3_5", "layer_types": ["linear_attention"] * 4}, "no attention layer"),
        ({"model_type": "jamba", "mamba_d_state": 16}, "Mamba"),
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"model_type": "deberta-v2"}, "encoder-only"),
        ({"model_type": "deepseek_v3", "index_topk": 2048}, "sparse"),
        ({"cross_attention_layers": [1]}, "cross-attention"),
    ],
)
def test_a_layer_that_we_cannot_cost_is_named(changes: dict[str, Any], named: str) -> None:
    assert named in refusal(BASE, **changes).problem


@pytest.mark.parametrize("key", BASE)
@pytest.mark.parametrize("value", [None, 0, -8, 2.5, float("nan"), float("inf"), True, "many", [8], 2**40])
def test_a_bad_size_is_refused_under_its_key(key: str, value: object) -> None:
    assert refusal(BASE | {key: value}).field == key


@pytest.mark.parametrize(
    ("config", "field", "words"),
    [
        (BASE | {"num_hidden_layers": 1025}, "num_hidden_layers", "1 to 1,024, not 1025"),
        (BASE | {"vocab_size": 10**5000}, "vocab_size", "whole number"),
        (BASE | {"num_key_value_heads": 3}, "num_key_value_heads", "must divide"),
        (BASE | {"num_attention_heads": 7}, "num_attention_heads", "head_dim"),
        (BASE | {"tie_word_embeddings": "maybe"}, "tie_word_embeddings", "true or false"),
        (BASE | {"layer_types": ["full_attention"]}, "layer_types", "has 4"),
        (BASE | {"kv_heads": 2}, "kv_heads", "unknown key"),
        (
            BASE | {"model_type": "llama", "num_key_value_head": 2},
            "num_key_value_head",
            "num_key_value_heads?",
        ),
        (BASE | {"model_type": "mixtral"}, "num_experts", "missing"),
        (BASE | NARROW | {"num_experts_per_tok": 9}, "num_experts_per_tok", "at most the 8"),
        (BASE | NARROW | {"mlp_only_layers": ["first"]}, "mlp_only_layers", "layer numbers"),
        (GPT | {"model_type": "gpt2", "n_embd": 0}, "n_embd", "not 0"),
        ({"text_config": BASE | {"hidden_size": -1}}, "text_config.hidden_size", "not -1"),
        ({"text_config": "llama"}, "text_config", "mapping"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_names_its_key(config: dict[str, Any], field: str, words: str) -> None:
    error = refusal(config)
    assert error.field == field
    assert words in error.problem


def test_a_damaged_config_gives_a_sound_model_or_an_input_error() -> None:
    rng = random.Random(0)
    configs: list[dict[str, Any]] = [GROUPED, DEEPSEEK, WIDE_EXPERTS]
    keys: list[Any] = [*SIZES, *LISTS, "model_type", "text_config", "id2label", "multi_query", 7]
    values: list[Any] = [None, 0, 1, 2, 8, -1, 1e300, "x", "", True, [], [[]], [0], {}, {1: 2}, b"8", BASE]
    built = 0
    for _ in range(2000):
        config = rng.choice(configs) | {"model_type": rng.choice(list(FAMILIES))}
        try:
            model = build(config | {key: rng.choice(values) for key in rng.sample(keys, 2)})
        except InputError:
            continue
        built += 1
        assert 0 < model.active_parameters <= model.parameters
        assert model.kv_bytes_per_token > 0
        assert model.layers == len(model.layer_parameters)
    assert built > 200


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the shared folder is absent")
def test_real_configs_match_their_index() -> None:
    with (SAMPLES / "INDEX.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["kind"] == "hf_config"]
    assert rows
    for row in rows:
        config = json.loads((SAMPLES / row["file"]).read_bytes())
        model = build(config)
        assert model.parameters == int(row["params"])
        assert model.parameters - model.encoder_parameters == int(row["text_params"])
        assert model.active_parameters - model.encoder_parameters == int(row["active_params"])
        assert model.kv_bytes_per_token == int(row["kv_bytes_per_token_bf16"])
        for figure in ("layers", "hidden", "heads", "kv_heads", "head_dim", "vocab", "tied"):
            assert str(getattr(model, figure)) == row[figure]


# As AlexsJones/llmfit and keras-hub list them. DeepSeek's is that of V3, to which it adds only indexers.
@pytest.mark.skipif(not RECENT.is_dir(), reason="the shared folder is absent")
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("DeepSeek-V3.2", 671e9),
        ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 31_577_937_344),
        ("Qwen3-VL-8B-Instruct", 8_767_123_696),
        ("Qwen3.5-35B-A3B", 35_107_181_936),
        ("gemma-4-26B-A4B", 26e9),
    ],
)
def test_recent_configs_give_their_published_counts(name: str, parameters: float) -> None:
    model = build(json.loads((RECENT / f"{name}.json").read_bytes()))
    assert model.parameters == pytest.approx(parameters, rel=0.01)
    assert model == replace(load_model(name), name=model.name)
