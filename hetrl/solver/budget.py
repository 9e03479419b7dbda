"""When a search stops, and what it reports on the way."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from hetrl.cost.evaluator import EvaluatedPlan, Score
from hetrl.solver.goal import Goal

_GRACE_SECONDS = 0.3


class Progress(NamedTuple):
    """Where a search stands. `step_seconds` is the best prediction so far, if any plan fits."""

    phase: str
    evaluations: int
    step_seconds: float | None
    price_per_step: float | None = None  # the lowest so far, if the search is for that


Report = Callable[[Progress], None] | None


class BudgetExhaustedError(Exception):
    """Unwinds a search to the end of its phase."""


class Budget:
    """The clock, the count of evaluations, Ctrl-C and progress, for every solver."""

    def __init__(self, seconds: float | None = None, report: Report = None) -> None:
        self.evaluations = 0
        self._best: Score | None = None
        self._price: float | None = None
        self.price_goal: Goal | None = None  # whose prices are reported, though a search for time comes first
        self.cut_short: str | None = None  # by the time limit, or by an interrupt
        self._began = time.monotonic()
        self._deadline = math.inf if seconds is None else self._began + seconds
        self._report, self._phase, self._needs_a_plan = report, "", False

    @property
    def seconds_spent(self) -> float:
        return time.monotonic() - self._began

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def interrupted(self) -> bool:
        return self.cut_short == "interrupted"

    @property
    def is_spent(self) -> bool:
        if self.seconds_left <= 0:
            self.cut_short = self.cut_short or "time limit"
        return self.interrupted or self.seconds_left <= 0

    def reserve(self, seconds: float) -> None:
        """For work after the search."""
        self._deadline -= min(seconds, 0.4 * self.seconds_left)

    @contextmanager
    def time_slice(self, share: float) -> Iterator[None]:
        """Of the time left."""
        outer, self._deadline = self._deadline, time.monotonic() + share * self.seconds_left
        try:
            yield
        finally:
            self._deadline = outer

    @contextmanager
    def phase(self, name: str, share: float = 1.0, needs_a_plan: bool = False) -> Iterator[None]:
        """It ends on Ctrl-C, or once it has had its share of the time left.

        With `needs_a_plan` it runs on until it has evaluated one, and for a moment more while none fits.
        """
        outer = self._phase, self._needs_a_plan
        self._phase, self._needs_a_plan = name, needs_a_plan
        try:
            with self.time_slice(share), suppress(BudgetExhaustedError):
                yield
        except KeyboardInterrupt:
            self.cut_short = "interrupted"
        finally:
            self._phase, self._needs_a_plan = outer

    def check(self) -> None:
        """Reports progress. Raises `BudgetExhaustedError` if the phase is over."""
        if self.interrupted:
            raise BudgetExhaustedError
        self.report()
        late = time.monotonic() - self._deadline
        if self._needs_a_plan and self.step_seconds is None:
            late -= _GRACE_SECONDS if self._best else math.inf
        if late > 0:
            self.cut_short = "time limit"
            raise BudgetExhaustedError

    def report(self) -> None:
        if self._report:
            self._report(Progress(self._phase, self.evaluations, self.step_seconds, self._price))

    def found(self, step: EvaluatedPlan, goal: Goal) -> None:
        self._best = min(step.score, self._best or step.score)
        if (goal := self.price_goal or goal).objective == "cost" and goal.allows(step):
            self._price = min(goal.value(step), math.inf if self._price is None else self._price)

    @property
    def step_seconds(self) -> float | None:
        """Of the best plan so far, if that fits."""
        return self._best[1] if self._best and self._best[0] <= 1 else None
