"""The page's files. A request's name is only ever a key of this table, and never part of a path."""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class File(NamedTuple):
    content: bytes
    media_type: str


@cache
def static_files() -> dict[str, File]:
    sheets = (files("hetrl.report.html") / name for name in ("theme.css", "report.css"))
    return {
        file.name: File(file.read_bytes(), media_type)
        for file in (*(files("hetrl.api.page") / "static").iterdir(), *sheets)
        if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    }
