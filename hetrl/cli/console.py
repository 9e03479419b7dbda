"""All that the commands print: answers on standard output, and the rest on standard error."""

import io
import os
import sys
from contextlib import suppress
from typing import Any, TextIO

from rich.console import Console, RenderableType

from hetrl.errors import InputError
from hetrl.report.text import ASCII_GLYPHS, printable
from hetrl.spec.output import format_json

_WIDEST = 100


def print_view(view: RenderableType) -> None:
    screen = Console()
    text = _rendered(view, force_terminal=screen.is_terminal, width=min(screen.width, _WIDEST))
    print_line(text.translate(ASCII_GLYPHS) if screen.options.ascii_only else text)


def tell_view(view: RenderableType) -> None:
    """Print a view in plain ASCII on standard error."""
    tell(_rendered(view, color_system=None, width=_WIDEST).translate(ASCII_GLYPHS))


def _rendered(view: RenderableType, **options: Any) -> str:
    page = io.StringIO()
    Console(file=page, **options).print(view)
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def print_json(value: object) -> None:
    print_exactly(format_json(value))


def print_exactly(text: str) -> None:
    """Print in UTF-8 whatever the locale, for a program to read."""
    _answer(f"{text}\n".encode(errors="backslashreplace"))


def print_line(text: str) -> None:
    _answer(f"{text}\n".encode(getattr(sys.stdout, "encoding", "utf-8"), errors="replace"))


def tell(message: str) -> None:
    """Print on standard error, unless it is closed."""
    text = "".join(f"{printable(line)}\n" for line in message.split("\n"))
    with suppress(OSError):
        _write(sys.stderr, text.encode(getattr(sys.stderr, "encoding", "utf-8"), errors="backslashreplace"))


def _answer(data: bytes) -> None:
    try:
        _write(sys.stdout, data)
    except BrokenPipeError:
        pass  # the reader, such as `head`, has all that it wants
    except OSError as error:
        problem = f"cannot be written ({error.strerror}); send it somewhere else"
        raise InputError(problem, source="standard output") from None


def _write(stream: TextIO | None, data: bytes) -> None:
    if stream is None:  # it was closed before we started
        return
    try:
        stream.buffer.write(data)
        stream.buffer.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python would fail again as it exits
        raise
