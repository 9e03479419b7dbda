"""Takes in request bodies, within the limits on their size, their time and their sum."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Request
from starlette.requests import ClientDisconnect

from hetrl.api import limits
from hetrl.api.problems import RefusalError, too_many
from hetrl.spec.limits import MIB, Size

_RETRY_SECONDS = 5


class Bodies:
    def __init__(self) -> None:
        self._held = 0

    @asynccontextmanager
    async def read(self, request: Request, limit: Size) -> AsyncIterator[bytes]:
        """Counts the bytes as they come, since a chunked body does not state its length."""
        _check_size(int(request.headers.get("content-length", 0)), limit)
        chunks, size = [], 0
        try:
            try:
                async with asyncio.timeout(limits.BODY_SECONDS):
                    async for chunk in request.stream():
                        size += len(chunk)
                        self._held += len(chunk)
                        _check_size(size, limit)
                        if self._held > limits.HELD_BYTES:
                            raise too_many("large bodies are on their way in", _RETRY_SECONDS)
                        chunks.append(chunk)
            except ClientDisconnect:
                raise RefusalError(400, "the body ended early") from None
            except TimeoutError:
                detail = f"the body took over {limits.BODY_SECONDS} s to arrive; send it again"
                raise RefusalError(408, detail, {"Connection": "close"}) from None
            body = b"".join(chunks)
            chunks.clear()
            yield body
        finally:
            self._held -= size


def _check_size(size: int, limit: Size) -> None:
    if size > limit.bytes:
        most = f"{limit.bytes // MIB} MiB" if limit.bytes >= MIB else f"{limit.bytes:,} bytes"
        raise RefusalError(413, f"the body is over the limit of {most}; send less")
