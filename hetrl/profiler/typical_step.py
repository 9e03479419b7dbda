"""One step that stands for all the usable ones."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, TypeVar

from hetrl.profiler.verl_line import PHASES, TOTAL, StepLine
from hetrl.profiler.verl_log import INCOMPLETE, Log

_Step = TypeVar("_Step")
_UNLIKE = "for having other keys than the rest"


class TypicalStep(NamedTuple):
    seconds: Mapping[str, float]
    sizes: Mapping[str, float]
    old_keys: bool
    used: int
    left_out: Mapping[str, int]
    warnings: Sequence[str]


def typical_step(logs: Sequence[Log]) -> TypicalStep:
    """The mean of the middle half by time, so that a stall counts for nothing.

    A median of each figure would pair one step's times with another's lengths.
    """
    kinds = Counter(step.keys for log in logs for step in log.steps)
    # While a critic warms up the actor is not trained, and that may be most of a short log.
    usual = max(kinds, key=lambda keys: ("update_actor" in keys, kinds[keys], len(keys)))
    left_out = sum((log.left_out for log in logs), Counter[str]())
    for keys in (keys for keys in kinds if keys != usual):
        left_out[INCOMPLETE if keys < usual else _UNLIKE] += kinds[keys]

    steps, warnings = [], []
    for log in logs:
        steps += (own := [step for step in log.steps if step.keys == usual])
        if not own:
            warnings.append(f"{log.path} was not used: its lines have other keys than the other logs'")
        elif own[0].number is None:
            warnings.append(f"{log.path} has no `step:N`, so warm-up could not be told from a usual step")

    middle = middle_half(steps, _duration)
    return TypicalStep(
        seconds={key: fmean(s.seconds[key] for s in middle) for key in (*PHASES, TOTAL) if key in usual},
        sizes={key: fmean(step.sizes[key] for step in middle) for key in middle[0].sizes},
        old_keys=middle[0].old_keys,
        used=len(steps),
        left_out=left_out,
        warnings=warnings,
    )


def middle_half(steps: Sequence[_Step], duration: Callable[[_Step], float]) -> list[_Step]:
    ends = (len(steps) + 1) // 4
    return sorted(steps, key=duration)[ends : len(steps) - ends]


def _duration(step: StepLine) -> float:
    return step.seconds.get(TOTAL) or sum(step.seconds.values())
