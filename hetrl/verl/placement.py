"""A placement: the node and GPUs of each of verl's groups. `pinning` imports it, so it needs no package."""

import base64
import json
import re
import zlib
from collections import Counter
from typing import Any, Literal, NamedTuple, get_args

from hetrl.errors import InputError

PoolName = Literal["trainer", "rollout", "reward"]

VARIABLE = "HETRL_PLACEMENT"
FORMAT_VERSION = 1

_ENCODED = re.compile(r"v([1-9]\d{0,8})\.(\S*)", re.ASCII)
_MOST_BYTES = 2**25
_UNREADABLE = "is not a whole placement; copy it again from `hetrl export`"


class Group(NamedTuple):
    node: str
    gpus: tuple[int, ...]  # in the order of its ranks


Placement = dict[PoolName, tuple[Group, ...]]
"""Each pool's groups, in the order of their ranks."""


def encode(placement: Placement) -> str:
    """Encode a placement: compressed, as Linux limits an argument to 128 KiB, and shell- and Hydra-safe."""
    packed = zlib.compress(json.dumps(placement, separators=(",", ":")).encode(), level=9)
    return f"v{FORMAT_VERSION}.{base64.urlsafe_b64encode(packed).decode().rstrip('=')}"


def decode(text: str) -> Placement:
    if not (found := _ENCODED.fullmatch(text.strip())):
        raise InputError(_UNREADABLE, VARIABLE)
    if int(found[1]) > FORMAT_VERSION:
        problem = f"is of format {found[1]}, and this HetRL reads up to {FORMAT_VERSION}; upgrade it"
        raise InputError(problem, VARIABLE)
    try:
        return _placement(json.loads(_unpacked(found[2])))
    except (ValueError, TypeError, AttributeError, RecursionError, zlib.error):
        raise InputError(_UNREADABLE, VARIABLE) from None


def _unpacked(letters: str) -> bytes:
    unpacker = zlib.decompressobj()
    packed = base64.b64decode(letters + "=" * (-len(letters) % 4), altchars="-_", validate=True)
    data = unpacker.decompress(packed, _MOST_BYTES)
    if not unpacker.eof or unpacker.unused_data:
        raise ValueError
    return data


def _placement(data: Any) -> Placement:
    placement = {pool: tuple(Group(node, tuple(gpus)) for node, gpus in rows) for pool, rows in data.items()}
    groups = [group for pool in placement.values() for group in pool]
    gpus = [(group.node, index) for group in groups for index in group.gpus]
    if not (
        {"trainer"} <= placement.keys() <= {*get_args(PoolName)}
        and all(placement.values())
        and all(group.gpus for group in groups)
        and all(isinstance(node, str) and type(index) is int and index >= 0 for node, index in gpus)
        and len(set(gpus)) == len(gpus)
    ):
        raise ValueError
    return placement


def gpus_by_node(encoded: str) -> Counter[str]:
    return Counter(group.node for pool in decode(encoded).values() for group in pool for _ in group.gpus)
