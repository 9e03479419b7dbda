"""Refuses a config that would be miscounted: one with unknown layers, an unknown family or a misspelt key."""

import difflib
import re

from hetrl.spec.model_families import FAMILIES, MixerKind, ModelFamily
from hetrl.spec.model_keys import FAMILY_SIZES, LISTS, SIZES, ConfigKeys, shown
from hetrl.spec.model_layer_types import SUBSTITUTE

# Layers that only some families have, by the names of the keys and model types that give them away.
_UNSUPPORTED = {
    "linear attention": r"linear_(attn|attention|key|value|num|conv).*|minimax(_text_01|_m1)?|rwkv.*|xlstm",
    "Mamba (state-space)": r".*mamba.*|ssm_.*|state_size|hybrid_override_pattern",
    "recurrent": r"lru_width|recurrent_gemma",
    "convolution": r"conv_L_cache",
    "sparse (indexed) attention": r"index_(topk|n_heads|head_dim)",
    "cross-attention": r"cross_attention_layers|add_cross_attention",
    "encoder-decoder": r"is_encoder_decoder|(num_)?(en|de)coder_layers|(m|long|um)?t5",
    "encoder-only": r".*bert(a|a-.*)?|electra|mpnet",
    "per-layer embedding": r"hidden_size_per_layer_input",
    "differently shaped": r"block_configs|per_layer_config",
    "attention-residual": r"attn_res_block_size",
}
_COSTED: dict[MixerKind, tuple[str, ...]] = {
    "delta_net": ("linear_(num|key|value|conv)_.*", "mamba_ssm_dtype"),
    "kimi_delta": ("linear_.*",),
    "mamba": ("mamba_.*", "use_mamba_kernels", "ssm_state_size", "hybrid_override_pattern"),
    "sparse": ("index_.*",),
    "compressed": ("index_.*",),
    "gemma4": ("hidden_size_per_layer_input", "per_layer_config"),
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


def check_layers(keys: ConfigKeys, family: ModelFamily) -> None:
    """Refuse, by name, any layer that the family is not known to have."""
    model_type, costed = keys.word("model_type")[:40], re.compile("|".join(_COSTED.get(family.mixer, ())))
    given = (key for key, value in keys.given.items() if value and not costed.fullmatch(key))
    signs = {model_type: "model_type"} | {key: key for key in given}
    for kind, pattern in _UNSUPPORTED.items():
        if sign := next(filter(re.compile(pattern).fullmatch, signs), None):
            problem = f"HetRL cannot cost the {kind} layers of this {model_type or 'kind of'} model"
            raise keys.error(signs[sign], f"{problem}; {SUBSTITUTE}")


def check_spelling(keys: ConfigKeys, family: ModelFamily) -> None:
    """Refuse a misspelt key, which would otherwise give way to a default. Real configs carry many others."""
    absent = [key for key in (*SIZES, *_FLAGS, *family.defaults) if keys.spelt(key) not in keys.given]
    for key in _unknown_keys(keys):
        if key not in FAMILY_SIZES and (nearest := difflib.get_close_matches(key, absent, n=1, cutoff=0.92)):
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
