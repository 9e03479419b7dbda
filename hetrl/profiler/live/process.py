"""A prober on this machine, with no Ray."""

import os
import signal
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context, parent_process
from threading import Thread
from typing import Any


class LocalProber:
    def __init__(self, gpu_id: str) -> None:
        self.gpu_id = gpu_id
        self._start()

    def submit(self, function: Callable[..., Any], *arguments: object) -> Future[Any]:
        return self._pool.submit(function, *arguments)

    def restart(self) -> None:
        self.close()
        self._start()

    def close(self) -> None:
        """A pool alone would wait for a process that is stuck."""
        with suppress(ProcessLookupError, RuntimeError):
            os.kill(self._pid.result(), signal.SIGKILL)
        self._pool.shutdown()

    def _start(self) -> None:
        self._pool = ProcessPoolExecutor(1, get_context("spawn"), initializer=_follow_parent)
        self._pid = self._pool.submit(os.getpid)


def _follow_parent() -> None:
    """Ctrl-C is for the parent to handle. If that is killed, nothing else would free the GPU."""

    def watch() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=watch, daemon=True).start()
