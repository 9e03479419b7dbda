"""Where the solver stands: the best plan so far, and what is proven about the rest."""

import math

from hetrl.cost.constants import SAFE_MEMORY_SHARE
from hetrl.cost.evaluator import Evaluator, Step
from hetrl.solver.bound import cannot_fit, quick_bound
from hetrl.solver.budget import Budget
from hetrl.solver.ilp.programme import Linear, Programme
from hetrl.solver.ilp.settings import TOLERANCE, Settings
from hetrl.solver.writing import finish


class Standing:
    """It concerns the plans whose fullest memory is within `limit`: first those that fit safely."""

    def __init__(self, evaluator: Evaluator, budget: Budget, settings: Settings) -> None:
        self.evaluator, self.budget, self.settings = evaluator, budget, settings
        self.limit = SAFE_MEMORY_SHARE
        self.ceiling = math.inf  # as good as a plan of these seconds is known already
        least = math.inf if cannot_fit(evaluator) else quick_bound(evaluator)
        self.bounds = dict.fromkeys((SAFE_MEMORY_SHARE, 1.0), least)
        self._finished: dict[str, tuple[Step, Step]] = {}

    @property
    def seconds(self) -> float:
        """Of the best plan that any phase has found, as it costs when it is read back."""
        for phase, found in self.budget.finalists.items():
            if phase not in self._finished or self._finished[phase][0] is not found:
                self._finished[phase] = found, finish(self.evaluator, found)[1]
        fitting = (step.seconds for _, step in self._finished.values() if step.fullness <= self.limit)
        return min([self.ceiling, *fitting])

    @property
    def has_plan(self) -> bool:
        return self.seconds < math.inf

    @property
    def horizon(self) -> float:
        """What the tasks and transfers of another plan must keep to, for it to matter."""
        gap = max(0.999 * self.settings.gap, TOLERANCE / 2)
        return self.seconds * (1 - gap) - self.evaluator.other_seconds

    @property
    def bound(self) -> float:
        return self.bounds[self.limit]

    @property
    def settled(self) -> bool:
        return self.rules_out(self.horizon)

    def rules_out(self, horizon: float) -> bool:
        return self.bound >= horizon + self.evaluator.other_seconds

    def prove(self, seconds: float) -> None:
        """No plan within the limit on memory has tasks and transfers that take less."""
        for limit in (limit for limit in self.bounds if limit <= self.limit):
            self.bounds[limit] = max(self.bounds[limit], seconds + self.evaluator.other_seconds)

    def programme(self, wide: bool = False) -> Programme:
        return Programme(self.settings.backend, self.budget, wide)

    def minimise(self, programme: Programme, step: Linear, horizon: float, gap: float, most: float) -> bool:
        """`step` is in horizons, and the programme has every plan that takes up to `most` seconds."""
        try:
            return programme.solve(step, gap, most / horizon)
        finally:
            self.prove(min(most, horizon * programme.bound))
