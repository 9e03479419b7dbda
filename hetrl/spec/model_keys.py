"""Read the values of a Hugging Face config, whatever its family calls them and however they were typed."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hetrl.errors import InputError

_WIDEST = 2**20
MOST_LAYERS = 1024
_MOST_KEYS = 512
_LONGEST_KEY = 100

Sizes = Mapping[str, tuple[int, *tuple[str, ...]]]

# Each size that we read, under its usual name: the most that it may be, then its other names.
SIZES: Sizes = {
    "num_hidden_layers": (MOST_LAYERS, "n_layer", "n_layers", "num_layers"),
    "hidden_size": (2**17, "n_embd", "n_embed", "d_model"),
    "num_attention_heads": (4096, "n_head", "n_heads", "num_heads"),
    "num_key_value_heads": (4096, "num_kv_heads", "multi_query_group_num"),
    "head_dim": (2**14, "kv_channels", "attention_head_dim"),
    "intermediate_size": (_WIDEST, "n_inner", "ffn_dim", "ffn_hidden_size"),
    "intermediate_size_mlp": (_WIDEST,),
    "vocab_size": (2**23, "padded_vocab_size"),
    "max_position_embeddings": (2**25, "n_positions"),
    "word_embed_proj_dim": (2**17,),
    "expansion_ratio": (64,),
    "num_labels": (_WIDEST,),
    "kv_lora_rank": (2**17,),
    "q_lora_rank": (2**17,),
    "qk_nope_head_dim": (2**14,),
    "qk_rope_head_dim": (2**14,),
    "v_head_dim": (2**14,),
    "num_experts": (2**14, "num_local_experts", "n_routed_experts"),
    "num_experts_per_tok": (2**14, "experts_per_token", "num_experts_per_token", "top_k_experts"),
    "moe_intermediate_size": (_WIDEST,),
    "n_shared_experts": (2**14, "num_shared_experts"),
    "shared_expert_intermediate_size": (
        _WIDEST,
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
    ),
    "first_k_dense_replace": (MOST_LAYERS,),
    "decoder_sparse_step": (MOST_LAYERS, "interleave_moe_layer_step"),
    "moe_layer_freq": (MOST_LAYERS,),
    "sliding_window": (2**25, "attention_chunk_size", "window_size"),
    "sliding_window_pattern": (MOST_LAYERS, "_sliding_window_pattern"),
    "max_window_layers": (MOST_LAYERS,),
}
LISTS = (
    "architectures",
    "layer_types",
    "attention_layers",
    "mlp_layer_types",
    "mlp_only_layers",
    "moe_layers",
)

# Those that only some families have, so that they do not let an unknown family pass for a Llama.
FAMILY_SIZES: Sizes = {
    "full_attention_interval": (MOST_LAYERS,),
    "linear_num_key_heads": (4096,),
    "linear_num_value_heads": (4096,),
    "linear_key_head_dim": (2**14,),
    "linear_value_head_dim": (2**14,),
    "linear_num_heads": (4096,),
    "linear_head_dim": (2**14,),
    "linear_conv_kernel_dim": (1024, "short_conv_kernel_size"),
    "mamba_num_heads": (4096, "mamba_n_heads"),
    "mamba_head_dim": (2**14,),
    "mamba_expand": (64,),
    "n_groups": (4096, "mamba_n_groups"),
    "ssm_state_size": (2**14, "mamba_d_state"),
    "conv_kernel": (1024, "mamba_d_conv"),
    "index_topk": (2**25,),
    "index_n_heads": (4096,),
    "index_head_dim": (2**14,),
    "index_topk_freq": (MOST_LAYERS,),
    "index_skip_topk_offset": (MOST_LAYERS,),
    "compressed_sparse_attention": (2**14,),
    "heavily_compressed_attention": (2**14,),
    "o_groups": (4096,),
    "o_lora_rank": (2**17,),
    "hc_mult": (64,),
    "global_head_dim": (2**14,),
    "num_global_key_value_heads": (4096,),
    "num_kv_shared_layers": (MOST_LAYERS,),
    "hidden_size_per_layer_input": (2**17,),
    "vocab_size_per_layer_input": (2**23,),
    "moe_latent_size": (2**17,),
}
FAMILY_LISTS = ("layers_block_type", "kda_layers", "indexer_types", "index_topk_pattern", "compress_ratios")


@dataclass(frozen=True)
class ConfigKeys:
    """A config over its family's defaults. A value of null means "none", and takes no default."""

    given: Mapping[str, Any]
    defaults: Mapping[str, Any]
    prefix: str = ""  # of field names, where the config is nested in another
    sizes: Sizes = field(default_factory=lambda: {**SIZES, **FAMILY_SIZES})

    def nested(self, key: str) -> "ConfigKeys":
        """The config under `key`, which is empty if there is none."""
        inner = self.given.get(key)
        return checked_keys({} if inner is None else inner, self.prefix + key)

    def but(self, **values: Any) -> "ConfigKeys":
        return replace(self, given={**self.given, **values})

    def size(self, key: str, default: int | None = None) -> int:
        """A positive whole number, which must be there unless it has a default."""
        if self._value(key) is not None:
            return self._whole(key, least=1)
        if default is None:
            raise self.error(key, "is missing; copy it from the model's config.json")
        return default

    def count(self, key: str) -> int:
        """A whole number that is 0 when the model has no such thing."""
        return 0 if self._value(key) is None else self._whole(key, least=0)

    def flag(self, key: str) -> bool:
        value = self._value(key)
        if isinstance(value, bool | None):
            return bool(value)
        word = value.strip().lower() if isinstance(value, str) else ""
        if word not in ("true", "false"):
            raise self.error(key, f"must be true or false, not {shown(value)}")
        return word == "true"

    def word(self, key: str) -> str:
        value = self._value(key)
        if not isinstance(value, str | None):
            raise self.error(key, f"must be a name, not {shown(value)}")
        return (value or "").strip().lower()

    def items(self, key: str) -> Sequence[Any]:
        value = self._value(key)
        if not isinstance(value, list | tuple | None) or len(value or ()) > MOST_LAYERS:
            raise self.error(key, f"must be a list of at most {MOST_LAYERS} items, not {shown(value)}")
        return value or ()

    def per_layer(self, key: str, layers: int) -> Sequence[Any]:
        """A list with an item for each layer, or else an empty one."""
        items = self.items(key)
        if items and len(items) != layers:
            raise self.error(key, f"lists {len(items)} layers, but the model has {layers}; make them agree")
        return items

    def indices(self, key: str) -> set[int]:
        indices = set()
        for item in self.items(key):
            index = as_whole(item)
            if index is None or not 0 <= index <= MOST_LAYERS:
                raise self.error(key, f"must list layer numbers up to {MOST_LAYERS:,}, not {shown(item)}")
            indices.add(index)
        return indices

    def has(self, key: str) -> bool:
        return self._value(key) is not None

    def error(self, key: str, problem: str) -> InputError:
        return InputError(problem, field=self.prefix + self.spelt(key))

    def spelt(self, key: str) -> str:
        """What this config calls `key`."""
        others = self.sizes[key][1:] if key in self.sizes else ()
        names = [name for name in (key, *others) if name in self.given]
        return min(names, key=lambda name: self.given[name] is None, default=key)

    def _value(self, key: str) -> Any:
        return self.given.get(self.spelt(key), self.defaults.get(key))

    def _whole(self, key: str, least: int) -> int:
        value, most = self._value(key), self.sizes[key][0]
        number = as_whole(value)
        if number is None or not least <= number <= most:
            raise self.error(key, f"must be a whole number from {least} to {most:,}, not {shown(value)}")
        return number


def checked_keys(config: object, field: str = "") -> ConfigKeys:
    if not isinstance(config, Mapping) or len(config) > _MOST_KEYS:
        raise InputError(f"must be a mapping of at most {_MOST_KEYS} config keys, not {shown(config)}", field)
    for key in config:
        if not isinstance(key, str) or len(key) > _LONGEST_KEY:
            raise InputError(f"{shown(key)} is not a config key; remove it", field)
    return ConfigKeys(config, {}, f"{field}." if field else "")


def as_whole(value: object) -> int | None:
    """The whole number that `value` spells, such as 4096, "4096" or 1e3, if it spells one."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return int(number) if number.is_integer() else None


def shown(value: object) -> str:
    """`value`, short enough for a message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python will not print an integer of thousands of digits
        return "a number this long"
