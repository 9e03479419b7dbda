"""The harmless commands that launches use for paths and names, worked out in Python.

`folder` is the working directory. Without one, nothing is asked of this machine, as the script may be
meant for another.
"""

import os
import posixpath
import time
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from hetrl.backends.verl.text.shell.arithmetic import calculate
from hetrl.backends.verl.text.unknown import MARK, is_known

_FILE_TESTS: dict[str, Callable[[Path], bool]] = {
    "-e": os.path.exists,
    "-d": os.path.isdir,
    "-f": os.path.isfile,
    "-L": os.path.islink,
    "-s": lambda path: os.access(path, os.F_OK) and path.stat().st_size > 0,
    "-r": lambda path: os.access(path, os.R_OK),
    "-w": lambda path: os.access(path, os.W_OK),
    "-x": lambda path: os.access(path, os.X_OK),
}


def printed(words: list[str], folder: str | None) -> str | None:
    """What a command prints, without the last newline. None if only a run would tell."""
    if words[0] == "echo":
        return " ".join(word for word in words[1:] if word not in ("-n", "-e"))
    match [word for word in words if word != "--"]:
        case ["basename", path, *suffix] if not MARK.fullmatch(path) and not path.startswith("-"):
            return posixpath.basename(path.rstrip("/")).removesuffix("".join(suffix))
        case ["dirname", path] if is_known(PurePosixPath(path).name):
            return posixpath.dirname(path.rstrip("/") or path) or "."
        case ["expr", *parts] if (value := calculate(" ".join(parts))) is not None:
            return str(value)
        case _ if folder is None or not is_known("".join(words)):
            return None
        case ["pwd"]:
            return folder
        case ["pwd", "-P"]:
            return os.path.realpath(folder)
        case ["realpath", path] | ["realpath", "-m" | "-e", path] | ["readlink", "-f" | "-m" | "-e", path]:
            return os.path.realpath(Path(folder, path))
        case ["date", form] | ["date", "-u", form] if form.startswith("+") and "%N" not in form:
            return time.strftime(form[1:], time.gmtime() if "-u" in words else time.localtime())
    return None


def file_test(option: str, path: str, folder: str | None) -> bool | None:
    if folder is None or option not in _FILE_TESTS or not is_known(path):
        return None
    return bool(path) and _FILE_TESTS[option](Path(folder, path))
