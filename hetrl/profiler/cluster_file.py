"""Saves a cluster spec as a file that is easy to edit."""

import json
import re
from collections.abc import Iterator
from typing import Any

from hetrl.spec.cluster import Cluster
from hetrl.spec.output import format_json, write_whole

# PyYAML would leave bare some names that we read as numbers, such as 1e3. These are text to any reader.
_BARE = re.compile(r"(?!(?:y|n|yes|no|on|off|true|false|null)\Z)[a-z][\w.-]*", re.ASCII | re.IGNORECASE)


def cluster_data(cluster: Cluster) -> dict[str, Any]:
    data = cluster.model_dump(mode="json", exclude_none=True)
    return {key: value for key, value in data.items() if value not in ([], {})}


def save_cluster(cluster: Cluster, path: str) -> None:
    """Save atomically, as YAML unless the name ends in .json."""
    is_json = path.lower().endswith(".json")
    write_whole(path, format_json(cluster_data(cluster)) + "\n" if is_json else cluster_yaml(cluster))


def cluster_yaml(cluster: Cluster) -> str:
    return "".join(f"{line}\n" for line in _block(cluster_data(cluster)))


def _block(table: dict[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in table.items():
        start = f"{indent}{_flow(key)}:"
        if value == []:
            continue
        if isinstance(value, list):
            yield start
            yield from (f"{indent}  - {_flow(entry)}" for entry in value)
        elif isinstance(value, dict) and any(map(_is_long, value.values())):
            yield start
            yield from _block(value, indent + "  ")
        else:
            yield f"{start} {_flow(value)}"


def _is_long(value: object) -> bool:
    """A table, or a list that holds more than words."""
    if isinstance(value, list):
        return not all(isinstance(entry, str) and _BARE.fullmatch(entry) for entry in value)
    return isinstance(value, dict)


def _flow(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(entry)}" for key, entry in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, str) and _BARE.fullmatch(value):
        return value
    return "".join(
        c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(value, ensure_ascii=False)
    )
