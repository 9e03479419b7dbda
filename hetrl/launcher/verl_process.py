"""A program in verl's environment, which ends with the block that started it."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread
from typing import NamedTuple

from rich.text import Text

_GRACE_SECONDS = 15
_SET_PARENT_DEATH_SIGNAL = 1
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
    with _running(command, variables, folder) as process:
        assert process.stdout
        for line in process.stdout:
            tail.append(Text.from_ansi(line.rstrip("\n")).plain if "\x1b" in line else line.rstrip("\n"))
            hear(tail[-1])
        return Ending(process.wait(), tail)


@contextmanager
def _running(
    command: Sequence[str], variables: Mapping[str, str], folder: Path | None
) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**variables, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"},
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # so that all that it starts can be ended with it
        preexec_fn=_end_with_parent if sys.platform == "linux" else None,
    ) as process:

        def end_the_rest() -> None:
            process.wait()
            _signal(process, signal.SIGKILL)

        # What it leaves behind would keep the pipe open.
        Thread(target=end_the_rest, daemon=True).start()
        try:
            yield process
        finally:
            _end(process)


def _end_with_parent() -> None:
    """Or a job would keep its GPUs, unseen, after this process was killed."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)


def _end(process: subprocess.Popen[str]) -> None:
    """Once a driver has gone, Ray ends its actors and gives back what it reserved."""
    try:
        _signal(process, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
    finally:
        _signal(process, signal.SIGKILL)


def _signal(process: subprocess.Popen[str], number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
