"""Reads each layer's attention, or what stands in its place, from a config."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cache

from hetrl.spec.layers import (
    Attention,
    CompressedAttention,
    Mixer,
    Recurrence,
    SharedCacheAttention,
    SparseAttention,
)
from hetrl.spec.model import BF16_BYTES
from hetrl.spec.model_families import MixerKind, ModelFamily, is_on
from hetrl.spec.model_keys import ConfigKeys, as_whole, shown
from hetrl.spec.model_layer_types import LayerType, read_window

_FP32_BYTES = 4


def read_mixers(keys: ConfigKeys, family: ModelFamily, types: list[LayerType]) -> Sequence[Mixer | None]:
    match family.mixer:
        case "sparse":
            mixers = {indexed: _sparse_attention(keys, indexed) for indexed in (False, True)}
            return [mixers[indexed] for indexed in _indexed_layers(keys, len(types))]
        case "gemma4":
            return _gemma4_attentions(keys, family, types)

    @cache
    def read(kind: LayerType) -> Mixer | None:
        if kind in (LayerType.DENSE_ONLY, LayerType.EXPERTS_ONLY):
            return None
        if kind is LayerType.RECURRENT:
            return _RECURRENCES[family.mixer](keys)
        if family.mixer == "compressed":
            return _compressed_attention(keys, kind)
        attention = _latent_attention(keys) if keys.has("kv_lora_rank") else _grouped_attention(keys, family)
        return replace(attention, window=read_window(keys)) if kind is LayerType.WINDOWED else attention

    return list(map(read, types))


def _grouped_attention(keys: ConfigKeys, family: ModelFamily, kv_matrices: int = 2) -> Attention:
    """`kv_matrices` is 1 where the keys serve as values, and 0 where both are another layer's."""
    hidden, heads = keys.size("hidden_size"), keys.size("num_attention_heads")
    kv_heads, head_dim = _kv_heads(keys, heads), _head_dim(keys, hidden, heads)
    query, key = heads * head_dim, kv_heads * head_dim
    projected = (1 + family.output_gate) * query + kv_matrices * key
    parameters = hidden * (projected + query) + family.sinks * heads
    parameters += is_on(family.qkv_bias, keys) * projected + is_on(family.output_bias, keys) * hidden
    qk_norm = family.qk_norm if is_on(family.has_qk_norm, keys) else "none"
    parameters += {"none": 0, "shared": (1 + bool(kv_matrices)) * head_dim, "per_head": query + key}[qk_norm]
    return (Attention if kv_matrices else SharedCacheAttention)(
        parameters=parameters,
        adapted=(2 + kv_matrices) * hidden + projected + query,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        value_dim=head_dim,
        qk_norm=qk_norm != "none",
        output_gate=family.output_gate,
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


def _gemma4_attentions(keys: ConfigKeys, family: ModelFamily, types: list[LayerType]) -> list[Attention]:
    """Full layers have a shape of their own, which transformers saves under `per_layer_config`."""
    types = [*types[:-1], LayerType.FULL]  # as transformers forces it
    first_shared = len(types) - keys.count("num_kv_shared_layers")
    if first_shared < 1:
        raise keys.error("num_kv_shared_layers", f"must be less than the {len(types)} layers")
    keys_are_values, saved = keys.flag("attention_k_eq_v"), keys.nested("per_layer_config")
    shapes = {as_whole(index): saved.nested(index) for index in saved.given}
    full = {"head_dim": keys.size("global_head_dim")}
    if keys_are_values and keys.has("num_global_key_value_heads"):
        full["num_key_value_heads"] = keys.size("num_global_key_value_heads")
    attentions = []
    for index, kind in enumerate(types):
        is_full = kind is LayerType.FULL
        shape = full if is_full and not keys.has("per_layer_config") else {}
        if own := shapes.get(index):
            shape = _saved_shape(own)
        kv_matrices = 0 if index >= first_shared else 2 - (is_full and keys_are_values)
        attention = _grouped_attention(keys.but(**shape), family, kv_matrices)
        attentions.append(attention if is_full else replace(attention, window=read_window(keys)))
    return attentions


def _saved_shape(keys: ConfigKeys) -> dict[str, int]:
    if others := sorted(set(keys.given) - {"head_dim", "num_key_value_heads"}):
        raise keys.error(others[0], "HetRL reads only head_dim and num_key_value_heads by layer; remove it")
    return {key: keys.size(key) for key in keys.given}


def _sparse_attention(keys: ConfigKeys, indexed: bool) -> SparseAttention:
    hidden, rank = keys.size("hidden_size"), keys.size("q_lora_rank")
    attention = SparseAttention(**asdict(_latent_attention(keys)), top_k=keys.size("index_topk"))
    if not indexed:
        return attention
    heads, dim = keys.size("index_n_heads"), keys.size("index_head_dim")
    return replace(
        attention,
        parameters=attention.parameters + rank * heads * dim + hidden * (dim + heads) + 2 * dim,
        index_heads=heads,
        index_dim=dim,
    )


def _indexed_layers(keys: ConfigKeys, layers: int) -> list[bool]:
    """Whether each layer has an indexer. One without takes the tokens that the last one chose."""
    for key in ("indexer_types", "index_topk_pattern"):
        if isinstance(pattern := keys.given.get(key), str):
            keys = keys.but(**{key: list(pattern)})
        if names := keys.per_layer(key, layers):
            if wrong := [name for name in names if name not in ("full", "F", "shared", "S")]:
                raise keys.error(key, f"must give full or shared for each layer, not {shown(wrong[0])}")
            return [name in ("full", "F") for name in names]
    interval, offset = keys.size("index_topk_freq", 1), keys.count("index_skip_topk_offset")
    return [max(index + 1 - offset, 0) % interval == 0 for index in range(layers)]


def _compressed_attention(keys: ConfigKeys, kind: LayerType) -> Attention:
    """DeepSeek V4's. One vector is the key and the value of every head."""
    hidden, heads, dim = map(keys.size, ("hidden_size", "num_attention_heads", "head_dim"))
    rank, groups, output_rank = map(keys.size, ("q_lora_rank", "o_groups", "o_lora_rank"))
    query = rank * (hidden + 1 + heads * dim)
    output = output_rank * (heads * dim + groups * hidden)
    windowed = Attention(
        parameters=query + (hidden + 1) * dim + output + heads,
        adapted=3 * hidden + 2 * (rank + heads * dim + groups * output_rank) + dim,
        heads=heads,
        kv_heads=1,
        head_dim=dim,
        value_dim=dim,
        latent=dim,
        window=keys.size("sliding_window"),
    )
    rates = keys.nested("compress_rates")
    if kind is LayerType.COMPRESSED_SPARSE:
        ratio, spans = rates.size("compressed_sparse_attention", 4), 2  # its blocks overlap
        top_k, index_heads, index_dim = map(keys.size, ("index_topk", "index_n_heads", "index_head_dim"))
    elif kind is LayerType.HEAVILY_COMPRESSED:
        ratio, spans = rates.size("heavily_compressed_attention", 128), 1
        top_k = index_heads = index_dim = 0
    else:
        return windowed
    # The cache and the index each have a compressor: a projection, a gate, a bias by position and a norm.
    pooled = spans * (dim + index_dim)
    added = pooled * (2 * hidden + ratio) + dim + index_dim + index_heads * (rank * index_dim + hidden)
    attention = CompressedAttention(
        **asdict(windowed), ratio=ratio, top_k=top_k or None, index_heads=index_heads, index_dim=index_dim
    )
    unpooled = 2 * spans * ratio * pooled  # the projections and gates of blocks that are not yet full
    return replace(attention, parameters=attention.parameters + added, state_bytes=_FP32_BYTES * unpooled)


def _delta_net(keys: ConfigKeys) -> Recurrence:
    heads, key_heads = keys.size("linear_num_value_heads"), keys.size("linear_num_key_heads")
    key_dim, value_dim = keys.size("linear_key_head_dim"), keys.size("linear_value_head_dim")
    if heads % key_heads:
        raise keys.error("linear_num_key_heads", f"{key_heads} must divide the {heads} value heads")
    hidden, kernel = keys.size("hidden_size"), keys.size("linear_conv_kernel_dim")
    values = heads * value_dim
    convolved = 2 * key_heads * key_dim + values
    projected = convolved + values + 2 * heads
    return Recurrence(
        parameters=hidden * (projected + values) + kernel * convolved + 2 * heads + value_dim,
        adapted=5 * hidden + projected + values,
        state_bytes=_state_bytes(values * key_dim, keys.word("mamba_ssm_dtype"), convolved, kernel),
        heads=heads,
        key_heads=key_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        delta_rule=True,
    )


def _kimi_delta(keys: ConfigKeys) -> Recurrence:
    own, hidden = keys.nested("linear_attn_config"), keys.size("hidden_size")
    heads = own.size("num_attention_heads", keys.size("linear_num_heads"))
    dim = own.size("head_dim", keys.size("linear_head_dim"))
    kernel = own.size("linear_conv_kernel_dim", keys.size("linear_conv_kernel_dim"))
    values = heads * dim
    gates = 2 * dim * (hidden + values)  # to forget and to output, each through a rank of `dim`
    return Recurrence(
        parameters=hidden * (4 * values + heads) + gates + (3 * kernel + 1) * values + heads + dim,
        adapted=7 * hidden + 6 * values + 4 * dim + heads,
        state_bytes=_state_bytes(values * dim, "float32", 3 * values, kernel),
        heads=heads,
        key_heads=heads,
        key_dim=dim,
        value_dim=dim,
        delta_rule=True,
    )


def _mamba(keys: ConfigKeys) -> Recurrence:
    hidden, heads, groups = map(keys.size, ("hidden_size", "mamba_num_heads", "n_groups"))
    state, kernel = keys.size("ssm_state_size"), keys.size("conv_kernel")
    if heads % groups:
        raise keys.error("n_groups", f"{groups} must divide the {heads} Mamba heads")
    if keys.has("mamba_head_dim"):
        values = heads * keys.size("mamba_head_dim")
    elif (values := keys.size("mamba_expand") * hidden) % heads:
        raise keys.error("mamba_num_heads", f"{heads} must divide the expanded size of {values}")
    convolved = 2 * groups * state + values
    projected = convolved + values + heads
    biases = (keys.flag("use_conv_bias") and keys.flag("mamba_conv_bias")) * convolved
    biases += (keys.flag("use_bias") or keys.flag("mamba_proj_bias")) * (projected + hidden)
    return Recurrence(
        parameters=hidden * (projected + values) + kernel * convolved + biases + 3 * heads + values,
        adapted=2 * hidden + projected + values,
        state_bytes=_state_bytes(values * state, keys.word("mamba_ssm_cache_dtype"), convolved, kernel),
        heads=heads,
        key_heads=groups,
        key_dim=state,
        value_dim=values // heads,
        delta_rule=False,
    )


def _state_bytes(state: int, dtype: str, convolved: int, kernel: int) -> int:
    """As vLLM keeps it: in 16 bits unless the family asks for 32, with the convolution's last inputs."""
    return state * (_FP32_BYTES if dtype == "float32" else BF16_BYTES) + BF16_BYTES * convolved * (kernel - 1)


_RECURRENCES: dict[MixerKind, Callable[[ConfigKeys], Recurrence]] = {
    "delta_net": _delta_net,
    "kimi_delta": _kimi_delta,
    "mamba": _mamba,
}
