"""A mixed-integer programme in PuLP, and what a solver has really proved about it."""

import math
import time
from collections.abc import Iterable
from concurrent.futures import Future
from threading import Thread
from typing import Any, TypeAlias

import pulp

from hetrl.solver.budget import Budget
from hetrl.solver.ilp.backends import Highs, other_solver

Linear: TypeAlias = Any
"""A variable, a sum of them, or a number. PuLP has no types."""

_POLL_SECONDS = 0.05
# How long a solver may go on once it has been told to stop, before it is left to itself.
_GRACE_SECONDS = 1.0


def weighted(terms: Iterable[tuple[Linear, float]]) -> Linear:
    """Of variables that each appear once. It is far quicker than adding them up."""
    return pulp.LpAffineExpression([(variable, float(weight)) for variable, weight in terms if weight])


def add_up(terms: Iterable[Linear]) -> Linear:
    return pulp.lpSum(terms)


def value(expression: Linear) -> float:
    """In the last solution. A variable that no constraint has is 0."""
    return float(expression if isinstance(expression, int | float) else expression.valueOrDefault())


class Programme:
    """Minimises. After `solve`, no solution is under `bound`, which is infinite if there is none."""

    def __init__(self, backend: str, budget: Budget, wide: bool = False) -> None:
        """A `wide` one has thousands of binaries, on which presolving takes far longer than solving."""
        self._backend, self._budget, self._wide = backend, budget, wide
        self._problem = pulp.LpProblem("plan", pulp.LpMinimize)
        self._variables = 0
        self.bound = 0.0

    def number(self, most: float | None = None, category: str = pulp.LpContinuous) -> Linear:
        self._variables += 1
        return self._problem.add_variable(f"x{self._variables}", 0, most, category)

    def whole(self, most: int) -> Linear:
        return self.number(most, pulp.LpInteger)

    def flag(self) -> Linear:
        return self.whole(1)

    def named(self, expression: Linear) -> Linear:
        """A variable for a long sum, which keeps the constraints that use it short."""
        variable = self.number()
        self.require(variable == expression)
        return variable

    def require(self, constraint: Linear) -> None:
        self._budget.check_deadline()
        self._problem += constraint

    def solve(self, objective: Linear, gap: float, most: float = math.inf) -> bool:
        """Whether it found a solution within `most`, in the phase's time.

        The solver has a thread of its own, so that this one sees Ctrl-C.
        """
        self._budget.check_deadline()
        seconds = max(_POLL_SECONDS, self._budget.phase_seconds_left)
        self._problem.setObjective(add_up([objective]))
        highs = self._backend == "highs"
        solver = Highs(seconds, gap, most, self._wide) if highs else other_solver(self._backend, seconds, gap)
        deadline, done = time.monotonic() + seconds, Future[int]()
        thread = Thread(target=self._run, args=(solver, done), daemon=True)
        thread.start()
        try:
            while thread.is_alive() and time.monotonic() < deadline + _GRACE_SECONDS * (not highs):
                thread.join(_POLL_SECONDS)
                self._budget.report()
        finally:
            if highs:
                solver.stop.set()
                thread.join(_GRACE_SECONDS)
                self.bound = max(self.bound, solver.bound)
        if not done.done():
            return False
        done.result()
        if highs:
            return bool(solver.found)
        if time.monotonic() < deadline:
            self.bound = max(self.bound, self._bound_by_status(gap))
        return self._problem.sol_status in (pulp.LpSolutionOptimal, pulp.LpSolutionIntegerFeasible)

    def _run(self, solver: Any, done: Future[int]) -> None:
        try:
            done.set_result(self._problem.solve(solver))
        except Exception as error:
            done.set_exception(error)

    def _bound_by_status(self, gap: float) -> float:
        """PuLP reads no bound from other solvers, so only a run that ended by itself proves anything."""
        if self._problem.status == pulp.LpStatusInfeasible:
            return math.inf
        finished = self._problem.sol_status == pulp.LpSolutionOptimal
        return value(self._problem.objective) * (1 - gap) if finished else 0.0
