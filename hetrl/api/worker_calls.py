"""The functions that workers run. Documents come and go as bytes, so the server never builds a large one.

Nothing in a document can make them read a file or reach the hub.
"""

import hashlib
import json
import uuid
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from hetrl import comparer, planner
from hetrl.api import limits
from hetrl.api.logs import timestamp
from hetrl.api.schemas import ComparisonRequest, JobKind, PlanRequest, PlanSummary, SearchRequest
from hetrl.api.spec_lines import line_of
from hetrl.arguments import check_prices, read_goal, read_job, read_limits, read_solver
from hetrl.errors import InputError
from hetrl.report.html.document import comparison_view, plan_view, report
from hetrl.report.text import printable
from hetrl.solver.budget import Progress
from hetrl.solver.problem import ILP_SECONDS, SOLVERS
from hetrl.spec.cluster import Cluster
from hetrl.spec.document import parse_document
from hetrl.spec.fields import read_table
from hetrl.spec.limits import PLAN_SIZE, SPEC_SIZE, Size
from hetrl.spec.load import load_cluster, load_comparison, load_plan, load_workload, validated
from hetrl.spec.output import format_json
from hetrl.spec.plan import Plan
from hetrl.spec.wording import counted, show
from hetrl.spec.workload import Workload

SpecKind = Literal["cluster", "workload"]

_REQUEST_MODELS: dict[JobKind, type[SearchRequest]] = {"plan": PlanRequest, "comparison": ComparisonRequest}


class ValidatedSearch(NamedTuple):
    fingerprint: str
    seconds: float  # the sum of its solvers' time limits


class JobResult(NamedTuple):
    document: bytes
    summary: PlanSummary | None = None  # if it is a plan


def validate_search(kind: JobKind, body: bytes) -> ValidatedSearch:
    """Raise any `InputError` that the search would, so that a job is not accepted only to fail."""
    keys = _parse_object(body, limits.REQUEST_SIZE)
    request = validated(_REQUEST_MODELS[kind], keys)
    seconds = _time_limit(request)
    evaluator = read_job(request.cluster, request.workload).evaluator
    if isinstance(request, PlanRequest):
        bounds = read_limits(seconds, request.evaluations, request.seed, request.gap)
        read_goal(read_solver(bounds, request.solver), request.objective, request.max_step_seconds)
        if request.objective == "cost":
            check_prices(evaluator, request.cluster)
    given = {key: value for key, value in keys.items() if value is not None}
    searches = 1 if kind == "plan" else len(SOLVERS) + 1
    return ValidatedSearch(fingerprint([kind, given]), searches * seconds)


def search(kind: JobKind, body: bytes, progress: Callable[[Progress], None]) -> JobResult:
    request = validated(_REQUEST_MODELS[kind], _parse_object(body, limits.REQUEST_SIZE))
    arguments: dict[str, Any] = dict(request, time_limit_seconds=_time_limit(request), progress=progress)
    if kind == "comparison":
        del arguments["solver"]
        return JobResult(comparer.compare(**arguments).to_json().encode())
    plan = planner.plan(**arguments).model_copy(update={"id": uuid.uuid4().hex})
    return JobResult(plan.to_json().encode(), _plan_summary(plan))


def evaluate(body: bytes) -> bytes:
    return planner.evaluate(parse_plan(body)).to_json().encode()


def render_report(stored: bytes) -> bytes:
    """The estimate is made afresh, since the plan may be from an earlier release."""
    return report(planner.evaluate(parse_plan(stored))).encode()


def parse_plan(body: bytes) -> Plan:
    return load_plan(_parse_object(body, PLAN_SIZE), allow_files=False)


def fingerprint(request: object) -> str:
    """The hash that is stored with an Idempotency-Key. It ignores whitespace and the order of keys."""
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()


def _parse_object(body: bytes, limit: Size) -> dict[str, Any]:
    return read_table(parse_document(body, "", limit=limit))


def _time_limit(request: SearchRequest) -> float:
    runs_ilp = isinstance(request, ComparisonRequest) or request.solver == "ilp"
    default = min(ILP_SECONDS, limits.SEARCH_SECONDS) if runs_ilp else limits.SEARCH_SECONDS
    return request.time_limit_seconds or default


def _plan_summary(plan: Plan) -> PlanSummary:
    assert plan.id
    assert plan.estimate
    assert plan.search
    return PlanSummary(
        id=plan.id,
        created_at=timestamp(),
        cluster_name=plan.cluster.name,
        gpus=sum(len(machine.gpus) for machine in plan.cluster.machines),
        actor=plan.workload.models["rollout"].name,
        algorithm=plan.workload.algorithm,
        engine=plan.workload.engine,
        solver=plan.search.solver,
        step_seconds=plan.estimate.step_seconds,
        fits=plan.estimate.fits,
    )


# The rest serve the web page, and return JSON.


def validate_spec(kind: SpecKind, text: bytes) -> str:
    """Return the spec and a summary of it, or else its first error.

    The spec is JSON inside a string, which the page sends on unread: JavaScript would round a seed.
    """
    try:
        data = parse_document(text, "", limit=SPEC_SIZE)
        if not isinstance(data, dict):  # a loader would take a word for a file's name
            found = "is empty" if data is None else f"holds only {show(data)}"
            raise InputError(f"the {kind} {found}; paste its keys as YAML or JSON, or pick an example")
        if kind == "cluster":
            summary = _cluster_summary(load_cluster(data))
        else:
            summary = _workload_summary(load_workload(data, allow_files=False))
    except InputError as error:
        problem = {"detail": error.problem, "field": error.field, "line": line_of(text, error.field)}
        return json.dumps({"spec": None, "summary": None, "problem": problem})
    return json.dumps({"spec": json.dumps(data), "summary": printable(summary), "problem": None})


def render_plan(stored: bytes) -> bytes:
    plan = parse_plan(stored)
    written = plan.to_dict()
    specs = {kind: format_json(written[kind]) for kind in ("cluster", "workload")}
    return json.dumps({"html": plan_view(planner.evaluate(plan)), "specs": specs}).encode()


def render_comparison(stored: bytes) -> str:
    return json.dumps({"html": comparison_view(load_comparison(json.loads(stored)))})


def _cluster_summary(cluster: Cluster) -> str:
    machines = cluster.machines
    gpus, regions = sum(len(each.gpus) for each in machines), {each.region for each in machines}
    return f"{counted(gpus, 'GPU')} on {counted(len(machines), 'node')} in {counted(len(regions), 'region')}"


def _workload_summary(workload: Workload) -> str:
    sequences = counted(workload.prompts_per_step * workload.responses_per_prompt, "sequence")
    actor = workload.models["rollout"].name
    return f"{workload.algorithm.upper()} on {actor}, {workload.mode}, {sequences} a step"
