"""The OpenAPI description of the bodies, which FastAPI cannot derive: the routes pass them on as bytes."""

from collections.abc import Mapping
from functools import cache
from typing import Any, get_args

from fastapi import Response
from pydantic.json_schema import models_json_schema

from hetrl.api import limits
from hetrl.api.documents import Job, PlanList, Run, RunList
from hetrl.api.examples import EXAMPLES
from hetrl.api.problems import MEDIA_TYPE
from hetrl.api.requests import RunRequest
from hetrl.solver.goal import Objective
from hetrl.solver.solve import SOLVERS

_REFERENCE = "#/components/schemas/{model}"
_GOAL = {
    "objective": {"type": "string", "enum": list(get_args(Objective)), "default": "time"},
    "max_step_seconds": {"type": "number", "minimum": 1e-9, "maximum": 1e12},
}
_MEANINGS = {
    200: "Done",
    201: "Found and stored",
    202: "Accepted; Location says where to ask",
    204: "Deleted",
    401: "The token is missing or wrong",
    403: "The Host or Origin is foreign",
    404: "There is nothing with this id",
    408: "The body took too long to arrive",
    409: "The job with this Idempotency-Key was cancelled",
    413: "The body is too large",
    422: "Bad input, or nothing fits",
    429: "Too many requests are waiting",
    500: "A worker crashed, or the service failed",
    503: "The service is stopping, or Ray is out of reach",
    507: "The service's disk is full",
}
_HEADERS = {201: ("Location", "string"), 202: ("Location", "string"), 429: ("Retry-After", "integer")}


def operation(
    gives: Mapping[int, str | None], *failures: int, takes: str | None = None, is_open: bool = False
) -> dict[str, Any]:
    """The arguments that describe a route. `gives` has each status's schema, or its media type."""
    usual = (403,) if is_open else (401, 403, 422, 500, *((408, 413, 429) if takes else ()))
    answers = {**gives, **dict.fromkeys(sorted({*usual, *failures}), "Problem")}
    extra: dict[str, Any] = {"security": []} if is_open else {}
    if takes:
        extra["requestBody"] = {"required": True, "content": _content(takes, example=True)}
    return {
        "status_code": min(gives),
        "response_class": Response,
        "responses": {status: _response(status, name) for status, name in answers.items()},
        "openapi_extra": extra,
    }


@cache
def components() -> dict[str, Any]:
    models = [(model, "serialization") for model in (PlanList, Run, RunList)]
    found: dict[str, Any] = models_json_schema(models, ref_template=_REFERENCE)[1]["$defs"]  # type: ignore[arg-type]
    job = Job.model_json_schema(ref_template=_REFERENCE)
    found |= job.pop("$defs")
    for key in ("prompt_tokens", "response_tokens"):  # pydantic knows only the form that a plan gives back
        found["Workload"]["properties"][key] = {"anyOf": [{"type": "integer"}, _reference("Lengths")]}
    found |= {
        "Job": job | {"required": list(job["properties"])},
        "PlanRequest": _request(_GOAL),
        "ComparisonRequest": _request({}),
        "RunRequest": RunRequest.model_json_schema(),
        "Health": {"type": "object", "required": ["status"], "properties": {"status": {"const": "ok"}}},
    }
    for name, example in EXAMPLES.items():
        found[name]["examples"] = [example]
    return {
        "schemas": dict(sorted(found.items())),
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
    }


def _request(more: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "object",
        "required": ["cluster", "workload"],
        "additionalProperties": False,
        "properties": {
            "cluster": _reference("Cluster"),
            "workload": _reference("Workload"),
            "solver": {"type": "string", "enum": list(SOLVERS), "default": "hybrid"},
            "time_limit_seconds": {"type": "number", "minimum": 0.001, "maximum": limits.SEARCH_SECONDS},
            "seed": {"type": "integer", "default": 0},
            "evaluations": {"type": "integer", "minimum": 1},
            "gap": {"type": "number", "minimum": 0, "maximum": 0.99, "default": 0.01},
            **more,
        },
    }


def _response(status: int, name: str | None) -> dict[str, Any]:
    response: dict[str, Any] = {"description": _MEANINGS[status]}
    if status in _HEADERS:
        header, kind = _HEADERS[status]
        response["headers"] = {header: {"required": True, "schema": {"type": kind}}}
    return response | ({"content": _content(name)} if name else {})


def _content(name: str, example: bool = False) -> dict[str, Any]:
    if "/" in name:
        return {name: {"schema": {"type": "string"}}}
    media = {"schema": _reference(name)} | ({"example": EXAMPLES[name]} if example else {})
    return {MEDIA_TYPE if name == "Problem" else "application/json": media}


def _reference(schema: str) -> dict[str, str]:
    return {"$ref": _REFERENCE.format(model=schema)}
