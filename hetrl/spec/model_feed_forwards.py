"""Reads each layer's feed-forward block, dense or of experts, from a config."""

from collections.abc import Sequence
from dataclasses import replace

from hetrl.spec.layers import FeedForward
from hetrl.spec.model_families import ModelFamily, is_on
from hetrl.spec.model_keys import ConfigKeys
from hetrl.spec.model_layer_types import LayerType


def read_feed_forwards(
    keys: ConfigKeys, family: ModelFamily, types: list[LayerType]
) -> Sequence[FeedForward | None]:
    layers = len(types)
    if family.one_part_layers:
        readers = {LayerType.DENSE_ONLY: _dense, LayerType.EXPERTS_ONLY: _mixture}
        blocks = {kind: read(keys, family) for kind, read in readers.items() if kind in types}
        return list(map(blocks.get, types))
    if family.dense_beside_experts:
        # Gemma 4 may widen the layers that make no keys and values.
        width = keys.size("intermediate_size")
        wide = keys.flag("use_double_wide_mlp") * keys.count("num_kv_shared_layers")
        usual, widened = (_dense_and_experts(keys, family, own) for own in (width, 2 * width))
        return [usual if index < layers - wide else widened for index in range(layers)]
    if not any(map(keys.count, ("num_experts", "num_experts_per_tok", "moe_intermediate_size"))):
        return [_dense(keys, family)] * layers
    mixture, sparse = _mixture(keys, family), _sparse_layers(keys, layers)
    return [mixture if index in sparse else _dense(keys, family) for index in range(layers)]


def _dense(keys: ConfigKeys, family: ModelFamily) -> FeedForward:
    hidden = keys.size("hidden_size")
    if keys.has("intermediate_size_mlp"):
        width = keys.size("intermediate_size_mlp")
    elif family.ffn_ratio:
        width = keys.size("intermediate_size", keys.size("expansion_ratio", family.ffn_ratio) * hidden)
    else:
        width = keys.size(family.dense_width)
    return _block(keys, family, hidden, width)


def _mixture(keys: ConfigKeys, family: ModelFamily, shared_width: int = 0) -> FeedForward:
    hidden, experts, chosen = map(keys.size, ("hidden_size", "num_experts", "num_experts_per_tok"))
    if chosen > experts:
        raise keys.error("num_experts_per_tok", f"{chosen} must be at most the {experts} experts")
    width = keys.size("moe_intermediate_size" if keys.has("moe_intermediate_size") else "intermediate_size")
    shared_width = (
        shared_width
        or keys.count("shared_expert_intermediate_size")
        or keys.count("n_shared_experts") * width
    )
    latent = keys.count("moe_latent_size")
    expert = _block(keys, family, latent or hidden, width)
    parameters = experts * (expert.parameters + hidden + family.router_bias)
    adapted = experts * expert.adapted
    if shared_width:
        shared = _block(keys, family, hidden, shared_width)
        parameters += shared.parameters + family.shared_expert_gate * hidden
        adapted += shared.adapted
    if latent:  # a projection down to the routed experts, and one back
        parameters += 2 * hidden * latent
        adapted += 2 * (hidden + latent)
    return FeedForward(
        parameters=parameters,
        adapted=adapted,
        width=chosen * width + shared_width,
        gated=family.gated,
        experts=experts,
        experts_per_token=chosen,
        expert_parameters=expert.parameters,
        expert_adapted=expert.adapted,
        expert_input=latent or hidden,
    )


def _dense_and_experts(keys: ConfigKeys, family: ModelFamily, width: int) -> FeedForward:
    hidden = keys.size("hidden_size")
    if not keys.flag("enable_moe_block"):
        return _block(keys, family, hidden, width)
    mixture = _mixture(keys, family, shared_width=width)
    return replace(mixture, parameters=mixture.parameters + 4 * hidden)  # three norms and the router's scale


def _block(keys: ConfigKeys, family: ModelFamily, inputs: int, width: int) -> FeedForward:
    matrices = 2 + family.gated
    biases = is_on(family.ffn_bias, keys) * ((matrices - 1) * width + inputs)
    return FeedForward(
        parameters=matrices * inputs * width + biases,
        adapted=matrices * (inputs + width),
        width=width,
        gated=family.gated,
    )


def _sparse_layers(keys: ConfigKeys, layers: int) -> set[int]:
    """The layers that have experts. Each family has its own way to say which."""
    if types := keys.per_layer("mlp_layer_types", layers):
        if not all(isinstance(kind, str) for kind in types):
            raise keys.error("mlp_layer_types", "must give a name, such as dense or sparse, for each layer")
        return {index for index, kind in enumerate(types) if kind != "dense"}
    if keys.has("moe_layers"):
        return keys.indices("moe_layers")
    step, frequency = keys.size("decoder_sparse_step", 1), keys.size("moe_layer_freq", 1)
    later = range(keys.count("first_k_dense_replace"), layers)
    regular = {index for index in later if (index + 1) % step == 0 and index % frequency == 0}
    return regular - keys.indices("mlp_only_layers")
