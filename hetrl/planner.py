"""Find a plan, and evaluate one."""

from collections.abc import Callable
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from hetrl.arguments import (
    check_prices,
    checked_evaluator,
    read_earlier,
    read_engine,
    read_goal,
    read_job,
    read_limits,
    read_solver,
)
from hetrl.backends.base import WORTH_MOVING, ResolvedPlan
from hetrl.backends.registry import backend_of, evaluator_for
from hetrl.completion import complete
from hetrl.cost.constraints import broken_constraints
from hetrl.cost.estimate import estimate
from hetrl.cost.evaluator import EvaluatedPlan, Evaluator
from hetrl.cost.plan_tasks import evaluate_tasks
from hetrl.errors import InputError
from hetrl.no_fit import no_plan, too_slow
from hetrl.proof import Proof, renewed
from hetrl.report.differences import moved
from hetrl.solver.budget import Budget, Progress
from hetrl.solver.problem import Options, SearchResult
from hetrl.spec.cluster import Cluster
from hetrl.spec.engines import Engine
from hetrl.spec.foreign import foreign_needs
from hetrl.spec.load import Source, load_cluster, load_plan, source_name
from hetrl.spec.plan import Plan, Search
from hetrl.spec.wording import within
from hetrl.spec.workload import Workload

if TYPE_CHECKING:
    from hetrl.backends.verl.reading import ParsedLaunch

_WRITING_SECONDS = 1e-4  # for each GPU, which the search leaves of a time limit


