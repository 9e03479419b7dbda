"""From a job to its plan: the search, what the plan is set beside, and the record of both."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from hetrl.arguments import check_prices, read_engine, read_job
from hetrl.backends.base import WORTH_MOVING, Backend, ResolvedPlan
from hetrl.backends.registry import backend_of, evaluator_for
from hetrl.cost.constraints import broken_constraints
from hetrl.cost.estimate import estimate
from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.plan_tasks import evaluate_tasks
from hetrl.cost.price import price_per_step
from hetrl.no_fit import no_plan, too_slow
from hetrl.one_type import BestType, best_type, is_one_type
from hetrl.proof import Proof
from hetrl.report.differences import moved
from hetrl.solver.budget import Budget
from hetrl.solver.goal import Goal
from hetrl.solver.problem import FREE_SOLVERS, Options, SearchResult
from hetrl.spec.cluster import Cluster
from hetrl.spec.engines import Engine
from hetrl.spec.foreign import foreign_needs
from hetrl.spec.load import Source, load_cluster, load_workload
from hetrl.spec.plan import ANY_ENGINE, ONE_TYPE, OneType, Plan, Search
from hetrl.spec.workload import Workload

if TYPE_CHECKING:
    from hetrl.backends.verl.arranging import EvaluatedLaunch
    from hetrl.backends.verl.reading import ParsedLaunch

_ONE_TYPE_SHARE = 0.15
_WRITING_SECONDS = 1e-4  # for each GPU, which the search leaves of a time limit


class JobSearch(ABC):
    backend: Backend
    evaluator: Evaluator
    engine: str  # as it was asked for

    @abstractmethod
    def best(self, options: Options, budget: Budget) -> Plan:
        """Raises `NoFitError` if there is none."""

    @abstractmethod
    def plan_of(self, result: SearchResult, options: Options, budget: Budget) -> Plan:
        """Of a search whose best plan fits, on the whole cluster or on a part of it."""

    def _main_share(self, options: Options) -> float:
        """Of a time limit. The rest is for the baseline that the headline needs."""
        return 1 - _ONE_TYPE_SHARE * (_has_baselines(options) and not is_one_type(self.evaluator))

    def _one_type(self, result: SearchResult, options: Options, budget: Budget) -> BestType | None:
        if (
            not (_has_baselines(options) and result.best and result.best.step.violation <= 1)
            or budget.is_spent
        ):
            return None
        if is_one_type(self.evaluator):
            return BestType("", result)
        return best_type(self.backend, self.evaluator, options, budget)

    def _recorded(
        self,
        chosen: ResolvedPlan,
        step: EvaluatedPlan,
        result: SearchResult,
        options: Options,
        budget: Budget,
        one_type: BestType | None = None,
        **more: Any,
    ) -> Plan:
        evaluator, tasks, _ = chosen
        cluster, workload = evaluator.topology.cluster, evaluator.workload
        is_bounded = result.evaluator.workload == workload and result.evaluator.topology.cluster is cluster
        baselines = dict(result.baselines)
        if one_type and one_type.is_complete:
            other = one_type.result and one_type.result.best and one_type.result.best.step
            baselines[ONE_TYPE] = other.seconds if other else None
            if other and one_type.gpus:
                more["one_type"] = OneType(gpus=one_type.gpus, price_per_step=price_per_step(other))
        record = Search(
            **Proof(evaluator, options.goal, result.bound if is_bounded else None).record(step, options.gap),
            solver=options.solver,
            seed=options.seed,
            seconds=budget.seconds_spent,
            evaluations=result.evaluations,
            engine=self.engine,
            time_limit_seconds=options.seconds,
            stopped=result.stopped,
            baselines=baselines,
            moved=moved(options.earlier, cluster, tasks) if options.earlier else (),
            **more,
        )
        figures = estimate(
            evaluator, step, options.goal.objective if options.solver in FREE_SOLVERS else None
        )
        return Plan(cluster=cluster, workload=workload, tasks=tasks, estimate=figures, search=record)


class WorkloadSearch(JobSearch):
    def __init__(
        self, cluster: Source | Cluster, workload: Source | Workload, engine: str | None, options: Options
    ) -> None:
        self.evaluator, self._notes, self.engine = read_job(cluster, workload, engine, options.earlier)
        self.backend = backend_of(self.evaluator.workload)
        if options.goal.objective == "cost":
            check_prices(self.evaluator, cluster)

    def best(self, options: Options, budget: Budget) -> Plan:
        evaluator, goal = self.evaluator, options.goal
        budget.reserve(_WRITING_SECONDS * len(evaluator.topology.names))
        other = self.backend.compared_with if goal.objective == "time" and options.baselines else None
        with budget.time_slice(0.8 if other else 1.0):
            with budget.time_slice(self._main_share(options)):
                result = self.backend.search(evaluator, options, budget)
            result.stopped = result.how_it_stopped(budget)
            one_type = self._one_type(result, options, budget)
        if kept := self._kept(options, result):
            chosen, step = kept
        elif one_type and one_type.result and is_better(one_type.result, result):
            chosen, step = self._resolved(one_type.result)
        elif result.best and goal.allows(result.best.step):
            chosen, step = self._resolved(result)
        else:
            raise no_plan(evaluator, result, options, budget)
        result.stopped = result.how_it_stopped(budget)
        alternatives = alternative(evaluator, other, options, budget) if other else {}
        return self._noted(
            self._recorded(chosen, step, result, options, budget, one_type, alternatives=alternatives)
        )

    def plan_of(self, result: SearchResult, options: Options, budget: Budget) -> Plan:
        return self._noted(self._recorded(*self._resolved(result), result, options, budget))

    def _noted(self, plan: Plan) -> Plan:
        assert plan.estimate
        figures = plan.estimate.model_copy(update={"warnings": (*self._notes, *plan.estimate.warnings)})
        return plan.model_copy(update={"estimate": figures})

    def _resolved(self, result: SearchResult) -> tuple[ResolvedPlan, EvaluatedPlan]:
        assert result.best
        cluster, tasks = self.evaluator.topology.cluster, result.best.space.write(result.best)
        if result.evaluator.topology.cluster is cluster:
            return ResolvedPlan(result.evaluator, tasks), result.best.step
        workload = self.evaluator.workload.model_copy(update={"engine": result.evaluator.workload.engine})
        whole = evaluator_for(cluster, workload)
        return ResolvedPlan(whole, tasks), evaluate_tasks(whole, tasks)

    def _kept(self, options: Options, result: SearchResult) -> tuple[ResolvedPlan, EvaluatedPlan] | None:
        """What is left of the earlier plan, unless the search's is better by enough to be worth a move."""
        if not options.earlier or not (kept := self.backend.reuse(self.evaluator, options.earlier)):
            return None
        step, goal = evaluate_tasks(kept.evaluator, kept.tasks), options.goal
        leeway = min(WORTH_MOVING, options.gap) if options.solver == "hybrid" else 0.0
        is_beaten = result.best and result.best.loss + leeway + 1e-12 < goal.loss_of(step)
        is_allowed = goal.allows(step) and not any(broken_constraints(kept.evaluator, step))
        return (kept, step) if is_allowed and not is_beaten else None


