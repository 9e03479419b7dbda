"""Shell arithmetic, tests, and harmless commands such as `basename`, evaluated in Python.

None is a result that only a run would give. `folder` is the working directory. Without one, this machine's
files are not consulted, since the script may be meant for another.
"""

import ast
import operator
import os
import posixpath
import re
import time
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from hetrl.backends.verl.text.placeholders import PLACEHOLDER, is_known
from hetrl.backends.verl.text.shell.variables import is_unset

_NUMBERS_ONLY = re.compile(r"[\d\s()+*/%<>=!&|^-]{1,500}", re.ASCII)
_CHOICE = re.compile(r"([^?]+)\?([^?:]+):(.+)", re.S)
_LARGEST = 2**63

_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}

_FILE_TESTS: dict[str, Callable[[Path], bool]] = {
    "-e": os.path.exists,
    "-d": os.path.isdir,
    "-f": os.path.isfile,
    "-L": os.path.islink,
    "-s": lambda path: os.access(path, os.F_OK) and path.stat().st_size > 0,
    "-r": lambda path: os.access(path, os.R_OK),
    "-w": lambda path: os.access(path, os.W_OK),
    "-x": lambda path: os.access(path, os.X_OK),
}


def _quotient(dividend: int, divisor: int) -> int:
    """Rounded towards zero, as in C."""
    return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)


_OPERATORS: dict[type[ast.AST], Callable[..., int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _quotient,
    ast.Mod: lambda a, b: a - b * _quotient(a, b),
    ast.Pow: lambda a, b: int(a ** min(b, 64)),
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def calculate(expression: str) -> int | None:
    """None for what is not plain arithmetic on numbers."""
    if choice := _CHOICE.fullmatch(expression):
        condition = calculate(choice[1])
        return None if condition is None else calculate(choice[2] if condition else choice[3])
    if not _NUMBERS_ONLY.fullmatch(expression) or re.search(r"[\d)]\s*\(", expression):
        return None
    python = " ".join(expression.replace("&&", " and ").replace("||", " or ").split())
    try:
        return _value(ast.parse(python, mode="eval").body)
    except (SyntaxError, ArithmeticError, KeyError, ValueError):
        return None


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(value)):
            pass
        case ast.UnaryOp(sign, operand):
            value = _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            value = _OPERATORS[type(sign)](_value(left), _value(right))
        case ast.BoolOp(sign, operands):
            value = (all if isinstance(sign, ast.And) else any)(map(_value, operands))
        case _:
            raise ValueError(node)
    if abs(value) >= _LARGEST:
        raise OverflowError(value)
    return int(value)


def evaluate_test(words: list[str], folder: str | None) -> bool | None:
    for joints, deciding in ((("||", "-o"), True), (("&&", "-a"), False)):
        if at := _outermost(words, joints):
            sides = {evaluate_test(words[:at], folder), evaluate_test(words[at + 1 :], folder)}
            return deciding if deciding in sides else None if None in sides else not deciding
    match words:
        case ["!", *negated] if negated:
            return _not(evaluate_test(negated, folder))
        case ["(", *inner, ")"]:
            return evaluate_test(inner, folder)
        case ["-n", text] | [text]:
            return _filled(text)
        case ["-z", text]:
            return _not(_filled(text))
        case [option, path]:
            return file_test(option, path, folder)
        case [left, "=~", *parts] if is_known(pattern := "".join(parts)) and is_known(left):
            return _contains(left, pattern)
        case [left, sign, right] if is_known(left + right):
            return _compare(left, sign, right)
    return None


def _outermost(words: list[str], joints: tuple[str, ...]) -> int:
    depth = 0
    for at, word in enumerate(words):
        depth += (word == "(") - (word == ")")
        if word in joints and not depth:
            return at
    return 0


def _not(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def _filled(text: str) -> bool | None:
    """Whether text is not empty. A variable that the script never sets counts as empty."""
    if PLACEHOLDER.sub("", text):
        return True
    return False if not text or is_unset(text) else None


def _contains(text: str, pattern: str) -> bool | None:
    """Evaluate `=~` for plain alternatives only, since other regular expressions may not terminate."""
    found = re.fullmatch(r"(\^?)\(?([\w|-]+)\)?(\$?)", pattern)
    return bool(re.search(pattern, text)) if found and pattern.count("(") == pattern.count(")") else None


def _compare(left: str, sign: str, right: str) -> bool | None:
    if sign in ("=", "==", "!="):
        return fnmatchcase(left, right) == (sign != "!=")
    answer = calculate(f"{left} {_COMPARISONS[sign]} {right}") if sign in _COMPARISONS else None
    return None if answer is None else bool(answer)


def command_output(words: list[str], folder: str | None) -> str | None:
    """What a command prints, without the last newline. None if only a run would tell."""
    if words[0] == "echo":
        return " ".join(word for word in words[1:] if word not in ("-n", "-e"))
    match [word for word in words if word != "--"]:
        case ["basename", path, *suffix] if not PLACEHOLDER.fullmatch(path) and not path.startswith("-"):
            return posixpath.basename(path.rstrip("/")).removesuffix("".join(suffix))
        case ["dirname", path] if is_known(PurePosixPath(path).name):
            return posixpath.dirname(path.rstrip("/") or path) or "."
        case ["expr", *parts] if (value := calculate(" ".join(parts))) is not None:
            return str(value)
        case _ if folder is None or not is_known("".join(words)):
            return None
        case ["pwd"]:
            return folder
        case ["pwd", "-P"]:
            return os.path.realpath(folder)
        case ["realpath", path] | ["realpath", "-m" | "-e", path] | ["readlink", "-f" | "-m" | "-e", path]:
            return os.path.realpath(Path(folder, path))
        case ["date", form] | ["date", "-u", form] if form.startswith("+") and "%N" not in form:
            return time.strftime(form[1:], time.gmtime() if "-u" in words else time.localtime())
    return None


def file_test(option: str, path: str, folder: str | None) -> bool | None:
    if folder is None or option not in _FILE_TESTS or not is_known(path):
        return None
    return bool(path) and _FILE_TESTS[option](Path(folder, path))
