"""A script's words and operators. Comments are dropped."""

import re
import shlex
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
_QUOTE_IN_DOCUMENT = re.compile(r'\$\{[^}\n]*\}|\$\([^)\n]*\)|\\?"|\\.')
_CLOSERS = {'"': '"', "(": ")", "{": "}"}


class Token(NamedTuple):
    text: str  # as it was typed
    line: int
    end: int = 0  # its offset in the text that it was typed in
    operator: bool = False
    redirection: str = ""  # such as `2>`, of which this word is the target


class UnclosedError(InputError):
    """A quote or a bracket with no end."""


def tokens(script: str, line: int = 1) -> list[Token]:
    """Tokenize a script. A here-document becomes the equivalent here-string."""
    at = 0
    found: list[Token] = []
    documents: list[int] = []  # the tokens of those that start on the next line
    while at < len(script):
        try:
            end, token = _next(script, at, line)
        except UnclosedError as error:
            raise InputError(error.problem, f"line {line}") from None
        if token:
            documents += [len(found)] if token.redirection in ("<<", "<<-") else []
            found.append(token)
            while token.text == "\n" and documents:
                index = documents.pop(0)
                end, found[index] = _document(script, end, found[index])
        line += script.count("\n", at, end)
        at = end
    return found


def _next(script: str, at: int, line: int) -> tuple[int, Token | None]:
    if found := _BLANK.match(script, at):
        return found.end(), None
    if script.startswith(("<(", ">(", "(("), at):
        end = _closing(script, script.index("(", at))
        return end, Token(script[at:end], line, end)
    if found := _REDIRECTION.match(script, at):
        end = _word_end(script, found.end())
        return end, Token(script[found.end() : end], line, end, redirection=found[1])
    if found := _OPERATOR.match(script, at):
        return found.end(), Token(found[0], line, found.end(), operator=True)
    end = _word_end(script, at)
    return end, Token(script[at:end], line, end)


def _document(script: str, at: int, opener: Token) -> tuple[int, Token]:
    delimiter = re.sub(r"""['"\\]""", "", opener.text)
    last = re.compile(rf"^[ \t]*{re.escape(delimiter)}[ \t]*$\n?|\Z", re.M).search(script, at)
    assert last
    body = script[at : last.start()].removesuffix("\n")
    if opener.redirection == "<<-":
        body = re.sub(r"(?m)^\t+", "", body)
    escapes = {'"': r"\"", r"\"": r"\\\""}
    expanding = '"' + _QUOTE_IN_DOCUMENT.sub(lambda found: escapes.get(found[0], found[0]), body) + '"'
    word = expanding if delimiter == opener.text else shlex.quote(body)
    return last.end(), opener._replace(text=word, redirection="<<<")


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
