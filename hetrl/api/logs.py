"""The service's log: one JSON object a line on standard error, with no secret in it."""

import json
import logging
import os
import queue
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from threading import Thread
from typing import Any

# A task copies it from the request that starts it, so a job's lines carry that request's id.
REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)

_LOGGER = logging.getLogger("hetrl")
_WAITING_LINES = 10_000


def log(message: str, level: int = logging.INFO, error: BaseException | None = None, **fields: Any) -> None:
    _LOGGER.log(level, message, exc_info=error, extra={"fields": fields})


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def redacted(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "[secret]")
    return text


class _Lines(logging.Handler):
    """Written by a thread, and dropped if nobody reads them, so that a full pipe cannot stop the service."""

    def __init__(self, secrets: Sequence[str]) -> None:
        super().__init__()
        self._secrets = [json.dumps(secret)[1:-1] for secret in secrets]
        self._lines: queue.Queue[str | None] = queue.Queue(_WAITING_LINES)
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
        with suppress(queue.Full):
            self._lines.put_nowait(redacted(line, self._secrets))

    def drain(self) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(None)
        self._writer.join(1)

    def _write(self) -> None:
        while line := self._lines.get():
            with suppress(OSError):
                os.write(2, f"{line}\n".encode())


@contextmanager
def logging_as_json(secrets: Sequence[str]) -> Iterator[None]:
    """With the warnings of uvicorn and other libraries."""
    handler = _Lines(secrets)
    logging.root.addHandler(handler)
    _LOGGER.setLevel(logging.INFO)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        handler.drain()
