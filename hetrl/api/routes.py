"""What each route does."""

import asyncio
import uuid
from collections.abc import Callable
from threading import Event
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from hetrl import comparer, planner
from hetrl.api.bodies import REQUEST_SIZE, parse_plan, parse_plan_request, read_body
from hetrl.api.schema import takes
from hetrl.api.workers import Workers
from hetrl.solver.budget import Progress
from hetrl.solver.solve import SOLVERS
from hetrl.spec.fields import read_choice
from hetrl.spec.limits import PLAN_SIZE
from hetrl.spec.wording import within


def routes(stopping: Event) -> APIRouter:
    router = APIRouter()
    searches, checks = Workers(), Workers()  # apart, so that no mistake or evaluation waits for a search

    async def search(request: Request, solve: Callable[..., str]) -> str:
        body = await read_body(request, REQUEST_SIZE)
        arguments = await checks.run(lambda: parse_plan_request(body, compares=solve is _comparison))
        hang_up = asyncio.ensure_future(request.receive())  # after the body, the only message left
        try:
            return await searches.run(
                lambda: _until(lambda: hang_up.done() or stopping.is_set(), solve, arguments)
            )
        finally:
            hang_up.cancel()

    @router.post("/v1/plans", status_code=201, openapi_extra=takes("PlanRequest", status=201))
    async def create_plan(request: Request) -> Response:
        """Finds the fastest plan that fits, or the cheapest. Nothing is stored, so keep the answer."""
        return Response(await search(request, _plan), 201, media_type="application/json")

    @router.post("/v1/comparisons", openapi_extra=takes("ComparisonRequest", status=200, gives="Comparison"))
    async def compare_solvers(request: Request) -> Response:
        """Runs every solver, each with the request's limits to itself, whichever `solver` it names."""
        return Response(await search(request, _comparison), media_type="application/json")

    @router.post("/v1/evaluations", openapi_extra=takes("Plan", status=200))
    async def evaluate_plan(request: Request) -> Response:
        """Gives the plan with a fresh estimate, whose `fits` says whether it fits."""
        body = await read_body(request, PLAN_SIZE)
        plan = await checks.run(lambda: planner.evaluate(parse_plan(body)).to_json())
        return Response(plan, media_type="application/json")

    @router.get("/healthz")
    async def check_health() -> dict[str, str]:
        """Answers while the service is alive, however busy."""
        return {"status": "ok"}

    return router


def _plan(**arguments: Any) -> str:
    return planner.plan(**arguments).model_copy(update={"id": uuid.uuid4().hex}).to_json()


def _comparison(solver: object = "hybrid", **arguments: Any) -> str:
    with within("solver"):
        read_choice(solver, SOLVERS)
    return comparer.compare(**arguments).to_json()


def _until(unwanted: Callable[[], bool], solve: Callable[..., str], arguments: dict[str, Any]) -> str:
    def interrupt_if_unwanted(_: Progress) -> None:
        if unwanted():
            raise KeyboardInterrupt  # at which the library returns its best so far

    try:
        return solve(**arguments, progress=interrupt_if_unwanted)
    except KeyboardInterrupt:
        raise HTTPException(
            503, "the service stopped before it had a plan; ask again when it is back"
        ) from None
