"""Runs a program in verl's environment, and reads its output."""

import re
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rich.text import Text

from hetrl.process import program

_GRACE_SECONDS = 15  # once its driver has gone, Ray ends the actors and frees what they reserved
_KEPT_LINES = 2000
# An exception as Python prints it, with the lines that ours indent under it.
_ERROR = re.compile(r"^[\w.]*(?:Error|Exception)\b.*(?:\n  (?!File )\S.*)*", re.MULTILINE)


class Ending(NamedTuple):
    code: int
    tail: Sequence[str]

    @property
    def reason(self) -> str:
        if self.code < 0:
            return f"signal {-self.code} ended it"
        errors: list[str] = _ERROR.findall("\n".join(self.tail))
        last = errors or [line for line in self.tail if line.strip()] or [f"its exit code was {self.code}"]
        return last[-1].strip()


def follow(
    command: Sequence[str],
    variables: Mapping[str, str],
    hear: Callable[[str], object],
    folder: Path | None = None,
) -> Ending:
    """Passes on each line of either stream as it comes, without its colours."""
    tail = deque[str](maxlen=_KEPT_LINES)
    with program(
        command,
        _GRACE_SECONDS,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**variables, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"},
        encoding="utf-8",
        errors="replace",
    ) as process:
        assert process.stdout
        for line in process.stdout:
            tail.append(Text.from_ansi(line.rstrip("\n")).plain if "\x1b" in line else line.rstrip("\n"))
            hear(tail[-1])
        return Ending(process.wait(), tail)
