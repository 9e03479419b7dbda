"""Turns a Hugging Face config into a `Model`. A config that would be miscounted is refused."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hetrl.errors import InputError
from hetrl.spec.layers import Attention, FeedForward, Layer
from hetrl.spec.model import Model
from hetrl.spec.model_families import FAMILIES, LLAMA, ModelFamily, find_family, is_on
from hetrl.spec.model_keys import LISTS, SIZES, ConfigKeys, as_whole, shown

_WINDOWED = ("sliding_attention", "chunked_attention", "local")
ATTENTION_TYPES = ("full_attention", "attention", "global", *_WINDOWED)

_NESTS = ("text_config", "llm_config", "language_config")
_SCORING_HEADS = ("SequenceClassification", "TokenClassification", "RewardModel")
_TIED = "tie_word_embeddings"
_MOST_KEYS = 512
_LONGEST_KEY = 100

_REMEDY = "give the keys of a decoder-only transformer of about its size instead"

# Layers that we cannot cost, by the names of the keys and model types that give them away.
_UNSUPPORTED = {
    "linear attention": r"linear_(attn|attention|key|value|num|conv).*|attn_type_list|rwkv.*|xlstm",
    "Mamba (state-space)": r".*mamba.*|ssm_.*|state_size|hybrid_override_pattern",
    "recurrent": r"lru_width|recurrent_gemma",
    "convolution": r"conv_L_cache",
    "sparse (indexed) attention": r"index_(topk|n_heads|head_dim)",
    "cross-attention": r"cross_attention_layers|add_cross_attention",
    "encoder-decoder": r"is_encoder_decoder|(num_)?(en|de)coder_layers|(m|long|um)?t5",
    "encoder-only": r".*bert(a|a-.*)?|electra|mpnet",
    "per-layer embedding": r"hidden_size_per_layer_input",
    "differently shaped": r"block_configs",
}
_FLAGS = ("tie_word_embeddings", "attention_bias", "mlp_bias", "use_sliding_window")
_READ = frozenset(
    (*SIZES, *(name for _, *names in SIZES.values() for name in names), *LISTS, *_FLAGS, "model_type")
)
# Keys that change neither a count of parameters nor the cache.
_HARMLESS = re.compile(
    r"_.*|.*(_id|_ids|_eps|_epsilon|dropout|dropout_prob|pdrop|dtype|_version|_coef|_multiplier|softcapping)"
    r"|(rope|rotary|partial_rotary|initializer|output|quantization|router|tokenizer|unsloth)(_.*)?"
    r"|name|auto_map|use_cache|cache_implementation|pretraining_tp|hidden_act|hidden_activation|return_dict"
    r"|id2label|label2id|problem_type|chunk_size_feed_forward|is_encoder_decoder|gradient_checkpointing"
    r"|original_max_position_embeddings|max_sequence_length|model_max_length|norm_topk_prob"
)


def read_attention(keys: ConfigKeys, family: ModelFamily) -> Attention:
    return _latent_attention(keys) if keys.has("kv_lora_rank") else _grouped_attention(keys, family)


def _grouped_attention(keys: ConfigKeys, family: ModelFamily) -> Attention:
    hidden, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    kv_heads, head_dim = _kv_heads(keys, heads), _head_dim(keys, hidden, heads)
    query, key = heads * head_dim, kv_heads * head_dim
    parameters = 2 * hidden * (query + key)
    parameters += is_on(family.qkv_bias, keys) * (query + 2 * key) + is_on(family.output_bias, keys) * hidden
    parameters += {"none": 0, "shared": 2 * head_dim, "per_head": query + key}[family.qk_norm]
    parameters += family.sinks * heads
    return Attention(
        parameters=parameters,
        adapted=4 * hidden + 2 * (query + key),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        value_dim=head_dim,
        qk_norm=family.qk_norm != "none",
    )


def _kv_heads(keys: ConfigKeys, heads: int) -> int:
    # Falcon's later models keep multi_query set, and override it with the other flag.
    if keys.flag("multi_query") and not keys.flag("new_decoder_architecture"):
        return 1
    kv_heads = keys.size("num_key_value_heads", heads)
    if heads % kv_heads:
        raise keys.error("num_key_value_heads", f"{kv_heads} must divide the {heads} attention heads")
    return kv_heads


def _head_dim(keys: ConfigKeys, hidden: int, heads: int) -> int:
    if hidden % heads and not keys.has("head_dim"):
        problem = f"{heads} heads do not divide the hidden size of {hidden}; correct one, or give head_dim"
        raise keys.error("num_attention_heads", problem)
    return keys.size("head_dim", hidden // heads)


def _latent_attention(keys: ConfigKeys) -> Attention:
    hidden, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    plain, rotary = keys.size("qk_nope_head_dim"), keys.size("qk_rope_head_dim")
    value_dim, query_rank, rank = (
        keys.size("v_head_dim"),
        keys.count("q_lora_rank"),
        keys.size("kv_lora_rank"),
    )
    query_width = heads * (plain + rotary)
    # A compressed projection is a matrix down, a norm and a matrix up.
    query = query_rank * (hidden + 1 + query_width) if query_rank else hidden * query_width
    key_value = rank * (hidden + 1 + heads * (plain + value_dim)) + hidden * rotary
    parameters = query + key_value + heads * value_dim * hidden
    adapted = 3 * hidden + 2 * (query_rank + rank) + rotary + query_width + heads * (plain + 2 * value_dim)
    return Attention(
        parameters=parameters,
        adapted=adapted,
        heads=heads,
        kv_heads=heads,
        head_dim=plain + rotary,
        value_dim=value_dim,
        latent=rank + rotary,
    )


def read_window(keys: ConfigKeys, layers: int) -> tuple[int | None, int]:
    """The sliding window in tokens, and how many layers use it."""
    switched_off = keys.has("use_sliding_window") and not keys.flag("use_sliding_window")
    types = _per_layer(keys, "layer_types", layers) or _per_layer(keys, "attention_layers", layers)
    if switched_off or not keys.has("sliding_window"):
        return None, 0
    if types:
        windowed = sum(kind in _WINDOWED for kind in types)
    elif keys.has("sliding_window_pattern"):
        windowed = layers - layers // keys.size("sliding_window_pattern")
    else:
        windowed = max(0, layers - keys.count("max_window_layers"))
    return (keys.size("sliding_window"), windowed) if windowed else (None, 0)


def read_feed_forwards(keys: ConfigKeys, family: ModelFamily, layers: int) -> list[FeedForward]:
    """The feed-forward block of each layer."""
    if not any(map(keys.count, ("num_experts", "num_experts_per_tok", "moe_intermediate_size"))):
        return [_dense(keys, family)] * layers
    mixture, sparse = _mixture(keys, family), _sparse_layers(keys, layers)
    return [mixture if index in sparse else _dense(keys, family) for index in range(layers)]


def _dense(keys: ConfigKeys, family: ModelFamily) -> FeedForward:
    if keys.has("intermediate_size_mlp"):
        width = keys.size("intermediate_size_mlp")
    elif family.ffn_ratio:
        usual = keys.size("expansion_ratio", family.ffn_ratio) * keys.size("hidden_size")
        width = keys.size("intermediate_size", usual)
    else:
        width = keys.size("intermediate_size")
    return FeedForward(
        parameters=_block_parameters(keys, family, width),
        adapted=(2 + family.gated) * (keys.size("hidden_size") + width),
        width=width,
        gated=family.gated,
    )


def _mixture(keys: ConfigKeys, family: ModelFamily) -> FeedForward:
    hidden, experts, chosen = map(keys.size, ("hidden_size", "num_experts", "num_experts_per_tok"))
    if chosen > experts:
        raise keys.error("num_experts_per_tok", f"{chosen} must be at most the {experts} experts")
    width = keys.size("moe_intermediate_size" if keys.has("moe_intermediate_size") else "intermediate_size")
    shared_width = keys.count("shared_expert_intermediate_size") or keys.count("n_shared_experts") * width
    expert = _block_parameters(keys, family, width)
    parameters = experts * (expert + hidden + family.router_bias)
    if shared_width:
        parameters += _block_parameters(keys, family, shared_width) + family.shared_expert_gate * hidden
    adapted = (2 + family.gated) * (hidden + width)
    return FeedForward(
        parameters=parameters,
        adapted=experts * adapted + bool(shared_width) * (2 + family.gated) * (hidden + shared_width),
        width=chosen * width + shared_width,
        gated=family.gated,
        experts=experts,
        experts_per_token=chosen,
        expert_parameters=expert,
        expert_adapted=adapted,
        expert_input=hidden,
    )


def _block_parameters(keys: ConfigKeys, family: ModelFamily, width: int) -> int:
    hidden, inputs = keys.size("hidden_size"), 2 if family.gated else 1
    return (inputs + 1) * hidden * width + is_on(family.ffn_bias, keys) * (inputs * width + hidden)


def _sparse_layers(keys: ConfigKeys, layers: int) -> set[int]:
    """The layers that have experts. Each family has its own way to say which."""
    if types := _per_layer(keys, "mlp_layer_types", layers):
        return {index for index, kind in enumerate(types) if kind != "dense"}
    if keys.has("moe_layers"):
        return _indices(keys, "moe_layers")
    step, frequency = keys.size("decoder_sparse_step", 1), keys.size("moe_layer_freq", 1)
    later = range(keys.count("first_k_dense_replace"), layers)
    regular = {index for index in later if (index + 1) % step == 0 and index % frequency == 0}
    return regular - _indices(keys, "mlp_only_layers")


def _per_layer(keys: ConfigKeys, key: str, layers: int) -> list[object]:
    items = list(keys.items(key))
    if items and len(items) != layers:
        raise keys.error(key, f"lists {len(items)} layers, but the model has {layers}; make them agree")
    return items


def _indices(keys: ConfigKeys, key: str) -> set[int]:
    indices = set()
    for item in keys.items(key):
        index = as_whole(item)
        if index is None or index < 0:
            raise keys.error(key, f"must list layer numbers from 0, not {shown(item)}")
        indices.add(index)
    return indices


def model_from_config(config: Mapping[str, Any], name: str) -> Model:
    """The model that `config` describes. Keys without a `model_type` are taken to describe a Llama."""
    keys, family = _language_model(config)
    layers, hidden = keys.size("num_hidden_layers"), keys.size("hidden_size")
    attention = read_attention(keys, family)
    blocks = read_feed_forwards(keys, family, layers)
    window, windowed_layers = read_window(keys, layers)
    vocab = keys.size("vocab_size")
    norm = family.norm_vectors * hidden
    mixers = [replace(attention, window=window)] * windowed_layers + [attention] * (layers - windowed_layers)
    return Model(
        name=name,
        hidden=hidden,
        vocab=vocab,
        tied=keys.flag(_TIED),
        stack=tuple(Layer(*parts, family.norms * norm) for parts in zip(mixers, blocks, strict=True)),
        embedding_parameters=_embedding_parameters(keys, family),
        final_parameters=norm + family.head_bias * vocab,
        scores=_scores(ConfigKeys(config, {})),
        context=as_whole(keys.given.get(keys.spelt("max_position_embeddings"))),
        model_type=ConfigKeys(config, {}).word("model_type") or keys.word("model_type") or "llama",
    )


def find_nest(config: Mapping[str, Any]) -> str | None:
    """The key under which a multimodal config keeps its language model."""
    return next((key for key in _NESTS if config.get(key) is not None), None)


def _language_model(config: Mapping[str, Any]) -> tuple[ConfigKeys, ModelFamily]:
    """The keys of the language model and its family, once it is clear that we can count it."""
    outer = _checked_keys(config, "")
    nest = find_nest(config)
    keys = _checked_keys(config[nest], nest) if nest else outer
    check_layer_types(keys)
    check_layer_types(outer)
    family = find_family(keys.word("model_type") or outer.word("model_type"))
    if family is None:
        check_like_llama(keys)
        family = LLAMA
    check_spelling(keys)
    for key in family.needs:
        keys.size(key)
    # The vocabulary projection belongs to the outer model, so its word on tying is the last.
    tying = {_TIED: outer.flag(_TIED)} if outer.has(_TIED) else {}
    return ConfigKeys({**keys.given, **tying}, family.defaults, keys.prefix), family


def _checked_keys(config: object, field: str) -> ConfigKeys:
    if not isinstance(config, Mapping) or len(config) > _MOST_KEYS:
        raise InputError(f"must be a mapping of at most {_MOST_KEYS} config keys, not {shown(config)}", field)
    for key in config:
        if not isinstance(key, str) or len(key) > _LONGEST_KEY:
            raise InputError(f"{shown(key)} is not a config key; remove it", field)
    return ConfigKeys(config, {}, f"{field}." if field else "")


def _embedding_parameters(keys: ConfigKeys, family: ModelFamily) -> int:
    hidden = keys.size("hidden_size")
    width = keys.size("word_embed_proj_dim", hidden)
    parameters = keys.size("vocab_size") * width
    if width != hidden:  # OPT-350m projects into and out of a narrower table
        parameters += 2 * width * hidden
    if family.position_offset is not None:
        parameters += (keys.size("max_position_embeddings") + family.position_offset) * hidden
    return parameters


def _scores(keys: ConfigKeys) -> int:
    """How many scores a reward model's head gives; 0 for a language model."""
    names = keys.items("architectures")
    if not any(isinstance(name, str) and name.endswith(_SCORING_HEADS) for name in names):
        return 0
    labels = keys.given.get("id2label")  # transformers leaves it out when it has the default two
    return keys.size("num_labels", len(labels) if labels and isinstance(labels, Mapping) else 2)


