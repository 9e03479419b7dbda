"""The public routes. Their docstrings are their descriptions in OpenAPI.

Plans, comparisons and listings may be large, and are already JSON when a worker or the store returns them.
They are sent as they are: `response_model` documents them, and nothing validates them again.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse

from hetrl.api import limits, search_calls, worker_calls
from hetrl.api.context import Context
from hetrl.api.problems import ApiError, not_found, problem_responses, shutting_down
from hetrl.api.request_body import (
    ComparisonRequestBody,
    ExplanationRequestBody,
    ImportRequestBody,
    LimitedBodyRoute,
    PlanBody,
    PlanRequestBody,
    ResumeRequestBody,
    RunRequestBody,
)
from hetrl.api.schemas import Health, ImportedCluster, Job, JobKind, JobList, PlanList, Run, RunList
from hetrl.api.store import queries, run_queries
from hetrl.exporter import Launcher, Target
from hetrl.spec.comparison import Comparison
from hetrl.spec.explanation import Explanation
from hetrl.spec.output import format_json
from hetrl.spec.plan import Plan

router = APIRouter(route_class=LimitedBodyRoute, responses=problem_responses(401, 403, 422, 500))
health_router = APIRouter(responses=problem_responses(403))

_IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        pattern=r"^[ -~]{1,255}$",
        description="1 to 255 ASCII characters. A retry with the same key gets the first request's outcome.",
    ),
]
_Prefer = Annotated[str, Header(description="`respond-async` gives 202 and a job at once.")]
_Limit = Annotated[int, Query(ge=1, le=limits.PAGE_ITEMS, description="The most items to give.")]
_Cursor = Annotated[str, Query(pattern=r"^[0-9]{0,18}$", description="The last page's `next_cursor`.")]
_AfterStep = Annotated[int, Query(ge=0, le=10**15, description="Leaves out the steps up to this one.")]
_Force = Annotated[bool, Query(description="Ends it here even if its cluster does not answer.")]

_DEFAULT_LIMIT = 50
_RESPOND_ASYNC = re.compile(r"(?:^|,)\s*respond-async\s*(?:$|[,;])", re.IGNORECASE)
_LOCATION: dict[str, Any] = {"headers": {"Location": {"required": True, "schema": {"type": "string"}}}}
_BODY_ERRORS = problem_responses(408, 413, 429)
_SEARCH_RESPONSES = {202: _LOCATION | {"model": Job}, **_BODY_ERRORS, **problem_responses(404, 409, 503, 507)}


@router.post(
    "/v1/plans",
    status_code=201,
    response_model=Plan,
    responses={201: _LOCATION, **_SEARCH_RESPONSES},
)
async def create_plan(
    body: PlanRequestBody,
    request: Request,
    context: Context,
    key: _IdempotencyKey = None,
    prefer: _Prefer = "",
) -> Response:
    """Find the fastest plan that fits, or the cheapest, and store it."""
    return await _search("plan", body, request, context, key)


@router.post("/v1/comparisons", response_model=Comparison, responses=_SEARCH_RESPONSES)
async def compare_solvers(
    body: ComparisonRequestBody,
    request: Request,
    context: Context,
    key: _IdempotencyKey = None,
    prefer: _Prefer = "",
) -> Response:
    """Run every solver, each with the request's limits to itself, and store their plans."""
    return await _search("comparison", body, request, context, key)


@router.post("/v1/explanations", response_model=Explanation, responses=_SEARCH_RESPONSES)
async def explain_plan(
    body: ExplanationRequestBody,
    request: Request,
    context: Context,
    key: _IdempotencyKey = None,
    prefer: _Prefer = "",
) -> Response:
    """Plan again after each of the changes that may help a plan most, and store those plans."""
    return await _search("explanation", body, request, context, key)


@router.post("/v1/imports", response_model=ImportedCluster, responses=_BODY_ERRORS)
async def import_cluster(body: ImportRequestBody, context: Context) -> Response:
    """Return the cluster that a tool's output describes. Nothing is stored."""
    return raw_json(await context.document_pool.call(worker_calls.import_cluster, body))


@router.post("/v1/evaluations", response_model=Plan, responses=_BODY_ERRORS)
async def evaluate_plan(body: PlanBody, context: Context) -> Response:
    """Return the plan with a fresh estimate, whose `fits` says whether it fits. Nothing is stored."""
    return raw_json(await context.document_pool.call(worker_calls.evaluate, body))


@router.get("/v1/plans", response_model=PlanList)
async def list_plans(context: Context, limit: _Limit = _DEFAULT_LIMIT, cursor: _Cursor = "") -> Response:
    """List the stored plans, newest first."""
    return raw_json(queries.list_page(context.database.reader, "plans", limit, cursor))


@router.get("/v1/plans/{id}", response_model=Plan, responses=problem_responses(404))
async def get_plan(id: str, context: Context) -> Response:
    """Return a stored plan, byte for byte as it was first sent."""
    return raw_json(queries.get_plan(context.database.reader, id))


@router.delete(
    "/v1/plans/{id}", status_code=204, response_class=Response, responses=problem_responses(404, 507)
)
async def delete_plan(id: str, context: Context) -> None:
    """Delete a stored plan. Its runs go on."""
    await context.database.write(queries.delete_plan, id)


@router.get("/v1/plans/{id}/report", response_class=HTMLResponse, responses=problem_responses(404, 429))
async def get_report(id: str, context: Context) -> Response:
    """Return one HTML file that works offline, as `hetrl report` writes."""
    return HTMLResponse(await context.render_cache.get(worker_calls.render_report, id))


