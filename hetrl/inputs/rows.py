"""The rows of a data file, in JSON Lines or Parquet."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hetrl.errors import InputError
from hetrl.spec.wording import show, unreadable

_PARQUET = b"PAR1"
_WANTED = "a JSON Lines or Parquet file"


def read_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row with its location for error messages, such as "line 3"."""
    try:
        with path.open("rb") as file:
            data = b"" if (head := file.read(len(_PARQUET))) == _PARQUET else head + file.read()
    except (OSError, ValueError) as error:
        raise unreadable(str(path), error, _WANTED) from None
    for place, row in _parquet_rows(path) if head == _PARQUET else _json_rows(data, path):
        if not isinstance(row, dict):
            raise InputError(
                f'expected an object such as {{"prompt": "..."}}, not {show(row)}', place, str(path)
            )
        yield place, row


def _json_rows(data: bytes, path: Path) -> Iterator[tuple[str, object]]:
    try:
        # Not `spec.text_files`: verl's environment has no chardet, and JSON is always Unicode.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"is not UTF-8; give {_WANTED}", f"line {line}", str(path)) from None
    # Not splitlines(), which also cuts at characters that JSON allows inside a string.
    for number, line_text in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        try:
            if line_text.strip():
                yield f"line {number}", json.loads(line_text)
        except (ValueError, RecursionError) as error:
            problem = f"is not JSON ({getattr(error, 'msg', error)}); write one object on each line"
            raise InputError(problem, f"line {number}", str(path)) from None


def _parquet_rows(path: Path) -> Iterator[tuple[str, object]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:  # given a name, pyarrow would take some for URLs
            rows = (
                row for batch in pyarrow.parquet.ParquetFile(file).iter_batches() for row in batch.to_pylist()
            )
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"is not a whole Parquet file ({error})", source=str(path)) from None
