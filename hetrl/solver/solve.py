"""The solvers by name, and the sequence of searches that `hybrid` and each baseline are."""

from dataclasses import replace

from hetrl.cost.floor import cannot_fit
from hetrl.solver.budget import Budget
from hetrl.solver.goal import Goal
from hetrl.solver.hybrid import HybridSearch
from hetrl.solver.incumbent import Incumbent
from hetrl.solver.problem import Problem, SearchResult, Solver, SolverName
from hetrl.solver.replanning import earlier_starts
from hetrl.solver.restrictions import BASELINES, Restriction
from hetrl.solver.space import Solution

_REPLANNING_EFFORT = 0.2
_FIRST_FIT_SHARE = 0.5  # of the time left. Where nothing fits, the rest is for wider spaces and for advice.
_FEW_GPUS = 32


def solver_named(name: SolverName) -> Solver:
    if name == "ilp":
        from hetrl.solver.ilp.solver import IlpSolver  # slow to import

        return IlpSolver(HybridSolver())
    return HybridSolver() if name == "hybrid" else BaselineSolver(name)


def search(problem: Problem, budget: Budget, restriction: Restriction) -> SearchResult:
    """One restriction of each space in turn, until a plan fits."""
    evaluator, options = problem.evaluator, problem.options
    incumbent, result = Incumbent(options), SearchResult(evaluator)
    for space in problem.spaces(evaluator):
        run = HybridSearch(space, restriction, incumbent, options)
        with budget.phase("first fit", _FIRST_FIT_SHARE, needs_a_plan=True):
            run.first_fit(earlier_starts(space, options.earlier) if options.earlier else ())
        with budget.phase(restriction.name, 1.0 if incumbent.fits else _FIRST_FIT_SHARE):
            if options.effort and (incumbent.fits or run.may_become_feasible):
                run.run(options.effort * (_REPLANNING_EFFORT if options.earlier else 1.0))
        result.space, result.evaluations, result.stopped = space, run.evaluations, run.stopped
        if incumbent.fits or budget.is_spent or cannot_fit(evaluator):
            break
    if budget.interrupted or not incumbent.best:
        incumbent.publish()
    result.best = incumbent.best
    if not result.best and result.space:
        result.why_none = result.space.why_none(restriction.name) or restriction.why_none
    return result


class BaselineSolver:
    def __init__(self, name: str) -> None:
        self._name = name

    def solve(self, problem: Problem, budget: Budget) -> SearchResult:
        """`uniform` runs too, since a plan reports its gain over that."""
        result = search(problem, budget, BASELINES[self._name])
        found = {self._name: result.best}
        if self._name != "uniform":
            found["uniform"] = search(problem, budget, BASELINES["uniform"]).best
        if self._name == "grouped":  # of which a uniform plan is one
            result.best = found["grouped"] = _best(*found.values())
        result.baselines = {} if budget.cut_short else {name: _seconds(own) for name, own in found.items()}
        return result


class HybridSolver:
    """Each search begins when the last has ended, so a time limit only cuts the same sequence short."""

    def solve(self, problem: Problem, budget: Budget) -> SearchResult:
        if problem.options.goal.objective == "cost":
            return self._cheapest(problem, budget)
        return self._quickest(
            problem, budget, with_bound=problem.options.solver == "hybrid" and problem.options.bounds
        )

    def _quickest(self, problem: Problem, budget: Budget, with_bound: bool = False) -> SearchResult:
        options, result = problem.options, search(problem, budget, Restriction())
        if options.baselines and not options.earlier and result.best and result.best.step.violation <= 1:
            if result.space and result.space.inventory.is_large and with_bound:
                from hetrl.solver.ilp.solver import relaxed_bound  # there the floor is far too low

                result.bound = relaxed_bound(result.space, options, result.best, budget)
            self._add_baselines(result, problem, budget)
            self._add_sync_plan(result, problem, budget)
        return result

    def _cheapest(self, problem: Problem, budget: Budget) -> SearchResult:
        """The quickest plan comes first, since it may be the only one within a limit on the step."""
        budget.price_goal = goal = problem.options.goal
        with budget.time_slice(0.5):
            quickest = self._quickest(problem.with_options(goal=Goal("time", goal.max_step_seconds)), budget)
        if not quickest.best or quickest.best.step.violation > 1:
            return quickest
        result = search(problem, budget, Restriction())
        result.best = _best(result.best, quickest.best._replace(loss=goal.loss_of(quickest.best.step)))
        return replace(result, baselines=quickest.baselines)

    def _add_baselines(self, result: SearchResult, problem: Problem, budget: Budget) -> None:
        """Each runs just as it does alone, so the result is never slower than one."""
        found: dict[str, Solution | None] = {}
        for name, restriction in BASELINES.items():
            if budget.is_spent:
                return
            best = search(problem, budget, restriction).best
            found[name] = _best(best, found["uniform"]) if name == "grouped" else best
            result.best = _best(result.best, best)
            if not budget.is_spent:
                result.baselines[name] = _seconds(found[name])

    def _add_sync_plan(self, result: SearchResult, problem: Problem, budget: Budget) -> None:
        """A plan is no slower in async mode than in sync. On few GPUs it is often the best there too."""
        evaluator, goal = problem.evaluator, problem.options.goal
        if not evaluator.asynchronous or len(evaluator.topology.names) > _FEW_GPUS or budget.is_spent:
            return
        if result.space and not result.space.fixed_order:
            best = self._quickest(replace(problem, evaluator=evaluator.in_sync_mode), budget).best
            if best and (step := evaluator.evaluate(best.step.layouts, best.step.order)):
                result.best = _best(result.best, best._replace(loss=goal.loss_of(step), step=step))


def _best(*solutions: Solution | None) -> Solution | None:
    return min(filter(None, solutions), key=lambda solution: solution.loss, default=None)


def _seconds(solution: Solution | None) -> float | None:
    return solution.step.seconds if solution and solution.step.violation <= 1 else None
