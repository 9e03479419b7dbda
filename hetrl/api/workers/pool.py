"""A fixed number of workers, taken in turn. Only the event loop uses a pool, so it needs no lock."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import TypeVar, TypeVarTuple

from hetrl.api import limits
from hetrl.api.problems import too_many
from hetrl.api.workers.worker import Worker

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")


class Pool:
    def __init__(self, size: int, niceness: int, secrets: Sequence[str]) -> None:
        self.size = size
        self._all = [Worker(niceness, secrets) for _ in range(size)]
        self._idle = list(self._all)  # a stack, so that a quiet service starts only one
        self._turns = asyncio.Semaphore(size)

    @asynccontextmanager
    async def worker(self) -> AsyncIterator[Worker]:
        async with self._turns:
            worker = self._idle.pop()
            try:
                yield worker
            finally:
                self._idle.append(worker)

    async def close(self) -> None:
        for worker in self._all:
            await worker.end()


class Checkers(Pool):
    """They read, evaluate and draw documents, apart from the searches so that none of it waits for one."""

    def __init__(self, secrets: Sequence[str]) -> None:
        super().__init__(limits.CHECKERS, niceness=2, secrets=secrets)
        self._room = limits.CHECKERS + limits.WAITING_CHECKS

    async def call(self, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        if not self._room:
            raise too_many("documents are waiting to be read", retry_seconds=1)
        self._room -= 1
        try:
            async with self.worker() as worker:
                result: _Result = await worker.call(function, *arguments, seconds=limits.CHECK_SECONDS)
                return result
        finally:
            self._room += 1
