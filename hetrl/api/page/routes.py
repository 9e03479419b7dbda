"""The page, and what it needs beyond the public routes. These may change in any release."""

import json

from fastapi import APIRouter, Request, Response

from hetrl.api import limits
from hetrl.api.page import work
from hetrl.api.page.files import static_files
from hetrl.api.parts import Wired
from hetrl.api.problems import RefusalError, not_found
from hetrl.api.routes.common import as_json
from hetrl.catalog.example import EXAMPLES
from hetrl.spec.limits import SPEC_SIZE
from hetrl.spec.wording import show

router = APIRouter(include_in_schema=False)

_SECTIONS = ("ray_clusters", "datasets", "reward_functions", "models")


@router.get("/")
async def get_page() -> Response:
    return await get_file("index.html")


@router.get("/static/{name}")
async def get_file(name: str) -> Response:
    if not (file := static_files().get(name)):
        raise RefusalError(404, f"the page has no file {show(name)}")
    return Response(file.content, media_type=file.media_type)


@router.get("/page/options")
async def get_options(parts: Wired) -> Response:
    """Of the configuration it gives only the names, since the rest is addresses and paths."""
    examples = [
        {
            "title": example.title,
            "about": example.about,
            "cluster": example.cluster.read_text("utf-8"),
            "workload": example.workload.read_text("utf-8"),
        }
        for example in EXAMPLES
    ]
    names = {section: list(getattr(parts.config, section)) for section in _SECTIONS}
    return as_json(json.dumps({"examples": examples, "most_seconds": limits.SEARCH_SECONDS} | names))


@router.post("/page/specs/{kind}")
async def read_spec(kind: work.SpecKind, request: Request, parts: Wired) -> Response:
    """A mistake is a 200 too: half-typed text is usual, and a browser logs every 4xx as an error."""
    async with parts.bodies.read(request, SPEC_SIZE) as text:
        return as_json(await parts.checkers.call(work.read_spec, kind, text))


@router.post("/page/lines")
async def find_line(field: str, request: Request, parts: Wired) -> Response:
    """For a mistake that shows only once both specs and the options are together."""
    async with parts.bodies.read(request, SPEC_SIZE) as text:
        return as_json(await parts.checkers.call(work.find_line, text, field))


@router.get("/page/plans/{id}")
async def draw_plan(id: str, parts: Wired) -> Response:
    return as_json(await parts.drawings.get(work.draw_plan, id))


@router.get("/page/comparisons/{id}")
async def draw_comparison(id: str, parts: Wired) -> Response:
    """By the id of its job."""
    job, result = parts.jobs.get(id)
    if job.kind != "comparison" or result is None:
        raise not_found("finished comparison", id)
    return as_json(await parts.checkers.call(work.draw_comparison, result))
