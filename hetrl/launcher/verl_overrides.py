"""An export's overrides, with those that the user adds."""

import re
from collections.abc import Iterator, Sequence

from hetrl.errors import InputError
from hetrl.spec.wording import show
from hetrl.verl import keys
from hetrl.verl.hook import MODULES_VARIABLE, VARIABLES_KEY
from hetrl.verl.placement import VARIABLE

_OVERRIDE = re.compile(r"\s*(?P<sign>~|\+{0,2})\s*(?P<key>[\w$][\w$./@-]*)\s*(?:=(?P<value>.*))?", re.DOTALL)
_UNPLANNED = (keys.LOGGER, keys.VALIDATE_FIRST, keys.EPOCHS)  # no prediction depends on them
_PINNING = "would undo the pinning"
_KEPT = {
    f"{VARIABLES_KEY}.{VARIABLE}": f"{_PINNING}; set each variable by itself, as in +{VARIABLES_KEY}.NAME=1",
    f"{VARIABLES_KEY}.{MODULES_VARIABLE}": f"{_PINNING}; name your modules in the shell's {MODULES_VARIABLE}",
    "ray_kwargs.ray_init.address": "would leave the cluster that is checked; use --ray",
}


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
