"""Finds a workload's model in the catalog, on disk or on the hub, and makes it usable offline."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hetrl.catalog.models import find_model, nearest_models
from hetrl.errors import InputError
from hetrl.spec.model import UNNAMED, Model
from hetrl.spec.model_config import find_nest, model_from_config
from hetrl.spec.model_encoders import TOWERS
from hetrl.spec.model_keys import FAMILY_LISTS, LISTS, checked_keys
from hetrl.spec.text_files import detect_encoding

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*(?<!\.json)", re.ASCII)
_LONGEST_TEXT = 1024
_MOST_ITEMS = 16
_LISTS = (*LISTS, *FAMILY_LISTS, "fullatt_block_indexes", "deepstack_visual_indexes")

CONFIG = "config.json"
_MOST_BYTES = 4 * 2**20
_TIMEOUT_SECONDS = 5
_REMEDY = "give the model's config.json, or the folder that holds it"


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
            return _self_contained(
                read_config(path), location=str(path.parent if path.name == CONFIG else path)
            )
        if find_model(name) is None:
            return _self_contained(_download(name), location=name)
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
    return next((name for name in names if name and isinstance(name, str)), UNNAMED)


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


def _self_contained(data: bytes, location: str) -> dict[str, Any]:
    try:
        config = parse_config(data)
        model_from_config(config, location)
    except InputError as error:
        # The key is in the model's file, not the workload's, so it cannot be the error's field.
        raise InputError(f"{location}: {error}") from error
    return _trimmed(config) | {"_name_or_path": location}


def _trimmed(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keys that would only bloat a plan, such as a list of labels or of quantized modules."""
    nest = find_nest(config)
    kept = _small_keys(config) | {nest: _language_keys(config[nest])} if nest else _language_keys(config)
    return kept | _inner_configs(config, TOWERS)


def _language_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    return _small_keys(config) | _inner_configs(config, ("linear_attn_config", "per_layer_config"))


def _inner_configs(config: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    present = (key for key in keys if isinstance(config.get(key), Mapping))
    return {key: _small_keys(checked_keys(config[key], key).given) for key in present}


def _small_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for key, value in config.items():
        if key == "id2label" and value and isinstance(value, Mapping):
            kept["num_labels"] = config.get("num_labels") or len(value)
        elif key in _LISTS and isinstance(value, list | tuple):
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


def model_location(source: str | Mapping[str, Any]) -> str | None:
    """The hub id or folder of a model's weights, or None for an inline config."""
    if not isinstance(source, str):
        location = source.get("_name_or_path")
        return str(Path(location).parent) if location and Path(location).is_file() else location or None
    entry = find_model(source)
    return source if "/" in source or not entry else entry.hub_id_of(source)


def find_config(name: str, folder: Path) -> Path | None:
    """The absolute path of the config file that `name` points at, if it points at anything."""
    try:
        typed = Path(name).expanduser()
        path = next((base / typed for base in (folder, Path()) if (base / typed).exists()), None)
    except (OSError, RuntimeError, ValueError):  # no path at all: too long, or an unknown user's home
        return None
    if path is None:
        return None
    # Only the folder is resolved: in the hub's cache, config.json links to a blob far from the weights.
    return path.resolve() / CONFIG if path.is_dir() else path.parent.resolve() / path.name


def read_config(path: Path) -> bytes:
    """A file's bytes, up to just past the limit, so that naming the weights by mistake costs nothing."""
    try:
        if not path.is_file():
            raise InputError(f"there is no file {path}; {_REMEDY}")
        with path.open("rb") as file:
            return file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check its permissions") from error


def parse_config(data: bytes) -> dict[str, Any]:
    """Parse the JSON object of a config file."""
    if len(data) > _MOST_BYTES:
        raise InputError(f"it is over {_MOST_BYTES >> 20} MiB; {_REMEDY}")
    try:
        config = json.loads(data.decode(detect_encoding(data)))
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({error}); {_REMEDY}") from error
    if not isinstance(config, dict):
        raise InputError(f"it is not a JSON object; {_REMEDY}")
    return config


def download_config(repository: str) -> bytes:
    """A model's config from the hub, or from the hub's local cache if that fails."""
    # Imported late, since the import takes longer than planning a small job.
    import huggingface_hub as hub

    try:
        return _fetch(hub.hf_hub_url(repository, CONFIG))
    except hub.errors.HFValidationError as error:
        raise InputError("it is not a valid hub id") from error
    except Exception as error:  # the client passes on the errors of whichever HTTP library it uses
        cached = hub.try_to_load_from_cache(repository, CONFIG)
        if isinstance(cached, str):
            return read_config(Path(cached))
        raise InputError(_reason(error)) from error


def _fetch(url: str) -> bytes:
    # Not hf_hub_download, which prints its progress and retries a dead network for minutes.
    from huggingface_hub import get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    data = b""
    with get_session().stream("GET", url, headers=build_hf_headers(), timeout=_TIMEOUT_SECONDS) as reply:
        hf_raise_for_status(reply)
        for chunk in reply.iter_bytes():
            data += chunk
            if len(data) > _MOST_BYTES:
                break
    return data


def _reason(error: Exception) -> str:
    from huggingface_hub import errors

    match error:
        case errors.GatedRepoError():
            return "it is gated on the hub (accept its licence there, and set HF_TOKEN)"
        case errors.RepositoryNotFoundError():
            return "the hub has no such model (set HF_TOKEN if it is private)"
        case errors.EntryNotFoundError():
            return f"it has no {CONFIG} on the hub"
        case errors.HfHubHTTPError():
            return f"the hub did not give it (HTTP {error.response.status_code})"
        case errors.OfflineModeIsEnabled():
            return "the hub was not asked, since HF_HUB_OFFLINE is set"
    return "the hub could not be reached"
