"""Reads step metrics, events and errors from a run's log."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from pydantic import ValidationError

from hetrl.api.schemas import RunStep
from hetrl.profiler.verl_log import PHASES, TOTAL, read_line
from hetrl.spec.metrics import EVENT_MARK, STEP_MARK, RunEvent

_VERL_REWARD = re.compile(r"critic/score/mean:\s*(?:np\.\w+\()?(-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)")
_ERROR = re.compile(r"^Error: (.*(?:\n  .*)*)", re.MULTILINE)
_ESCAPE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_OWN_EXIT_CODES = (2, 3, 4)
_DETAIL_CHARACTERS = 2000


class ParsedLog(NamedTuple):
    steps: list[RunStep]  # a number comes again where the run went back to a checkpoint
    events: list[tuple[RunEvent, int | None]]  # each with the step before it, if that is in this text
    logs: str


def parse_log(text: str) -> ParsedLog:
    steps, events, lines = list[RunStep](), list[tuple[RunEvent, int | None]](), list[str]()
    for line in _ESCAPE.sub("", text).encode(errors="replace").decode().splitlines(keepends=True):
        before, *marked = re.split(f"({STEP_MARK}|{EVENT_MARK})", line, maxsplit=1)
        lines.append(before)
        with suppress(ValidationError):  # a reward function may print anything
            if not marked:
                steps += _verl_steps(line)
            elif marked[0] == STEP_MARK:
                steps.append(RunStep.model_validate_json(marked[1]))
            else:
                events.append((RunEvent.model_validate_json(marked[1]), steps[-1].step if steps else None))
    return ParsedLog(steps, events, "".join(lines))


def failure_reason(logs: str, ray_message: str, exit_code: int | None) -> str:
    """The error that `hetrl` ended with, or else how Ray says that it ended. Any code may print "Error: "."""
    if errors := list(_ERROR.finditer(logs)):
        is_last = not logs[errors[-1].end() :].strip()
        if exit_code in _OWN_EXIT_CODES or (exit_code is None and is_last):
            return errors[-1][1][:_DETAIL_CHARACTERS]
    return ray_message.partition(", last available logs")[0][:_DETAIL_CHARACTERS]


def _verl_steps(line: str) -> Iterator[RunStep]:
    for step in read_line(line) if "timing" in line else ():
        if step.number is not None and TOTAL in step.seconds:
            reward = _VERL_REWARD.search(line)
            yield RunStep(
                step=step.number,
                step_seconds=step.seconds[TOTAL],
                reward=float(reward[1]) if reward else None,
                task_seconds={
                    name: seconds
                    for name, seconds in step.seconds.items()
                    if name in PHASES and not math.isnan(seconds)
                },
            )