@router.get("/v1/plans/{id}/export", response_model=dict[str, Any], responses=problem_responses(404, 429))
async def export_plan(
    id: str, context: Context, to: Target | None = None, launcher: Launcher = "shell"
) -> Response:
    """Return what `hetrl export --json` prints."""
    plan = queries.get_plan(context.database.reader, id)
    return raw_json(
        format_json((await context.document_pool.call(worker_calls.export, plan, to, launcher)).facts)
    )


@router.get("/v1/jobs", response_model=JobList)
async def list_jobs(context: Context, limit: _Limit = _DEFAULT_LIMIT, cursor: _Cursor = "") -> Response:
    """List the asynchronous and keyed jobs, newest first, without their results."""
    return raw_json(context.jobs.list_page(limit, cursor))


@router.get("/v1/jobs/{id}", response_model=Job, responses=problem_responses(404))
async def get_job(id: str, context: Context) -> Response:
    """Return a job's state and progress, and at the end its result or its problem."""
    return raw_json(_job_json(*context.jobs.get(id)))


@router.delete("/v1/jobs/{id}", response_model=Job, responses=problem_responses(404, 507))
async def cancel_job(id: str, context: Context) -> Response:
    """Cancel a job at once. A finished job stays as it is."""
    await context.jobs.cancel(id)
    return raw_json(_job_json(*context.jobs.get(id)))


@router.post(
    "/v1/runs", status_code=202, responses={202: _LOCATION, **_BODY_ERRORS, **problem_responses(503, 507)}
)
async def start_run(
    body: RunRequestBody, response: Response, context: Context, key: _IdempotencyKey = None
) -> Run:
    """Apply a stored plan to one of the service's Ray clusters, once its GPUs are free."""
    run_id = await context.runs.start(body, key)
    response.headers["Location"] = f"/v1/runs/{run_id}"
    return run_queries.get_run_with_steps(context.database.reader, run_id)


@router.get("/v1/runs", response_model=RunList)
async def list_runs(context: Context, limit: _Limit = _DEFAULT_LIMIT, cursor: _Cursor = "") -> Response:
    """List the runs, newest first, without their steps and logs."""
    return raw_json(queries.list_page(context.database.reader, "runs", limit, cursor))


@router.get("/v1/runs/{id}", responses=problem_responses(404))
async def get_run(id: str, context: Context, after_step: _AfterStep = 0) -> Run:
    """Return a run's state, steps and logs, as the service last read them from Ray."""
    return run_queries.get_run_with_steps(context.database.reader, id, after_step)


@router.delete("/v1/runs/{id}", responses=problem_responses(404, 507))
async def cancel_run(id: str, context: Context, force: _Force = False) -> Run:
    """Cancel a run. It is `cancelling` until Ray has stopped it. A finished run stays as it is."""
    await (context.runs.force_cancel(id) if force else context.runs.cancel(id))
    return run_queries.get_run_with_steps(context.database.reader, id)


@router.post(
    "/v1/runs/{id}/resume",
    status_code=202,
    responses={202: _LOCATION, **_BODY_ERRORS, **problem_responses(404, 409, 503, 507)},
)
async def resume_run(id: str, response: Response, context: Context, body: ResumeRequestBody = None) -> Run:
    """Queue a run that has ended again. It goes on from its last checkpoint, under the same id."""
    await context.runs.resume(id, body.steps if body else None)
    response.headers["Location"] = f"/v1/runs/{id}"
    return run_queries.get_run_with_steps(context.database.reader, id)


@router.get("/metrics", response_class=PlainTextResponse)
async def get_metrics(context: Context) -> Response:
    """Return the metrics in Prometheus's text format."""
    return Response(context.metrics.text(), media_type="text/plain; version=0.0.4")


@health_router.get("/healthz", openapi_extra={"security": []})
async def check_health() -> Health:
    """Answer while the service is alive, however busy. It needs no token."""
    return Health()


def raw_json(document: str | bytes, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(document, status, headers, "application/json")


async def _search(
    kind: JobKind, body: bytes, request: Request, context: Context, key: str | None
) -> Response:
    is_async = any(_RESPOND_ASYNC.search(line) for line in request.headers.getlist("prefer"))
    if not key:  # a retry is answered however full the queue is
        context.jobs.check_capacity()
    search = await context.document_pool.call(search_calls.validate_search, kind, body)
    job_id = await context.jobs.submit(kind, body, search, key, durable=is_async or bool(key))
    if is_async:
        headers = {"Location": f"/v1/jobs/{job_id}", "Preference-Applied": "respond-async"}
        return raw_json(_job_json(*context.jobs.get(job_id)), 202, headers)

    job, result = await context.jobs.wait(job_id, disconnected=request.receive)
    if job.problem:
        raise ApiError(**job.problem.model_dump(exclude_unset=True))
    if job.state == "cancelled":
        raise ApiError(409, f"the job {job.id} was cancelled; to search again, use a new key")
    if not job.finished_at:
        raise shutting_down() if context.jobs.stopping else ApiError(400, "the client disconnected")
    if result is None:
        raise not_found("plan", str(job.plan_id))
    return (
        raw_json(result, 201, {"Location": f"/v1/plans/{job.plan_id}"}) if job.plan_id else raw_json(result)
    )


def _job_json(job: Job, result: bytes | None) -> bytes:
    """Splice the result in, without parsing it."""
    fields = job.model_dump_json(exclude={"result"}).encode().removesuffix(b"}")
    return b'%s,"result":%s}' % (fields, result or b"null")
