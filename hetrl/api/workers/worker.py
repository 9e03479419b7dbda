"""One worker, as the server sees it."""

import asyncio
import logging
import os
import pickle
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from hetrl.api.logs import log
from hetrl.api.problems import RefusalError, stopping
from hetrl.api.workers.messages import INTERRUPT, LENGTH, Call, Reply, packed

Report = Callable[[Any], None]

_NOTICE_SECONDS = 2


class Worker:
    """Its process starts at the first call, and again after any call that ended it."""

    def __init__(self, niceness: int, secrets: Sequence[str]) -> None:
        self._niceness, self._secrets = niceness, secrets
        self._process: Process | None = None
        self._interrupted = False

    async def call(
        self, function: Callable[..., Any], *arguments: Any, seconds: float, report: Report | None = None
    ) -> Any:
        """What `function` returns in the worker. To cancel this is to end the process."""
        reply, self._interrupted = None, False
        try:
            async with asyncio.timeout(seconds):
                reply = await self._exchange(Call(function, arguments, report is not None), report)
        except TimeoutError:
            detail = f"the work was ended after {seconds:g} s; ask for less, or use the command line"
            raise RefusalError(422, detail, type="urn:hetrl:out-of-time", title="Out of time") from None
        finally:
            if reply is None or reply.spent:
                await self.end()
        match reply.kind:
            case "raised":
                raise reply.value
            case "interrupted":
                raise stopping()
            case "failed":
                raise RuntimeError(f"in a worker:\n{reply.value}")
        return reply.value

    def interrupt(self) -> None:
        """Asks the search under way for its best plan so far."""
        self._interrupted = True
        if self._process and self._process.stdin:
            self._process.stdin.write(packed(INTERRUPT))

    async def end(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()

    async def _exchange(self, call: Call, report: Report | None) -> Reply:
        if self._process and self._process.returncode is not None:  # it died while it was idle
            await self.end()
        process = self._process = self._process or await self._start()
        assert process.stdin
        assert process.stdout
        process.stdin.write(packed(call))
        if self._interrupted:
            self.interrupt()
        try:
            while True:
                (length,) = LENGTH.unpack(await process.stdout.readexactly(LENGTH.size))
                reply: Reply = pickle.loads(await process.stdout.readexactly(length))
                if not (report and reply.kind == "progress"):
                    return reply
                report(reply.value)
        except asyncio.IncompleteReadError:
            code = await process.wait()
            if code == -signal.SIGTERM:  # systemd signals every process, and the server may be next
                await asyncio.sleep(_NOTICE_SECONDS)
                if self._interrupted:
                    raise stopping() from None
            log("worker crashed", logging.ERROR, pid=process.pid, exit_code=code)
            how = f"signal {-code}" if code < 0 else f"exit code {code}"
            detail = (
                f"the worker's process ended with {how}, perhaps for lack of memory; nothing else is lost"
            )
            raise RefusalError(500, detail, type="urn:hetrl:worker-crashed", title="Worker crashed") from None

    async def _start(self) -> Process:
        inherited = {name: value for name, value in os.environ.items() if value.strip() not in self._secrets}
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "hetrl.api.workers.main", str(self._niceness)),
            stdin=PIPE,
            stdout=PIPE,
            env=inherited | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            # Ctrl-C then reaches the server alone. So would a new session, but Linux shares the cores
            # evenly between sessions, whatever their niceness.
            process_group=0,
        )
