"""ASGI middleware: access control, and the logging of requests."""

import asyncio
import hmac
import logging
import re
import time
from collections.abc import Sequence
from http import HTTPMethod
from secrets import token_hex

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hetrl.api.listener import is_loopback
from hetrl.api.logs import REQUEST_ID, log, redacted
from hetrl.api.metrics import Metrics
from hetrl.api.problems import ApiError, as_api_error, shutting_down
from hetrl.spec.wording import show

_HOST = re.compile(r"(?:\[([\da-fA-F:]+)\]|([^:]+))(?::\d+)?")
# A browser must load the page before it can be given the token. None of these holds anyone's data.
_PUBLIC_PATH = re.compile(r"/|/healthz|/static/[\w-]+\.\w+")
_VALID_REQUEST_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_LOGGED_CHARACTERS = 200
_SECURITY_HEADERS = {
    # Style attributes size the bars of a report. Nothing else inline may run, and nothing is fetched.
    "content-security-policy": "default-src 'none'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    "script-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


class AccessControl:
    """Checks the Host, the Origin and the token, before any of the body is read."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._check(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (error.response() if error else self._app)(scope, receive, send)

    def _check(self, path: str, headers: Headers) -> ApiError | None:
        """A foreign Host is a name that a web page has pointed at loopback, which a token makes harmless."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        match = _HOST.fullmatch(host)
        if not (self._token or (match and is_loopback(match[1] or match[2]))):
            return ApiError(403, f"the Host {show(host)} is not loopback; use 127.0.0.1 or localhost")
        schemes = ("http", "https") if self._token else ("http",)  # behind a proxy that adds TLS
        if origin is not None and origin.lower() not in (f"{scheme}://{host}" for scheme in schemes):
            return ApiError(403, f"the Origin {show(origin)} is another site, so it is refused")
        if self._token and not _PUBLIC_PATH.fullmatch(path):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode(), self._token.encode())
            if scheme.lower() != "bearer" or not matches:
                detail = "the token is missing or wrong; send it as `Authorization: Bearer TOKEN`"
                return ApiError(401, detail, {"WWW-Authenticate": "Bearer"})
        return None


class RequestLogging:
    """Gives each request an id, a log line and metrics, and turns an unexpected error into a 500."""

    def __init__(self, app: ASGIApp, metrics: Metrics, secrets: Sequence[str]) -> None:
        self._app, self._metrics, self._secrets = app, metrics, secrets

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        identifier = given if _VALID_REQUEST_ID.fullmatch(given) else token_hex(8)
        began, status, outer = time.perf_counter(), 0, REQUEST_ID.set(identifier)

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(_SECURITY_HEADERS | {"x-request-id": identifier})
            await send(message)

        try:
            await self._app(scope, receive, send_with_headers)
        except asyncio.CancelledError:  # only uvicorn does it, when the service has no more time to stop
            if not status:
                await shutting_down().response()(scope, receive, send_with_headers)
        except Exception as error:
            log("request failed", logging.ERROR, error)
            if not status:
                await as_api_error(error).response()(scope, receive, send_with_headers)
        finally:
            self._record(scope, status, time.perf_counter() - began)
            REQUEST_ID.reset(outer)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.requests.labels(method, route, status).inc()
        self._metrics.request_seconds.labels(method, route).observe(seconds)
        # No query and no header, where a token may be.
        path = redacted(scope["path"], self._secrets)[:_LOGGED_CHARACTERS]
        log("request", method=method, path=path, status=status, seconds=round(seconds, 4))