def check_layer_types(keys: ConfigKeys) -> None:
    """Refuse, by name, any layer other than self-attention with a feed-forward block."""
    for kind in keys.items("layer_types"):
        if kind not in ATTENTION_TYPES:
            words = kind.replace("_", " ")[:40] if isinstance(kind, str) else "such"
            raise keys.error("layer_types", f"HetRL cannot cost {words} layers ({shown(kind)}); {_REMEDY}")
    model_type = keys.word("model_type")[:40]
    signs = {model_type: "model_type"} | {key: key for key, value in keys.given.items() if value}
    for kind, pattern in _UNSUPPORTED.items():
        if sign := next(filter(re.compile(pattern).fullmatch, signs), None):
            problem = f"HetRL cannot cost the {kind} layers of this {model_type or 'kind of'} model"
            raise keys.error(signs[sign], f"{problem}; {_REMEDY}")


def check_spelling(keys: ConfigKeys) -> None:
    """Refuse a misspelt key, which would otherwise give way to a default. Real configs carry many others."""
    absent = [key for key in (*SIZES, *_FLAGS) if keys.spelt(key) not in keys.given]
    for key in _unknown_keys(keys):
        if nearest := difflib.get_close_matches(key, absent, n=1, cutoff=0.92):
            raise keys.error(key, f"unknown key; did you mean {nearest[0]}?")


