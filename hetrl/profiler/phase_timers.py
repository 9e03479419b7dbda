"""Maps measured times onto a plan's phases, from verl's timers or from the folders of `hetrl apply`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from hetrl.cost.evaluator import EvaluatedPlan
from hetrl.errors import InputError
from hetrl.profiler.calibration import STEP, Timer, predicted_seconds
from hetrl.profiler.verl_log import TOTAL, WARM_UP, TypicalStep, middle_half, reasons
from hetrl.spec.metrics import PLAN_FILE, RUN_FILE, StepRecord, placement_digest, read_metrics, read_record
from hetrl.spec.plan import TaskPlan
from hetrl.spec.workload import Task

MOVE: Timer = ("weight_move",)

_TASKS: dict[str, Task] = {
    "gen": "rollout",
    "reward": "reward",
    "ref": "reference",
    "old_log_prob": "actor_logprob",
    "values": "critic_value",
    "update_actor": "actor_train",
    "update_critic": "critic_train",
}
_MOVES = ("reshard", "update_weights")
_SINCE_OLD_LOG_PROB = ("old_log_prob", "reward", *_MOVES)  # timers of no earlier version
_ALWAYS_RUN = ("gen", "update_actor")
_NEGLIGIBLE_SECONDS, _NEGLIGIBLE_SHARE = 0.01, 0.001

_OTHER_PLAN = "for running another plan"


class Timers(NamedTuple):
    measured: dict[Timer, float]
    targets: dict[Timer, float]  # those to correct, with the seconds that each should come to
    notes: list[str]
    warnings: list[str]
    rest: float | None = None  # the step's total less its timers; None if a task may be in it
    other_seconds: float | None = None  # what of the step is in no task and no predicted move


def verl_timers(logged: TypicalStep, step: EvaluatedPlan) -> Timers:
    """Map verl's timers onto the phases of `step`, the plan's prediction."""
    seconds = dict(logged.seconds)
    total = seconds.pop(TOTAL, None)
    negligible = max(_NEGLIGIBLE_SECONDS, _NEGLIGIBLE_SHARE * (total or sum(seconds.values())))
    if not seconds and total and total > negligible:
        warning = "the log times no phase, only the step, so every task is corrected alike"
        return Timers({STEP: total}, {STEP: total}, [], [warning])

    timers = Timers({}, {}, [], [])
    if "gen" in seconds:
        seconds["gen"] = max(0.0, seconds["gen"] - seconds.get("reshard", 0.0))
    if "reward" not in step.spans:  # a function's time belongs to the rest of the step
        seconds.pop("reward", None)
    _add_tasks(timers, seconds, logged, step, negligible)
    _add_move(timers, seconds, step, negligible)

    if step.asynchronous:
        timers.notes.append(
            "In async, gen is time spent waiting, so rollout and other_seconds stay as they were."
        )
    elif total is None:
        timers.notes.append("The log has no step total, so other_seconds stays as it was.")
    elif hidden := _hidden(seconds, step, negligible):
        timers.notes.append(f"The step's total may include {hidden}, so other_seconds stays as it was.")
    else:
        # From the log alone, since a plan may overlap phases that verl ran in turn, or lack some.
        other = rest = max(0.0, total - sum(seconds.values()))
        if MOVE not in timers.targets:
            other = _without_predicted_move(timers, rest + timers.measured.get(MOVE, 0.0), step)
        return timers._replace(rest=rest, other_seconds=other)
    return timers


def _hidden(seconds: Mapping[str, float], step: EvaluatedPlan, negligible: float) -> Task | None:
    """A task that ran but has no timer. Any other task that the log lacks was not part of the run."""
    if "reward" in step.spans and "reward" not in seconds:  # early versions count it in `adv`
        return "reward"
    return next((_TASKS[key] for key in _ALWAYS_RUN if seconds.get(key, 0.0) <= negligible), None)


def _add_tasks(
    timers: Timers, seconds: Mapping[str, float], logged: TypicalStep, step: EvaluatedPlan, negligible: float
) -> None:
    covers: dict[str, tuple[Task, ...]] = {key: (task,) for key, task in _TASKS.items()}
    if "gen" in seconds and logged.seconds.keys().isdisjoint(_SINCE_OLD_LOG_PROB):
        if "actor_logprob" in step.spans:
            covers["gen"] += covers.pop("old_log_prob")
        elif logged.old_keys:
            timers.warnings.append(
                "in logs with `timing/` keys gen includes the old log-probabilities, which the plan does "
                "not recompute, so rollout's correction is too high; set `old_logprobs: recompute`"
            )
    if step.asynchronous:
        del covers["gen"]

    for key, tasks in covers.items():
        planned, timed = tasks[0] in step.spans, seconds.get(key, 0.0) > negligible
        if planned and timed:
            timers.measured[tasks] = timers.targets[tasks] = seconds[key]
        elif planned:
            found = f"the log's {key} takes next to no time" if key in seconds else f"the log has no {key}"
            timers.warnings.append(
                f"the plan has {tasks[0]}, but {found}; it was not measured, and the predicted step keeps it"
            )
        elif timed:
            timers.warnings.append(
                f"the log has {key} ({seconds[key]:,.2f} s), but the plan's workload has no {tasks[0]}; "
                "that time is left out of the corrections"
            )


def _add_move(timers: Timers, seconds: Mapping[str, float], step: EvaluatedPlan, negligible: float) -> None:
    if (moving := sum(seconds.get(key, 0.0) for key in _MOVES)) > negligible:
        timers.measured[MOVE] = moving
        if predicted_seconds(step, MOVE):  # no factor makes something of nothing
            timers.targets[MOVE] = moving


def _without_predicted_move(timers: Timers, rest: float, step: EvaluatedPlan) -> float:
    """Subtract the predicted weight sync from the other time. Versions that do not time it do it in gen."""
    move = predicted_seconds(step, MOVE)
    gen = next(timer for timer in timers.targets if timer[0] == "rollout")
    if 0 < move - rest < timers.targets[gen] / 2:
        timers.targets[gen] -= move - rest
        timers.notes.append(f"gen includes the weight move, predicted at {move:,.2f} s, which is not timed.")
    return max(0.0, rest - move)


def is_run_folder(path: str) -> bool:
    return os.path.lexists(Path(path, RUN_FILE)) and path != ""


def typical_run_step(tasks: Mapping[Task, TaskPlan], paths: Sequence[str]) -> TypicalStep:
    """The typical step among those that ran exactly this plan, with seconds by task."""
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
    return typical_of_records(steps, left_out)


def typical_of_records(steps: Sequence[StepRecord], left_out: Counter[str]) -> TypicalStep:
    middle = middle_half(steps, lambda record: record.step_seconds)
    seconds: dict[str, float] = {
        task: fmean(r.task_seconds[task] for r in middle) for task in middle[0].task_seconds
    }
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


def run_timers(typical: TypicalStep, step: EvaluatedPlan) -> Timers:
    """The timers of a torch run. If the plan syncs no weights, that phase counts as other time."""
    measured: dict[Timer, float] = {(task,): typical.seconds[task] for task in step.spans}
    if predicted_seconds(step, MOVE):
        measured[MOVE] = typical.seconds[MOVE[0]]
    return Timers(measured, measured | {STEP: typical.seconds[TOTAL]}, [], [])
