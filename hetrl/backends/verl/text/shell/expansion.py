"""Words with their quotes removed and their `$` parts replaced."""

import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from itertools import groupby, pairwise

from hetrl.backends.verl.text.placeholders import PLACEHOLDER, as_typed, is_known, reason_of, unknown
from hetrl.backends.verl.text.shell.builtins import calculate
from hetrl.backends.verl.text.shell.tokens import Token, pieces
from hetrl.backends.verl.text.shell.variables import Variables, unset
from hetrl.errors import InputError
from hetrl.spec.wording import show

_PARAMETER = re.compile(
    r"(?P<length>#(?=.))?(?P<name>[A-Za-z_]\w*|\d{1,3}|[@*#])(?:\[(?P<index>[^]]*)\])?"
    r"(?P<operator>:?[-=+?]|##?|%%?|//?|,,?|\^\^?|:|\Z)(?P<operand>.*)",
    re.S | re.ASCII,
)
_OPERAND = re.compile(r"(\0\w*\0)|\b[A-Za-z_]\w*")  # a mark, or a name
_VARIABLE = re.compile(r"\$(\{)?([A-Za-z_]\w*)(?(1)\})")
_RANGE = re.compile(r"(\d{1,9})\.\.(\d{1,9})")
_HOME = re.compile(r"(?:^|(?<=:))~(?=/|$)")
_C_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_LONGEST_EDITED = 1024
_MOST_CHARACTERS = 20_000_000  # of all expansions together, as a few lines can double a value without end

_Parts = Iterator[str | None]  # None parts one field from the next


