"""A plan's predicted times beside those in its logs, and the cluster that makes them agree."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hetrl.cost.correction import correction
from hetrl.cost.evaluator import Evaluator, Step
from hetrl.cost.reading import read_step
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
from hetrl.profiler.logged_lengths import batch_warnings, length_notes, logged_workload, resized
from hetrl.profiler.run_folder import is_run_folder, run_timers, typical_run_step
from hetrl.profiler.typical_step import typical_step
from hetrl.profiler.verl_line import TOTAL
from hetrl.profiler.verl_log import read_log
from hetrl.profiler.verl_timers import MOVE, Timers, verl_timers
from hetrl.solver.completion import complete
from hetrl.spec.cluster import Cluster
from hetrl.spec.corrections import SUSPECT_FACTOR, Corrections, is_suspect
from hetrl.spec.plan import OTHER, Plan

_LEAST_OVERLAP = 0.01  # of a step


class Row(NamedTuple):
    name: str
    predicted: float
    measured: float | None
    corrected: float  # also a prediction
    factors: Sequence[float] = ()  # more than one where earlier corrections told its tasks or GPUs apart


class LogComparison(NamedTuple):
    cluster: Cluster  # with its corrections
    phases: Sequence[Row]
    other: Row  # measured only where it sets `other_seconds`
    step: Row
    used: int  # of the logs' steps
    left_out: Mapping[str, int]
    notes: Sequence[str]
    warnings: Sequence[str]


def compare_with_logs(plan: Plan, paths: Sequence[str]) -> LogComparison:
    """`paths` are of runs of this plan: verl's console logs, or the folders of `hetrl apply`."""
    paths = list(dict.fromkeys(paths))
    folders = list(filter(is_run_folder, paths))
    if 0 < len(folders) < len(paths):
        raise InputError(
            "is a run's folder, and others are not; give folders or verl's logs", source=folders[0]
        )
    logs = [] if folders else list(map(read_log, paths))
    # Choices are made at the workload's own lengths, as they were before the run.
    completed, _ = complete(Evaluator(plan.cluster, plan.workload), plan.tasks)
    logged = typical_run_step(completed, folders) if folders else typical_step(logs)
    workload = logged_workload(plan.workload, logged.sizes)
    tasks = resized(completed, plan.workload, workload)

    def predict(cluster: Cluster) -> Step:
        return read_step(Evaluator(cluster, workload), tasks)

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
        other=Row(OTHER, _other_seconds(before), timers.rest, _other_seconds(after)),
        step=Row("step", before.seconds, logged.seconds.get(TOTAL), after.seconds),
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


def _other_seconds(step: Step) -> float:
    return step.seconds - step.scheduled_seconds


def _idle_seconds(step: Step) -> float:
    """When every task waits for a batch to arrive. The model counts this already."""
    idle = busy_until = 0.0
    for span in sorted(step.spans.values()):
        idle += max(0.0, span.start - busy_until)
        busy_until = max(busy_until, span.end)
    return idle


def _shown(timers: Timers, step: Step) -> list[Timer]:
    """Every phase of the plan, in order of its start, with those that share a timer together."""
    covering = {phase: timer for timer in timers.measured for phase in timer}
    tasks = sorted(step.spans, key=lambda task: step.spans[task].start)
    moves = [MOVE] if MOVE in timers.measured or predicted_seconds(step, MOVE) else []
    return [*dict.fromkeys(covering.get(task, (task,)) for task in tasks), *moves]


def _row(timer: Timer, timers: Timers, result: Calibration) -> Row:
    factors = {factor for phase in timer for factor in _factors(phase, result)}
    return Row(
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


def _notes(plan: Plan, step: Step, in_turn: bool) -> Iterator[str]:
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


def _factor_warnings(rows: Sequence[Row]) -> Iterator[str]:
    if suspect := [row.name for row in rows if any(map(is_suspect, row.factors))]:
        yield (
            f"the correction is over {SUSPECT_FACTOR} times up or down for {', '.join(suspect)}; this is "
            "probably not this plan's log, so check the model, the GPUs and the batch"
        )
