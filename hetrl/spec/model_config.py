"""Turns a Hugging Face config into a `Model`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hetrl.spec.layers import Attention, Layer
from hetrl.spec.model import Model
from hetrl.spec.model_checks import check_layers, check_like_llama, check_spelling
from hetrl.spec.model_encoders import read_encoder
from hetrl.spec.model_families import LLAMA, ModelFamily, find_family
from hetrl.spec.model_feed_forwards import read_feed_forwards
from hetrl.spec.model_keys import ConfigKeys, as_whole, checked_keys
from hetrl.spec.model_layer_types import SUBSTITUTE, read_layer_types
from hetrl.spec.model_mixers import read_mixers

_NESTS = ("text_config", "llm_config", "language_config")
_SCORING_HEADS = ("SequenceClassification", "TokenClassification", "RewardModel")
_TIED = "tie_word_embeddings"


def model_from_config(config: Mapping[str, Any], name: str) -> Model:
    """The model that `config` describes. Keys without a `model_type` are taken to describe a Llama."""
    outer = checked_keys(config)
    keys, family = _language_model(outer)
    stack = _stack(keys, family)
    hidden, vocab = keys.size("hidden_size"), keys.size("vocab_size")
    encoder, unmodelled = read_encoder(outer, hidden)
    final = family.norm_vectors * hidden + family.head_bias * vocab
    if streams := keys.count("hc_mult"):
        final += streams * (streams * hidden + 1) + 1
        unmodelled += ("the residual streams of hyper-connections",)
    return Model(
        name=name,
        hidden=hidden,
        vocab=vocab,
        tied=keys.flag(_TIED),
        stack=stack,
        embedding_parameters=_embedding_parameters(keys, family, len(stack)),
        final_parameters=final,
        scores=_scores(outer),
        encoder=encoder,
        unmodelled=unmodelled,
        context=as_whole(keys.given.get(keys.spelt("max_position_embeddings"))),
        model_type=outer.word("model_type") or keys.word("model_type") or "llama",
    )


def find_nest(config: Mapping[str, Any]) -> str | None:
    """The key under which a multimodal config keeps its language model."""
    return next((key for key in _NESTS if config.get(key) is not None), None)


def _language_model(outer: ConfigKeys) -> tuple[ConfigKeys, ModelFamily]:
    """The keys of the language model and its family, once it is clear that we can count it."""
    nest = find_nest(outer.given)
    keys = outer.nested(nest) if nest else outer
    known = find_family(keys.word("model_type") or outer.word("model_type"))
    family = known or LLAMA
    check_layers(keys, family)
    check_layers(outer, family)
    if not known:
        check_like_llama(keys)
    check_spelling(keys, family)
    for key in family.needs:
        keys.size(key)
    # The vocabulary projection belongs to the outer model, so its word on tying is the last.
    tying = {_TIED: outer.flag(_TIED)} if outer.has(_TIED) else {}
    return replace(keys.but(**tying), defaults=family.defaults), family


def _stack(keys: ConfigKeys, family: ModelFamily) -> tuple[Layer, ...]:
    types = read_layer_types(keys, family)
    mixers = read_mixers(keys, family, types)
    if not any(isinstance(mixer, Attention) for mixer in mixers):
        raise keys.error("layer_types", f"HetRL cannot cost a model with no attention layer; {SUBSTITUTE}")
    blocks, others = read_feed_forwards(keys, family, types), _other_parameters(keys, family)
    return tuple(Layer(*parts, others) for parts in zip(mixers, blocks, strict=True))


def _other_parameters(keys: ConfigKeys, family: ModelFamily) -> int:
    """Those of one layer that are in neither of its parts."""
    hidden = keys.size("hidden_size")
    parameters = family.norms * family.norm_vectors * hidden
    if own_input := keys.count("hidden_size_per_layer_input"):  # projected in, gated, projected out, normed
        parameters += hidden * (3 * own_input + 1)
    if streams := keys.count("hc_mult"):  # a hyper-connection mixes them around each part
        parameters += 2 * ((2 + streams) * streams * (streams * hidden + 1) + 3)
    return parameters


def _embedding_parameters(keys: ConfigKeys, family: ModelFamily, layers: int) -> int:
    hidden = keys.size("hidden_size")
    width = keys.size("word_embed_proj_dim", hidden)
    parameters = keys.size("vocab_size") * width
    if width != hidden:  # OPT-350m projects into and out of a narrower table
        parameters += 2 * width * hidden
    if family.position_offset is not None:
        parameters += (keys.size("max_position_embeddings") + family.position_offset) * hidden
    if own_input := keys.count("hidden_size_per_layer_input"):  # a table for each layer, and one norm
        parameters += own_input * (layers * keys.size("vocab_size_per_layer_input") + 1)
    return parameters


def _scores(keys: ConfigKeys) -> int:
    """How many scores a reward model's head gives; 0 for a language model."""
    names = keys.items("architectures")
    if not any(isinstance(name, str) and name.endswith(_SCORING_HEADS) for name in names):
        return 0
    labels = keys.given.get("id2label")  # transformers leaves it out when it has the default two
    return keys.size("num_labels", len(labels) if labels and isinstance(labels, Mapping) else 2)
