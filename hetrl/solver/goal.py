"""What a search minimises, and a bound on it."""

import math
from typing import Literal, NamedTuple

from hetrl.cost.evaluator import EvaluatedPlan
from hetrl.cost.price import price_per_step

Objective = Literal["time", "cost"]

TOLERANCE = 1e-6
"""A smaller gap than this is none: a solver's arithmetic is no finer."""

# Losses are logarithms. Each kind of fault adds more than any two plans can differ by.
_MARGINAL, _TOO_SLOW, _NO_FIT = 100.0, 200.0, 400.0
_FREE = 1e-12  # the price of a second on nodes that cost nothing, so that the quicker plan still wins


class Goal(NamedTuple):
    objective: Objective = "time"
    max_step_seconds: float | None = None

    @property
    def limit(self) -> float:
        return self.max_step_seconds or math.inf

    def value(self, step: EvaluatedPlan) -> float:
        """Its seconds, or its price."""
        return step.seconds if self.objective == "time" else price_per_step(step) or 0.0

    def allows(self, step: EvaluatedPlan) -> bool:
        return step.violation <= 1 and step.seconds <= self.limit

    def loss(self, violation: float, seconds: float, value: float) -> float:
        """Lower is better: a plan fits, then keeps to the limit, then fits safely, then has a low value.

        Between like plans, a difference of 0.01 is 1% of the value.
        """
        if violation > 1:
            return _NO_FIT + 10 * math.log(violation) + 0.01 * math.log(seconds)
        if seconds > self.limit:
            return _TOO_SLOW + math.log(seconds)
        return _MARGINAL * violation + math.log(value + _FREE * seconds)

    def loss_of(self, step: EvaluatedPlan) -> float:
        return self.loss(step.violation, step.seconds, self.value(step))


class Bound(NamedTuple):
    """No plan that `holds_for` names, with a violation of at most `violation`, is under `value`."""

    value: float
    violation: float
    holds_for: str
