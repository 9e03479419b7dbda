"""The solvers that PuLP hands a programme to."""

import math
from contextlib import suppress
from threading import Event
from typing import Any

import highspy
import pulp

from hetrl.errors import InputError
from hetrl.spec.wording import show

_TOLERANCE = 1e-8
_WIDE = {"presolve": "off", "mip_detect_symmetry": False, "mip_heuristic_effort": 0.0} | {
    f"mip_heuristic_run_{name}": False for name in ("rins", "rens", "root_reduced_cost", "feasibility_jump")
}
_INFEASIBLE = (highspy.HighsModelStatus.kInfeasible, highspy.HighsModelStatus.kUnboundedOrInfeasible)
_STOPPED = tuple(getattr(highspy.HighsModelStatus, name) for name in ("kOptimal", "kTimeLimit", "kInterrupt"))


class Highs(pulp.HiGHS):  # type: ignore[misc]
    """PuLP calls a run that hit its time limit optimal, so the outcome is read from HiGHS itself."""

    def __init__(self, seconds: float, gap: float, most: float, wide: bool) -> None:
        options = {"mip_feasibility_tolerance": _TOLERANCE, "objective_bound": most} | (_WIDE if wide else {})
        super().__init__(msg=False, timeLimit=seconds, gapRel=gap, gapAbs=0, **options)
        self.stop, self.bound, self.found = Event(), 0.0, False

    def callSolver(self, lp: Any) -> None:  # noqa: N802
        def watch(event: Any) -> None:
            self.bound = max(self.bound, event.data_out.mip_dual_bound)
            event.interrupt(self.stop.is_set())

        highs = lp.solverModel
        highs.cbMipInterrupt.subscribe(watch)
        highs.run()
        status, info = highs.getModelStatus(), highs.getInfo()
        self.bound = math.inf if status in _INFEASIBLE else info.mip_dual_bound if status in _STOPPED else 0.0
        self.found = info.primal_solution_status == highspy.kSolutionStatusFeasible

    def findSolutionValues(self, lp: Any) -> tuple[int, int]:  # noqa: N802
        if self.found:
            values = list(lp.solverModel.getSolution().col_value)
            for variable in lp.variables():
                variable.varValue = values[variable.index]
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
