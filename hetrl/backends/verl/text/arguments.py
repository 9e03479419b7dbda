"""The arguments that verl would get, from a list of overrides or from a script."""

import ast
import json
import re
import shlex
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile, zip_longest
from typing import NamedTuple

from hetrl.backends.verl.text.notes import Notes
from hetrl.backends.verl.text.placeholders import as_typed, readable
from hetrl.backends.verl.text.shell.script import Command, Script, is_activation
from hetrl.backends.verl.text.shell.slurm import slurm_variables
from hetrl.backends.verl.text.shell.syntax import ASSIGNMENT
from hetrl.backends.verl.text.shell.variables import mark_uncertain
from hetrl.backends.verl.text.values import split_outside
from hetrl.errors import InputError
from hetrl.spec.wording import show

OVERRIDE = re.compile(
    r"(?P<sign>\+{0,2}|~)(?P<key>[A-Za-z_][\w./@-]*)\s*(?:=(?P<value>.*))?", re.S | re.ASCII
)
_START = re.compile(r"""['"]?(?:[+~]*(?:\w+(?:\.[\w@-]+)+|model_engine)=|--config-|~\w+\.)""", re.ASCII)
_ENTRY = re.compile(r"[\w./-]*\b(?:main_ppo\w*|main_dapo|fully_async_main)(?:\.py)?")
_PYTHON_LIST = re.compile(r"(?:\A\s*|overrides: *)(\[\s*'.*?['\"],?\s*\])\s*$", re.S | re.M)
_PYTHON = re.compile(r"(?:.*/)?(?:python[\d.]*|torchrun)")
_HARMLESS = re.compile(
    "echo|printf|set|shopt|mkdir|tee|sleep|wait|date|pwd|ls|env|printenv|which|command|hostname|nvidia-smi"
)
_WANTED = "give verl's overrides, such as trainer.nnodes=1, or the script that passes them"


class Arguments(NamedTuple):
    words: list[str]
    env: dict[str, str]
    entry: str = ""  # the module or file that is started
    script: bool = False  # whether the text is a shell script with a command that starts verl
    wrapper: list[str] = []  # noqa: RUF012 (the words before the Python, such as `ray job submit --`)
    skipped: list[int] = []  # noqa: RUF012 (the lines of the script's other commands that may matter)
    folder: str = ""  # that verl starts in, where the script is followed here
    cut: str = ""  # why the command ends before its overrides do, if it does


def read_arguments(
    text: str, notes: Notes, environment: Mapping[str, str] | None = None, *, path: str = ""
) -> Arguments:
    """Extract verl's arguments. With an `environment`, a script is read as if started here, as `path`."""
    if re.match(r'\s*(\{\s*["}]|\[\s*["\]\d{[])', text):
        return _from_json(text)
    if found := _PYTHON_LIST.search(text):  # as Hydra prints them when a job fails
        with suppress(SyntaxError, ValueError, TypeError), warnings.catch_warnings(action="ignore"):
            return _from_data(ast.literal_eval(found[1]))
    listed = re.sub(r"(?m)^```.*$", "", text)
    lines = [re.sub(r"^\s*(?:- +)?|\\[ \t]*$", "", line) for line in listed.split("\n")]
    first = next((line for line in lines if line and line[0] != "#"), "")
    return _from_list(lines) if _START.match(first) else _from_script(text, notes, environment, path)


def _from_json(text: str) -> Arguments:
    try:
        return _from_data(json.loads(text))
    except json.JSONDecodeError as error:
        raise InputError(f"is not valid JSON ({error.msg})", f"line {error.lineno}") from None
    except InputError:
        raise
    except ValueError:
        raise InputError(f"has a number that is too long; {_WANTED}") from None


