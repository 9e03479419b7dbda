"""Single values as people type them: quoted, padded, in any case. What could be misread is refused."""

import math
import numbers
import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BeforeValidator, FailFast

from hetrl.errors import InputError
from hetrl.spec.limits import MAX_NAME_CHARACTERS
from hetrl.spec.wording import either, show

FORMAT_VERSION = 1
NUMBER = re.compile(r"[-+]?(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,9})?", re.ASCII)
ONE_OR_THOUSAND = re.compile(r"[1-9]\d{0,2}\.000", re.ASCII)  # much of Europe writes 1000 as 1.000

_GROUPED = re.compile(r"[-+]?\d+(?:[,.'\u2019\s]\d+)+")
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u2060\ufeff"))
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def tidy(text: str) -> str:
    """Strip whitespace and invisible characters, and normalise to NFC."""
    if text.isascii():
        return text.strip()
    return unicodedata.normalize("NFC", text.translate(_INVISIBLE)).strip()


def read_text(value: object) -> str:
    if isinstance(value, str):
        return tidy(value)
    if type(value) is int and value.bit_length() <= 64:
        return str(value)
    remedy = "put it in quotes" if isinstance(value, numbers.Real) else "give one name"
    raise InputError(f"expected text, not {show(value)}; {remedy}")


def read_name(value: object) -> str:
    name = read_text(value)
    if not 0 < len(name) <= MAX_NAME_CHARACTERS:
        raise InputError(
            f"{show(name)} has {len(name)} characters; give a name of 1 to {MAX_NAME_CHARACTERS}"
        )
    if not name.isprintable() and any(unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") for c in name):
        raise InputError(f"{show(name)} has a control character; remove it")
    return name


def read_number(value: object, low: float, high: float) -> int | float:
    number = value if type(value) is int or type(value) is float else _to_number(value)
    if low <= number <= high:
        return number
    if isinstance(number, float) and not math.isfinite(number):
        raise InputError(f"{show(value)} is not a finite number; give the real figure")
    bound = f"at least {_bound(low)}" if number < low else f"at most {_bound(high)}"
    raise InputError(f"{show(value)} is too {'small' if number < low else 'large'}; it must be {bound}")


def read_whole(value: object, low: int, high: int) -> int:
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, str) and ONE_OR_THOUSAND.fullmatch(text := tidy(value)):
        raise InputError(f"{text} is ambiguous; write {text[:-4]} or {text.replace('.', '')}")
    number = read_number(value, low, high)
    if number != int(number):
        raise InputError(f"{show(value)} is not a whole number; write one, with no thousands separator")
    return int(number)


def _to_number(value: object) -> int | float:
    if isinstance(value, str):
        return _parse_number(tidy(value))
    if isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal):
        raise InputError(f"expected a number, not {show(value)}")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _parse_number(text: str) -> int | float:
    if NUMBER.fullmatch(text):
        return int(text) if text.isdigit() and len(text) <= 20 else float(text)
    if _GROUPED.fullmatch(text):
        raise ambiguous_number(text)
    raise InputError(f"expected a number, not {show(text)}; write digits only, with no unit")


def ambiguous_number(text: str, field: str = "") -> InputError:
    remedy = "write it with no thousands separator, and with a point for decimals"
    return InputError(f"{show(text)} is an ambiguous number; {remedy}", field)


def _bound(number: float) -> str:
    return f"{number:,}" if isinstance(number, int) else f"{number:g}"


def read_flag(value: object) -> bool:
    if isinstance(value, bool):
        return value
    word = tidy(value).lower() if isinstance(value, str) else ""
    if word not in _FLAGS:
        raise InputError(f"expected true or false, not {show(value)}")
    return _FLAGS[word]


def read_version(value: object) -> int:
    version = read_whole(value, 1, 2**63)
    if version > FORMAT_VERSION:
        raise InputError(
            f"version {version} is newer than this HetRL reads ({FORMAT_VERSION}); upgrade HetRL"
        )
    return version


def _read_list(value: object) -> Sequence[object]:
    if not isinstance(value, list | tuple):
        raise InputError(
            f"expected a list, not {show(value)}; put its entries in [ ], or start each with '- '"
        )
    return value


def read_table(value: object) -> dict[str, Any]:
    """A mapping with its keys tidied."""
    if not isinstance(value, Mapping):
        raise InputError(f"expected keys with values, not {show(value)}; write them as {{key: value}}")
    table = {}
    for key, entry in value.items():
        if (name := read_text(key)) in table:
            raise InputError(f"the key {show(name)} appears twice; remove one")
        table[name] = entry
    return table


def number(low: float, high: float) -> BeforeValidator:
    return BeforeValidator(lambda value: read_number(value, low, high))


def whole(low: int, high: int) -> BeforeValidator:
    return BeforeValidator(lambda value: read_whole(value, low, high))


_Word = TypeVar("_Word", bound=str)


def read_choice(value: object, choices: tuple[_Word, ...]) -> _Word:
    """Match one of `choices`, ignoring case and treating - as _."""
    for word in choices:
        if isinstance(value, str) and tidy(value).lower().replace("-", "_") == word.replace("-", "_"):
            return word
    raise InputError(f"{show(value)} is not a choice here; use {either(choices)}")


def one_of(literal: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: read_choice(value, get_args(literal)))


def some_of(*choices: str) -> BeforeValidator:
    return BeforeValidator(lambda value: tuple(read_choice(each, choices) for each in _read_list(value)))


_Key = TypeVar("_Key")
_Entry = TypeVar("_Entry")

Text = Annotated[str, BeforeValidator(read_text)]
Name = Annotated[str, BeforeValidator(read_name)]
OptionalName = Annotated[str | None, BeforeValidator(lambda value: None if value == "" else read_name(value))]
Flag = Annotated[bool, BeforeValidator(read_flag)]
Version = Annotated[int, BeforeValidator(read_version)]
Items = Annotated[tuple[_Entry, ...], FailFast(), BeforeValidator(_read_list)]
Table = Annotated[dict[_Key, _Entry], BeforeValidator(read_table)]
