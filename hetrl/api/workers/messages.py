"""What the server and a worker say to each other: pickles, each after its length."""

import pickle
import struct
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

LENGTH = struct.Struct(">Q")
INTERRUPT = "interrupt"


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    reports: bool  # whether it takes `progress`


class Reply(NamedTuple):
    """Any number of kind `progress`, and then one other."""

    kind: Literal["progress", "returned", "raised", "interrupted", "failed"]
    value: Any = None
    spent: bool = False  # the worker has grown, and should be replaced


def packed(message: object) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data
