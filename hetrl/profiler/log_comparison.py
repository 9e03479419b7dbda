"""Compares a plan's predicted times with its logs, and fits the corrections that make them agree.

The plan is predicted at the logged sequence lengths, so that no factor absorbs a difference in lengths.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from hetrl.backends.registry import evaluator_for
from hetrl.completion import complete
from hetrl.cost.correction import correction
from hetrl.cost.evaluator import EvaluatedPlan
from hetrl.cost.plan_tasks import evaluate_tasks
from hetrl.errors import InputError
from hetrl.profiler.calibration import (
    STEP,
    Calibration,
    Phase,
    Timer,
    calibrate,
    predicted_seconds,
    with_corrections,
)
from hetrl.profiler.phase_timers import (
    MOVE,
    Timers,
    is_run_folder,
    run_timers,
    typical_of_records,
    typical_run_step,
    verl_timers,
)
from hetrl.profiler.verl_log import TOKENS, TOTAL, read_log, typical_step
from hetrl.spec.cluster import Cluster
from hetrl.spec.corrections import SUSPECT_FACTOR, Corrections, is_suspect
from hetrl.spec.metrics import StepRecord
from hetrl.spec.plan import OTHER, Plan, TaskPlan, Tasks
from hetrl.spec.workload import Lengths, Task, Workload

_LEAST_OVERLAP = 0.01  # of a step

_TOLERANCE = 0.02


class PhaseRow(NamedTuple):
    name: str
    predicted: float
    measured: float | None
    corrected: float  # also a prediction
    factors: Sequence[float] = ()  # more than one where earlier corrections told its tasks or GPUs apart


class LogComparison(NamedTuple):
    cluster: Cluster  # with its corrections
    phases: Sequence[PhaseRow]
    other: PhaseRow  # measured only where it sets `other_seconds`
    step: PhaseRow
    used: int  # of the logs' steps
    left_out: Mapping[str, int]
    notes: Sequence[str]
    warnings: Sequence[str]


def compare_with_logs(plan: Plan, paths: Sequence[str]) -> LogComparison:
    """Compare a plan with its runs, and fit corrections. `paths` are verl logs or run folders."""
    paths = list(dict.fromkeys(paths))
    folders = list(filter(is_run_folder, paths))
    if 0 < len(folders) < len(paths):
        raise InputError(
            "is a run's folder, and others are not; give folders or verl's logs", source=folders[0]
        )
    logs = [] if folders else list(map(read_log, paths))
    # Choices are made at the workload's own lengths, as they were before the run.
    completed, _ = complete(evaluator_for(plan.cluster, plan.workload), plan.tasks)
    logged = typical_run_step(completed, folders) if folders else typical_step(logs)
    workload = logged_workload(plan.workload, logged.sizes)
    tasks = resized(completed, plan.workload, workload)
    predict = partial(_predicted, workload, tasks)
    timers = (run_timers if folders else verl_timers)(logged, predict(plan.cluster))
    if not timers.targets:
        problem = f"has no usable step: none has a time for any of {', '.join(tasks)}"
        waiting = " (in async, gen is only waiting)" if workload.mode == "async" else ""
        raise InputError(f"{problem}{waiting}; give whole lines from a run of this plan", source=paths[0])
    result = calibrate(plan.cluster, predict, timers.targets)
    if timers.other_seconds is not None:
        other = max(0.0, timers.other_seconds - _idle_seconds(result.after))
        cluster = with_corrections(result.cluster, other_seconds=round(other, 3))
        result = result._replace(cluster=cluster, after=predict(cluster))

    before, after = result.before, result.after
    phases = [_row(timer, timers, result) for timer in _shown(timers, before)]
    return LogComparison(
        cluster=result.cluster,
        phases=phases,
        other=PhaseRow(OTHER, _other_seconds(before), timers.rest, _other_seconds(after)),
        step=PhaseRow("step", before.seconds, logged.seconds.get(TOTAL), after.seconds),
        used=logged.used,
        left_out=logged.left_out,
        notes=[
            *length_notes(plan.workload, workload, logged.sizes),
            *timers.notes,
            *_notes(plan, after, in_turn=not folders),
        ],
        warnings=[
            *logged.warnings,
            *batch_warnings(workload, logged.sizes),
            *timers.warnings,
            *_unmet_warnings(result, timers),
            *_factor_warnings(phases),
        ],
    )


def compare_with_records(plan: Plan, records: Sequence[StepRecord]) -> tuple[Cluster, Workload, Tasks]:
    """The specs and tasks that predict these steps of a run of the plan."""
    logged = typical_of_records(records, Counter())
    workload = logged_workload(plan.workload, logged.sizes)
    tasks = resized(plan.tasks, plan.workload, workload)
    predict = partial(_predicted, workload, tasks)
    targets = run_timers(logged, predict(plan.cluster)).targets
    return calibrate(plan.cluster, predict, targets).cluster, workload, tasks


def _predicted(workload: Workload, tasks: Tasks, cluster: Cluster) -> EvaluatedPlan:
    return evaluate_tasks(evaluator_for(cluster, workload), tasks)


def _other_seconds(step: EvaluatedPlan) -> float:
    return step.seconds - step.scheduled_seconds


def _idle_seconds(step: EvaluatedPlan) -> float:
    """The time in which every task waits for a transfer. The cost model counts it already."""
    idle = busy_until = 0.0
    for span in sorted(step.spans.values()):
        idle += max(0.0, span.start - busy_until)
        busy_until = max(busy_until, span.end)
    return idle


def _shown(timers: Timers, step: EvaluatedPlan) -> list[Timer]:
    """Every phase of the plan, in order of its start, with those that share a timer together."""
    covering = {phase: timer for timer in timers.measured for phase in timer}
    tasks = sorted(step.spans, key=lambda task: step.spans[task].start)
    moves = [MOVE] if MOVE in timers.measured or predicted_seconds(step, MOVE) else []
    return [*dict.fromkeys(covering.get(task, (task,)) for task in tasks), *moves]


def _row(timer: Timer, timers: Timers, result: Calibration) -> PhaseRow:
    factors = {factor for phase in timer for factor in _factors(phase, result)}
    return PhaseRow(
        name=_name(timer),
        predicted=predicted_seconds(result.before, timer),
        measured=timers.measured.get(timer),
        corrected=predicted_seconds(result.after, timer),
        factors=sorted(factors) if timer in timers.targets or factors != {1} else (),
    )


def _factors(phase: Phase, result: Calibration) -> list[float]:
    if phase == "weight_move":
        return [(result.cluster.corrections or Corrections()).weight_move or 1.0]
    return [correction(result.cluster, phase).on(name) for name in result.after.layouts[phase].gpu_types]


def _name(timer: Timer) -> str:
    return "the step" if timer == STEP else " + ".join(timer)


def _notes(plan: Plan, step: EvaluatedPlan, in_turn: bool) -> Iterator[str]:
    if plan.cluster.corrections:
        yield "The plan's cluster had corrections already. Predictions include them, and these replace them."
    spans = step.spans.values()
    overlap = sum(span.seconds for span in spans) + _idle_seconds(step) - max(span.end for span in spans)
    if in_turn and not step.asynchronous and overlap > _LEAST_OVERLAP * step.seconds:
        yield f"verl runs its phases in turn. The plan overlaps them, so its step is {overlap:,.1f} s less."


def _unmet_warnings(result: Calibration, timers: Timers) -> Iterator[str]:
    for timer in result.unmet:
        cause = (
            "time on links is never scaled, so they may be faster than the cluster says"
            if predicted_seconds(result.after, timer) > timers.targets[timer]
            else "it is far longer than predicted, so this is probably not this plan's log"
        )
        measured = f"{timers.measured[timer]:,.2f} s"
        yield f"no factor brings {_name(timer)} to its measured {measured}, and it gets none from it: {cause}"


def _factor_warnings(rows: Sequence[PhaseRow]) -> Iterator[str]:
    if suspect := [row.name for row in rows if any(map(is_suspect, row.factors))]:
        yield (
            f"the correction is over {SUSPECT_FACTOR} times up or down for {', '.join(suspect)}; this is "
            "probably not this plan's log, so check the model, the GPUs and the batch"
        )


def logged_workload(workload: Workload, sizes: Mapping[str, float]) -> Workload:
    prompt = _lengths(workload.prompt, sizes.get("prompt_length/mean"), sizes.get("prompt_length/max"))
    whole, own = workload.completion, workload.response
    logged = _lengths(whole, sizes.get("response_length/mean"), sizes.get("response_length/max"))
    # verl's lengths count what tools return.
    mean, longest = logged.mean - (whole.mean - own.mean), logged.max - (whole.max - own.max)
    response = _lengths(own, max(1, mean), longest)
    return workload.model_copy(update={"prompt_tokens": prompt, "response_tokens": response})


def resized(tasks: Mapping[Task, TaskPlan], planned: Workload, logged: Workload) -> Tasks:
    """Scale each replica's planned tokens to the logged lengths."""
    ratio = _tokens(logged) / _tokens(planned)

    def resize(task: TaskPlan) -> TaskPlan:
        replicas = (r.model_copy(update={"tokens": r.tokens and r.tokens * ratio}) for r in task.replicas)
        return task.model_copy(update={"replicas": tuple(replicas)})

    return {name: resize(task) for name, task in tasks.items()}


