"""A script as a tree of commands, whose words are still as they were typed.

tree-sitter-bash 0.25 does not serve: it fails on `${X:-$(((a + b) * c))}`, and drops the blank argument
that a stray backslash gives, for which Hydra refuses a launch.
"""

import re
from dataclasses import dataclass

from hetrl.backends.verl.text.shell.tokens import Token, tokens
from hetrl.errors import InputError
from hetrl.spec.wording import show

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^]]*\])?(\+?)=(.*)", re.S | re.ASCII)
_ARM_ENDS = (";;", ";&", ";;&")
_ENDS = ("then", "elif", "else", "fi", "do", "done", "esac", "}", ")", *_ARM_ENDS)


@dataclass(frozen=True)
class Array:
    name: str
    appends: bool
    words: list[Token]


@dataclass(frozen=True)
class Simple:
    words: list[Token]
    arrays: list[Array]
    redirections: list[Token]
    line: int


@dataclass(frozen=True)
class If:
    """Also `&&`, `||` and `!`."""

    condition: "Node"
    then: "Node | bool"
    otherwise: "Node | bool"
    line: int


@dataclass(frozen=True)
class Case:
    word: Token
    arms: list[tuple[list[Token], "Node"]]


@dataclass(frozen=True)
class For:
    name: str
    words: list[Token]
    body: "Node"
    line: int


@dataclass(frozen=True)
class While:
    condition: "Node | None"  # None for `for ((...))`, whose turns are not counted
    body: "Node"
    line: int


@dataclass(frozen=True)
class Function:
    name: str
    body: "Node"


@dataclass(frozen=True)
class Subshell:
    body: "Node"


Node = Simple | If | Case | For | While | Function | Subshell | list["Node"]


def parse(script: str, line: int = 1) -> Node:
    return _Parser(tokens(script, line), line).script()


class _Parser:
    def __init__(self, ahead: list[Token], line: int) -> None:
        self._ahead = [Token("", ahead[-1].line if ahead else line, operator=True), *reversed(ahead)]

    @property
    def _next(self) -> Token:
        return self._ahead[-1]

    def script(self) -> Node:
        commands = self._block()
        if self._next.text:
            raise self._unexpected("a command")
        return commands

    def _take(self, *texts: str) -> str | None:
        return self._ahead.pop().text if self._next.text in texts and not self._next.redirection else None

    def _skip(self, *texts: str) -> None:
        while self._take(*texts):
            pass

    def _expect(self, text: str) -> None:
        if not self._take(text):
            raise self._unexpected(f"`{text}`")

    def _unexpected(self, wanted: str) -> InputError:
        found = show(self._next.text) if self._next.text else "the end"
        return InputError(
            f"expected {wanted}, not {found}; is this a bash script?", f"line {self._next.line}"
        )

    def _word(self) -> Token:
        if self._next.operator:
            raise self._unexpected("a word")
        return self._ahead.pop()

    def _words(self, *between: str) -> list[Token]:
        words = []
        self._skip(*between)
        while not self._next.operator:
            words.append(self._word())
            self._skip(*between)
        return words

    def _block(self, end: str = "") -> Node:
        commands: list[Node] = []
        self._skip("\n", ";", "&")
        while self._next.text and self._next.text not in _ENDS:
            commands.append(self._chain())
            self._skip("\n", ";", "&")
        if end:
            self._expect(end)
        return commands

    def _chain(self) -> Node:
        line, left = self._next.line, self._pipeline()
        while operator := self._take("&&", "||"):
            self._skip("\n")
            right = self._pipeline()
            left = If(left, right, False, line) if operator == "&&" else If(left, True, right, line)
        return left

    def _pipeline(self) -> Node:
        line = self._next.line
        if self._take("!"):
            return If(self._pipeline(), False, True, line)
        commands = [self._redirected()]
        while self._take("|", "|&"):
            self._skip("\n")
            commands.append(self._redirected())
        return commands

    def _redirected(self) -> Node:
        command = self._command()
        while self._next.redirection:  # of a compound command
            self._ahead.pop()
        return command

    def _command(self) -> Node:
        line = self._next.line
        match self._take("if", "case", "for", "while", "until", "function", "{", "(", "[["):
            case "if":
                return self._if(line)
            case "case":
                return self._case()
            case "for":
                return self._for()
            case "while":
                return While(self._block("do"), self._block("done"), line)
            case "until":
                return While(If(self._block("do"), False, True, line), self._block("done"), line)
            case "function":
                return self._function(self._word().text)
            case "{":
                return self._block("}")
            case "(":
                return Subshell(self._block(")"))
            case "[[":
                return self._test(line)
        return self._simple(line)

    def _if(self, line: int) -> Node:
        condition, then = self._block("then"), self._block()
        if self._take("elif"):
            return If(condition, then, self._if(self._next.line), line)
        self._take("else")
        return If(condition, then, self._block("fi"), line)

    def _case(self) -> Node:
        word, arms = self._word(), []
        self._skip("\n")
        self._expect("in")
        self._skip("\n")
        while not self._take("esac"):
            patterns = self._words("(", "|")
            self._expect(")")
            arms.append((patterns, self._block()))
            self._skip("\n", *_ARM_ENDS)
        return Case(word, arms)

    def _for(self) -> Node:
        name = self._word()
        words = self._words() if self._take("in") else [Token('"$@"', name.line)]
        self._skip("\n", ";")
        self._expect("do")
        if name.text.startswith("(("):
            return While(None, self._block("done"), name.line)
        return For(name.text, words, self._block("done"), name.line)

    def _function(self, name: str) -> Node:
        if self._take("("):
            self._expect(")")
        self._skip("\n")
        return Function(name, self._command())

    def _test(self, line: int) -> Node:
        words = [Token("[[", line)]
        while words[-1].text != "]]":
            if not self._next.text:
                raise self._unexpected("`]]`")
            words.append(self._ahead.pop())
            self._skip("\n")
        return Simple(words, [], [], line)

    def _simple(self, line: int) -> Node:
        words, arrays = self._words(), []
        if not words and self._next.text not in ("\n", ";", ""):
            raise self._unexpected("a command")
        while self._next.text == "(" and words:
            named = ASSIGNMENT.fullmatch(words[-1].text)
            if not named or named[4]:
                return self._function(words[0].text)
            self._expect("(")
            arrays.append(Array(named[1], bool(named[3]), self._words("\n")))
            self._expect(")")
            words[-1:] = self._words()
        redirections = [word for word in words if word.redirection]
        return Simple([word for word in words if not word.redirection], arrays, redirections, line)
