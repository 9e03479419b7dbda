"""Resolves a workload's relative paths, and digests the contents of files."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path


def search_folders(plan_path: str | None) -> list[Path]:
    """Where relative paths start from: the plan's folder, or else the working one."""
    return [*([Path(plan_path).absolute().parent] if plan_path else []), Path.cwd()]


def find_path(name: str, folders: Sequence[Path]) -> Path:
    """The path under the first folder that has it, or else under the first folder."""
    paths = [folder / os.path.expanduser(name) for folder in folders]  # noqa: PTH111 - Path's raises
    return next(filter(os.path.exists, paths), paths[0])


def contents_digest(paths: Iterable[Path]) -> str | None:
    """The SHA-256 of each file, or None unless all are readable regular files."""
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
