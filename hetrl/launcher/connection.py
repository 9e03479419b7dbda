"""Connects this process to Ray. Ray is imported late, since it reads its settings on import.

verl's environment loads this too, so it needs no other package.
"""

import ipaddress
import logging
import os
import signal
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Thread, current_thread, main_thread
from urllib.parse import urlsplit

from hetrl.errors import InputError, RunError
from hetrl.spec.wording import show

LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Without it, Ray finds its own address by a socket towards a public DNS server."""

_REACH_SECONDS, _CONNECT_SECONDS = 10, 60


@contextmanager
def connected(address: str) -> Iterator[None]:
    check_listening(address)
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a thread that outlives this would start a Ray of its own
    import ray

    # In a thread, since Ray retries for minutes, and would take SIGTERM's handler for itself.
    outcome: Future[object] = Future()

    def connect() -> None:
        try:
            outcome.set_result(ray.init(address, logging_level=logging.ERROR, log_to_driver=False))
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=connect, daemon=True).start()
    try:
        outcome.result(_CONNECT_SECONDS)
    except Exception as error:
        reason = str(error).partition("\n")[0] or f"no answer in {_CONNECT_SECONDS} s"
        raise RunError(f"cannot join Ray at {address} ({reason}); run this on one of its nodes") from None
    if current_thread() is main_thread():
        # Ray's core has put a handler before ours, which aborts if the way out takes over three seconds.
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    try:
        yield
    finally:
        ray.shutdown()


def check_listening(address: str) -> None:
    """Check that Ray answers. If it is on loopback, keep this process and its children on loopback."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port) or "/" in address:
        raise InputError(
            f"expected the head's HOST:PORT, as in 10.0.0.1:6379, or auto; not {show(address)}", "--ray"
        )
    try:
        with socket.create_connection((host, port), _REACH_SECONDS) as connection:
            if ipaddress.ip_address(connection.getpeername()[0]).is_loopback:
                os.environ.update(LOOPBACK_ONLY | dict(os.environ))
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RunError(f"no Ray answers at {address} ({reason}); start it, or use --local") from None
