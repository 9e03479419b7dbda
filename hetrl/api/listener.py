"""The service's socket. Without a token, it may bind only to loopback."""

import errno
import ipaddress
import socket

from hetrl.api.config import TOKEN_VARIABLE
from hetrl.errors import InputError
from hetrl.spec.wording import show


def is_loopback(host: str) -> bool:
    """No other name is looked up: whoever owns it could point it anywhere."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int, has_token: bool) -> socket.socket:
    if not host.strip():  # which would mean every address
        raise InputError("is empty; give an address, such as 127.0.0.1", "host")
    if not (has_token or is_loopback(host)):
        remedy = f"set {TOKEN_VARIABLE} or give --token-file"
        raise InputError(f"{show(host)} is not a loopback address, so it needs a token; {remedy}", "host")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0].lower()
        if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES):
            problem = f"cannot listen on {port} ({reason}); choose another port, or 0 for any free one"
            raise InputError(problem, "port") from None
        raise InputError(f"cannot listen on {show(host)} ({reason}); use 127.0.0.1", "host") from None
    # asyncio leaves this off for a socket that it is handed, and each body would wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
