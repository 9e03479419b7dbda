"""Parses verl's console log, `step:N - key:value - ...`, and averages its representative steps."""

import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, TypeVar

from hetrl.errors import InputError
from hetrl.spec.limits import MAX_TOKENS
from hetrl.spec.text_files import read_lines

# The timers that make up a step. Others nest inside these, or are not seconds at all.
PHASES = (
    *("gen", "reward", "old_log_prob", "ref", "values"),
    *("update_critic", "update_actor", "reshard", "update_weights"),
)
TOTAL, TOKENS = "step", "total_num_tokens"
TESTING, SAVING = "testing", "save_checkpoint"

_ALIASES = {"RefPolicy": "ref"}
_TIMERS = "|".join([*PHASES, *_ALIASES, TOTAL, TESTING, SAVING])
_MOST_SECONDS = 1e8

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Each starts with plain letters, and looks behind only then, which makes the search many times faster.
_START = re.compile(r"step(?<![\w/]step):\s*(\d{1,18})\s+-\s")
_VALUE = r""":\s*(?:np\.\w+\()?([^\s)"'\\]*)"""
_TIME = re.compile(rf"timing(?<![\w/]timing)(_s)?/({_TIMERS}){_VALUE}")
_SIZES = {
    "prompt_length/": re.compile(rf"prompt(?<![\w/]prompt)_length/(mean|max){_VALUE}"),
    "response_length/": re.compile(rf"response(?<![\w/]response)_length/(mean|max){_VALUE}"),
    "": re.compile(rf"({TOKENS}){_VALUE}"),
}
_VALIDATION_KEY = re.compile(r"val(?<![\w/]val)(?:-core|-aux)?/")
_PROCESS = re.compile(r"pid=(\d+)")
_LAST_WITH_NO_FRACTION = re.compile(r"(?<=:)[^\s:.]*\.?\Z")

INCOMPLETE = "for being incomplete"
WARM_UP = "for warm-up"
_VALIDATION = "for validation"
_CHECKPOINT = "for saving a checkpoint"
_UNREADABLE = "for a time that is not a number of seconds"
_UNNUMBERED = "for having no step number"
_REMEDIES = {
    WARM_UP: "let the run go on for a few more steps",
    _VALIDATION: "raise trainer.test_freq",
    _CHECKPOINT: "raise trainer.save_freq",
    _UNREADABLE: "give the lines as verl printed them",
}
_RESUMED = "Setting global step to"
_INSTANT = 0.01  # seconds; a timer around a check that found nothing to do

_Step = TypeVar("_Step")
_UNLIKE = "for having other keys than the rest"


class StepLine(NamedTuple):
    number: int | None  # None in a fragment
    seconds: dict[str, float]  # by verl's name for the timer; NaN where the value is no time
    sizes: dict[str, float]  # the mean and longest prompts and responses, and TOKENS
    validated: bool
    old_keys: bool  # the `timing/` of 2024
    process: str | None

    @property
    def keys(self) -> frozenset[str]:
        """The keys that every step of the run should have."""
        return frozenset([*self.seconds, *self.sizes]) - {TESTING, SAVING}


def read_line(line: str) -> Iterator[StepLine]:
    """Parse the steps in a line. There are several if a run died mid-line and the next one continued it."""
    line = _ESCAPE.sub("", line)
    if not line.endswith("\n") and (cut := _LAST_WITH_NO_FRACTION.search(line)):
        line = line[: cut.start() - 1]  # 11 may be the start of 112.3, whereas 112.3 is near enough
    before, *rest = _START.split(line)
    process = found[1] if (found := _PROCESS.search(before)) else None
    if (fragment := _read_fields(None, before, process)).seconds:
        yield fragment
    for number, fields in zip(rest[::2], rest[1::2], strict=True):
        yield _read_fields(int(number), fields, process)


def _read_fields(number: int | None, fields: str, process: str | None) -> StepLine:
    times = _TIME.findall(fields)
    # Every step is kept, so they share their keys.
    seconds = {
        sys.intern(_ALIASES.get(key, key)): _number(value, 0, _MOST_SECONDS) for _, key, value in times
    }
    sizes = {
        sys.intern(prefix + key): size
        for prefix, pattern in _SIZES.items()
        for key, value in pattern.findall(fields)
        if not math.isnan(size := _number(value, 1, MAX_TOKENS if prefix else 1e21))
    }
    old_keys = any(not unit for unit, _, _ in times)
    return StepLine(number, seconds, sizes, bool(_VALIDATION_KEY.search(fields)), old_keys, process)


