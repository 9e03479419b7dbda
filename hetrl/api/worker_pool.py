"""Worker processes for slow calls, which can then neither stall the server nor crash it."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar, TypeVarTuple

from hetrl.api import limits, worker_hooks
from hetrl.api.logs import log
from hetrl.api.problems import ApiError, shutting_down, too_many
from hetrl.process import ProgressCallback, Worker, WorkerDiedError

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")
_SIGTERM_NOTICE_SECONDS = 2


class WorkerPool:
    """Reuses workers. It grows to the number of concurrent calls, which its owner limits."""

    def __init__(self, name: str, niceness: int, secrets: Sequence[str]) -> None:
        env = {key: value for key, value in os.environ.items() if value.strip() not in secrets}
        env["OPENBLAS_NUM_THREADS"] = "1"
        self._new_worker = partial(Worker, name, env, partial(worker_hooks.set_up, niceness))
        self._idle: list[Worker] = []
        self.stopping = False  # set by its owner

    async def call(
        self,
        function: Callable[..., _Result],
        *arguments: object,
        seconds: float,
        on_progress: ProgressCallback | None = None,
    ) -> _Result:
        """Run `function` in a worker. A timeout or a cancellation kills its process."""
        worker = self._idle.pop() if self._idle else self._new_worker()
        future = asyncio.wrap_future(worker.submit(function, *arguments, on_progress=on_progress))
        try:
            async with asyncio.timeout(seconds):
                return await future
        except TimeoutError:
            detail = f"the work was ended after {seconds:g} s; ask for less, or use the command line"
            raise ApiError(422, detail, type="urn:hetrl:out-of-time", title="Out of time") from None
        except InterruptedError:
            raise shutting_down() from None
        except WorkerDiedError as error:
            raise await self._crash_error(error) from None
        finally:
            if future.cancelled():
                await asyncio.shield(asyncio.to_thread(worker.close))
            else:
                worker.submit(worker_hooks.clean_up)
                self._idle.append(worker)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _crash_error(self, error: WorkerDiedError) -> ApiError:
        if error.exit_code == -signal.SIGTERM:  # systemd signals every process, and the server may be next
            await asyncio.sleep(_SIGTERM_NOTICE_SECONDS)
            if self.stopping:
                return shutting_down()
        log("worker crashed", logging.ERROR, pid=error.pid, exit_code=error.exit_code)
        detail = f"{error}, perhaps for lack of memory; nothing else is lost"
        return ApiError(500, detail, type="urn:hetrl:worker-crashed", title="Worker crashed")


class DocumentPool:
    """Validates, evaluates and renders documents in workers of its own, so that none waits for a search."""

    def __init__(self, secrets: Sequence[str]) -> None:
        self._workers = WorkerPool("documents", niceness=2, secrets=secrets)
        self._slots = asyncio.Semaphore(limits.DOCUMENT_WORKERS)
        self._pending = 0

    async def call(self, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        if self._pending >= limits.DOCUMENT_WORKERS + limits.QUEUED_DOCUMENTS:
            raise too_many("documents are waiting to be read", retry_seconds=1)
        self._pending += 1
        try:
            async with self._slots:
                return await self._workers.call(function, *arguments, seconds=limits.DOCUMENT_SECONDS)
        finally:
            self._pending -= 1

    def close(self) -> None:
        self._workers.close()
