"""The web page's files and private routes. These may change in any release."""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

from fastapi import APIRouter, Response

from hetrl.api import limits, page_calls, worker_calls
from hetrl.api.context import Context
from hetrl.api.problems import ApiError, not_found
from hetrl.api.request_body import LimitedBodyRoute, PlanRequestBody, SpecBody
from hetrl.api.routes import raw_json
from hetrl.api.spec_lines import line_of
from hetrl.api.store import queries
from hetrl.catalog.example import EXAMPLES
from hetrl.spec.wording import show

router = APIRouter(route_class=LimitedBodyRoute, include_in_schema=False)

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_CONFIG_SECTIONS = ("ray_clusters", "datasets", "reward_functions", "environments", "models")


class StaticFile(NamedTuple):
    content: bytes
    media_type: str


@cache
def static_files() -> dict[str, StaticFile]:
    """A requested name is only ever a key of this table, and never part of a path."""
    sheets = (files("hetrl.report.html") / name for name in ("theme.css", "report.css"))
    return {
        file.name: StaticFile(file.read_bytes(), media_type)
        for file in (*(files("hetrl.api") / "static").iterdir(), *sheets)
        if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    }


@router.get("/")
async def get_page() -> Response:
    return await get_file("index.html")


@router.get("/static/{name}")
async def get_file(name: str) -> Response:
    if not (file := static_files().get(name)):
        raise ApiError(404, f"the page has no file {show(name)}")
    return Response(file.content, media_type=file.media_type)


@router.get("/page/options")
async def get_options(context: Context) -> dict[str, object]:
    """Return the examples, and the configuration's names without the addresses and paths behind them."""
    examples = [
        {
            "title": example.title,
            "about": example.about,
            "cluster": example.cluster.read_text("utf-8"),
            "workload": example.workload.read_text("utf-8"),
        }
        for example in EXAMPLES
    ]
    names = {section: list(getattr(context.config, section)) for section in _CONFIG_SECTIONS}
    return {"examples": examples, "most_seconds": limits.SEARCH_SECONDS, **names}


@router.post("/page/specs/{kind}")
async def validate_spec(kind: page_calls.SpecKind, context: Context, body: SpecBody = b"") -> Response:
    """An invalid spec is a 200 too: half-typed text is usual, and a browser logs every 4xx as an error."""
    return raw_json(await context.document_pool.call(page_calls.validate_spec, kind, body))


@router.post("/page/checks")
async def validate_request(body: PlanRequestBody, context: Context) -> Response:
    return raw_json(await context.document_pool.call(page_calls.validate_request, body))


@router.post("/page/lines")
async def find_line(field: str, context: Context, body: SpecBody = b"") -> dict[str, int | None]:
    """Locate an error that shows only once both specs and the options are together."""
    return {"line": await context.document_pool.call(line_of, body, field)}


@router.get("/page/plans/{id}")
async def render_plan(id: str, context: Context) -> Response:
    return raw_json(await context.render_cache.get(page_calls.render_plan, id))


@router.get("/page/plans/{id}/jobs")
async def find_jobs(id: str, context: Context) -> dict[str, object]:
    reader = context.database.reader
    return {"name": queries.plan_name(reader, id), "jobs": queries.latest_jobs_about(reader, id)}


@router.get("/page/plans/{id}/script")
async def export_plan(id: str, launcher: str, context: Context) -> dict[str, object]:
    plan = queries.get_plan(context.database.reader, id)
    found = await context.document_pool.call(
        worker_calls.export, plan, "verl" if launcher == "shell" else None, launcher
    )
    return {"text": f"{found.text}\n", "warnings": found.warnings}


@router.get("/page/results/{id}")
async def render_result(id: str, context: Context) -> Response:
    """`id` is that of a job about a stored plan."""
    job, result = context.jobs.get(id)
    if not job.about_plan_id or result is None:
        raise not_found("finished comparison or explanation", id)
    return raw_json(
        await context.document_pool.call(page_calls.render_result, job.kind, result, job.about_plan_id)
    )
