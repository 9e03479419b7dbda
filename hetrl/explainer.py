"""What would help a plan most: each change is planned again, and priced."""

from collections.abc import Callable
from typing import NamedTuple

from hetrl import planner
from hetrl.arguments import read_limits
from hetrl.errors import InputError, NoFitError
from hetrl.searches import goal_of, search_again
from hetrl.solver.budget import Budget, Progress, Report
from hetrl.solver.problem import Options
from hetrl.spec.explanation import Explanation, WhatIf
from hetrl.spec.foreign import foreign_needs
from hetrl.spec.load import Source, load_cluster
from hetrl.spec.plan import Plan
from hetrl.what_ifs import Change, changes_for

_FEW_GPUS = 32  # on which a baseline may beat the search, and takes next to no time


class Explained(NamedTuple):
    explanation: Explanation
    plans: list[Plan]  # of its changes


def explain(
    plan: Source | Plan,
    *,
    time_limit_seconds: float | None = None,
    evaluations: int | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Explanation:
    """The step and price that `plan` finds after each of some changes to the cluster or job, best first.

    Each search has the limits to itself. On KeyboardInterrupt it returns the changes that it has planned.
    """
    return explained(
        planner.evaluate(plan), read_limits(time_limit_seconds, evaluations, 0, 0.01), progress
    ).explanation


def explained(plan: Plan, options: Options, progress: Report) -> Explained:
    """Of an evaluated plan."""
    assert plan.estimate
    gpus = sum(len(machine.gpus) for machine in plan.cluster.machines)
    seed = plan.search.seed if plan.search else 0
    options = options._replace(
        goal=goal_of(plan), seed=seed, baselines=gpus <= _FEW_GPUS, bounds=False, advises=False
    )
    changes, found, left_out = changes_for(plan, plan.estimate), list[tuple[WhatIf, Plan]](), list[str]()
    for number, change in enumerate(changes, 1):

        def report(now: Progress, phase: str = f"{number} of {len(changes)}: {change.sentence[:-1]}") -> None:
            assert progress
            progress(now._replace(phase=phase))

        budget = Budget(options.time_limit, report if progress else None)
        try:
            changed = _planned(plan, change, options, budget)
        except (InputError, NoFitError) as error:
            reason = (
                error.problem.partition(";")[0]
                if isinstance(error, InputError)
                else "no plan was found that fits"
            )
            left_out += [f"{change.sentence[:-1]}: {reason}."] * (not budget.interrupted)
        except KeyboardInterrupt:
            budget.cut_short = "interrupted"
        else:
            found += [(_what_if(plan, change, changed), changed)] * (not budget.interrupted)
        if budget.interrupted:
            left_out += [f"{own.sentence[:-1]}: interrupted." for own in changes[number - 1 :]]
            break
    by_price = options.goal.objective == "cost"
    # It is stable, so a change that gains nothing comes after the search with none.
    found.sort(key=lambda own: (by_price * (own[0].price_per_step or 0), own[0].step_seconds))
    explanation = Explanation(
        changes=tuple(what_if for what_if, _ in found),
        step_seconds=plan.estimate.step_seconds,
        price_per_step=plan.estimate.price_per_step,
        objective=options.goal.objective,
        left_out=tuple(left_out),
    )
    return Explained(explanation, [own for _, own in found])


def _planned(plan: Plan, change: Change, options: Options, budget: Budget) -> Plan:
    cluster = (
        load_cluster(plan.cluster.model_dump(mode="json") | dict(change.cluster)) if change.cluster else None
    )
    return search_again(plan, options, cluster, **change.workload).best(options, budget)


def _what_if(plan: Plan, change: Change, changed: Plan) -> WhatIf:
    assert changed.estimate
    engine = changed.workload.engine
    remarks = {
        f"The plan is then for {engine}.": engine != plan.workload.engine,
        f"The {engine} engine cannot run that.": any(foreign_needs(changed.workload))
        and not any(foreign_needs(plan.workload)),
        "It is planned as a workload, not from the launch.": plan.launch and not changed.launch,
        "Its search stopped at the time limit.": changed.search and changed.search.stopped == "time limit",
    }
    return WhatIf(
        change=" ".join([change.sentence, *(remark for remark, applies in remarks.items() if applies)]),
        step_seconds=changed.estimate.step_seconds,
        price_per_step=changed.estimate.price_per_step,
        changes_learning=change.changes_learning,
    )
