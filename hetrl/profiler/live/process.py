"""A prober on this machine, with no Ray."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from hetrl.process import Worker


class LocalProber:
    def __init__(self, gpu_id: str) -> None:
        self.gpu_id = gpu_id
        self._worker = Worker("prober")

    def submit(self, function: Callable[..., Any], *arguments: object) -> Future[Any]:
        return self._worker.submit(function, *arguments)

    def restart(self) -> None:
        self.close()
        self._worker = Worker("prober")

    def close(self) -> None:
        self._worker.close()
