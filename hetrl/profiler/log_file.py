"""The lines of a log, however it was saved and however long it is."""

import codecs
import io
import json
import re
from collections.abc import Generator
from pathlib import Path

from hetrl.errors import InputError
from hetrl.spec.wording import unreadable

_HEAD_BYTES = 2**16
_LONGEST_LINE = 2**20  # a longer one comes in pieces
_CONTROL = re.compile(rb"[\x01-\x06\x0e-\x1a\x1c-\x1f]")  # but for those that terminals use
_MOST_CONTROL = 0.02  # of the bytes of a text. Random ones have 0.09.
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh9")


def read_lines(path: str, printer: str = "verl") -> Generator[str, None, None]:
    """Each ends in a line feed, unless it is cut off. A carriage return ends a line too."""
    wanted = f"a file that holds what {printer} printed"
    try:
        with open(path, "rb") as raw:  # noqa: PTH123 - Path would take "" for this folder
            buffered = io.BufferedReader(raw, _HEAD_BYTES)  # a pipe can be peeked at, but not rewound
            encoding = _encoding(buffered.peek(), path, wanted)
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


def _encoding(head: bytes, path: str, wanted: str) -> str:
    if head.startswith(_ARCHIVES):
        raise InputError("is compressed; unpack it first", source=path)
    marked = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not marked and len(_CONTROL.findall(head)) > _MOST_CONTROL * len(head):
        raise InputError(f"is not text; give {wanted}", source=path)
    # A log that was emptied while its writer had it open starts with zeros.
    return "utf-8" if head.startswith(bytes(4)) else json.detect_encoding(head)