def _from_data(data: object) -> Arguments:
    words, env = (data.get("overrides"), data.get("env") or {}) if isinstance(data, dict) else (data, {})
    if not isinstance(words, list) or not isinstance(env, dict) or not all(isinstance(w, str) for w in words):
        raise InputError('expected a list of overrides, or {"overrides": [...], "env": {...}}')
    if any("\0" in word for word in words):
        raise InputError("an override has a NUL character; remove it")
    return after_entry(words, {name: str(value) for name, value in env.items()})


def _from_list(lines: list[str]) -> Arguments:
    """Parse a list of overrides. Quotes around a value are Hydra's; around a whole override, a shell's."""
    words: list[str] = []
    for number, line in enumerate(lines, 1):
        for typed in filter(None, split_outside(line, re.compile(r"\s"))):
            if typed.startswith(("#", "|", ">", "2>", "&")):
                break
            word = _unwrapped(typed.removesuffix(","))
            option = word.startswith("--") or (words and words[-1] in ("--config-name", "--config-path"))
            if not (option or word == "$@" or (OVERRIDE.fullmatch(word) and ("=" in word or word[0] == "~"))):
                raise InputError(f"{show(word)} is not an override; write key=value", f"line {number}")
            words += [] if word == "$@" else [word]
    return Arguments(words, {})


def _unwrapped(word: str) -> str:
    with suppress(ValueError):
        return " ".join(shlex.split(word)) if word.startswith(("'", '"')) else word
    return word


def _from_script(text: str, notes: Notes, environment: Mapping[str, str] | None, path: str) -> Arguments:
    script = interpret_script(text, environment, path)
    commands, launches = script.commands, launches_of(script)
    orphaned = [command for command in commands if _is_orphaned(command)]
    if not launches and not orphaned:
        raise InputError(f"has no command that starts verl; {_WANTED}")
    if environment is None:
        _note_script(script, notes)
    if not launches:
        return Arguments([word for command in orphaned for word in command.words], orphaned[0].env)
    first, alternatives = launches[0], launches[: count_chosen(launches)]
    exits = [
        each.line
        for each in commands[: commands.index(first)]
        if each.words[0] == "exit" and not each.captured
    ]
    if exits and environment is not None:
        remedy = "mend what it checks, or run the script that `hetrl export` prints"
        raise InputError(
            f"started here with no arguments, the script exits before verl; {remedy}", f"line {exits[0]}"
        )
    if len(alternatives) == 1 < len(launches):
        notes.warnings.append(
            f"verl is started {len(launches)} times; this is the first, at line {first.line}"
        )
    if cut := _cut(text, first, commands[commands.index(first) + 1 :]):
        if any(map(str.isspace, first.words)):
            notes.refused.append(cut)
        else:
            notes.warnings.append(f"{cut[0].upper()}{cut[1:]}.")
    words = mark_uncertain([alternative.words for alternative in alternatives], first.uncertainty)
    skipped = {command.line for command in commands if command not in alternatives and _matters(command)}
    arguments = after_entry(first.wrapper + words, first.env)
    return arguments._replace(script=True, skipped=sorted(skipped), folder=first.folder, cut=cut)


def interpret_script(text: str, environment: Mapping[str, str] | None = None, path: str = "") -> Script:
    script = Script(slurm_variables(text), environment, path)
    # Markdown's fences and prompts become blanks, so that every word stays where it was typed.
    script.interpret(re.sub(r"(?m)^```.*$|^\$ ", lambda found: " " * len(found[0]), text))
    return script


def launches_of(script: Script) -> list[Command]:
    """The commands that start verl, in order."""
    launches = []
    for command, after in zip_longest(script.commands, script.commands[1:]):
        cut_off = (
            after.words if after and _is_orphaned(after) and after_entry(command.words, {}).entry else []
        )
        if not _is_orphaned(command) and _is_launch(command.words + cut_off):
            launches.append(command)
    return launches


def count_chosen(launches: Sequence[Command]) -> int:
    """How many launches could run first, since they are in branches that only a run would decide."""
    return len(list(takewhile(lambda launch: launch.uncertainty, launches))) or 1


