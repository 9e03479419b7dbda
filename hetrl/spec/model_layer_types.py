"""The type of each layer of a config, in order. Each family has its own way to give them."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto

from hetrl.spec.model_families import MixerKind, ModelFamily
from hetrl.spec.model_keys import MOST_LAYERS, ConfigKeys, shown

SUBSTITUTE = "give the keys of a decoder-only transformer of about its size instead"


class LayerType(Enum):
    FULL = auto()
    WINDOWED = auto()
    RECURRENT = auto()
    COMPRESSED_SPARSE = auto()
    HEAVILY_COMPRESSED = auto()
    DENSE_ONLY = auto()  # a feed-forward block with no mixer
    EXPERTS_ONLY = auto()


_Names = Mapping[str, LayerType]

_ATTENTION: _Names = {
    **dict.fromkeys(("full_attention", "attention", "global"), LayerType.FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention", "local"), LayerType.WINDOWED),
}
_RECURRENT = dict.fromkeys(("linear_attention", "mamba"), LayerType.RECURRENT)
_OWN_NAMES: dict[MixerKind, _Names] = {
    "delta_net": _RECURRENT,
    "kimi_delta": _RECURRENT,
    "mamba": _RECURRENT,
    "sparse": dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), LayerType.FULL),
    "compressed": {
        "compressed_sparse_attention": LayerType.COMPRESSED_SPARSE,
        "heavily_compressed_attention": LayerType.HEAVILY_COMPRESSED,
    },
}
_ONE_PART = {**_ATTENTION, **_RECURRENT, "mlp": LayerType.DENSE_ONLY, "moe": LayerType.EXPERTS_ONLY}
_LETTERS = {"m": "mamba", "*": "attention", "-": "mlp", "e": "moe"}
_RATIOS = {0: LayerType.WINDOWED, 4: LayerType.COMPRESSED_SPARSE, 128: LayerType.HEAVILY_COMPRESSED}


def read_layer_types(keys: ConfigKeys, family: ModelFamily) -> list[LayerType]:
    if family.one_part_layers:
        return _one_part_types(keys)
    layers = keys.size("num_hidden_layers")
    for key in ("layer_types", "attention_layers"):
        if keys.items(key):
            types = _named(keys, key, {**_ATTENTION, **_OWN_NAMES.get(family.mixer, {})})
            keys.per_layer(key, layers)
            return types
    match family.mixer:
        case "delta_net":
            return _full_every(keys.size("full_attention_interval"), LayerType.RECURRENT, layers)
        case "kimi_delta" if recurrent := keys.nested("linear_attn_config").indices("kda_layers"):
            return [LayerType.RECURRENT if n in recurrent else LayerType.FULL for n in range(1, layers + 1)]
        case "compressed":
            return _compressed_types(keys, layers)
        case "kimi_delta" | "mamba":
            raise keys.error("layer_types", "is missing; copy it from the model's config.json")
    return _windowed_types(keys, layers)


def read_window(keys: ConfigKeys) -> int | None:
    switched_off = keys.has("use_sliding_window") and not keys.flag("use_sliding_window")
    return None if switched_off or not keys.has("sliding_window") else keys.size("sliding_window")


def _named(keys: ConfigKeys, key: str, names: _Names) -> list[LayerType]:
    for name in keys.items(key):
        if not isinstance(name, str) or name not in names:
            words = name.replace("_", " ")[:40] if isinstance(name, str) else "such"
            raise keys.error(key, f"HetRL cannot cost {words} layers ({shown(name)}) here; {SUBSTITUTE}")
    return [names[name] for name in keys.items(key)]


def _full_every(interval: int, other: LayerType, layers: int) -> list[LayerType]:
    return [other if number % interval else LayerType.FULL for number in range(1, layers + 1)]


def _windowed_types(keys: ConfigKeys, layers: int) -> list[LayerType]:
    if read_window(keys) is None:
        return [LayerType.FULL] * layers
    if keys.has("sliding_window_pattern"):
        return _full_every(keys.size("sliding_window_pattern"), LayerType.WINDOWED, layers)
    first = keys.count("max_window_layers")
    return [LayerType.FULL if index < first else LayerType.WINDOWED for index in range(layers)]


def _compressed_types(keys: ConfigKeys, layers: int) -> list[LayerType]:
    ratios: Sequence[object] = keys.items("compress_ratios")[:layers]  # any more are multi-token prediction's
    types = [_RATIOS[ratio] for ratio in ratios if isinstance(ratio, int) and ratio in _RATIOS]
    if len(types) != layers:
        raise keys.error("compress_ratios", f"must give 0, 4 or 128 for each of the {layers} layers")
    return types


def _one_part_types(keys: ConfigKeys) -> list[LayerType]:
    """The list gives the number of layers too, which newer configs do not repeat."""
    key = next(filter(keys.items, ("layers_block_type", "layer_types")), "hybrid_override_pattern")
    if key == "hybrid_override_pattern":
        pattern = keys.word(key)
        if not 0 < len(pattern) <= MOST_LAYERS or not set(pattern) <= set(_LETTERS):
            raise keys.error(key, f"must have M, *, - or E for each of 1 to {MOST_LAYERS:,} layers")
        keys = keys.but(**{key: [_LETTERS[letter] for letter in pattern]})
    keys.per_layer(key, keys.size("num_hidden_layers", len(keys.items(key))))
    return _named(keys, key, _ONE_PART)
