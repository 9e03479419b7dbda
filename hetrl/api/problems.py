"""Every failure as a problem document of RFC 9457."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import Response

from hetrl.errors import InputError, NoFitError
from hetrl.spec.wording import show

MEDIA_TYPE = "application/problem+json"


class RefusalError(Exception):
    """Why a request is not carried out. `members` add to its document, or replace what is usual there."""

    def __init__(
        self, status: int, detail: str, headers: Mapping[str, str] | None = None, **members: str
    ) -> None:
        super().__init__(detail)
        self.status, self.headers = status, headers
        usual = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status}
        self.document: dict[str, Any] = usual | {"detail": detail} | members

    def response(self) -> Response:
        return Response(json.dumps(self.document), self.status, self.headers, MEDIA_TYPE)


def refusal_for(error: Exception) -> RefusalError:
    """A fault of ours reveals nothing."""
    match error:
        case RefusalError():
            return error
        case InputError():
            field = ".".join(part for part in (error.source, error.field) if part)
            detail = f"{field or 'the body'}: {error.problem}"
            return RefusalError(422, detail, type="urn:hetrl:bad-input", title="Bad input", field=field)
        case NoFitError():
            return RefusalError(422, str(error), type="urn:hetrl:no-fit", title="Nothing fits")
    return RefusalError(500, "the service failed; its log says how, under this request's id")


def not_found(noun: str, identifier: str) -> RefusalError:
    return RefusalError(404, f"there is no {noun} with the id {show(identifier)}")


def too_many(what: str, retry_seconds: int) -> RefusalError:
    detail = f"too many {what}; try again in {retry_seconds} s"
    return RefusalError(429, detail, {"Retry-After": str(retry_seconds)})


def stopping() -> RefusalError:
    return RefusalError(503, "the service stopped before it had an answer; ask again when it is back")