class LaunchSearch(JobSearch):
    def __init__(
        self, cluster: Source | Cluster, launch: "ParsedLaunch", engine: str | None, options: Options
    ) -> None:
        from hetrl.backends.verl.search.from_launch import LaunchPlanner  # which most plans never need

        nodes = load_cluster(cluster)
        if options.goal.objective == "cost":
            check_prices(evaluator_for(nodes, launch.launch.workload), cluster)
        self.backend = self._planner = LaunchPlanner(nodes, launch, read_engine(engine))
        self.evaluator = self._planner.wanted
        self.engine = self.evaluator.workload.engine

    def best(self, options: Options, budget: Budget) -> Plan:
        with budget.time_slice(self._main_share(options)):
            result, best = self._planner.best_launch(options, budget)
        if not options.goal.allows(best.step):
            raise too_slow(result, best.step, options)
        result.stopped = result.how_it_stopped(budget)
        return self._carrying(best, result, options, budget, self._one_type(result, options, budget))

    def plan_of(self, result: SearchResult, options: Options, budget: Budget) -> Plan:
        return self._carrying(self._planner.launch_of(result), result, options, budget, None)

    def _carrying(
        self,
        best: "EvaluatedLaunch",
        result: SearchResult,
        options: Options,
        budget: Budget,
        one_type: BestType | None,
    ) -> Plan:
        chosen = ResolvedPlan(best.evaluator, best.tasks())
        step = evaluate_tasks(chosen.evaluator, chosen.tasks)
        return self._planner.with_launch(
            self._recorded(chosen, step, result, options, budget, one_type), best
        )


def _has_baselines(options: Options) -> bool:
    return options.baselines and options.solver in FREE_SOLVERS and not options.earlier


def goal_of(plan: Plan) -> Goal:
    search = plan.search
    return (
        Goal("cost" if search.objective == "cost" else "time", search.max_step_seconds) if search else Goal()
    )


def search_again(
    plan: Plan, options: Options, cluster: Cluster | None = None, **changes: object
) -> JobSearch:
    """For the job that a plan answers, perhaps on another cluster. With `changes`, a launch is a workload."""
    asked = (plan.search and plan.search.engine) or plan.workload.engine
    if plan.launch and not changes:
        from hetrl.backends.verl.reading import read_saved

        return LaunchSearch(cluster or plan.cluster, read_saved(plan.launch, plan.workload), asked, options)
    keys = (
        plan.workload.model_dump(mode="json") | {"engine": None if asked == ANY_ENGINE else asked} | changes
    )
    return WorkloadSearch(cluster or plan.cluster, load_workload(keys, allow_files=False), None, options)


def is_better(part: SearchResult, whole: SearchResult) -> bool:
    """Than the search of the whole cluster, which is a heuristic. Each has chosen its own engine."""
    if not (part.best and whole.best) or part.evaluator.workload.engine != whole.evaluator.workload.engine:
        return False
    return part.best.loss < whole.best.loss - 1e-9


def alternative(
    evaluator: Evaluator, engine: Engine, options: Options, budget: Budget
) -> dict[str, float | None]:
    """The quickest step that `hybrid` finds for the same job on another engine; None if nothing fits."""
    workload = evaluator.workload.model_copy(update={"engine": engine})
    if budget.is_spent or any(foreign_needs(workload)):
        return {}
    brief = Options(evaluations=options.evaluations, seed=options.seed, baselines=False)
    best = (
        backend_of(workload).search(evaluator_for(evaluator.topology.cluster, workload), brief, budget).best
    )
    if best and best.step.violation <= 1:
        return {engine: best.step.seconds}
    return {} if budget.cut_short else {engine: None}
