"""A launch's overrides by key, read with a type and a default."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from hetrl.backends.verl import keys
from hetrl.backends.verl.text.arguments import OVERRIDE, Arguments
from hetrl.backends.verl.text.notes import Notes
from hetrl.backends.verl.text.placeholders import is_known, readable, reason_of
from hetrl.backends.verl.text.renamed_keys import current_key
from hetrl.backends.verl.text.values import Alias, Unknown, plain, read_value, stray_character
from hetrl.errors import InputError
from hetrl.spec.fields import read_flag, read_number, read_whole
from hetrl.spec.limits import MAX_GPUS, MAX_TOKENS
from hetrl.spec.wording import show, within

_OPTIONS = {"--config-name": "name", "-cn": "name", "--config-path": "path", "-cp": "path"}
_OPTIONS |= {"--config-dir": "path", "-cd": "path"}
_MEGATRON_KEY = re.compile(r"(actor_rollout_ref\.(actor|ref)|critic)\.megatron\.")
_OWN_CONFIGS = re.compile(r"(one_step_off_|fully_async_)?ppo(_megatron)?_trainer(\.yaml)?")
_OWN_ENTRIES = re.compile(r"\bverl[./](trainer|experimental[./]\w+)[./](main_ppo|fully_async_main)(\.py)?\Z")


def match_override(word: str) -> re.Match[str] | None:
    """The sign, key and value of an override. None for any other word, such as one of Hydra's options."""
    found = OVERRIDE.fullmatch(word.lstrip())
    return found if found and (found["value"] is not None or found["sign"] == "~") else None


def key_of(word: str) -> str:
    """The key of an override, or an empty string for any other word."""
    return found["key"] if (found := match_override(word)) else ""


class Override(NamedTuple):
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
            yield from Override(self.sign, f"{self.key}.{name}", entry).leaves


class Settings:
    """A launch's parsed overrides. A value that cannot be known is an error only once it is read."""

    def __init__(self, arguments: Arguments, notes: Notes) -> None:
        self.notes = notes
        self.entry = readable(arguments.entry)
        self.env = arguments.env
        self.typed: list[Override] = []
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

    @classmethod
    def of(cls, words: Iterable[str]) -> Self:
        """Parse the overrides among `words`, and skip the rest."""
        return cls(Arguments(list(filter(key_of, words)), {}), Notes())

    def _override(self, word: str) -> None:
        if not (found := match_override(word)):
            if is_known(word):
                raise InputError(f"{show(word)} is not an override; write key=value")
            self.notes.assumptions.append(f"No sizes are in an argument that depends on {reason_of(word)}.")
            return
        if stray := stray_character(found["value"] or ""):
            self.notes.refused.append(
                f"Hydra takes no bare {stray} in {found['key']}; give it the value in quotes"
            )
        self.typed.append(typed := Override(found["sign"], found["key"], read_value(found["value"] or "")))
        for spelt, value in typed.leaves:
            if typed.sign == "~":
                self.given.pop(current_key(spelt) or spelt, None)
            elif key := current_key(spelt):
                self.given[key] = value

    @property
    def as_spelt(self) -> dict[str, object]:
        """Each key's last value, by the spelling that the launch has."""
        return {key: value for each in self.typed for key, value in each.leaves}

    @property
    def final_values(self) -> dict[str, object]:
        """Each key's last value as JSON can hold it, including the keys that verl has removed."""
        values: dict[str, object] = {}
        for override in self.typed:
            for key, value in override.leaves:
                if override.sign == "~":
                    values.pop(key, None)
                else:
                    values[current_key(key) or key] = plain(value)
        return values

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
        """Report a missing key that verl needs, unless a config that was not read may set it."""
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

    def number(self, key: str, default: float, low: float, high: float) -> float:
        value = self.get(key)
        with within(key):
            return default if value is None else float(read_number(value, low, high))


def is_megatron(settings: Settings) -> bool:
    """Whether the launch trains with Megatron. Its keys are taken as a sign only if the config is unseen."""
    engine, strategy = settings.text("model_engine"), settings.text(f"{keys.ACTOR}.strategy")
    chosen = "megatron" in (engine or settings.options.get("name", ""))
    if engine or (settings.entry and not settings.unread_config):
        return chosen
    if chosen or "megatron" in strategy:
        return True
    if strategy or not any(map(_MEGATRON_KEY.match, settings.given)):
        return False
    settings.notes.assumptions.append(
        "The engine is Megatron, as its keys are set; verl needs model_engine=megatron."
    )
    return True
