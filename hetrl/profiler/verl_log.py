"""The steps of a verl log that show a run at its usual pace."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from hetrl.errors import InputError
from hetrl.profiler.verl_line import SAVING, TESTING, StepLine, read_line
from hetrl.spec.text_files import read_lines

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


class Log(NamedTuple):
    path: str
    steps: list[StepLine]
    left_out: Counter[str]  # by reason


def read_log(path: str) -> Log:
    """Raises `InputError` if no step is usable."""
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
    """None where a run resumes, since its numbers may go on with no break."""
    for line in lines:
        if "timing" in line or "step:" in line:
            yield from read_line(line)
        elif _RESUMED in line:
            yield None


def _timed_steps(lines: Iterable[StepLine | None]) -> list[tuple[StepLine, bool]]:
    """Each once, with whether it is the first of its run."""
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
    """Another time for the same phase means that a new run did the step again."""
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
