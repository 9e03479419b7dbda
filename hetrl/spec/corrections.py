"""Correction factors for the cost model, fitted to runs on one cluster."""

from typing import Annotated

from pydantic import Field

from hetrl.spec.base import Spec
from hetrl.spec.fields import Name, Table, number, one_of
from hetrl.spec.workload import Task

LEAST_FACTOR, MOST_FACTOR = 0.01, 1000.0
# Software alone is seldom this far from the model, either way.
SUSPECT_FACTOR = 3.0

Factor = Annotated[float, number(LEAST_FACTOR, MOST_FACTOR)]


def is_suspect(factor: float) -> bool:
    return max(factor, 1 / factor) > SUSPECT_FACTOR


class Corrections(Spec):
    """A factor multiplies a predicted time on the GPUs. Time on a link is never scaled."""

    tasks: Table[Annotated[Task, one_of(Task)], Table[Name, Factor]] = Field(default_factory=dict)
    weight_move: Factor | None = None
    other_seconds: Annotated[float, number(0, 1e9)] | None = None  # of a step, outside every task and move
