"""The models that a workload names, as transformers knows them. No weights are read here."""

import string
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from hetrl.backends.torch.engine.origin import SCORE, Origin
from hetrl.backends.torch.engine.reading import WeightFiles
from hetrl.errors import InputError
from hetrl.spec.model import Model
from hetrl.spec.model_location import model_location
from hetrl.spec.model_source import load_model
from hetrl.spec.workload import ModelSource

_END, _UNKNOWN = "<end>", "<unknown>"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SHAPE = ("model_type", "layers", "hidden", "heads", "kv_heads", "vocab")


def find_origin(source: ModelSource, scores: bool) -> Origin:
    """Keys that were given inline stand for random weights."""
    planned, location = load_model(source), model_location(source)
    with _loading(location or planned.name):
        if location:
            config = AutoConfig.from_pretrained(location, trust_remote_code=False)
        else:
            config = _inline_config(source, planned)
    found = load_model(config.to_dict())
    for key in _SHAPE:
        if getattr(found, key) != getattr(planned, key):
            figures = f"{key} {getattr(found, key)}, but the plan is for {getattr(planned, key)}"
            raise InputError(f"{planned.name} has {figures}; plan again")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{planned.name} is quantised; name the model that it was made from")
    return Origin(config, location, scores)


def check_files(origin: Origin, needs_head: bool) -> None:
    """What can be told of a folder before anything is reserved."""
    if origin.location and Path(origin.location).is_absolute():
        files = WeightFiles(Path(origin.location))
        if needs_head and SCORE not in files.paths:
            raise InputError(f"{origin.location} has no {SCORE}; give a sequence classifier with one label")


def find_tokenizer(origin: Origin) -> PreTrainedTokenizerBase | None:
    if not origin.location:
        return None
    folder = Path(origin.location)
    if folder.is_absolute() and not any((folder / name).exists() for name in _TOKENIZER_FILES):
        return None
    with _loading(f"the tokenizer of {origin.location}"):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            origin.location, trust_remote_code=False
        )
    return tokenizer


def character_tokenizer(size: int) -> PreTrainedTokenizerBase:
    """For a model that has none. It knows as much of ASCII as `size` tokens hold, digits first."""
    symbols = [_END, _UNKNOWN, *string.printable][:size]
    inner = Tokenizer(models.WordLevel({symbol: index for index, symbol in enumerate(symbols)}, _UNKNOWN))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token=_END, unk_token=_UNKNOWN)


def generation_config(origin: Origin, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig:
    """Its `eos_token_id` lists every token that ends a response."""
    config = GenerationConfig()
    with suppress(OSError):  # most base models have none
        config = GenerationConfig.from_pretrained(origin.location) if origin.location else config
    given = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    config.eos_token_id = sorted({*given, tokenizer.eos_token_id} - {None}) or None
    return config


def _inline_config(source: ModelSource, planned: Model) -> PreTrainedConfig:
    """Where keys are left out or spelt another way, the planner's reading holds."""
    assert not isinstance(source, str)
    read = {
        "model_type": planned.model_type,
        "num_hidden_layers": planned.layers,
        "hidden_size": planned.hidden,
        "num_attention_heads": planned.heads,
        "num_key_value_heads": planned.kv_heads,
        "head_dim": planned.head_dim,
        "vocab_size": planned.vocab,
        "tie_word_embeddings": planned.tied,
    }
    if not planned.experts:
        read["intermediate_size"] = round(planned.ffn_width)
    special = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": 0}
    keys: dict[str, Any] = special | source | read
    config: PreTrainedConfig = AutoConfig.for_model(**keys)
    return config


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except (
        Exception
    ) as error:  # transformers passes on the errors of the hub, of its parsers and of its checks
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{what} cannot be loaded ({reason})") from None
