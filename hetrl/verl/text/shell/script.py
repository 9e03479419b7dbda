"""Follows a script to find the commands that it would start."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from hetrl.errors import InputError
from hetrl.spec.wording import show
from hetrl.verl.text.shell.arithmetic import calculate
from hetrl.verl.text.shell.conditions import holds
from hetrl.verl.text.shell.expansion import Expander
from hetrl.verl.text.shell.syntax import ASSIGNMENT, Case, For, Function, If, Node, Simple, parse
from hetrl.verl.text.shell.tokens import Token
from hetrl.verl.text.shell.variables import merged, named
from hetrl.verl.text.unknown import is_known, unknown

_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_SHELLS = ("bash", "sh", "zsh")
_ASCEND_PROBE = re.compile("torch_npu|npu-smi")  # verl's examples ask this to choose between NPUs and GPUs
_COUNTING = re.compile(r"\s*(\w+)\s*([-+*/]?)=(?!=)(.*)", re.S)
_ANYTHING = unknown("what a command prints")
_MOST_STEPS = 50_000

_Status = bool | None  # None if only a run would tell


class Command(NamedTuple):
    words: list[str]
    env: dict[str, str]
    line: int
    doubt: str  # the mark of the undecided branch that it is in, if any


class _LeaveError(Exception):
    """`return`, or `exit` in a branch that may not be taken."""


class Script:
    def __init__(self, preset: dict[str, str]) -> None:
        self.commands: list[Command] = []
        self.expander = Expander(self._output_of)
        self.expander.variables |= {name: [value] for name, value in preset.items()}
        self._exported: set[str] = set()
        self._functions: dict[str, Node] = {}
        self._output: list[str] = []
        self._doubt = ""
        self._steps = 0

    def follow(self, text: str, line: int = 1) -> None:
        with suppress(_LeaveError):
            self._run(parse(text, line))

    def _run(self, node: Node | bool) -> _Status:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise InputError("the script is too long to follow; give its overrides as a list")
        status: _Status = True
        match node:
            case bool():
                status = node
            case list():
                for each in node:
                    status = self._run(each)
            case Simple():
                status = self._simple(node)
            case If(condition, then, otherwise, line):
                answer = self._run(condition)
                status = self._fork(
                    [then, otherwise] if answer is None else [then if answer else otherwise], line
                )
            case Case():
                status = self._fork(self._arms(node), node.word.line)
            case For(name, words, body):
                for value in self.expander.fields(words):
                    self.expander.variables[name] = [value]
                    self._run(body)
            case Function(name, body):
                self._functions[name] = body
        return status

    def _arms(self, case: Case) -> list[Node | bool]:
        """Those that may be taken."""
        word = self.expander.text(case.word.text, case.word.line)
        possible: list[Node | bool] = []
        for tokens, body in case.arms:
            patterns = [self.expander.text(token.text, token.line) for token in tokens]
            known = is_known(word + "".join(patterns))
            if "*" in patterns or (known and any(fnmatchcase(word, pattern) for pattern in patterns)):
                return [*possible, body]
            if not known:
                possible.append(body)
        return [*possible, True]

    def _fork(self, branches: Sequence[Node | bool], line: int) -> _Status:
        """Follows every branch that may be taken. What they leave different becomes unknown."""
        if len(branches) == 1:
            return self._run(branches[0])
        before, outer, outcomes, statuses = self.expander.variables, self._doubt, [], set()
        self._doubt = doubt = unknown(f"the condition at line {line}")
        for branch in branches:
            self.expander.variables = dict(before)
            with suppress(_LeaveError):
                statuses.add(self._run(branch))
                outcomes.append(self.expander.variables)
        self.expander.variables, self._doubt = merged(outcomes or [before], doubt), outer
        return statuses.pop() if len(statuses) == 1 else None

    def _output_of(self, text: str, line: int) -> str:
        variables, output, doubt = dict(self.expander.variables), self._output, self._doubt
        self._output, self._doubt = [], ""
        self.follow(text, line)
        printed = "\n".join(self._output)
        self.expander.variables, self._output, self._doubt = variables, output, doubt
        return printed if _ANYTHING not in printed else unknown(f"{show(f'$({text})')} at line {line}")

    def _simple(self, command: Simple) -> _Status:
        for array in command.arrays:
            earlier = self.expander.variables.get(array.name, []) if array.appends else []
            values = [named(array.name, value) for value in self.expander.fields(array.words)]
            self.expander.variables[array.name] = earlier + values
        words, line = command.words, command.line
        count = next((at for at, word in enumerate(words) if not ASSIGNMENT.fullmatch(word.text)), len(words))
        if count == len(words) or words[0].text in _DECLARATIONS:
            return self._declare(words)
        if words[0].text in ("[", "[[", "test"):
            operands = [self.expander.text(word.text, line) for word in words[1:]]
            return holds(operands if words[0].text == "test" else operands[:-1])
        if words[0].text.startswith("(("):
            return self._count(words[0].text[2:-2], line)
        env = dict(map(self._assigned, words[:count]))
        return self._call(self.expander.fields(words[count:]), env, line)

    def _assigned(self, word: Token) -> tuple[str, str]:
        found = ASSIGNMENT.fullmatch(word.text)
        assert found
        name, index, appends, typed = found.groups()
        if index:
            return name, named(name, unknown(f"the assignment at line {word.line}"))
        earlier = self.expander.variables.get(name, [])[:1] if appends else []
        return name, "".join(earlier) + named(name, self.expander.text(typed, word.line))

    def _declare(self, words: list[Token]) -> _Status:
        for word in words:
            if ASSIGNMENT.fullmatch(word.text):
                name, value = self._assigned(word)
                self.expander.variables[name] = [value]
        if words and words[0].text == "export":
            self._exported.update(word.text.partition("=")[0] for word in words[1:])
        return True

    def _count(self, expression: str, line: int) -> _Status:
        if found := _COUNTING.fullmatch(expression):
            name, sign, operand = found.groups()
            value = self.expander.number(f"{name}{sign}({operand})" if sign else operand, line)
            self.expander.variables[name] = [named(name, value)]
        else:
            value = self.expander.number(expression, line)
        return value != "0" if is_known(value) else None

    def _call(self, words: list[str], env: dict[str, str], line: int) -> _Status:
        variables = self.expander.variables
        match words:
            case [] | [":" | "true" | "set" | "cd", *_]:
                pass
            case ["false"]:
                return False
            case [name, *arguments] if name in self._functions:
                return self._function(self._functions[name], arguments)
            case ["return" | "exit" as word, *_]:
                # A certain exit is passed over: it is a usage message, for want of arguments.
                if word == "return" or self._doubt:
                    raise _LeaveError
            case ["shift"]:
                variables["@"] = variables["@"][1:]
            case ["unset", *names]:
                variables |= {name: [] for name in names}
            case ["let", expression]:
                return self._count(expression, line)
            case ["eval", *parts]:
                self.follow(" ".join(parts), line)
            case _:
                return self._start(words, env, line)
        return True

    def _function(self, body: Node, arguments: list[str]) -> _Status:
        outer, status = self.expander.variables["@"], None
        self.expander.variables["@"] = arguments
        with suppress(_LeaveError):
            status = self._run(body)
        self.expander.variables["@"] = outer
        return status

    def _start(self, words: list[str], env: dict[str, str], line: int) -> _Status:
        if (printed := _printed(words)) is not None:
            self._output.append(_ANYTHING if self._doubt else printed)
            return True
        variables = self.expander.variables
        exported = {name: variables[name][0] for name in sorted(self._exported) if variables.get(name)}
        if inner := _inner_script(words):
            self.follow(inner, line)
        else:
            self.commands.append(Command(words, exported | env, line, self._doubt))
        if any(map(_ASCEND_PROBE.search, words)):
            return False
        self._output.append(_ANYTHING)
        return None


def _printed(words: list[str]) -> str | None:
    """What a command prints, if that is all it does."""
    match words:
        case ["echo", *parts]:
            return " ".join(part for part in parts if part not in ("-n", "-e"))
        case ["basename", path]:
            return posixpath.basename(path.rstrip("/"))
        case ["expr", *parts] if (value := calculate(" ".join(parts))) is not None:
            return str(value)
        case ["printf", *_]:
            return _ANYTHING
    return None


def _inner_script(words: list[str]) -> str | None:
    """That of `bash -c`, behind any wrapper."""
    for shell, option, script in zip(words, words[1:], words[2:], strict=False):
        if posixpath.basename(shell) in _SHELLS and re.fullmatch(r"-[a-z]*c", option):
            return script
    return None
