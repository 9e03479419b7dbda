"""The long-lived objects of a running service, which its routes get as a dependency."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from typing import Annotated, NamedTuple

from fastapi import Depends, Request

from hetrl.api.config import Config, Settings
from hetrl.api.jobs import JobQueue
from hetrl.api.metrics import Metrics
from hetrl.api.render_cache import RenderCache
from hetrl.api.runs.manager import RunManager
from hetrl.api.store.database import Database
from hetrl.api.worker_pool import DocumentPool


class ServiceContext(NamedTuple):
    config: Config
    database: Database
    document_pool: DocumentPool
    render_cache: RenderCache
    jobs: JobQueue
    runs: RunManager
    metrics: Metrics


@asynccontextmanager
async def open_context(
    settings: Settings, database: Database, metrics: Metrics
) -> AsyncIterator[ServiceContext]:
    """Start everything, and resume the jobs and runs that the last service left unfinished."""
    async with AsyncExitStack() as stack:
        document_pool = stack.enter_context(closing(DocumentPool(settings.secrets)))
        jobs = JobQueue(database, settings, metrics)
        runs = RunManager(database, document_pool, settings, metrics)
        stack.push_async_callback(jobs.stop)
        stack.push_async_callback(runs.close)
        jobs.resume()
        runs.start_polling()
        render_cache = RenderCache(database, document_pool)
        yield ServiceContext(settings.config, database, document_pool, render_cache, jobs, runs, metrics)


async def _get_context(request: Request) -> ServiceContext:
    context: ServiceContext = request.app.state.context
    return context


Context = Annotated[ServiceContext, Depends(_get_context)]
