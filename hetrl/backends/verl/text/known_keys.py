"""Which overrides Hydra takes, by the keys of verl 0.9.1's configs."""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from hetrl.backends.verl import keys
from hetrl.backends.verl.text.renamed_keys import closest_key, current_key
from hetrl.backends.verl.text.settings import Override, Settings
from hetrl.verl import VERSION

_DATA = Path(__file__).with_name("config_keys.json")
_ENGINES = ("dp", "megatron")


@cache
def config_keys(megatron: bool, trainer: str) -> Mapping[str, bool]:
    """Each key and section, and whether it has a value. Hydra loads the keys of one engine only."""
    parts = json.loads(_DATA.read_bytes())
    sections = (parts.get(part, {}).items() for part in ("common", _ENGINES[megatron], trainer))
    return {
        f"{section}.{name.removesuffix('?')}".lstrip("."): not name.endswith("?")
        for part in sections
        for section, names in part
        for name in names.split()
    }


@cache
def _fields(megatron: bool) -> Mapping[str, list[str]]:
    """The fields of the sections that verl turns into dataclasses, which accept no other key."""
    sections = json.loads(_DATA.read_bytes())[f"{_ENGINES[megatron]} fields"]
    return {section: names.split() for section, names in sections.items()}


def check_keys(settings: Settings, megatron: bool, trainer: str) -> None:
    """Check the overrides in order, since one may add a key that a later one sets."""
    if settings.unread_config or settings.text("model_engine", "dp") not in _ENGINES:
        return
    known, notes = dict(config_keys(megatron, trainer)), settings.notes
    for typed in filter(_sets_a_key, settings.typed):
        if problem := _refusal(typed, known, config_keys(not megatron, trainer), megatron):
            notes.refused.append(problem)
        elif typed.sign == "~":
            del known[typed.key]
        else:
            notes.warnings += _ignored_key_warnings(typed.key, megatron, trainer)
            for key, value in typed.leaves:
                known |= dict.fromkeys(_sections(key), True) | {key: value is not None}


def _sets_a_key(typed: Override) -> bool:
    """Whether an override sets a key, rather than choosing a config group or configuring Hydra."""
    return not ({"@", "/"} & set(typed.key) or typed.key == "model_engine" or typed.key.startswith("hydra."))


def _refusal(
    typed: Override, known: Mapping[str, bool], other: Mapping[str, bool], megatron: bool
) -> str | None:
    """Why Hydra or verl would refuse an override, or None. `other` are the other engine's keys."""
    sign, key, value = typed
    if sign == "~":
        return None if known.get(key) else f"{key} has no value for ~ to delete; remove that override"
    if sign == "+" and known.get(key) and not isinstance(value, dict | list):
        return f"{key} has a value already, so Hydra refuses to add it; write it with no +, or with ++"
    lacks = f"verl {VERSION} has no key"
    if any(name in other and name not in known for name in (*_sections(key), *[key] * (not sign))):
        if megatron:
            return f"{lacks} {key} under Megatron; remove FSDP's keys"
        return f"{lacks} {key} without model_engine=megatron; add that, or remove Megatron's keys"
    section, _, name = key.rpartition(".")
    if sign and key not in known and name not in _fields(megatron).get(section, [name]):
        meant = closest_key(key, known)
        remedy = f"did you mean {meant}?" if meant else "remove it"
        return f"{lacks} {key}, and that section takes no other; {remedy}"
    absent = next((name for name in (key, *dict(typed.leaves)) if name not in known), None)
    if sign or not absent or known.get(key) is False:  # a key with no value takes any table
        return None
    if (new := current_key(absent)) != absent:
        return f"{lacks} {absent}; {_rename_hint(new)}"
    if meant := closest_key(absent, known):
        return f"{lacks} {absent}; did you mean {meant}?"
    return f"{lacks} {absent}; remove it, or if your own code reads it, put a + before it"


@cache
def _ignored_key_warnings(key: str, megatron: bool, trainer: str) -> tuple[str, ...]:
    """A warning for a key that Hydra takes and verl does not read."""
    known = config_keys(megatron, trainer)
    if (new := current_key(key)) != key and trainer != "fully_async":  # the one trainer that still moves them
        return (f"verl {VERSION} ignores {key}; {_rename_hint(new)}",)
    if key not in known and key != keys.CRITIC_TOKENS and (meant := closest_key(key, known)):
        return (f"verl has no key {key}, so it sets nothing; did you mean {meant}?",)
    return ()


def _rename_hint(new: str | None) -> str:
    return f"write it as {new}" if new else "remove it"


def _sections(key: str) -> Iterator[str]:
    while key := key.rpartition(".")[0]:
        yield key
