"""Turn a Hugging Face config into a `Model`."""

from collections.abc import Mapping
from typing import Any

from hetrl.errors import InputError
from hetrl.spec.model import Model
from hetrl.spec.model_families import LLAMA, Family, find_family
from hetrl.spec.model_keys import Keys, as_whole, shown
from hetrl.spec.model_layers import read_attention, read_feed_forwards, read_window
from hetrl.spec.model_support import check_layer_types, check_like_llama, check_spelling

_NESTS = ("text_config", "llm_config", "language_config")
_SCORING_HEADS = ("SequenceClassification", "TokenClassification", "RewardModel")
_TIED = "tie_word_embeddings"
_MOST_KEYS = 512
_LONGEST_KEY = 100


def model_from_config(config: Mapping[str, Any], name: str) -> Model:
    """The model that `config` describes. Keys without a `model_type` are taken to describe a Llama."""
    keys, family = _language_model(config)
    layers, hidden = keys.size("num_hidden_layers"), keys.size("hidden_size")
    attention = read_attention(keys, family)
    blocks = read_feed_forwards(keys, family, layers)
    window, windowed_layers = read_window(keys, layers)
    vocab = keys.size("vocab_size")
    norm = family.norm_vectors * hidden
    layer_parameters = tuple(attention.parameters + family.norms * norm + each.parameters for each in blocks)
    idle = sum((each.experts - each.experts_per_token) * each.expert_parameters for each in blocks)
    return Model(
        name=name,
        layers=layers,
        hidden=hidden,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        value_dim=attention.value_dim,
        vocab=vocab,
        tied=keys.flag(_TIED),
        layer_parameters=layer_parameters,
        active_layer_parameters=(sum(layer_parameters) - idle) / layers,
        routed_layer_parameters=sum(each.experts * each.expert_parameters for each in blocks) / layers,
        experts=max(each.experts for each in blocks),
        experts_per_token=max(each.experts_per_token for each in blocks),
        ffn_width=sum(each.width for each in blocks) / layers,
        gated=family.gated,
        embedding_parameters=_embedding_parameters(keys, family),
        kv_values_per_layer=attention.cached_values,
        latent=attention.latent,
        window=window,
        windowed_layers=windowed_layers,
        final_parameters=norm + family.head_bias * vocab,
        scores=_scores(Keys(config, {})),
        context=as_whole(keys.given.get(keys.spelt("max_position_embeddings"))),
        model_type=Keys(config, {}).word("model_type") or keys.word("model_type") or "llama",
    )


def find_nest(config: Mapping[str, Any]) -> str | None:
    """The key under which a multimodal config keeps its language model."""
    return next((key for key in _NESTS if config.get(key) is not None), None)


def _language_model(config: Mapping[str, Any]) -> tuple[Keys, Family]:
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
    return Keys({**keys.given, **tying}, family.defaults, keys.prefix), family


def _checked_keys(config: object, field: str) -> Keys:
    if not isinstance(config, Mapping) or len(config) > _MOST_KEYS:
        raise InputError(f"must be a mapping of at most {_MOST_KEYS} config keys, not {shown(config)}", field)
    for key in config:
        if not isinstance(key, str) or len(key) > _LONGEST_KEY:
            raise InputError(f"{shown(key)} is not a config key; remove it", field)
    return Keys(config, {}, f"{field}." if field else "")


def _embedding_parameters(keys: Keys, family: Family) -> int:
    hidden = keys.size("hidden_size")
    width = keys.size("word_embed_proj_dim", hidden)
    parameters = keys.size("vocab_size") * width
    if width != hidden:  # OPT-350m projects into and out of a narrower table
        parameters += 2 * width * hidden
    if family.position_offset is not None:
        parameters += (keys.size("max_position_embeddings") + family.position_offset) * hidden
    return parameters


def _scores(keys: Keys) -> int:
    """How many scores a reward model's head gives; 0 for a language model."""
    names = keys.items("architectures")
    if not any(isinstance(name, str) and name.endswith(_SCORING_HEADS) for name in names):
        return 0
    labels = keys.given.get("id2label")  # transformers leaves it out when it has the default two
    return keys.size("num_labels", len(labels) if labels and isinstance(labels, Mapping) else 2)
