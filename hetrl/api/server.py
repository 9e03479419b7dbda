"""Runs the service until it is told to stop."""

import asyncio
import gc
import signal
from socket import socket

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from hetrl.api import limits
from hetrl.api.app import App, create_app
from hetrl.api.config import Settings
from hetrl.api.listener import url_of
from hetrl.api.logs import log, logging_as_json
from hetrl.api.store.database import open_database

_GRACE_SECONDS = 8  # after which a stalled client no longer keeps the service alive; Docker waits ten


class _HeaderTimeoutProtocol(H11Protocol):
    """Closes a connection whose headers stall, for which uvicorn would wait for ever."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(limits.HEADER_SECONDS, self._close_if_idle)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._timer.cancel()
        self._timer = self.loop.call_later(limits.HEADER_SECONDS, self._close_if_idle)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self) -> None:
        if not self.cycle or self.cycle.response_complete:
            self.transport.close()


class _Server(uvicorn.Server):
    def __init__(self, app: App) -> None:
        self._app = app
        config = uvicorn.Config(
            app,
            http=_HeaderTimeoutProtocol,
            ws="none",
            loop="asyncio",
            lifespan="on",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=limits.HEADER_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            log(f"Serving on {url_of(listener)} (Ctrl-C stops it)")

    async def shutdown(self, sockets: list[socket] | None = None) -> None:
        log("stopping")
        # Concurrently, or uvicorn would wait minutes for the requests whose searches are under way.
        await asyncio.gather(self._app.state.context.jobs.stop(), super().shutdown(sockets))


def serve_on(listener: socket, settings: Settings) -> None:
    with open_database(settings.data_dir) as database, logging_as_json(settings.secrets):
        server = _Server(create_app(settings, database))
        for number in (signal.SIGINT, signal.SIGTERM):
            # uvicorn raises the signal again once it has stopped, and this makes that a clean end.
            signal.signal(number, server.handle_exit)
        gc.freeze()
        gc.set_threshold(2000)  # many short pauses, where a search prefers few long ones
        server.run([listener])
        log("stopped")
