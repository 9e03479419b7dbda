"""Where a workload's relative paths lead, and what tells one file's contents from another's."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path


def search_folders(plan_path: str | None) -> list[Path]:
    """Where relative paths start from: the plan's folder, or else the working one."""
    return [*([Path(plan_path).absolute().parent] if plan_path else []), Path.cwd()]


def find_path(name: str, folders: Sequence[Path]) -> Path:
    """Where it is, or else where it was first looked for."""
    paths = [folder / os.path.expanduser(name) for folder in folders]  # noqa: PTH111 - Path's raises
    return next(filter(os.path.exists, paths), paths[0])


def contents_digest(paths: Iterable[Path]) -> str | None:
    """None unless each is a file that can be read here."""
    digests = []
    for path in paths:
        try:
            if not path.is_file():  # to read a pipe would empty it
                return None
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        except OSError:
            return None
    return ",".join(digests) or None
