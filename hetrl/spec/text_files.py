"""Decodes the text files that users save: UTF-8, UTF-16 or UTF-32, with or without a BOM, or Windows-1252."""

import io
import re
from collections.abc import Generator
from pathlib import Path

import chardet

from hetrl.errors import InputError
from hetrl.spec.wording import unreadable

_ENCODINGS = (
    *("utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be"),
    *("utf-32", "utf-32-le", "utf-32-be"),
)
_HEAD_BYTES = 2**16
_LONGEST_LINE = 2**20  # a longer one comes in pieces
_CONTROL = re.compile(r"[\x01-\x06\x0e-\x1a\x1c-\x1f]")  # except those that terminals use
_MOST_CONTROL = 0.02  # of the characters of a text. Random bytes have 0.09.
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9")


def detect_encoding(data: bytes) -> str:
    """The codec for `data`. chardet names none for ASCII with many control codes, such as a coloured log."""
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False)
    return found["encoding"] or "utf-8"


def decode_text(data: bytes) -> str | None:
    """The text of a whole file, or None if it is binary or damaged."""
    try:
        text = data.decode(detect_encoding(data))
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text.lstrip("\ufeff")


def read_lines(path: str, tool: str = "verl") -> Generator[str, None, None]:
    """Stream the lines that `tool` printed, from a file of any size. Damaged bytes are replaced.

    Each line ends in a line feed, unless it is cut off. A carriage return ends a line too.
    """
    wanted = f"a file that holds what {tool} printed"
    try:
        with open(path, "rb") as raw:  # noqa: PTH123 - Path would take "" for this folder
            buffered = io.BufferedReader(raw, _HEAD_BYTES)  # a pipe can be peeked at, but not rewound
            if (head := buffered.peek()).startswith(_ARCHIVES):
                raise InputError("is compressed; unpack it first", source=path)
            encoding = detect_encoding(head)
            if len(_CONTROL.findall(head.decode(encoding, "replace"))) > _MOST_CONTROL * len(head):
                raise InputError(f"is not text; give {wanted}", source=path)
            with io.TextIOWrapper(buffered, encoding, errors="replace") as text:
                while line := text.readline(_LONGEST_LINE):
                    yield line
    except InputError:
        raise
    except IsADirectoryError:
        example = Path(path) / "*.log"
        raise InputError(
            f"is a folder, and not a run's; name the logs in it, as in {example}", source=path
        ) from None
    except (OSError, ValueError) as error:
        raise unreadable(path, error, wanted) from None
