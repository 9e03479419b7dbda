"""When a search stops, and what it reports on the way."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from hetrl.cost.evaluator import Step


class Progress(NamedTuple):
    """Where a search stands. `step_seconds` is the best prediction so far, if any plan fits."""

    phase: str
    evaluations: int
    step_seconds: float | None


class _SpentError(Exception):
    """Unwinds the search to the end of its phase."""


class Budget:
    """Counts evaluations and time, and keeps the best step of each phase.

    The phases divide the time. Each has the limit on evaluations to itself, so that it finds just
    what it would alone.
    """

    def __init__(
        self,
        seconds: float | None = None,
        evaluations: int | None = None,
        report: Callable[[Progress], None] | None = None,
    ) -> None:
        self.evaluation_limit = evaluations
        self.evaluations = 0
        self.by_phase: Counter[str] = Counter()
        self.finalists: dict[str, Step] = {}
        self.completed: set[str] = set()
        self.converged = False
        self._reason: str | None = None
        self._report = report
        self._deadline = self._phase_deadline = math.inf if seconds is None else time.monotonic() + seconds
        self._phase = ""
        self._best = math.inf

    @property
    def stopped(self) -> str:
        """Why the search ended."""
        spent = "effort" if self.evaluation_limit is None else "evaluations"
        return self._reason or ("converged" if self.converged else spent)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def out_of_time(self) -> bool:
        return self.seconds_left < 0

    @contextmanager
    def phase(self, name: str, time_share: float = 1.0) -> Iterator[None]:
        """It ends early once it has had its share of the time left."""
        now = time.monotonic()
        self._phase, self._phase_deadline = name, now + time_share * (self._deadline - now)
        with suppress(_SpentError):
            yield
        if time.monotonic() <= self._phase_deadline:
            self.completed.add(name)

    @contextmanager
    def hurried(self, time_share: float) -> Iterator[None]:
        """The phases inside have only a share of the time left."""
        deadline, now = self._deadline, time.monotonic()
        self._deadline = now + time_share * (deadline - now)
        try:
            yield
        finally:
            self._deadline = deadline

    @property
    def phase_seconds_left(self) -> float:
        return self._phase_deadline - time.monotonic()

    def report(self) -> None:
        if self._report:
            self._report(
                Progress(self._phase, self.evaluations, self._best if self._best < math.inf else None)
            )

    def check_time(self) -> None:
        """A search goes on until it has a first plan."""
        if self.finalists:
            self.check_deadline()
        else:
            self.report()

    def check_deadline(self) -> None:
        self.report()
        if time.monotonic() > self._phase_deadline:
            self._reason = "time limit"
            raise _SpentError

    @property
    def out_of_evaluations(self) -> bool:
        return self.by_phase[self._phase] == self.evaluation_limit

    def count_evaluation(self) -> None:
        self.by_phase[self._phase] += 1
        self.evaluations += 1

    def offer(self, step: Step, phase: str | None = None) -> None:
        phase = self._phase if phase is None else phase
        if phase not in self.finalists or step.score < self.finalists[phase].score:
            self.finalists[phase] = step
            if step.fits != "no":
                self._best = min(self._best, step.seconds)

    def adopt(self, phase: str, step: Step | None, completed: bool, evaluations: int) -> None:
        """A phase that ran elsewhere."""
        if step:
            self.offer(step, phase)
        if completed:
            self.completed.add(phase)
        else:
            self._reason = "time limit"
        self.by_phase[phase] = evaluations
        self.evaluations += evaluations

    def part(self, time_share: float) -> "Budget":
        """For a search of another cluster, whose steps are not this one's finalists."""
        return Budget(time_share * max(0.0, self.seconds_left), self.evaluation_limit, self._report)

    def absorb(self, part: "Budget") -> None:
        self.by_phase += part.by_phase
        self.evaluations += part.evaluations
        self.converged = part.converged
        if part.stopped == "time limit":
            self._reason = part.stopped

    def conclude(self, reason: str) -> None:
        self._reason = reason