class Expander:
    def __init__(self, output_of: Callable[[str, int], str | None], complete: bool) -> None:
        """`complete` says that the environment is known, so that a variable which is absent is unset."""
        self.variables: Variables = {"@": []}
        self.defaulted: dict[str, None] = {}  # the variables that the environment could have set
        self._output_of = output_of
        self._complete = complete
        self._characters = 0

    def fields(self, words: list[Token]) -> list[str]:
        parts = (
            part
            for word in words
            for text in self._braces(word.text, word.line)
            for part in (*self._parts(self._home(text), word.line, False, True), None)
        )
        return [
            "".join(filter(None, run)) for gap, run in groupby(parts, lambda part: part is None) if not gap
        ]

    def text(self, word: str, line: int) -> str:
        """Expand a word without splitting it, as on the right side of an assignment."""
        parts = self._parts(self._home(word), line, False, False)
        return "".join(" " if part is None else part for part in parts)

    def number(self, expression: str, line: int) -> str:
        def operand(name: re.Match[str]) -> str:
            value = self.text(f"${name[0]}", line) or "0"
            return value if value.isdigit() or PLACEHOLDER.fullmatch(value) else f"({value})"

        text = _OPERAND.sub(lambda found: found[1] or operand(found), self.text(expression, line))
        if (value := calculate(text)) is not None:
            return str(value)
        reason = f"the arithmetic {show(expression)} at line {line}" if is_known(text) else reason_of(text)
        return unknown(reason, f"$(({as_typed(text)}))")

    def _home(self, word: str) -> str:
        return _HOME.sub('"$HOME"', word) if self._complete and word.startswith("~") else word

    def _braces(self, word: str, line: int) -> Iterator[str]:
        """`{a,b}` and `{1..3}`. Bash does this to an unquoted dictionary of Hydra's too."""
        plain = "".join("_" * len(piece) if piece[0] in "\\'\"`$" else piece for piece in pieces(word, False))
        opened: list[list[int]] = []  # the offsets of each open brace and of its commas
        for found in re.finditer("[{,}]", plain):
            if found[0] == "{":
                opened.append([found.start()])
            elif opened:
                opened[-1].append(found.start())
                if found[0] == "}" and (choices := _choices(word, cuts := opened.pop())):
                    for choice in choices:
                        self._spend(len(word), line)
                        yield from self._braces(word[: cuts[0]] + choice + word[cuts[-1] + 1 :], line)
                    return
        yield word

    def _unknown(self, piece: str, line: int) -> str:
        """A placeholder for `piece`, with the script's variables filled into its source."""

        def filled(found: re.Match[str]) -> str:
            values = self.variables.get(found[2])
            self._spend(len(values[0]) if values else 0, line)
            return values[0] if values else found[0]

        return unknown(f"{show(as_typed(piece))} at line {line}", as_typed(_VARIABLE.sub(filled, piece)))

    def _parts(self, word: str, line: int, quoted: bool, splits: bool) -> _Parts:
        for piece in pieces(word, quoted):
            self._spend(len(piece), line)
            if piece[0] == '"':
                yield from [] if "@" in piece else [""]  # "" is a field, but an empty "$@" is none
                yield from self._parts(piece[1:-1], line, True, False)
            elif piece[0] == "\\":
                yield from _escaped(piece, quoted)
            elif piece[0] == "'" and not quoted:
                yield piece[1:-1]
            elif piece.startswith("$'") and not quoted:
                yield re.sub(r"\\(.)", lambda found: _C_ESCAPES.get(found[1], found[0]), piece[2:-1])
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
            output = self._output_of(piece.removeprefix("$")[1:-1], line)
            yield from _split([self._unknown(piece, line) if output is None else output], splits)
        elif found := _PARAMETER.fullmatch(piece[2:-1] if piece[1] == "{" else piece[1:]):
            yield from self._parameter(found, piece, line, quoted, splits)
        else:
            yield self._unknown(piece, line)

    def _parameter(self, found: re.Match[str], piece: str, line: int, quoted: bool, splits: bool) -> _Parts:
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
            yield from self._parts(operand if quoted else self._home(operand), line, quoted, splits)
        elif (absent and operator.endswith("?")) or (
            values is None and not (self._complete or name in self.variables)
        ):
            yield unset(name, piece, line)
        else:
            edited = self._edited(found, [""] if values is None else values, line)
            if "*" in (name, found["index"]) and not splits:
                edited = [(self.variables.get("IFS") or [" "])[0][:1].join(edited)]
            yield from _split(edited, splits)

    def _values(self, name: str, index: str | None, line: int) -> list[str] | None:
        arguments = self.variables["@"]
        if name == "#":
            return [str(len(arguments))]
        if name.isdigit() and int(name):
            return arguments[int(name) - 1 : int(name)] or None
        if name in "@*" or index in ("@", "*"):
            return self.variables.get("@" if name == "*" else name, [])
        values = self.variables.get(name)
        at = "0" if index is None else self.number(index, line)
        if values and not (index is None or (is_known(at) and is_known(values[0]))):
            return [unknown(f"the array {name} at line {line}", f"${{{name}[{as_typed(at)}]}}")]
        return (values[int(at) :][:1] or None) if values else None

    def _edited(self, found: re.Match[str], values: list[str], line: int) -> list[str]:
        name, operator = found["name"], found["operator"]
        whole = name in "@*" or found["index"] in ("@", "*")
        if not found["length"] and (not operator or operator[-1] in "-=?" or not values):
            return values
        known = all(map(is_known, values))
        if found["length"]:
            if known:
                return [str(len(values if whole else values[0]))]
        elif operator == ":":
            bounds = [self.number(bound or "0", line) for bound in found["operand"].split(":")]
            if (known or whole) and len(bounds) < 3 and all(map(is_known, bounds)):
                items = [""] * (name in "@*") + values if whole else list(values[0])  # $0 comes first
                kept = items[int(bounds[0]) :][: int(bounds[1]) if bounds[1:] else None]
                return kept if whole else ["".join(kept)]
        elif is_known(operand := self.text(found["operand"], line)) and all(map(_is_editable, values)):
            return [_edit(value, operator, operand) for value in values]
        piece = as_typed(f"${{{found[0]}}}")
        return [unknown(f"{show(piece)} at line {line}" if known else reason_of("".join(values)), piece)]


def _choices(word: str, cuts: list[int]) -> Iterator[str] | None:
    """What stands between a pair of braces and their commas, if that is more than one thing."""
    if len(cuts) > 2:
        return (word[start + 1 : end] for start, end in pairwise(cuts))
    found = _RANGE.fullmatch(word, cuts[0] + 1, cuts[1])
    return map(str, range(int(found[1]), int(found[2]) + 1)) if found else None


def _is_editable(value: str) -> bool:
    return len(value) <= _LONGEST_EDITED and not PLACEHOLDER.fullmatch(value)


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
    if operator[0] in ",^":
        count = len(value) if operator[1:] else 1
        return (str.lower if operator[0] == "," else str.upper)(value[:count]) + value[count:]
    if operator[0] == "/":
        old, _, new = operand.partition("/")
        return value.replace(old, new, -1 if operator == "//" else 1) if old and is_known(value) else value
    inside = {
        at
        for placeholder in PLACEHOLDER.finditer(value)
        for at in range(placeholder.start() + 1, placeholder.end())
    }
    cuts = [at for at in range(len(value) + 1) if at not in inside]
    halves = [(value[:at], value[at:]) if operator[0] == "#" else (value[at:], value[:at]) for at in cuts]
    kept = [rest for removed, rest in halves if fnmatchcase(removed, operand)]
    return (min if len(operator) == 2 else max)(kept, key=len, default=value)
