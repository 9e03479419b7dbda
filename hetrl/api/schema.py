"""The OpenAPI description of the bodies, which FastAPI cannot derive: the routes read them as streams."""

from typing import Any, get_args

from hetrl.api.bodies import MAX_SECONDS
from hetrl.api.problems import MEDIA_TYPE
from hetrl.solver.goal import Objective
from hetrl.solver.solve import SOLVERS
from hetrl.spec.comparison import Comparison
from hetrl.spec.plan import Plan

_REFERENCE = "#/components/schemas/{model}"
_GOAL = {
    "objective": {"type": "string", "enum": list(get_args(Objective)), "default": "time"},
    "max_step_seconds": {"type": "number", "minimum": 1e-9, "maximum": 1e12},
}
_FAILURES = {
    "413": "The body is too large",
    "422": "Bad input, or nothing fits",
    "429": "Too many requests are waiting; see Retry-After",
    "default": "Any other failure",
}


def takes(body: str, status: int, gives: str = "Plan") -> dict[str, Any]:
    """An operation, with the names of its schemas."""
    failures = {
        code: {"description": text, **_content("Problem", MEDIA_TYPE)} for code, text in _FAILURES.items()
    }
    return {
        "requestBody": {"required": True, **_content(body)},
        "responses": {str(status): {"description": f"The {gives.lower()}", **_content(gives)}, **failures},
    }


def schemas() -> dict[str, Any]:
    plan = Plan.model_json_schema(ref_template=_REFERENCE)
    comparison = Comparison.model_json_schema(ref_template=_REFERENCE)
    parts: dict[str, Any] = plan.pop("$defs") | comparison.pop("$defs")
    for key in ("prompt_tokens", "response_tokens"):  # pydantic knows only the form that a plan gives back
        parts["Workload"]["properties"][key] = {"anyOf": [{"type": "integer"}, _reference("Lengths")]}
    return parts | {
        "Plan": plan,
        "Comparison": comparison,
        "PlanRequest": _request(_GOAL),
        "ComparisonRequest": _request({}),
        "Problem": _problem(),
    }


def _request(more: dict[str, Any]) -> dict[str, Any]:
    seconds = {"type": "number", "minimum": 0.001, "maximum": MAX_SECONDS}
    return {
        "type": "object",
        "required": ["cluster", "workload"],
        "additionalProperties": False,
        "properties": {
            "cluster": _reference("Cluster"),
            "workload": _reference("Workload"),
            "solver": {"type": "string", "enum": list(SOLVERS), "default": "hybrid"},
            "time_limit_seconds": seconds,
            "seed": {"type": "integer", "default": 0},
            "evaluations": {"type": "integer", "minimum": 1},
            "gap": {"type": "number", "minimum": 0, "maximum": 0.99, "default": 0.01},
            **more,
        },
    }


def _problem() -> dict[str, Any]:
    texts = {key: {"type": "string"} for key in ("type", "title", "detail", "field")}
    return {
        "description": "A problem document of RFC 9457.",
        "type": "object",
        "required": ["type", "title", "status", "detail"],
        "properties": texts | {"status": {"type": "integer"}},
    }


def _content(schema: str, media_type: str = "application/json") -> dict[str, Any]:
    return {"content": {media_type: {"schema": _reference(schema)}}}


def _reference(schema: str) -> dict[str, str]:
    return {"$ref": _REFERENCE.format(model=schema)}
