"""The shapes of common models, so that planning for them needs no network."""

import csv
import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

_DATA = Path(__file__).parent / "data" / "models.csv"
_COLUMNS = {
    "type": "model_type",
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn": "intermediate_size",
    "vocab": "vocab_size",
    "tied": "tie_word_embeddings",
}
# Words that name a tuning or a release of one shape. Any other word, such as AWQ or VL, may change it.
_SAME_SHAPE = re.compile(
    r"instruct|base|it|pt|chat|hf|thinking|reasoning|rl|exp|bf16|1m|2[3-9][01]\d|0[1-9][0-3]\d"
)
_OPTIONAL = re.compile(r"^(meta|nvidia)-|-bf16$")  # parts of a name that do not even tell tunings apart
_OTHER_ORGANISATIONS = {"meta-llama": ("meta",), "openai-community": ("openai",), "zai-org": ("thudm",)}
_MIRRORS = ("unsloth", "nousresearch")  # they republish others' models under the same names
_LONGEST_NAME = 200


@dataclass(frozen=True)
class CatalogModel:
    """A model's hub id, the keys of its config that give its shape, and where they were read."""

    name: str
    config: Mapping[str, Any]
    source: str
    contexts: Mapping[str, int]  # max_position_embeddings, of the model and of its known tunings

    def context_of(self, name: str) -> int | None:
        """A tuning has the same shape, but often another context."""
        return self.contexts.get(_repository(name))

    def hub_id_of(self, name: str) -> str:
        """For a name that was typed without its organisation."""
        is_shortened = name in self.name and _repository(name) == _repository(self.name)
        return self.name if is_shortened else f"{self.name.partition('/')[0]}/{name}"


@cache
def all_models() -> tuple[CatalogModel, ...]:
    """Every model in the catalog."""
    with _DATA.open(encoding="utf-8", newline="") as file:
        return tuple(map(_read_model, csv.DictReader(file)))


def find_model(name: str) -> CatalogModel | None:
    """The model of that name, or of which it is a tuning. Another organisation's namesake is not it."""
    organisation, _, repository = name.strip().lower().rpartition("/")
    model = _models().get(_shape_name(repository))
    if model is None or "/" not in name:
        return model
    owner = model.name.partition("/")[0].lower()
    return model if organisation in (owner, *_OTHER_ORGANISATIONS.get(owner, ()), *_MIRRORS) else None


def nearest_models(name: str) -> list[str]:
    """Up to three catalog names like `name`, the closest first."""
    typed = _shape_name(name[-_LONGEST_NAME:].strip().lower().rpartition("/")[2])
    return list(dict.fromkeys(_models()[match].name for match in difflib.get_close_matches(typed, _models())))


def _repository(name: str) -> str:
    return _OPTIONAL.sub("", name.strip().lower().rpartition("/")[2])


def _shape_name(repository: str) -> str:
    words = re.split(r"[-_ ]", _repository(repository))
    text = "-".join(word for word in words if not _SAME_SHAPE.fullmatch(word))
    # Llama-3 and Llama3 are one name, but Qwen3-2B is not Qwen-32B.
    return re.sub(r"(?<=[a-z])-", "", text)


@cache
def _models() -> dict[str, CatalogModel]:
    models = {_shape_name(model.name.partition("/")[2]): model for model in all_models()}
    # Mistral-7B, with no version, is the last one listed.
    return models | {re.sub(r"v0\.\d$", "", name): model for name, model in models.items()}


def _read_model(row: dict[str, str]) -> CatalogModel:
    texts = {key: row[column] for column, key in _COLUMNS.items() if row[column]}
    texts |= dict(pair.split("=") for pair in row["other_keys"].split())
    config: dict[str, Any] = {}
    for path, text in texts.items():
        inner, _, key = path.rpartition(".")
        (config.setdefault(inner, {}) if inner else config)[key] = _value(text)
    pairs = [(row["name"], row["context"]), *(pair.split("=") for pair in row["tunings"].split())]
    contexts = {_repository(name): int(text) for name, text in pairs if text}
    return CatalogModel(row["name"], config, row["source"], contexts)


def _value(text: str) -> object:
    if "|" in text:
        return list(map(_value, text.split("|")))
    return int(text) if text.isdigit() else {"true": True, "false": False, "null": None}.get(text, text)