def _number(text: str, low: float, high: float) -> float:
    try:
        value = float(text)
    except ValueError:
        return math.nan
    return value if low <= value <= high else math.nan


class Log(NamedTuple):
    path: str
    steps: list[StepLine]
    left_out: Counter[str]  # by reason


def read_log(path: str) -> Log:
    """Read a log's usable steps. Raise `InputError` if there are none."""
    entries = _timed_steps(_step_lines(read_lines(path)))
    numbered = any(step.number is not None for step, _ in entries)
    log = Log(path, [], Counter())
    for step, first in entries:
        if reason := _UNNUMBERED if numbered and step.number is None else _flaw(step, first):
            log.left_out[reason] += 1
        else:
            log.steps.append(step)
    # Where it is the only one left, no other usable step can show that a line was cut off.
    if len(log.steps) == 1 and any(log.steps[0].keys < step.keys for step, _ in entries):
        log.steps.clear()
        log.left_out[INCOMPLETE] += 1
    if not log.steps:
        raise InputError(f"has no usable step: {_why_none(log.left_out)}", source=path)
    return log


def reasons(left_out: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in left_out.items())


def _step_lines(lines: Iterable[str]) -> Iterator[StepLine | None]:
    """Yield each step line, and None where a run resumes, since its step numbers may not show that."""
    for line in lines:
        if "timing" in line or "step:" in line:
            yield from read_line(line)
        elif _RESUMED in line:
            yield None


def _timed_steps(lines: Iterable[StepLine | None]) -> list[tuple[StepLine, bool]]:
    """The timed steps without duplicates, each with whether it is the first of its run."""
    entries: list[tuple[StepLine, bool]] = []
    seen: set[object] = set()
    processes: set[str | None] = {None}
    latest = 0  # the number of this run's last timed step; 0 before its first
    for step in lines:
        if step is None or (step.number == 0 and not _is_timed(step)):
            latest = 0
        elif step.number == latest > 0 and _continues(last := entries[-1][0], step):
            entries[-1] = _merged(last, step), entries[-1][1]
        elif _is_timed(step) and (identity := (step.number, *step.seconds.values())) not in seen:
            seen.add(identity)
            if step.number is None:
                entries.append((step, False))
            else:
                entries.append((step, not 0 < latest < step.number or step.process not in processes))
                latest = step.number
                processes.add(step.process)
    return entries


def _is_timed(step: StepLine) -> bool:
    return not step.seconds.keys() <= {TESTING, SAVING}


def _continues(last: StepLine, step: StepLine) -> bool:
    """Whether `step` is more of the same step. A different time for a phase means that it was rerun."""
    return last.number == step.number and all(
        last.seconds.get(key, seconds) == seconds for key, seconds in step.seconds.items()
    )


def _merged(last: StepLine, step: StepLine) -> StepLine:
    return last._replace(
        seconds=last.seconds | step.seconds,
        sizes=last.sizes | step.sizes,
        validated=last.validated or step.validated,
    )


def _flaw(step: StepLine, first: bool) -> str | None:
    if first:
        return WARM_UP
    if step.validated or step.seconds.get(TESTING, 0) > _INSTANT:
        return _VALIDATION
    if step.seconds.get(SAVING, 0) > _INSTANT:
        return _CHECKPOINT
    return _UNREADABLE if any(map(math.isnan, step.seconds.values())) else None


def _why_none(left_out: Counter[str]) -> str:
    if not left_out:
        return (
            "no line has times as in `step:2 - timing_s/gen:29.3 - ...`; "
            "give what verl printed with `console` in trainer.logger"
        )
    mendable = (reason for reason, _ in left_out.most_common() if reason in _REMEDIES and reason != WARM_UP)
    return f"left out {reasons(left_out)}; {_REMEDIES[next(mendable, WARM_UP)]}"


class TypicalStep(NamedTuple):
    seconds: Mapping[str, float]
    sizes: Mapping[str, float]
    old_keys: bool
    used: int
    left_out: Mapping[str, int]
    warnings: Sequence[str]


def typical_step(logs: Sequence[Log]) -> TypicalStep:
    """Average the middle half of the steps by duration, so that stalls are ignored.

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
