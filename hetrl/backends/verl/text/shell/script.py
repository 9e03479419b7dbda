"""Follows a script's branches, loops and calls, to find the commands that it would start."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from hetrl.backends.verl.text.placeholders import as_typed, is_known, unknown
from hetrl.backends.verl.text.shell.builtins import command_output, evaluate_test
from hetrl.backends.verl.text.shell.scope import Scope
from hetrl.backends.verl.text.shell.syntax import (
    ASSIGNMENT,
    Case,
    For,
    Function,
    If,
    Node,
    Simple,
    Subshell,
    While,
    parse,
)
from hetrl.backends.verl.text.shell.tokens import Token, UnclosedError
from hetrl.backends.verl.text.shell.variables import Variables, merged
from hetrl.errors import InputError
from hetrl.spec.wording import show, within

_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_SHELLS = ("bash", "sh", "zsh")
_ASCEND_PROBE = re.compile("torch_npu|npu-smi")  # verl's examples ask this to choose between NPUs and GPUs
_MOST_STEPS, _MOST_ITERATIONS = 50_000, 200
_ACTIVATION = re.compile("activate|conda|bashrc")

_Status = bool | None  # None if only a run would tell


class Command(NamedTuple):
    words: list[str]
    env: dict[str, str]
    line: int
    uncertainty: str  # the mark of the undecided branch that it is in, if any
    callers: list[list[Token]]  # its words as typed, then those of each function call, `eval` or `bash -c`
    wrapper: list[str]  # the words before the shells that it is in, such as `srun`
    folder: str  # that it starts in, where the script is followed here
    captured: bool = False  # whether it is in a `$( )`


class _ReturnError(Exception):
    """`return`, or `exit` in a branch that may not be taken."""


class _LoopControlError(Exception):
    """`break` or `continue`, which is its argument."""


class _Loop(NamedTuple):
    uncertainty: str  # that it is in itself
    ends: list[Variables]  # where only a run would tell whether it goes on


class Script:
    def __init__(
        self, preset: Mapping[str, str], environment: Mapping[str, str] | None = None, path: str = ""
    ) -> None:
        """With an `environment`, the script is interpreted as if it were started on this machine."""
        self.commands: list[Command] = []
        self._scope = Scope(self._output_of, preset, environment, path)
        self.expander = self._scope.expander
        self._functions: dict[str, Node] = {}
        self._callers: list[list[Token]] = []
        self._wrapper: list[str] = []
        self._output: list[str | None] = []  # None is what only a run would tell
        self._uncertainty = ""
        self._loop: _Loop | None = None
        self._steps = 0

    def interpret(self, text: str, line: int = 1) -> None:
        with suppress(_ReturnError):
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
                self._callers.append(node.words)
                try:
                    status = self._simple(node)
                finally:
                    self._callers.pop()
            case Subshell(body):
                with self._subshell():
                    status = self._run(body)
            case If(condition, then, otherwise, line):
                answer = self._run(condition)
                status = self._fork(
                    [then, otherwise] if answer is None else [then if answer else otherwise], line
                )
            case Case():
                status = self._fork(self._arms(node), node.word.line)
            case For(line=line) | While(line=line):
                self._repeat(node, line)
            case Function(name, body):
                self._functions[name] = body
        return status

    def _repeat(self, loop: For | While, line: int) -> None:
        outer, self._loop = self._loop, (own := _Loop(self._uncertainty, []))
        try:
            for _ in self._iterations(loop, own):
                try:
                    self._run(loop.body)
                except _LoopControlError as turn:
                    if turn.args == ("break",):
                        break
        finally:
            self._loop = outer
        uncertainty = unknown(f"the loop at line {line}")
        self.expander.variables = merged(
            [*own.ends, self.expander.variables], self._scope.arrays, uncertainty
        )

    def _iterations(self, loop: For | While, own: _Loop) -> Iterator[None]:
        """Yield once per iteration.

        An undecidable `while` runs once more, so what it changes becomes unknown.
        """
        if isinstance(loop, For):
            for value in self.expander.fields(loop.words):
                self.expander.variables[loop.name] = [value]
                yield
            return
        for turn in range(1, _MOST_ITERATIONS + 1):
            answer = None if loop.condition is None else self._run(loop.condition)
            if answer is False:
                return
            last = answer is None or bool(own.ends) or turn == _MOST_ITERATIONS
            own.ends.extend([dict(self.expander.variables)] * last)
            yield
            if last:
                return

    def _arms(self, case: Case) -> list[Node | bool]:
        """The arms of a `case` that may be taken."""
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
        before, outer, outcomes, statuses = self.expander.variables, self._uncertainty, [], set()
        self._uncertainty = uncertainty = unknown(f"the condition at line {line}")
        for branch in branches:
            self.expander.variables = dict(before)
            with suppress(_ReturnError):
                statuses.add(self._run(branch))
                outcomes.append(self.expander.variables)
        self.expander.variables = merged(outcomes or [before], self._scope.arrays, uncertainty)
        self._uncertainty = outer
        return statuses.pop() if len(statuses) == 1 else None

    @contextmanager
    def _subshell(self) -> Iterator[None]:
        wrapper = self._wrapper
        with self._scope.subshell(), suppress(_ReturnError, _LoopControlError):
            yield
        self._wrapper = wrapper

    def _output_of(self, text: str, line: int) -> str | None:
        outer = self._output, self._uncertainty, self.commands
        lines: list[str | None] = []
        self._output, self._uncertainty, self.commands = lines, "", []
        with self._subshell():
            self.interpret(text, line)
        started, (self._output, self._uncertainty, self.commands) = self.commands, outer
        self.commands += [command._replace(captured=True) for command in started]
        return None if None in lines else "\n".join(filter(None, lines))

    def _simple(self, command: Simple) -> _Status:
        self._scope.assign_arrays(command.arrays)
        words, line = command.words, command.line
        count = next((at for at, word in enumerate(words) if not ASSIGNMENT.fullmatch(word.text)), len(words))
        if count == len(words) or words[0].text in _DECLARATIONS:
            self._scope.declare(words)
            return True
        if words[0].text in ("[", "[[", "test"):
            operands = [self.expander.text(word.text, line) for word in words[1:]]
            return evaluate_test(operands if words[0].text == "test" else operands[:-1], self._scope.folder)
        if words[0].text.startswith("(("):
            return self._scope.count(words[0].text[2:-2], line)
        env = dict(map(self._scope.assigned, words[:count]))
        return self._call(self.expander.fields(words[count:]), env, command)

    def _call(self, words: list[str], env: dict[str, str], command: Simple) -> _Status:
        variables, line = self.expander.variables, command.line
        match words:
            case [name, *arguments] if name in self._functions:
                return self._function(self._functions[name], arguments, env)
            case [] | [":" | "true", *_]:
                pass
            case ["false"]:
                return False
            case ["set", "--", *arguments]:
                variables["@"] = arguments
            case ["set", option, *_] if re.fullmatch(r"[-+]\w*a\w*", option):
                self._scope.exports_all = option[0] == "-"
            case ["return", *_]:
                raise _ReturnError
            case ["exit", *_] if self._uncertainty:  # a certain one is a usage message, for want of arguments
                raise _ReturnError
            case ["break" | "continue" as turn, *_] if self._loop:
                if self._uncertainty == self._loop.uncertainty:
                    raise _LoopControlError(turn)
                self._loop.ends.append(dict(variables))
            case ["source" | ".", path, *_] if self._scope.here and not is_activation(path):
                self._source(path, line)
            case ["shift", *count] if re.fullmatch(r"\d{0,9}", "".join(count)):
                variables["@"] = variables["@"][int("".join(count) or 1) :]
            case ["unset", *names]:
                variables |= {name: [] for name in names}
                if self._scope.inherited.keys() & names:
                    self._record(words, env, line)
            case ["let", expression]:
                return self._scope.count(expression, line)
            case ["eval", *parts]:
                return self._function(parse(" ".join(parts), line), None, env)
            case ["read", *options]:
                return self._scope.read(options, env.get("IFS"), self._input(command), line)
            case ["cd", *options]:
                self._scope.change_folder(options[-1] if options else "", line)
            case _:
                return self._start(words, env, command)
        return True

    def _function(self, body: Node, arguments: list[str] | None, env: dict[str, str]) -> _Status:
        with self._scope.call(arguments, env), suppress(_ReturnError):
            return self._run(body)
        return None

    def _input(self, command: Simple) -> str | None:
        """The text of its here-document or here-string."""
        for word in command.redirections:
            if word.redirection == "<<<":
                with suppress(UnclosedError):
                    return self.expander.text(word.text, word.line)
        return None

    def _source(self, path: str, line: int) -> None:
        """Interpret a sourced file. It must exist, since it may set anything, such as the learning rate."""
        try:
            text = Path(self._scope.folder or "", path).read_text(errors="replace")
        except (OSError, ValueError):
            problem = f"the script reads {show(as_typed(path))}, which is not here"
            raise InputError(
                f"{problem}; start from the folder that the script needs", f"line {line}"
            ) from None
        before = len(self.commands)
        with within(source=path):
            self.interpret(text)
        self.commands[before:] = [command._replace(line=line) for command in self.commands[before:]]

    def _start(self, words: list[str], env: dict[str, str], command: Simple) -> _Status:
        to_stdout = not any(
            word.redirection in (">", ">>", ">&", "1>", "1>&") for word in command.redirections
        )
        text = (
            self._input(command)
            if words == ["cat"] and to_stdout
            else command_output(words, self._scope.folder)
        )
        if text is None and _ASCEND_PROBE.search(" ".join(words[:3])):
            return False
        if to_stdout:
            self._output.append(None if self._uncertainty else text)
        if text is not None:
            return True
        for at, (shell, option) in enumerate(pairwise(words[:-1])):
            if posixpath.basename(shell) in _SHELLS and re.fullmatch(r"-[a-z]*c", option):
                self._shell(words[:at], words[at + 2], words[at + 4 :], env, command.line)
                break
        else:
            self._record(words, env, command.line)
        return None

    def _shell(
        self, wrapper: list[str], text: str, arguments: list[str], env: dict[str, str], line: int
    ) -> None:
        """`bash -c`."""
        with self._subshell():
            self._scope.start_shell(arguments, env)
            self._wrapper = self._wrapper + wrapper
            self.interpret(text, line)

    def _record(self, words: list[str], env: dict[str, str], line: int) -> None:
        callers = self._callers[::-1]
        folder = "".join(self.expander.variables.get("PWD", []))
        self.commands.append(
            Command(words, self._scope.env() | env, line, self._uncertainty, callers, self._wrapper, folder)
        )


def is_activation(path: str) -> bool:
    """Whether a file that is sourced only sets up Python or the shell."""
    return bool(_ACTIVATION.search(as_typed(path)))
