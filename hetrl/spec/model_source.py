"""Find the model that a workload names, and put it in a form that stands alone offline."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hetrl.catalog.models import find_model, nearest_models
from hetrl.errors import InputError
from hetrl.spec.model import Model
from hetrl.spec.model_config import find_nest, model_from_config
from hetrl.spec.model_files import CONFIG, download_config, find_config, parse_config, read_config
from hetrl.spec.model_keys import LISTS

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*(?<!\.json)", re.ASCII)
_LONGEST_TEXT = 1024
_MOST_ITEMS = 16


def resolve_model(value: str | Mapping[str, Any], *, folder: Path | None) -> str | dict[str, Any]:
    """A catalog name as it was typed, or else the model's config.

    A relative path is tried in `folder`, then in the working directory. With no `folder`, as for a
    request to the service, neither the file system nor the network is touched.
    """
    if not isinstance(value, str):
        load_model(value)
        return _trimmed(value)
    name = value.strip()
    if folder is not None and name:
        if path := find_config(name, folder):
            return _standing_alone(
                read_config(path), origin=str(path.parent if path.name == CONFIG else path)
            )
        if find_model(name) is None:
            return _standing_alone(_download(name), origin=name)
    load_model(name)
    return name


def load_model(value: str | Mapping[str, Any]) -> Model:
    """The model for what `resolve_model` returned."""
    if not isinstance(value, str):
        return model_from_config(value, _name(value))
    model = find_model(value)
    if model is None:
        raise _unknown(value, "is not in the catalog", "the keys of its config.json inline")
    return replace(model_from_config(model.config, value.strip()), context=model.context_of(value))


def _name(config: object) -> str:
    names = (config.get(key) for key in ("name", "_name_or_path")) if isinstance(config, Mapping) else ()
    return next((name for name in names if name and isinstance(name, str)), "inline model")


def _download(name: str) -> bytes:
    alternative = "the path of its folder or config.json"
    if not _HUB_ID.fullmatch(name):
        problem = "is not a catalog name, a file or folder that exists, or a hub id (organisation/model)"
        raise _unknown(name, problem, alternative)
    try:
        return download_config(name)
    except InputError as error:
        problem = f"is not a catalog name or a folder, and {error.problem}"
        raise _unknown(name, problem, alternative) from error


def _unknown(name: str, problem: str, alternative: str) -> InputError:
    nearest = ", ".join(nearest_models(name)) or "a catalog name such as Qwen/Qwen3-8B"
    return InputError(f"model {name[:200]!r} {problem}; use {nearest}, or give {alternative}")


def _standing_alone(data: bytes, origin: str) -> dict[str, Any]:
    try:
        config = parse_config(data)
        model_from_config(config, origin)
    except InputError as error:
        # The key is in the model's file, not the workload's, so it cannot be the error's field.
        raise InputError(f"{origin}: {error}") from error
    return _trimmed(config) | {"_name_or_path": origin}


def _trimmed(config: Mapping[str, Any]) -> dict[str, Any]:
    """A checked config less what would only swell a plan, such as a vision tower or a list of labels."""
    nest = find_nest(config)
    return _small_keys(config) | ({nest: _small_keys(config[nest])} if nest else {})


def _small_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for key, value in config.items():
        if key == "id2label" and value and isinstance(value, Mapping):
            kept["num_labels"] = config.get("num_labels") or len(value)
        elif key in LISTS and isinstance(value, list | tuple):
            kept[key] = list(filter(_is_plain, value))
        elif _is_plain(value) or (_is_small(value) and not key.endswith(("_config", "label2id"))):
            kept[key] = value
    return kept


def _is_small(value: object) -> bool:
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return isinstance(items, list) and len(items) <= _MOST_ITEMS and all(map(_is_plain, items))


def _is_plain(value: object) -> bool:
    """Whether strict JSON holds `value` in a few bytes."""
    if isinstance(value, str):
        return len(value) <= _LONGEST_TEXT
    return value is None or (isinstance(value, int | float) and abs(value) < 2**63)
