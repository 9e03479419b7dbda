"""A running script's variables: how its commands set them, and which of them a function or a program sees."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from hetrl.backends.verl.text.placeholders import is_known, unknown
from hetrl.backends.verl.text.shell.builtins import file_test
from hetrl.backends.verl.text.shell.expansion import Expander
from hetrl.backends.verl.text.shell.syntax import ASSIGNMENT, Array
from hetrl.backends.verl.text.shell.tokens import Token
from hetrl.backends.verl.text.shell.variables import Variables, named

_COUNTING = re.compile(r"\s*(\w+)\s*([-+*/]?)=(?!=)(.*)", re.S)


class Scope:
    def __init__(
        self,
        output_of: Callable[[str, int], str | None],
        preset: Mapping[str, str],
        environment: Mapping[str, str] | None,
        path: str,
    ) -> None:
        self.here = environment is not None
        self.expander = Expander(output_of, complete=self.here)
        self.inherited = {**preset, **(environment or {})}
        self.inherited |= {"PWD": str(Path.cwd())} if self.here else {}
        self.inherited |= dict.fromkeys(("0", "BASH_SOURCE"), path or unknown("the script's own path", "$0"))
        self.expander.variables |= {name: [value] for name, value in self.inherited.items()}
        self.arrays = {"@"}
        self.exports_all = False
        self._exported: set[str] = set()
        self._shadowed: Variables = {}  # what the local variables of this function hide

    @property
    def folder(self) -> str | None:
        folder = "".join(self.expander.variables.get("PWD", []))
        return folder if self.here and is_known(folder) else None

    def assign_arrays(self, arrays: list[Array]) -> None:
        for array in arrays:
            earlier = self.expander.variables.get(array.name, []) if array.appends else []
            values = [named(array.name, value) for value in self.expander.fields(array.words)]
            self.expander.variables[array.name] = earlier + values
            self.arrays.add(array.name)

    def assigned(self, word: Token) -> tuple[str, str]:
        found = ASSIGNMENT.fullmatch(word.text)
        assert found
        name, index, appends, typed = found.groups()
        if index:
            return name, named(name, unknown(f"the assignment at line {word.line}", f"${{{name}[@]}}"))
        earlier = self.expander.variables.get(name, [])[:1] if appends else []
        return name, "".join(earlier) + named(name, self.expander.text(typed, word.line))

    def declare(self, words: list[Token]) -> None:
        typed = [word.text for word in words]
        names = [text.partition("=")[0].removesuffix("+") for text in typed[1:]]
        if typed[:1] == ["local"]:
            self._shadowed = {name: self.expander.variables.get(name, []) for name in names} | self._shadowed
        for word in words:
            if ASSIGNMENT.fullmatch(word.text):
                name, value = self.assigned(word)
                self.expander.variables[name] = [value]
                self._exported |= {name} if self.exports_all else set()
        if typed[:1] == ["export"] or "-x" in typed:
            self._exported.update(names)

    def count(self, expression: str, line: int) -> bool | None:
        if found := _COUNTING.fullmatch(expression):
            name, sign, operand = found.groups()
            value = self.expander.number(f"{name}{sign}({operand})" if sign else operand, line)
            self.expander.variables[name] = [named(name, value)]
        else:
            value = self.expander.number(expression, line)
        return value != "0" if is_known(value) else None

    def read(self, options: list[str], separators: str | None, text: str | None, line: int) -> bool | None:
        """Run the `read` builtin, and return its status. `text` is its input, where that is known."""
        flags = "".join(option for option in options if option.startswith("-"))
        names = [option for option in options if option.isidentifier()]
        if text is None or not names:
            reason = f"what line {line} reads"
            self.expander.variables |= {name: [named(name, unknown(reason, f"${name}"))] for name in names}
            return None
        text = text if "d" in flags else text.partition("\n")[0]
        if separators != "":
            gap = f"[{re.escape(separators)}]" if separators and separators.strip() else r"\s+"
            fields = re.split(gap, text.strip()) if "a" in flags or names[1:] else [text.strip()]
        else:
            fields = [text]
        if "a" in flags:
            self.expander.variables[names[0]] = fields
            self.arrays.add(names[0])
        else:
            fields[len(names) - 1 :] = [(separators or " ")[0].join(fields[len(names) - 1 :])]
            self.expander.variables |= {name: fields[at : at + 1] for at, name in enumerate(names)}
        return "d" not in flags  # it meets the end before that delimiter

    def change_folder(self, path: str, line: int) -> None:
        if file_test("-d", path, self.folder):
            self.expander.variables["PWD"] = [posixpath.normpath(posixpath.join(self.folder or "", path))]
        elif self.here:
            self.expander.variables["PWD"] = [unknown(f"the folder that line {line} changes to", "$PWD")]

    def env(self) -> dict[str, str]:
        """What the script has exported, or has changed of what came exported."""
        variables = self.expander.variables
        changed = {name for name, old in self.inherited.items() if variables.get(name) != [old]} - {"PWD"}
        return {name: variables[name][0] for name in sorted(self._exported | changed) if variables.get(name)}

    @contextmanager
    def subshell(self) -> Iterator[None]:
        outer = dict(self.expander.variables), set(self._exported)
        yield
        self.expander.variables, self._exported = outer

    @contextmanager
    def call(self, arguments: list[str] | None, env: dict[str, str]) -> Iterator[None]:
        """Enter the scope of a function call, or with no `arguments`, of `eval`."""
        own = {name: [value] for name, value in env.items()} | ({} if arguments is None else {"@": arguments})
        outer = self._shadowed
        self._shadowed = {name: self.expander.variables.get(name, []) for name in own}
        self.expander.variables |= own
        self._exported.update(env)
        yield
        self.expander.variables |= self._shadowed
        self._shadowed = outer

    def start_shell(self, arguments: list[str], env: dict[str, str]) -> None:
        """Start a child shell, which sees only exported variables. Call this within `subshell`."""
        seen = self.inherited | self.env() | env
        seen |= {"PWD": self.expander.variables["PWD"][0]} if self.folder else {}
        self.expander.variables = {name: [value] for name, value in seen.items()} | {"@": arguments}
        self._exported.update(env)
