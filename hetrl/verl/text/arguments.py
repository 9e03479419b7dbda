"""The arguments that verl would get, from a list of overrides or from a script."""

import ast
import json
import re
import shlex
import warnings
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from hetrl.errors import InputError
from hetrl.spec.wording import show
from hetrl.verl.text.notes import Notes
from hetrl.verl.text.shell.script import Command, Script
from hetrl.verl.text.shell.syntax import ASSIGNMENT
from hetrl.verl.text.shell.variables import doubted
from hetrl.verl.text.unknown import readable
from hetrl.verl.text.values import split_outside

OVERRIDE = re.compile(r"(\+{0,2}|~)([A-Za-z_][\w./@-]*)(?:=(.*))?", re.S | re.ASCII)
_START = re.compile(r"""['"]?(?:[+~]*(?:\w+(?:\.[\w@-]+)+|model_engine)=|--config-|~\w+\.)""", re.ASCII)
_ENTRY = re.compile(r"[\w./-]*\b(?:main_ppo\w*|main_dapo|fully_async_main)(?:\.py)?")
_PYTHON_LIST = re.compile(r"(?:\A\s*|overrides: *)(\[\s*'.*?['\"],?\s*\])\s*$", re.S | re.M)
_SBATCH = {
    r"(?:--nodes|-N)": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    r"(?:--gpus-per-node|--gres[= ]gpu:)": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
}
_WANTED = "give verl's overrides, such as trainer.nnodes=1, or the script that passes them"


class Arguments(NamedTuple):
    words: list[str]
    env: dict[str, str]
    entry: str = ""  # the module or file that is started


def read_arguments(text: str, notes: Notes) -> Arguments:
    if re.match(r'\s*(\{\s*["}]|\[\s*["\]\d{[])', text):
        return _from_json(text)
    if found := _PYTHON_LIST.search(text):  # as Hydra prints them when a job fails
        with suppress(SyntaxError, ValueError, TypeError), warnings.catch_warnings(action="ignore"):
            return _from_data(ast.literal_eval(found[1]))
    text = re.sub(r"(?m)^```.*$|(?<=\\)[ \t]+$", "", text)
    lines = [re.sub(r"^\s*(?:- +)?|\\$", "", line) for line in text.split("\n")]
    first = next((line for line in lines if line and line[0] != "#"), "")
    return _from_list(lines) if _START.match(first) else _from_script(text, notes)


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
    return _after_entry(words, {name: str(value) for name, value in env.items()})


def _from_list(lines: list[str]) -> Arguments:
    """Quotes around a value are Hydra's, and those around a whole override a shell's."""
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


def _from_script(text: str, notes: Notes) -> Arguments:
    script = Script(_slurm_variables(text))
    script.follow(re.sub(r"(?m)^\$ ", "", text))
    loose = [command for command in script.commands if _START.match(command.words[0])]
    launches = [command for command in script.commands if _is_launch(command) and command not in loose]
    if not launches and not loose:
        raise InputError(f"has no command that starts verl; {_WANTED}")
    _note_script(script, notes)
    if not launches:
        return Arguments([word for command in loose for word in command.words], loose[0].env)
    if loose:
        notes.warnings.append(
            f"The overrides from line {loose[0].line} never reach verl, as its command ends before them; "
            "look for a missing \\ or a comment above that line."
        )
    return _after_entry(_chosen(launches, notes), launches[0].env)


def _slurm_variables(text: str) -> dict[str, str]:
    variables: dict[str, str] = {}
    for option, names in _SBATCH.items():
        if found := re.search(rf"(?m)^#SBATCH.*\s{option}[= ]*(?:[A-Za-z][\w-]*:)?(\d+)(?!\S)", text):
            variables |= dict.fromkeys(names, found[1])
    return variables


def _is_launch(command: Command) -> bool:
    overrides = any(word.lstrip("+").startswith("actor_rollout_ref.") for word in command.words)
    return overrides or any(_ENTRY.fullmatch(b) for a, b in pairwise(command.words) if a == "-m")


def _note_script(script: Script, notes: Notes) -> None:
    if names := list(script.expander.defaulted):
        some = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        notes.assumptions.append(
            f"The script gets no arguments or variables, so its defaults hold for {some}."
        )
    for words, _, line, _ in script.commands:
        if words[0] in ("source", ".") and words[1:] and not re.search("activate|conda|bashrc", words[1]):
            notes.assumptions.append(
                f"The file {show(readable(words[1]))}, which line {line} reads, sets no sizes."
            )


def _chosen(launches: list[Command], notes: Notes) -> list[str]:
    first, *others = launches
    if first.doubt and (rivals := [other.words for other in others if other.doubt]):
        return doubted([first.words, *rivals], first.doubt)
    if others:
        notes.warnings.append(
            f"verl is started {len(launches)} times; this is the first, at line {first.line}"
        )
    return first.words


def _after_entry(words: list[str], env: dict[str, str]) -> Arguments:
    """Leaves out the wrappers, and keeps the variables that they set."""
    start = next((at for at, word in enumerate(words) if _START.match(word)), len(words))
    entries = [at for at in range(start) if words[at].endswith(".py") or words[at - 1 : at] == ["-m"]]
    if not entries:
        return Arguments(words, env)
    at = entries[-1]
    settings = filter(None, map(ASSIGNMENT.fullmatch, words[:at]))
    return Arguments(words[at + 1 :], env | {found[1]: found[4] for found in settings}, words[at])