def length_notes(planned: Workload, logged: Workload, sizes: Mapping[str, float]) -> list[str]:
    if "response_length/mean" not in sizes:
        return ["The log has no mean response length, so the workload's is assumed."]
    parts = {
        "prompt_tokens": (planned.prompt, logged.prompt),
        "response_tokens": (planned.response, logged.response),
    }
    return [
        f"Predicted at the log's {field}, {_show(found)}, not the workload's {_show(given)}."
        for field, (given, found) in parts.items()
        if _differ(given.mean, found.mean) or _differ(given.max, found.max)
    ]


def batch_warnings(logged: Workload, sizes: Mapping[str, float]) -> list[str]:
    if not sizes.keys() >= {TOKENS, "prompt_length/mean", "response_length/mean"}:
        return []
    sequences = sizes[TOKENS] / _tokens(logged)
    if not _differ(sequences, logged.sequences):
        return []
    return [
        f"the log's tokens come to about {sequences:,.0f} sequences a step, but the plan has "
        f"{logged.sequences:,}, and the corrections absorb the difference; check prompts_per_step "
        "and responses_per_prompt"
    ]


def _lengths(given: Lengths, mean: float | None, longest: float | None) -> Lengths:
    if mean is None:
        return given
    return Lengths(mean=mean, max=max(round(longest or given.max), math.ceil(mean)))


def _tokens(workload: Workload) -> float:
    return workload.mean_tokens


def _differ(one: float, other: float) -> bool:
    return not math.isclose(one, other, rel_tol=_TOLERANCE)


def _show(lengths: Lengths) -> str:
    return f"{{mean: {round(lengths.mean, 1):.12g}, max: {lengths.max}}}"
