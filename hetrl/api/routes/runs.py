"""Applying a plan, and following the run."""

import json
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from hetrl.api import limits
from hetrl.api.parts import Parts, Wired
from hetrl.api.requests import parse_run_request
from hetrl.api.routes.common import USUAL_LIMIT, Cursor, Key, Limit, as_json, joined
from hetrl.api.schema import operation
from hetrl.api.store import runs

router = APIRouter()

_AfterStep = Annotated[int, Query(ge=0, le=10**15, description="Leaves out the steps up to this one.")]
_Force = Annotated[bool, Query(description="Ends it here even if its cluster does not answer.")]


@router.post("/v1/runs", **operation({202: "Run"}, 503, 507, takes="RunRequest"))
async def start_run(request: Request, parts: Wired, key: Key = None) -> Response:
    """Applies a stored plan to one of the service's Ray clusters."""
    async with parts.bodies.read(request, limits.RUN_REQUEST_SIZE) as body:
        run_id = await parts.tracker.start(parse_run_request(body), key)
    return as_json(_document(parts, run_id), 202, {"Location": f"/v1/runs/{run_id}"})


@router.get("/v1/runs", **operation({200: "RunList"}))
async def list_runs(parts: Wired, limit: Limit = USUAL_LIMIT, cursor: Cursor = "") -> Response:
    """Newest first, without steps and logs."""
    return as_json(parts.database.page("runs", limit, cursor))


@router.get("/v1/runs/{id}", **operation({200: "Run"}, 404))
async def get_run(id: str, parts: Wired, after_step: _AfterStep = 0) -> Response:
    """Gives its state, steps and logs, as the service last read them from Ray."""
    return as_json(_document(parts, id, after_step))


@router.delete("/v1/runs/{id}", **operation({200: "Run"}, 404, 507))
async def cancel_run(id: str, parts: Wired, force: _Force = False) -> Response:
    """It is `cancelling` until Ray has stopped it, which frees its GPUs. A finished run stays as it is."""
    await (parts.tracker.give_up(id) if force else parts.tracker.cancel(id))
    return as_json(_document(parts, id))


def _document(parts: Parts, run_id: str, after_step: int = 0) -> bytes:
    stored, steps = (
        runs.get(parts.database.reader, run_id),
        runs.steps(parts.database.reader, run_id, after_step),
    )
    return joined(stored.run, steps=f"[{','.join(steps)}]".encode(), logs=json.dumps(stored.logs).encode())
