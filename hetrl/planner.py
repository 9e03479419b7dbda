"""Find a plan, and evaluate one."""

import math
from collections.abc import Callable
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any

from hetrl.arguments import (
    checked_evaluator,
    read_earlier,
    read_goal,
    read_limits,
    read_solver,
)
from hetrl.backends.registry import backend_of
from hetrl.completion import complete
from hetrl.cost.constraints import broken_constraints
from hetrl.cost.estimate import estimate
from hetrl.errors import InputError
from hetrl.proof import renewed
from hetrl.searches import LaunchSearch, WorkloadSearch
from hetrl.solver.budget import Budget, Progress
from hetrl.solver.problem import FREE_SOLVERS
from hetrl.spec.cluster import Cluster
from hetrl.spec.load import Source, load_plan, source_name
from hetrl.spec.plan import Plan
from hetrl.spec.wording import within
from hetrl.spec.workload import Workload

if TYPE_CHECKING:
    from hetrl.backends.verl.reading import ParsedLaunch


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
        from hetrl.backends.verl.reading import ParsedLaunch, read_launch
        from hetrl.backends.verl.text.hints import Hints

        parsed = verl if isinstance(verl, ParsedLaunch) else read_launch(fspath(verl), Hints(**hints))
        return LaunchSearch(cluster, parsed, engine, options).best(options, budget)
    for name, hint in hints.items():
        if hint is not None:
            raise InputError("is only for a launch of verl; a workload says it itself", name)
    assert workload is not None
    return WorkloadSearch(cluster, workload, engine, options).best(options, budget)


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
    search = loaded.search
    figures = estimate(
        evaluator, step, search.objective if search and search.solver in FREE_SOLVERS else None
    )
    if (
        search
        and loaded.estimate
        and not math.isclose(loaded.estimate.step_seconds, step.seconds, rel_tol=1e-3)
    ):
        # The specs, the tasks or the cost model have changed, and the other plans are not here to cost again.
        search = search.model_copy(update={"is_outdated": True})
    fresh = {
        "workload": evaluator.workload,
        "tasks": tasks,
        "estimate": figures.model_copy(update={"warnings": (*figures.warnings, *warnings)}),
        "search": search and renewed(search, evaluator, tasks, step),
    }
    return loaded.model_copy(update=fresh)
