"""Closing the gap on a tiny job: the exact programme, solved until the evaluator agrees with it."""

import math

from hetrl.cost.evaluator import Step
from hetrl.solver.ilp.columns import Catalogue
from hetrl.solver.ilp.exact import Exact
from hetrl.solver.ilp.programme import add_up
from hetrl.solver.ilp.selection import Selection
from hetrl.solver.ilp.sieve import Columns, sieve
from hetrl.solver.ilp.standing import Standing

# A plan this much better rules out enough columns to be worth a fresh programme.
_FRESH_START = 0.97
_FIRST_GAP = 0.2
_LEAST_GROWTH, _MOST_HORIZONS = 1.15, 5


def close_gap(standing: Standing) -> None:
    """The horizon rises from the bound, since a tight one leaves far fewer layouts than a loose one."""
    evaluator, budget = standing.evaluator, standing.budget
    catalogue = Catalogue(evaluator, standing.limit, budget)
    if not standing.has_plan and not (
        (columns := catalogue.columns(math.inf)) and _first_plan(standing, columns)
    ):
        return
    growth = max(_LEAST_GROWTH, (standing.seconds / standing.bound) ** (1 / _MOST_HORIZONS))
    while not standing.settled:
        target = min(standing.horizon, growth * standing.bound)
        if not (columns := catalogue.columns(target)):
            return
        while not standing.rules_out(horizon := min(target, standing.horizon)):
            columns = sieve(evaluator, columns, horizon, budget)
            if not all(columns.values()):
                standing.prove(horizon)
            elif not _improve(standing, columns, horizon):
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


def _improve(standing: Standing, columns: Columns, horizon: float) -> bool:
    """False if the solver ends with neither a plan nor a proof."""
    programme = standing.programme(wide=True)
    selection = Selection(programme, standing.evaluator.topology, columns, standing.limit)
    exact = Exact(selection, standing.evaluator, horizon)
    while (target := min(horizon, standing.horizon)) > _FRESH_START * horizon and not standing.rules_out(
        target
    ):
        programme.require(exact.timetable.step <= target / horizon)
        if not standing.minimise(programme, exact.timetable.step, horizon, standing.settings.gap / 2, target):
            return standing.rules_out(target)
        _offer(standing, step := exact.step())
        exact.learn(step)
    return True


def _offer(standing: Standing, step: Step) -> None:
    standing.budget.count_evaluation()
    standing.budget.offer(step)