def plan(
    cluster: Source | Cluster,
    workload: Source | Workload | None = None,
    *,
    verl: "str | PathLike[str] | ParsedLaunch | None" = None,
    mean_prompt: float | None = None,
    mean_response: float | None = None,
    model: str | None = None,
    reward_model: str | None = None,
    mean_turns: float | None = None,
    tool_seconds: float | None = None,
    max_tool_seconds: float | None = None,
    tool_tokens: float | None = None,
    oversampling: float | None = None,
    reward_tokens: float | None = None,
    reward_seconds: float | None = None,
    image_tokens: float | None = None,
    solver: str = "hybrid",
    engine: str | None = None,
    time_limit_seconds: float | None = None,
    evaluations: int | None = None,
    seed: int = 0,
    gap: float = 0.01,
    warm_start: bool = True,
    backend: str = "highs",
    objective: str = "time",
    max_step_seconds: float | None = None,
    from_plan: Source | Plan | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Plan:
    """The fastest plan that `solver` finds for a workload on a cluster, each a path or a mapping.

    The search stops by itself, at either limit, or on KeyboardInterrupt, and returns its best so far.
    Unless a time limit cuts it short, the same `seed` and `evaluations` give the same plan.
    `engine` overrides the workload's; for verl, only what verl can run is searched. A plan is optimal once
    it is proven to be within `gap` of the best of those that `search.bound_holds_for` names.
    The `ilp` solver stops there, or after a minute if it has no
    time limit; it begins from the hybrid's plan if `warm_start`, and hands its programmes to `backend`.

    `verl` is the path of a launch of verl, in place of a workload. The plan then carries it, with changes to
    its layout alone. A mean length that is not given is its cap, and `model` and `reward_model` give the
    shapes of models whose paths are private. The figures from `mean_turns` to `image_tokens` are as in a
    workload. One that the launch calls for and that is not given is assumed, and widens the likely error.

    With `objective="cost"` it is the plan with the lowest price per step, paying for the nodes that it uses.
    `from_plan` is an earlier plan, perhaps for another cluster: the search is then brief, keeps that plan
    where it is still good, and lists what has changed in `search.moved`.

    Raises `InputError` for a mistake, and `NoFitError` if nothing fits or keeps to `max_step_seconds`.
    """
    options = read_solver(
        read_limits(time_limit_seconds, evaluations, seed, gap), solver, warm_start, backend
    )
    options, budget = read_goal(options, objective, max_step_seconds), Budget(options.time_limit, progress)
    options = options._replace(earlier=None if from_plan is None else read_earlier(options.solver, from_plan))
    if (workload is None) == (verl is None):
        raise InputError("give either a workload or a launch of verl")
    hints: dict[str, Any] = {"mean_prompt": mean_prompt, "mean_response": mean_response}
    hints |= {"model": model, "reward_model": reward_model, "mean_turns": mean_turns}
    hints |= {"tool_seconds": tool_seconds, "max_tool_seconds": max_tool_seconds, "tool_tokens": tool_tokens}
    hints |= {"oversampling": oversampling, "reward_tokens": reward_tokens}
    hints |= {"reward_seconds": reward_seconds, "image_tokens": image_tokens}
    if verl is not None:
        return _for_launch(cluster, verl, hints, engine, options, budget)
    for name, hint in hints.items():
        if hint is not None:
            raise InputError("is only for a launch of verl; a workload says it itself", name)

    assert workload is not None
    evaluator, notes = read_job(cluster, workload, engine, options.earlier)
    if options.goal.objective == "cost":
        check_prices(evaluator, cluster)
    budget.reserve(_WRITING_SECONDS * len(evaluator.topology.names))
    found = _for_workload(evaluator, options, budget)
    assert found.estimate
    figures = found.estimate.model_copy(update={"warnings": (*notes, *found.estimate.warnings)})
    return found.model_copy(update={"estimate": figures})


def _for_workload(evaluator: Evaluator, options: Options, budget: Budget) -> Plan:
    backend, goal = backend_of(evaluator.workload), options.goal
    other = backend.compared_with if goal.objective == "time" else None
    with budget.time_slice(0.8 if other else 1.0):
        result = backend.search(evaluator, options, budget)
    if kept := _kept(evaluator, options, result):
        chosen, step = kept
    elif result.best and goal.allows(result.best.step):
        chosen, step = ResolvedPlan(result.evaluator, result.best.space.write(result.best)), result.best.step
    else:
        raise no_plan(evaluator, result, options, budget)
    result.stopped = result.how_it_stopped(budget)
    alternatives = alternative(evaluator, other, options, budget) if other else {}
    return _plan_of(chosen, step, result, options, budget.seconds_spent, alternatives)


def _kept(
    evaluator: Evaluator, options: Options, result: SearchResult
) -> tuple[ResolvedPlan, EvaluatedPlan] | None:
    """What is left of the earlier plan, unless the search's is better by enough to be worth a move."""
    if not options.earlier or not (kept := backend_of(evaluator.workload).reuse(evaluator, options.earlier)):
        return None
    step, goal = evaluate_tasks(kept.evaluator, kept.tasks), options.goal
    leeway = min(WORTH_MOVING, options.gap) if options.solver == "hybrid" else 0.0
    is_beaten = result.best and result.best.loss + leeway + 1e-12 < goal.loss_of(step)
    is_allowed = goal.allows(step) and not any(broken_constraints(kept.evaluator, step))
    return (kept, step) if is_allowed and not is_beaten else None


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


def _for_launch(
    cluster: Source | Cluster,
    launch: "str | PathLike[str] | ParsedLaunch",
    hints: dict[str, Any],
    engine: str | None,
    options: Options,
    budget: Budget,
) -> Plan:
    from hetrl.backends.verl.reading import ParsedLaunch, read_launch
    from hetrl.backends.verl.search.from_launch import LaunchPlanner
    from hetrl.backends.verl.text.hints import Hints

    nodes = load_cluster(cluster)
    parsed = launch if isinstance(launch, ParsedLaunch) else read_launch(fspath(launch), Hints(**hints))
    if options.goal.objective == "cost":
        check_prices(evaluator_for(nodes, parsed.launch.workload), cluster)
    planner = LaunchPlanner(nodes, parsed, read_engine(engine))
    result, best = planner.best_launch(options, budget)
    if not options.goal.allows(best.step):
        raise too_slow(result, best.step, options)
    result.stopped, chosen = result.how_it_stopped(budget), ResolvedPlan(best.evaluator, best.tasks())
    step = evaluate_tasks(chosen.evaluator, chosen.tasks)
    return planner.with_launch(_plan_of(chosen, step, result, options, budget.seconds_spent, {}), best)


def _plan_of(
    chosen: ResolvedPlan,
    step: EvaluatedPlan,
    result: SearchResult,
    options: Options,
    seconds: float,
    alternatives: dict[str, float | None],
) -> Plan:
    evaluator, tasks, _ = chosen
    cluster, workload = evaluator.topology.cluster, evaluator.workload
    bound = result.bound if result.evaluator.workload.engine == workload.engine else None
    record = Search(
        **Proof(evaluator, options.goal, bound).record(step, options.gap),
        solver=options.solver,
        seed=options.seed,
        seconds=seconds,
        evaluations=result.evaluations,
        stopped=result.stopped,
        baselines=result.baselines,
        alternatives=alternatives,
        moved=moved(options.earlier, cluster, tasks) if options.earlier else (),
    )
    return Plan(
        cluster=cluster, workload=workload, tasks=tasks, estimate=estimate(evaluator, step), search=record
    )


def evaluate(plan: Source | Plan) -> Plan:
    """The plan, from a path or a mapping, with a fresh estimate and the choices that it left out.

    A plan that does not fit is returned too, with `estimate.fits == "no"` and the reason in
    `estimate.warnings`. Raises `InputError` for a mistake.
    """
    loaded = load_plan(plan)
    with within("workload", source=source_name(plan, Plan)):
        evaluator = checked_evaluator(loaded.cluster, loaded.workload)
    evaluator, given, refusals = backend_of(loaded.workload).resolve(evaluator, loaded)
    tasks, step = complete(evaluator, given)
    warnings = [
        *refusals,
        *(f"It breaks a constraint: {each}." for each in broken_constraints(evaluator, step)),
    ]
    figures = estimate(evaluator, step)
    fresh = {
        "workload": evaluator.workload,
        "tasks": tasks,
        "estimate": figures.model_copy(update={"warnings": (*figures.warnings, *warnings)}),
        "search": loaded.search and renewed(loaded.search, evaluator, tasks, step),
    }
    return loaded.model_copy(update=fresh)
