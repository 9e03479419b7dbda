"""The tests of `[ ]` and `[[ ]]`. None is the answer that only a run would give."""

import re
from fnmatch import fnmatchcase

from hetrl.backends.verl.text.shell.arithmetic import calculate
from hetrl.backends.verl.text.shell.utilities import file_test
from hetrl.backends.verl.text.shell.variables import is_unset
from hetrl.backends.verl.text.unknown import MARK, is_known

_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}


def holds(words: list[str], folder: str | None) -> bool | None:
    for joints, deciding in ((("||", "-o"), True), (("&&", "-a"), False)):
        if at := _outermost(words, joints):
            sides = {holds(words[:at], folder), holds(words[at + 1 :], folder)}
            return deciding if deciding in sides else None if None in sides else not deciding
    match words:
        case ["!", *negated] if negated:
            return _not(holds(negated, folder))
        case ["(", *inner, ")"]:
            return holds(inner, folder)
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
    """A script that asks whether a variable is set has a default for it, as with `${NAME:-default}`."""
    if MARK.sub("", text):
        return True
    return False if not text or is_unset(text) else None


def _contains(text: str, pattern: str) -> bool | None:
    """Only for plain alternatives, as another regular expression can take without end."""
    found = re.fullmatch(r"(\^?)\(?([\w|-]+)\)?(\$?)", pattern)
    return bool(re.search(pattern, text)) if found and pattern.count("(") == pattern.count(")") else None


def _compare(left: str, sign: str, right: str) -> bool | None:
    if sign in ("=", "==", "!="):
        return fnmatchcase(left, right) == (sign != "!=")
    answer = calculate(f"{left} {_COMPARISONS[sign]} {right}") if sign in _COMPARISONS else None
    return None if answer is None else bool(answer)
