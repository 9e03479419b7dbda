"""Tables in JSON or in Python's notation, wherever they stand in a text, and typed reads of their values."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hetrl.errors import InputError

_OPENING = re.compile(r"""\{\s*["']""")
_STRING_OR_BRACE = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|[{}]""")
_NAN = re.compile(r"(?<=\s)-?nan\b")  # as C prints it
_LARGEST = 1e15


def tables(text: str, keys: str) -> Iterator[dict[Any, Any]]:
    """The outermost tables that hold, at any depth, a key that matches `keys`."""
    distinctive, end = re.compile(rf"""["'](?:{keys})["']\s*:"""), 0
    while opening := _OPENING.search(text, end):
        end = _end(text, opening.start())
        if distinctive.search(written := text[opening.start() : end]):
            if not isinstance(table := _value(written), dict):
                line = text.count("\n", 0, opening.start()) + 1
                raise InputError(
                    "what starts here is cut off or damaged; save the output again", f"line {line}"
                )
            yield table


def _end(text: str, start: int) -> int:
    depth = 0
    for token in _STRING_OR_BRACE.finditer(text, start):
        depth += (token[0] == "{") - (token[0] == "}")
        if not depth:
            return token.end()
    return len(text)


def _value(written: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(_NAN.sub("null", written))
    with (
        suppress(ValueError, RecursionError, SyntaxError, TypeError, MemoryError, OverflowError),
        warnings.catch_warnings(action="ignore"),  # about odd escapes
    ):
        return ast.literal_eval(written)
    return None


def table_at(table: object, *keys: str) -> dict[Any, Any]:
    """The table under these keys, or an empty one."""
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table if isinstance(table, dict) else {}


def list_at(table: dict[Any, Any], key: str) -> list[Any]:
    return value if isinstance(value := table.get(key), list) else []


def text_at(table: dict[Any, Any], key: str) -> str:
    return value if isinstance(value := table.get(key), str) and value.isprintable() else ""


def amount_at(table: dict[Any, Any], key: str) -> float | None:
    return value if isinstance(value := table.get(key), int | float) and 0 <= value <= _LARGEST else None
