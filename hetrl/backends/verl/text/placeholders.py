"""Placeholders for text that only a run would know.

Each is embedded in a string, with its reason and source.
"""

import re

# No script holds a NUL, and hexadecimal survives splitting, unquoting and changes of case.
PLACEHOLDER = re.compile("\0([0-9a-fA-F]*)\0")
_BARE_VARIABLE = re.compile(r"\$\w+")
_NAME_GOES_ON = re.compile(r"\w")


def unknown(reason: str, source: str = "") -> str:
    """Make a placeholder. One without a source means that the word before it may be absent."""
    payload = f"{reason}\0{source}".encode(errors="replace")
    return f"\0{payload.hex()}\0"


def unpacked(placeholder: re.Match[str]) -> tuple[str, str]:
    """A placeholder's reason and source."""
    reason, _, source = bytes.fromhex(placeholder[1]).decode(errors="replace").partition("\0")
    return reason, source


def is_known(text: str) -> bool:
    return "\0" not in text


def reason_of(text: str) -> str:
    """Why the last unknown part of `text` is unknown."""
    placeholders = list(PLACEHOLDER.finditer(text))
    return unpacked(placeholders[-1])[0] if placeholders else "something unknown"


def readable(text: str) -> str:
    return PLACEHOLDER.sub("...", text)


def as_typed(text: str) -> str:
    """Replace each placeholder with its shell source, such as `$HOME` or `$(date +%F)`."""

    def typed(placeholder: re.Match[str]) -> str:
        source = unpacked(placeholder)[1]
        needs_braces = _BARE_VARIABLE.fullmatch(source) and _NAME_GOES_ON.match(text, placeholder.end())
        return f"${{{source[1:]}}}" if needs_braces else source

    return PLACEHOLDER.sub(typed, text)
