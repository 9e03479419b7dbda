"""What the folders of `hetrl apply` say of a plan's phases."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from hetrl.cost.evaluator import Step
from hetrl.errors import InputError
from hetrl.profiler.calibration import STEP, Timer, predicted_seconds
from hetrl.profiler.typical_step import TypicalStep, middle_half
from hetrl.profiler.verl_line import TOTAL
from hetrl.profiler.verl_log import WARM_UP, reasons
from hetrl.profiler.verl_timers import MOVE, Timers
from hetrl.spec.metrics import PLAN_FILE, RUN_FILE, placement_digest, read_metrics, read_record
from hetrl.spec.plan import TaskPlan
from hetrl.spec.workload import Task

_OTHER_PLAN = "for running another plan"


def is_run_folder(path: str) -> bool:
    return os.path.lexists(Path(path, RUN_FILE)) and path != ""


def typical_run_step(tasks: Mapping[Task, TaskPlan], paths: Sequence[str]) -> TypicalStep:
    """Of the steps that ran just these tasks. Its seconds are by task."""
    digest, steps, left_out = placement_digest(tasks), [], Counter[str]()
    for path in paths:
        read_record(Path(path, RUN_FILE))
        records = list(read_metrics(Path(path)))
        flaws = [_OTHER_PLAN if r.placement != digest else WARM_UP if r.warm_up else "" for r in records]
        own = Counter(filter(None, flaws))
        if all(flaws):
            other = _OTHER_PLAN in own and WARM_UP not in own
            remedy = f"give the plan that ran, {Path(path, PLAN_FILE)}" if other else "run a few more steps"
            raise InputError(f"has no usable step ({reasons(own) or 'it has none'}); {remedy}", source=path)
        steps += [record for record, flaw in zip(records, flaws, strict=True) if not flaw]
        left_out += own

    middle = middle_half(steps, lambda record: record.step_seconds)
    seconds: dict[str, float] = {task: fmean(r.task_seconds[task] for r in middle) for task in tasks}
    seconds[MOVE[0]] = fmean(record.weight_move_seconds for record in middle)
    seconds[TOTAL] = fmean(record.step_seconds for record in middle)
    sizes = {
        f"{part}_length/{figure}": fmean(getattr(record, f"{part}_tokens_{figure}") for record in middle)
        for part in ("prompt", "response")
        for figure in ("mean", "max")
    }
    on_cpu = any(record.device == "cpu" for record in steps)
    warnings = ["the run was on CPUs, so these corrections hold for those, and for no GPU"] * on_cpu
    return TypicalStep(seconds, sizes, False, len(steps), left_out, warnings)


def run_timers(typical: TypicalStep, step: Step) -> Timers:
    """Where the plan moves no weights, the time to find that out is part of the rest of the step."""
    measured: dict[Timer, float] = {(task,): typical.seconds[task] for task in step.spans}
    if predicted_seconds(step, MOVE):
        measured[MOVE] = typical.seconds[MOVE[0]]
    return Timers(measured, measured | {STEP: typical.seconds[TOTAL]}, [], [])
