"""A programme in PuLP, and what a solver has really proved about it."""

import math
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from threading import Event, Thread
from typing import Any, TypeAlias

import highspy
import pulp

from hetrl.errors import InputError
from hetrl.solver.budget import Budget
from hetrl.spec.wording import show

Linear: TypeAlias = Any
"""A variable, a sum of them, or a constraint. PuLP has no types."""

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.5  # that a solver may go on once it has been told to stop, before it is left to itself
# The search for plans is the hybrid's job, and on thousands of columns these take longer than the proof.
_HEURISTICS = ("rins", "rens", "root_reduced_cost", "feasibility_jump")
_HIGHS_OPTIONS: dict[str, object] = {f"mip_heuristic_run_{name}": False for name in _HEURISTICS}
_HIGHS_OPTIONS |= {"mip_heuristic_effort": 0.0, "presolve": "off", "mip_detect_symmetry": False}
# Any solution is scored at once, since a better plan prunes more choices than the solver would.
_HIGHS_OPTIONS |= {"mip_max_improving_sols": 1, "mip_feasibility_tolerance": 1e-8}
_STATUS = highspy.HighsModelStatus


def dot(variables: Iterable[Linear], weights: Iterable[float]) -> Linear:
    """Of variables that each appear once. It is far quicker than adding them up."""
    return pulp.LpAffineExpression([term for term in zip(variables, weights, strict=True) if term[1]])


class Mip:
    """Minimises. After `solve`, no solution is under `bound`, which is infinite if there is none."""

    def __init__(self, solver: str, budget: Budget, gap: float, relaxed: bool = False) -> None:
        """A `relaxed` one has no integers, and its solution has dual values."""
        self._solver, self._budget, self._relaxed = solver, budget, relaxed
        self._problem, self._variables = pulp.LpProblem("plan", pulp.LpMinimize), 0
        self.bound, self.gap = 0.0, gap

    def add_var(self, most: float | None = None, integer: bool = False) -> Linear:
        self._variables += 1
        category = pulp.LpInteger if integer and not self._relaxed else pulp.LpContinuous
        return self._problem.add_variable(f"x{self._variables}", 0, most, category)

    def add_binary(self) -> Linear:
        return self.add_var(1, integer=True)

    def add_aux_var(self, expression: Linear, integer: bool = False) -> Linear:
        """A variable for a long sum, which keeps the constraints that use it short."""
        variable = self.add_var(1 if integer else None, integer)
        self.constrain(expression == variable)
        return variable

    def constrain(self, constraint: Linear) -> Linear:
        self._budget.check()
        self._problem += constraint
        return constraint

    def solve(self, objective: Linear, most: float = math.inf) -> bool:
        """Return whether it found a solution within `most`, in the phase's time.

        The solver has a thread of its own, so that this one sees Ctrl-C.
        """
        self._budget.check()
        seconds, gap = max(_POLL_SECONDS, self._budget.seconds_left), self.gap
        self._problem.setObjective(pulp.lpSum([objective]))
        is_highs = self._solver == "highs"
        name = self._solver
        solver = _Highs(seconds, gap, most, self._relaxed) if is_highs else other_solver(name, seconds, gap)
        deadline, done = time.monotonic() + seconds, Future[int]()
        thread = Thread(target=self._run, args=(solver, done), daemon=True)
        thread.start()
        try:
            while thread.is_alive() and time.monotonic() < deadline + _GRACE_SECONDS * (not is_highs):
                thread.join(_POLL_SECONDS)
                self._budget.report()
        finally:
            if is_highs:
                solver.stop.set()
                thread.join(_GRACE_SECONDS)
                self.bound = max(self.bound, solver.bound)
        if not done.done():
            return False
        done.result()
        if is_highs:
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
        return float(self._problem.objective.valueOrDefault()) * (1 - gap) if finished else 0.0


class _Highs(pulp.HiGHS):  # type: ignore[misc]
    """PuLP calls a run that hit its time limit optimal, so the outcome is read from HiGHS itself."""

    def __init__(self, seconds: float, gap: float, most: float, relaxed: bool) -> None:
        options = {} if relaxed else {"objective_bound": most, **_HIGHS_OPTIONS}
        super().__init__(msg=False, timeLimit=seconds, gapRel=gap, gapAbs=0, **options)
        self.stop, self.bound, self.found, self._relaxed = Event(), 0.0, False, relaxed

    def callSolver(self, lp: Any) -> None:  # noqa: N802
        def watch(event: Any) -> None:
            self.bound = max(self.bound, event.data_out.mip_dual_bound)
            event.interrupt(self.stop.is_set())

        highs = lp.solverModel
        highs.cbMipInterrupt.subscribe(watch)
        highs.run()
        status, info = highs.getModelStatus(), highs.getInfo()
        self.found = info.primal_solution_status == highspy.kSolutionStatusFeasible
        if status in (_STATUS.kInfeasible, _STATUS.kUnboundedOrInfeasible):
            self.bound = math.inf
        elif self._relaxed:
            self.found = status == _STATUS.kOptimal
            self.bound = info.objective_function_value * self.found
        else:
            stops = _STATUS.kOptimal, _STATUS.kTimeLimit, _STATUS.kInterrupt, _STATUS.kSolutionLimit
            self.bound = info.mip_dual_bound if status in stops else 0.0

    def findSolutionValues(self, lp: Any) -> tuple[int, int]:  # noqa: N802
        if self.found:
            solution = lp.solverModel.getSolution()
            values, reduced_costs, duals = solution.col_value, solution.col_dual, solution.row_dual
            for variable in lp.variables():
                variable.varValue = values[variable.index]
                variable.dj = reduced_costs[variable.index] if self._relaxed else None
            for constraint in lp.constraints() if self._relaxed else ():
                constraint.pi = duals[constraint.index]
        return pulp.LpStatusNotSolved, pulp.LpSolutionNoSolutionFound


def other_solver(name: str, seconds: float, gap: float) -> Any:
    """`cbc`, or any of PuLP's own names."""
    options = {"msg": False, "timeLimit": seconds, "gapRel": gap}
    solver = None
    if name == "cbc":
        solver = pulp.COIN_CMD(path=pulp.PULP_CBC_CMD.pulp_cbc_path, **options)
    else:
        with suppress(pulp.PulpSolverError, TypeError):
            solver = pulp.getSolver(name.upper(), **options)
    if solver is None or not solver.available():
        raise InputError(
            f"is {show(name)}, which PuLP does not find here; use highs, cbc, "
            "or one that you have installed, such as gurobi or cplex_py"
        )
    return solver
