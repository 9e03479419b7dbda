"""Text that only a run would know. It travels inside strings as a mark that carries its reason and source."""

import re

# No script holds a NUL, and hexadecimal survives splitting, unquoting and changes of case.
MARK = re.compile("\0([0-9a-fA-F]*)\0")
_BARE_VARIABLE = re.compile(r"\$\w+")
_NAME_GOES_ON = re.compile(r"\w")


def unknown(reason: str, source: str = "") -> str:
    """Without a source it stands for no text: it says that the word before it may not be there at all."""
    payload = f"{reason}\0{source}".encode(errors="replace")
    return f"\0{payload.hex()}\0"


def unpacked(mark: re.Match[str]) -> tuple[str, str]:
    """Its reason and its source."""
    reason, _, source = bytes.fromhex(mark[1]).decode(errors="replace").partition("\0")
    return reason, source


def is_known(text: str) -> bool:
    return "\0" not in text


def reason_of(text: str) -> str:
    """Why the last unknown part of `text` is unknown."""
    marks = list(MARK.finditer(text))
    return unpacked(marks[-1])[0] if marks else "something unknown"


def readable(text: str) -> str:
    return MARK.sub("...", text)


def as_typed(text: str) -> str:
    """With each unknown part as the shell source that it stands for, such as `$HOME` or `$(date +%F)`."""

    def typed(mark: re.Match[str]) -> str:
        source = unpacked(mark)[1]
        needs_braces = _BARE_VARIABLE.fullmatch(source) and _NAME_GOES_ON.match(text, mark.end())
        return f"${{{source[1:]}}}" if needs_braces else source

    return MARK.sub(typed, text)
