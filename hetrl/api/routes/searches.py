"""Asking for a plan or a comparison, and the job that finds it."""

import re
from typing import Annotated

from fastapi import APIRouter, Header, Request, Response

from hetrl.api import limits
from hetrl.api.documents import Job
from hetrl.api.parts import Parts, Wired
from hetrl.api.problems import RefusalError, not_found, stopping
from hetrl.api.requests import Kind, check_search
from hetrl.api.routes.common import Key, as_json, joined
from hetrl.api.schema import operation

router = APIRouter()

_Prefer = Annotated[str, Header(description="`respond-async` gives 202 and a job at once.")]
_ASYNC = re.compile(r"(?:^|,)\s*respond-async\s*(?:$|[,;])", re.IGNORECASE)
_FAILURES = (409, 503, 507)


@router.post("/v1/plans", **operation({201: "Plan", 202: "Job"}, 404, *_FAILURES, takes="PlanRequest"))
async def create_plan(request: Request, parts: Wired, key: Key = None, prefer: _Prefer = "") -> Response:
    """Finds the fastest plan that fits, or the cheapest, and stores it."""
    return await _search("plan", request, parts, key)


@router.post(
    "/v1/comparisons", **operation({200: "Comparison", 202: "Job"}, *_FAILURES, takes="ComparisonRequest")
)
async def compare_solvers(request: Request, parts: Wired, key: Key = None, prefer: _Prefer = "") -> Response:
    """Runs every solver, each with the request's limits to itself, whichever `solver` it names."""
    return await _search("comparison", request, parts, key)


@router.get("/v1/jobs/{id}", **operation({200: "Job"}, 404))
async def get_job(id: str, parts: Wired) -> Response:
    """Gives its state and progress, and at the end its result or its problem."""
    return as_json(_with_result(*parts.jobs.get(id)))


@router.delete("/v1/jobs/{id}", **operation({200: "Job"}, 404, 507))
async def cancel_job(id: str, parts: Wired) -> Response:
    """Ends it at once. A job that has finished stays as it is."""
    await parts.jobs.cancel(id)
    return as_json(_with_result(*parts.jobs.get(id)))


async def _search(kind: Kind, request: Request, parts: Parts, key: str | None) -> Response:
    later = any(_ASYNC.search(line) for line in request.headers.getlist("prefer"))
    async with parts.bodies.read(request, limits.REQUEST_SIZE) as body:
        if not key:  # a retry is answered however full the queue is
            parts.jobs.check_room()
        checked = await parts.checkers.call(check_search, kind, body)
        job_id = await parts.jobs.submit(kind, body, checked, key, durable=later or bool(key))
    if later:
        headers = {"Location": f"/v1/jobs/{job_id}", "Preference-Applied": "respond-async"}
        return as_json(_with_result(*parts.jobs.get(job_id)), 202, headers)
    return _outcome(*await parts.jobs.answer(job_id, hang_up=request.receive), parts)


def _outcome(job: Job, result: bytes | None, parts: Parts) -> Response:
    if job.problem:
        raise RefusalError(**job.problem.model_dump(exclude_unset=True))
    if job.state == "cancelled":
        raise RefusalError(409, f"the job {job.id} was cancelled; to search again, use a new key")
    if not job.finished_at:
        raise stopping() if parts.jobs.stopping else RefusalError(400, "the client hung up")
    if result is None:
        raise not_found("plan", str(job.plan_id))
    return as_json(result, 201, {"Location": f"/v1/plans/{job.plan_id}"}) if job.plan_id else as_json(result)


def _with_result(job: Job, result: bytes | None) -> bytes:
    return joined(job, result=result or b"null")
