"""What workers do for a job: check its request, and search. Every plan that a result names is stored."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hetrl import comparer, explainer, planner
from hetrl.api import limits
from hetrl.api.schemas import ExplanationRequest, JobKind, PlanComparisonRequest, PlanRequest, SearchLimits
from hetrl.api.worker_calls import StoredPlan, fingerprint, parse_object, parse_plan, title, to_store
from hetrl.arguments import read_goal, read_limits, read_solver
from hetrl.errors import InputError
from hetrl.searches import JobSearch, LaunchSearch, WorkloadSearch
from hetrl.solver.budget import Budget, Report
from hetrl.solver.problem import ILP_SECONDS, SOLVERS, Options
from hetrl.spec.limits import PLAN_SIZE
from hetrl.spec.load import load_plan, validated
from hetrl.spec.plan import Plan
from hetrl.what_ifs import MOST_CHANGES

_SEARCHES: dict[JobKind, int] = {"plan": 1, "comparison": len(SOLVERS) + 2, "explanation": MOST_CHANGES}


class ValidatedSearch(NamedTuple):
    fingerprint: str
    seconds: float  # the sum of its searches' time limits
    name: str | None = None
    about_plan_id: str | None = None


class JobResult(NamedTuple):
    document: bytes
    plans: Sequence[StoredPlan]


class _Request(NamedTuple):
    """It is about a job, a plan that it holds, or a stored plan."""

    options: Options
    job: JobSearch | None = None
    name: str | None = None
    plan: Plan | None = None
    plan_id: str | None = None


def validate_search(kind: JobKind, body: bytes) -> ValidatedSearch:
    """Raise any `InputError` that the search would, so that a job is not accepted only to fail."""
    keys = _keys(kind, body)
    request = _read(kind, keys)
    digest = fingerprint([kind, {key: value for key, value in keys.items() if value is not None}])
    return ValidatedSearch(
        digest, _SEARCHES[kind] * (request.options.seconds or 0), request.name, request.plan_id
    )


def search(kind: JobKind, body: bytes, about: bytes | None, progress: Report) -> JobResult:
    """`about` is the stored plan that the request names."""
    options, job, name, plan, _ = _read(kind, _keys(kind, body))
    plan = parse_plan(about) if about else plan
    name = name or (title(plan.workload) if plan else "")
    if plan and kind == "explanation":
        return _explanation(explainer.explained(planner.evaluate(plan), options, progress), name)
    if plan:
        return _comparison(comparer.compared_with(plan, options, progress), name)
    assert job
    if kind == "comparison":
        return _comparison(comparer.compared(job, options, progress), name)
    stored = to_store(job.best(options, Budget(options.time_limit, progress)), name)
    return JobResult(stored.document, [stored])


def _comparison(found: comparer.Compared, name: str) -> JobResult:
    """A row that has an id already is the plan that was asked about."""
    results, plans = [], list[StoredPlan]()
    for result, plan in zip(found.comparison.results, found.plans, strict=True):
        if is_new := plan and not result.plan_id:
            assert plan
            plans.append(to_store(plan, f"{name}, by {result.solver}"))
        results.append(result.model_copy(update={"plan_id": plans[-1].summary.id}) if is_new else result)
    return JobResult(
        found.comparison.model_copy(update={"results": tuple(results)}).to_json().encode(), plans
    )


def _explanation(found: explainer.Explained, name: str) -> JobResult:
    changes = found.explanation.changes
    plans = [to_store(plan, f"{name}: {own.change}") for own, plan in zip(changes, found.plans, strict=True)]
    changes = tuple(
        own.model_copy(update={"plan_id": plan.summary.id}) for own, plan in zip(changes, plans, strict=True)
    )
    return JobResult(found.explanation.model_copy(update={"changes": changes}).to_json().encode(), plans)


def _keys(kind: JobKind, body: bytes) -> dict[str, Any]:
    return parse_object(body, PLAN_SIZE if kind == "explanation" else limits.REQUEST_SIZE)


def _read(kind: JobKind, keys: dict[str, Any]) -> _Request:
    if kind == "explanation" and "tasks" in keys:
        plan = planner.evaluate(load_plan(keys, allow_files=False))
        return _Request(_limits(SearchLimits()), name=title(plan.workload), plan=plan)
    if kind == "explanation":
        asked = validated(ExplanationRequest, keys)
        return _Request(_limits(asked), plan_id=asked.plan_id)
    if kind == "comparison" and "plan_id" in keys:
        about = validated(PlanComparisonRequest, keys)
        return _Request(_limits(about, True, about.seed, about.gap), plan_id=about.plan_id)
    request = validated(PlanRequest, keys)
    options = _limits(request, kind == "comparison" or request.solver == "ilp", request.seed, request.gap)
    options = read_solver(options, request.solver) if kind == "plan" else options
    options = read_goal(options, request.objective, request.max_step_seconds)
    job = _job(request, options)
    return _Request(options, job, request.name or title(job.evaluator.workload))


def _limits(request: SearchLimits, runs_ilp: bool = False, seed: int = 0, gap: float = 0.01) -> Options:
    default = min(ILP_SECONDS, limits.SEARCH_SECONDS) if runs_ilp else limits.SEARCH_SECONDS
    return read_limits(request.time_limit_seconds or default, request.evaluations, seed, gap)


def _job(request: PlanRequest, options: Options) -> JobSearch:
    from hetrl.backends.verl.text.hints import Hints

    hints = {name: value for name in Hints._fields if (value := getattr(request, name)) is not None}
    if request.verl is not None:
        if request.workload:
            raise InputError("is given beside a workload; leave one of them out", "verl")
        from hetrl.backends.verl.reading import read_pasted

        return LaunchSearch(
            request.cluster, read_pasted(request.verl, Hints(**hints)), request.engine, options
        )
    if not request.workload:
        raise InputError("missing; add it, or a launch of verl as `verl`", "workload")
    for name in hints:
        raise InputError("is only for a launch of verl; a workload says it itself", name)
    return WorkloadSearch(request.cluster, request.workload, request.engine, options)
