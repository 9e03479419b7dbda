"""What a search minimises."""

import math
from typing import Literal, NamedTuple

from hetrl.cost.evaluator import Step
from hetrl.cost.price import price_per_step

Objective = Literal["time", "cost"]


class Goal(NamedTuple):
    objective: Objective = "time"
    max_step_seconds: float | None = None

    @property
    def limit(self) -> float:
        return self.max_step_seconds or math.inf

    def value(self, step: Step) -> float:
        """Its seconds, or its price."""
        return step.seconds if self.objective == "time" else price_per_step(step) or 0.0

    def allows(self, step: Step) -> bool:
        return step.fits != "no" and step.seconds <= self.limit

    def score(self, step: Step) -> tuple[float, ...]:
        """Lower is better: it fits, then it keeps to the limit, then it fits safely, then its value."""
        misfit, seconds = step.score
        return (
            misfit * (step.fits == "no"),
            seconds * (seconds > self.limit),
            misfit,
            self.value(step),
            seconds,
        )
