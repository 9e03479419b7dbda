"""Read the values of a Hugging Face config, whatever its family calls them and however they were typed."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hetrl.errors import InputError

_WIDEST = 2**20
_MOST_LAYERS = 1024

# Each size that we read, under its usual name: the most that it may be, then its other names.
SIZES: dict[str, tuple[int, *tuple[str, ...]]] = {
    "num_hidden_layers": (_MOST_LAYERS, "n_layer", "n_layers", "num_layers"),
    "hidden_size": (2**17, "n_embd", "n_embed", "d_model"),
    "num_attention_heads": (4096, "n_head", "n_heads", "num_heads"),
    "num_key_value_heads": (4096, "num_kv_heads", "multi_query_group_num"),
    "head_dim": (2**14, "kv_channels"),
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
    "num_experts_per_tok": (2**14, "experts_per_token"),
    "moe_intermediate_size": (_WIDEST,),
    "n_shared_experts": (2**14, "num_shared_experts"),
    "shared_expert_intermediate_size": (_WIDEST, "shared_intermediate_size"),
    "first_k_dense_replace": (_MOST_LAYERS,),
    "decoder_sparse_step": (_MOST_LAYERS, "interleave_moe_layer_step"),
    "moe_layer_freq": (_MOST_LAYERS,),
    "sliding_window": (2**25, "attention_chunk_size", "window_size"),
    "sliding_window_pattern": (_MOST_LAYERS, "_sliding_window_pattern"),
    "max_window_layers": (_MOST_LAYERS,),
}
LISTS = (
    "architectures",
    "layer_types",
    "attention_layers",
    "mlp_layer_types",
    "mlp_only_layers",
    "moe_layers",
)


@dataclass(frozen=True)
class ConfigKeys:
    """A config over its family's defaults. A value of null means "none", and takes no default."""

    given: Mapping[str, Any]
    defaults: Mapping[str, Any]
    prefix: str = ""  # of field names, where the config is nested in another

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
        if not isinstance(value, list | tuple | None) or len(value or ()) > _MOST_LAYERS:
            raise self.error(key, f"must be a list of at most {_MOST_LAYERS} items, not {shown(value)}")
        return value or ()

    def has(self, key: str) -> bool:
        return self._value(key) is not None

    def error(self, key: str, problem: str) -> InputError:
        return InputError(problem, field=self.prefix + self.spelt(key))

    def spelt(self, key: str) -> str:
        """What this config calls `key`."""
        others = SIZES[key][1:] if key in SIZES else ()
        names = [name for name in (key, *others) if name in self.given]
        return min(names, key=lambda name: self.given[name] is None, default=key)

    def _value(self, key: str) -> Any:
        return self.given.get(self.spelt(key), self.defaults.get(key))

    def _whole(self, key: str, least: int) -> int:
        value, most = self._value(key), SIZES[key][0]
        number = as_whole(value)
        if number is None or not least <= number <= most:
            raise self.error(key, f"must be a whole number from {least} to {most:,}, not {shown(value)}")
        return number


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
