"""An export's overrides, with those that the user adds."""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hetrl.backends.verl import keys
from hetrl.backends.verl.quoting import spelt
from hetrl.backends.verl.text.settings import Typed
from hetrl.backends.verl.text.spellings import respelt
from hetrl.backends.verl.text.values import Alias, Unknown, read_value
from hetrl.errors import InputError
from hetrl.inputs.paths import find_path
from hetrl.spec.wording import show
from hetrl.verl.hook import MODULES_VARIABLE, VARIABLES_KEY
from hetrl.verl.placement import VARIABLE

Settings = dict[str, object]  # by key, as JSON could hold them

_OVERRIDE = re.compile(r"\s*(?P<sign>~|\+{0,2})\s*(?P<key>[\w$][\w$./@-]*)\s*(?:=(?P<value>.*))?", re.DOTALL)
_UNPLANNED = (  # no prediction depends on them
    *(keys.LOGGER, keys.VALIDATE_FIRST, keys.SAVE_FOLDER, keys.SAVE_CONTENTS, keys.RESUME),
    *keys.KEPT_CHECKPOINTS,
    *(key for group in keys.TRAINING.values() for key in group),
)
_INTERPOLATION = re.compile(r"\$\{(?:(?P<resolver>[\w.]+):)?(?P<argument>[^${}]*)\}")
_NAMES = {"trainer.project_name": "verl_examples", "trainer.experiment_name": "gsm8k"}  # verl's defaults
_PATHS = ("_files", "path", "_dir")  # how the keys of files and folders end
_MOST_NESTED = 100
_PINNING = "would undo the pinning"
_KEPT = {
    f"{VARIABLES_KEY}.{VARIABLE}": f"{_PINNING}; set each variable by itself, as in +{VARIABLES_KEY}.NAME=1",
    f"{VARIABLES_KEY}.{MODULES_VARIABLE}": f"{_PINNING}; name your modules in the shell's {MODULES_VARIABLE}",
    "ray_kwargs.ray_init.address": "would leave the cluster that is checked; use --ray",
}


class Unresolved(str):
    """Text in which `${...}` has yet to be filled in."""

    __slots__ = ()


def key_of(word: str) -> str:
    """Empty for a word that is no override, such as one of Hydra's options."""
    found = _OVERRIDE.fullmatch(word)
    return found["key"] if found and (found["value"] is not None or found["sign"] == "~") else ""


def anchored(overrides: Sequence[str], folders: Sequence[Path]) -> list[str]:
    """With the whole path of each file that is found here, since verl's actors work in other folders."""

    def whole(value: object) -> object:
        if isinstance(value, list):
            return list(map(whole, value))
        is_relative = isinstance(value, str) and value and not value.startswith(("/", "~"))
        return str(path) if is_relative and os.path.lexists(path := find_path(str(value), folders)) else value

    def moved(found: re.Match[str]) -> str:
        if not found["key"].endswith(_PATHS) or "${" in (text := found["value"] or ""):
            return found[0]
        value = read_value(text)
        return found[0] if whole(value) == value else f"{found['sign']}{found['key']}={spelt(whole(value))}"

    return [moved(_read(text)) for text in overrides]


def extended(planned: Sequence[str], further: Sequence[str]) -> list[str]:
    """Hydra takes a key's last value, but refuses to add a key twice."""
    theirs = list(map(_read, further))
    for override in theirs:
        _check(override)
    added = {override["key"] for override in theirs if override["sign"] == "+"}
    overrides = [*(text for text in planned if _read(text)["key"] not in added), *further]
    return [*overrides, *_console_logger(overrides)]


def departures(planned: Sequence[str], further: Sequence[str]) -> Iterator[str]:
    """A warning for each of `further` that changes what was planned."""
    ours = [one for one in map(_read, planned) if one["key"] not in _UNPLANNED]
    for theirs in map(_read, further):
        changed = (one for one in ours if _covers(theirs["key"], one["key"]))
        if first := next((one for one in changed if theirs["sign"] == "~" or _differ(one, theirs)), None):
            yield f"{theirs[0]} changes the plan's {first[0]}, so its predictions may not hold"


def with_supplied(
    planned: Sequence[str], further: Sequence[str], supplied: Mapping[str, object]
) -> list[str]:
    """As `extended`, with values that win over both. The user's still come last where they can."""
    named, overrides = (
        read_settings(further),
        {key: f"{key}={spelt(value)}" for key, value in supplied.items()},
    )
    early = [override for key, override in overrides.items() if key not in named]
    return extended([*planned, *early], [*further, *(overrides[key] for key in overrides if key in named)])


def read_settings(overrides: Sequence[str]) -> Settings:
    """Each key's last value. One that verl has yet to fill in is `Unresolved`."""
    settings: Settings = {}
    for found in filter(None, map(_OVERRIDE.fullmatch, overrides)):
        for key, value in Typed(found["sign"], found["key"], read_value(found["value"] or "")).leaves:
            if found["sign"] == "~":
                settings.pop(key, None)
            else:
                settings[respelt(key) or key] = _plain(value)
    return settings


def resolved(settings: Settings, key: str) -> str:
    """Its text as OmegaConf would fill it in: with other keys, variables and the time."""
    text, known = str(settings[key]), _NAMES | settings

    def filled(found: re.Match[str]) -> str:
        resolver, argument = found["resolver"], found["argument"].strip()
        name, has_default, default = (part.strip(" '\"") for part in argument.partition(","))
        if resolver == "now":
            return time.strftime(argument)
        if resolver == "oc.env" and (name in os.environ or has_default):
            return os.environ.get(name, default)
        if not resolver and argument in known:
            return str(known[argument])
        raise InputError(f"HetRL cannot tell what {show(found[0])} is; write its value", key)

    for _ in range(_MOST_NESTED if isinstance(settings[key], Unresolved) else 0):
        text = _INTERPOLATION.sub(filled, text)
    return text


def _plain(value: object) -> object:
    if isinstance(value, Alias | Unknown):
        return Unresolved(f"${{{value.key}}}" if isinstance(value, Alias) else value.text)
    return list(map(_plain, value)) if isinstance(value, list) else value


def _read(text: str) -> re.Match[str]:
    found = _OVERRIDE.fullmatch(text)
    if not found or (found["value"] is None and found["sign"] != "~"):
        raise InputError(f"expected an override for verl, as in trainer.test_freq=10; not {show(text)}")
    return found


def _check(override: re.Match[str]) -> None:
    for key, problem in _KEPT.items():
        if _covers(override["key"], key):
            raise InputError(problem, override["key"])


def _covers(section: str, key: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def _differ(one: re.Match[str], other: re.Match[str]) -> bool:
    return one["key"] != other["key"] or one["value"].strip("'\" ") != other["value"].strip("'\" ")


def _console_logger(overrides: Sequence[str]) -> list[str]:
    """The measured phases come from it. verl's default has it."""
    values = [found["value"] or "" for found in map(_read, overrides) if found["key"] == keys.LOGGER]
    loggers = re.findall(r"(?!null\b)\b\w+", values[-1]) if values else ["console"]
    return [] if "console" in loggers else [f"++{keys.LOGGER}=[{','.join(['console', *loggers])}]"]
