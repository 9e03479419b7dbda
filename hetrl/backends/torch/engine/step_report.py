"""A worker's timings and metrics for one step. Times count from the barrier that starts it."""

from typing import NamedTuple

from hetrl.spec.workload import Task

WEIGHT_MOVE = "weight_move"


class StepReport(NamedTuple):
    spans: dict[Task | str, tuple[float, float]]
    figures: dict[str, float]  # of the learning. Ranks that have one agree on it.
    peak_bytes: int | None  # of its GPU
