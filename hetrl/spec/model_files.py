"""Get a model's config.json from a disk or from the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from hetrl.errors import InputError
from hetrl.spec.text_files import detect_encoding

CONFIG = "config.json"
_MOST_BYTES = 4 * 2**20
_TIMEOUT_SECONDS = 5
_REMEDY = "give the model's config.json, or the folder that holds it"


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
