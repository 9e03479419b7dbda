"""Combines a plan's overrides with those that the user adds."""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hetrl.backends.verl import keys
from hetrl.backends.verl.quoting import spelt
from hetrl.backends.verl.text.settings import Settings, match_override
from hetrl.backends.verl.text.values import Unresolved, read_value
from hetrl.errors import InputError
from hetrl.inputs.paths import find_path
from hetrl.spec.wording import show
from hetrl.verl.hook import MODULES_VARIABLE, VARIABLES_KEY
from hetrl.verl.placement import VARIABLE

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


def with_absolute_paths(overrides: Sequence[str], folders: Sequence[Path]) -> list[str]:
    """Make the paths that exist here absolute, since verl's actors have other working directories."""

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


def extended(planned: Sequence[str], extra: Sequence[str]) -> list[str]:
    """Append the user's overrides. Hydra takes a key's last value, but refuses to add a key twice."""
    theirs = list(map(_read, extra))
    for override in theirs:
        _check(override)
    added = {override["key"] for override in theirs if override["sign"] == "+"}
    overrides = [*(text for text in planned if _read(text)["key"] not in added), *extra]
    return [*overrides, *_console_logger(overrides)]


def change_warnings(planned: Sequence[str], extra: Sequence[str]) -> Iterator[str]:
    """A warning for each of `extra` that changes what was planned."""
    ours = [one for one in map(_read, planned) if one["key"] not in _UNPLANNED]
    for theirs in map(_read, extra):
        changed = (one for one in ours if _covers(theirs["key"], one["key"]))
        if first := next((one for one in changed if theirs["sign"] == "~" or _differ(one, theirs)), None):
            yield f"{theirs[0]} changes the plan's {first[0]}, so its predictions may not hold"


def with_supplied(planned: Sequence[str], extra: Sequence[str], supplied: Mapping[str, object]) -> list[str]:
    """As `extended`, with values that win over both. The user's still come last where they can."""
    named = Settings.of(extra).final_values
    overrides = {key: f"{key}={spelt(value)}" for key, value in supplied.items()}
    early = [override for key, override in overrides.items() if key not in named]
    return extended([*planned, *early], [*extra, *(overrides[key] for key in overrides if key in named)])


def resolved(settings: Mapping[str, object], key: str) -> str:
    """Resolve a value's interpolations as OmegaConf would: other keys, `oc.env` and `now`."""
    text, known = str(settings[key]), {**_NAMES, **settings}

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


def _read(text: str) -> re.Match[str]:
    if not (found := match_override(text)):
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
    """An override that keeps the console among verl's loggers, since phase times are read from it."""
    values = [found["value"] or "" for found in map(_read, overrides) if found["key"] == keys.LOGGER]
    loggers = re.findall(r"(?!null\b)\b\w+", values[-1]) if values else ["console"]
    return [] if "console" in loggers else [f"++{keys.LOGGER}=[{','.join(['console', *loggers])}]"]
