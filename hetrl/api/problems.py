"""Errors as problem documents of RFC 9457."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import Response

from hetrl.api.schemas import Problem
from hetrl.errors import InputError, NoFitError
from hetrl.spec.wording import show

MEDIA_TYPE = "application/problem+json"
_DESCRIPTIONS = {
    401: "The token is missing or wrong",
    403: "The Host or Origin is foreign",
    404: "There is nothing with this id",
    408: "The body took too long to arrive",
    409: "The job with this Idempotency-Key was cancelled, or the run cannot be resumed",
    413: "The body is too large",
    422: "Bad input, or nothing fits",
    429: "Too many requests are waiting",
    500: "A worker crashed, or the service failed",
    503: "The service is stopping, or Ray is unreachable",
    507: "The service's disk is full",
}


class ApiError(Exception):
    """An error response. `members` add to its problem document, or replace the default `type` and `title`."""

    def __init__(
        self, status: int, detail: str, headers: Mapping[str, str] | None = None, **members: str
    ) -> None:
        super().__init__(detail)
        self.status, self.headers = status, headers
        defaults = {"type": "about:blank", "title": HTTPStatus(status).phrase}
        self.problem = Problem(status=status, detail=detail, **defaults | members)

    def response(self) -> Response:
        document = json.dumps(self.problem.model_dump(exclude_unset=True))
        return Response(document, self.status, self.headers, MEDIA_TYPE)


def as_api_error(error: Exception) -> ApiError:
    """An unexpected error becomes a 500 that reveals nothing."""
    match error:
        case ApiError():
            return error
        case InputError():
            field = ".".join(part for part in (error.source, error.field) if part)
            detail = f"{field or 'the body'}: {error.problem}"
            return ApiError(422, detail, type="urn:hetrl:bad-input", title="Bad input", field=field)
        case NoFitError():
            return ApiError(422, str(error), type="urn:hetrl:no-fit", title="Nothing fits")
    return ApiError(500, "the service failed; its log says how, under this request's id")


def not_found(noun: str, identifier: str) -> ApiError:
    return ApiError(404, f"there is no {noun} with the id {show(identifier)}")


def unknown_plan(plan_id: str) -> InputError:
    return InputError(f"there is no plan with the id {show(plan_id)}", "plan_id")


def too_many(what: str, retry_seconds: int) -> ApiError:
    detail = f"too many {what}; try again in {retry_seconds} s"
    return ApiError(429, detail, {"Retry-After": str(retry_seconds)})


def shutting_down() -> ApiError:
    return ApiError(503, "the service stopped before it had an answer; ask again when it is back")


def problem_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For a route's `responses`. Given a `model`, FastAPI would list it under application/json."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    responses: dict[int | str, dict[str, Any]] = {
        status: {"description": _DESCRIPTIONS[status], "content": content} for status in statuses
    }
    if 429 in responses:
        responses[429]["headers"] = {"Retry-After": {"required": True, "schema": {"type": "integer"}}}
    return responses
