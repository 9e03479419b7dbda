"""The parts of a running service, as its routes get them."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated, NamedTuple

from fastapi import Depends, Request

from hetrl.api.bodies import Bodies
from hetrl.api.config import Config
from hetrl.api.drawings import Drawings
from hetrl.api.jobs import Jobs
from hetrl.api.metrics import Metrics
from hetrl.api.runs.tracker import Tracker
from hetrl.api.settings import Settings
from hetrl.api.store.database import Database
from hetrl.api.workers.pool import Checkers, Pool

_SEARCH_NICENESS = 10  # so that the server has a core whenever it wants one


class Parts(NamedTuple):
    config: Config
    database: Database
    bodies: Bodies
    checkers: Checkers
    drawings: Drawings
    jobs: Jobs
    tracker: Tracker
    metrics: Metrics


@asynccontextmanager
async def running(settings: Settings, database: Database, metrics: Metrics) -> AsyncIterator[Parts]:
    """Takes up the jobs and runs that the last service left unfinished."""
    async with AsyncExitStack() as stack:
        checkers, searchers = (
            Checkers(settings.secrets),
            Pool(settings.workers, _SEARCH_NICENESS, settings.secrets),
        )
        jobs = Jobs(database, searchers, settings.queue, metrics)
        tracker = Tracker(database, checkers, settings, metrics)
        for close in (checkers.close, searchers.close, jobs.stop, tracker.close):
            stack.push_async_callback(close)
        jobs.resume()
        tracker.resume()
        drawings = Drawings(database, checkers)
        yield Parts(settings.config, database, Bodies(), checkers, drawings, jobs, tracker, metrics)


async def _parts(request: Request) -> Parts:
    parts: Parts = request.app.parts
    return parts


Wired = Annotated[Parts, Depends(_parts)]
