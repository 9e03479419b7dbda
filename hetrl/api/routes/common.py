"""The parameters and answers that several routes share."""

from collections.abc import Mapping
from typing import Annotated

from fastapi import Header, Query, Response
from pydantic import BaseModel

from hetrl.api import limits

Key = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        pattern=r"^[ -~]{1,255}$",
        description="1 to 255 ASCII characters. A retry with the same key gets the first request's outcome.",
    ),
]
Limit = Annotated[int, Query(ge=1, le=limits.PAGE_ITEMS, description="The most items to give.")]
Cursor = Annotated[str, Query(pattern=r"^[0-9]{0,18}$", description="The last page's `next_cursor`.")]
USUAL_LIMIT = 50


def as_json(document: str | bytes, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(document, status, headers, "application/json")


def joined(document: BaseModel, **members: bytes) -> bytes:
    """With more members, which are JSON already and may be too large to parse here."""
    more = b"".join(b',"%s":%s' % (name.encode(), text) for name, text in members.items())
    return document.model_dump_json(exclude=set(members)).encode()[:-1] + more + b"}"
