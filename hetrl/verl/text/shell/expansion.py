"""Words with their quotes removed and their `$` parts replaced."""

import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from itertools import groupby

from hetrl.errors import InputError
from hetrl.spec.wording import show
from hetrl.verl.text.shell.arithmetic import calculate
from hetrl.verl.text.shell.tokens import Token, pieces
from hetrl.verl.text.shell.variables import Variables, unset
from hetrl.verl.text.unknown import MARK, is_known, reason_of, unknown

_PARAMETER = re.compile(
    r"(?P<length>#(?=.))?(?P<name>[A-Za-z_]\w*|\d{1,3}|[@*#])(?:\[(?P<index>[^]]*)\])?"
    r"(?P<operator>:?[-=+?]|##?|%%?|//?|,,|\^\^|:|\Z)(?P<operand>.*)",
    re.S | re.ASCII,
)
_NAME = re.compile(r"\b[A-Za-z_]\w*")
_LONGEST_EDITED = 1024
_MOST_CHARACTERS = 20_000_000  # of all expansions together, as a few lines can double a value without end

_Parts = Iterator[str | None]  # None parts one field from the next


class Expander:
    def __init__(self, output_of: Callable[[str, int], str]) -> None:
        self.variables: Variables = {"@": []}
        self.defaulted: dict[str, None] = {}  # the variables that the environment could have set
        self._output_of = output_of
        self._characters = 0

    def fields(self, words: list[Token]) -> list[str]:
        parts = (part for word in words for part in (*self._parts(word.text, word.line, False, True), None))
        return [
            "".join(filter(None, run)) for gap, run in groupby(parts, lambda part: part is None) if not gap
        ]

    def text(self, word: str, line: int) -> str:
        """As the right side of an assignment, which is not split."""
        return "".join(" " if part is None else part for part in self._parts(word, line, False, False))

    def number(self, expression: str, line: int) -> str:
        text = self.text(expression, line)
        if is_known(text):
            text = _NAME.sub(lambda name: f"({self.text(f'${name[0]}', line) or 0})", text)
        if not is_known(text):
            return unknown(reason_of(text))
        value = calculate(text)
        return unknown(f"the arithmetic {show(expression)} at line {line}") if value is None else str(value)

    def _parts(self, word: str, line: int, quoted: bool, splits: bool) -> _Parts:
        for piece in pieces(word, quoted):
            self._spend(len(piece), line)
            if piece[0] == '"':
                yield from [] if "@" in piece else [""]  # "" is a field, but an empty "$@" is none
                yield from self._parts(piece[1:-1], line, True, False)
            elif piece[0] == "\\":
                yield from _escaped(piece, quoted)
            elif piece.startswith(("'", "$'")) and not quoted:
                yield piece.removeprefix("$")[1:-1]
            elif piece[0] in "$`" and len(piece) > 1:
                yield from self._dollar(piece, line, quoted, splits)
            else:
                yield from _split([piece], splits)

    def _spend(self, characters: int, line: int) -> None:
        self._characters += characters + 20  # each piece takes time, however short
        if self._characters > _MOST_CHARACTERS:
            raise InputError("the script expands without end; give its overrides as a list", f"line {line}")

    def _dollar(self, piece: str, line: int, quoted: bool, splits: bool) -> _Parts:
        if piece.startswith("$((") and piece.endswith("))"):
            yield self.number(piece[3:-2], line)
        elif piece.startswith(("$(", "`")):
            yield from _split([self._output_of(piece.removeprefix("$")[1:-1], line)], splits)
        elif found := _PARAMETER.fullmatch(piece[2:-1] if piece[1] == "{" else piece[1:]):
            yield from self._parameter(found, line, quoted, splits)
        else:
            yield unknown(f"{show(piece)} at line {line}")

    def _parameter(self, found: re.Match[str], line: int, quoted: bool, splits: bool) -> _Parts:
        name, operator, operand = found["name"], found["operator"], found["operand"]
        values = self._values(name, found["index"], line)
        self._spend(sum(len(value) + 20 for value in values or ()), line)
        absent = not values or (operator.startswith(":") and values == [""])
        if operator.endswith("+"):
            yield from () if absent else self._parts(operand, line, quoted, splits)
        elif absent and operator.endswith(("-", "=")):
            if name not in self.variables:
                self.defaulted[name] = None
            if operator.endswith("="):
                self.variables[name] = [self.text(operand, line)]
            yield from self._parts(operand, line, quoted, splits)
        elif values is None:
            yield unset(name, line)
        else:
            joins = "*" in (name, found["index"])
            edited = self._edited(found, values, line)
            yield from _split([" ".join(edited)] if joins else edited, splits)

    def _values(self, name: str, index: str | None, line: int) -> list[str] | None:
        arguments = self.variables["@"]
        if name == "#":
            return [str(len(arguments))]
        if name.isdigit():
            return arguments[int(name) - 1 : int(name)] or None
        if name in "@*" or index in ("@", "*"):
            return self.variables.get("@" if name == "*" else name, [])
        values = self.variables.get(name)
        at = "0" if index is None else self.number(index, line)
        if values and not ((at.isdigit() and is_known(values[0])) or index is None):
            return [unknown(f"the array {name} at line {line}")]
        return (values[int(at) : int(at) + 1] or None) if values else None

    def _edited(self, found: re.Match[str], values: list[str], line: int) -> list[str]:
        operator = found["operator"]
        whole = found["name"] in "@*" or found["index"] in ("@", "*")
        if not found["length"] and (not operator or operator[-1] in "-=?" or not values):
            return values
        doubt = [unknown(f"{show('${' + found[0] + '}')} at line {line}")]
        if found["length"]:
            return [str(len(values if whole else values[0]))] if all(map(is_known, values)) else doubt
        operand = self.text(found["operand"], line)
        if operator == ":" or not is_known(operand) or max(map(len, values)) > _LONGEST_EDITED:
            return doubt
        return [_edit(value, operator, operand) for value in values]


def _escaped(piece: str, quoted: bool) -> list[str]:
    if piece == "\\\n":
        return []
    return [piece if quoted and piece[1:] not in '$`"\\' else piece[1:]]


def _split(values: list[str], splits: bool) -> _Parts:
    for index, value in enumerate(values):
        if index:
            yield None
        if not splits:
            yield value
            continue
        for run in filter(None, re.split(r"(\s+)", value)):
            yield None if run.isspace() else run


def _edit(value: str, operator: str, operand: str) -> str:
    if operator in (",,", "^^"):
        return value.lower() if operator == ",," else value.upper()
    if operator[0] == "/":
        old, _, new = operand.partition("/")
        return value.replace(old, new, -1 if operator == "//" else 1) if old and is_known(value) else value
    inside = {at for mark in MARK.finditer(value) for at in range(mark.start() + 1, mark.end())}
    cuts = [at for at in range(len(value) + 1) if at not in inside]
    halves = [(value[:at], value[at:]) if operator[0] == "#" else (value[at:], value[:at]) for at in cuts]
    kept = [rest for removed, rest in halves if fnmatchcase(removed, operand)]
    return (min if len(operator) == 2 else max)(kept, key=len, default=value)
