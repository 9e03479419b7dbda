"""Find a plan, and evaluate one."""

import time
from collections.abc import Callable
from contextlib import suppress
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from hetrl.backends.verl.search.dispatch import Report, best_seconds, search
from hetrl.cost.estimate import estimate
from hetrl.cost.evaluator import Evaluator
from hetrl.errors import InputError
from hetrl.solver.budget import Progress
from hetrl.solver.completion import complete, is_complete
from hetrl.solver.job import (
    check_prices,
    checked_evaluator,
    read_earlier,
    read_engine,
    read_goal,
    read_ilp_options,
    read_job,
    read_limits,
)
from hetrl.solver.moved import moved
from hetrl.solver.outcome import Limits, Searched
from hetrl.solver.proof import renewed
from hetrl.solver.remedy import no_plan
from hetrl.solver.solve import SOLVERS, Solver
from hetrl.spec.cluster import Cluster
from hetrl.spec.fields import read_choice
from hetrl.spec.load import Source, load_cluster, load_plan, source_name
from hetrl.spec.plan import Plan, Search
from hetrl.spec.wording import within
from hetrl.spec.workload import Workload

if TYPE_CHECKING:
    from hetrl.backends.verl.reading import Reading


def plan(
    cluster: Source | Cluster,
    workload: Source | Workload | None = None,
    *,
    verl: "str | PathLike[str] | Reading | None" = None,
    mean_prompt: float | None = None,
    mean_response: float | None = None,
    model: str | None = None,
    reward_model: str | None = None,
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
    it is proven to be within `gap` of the best. The `ilp` solver stops there, or after a minute if it has no
    time limit; it begins from the hybrid's plan if `warm_start`, and hands its programmes to `backend`.

    `verl` is the path of a launch of verl, in place of a workload. The plan then carries it, with changes to
    its layout alone. A mean length that is not given is its cap, and `model` and `reward_model` give the
    shapes of models whose paths are private.

    With `objective="cost"` it is the plan with the lowest price per step, paying for the nodes that it uses.
    `from_plan` is an earlier plan, perhaps for another cluster: the search is then brief, keeps that plan
    where it is still good, and lists what has changed in `search.moved`.

    Raises `InputError` for a mistake, and `NoFitError` if nothing fits or keeps to `max_step_seconds`.
    """
    began = time.monotonic()
    with within("solver"):
        method: Solver = read_choice(solver, SOLVERS)
    limits = read_ilp_options(
        read_limits(time_limit_seconds, evaluations, seed, gap), method, warm_start, backend
    )
    limits = read_goal(limits, method, objective, max_step_seconds)
    earlier = None if from_plan is None else read_earlier(method, from_plan)
    limits = limits._replace(earlier=earlier)
    if (workload is None) == (verl is None):
        raise InputError("give either a workload or a launch of verl")
    hints: dict[str, Any] = {"mean_prompt": mean_prompt, "mean_response": mean_response}
    hints |= {"model": model, "reward_model": reward_model}
    if verl is not None:
        return _for_launch(cluster, verl, hints, engine, method, limits, progress)
    for name, hint in hints.items():
        if hint is not None:
            raise InputError("is only for a launch of verl; a workload says it itself", name)

    assert workload is not None
    evaluator = read_job(cluster, workload, engine)
    if limits.goal.objective == "cost":
        check_prices(evaluator, cluster)
    restricted = evaluator.workload.engine != "torch"
    if restricted and limits.seconds:  # half is for the plan that it is compared with
        limits = limits._replace(seconds=limits.seconds / 2)
    outcome = _successful(search(evaluator, method, limits, progress))
    return _plan_of(outcome, limits, began, _unrestricted(outcome, limits, progress) if restricted else {})


def _for_launch(
    cluster: Source | Cluster,
    launch: "str | PathLike[str] | Reading",
    hints: dict[str, Any],
    engine: str | None,
    solver: Solver,
    limits: Limits,
    progress: Report,
) -> Plan:
    from hetrl.backends.verl.reading import Reading, read_launch
    from hetrl.backends.verl.search.from_launch import LaunchOutcome
    from hetrl.backends.verl.text.launch_workload import Hints

    began, nodes = time.monotonic(), load_cluster(cluster)
    reading = launch if isinstance(launch, Reading) else read_launch(fspath(launch), Hints(**hints))
    if limits.goal.objective == "cost":
        check_prices(Evaluator(nodes, reading.launch.workload), cluster)
    outcome = LaunchOutcome(nodes, reading, read_engine(engine), solver, limits, progress)
    found = _plan_of(_successful(outcome), limits, began, {})
    assert found.estimate
    estimated = found.estimate.model_copy(update=outcome.notes_beside(found.estimate))
    return found.model_copy(update={"estimate": estimated, "launch": outcome.saved(found.tasks)})


def _successful(outcome: Searched) -> Searched:
    if not outcome.best or not outcome.goal.allows(outcome.best.step):
        raise no_plan(outcome)
    return outcome


def _plan_of(outcome: Searched, limits: Limits, began: float, alternatives: dict[str, float | None]) -> Plan:
    assert outcome.best
    evaluator, step, tasks = outcome.evaluator, outcome.best.step, outcome.best.tasks()
    record = Search(
        alternatives=alternatives,
        **outcome.proof.record(step, limits.ilp.gap),
        solver=outcome.solver,
        seed=limits.seed,
        seconds=time.monotonic() - began,
        evaluations=outcome.evaluations,
        stopped=outcome.budget.stopped,
        baselines=outcome.baselines,
        moved=moved(limits.earlier, evaluator.topology.cluster, tasks) if limits.earlier else (),
    )
    restricted = evaluator.workload.engine != "torch"
    return Plan(
        cluster=evaluator.topology.cluster,
        workload=evaluator.workload,
        tasks=tasks,
        estimate=estimate(evaluator, step),
        search=renewed(record, evaluator, tasks, step) if restricted else record,  # no bound covers experts
    )


def _unrestricted(outcome: Searched, limits: Limits, progress: Report) -> dict[str, float | None]:
    if outcome.budget.stopped != "interrupted" and limits.goal.objective == "time":
        with suppress(KeyboardInterrupt):
            return {"torch": best_seconds(outcome.evaluator, "torch", limits, progress)}
    return {}


def evaluate(plan: Source | Plan) -> Plan:
    """The plan, from a path or a mapping, with a fresh estimate and the choices that it left out.

    A plan that does not fit is returned too, with `estimate.fits == "no"` and the reason in
    `estimate.warnings`. Raises `InputError` for a mistake.
    """
    loaded = load_plan(plan)
    with within("workload", source=source_name(plan, Plan)):
        evaluator = checked_evaluator(loaded.cluster, loaded.workload)
    given, warnings = loaded.tasks, []
    if loaded.workload.engine != "torch" and not loaded.launch:
        from hetrl.backends.verl.expressing import express

        try:  # so that the open choices are made as verl needs them
            found = express(loaded)
            settled = is_complete(given) and given["rollout"].memory_share is not None
            evaluator, given = found.evaluator, given if settled else found.tasks
        except InputError as error:
            warnings.append(f"`hetrl export` would refuse this plan: {error}.")
    tasks, step = complete(evaluator, given)
    figures = estimate(evaluator, step)
    fresh = {
        "workload": evaluator.workload,
        "tasks": tasks,
        "estimate": figures.model_copy(update={"warnings": (*figures.warnings, *warnings)}),
        "search": loaded.search and renewed(loaded.search, evaluator, tasks, step),
    }
    return loaded.model_copy(update=fresh)
