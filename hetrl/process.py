"""Child processes: a `Worker` runs Python functions, and `program` runs any other command.

Each child leads its own process group, so Ctrl-C reaches the parent alone, and whatever the child starts is
ended with it. However the parent dies, the child gets SIGTERM.

`multiprocessing.Process` is not used: it cannot set a child's environment, and it runs the caller's main
script again.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, TypeVar

from hetrl.errors import HetRLError

ProgressCallback = Callable[[Any], bool]
"""Takes a call's latest progress, and returns whether to raise KeyboardInterrupt in the call."""

_Result = TypeVar("_Result")
_PROGRESS_SECONDS = 0.25
_PR_SET_PDEATHSIG = 1
_STDERR = 2


class WorkerDiedError(RuntimeError):
    def __init__(self, pid: int, exit_code: int) -> None:
        cause = f"signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"
        super().__init__(f"the worker's process ended with {cause}")
        self.pid, self.exit_code = pid, exit_code


class _Child(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: Connection


class Worker:
    """Runs functions in a child process, in order. The process starts on demand, and again if it has died.

    `name` appears in `ps`. `initializer` runs first in each new process, and `output` takes what it prints.
    """

    def __init__(
        self,
        name: str,
        env: Mapping[str, str] = os.environ,
        initializer: Callable[[], object] | None = None,
        output: int = _STDERR,
    ) -> None:
        self._name, self._env, self._initializer, self._output = name, env, initializer, output
        self._thread = ThreadPoolExecutor(1, name)
        self._lock = threading.Lock()  # so that no process starts after `close`
        self._closed = False
        self._child: _Child | None = None

    def submit(
        self,
        function: Callable[..., _Result],
        *arguments: object,
        on_progress: ProgressCallback | None = None,
    ) -> Future[_Result]:
        """Queue a call. With `on_progress`, which runs in another thread, `function` is given `progress`.

        A `HetRLError` comes back as it is, a KeyboardInterrupt as `InterruptedError`, and any other error as
        a `RuntimeError` with its traceback. A crash is a `WorkerDiedError`.
        """
        return self._thread.submit(self._call, function, arguments, on_progress)

    def close(self, grace_seconds: float = 0) -> None:
        """End the process, even in the middle of a call. It has `grace_seconds` to handle SIGTERM."""
        with self._lock:
            self._closed, child = True, self._child
        if child:
            _end(child.process, grace_seconds)
        self._thread.shutdown(cancel_futures=True)
        self._discard_child()

    def _call(
        self,
        function: Callable[..., Any],
        arguments: tuple[object, ...],
        on_progress: ProgressCallback | None,
    ) -> Any:
        process, connection = self._live_child()
        try:
            connection.send((function, arguments, on_progress is not None))
            kind, value = connection.recv()
            while on_progress and kind == "progress":
                connection.send(on_progress(value))
                kind, value = connection.recv()
        except (EOFError, OSError):
            exit_code = process.wait()
            self._discard_child()
            raise WorkerDiedError(process.pid, exit_code) from None
        if kind == "raised":
            raise value
        return value

    def _live_child(self) -> _Child:
        if self._child and self._child.process.poll() is not None:
            self._discard_child()
        with self._lock:
            if self._closed:
                raise RuntimeError("the worker is closed")
            self._child = self._child or self._start_child()
            return self._child

    def _discard_child(self) -> None:
        if child := self._child:
            self._child = None
            _end(child.process)
            child.connection.close()

    def _start_child(self) -> _Child:
        ours, theirs = Pipe()
        with theirs:
            ours.send(self._initializer)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), self._name],
                stdin=subprocess.PIPE,  # never written to: see `_exit_with_parent`
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env={**self._env, "PYTHONPATH": os.pathsep.join(sys.path)},
                # Not a new session: Linux shares the cores evenly between sessions, whatever their niceness.
                process_group=0,
            )
        return _Child(process, ours)


@contextmanager
def program(command: Sequence[str], grace_seconds: float, **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """Run a command, with `Popen`'s options, until the block ends. It has `grace_seconds` to handle SIGTERM.

    Only Linux can signal such a program when its parent is killed.
    """

    def request_sigterm() -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)

    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=request_sigterm, **options
    ) as process:
        # Once it exits, the processes that it leaves behind would keep its output open.
        threading.Thread(target=_end, args=[process, None], daemon=True).start()
        try:
            yield process
        finally:
            _signal_group(process, signal.SIGTERM)
            _end(process, grace_seconds)


def _end(process: subprocess.Popen[Any], grace_seconds: float | None = 0) -> None:
    """Close a child's input, wait for it to exit, and kill whatever is left of its group."""
    try:
        if process.stdin:
            process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(grace_seconds)
    finally:
        _signal_group(process, signal.SIGKILL)
        process.wait()


def _signal_group(process: subprocess.Popen[Any], number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


# The rest runs in a worker's process.


def _main() -> None:
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the parent may have been started with it ignored
    threading.Thread(target=_exit_with_parent, args=[threading.get_ident()], daemon=True).start()
    if initializer := connection.recv():
        initializer()
    with suppress(OSError):
        while True:
            connection.send(_run_next_call(connection))
    threading.Event().wait()  # the parent has gone, so SIGTERM is on its way


def _exit_with_parent(main_thread: int) -> None:
    """Standard input ends when the parent closes it, or dies."""
    os.read(0, 1)
    signal.pthread_kill(main_thread, signal.SIGTERM)


def _run_next_call(connection: Connection) -> tuple[str, object]:
    next_report = 0.0

    def report(progress: object) -> None:
        nonlocal next_report
        if time.monotonic() > next_report:
            connection.send(("progress", progress))
            if connection.recv():
                raise KeyboardInterrupt
            next_report = time.monotonic() + _PROGRESS_SECONDS

    try:
        function, arguments, reports = connection.recv()
        return "returned", function(*arguments, progress=report) if reports else function(*arguments)
    except HetRLError as error:
        return "raised", error
    except KeyboardInterrupt:
        return "raised", InterruptedError()
    except Exception:
        return "raised", RuntimeError(f"in a worker:\n{traceback.format_exc()}")


if __name__ == "__main__":
    _main()
