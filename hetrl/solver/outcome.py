"""One solver's run, from a job and its limits to the best step on the true figures."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from hetrl.cost.evaluator import Evaluator, Step
from hetrl.solver.budget import Budget, Progress
from hetrl.solver.cheapest.purchases import Market, Purchase
from hetrl.solver.cheapest.shopper import Shopper
from hetrl.solver.earlier import kept_tasks
from hetrl.solver.goal import Goal
from hetrl.solver.ilp.settings import DEFAULT_SECONDS, Settings
from hetrl.solver.proof import Proof, quick_proof, stronger_proof
from hetrl.solver.solve import BASELINES, Phases, Solver
from hetrl.solver.writing import Found
from hetrl.spec.cluster import Cluster
from hetrl.spec.plan import Plan
from hetrl.spec.workload import Workload

# An earlier plan stays as it is unless another is better by this share.
WORTH_MOVING = 0.005
_WARM_START = 0.4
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
    goal: Goal = Goal()
    earlier: Plan | None = None  # with every choice made


class Searched(Protocol):
    """What is read of a finished search, whatever its engine."""

    evaluator: Evaluator
    solver: Solver
    goal: Goal
    budget: Budget
    best: Found | None

    @property
    def proof(self) -> Proof: ...
    @property
    def nothing_fits(self) -> bool: ...
    @property
    def evaluations(self) -> int: ...
    @property
    def why_none(self) -> str: ...
    @property
    def baselines(self) -> dict[str, float | None]: ...
    @staticmethod
    def fits(cluster: Cluster, workload: Workload) -> bool: ...


class Outcome:
    """Its `best` may not fit."""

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
        self.evaluator, self.solver, self.goal = evaluator, solver, limits.goal
        self.budget = Budget(seconds, limits.evaluations, progress)
        if known:
            self.budget.offer(known)
        self._bounds: Callable[[], Mapping[float, float]] = dict
        self._bought: Mapping[Purchase, Found] = {}
        try:
            (self._quickest if self.goal.objective == "time" else self._cheapest)(limits)
        except KeyboardInterrupt:
            steps = *self.budget.finalists.values(), *(found.step for found in self._bought.values())
            if all(step.fits == "no" for step in steps):
                raise
            self.budget.conclude("interrupted")
        self._finished = {
            phase: Found.of_step(evaluator, step) for phase, step in self.budget.finalists.items()
        }
        own = [found for phase, found in self._finished.items() if solver != "split" or phase == "split"]
        self.best = min(
            [*own, *self._bought.values()], key=lambda found: self.goal.score(found.step), default=None
        )
        if limits.earlier and (tasks := kept_tasks(evaluator, limits.earlier)):
            kept = Found.of_tasks(evaluator, tasks)
            self.best = kept if self._suffices(kept.step, limits) else self.best

    @staticmethod
    def fits(cluster: Cluster, workload: Workload) -> bool:
        """Whether a simple plan does."""
        return bool(Phases(Evaluator(cluster, workload), Budget(), seed=0).first_fit())

    def _suffices(self, kept: Step, limits: Limits) -> bool:
        if not self.best:
            return True
        (*rank, value, _), (*best_rank, least, _) = map(self.goal.score, (kept, self.best.step))
        leeway = min(WORTH_MOVING, limits.ilp.gap) if self.solver == "hybrid" else 0.0
        return (rank, value) <= (best_rank, (1 + leeway) * least)

    def _quickest(self, limits: Limits) -> None:
        phases = Phases(
            self.evaluator, self.budget, limits.seed, limits.earlier.tasks if limits.earlier else None
        )
        if self.solver != "ilp":
            phases.run(self.solver)
            return
        from hetrl.solver.ilp.solver import Ilp  # slow to import

        ilp = Ilp(self.evaluator, phases, limits.ilp)
        self._bounds = lambda: ilp.standing.bounds
        ilp.run()

    def _cheapest(self, limits: Limits) -> None:
        shopper = Shopper(Market(self.evaluator), self.budget, self.goal, limits.seed)
        self._bought = shopper.found
        if self.solver != "ilp":
            shopper.run()
            return
        from hetrl.solver.cheapest.proving import Prover  # slow to import

        prover = Prover(shopper, limits.ilp)
        self._bounds = lambda: prover.bounds
        if limits.ilp.warm_start:
            with self.budget.hurried(_WARM_START):
                shopper.run()
        prover.run()

    @property
    def proof(self) -> Proof:
        if bounds := self._bounds():
            return stronger_proof(self.evaluator, self.goal, bounds)
        return quick_proof(self.evaluator, self.goal)

    @property
    def nothing_fits(self) -> bool:
        """Whether that is proven."""
        return self._bounds().get(1.0) == math.inf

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
        for name in BASELINES:
            if name in self.budget.completed:
                phases = ("grouped", "uniform") if name == "grouped" else (name,)
                own = [self._finished[phase].step for phase in phases if phase in self._finished]
                best = min(own, key=lambda step: step.score, default=None)
                seconds[name] = best.seconds if best and best.fits != "no" else None
        return seconds
