"""One solver's run, from a job and its limits to the best step on the true figures."""

import math
from collections.abc import Callable
from typing import NamedTuple

from hetrl.cost.evaluator import Evaluator, Step
from hetrl.solver.budget import Budget, Progress
from hetrl.solver.ilp.settings import DEFAULT_SECONDS, Settings
from hetrl.solver.proof import Proof, quick_proof, stronger_proof
from hetrl.solver.solve import Phases, Solver
from hetrl.solver.writing import finish

_BASELINES = ("uniform", "split", "grouped")
_NO_PLAN_OF_ITS_KIND = {
    "ilp": "it found none in time, and has not proved that there is none",
    "uniform": "no tensor and pipeline degrees put every task on all of these GPUs",
    "split": "it needs two sets of GPUs, each of one type in one region, that can hold their tasks",
    "grouped": "no disjoint groups were found that use all of these GPUs",
}


class Limits(NamedTuple):
    seconds: float | None
    evaluations: int | None
    seed: int
    ilp: Settings = Settings()


class Outcome:
    """`best` is the step to write down and the same step as it costs when read back. It may not fit."""

    def __init__(
        self,
        evaluator: Evaluator,
        solver: Solver,
        limits: Limits,
        progress: Callable[[Progress], None] | None,
        known: Step | None = None,
    ) -> None:
        """Runs the solver, whose result is no worse than a step that is `known` already.

        A KeyboardInterrupt ends it, and is raised again only if nothing fits yet.
        """
        seconds = DEFAULT_SECONDS if solver == "ilp" and limits.seconds is None else limits.seconds
        self.evaluator, self.solver = evaluator, solver
        self.budget = Budget(seconds, limits.evaluations, progress)
        if known:
            self.budget.offer(known)
        self._bounds: dict[float, float] = {}
        try:
            self._run(limits)
        except KeyboardInterrupt:
            if all(step.fits == "no" for step in self.budget.finalists.values()):
                raise
            self.budget.conclude("interrupted")
        self._finished = {phase: finish(evaluator, step) for phase, step in self.budget.finalists.items()}
        own = [pair for phase, pair in self._finished.items() if solver != "split" or phase == "split"]
        self.best: tuple[Step, Step] | None = min(own, key=lambda pair: pair[1].score, default=None)

    def _run(self, limits: Limits) -> None:
        if self.solver != "ilp":
            Phases(self.evaluator, self.budget, limits.seed).run(self.solver)
            return
        from hetrl.solver.ilp.solver import Ilp  # slow to import

        ilp = Ilp(self.evaluator, self.budget, limits.seed, limits.ilp)
        self._bounds = ilp.standing.bounds
        ilp.run()

    @property
    def proof(self) -> Proof:
        return stronger_proof(self.evaluator, self._bounds) if self._bounds else quick_proof(self.evaluator)

    @property
    def nothing_fits(self) -> bool:
        """Whether that is proven."""
        return self._bounds.get(1.0) == math.inf

    @property
    def evaluations(self) -> int:
        """Of the solver's own phases."""
        return sum(
            n for phase, n in self.budget.by_phase.items() if phase in (self.solver, f"{self.solver}, exact")
        )

    @property
    def why_none(self) -> str:
        return _NO_PLAN_OF_ITS_KIND[self.solver]

    @property
    def baselines(self) -> dict[str, float | None]:
        """The step time of each baseline that ran to its end; None if it has no plan that fits."""
        seconds: dict[str, float | None] = {}
        for name in _BASELINES:
            if name in self.budget.completed:
                phases = ("grouped", "uniform") if name == "grouped" else (name,)
                own = [self._finished[phase][1] for phase in phases if phase in self._finished]
                best = min(own, key=lambda step: step.score, default=None)
                seconds[name] = best.seconds if best and best.fits != "no" else None
        return seconds
