"""What a worker's process runs: one call at a time, for as long as the server holds its pipe."""

import gc
import os
import pickle
import resource
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Thread

from hetrl.api.workers.messages import INTERRUPT, LENGTH, Call, Reply, packed
from hetrl.cost.caching import forget_all
from hetrl.errors import HetRLError

_REPORT_SECONDS = 0.25
_MOST_GROWTH = 256 * (2**20 if sys.platform == "darwin" else 2**10)  # 256 MiB, in ru_maxrss's unit
_MOST_CALLS = 1000


def main() -> None:
    os.nice(int(sys.argv[1]))
    with suppress(OSError):  # when memory runs out, the kernel should end this and not the server
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.set_threshold(100_000)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # or whatever a library prints would garble them

    def send(reply: Reply) -> None:
        try:
            replies.write(packed(reply))
            replies.flush()
        except BrokenPipeError:
            os._exit(0)

    calls: SimpleQueue[tuple[bytes, Event]] = SimpleQueue()
    Thread(target=_listen, args=[calls], daemon=True).start()
    most = _peak_memory() + _MOST_GROWTH
    for count in range(1, _MOST_CALLS + 1):
        reply = _answer(*calls.get(), send)
        send(reply._replace(spent=count == _MOST_CALLS or _peak_memory() > most))
        forget_all()
        gc.collect(1)


def _listen(calls: SimpleQueue[tuple[bytes, Event]]) -> None:
    """The pipe closes however the server ends, and so no worker outlives it."""
    pipe, interrupted, interrupt = open(0, "rb"), Event(), pickle.dumps(INTERRUPT)  # noqa: SIM115
    while len(head := pipe.read(LENGTH.size)) == LENGTH.size:
        if (message := pipe.read(LENGTH.unpack(head)[0])) == interrupt:
            interrupted.set()
        else:
            calls.put((message, interrupted := Event()))
    os._exit(0)


def _answer(message: bytes, interrupted: Event, send: Callable[[Reply], None]) -> Reply:
    next_report = 0.0

    def report(progress: object) -> None:
        nonlocal next_report
        if interrupted.is_set():
            raise KeyboardInterrupt  # at which a search returns its best so far
        if time.monotonic() > next_report:
            next_report = time.monotonic() + _REPORT_SECONDS
            send(Reply("progress", progress))

    try:
        call: Call = pickle.loads(message)
        return Reply(
            "returned", call.function(*call.arguments, **{"progress": report} if call.reports else {})
        )
    except HetRLError as error:
        return Reply("raised", error)
    except KeyboardInterrupt:
        return Reply("interrupted")
    except Exception:
        return Reply("failed", traceback.format_exc())


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    main()
