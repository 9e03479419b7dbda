"""Solvers side by side on one cluster and workload."""

from typing import Any

from hetrl.spec.base import Spec
from hetrl.spec.output import format_json


class Result(Spec):
    """One solver's predictions. They are None if it has no plan, and `note` says why."""

    solver: str
    step_seconds: float | None = None
    likely_error: float | None = None
    tokens_per_second: float | None = None
    price_per_step: float | None = None
    gain_over_uniform: float | None = None
    gap: float | None = None
    seconds: float  # that it searched for
    note: str = ""


class Difference(Spec):
    """Between `hybrid`'s plan and `ilp`'s. Savings are shares of `hybrid`'s predicted step."""

    optimal: bool  # whether `ilp`'s plan is proven to be
    saving: float
    most_saving: float  # that any plan could make
    beyond_error: bool  # whether `saving` is more than the likely error of a prediction
    changes: tuple[str, ...]


class Comparison(Spec):
    results: tuple[Result, ...]
    difference: Difference | None = None

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def to_json(self) -> str:
        return format_json(self.to_dict())
