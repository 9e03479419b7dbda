"""When each task and each transfer runs within one step."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from hetrl.cost.evaluator import EvaluatedPlan
from hetrl.cost.residency import offload_seconds
from hetrl.cost.schedule import Span
from hetrl.cost.traffic import deliveries
from hetrl.report.text import seconds
from hetrl.spec.plan import OTHER, Estimate
from hetrl.spec.workload import Task

_MOST_TICKS = 6
_ROUNDING = 1e-9
_NOTABLE = 0.02  # of the step


class Lane(NamedTuple):
    name: str
    paint: str  # a task, `weights` or `other`
    is_transfer: bool
    span: Span
    bars: list[tuple[float, float]]  # the start and the length of each, as shares of the step
    notes: list[str]


class Timeline(NamedTuple):
    lanes: list[Lane]
    ticks: list[tuple[str, float]]
    asynchronous: bool


def timeline(estimate: Estimate, step: EvaluatedPlan) -> Timeline:
    period = estimate.step_seconds
    lanes = [
        Lane(name, paint, is_transfer, span, wrapped(span, period), notes)
        for name, paint, is_transfer, span, notes in _entries(estimate, step)
    ]
    return Timeline(lanes, _ticks(period), step.asynchronous)


def wrapped(span: Span, period: float) -> list[tuple[float, float]]:
    """What runs past the end of the period goes on from its start."""
    start, length = span.start / period % 1, min(span.seconds / period, 1)
    over = start + length - 1
    return [(start, length - over), (0, over)] if over > _ROUNDING else [(start, length)]


def _entries(estimate: Estimate, step: EvaluatedPlan) -> Iterator[tuple[str, str, bool, Span, list[str]]]:
    sent = deliveries(step)
    for task, own in sorted(estimate.tasks.items(), key=lambda entry: entry[1].start_seconds):
        yield (
            task,
            task,
            False,
            Span(own.start_seconds, own.seconds),
            list(_parts(step, task, own.network_seconds)),
        )
        if task in sent:
            yield "its sequences" if task == "rollout" else "its scores", task, True, sent[task], []
    for transfer in estimate.transfers:
        paint = OTHER if transfer.name == OTHER else "weights"
        notes = ["such as a driver's work"] if paint == OTHER else []
        yield transfer.name, paint, paint != OTHER, Span(transfer.start_seconds, transfer.seconds), notes


def _parts(step: EvaluatedPlan, task: Task, waiting: float | None) -> Iterator[str]:
    layout = step.layouts[task]
    if step.asynchronous and task == "rollout":
        yield "makes the next step's batch"
    if waiting and waiting > _NOTABLE * step.seconds:
        yield f"waits {seconds(waiting)} on links"
    fixed, loads = layout.gradient_sync
    if sync := fixed + (0 if loads is None else loads.max()):
        yield f"with {seconds(sync)} of gradient syncs"
    if task in step.offloaded and (copying := offload_seconds(task, layout)):
        yield f"with {seconds(copying)} of host copies"


def _ticks(period: float) -> list[tuple[str, float]]:
    """Round times, without one so near the end that its label would not fit."""
    unit = 10.0 ** math.floor(math.log10(period / _MOST_TICKS))
    gap = next(unit * times for times in (1, 2, 5, 10) if unit * times * _MOST_TICKS >= period)
    times = (index * gap for index in range(_MOST_TICKS))
    return [(f"{time:,.10g} s", time / period) for time in times if time < 0.92 * period]
