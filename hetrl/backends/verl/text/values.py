"""The right side of an override, as Hydra and OmegaConf read it."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from hetrl.backends.verl.text.placeholders import as_typed, is_known, reason_of
from hetrl.spec.fields import NUMBER
from hetrl.spec.wording import show

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PIECE = re.compile(rf"{_QUOTED}|\\.|\w+|.", re.S)
_INTERPOLATION = re.compile(r"(\\*)(\$\{[^}]*\}?)")
_WORDS = {"true": True, "false": False, "null": None}


class Unknown(NamedTuple):
    """A value that only a run would know. `text` has the shell's source for the parts that are missing."""

    text: str
    reason: str


class Alias(NamedTuple):
    """`${key}`: the value of another key."""

    key: str


class Unresolved(str):
    """Text in which `${...}` has yet to be filled in."""

    __slots__ = ()


def split_outside(text: str, separator: re.Pattern[str]) -> Iterator[str]:
    """The parts between the separators that are in no quote or bracket."""
    depth = start = 0
    for piece in _PIECE.finditer(text):
        depth += (piece[0] in ("[", "{", "(")) - (piece[0] in ("]", "}", ")"))
        if depth <= 0 and separator.fullmatch(piece[0]):
            yield text[start : piece.start()]
            start = piece.end()
    yield text[start:]


def read_value(text: str) -> object:
    text = text.strip()
    if text[:1] + text[-1:] in ("[]", "{}"):
        items = [item for item in split_outside(text[1:-1], re.compile(",")) if item.strip()]
        if text[0] == "[":
            return [read_value(item) for item in items]
        return {key.strip(" '\""): read_value(value) for key, _, value in (i.partition(":") for i in items)}
    if not is_known(text):
        return Unknown(as_typed(text).strip("'\""), reason_of(text))
    if re.fullmatch(_QUOTED, text, re.S):
        return _interpolated(_unquoted(text))
    if NUMBER.fullmatch(text):
        return int(text) if re.fullmatch(r"[-+]?[\d_]{1,30}", text) else float(text)
    if variable := re.search(r"\$[A-Za-z_(][^/]*", text):
        return Unknown(text, f"{show(variable[0])}, which only a shell could fill in")
    return _WORDS[text.lower()] if text.lower() in _WORDS else _interpolated(text)


def stray_character(text: str) -> str | None:
    """A character that Hydra forbids in an unquoted value. Lists, calls and interpolations are skipped."""
    if not is_known(text) or re.match(r"""\s*['"[{]|.*(?:\(|\$\{)""", text, re.S):
        return None
    found = re.search(r"""[!"#&'),;<=>[\]^`{}]|[^\x00-\x7f]""", re.sub(r"\\.", "", text))
    return found and found[0]


def plain(value: object) -> Any:
    """As JSON can hold it, with what only a run would know as it was typed."""
    match value:
        case Unknown(text):
            return Unresolved(text)
        case Alias(key):
            return Unresolved(f"${{{key}}}")
        case list():
            return list(map(plain, value))
    return value


def _unquoted(text: str) -> str:
    escape = re.compile(rf"(?<!\\)(\\+)({text[0]}|\Z)")
    return escape.sub(lambda found: "\\" * (len(found[1]) // 2) + found[2], text[1:-1])


def _interpolated(text: str) -> object:
    if alias := re.fullmatch(r"\$\{([\w.]+)\}", text):
        return Alias(alias[1])
    if live := next((found for found in _INTERPOLATION.finditer(text) if len(found[1]) % 2 == 0), None):
        return Unknown(text, f"{show(live[2])}, which is filled in when it runs")
    return re.sub(r"(\\+)(?=\$\{)", lambda found: "\\" * (len(found[1]) // 2), text)
