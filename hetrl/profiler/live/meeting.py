"""Where the processes of one probe find each other."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

OpenStore = Callable[["Meeting"], "Store"]


class Meeting(NamedTuple):
    open_store: OpenStore
    name: str  # never used twice
    size: int
    seconds: float  # to wait for the others


def file_store(folder: str, meeting: Meeting) -> Store:
    """For processes of one machine. A TCPStore would look its peers up in DNS."""
    from torch._C._distributed_c10d import FileStore

    return FileStore(str(Path(folder, meeting.name)), meeting.size)
