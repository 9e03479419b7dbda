"""Every solver on one job, side by side."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from hetrl import planner
from hetrl.arguments import read_goal, read_limits
from hetrl.backends.registry import evaluator_for
from hetrl.cost.evaluator import EvaluatedPlan
from hetrl.cost.peak_memory import highest_peak
from hetrl.cost.plan_tasks import evaluate_tasks
from hetrl.no_fit import no_plan
from hetrl.one_type import best_type
from hetrl.proof import Proof, bound_of
from hetrl.report.differences import differences
from hetrl.searches import JobSearch, WorkloadSearch, goal_of, search_again
from hetrl.solver.budget import Budget, Progress, Report
from hetrl.solver.goal import Goal
from hetrl.solver.problem import FREE_SOLVERS, SOLVERS, Options, SearchResult, SolverName
from hetrl.spec.cluster import Cluster
from hetrl.spec.comparison import Comparison, Difference, Result
from hetrl.spec.load import Source
from hetrl.spec.plan import ONE_TYPE, Plan
from hetrl.spec.workload import Workload

_FIGURES = {"step_seconds", "likely_error", "tokens_per_second", "price_per_step"}


class Compared(NamedTuple):
    comparison: Comparison
    plans: list[Plan | None]  # of its results


class _Row(NamedTuple):
    result: Result
    plan: Plan | None = None  # if it has one that fits
    step: EvaluatedPlan | None = None


def compare(
    cluster: Source | Cluster,
    workload: Source | Workload,
    *,
    time_limit_seconds: float | None = None,
    evaluations: int | None = None,
    seed: int = 0,
    gap: float = 0.01,
    objective: str = "time",
    max_step_seconds: float | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Comparison:
    """What `plan` gives with each solver, and on one type of GPU in one region.

    Each has the limits to itself. On KeyboardInterrupt it returns the results that it has. Raises
    `InputError` for a mistake, and `NoFitError` if the hybrid solver finds nothing that fits.
    """
    options = read_goal(read_limits(time_limit_seconds, evaluations, seed, gap), objective, max_step_seconds)
    return compared(WorkloadSearch(cluster, workload, None, options), options, progress).comparison


def compared_with(plan: Plan, options: Options, progress: Report) -> Compared:
    """For the job and the objective that a plan answers. The plan itself is its solver's row."""
    options = options._replace(goal=goal_of(plan))
    return compared(search_again(plan, options), options, progress, planner.evaluate(plan))


def compared(job: JobSearch, options: Options, progress: Report, given: Plan | None = None) -> Compared:
    runs = _Runs(job, options, progress)
    found = runs.given(given) if given else {}
    try:
        for solver in (solver for solver in SOLVERS if solver != "ilp" and solver not in found):
            found[solver] = runs.solver(solver)
        found[ONE_TYPE] = runs.one_type()
        found["hybrid"] = runs.no_worse_than(found["hybrid"], found[ONE_TYPE])
        if (
            "ilp" not in found
        ):  # last, since people may not wait for it. Its warm start has only part of the time.
            found["ilp"] = runs.no_worse_than(runs.solver("ilp"), found["hybrid"])
    except KeyboardInterrupt:
        if not found:
            raise
    uniform = found["uniform"].result.step_seconds if "uniform" in found else None
    rows = []
    for name in dict.fromkeys((*SOLVERS, ONE_TYPE, *found)):
        row = found.get(name, _Row(Result(solver=name, seconds=0, note="interrupted before it had a plan")))
        if row.step:
            figures = {
                "gain_over_uniform": uniform and uniform / row.step.seconds,
                "gap": runs.proof.gap(row.step),
            }
            row = row._replace(result=row.result.model_copy(update=figures))
        rows.append(row)
    comparison = Comparison(
        results=tuple(row.result for row in rows),
        difference=_difference(found, runs.proof, options),
        **options.goal._asdict(),
    )
    return Compared(comparison, [row.plan for row in rows])


