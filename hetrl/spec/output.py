"""Writes documents: JSON that a person can read, in files that are never half written."""

import json
import os
import secrets
import shutil
from os import PathLike
from pathlib import Path

from hetrl.errors import InputError

_WIDTH = 100
_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2, "/dev/fd/1": 1, "/dev/fd/2": 2}
_one_line = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def format_json(value: object, indent: str = "") -> str:
    """Indented JSON, in which each entry of a list, and whatever is short, takes one line."""
    inner = indent + "  "
    if not isinstance(value, dict | list) or _is_short(value):
        return _one_line(value)
    if isinstance(value, dict):
        lines = (f"{_one_line(key)}: {format_json(entry, inner)}" for key, entry in value.items())
        return f"{{\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}}}"
    return f"[\n{inner}" + f",\n{inner}".join(map(_one_line, value)) + f"\n{indent}]"


def _is_short(value: dict[str, object] | list[object]) -> bool:
    entries = value.values() if isinstance(value, dict) else value
    return not any(isinstance(entry, dict | list) for entry in entries) and len(_one_line(value)) <= _WIDTH


def write_whole(path: str | PathLike[str], text: str) -> None:
    """Replaces the file at `path`, or the one that it links to, in one step."""
    target, data = Path(path), text.encode()
    try:
        if str(target) in _STREAMS:  # may stand for a file that the shell has open, which must stay
            with open(_STREAMS[str(target)], "wb", closefd=False) as stream:
                stream.write(data)
        elif target.exists() and not target.is_file():  # a pipe or a device cannot be replaced
            target.write_bytes(data)
        else:
            _replace(Path(os.path.realpath(target)), data)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        remedy = "name a file in a folder that exists and that you can write to"
        raise InputError(f"cannot be written ({reason}); {remedy}", source=str(path)) from None


def _replace(target: Path, data: bytes) -> None:
    if target.exists():
        target.open("ab").close()  # a rename would overwrite even a read-only file
    temporary = target.with_name(f".hetrl-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:  # unlike tempfile's, its permissions follow the umask
            if target.exists():
                shutil.copymode(target, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
