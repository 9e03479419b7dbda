"""The service's log: one JSON object a line on standard error, with no secret in it."""

import json
import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from threading import Event, Thread
from typing import Any

# A task copies it from the request that starts it, so a job's lines carry that request's id.
REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)

_LOGGER = logging.getLogger("hetrl")
_MAX_QUEUED_LINES = 10_000
_FLUSH_SECONDS = 0.05  # to wake the writer for each line took a fifth of a busy server's time


def log(message: str, level: int = logging.INFO, error: BaseException | None = None, **fields: Any) -> None:
    _LOGGER.log(level, message, exc_info=error, extra={"fields": fields})


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def redacted(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "[secret]")
    return text


class _JsonHandler(logging.Handler):
    """Writes from a thread, and drops lines if nobody reads them, so a full pipe cannot stop the service."""

    def __init__(self, secrets: Sequence[str]) -> None:
        super().__init__()
        self._secrets = [json.dumps(secret)[1:-1] for secret in secrets]
        self._lines: deque[str] = deque()
        self._stopping = Event()
        self._writer = Thread(target=self._write, daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        entry = {
            "time": timestamp(record.created),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "request_id": REQUEST_ID.get(),
            **getattr(record, "fields", {}),
            "error": record.exc_info and logging.Formatter().formatException(record.exc_info),
        }
        line = json.dumps({key: value for key, value in entry.items() if value is not None})
        if len(self._lines) < _MAX_QUEUED_LINES:
            self._lines.append(redacted(line, self._secrets) + "\n")

    def drain(self) -> None:
        self._stopping.set()
        self._writer.join(1)

    def _write(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stopping.wait(_FLUSH_SECONDS)
            if text := "".join(self._lines.popleft() for _ in range(len(self._lines))):
                with suppress(OSError), open(2, "wb", closefd=False) as errors:
                    errors.write(text.encode())


@contextmanager
def logging_as_json(secrets: Sequence[str]) -> Iterator[None]:
    """Log to standard error, along with the warnings of uvicorn and other libraries."""
    handler = _JsonHandler(secrets)
    logging.root.addHandler(handler)
    _LOGGER.setLevel(logging.INFO)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        handler.drain()
