"""A script's words and operators. Comments, redirections and here-documents are dropped."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hetrl.errors import InputError

_BLANK = re.compile(r"(?:[^\S\n]|\\\n)+|#.*")
_REDIRECTION = re.compile(r"(\d*(?:<<<|<<-?|>>|[<>]&|>\||[<>])|&>>?)[ \t]*")
_OPERATOR = re.compile(r"&&|\|\||;;&?|;&|\|&|[;&|()\n]")
_ENDS_WORD = re.compile(r"[\s;&|()<>]")
_ATOM = re.compile(
    r"""\\.?|'[^']*'|\$'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`|\$(?:[A-Za-z_]\w*|[\d@*#?!$-])""", re.S
)
_LITERAL = re.compile(r"""[^\s;&|()<>{}\\'"`$]+|.""", re.S)
_CLOSERS = {'"': '"', "(": ")", "{": "}"}


class Token(NamedTuple):
    text: str  # as it was typed
    line: int
    operator: bool = False


class UnclosedError(InputError):
    """A quote or a bracket with no end."""


def tokens(script: str, line: int = 1) -> Iterator[Token]:
    at = 0
    documents: list[str] = []  # the words that end those which start on the next line
    while at < len(script):
        try:
            end, token = _next(script, at, line, documents)
        except UnclosedError as error:
            raise InputError(error.problem, f"line {line}") from None
        if token:
            yield token
        line += script.count("\n", at, end)
        at = end


def _next(script: str, at: int, line: int, documents: list[str]) -> tuple[int, Token | None]:
    if found := _BLANK.match(script, at):
        return found.end(), None
    if script.startswith(("<(", ">(", "(("), at):
        end = _closing(script, script.index("(", at))
        return end, Token(script[at:end], line)
    if found := _REDIRECTION.match(script, at):
        end = _word_end(script, found.end())
        if found[1].endswith(("<<", "<<-")) and not found[1].endswith("<<<"):
            documents.append(re.sub(r"""['"\\]""", "", script[found.end() : end]))
        return end, None
    if found := _OPERATOR.match(script, at):
        end = found.end()
        while found[0] == "\n" and documents:
            last = re.compile(rf"^[ \t]*{re.escape(documents.pop(0))}[ \t]*$", re.M).search(script, end)
            end = last.end() if last else len(script)
        return end, Token(found[0], line, operator=True)
    end = _word_end(script, at)
    return end, Token(script[at:end], line)


def _word_end(script: str, at: int) -> int:
    while at < len(script) and not _ENDS_WORD.match(script, at):
        at = _piece_end(script, at, quoted=False)
    return at


def pieces(word: str, quoted: bool) -> Iterator[str]:
    """Its runs of plain text, escapes, quotations and expansions. `quoted` is inside double quotes."""
    at = 0
    while at < len(word):
        end = _piece_end(word, at, quoted)
        yield word[at:end]
        at = end


def _piece_end(text: str, at: int, quoted: bool) -> int:
    if quoted and text.startswith(("'", "$'"), at):
        return at + 1
    if text.startswith(("$(", "${", '"'), at):
        return _closing(text, at + (text[at] == "$"))
    if found := _ATOM.match(text, at):
        return found.end()
    if text[at] in "'`":
        raise UnclosedError(f"a {text[at]} is never closed; close it")
    found = _LITERAL.match(text, at)
    assert found
    return found.end()


def _closing(text: str, start: int) -> int:
    """Just past what closes the quote or bracket at `start`."""
    opener, at = text[start], start + 1
    while at < len(text):
        if text[at] == _CLOSERS[opener]:
            return at + 1
        at = _closing(text, at) if text[at] == opener else _piece_end(text, at, quoted=opener == '"')
    raise UnclosedError(f"a {opener} is never closed; close it")
