"""What a worker of the service runs when it starts, and after each call."""

import gc
import os
import resource
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

from hetrl.cost.caching import clear_caches

_MAX_CALLS = 1000
_MAX_GROWTH = 256 * (2**20 if sys.platform == "darwin" else 2**10)  # 256 MiB, in ru_maxrss's unit


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


_calls, _initial_memory = count(1), _peak_memory()


def set_up(niceness: int) -> None:
    os.nice(niceness)
    with suppress(OSError):  # when memory runs out, the kernel should end this and not the server
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.set_threshold(100_000)


def clean_up() -> None:
    """Empty the caches, or exit if the process is old or has grown. The next call then starts a new one."""
    if next(_calls) >= _MAX_CALLS or _peak_memory() > _initial_memory + _MAX_GROWTH:
        os._exit(0)
    clear_caches()
    gc.collect(1)
