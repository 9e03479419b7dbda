"""A launch's overrides by key, read with a type and a default."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from hetrl.backends.verl.text.arguments import OVERRIDE, Arguments
from hetrl.backends.verl.text.notes import Notes
from hetrl.backends.verl.text.spellings import respelt
from hetrl.backends.verl.text.unknown import is_known, readable, reason_of
from hetrl.backends.verl.text.values import Alias, Unknown, read_value, stray_character
from hetrl.errors import InputError
from hetrl.spec.fields import read_flag, read_number, read_whole
from hetrl.spec.limits import MAX_GPUS, MAX_TOKENS
from hetrl.spec.wording import show, within

_OPTIONS = {"--config-name": "name", "-cn": "name", "--config-path": "path", "-cp": "path"}
_OPTIONS |= {"--config-dir": "path", "-cd": "path"}
_OWN_CONFIGS = re.compile(r"(one_step_off_|fully_async_)?ppo(_megatron)?_trainer(\.yaml)?")
_OWN_ENTRIES = re.compile(r"\bverl[./](trainer|experimental[./]\w+)[./](main_ppo|fully_async_main)(\.py)?\Z")


class Typed(NamedTuple):
    """One override, with its key as it is spelt."""

    sign: str
    key: str
    value: object

    @property
    def leaves(self) -> Iterator[tuple[str, object]]:
        if not isinstance(self.value, dict):
            yield self.key, self.value
            return
        for name, entry in self.value.items():
            yield from Typed(self.sign, f"{self.key}.{name}", entry).leaves


class Settings:
    """A value that cannot be known is an error only once it is asked for."""

    def __init__(self, arguments: Arguments, notes: Notes) -> None:
        self.notes = notes
        self.entry = readable(arguments.entry)
        self.env = arguments.env
        self.typed: list[Typed] = []
        self.given: dict[str, object] = {}  # by the key's spelling now
        self.defaulted: set[str] = set()  # the keys that were asked for, and are not given
        self.options: dict[str, str] = {}  # the name and path of Hydra's config
        words = iter(filter(str.strip, arguments.words))
        for word in words:
            option, equals, value = word.partition("=")
            if option in _OPTIONS:
                self.options[_OPTIONS[option]] = readable(value if equals else next(words, "")).strip("'\"")
            elif not word.startswith("-"):
                self._override(word.strip())

    def _override(self, word: str) -> None:
        found = OVERRIDE.fullmatch(word)
        if not found or (found[3] is None and found[1] != "~"):
            if is_known(word):
                raise InputError(f"{show(word)} is not an override; write key=value")
            self.notes.assumptions.append(f"No sizes are in an argument that depends on {reason_of(word)}.")
            return
        if stray := stray_character(found[3] or ""):
            self.notes.refused.append(
                f"Hydra takes no bare {stray} in {found[2]}; give it the value in quotes"
            )
        self.typed.append(typed := Typed(found[1], found[2], read_value(found[3] or "")))
        for spelt, value in typed.leaves:
            if typed.sign == "~":
                self.given.pop(respelt(spelt) or spelt, None)
            elif key := respelt(spelt):
                self.given[key] = value

    @property
    def as_spelt(self) -> dict[str, object]:
        """Each key's last value, by the spelling that the launch has."""
        return {key: value for each in self.typed for key, value in each.leaves}

    @property
    def dated(self) -> bool:
        """Whether the launch is for another verl than ours, which refuses it."""
        return bool(self.notes.refused)

    @property
    def unread_config(self) -> str:
        """Hydra's config in words, unless it is one of verl's own."""
        if (name := self.options.get("name")) and not _OWN_CONFIGS.fullmatch(name):
            return f"config {show(name)}"
        return f"config of {show(self.entry)}" if self.entry and not _OWN_ENTRIES.search(self.entry) else ""

    def require(self, problem: str, into: list[str]) -> None:
        """For a key that verl needs and the launch lacks, unless its config may have it."""
        if not self.unread_config:
            into.append(problem)

    def peek(self, key: str) -> object:
        """The value, which may be `Unknown`. None if it is null or not given."""
        value = self.given.get(key)
        for _ in range(len(self.given)):
            if not isinstance(value, Alias) or value.key not in self.given:
                break
            value = self.given[value.key]
        if isinstance(value, Alias):
            return Unknown(f"${{{value.key}}}", f"{show(value.key)}, which the launch does not set")
        return value

    def get(self, key: str) -> object:
        value = self.peek(key)
        if key not in self.given:
            self.defaulted.add(key)
        if isinstance(value, Unknown):
            raise InputError(
                f"depends on {value.reason}; HetRL does not run the launch, so write the value", key
            )
        return value

    def text(self, key: str, default: str = "") -> str:
        value = self.get(key)
        return default if value is None else str(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key)
        with within(key):
            return default if value is None else bool(value) if value in (0, 1) else read_flag(value)

    def optional(self, key: str, low: int = 1, high: int = MAX_TOKENS) -> int | None:
        value = self.get(key)
        with within(key):
            return None if value is None else read_whole(value, low, high)

    def whole(self, key: str, default: int, low: int = 1, high: int = MAX_TOKENS) -> int:
        value = self.optional(key, low, high)
        return default if value is None else value

    def size(self, key: str, default: int = 1, low: int = 1) -> int:
        """A number of GPUs or nodes."""
        return self.whole(key, default, low, MAX_GPUS)

    def share(self, key: str, default: float) -> float:
        value = self.get(key)
        with within(key):
            return default if value is None else float(read_number(value, 0.01, 1))
