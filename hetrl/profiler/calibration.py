"""The corrections that make a plan's predicted times those that were measured."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from hetrl.cost.correction import correction
from hetrl.cost.evaluator import EvaluatedPlan
from hetrl.spec.cluster import Cluster
from hetrl.spec.corrections import LEAST_FACTOR, MOST_FACTOR, Corrections
from hetrl.spec.workload import Task

Phase = Task | Literal["weight_move"]
Timer = tuple[Phase, ...]
"""The phases that one measured time covers. With none, it is the whole step."""

STEP: Timer = ()
Predictor = Callable[[Cluster], EvaluatedPlan]
"""Predicts the step of one fixed plan on a cluster."""

_ROUNDS = 12
_TOLERANCE = 0.002


class Calibration(NamedTuple):
    cluster: Cluster
    before: EvaluatedPlan
    after: EvaluatedPlan
    unmet: list[Timer]  # no factor gives their measured time, so they are left as they were


def predicted_seconds(step: EvaluatedPlan, timer: Timer) -> float:
    if timer == STEP:
        return step.seconds
    moving = sum(move.seconds for move in step.weight_syncs.values())
    return sum(moving if phase == "weight_move" else step.spans[phase].seconds for phase in timer)


def calibrate(cluster: Cluster, predict: Predictor, measured: Mapping[Timer, float]) -> Calibration:
    """Fit correction factors to measured times. No phase may be in two timers.

    A step time alone scales every task. Beside other timers, it sets `other_seconds`.
    """
    before = predict(cluster)
    targets = {timer: seconds for timer, seconds in measured.items() if timer != STEP} or dict(measured)

    def solve(timers: list[Timer]) -> tuple[Cluster, EvaluatedPlan]:
        scales = dict.fromkeys(timers, 1.0)
        # The secant method. Its first other point is no time at no scale, as if there were no network.
        last = dict.fromkeys(timers, (0.0, 0.0))
        step = before
        for _ in range(_ROUNDS):
            for timer in timers:
                point = scales[timer], predicted_seconds(step, timer)
                if not _meets(step, timer, targets[timer]):
                    scales[timer], last[timer] = _secant(last[timer], point, targets[timer]), point
            step = predict(corrected := _scaled(cluster, before, scales))
            if all(_meets(step, timer, targets[timer]) for timer in timers):
                break
        return corrected, step

    corrected, after = solve(list(targets))
    if unmet := [timer for timer, seconds in targets.items() if not _meets(after, timer, seconds)]:
        corrected, after = solve([timer for timer in targets if timer not in unmet])
    if STEP in measured and STEP not in targets:
        corrected = with_corrections(
            corrected, other_seconds=_rounded(max(0.0, measured[STEP] - after.scheduled_seconds))
        )
        after = predict(corrected)
    return Calibration(corrected, before, after, unmet)


def _meets(step: EvaluatedPlan, timer: Timer, seconds: float) -> bool:
    return abs(predicted_seconds(step, timer) - seconds) <= _TOLERANCE * seconds


def _secant(last: tuple[float, float], point: tuple[float, float], target: float) -> float:
    scale, seconds = point
    if seconds == last[1]:  # the network hides the GPUs' time, so go a long way
        guess = scale * (4 if seconds < target else 1 / 4)
    else:
        guess = scale + (target - seconds) * (scale - last[0]) / (seconds - last[1])
    return min(max(guess, scale / 100), scale * 100)


def _scaled(cluster: Cluster, step: EvaluatedPlan, scales: Mapping[Timer, float]) -> Cluster:
    """Apply the scales. One time cannot tell a task's GPU types apart, so all are scaled alike."""
    tasks = dict(cluster.task_factors)
    weight_move = cluster.corrections.weight_move if cluster.corrections else None
    for timer, scale in scales.items():
        for phase in timer or step.layouts:
            if phase == "weight_move":
                weight_move = _factor((weight_move or 1) * scale)
            else:
                now = correction(cluster, phase)
                scaled = {name: _factor(now.on(name) * scale) for name in step.layouts[phase].gpu_types}
                tasks[phase] = tasks.get(phase, {}) | scaled
    return with_corrections(cluster, tasks=tasks, weight_move=weight_move)


def with_corrections(cluster: Cluster, **changes: object) -> Cluster:
    corrections = (cluster.corrections or Corrections()).model_copy(update=changes)
    return cluster.model_copy(update={"corrections": corrections})


def _factor(value: float) -> float:
    return _rounded(min(max(value, LEAST_FACTOR), MOST_FACTOR))


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