def _is_orphaned(command: Command) -> bool:
    """Whether a command is really overrides that a missing backslash cut off from their launch."""
    return bool(_START.match(command.words[0]))


def _matters(command: Command) -> bool:
    harmless = _HARMLESS.fullmatch(command.words[0]) and (command.words[0] != "env" or not command.words[1:])
    return not (harmless or command.captured or _is_orphaned(command))


def _cut(text: str, launch: Command, later: list[Command]) -> str:
    """Names the line that ends the launch's command too soon, and says why it does."""
    lines = ["", *text.split("\n")]
    blank = "a blank argument, which Hydra refuses"
    own = takewhile(lambda command: _is_orphaned(command) or not _is_launch(command.words), later)
    orphaned = next(filter(_is_orphaned, own), None)
    if not orphaned:
        strays = [word.line for word in launch.callers[0] if re.fullmatch(r"\\[ \t]", word.text)]
        return (
            f"line {strays[0]}: the blank after its backslash gives verl {blank}; remove both"
            if strays
            else ""
        )
    start = min(orphaned.line, len(lines) - 1)
    if orphaned.callers[1:]:  # the lines of a quoted script are joined before they are counted
        key = orphaned.words[0].partition("=")[0]
        start = next((at for at in range(start, len(lines)) if key in lines[at]), start)
    end = next((at for at in range(start - 1, 0, -1) if lines[at].strip()[:1] not in ("", "#")), start)
    has_comment = re.search(r"\s#[^'\"]*$|\\\s+#", lines[end])
    end += lines[end].endswith("\\") and not has_comment and end < start
    if has_comment or lines[end].lstrip().startswith("#"):
        cause, remedy = "its comment ends", "move the comment above the command"
    elif re.search(r"\\\s+$", lines[end]):
        cause, remedy = "the blanks after its backslash end", "remove them"
    elif lines[end].strip():
        cause, remedy = "it has no backslash, which ends", "add one"
    else:
        cause, remedy = "it is blank, which ends", "remove it"
    effect = f"the overrides from line {start} never reach verl"
    effect += f", and it gets {blank}" if launch.words[-1].isspace() else ""
    return f"line {end}: {cause} the command, so {effect}; {remedy}"


def _is_launch(words: list[str]) -> bool:
    overrides = any(word.lstrip("+").startswith("actor_rollout_ref.") for word in words)
    return overrides or any(_ENTRY.fullmatch(b) for a, b in pairwise(words) if a == "-m")


def _note_script(script: Script, notes: Notes) -> None:
    if names := list(script.expander.defaulted):
        some = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        notes.assumptions.append(
            f"The script gets no arguments or variables, so its defaults hold for {some}."
        )
    for words, _, line, *_ in script.commands:
        if words[0] in ("source", ".") and words[1:] and not is_activation(words[1]):
            notes.assumptions.append(
                f"The file {show(readable(words[1]))}, which line {line} reads, sets no sizes."
            )


def after_entry(words: list[str], env: dict[str, str]) -> Arguments:
    """Split a command at verl's entry point into wrapper, variables and arguments."""
    start = next((at for at, word in enumerate(words) if _START.match(word)), len(words))
    entries = [at for at in range(start) if words[at].endswith(".py") or words[at - 1 : at] == ["-m"]]
    if not entries:
        return Arguments(words, env)
    at = entries[-1]
    settings = filter(None, map(ASSIGNMENT.fullmatch, words[:at]))
    env = env | {found[1]: found[4] for found in settings}
    pythons = [index for index in range(at) if _PYTHON.fullmatch(as_typed(words[index]))]
    programs = [index for index in range(at) if not words[index].startswith("-")]
    return Arguments(words[at + 1 :], env, words[at], wrapper=words[: (pythons or programs or [0])[-1]])
