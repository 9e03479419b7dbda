"""Who may ask. It decides on the headers alone, before any of the body is read."""

import hmac
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from hetrl.api.listener import is_loopback
from hetrl.api.problems import RefusalError
from hetrl.spec.wording import show

_HOST = re.compile(r"(?:\[([\da-fA-F:]+)\]|([^:]+))(?::\d+)?")
# A browser must load the page before it can be given the token. None of these holds anyone's data.
_OPEN = re.compile(r"/|/healthz|/static/[\w-]+\.\w+")


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._objection(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _objection(self, path: str, headers: Headers) -> RefusalError | None:
        """A foreign Host is a name that a web page has pointed at loopback, which a token makes harmless."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        match = _HOST.fullmatch(host)
        if not (self._token or (match and is_loopback(match[1] or match[2]))):
            return RefusalError(403, f"the Host {show(host)} is not loopback; use 127.0.0.1 or localhost")
        schemes = ("http", "https") if self._token else ("http",)  # behind a proxy that adds TLS
        if origin is not None and origin.lower() not in (f"{scheme}://{host}" for scheme in schemes):
            return RefusalError(
                403, f"the Origin {show(origin)} is another site, whose pages may not ask here"
            )
        if self._token and not _OPEN.fullmatch(path):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                given.strip().encode(), self._token.encode()
            ):
                detail = "the token is missing or wrong; send it as `Authorization: Bearer TOKEN`"
                return RefusalError(401, detail, {"WWW-Authenticate": "Bearer"})
        return None