def _difference(found: Mapping[str, _Row], proof: Proof, options: Options) -> Difference | None:
    """Of `ilp`'s plan from `hybrid`'s."""
    heuristic, exact = (found[name].step if name in found else None for name in FREE_SOLVERS)
    if not heuristic or not exact:
        return None
    before, after = map(options.goal.value, (heuristic, exact))
    saving = 1 - after / before if before else 0.0  # negative only where it buys a safer fit
    return Difference(
        optimal=proof.is_optimal(exact, options.gap),
        saving=saving,
        most_saving=proof.gap(heuristic),
        beyond_error=saving > (found["hybrid"].result.likely_error or 0),
        changes=tuple(differences(heuristic, exact)),
    )


class _Runs:
    def __init__(self, job: JobSearch, options: Options, progress: Report) -> None:
        self._job, self._options, self._progress = job, options, progress
        self.proof = Proof(job.evaluator, options.goal)
        self._interrupted, self._given = False, list[Plan]()

    def given(self, plan: Plan) -> dict[str, _Row]:
        name = plan.search.solver if plan.search else "typed"
        if plan.search and name == "ilp":
            self.proof = Proof(self._job.evaluator, self._options.goal, bound_of(plan.search))
        self._given.append(plan)
        return {name: self._row(name, plan, plan.search.seconds if plan.search else 0)}

    def solver(self, solver: SolverName) -> _Row:
        """The baselines search only for the shortest step."""
        options = self._options._replace(
            solver=solver, goal=self._options.goal if solver in FREE_SOLVERS else Goal()
        )
        budget = self._budget(options)
        found = self._job.backend.search(self._job.evaluator, options, budget)
        self._interrupted = budget.interrupted
        if solver == "ilp":
            self.proof = Proof(found.evaluator, options.goal, found.bound)
        if found.best and options.goal.allows(found.best.step):
            return self._found(solver, found, options, budget)
        if self._interrupted or (solver == "hybrid" and not self._given):
            raise no_plan(self._job.evaluator, found, options, budget)
        why = str(highest_peak(found.evaluator.topology, found.best.step)) if found.best else found.why_none
        why = "its step is over the limit" if found.best and found.best.step.violation <= 1 else why
        return _Row(Result(solver=solver, seconds=budget.seconds_spent, note=why))

    def one_type(self) -> _Row:
        options = self._options._replace(solver="hybrid")
        gpus, found, is_complete = best_type(
            self._job.backend, self._job.evaluator, options, budget := self._budget(options)
        )
        self._interrupted = budget.interrupted
        if found:
            return self._found(ONE_TYPE, found, options, budget, gpus)
        note = (
            "no one type of GPU in one region can hold it" if is_complete else "stopped before it had a plan"
        )
        return _Row(Result(solver=ONE_TYPE, seconds=budget.seconds_spent, note=note))

    def no_worse_than(self, row: _Row, other: _Row) -> _Row:
        """As in `plan`, a solver keeps another's plan that it has seen, if that is better."""
        loss = self._options.goal.loss_of
        if not (other.plan and other.step) or any(row.plan is own for own in self._given):
            return row
        if (
            row.plan
            and row.step
            and (loss(row.step) <= loss(other.step) or row.plan.workload != other.plan.workload)
        ):
            return row
        return self._row(row.result.solver, other.plan, row.result.seconds)

    def _budget(self, options: Options) -> Budget:
        if self._interrupted:
            raise KeyboardInterrupt
        return Budget(options.time_limit, self._progress)

    def _found(self, name: str, found: SearchResult, options: Options, budget: Budget, *notes: str) -> _Row:
        found.stopped = found.how_it_stopped(budget)
        return self._row(name, self._job.plan_of(found, options, budget), budget.seconds_spent, *notes)

    def _row(self, name: str, plan: Plan, seconds: float, *notes: str) -> _Row:
        assert plan.estimate
        step, stopped = (
            evaluate_tasks(evaluator_for(plan.cluster, plan.workload), plan.tasks),
            plan.search and plan.search.stopped,
        )
        remarks = {
            "barely fits": step.fits == "marginal",
            "does not fit": step.fits == "no",
            "over the limit on the step": step.seconds > self._options.goal.limit,
            "stopped at the time limit": stopped == "time limit",
            "interrupted": stopped == "interrupted",
        }
        note = "; ".join([*notes, *(remark for remark, applies in remarks.items() if applies)])
        figures = plan.estimate.model_dump(include=_FIGURES)
        return _Row(Result(solver=name, seconds=seconds, note=note, plan_id=plan.id, **figures), plan, step)