def check_like_llama(keys: ConfigKeys) -> None:
    """Accept a config of no known family only if nothing in it says that it is not built like Llama."""
    model_type = keys.word("model_type")
    reason = _why_not_llama(keys) if model_type else None
    if reason:
        nearest = difflib.get_close_matches(model_type, FAMILIES, n=1, cutoff=0.8)
        remedy = f"set it to the family that it is built like, such as {(*nearest, 'llama')[0]}"
        raise keys.error("model_type", f"{shown(model_type)} is not a known family, and {reason}; {remedy}")
    if unknown := _unknown_keys(keys):
        nearest = difflib.get_close_matches(unknown[0], _READ, n=1, cutoff=0.5)
        remedy = f"did you mean {nearest[0]}?" if nearest else "remove it, or give the model_type that has it"
        raise keys.error(unknown[0], f"unknown key; {remedy}")


def _why_not_llama(keys: ConfigKeys) -> str | None:
    if unknown := _unknown_keys(keys):
        return f"HetRL cannot tell what {', '.join(unknown[:3])} would change"
    if keys.word("hidden_act") not in ("silu", "swish"):
        return "without hidden_act: silu its feed-forward block may not be gated"
    if not keys.has("tie_word_embeddings"):
        return "it does not give tie_word_embeddings"
    return None


def _unknown_keys(keys: ConfigKeys) -> list[str]:
    return [key for key in keys.given if key not in _READ and not _HARMLESS.fullmatch(key)]
