"""What keeps watch on the service asks."""

from fastapi import APIRouter, Response

from hetrl.api.parts import Wired
from hetrl.api.routes.common import as_json
from hetrl.api.schema import operation

router = APIRouter()


@router.get("/healthz", **operation({200: "Health"}, is_open=True))
async def check_health() -> Response:
    """Answers while the service is alive, however busy. It needs no token."""
    return as_json('{"status":"ok"}')


@router.get("/metrics", **operation({200: "text/plain"}))
async def get_metrics(parts: Wired) -> Response:
    """In Prometheus's text format."""
    return Response(parts.metrics.text(), media_type="text/plain; version=0.0.4")
