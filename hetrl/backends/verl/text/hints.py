"""What a launch does not say, and its owner can: the shapes of private models, and figures from its runs."""

from typing import NamedTuple, Self

from hetrl.errors import InputError
from hetrl.spec.fields import read_number
from hetrl.spec.limits import MAX_TOKENS
from hetrl.spec.wording import within
from hetrl.spec.workload import ModelSource

Figure = float | str | None

_MOST_SECONDS = 1e6
_RANGES = {
    **dict.fromkeys(("mean_prompt", "mean_response", "mean_turns", "reward_tokens"), (1, MAX_TOKENS)),
    **dict.fromkeys(("tool_tokens", "image_tokens"), (0, MAX_TOKENS)),
    **dict.fromkeys(("tool_seconds", "max_tool_seconds", "reward_seconds"), (0, _MOST_SECONDS)),
    "oversampling": (1, 1024),
}


class Hints(NamedTuple):
    """Each has an option of the same name."""

    mean_prompt: Figure = None
    mean_response: Figure = None  # that the model itself writes
    model: ModelSource | None = None  # one of the actor's shape
    reward_model: ModelSource | None = None
    mean_turns: Figure = None
    tool_seconds: Figure = None
    max_tool_seconds: Figure = None
    tool_tokens: Figure = None
    oversampling: Figure = None
    reward_tokens: Figure = None
    reward_seconds: Figure = None
    image_tokens: Figure = None

    def checked(self) -> Self:
        for name in _RANGES:
            self.figure(name)
        return self

    def figure(self, name: str, most: float | None = None, limit: str = "") -> float | None:
        """`limit` names what allows no more than `most`."""
        if (given := getattr(self, name)) is None:
            return None
        with within(option(name)):
            value = read_number(given, *_RANGES[name])
            if most is not None and value > most:
                raise InputError(f"{value:g} is more than {limit}{most:g}; give at most that")
        return value


def option(name: str) -> str:
    return f"--{name.replace('_', '-')}"
