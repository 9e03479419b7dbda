"""The plans that are stored, and the evaluation of any other."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from hetrl.api import work
from hetrl.api.parts import Wired
from hetrl.api.routes.common import USUAL_LIMIT, Cursor, Limit, as_json
from hetrl.api.schema import operation
from hetrl.api.store import plans
from hetrl.spec.limits import PLAN_SIZE

router = APIRouter()


@router.get("/v1/plans", **operation({200: "PlanList"}))
async def list_plans(parts: Wired, limit: Limit = USUAL_LIMIT, cursor: Cursor = "") -> Response:
    """Newest first."""
    return as_json(parts.database.page("plans", limit, cursor))


@router.get("/v1/plans/{id}", **operation({200: "Plan"}, 404))
async def get_plan(id: str, parts: Wired) -> Response:
    """Gives it as it was first given."""
    return as_json(plans.get(parts.database.reader, id))


@router.delete("/v1/plans/{id}", **operation({204: None}, 404, 507))
async def delete_plan(id: str, parts: Wired) -> Response:
    """A run of it goes on."""
    await parts.database.write(plans.delete, id)
    return Response(status_code=204)


@router.get("/v1/plans/{id}/report", **operation({200: "text/html"}, 404, 429))
async def get_report(id: str, parts: Wired) -> Response:
    """One HTML file that works offline, as `hetrl report` writes."""
    return HTMLResponse(await parts.drawings.get(work.draw, id))


@router.post("/v1/evaluations", **operation({200: "Plan"}, takes="Plan"))
async def evaluate_plan(request: Request, parts: Wired) -> Response:
    """Gives the plan with a fresh estimate, whose `fits` says whether it fits. Nothing is stored."""
    async with parts.bodies.read(request, PLAN_SIZE) as body:
        return as_json(await parts.checkers.call(work.evaluate, body))
