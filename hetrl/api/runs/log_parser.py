"""Reads step metrics and errors from a run's log."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from pydantic import ValidationError

from hetrl.api.schemas import RunStep
from hetrl.profiler.verl_log import PHASES, TOTAL, read_line
from hetrl.spec.metrics import STEP_MARK

_VERL_REWARD = re.compile(r"critic/score/mean:\s*(?:np\.\w+\()?(-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)")
_ERROR = re.compile(r"^Error: (.*(?:\n  .*)*)", re.MULTILINE)
_DETAIL_CHARACTERS = 2000


class ParsedLog(NamedTuple):
    steps: list[RunStep]  # a number comes again where the run went back to a checkpoint
    logs: str


def parse_log(text: str) -> ParsedLog:
    steps, lines = list[RunStep](), list[str]()
    for line in text.encode(errors="replace").decode().splitlines(keepends=True):
        before, mark, record = line.partition(STEP_MARK)
        lines.append(before)
        with suppress(ValidationError):  # a reward function may print anything
            steps += [RunStep.model_validate_json(record)] if mark else _verl_steps(line)
    return ParsedLog(steps, "".join(lines))


def failure_reason(logs: str, ray_message: str) -> str:
    """The last error that `hetrl apply` gave. If it gave none, Ray says how it ended."""
    errors: list[str] = _ERROR.findall(logs)
    reason = errors[-1] if errors else ray_message.partition(", last available logs")[0]
    return reason[:_DETAIL_CHARACTERS]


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
