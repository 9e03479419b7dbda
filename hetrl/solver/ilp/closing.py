"""Closing the gap on a tiny job: the exact programme, solved until the evaluator agrees with it."""

import math

from hetrl.cost.evaluator import Step
from hetrl.solver.ilp.columns import all_columns
from hetrl.solver.ilp.exact import Exact
from hetrl.solver.ilp.programme import add_up
from hetrl.solver.ilp.selection import Selection
from hetrl.solver.ilp.sieve import Columns, sieve
from hetrl.solver.ilp.standing import Standing

# A plan this much better rules out enough columns to be worth a fresh programme.
_FRESH_START = 0.97
_FIRST_GAP = 0.2


def close_gap(standing: Standing) -> None:
    evaluator, budget = standing.evaluator, standing.budget
    columns = all_columns(evaluator, standing.limit, standing.horizon, budget)
    if not columns or not (standing.has_plan or _first_plan(standing, columns)):
        return
    while not standing.settled:
        columns = sieve(evaluator, columns, standing.horizon, budget)
        if not all(columns.values()):
            standing.prove(standing.horizon)
        elif not _improve(standing, columns):
            return


def _first_plan(standing: Standing, columns: Columns) -> bool:
    """With no plan there is no horizon, so this programme has memory alone."""
    if not all(columns.values()):
        standing.prove(math.inf)
        return False
    evaluator, programme = standing.evaluator, standing.programme(wide=True)
    selection = Selection(programme, evaluator.topology, columns, standing.limit)
    longest = max(column.like.seconds for own in columns.values() for column in own)
    seconds = add_up(selection.of(task, lambda column: column.like.seconds / longest) for task in columns)
    while programme.solve(seconds, _FIRST_GAP):
        chosen, offload = selection.chosen()
        layouts = {task: column.layout for task, column in chosen.items()}
        _offer(standing, evaluator.step(layouts, list(layouts), evaluator.workload.mode == "async", offload))
        if standing.has_plan:
            return True
        programme.require(selection.differences(chosen, offload) >= 1)  # it fitted only by rounding
    if programme.bound == math.inf:
        standing.prove(math.inf)
    return False


def _improve(standing: Standing, columns: Columns) -> bool:
    """False once the solver finds nothing more."""
    horizon, programme = standing.horizon, standing.programme(wide=True)
    selection = Selection(programme, standing.evaluator.topology, columns, standing.limit)
    exact = Exact(selection, standing.evaluator, horizon)
    while not standing.settled and (most := standing.horizon / horizon) > _FRESH_START:
        programme.require(exact.timetable.step <= most)
        if not standing.minimise(programme, exact.timetable.step, horizon, standing.settings.gap / 2, most):
            return False
        _offer(standing, step := exact.step())
        exact.learn(step)
    return True


def _offer(standing: Standing, step: Step) -> None:
    standing.budget.count_evaluation()
    standing.budget.offer(step)
