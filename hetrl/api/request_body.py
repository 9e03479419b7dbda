"""Reads request bodies within their limits, and hands them to FastAPI as bytes.

FastAPI would read a body of any size and parse it in the event loop, where a large plan would stall every
other request.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Annotated, Any, get_args

from fastapi import Body, Request, Response
from fastapi.routing import APIRoute
from pydantic import BeforeValidator, PlainValidator
from starlette.requests import ClientDisconnect

from hetrl.api import limits
from hetrl.api.problems import ApiError, too_many
from hetrl.api.schemas import (
    ExplanationRequest,
    ImportRequest,
    PlanComparisonRequest,
    PlanRequest,
    ResumeRequest,
    RunRequest,
)
from hetrl.spec.document import parse_document
from hetrl.spec.limits import MIB, PLAN_SIZE, SPEC_SIZE, Size
from hetrl.spec.plan import Plan

_RETRY_SECONDS = 5


def _validated_in_worker(model: object) -> PlainValidator:
    """Document the body as `model`, and leave it unparsed."""
    return PlainValidator(bytes, json_schema_input_type=model)


def _parse_run_request(body: bytes) -> object:
    return parse_document(body, "", limit=limits.RUN_REQUEST_SIZE)


PlanRequestBody = Annotated[bytes, Body(), _validated_in_worker(PlanRequest), limits.REQUEST_SIZE]
ComparisonRequestBody = Annotated[
    bytes, Body(), _validated_in_worker(PlanComparisonRequest | PlanRequest), limits.REQUEST_SIZE
]
ExplanationRequestBody = Annotated[bytes, Body(), _validated_in_worker(ExplanationRequest | Plan), PLAN_SIZE]
ImportRequestBody = Annotated[bytes, Body(), _validated_in_worker(ImportRequest), limits.REQUEST_SIZE]
PlanBody = Annotated[bytes, Body(), _validated_in_worker(Plan), PLAN_SIZE]
RunRequestBody = Annotated[RunRequest, Body(), BeforeValidator(_parse_run_request), limits.RUN_REQUEST_SIZE]
ResumeRequestBody = Annotated[
    ResumeRequest | None, Body(), BeforeValidator(_parse_run_request), limits.RUN_REQUEST_SIZE
]
SpecBody = Annotated[bytes, Body(), SPEC_SIZE]


class LimitedBodyRoute(APIRoute):
    """A route whose `body` parameter, if it has one, is annotated with its `Size`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()
        if "body" not in self.endpoint.__annotations__:
            return handler
        [limit] = (each for each in get_args(self.endpoint.__annotations__["body"]) if isinstance(each, Size))

        async def read_and_handle(request: Request) -> Response:
            async with request.app.state.body_reader.read(request, limit) as body:
                return await handler(_BufferedRequest(request, body))

        return read_and_handle


class _BufferedRequest(Request):
    def __init__(self, request: Request, body: bytes) -> None:
        super().__init__(request.scope, request.receive)
        self._buffer = body

    async def body(self) -> bytes:
        return self._buffer

    async def json(self) -> bytes:
        return self._buffer


class BodyReader:
    """Limits each body's size and time, and the total size of those in memory."""

    def __init__(self) -> None:
        self._buffered_bytes = 0

    @asynccontextmanager
    async def read(self, request: Request, limit: Size) -> AsyncIterator[bytes]:
        """Count the bytes as they come, since a chunked body does not state its length."""
        _check_size(int(request.headers.get("content-length", 0)), limit)
        chunks, size = [], 0
        try:
            try:
                async with asyncio.timeout(limits.BODY_SECONDS):
                    async for chunk in request.stream():
                        size += len(chunk)
                        self._buffered_bytes += len(chunk)
                        _check_size(size, limit)
                        if self._buffered_bytes > limits.BUFFERED_BYTES:
                            raise too_many("large bodies are being handled", _RETRY_SECONDS)
                        chunks.append(chunk)
            except ClientDisconnect:
                raise ApiError(400, "the body ended early") from None
            except TimeoutError:
                detail = f"the body took over {limits.BODY_SECONDS} s to arrive; send it again"
                raise ApiError(408, detail, {"Connection": "close"}) from None
            body = b"".join(chunks)
            chunks.clear()
            yield body
        finally:
            self._buffered_bytes -= size


def _check_size(size: int, limit: Size) -> None:
    if size > limit.bytes:
        most = f"{limit.bytes // MIB} MiB" if limit.bytes >= MIB else f"{limit.bytes:,} bytes"
        raise ApiError(413, f"the body is over the limit of {most}; send less")
