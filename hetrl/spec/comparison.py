"""Solvers side by side on one cluster and workload."""

from typing import Annotated, Any

from hetrl.spec.base import Spec
from hetrl.spec.fields import Flag, Items, Text, number
from hetrl.spec.output import format_json

_Figure = Annotated[float, number(0, 1e300)]


class Result(Spec):
    """One solver's predictions. They are None if it has no plan, and `note` says why."""

    solver: Text
    step_seconds: _Figure | None = None
    likely_error: _Figure | None = None
    tokens_per_second: _Figure | None = None
    price_per_step: _Figure | None = None
    gain_over_uniform: _Figure | None = None
    gap: _Figure | None = None
    seconds: _Figure  # that it searched for
    note: Text = ""
    plan_id: Text | None = None  # in the service


class Difference(Spec):
    """Between `hybrid`'s plan and `ilp`'s. Savings are shares of `hybrid`'s predicted step, or price."""

    optimal: Flag  # whether `ilp`'s plan is proven to be
    saving: Annotated[float, number(-1e300, 1)]
    most_saving: _Figure  # that any plan could make
    beyond_error: Flag  # whether `saving` is more than the likely error of a prediction
    changes: Items[Text]


class Comparison(Spec):
    results: Items[Result]
    difference: Difference | None = None
    objective: Text = "time"
    max_step_seconds: _Figure | None = None

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def to_json(self) -> str:
        return format_json(self.to_dict())
