"""Gives each request an id, a line in the log and a count, and turns a fault of ours into a 500."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Sequence
from http import HTTPMethod

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hetrl.api.logs import REQUEST_ID, log, redacted
from hetrl.api.metrics import Metrics
from hetrl.api.problems import refusal_for, stopping

_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_LOGGED_CHARACTERS = 200
_SAFE_HEADERS = {
    # Style attributes size the bars of a report. Nothing else inline may run, and nothing is fetched.
    "content-security-policy": "default-src 'none'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "script-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


class Observer:
    def __init__(self, app: ASGIApp, metrics: Metrics, hidden: Sequence[str]) -> None:
        self._app, self._metrics, self._hidden = app, metrics, hidden

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        identifier = given if _ID.fullmatch(given) else secrets.token_hex(8)
        began, status, outer = time.perf_counter(), 0, REQUEST_ID.set(identifier)

        async def send_marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(_SAFE_HEADERS | {"x-request-id": identifier})
            await send(message)

        try:
            await self._app(scope, receive, send_marked)
        except asyncio.CancelledError:  # only uvicorn does it, when the service has no more time to stop
            if not status:
                await stopping().response()(scope, receive, send_marked)
        except Exception as error:
            log("request failed", logging.ERROR, error)
            if not status:
                await refusal_for(error).response()(scope, receive, send_marked)
        finally:
            self._record(scope, status, time.perf_counter() - began)
            REQUEST_ID.reset(outer)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.requests.labels(method, route, status).inc()
        self._metrics.request_seconds.labels(method, route).observe(seconds)
        # No query and no header, where a token may be.
        path = redacted(scope["path"], self._hidden)[:_LOGGED_CHARACTERS]
        log("request", method=method, path=path, status=status, seconds=round(seconds, 4))
