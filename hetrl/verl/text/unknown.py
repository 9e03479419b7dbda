"""Text that only a run would know. It travels inside strings as a mark that carries its reason."""

import re

# No script holds a NUL, and hexadecimal survives splitting, unquoting and changes of case.
MARK = re.compile("\0([0-9a-fA-F]*)\0")


def unknown(reason: str) -> str:
    return f"\0{reason.encode(errors='replace').hex()}\0"


def is_known(text: str) -> bool:
    return "\0" not in text


def reason_of(text: str) -> str:
    """Why the last unknown part of `text` is unknown."""
    marks = MARK.findall(text)
    return bytes.fromhex(marks[-1]).decode(errors="replace") if marks else "something unknown"


def readable(text: str) -> str:
    return MARK.sub("...", text)
